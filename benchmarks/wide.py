"""Time audits on many shapes of data against a serial loop, then every reducer, plot and report.

    python benchmarks/wide.py [WORD ...]

With words, only the audits whose names contain one are run.
"""

import sys
import tempfile
import time
from itertools import chain

import dask
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import sparse
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import BaggingRegressor, RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Lasso, LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import dask_stability as dst

random = np.random.default_rng(0)


def data(n_rows, n_columns, n_classes=None, decimals=9):
    X = random.normal(size=(n_rows, n_columns)).round(decimals)
    y = X[:, :3].sum(axis=1) + random.normal(size=n_rows)
    if n_classes:
        y = np.char.add("class ", pd.qcut(y, n_classes, labels=False).astype(str))
    return X, y


def seconds(function, *args, **kwargs):
    started = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - started


def audits():
    frame, target = data(100_000, 12)
    yield "tall tree", DecisionTreeRegressor(max_depth=10), *data(500_000, 8), 10, {}
    yield "wide tree", DecisionTreeRegressor(), *data(200, 5000), 50, {}
    yield "many ties", DecisionTreeRegressor(), *data(50_000, 10, decimals=0), 50, {}
    yield "ten text classes", DecisionTreeClassifier(max_depth=12), *data(50_000, 10, 10), 50, {}
    yield "forest of classes", RandomForestClassifier(), *data(2000, 30, 3), 20, {}
    yield "tall ridge", Ridge(), *data(500_000, 30), 50, {}
    yield "wide ridge", Ridge(), *data(300, 10_000), 200, {}
    yield "wide lasso", Lasso(0.2), *data(200, 2000), 200, {}
    yield "tall logistic", LogisticRegression(), *data(400_000, 7, 2), 50, {}
    yield "wide logistic", LogisticRegression(), *data(2000, 300, 2), 100, {}
    yield (
        "sparse ridge",
        Ridge(),
        sparse.random_array((20_000, 2000), density=0.005, rng=0).tocsr(),
        target[:20_000],
        100,
        {},
    )
    yield (
        "100,000 groups, DataFrame",
        Ridge(),
        pd.DataFrame(frame),
        target,
        200,
        {"groups": random.permutation(100_000)},
    )


def table(n_rows, n_numbers, n_categories):
    """Numbers with gaps, a text column, and a binary outcome."""
    numbers, score = data(n_rows, n_numbers, decimals=2)
    X = pd.DataFrame(numbers).add_prefix("x").mask(random.random(numbers.shape) < 0.05)
    return X.assign(site=random.integers(n_categories, size=n_rows).astype(str)), score > 0


def pipelines():
    shapes = {
        "200 rows": ((200, 8, 4), 200),
        "200,000 rows": ((200_000, 8, 4), 20),
        "500 columns": ((2000, 500, 4), 40),
        "1,000 categories": ((10_000, 8, 1000), 40),
    }
    for shape, (sizes, n_refits) in shapes.items():
        X, y = table(*sizes)
        numbers = make_pipeline(SimpleImputer(strategy="median"), StandardScaler())
        branches = (numbers, list(X)[:-1]), (OneHotEncoder(handle_unknown="ignore"), ["site"])
        for name, last in {
            "logistic": LogisticRegression(),
            "tree": DecisionTreeClassifier(max_depth=6),
            "forest": RandomForestClassifier(10, min_samples_leaf=5),
        }.items():
            model = make_pipeline(make_column_transformer(*branches), last)
            yield f"prepared {name}, {shape}", model, X, y, n_refits, {}


def one_refit(model, X, y):
    rows = random.integers(len(y), size=len(y))
    clone(model).fit(X.iloc[rows] if hasattr(X, "iloc") else X[rows], y[rows]).predict(X)


def draw(plot, result):
    figure = Figure()
    plot(result, figure.add_subplot())
    figure.draw_without_rendering()


def main(folder, words):
    dst.bootstrap_instability(DecisionTreeClassifier(), *data(50, 3, 2), n_bootstrap=3)
    print("| Audit | Serial loop, from 2 refits (s) | dask_stability (s) | Ratio |")
    for name, model, X, y, n_refits, options in chain(pipelines(), audits()):
        if words and not any(word in name for word in words):
            continue
        dst.bootstrap_predictions(model, X[:150], y[:150], n_bootstrap=2)  # compiles
        serial = min(seconds(one_refit, model, X, y) for _ in range(2)) * (n_refits + 1)
        ours = seconds(
            dst.bootstrap_instability,
            model,
            X,
            y,
            n_bootstrap=n_refits,
            store=f"{folder}/{name}",
            **options,
        )
        print(f"| {name} | {serial:.1f} | {ours:.2f} | {serial / ours:.1f} |", flush=True)

    if words:
        return
    X, y = data(100_000, 7, 2)
    audit = dst.bootstrap_predictions(
        LogisticRegression(), X, y, prediction_method="predict_proba", store=f"{folder}/risks"
    )
    search = dst.ensemble_predictions(
        BaggingRegressor(Ridge(), 200), *data(100_000, 7), store=f"{folder}/search"
    )
    print("| On 200 refits at 100,000 points | Seconds |")
    for name in sorted(set(dst.__all__) - {"ensemble_cv"}):
        function = getattr(dst, name)
        if name in ("ecv_risk", "gcv_risk", "cgcv_risk"):
            took = seconds(lambda f=function: f(search).compute())
        elif name.startswith("plot_") and "frontier" not in name:
            took = seconds(draw, function, search if "risk" in name else audit)
        elif function.__module__.startswith("dask_stability.reducers") and "risk" not in name:
            took = seconds(lambda f=function: f(audit).compute())
        elif name == "write_report":
            took = seconds(function, audit, f"{folder}/report.html")
        else:
            continue
        print(f"| {name} | {took:.2f} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, dask.config.set({"stability.progress": False}):
        main(folder, sys.argv[1:])
