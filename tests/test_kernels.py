"""A kernel must audit the user's model, not a similar one."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import ensemble
from sklearn.datasets import load_breast_cancer, load_diabetes, load_digits, make_regression
from sklearn.linear_model import ElasticNet, Lasso, LinearRegression, LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import dask_stability as dst
from dask_stability.fitters.kernels import cart, trees
from dask_stability.fitters.sample import Sample
from tests.helpers import audit

DIABETES, DIGITS = load_diabetes(return_X_y=True), load_digits(return_X_y=True)


def both_engines(model, X, y, kernel, n=8, **options):
    method = "predict_proba" if hasattr(model, "predict_proba") else "predict"
    fast, own = (
        audit(model, X, y, n, prediction_method=method, engine=e, **options)
        for e in ("auto", "sklearn")
    )
    assert (fast.attrs["engine"], own.attrs["engine"]) == (kernel, "sklearn")
    return fast, own


def logistic(strength, **params):
    is_new = "alpha" in LogisticRegression().get_params()
    return LogisticRegression(
        **{"alpha": strength} if is_new else {"C": 1 / strength if strength else np.inf}, **params
    )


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
    kernel = trees.TreeKernel(tree, Sample(X, y, (X,), y, None if is_regression else np.arange(3)))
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


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize(
    "model",
    [
        LinearRegression(),
        Ridge(3.0),
        Lasso(0.1, tol=1e-10, max_iter=10**5),
        ElasticNet(0.2, tol=1e-10, max_iter=10**5),
    ],
)
def test_linear_kernels_are_scikit_learns(regression, model, intercept, scaled):
    X, y = regression
    X = np.column_stack([X * [1, 30, 0.1, 1] + [0, 20, 0, 1], np.arange(80) < 1])  # often constant
    model.set_params(fit_intercept=intercept)
    rows = [np.arange(1, 80), *np.random.default_rng(0).integers(80, size=(6, 80))][::-1]
    rows[0] = np.arange(80) // 2
    fast, own = both_engines(
        make_pipeline(StandardScaler(), model) if scaled else model,
        X,
        y + 50,
        "linear",
        resamples=rows,
    )
    assert_allclose(fast["bootstrap"], own["bootstrap"], atol=1e-6)


@pytest.mark.parametrize("model", [Ridge(5.0), make_pipeline(StandardScaler(), Ridge(5.0))])
def test_ridge_with_more_columns_than_rows(model):
    X, y = make_regression(40, 90, noise=5, random_state=0)
    fast, own = both_engines(model, X[:30] + 3, y[:30], "linear", X_eval=X + 3)
    assert_allclose(fast["bootstrap"], own["bootstrap"], atol=1e-8)


def test_an_outlier_that_a_resample_lacks_costs_no_digits(regression):
    X, y = regression
    X[0, 0] = 1e9
    rows = [np.arange(80) // 2, np.arange(1, 80)]
    fast, own = both_engines(
        make_pipeline(StandardScaler(), Ridge()), X, y, "linear", resamples=rows, X_eval=X[1:]
    )
    assert_allclose(fast["bootstrap"], own["bootstrap"], atol=1e-6)


def test_a_grid_of_penalties_shares_work_but_not_answers(regression):
    fast, own = both_engines(Ridge(), *regression, "linear", param_grid={"alpha": [0.1, 10, 1000]})
    assert_allclose(fast["bootstrap"], own["bootstrap"], atol=1e-9)


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("strength", [0, 5.0])
def test_logistic_reaches_the_optimum_with_rare_events(strength, scaled):
    random = np.random.default_rng(0)
    X = random.normal(size=(500, 10)) * np.linspace(0.2, 5, 10) + 1
    y = random.random(500) < 1 / (1 + np.exp(3.2 - X[:, 4] / 2))
    model = logistic(strength, solver="newton-cholesky", tol=1e-10)
    fast, own = both_engines(
        make_pipeline(StandardScaler(), model) if scaled else model, X, y, "logistic", 30
    )
    assert_allclose(fast["bootstrap"], own["bootstrap"], atol=1e-6)


def test_logistic_leaves_separated_resamples_to_the_estimator():
    X = np.linspace(-1, 1, 40)[:, None]
    y = (X[:, 0] > 0) ^ np.isin(np.arange(40), [10, 30])
    rows = [np.arange(40) // 2 * 2, np.setdiff1d(np.arange(40), [10, 30])]
    fast, own = both_engines(logistic(0, tol=1e-8), X, y, "logistic", resamples=rows)
    assert_allclose(fast["bootstrap"][1], own["bootstrap"][1], rtol=0, atol=0)


class Subclass(DecisionTreeRegressor):
    pass


@pytest.mark.parametrize(
    ("model", "change"),
    [
        (Subclass(), None),
        (DecisionTreeRegressor(ccp_alpha=0.1), None),
        (DecisionTreeRegressor(criterion="absolute_error"), None),
        (DecisionTreeRegressor(), sparse.csr_array),
        (DecisionTreeRegressor(), lambda X: np.where(X > 2, np.nan, X)),
        (ensemble.ExtraTreesRegressor(2), None),
        (ensemble.RandomForestRegressor(2, max_leaf_nodes=4), None),
        (ensemble.BaggingRegressor(Ridge(), 2), None),
        (Ridge(positive=True), None),
        (Ridge(), np.float32),
        (LinearRegression(), lambda X: X[:, [0, 1, 1]]),
        (make_pipeline(MinMaxScaler(), Ridge()), None),
        (make_pipeline(StandardScaler(with_mean=False), Ridge()), None),
    ],
)
def test_in_any_doubt_the_estimator_fits(regression, model, change):
    X, y = regression
    assert audit(model, change(X) if change else X, y, 2).attrs["engine"] == "sklearn"


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("params", [{}, {"tol": 0.5}])
def test_a_solver_that_stops_far_from_the_optimum_is_audited_as_it_is(params):
    assert (
        audit(LogisticRegression(**params), *load_breast_cancer(return_X_y=True), 2).attrs["engine"]
        == "sklearn"
    )


def test_a_release_that_orders_columns_otherwise_gets_no_tree_kernel(regression, monkeypatch):
    monkeypatch.setattr(trees, "SEED_LIMIT", 1000)
    assert not trees._matches_installed_release.__wrapped__()
    monkeypatch.setattr(trees, "_matches_installed_release", lambda: False)
    assert audit(DecisionTreeRegressor(), *regression).attrs["engine"] == "sklearn"
