"""Minimise a penalty plus ``C * loss``, intercept included, and stop where LIBLINEAR does.

For ``|w|^2 / 2``, the method is that of Lin, Weng and Keerthi (2008), Trust region Newton method
for large-scale logistic regression. Its proposals come from the truncated conjugate gradients of
Steihaug (1983).

For ``|w|_1``, it is that of Yuan, Ho and Lin (2012), An improved GLMNET for L1-regularized logistic
regression. Each Newton iteration minimises a quadratic model of the loss, plus the penalty, by
coordinate descent, and then steps towards that point. Both levels set aside the coordinates that
seem sure to stay at zero, which the paper calls shrinking.
"""

from typing import NamedTuple

import numpy as np

from dask_stability.jit import borrowed, inlined, vectorised
from dask_stability.jit.arithmetic import add, dot, scale
from dask_stability.kernels.logistic.loss import (
    STRIP,
    LogitProblem,
    add_dots,
    add_scores,
    binomial_curvatures,
    evaluate,
    products,
)
from dask_stability.kernels.streams import Stream, shuffle
from dask_stability.study.plan import Array

# These are LIBLINEAR's, for the L2 penalty.
_RESIDUAL = 0.1  # of the gradient's length: the Newton equations are solved no better
_ACCEPTABLE, _FAIR, _GOOD = 1e-4, 0.25, 0.75  # the actual fall, as a share of the predicted one
_NEGLIGIBLE = 1e-12  # a fall, as a share of the objective

_MOST_TRIES = 10_000  # LIBLINEAR has no limit, but NaN must not loop for ever


@inlined
def _objective(problem: LogitProblem, C: float, coef: Array, gradient: Array) -> float:
    """Return the L2-penalised loss, and fill in its gradient."""
    loss = evaluate(problem, None, None, coef, gradient)
    add(gradient, coef, C, gradient)
    return dot(coef, coef) / 2 + C * loss


@inlined
def _times_hessian(
    columns: Array, curvatures: Array, vector: Array, room: Array, out: Array
) -> None:
    """Set ``out`` to the Hessian times a vector. ``room`` has a number for each row."""
    scale(out, 1.0, vector)
    for first in range(0, len(room), STRIP):
        stop = min(first + STRIP, len(room))
        for r in range(np.uint64(first), np.uint64(stop)):
            room[r] = 0.0
        add_scores(columns, vector, first, stop, room)
        for r in range(np.uint64(first), np.uint64(stop)):
            room[r] *= curvatures[r]
        add_dots(columns, room, first, stop, out)


@inlined
def _propose(
    columns: Array, curvatures: Array, gradient: Array, radius: float, step: Array
) -> float:
    """Fill in a step within the radius, and return its predicted fall; NaN if there is none."""
    residual, direction, bent = np.empty(len(step)), np.empty(len(step)), np.empty(len(step))
    room = np.empty(len(curvatures))
    for j in range(len(step)):
        step[j], residual[j], direction[j] = 0.0, -gradient[j], -gradient[j]
    unsolved = dot(residual, residual)
    allowed = _RESIDUAL * _RESIDUAL * unsolved
    for _ in range(_MOST_TRIES):
        _times_hessian(columns, curvatures, direction, room, bent)
        # The multiples of the direction that reach the least value along it, and the region's edge.
        to_minimum = unsolved / dot(direction, bent)
        slack, outward = radius * radius - dot(step, step), dot(step, direction)
        to_edge = slack / (outward + np.sqrt(outward * outward + dot(direction, direction) * slack))
        length = min(to_minimum, to_edge)
        add(step, step, length, direction)
        add(residual, residual, -length, bent)
        earlier, unsolved = unsolved, dot(residual, residual)
        if to_edge < to_minimum or not unsolved > allowed:
            return (dot(residual, step) - dot(gradient, step)) / 2
        add(direction, residual, unsolved / earlier, direction)
    return np.nan


@inlined
def _next_radius(
    radius: float, length: float, slope: float, fall: float, predicted: float
) -> float:
    """The next trust radius: a parabola's minimum, within limits set by the predicted fall."""
    if fall < _ACCEPTABLE * predicted:
        least, most = 0.0, 0.5
    elif fall < _FAIR * predicted:
        least, most = 0.25, 0.5
    elif fall < _GOOD * predicted:
        least, most = 0.25, 4.0
    else:
        least, most = 1.0, 4.0
    bend = -fall - slope
    multiple = max(-slope / (2 * bend), 0.25) if bend > 0 else 4.0
    return min(max(multiple * length, least * radius), most * radius)


@vectorised
def minimise_l2(problem: LogitProblem, coef: Array, C: float, tol: float, max_iter: int) -> int:
    """Move ``coef`` from zero to where liblinear stops, and return the steps; -1 if in doubt."""
    gradient, step = np.empty(len(coef)), np.empty(len(coef))
    trial, trial_gradient = np.empty(len(coef)), np.empty(len(coef))
    curvatures = np.empty(len(problem.weights))
    value = _objective(problem, C, coef, gradient)
    radius = steepness = np.sqrt(dot(gradient, gradient))
    flat_enough, n_steps, has_moved, has_stalled = tol * steepness, 0, True, False
    for _ in range(_MOST_TRIES):
        if n_steps >= max_iter or not np.isfinite(steepness):
            break
        if steepness <= flat_enough or has_stalled:
            return n_steps
        if has_moved:  # otherwise the problem's scores are those of a rejected trial
            binomial_curvatures(problem, C, curvatures)
        predicted = _propose(problem.columns, curvatures, gradient, radius, step)
        add(trial, coef, 1.0, step)
        trial_value = _objective(problem, C, trial, trial_gradient)
        fall, length = value - trial_value, np.sqrt(dot(step, step))
        if not np.isfinite(fall - predicted):
            break
        if n_steps == 0:  # the first radius was only a guess
            radius = min(radius, length)
        radius = _next_radius(radius, length, dot(gradient, step), fall, predicted)
        has_moved = fall > _ACCEPTABLE * predicted
        if has_moved:
            scale(coef, 1.0, trial)
            scale(gradient, 1.0, trial_gradient)
            value, steepness, n_steps = trial_value, np.sqrt(dot(gradient, gradient)), n_steps + 1
        is_negligible = max(abs(fall), abs(predicted)) <= _NEGLIGIBLE * value
        has_stalled = is_negligible or (fall == 0 and predicted <= 0)
    return -1


_RIDGE = 1e-12  # LIBLINEAR adds this to the Hessian's diagonal


class Quadratic(NamedTuple):
    """The loss to second order, at a point that moves along one coordinate at a time.

    A slope is first found by a pass over the rows. Once the Hessian is tabulated it is just looked
    up, which repays the table's cost if there are many moves.
    """

    columns: Array  # the problem's
    curvatures: Array  # of each row
    chosen: Array  # the column of each coordinate; the next three follow this
    point: Array
    slopes: Array  # at the point; until there is a Hessian, without what ``row_slopes`` adds
    hessian: Array  # empty until it is tabulated
    row_slopes: Array  # each row's curvature, times the change in its score


@inlined
def _expand(
    columns: Array, curvatures: Array, coordinates: Array, coef: Array, gradient: Array
) -> Quadratic:
    """The expansion about ``coef``, in some of its coordinates."""
    size, row_slopes = len(coordinates), np.empty(len(curvatures))
    chosen, point, slopes = np.empty(size, np.int64), np.empty(size), np.empty(size)
    for k in range(size):
        j = coordinates[k]
        chosen[k], point[k], slopes[k] = j, coef[j], gradient[j]
    for r in range(len(row_slopes)):
        row_slopes[r] = 0.0
    return Quadratic(columns, curvatures, chosen, point, slopes, np.empty((0, 0)), row_slopes)


@inlined
def _derivatives(model: Quadratic, k: int) -> tuple[float, float]:
    """The first and second derivatives along a coordinate."""
    if len(model.hessian):
        return model.slopes[k], model.hessian[k, k] + _RIDGE
    j, slope, bend = model.chosen[k], 0.0, 0.0
    for r in range(len(model.row_slopes)):
        slope += model.columns[j, r] * model.row_slopes[r]
        bend += model.columns[j, r] * model.columns[j, r] * model.curvatures[r]
    return model.slopes[k] + slope, bend + _RIDGE


@inlined
def _move(model: Quadratic, k: int, distance: float) -> None:
    model.point[k] += distance
    model.slopes[k] += distance * _RIDGE
    if len(model.hessian):
        for other in range(len(model.slopes)):
            model.slopes[other] += distance * model.hessian[k, other]
    else:
        j = model.chosen[k]
        for r in range(len(model.row_slopes)):
            model.row_slopes[r] += distance * model.curvatures[r] * model.columns[j, r]


# These are LIBLINEAR's for the L1 penalty, as scikit-learn ships it.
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
        value, (slope, bend) = model.point[k], _derivatives(model, k)
        if _is_dormant(value, slope, margin):
            n_live -= 1
            turns[place], turns[n_live] = turns[n_live], k
            continue
        place += 1
        # Soft thresholding: as near to zero as the Newton steps for the penalty's two slopes allow.
        distance = min(max(-value, (-slope - 1) / bend), (-slope + 1) / bend)
        if abs(distance) >= _SHORTEST_MOVE:
            _move(model, k, min(max(distance, -_LONGEST_MOVE), _LONGEST_MOVE))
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
        if n_sweeps == n_by_rows:  # bring the slopes up to date, and tabulate the Hessian
            columns, curvatures, chosen, point, slopes, _, row_slopes = model
            for k in range(size if n_sweeps else 0):
                slopes[k] = _derivatives(model, k)[0]
            hessian = products(columns, chosen, curvatures)
            model = Quadratic(columns, curvatures, chosen, point, slopes, hessian, row_slopes)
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
def _loss(problem: LogitProblem, C: float, coef: Array, gradient: Array) -> float:
    """Return ``C`` times the loss, and fill in the gradient of that."""
    loss = evaluate(problem, None, None, coef, gradient)
    scale(gradient, C, gradient)
    return C * loss


@inlined
def _growth_of_norm(start: Array, end: Array) -> float:
    """The change in the L1 norm, by terms, as a difference of norms would lose a small one."""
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
    problem: LogitProblem, C: float, model: Quadratic, loss: float, coef: Array, gradient: Array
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
def minimise_l1(
    problem: LogitProblem,
    coef: Array,
    C: float,
    tol: float,
    max_iter: int,
    n_copies: int,
    seed: Array,
) -> int:
    """Move ``coef`` from zero to where liblinear stops, and return the steps; -1 if in doubt."""
    gradient, curvatures = np.empty(len(coef)), np.empty(len(problem.weights))
    order, stream = _in_order(len(coef)), Stream(seed, np.empty(0, np.int64), int(np.int64(0)))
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
        model = _expand(problem.columns, curvatures, working, coef, gradient)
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
