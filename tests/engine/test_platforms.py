"""Local processes keep to what Python's manual says of other systems. Those are only imitated."""

import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from dask_stability.engine import pool
from dask_stability.engine.workload import Payload


@pytest.mark.skipif(sys.platform != "linux", reason="it asks Linux which files are held")
@pytest.mark.parametrize("platform", ["win32", "darwin"])
def test_the_data_is_in_a_closed_file_that_is_then_deleted(monkeypatch, platform):
    monkeypatch.setattr(pool, "sys", SimpleNamespace(platform=platform))
    frames, process = [b"model", b"rows"], psutil.Process()
    with pool.spooled(Payload(None, "token", frames)) as spool:
        assert spool.path not in [file.path for file in process.open_files()]
        payload = spool.read()
        is_mapped = spool.path in [file.path for file in process.memory_maps()]
    assert is_mapped == (platform != "win32")
    assert payload.frames == frames and not payload.frames[1].readonly
    assert not os.path.exists(os.path.dirname(spool.path))


@pytest.mark.slow
def test_a_worker_ends_though_getppid_still_names_its_dead_driver():
    with subprocess.Popen([sys.executable, "-c", ""]) as driver:
        pass
    code = f"""
import os, time
from dask_stability.engine import pool
os.getppid = lambda: {driver.pid}
pool._start({driver.pid})
time.sleep(10)
"""
    worker = subprocess.run([sys.executable, "-c", code], capture_output=True)
    assert (worker.returncode, worker.stderr) == (1, b"")
