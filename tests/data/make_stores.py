"""Write one small store of each kind in the current format, beside the values that it holds.

Run it once for each new format version, and never over an old one:

    python -m tests.data.make_stores
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import BaggingRegressor
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.tree import DecisionTreeClassifier

import dask_stability as dst
from dask_stability.store.manifest import FORMAT_VERSION
from tests.helpers import audit, per_task


def values(result):
    return {str(name): np.asarray(variable).tolist() for name, variable in result.variables.items()}


def error(search):
    return search.best_score_


def by_name(search):
    """Its name differs between fits, so it is kept in the records and not in an array."""
    return {f"alpha={search.best_params_['alpha']}": search.best_estimator_.intercept_}


def shares_of_events(X, y):
    return [np.mean((y["status"] == 1) & (y["time"] <= horizon)) for horizon in (3, 6)]


def for_everyone(shares, X):
    return np.tile(shares, (len(X), 1))


if __name__ == "__main__":
    followed = pd.DataFrame({"status": [1, 1, 2, 1, 0] * 18, "time": np.arange(90) * 7 % 9 + 1})
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(12, 2)), list("abcdéfghijkl"))
    y, labels = X[0] + X[1] ** 2, np.where(X[0] > 0, "up", "down")
    longer = np.random.default_rng(1).normal(size=(30, 2))  # a curve needs more rows
    bagging, tree = BaggingRegressor(Ridge(), 3, random_state=0), DecisionTreeClassifier()
    runs = {
        "numbers": lambda **kw: audit(Ridge(), X, y, 5, **kw),
        "labels": lambda **kw: audit(tree, X, labels, 5, **kw),
        "grid": lambda **kw: audit(
            tree,
            X,
            labels,
            3,
            prediction_method="predict_proba",
            param_grid={"max_depth": [1, None]},
            **kw,
        ),
        "weighted": lambda **kw: audit(
            tree,
            X,
            labels,
            12,
            prediction_method="predict_proba",
            sample_weight=1 + X[1] ** 2,
            event="down",
            **kw,
        ),
        "recorded": lambda **kw: audit(
            GridSearchCV(Ridge(), {"alpha": [0.1, 10.0]}, cv=2),
            X,
            y,
            5,
            record=["coefficients", "best_params", {"error": error, "by_name": by_name}],
            **kw,
        ),
        "splits": lambda **kw: audit(
            tree,
            X,
            labels,
            3,
            record=["importances", "splits"],
            param_grid={"max_depth": [1, 2]},
            **kw,
        ),
        "halves": lambda **kw: audit(Ridge(), X, y, 12, resampling="halves", X_eval=X[:3], **kw),
        "validated": lambda **kw: (
            dst.audit(
                dst.FunctionModel(shares_of_events, for_everyone, predicts="risk"),
                followed[["time"]],
                followed,
                event=1,
                horizon=[3, 6],
                test={"later": (followed[["time"]] + 0.5, followed, np.arange(90) // 2)},
                sites=np.repeat(["north", "south", "west"], 30),
                cv=2,
                n_refits=3,
                resampling="bootstrap",
                random_state=0,
                **kw,
            ).dataset
        ),
        "curve": lambda **kw: dst.stability_curve(
            Ridge(), longer, longer[:, 0] ** 2, [6, 10], n_pairs=3, random_state=0, **kw
        ),
        "search": lambda **kw: dst.ensemble_predictions(
            bagging, X, y, X_test=X[:3], y_test=y[:3], **kw
        ),
        "folds": lambda **kw: dst.ensemble_predictions(
            bagging, X, y, cv=2, param_grid={"max_samples": [0.9, 1.0]}, **kw
        ),
    }
    archive = Path(__file__).with_name(f"format-{FORMAT_VERSION}")
    assert not archive.with_suffix(".zip").exists(), "This format's stores exist already."
    with tempfile.TemporaryDirectory() as folder, per_task(2):
        for name, run in runs.items():
            Path(folder, f"{name}.json").write_text(
                json.dumps(values(run(store=f"{folder}/{name}.zarr")))
            )
        shutil.make_archive(str(archive), "zip", folder)
