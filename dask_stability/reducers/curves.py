"""Small fits of an outcome on a prediction, for calibration."""

import numpy as np
from scipy.special import expit

from dask_stability.plan import Array

_KNOTS = 0.05, 0.35, 0.65, 0.95
_ROUNDING = 1e-15  # a risk this near 1 is lost to rounding, so its mirror near 0 is too


def log_odds(risk: Array, least_risk: float) -> Array:
    """Risks of 0 and 1, which trees give, count as ``least_risk`` away; no other is moved."""
    risk = np.where(risk < _ROUNDING, least_risk, risk)
    risk = np.where(risk > 1 - _ROUNDING, 1 - least_risk, risk)
    return np.asarray(np.log(risk / (1 - risk)))


def logistic_fit(basis: Array, y: Array, weights: Array, ridge: float = 0.0) -> Array:
    """Maximise the likelihood, with one basis function to a row; NaN if there is no maximum."""
    coef, weights = np.zeros(len(basis)), weights / weights.mean()
    loss, risk = len(y) * np.log(2), np.full(len(y), 0.5)
    for _ in range(100):
        hessian = (basis * (weights * risk * (1 - risk))) @ basis.T + ridge * np.eye(len(basis))
        if not np.linalg.cond(hessian) < 1e14:
            break
        step = np.linalg.solve(hessian, basis @ (weights * (y - risk)) - ridge * coef)
        if np.abs(step).max() < 1e-6 * (1 + np.abs(coef).max()):
            return np.asarray(coef + step)
        for _ in range(30):  # halve a step that overshoots
            scores = (coef + step) @ basis
            tail = np.exp(-np.abs(scores))
            losses = np.maximum(scores, 0) + np.log1p(tail) - y * scores
            trial = weights @ losses + ridge * ((coef + step) ** 2).sum() / 2
            if trial <= loss * (1 + 1e-12):
                break
            step /= 2
        coef, loss, risk = coef + step, trial, np.where(scores > 0, 1, tail) / (1 + tail)
    return np.full(len(basis), np.nan)


def _natural_spline(x: Array, knots: Array) -> Array:
    """A cubic spline that is straight beyond its outer knots."""

    def bend(knot: float) -> Array:
        inner, outer = np.maximum(x - knot, 0), np.maximum(x - knots[-1], 0)
        return np.asarray((inner * inner * inner - outer * outer * outer) / (knots[-1] - knot))

    return np.array([np.ones(len(x)), x, *(bend(k) - bend(knots[-2]) for k in knots[:-2])])


def smooth_curve(
    predicted: Array, y: Array, weights: Array, at: Array, *, least_risk: float | None
) -> Array:
    """The mean outcome at given predictions; NaN outside the range that this model predicts.

    ``least_risk`` is None unless the predictions are risks.
    """
    rows = np.flatnonzero((predicted == predicted) & (weights > 0))
    if not len(rows) or np.isnan(at).any():
        return np.full(len(at), np.nan)
    x, y, weights, new = predicted[rows], y[rows], weights[rows], at
    inside = (at >= x.min()) & (at <= x.max())
    if least_risk is not None:
        x, new = log_odds(x, least_risk), log_odds(new, least_risk)
    if x.min() == x.max():
        return np.where(inside, np.average(y, weights=weights), np.nan)
    x, new = (x - x.mean()) / x.std(), (new - x.mean()) / x.std()
    knots = np.unique(np.quantile(x, _KNOTS, method="nearest"))
    basis, new_basis = _natural_spline(x, knots), _natural_spline(new, knots)
    if least_risk is None:
        root = np.sqrt(weights)
        curve = np.linalg.lstsq((basis * root).T, y * root)[0] @ new_basis
    else:  # a trace of penalty keeps the curve finite where the classes separate
        curve = expit(logistic_fit(basis, y, weights, ridge=1e-4) @ new_basis)
    return np.where(inside, curve, np.nan)
