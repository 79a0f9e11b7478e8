"""The line search of More and Thuente (1994), with the constants that L-BFGS-B gives it."""

from typing import NamedTuple

import numpy as np

from dask_stability.jit import subroutine

LONGEST_STEP = 1e10
_DECREASE, _CURVATURE = 1e-3, 0.9  # of the strong Wolfe conditions
_NARROW = 0.1  # the relative width at which an interval is searched no further
_LEAST_GROWTH, _MOST_GROWTH = 1.1, 4.0  # of a step, until a minimum is bracketed
_SHRINKAGE = 0.66  # an interval that two trials do not shrink to this share is bisected


class Point(NamedTuple):
    step: float
    value: float
    slope: float


class Search(NamedTuple):
    """What the trials so far have shown."""

    best: Point
    other: Point  # the other end of the interval
    is_bracketed: bool
    has_turned: bool  # whether some trial fell far enough, and had stopped falling
    low: float  # the bounds of the next step
    high: float
    width: float
    earlier_width: float


@subroutine
def begin(origin: Point, step: float) -> Search:
    high = step + _MOST_GROWTH * step
    return Search(origin, origin, False, False, 0.0, high, LONGEST_STEP, 2 * LONGEST_STEP)


@subroutine
def _is_stuck(step: float, low: float, high: float) -> bool:
    return step <= low or step >= high or high - low <= _NARROW * high


@subroutine
def advance(search: Search, origin: Point, trial: Point) -> tuple[Search, float]:
    """Return the next step to try, which is -1 if ``trial`` ends the search."""
    best, other, was_bracketed, has_turned, low, high, width, earlier_width = search
    needed_slope = _DECREASE * origin.slope
    fell_enough = trial.value <= origin.value + trial.step * needed_slope
    if fell_enough and abs(trial.slope) <= -_CURVATURE * origin.slope:
        return search, -1.0
    if was_bracketed and _is_stuck(trial.step, low, high):
        return search, -1.0
    has_turned = has_turned or (fell_enough and trial.slope >= 0)
    # At first, a fall that is too small is judged against the line that it should have reached.
    tilt = needed_slope if not (has_turned or fell_enough) and trial.value <= best.value else 0.0
    near, far, new = _tilted(best, tilt), _tilted(other, tilt), _tilted(trial, tilt)
    step, is_bracketed = _interpolated(near, far, new, was_bracketed, low, high), was_bracketed
    if new.value > near.value:
        other, is_bracketed = trial, True
    elif new.slope * np.sign(near.slope) < 0:
        best, other, is_bracketed = trial, best, True
    else:
        best = trial
    if is_bracketed:
        if abs(other.step - best.step) >= _SHRINKAGE * earlier_width:
            step = best.step + (other.step - best.step) / 2
        width, earlier_width = abs(other.step - best.step), width
        low, high = min(best.step, other.step), max(best.step, other.step)
        if _is_stuck(step, low, high):
            step = best.step
    else:
        low = step + _LEAST_GROWTH * (step - best.step)
        high = step + _MOST_GROWTH * (step - best.step)
    return Search(best, other, is_bracketed, has_turned, low, high, width, earlier_width), step


@subroutine
def _tilted(point: Point, slope: float) -> Point:
    return Point(point.step, point.value - point.step * slope, point.slope - slope)


@subroutine
def _cubic(start: Point, end: Point) -> tuple[float, bool]:
    """The minimum of the cubic through two points, and whether it has one."""
    span = end.step - start.step
    bend = 3 * (start.value - end.value) / span + start.slope + end.slope
    root = np.copysign(np.sqrt(max(0.0, bend * bend - start.slope * end.slope)), span)
    share = (root - start.slope + bend) / (2 * root - start.slope + end.slope)
    return start.step + share * span, root != 0


@subroutine
def _interpolated(
    best: Point, other: Point, trial: Point, is_bracketed: bool, low: float, high: float
) -> float:
    """The paper's four cases."""
    span = trial.step - best.step
    cubic, has_minimum = _cubic(trial, best)
    if trial.value > best.value:
        fall = (best.value - trial.value) / span
        quadratic = best.step + best.slope / (fall + best.slope) / 2 * span
        is_nearer = abs(cubic - best.step) < abs(quadratic - best.step)
        return cubic if is_nearer else (cubic + quadratic) / 2
    secant = trial.step - trial.slope / (trial.slope - best.slope) * span
    if trial.slope * np.sign(best.slope) < 0:
        return cubic if abs(cubic - trial.step) > abs(secant - trial.step) else secant
    bound = high if span > 0 else low
    if abs(trial.slope) >= abs(best.slope):
        return _cubic(trial, other)[0] if is_bracketed else bound
    if not (has_minimum and (cubic - trial.step) * span > 0):
        cubic = bound
    if not is_bracketed:
        step = cubic if abs(cubic - trial.step) > abs(secant - trial.step) else secant
        return max(low, min(high, step))
    step = cubic if abs(cubic - trial.step) < abs(secant - trial.step) else secant
    limit = trial.step + _SHRINKAGE * (other.step - trial.step)
    return min(limit, step) if span > 0 else max(limit, step)
