# From the repository's root:  docker build -f cluster/kubernetes/Dockerfile -t dask-stability .
FROM python:3.13-slim
COPY pyproject.toml README.md LICENSE /source/
COPY dask_stability /source/dask_stability
RUN pip install --no-cache-dir "/source[s3]" && useradd --create-home --uid 1000 dask
USER 1000
WORKDIR /home/dask
