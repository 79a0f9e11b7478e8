"""Procedures that meet the copies of a row, and how near their audits come to the truth.

``python -m tests.leaky_models`` prints the manual's table.
"""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import dask
import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.base import clone
from sklearn.ensemble import GradientBoostingClassifier, HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.tree import DecisionTreeClassifier

import dask_stability as dst

N_DATA_SETS, N_REFITS, N_FRESH_SAMPLES = 6, 30, 60


def sample(n, seed):
    """Ten normal predictors, and a binary outcome with one interaction."""
    random = np.random.default_rng(seed)
    X = random.normal(size=(n, 10))
    log_odds = X[:, 0] + 0.6 * X[:, 1] - 0.8 * X[:, 2] * X[:, 3] + 0.3 * X[:, 4] - 0.7
    return X, (random.random(n) < expit(log_odds)).astype(int)


def sample_with_a_category(n, seed):
    X, y = sample(n, seed)
    levels = np.random.default_rng([seed, 1]).integers(150, size=n)
    return pd.DataFrame(X).rename(columns=str).assign(ward=levels.astype(str)), y


# A procedure takes X and y, and returns a function from rows to risks.


def in_a_function(procedure):
    return dst.FunctionModel(procedure, lambda predict, X: predict(X), predicts="risk")


def of_estimator(model):
    def procedure(X, y):
        fitted = clone(model).fit(X, y)
        return lambda new: fitted.predict_proba(new)[:, 1]

    return procedure


def neighbours(k):
    def procedure(X, y):
        def predict(new):
            distances = np.sum(X**2, axis=1) - 2 * new @ X.T
            return y[np.argpartition(distances, k, axis=1)[:, :k]].mean(axis=1)

        return predict

    return procedure


def tuned(procedures):
    """Chooses by the Brier score in three folds."""
    procedures = list(procedures)

    def procedure(X, y):
        folds = [np.arange(len(y)) % 3 == k for k in range(3)]

        def loss(each):
            return sum(np.sum((each(X[~out], y[~out])(X[out]) - y[out]) ** 2) for out in folds)

        return min(procedures, key=loss)(X, y)

    return procedure


def backward_selection(X, y):
    """Logistic regression, dropping the weakest predictor while its p-value is above 0.05."""
    kept = list(range(X.shape[1]))
    while True:
        design = np.column_stack([np.ones(len(y)), X[:, kept]])
        coef = np.zeros(design.shape[1])
        for _ in range(7):
            risks = expit(design @ coef)
            covariance = np.linalg.inv((design.T * risks * (1 - risks)) @ design)
            coef += covariance @ design.T @ (y - risks)
        z = np.abs(coef / np.sqrt(np.diag(covariance)))[1:]
        if len(kept) == 1 or z.min() > 1.96:
            return lambda new, coef=coef: expit(coef[0] + new[:, kept] @ coef[1:])
        kept.pop(z.argmin())


def lightgbm_stopped_early(X, y):
    import lightgbm

    settings = {"objective": "binary", "verbose": -1, "num_threads": 1, "max_bin": 31}
    cut = len(y) * 4 // 5
    rows = lightgbm.Dataset(X[:cut], y[:cut])
    held_out = lightgbm.Dataset(X[cut:], y[cut:], reference=rows)
    stop = lightgbm.early_stopping(10, verbose=False)
    return lightgbm.train(settings, rows, 300, valid_sets=[held_out], callbacks=[stop]).predict


def catboost_with_a_category():
    from catboost import CatBoostClassifier

    options = {"verbose": 0, "thread_count": 1, "allow_writing_files": False, "border_count": 31}
    return CatBoostClassifier(60, learning_rate=0.15, cat_features=("ward",), **options)


def edited_neighbours():
    from imblearn.pipeline import make_pipeline
    from imblearn.under_sampling import EditedNearestNeighbours

    return make_pipeline(EditedNearestNeighbours(), LogisticRegression())


def tuned_tree(scoring):
    grid = {"max_depth": [2, 4, None]}
    search = GridSearchCV(DecisionTreeClassifier(), grid, cv=3, scoring=scoring)
    return in_a_function(of_estimator(search))


class Design(NamedTuple):
    model: Callable
    n_rows: int
    sample: Callable = sample
    most_error: float = 0.2


LEAKY = {
    "histogram boosting": Design(HistGradientBoostingClassifier, 12_000),
    "histogram boosting, always stopping": Design(
        lambda: HistGradientBoostingClassifier(early_stopping=True, max_iter=500), 1500
    ),
    "gradient boosting": Design(
        lambda: GradientBoostingClassifier(n_estimators=300, n_iter_no_change=5), 600
    ),
    "LightGBM": Design(lambda: in_a_function(lightgbm_stopped_early), 800),
    "CatBoost": Design(catboost_with_a_category, 600, sample_with_a_category),
    "tuned neighbours": Design(
        lambda: in_a_function(tuned(map(neighbours, (1, 5, 15, 30)))), 400, most_error=0.25
    ),
    "tree tuned by Brier score": Design(lambda: tuned_tree("neg_brier_score"), 500),
    "tree tuned by accuracy": Design(lambda: tuned_tree("accuracy"), 500, most_error=0.35),
    "edited neighbours": Design(edited_neighbours, 500),
}


def mape_over_truth(design, **options):
    """The mean over data sets of an audit's MAPE, over that of fits to fresh samples."""
    model, new = design.model(), design.sample(500, 99)[0]
    fresh = np.array(
        [
            design.model().fit(*design.sample(design.n_rows, 100 + k)).predict_proba(new)[:, 1]
            for k in range(N_FRESH_SAMPLES)
        ]
    )
    truth = np.abs(fresh - fresh.mean(axis=0)).mean() / np.sqrt(1 - 1 / N_FRESH_SAMPLES)
    options |= {"n_bootstrap": N_REFITS, "prediction_method": "predict_proba"}
    found, kinds = [], set()
    for seed in range(N_DATA_SETS):
        X, y = design.sample(design.n_rows, seed)
        audit = dst.bootstrap_predictions(model, X, y, random_state=seed, **options)
        found.append(float(dst.summarize(audit)["mape"]))
        kinds.add(audit.attrs["resampling"])
    return np.mean(found) / truth, kinds


if __name__ == "__main__":
    warnings.simplefilter("ignore", dst.StabilityWarning)
    with dask.config.set({"scheduler": "synchronous", "stability.progress": False}):
        for name, design in LEAKY.items():
            each = (mape_over_truth(design, resampling=kind)[0] for kind in ("auto", "bootstrap"))
            print(name, *(f"{ratio:.2f}" for ratio in each), flush=True)
