"""Another processor's rounding is no change to the model; another library or setting is."""

import os
import pickle
import platform
import subprocess
import sys
from types import ModuleType

import numpy as np
import pytest
from numpy.testing import assert_allclose

import dask_stability as dst
from dask_stability.engine import workload
from dask_stability.fitting.agreement import Verdict, compare
from dask_stability.store import manifest
from dask_stability.study.plan import NAMED
from tests.helpers import Probe, audit, resample

X = np.random.default_rng(0).normal(size=(80, 4))
Y = X[:, 0] + np.random.default_rng(1).normal(size=80)


@pytest.fixture
def machine(monkeypatch, serial):
    """A library whose fits are off by ``error``, and by far more in the refits ``tipped``."""
    library = ModuleType("their_solver")
    vars(library).update(__file__="/site-packages/their_solver.py", __version__="1.0")
    vars(library).update(processor="first", error=0.0, tipped=[])
    monkeypatch.setitem(sys.modules, "their_solver", library)
    monkeypatch.setattr(workload, "processor_kind", lambda threads: library.processor)
    return library


class Solved(Probe):
    unused = 0

    def fit(self, X, y):
        import their_solver

        is_tipped = y.sum() in [Y[resample(refit, 80)].sum() for refit in their_solver.tipped]
        super().fit(X, y)
        self.coef_ += their_solver.error + is_tipped
        return self


def bootstrap(n=9, **options):
    record = {"named": lambda model: {"first": model.coef_[0]}}
    return audit(Solved(), X, Y, n, resampling="bootstrap", record=record, **options)


CASES = pytest.mark.parametrize(
    ("change", "is_accepted"),
    [
        ({"error": 1e-3}, False),
        ({"tipped": [0]}, False),
        ({"processor": "second", "error": 1e-3}, True),
        ({"processor": "second", "error": 1e-3, "tipped": [0]}, True),
        ({"processor": "second", "error": 0.03}, False),
        ({"processor": "second", "tipped": [0, 2, 4]}, False),
    ],
)


@CASES
def test_a_replay_allows_for_rounding_only_on_another_processor(
    machine, tmp_path, change, is_accepted
):
    stored = bootstrap(store=tmp_path).compute()
    vars(machine).update(change)
    if is_accepted:
        longer = bootstrap(12, store=tmp_path)
        assert_allclose(longer["bootstrap"][:9], stored["bootstrap"])
        assert (longer["original"] == stored["original"]).all()
        vars(machine).update(processor="first", error=0.0, tipped=[])
        assert bootstrap(14, store=tmp_path).sizes["refit"] == 14
    else:
        with pytest.raises(dst.StoreMismatchError, match="no longer gives"):
            bootstrap(12, store=tmp_path)


def test_after_an_edit_no_refit_may_differ_and_the_original_is_made_again(
    machine, tmp_path, monkeypatch
):
    bootstrap(store=tmp_path)
    monkeypatch.setattr(Solved, "unused", "edited")
    vars(machine).update(processor="second", error=1e-3, tipped=[3])
    with pytest.raises(dst.StoreMismatchError, match=r"refit 3 .*unused in Solved.*processor"):
        bootstrap(store=tmp_path)
    machine.tipped = []
    assert_allclose(bootstrap(store=tmp_path)["original"], bootstrap()["original"])


def on_a_worker(monkeypatch, become_worker):
    """Open a run's payload as a cluster's worker would, once the driver has packed it."""
    opened = workload.Payload.__call__

    def call(payload, task):
        monkeypatch.setattr(workload.Payload, "__call__", opened)
        payload.workload.n_reference_fits = 3
        frames = payload.frames
        become_worker()
        with monkeypatch.context() as same_classes:  # unpickling would overwrite their methods
            same_classes.setattr(pickle, "loads", lambda *_, **__: payload.workload)
            return workload.Payload(None, frames=frames)(task)

    monkeypatch.setattr(workload.Payload, "__call__", call)
    return bootstrap()


@CASES
def test_so_does_a_worker(machine, monkeypatch, change, is_accepted):
    def run():
        return on_a_worker(monkeypatch, lambda: vars(machine).update(change))

    if is_accepted:
        assert run().sizes["refit"] == 9
    else:
        with pytest.raises(dst.ClusterError, match="another model than the driver"):
            run()


def test_a_worker_needs_the_drivers_version_of_each_library(machine, monkeypatch):
    def upgrade():
        machine.__version__ = "2.0"
        ours = manifest.library_versions() | {"dask-stability": "99"}
        monkeypatch.setattr(manifest, "library_versions", lambda: ours)

    with pytest.raises(dst.ClusterError, match=r"has dask-stability 99, their_solver 2.0 but"):
        on_a_worker(monkeypatch, upgrade)


@pytest.mark.slow
def test_a_real_worker_with_another_xgboost_is_refused(client, monkeypatch):
    xgboost = pytest.importorskip("xgboost")
    monkeypatch.setattr(xgboost, "__version__", "0.1")
    with pytest.raises(dst.ClusterError, match=r"the driver has xgboost 0\.1"):
        audit(xgboost.XGBRegressor(n_estimators=2), X, Y)


@pytest.mark.parametrize(("n_flipped", "verdict"), [(1, Verdict.SAME), (9, Verdict.APART)])
def test_a_few_labels_may_flip(n_flipped, verdict):
    refits = [{"labels": row} for row in np.random.default_rng(0).integers(2, size=(5, 1, 100))]
    flipped = {"labels": refits[0]["labels"] ^ (np.arange(100) < n_flipped)}
    assert compare(refits[0], lambda: flipped, lambda: refits) is verdict


def test_one_point_or_one_choice_that_is_far_off_is_no_rounding():
    refits = [{"risks": row} for row in np.random.default_rng(0).normal(size=(5, 1, 10_000))]
    one_off = {"risks": refits[0]["risks"] + (np.arange(10_000) == 0)}
    assert compare(refits[0], lambda: one_off, lambda: refits) is Verdict.APART
    gini, entropy = ({NAMED: np.array([{"best": {"criterion": c}}])} for c in ("gini", "entropy"))
    assert compare(gini, lambda: entropy, lambda: [gini, entropy]) is Verdict.APART


UNSCALED = """
import sys, dask, dask_stability as dst
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression

class Logistic(LogisticRegression):
    pass

X, y = load_breast_cancer(return_X_y=True)
dask.config.set(scheduler="synchronous")
dst.bootstrap_predictions(
    Logistic(max_iter=2000), X[:, :10], y, n_bootstrap=int(sys.argv[1]), random_state=0,
    prediction_method="predict_proba", resampling="bootstrap", store="run",
)
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="It imitates two kinds of x86.")
def test_a_run_resumes_on_another_kind_of_processor(tmp_path):
    older = {"OPENBLAS_CORETYPE": "Nehalem", "NUMBA_CPU_NAME": "generic"}
    for n_refits, kind in ("6", {}), ("9", older), ("12", {}):
        command = [sys.executable, "-c", UNSCALED, n_refits]
        subprocess.run(command, cwd=tmp_path, env=os.environ | kind, check=True)
    assert dst.open_predictions(tmp_path / "run").sizes["refit"] == 12
