"""Search a node's histogram for its best cut.

Gains use scikit-learn's formula, operation for operation. So cuts that tie there tie here, and the
same one wins. Categories are put in order and then cut like numbers, after Fisher (1958), On
grouping for maximum homogeneity.
"""

from typing import Any

import numpy as np
from numba import uint64 as u64

from dask_stability.jit import inlined
from dask_stability.jit.lanes import WIDTH, as_floats, lane, numbered, spread, where
from dask_stability.kernels.histogram.layout import (
    CELL,
    LEAST_HESSIAN,
    HistProblem,
    HistWork,
    cell,
    load,
    running_totals,
)
from dask_stability.study.plan import Array

_NOT_ZERO = 1e-15  # scikit-learn adds this to a divisor
#: A cut's place in the order of search is ``scan * _SCAN + steps taken``; see ``_course``.
_SCAN = 512
# These two are scikit-learn's, and keep the noise of small categories out of their ranking.
_LEAST_COMMON = 10.0  # rows, as judged by a category's share of the Hessian
_SMOOTHING = 10.0  # is added to a category's Hessian


@inlined
def _scan(
    problem: HistProblem, pool: Array, node: Any, scan: int, best: Any, best_place: Any
) -> tuple[Any, Any]:
    """Move a column's cells to one side in turn, and keep the best cut of each lane."""
    at, step, total, n_cuts = _course(problem, pool, node, scan)
    l2, not_zero, least = spread(problem.l2), spread(_NOT_ZERO), spread(LEAST_HESSIAN)
    loss, most_rows = spread(node.gradient * node.value), node.count - problem.min_leaf
    place, end = spread(scan * _SCAN) + as_floats(numbered()), spread(scan * _SCAN + n_cuts)
    while n_cuts > 0 and lane(total, 2) <= most_rows:
        total, gradient, hessian, count = running_totals(pool, at, step, total)
        far_gradient, far_hessian = spread(node.gradient) - gradient, spread(node.hessian) - hessian
        near = gradient * (gradient / (hessian + l2 + not_zero))
        far = far_gradient * (far_gradient / (far_hessian + l2 + not_zero))
        gain = loss + near + far if step > 0 else loss + far + near
        has_rows = (spread(problem.min_leaf) <= count) & (count <= spread(most_rows))
        is_allowed = has_rows & (least <= hessian) & (least <= far_hessian) & (place < end)
        is_better = is_allowed & (best < gain)
        best = where(is_better, gain, best)
        best_place = where(is_better, place, best_place)
        at, n_cuts, place = at + WIDTH * step, n_cuts - WIDTH, place + spread(WIDTH)
    return best, best_place


@inlined
def _course(problem: HistProblem, pool: Array, node: Any, scan: int) -> tuple[int, int, Any, int]:
    """Where a scan starts, its step, its first total and its number of cuts.

    Scan ``2 * column`` leaves missing values on the right, and the next one puts them on the left.
    """
    column = u64(scan >> 1)
    at, n_bins = node.histogram + problem.starts[column], problem.n_bins[column]
    if scan & 1 == 0:
        return at, CELL, cell(0.0, 0.0, 0.0), n_bins - 1 + problem.has_missing[column]
    if problem.scans_missing_backwards:
        return at + (n_bins - 1) * CELL, -CELL, cell(0.0, 0.0, 0.0), n_bins - 1
    return at, CELL, load(pool, at + n_bins * CELL), n_bins - 1


@inlined
def _may_cut(problem: HistProblem, search: int, column: int) -> bool:
    return len(problem.searched) == 0 or problem.searched[u64(search), u64(column)]


@inlined
def search_numbers(problem: HistProblem, work: HistWork, index: int, first: int, last: int) -> None:
    """Give a node the first of the best cuts in ordered columns, if that is better than its own."""
    node, pool = work.nodes[u64(index)], work.pool
    best, best_place = spread(node.gain), spread(-1.0)
    for column in range(first, last):
        if _may_cut(problem, node.search, column):
            for scan in range(2 * column, 2 * column + 1 + problem.has_missing[u64(column)]):
                best, best_place = _scan(problem, pool, node, scan, best, best_place)
    place = -1.0
    for k in range(WIDTH):
        gain = lane(best, k)
        if gain > node.gain or (gain == node.gain and lane(best_place, k) < place):
            node.gain, place = gain, lane(best_place, k)
    if place < 0:
        return
    scan, n_moved = int(place) // _SCAN, int(place) % _SCAN + 1
    at, step, total, _ = _course(problem, pool, node, scan)
    for k in range(n_moved):
        total = total + load(pool, at + k * step)
    node.column, n_bins = scan >> 1, problem.n_bins[u64(scan >> 1)]
    if step < 0:
        total, n_moved = cell(node.gradient, node.hessian, node.count) - total, n_bins - n_moved
    _set_left(node, total)
    node.first_right = n_moved
    for k in range(n_bins):
        work.goes_left[u64(index), u64(k)] = k < n_moved
    work.goes_left[u64(index), u64(n_bins)] = scan & 1


@inlined
def _set_left(node: Any, total: Any) -> None:
    node.left_gradient, node.left_hessian = lane(total, 0), lane(total, 1)
    node.left_count = lane(total, 2)


@inlined
def leaf_value(problem: HistProblem, gradient: float, hessian: float) -> float:
    return -gradient / (hessian + problem.l2 + _NOT_ZERO)


@inlined
def _rank_categories(pool: Array, node: Any, at: int, n_categories: int) -> Array:
    """The common categories, by rising ratio of gradient to Hessian; of equals, the later first."""
    ranking, ratios = np.empty(n_categories, np.int64), np.empty(n_categories)
    rows_per_hessian, n_ranked = node.count / node.hessian, 0
    for category in range(n_categories):
        totals = load(pool, at + category * CELL)
        if lane(totals, 1) * rows_per_hessian >= _LEAST_COMMON:
            ratio, place = lane(totals, 0) / (lane(totals, 1) + _SMOOTHING), n_ranked
            while place > 0 and ratios[u64(place - 1)] >= ratio:
                here, before = u64(place), u64(place - 1)
                ranking[here], ratios[here], place = ranking[before], ratios[before], place - 1
            ranking[u64(place)], ratios[u64(place)] = category, ratio
            n_ranked += 1
    return ranking[:n_ranked]


@inlined
def _gain(problem: HistProblem, node: Any, left: Any) -> float:
    """The gain of a cut with these left totals; minus infinity if a side is too small."""
    right = cell(node.gradient, node.hessian, node.count) - left
    gain = node.gradient * node.value
    for side in (left, right):
        gradient, hessian, count = lane(side, 0), lane(side, 1), lane(side, 2)
        if count < problem.min_leaf or hessian < LEAST_HESSIAN:
            return -np.inf
        gain -= gradient * leaf_value(problem, gradient, hessian)
    return gain


@inlined
def search_categories(problem: HistProblem, work: HistWork, index: int, column: int) -> None:
    """Give a node the best cut of a categorical column, if that is better than its own.

    The left side is a run from either end of the ranking, up to its middle. Rare categories are
    not ranked, and so go right.
    """
    node, n_bins = work.nodes[u64(index)], problem.n_bins[column]
    if not _may_cut(problem, node.search, column):
        return
    at = node.histogram + problem.starts[column]
    ranking = _rank_categories(work.pool, node, at, n_bins + problem.has_missing[column])
    if len(ranking) < 2:
        return
    half, winners = (len(ranking) + 1) // 2, range(0)
    for end, step, longest in ((0, 1, half), (len(ranking) - 1, -1, half - 1)):
        left = cell(0.0, 0.0, 0.0)
        for place in range(end, end + step * longest, step):
            left = left + load(work.pool, at + ranking[u64(place)] * CELL)
            gain = _gain(problem, node, left)
            if gain > node.gain:
                node.gain, node.column, winners = gain, column, range(end, place + step, step)
                _set_left(node, left)
    if len(winners):
        for category in range(n_bins + 1):
            work.goes_left[u64(index), u64(category)] = False
        for place in winners:
            work.goes_left[u64(index), u64(ranking[u64(place)])] = True
