"""L-BFGS on the mean loss, with the steps and stopping rules of SciPy's L-BFGS-B without bounds.

The line search is that of Moré and Thuente (1994), Line search algorithms with guaranteed
sufficient decrease. Only the cases that a convex loss can reach are here. It gives up in the
others, and wherever SciPy would bisect its bracket, or settle for a step that fails the conditions.
"""

from typing import NamedTuple

import numpy as np

from dask_stability.jit import inlined, vectorised
from dask_stability.jit.arithmetic import add, dot, largest, scale
from dask_stability.kernels.logistic.loss import (
    LogitProblem,
    SparsePart,
    evaluate,
    to_penalised_mean,
)
from dask_stability.study.plan import Array

_EPSILON = float(np.finfo(np.float64).eps)
_MEMORY, _MOST_EVALUATIONS = 10, 15_000  # SciPy's defaults
_LEAST_FALL = 64 * _EPSILON  # what ``LogisticRegression`` asks of SciPy
# These are SciPy's for the line search, as ``LogisticRegression`` calls it.
_DECREASE, _FLATTENING = 1e-3, 0.9  # of the first slope, in the strong Wolfe conditions
_MOST_TRIALS, _LONGEST_STEP = 50, 1e10
_LEAST_GROWTH, _MOST_GROWTH = 1.1, 4.0  # of one stride over the last, while there is no bracket
_NARROWEST = 0.1  # a bracket's width, beside its upper end
_NARROWING = 0.66  # what two trials must do to that width, and the most of it in one advance


class Point(NamedTuple):
    step: float
    value: float
    slope: float


class LineSearch(NamedTuple):
    origin: Point
    best: Point
    far_end: float  # of the bracket that begins at the best point; infinite until there is one
    widths: tuple[float, float]  # of the bracket after the last two trials, the older first
    n_failed: int
    step: float  # to try next; NaN if in doubt


@inlined
def _cubic_minimum(a: Point, b: Point) -> float:
    """The step that minimises the cubic with both values and slopes; NaN if none does."""
    stride = b.step - a.step
    excess = a.slope + b.slope - 3 * (b.value - a.value) / stride
    discriminant = excess * excess - a.slope * b.slope
    root = np.copysign(np.sqrt(discriminant), stride) if discriminant > 0 else np.nan
    return a.step + stride * (root + excess - a.slope) / (2 * root + b.slope - a.slope)


@inlined
def _parabola_minimum(a: Point, b: Point) -> float:
    """The step that minimises the parabola with both values and the slope at ``a``."""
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
def _falls_enough(origin: Point, trial: Point) -> bool:
    return trial.value <= origin.value + _DECREASE * trial.step * origin.slope


@inlined
def begin_search(origin: Point, step: float) -> LineSearch:
    return LineSearch(origin, origin, np.inf, (np.inf, np.inf), 0, step)


@inlined
def is_hopeful(search: LineSearch) -> bool:
    """Whether the search has a step that is worth trying."""
    return search.origin.slope < 0 < search.step < _LONGEST_STEP and search.n_failed < _MOST_TRIALS


@inlined
def accepts(search: LineSearch, trial: Point) -> bool:
    """The strong Wolfe conditions."""
    origin = search.origin
    return _falls_enough(origin, trial) and abs(trial.slope) <= -_FLATTENING * origin.slope


@inlined
def next_search(search: LineSearch, trial: Point) -> LineSearch:
    """The search, once it has learnt from a trial that it did not accept."""
    origin, best, far_end, widths, n_failed, _ = search
    if trial.value > best.value or not _falls_enough(origin, trial):
        # It went too far. If it is lower, but not by enough, it is judged against the fall needed.
        tilt = 0.0 if trial.value > best.value else _DECREASE * origin.slope
        near, far, far_end = _tilted(best, tilt), _tilted(trial, tilt), trial.step
        cubic, parabola = _cubic_minimum(near, far), _parabola_minimum(near, far)
        is_nearer = abs(cubic - near.step) < abs(parabola - near.step)
        step = cubic if is_nearer else (cubic + parabola) / 2
    elif trial.slope * best.slope < 0:  # it is lower, but past the minimum
        cubic, secant = _cubic_minimum(best, trial), _secant_zero(best, trial)
        step = cubic if abs(cubic - trial.step) > abs(secant - trial.step) else secant
        far_end, best = best.step, trial
    elif abs(trial.slope) < abs(best.slope):
        step, best = _advance(best, trial, far_end), trial
    else:
        step = np.nan  # a convex loss cannot get steeper as it falls
    if far_end < np.inf:
        low, high = min(best.step, far_end), max(best.step, far_end)
        if not (low < step < high and _NARROWEST * high < high - low < _NARROWING * widths[0]):
            step = np.nan  # it is outside a bracket, or that is too narrow or narrowing too slowly
        widths = widths[1], high - low
    return LineSearch(origin, best, far_end, widths, n_failed + 1, step)


@inlined
def _descend(
    moves: Array, changes: Array, curvatures: Array, n_pairs: int, gradient: Array, out: Array
) -> None:
    """The direction, by the two-loop recursion. Pair ``i`` is in row ``i % _MEMORY``."""
    scale(out, -1.0, gradient)
    oldest, shares = max(0, n_pairs - _MEMORY), np.empty(_MEMORY)
    for pair in range(n_pairs - 1, oldest - 1, -1):
        i = pair % _MEMORY
        shares[i] = dot(moves[i], out) / curvatures[i]
        add(out, out, -shares[i], changes[i])
    if n_pairs:
        i = (n_pairs - 1) % _MEMORY
        scale(out, curvatures[i] / dot(changes[i], changes[i]), out)
    for pair in range(oldest, n_pairs):
        i = pair % _MEMORY
        add(out, out, shares[i] - dot(changes[i], out) / curvatures[i], moves[i])


@vectorised
def minimise(
    problem: LogitProblem,
    sparse: SparsePart | None,
    work: Array | None,
    coef: Array,
    strength: float,
    tol: float,
    max_iter: int,
) -> int:
    """Move ``coef`` to where SciPy stops, and return the iterations; -1 if it would not succeed."""
    size = len(coef)
    moves, changes = np.empty((_MEMORY, size)), np.empty((_MEMORY, size))
    gradient, earlier, curvatures = np.empty(size), np.empty(size), np.empty(_MEMORY)
    start, direction = np.empty(size), np.empty(size)
    loss = evaluate(problem, sparse, work, coef, gradient)
    loss = to_penalised_mean(problem, strength, coef, loss, gradient)
    # A literal 0 would have the direction compiled a second time.
    n_pairs, n_evaluations, has_stalled = int(np.int64(0)), 1, False
    for iteration in range(max_iter):
        if not np.isfinite(loss) or n_evaluations > _MOST_EVALUATIONS:
            break
        if has_stalled or largest(gradient) <= tol:
            return iteration
        _descend(moves, changes, curvatures, n_pairs, gradient, direction)
        scale(start, 1.0, coef)
        scale(earlier, 1.0, gradient)
        origin = Point(0.0, loss, dot(gradient, direction))
        step = 1.0 if iteration else 1 / np.sqrt(dot(direction, direction))
        search = begin_search(origin, step)
        while is_hopeful(search):
            add(coef, start, search.step, direction)
            loss = evaluate(problem, sparse, work, coef, gradient)
            loss = to_penalised_mean(problem, strength, coef, loss, gradient)
            trial = Point(search.step, loss, dot(gradient, direction))
            n_evaluations += 1
            if accepts(search, trial):
                break
            search = next_search(search, trial)
        else:
            return -1
        has_stalled = origin.value - loss <= _LEAST_FALL * max(origin.value, loss, 1.0)
        if trial.slope - origin.slope > -_EPSILON * origin.slope:
            i = n_pairs % _MEMORY
            scale(moves[i], trial.step, direction)
            add(changes[i], gradient, -1.0, earlier)
            curvatures[i] = (trial.slope - origin.slope) * trial.step
            n_pairs += 1
    return -1
