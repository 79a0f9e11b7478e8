"""The length of a step of L-BFGS, as SciPy's L-BFGS-B chooses it.

The method is that of Moré and Thuente (1994), Line search algorithms with guaranteed sufficient
decrease. Only the cases that a convex loss can reach are here. The search gives up in the others,
and wherever SciPy would bisect its bracket, or settle for a step that fails the conditions.
"""

from typing import NamedTuple

import numpy as np

from dask_stability.jit import inlined

# These are SciPy's, as ``LogisticRegression`` calls it.
_DECREASE, _FLATTENING = 1e-3, 0.9  # of the first slope, in the strong Wolfe conditions
_MOST_TRIALS, _LONGEST_STEP = 50, 1e10
_LEAST_GROWTH, _MOST_GROWTH = 1.1, 4.0  # of one stride over the last, while there is no bracket
_NARROWEST = 0.1  # a bracket's width, beside its upper end
_NARROWING = 0.66  # what two trials must do to that width, and the most of it in one advance


class Point(NamedTuple):
    step: float
    value: float
    slope: float


class Search(NamedTuple):
    origin: Point
    best: Point
    far_end: float  # of the bracket that begins at the best point; infinite until there is one
    widths: tuple[float, float]  # of the bracket after the last two trials, the older first
    n_failed: int
    step: float  # to try next; NaN if in doubt


@inlined
def _cubic_minimum(a: Point, b: Point) -> float:
    """Of the cubic with both values and both slopes; NaN if it has none."""
    stride = b.step - a.step
    excess = a.slope + b.slope - 3 * (b.value - a.value) / stride
    discriminant = excess * excess - a.slope * b.slope
    root = np.copysign(np.sqrt(discriminant), stride) if discriminant > 0 else np.nan
    return a.step + stride * (root + excess - a.slope) / (2 * root + b.slope - a.slope)


@inlined
def _parabola_minimum(a: Point, b: Point) -> float:
    """Of the parabola with both values and the slope at ``a``."""
    stride = b.step - a.step
    return a.step + stride * a.slope / (2 * (a.slope - (b.value - a.value) / stride))


@inlined
def _secant_zero(a: Point, b: Point) -> float:
    """Where the line through both slopes crosses zero."""
    return b.step - (b.step - a.step) * b.slope / (b.slope - a.slope)


@inlined
def _tilted(point: Point, slope: float) -> Point:
    """The point's height above a line of this slope."""
    return Point(point.step, point.value - slope * point.step, point.slope - slope)


@inlined
def _retreat(best: Point, trial: Point) -> float:
    """The step to try after one that went too far."""
    cubic, parabola = _cubic_minimum(best, trial), _parabola_minimum(best, trial)
    return cubic if abs(cubic - best.step) < abs(parabola - best.step) else (cubic + parabola) / 2


@inlined
def _turn_back(best: Point, trial: Point) -> float:
    """The step to try after one that is lower, but past the minimum."""
    cubic, secant = _cubic_minimum(best, trial), _secant_zero(best, trial)
    return cubic if abs(cubic - trial.step) > abs(secant - trial.step) else secant


@inlined
def _advance(best: Point, trial: Point, far_end: float) -> float:
    """The step to try after one that is lower and flatter, but short of the minimum."""
    stride = trial.step - best.step
    # These are in further strides of that length.
    cubic = (_cubic_minimum(best, trial) - trial.step) / stride
    secant = (_secant_zero(best, trial) - trial.step) / stride
    cubic = cubic if cubic > 0 else np.inf
    if far_end < np.inf:
        n_strides = min(cubic, secant, _NARROWING * (far_end - trial.step) / stride)
    else:
        least = _LEAST_GROWTH if best.step else 0.0  # the second trial has no lower limit
        n_strides = min(max(cubic, secant, least), _MOST_GROWTH)
    return trial.step + n_strides * stride


@inlined
def _is_safe(step: float, low: float, high: float, earlier_width: float) -> bool:
    """Whether a step is inside a bracket that is neither too narrow nor narrowing too slowly."""
    return low < step < high and _NARROWEST * high < high - low < _NARROWING * earlier_width


@inlined
def _falls_enough(origin: Point, trial: Point) -> bool:
    return trial.value <= origin.value + _DECREASE * trial.step * origin.slope


@inlined
def begin(origin: Point, step: float) -> Search:
    return Search(origin, origin, np.inf, (np.inf, np.inf), 0, step)


@inlined
def is_hopeful(search: Search) -> bool:
    """Whether its step is to be tried."""
    return search.origin.slope < 0 < search.step < _LONGEST_STEP and search.n_failed < _MOST_TRIALS


@inlined
def accepts(search: Search, trial: Point) -> bool:
    """The strong Wolfe conditions."""
    origin = search.origin
    return _falls_enough(origin, trial) and abs(trial.slope) <= -_FLATTENING * origin.slope


@inlined
def after(search: Search, trial: Point) -> Search:
    """The search, once it has learnt from a trial that it did not accept."""
    origin, best, far_end, widths, n_failed, _ = search
    if trial.value > best.value or not _falls_enough(origin, trial):
        # A trial that is lower, but not by enough, is judged against the fall that was needed.
        tilt = 0.0 if trial.value > best.value else _DECREASE * origin.slope
        step, far_end = _retreat(_tilted(best, tilt), _tilted(trial, tilt)), trial.step
    elif trial.slope * best.slope < 0:
        step, far_end, best = _turn_back(best, trial), best.step, trial
    elif abs(trial.slope) < abs(best.slope):
        step, best = _advance(best, trial, far_end), trial
    else:
        step = np.nan  # a convex loss cannot get steeper as it falls
    if far_end < np.inf:
        low, high = min(best.step, far_end), max(best.step, far_end)
        step = step if _is_safe(step, low, high, widths[0]) else np.nan
        widths = widths[1], high - low
    return Search(origin, best, far_end, widths, n_failed + 1, step)
