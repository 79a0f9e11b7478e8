"""Minimise ``|w|_1 + C * loss``, intercept included, and stop where LIBLINEAR does.

The method is that of Yuan, Ho and Lin (2012), An improved GLMNET for L1-regularized logistic
regression. Each Newton iteration minimises a quadratic model of the loss, plus the penalty, by
coordinate descent, and then steps towards that point. Both levels set aside the coordinates that
seem sure to stay at zero, which the paper calls shrinking.
"""

from typing import NamedTuple

import numpy as np

from dask_stability.jit import borrowed, inlined, vectorised
from dask_stability.kernels.logistic import quadratic
from dask_stability.kernels.logistic.arithmetic import add, dot, scale
from dask_stability.kernels.logistic.curvature import binomial_curvatures
from dask_stability.kernels.logistic.loss import Problem, evaluate
from dask_stability.kernels.logistic.quadratic import Quadratic
from dask_stability.kernels.logistic.shuffling import Stream, shuffle, stream_of
from dask_stability.study.plan import Array

# These are LIBLINEAR's, as scikit-learn ships it.
_MOST_SWEEPS, _MOST_TRIALS, _MOST_IDLE = 1000, 20, 10
_SHORTEST_MOVE, _LONGEST_MOVE = 1e-12, 10.0  # of a coordinate
_DECREASE = 0.01  # the share of its promised fall that a step must achieve
_TIGHTENING = 0.25  # of the descent's tolerance, whenever one sweep meets it

_LARGEST_SCORE = 700.0  # near this LIBLINEAR's exponentials overflow, and it takes another course
_COLUMNS_PER_SWEEP = 12  # by timing: a Hessian costs one sweep over the rows for each so many


class _Violations(NamedTuple):
    total: float
    worst: float


@inlined
def _in_order(size: int) -> Array:
    """``np.arange``, which is slow to compile."""
    order = np.empty(size, np.int64)
    for k in range(size):
        order[k] = k
    return order


@inlined
def _violation(value: float, slope: float) -> float:
    """How far a coordinate is from optimal: the least size of its subgradient."""
    return abs(slope + np.copysign(1.0, value)) if value else max(abs(slope) - 1, 0.0)


@inlined
def _is_dormant(value: float, slope: float, margin: float) -> bool:
    """Whether the penalty holds a coordinate at zero, with a margin to spare."""
    return value == 0 and abs(slope) < 1 - margin


@inlined
def _violations(coef: Array, gradient: Array) -> _Violations:
    total = worst = 0.0
    for j in range(len(coef)):
        violation = _violation(coef[j], gradient[j])
        total, worst = total + violation, max(worst, violation)
    return _Violations(total, worst)


@inlined
def _working_set(order: Array, coef: Array, gradient: Array, margin: float) -> Array:
    """Move the dormant coordinates to the back of ``order``, and return a view of the others."""
    place, size = 0, len(order)
    while place < size:
        j = order[place]
        if _is_dormant(coef[j], gradient[j], margin):
            size -= 1
            order[place], order[size] = order[size], j
        else:
            place += 1
    return order[:size]


@inlined
def _sweep(
    model: Quadratic, turns: Array, n_live: int, margin: float
) -> tuple[int, _Violations, bool]:
    """Minimise along each of the first ``n_live`` coordinates of ``turns``, or set it aside.

    Return how many stay live, the violations of those that moved, and whether any did.
    """
    model = borrowed(model)
    place, total, worst, has_moved = 0, 0.0, 0.0, False
    while place < n_live:
        k = turns[place]
        value, (slope, bend) = model.point[k], quadratic.derivatives(model, k)
        if _is_dormant(value, slope, margin):
            n_live -= 1
            turns[place], turns[n_live] = turns[n_live], k
            continue
        place += 1
        # Soft thresholding: as near to zero as the Newton steps for the penalty's two slopes allow.
        distance = min(max(-value, (-slope - 1) / bend), (-slope + 1) / bend)
        if abs(distance) >= _SHORTEST_MOVE:
            quadratic.move(model, k, min(max(distance, -_LONGEST_MOVE), _LONGEST_MOVE))
            violation = _violation(value, slope)
            total, worst, has_moved = total + violation, max(worst, violation), True
    return n_live, _Violations(total, worst), has_moved


@inlined
def _descend(
    model: Quadratic, tol: float, n_copies: int, n_expected: int, stream: Stream
) -> tuple[Array, int, bool, Stream]:
    """Sweep until the model's point is optimal within ``tol``, with no coordinate set aside.

    Return the coordinates' last order, the number of sweeps, whether the point moved, and the rest
    of the stream. ``n_expected``, a guess at the sweeps, decides only how slopes are computed.
    """
    size = len(model.point)
    break_even = size // _COLUMNS_PER_SWEEP
    n_by_rows = 0 if n_expected > break_even else break_even
    turns, n_live, margin, n_sweeps, has_moved = _in_order(size), size, np.inf, 0, False
    while n_sweeps < _MOST_SWEEPS:
        if n_sweeps == n_by_rows:
            model = quadratic.tabulated(model, n_sweeps > 0)
        stream = shuffle(turns, n_live, stream)
        n_live, violations, moved_now = _sweep(model, turns, n_live, margin)
        n_sweeps, has_moved = n_sweeps + 1, has_moved or moved_now
        if violations.total > tol:
            margin = violations.worst / n_copies
        elif n_live < size:
            n_live, margin = size, np.inf
        else:
            break
    return turns, n_sweeps, has_moved, stream


@inlined
def _loss(problem: Problem, C: float, coef: Array, gradient: Array) -> float:
    """Return ``C`` times the loss, and fill in the gradient of that."""
    loss = evaluate(problem, None, None, coef, gradient)
    scale(gradient, C, gradient)
    return C * loss


@inlined
def _growth_of_norm(start: Array, end: Array) -> float:
    """Term by term, since the difference of two norms would lose a small change."""
    growth = 0.0
    for j in range(len(start)):
        growth += abs(end[j]) - abs(start[j])
    return growth


@inlined
def _may_overflow(scores: Array, earlier: Array) -> bool:
    found = False
    for r in range(len(scores)):
        found |= (scores[r] > _LARGEST_SCORE) | (abs(scores[r] - earlier[r]) > _LARGEST_SCORE)
    return found


@inlined
def _step(
    problem: Problem, C: float, model: Quadratic, loss: float, coef: Array, gradient: Array
) -> float:
    """Move ``coef`` to the model's point, or by halving to where the objective falls enough.

    Return the loss there, and update the gradient; NaN if in doubt.
    """
    start, direction = np.empty(len(coef)), np.empty(len(coef))
    scores, start_scores = problem.scores[0], np.empty(len(problem.weights))
    scale(start, 1.0, coef)
    scale(start_scores, 1.0, scores)
    for k in range(len(model.chosen)):
        coef[model.chosen[k]] = model.point[k]
    add(direction, coef, -1.0, start)
    promise, length = dot(gradient, direction) + _growth_of_norm(start, coef), 1.0
    for _ in range(_MOST_TRIALS):
        add(coef, start, length, direction)
        trial_loss = _loss(problem, C, coef, gradient)
        if _may_overflow(scores, start_scores):
            break
        if _growth_of_norm(start, coef) + (trial_loss - loss) <= _DECREASE * length * promise:
            return trial_loss
        length /= 2
    return np.nan


@vectorised
def minimise(
    problem: Problem, coef: Array, C: float, tol: float, max_iter: int, n_copies: int, seed: Array
) -> int:
    """Move ``coef`` from zero to where liblinear stops, and return the steps; -1 if in doubt."""
    gradient, curvatures = np.empty(len(coef)), np.empty(len(problem.weights))
    order, stream = _in_order(len(coef)), stream_of(seed)
    loss = _loss(problem, C, coef, gradient)
    at_zero = descent_tol = _violations(coef, gradient).total
    margin, n_sweeps, n_idle = np.inf, int(np.int64(0)), 0
    for iteration in range(max_iter):
        violations = _violations(coef, gradient)
        if not np.isfinite(loss + violations.total):
            break
        if violations.total <= tol * at_zero or n_idle == _MOST_IDLE:
            return iteration
        working = _working_set(order, coef, gradient, margin)
        binomial_curvatures(problem, C, curvatures)
        model = quadratic.expand(problem.columns, curvatures, working, coef, gradient)
        turns, n_sweeps, has_moved, stream = _descend(
            model, descent_tol, n_copies, n_sweeps, stream
        )
        for place in range(len(working)):  # the next shuffle starts from this order
            working[place] = model.chosen[turns[place]]
        if has_moved:
            loss = _step(problem, C, model, loss, coef, gradient)
        n_idle = 0 if has_moved else n_idle + 1
        descent_tol *= _TIGHTENING if n_sweeps == 1 else 1.0
        margin = violations.worst / n_copies
    return -1
