"""The losses, and their derivatives.

Gradients and Hessians are rounded to float32, as scikit-learn's are. Their sums in float64 are then
nearly always exact, whatever their order.
"""

import numpy as np
from numba import uint64 as u64

from dask_stability.jit import inlined
from dask_stability.jit.lanes import store
from dask_stability.kernels.histogram.cells import CELL, cell
from dask_stability.kernels.histogram.layout import (
    BINOMIAL,
    MULTINOMIAL,
    POISSON,
    SQUARED_ERROR,
    Problem,
    Work,
)
from dask_stability.study.plan import Array

_FAR_BELOW = -37.0  # log-odds at which scikit-learn takes a probability to be their exponential


@inlined
def differentiate(problem: Problem, work: Work, raw: Array) -> None:
    """Find the loss's derivatives at the raw predictions, in loops simple enough for SIMD."""
    n_bag, gradient, hessian = len(problem.copies), work.gradient, work.hessian
    if problem.loss == SQUARED_ERROR:
        for i in range(n_bag):
            gradient[0, i], hessian[0, i] = raw[0, i] - problem.target[i], 1.0
    elif problem.loss == MULTINOMIAL:
        for i in range(n_bag):
            _, total = _exponentiate(raw, i, work.odds)
            for k in range(len(raw)):
                p = work.odds[k] / total
                gradient[k, i], hessian[k, i] = p - (problem.target[i] == k), p * (1.0 - p)
    else:
        lowest = _FAR_BELOW if problem.loss == BINOMIAL else np.inf  # below it, the two agree
        for i in range(n_bag):
            hessian[0, i] = np.exp(-raw[0, i] if raw[0, i] > lowest else raw[0, i])
        for i in range(n_bag):
            y, power, is_logit = problem.target[i], hessian[0, i], raw[0, i] > lowest
            gradient[0, i] = ((1.0 - y) - y * power) / (1.0 + power) if is_logit else power - y
            hessian[0, i] = power / ((1.0 + power) * (1.0 + power)) if is_logit else power


@inlined
def fill_cells(problem: Problem, work: Work, tree: int) -> None:
    for i in range(len(problem.copies)):
        gradient = np.float32(problem.weight[i] * work.gradient[u64(tree), i])
        hessian = np.float32(problem.weight[i] * work.hessian[u64(tree), i])
        copies = problem.copies[i]
        store(work.cells, i * CELL, cell(gradient * copies, hessian * copies, copies))


@inlined
def _exponentiate(raw: Array, row: int, odds: Array) -> tuple[float, float]:
    """Set each class's odds against the likeliest; return that one's score, and their sum."""
    highest, total = raw[0, u64(row)], 0.0
    for k in range(len(raw)):
        if raw[k, u64(row)] > highest:
            highest = raw[k, u64(row)]
    for k in range(len(raw)):
        odds[k] = np.exp(raw[k, u64(row)] - highest)
        total += odds[k]
    return highest, total


@inlined
def mean_loss(problem: Problem, raw: Array, odds: Array) -> float:
    mean = 0.0
    for i in range(len(problem.judged)):
        row = problem.judged[i]
        y, score = problem.target[u64(row)], raw[0, u64(row)]
        if problem.loss == SQUARED_ERROR:
            loss = 0.5 * (score - y) * (score - y)
        elif problem.loss == POISSON:
            loss = np.exp(score) - y * score
        elif problem.loss == BINOMIAL:
            loss = np.log1p(np.exp(-abs(score))) + ((score > 0) - y) * score
        else:
            highest, total = _exponentiate(raw, row, odds)
            loss = np.log(total) + highest - raw[u64(y), u64(row)]
        mean += problem.judged_weight[i] * loss
    return mean
