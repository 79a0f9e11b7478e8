"""Calls whose stores, as the first release wrote them, are kept in ``format-1-calls.zip``.

The archive was made with that release on the path, by ``python released_calls.py``.
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import BaggingRegressor, RandomForestClassifier
from sklearn.linear_model import Lasso, LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.multioutput import RegressorChain
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import TargetEncoder

import dask_stability as dst

ARCHIVE = Path(__file__).with_name("format-1-calls.zip")
_random = np.random.default_rng(0)
X = pd.DataFrame(_random.normal(size=(40, 2)), columns=["a", "b"])
Y = X["a"] + _random.normal(size=40)
GROUPS, WEIGHTS = _random.permutation(40) // 4, 1 + 3.0 * (Y > 0)


def _audit(model, X=X, y=Y, **options):
    return lambda n, **more: dst.bootstrap_predictions(
        model, X, y, n_bootstrap=n, random_state=0, **options, **more
    )


def _members(ensemble, y=Y, **options):
    return lambda n, **more: dst.ensemble_predictions(
        ensemble.set_params(n_estimators=n, random_state=0), X, y, **options, **more
    )


def _frontier(n, **more):
    grid = {"alpha": [1, 9.0]}
    dst.stability_frontier(Ridge(), grid, X, Y, n_bootstrap=n, random_state=0, **more)
    return dst.open_predictions(more["store"])


_TUNED = GridSearchCV(KNeighborsRegressor(), {"n_neighbors": [1, 3, 9]}, cv=3)
#: Each takes a number of refits and a store.
CALLS = {
    "lasso": _audit(Lasso(0.1)),
    "weighted": _audit(
        LogisticRegression(), y=Y > 0, sample_weight=WEIGHTS, prediction_method="predict_proba"
    ),
    "tuned": _audit(_TUNED),
    "frontier": _frontier,
    "forest": _members(RandomForestClassifier(), Y > 0, cv=2),
    "bagged ridge": _members(BaggingRegressor(Ridge())),
    "tuned on clusters": _audit(_TUNED, groups=GROUPS),
    "chain": _audit(RegressorChain(KNeighborsRegressor()), y=np.c_[Y, Y + X["b"]]),
    "encoder": _audit(make_pipeline(TargetEncoder(), Ridge()), X=GROUPS[:, None]),
}

if __name__ == "__main__":
    assert not ARCHIVE.exists(), "These stores exist already."
    with tempfile.TemporaryDirectory() as folder:
        for name, call in CALLS.items():
            call(3, store=f"{folder}/{name}")
        shutil.make_archive(str(ARCHIVE.with_suffix("")), "zip", folder)
