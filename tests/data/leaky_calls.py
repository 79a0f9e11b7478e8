"""Calls whose resamples, in release 0.2.0, held copies that leak.

Their stores were written by calling ``write()`` with that release installed.
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.linear_model import LassoCV
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsRegressor

import dask_stability as dst

ARCHIVE = Path(__file__).with_name("format-2-copies.zip")
X = np.random.default_rng(0).normal(size=(90, 2))
y = X[:, 0] / 2 + np.random.default_rng(1).normal(size=90)


class Tuned(RegressorMixin, BaseEstimator):
    def fit(self, X, y):
        self.search_ = GridSearchCV(KNeighborsRegressor(), {"n_neighbors": [1, 20]}).fit(X, y)
        return self

    def predict(self, X):
        return self.search_.predict(X)


def call(model):
    return lambda n, **options: dst.bootstrap_predictions(
        model, X, y, n_bootstrap=n, random_state=0, **options
    )


CALLS = {
    "stopping": call(GradientBoostingRegressor(n_estimators=5, n_iter_no_change=2)),
    "grid": call(GridSearchCV(LassoCV(alphas=5), {"cv": [3]}, cv=2)),
    "tuned": call(Tuned()),
}


def write():
    with tempfile.TemporaryDirectory() as folder:
        for name, run in CALLS.items():
            run(3, store=Path(folder, name))
        shutil.make_archive(str(ARCHIVE.with_suffix("")), "zip", folder)
