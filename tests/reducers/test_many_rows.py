"""Scores and curves on many rows, against scikit-learn and SciPy."""

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy.interpolate import CubicSpline
from scipy.special import expit, logit
from sklearn import metrics
from sklearn.linear_model import LinearRegression, LogisticRegression

import dask_stability as dst
from dask_stability.metrics import calibration, compiled

N_ROWS, N_REFITS = 20_037, 3
#: From the true log odds and some noise, to the risks that a model gives.
RISKS = {
    "calibrated": lambda truth, noise: expit(truth + noise / 10),
    "overconfident": lambda truth, noise: expit(3 * (truth + noise)),
    "reversed": lambda truth, noise: expit(1 - truth + noise),
    "tied": lambda truth, noise: expit(truth + noise).round(1).clip(0.1, 0.9),
    "nearly tied": lambda truth, noise: expit(truth).round(1).clip(0.1, 0.9) + noise * 1e-14,
}


def made_up(predict):
    """A weighted audit of risks, with some rows of no weight and some predictions masked."""
    random = np.random.default_rng(0)
    truth = random.normal(size=N_ROWS) - 1
    risks = predict(truth, random.normal(size=(1 + N_REFITS, N_ROWS)))
    risks[1, ::50] = np.nan
    both = np.stack([1 - risks, risks], axis=-1)
    variables = {
        "bootstrap": (("refit", "point", "classes"), both[1:], {"outcome": "Probabilities"}),
        "original": (("point", "classes"), both[0]),
        "counts": (("refit", "point"), random.poisson(size=(N_REFITS, N_ROWS))),
        "outcome": ("point", random.binomial(1, expit(truth))),
    }
    weights = random.choice([0, 0.5, 1, 7], N_ROWS)
    return xr.Dataset(variables, {"classes": [0, 1], "sample_weight": ("point", weights)})


def sklearns_scores(y, risk, weights):
    kept = (risk == risk) & (weights > 0)
    y, risk, weights = y[kept], risk[kept], weights[kept]
    line = LogisticRegression(solver="newton-cholesky", tol=1e-12)
    line.fit(logit(risk)[:, None], y, 1e15 * weights)  # which leave the penalty no say
    auc = metrics.roc_auc_score(y, risk, sample_weight=weights)
    brier = metrics.brier_score_loss(y, risk, sample_weight=weights)
    return np.array([auc, brier, line.intercept_[0], line.coef_[0, 0]])


@pytest.mark.parametrize("name", RISKS)
def test_scores_are_scikit_learns(name):
    audit = made_up(RISKS[name])
    y, weights = audit["outcome"].values, audit["sample_weight"].values
    optimism = [
        sklearns_scores(y, risk, weights * counts) - sklearns_scores(y, risk, weights)
        for risk, counts in zip(
            audit["bootstrap"].values[..., 1], audit["counts"].values, strict=True
        )
    ]
    found = dst.corrected_performance(audit, "optimism").compute()
    assert_allclose(found["apparent"], sklearns_scores(y, audit["original"].values[:, 1], weights))
    assert_allclose(found["optimism"], np.mean(optimism, axis=0), atol=1e-9)


@pytest.mark.parametrize("n_rows", [300, N_ROWS])
@pytest.mark.parametrize("n_tied", [0, 40])
def test_classes_that_a_cut_parts_have_no_calibration_line(n_rows, n_tied):
    y = np.arange(n_rows) % 2
    x = (2 * y - 1) * np.random.default_rng(0).uniform(0.1, 3, n_rows)
    x[:n_tied] = 0
    basis, weights = np.array([np.ones(n_rows), x]), np.ones(n_rows)
    assert np.isnan(calibration.logistic_line(basis, y, weights)).all()
    basis[1, -1] *= -1  # one late row overlaps, which counts only if it has weight
    assert np.isfinite(calibration.logistic_line(basis, y, weights)).all()
    weights[-1] = 0
    assert np.isnan(calibration.logistic_line(basis, y, weights)).all()


@pytest.mark.parametrize("name", RISKS)
@pytest.mark.parametrize("least_risk", [None, 1e-4])
def test_curves_are_fits_to_scipys_natural_splines(name, least_risk):
    audit = made_up(RISKS[name])
    risk, y = audit["original"].values[:, 1], audit["outcome"].values
    weights, at = np.resize([0.5, 1, 7], N_ROWS), np.linspace(0.2, 0.8, 7)
    x, new = (risk, at) if least_risk is None else (logit(risk), logit(at))
    knots = np.unique(np.quantile(x, [0.05, 0.35, 0.65, 0.95], method="nearest"))
    splines = CubicSpline(knots, np.eye(len(knots)), bc_type="natural")

    def basis(values):
        inside = values.clip(knots[0], knots[-1])
        return splines(inside) + (values - inside)[:, None] * splines(inside, 1)

    if least_risk is None:
        truth = LinearRegression(fit_intercept=False).fit(basis(x), y, weights).predict(basis(new))
    else:
        fit = LogisticRegression(fit_intercept=False, solver="newton-cholesky", tol=1e-12)
        truth = fit.fit(basis(x), y, 1e9 * weights).predict_proba(basis(new))[:, 1]
    found = calibration.smooth_curve(risk, y, weights, at, least_risk=least_risk)
    assert_allclose(found, truth, rtol=1e-4)  # ours has a trace of a penalty


@pytest.mark.parametrize("score", [-1e300, -700, -40, -1, -0.3466, 0, 1e-9, 0.35, 5, 36, 800])
def test_the_series_match_the_c_library(score):
    one = np.ones(1)
    loss, descent, _ = compiled.likelihood(np.full((1, 1), float(score)), 0 * one, one, one)
    truth = [np.logaddexp(0, score), -score * expit(score)]
    underflow = 1e-307 * (score < -708)  # the series stops falling there
    assert_allclose(loss, truth[0], rtol=1e-13, atol=underflow)
    assert_allclose(descent[0], truth[1], rtol=1e-13, atol=underflow * abs(score))


def test_margins_of_either_sign_are_ranked():
    audit = made_up(RISKS["tied"]).isel(point=slice(200))
    margins = logit(audit[["bootstrap", "original"]].isel(classes=1, drop=True))
    audit = audit.assign(margins).drop_vars("sample_weight")
    audit["bootstrap"].attrs = {"outcome": "Margins"}
    truth = metrics.roc_auc_score(audit["outcome"], audit["original"])
    assert_allclose(dst.corrected_performance(audit)["apparent"], [truth])
