"""The weighted log loss of a draw's rows, and its derivatives.

Coefficients are one vector: those of each class in turn, or just the second's if there are two.
"""

from typing import NamedTuple

import numpy as np

from dask_stability.jit import borrowed, inlined, subroutine
from dask_stability.jit.arithmetic import exp_of_negative, log1p
from dask_stability.kernels.products import add_strip
from dask_stability.study.plan import Array

STRIP = 128  # rows whose columns are still in the cache when the gradient reads them again


class LogitProblem(NamedTuple):
    """The distinct rows of a draw. The sparse predictors come first, and an intercept last."""

    columns: Array  # the dense ones, one to a row
    labels: Array  # positions among the classes that the draw holds
    weights: Array  # a few rows at the end may be padding, with none
    total: float  # of the weights
    n_predictors: int  # the columns that are not an intercept
    scores: Array  # room for a row per class, which ``evaluate`` fills
    residuals: Array  # likewise: the weight times the probability's excess over the outcome


class SparsePart(NamedTuple):
    """The parts of a CSR matrix with a problem's rows."""

    starts: Array
    positions: Array
    values: Array


@inlined
def add_scores(columns: Array, coef: Array, first: int, stop: int, out: Array) -> None:
    """Add ``coef @ columns`` to some rows of ``out``, four columns at a time."""
    last = len(columns) - 1
    for j in range(0, last + 1, 4):
        j1, j2, j3 = min(j + 1, last), min(j + 2, last), min(j + 3, last)
        c0, c1, c2, c3 = coef[j], coef[j1] * (j1 > j), coef[j2] * (j2 > j1), coef[j3] * (j3 > j2)
        for r in range(np.uint64(first), np.uint64(stop)):
            pair = c0 * columns[j, r] + c1 * columns[j1, r]
            out[r] += pair + c2 * columns[j2, r] + c3 * columns[j3, r]


@inlined
def add_dots(columns: Array, values: Array, first: int, stop: int, out: Array) -> None:
    """Add ``columns @ values``, over some rows, to ``out``."""
    last = len(columns) - 1
    for j in range(0, last + 1, 4):
        j1, j2, j3 = min(j + 1, last), min(j + 2, last), min(j + 3, last)
        s0 = s1 = s2 = s3 = 0.0
        for r in range(np.uint64(first), np.uint64(stop)):
            s0 += values[r] * columns[j, r]
            s1 += values[r] * columns[j1, r]
            s2 += values[r] * columns[j2, r]
            s3 += values[r] * columns[j3, r]
        out[j] += s0
        out[j1] += s1 * (j1 > j)
        out[j2] += s2 * (j2 > j1)
        out[j3] += s3 * (j3 > j2)


@inlined
def _binomial(problem: LogitProblem, first: int, stop: int) -> float:
    _, labels, weights, _, _, scores, residuals = problem
    loss = 0.0
    for r in range(np.uint64(first), np.uint64(stop)):
        sign = 1.0 - 2.0 * labels[r]
        wrong = sign * scores[0, r]  # the log odds of the class that the row does not have
        small = exp_of_negative(-abs(wrong))
        loss += weights[r] * (log1p(small) + max(wrong, 0.0))
        residuals[0, r] = sign * weights[r] * (1.0 if wrong > 0 else small) / (1 + small)
    return loss


@inlined
def _multinomial(problem: LogitProblem, first: int, stop: int, work: Array) -> float:
    _, labels, weights, _, _, scores, residuals = problem
    loss, start, size = 0.0, np.uint64(first), np.uint64(stop - first)
    highest, sums = work[0], work[1]
    for i in range(size):
        highest[i], sums[i] = -np.inf, 0.0
    for k in range(len(scores)):
        for i in range(size):
            highest[i] = max(highest[i], scores[k, start + i])
    for k in range(len(scores)):
        for i in range(size):
            residuals[k, start + i] = odds = exp_of_negative(scores[k, start + i] - highest[i])
            sums[i] += odds
    for i in range(size):
        loss += weights[start + i] * log1p(sums[i] - 1)
        sums[i] = weights[start + i] / sums[i]
    for k in range(len(scores)):
        for i in range(size):
            own = weights[start + i] * (labels[start + i] == k)
            loss += own * (highest[i] - scores[k, start + i])
            residuals[k, start + i] = residuals[k, start + i] * sums[i] - own
    return loss


@subroutine
def evaluate(
    problem: LogitProblem,
    sparse: SparsePart | None,
    work: Array | None,
    coef: Array,
    gradient: Array,
) -> float:
    """Return the summed loss, and fill in its gradient. Each None spares compiling some code.

    ``work`` is what ``room_for`` gives.
    """
    problem = borrowed(problem)
    columns, scores, residuals = problem.columns, problem.scores, problem.residuals
    n_rows, width, loss = columns.shape[1], len(coef) // len(scores), 0.0
    for j in range(len(gradient)):
        gradient[j] = 0.0
    for first in range(0, n_rows, STRIP):
        stop = min(first + STRIP, n_rows)
        for k in range(len(scores)):
            for r in range(np.uint64(first), np.uint64(stop)):
                scores[k, r] = 0.0
            if sparse is not None:
                _add_sparse_scores(sparse, coef[k * width :], first, stop, scores[k])
            add_scores(columns, coef[(k + 1) * width - len(columns) :], first, stop, scores[k])
        if work is None:
            loss += _binomial(problem, first, stop)
        else:
            loss += _multinomial(problem, first, stop, work)
        for k in range(len(scores)):
            if sparse is not None:
                _add_sparse_dots(sparse, residuals[k], first, stop, gradient[k * width :])
            dense = gradient[(k + 1) * width - len(columns) :]
            add_dots(columns, residuals[k], first, stop, dense)
    return loss


def room_for(problem: LogitProblem) -> Array | None:
    """What ``evaluate`` works in; two classes need nothing."""
    return None if len(problem.scores) == 1 else np.empty((2, STRIP))


@inlined
def _add_sparse_scores(sparse: SparsePart, coef: Array, first: int, stop: int, out: Array) -> None:
    starts, positions, values = sparse
    for r in range(first, stop):
        total = 0.0
        for entry in range(starts[r], starts[r + 1]):
            total += coef[positions[entry]] * values[entry]
        out[r] += total


@inlined
def _add_sparse_dots(sparse: SparsePart, factors: Array, first: int, stop: int, out: Array) -> None:
    starts, positions, values = sparse
    for r in range(first, stop):
        factor = factors[r]
        for entry in range(starts[r], starts[r + 1]):
            out[positions[entry]] += factor * values[entry]


@inlined
def to_penalised_mean(
    problem: LogitProblem, strength: float, coef: Array, loss: float, gradient: Array
) -> float:
    """Add an L2 penalty on all but the intercepts, and divide by the total weight."""
    width = len(coef) // len(problem.scores)
    for start in range(0, len(coef), width):
        for j in range(start, start + problem.n_predictors):
            loss += strength * coef[j] * coef[j] / 2
            gradient[j] += strength * coef[j]
    for j in range(len(coef)):
        gradient[j] /= problem.total
    return loss / problem.total


@subroutine
def binomial_curvatures(problem: LogitProblem, factor: float, out: Array) -> None:
    """Each row's weight, times its outcome's variance, times ``factor``."""
    weights, scores = problem.weights, problem.scores
    for r in range(len(out)):
        small = exp_of_negative(-abs(scores[0, r]))
        out[r] = factor * weights[r] * small / ((1 + small) * (1 + small))


@subroutine
def products(columns: Array, chosen: Array, weights: Array) -> Array:
    """The weighted cross-products of some columns."""
    out = np.zeros((len(chosen), len(chosen)))
    add_strip(columns, chosen, weights, 0, len(weights), out)
    return out
