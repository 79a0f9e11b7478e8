"""Corrections stay within what the data can support, whatever a few refits do."""

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn import metrics
from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression, LogisticRegressionCV, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler

import dask_stability as dst
from tests.helpers import audit, risk_audit

METHODS = "optimism", "oob", ".632", ".632+"


def sample(n, seed, signal=1.0):
    random = np.random.default_rng(seed)
    X = random.normal(size=(n, 6))
    risk = expit(signal * (X[:, 0] - 0.8 * X[:, 1] * X[:, 2]) - 0.7)
    return X, (random.random(n) < risk).astype(int)


def figures(result, score, method="auto"):
    return dst.corrected_performance(result, method, scores=score).compute().squeeze()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_slope_of_a_tuned_ridge_model_does_not_depend_on_the_seed():
    model, (X, y) = LogisticRegressionCV(scoring="neg_log_loss"), sample(300, 4, signal=0.3)
    found = [
        figures(risk_audit(model, X, y, 100, random_state=seed), "calibration_slope")
        for seed in range(3)
    ]
    slopes = [one["corrected"].item() for one in found]
    assert min(slopes) > 0 and max(slopes) < 1.5 * min(slopes)
    assert all(one["by_median"] for one in found)


def with_flat_refits(result, n_flat):
    """Shrink some refits' predictions a thousandfold towards their mean, as a penalty might."""
    refits = result["bootstrap"]
    mean, factor = refits.mean("point"), xr.where(refits["refit"] < n_flat, 1e-3, 1)
    flat = (mean + factor * (refits - mean)).transpose(*refits.dims)
    return result.assign(bootstrap=refits.copy(data=flat.values))


@pytest.mark.parametrize("method", ["optimism", "oob"])
@pytest.mark.parametrize("n_flat", [2, 25])
def test_refits_that_are_all_but_constant_do_not_move_a_calibration_line(method, n_flat):
    plain = risk_audit(LogisticRegression(), *sample(300, 0), 40).compute()
    names = ["calibration_slope", "calibration_intercept", "auc"]
    usual, found = (figures(one, names, method) for one in (plain, with_flat_refits(plain, n_flat)))
    assert not usual["by_median"].any()
    assert found["by_median"].values.tolist() == [True, True, False]
    assert_allclose(found["corrected"], usual["corrected"], atol=0.15)
    assert_allclose(found["upper"] - found["lower"], usual["upper"] - usual["lower"], rtol=0.5)


@pytest.mark.parametrize("method", ["optimism", "oob"])
def test_the_slope_of_an_original_that_is_all_but_constant_is_in_its_own_unit(method):
    """To shrink predictions a thousandfold is to multiply their true slope by 1,000."""
    X = sample(200, 0)[0]
    plain = audit(LinearRegression(), X[:, :5], 0.4 * X[:, 0] + X[:, 5], 40).compute()
    flat = plain.assign(original=plain["original"] / 1000)
    usual, found = (figures(one, "calibration_slope", method) for one in (plain, flat))
    assert found["by_median"] and not usual["by_median"]
    for name in "corrected", "lower", "upper":
        assert found[name] / 1000 == pytest.approx(usual[name].item(), abs=0.3)


@pytest.mark.slow
@pytest.mark.parametrize("resampling", ["bootstrap", "halves"])
def test_the_interval_holds_the_slope_of_a_ridge_model_at_its_top_penalty(resampling):
    random, effects = np.random.default_rng(14), 0.15 * (np.arange(15) < 4)
    X = random.normal(size=(120, 15))
    y = X @ effects + random.normal(size=120)
    model = RidgeCV(np.logspace(-2, 5, 20)).fit(X, y)
    truth = model.coef_ @ effects / (model.coef_ @ model.coef_)
    result = audit(model, X, y, 200, resampling=resampling).compute()
    for method in "auto", "oob":
        found = figures(result, "calibration_slope", method)
        assert -4 * truth < found["lower"] < truth < found["upper"] < 4 * truth


@pytest.mark.parametrize("method", ["optimism", "oob"])
def test_losses_and_own_functions_keep_the_published_mean_however_long_its_tail(method):
    random = np.random.default_rng(0)
    X = random.lognormal(size=(200, 3))
    y = np.log(X).sum(axis=1) + random.normal(size=200)
    result = audit(make_pipeline(PolynomialFeatures(2), LinearRegression()), X, y, 40).compute()
    errors, counts = (result["bootstrap"].values - y) ** 2, result["counts"].values
    errors[0] *= 1 + 99 * (counts[0] == 0)
    result["bootstrap"][0] = y + np.sqrt(errors[0])
    scores = {"mse": "mse", "metric": metrics.mean_squared_error}
    found = figures(result, scores | {"own": lambda y, said: np.mean((y - said) ** 2)}, method)
    if method == "optimism":
        expected = [found["apparent"][0].item() - np.mean(errors * (counts - 1.0))] * 3
    else:
        by_row, by_refit = (errors.mean(axis, where=counts == 0).mean() for axis in (0, 1))
        expected = [by_row, by_refit, by_refit]
    assert_allclose(found["corrected"], expected)
    assert not found["by_median"].any() and not figures(result, "r2", method)["by_median"]
    assert found["upper"][2] - found["corrected"][2] > 5 * found["standard_error"][2]


@pytest.mark.parametrize("n_left_out", [None, 5])
def test_the_loss_at_one_awkward_row_is_not_put_down_to_wild_refits(n_left_out):
    X = sample(100, 0)[0]
    y = X[:, 0] + X[:, 5] + 100 * (np.arange(100) == 0)
    if n_left_out is None:
        result = audit(LinearRegression(), X[:, :1], y, 40)
    else:
        folds = np.arange(100) // n_left_out
        resamples = [np.flatnonzero(folds != fold) for fold in np.unique(folds)]
        result = audit(LinearRegression(), X[:, :1], y, resamples=resamples)
    found = figures(result, {"mse": "mse", "metric": metrics.mean_squared_error}, "oob")
    assert (found["corrected"] > 50).all() and not found["by_median"].any()


@pytest.mark.slow
def test_a_model_with_an_auc_of_099_has_no_negative_slope():
    model = make_pipeline(StandardScaler(), LogisticRegression())
    result = risk_audit(model, *load_breast_cancer(return_X_y=True), 200)
    for method in METHODS:
        assert figures(result, "calibration_slope", method)["lower"] > 0


def test_the_interval_of_a_slope_holds_0_for_pure_noise():
    for seed in range(4):
        result = risk_audit(LogisticRegression(), *sample(300, seed, signal=0), 30)
        found = figures(result, "calibration_slope", "optimism")
        assert found["lower"] < 0 < found["corrected"]


@pytest.mark.parametrize(("method", "most"), [("optimism", 1.25), ("oob", 1.6)])
def test_the_interval_of_observed_over_expected_is_as_wide_as_sampling_makes_it(method, most):
    X, y = sample(400, 2)
    found = figures(risk_audit(LogisticRegression(), X, y, 200), "observed_expected", method)
    by_formula = 2 * 1.96 * np.sqrt((1 - y.mean()) / y.sum())
    assert 0.8 < (found["upper"] - found["lower"]) / by_formula < most


def test_the_ends_of_a_calibration_curve_are_not_pulled_inwards():
    """Each risk is its group's own event rate, which is unbiased."""
    x, y = np.repeat([0, 1], 100)[:, None], np.r_[np.arange(100) < 30, np.arange(100) < 65] * 1
    result = risk_audit(LogisticRegression(C=1e6), x, y, 400)
    for method in "auto", "oob":
        ends = dst.corrected_calibration(result, method)["corrected"].values[[0, -1]]
        assert ends == pytest.approx([0.30, 0.65], abs=0.015)


@pytest.mark.parametrize("method", METHODS)
def test_a_model_that_treats_all_or_none_is_as_good_as_that_rule(method):
    result = risk_audit(LogisticRegression(), *sample(150, 1), 20).compute()
    risks = result["original"].sel(classes=1).values
    cuts = [1e-9, 0.999 * risks.min(), risks.max(), 0.99]
    found = dst.corrected_decision_curve(result, cuts, method).compute()
    assert_allclose(found["corrected"], [*found["treat_all"][:2], 0, 0], atol=1e-12)
    assert found["lower"][0] < found["corrected"][0] - 0.04  # the prevalence is still uncertain
    assert not found["lower"][2:].any() and not found["upper"][2:].any()


@pytest.mark.parametrize("method", ["auto", "oob", ".632", ".632+"])
def test_there_is_no_ici_out_of_bag(method):
    result = risk_audit(RandomForestClassifier(10), *sample(150, 0), 8)
    found = figures(result, "ici", method)
    assert found["apparent"] > 0 and found["n_refits_used"] == 0
    assert np.isnan(found[["corrected", "lower", "upper"]].to_dataarray()).all()
