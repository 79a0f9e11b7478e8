"""Kill drivers and workers and corrupt files at random, then compare with an undisturbed run.

python -m tests.chaos [N_FAULTS [SEED]]
"""

import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import xarray as xr
from sklearn.ensemble import BaggingRegressor

import dask_stability as dst
from tests.helpers import ROOT, Probe, audit, per_task, wait_until


class Paced(Probe):
    """Sleeps for ``verbose`` seconds: a store ignores that name, so any pace is the same run."""

    def __init__(self, verbose=0.0):
        super().__init__(seconds=verbose)
        self.verbose = verbose


def run(kind, store, n_refits, seconds=0.0, length=1):
    data = np.random.default_rng(0).normal(size=(60, 4))
    with per_task(length):
        if kind == "audit":
            return audit(Paced(seconds), data[:, 1:], data[:, 0], n_refits, store=store)
        model, grid = (
            BaggingRegressor(Paced(seconds), n_refits, random_state=0),
            {"max_samples": [0.5, 1.0]},
        )
        return dst.ensemble_predictions(
            model, data[:, 1:], data[:, 0], param_grid=grid, store=store
        )


@contextmanager
def driver(kind, store, n_refits, seconds, length=1):
    """Yield a process that is about to make the call, with its imports done."""
    code = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "from tests import chaos; chaos.run('audit', None, 2); print(flush=True)\n"
        f"chaos.run({kind!r}, {str(store)!r}, {n_refits}, {seconds}, {length})"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, **pipes) as process:
        try:
            process.stdout.readline()
            yield process
        finally:
            process.kill()


def _kill_driver(chance, kind, store, n_refits):
    """Half of the kills land within milliseconds of the store's creation or extension."""
    manifest = store / "zarr.json"

    def state():
        return store.exists(), manifest.exists() and manifest.stat().st_ino

    before = state()
    with driver(kind, store, n_refits, chance.choice([0, 0.01, 0.2]), 3) as process:
        while state() == before and process.poll() is None:
            time.sleep(0.0002)
        time.sleep(
            chance.choice([0.003, 0.3, 0.003, 3]) * chance.random() * (process.poll() is None)
        )
        return "driver killed" if process.poll() is None else None


def _kill_worker(chance, kind, store, n_refits):
    with driver(kind, store, n_refits, 0.5, 3) as process:

        def workers():
            with suppress(psutil.Error):
                return [
                    p
                    for p in psutil.Process(process.pid).children()
                    if "LokyProcess" in " ".join(p.cmdline())
                ]

        wait_until(lambda: process.poll() is not None or workers())
        time.sleep(3 * chance.random())
        if not (found := workers()):
            return None
        chance.choice(found).kill()
        assert process.wait(120) == 0, "the driver did not outlive its worker"
        return "worker killed"


def _corrupt(chance, kind, store, n_refits):
    files = sorted(
        p for p in store.rglob("*") if p.is_file() and p.stat().st_size and p != store / "zarr.json"
    )
    files = [path for path in files if "partial" not in path.name]
    if len(files) < 2:
        return None
    path, how = (
        chance.choice(files),
        chance.choice(["deleted", "truncated", "bit flipped", "replaced"]),
    )
    data = bytearray(path.read_bytes())
    if how == "deleted":
        path.unlink()
    elif how == "truncated":
        os.truncate(path, chance.randrange(len(data)))
    elif how == "bit flipped":
        data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
        path.write_bytes(data)
    else:
        others = [other for other in files if other != path]
        shutil.copy(
            chance.choice([o for o in others if o.stat().st_size == len(data)] or others), path
        )
    return f"file {how}"


def _check_never_wrong(kind, store, expected):
    """A disturbed store may refuse to be read, but what it does give is right."""
    name = "bootstrap" if kind == "audit" else "predictions"
    with suppress(dst.StoreError):
        seen = dst.open_predictions(store, partial=True)[name].compute()
        places = {dim: seen[dim].values for dim in ("candidate", "refit") if dim in seen.dims}
        np.testing.assert_array_equal(seen, expected[name].sel(places))


def campaign(folder, n_faults, seed):
    """Each store is created and extended under four faults, then finished and compared."""
    chance, done = random.Random(seed), Counter()
    while done.total() < n_faults:
        kind, store = chance.choice(["audit", "search"]), Path(tempfile.mkdtemp(dir=folder)) / "run"
        expected, n_refits = run(kind, None, 80).compute(), 2
        goal = min(done.total() + 4, n_faults)
        while done.total() < goal and n_refits < 66:
            [fault] = chance.choices([_kill_driver, _kill_worker, _corrupt], [5, 1, 5])
            n_refits += 0 if fault is _corrupt else chance.randrange(7, 14)
            done.update(filter(None, [fault(chance, kind, store, n_refits)]))
            _check_never_wrong(kind, store, expected)
        xr.testing.assert_equal(run(kind, store, 80, length=3), expected)
        name = "bootstrap" if kind == "audit" else "predictions"
        np.testing.assert_array_equal(xr.open_zarr(store, consolidated=False)[name], expected[name])
    return done


if __name__ == "__main__":
    from tests import chaos  # under the name by which its drivers know it

    n_faults, seed = [*map(int, sys.argv[1:]), *(100, 0)[len(sys.argv) - 1 :]]
    with tempfile.TemporaryDirectory() as folder:
        print(
            "Every tensor equals the undisturbed one, after:",
            dict(chaos.campaign(folder, n_faults, seed)),
        )
