"""Small fits of an outcome on a prediction, for calibration."""

import numpy as np
from scipy.special import expit, logit

from dask_stability.plan import Array

_KNOTS = 0.05, 0.35, 0.65, 0.95


def log_odds(risk: Array) -> Array:
    """Risks of exactly 0 or 1, which trees give, count as one rounding error away."""
    return np.asarray(logit(np.clip(risk, 1e-15, 1 - 1e-15)))


def logistic_fit(basis: Array, y: Array, ridge: float = 0.0) -> Array:
    """Maximise the likelihood, with one basis function to a row; NaN if there is no maximum."""
    coef = np.zeros(len(basis))
    loss = len(y) * np.log(2)
    for _ in range(100):
        risk = expit(coef @ basis)
        hessian = (basis * (risk * (1 - risk))) @ basis.T + ridge * np.eye(len(basis))
        if not np.linalg.cond(hessian) < 1e14:
            break
        step = np.linalg.solve(hessian, basis @ (y - risk) - ridge * coef)
        if np.abs(step).max() < 1e-6 * (1 + np.abs(coef).max()):
            return np.asarray(coef + step)
        for _ in range(30):  # halve a step that overshoots
            scores = (coef + step) @ basis
            softplus = np.maximum(scores, 0) + np.log1p(np.exp(-np.abs(scores)))
            trial = softplus.sum() - y @ scores + ridge * ((coef + step) ** 2).sum() / 2
            if trial <= loss * (1 + 1e-12):
                break
            step /= 2
        coef, loss = coef + step, trial
    return np.full(len(basis), np.nan)


def _natural_spline(x: Array, knots: Array) -> Array:
    """A cubic spline that is straight beyond its outer knots."""

    def bend(knot: float) -> Array:
        inner, outer = np.maximum(x - knot, 0), np.maximum(x - knots[-1], 0)
        return np.asarray((inner * inner * inner - outer * outer * outer) / (knots[-1] - knot))

    return np.array([np.ones(len(x)), x, *(bend(k) - bend(knots[-2]) for k in knots[:-2])])


def smooth_curve(is_risk: bool, predicted: Array, y: Array, at: Array) -> Array:
    """The mean outcome at given predictions; NaN outside the range that this model predicts."""
    inside = (at >= predicted.min()) & (at <= predicted.max())
    if predicted.min() == predicted.max():
        return np.where(inside, y.mean(), np.nan)
    x, new = (log_odds(predicted), log_odds(at)) if is_risk else (predicted, at)
    x, new = (x - x.mean()) / x.std(), (new - x.mean()) / x.std()
    knots = np.unique(np.quantile(x, _KNOTS, method="nearest"))
    basis, new_basis = _natural_spline(x, knots), _natural_spline(new, knots)
    if is_risk:  # a trace of penalty keeps the curve finite where the classes separate
        curve = expit(logistic_fit(basis, y, ridge=1e-4) @ new_basis)
    else:
        curve = np.linalg.lstsq(basis.T, y)[0] @ new_basis
    return np.where(inside, curve, np.nan)
