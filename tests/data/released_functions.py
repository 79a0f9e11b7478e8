"""Calls with a FunctionModel, whose description in release 0.2.0 held a digest of its numbers.

Their stores were written by calling ``write()`` with that release installed.
"""

import shutil
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import dask_stability as dst

ARCHIVE = Path(__file__).with_name("format-2-functions.zip")
X = np.random.default_rng(0).normal(size=(40, 4))
y = X[:, 0] + np.random.default_rng(1).normal(size=40)
SETTINGS = {"least": 0.1}


def selection(shrinkage):
    def select(X, y):
        coef = np.linalg.lstsq(X, y)[0]
        return np.where(np.abs(coef) > SETTINGS["least"], shrinkage * coef, 0)

    return dst.FunctionModel(select, lambda coef, X: X @ coef)


def call(model, n, **options):
    return dst.bootstrap_predictions(model, X, y, n_bootstrap=n, random_state=0, **options)


PIPELINE = make_pipeline(StandardScaler(), selection(1))
CALLS = {
    "alone": partial(call, selection(1)),
    "grid": partial(call, PIPELINE, param_grid={"functionmodel": [selection(1), selection(0.5)]}),
}


def write():
    with tempfile.TemporaryDirectory() as folder:
        for name, run in CALLS.items():
            run(12, store=Path(folder, name))
        shutil.make_archive(str(ARCHIVE.with_suffix("")), "zip", folder)
