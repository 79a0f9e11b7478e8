"""Grow one tree. Rows outside the bag ride down it with those in it, so no tree is kept."""

from typing import Any

import numpy as np
from numba import uint64 as u64

from dask_stability.jit import inlined
from dask_stability.kernels.histogram.cuts import leaf_value, search_categories, search_numbers
from dask_stability.kernels.histogram.layout import LEAST_HESSIAN, MARGIN, Problem, Work
from dask_stability.kernels.histogram.tallies import tally, total_root
from dask_stability.study.plan import Array

_int: Any = np.int64  # Numba's own ``int`` would leave an unsigned number unsigned


@inlined
def _partition(problem: Problem, work: Work, index: int) -> int:
    """Put the rows that go left first, keeping their order; return where the others start."""
    node, rows = work.nodes[u64(index)], work.rows
    middle, column = u64(node.start), u64(node.column)
    spare = end = u64(len(problem.copies))
    for i in range(node.start, node.stop):
        row = rows[u64(i)]
        is_left = u64(work.goes_left[u64(index), problem.bins[column, row]])
        rows[end - is_left * (end - middle)] = row  # a branch would guess wrong
        middle += is_left
        end += u64(1) - is_left
    for k in range(end - spare):
        rows[middle + u64(k)] = rows[spare + u64(k)]
    return _int(middle)


@inlined
def _move_riders(problem: Problem, work: Work, index: int, left: int) -> None:
    """Look at every rider: with SIMD that is quicker than keeping a list for each node."""
    node, seats, n_bag = work.nodes[u64(index)], work.seats, len(problem.copies)
    column, gap = u64(node.column), np.uint8(problem.n_bins[u64(node.column)])
    if node.column < problem.n_categorical:
        for i in range(len(seats)):
            child = left + 1 - work.goes_left[u64(index), problem.bins[column, u64(n_bag + i)]]
            seats[i] = child if seats[i] == index else seats[i]
        return
    parent, first_right = np.uint16(index), np.uint8(node.first_right)
    gap_goes_right = work.goes_left[u64(index), gap] == 0
    for i in range(len(seats)):
        own = problem.bins[column, u64(n_bag + i)]
        is_right = (own >= first_right) & ((own != gap) | gap_goes_right)
        seats[i] += np.uint16(left - index + is_right) * (seats[i] == parent)


@inlined
def _divide(problem: Problem, work: Work, index: int, first_child: int) -> None:
    node, left = work.nodes[u64(index)], work.nodes[u64(first_child)]
    right = work.nodes[u64(first_child + 1)]
    left.gradient, right.gradient = node.left_gradient, node.gradient - node.left_gradient
    left.hessian, right.hessian = node.left_hessian, node.hessian - node.left_hessian
    left.count, right.count = node.left_count, node.count - node.left_count
    if not problem.has_gaps[u64(node.column)]:
        gap = problem.n_bins[u64(node.column)]
        work.goes_left[u64(index), u64(gap)] = left.count > right.count
    left.start, right.stop = node.start, node.stop
    left.stop = right.start = _partition(problem, work, index)
    _move_riders(problem, work, index, first_child)
    node.is_leaf = False
    for child in (left, right):
        child.value = leaf_value(problem, child.gradient, child.hessian)
        child.depth, child.is_leaf, child.gain = node.depth + 1, True, 0.0


@inlined
def _rise(work: Work, position: int, index: int) -> None:
    """Put a node into the heap, at ``position`` or above it."""
    queue, gain = work.queue, work.nodes[u64(index)].gain
    while position and gain > work.nodes[queue[u64((position - 1) >> 1)]].gain:
        queue[u64(position)] = queue[u64((position - 1) >> 1)]
        position = (position - 1) >> 1
    queue[u64(position)] = index


@inlined
def _take_best(work: Work, n_left: int) -> int:
    """Equal gains leave the heap in the order that Python's ``heapq`` gives them."""
    queue, nodes = work.queue, work.nodes
    best, last, position = _int(queue[0]), _int(queue[u64(n_left)]), 0
    while 2 * position + 1 < n_left:
        child = 2 * position + 1
        if child + 1 < n_left:
            child += nodes[queue[u64(child)]].gain <= nodes[queue[u64(child + 1)]].gain
        queue[u64(position)], position = queue[u64(child)], child
    _rise(work, position, last)
    return best


@inlined
def _plant(problem: Problem, work: Work) -> None:
    """Make the root, whose value scikit-learn takes to be zero."""
    root = work.nodes[0]
    for i in range(len(problem.copies)):
        work.rows[i] = i
    for i in range(len(work.seats)):
        work.seats[i] = 0
    for k in range(len(work.vacant)):
        work.vacant[k] = MARGIN + (len(work.vacant) - 1 - k) * problem.starts[-1]
    root.start, root.stop, root.histogram = 0, len(problem.copies), MARGIN
    root.depth, root.is_leaf, root.gain, root.value = 0, True, 0.0, 0.0


@inlined
def _enrol(problem: Problem, work: Work, node: Any) -> bool:
    """Return whether a node is to be searched, and if so give it the next number."""
    is_open = node.count >= 2 * problem.min_leaf and node.depth < problem.max_depth
    is_open = is_open and (node.depth > 0 or node.hessian >= LEAST_HESSIAN)
    node.search = work.n_searches[0] if is_open else -1
    work.n_searches[0] += is_open
    return bool(is_open)


@inlined
def grow(problem: Problem, work: Work, n_categorical: int | None) -> int:
    """Cut the node that gains most, again and again; return the number of nodes.

    A group of columns is searched as soon as it is tallied, while it is in the cache.
    """
    nodes, vacant = work.nodes, work.vacant
    _plant(problem, work)
    n_seen, n_nodes, n_queued, n_vacant = 0, 1, 0, len(vacant) - 1
    small, large, needs_search = nodes[0], nodes[0], True
    while True:
        for group in range(len(problem.groups) - 1 if needs_search else 0):
            tally(problem, work, group, small, large.histogram)
            if n_seen == 0 and group == 0:
                total_root(problem, work.pool, small)
                _enrol(problem, work, small)
            start, stop = problem.groups[group], problem.groups[group + 1]
            first_number = min(max(start, problem.n_categorical), stop)
            for index in range(n_seen, n_nodes):
                if nodes[index].search >= 0:
                    if n_categorical is not None:  # None spares compiling this
                        for column in range(start, first_number):
                            search_categories(problem, work, index, column)
                    search_numbers(problem, work, index, first_number, stop)
        for index in range(n_seen, n_nodes):
            if nodes[index].gain > 0:
                _rise(work, n_queued, index)
                n_queued += 1
            else:
                vacant[n_vacant] = nodes[index].histogram
                n_vacant += 1
        if n_queued == 0:
            return n_nodes
        n_queued -= 1
        index, left, right = _take_best(work, n_queued), nodes[n_nodes], nodes[n_nodes + 1]
        _divide(problem, work, index, n_nodes)
        n_seen, n_nodes, n_vacant = n_nodes, n_nodes + 2, n_vacant - 1
        if n_nodes == len(nodes):
            return n_nodes
        small, large = (left, right) if left.count < right.count else (right, left)
        small.histogram, large.histogram = vacant[n_vacant], nodes[index].histogram
        needs_search = _enrol(problem, work, left) | _enrol(problem, work, right)


@inlined
def add_leaves(problem: Problem, work: Work, n_nodes: int, raw: Array, tree: int) -> None:
    for index in range(n_nodes):
        node = work.nodes[index]
        if node.is_leaf:
            step = node.value * problem.learning_rate
            for i in range(node.start, node.stop):
                raw[u64(tree), work.rows[u64(i)]] += step
    for i in range(len(work.seats)):
        step = work.nodes[work.seats[i]].value * problem.learning_rate
        raw[u64(tree), u64(len(problem.copies) + i)] += step
