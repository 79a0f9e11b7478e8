"""Logistic regression stops where scikit-learn's does."""

import warnings

import numba
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn import ensemble
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_breast_cancer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import dask_stability as dst
from dask_stability import kernels
from dask_stability.errors import Unsupported
from dask_stability.jit import arithmetic
from dask_stability.kernels.logistic.solvers import HAS_ALPHA
from dask_stability.study.resampling.base import Draw
from dask_stability.study.sample import Sample
from tests.helpers import audit, resample
from tests.kernels.helpers import AWKWARD, awkward, both_engines, logistic

# Each release deprecates some spelling that the other needs.
pytestmark = [
    pytest.mark.filterwarnings("ignore::FutureWarning"),
    pytest.mark.usefixtures("serial"),
]
slow = pytest.mark.slow


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("strength", [0, 5.0])
def test_logistic_reaches_the_optimum_with_rare_events(strength, scaled):
    random = np.random.default_rng(0)
    X = random.normal(size=(500, 10)) * np.linspace(0.2, 5, 10) + 1
    y = random.random(500) < 1 / (1 + np.exp(3.2 - X[:, 4] / 2))
    model = logistic(strength, solver="newton-cg", tol=1e-10)
    fast, own = both_engines(
        make_pipeline(StandardScaler(), model) if scaled else model, X, y, "logistic", 30
    )
    assert_allclose(fast["bootstrap"], own["bootstrap"], atol=1e-6)


def test_logistic_leaves_separated_resamples_to_the_estimator():
    X = np.linspace(-1, 1, 40)[:, None]
    y = (X[:, 0] > 0) ^ np.isin(np.arange(40), [10, 30])
    mixed = [np.r_[10, 30, resample(index, 40)] for index in range(16)]
    rows = [*mixed, np.setdiff1d(np.arange(40), [10, 30])]
    fast, own = both_engines(
        logistic(0, tol=1e-8, solver="newton-cg"), X, y, "logistic", resamples=rows, most_left=1
    )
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


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("case", AWKWARD)
@pytest.mark.parametrize(
    "model",
    [
        LogisticRegression(),
        logistic(1e-3),
        pytest.param(logistic(1.0, solver="newton-cholesky"), marks=slow),
    ],
)
def test_logistic_instability_is_the_estimators_at_every_point(model, case):
    X, score, options = awkward(case)
    fast, own = (
        audit(model, X, score > 0, 40, prediction_method="predict_proba", engine=engine, **options)
        for engine in ("auto", "sklearn")
    )
    assert case == "unscaled" or fast.attrs["engine"] != "sklearn"
    assert_allclose(fast["mape_per_point"], own["mape_per_point"], rtol=0.1, atol=1e-9)


@pytest.mark.parametrize("scaled", [False, True])
def test_lbfgs_stops_where_scikit_learns_does(scaled):
    X, score, options = awkward("weights")
    model = logistic(3.0, tol=0.02)
    model, options = (make_pipeline(StandardScaler(), model), {}) if scaled else (model, options)
    fast, own = both_engines(model, 2 * X + 1, score > 0, "logistic-lbfgs", **options)
    assert_allclose(fast["bootstrap"], own["bootstrap"], atol=1e-9)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("params", [{}, {"tol": 0.5, "solver": "newton-cg"}])
def test_a_solver_that_stops_far_from_the_optimum_is_audited_as_it_is(params):
    X, y = load_breast_cancer(return_X_y=True)
    assert audit(LogisticRegression(**params), X, y, 2).attrs["engine"] == "sklearn"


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


def classes_table(n_classes, n_rows=300, seed=0):
    random = np.random.default_rng(seed)
    X = random.normal(size=(n_rows, 5))
    scores = X @ random.normal(size=(5, n_classes)) + random.gumbel(size=(n_rows, n_classes))
    return X, np.array(list("abcde"))[scores.argmax(axis=1)]


def assert_same_refits(model, X, y, kernel, n=2, **options):
    fast, own = both_engines(model, X, y, kernel, n, **options)
    assert_allclose(fast["bootstrap"], own["bootstrap"], atol=1e-8)
    # The same bits throughout would mean that the estimator made every refit.
    assert not np.array_equal(fast["bootstrap"], own["bootstrap"])


def kernel_fit(model, X, y, rows, weights=None):
    """The first kernel's probabilities after fitting some rows, or None if it declines."""
    classes, target = np.unique(y, return_inverse=True)
    sample = Sample(X, y, (X,), target, classes, weights)
    draw = Draw(0, rows, np.bincount(rows, minlength=len(y)), 0).for_part(model)
    [found] = kernels.find(model, sample)[0].attempt(kernels.UsersFeatures.of(sample), [draw])
    return found.predictions if found else None


def own_fit(model, X, y, rows, weights=None):
    """The estimator's probabilities of every class, or None if it warns or fails."""
    given = {} if weights is None else {"sample_weight": weights[rows]}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.simplefilter("ignore", FutureWarning)
        try:
            fitted = clone(model).fit(X[rows], y[rows], **given)
        except (ValueError, Warning):
            return None
    found = pd.DataFrame(fitted.predict_proba(X), columns=fitted.classes_)
    return found.reindex(columns=np.unique(y), fill_value=0).to_numpy()


def test_exp_and_log_are_right_to_rounding():
    values = np.r_[0, np.geomspace(1e-300, 1e-3, 30), np.linspace(1e-3, 40, 997)]
    both = numba.njit(lambda x: (arithmetic.exp_of_negative(-x), arithmetic.log1p(x)))
    exps, logs = np.transpose([both(x) for x in values])
    assert_allclose(exps, np.exp(-values), rtol=2e-14)
    assert_allclose(logs, np.log1p(values), rtol=1e-15)


@pytest.mark.parametrize("class_weight", [None, "balanced", {"a": 3.0}])
@pytest.mark.parametrize("n_classes", [2, 4])
def test_lbfgs_weighs_rows_and_classes(n_classes, class_weight):
    X, y = classes_table(n_classes)
    weights = np.random.default_rng(1).gamma(1, size=len(y)).round(1)
    model = logistic(2.0, class_weight=class_weight, fit_intercept=n_classes == 4, tol=1e-3)
    assert_same_refits(model, X, y, "logistic-lbfgs", sample_weight=weights)


@pytest.mark.parametrize("n_classes", [3, 4])
def test_a_resample_may_lack_a_class(n_classes):
    X, y = classes_table(n_classes)
    model, rows = LogisticRegression(class_weight="balanced"), np.flatnonzero(y != "b").repeat(2)
    found = kernel_fit(model, X, y, rows)
    assert_allclose(found, own_fit(model, X, y, rows), atol=1e-10)
    assert not found[:, 1].any()
    assert kernel_fit(model, X, y, np.flatnonzero(y == "b")) is None


def test_the_scaler_leaves_constant_columns_alone():
    X, y = classes_table(2)
    is_outside = np.arange(len(y)) == 0  # so the last column is constant in the resample alone
    X[:, 1] += 1e6
    X = np.c_[X, np.full(len(y), 0.1), np.zeros(len(y)), 0.7 + is_outside]
    model, rows = make_pipeline(StandardScaler(), logistic(1.0)), 1 + resample(0, len(y) - 1)
    assert_allclose(kernel_fit(model, X, y, rows), own_fit(model, X, y, rows), atol=1e-8)


def test_a_label_that_rounding_decides_is_left_to_the_estimator():
    X, y = np.array([[-1.0], [1], [-1], [1], [0]]) + 0.1, np.array([0, 1, 0, 1, 1])
    model = make_pipeline(StandardScaler(), LogisticRegression())
    assert kernel_fit(model, X, y, np.arange(4)) is None
    assert kernel_fit(model, X, y, np.arange(5)) is not None


def test_a_new_table_for_each_resample_goes_straight_to_lbfgs(monkeypatch):
    X, y = classes_table(2)
    X[::7, 0], fits, fit = np.nan, [], LogisticRegression.fit
    monkeypatch.setattr(LogisticRegression, "fit", lambda *given: fits.append(1) or fit(*given))
    model = make_pipeline(SimpleImputer(), StandardScaler(), LogisticRegression())
    assert audit(model, X, y, 30).attrs["engine"] == "prepared+logistic-lbfgs"
    assert len(fits) < 5


@pytest.mark.parametrize(
    "params",
    [
        {"l1_ratio": 1.0},
        {"l1_ratio": 0.5, "solver": "liblinear"},
        {"l1_ratio": 2.0, "solver": "saga"},
        {"C": -1.0},
        {"C": np.inf, "solver": "liblinear"},
        {"tol": -1.0},
        {"class_weight": {"z": 2.0}},
    ],
)
def test_settings_that_the_estimator_rejects_get_no_kernel(params):
    X, y = classes_table(2)
    model, rows = LogisticRegression(**{"solver": "lbfgs"} | params), np.arange(len(y))
    assert own_fit(model, X, y, rows) is None
    with pytest.raises(Unsupported):
        kernel_fit(model, X, y, rows)


def test_members_may_have_columns_of_their_own():
    model = ensemble.BaggingClassifier(logistic(1.0), 4, max_features=3, random_state=0)
    fast, own = (
        dst.ensemble_predictions(model, *classes_table(2), engine=engine)
        for engine in ("auto", "sklearn")
    )
    assert fast.attrs["engine"] == "logistic-lbfgs"
    assert_allclose(fast["predictions"], own["predictions"], atol=1e-8)


@slow
def test_liblinears_members_count_each_row_once():
    member = logistic(1.0, solver="liblinear", l1_ratio=1.0, tol=0.01)
    model = ensemble.BaggingClassifier(member, 4, random_state=0)
    fast, own = (
        dst.ensemble_predictions(model, *classes_table(2), engine=engine)
        for engine in ("auto", "sklearn")
    )
    assert fast.attrs["engine"] == "logistic-liblinear"
    assert_allclose(fast["predictions"], own["predictions"], atol=1e-8)


@slow
@pytest.mark.parametrize("l1_ratio", [0.0, 1.0])
def test_liblinear_takes_a_wide_table(l1_ratio):
    X, y = classes_table(2)
    X = np.c_[X, np.random.default_rng(1).normal(size=(len(y), 150))]
    model = logistic(3.0, solver="liblinear", l1_ratio=l1_ratio, random_state=0)
    rows = resample(0, len(y))
    assert_allclose(kernel_fit(model, X, y, rows), own_fit(model, X, y, rows), atol=1e-8)


@slow
def test_lbfgs_takes_a_large_sparse_table():
    random = np.random.default_rng(0)
    codes, x = random.integers(1000, size=5000), random.normal(size=5000)
    X = pd.DataFrame({"code": codes.astype(str), "x": x})
    y = x + random.normal(size=1000)[codes] + random.logistic(size=5000) > 0
    encoder = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["code"]), remainder="passthrough"
    )
    assert_same_refits(make_pipeline(encoder, logistic(1.0)), X, y, "prepared+logistic-lbfgs")


@slow
@pytest.mark.parametrize("steps", [[], [StandardScaler()], [SimpleImputer(), StandardScaler()]])
@pytest.mark.parametrize("solver", ["liblinear", "saga"])
def test_a_seed_that_is_left_open_reaches_the_solver(solver, steps):
    X, y = classes_table(2)
    X[::7, 0] = np.nan if len(steps) == 2 else 0
    model = logistic(2.0, solver=solver, l1_ratio=1.0, tol=0.02)
    kernel = "prepared+" * (len(steps) == 2) + f"logistic-{solver}"
    assert_same_refits(make_pipeline(*steps, model) if steps else model, X, y, kernel)


@slow
@pytest.mark.parametrize(
    ("solver", "l1_ratio", "scoring"),
    [
        ("lbfgs", 0.0, None),
        ("lbfgs", 0.0, "roc_auc"),
        ("liblinear", 1.0, "neg_log_loss"),
        ("liblinear", 1.0, "neg_brier_score"),
    ],
)
def test_cross_validation_keeps_copies_together(solver, l1_ratio, scoring):
    model = LogisticRegressionCV(
        Cs=5, solver=solver, l1_ratios=[l1_ratio], scoring=scoring, class_weight="balanced", cv=3
    )
    assert_same_refits(
        make_pipeline(StandardScaler(), model), *classes_table(2), f"prepared+logistic-{solver}-cv"
    )


@slow
def test_a_grid_may_vary_the_solver():
    grid = {"solver": ["lbfgs", "liblinear"], "C": [0.01, 1.0]}
    model = GridSearchCV(LogisticRegression(), grid, cv=3, scoring="neg_log_loss")
    assert_same_refits(model, *classes_table(2), "search+logistic-lbfgs/logistic-liblinear")


L1_RATIOS = {
    "lbfgs": [0.0],
    "liblinear": [0.0, 1.0],
    "newton-cholesky": [0.0],
    "sag": [0.0],
    "saga": [0.0, 0.5, 1.0],
} | ({"auto": [0.3, 1.0]} if HAS_ALPHA else {})


def random_case(solver, seed):
    """A model, a table, a resample and weights."""
    random = np.random.default_rng(seed)

    def pick(*options):
        return options[random.integers(len(options))]

    n_rows = pick(40, 150)
    X, y = classes_table(2 if solver == "liblinear" else pick(2, 3), n_rows, seed)
    rare = np.eye(3)[random.choice(3, n_rows, p=[0.7, 0.27, 0.03])]
    unscaled = X * [1, 8, 0.1, 1, 3] + 1
    X = pick(X, X[:, :1], X.round(), unscaled, np.c_[X, rare, random.normal(size=(n_rows, 20))])
    l1_ratio = pick(*L1_RATIOS[solver])
    params = {
        "solver": solver,
        "tol": pick(1e-2, 1e-2 if "sag" in solver else 1e-4),
        "max_iter": pick(8, 300, 300, 300),
        "fit_intercept": pick(True, True, False),
        "class_weight": pick(None, "balanced", {"a": 2.5}),
        "random_state": seed,
    }
    if seed % 3:
        model = logistic(pick(0.1, 1.0, 30.0), l1_ratio=l1_ratio, **params)
    else:
        ratios = [l1_ratio, 1.0] if 0 < l1_ratio < 1 else [l1_ratio]
        scoring = pick("accuracy", "neg_log_loss", "neg_brier_score")
        model = LogisticRegressionCV(
            Cs=[0.03, 0.3, 3], l1_ratios=ratios, cv=3, scoring=scoring, **params
        )
    weights = pick(None, None, 0.1 + random.gamma(1, size=n_rows))
    if weights is None and pick(True, False):
        model = make_pipeline(StandardScaler(), model)
    return model, X, y, random.integers(n_rows, size=n_rows), weights


@slow
@pytest.mark.parametrize("solver", L1_RATIOS)
def test_each_solver_stops_where_the_estimator_does_or_declines(solver):
    errors, n_declined = [], 0
    for seed in range(40):
        case = random_case(solver, seed)
        found, expected = kernel_fit(*case), own_fit(*case)
        if found is not None:
            assert expected is not None, seed
            errors.append(np.abs(found - expected).max())
        n_declined += found is None and expected is not None
    assert n_declined <= 1 and len(errors) >= 20  # on the rest, the estimator warns
    # A long run on unscaled columns amplifies rounding, as it does in the estimator.
    assert np.quantile(errors, 0.9) < 1e-8
    assert max(errors) < 1e-3
