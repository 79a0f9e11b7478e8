"""A kernel must audit the user's model, not a similar one."""

import warnings

import dask
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import expit
from sklearn import ensemble
from sklearn.datasets import load_breast_cancer, load_diabetes, load_digits, make_regression
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import ElasticNet, Lasso, LinearRegression, LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import dask_stability as dst
from dask_stability.inputs.sample import Sample
from dask_stability.kernels import Fitted, cart, linear, trees
from dask_stability.resampling.bootstrap import Bootstrap
from tests.helpers import audit, per_task, resample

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


def test_a_run_may_mix_solved_and_declined_draws(regression):
    X, y = regression
    X = np.c_[X, np.arange(80) == 0]  # least squares is singular in a resample without that row
    rows = [np.arange(80) // 2, *(resample(index, 80) for index in range(12))]
    assert 0 < sum(0 in one for one in rows) < len(rows)
    with per_task(13):
        fast, own = both_engines(LinearRegression(), X, y, "linear", resamples=rows)
    assert_allclose(fast["bootstrap"], own["bootstrap"], atol=1e-9)
    assert_array_equal(fast["counts"], own["counts"])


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
    mixed = [np.r_[10, 30, resample(index, 40)] for index in range(16)]
    rows = [*mixed, np.setdiff1d(np.arange(40), [10, 30])]
    fast, own = both_engines(logistic(0, tol=1e-8), X, y, "logistic", resamples=rows)
    assert_array_equal(fast["bootstrap"][-1], own["bootstrap"][-1])


def with_carriers(seed):
    random = np.random.default_rng(seed)
    features, carrier = random.normal(size=(20_000, 6)), np.arange(20_000) < 8
    event = random.random(20_000) < expit(features @ random.normal(size=6) / 2 - 1 + 1.5 * carrier)
    return np.c_[features, carrier], event


@pytest.mark.parametrize("seed", [2, 3, 4])
def test_a_kernel_agrees_at_every_point(seed):
    fast, own = both_engines(LogisticRegression(), *with_carriers(seed), "logistic-lbfgs", 12)
    assert_allclose(fast["mape_per_point"], own["mape_per_point"], rtol=1e-6)


def test_the_number_of_refits_never_decides_the_engine():
    engines = {audit(LogisticRegression(), *with_carriers(2), n).attrs["engine"] for n in (2, 20)}
    assert engines == {"logistic-lbfgs"}


def test_a_search_judges_its_members_at_every_point():
    model = ensemble.BaggingClassifier(LogisticRegression(), 4, random_state=0)
    fast, own = (
        dst.ensemble_predictions(model, *with_carriers(2), engine=engine)
        for engine in ("auto", "sklearn")
    )
    assert fast.attrs["engine"] == "logistic-lbfgs"
    assert_allclose(fast["predictions"], own["predictions"], atol=1e-8)


def awkward(case):
    """Features, a score that they predict, and options for the audit."""
    random = np.random.default_rng(0)
    X = random.normal(size=(1500, 5))
    X[:, 1] += 2 * X[:, 0]
    score, noise = X @ [1, -0.7, 0.5, 0, 0.2], random.logistic(size=1500)
    if case == "rare levels":
        levels = np.searchsorted([2, 6, 14, 700], np.arange(1500), side="right")
        return np.c_[X, np.eye(5)[levels]], score + 2.0 * (levels < 3) + noise, {}
    if case == "unscaled":
        return X * [1, 20, 0.02, 1, 5] + [0, 50, 0, 10, 0], score + noise, {}
    if case == "weights":
        return X, score + noise, {"sample_weight": random.gamma(0.5, 4, 1500).round(1)}
    return X, score + noise / 50, {}


AWKWARD = "rare levels", "unscaled", "weights", "near separation"


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("case", AWKWARD)
@pytest.mark.parametrize(
    "model", [LogisticRegression(), logistic(1e-3), logistic(1.0, solver="newton-cholesky")]
)
def test_logistic_instability_is_the_estimators_at_every_point(model, case):
    X, score, options = awkward(case)
    fast, own = (
        audit(model, X, score > 0, 40, prediction_method="predict_proba", engine=engine, **options)
        for engine in ("auto", "sklearn")
    )
    assert case == "unscaled" or fast.attrs["engine"] != "sklearn"
    assert_allclose(fast["mape_per_point"], own["mape_per_point"], rtol=0.1, atol=1e-9)


@pytest.mark.parametrize("case", AWKWARD)
@pytest.mark.parametrize(
    "model",
    [Lasso(0.002), Lasso(0.3), Lasso(0.05, tol=0.03), Lasso(500), ElasticNet(0.01, l1_ratio=0)],
)
def test_coordinate_descent_stops_where_scikit_learns_does(model, case):
    X, y, options = awkward(case)
    fast, own = both_engines(model, X, y, "linear", 20, **options)
    assert_allclose(fast["bootstrap"], own["bootstrap"], atol=1e-9)


@pytest.mark.parametrize("scaled", [False, True])
def test_lbfgs_stops_where_scikit_learns_does(scaled):
    X, score, options = awkward("weights")
    model = logistic(3.0, tol=0.02)
    model, options = (make_pipeline(StandardScaler(), model), {}) if scaled else (model, options)
    fast, own = both_engines(model, 2 * X + 1, score > 0, "logistic-lbfgs", **options)
    assert_allclose(fast["bootstrap"], own["bootstrap"], atol=1e-9)


@pytest.mark.parametrize("kernel", ["linear", "logistic-lbfgs"])
def test_a_fit_that_does_not_converge_keeps_its_warning(kernel):
    X, y, _ = awkward("weights")
    model = Lasso(0.001, max_iter=200) if kernel == "linear" else logistic(0, tol=0.02, max_iter=20)
    # Only the last resample has these rows, which lie far out near a line and slow either solver.
    X[:30] = 300 * X[:30, :1] + X[:30]
    weights = np.r_[np.full(30, 1e-9), np.ones(1470)]
    rows = [*(resample(index, 1500) for index in range(16)), np.arange(1500) % 30]
    y = y if kernel == "linear" else y > 0
    with pytest.warns(ConvergenceWarning):
        fast, own = both_engines(
            model, X, y, kernel, resamples=rows, sample_weight=weights, X_eval=X[30:]
        )
    assert fast.attrs["warnings"] == own.attrs["warnings"]
    assert_array_equal(fast["bootstrap"][-1], own["bootstrap"][-1])


@pytest.mark.parametrize("n_columns", [1, 7, 70])
@pytest.mark.parametrize(
    ("model", "kernel"),
    [
        (LinearRegression(), "linear"),
        (make_pipeline(StandardScaler(), Ridge()), "linear"),
        (Lasso(0.01), "linear"),
        (make_pipeline(StandardScaler(), LogisticRegression(tol=1e-7)), "logistic"),
        (LogisticRegression(tol=0.05), "logistic-lbfgs"),
    ],
)
def test_a_refit_has_the_same_bits_in_any_block(model, kernel, n_columns):
    random = np.random.default_rng(0)
    X = random.normal(size=(1101, n_columns))
    y, method = X[:, 0] + random.logistic(size=1101), "predict"
    if kernel != "linear":
        y, method = y > 0, "predict_proba"
    results = []
    for length, scheduler in (1, "threads"), (5, "threads"), (23, "synchronous"):
        with per_task(length), dask.config.set(scheduler=scheduler):
            results.append(audit(model, X, y, 23, prediction_method=method))
    for result in results:
        assert result.attrs["engine"] == kernel
        assert_array_equal(result["bootstrap"], results[0]["bootstrap"])


@pytest.mark.parametrize("n_rows", [2, 3, 256, 257, 5000, 70_000])
def test_a_block_of_resamples_is_numpys(n_rows):
    bootstrap = Bootstrap(n_rows=n_rows, count=5, seed=0, clusters=None, codes=None)
    for index, draw in zip([4, 0, 2], bootstrap.draws((0,), [4, 0, 2]), strict=True):
        assert_array_equal(draw.rows, resample(index, n_rows))
        assert_array_equal(draw.counts, np.bincount(draw.rows, minlength=n_rows))


def test_many_resamples_reject_one_class_draws_as_few_do():
    classes = (np.arange(400) == 7).astype(int)
    seeds = np.random.default_rng(0).integers(2**31 - 1, size=3000)
    kept = [i for i, s in enumerate(seeds) if 7 in np.random.RandomState(s).randint(0, 400, 400)]
    for count in 20, 1500:
        found = Bootstrap(n_rows=400, count=count, seed=0, clusters=None, codes=classes)
        assert_array_equal(found.seeds, seeds[kept[:count]])
        assert_array_equal(np.cumsum(found.rejections + 1) - 1, kept[:count])


def test_trouble_in_a_run_is_charged_to_its_own_refit(regression, serial, monkeypatch):
    fit, lengths = linear.LinearKernel.fit, []

    def troubled(self, draws, **options):
        fits = dict(zip((draw.key for draw in draws), fit(self, draws, **options), strict=True))
        lengths.append(len(draws))
        if 23 in fits:
            warnings.warn("odd", RuntimeWarning, stacklevel=1)
        spoiled = {33: Fitted(np.full(80, np.nan)), 44: None}
        return [spoiled.get(key, fitted) for key, fitted in fits.items()]

    own = audit(Ridge(), *regression, 50, engine="sklearn")["bootstrap"]
    monkeypatch.setattr(linear.LinearKernel, "fit", troubled)
    with per_task(10), pytest.warns((RuntimeWarning, dst.StabilityWarning)):
        result = audit(Ridge(), *regression, 50, on_error="skip")
    assert result.attrs["warnings"] == ["RuntimeWarning: odd (1 fits)"]
    assert [failure[:9] for failure in result.attrs["failures"]] == ["refit 33:"]
    assert_allclose(result["bootstrap"], own.drop_sel(refit=33), atol=1e-9)
    assert_array_equal(result["bootstrap"].sel(refit=44), own[44])
    assert lengths.count(10) == 5 and lengths[-1] == 10  # a declined draw is not offered again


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
        (make_pipeline(ensemble.RandomForestRegressor(2)), None),
        (make_pipeline(StandardScaler(), DecisionTreeRegressor()), None),
        (LinearRegression(), lambda X: X[:, [0, 1, 1]]),
        (make_pipeline(MinMaxScaler(), Ridge()), None),
        (make_pipeline(StandardScaler(with_mean=False), Ridge()), None),
    ],
)
def test_in_any_doubt_the_estimator_fits(regression, model, change):
    X, y = regression
    assert audit(model, change(X) if change else X, y, 2).attrs["engine"] == "sklearn"


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("params", [{}, {"tol": 0.5, "solver": "newton-cholesky"}])
def test_a_solver_that_stops_far_from_the_optimum_is_audited_as_it_is(params):
    X, y = load_breast_cancer(return_X_y=True)
    assert audit(LogisticRegression(**params), X, y, 2).attrs["engine"] == "sklearn"


def test_a_release_that_orders_columns_otherwise_gets_no_tree_kernel(regression, monkeypatch):
    monkeypatch.setattr(trees, "SEED_LIMIT", 1000)
    assert not trees._matches_installed_release.__wrapped__()
    monkeypatch.setattr(trees, "_matches_installed_release", lambda: False)
    assert audit(DecisionTreeRegressor(), *regression).attrs["engine"] == "sklearn"


@pytest.mark.parametrize("seed", [0, 4])
def test_two_carriers_of_a_predictor_get_the_estimators_own_figures(seed):
    random = np.random.default_rng(seed)
    X, y = np.c_[random.normal(size=(600, 3)), np.arange(600) < 2], np.arange(600) % 2
    X[:, 0] += y
    model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    fast, own = (
        audit(model, X, y, 60, prediction_method="predict_proba", engine=engine)
        for engine in ("auto", "sklearn")
    )
    assert fast.attrs["engine"] == "logistic-lbfgs"
    assert_allclose(fast["mape_per_point"][:2], own["mape_per_point"][:2], rtol=0.01)
