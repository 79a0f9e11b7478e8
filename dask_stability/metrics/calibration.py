"""Small fits of an outcome on a prediction, for calibration."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.linalg import lapack
from scipy.special import logit

from dask_stability.study.plan import Array

_FIRST_ROWS = 256  # so many nearly always show that the classes overlap, if they do
_KNOTS = 0.05, 0.35, 0.65, 0.95  # quantiles of the predictions: Harrell's choice for four knots
_NEWTON_STEPS = 8  # for an offset, before a slower search that cannot fail takes over
_MOST_STEPS, _MOST_HALVINGS = 100, 30  # a logistic fit that has a maximum needs far fewer
_SINGULAR = 1e14  # a Hessian's condition number, at which a step is mostly rounding
_LAST_STEP = 1e-6  # Newton's method then errs by about its square
_WELL_CONDITIONED = 1e6  # the normal equations then keep ten digits
_ROUNDING = 1e-15  # a risk this near 1 is lost to rounding, so its mirror near 0 is too


def log_odds(risk: Array | float, least_risk: float) -> Array:
    """Risks of 0 and 1, which trees give, count as ``least_risk`` away; no other is moved."""
    risk = np.asarray(risk)
    if not _ROUNDING <= risk.min() <= risk.max() <= 1 - _ROUNDING:
        risk = np.where(risk < _ROUNDING, least_risk, risk)
        risk = np.where(risk > 1 - _ROUNDING, 1 - least_risk, risk)
    return np.asarray(np.log(risk / (1 - risk)))


def expit(odds: Array) -> Array:
    """The risks at these log odds. Unlike SciPy's, it uses SIMD."""
    with np.errstate(over="ignore"):
        return np.asarray(1 / (1 + np.exp(-odds)))


def surprise(chance: Array, least_risk: float) -> Array:
    """Minus the log of a probability. One of 0 counts as ``least_risk``, as in log odds."""
    return np.asarray(-np.log(np.where(chance < _ROUNDING, least_risk, chance)))


def offset_for(rate: float, odds: Array, weights: Array) -> float:
    """What must be added to these log odds to bring the mean risk to ``rate``."""
    offset = 0.0
    for _ in range(_NEWTON_STEPS):
        risk = expit(odds + offset)
        weighted = weights * risk
        mean = weighted.sum()
        gap, slope = rate - mean, mean - weighted @ risk
        if not abs(gap) < slope:  # from so far away, Newton's method may overshoot
            break
        offset += gap / slope
        if abs(gap) < _LAST_STEP * slope:
            return float(offset)

    from scipy.optimize import brentq  # slow to import, and few audits need it

    def excess(offset: float) -> float:
        return float(weights @ expit(odds + offset) - rate)

    # At either end, every risk lies on one side of the rate.
    return float(brentq(excess, logit(rate) - odds.max() - 1, logit(rate) - odds.min() + 1))


def logistic_line(basis: Array, y: Array, weights: Array) -> Array:
    """The intercept and slope on ``basis``, which is ones and log odds; NaN if classes separate."""
    x, first = basis[1], slice(_FIRST_ROWS)
    if _overlap(x[first], y[first], weights[first]) or _overlap(x, y, weights):
        return logistic_fit(basis, y, weights, guess=np.array([0.0, 1.0]))
    return np.full(2, np.nan)


def _overlap(x: Array, y: Array, weights: Array) -> bool:
    """Whether no cut in ``x`` parts the classes, without which the likelihood has no maximum."""
    cases, controls = (x.compress((y == outcome) & (weights > 0)) for outcome in (1, 0))
    if not len(cases) or not len(controls):
        return False
    return bool(cases.min() < controls.max() and controls.min() < cases.max())


def logistic_fit(basis: Array, y: Array, weights: Array, guess: Array, ridge: float = 0.0) -> Array:
    """Logistic regression on the rows of ``basis``; NaN if the likelihood has no maximum.

    ``guess`` only saves time.
    """
    from dask_stability.metrics.compiled import likelihood  # on demand: Numba is slow to import

    weights = weights * (len(y) / weights.sum())
    arrays = (np.require(array, np.float64, ["C", "W"]) for array in (basis, y, weights))
    likelihood_at = partial(likelihood, *arrays)
    # A guess that is worse than a risk of a half for all would save nothing.
    coef = _newton(likelihood_at, guess, ridge, most_loss=len(y) * np.log(2))
    return _newton(likelihood_at, np.zeros(len(basis)), ridge) if np.isnan(coef[0]) else coef


def _newton(
    likelihood_at: Callable[[Array], tuple[float, Array, Array]],
    coef: Array,
    ridge: float,
    most_loss: float = np.inf,
) -> Array:
    """Descend from ``coef``, unless its loss is above ``most_loss``; NaN on any failure."""
    penalty = ridge * np.eye(len(coef))
    loss, descent, hessian = likelihood_at(coef)
    loss += ridge * (coef @ coef) / 2
    if not loss <= most_loss:
        return np.full(len(coef), np.nan)
    for _ in range(_MOST_STEPS):
        # On so small a matrix, the checks in numpy.linalg cost ten times what LAPACK does.
        eigenvalues = lapack.dsyev(hessian + penalty, compute_v=False)[0]
        if not eigenvalues[-1] < _SINGULAR * eigenvalues[0]:
            break
        step = lapack.dgesv(hessian + penalty, descent - ridge * coef)[2]
        if np.abs(step).max() < _LAST_STEP * (1 + np.abs(coef).max()):
            return np.asarray(coef + step)
        for _ in range(_MOST_HALVINGS):  # halve a step that overshoots
            moved = coef + step
            trial, descent, hessian = likelihood_at(moved)
            trial += ridge * (moved @ moved) / 2
            if trial <= loss * (1 + 1e-12):
                break
            step /= 2
        coef, loss = moved, trial
    return np.full(len(coef), np.nan)


@dataclass(frozen=True)
class SmoothCurve:
    """The mean outcome as a function of the prediction."""

    ends: tuple[float, float]  # the least prediction and the greatest
    extended: Callable[[Array], Array]

    def at(self, new: Array, *, extends: bool = False) -> Array:
        """Outside the range that was predicted it is NaN, unless it ``extends`` in a line."""
        if np.isnan(new).any():
            return np.full(len(new), np.nan)
        if extends:
            return self.extended(new)
        return np.where((new >= self.ends[0]) & (new <= self.ends[1]), self.extended(new), np.nan)


def smooth_curve(
    predicted: Array, y: Array, weights: Array, at: Array, *, least_risk: float | None
) -> Array:
    """The mean outcome at given predictions, by `fit_curve`."""
    return fit_curve(predicted, y, weights, least_risk=least_risk).at(at)


def fit_curve(
    predicted: Array, y: Array, weights: Array, *, least_risk: float | None
) -> SmoothCurve:
    """Fit a natural cubic spline: by least squares, or for risks logistically, in the log odds.

    ``least_risk`` is None unless the predictions are risks.
    """
    from dask_stability.metrics.compiled import natural_spline

    is_usable = (predicted == predicted) & (weights > 0)
    if not is_usable.any():
        return SmoothCurve((np.nan, np.nan), lambda new: np.full(len(new), np.nan))
    rows = slice(None) if is_usable.all() else np.flatnonzero(is_usable)
    x, y, weights = np.ascontiguousarray(predicted[rows]), y[rows], weights[rows]
    ends = x.min(), x.max()
    if least_risk is not None:
        x = log_odds(x, least_risk)
    ordered = np.sort(x)  # with SIMD, this beats numpy.quantile's partition
    if ordered[0] == ordered[-1]:
        level = np.average(y, weights=weights)
        return SmoothCurve(ends, lambda new: np.full(len(new), level))
    knots = np.unique(ordered[np.around((len(x) - 1) * np.array(_KNOTS)).astype(int)])
    mean, spread = x.mean(), x.std()

    def basis_at(values: Array) -> Array:
        return natural_spline((values - mean) / spread, (knots - mean) / spread)

    basis = basis_at(x)
    if least_risk is None:
        coef = _least_squares(basis, y, weights)
        return SmoothCurve(ends, lambda new: coef @ basis_at(new))
    calibrated = np.append([mean, spread], np.zeros(len(basis) - 2))
    # A trace of penalty keeps the curve finite where the classes separate.
    coef = logistic_fit(basis, y, weights, calibrated, ridge=1e-4)
    return SmoothCurve(ends, lambda new: expit(coef @ basis_at(log_odds(new, least_risk))))


def _least_squares(basis: Array, y: Array, weights: Array) -> Array:
    """By the normal equations where they are accurate, as they are far quicker on many rows."""
    weighted = basis * weights
    products = np.array([weighted @ row for row in basis])
    if np.linalg.cond(products) < _WELL_CONDITIONED:
        return np.asarray(np.linalg.solve(products, weighted @ y))
    root = np.sqrt(weights)
    return np.asarray(np.linalg.lstsq((basis * root).T, y * root)[0])
