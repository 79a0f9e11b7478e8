"""How well curves, and the sizes read from them, match the truth from fresh samples.

``python -m tests.size_coverage`` prints the table in docs/sample-size.md, in several minutes.
It may be given a number of data sets, and then the names of some cases.
"""

import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import Lasso, LinearRegression, LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.tree import DecisionTreeClassifier

import dask_stability as dst
from dask_stability.reducers.sample_size.required import answer_for, computed, lines_of

EFFECTS = np.array([1.0, -0.7, 0.5, 0.3, 0, 0, 0, 0, 0, 0])


def binary(random, n, intercept=-0.5):
    X = random.normal(size=(n, len(EFFECTS)))
    return X, (random.random(n) < expit(X @ EFFECTS + intercept)).astype(int), None


def rare(random, n):
    return binary(random, n, intercept=-3.0)


def very_rare(random, n):
    return binary(random, n, intercept=-3.7)


def skewed(random, n):
    """Ten skewed columns and ten binary ones, with about 13% events."""
    X = np.hstack([random.lognormal(sigma=0.7, size=(n, 10)), random.random((n, 10)) < 0.15])
    log_odds = X[:, :2] @ [0.5, -0.5] + X[:, 10:13] @ [1.0, 0.5, 1.0] - 2.5
    return X, (random.random(n) < expit(log_odds)).astype(int), None


def one_hot(random, n):
    """Two columns of numbers, and a hundred categories of which most are rare."""
    frequencies = 1 / np.arange(1, 101)
    effects = np.random.default_rng(1).normal(scale=0.7, size=100)
    category = random.choice(100, n, p=frequencies / frequencies.sum())
    X = np.hstack([random.normal(size=(n, 2)), np.eye(100)[category]])
    return X, (random.random(n) < expit(X[:, 0] + effects[category])).astype(int), None


def wide(random, n):
    X, y, _ = numbers(random, n)
    return np.hstack([X, random.normal(size=(n, 90))]), y, None


def numbers(random, n):
    X = random.normal(size=(n, len(EFFECTS)))
    return X, X @ EFFECTS + random.normal(size=n), None


def heavy_tailed(random, n):
    X = random.lognormal(sigma=0.7, size=(n, len(EFFECTS)))
    return X, X @ EFFECTS + random.standard_t(4, size=n), None


def clustered(random, n):
    groups = np.arange(n) // 10
    X, y, _ = numbers(random, n)
    shifts = random.normal(size=(groups[-1] + 1, len(EFFECTS) + 1))[groups]
    return X + shifts[:, 1:], y + shifts[:, 1:] @ EFFECTS + shifts[:, 0], groups


class Case(NamedTuple):
    model: Any
    sample: Callable
    n_rows: int = 1000
    method: str = "predict_proba"
    n_fresh: int = 600  # fits behind each true value


CASES = {
    "linear": Case(LinearRegression(), numbers, method="predict"),
    "linear, heavy tails": Case(LinearRegression(), heavy_tailed, method="predict"),
    "linear, 100 clusters": Case(LinearRegression(), clustered, method="predict"),
    "lasso": Case(Lasso(0.05), numbers, method="predict"),
    "logistic": Case(LogisticRegression(), binary),
    "logistic, 300 rows": Case(LogisticRegression(), binary, n_rows=300),
    "logistic, 9% events": Case(LogisticRegression(), rare),
    "logistic, labels": Case(LogisticRegression(), binary, method="predict"),
    "logistic, C=0.05": Case(LogisticRegression(C=0.05), binary),
    "logistic, 20 skewed and binary": Case(LogisticRegression(), skewed, n_rows=600),
    "logistic, 26 events": Case(LogisticRegression(), very_rare, n_rows=600),
    "logistic, 100 categories": Case(LogisticRegression(), one_hot, n_rows=500),
    "logistic, C=0.005": Case(LogisticRegression(C=0.005), binary),
    "lasso, 100 columns": Case(Lasso(0.1), wide, n_rows=300, method="predict"),
    "tree, depth 3": Case(DecisionTreeClassifier(max_depth=3), binary, n_fresh=300),
    "25 neighbours": Case(KNeighborsClassifier(25), binary, n_fresh=60),
    "forest": Case(RandomForestClassifier(30, min_samples_leaf=5), binary, n_fresh=60),
    "boosting": Case(HistGradientBoostingClassifier(max_iter=30, max_depth=3), binary, n_fresh=100),
}


def true_mape(case, size, seed=0):
    """The mean absolute gap between fits to fresh samples, over the square root of 2."""
    random, found = np.random.default_rng([seed, size]), []
    points = case.sample(random, 2000)[0]
    for _ in range(case.n_fresh):
        model = clone(case.model)
        if "random_state" in model.get_params():
            model.set_params(random_state=int(random.integers(2**31)))
        found.append(getattr(model.fit(*case.sample(random, size)[:2]), case.method)(points))
    found = np.array(found, float)
    gaps = [np.abs(found - np.roll(found, shift, axis=0)).mean() for shift in (1, 2, 3)]
    return np.mean(gaps) / np.sqrt(2)


def curve_of(case, seed, **options):
    X, y, groups = case.sample(np.random.default_rng(seed), case.n_rows)
    return dst.stability_curve(
        case.model, X, y, groups=groups, prediction_method=case.method, random_state=seed, **options
    )


#: The true sizes that are asked for, as multiples of the data. Halves reach 0.4.
MULTIPLES = 0.25, 1, 4


def judge(case, seeds):
    """By seed and multiple: MAPE over the truth, size over the truth, and whether it is covered."""
    sizes = np.array(MULTIPLES) * case.n_rows
    truths = np.array([true_mape(case, int(size)) for size in sizes])
    found = []
    for seed in seeds:
        try:
            [line] = lines_of(computed(curve_of(case, seed), "mape"))
        except dst.InputError:  # too few events for any curve
            continue
        answers = [answer_for(line, truth) for truth in truths]
        size, lower, upper = np.array([answer[:3] for answer in answers]).T
        covers = (lower <= sizes) & (sizes <= upper)
        found.append([line.law.at(sizes).middle / truths, size / sizes, covers])
    return np.moveaxis(found, 1, 0)


def main(n_seeds, names):
    warnings.simplefilter("ignore")
    print(f"At {MULTIPLES} times the data, over {n_seeds} data sets")
    for name in names or CASES:
        mape, size, covers = judge(CASES[name], range(1000, 1000 + n_seeds))
        print(
            f"{name:22} MAPE/truth {mape.mean(0).round(2)} ± {mape.std(0).round(2)}",
            f"size/truth {np.nanmedian(size, 0).round(2)} no size {np.isnan(size).mean(0)}",
            f"covered {covers.mean(0).round(2)} of {len(covers)}",
            flush=True,
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100, sys.argv[2:])
