"""Estimators that count, fail, crash or dawdle, and small tools for looking at stores."""

import os
import time
import warnings
from collections.abc import Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import dask
import numpy as np
from scipy.special import expit
from sklearn.base import BaseEstimator, RegressorMixin

import dask_stability as dst
from dask_stability.store.manifest import Entry

ROOT = Path(__file__).parent.parent


class Probe(RegressorMixin, BaseEstimator):
    """Least squares that logs each fit, and misbehaves when its outcomes sum to ``trigger``."""

    def __init__(self, log=None, action=None, trigger=None, seconds=0.0):
        self.log, self.action, self.trigger, self.seconds = log, action, trigger, seconds

    def fit(self, X, y):
        if self.log:
            with open(self.log, "a") as file:
                file.write(f"{os.getpid()}\n")
        time.sleep(self.seconds)
        self.coef_ = np.linalg.lstsq(X, y)[0]
        if self.action == "warn":
            warnings.warn(f"did not settle after {len(np.unique(y))} steps", RuntimeWarning, 1)
        elif y.sum() == self.trigger and self.action == "raise":
            raise ArithmeticError("unlucky sample")
        elif y.sum() == self.trigger and self.action == "crash":
            os._exit(3)
        elif y.sum() == self.trigger and self.action == "nan":
            self.coef_ *= np.nan
        return self

    def predict(self, X):
        return X @ self.coef_


def fits(log):
    """The process id of each fit since the last call."""
    lines = log.read_text().split() if log.exists() else []
    log.unlink(missing_ok=True)
    return lines


def resample(index, n_rows, seed=0):
    """The rows of a refit, by the documented recipe."""
    seeds = np.random.default_rng(seed).integers(2**31 - 1, size=index + 1)
    return np.random.RandomState(seeds[index]).randint(0, n_rows, n_rows)


def audit(model, X, y, n=12, **options):
    return dst.bootstrap_predictions(model, X, y, **{"n_bootstrap": n, "random_state": 0} | options)


def per_task(length):
    return dask.config.set({"stability.refits-per-task": length})


def contents(folder):
    return {p: p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()}


@contextmanager
def no_compute():
    def refuse(*args, **kwargs):
        raise AssertionError("Something was computed.")

    with dask.config.set(scheduler=refuse):
        yield


@contextmanager
def task_names():
    """Collect the name of every task that runs."""
    names = []

    def recording(graph, keys, **options):
        tasks = graph if isinstance(graph, Mapping) else graph.__dask_graph__()
        names.extend(key[0].split("-")[0] for key in tasks if isinstance(key, tuple))
        return dask.get(graph, keys, **options)

    with dask.config.set(scheduler=recording):
        yield names


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def patients(seed, n=300):
    """Six predictors, and an event in about a quarter of the rows."""
    random = np.random.default_rng(seed)
    X = random.normal(size=(n, 6))
    return X, (random.random(n) < expit(1.5 * X[:, 0] - 1.3)).astype(int)


def risk_audit(model, X, y, n=40, **options):
    return audit(model, X, y, n, prediction_method="predict_proba", **options)


def begin_in_format_2(monkeypatch):
    """Have new candidates count as begun by release 0.2.0."""
    today = Entry.of
    monkeypatch.setattr(Entry, "of", lambda *given: replace(today(*given), format_version=2))
