"""Minimise ``|w|^2 / 2 + C * loss``, intercept included, and stop where LIBLINEAR does.

The method is that of Lin, Weng and Keerthi (2008), Trust region Newton method for large-scale
logistic regression. Its proposals come from the truncated conjugate gradients of Steihaug (1983).
"""

import numpy as np

from dask_stability.jit import inlined, vectorised
from dask_stability.kernels.logistic.arithmetic import add, dot, scale
from dask_stability.kernels.logistic.curvature import binomial_curvatures
from dask_stability.kernels.logistic.loss import STRIP, Problem, add_pulls, add_scores, evaluate
from dask_stability.study.plan import Array

# These are LIBLINEAR's.
_RESIDUAL = 0.1  # of the gradient's length: the Newton equations are solved no better
_ACCEPTABLE, _FAIR, _GOOD = 1e-4, 0.25, 0.75  # the actual fall, as a share of the predicted one
_NEGLIGIBLE = 1e-12  # a fall, as a share of the objective

_MOST_TRIES = 10_000  # LIBLINEAR has no limit, but NaN must not loop for ever


@inlined
def _objective(problem: Problem, C: float, coef: Array, gradient: Array) -> float:
    """Return its value, and fill in its gradient."""
    loss = evaluate(problem, None, None, coef, gradient)
    add(gradient, coef, C, gradient)
    return dot(coef, coef) / 2 + C * loss


@inlined
def _times_hessian(
    columns: Array, curvatures: Array, vector: Array, room: Array, out: Array
) -> None:
    """Multiply without forming the Hessian. ``room`` has a number for each row."""
    scale(out, 1.0, vector)
    for first in range(0, len(room), STRIP):
        stop = min(first + STRIP, len(room))
        for r in range(np.uint64(first), np.uint64(stop)):
            room[r] = 0.0
        add_scores(columns, vector, first, stop, room)
        for r in range(np.uint64(first), np.uint64(stop)):
            room[r] *= curvatures[r]
        add_pulls(columns, room, first, stop, out)


@inlined
def _reach(step: Array, direction: Array, radius: float) -> float:
    """The multiple of an outward ``direction`` that takes ``step`` to the region's edge."""
    slack, outward = radius * radius - dot(step, step), dot(step, direction)
    return slack / (outward + np.sqrt(outward * outward + dot(direction, direction) * slack))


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
        to_minimum, to_edge = unsolved / dot(direction, bent), _reach(step, direction, radius)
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
    """Where a parabola along the step is lowest, within limits that a better prediction raises."""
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
def minimise(problem: Problem, coef: Array, C: float, tol: float, max_iter: int) -> int:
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
