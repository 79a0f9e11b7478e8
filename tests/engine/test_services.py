"""The files in cluster/, against real Slurm and a real S3 server, which .ci/services starts."""

import asyncio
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
from distributed import Client, Scheduler

import dask_stability as dst
from dask_stability.store.backends import open_backend
from tests import chaos
from tests.engine.test_faults import n_records
from tests.helpers import ROOT, Probe, audit, patients, wait_until
from tests.store.test_locations import (
    check_extends,
    check_one_of_many_creates,
    check_works_after_a_fork,
)

pytestmark = pytest.mark.services


def slurm(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()


def logs(job):
    return "".join(path.read_text() for path in Path().glob(f"slurm-{job}.out"))


def edit(path, changes):
    text = Path(path).read_text()
    for old, new in changes.items():
        assert old in text
        text = text.replace(old, new)
    Path(path).write_text(text)


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A copy of cluster/, confined to loopback."""
    shutil.copytree(ROOT / "cluster", tmp_path / "cluster")
    path = tmp_path / "cluster/jobqueue.yaml"
    config = yaml.safe_load(path.read_text())
    config["jobqueue"]["slurm"]["interface"] = "lo"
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


def test_a_crashed_worker_and_a_cancelled_job_are_replaced(site):
    with runpy.run_path("audit.py")["make_cluster"]() as cluster, Client(cluster) as client:

        def next_worker(previous):
            wait_until(lambda: set(client.nthreads()) - {previous}, 90)
            [(address, pid)] = client.run(os.getpid).items()
            return address, psutil.Process(pid)

        cluster.adapt(minimum_jobs=1, maximum_jobs=1)
        address, process = next_worker(None)
        process.kill()
        address, process = next_worker(address)
        job = process.environ()["SLURM_JOB_ID"]
        slurm("scancel", job)
        address, process = next_worker(address)
        assert process.environ()["SLURM_JOB_ID"] != job


#: Takes the place of ``work``. Two jobs run at a time, so a fifth is a replacement's replacement.
#: The driver's own job fits once too, which makes six.
UNTIL_THE_FIFTH_JOB = """
import os, pathlib, time
from tests.helpers import Probe, audit, patients, per_task

class Slow(Probe):
    def fit(self, X, y):
        pathlib.Path(f"fitted-in-{os.environ['SLURM_JOB_ID']}").touch()
        time.sleep(2 if len(list(pathlib.Path().glob("fitted-in-*"))) < 6 else 0)
        return super().fit(X, y)

def work(store):
    with per_task(1):
        return audit(Slow(), *patients(0), 200, store=store)

if __name__"""


def test_a_run_outlives_two_generations_of_workers(site, tmp_path):
    edit("../jobqueue.yaml", {"01:00:00": "00:02:00", "- 50m": "- 25s", "- 4m": "- 2s"})
    # With more jobs than the node can run, those in the queue would pass for replacements.
    edit("audit.py", {"maximum_jobs=50": "maximum_jobs=2", "if __name__": UNTIL_THE_FIFTH_JOB})
    [job] = slurm("sbatch", "--parsable", "audit.sbatch", str(tmp_path / "run"))
    wait_until(lambda: "pairwise_mean" in logs(job), 240)
    assert len(list(Path().glob("fitted-in-*"))) >= 6
    assert logs("*").count("Closing worker gracefully") >= 2
    np.testing.assert_array_equal(
        dst.open_predictions(tmp_path / "run")["bootstrap"],
        audit(Probe(), *patients(0), 200)["bootstrap"],
    )


def test_the_batch_script_requeues_itself_and_resumes(site, tmp_path):
    store = tmp_path / "run"
    edit("audit.py", {"maximum_jobs=50": "maximum_jobs=2"})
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
    assert "pairwise_mean" in logs(job)


def test_the_kubernetes_scheduler_answers_the_operator_and_shows_nothing():
    """The operator gives up on lowering replicas unless its POST gets an answer, even a 404."""
    from aiohttp import ClientSession

    spec = yaml.safe_load((ROOT / "cluster/kubernetes/cluster.yaml").read_text())["spec"]
    [container] = spec["scheduler"]["spec"]["containers"]
    ports = {port["name"]: port["port"] for port in spec["scheduler"]["service"]["ports"]}
    assert f":{ports['http-dashboard']}" in container["args"]
    assert "--no-dashboard" in container["args"]
    settings = dask.config.collect_env({each["name"]: each["value"] for each in container["env"]})
    routes = {
        "distributed.scheduler.http.routes": settings["distributed"]["scheduler"]["http"]["routes"]
    }

    async def statuses(*requests):
        options = {"host": "127.0.0.1", "port": 0, "dashboard_address": "127.0.0.1:0"}
        async with Scheduler(dashboard=False, **options) as scheduler, ClientSession() as session:
            root = f"http://127.0.0.1:{scheduler.http_server.port}"
            return [(await session.request(verb, root + path)).status for verb, path in requests]

    pages = "/health", "/status", "/info/main/logs.html", "/json/identity.json", "/metrics"
    with dask.config.set(routes):
        found = asyncio.run(
            statuses(*(("GET", page) for page in pages), ("POST", "/api/v1/retire_workers"))
        )
    assert found == [200, 404, 404, 404, 404, 404]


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


def test_of_drivers_that_start_together_in_s3_one_gets_the_store(bucket):
    check_one_of_many_creates(bucket[1], keys="ab")


def test_s3_is_reached_after_a_fork(bucket):
    check_works_after_a_fork(bucket[1])


@pytest.mark.parametrize("wrap", [str, zarr.storage.FsspecStore.from_url])
@pytest.mark.parametrize("cache", ["", "simplecache::"])
def test_s3_shows_at_once_what_another_client_wrote(bucket, regression, serial, wrap, cache):
    files, url = bucket
    store = wrap(cache + url)
    check_extends(store, regression)
    backend = open_backend(store)
    for data in b"short", b"a good deal longer":
        files.pipe(f"{url}/records/{len(data)}", data)
        files.pipe(f"{url}/records/same", data)
        assert f"records/{len(data)}" in backend.keys("records/")
        assert backend.get(["records/same"]) == [data]


def test_a_store_that_zarr_has_used_keeps_working_for_both(bucket, regression, serial):
    store = zarr.storage.FsspecStore.from_url(bucket[1])
    for _ in range(2):
        check_extends(store, regression)
        assert zarr.open_group(store, mode="r")["bootstrap"][:].shape == (12, 80)


def test_a_folder_made_in_a_console_is_empty(bucket, regression, serial):
    files, url = bucket
    files.call_s3("put_object", Bucket=url.split("/")[2], Key="run.zarr/")
    check_extends(url, regression)
    files.pipe(f"{url}-theirs/notes", b"mine")
    for theirs in f"{url}-theirs", f"{url}-theirs/notes":
        with pytest.raises(dst.StoreError, match="not a dask_stability store"):
            check_extends(theirs, regression)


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
