"""A run inside other parallel work finishes, and Ctrl-C does not wait."""

import subprocess
import sys

import pytest
from numpy.testing import assert_allclose
from sklearn.ensemble import RandomForestRegressor

import dask_stability as dst
from tests.helpers import audit

PRELUDE = """
import multiprocessing, os, signal, threading, time, numpy as np, dask_stability as dst
from sklearn.linear_model import Ridge
X = np.random.default_rng(0).normal(size=(50, 2))
class Slow(Ridge):
    def fit(self, X, y):
        time.sleep(0.3)
        return super().fit(X, y)
def mape(alpha):
    return dst.bootstrap_instability(Slow(alpha), X, X[:, 0], None, None, 14, 0)["mape"]
expected = dst.bootstrap_instability(Ridge(2), X, X[:, 0], None, None, 14, 0)["mape"]
def check(alpha=2):
    assert abs(mape(alpha) - expected) < 1e-9
def in_a_child():
    child = multiprocessing.get_context("fork").Process(target=check)
    child.start()
    child.join()
    assert child.exitcode == 0
from distributed import Client
LOCAL = dict(n_workers=2, threads_per_worker=1, processes=False)
LOCAL |= dict(protocol="tcp://", host="127.0.0.1", dashboard_address="127.0.0.1:0")
"""
SCRIPTS = {
    "dask tasks": "with Client(**LOCAL) as c: c.gather(c.map(check, [2] * 3, pure=False))",
    "a pool": "multiprocessing.get_context('fork').Pool(1).map(check, [2])",
    "a child forked after a run": "check(); in_a_child(); check()",
    "a child forked beside a client": "with Client(**LOCAL): in_a_child()",
    "joblib": "import joblib; joblib.Parallel(2)(joblib.delayed(check)() for _ in range(2))",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SCRIPTS)
def test_an_audit_runs_inside_other_parallel_work(name):
    assert (
        subprocess.run([sys.executable, "-c", PRELUDE + SCRIPTS[name]], timeout=90).returncode == 0
    )


def test_a_search_is_audited_on_a_cluster(regression, request):
    search = dst.EnsembleSearchCV(RandomForestRegressor(5, random_state=0), {"max_depth": [1, 3]})
    expected = audit(search, *regression, 4)["bootstrap"].values
    request.getfixturevalue("client")
    assert_allclose(audit(search, *regression, 4)["bootstrap"], expected)


INTERRUPTED = """
import os, signal, sys, threading, dask, numpy as np, dask_stability as dst
from sklearn.linear_model import Ridge
signal.signal(signal.SIGINT, signal.default_int_handler)
never = threading.Event()  # which also keeps the model out of other processes
class Stuck(Ridge):
    def fit(self, X, y):
        if threading.current_thread() is not threading.main_thread():
            os.kill(os.getpid(), signal.SIGINT) if next(first, False) else None
            never.wait()
        never.wait(0.7)
        return super().fit(X, y)
first, X = iter([True]), np.random.default_rng(0).normal(size=(50, 2))
try:
    with dask.config.set(num_workers=2):
        dst.bootstrap_predictions(Stuck(), X, X[:, 0], n_bootstrap=9)
except KeyboardInterrupt:
    sys.exit(7)
"""


@pytest.mark.slow
def test_ctrl_c_does_not_wait_for_refits_in_threads():
    assert subprocess.run([sys.executable, "-c", INTERRUPTED], timeout=60).returncode == 7
