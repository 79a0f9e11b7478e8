"""The solvers "newton-cholesky" and "newton-cd-gram": Newton steps on the mean loss, with halving.

The first solves for a step by elimination. The second eliminates only the intercepts, and leaves
the rest to coordinate descent, which stops at a duality gap.
"""

import numpy as np

from dask_stability.jit import inlined, subroutine, vectorised
from dask_stability.jit.arithmetic import dot, scale
from dask_stability.kernels.descent import duality_gap, screen, sweep
from dask_stability.kernels.logistic.loss import (
    LogitProblem,
    binomial_curvatures,
    evaluate,
    products,
    to_penalised_mean,
)
from dask_stability.study.plan import Array

_EPSILON = float(np.finfo(np.float64).eps)
# These are scikit-learn's.
_DECREASE, _MOST_HALVINGS, _MOST_SWEEPS, _FEW_SWEEPS = 2.0**-11, 21, 1000, 4
_MOST_FLAT = 0.25  # it gives up if this share of the weight has no curvature
_FLAT_SCORE = 30.0  # well short of where a row's curvature could round to zero
#: The least pivot, as a share of its column's diagonal, and of the largest diagonal. The estimator
#: warns, and changes its solver, at a condition number a thousand times the second's inverse.
_LEAST_OWN_PIVOT, _LEAST_PIVOT = 1e-9, 1e-13
_ROUNDING = 1e-13  # of the loss, relative to it


@subroutine
def _hessian(problem: LogitProblem, free: Array) -> Array:
    """The Hessian of the mean loss, over the coefficients at the positions ``free``."""
    columns, labels, weights, total, _, scores, residuals = problem
    width, curvatures, every = len(columns), np.empty(len(weights)), np.arange(len(columns))
    whole = np.empty((len(scores) * width, len(scores) * width))
    for k in range(len(scores)):
        for m in range(k + 1):
            if len(scores) == 1:
                binomial_curvatures(problem, 1 / total, curvatures)
            else:
                for r in range(len(weights)):
                    weighted = residuals[k, r] + weights[r] * (labels[r] == k)
                    other = residuals[m, r] / weights[r] + (labels[r] == m)
                    curvatures[r] = weighted * ((k == m) - other) / total if weights[r] else 0.0
            block = products(columns, every, curvatures)
            for i in range(width):
                for j in range(width):
                    whole[k * width + i, m * width + j] = block[i, j]
                    whole[m * width + i, k * width + j] = block[i, j]
    out = np.empty((len(free), len(free)))
    for a in range(len(free)):
        for b in range(len(free)):
            out[a, b] = whole[free[a], free[b]]
    return out


@subroutine
def _eliminate(matrix: Array, slopes: Array, count: int) -> bool:
    """Take the first ``count`` unknowns out of the later equations, unless that is unsafe."""
    size, least, floors = len(slopes), 0.0, np.empty(len(slopes))
    for a in range(size):
        floors[a] = _LEAST_OWN_PIVOT * matrix[a, a]
        least = max(least, _LEAST_PIVOT * matrix[a, a] * (count == size))
    for a in range(count):
        if not matrix[a, a] > max(floors[a], least):
            return False
        for b in range(a + 1, size):
            share = matrix[a, b] / matrix[a, a]
            slopes[b] -= share * slopes[a]
            for c in range(np.uint64(b), np.uint64(size)):
                matrix[b, c] -= share * matrix[a, c]
    return True


@subroutine
def _descend(
    matrix: Array, slopes: Array, coef: Array, norm: float, l1: float, l2: float, tol: float
) -> int:
    """Move ``coef``, the last unknowns, towards the model's minimum; return the sweeps.

    ``norm`` is the squared length of the working response, which scales the gap.
    """
    size, skip = len(coef), len(slopes) - len(coef)
    gram, targets, correlations = np.empty((size, size)), np.empty(size), np.empty(size)
    is_kept = np.empty(size, np.bool_)
    for a in range(size):
        for b in range(size):
            gram[a, b] = matrix[skip + min(a, b), skip + max(a, b)]
        correlations[a], is_kept[a] = -slopes[skip + a], gram[a, a] != 0
        targets[a] = dot(gram[a], coef) + correlations[a]
    is_due = True  # the linear kernel checks the gap at other times, as its estimators do
    for n_sweeps in range(_MOST_SWEEPS):
        if is_due:
            gap, divisor = duality_gap(coef, targets, correlations, norm, l1, l2)
            if n_sweeps and gap <= tol * norm:
                return n_sweeps
            padded_gap = abs(gap) + 4 * _EPSILON * norm  # for rounding
            screen(gram, coef, correlations, is_kept, l1, l2, (padded_gap, divisor))
        has_settled = sweep(gram, coef, correlations, is_kept, l1, l2, tol)
        is_due = has_settled or (l1 > 0 and is_kept.sum() <= 1)
    return _MOST_SWEEPS


@subroutine
def _response_norm(problem: LogitProblem) -> float:
    """The weighted sum of squares of a binary working response, centred for any intercept."""
    curvatures = np.empty(len(problem.weights))
    binomial_curvatures(problem, 1.0, curvatures)
    scores, residuals = problem.scores[0], problem.residuals[0]
    total = weighted = squares = 0.0
    for r in range(len(scores)):
        part = curvatures[r] * scores[r] - residuals[r]
        total += curvatures[r]
        weighted += part
        squares += part * (part / curvatures[r]) if curvatures[r] else 0.0
    has_intercept = len(problem.columns) > problem.n_predictors
    return (squares - has_intercept * weighted * weighted / total) / problem.total


@inlined
def _is_flat(problem: LogitProblem) -> bool:
    scores, weights, flat = problem.scores, problem.weights, 0.0
    for r in range(len(weights)):
        flat += weights[r] * (abs(scores[0, r]) > _FLAT_SCORE)
    return len(scores) == 1 and flat > _MOST_FLAT * problem.total


@subroutine
def _assess(
    problem: LogitProblem, work: Array | None, coef: Array, l1: float, l2: float, gradient: Array
) -> tuple[float, float, float]:
    """Return the smooth part of the objective, its L1 part, and the steepest slope of their sum."""
    loss = evaluate(problem, None, work, coef, gradient)
    loss = to_penalised_mean(problem, l2 * problem.total, coef, loss, gradient)
    absolute = steepest = 0.0
    for j in range(len(coef)):
        kink = l1 * (j % len(problem.columns) < problem.n_predictors)
        slope = (
            abs(gradient[j] + np.copysign(kink, coef[j])) if coef[j] else abs(gradient[j]) - kink
        )
        absolute, steepest = absolute + kink * abs(coef[j]), max(steepest, slope)
    return loss, absolute, steepest


@vectorised
def minimise(
    problem: LogitProblem,
    work: Array | None,
    coef: Array,
    free: Array,
    n_intercepts: int,
    l1: float,
    l2: float,
    n_copies: int | None,
    tol: float,
    max_iter: int,
) -> int:
    """Move ``coef`` to where the estimator stops, and return the steps; -1 if in doubt.

    Only the coefficients at ``free`` move: intercepts first, then in the order of descent.
    ``n_copies``, the number of rows with their repeats, asks for descent.
    """
    size, inner_tol = len(free), tol
    gradient, start = np.empty(len(coef)), np.empty(len(coef))
    slopes, step, goal = np.empty(size), np.empty(size), np.empty(size)
    loss, absolute, steepest = _assess(problem, work, coef, l1, l2, gradient)
    width = len(problem.columns)
    # With no L2 penalty, the estimator takes the last class from each, but keeps the first loss.
    if l2 == 0 and len(coef) > width:
        for j in range(len(coef)):
            coef[j] -= coef[len(coef) - width + j % width]
    for iteration in range(max_iter):
        hessian, matrix = _hessian(problem, free), np.empty((size, size))
        for a in range(size):
            ridge = l2 * (a >= n_intercepts)
            scale(matrix[a], 1.0, hessian[a])
            hessian[a, a] += ridge
            slopes[a], goal[a] = gradient[free[a]], coef[free[a]]
            if n_copies is None:
                matrix[a, a] += ridge
            else:
                slopes[a] -= ridge * goal[a]
        n_solved = size if n_copies is None else n_intercepts
        if _is_flat(problem) or not _eliminate(matrix, slopes, n_solved):
            return -1
        if n_copies is not None:
            norm = _response_norm(problem) if len(problem.scores) == 1 else float(n_copies)
            n_sweeps = _descend(matrix, slopes, goal[n_solved:], norm, l1, l2, inner_tol)
            inner_tol *= 0.25 if n_sweeps <= _FEW_SWEEPS else 1.0
        promise = bend = 0.0
        for a in range(size - 1, -1, -1):
            now = coef[free[a]]
            if a < n_solved:
                step[a] = -(slopes[a] + dot(matrix[a][a + 1 :], step[a + 1 :])) / matrix[a, a]
            else:
                step[a] = goal[a] - now
                promise += l1 * (abs(goal[a]) - abs(now))
            promise += gradient[free[a]] * step[a]
        for a in range(size):
            bend += step[a] * dot(hessian[a], step)
        scale(start, 1.0, coef)
        before, length = loss + absolute, 1.0
        for _ in range(_MOST_HALVINGS):
            for a in range(size):
                coef[free[a]] = start[free[a]] + length * step[a]
            loss, absolute, steepest = _assess(problem, work, coef, l1, l2, gradient)
            if loss + absolute - before <= length * _DECREASE * promise + _ROUNDING * before:
                break
            if length == 1 and steepest <= tol:  # releases differ on whether to take this step
                return -1
            length /= 2
        else:
            return -1
        if steepest <= tol and bend / 2 <= tol:
            return iteration + 1
    return -1
