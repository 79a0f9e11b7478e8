"""Boost histogram trees on binned rows, each of which may stand for several copies.

Gradients and Hessians are rounded to float32, as scikit-learn's are. Their sums in float64 are then
nearly always exact, whatever their order.
"""

import numpy as np
from numba import uint64 as u64

from dask_stability.jit import aligned, borrowed, compiled, inlined
from dask_stability.jit.lanes import store
from dask_stability.kernels.histogram.growing import add_leaves, grow
from dask_stability.kernels.histogram.layout import (
    BINOMIAL,
    CELL,
    MARGIN,
    MULTINOMIAL,
    NODE,
    POISSON,
    SQUARED_ERROR,
    HistProblem,
    HistWork,
    cell,
)
from dask_stability.study.plan import Array

_FAR_BELOW = -37.0  # log-odds at which scikit-learn takes a probability to be their exponential


@inlined
def differentiate(problem: HistProblem, work: HistWork, raw: Array) -> None:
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
def fill_cells(problem: HistProblem, work: HistWork, tree: int) -> None:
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
def mean_loss(problem: HistProblem, raw: Array, odds: Array) -> float:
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


@inlined
def _has_stalled(problem: HistProblem, losses: Array, n_rounds: int) -> bool:
    if n_rounds < problem.patience:
        return False
    to_beat, n_better = losses[n_rounds - problem.patience] - problem.tolerance, 0
    for k in range(problem.patience):
        n_better += losses[n_rounds - k] < to_beat
    return n_better == 0


@compiled
def _boost(
    held_problem: HistProblem,
    held_work: HistWork,
    n_categorical: int | None,
    raw: Array,
    losses: Array,
    first: int,
    last: int,
) -> bool:
    problem, work = borrowed(held_problem), borrowed(held_work)
    for n_rounds in range(first, last):
        if len(problem.judged):
            losses[n_rounds] = mean_loss(problem, raw, work.odds)
            if _has_stalled(problem, losses, n_rounds):
                return True
        differentiate(problem, work, raw)
        for tree in range(len(raw)):
            fill_cells(problem, work, tree)
            add_leaves(problem, work, grow(problem, work, n_categorical), raw, tree)
    return False


def boost(problem: HistProblem, baseline: Array, sizes: list[int]) -> list[Array]:
    """The raw predictions, ``[tree of a round, row]``, after each of some rising ``sizes``."""
    n_rows, n_bag, n_leaves = problem.bins.shape[1], len(problem.copies), problem.max_leaves
    work = HistWork(
        pool=aligned(((n_leaves + 1) * problem.starts[-1] + 2 * MARGIN,), zeroed=True),
        vacant=np.empty(n_leaves, np.int64),
        gradient=np.empty((len(baseline), n_bag)),
        hessian=np.empty((len(baseline), n_bag)),
        odds=np.empty(len(baseline)),
        cells=aligned((n_bag * CELL,), zeroed=True),
        rows=np.empty(2 * n_bag, np.uint32),
        node_of=np.empty(n_rows - n_bag, np.uint16),
        nodes=np.empty(2 * n_leaves - 1, NODE),
        goes_left=np.empty((2 * n_leaves - 1, problem.n_bins.max() + 1), np.uint8),
        queue=np.empty(n_leaves, np.uint32),
        n_searches=np.zeros(1, np.int64),
    )
    raw = np.repeat(baseline[:, None], n_rows, axis=1)
    stages, losses, has_stopped = [], np.empty(sizes[-1]), False
    for first, last in zip([0, *sizes], sizes, strict=False):
        if not has_stopped:
            has_stopped = _boost(
                problem, work, problem.n_categorical or None, raw, losses, first, last
            )
        stages.append(raw.copy())
    return stages
