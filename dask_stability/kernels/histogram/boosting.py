"""Boost histogram trees on binned rows, each of which may stand for several copies.

Gradients and Hessians are rounded to float32, as scikit-learn's are. Their sums in float64 are then
nearly always exact, whatever their order. A node's rows are added into its histogram in
scikit-learn's order. Rows outside the bag go down a tree as it grows, so no tree need be kept.
"""

from typing import Any

import numpy as np
from numba import uint64 as u64

from dask_stability.jit import aligned, borrowed, compiled, inlined
from dask_stability.jit.lanes import lane, store
from dask_stability.kernels.histogram.cuts import leaf_value, search_categories, search_numbers
from dask_stability.kernels.histogram.layout import (
    BINOMIAL,
    CELL,
    LEAST_HESSIAN,
    MARGIN,
    MULTINOMIAL,
    NODE,
    POISSON,
    SQUARED_ERROR,
    HistProblem,
    HistWork,
    cell,
    load,
)
from dask_stability.study.plan import Array


@inlined
def _add_rows(
    problem: HistProblem, work: HistWork, group: int, to: int, start: int, stop: int, step: int
) -> None:
    """Add a run of rows to the cells of a group of columns, which start at ``to``."""
    pool, n_bag, first = work.pool, len(problem.copies), problem.groups[u64(group)]
    width = problem.groups[u64(group + 1)] - first
    while start < stop:
        row = work.rows[u64(start)]
        added, at = load(work.cells, row * CELL), first * n_bag + row * width
        for j in range(width):
            place = to + problem.places[u64(at + j)]
            store(pool, place, load(pool, place) + added)
        start += step


@inlined
def tally(problem: HistProblem, work: HistWork, group: int, node: Any, parent: int) -> None:
    """Make a group's part of a node's histogram, and take it from the one at ``parent``, if any."""
    pool = work.pool
    begin = problem.starts[u64(problem.groups[u64(group)])]
    size, own = problem.starts[u64(problem.groups[u64(group + 1)])] - begin, node.histogram + begin
    for k in range(size):
        pool[u64(own + k)] = 0.0
    n_paired = (node.stop - node.start) // 4 * 4 if problem.sums_in_pairs else 0
    odd, unpaired = len(pool) - problem.starts[-1] - MARGIN, node.start + n_paired
    for to, start, stop, step in (
        (own, node.start, unpaired, 2),
        (odd, node.start + 1, unpaired, 2),
        (own, unpaired, node.stop, 1),
    ):
        _add_rows(problem, work, group, to, start, stop, step)
    for k in range(0, size if n_paired else 0, CELL):
        store(pool, own + k, load(pool, own + k) + load(pool, odd + k))
        store(pool, odd + k, cell(0.0, 0.0, 0.0))
    for k in range(0, size if node.depth else 0, CELL):
        store(pool, parent + begin + k, load(pool, parent + begin + k) - load(pool, own + k))


@inlined
def _first_column_bin(problem: HistProblem, pool: Array, k: int) -> Any:
    """The root's cell as scikit-learn numbers it, with missing values in the last possible bin."""
    is_missing, n_bins = k == problem.blocks[-1] - 1, problem.n_bins[0]
    if is_missing or k < n_bins:
        return load(pool, MARGIN + (n_bins if is_missing else k) * CELL)
    return cell(0.0, 0.0, 0.0)


@inlined
def total_root(problem: HistProblem, pool: Array, root: Any) -> None:
    """Sum the first column in NumPy's order: by blocks, and each block in eight strands."""
    zero = total = cell(0.0, 0.0, 0.0)
    for block in range(len(problem.blocks) - 1, 0, -1):
        start, stop = problem.blocks[block - 1], problem.blocks[block]
        rest, whole = stop - (stop - start) % 8, zero
        for half in range(start, start + 8, 4):
            four = zero
            for pair in range(half, half + 4, 2):
                even = odd = zero
                for k in range(pair, rest, 8):
                    even = even + _first_column_bin(problem, pool, k)
                    odd = odd + _first_column_bin(problem, pool, k + 1)
                four = four + (even + odd)
            whole = whole + four
        for k in range(rest, stop):
            whole = whole + _first_column_bin(problem, pool, k)
        total = whole + total
    root.gradient, root.hessian, root.count = lane(total, 0), lane(total, 1), lane(total, 2)


def summed_blocks(n_values: int) -> Array:
    """The edges of the blocks in which NumPy sums up to 256 values."""
    edges = [0]
    while (n_left := n_values - edges[-1]) > 128:
        edges.append(edges[-1] + n_left // 16 * 8)
    return np.array([*edges, n_values])


_int: Any = np.int64  # Numba's own ``int`` would leave an unsigned number unsigned


@inlined
def _partition(problem: HistProblem, work: HistWork, index: int) -> int:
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
def _move_others(problem: HistProblem, work: HistWork, index: int, left: int) -> None:
    """Send the rows outside the bag on. With SIMD, a pass over all beats a list for each node."""
    node, node_of, n_bag = work.nodes[u64(index)], work.node_of, len(problem.copies)
    column, missing = u64(node.column), np.uint8(problem.n_bins[u64(node.column)])
    if node.column < problem.n_categorical:
        for i in range(len(node_of)):
            child = left + 1 - work.goes_left[u64(index), problem.bins[column, u64(n_bag + i)]]
            node_of[i] = child if node_of[i] == index else node_of[i]
        return
    parent, first_right = np.uint16(index), np.uint8(node.first_right)
    missing_go_right = work.goes_left[u64(index), missing] == 0
    for i in range(len(node_of)):
        own = problem.bins[column, u64(n_bag + i)]
        is_right = (own >= first_right) & ((own != missing) | missing_go_right)
        node_of[i] += np.uint16(left - index + is_right) * (node_of[i] == parent)


@inlined
def _divide(problem: HistProblem, work: HistWork, index: int, first_child: int) -> None:
    node, left = work.nodes[u64(index)], work.nodes[u64(first_child)]
    right = work.nodes[u64(first_child + 1)]
    left.gradient, right.gradient = node.left_gradient, node.gradient - node.left_gradient
    left.hessian, right.hessian = node.left_hessian, node.hessian - node.left_hessian
    left.count, right.count = node.left_count, node.count - node.left_count
    if not problem.has_missing[u64(node.column)]:
        missing = problem.n_bins[u64(node.column)]
        work.goes_left[u64(index), u64(missing)] = left.count > right.count
    left.start, right.stop = node.start, node.stop
    left.stop = right.start = _partition(problem, work, index)
    _move_others(problem, work, index, first_child)
    node.is_leaf = False
    for child in (left, right):
        child.value = leaf_value(problem, child.gradient, child.hessian)
        child.depth, child.is_leaf, child.gain = node.depth + 1, True, 0.0


@inlined
def _rise(work: HistWork, position: int, index: int) -> None:
    """Put a node into the heap, at ``position`` or above it."""
    queue, gain = work.queue, work.nodes[u64(index)].gain
    while position and gain > work.nodes[queue[u64((position - 1) >> 1)]].gain:
        queue[u64(position)] = queue[u64((position - 1) >> 1)]
        position = (position - 1) >> 1
    queue[u64(position)] = index


@inlined
def _take_best(work: HistWork, n_left: int) -> int:
    """Pop the node of most gain. Equal gains leave in the order that ``heapq`` gives them."""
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
def _make_root(problem: HistProblem, work: HistWork) -> None:
    """Make the root, whose value scikit-learn takes to be zero."""
    root = work.nodes[0]
    for i in range(len(problem.copies)):
        work.rows[i] = i
    for i in range(len(work.node_of)):
        work.node_of[i] = 0
    for k in range(len(work.vacant)):
        work.vacant[k] = MARGIN + (len(work.vacant) - 1 - k) * problem.starts[-1]
    root.start, root.stop, root.histogram = 0, len(problem.copies), MARGIN
    root.depth, root.is_leaf, root.gain, root.value = 0, True, 0.0, 0.0


@inlined
def _number_search(problem: HistProblem, work: HistWork, node: Any) -> bool:
    """Return whether a node is to be searched, and if so give it the next number."""
    is_open = node.count >= 2 * problem.min_leaf and node.depth < problem.max_depth
    is_open = is_open and (node.depth > 0 or node.hessian >= LEAST_HESSIAN)
    node.search = work.n_searches[0] if is_open else -1
    work.n_searches[0] += is_open
    return bool(is_open)


@inlined
def grow(problem: HistProblem, work: HistWork, n_categorical: int | None) -> int:
    """Cut the node that gains most, again and again; return the number of nodes.

    A group of columns is searched as soon as it is tallied, while it is in the cache.
    """
    nodes, vacant = work.nodes, work.vacant
    _make_root(problem, work)
    n_seen, n_nodes, n_queued, n_vacant = 0, 1, 0, len(vacant) - 1
    small, large, needs_search = nodes[0], nodes[0], True
    while True:
        for group in range(len(problem.groups) - 1 if needs_search else 0):
            tally(problem, work, group, small, large.histogram)
            if n_seen == 0 and group == 0:
                total_root(problem, work.pool, small)
                _number_search(problem, work, small)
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
        needs_search = _number_search(problem, work, left) | _number_search(problem, work, right)


@inlined
def add_leaves(problem: HistProblem, work: HistWork, n_nodes: int, raw: Array, tree: int) -> None:
    for index in range(n_nodes):
        node = work.nodes[index]
        if node.is_leaf:
            step = node.value * problem.learning_rate
            for i in range(node.start, node.stop):
                raw[u64(tree), work.rows[u64(i)]] += step
    for i in range(len(work.node_of)):
        step = work.nodes[work.node_of[i]].value * problem.learning_rate
        raw[u64(tree), u64(len(problem.copies) + i)] += step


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
    """Run the rounds from ``first`` to before ``last``; return whether the fit stopped early."""
    problem, work = borrowed(held_problem), borrowed(held_work)
    for n_rounds in range(first, last):
        if len(problem.judged):
            losses[n_rounds] = mean_loss(problem, raw, work.odds)
            if n_rounds >= problem.patience:
                to_beat, n_better = losses[n_rounds - problem.patience] - problem.tolerance, 0
                for k in range(problem.patience):
                    n_better += losses[n_rounds - k] < to_beat
                if n_better == 0:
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
