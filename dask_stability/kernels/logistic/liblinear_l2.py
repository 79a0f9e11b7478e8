"""liblinear's method for an L2 penalty: Newton steps in a trust region (Lin et al., 2008).

It minimises ``|w|^2 / 2 + C * loss``, intercept included.
"""

import numpy as np

from dask_stability.jit import inlined, subroutine, vectorised
from dask_stability.kernels.logistic.arithmetic import add, dot, scale
from dask_stability.kernels.logistic.curvature import binomial_curvatures
from dask_stability.kernels.logistic.loss import STRIP, Problem, add_pulls, add_scores, evaluate
from dask_stability.plan import Array

# These are all liblinear's.
_POOR, _FAIR, _GOOD = 1e-4, 0.25, 0.75  # shares of the promised fall
_SMALLEST, _SMALLER, _LARGEST = 0.25, 0.5, 4.0  # factors on the region's radius
_INNER_TOL, _LEAST_FALL = 0.1, 1e-12
_MOST_TRIES = 10_000  # it sets no limit to rejected or inner steps; these would mean NaN


@subroutine
def _step(
    columns: Array, curvatures: Array, gradient: Array, radius: float, step: Array, rest: Array
) -> None:
    """Conjugate gradients up to the region's edge. ``rest`` gets minus the model's gradient."""
    direction, bent, shifts = np.empty(len(step)), np.empty(len(step)), np.empty(len(curvatures))
    scale(step, 0.0, gradient)
    scale(rest, -1.0, gradient)
    scale(direction, -1.0, gradient)
    left = dot(rest, rest)
    enough = _INNER_TOL**2 * left
    for _ in range(_MOST_TRIES):
        if not left > enough:
            break
        scale(bent, 1.0, direction)
        scale(shifts, 0.0, curvatures)
        for first in range(0, len(shifts), STRIP):
            stop = min(first + STRIP, len(shifts))
            add_scores(columns, direction, first, stop, shifts)
            for r in range(np.uint64(first), np.uint64(stop)):
                shifts[r] *= curvatures[r]
            add_pulls(columns, shifts, first, stop, bent)
        along, squared = dot(step, direction), dot(direction, direction)
        room, length = radius * radius - dot(step, step), left / dot(direction, bent)
        leaves = length * (2 * along + length * squared) > room
        if leaves:
            root = np.sqrt(along * along + squared * room)
            length = room / (along + root) if along >= 0 else (root - along) / squared
        add(step, step, length, direction)
        add(rest, rest, -length, bent)
        if leaves:
            break
        left, before = dot(rest, rest), left
        add(direction, rest, left / before, direction)


@inlined
def _resized(radius: float, length: float, slope: float, fall: float, promise: float) -> float:
    """The next radius, near the minimum of a parabola along the step just tried."""
    bend = -fall - slope
    best = length * (_LARGEST if bend <= 0 else max(_SMALLEST, -slope / bend / 2))
    if fall < _POOR * promise:
        return min(best, _SMALLER * radius)
    if fall < _FAIR * promise:
        return max(_SMALLEST * radius, min(best, _SMALLER * radius))
    least = _SMALLEST * radius if fall < _GOOD * promise else radius
    return max(least, min(best, _LARGEST * radius))


@vectorised
def minimise(problem: Problem, coef: Array, C: float, tol: float, max_iter: int) -> int:
    """Move ``coef`` from zero to where liblinear stops, and return the steps; -1 if in doubt."""
    size, curvatures, n_steps = len(coef), np.empty(len(problem.weights)), 0
    gradient, pulls, goal = np.empty(size), np.empty(size), np.empty(size)
    step, rest = np.empty(size), np.empty(size)
    value = C * evaluate(problem, None, None, coef, pulls)
    scale(gradient, C, pulls)
    binomial_curvatures(problem, C, curvatures)
    radius = at_first = np.sqrt(dot(gradient, gradient))
    for _ in range(_MOST_TRIES):
        if n_steps >= max_iter:
            break
        if np.sqrt(dot(gradient, gradient)) <= tol * at_first:
            return n_steps
        _step(problem.columns, curvatures, gradient, radius, step, rest)
        add(goal, coef, 1.0, step)
        reached = C * evaluate(problem, None, None, goal, pulls) + dot(goal, goal) / 2
        slope, length = dot(gradient, step), np.sqrt(dot(step, step))
        fall, promise = value - reached, (dot(step, rest) - slope) / 2
        radius = _resized(radius if n_steps else min(radius, length), length, slope, fall, promise)
        if fall > _POOR * promise:
            n_steps, value = n_steps + 1, reached
            scale(coef, 1.0, goal)
            add(gradient, coef, C, pulls)
            binomial_curvatures(problem, C, curvatures)
        if max(abs(fall), abs(promise)) <= _LEAST_FALL * value or (fall == 0 and promise <= 0):
            return n_steps if n_steps < max_iter else -1
    return -1
