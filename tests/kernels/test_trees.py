"""Trees and forests are scikit-learn's."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn import ensemble
from sklearn.datasets import load_diabetes, load_digits, make_regression
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import dask_stability as dst
from dask_stability.inputs.sample import Sample
from dask_stability.kernels import cart, trees
from tests.helpers import audit
from tests.kernels.helpers import both_engines

DIABETES, DIGITS = load_diabetes(return_X_y=True), load_digits(return_X_y=True)


@given(
    criterion=st.sampled_from(["squared_error", "gini", "entropy"]),
    max_depth=st.sampled_from([None, 2, 5]),
    max_features=st.sampled_from([None, "sqrt", "log2", 0.5, 2]),
    min_samples_leaf=st.sampled_from([1, 4, 0.03]),
    min_samples_split=st.sampled_from([2, 9, 0.1]),
    random_state=st.sampled_from([None, 0, 7]),
    weighted=st.booleans(),
)
def test_trees_are_scikit_learns_where_rounding_decides_no_tie(criterion, weighted, **params):
    kind, (X, y) = (
        (DecisionTreeRegressor, DIABETES)
        if criterion == "squared_error"
        else (DecisionTreeClassifier, DIGITS)
    )
    weights = np.arange(300) % 3 if weighted else None
    fast, own = both_engines(
        kind(criterion=criterion, **params),
        X[:300],
        y[:300],
        "tree",
        4,
        X_eval=X[300:],
        sample_weight=weights,
    )
    assert_allclose(fast["bootstrap"], own["bootstrap"], atol=1e-12)


def test_trees_match_on_many_distinct_and_nearly_equal_values():
    random = np.random.default_rng(0)
    X = random.normal(size=(9000, 3)) * [1, 1e-5, 1e6]
    y = X[:, 0] + 1e5 * X[:, 1] + random.normal(size=9000) > 0
    fast, own = both_engines(DecisionTreeClassifier(), X, y, "tree", 3)
    assert_allclose(fast["bootstrap"], own["bootstrap"])


@pytest.mark.parametrize("criterion", ["squared_error", "gini", "entropy"])
def test_every_split_is_optimal(criterion):
    random = np.random.default_rng(1)
    X, counts = random.normal(size=(90, 4)).round(1).astype(np.float32), random.poisson(1, 90)
    is_regression = criterion == "squared_error"
    y = random.normal(size=90) if is_regression else random.integers(3, size=90)
    tree = (DecisionTreeRegressor if is_regression else DecisionTreeClassifier)(
        criterion=criterion, min_samples_leaf=2
    )
    sample = Sample(X, y, (X,), y, None if is_regression else np.arange(3))
    kernel = trees._Grower(tree, trees.UsersFeatures(sample), sample)
    nodes = zip(*kernel.grow(counts * 1.0, counts, counts.sum(), None, 0)[:2], strict=True)

    def loss(rows):
        if is_regression:
            return len(rows) * y[rows].var()
        shares = np.unique(y[rows], return_counts=True)[1] / len(rows)
        return len(rows) * (
            1 - shares @ shares if criterion == "gini" else -shares @ np.log2(shares)
        )

    def check(rows):
        masks = [X[rows, j] <= value for j in range(4) for value in np.unique(X[rows, j])]
        losses = [loss(rows[m]) + loss(rows[~m]) for m in masks if 2 <= m.sum() <= len(rows) - 2]
        column, threshold = next(nodes)
        if column == cart.LEAF:
            assert not losses or loss(rows) < 1e-12
            return 1
        left = X[rows, column] <= threshold
        assert loss(rows[left]) + loss(rows[~left]) == pytest.approx(min(losses), abs=1e-9)
        return check(rows[left]) + check(rows[~left])

    assert check(np.repeat(np.arange(90), counts)) > 15


@pytest.mark.parametrize(
    "params", [{}, {"random_state": 0}, {"max_features": 0.1, "random_state": 1}]
)
@pytest.mark.slow
def test_instability_agrees_where_splits_tie_heavily(params):
    X, y = make_regression(200, 60, n_informative=3, noise=30, random_state=0)
    results = both_engines(
        DecisionTreeRegressor(**params), X[:60], y[:60], "tree", 400, X_eval=X[60:]
    )
    fast, own = (dst.summarize(result).compute() for result in results)
    for value, error in (
        ("mape", "mape_standard_error"),
        ("pairwise_mean", "pairwise_standard_error"),
    ):
        assert abs(fast[value] - own[value]) < 3 * own[error]


@pytest.mark.parametrize(
    "model",
    [
        ensemble.RandomForestRegressor(4, min_samples_leaf=3, max_features=0.4, max_samples=0.7),
        ensemble.RandomForestClassifier(4, min_samples_split=0.05, random_state=2),
        ensemble.RandomForestClassifier(3, bootstrap=False),
        ensemble.BaggingRegressor(
            n_estimators=4, max_features=0.6, max_samples=200, bootstrap=False
        ),
        ensemble.BaggingClassifier(
            DecisionTreeClassifier(min_samples_leaf=2), 4, bootstrap_features=True
        ),
    ],
)
def test_forests_are_scikit_learns(model):
    X, y = DIGITS if hasattr(model, "predict_proba") else DIABETES
    fast, own = both_engines(model, X[:400], y[:400], "forest", 3, groups=np.arange(400) // 3)
    assert_allclose(fast["bootstrap"], own["bootstrap"], atol=1e-12)


def test_a_release_that_orders_columns_otherwise_gets_no_tree_kernel(regression, monkeypatch):
    monkeypatch.setattr(trees, "SEED_LIMIT", 1000)
    assert not trees._matches_installed_release.__wrapped__()
    monkeypatch.setattr(trees, "_matches_installed_release", lambda: False)
    assert audit(DecisionTreeRegressor(), *regression).attrs["engine"] == "sklearn"
