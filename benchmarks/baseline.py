"""What a user would write instead: a joblib loop over scikit-learn, then the figures in NumPy."""

import joblib
import numpy as np
import pandas as pd
from sklearn.base import clone, is_classifier
from sklearn.model_selection import KFold, StratifiedKFold
from sklearn.pipeline import Pipeline


def _folds_of_distinct_rows(model, rows, y):
    """A model that tunes itself must have all copies of a row in one fold."""
    codes, distinct = pd.factorize(rows)
    splitter = StratifiedKFold() if is_classifier(model) else KFold()
    in_test = (np.isin(codes, test) for _, test in splitter.split(distinct, y[distinct]))
    return [(np.flatnonzero(~mask), np.flatnonzero(mask)) for mask in in_test]


def by_then(horizon, fitted, X):
    """Each row's chance of lasting until the horizon, and of not doing so."""
    survival = np.array([curve(horizon) for curve in fitted.predict_survival_function(X)])
    return np.column_stack([survival, 1 - survival])


def _batch(model, X, y, seeds, method):
    predictions = []
    for seed in seeds:
        rows = (
            np.arange(len(y))
            if seed < 0
            else np.random.RandomState(seed).randint(0, len(y), len(y))
        )
        fitted = clone(model)
        last = fitted[-1] if isinstance(fitted, Pipeline) else fitted
        if hasattr(last, "cv"):
            last.cv = _folds_of_distinct_rows(last, rows, y)
        fitted.fit(X.iloc[rows] if hasattr(X, "iloc") else X[rows], y[rows])
        predictions.append(method(fitted, X) if callable(method) else getattr(fitted, method)(X))
    return np.array(predictions)


def joblib_audit(model, X, y, n_refits, method="predict"):
    """A warm process pool on all cores, refits in batches, one BLAS thread each."""
    seeds = np.append(-1, np.random.default_rng(0).integers(2**31 - 1, size=n_refits))
    batches = np.array_split(seeds, min(len(seeds), 4 * joblib.cpu_count()))
    with joblib.parallel_config("loky", n_jobs=-1, inner_max_num_threads=1):
        parts = joblib.Parallel()(joblib.delayed(_batch)(model, X, y, b, method) for b in batches)
    predictions = np.concatenate(parts).reshape(len(seeds), len(y), -1)
    original, refits = predictions[0], predictions[1:]
    deviation = np.abs(refits - original).mean(axis=(1, 2))
    squares = (refits - refits.mean(axis=0)) ** 2
    variance = squares.sum(axis=(0, 2)) / (n_refits - 1)
    distance = n_refits * squares.sum(axis=(1, 2)) / len(y)
    return {
        "mape": deviation.mean(),
        "mape_standard_error": deviation.std(ddof=1) / np.sqrt(n_refits),
        "instability_p90": np.quantile(variance, 0.9),
        "pairwise_mean": 2 * variance.mean(),
        "pairwise_standard_error": 2 * distance.std() / ((n_refits - 2) * np.sqrt(n_refits - 1)),
    }
