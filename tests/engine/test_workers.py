"""Workers fit the driver's model, whatever the driver has done since it imported that."""

import importlib
import os
import subprocess
import sys
import threading

import dask
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge
from sklearn.tree import DecisionTreeRegressor

import dask_stability as dst
from dask_stability.engine import schedulers
from dask_stability.engine.pool import POOL
from dask_stability.study import sample
from tests.helpers import Probe, audit, fits, per_task

pytestmark = pytest.mark.thorough

MODEL = """
import os
import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.linear_model import Ridge
import their_config

COLUMNS = np.arange(4)
SCALE = 1

class Model(RegressorMixin, BaseEstimator):
    def __init__(self, log, imports_late=False):
        self.log, self.imports_late = log, imports_late

    def fit(self, X, y):
        with open(self.log, "a") as file:
            print(os.getpid(), file=file)
        config = __import__("their_config") if self.imports_late else their_config
        self.ridge_ = Ridge(config.ALPHA).fit(X[:, COLUMNS], y)
        return self

    def predict(self, X):
        return SCALE * self.ridge_.predict(X[:, COLUMNS])
"""


@pytest.fixture
def theirs(tmp_path, monkeypatch, one_per_task):
    """A user's model, with a setting changed, an array changed, and an edit saved since import."""
    (tmp_path / "their_config.py").write_text("ALPHA = 1")
    (tmp_path / "their_model.py").write_text(MODEL)
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("their_model")
    module.their_config.ALPHA, module.COLUMNS = 50, np.array([0, 1])
    (tmp_path / "their_model.py").write_text(MODEL.replace("SCALE = 1", "SCALE = 70"))
    yield module
    del sys.modules["their_model"], sys.modules["their_config"]


@pytest.fixture
def processes(monkeypatch):
    monkeypatch.setattr(
        schedulers.ThisMachine, "_deserves_processes", lambda self, seconds, _: seconds > 0
    )
    with dask.config.set(num_workers=2):
        yield
    POOL.stop()


def check(model, regression, log):
    """Compare with the model that the driver has, and return the other processes that fitted."""
    X, y = regression
    assert_allclose(audit(model, X, y)["bootstrap"], audit(Ridge(50), X[:, :2], y)["bootstrap"])
    return set(fits(log)) - {str(os.getpid())}


@pytest.mark.parametrize("place", ["processes", "client"])
def test_the_drivers_state_reaches_every_worker(place, theirs, regression, tmp_path, request):
    request.getfixturevalue(place)
    assert check(theirs.Model(tmp_path / "log"), regression, tmp_path / "log")


@pytest.mark.slow
def test_state_that_cannot_travel_keeps_the_run_in_the_driver(
    theirs, regression, tmp_path, processes
):
    check(theirs.Model(tmp_path / "log", imports_late=True), regression, tmp_path / "log")
    theirs.their_config.connection = (line for line in [])  # which no pickle takes
    check(theirs.Model(tmp_path / "log"), regression, tmp_path / "log")


def test_a_cluster_that_fits_another_model_stores_nothing(theirs, regression, tmp_path, client):
    model, store = theirs.Model(tmp_path / "log", imports_late=True), tmp_path / "run"
    client.run(lambda folder: sys.path.append(folder), str(tmp_path))
    with pytest.raises(dst.ClusterError, match="another model than the driver"):
        audit(model, *regression, store=store)
    assert not list(store.glob("records/*/*.*.json"))


TREE = """
import their_package.config
from sklearn.tree import DecisionTreeRegressor

class Tree(DecisionTreeRegressor):
    def fit(self, X, y):
        self.max_features = their_package.config.N_COLUMNS
        return super().fit(X, y)
"""


@pytest.mark.parametrize(
    "place",
    [
        "client",
        pytest.param("processes", marks=pytest.mark.slow),
        pytest.param("processes, with no pickle", marks=pytest.mark.slow),
    ],
)
def test_a_package_whose_model_memorises_its_rows(
    place, regression, tmp_path, monkeypatch, request
):
    (package := tmp_path / "their_package").mkdir()
    for name, text in {"__init__": "", "config": "N_COLUMNS = 1", "model": TREE}.items():
        (package / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    for name in [name for name in sys.modules if name.startswith("their_package")]:
        del sys.modules[name]
    theirs = importlib.import_module("their_package.model")
    theirs.their_package.config.N_COLUMNS = 4
    theirs.their_package.config.lock = threading.Lock() if "no pickle" in place else None
    expected = audit(DecisionTreeRegressor(), *regression, engine="sklearn")["bootstrap"].values
    request.getfixturevalue(place.partition(",")[0])
    with per_task(1):
        assert_allclose(audit(theirs.Tree(), *regression)["bootstrap"], expected)


@pytest.mark.slow
def test_large_arrays_reach_processes_whole(processes, one_per_task, monkeypatch):
    monkeypatch.setattr(sample, "_LARGE_SIZE", 0)
    X = np.random.default_rng(0).normal(size=(600_000, 4))
    options = {"X_eval": X[:5], "engine": "sklearn"}
    found = audit(Ridge(), X, X[:, 0] ** 2, 4, **options)["bootstrap"].values
    with dask.config.set(scheduler="synchronous"):
        assert_allclose(found, audit(Ridge(), X, X[:, 0] ** 2, 4, **options)["bootstrap"])


class Hoards(Probe):
    """Grows its process past the point at which loky starts another."""

    def fit(self, X, y):
        if os.getpid() != self.trigger:
            vars(sys).setdefault("hoard", []).append(np.ones(2**25))
        return super().fit(X, y)


@pytest.mark.slow
def test_a_process_that_is_renewed_carries_on(regression, processes, one_per_task, tmp_path):
    found = audit(Hoards(tmp_path / "log", trigger=os.getpid(), seconds=0.6), *regression)
    assert len(set(fits(tmp_path / "log"))) > 3
    assert_allclose(found["bootstrap"], audit(Probe(), *regression)["bootstrap"])


LIMITED = """
import resource, psutil, numpy as np, dask_stability as dst
from sklearn.linear_model import Ridge
X = np.ones((50_000, 1))
dst.bootstrap_predictions(Ridge(), X[:9], X[:9], n_bootstrap=2)
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30, -1))
dst.bootstrap_predictions(Ridge(), X, X, n_bootstrap=4000)
"""


@pytest.mark.slow
def test_the_memory_guard_knows_ulimit():
    done = subprocess.run([sys.executable, "-c", LIMITED], capture_output=True, text=True)
    assert "InputError" in done.stderr and "Pass store=" in done.stderr
