"""The files in cluster/, against real Slurm and a real S3 server, which .ci/services starts."""

import os
import runpy
import shutil
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask
import numpy as np
import psutil
import pytest
import xarray as xr
import yaml
import zarr
from distributed import Client

import dask_stability as dst
from tests import chaos
from tests.helpers import ROOT, wait_until
from tests.test_faults import n_records

pytestmark = pytest.mark.services


def slurm(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A copy of cluster/, sized for one small node and confined to loopback."""
    shutil.copytree(ROOT / "cluster", tmp_path / "cluster")
    path = tmp_path / "cluster/jobqueue.yaml"
    config = yaml.safe_load(path.read_text())
    settings = config["jobqueue"]["slurm"]
    settings |= {
        "cores": 1,
        "processes": 1,
        "memory": "2GB",
        "death-timeout": 10,
        "interface": "lo",
    }
    path.write_text(yaml.safe_dump(config))
    monkeypatch.chdir(tmp_path / "cluster/slurm")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    import dask_jobqueue  # noqa: F401  (registers its defaults)

    merged = dask.config.merge(dask.config.config, config)
    with dask.config.set({key: merged[key] for key in config}):
        yield
    slurm("scancel", "--partition=ci")
    wait_until(lambda: not slurm("squeue", "-h"))


@pytest.mark.parametrize("kind", ["audit", "search"])
def test_a_workers_job_is_cancelled_mid_run(site, tmp_path, kind):
    expected, store = chaos.run(kind, None, 30).compute(), tmp_path / "run"
    with runpy.run_path("audit.py")["make_cluster"]() as cluster, Client(cluster) as client:
        cluster.scale(jobs=2)
        client.wait_for_workers(2, timeout=90)
        assert all(address.startswith("tls://127.0.0.1") for address in client.nthreads())
        for pid in os.getpid(), *client.run(os.getpid).values():
            listening = [c for c in psutil.Process(pid).net_connections() if c.status == "LISTEN"]
            assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
        with ThreadPoolExecutor(1) as thread:
            running = thread.submit(chaos.run, kind, store, 30, 0.3)
            wait_until(lambda: n_records(store) >= 4)
            slurm("scancel", slurm("squeue", "-h", "-o", "%i")[0])
            xr.testing.assert_equal(running.result(120).compute(), expected)
        assert len(client.nthreads()) == 1


def test_the_batch_script_requeues_itself_and_resumes(site, tmp_path):
    store = tmp_path / "run"
    script = Path("audit.py")
    script.write_text(script.read_text().replace("maximum_jobs=50", "maximum_jobs=2"))
    [job] = slurm("sbatch", "--parsable", "audit.sbatch", str(store))
    wait_until(lambda: n_records(store) >= 3, 120)
    first = next(store.glob("records/0/0.*.json"))
    written = first.stat().st_mtime_ns
    slurm("scancel", "--batch", "--signal=USR1", job)  # what Slurm sends before the time limit
    wait_until(lambda: slurm("squeue", "-h", "-j", job, "-o", "%t") == ["PD"])
    # Slurm waits two minutes by itself, and refuses a start in the second that it requeued.
    time.sleep(4)
    slurm("scontrol", "update", f"JobId={job}", "StartTime=now")
    wait_until(lambda: job not in slurm("squeue", "-h", "-o", "%i"), 300)
    assert dst.open_predictions(store).sizes["refit"] == 200
    assert first.stat().st_mtime_ns == written
    assert "pairwise_mean" in Path(f"slurm-{job}.out").read_text()


@pytest.mark.parametrize(
    ("name", "directive"),
    [("PBSCluster", "#PBS -l walltime=01:00:00"), ("LSFCluster", "#BSUB -W 01:00")],
)
def test_other_batch_systems_settings_make_a_job_script(site, name, directive):
    import dask_jobqueue

    options = {"use_stdin": True} if name == "LSFCluster" else {}
    with getattr(dask_jobqueue, name)(interface="lo", **options) as cluster:
        assert directive in cluster.job_script() and "--lifetime 50m" in cluster.job_script()


@pytest.fixture
def bucket():
    import s3fs

    assert os.environ["AWS_ENDPOINT_URL"].startswith("http://127.0.0.1:")
    assert os.environ["AWS_EC2_METADATA_DISABLED"] == "true"
    files, name = s3fs.S3FileSystem(), f"test-{uuid.uuid4().hex}"
    files.mkdir(name)
    yield files, f"s3://{name}/run.zarr"
    files.rm(name, recursive=True)


@pytest.mark.parametrize("kind", ["audit", "search"])
def test_workers_extend_and_mend_a_store_in_s3(bucket, client, kind):
    files, url = bucket
    name = "bootstrap" if kind == "audit" else "predictions"
    chaos.run(kind, url, 5, length=3)
    chunk = files.find(f"{url}/{name}/c")[0]
    files.pipe(chunk, files.cat(chunk)[::-1])
    with pytest.raises(dst.StoreDamagedError):
        dst.open_predictions(url).compute()
    expected = chaos.run(kind, None, 11).compute()
    xr.testing.assert_equal(
        chaos.run(kind, zarr.storage.FsspecStore.from_url(url), 11).compute(), expected
    )
    np.testing.assert_array_equal(xr.open_zarr(url, consolidated=False)[name], expected[name])
    assert not any(b"dummy-" in data for data in files.cat(files.find(url)).values())


def test_two_drivers_in_s3_are_both_right_or_one_is_refused(bucket, serial):
    def call(n_refits):
        try:
            return chaos.run("audit", bucket[1], n_refits, 0.02)["bootstrap"].values
        except dst.StoreError as error:
            assert "Another process" in str(error)

    with ThreadPoolExecutor(2) as threads:
        results = [result for result in threads.map(call, [20, 30]) if result is not None]
    expected = chaos.run("audit", None, 30)["bootstrap"].values
    assert results and all(np.array_equal(result, expected[: len(result)]) for result in results)


def test_the_s3_example_runs_and_a_wrong_key_stays_out_of_the_error(bucket):
    command = [sys.executable, ROOT / "cluster/s3.py", bucket[1]]
    assert subprocess.run(command, capture_output=True).returncode == 0
    failed = subprocess.run(
        command,
        env=os.environ | {"AWS_SECRET_ACCESS_KEY": "hunter2"},
        capture_output=True,
        text=True,
    )
    assert "StoreError: Cannot" in failed.stderr and "hunter2" not in failed.stderr
