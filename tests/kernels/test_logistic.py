"""Logistic regression stops where scikit-learn's does."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn import ensemble
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import dask_stability as dst
from tests.helpers import audit, resample
from tests.kernels.helpers import AWKWARD, awkward, both_engines, logistic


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


@pytest.mark.parametrize("scaled", [False, True])
def test_lbfgs_stops_where_scikit_learns_does(scaled):
    X, score, options = awkward("weights")
    model = logistic(3.0, tol=0.02)
    model, options = (make_pipeline(StandardScaler(), model), {}) if scaled else (model, options)
    fast, own = both_engines(model, 2 * X + 1, score > 0, "logistic-lbfgs", **options)
    assert_allclose(fast["bootstrap"], own["bootstrap"], atol=1e-9)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("params", [{}, {"tol": 0.5, "solver": "newton-cholesky"}])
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
