"""Each file in cluster/ starts a worker that reaches a real scheduler over TLS, on loopback."""

import os
import shlex
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import dask
import numpy as np
import psutil
import pytest
import yaml
from distributed import Client, Security

from tests.helpers import ROOT, Probe, audit, wait_until

pytestmark = pytest.mark.slow


@contextmanager
def running(command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                for each in *psutil.Process(process.pid).children(recursive=True), process:
                    with suppress(psutil.NoSuchProcess):
                        each.kill()


def check_joins(client, worker):
    wait_until(lambda: client.nthreads() or worker.poll() is not None)
    [address] = client.nthreads()
    assert address.startswith("tls://127.0.0.1")


@pytest.mark.parametrize(
    ("system", "submitted_from", "walltime"),
    [
        ("SLURM", "SLURM_SUBMIT_DIR", "#SBATCH -t 01:00:00"),
        ("PBS", "PBS_O_WORKDIR", "#PBS -l walltime=01:00:00"),
        ("LSF", "LS_SUBCWD", "#BSUB -W 01:00"),
    ],
)
def test_a_job_that_starts_in_another_folder_does_the_refits(
    regression, tmp_path, monkeypatch, system, submitted_from, walltime
):
    make_cluster = getattr(pytest.importorskip("dask_jobqueue"), f"{system}Cluster")
    home, project = tmp_path / "home", tmp_path / "my project"
    home.mkdir()
    project.mkdir()
    monkeypatch.chdir(project)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    expected = audit(Probe(), *regression)["bootstrap"].values
    site = yaml.safe_load((ROOT / "cluster/jobqueue.yaml").read_text())
    with (
        dask.config.set(jobqueue=dask.config.merge(dask.config.config, site)["jobqueue"]),
        make_cluster(security=Security.temporary(), interface="lo") as cluster,
        Client(cluster) as client,
    ):
        script = cluster.job_script()
        assert walltime in script and "--lifetime 50m" in script
        inherited = os.environ if system != "PBS" or "\n#PBS -V\n" in script else {}
        env = {**inherited, "HOME": str(home), submitted_from: str(project)}
        with running(["bash", "-c", script], cwd=home, env=env) as job:
            check_joins(client, job)
            assert list(client.run(os.getenv, "PYTHONPATH").values()) == [str(ROOT)]
            found = audit(Probe(log="fits"), *regression, store="run")["bootstrap"].values
            [worker] = client.run(os.getpid).values()
    np.testing.assert_allclose(found, expected)
    assert str(worker) in Path("fits").read_text().split()


def test_the_kubernetes_commands_make_a_cluster(tmp_path):
    """The certificate is made as cluster/README.md says. Only addresses and the mount differ."""
    lines = (ROOT / "cluster/README.md").read_text().splitlines()
    [openssl] = (line for line in lines if line.startswith("openssl"))
    subprocess.run(shlex.split(openssl), cwd=tmp_path, check=True, capture_output=True)
    spec = yaml.safe_load((ROOT / "cluster/kubernetes/cluster.yaml").read_text())["spec"]

    def command(role, changes):
        [container] = spec[role]["spec"]["containers"]
        assert set(changes) <= set(container["args"])
        words = (changes.get(w, w.replace("/tls/", f"{tmp_path}/")) for w in container["args"])
        return [sys.executable, "-m", *words, "--host", "127.0.0.1"]

    certificate, key, contact = (str(tmp_path / name) for name in ("tls.crt", "tls.key", "contact"))
    security = Security(tls_ca_file=certificate, tls_client_cert=certificate, tls_client_key=key)
    scheduler = command("scheduler", {":8787": "127.0.0.1:0"})
    with (
        running([*scheduler, "--port", "0", "--scheduler-file", contact], cwd=tmp_path),
        Client(scheduler_file=contact, security=security) as client,
    ):
        service = {"tls://stability-scheduler:8786": client.scheduler.address}
        with running(command("worker", service), cwd=tmp_path) as worker:
            check_joins(client, worker)
            assert client.submit(abs, -1).result() == 1
