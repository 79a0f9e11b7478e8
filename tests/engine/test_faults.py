"""Whatever dies, the same call finishes the run and returns what an undisturbed one would."""

import os
import resource
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import dask
import numpy as np
import psutil
import pytest
import xarray as xr
from numpy.testing import assert_array_equal
from sklearn.linear_model import Ridge

import dask_stability as dst
from tests import chaos
from tests.conftest import local_cluster
from tests.helpers import Probe, audit, contents, fits, per_task, resample, wait_until


def n_records(store):
    return len(list(store.glob("records/*/*.*.json")))


@pytest.mark.slow
@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signalled_driver_stops_promptly_leaves_no_worker_and_resumes(tmp_path, sent):
    store = tmp_path / "run"
    with chaos.driver("audit", store, 40, seconds=0.3) as process:
        wait_until(lambda: n_records(store) >= 3)
        with pytest.raises(dst.StoreError, match="Another process"):
            chaos.run("audit", store, 40)
        partial = dst.open_predictions(store, partial=True)["bootstrap"].compute()
        family = psutil.Process(process.pid).children(recursive=True)
        os.kill(process.pid, sent)
        process.join(5)
        assert process.exitcode not in (0, None)
    wait_until(lambda: not any(map(is_alive, family)), 5)
    expected, n_done = chaos.run("audit", None, 40), n_records(store)
    assert_array_equal(partial, expected["bootstrap"].sel(refit=partial["refit"]))
    assert n_done < 40
    xr.testing.assert_equal(chaos.run("audit", store, 40), expected)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.slow
def test_random_kills_and_corruptions(tmp_path):
    assert sum(chaos.campaign(tmp_path, n_faults=16, seed=0).values()) == 16


def test_a_full_disk_gives_a_clear_error_and_loses_nothing(regression, tmp_path, serial):
    X, y = regression
    points = np.tile(X, (50, 1))
    with per_task(4):
        audit(Ridge(), X, y, 6, X_eval=points, store=tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))  # writes now fail halfway
    try:
        with pytest.raises(dst.StoreError, match=r"Cannot write.*same call"):
            audit(Ridge(), X, y, X_eval=points, store=tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not [path for path in contents(tmp_path) if "partial" in path.name]
    expected = audit(Ridge(), X, y, X_eval=points)["bootstrap"]
    assert_array_equal(dst.open_predictions(tmp_path, partial=True)["bootstrap"], expected[:6])
    assert_array_equal(audit(Ridge(), X, y, X_eval=points, store=tmp_path)["bootstrap"], expected)


def test_workers_that_cannot_see_the_store_say_so(regression, client):
    with pytest.raises(dst.StoreError, match="cannot see the store"):
        audit(Ridge(), *regression, store="memory://only-the-driver")


def test_a_relative_path_means_the_drivers_and_a_reopened_store_is_fresh(
    regression, client, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    held = audit(Ridge(), *regression, 4, store="a b#é").persist()
    longer = audit(Ridge(), *regression, 9, store="a b#é")
    assert_array_equal(dst.open_predictions(tmp_path / "a b#é")["bootstrap"], longer["bootstrap"])
    xr.testing.assert_allclose(
        dst.corrected_performance(held), dst.corrected_performance(longer.isel(refit=slice(4)))
    )


class CountsArrivals(Probe):
    """Logs each time that it is unpickled, which is each time that the run's data arrives."""

    def __setstate__(self, state):
        super().__setstate__(state)
        with open(f"{self.log}.arrivals", "a") as file:
            file.write(f"{os.getpid()}\n")


@pytest.mark.slow
def test_the_data_reaches_each_worker_once(regression, client, tmp_path, one_per_task):
    log = tmp_path / "log"
    client.amm.stop()  # it may drop an idle worker's copy, which then has to be fetched again
    try:
        audit(CountsArrivals(log), *regression, 1200)
    finally:
        client.amm.start()
    workers = set(fits(log)) - {str(os.getpid())}
    arrivals = [pid for pid in fits(tmp_path / "log.arrivals") if pid in workers]
    assert sorted(arrivals) == sorted(workers) and len(workers) == 2


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["audit", "search"])
def test_a_run_outlives_an_empty_start_and_the_loss_of_every_worker(kind, tmp_path, capsys):
    expected = chaos.run(kind, None, 24).compute()
    with (
        local_cluster(0) as cluster,
        cluster.get_client() as client,
        ThreadPoolExecutor(1) as thread,
    ):
        running = thread.submit(chaos.run, kind, tmp_path, 24, 0.2)
        wait_until(lambda: "no workers" in capsys.readouterr().err)
        cluster.scale(2)
        wait_until(lambda: n_records(tmp_path) >= 4)
        for pid in client.run(os.getpid).values():
            os.kill(pid, signal.SIGKILL)
        xr.testing.assert_equal(running.result(120).compute(), expected)


@pytest.mark.slow
def test_a_cluster_that_loses_its_workers_for_good_can_time_out(tmp_path):
    with (
        local_cluster(1) as cluster,
        cluster.get_client(),
        dask.config.set({"stability.no-workers-timeout": "2s"}),
    ):
        cluster.wait_for_workers(1)
        threading.Thread(
            target=lambda: (wait_until(lambda: n_records(tmp_path)), cluster.scale(0))
        ).start()
        with pytest.raises(dst.ClusterError, match="no workers"):
            chaos.run("audit", tmp_path, 200, 0.3)
    assert dst.open_predictions(tmp_path, partial=True).sizes["refit"] > 0


@pytest.mark.slow
def test_a_refit_that_crashes_its_worker_is_isolated_and_named(regression, tmp_path):
    X, y = regression
    model = Probe(None, "crash", y[resample(4, 80)].sum())
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        local_cluster() as cluster,
        cluster.get_client(),
    ):
        with (
            per_task(3),
            pytest.raises(dst.RefitError, match="Refit 4 failed: it killed its worker"),
        ):
            audit(model, X, y, store=tmp_path)
        with pytest.warns(dst.StabilityWarning, match="1 of 12"):
            skipped = audit(model, X, y, store=tmp_path, on_error="skip")["bootstrap"].compute()
    assert_array_equal(skipped, audit(Probe(), X, y)["bootstrap"].drop_sel(refit=4))
