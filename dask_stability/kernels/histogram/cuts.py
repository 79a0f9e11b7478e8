"""Search a node's histogram for its best cut.

Gains use scikit-learn's formula, operation for operation. So cuts that tie there tie here, and the
same one wins.
"""

from typing import Any

import numpy as np
from numba import uint64 as u64

from dask_stability.jit import inlined
from dask_stability.jit.lanes import WIDTH, as_floats, lane, numbered, spread, where
from dask_stability.kernels.histogram.cells import CELL, cell, load, running_totals
from dask_stability.kernels.histogram.layout import LEAST_HESSIAN, Problem, Work
from dask_stability.plan import Array

# These two are scikit-learn's.
_NOT_ZERO = 1e-15  # added to a divisor
_CATEGORY_SUPPORT = 10.0  # rows that a category needs to be sent left; it also smooths their order
#: A cut's place in the order of search is ``scan * _SCAN + steps taken``; see ``_course``.
_SCAN = 512


@inlined
def _scan(
    problem: Problem,
    pool: Array,
    node: Any,
    at: int,
    step: int,
    total: Any,
    first: int,
    n_cuts: int,
    best: Any,
    best_place: Any,
) -> tuple[Any, Any]:
    """Move cells to one side, beginning with ``total``, and keep the best cut of each lane."""
    l2, not_zero, least = spread(problem.l2), spread(_NOT_ZERO), spread(LEAST_HESSIAN)
    loss, most_rows = spread(node.gradient * node.value), node.count - problem.min_leaf
    place, end = spread(first) + as_floats(numbered()), spread(first + n_cuts)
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
def _course(problem: Problem, pool: Array, node: Any, scan: int) -> tuple[int, int, Any, int]:
    """Where a scan starts, its step, its first total and its number of cuts.

    Scan ``2 * column`` leaves gaps on the right, and the next one puts them on the left.
    """
    column = u64(scan >> 1)
    at, n_bins = node.histogram + problem.starts[column], problem.n_bins[column]
    if scan & 1 == 0:
        return at, CELL, cell(0.0, 0.0, 0.0), n_bins - 1 + problem.has_gaps[column]
    if problem.scans_gaps_backwards:
        return at + (n_bins - 1) * CELL, -CELL, cell(0.0, 0.0, 0.0), n_bins - 1
    return at, CELL, load(pool, at + n_bins * CELL), n_bins - 1


@inlined
def _may_cut(problem: Problem, search: int, column: int) -> bool:
    return len(problem.searched) == 0 or problem.searched[u64(search), u64(column)]


@inlined
def search_numbers(problem: Problem, work: Work, index: int, first: int, last: int) -> None:
    """Give a node the first of the best cuts in ordered columns, if that is better than its own."""
    node, pool = work.nodes[u64(index)], work.pool
    best, best_place = spread(node.gain), spread(-1.0)
    for column in range(first, last):
        if _may_cut(problem, node.search, column):
            for scan in range(2 * column, 2 * column + 1 + problem.has_gaps[u64(column)]):
                at, step, total, n_cuts = _course(problem, pool, node, scan)
                best, best_place = _scan(
                    problem, pool, node, at, step, total, scan * _SCAN, n_cuts, best, best_place
                )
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
def leaf_value(problem: Problem, gradient: float, hessian: float) -> float:
    return -gradient / (hessian + problem.l2 + _NOT_ZERO)


@inlined
def search_categories(problem: Problem, work: Work, index: int, column: int) -> None:
    """Order the common categories by their effect, and send up to half left from either end."""
    node, pool = work.nodes[u64(index)], work.pool
    if not _may_cut(problem, node.search, column):
        return
    at, n_bins = node.histogram + problem.starts[u64(column)], problem.n_bins[u64(column)]
    n_common, effects, order = 0, np.empty(n_bins + 1), np.empty(n_bins + 1, np.int64)
    for category in range(n_bins + problem.has_gaps[u64(column)]):
        own = load(pool, at + category * CELL)
        if lane(own, 1) * (node.count / node.hessian) >= _CATEGORY_SUPPORT:
            effect, k = lane(own, 0) / (lane(own, 1) + _CATEGORY_SUPPORT), n_common
            while k and effects[k - 1] >= effect:  # of equals, the later comes first
                effects[k], order[k] = effects[k - 1], order[k - 1]
                k -= 1
            effects[k], order[k] = effect, category
            n_common += 1
    if n_common < 2:
        return
    for side in range(2):
        first, step, left = side * (n_common - 1), 1 - 2 * side, cell(0.0, 0.0, 0.0)
        for n_moved in range((n_common + 1) // 2 - side):
            left = left + load(pool, at + order[first + n_moved * step] * CELL)
            right = cell(node.gradient, node.hessian, node.count) - left
            gain = node.gradient * node.value
            for part in (left, right):
                gain -= lane(part, 0) * leaf_value(problem, lane(part, 0), lane(part, 1))
                if lane(part, 2) < problem.min_leaf or lane(part, 1) < LEAST_HESSIAN:
                    gain = -np.inf
            if gain > node.gain:
                node.gain, node.column = gain, column
                _set_left(node, left)
                for k in range(n_bins + 1):
                    work.goes_left[index, k] = 0
                for k in range(n_moved + 1):
                    work.goes_left[index, order[first + k * step]] = 1
