"""Kill drivers and workers and corrupt files at random, then compare with an undisturbed run.

python -m tests.chaos [N_FAULTS [SEED]]
"""

import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import time
import warnings
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import xarray as xr
from sklearn.ensemble import BaggingRegressor

import dask_stability as dst
from dask_stability.api.results.stored import store_status
from tests.helpers import Probe, audit, per_task, wait_until

MANIFESTS = "zarr.json", "records/manifest.json"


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


_FORKS = multiprocessing.get_context("forkserver")  # so that a driver starts with its imports done
_FORKS.set_forkserver_preload(
    [
        "tests.helpers",
        "sklearn.ensemble",
        "dask_stability.api.bootstrap",
        "dask_stability.api.search.estimator",
    ]
)


def _drive(*arguments):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    run(*arguments)


@contextmanager
def driver(kind, store, n_refits, seconds, length=1):
    """Yield a process that is about to make the call."""
    process = _FORKS.Process(target=_drive, args=(kind, store, n_refits, seconds, length))
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def _kill_driver(chance, kind, store, n_refits):
    """Half of the kills land within milliseconds of the store's creation or extension."""
    manifest = store / "zarr.json"

    def state():
        return store.exists(), manifest.exists() and manifest.stat().st_ino

    before = state()
    with driver(kind, store, n_refits, chance.choice([0, 0.01, 0.2]), 3) as process:
        while state() == before and process.is_alive():
            time.sleep(0.0002)
        time.sleep(chance.choice([0.003, 0.3, 0.003, 3]) * chance.random() * (process.is_alive()))
        return "driver killed" if process.is_alive() else None


def _kill_worker(chance, kind, store, n_refits):
    with driver(kind, store, n_refits, 0.5, 3) as process:

        def workers():
            with suppress(psutil.Error):
                return [
                    p
                    for p in psutil.Process(process.pid).children()
                    if "LokyProcess" in " ".join(p.cmdline())
                ]

        wait_until(lambda: not process.is_alive() or workers())
        time.sleep(3 * chance.random())
        if not (found := workers()):
            return None
        chance.choice(found).kill()
        process.join(120)
        assert process.exitcode == 0, "the driver did not outlive its worker"
        return "worker killed"


def _finish(kind, store, n_refits):
    """Finish these refits, or mend the more that an earlier call finished; return their number."""
    run(kind, store, n_refits, length=3)
    status = store_status(store)
    return run(kind, store, status.n_wanted // status.n_candidates).sizes["refit"]


def _abandon_extension(chance, kind, store, n_refits):
    """A finished run still opens, at its own size, after a longer one is given up."""
    size = _finish(kind, store, n_refits)
    if not _kill_driver(chance, kind, store, 80):
        return None
    with warnings.catch_warnings(action="ignore", category=dst.StabilityWarning):
        assert dst.open_predictions(store).sizes["refit"] in (size, 80)
    return "extension abandoned"


def _damage_manifest(chance, kind, store, n_refits):
    """Either copy is enough, so one is spoilt at a time, and in the ways that other tools do."""
    size, path = _finish(kind, store, n_refits), store / chance.choice(MANIFESTS)
    data = path.read_bytes()
    ways = b'{"zarr_format":3,"node_type":"group","attributes":{}}', b'{"attributes":[]}', b"[]"
    path.write_bytes(
        chance.choice([*ways, data[: chance.randrange(len(data))], data.replace(b"0", b"1", 1)])
    )
    if chance.random() < 0.2:
        path.unlink()
    assert dst.open_predictions(store).sizes["refit"] == size
    return "manifest damaged"


def _corrupt(chance, kind, store, n_refits):
    files = sorted(p for p in store.rglob("*") if p.is_file() and p.stat().st_size)
    files = [
        p for p in files if "partial" not in p.name and str(p.relative_to(store)) not in MANIFESTS
    ]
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
            [fault] = chance.choices(
                [_kill_driver, _kill_worker, _corrupt, _damage_manifest, _abandon_extension],
                [5, 1, 5, 2, 2],
            )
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
