import logging
import os

import dask
import matplotlib
import numpy as np
import pytest
from hypothesis import settings

matplotlib.use("Agg")
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call():
    """Local workers start anew whenever the environment changes, which costs seconds a test."""
    os.environ.pop("PYTEST_CURRENT_TEST", None)
    return (yield)


@pytest.fixture
def regression():
    random = np.random.default_rng(0)
    X = random.normal(size=(80, 4))
    return X, X @ [2.0, -1.0, 0.5, 0.0] + random.normal(size=80)


@pytest.fixture
def binary(regression):
    X, y = regression
    return X, np.where(y + np.random.default_rng(1).normal(0, 2, len(y)) > 0, "yes", "no")


@pytest.fixture
def serial():
    """Run tasks in this thread, so that a test can count fits."""
    with dask.config.set(scheduler="synchronous"):
        yield


@pytest.fixture
def one_per_task():
    with dask.config.set({"stability.refits-per-task": 1}):
        yield


def local_cluster(n_workers=2):
    from distributed import LocalCluster

    with dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}):
        return LocalCluster(
            n_workers=n_workers,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            silence_logs=logging.CRITICAL,
        )


@pytest.fixture(scope="session")
def _cluster():
    with local_cluster() as cluster:
        yield cluster


@pytest.fixture
def client(_cluster):
    with _cluster.get_client() as client:
        client.wait_for_workers(2)
        yield client
