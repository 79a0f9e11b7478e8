"""Results do not depend on how tasks are scheduled, and trouble in a refit is reported."""

import os
import re
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import dask
import numpy as np
import pytest
import threadpoolctl
import xarray as xr
from numpy.testing import assert_array_equal
from sklearn.ensemble import BaggingRegressor
from sklearn.linear_model import Ridge
from sklearn.tree import DecisionTreeRegressor, ExtraTreeRegressor

import dask_stability as dst
from dask_stability.api.search.planning import CandidatesFailedWarning
from dask_stability.engine.isolation import isolated, repeat_warnings
from tests import helpers
from tests.helpers import Probe, audit, fits, per_task, resample, task_names


@pytest.mark.parametrize("model", [ExtraTreeRegressor(), DecisionTreeRegressor(max_features=2)])
def test_every_scheduler_and_batch_size_gives_the_same_tensor(regression, model, client, tmp_path):
    with dask.config.set(scheduler="synchronous"):
        expected = audit(model, *regression).compute()
    for scheduler in "threads", client:
        for length, store in (1, None), (5, tmp_path / type(scheduler).__name__), (None, None):
            with dask.config.set(scheduler=scheduler), per_task(length):
                xr.testing.assert_identical(
                    audit(model, *regression, store=store).compute(), expected
                )


def test_one_delayed_task_per_refit(regression, one_per_task):
    with task_names() as names:
        audit(Ridge(), *regression, 9)
    assert names.count("refit") == 9


def test_cheap_refits_share_tasks_and_slow_ones_do_not(regression):
    with task_names() as cheap:
        audit(Ridge(), *regression, 400)
    with task_names() as slow:
        audit(Probe(seconds=0.15), *regression, 3)
    assert cheap.count("refit") < 40 and slow.count("refit") == 3


@pytest.mark.parametrize(
    ("action", "cause"), [("raise", "ArithmeticError: unlucky"), ("nan", "NaN")]
)
def test_a_failure_stops_the_run_or_is_left_out_and_counted(
    regression, tmp_path, serial, action, cause
):
    X, y = regression
    model, clean = Probe(None, action, y[resample(6, 80)].sum()), audit(Probe(), X, y)
    with per_task(4), pytest.raises(dst.RefitError, match=f"Refit 6 failed.*{cause}"):
        audit(model, X, y, store=tmp_path)
    assert store_refits(tmp_path) >= {4, 5}
    with pytest.warns(dst.StabilityWarning, match="1 of 12 refits failed"):
        skipped = audit(model, X, y, store=tmp_path, on_error="skip")
        figures = dst.bootstrap_instability(model, X, y, None, None, 12, 0, on_error="skip")
    assert_array_equal(skipped["bootstrap"], clean["bootstrap"].drop_sel(refit=6))
    assert (figures["n_failed_refits"], figures["n_fit_attempts"]) == (1, 13)
    assert figures["mape"] == pytest.approx(float(dst.summarize(clean.drop_sel(refit=6))["mape"]))
    with pytest.raises(dst.RefitError, match="Refit 6"):
        audit(model, X, y, store=tmp_path)


def store_refits(store):
    return set(dst.open_predictions(store, partial=True)["refit"].values)


def test_failed_pilots_come_back_from_workers_and_the_others_run(regression, client):
    bagging = BaggingRegressor(Ridge(), 4, random_state=0)
    search = dst.EnsembleSearchCV(bagging, {"estimator__alpha": [-1, 1, -2]})
    with pytest.warns(dst.StabilityWarning, match="2 of 3 candidates failed.*Got -1.*Got -2"):
        scores = search.fit(*regression).cv_results_["mean_test_score"]
    alone = dst.EnsembleSearchCV(bagging, {"estimator__alpha": [1]}).fit(*regression)
    assert_array_equal(scores, [np.nan, alone.best_score_, np.nan])


def test_a_stored_warning_keeps_its_class_when_that_has_moved():
    said = "CandidatesFailedWarning:1 of 2 candidates failed"
    stored = {f"dask_stability.search.failures:{said}": 4, "dask_stability.old:GoneWarning:so": 1}
    with pytest.warns(dst.StabilityWarning) as caught:
        repeat_warnings(Counter(stored | {f"{CandidatesFailedWarning.__module__}:{said}": 2}))
    assert [(each.category, str(each.message), each.filename) for each in caught] == [
        (CandidatesFailedWarning, "1 of 2 candidates failed (in 6 fits)", __file__),
        (dst.StabilityWarning, "so (in 1 fit)", __file__),
    ]


def test_warnings_come_back_once_with_their_count(regression, client):
    with pytest.warns(RuntimeWarning) as caught:
        audit(Probe(action="warn"), *regression)
    assert [str(w.message).endswith("(in 13 fits)") for w in caught] == [True]


def most_threads(model, X):
    return np.full(len(X), max(pool["num_threads"] for pool in threadpoolctl.threadpool_info()))


@pytest.fixture
def two_blas_threads():
    """Even where the environment asks for one. A thread that sets this would keep control of it."""
    with ThreadPoolExecutor(1) as thread:
        limit = thread.submit(threadpoolctl.threadpool_limits, 2, "blas").result()
    yield
    with ThreadPoolExecutor(1) as thread:
        thread.submit(limit.restore_original_limits).result()


@pytest.mark.usefixtures("two_blas_threads", "one_per_task")
@pytest.mark.parametrize("scheduler", ["synchronous", "threads"])
def test_refits_get_one_thread_and_the_limit_is_lifted_afterwards(regression, scheduler):
    before = threadpoolctl.threadpool_info()
    with dask.config.set(scheduler=scheduler):
        assert audit(Ridge(), *regression, prediction_method=most_threads)["bootstrap"].max() == 1
    assert threadpoolctl.threadpool_info() == before


@pytest.mark.usefixtures("two_blas_threads")
def test_the_limit_is_lifted_if_the_first_fit_to_start_is_not_the_last_to_end():
    before, first, last = threadpoolctl.threadpool_info(), isolated(1), isolated(1)
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        one.submit(first.__enter__).result()
        other.submit(last.__enter__).result()
        one.submit(first.__exit__, None, None, None).result()
        assert other.submit(most_threads, None, [0]).result() == 1
        other.submit(last.__exit__, None, None, None).result()
        assert threadpoolctl.threadpool_info() == before


OFFSET = 0


class ReadsAGlobal(Probe):
    def predict(self, X):
        return super().predict(X) + OFFSET


@pytest.mark.skipif(os.cpu_count() < 2, reason="needs two cores")
@pytest.mark.slow
def test_long_runs_use_processes_that_see_the_drivers_globals(regression, tmp_path, monkeypatch):
    monkeypatch.setitem(globals(), "OFFSET", 100)
    log = tmp_path / "log"
    result = audit(ReadsAGlobal(log, seconds=0.2), *regression, 24)
    assert len(set(fits(log)) - {str(os.getpid())}) >= 2
    assert_array_equal(result["bootstrap"], audit(Probe(), *regression, 24)["bootstrap"] + 100)


@pytest.mark.slow
def test_a_refit_that_kills_a_local_process_is_named(regression, tmp_path):
    X, y = regression
    model = Probe(None, "crash", y[resample(21, 80)].sum(), seconds=0.15)
    with per_task(2), pytest.raises(dst.RefitError, match="Refit 21 failed: it killed its worker"):
        audit(model, X, y, 26, store=tmp_path)
    assert store_refits(tmp_path) == set(range(26)) - {21}


SCRIPT = """
import sys, numpy as np, dask_stability as dst
from tests.helpers import Probe
class Mine(Probe): pass
print("top level")
X = np.random.default_rng(0).normal(size=(30, 2))
print(dst.bootstrap_predictions(Mine(seconds=0.2), X, X[:, 0], n_bootstrap=48).sizes["refit"])
"""


@pytest.mark.slow
def test_a_script_needs_no_main_guard_and_logs_plain_progress(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    environment = os.environ | {"PYTHONPATH": str(helpers.ROOT)}
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.stdout == "top level\n48\n"
    assert re.search(r" (\d+) of \1 trial refits", done.stderr)  # the seed decides how many
    assert "48 of 48 refits" in done.stderr and "\r" not in done.stderr


def test_importing_and_help_load_no_heavy_library():
    code = (
        "import sys, dask_stability; from dask_stability.cli.main import cli\n"
        "cli(['audit', '--help'], standalone_mode=False)\n"
        "sys.exit(bool({'numpy', 'dask', 'pandas'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0
