"""Boost scikit-learn's histogram trees on binned rows, each of which may stand for several copies.

Gradients and Hessians are rounded to float32, as scikit-learn's are. Their sums in float64 are then
nearly always exact, whatever their order, and gains use its formula operation for operation. So
cuts that tie there tie here, and the same one wins.

Rows outside the bag ride down each tree with those in it, so no tree is kept. Indexes are unsigned,
which spares Numba a check on each one. The compiled code is all in this file because Numba's cache
does not notice changes in another.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import uint64 as u64

from dask_stability.jit import borrowed, compiled, internal
from dask_stability.kernels.histogram import lanes
from dask_stability.kernels.histogram.lanes import CELL, WIDTH, cell, lane, load, spread, store
from dask_stability.plan import Array

SQUARED_ERROR, POISSON, BINOMIAL, MULTINOMIAL = range(4)
#: Numbers before and after the histograms, as a scan reads ``WIDTH`` cells at a time.
MARGIN = WIDTH * CELL
# These four are scikit-learn's.
_LEAST_HESSIAN = 1e-3  # of a leaf
_NOT_ZERO = 1e-15  # added to a divisor
_CATEGORY_SUPPORT = 10.0  # rows that a category needs to be sent left; it also smooths their order
_FAR_BELOW = -37.0  # log-odds at which a probability is just their exponential
#: A cut's place in the order of search is ``(2 * column + scan) * _SCAN + steps taken``.
_SCAN = 512

_NODE = np.dtype(
    [
        *[(name, np.int64) for name in ("start", "stop", "riders_start", "riders_stop", "depth")],
        *[(name, np.float64) for name in ("gradient", "hessian", "count", "value")],
        ("histogram", np.int64),  # where it starts in the pool
        ("is_leaf", np.int64),
        # The best cut, and the totals on its left.
        ("column", np.int64),
        *[(name, np.float64) for name in ("gain", "left_gradient", "left_hessian", "left_count")],
    ]
)


class Problem(NamedTuple):
    """One fit. Its rows are those in the bag, followed by the riders."""

    bins: Array  # [column, row]; a gap is in the bin after a column's last
    n_bins: Array  # without that one
    has_gaps: Array  # in the bag
    starts: Array  # of each column's cells in a histogram, and last its length
    groups: Array  # the first column of each set that is tallied together, and last their number
    places: Array  # [group, row in the bag, column], flat: a cell's place among its group's
    target: Array
    weight: Array
    copies: Array  # of each row in the bag
    judged: Array  # the rows whose loss decides when to stop, if any
    judged_weight: Array  # sums to 1
    searched: Array  # [search, column]: whether it may be cut; empty if all may
    loss: int
    learning_rate: float
    max_leaves: int
    max_depth: int
    min_leaf: float
    l2: float
    patience: int
    tolerance: float
    scans_gaps_backwards: bool
    sums_in_pairs: bool  # whether every other row is summed apart
    blocks: Array  # from ``summed_blocks``


class _Work(NamedTuple):
    pool: Array  # of histograms; the last, for sums in pairs, is zero between uses
    vacant: Array  # a stack of the pool's unused places
    cells: Array  # [tree of a round, row in the bag], flat: what a row adds to a histogram
    rows: Array  # each node owns a run of the bag, and a run of the riders
    spare: Array
    nodes: Array
    goes_left: Array  # [node, bin]
    queue: Array  # a heap of the nodes that can be cut
    n_searches: Array


@internal
def _put_cell(
    cells: Array, at: int, gradient: float, hessian: float, weight: float, copies: float
) -> None:
    rounded = cell(np.float32(weight * gradient), np.float32(weight * hessian), 1.0)
    store(cells, at * CELL, rounded * cell(copies, copies, copies))


@internal
def _differentiate(problem: Problem, raw: Array, cells: Array, odds: Array) -> None:
    """Fill ``cells`` with the loss's derivatives at the raw predictions."""
    n_bag = len(problem.copies)
    for i in range(n_bag):
        y, weight, copies = problem.target[i], problem.weight[i], problem.copies[i]
        score = raw[0, i]
        if problem.loss == MULTINOMIAL:
            _, total = _exponentiate(raw, i, odds)
            for k in range(len(raw)):
                p = odds[k] / total
                _put_cell(cells, k * n_bag + i, p - (y == k), p * (1.0 - p), weight, copies)
            continue
        if problem.loss == SQUARED_ERROR:
            gradient, hessian = score - y, 1.0
        elif problem.loss == POISSON or score <= _FAR_BELOW:
            hessian = np.exp(score)
            gradient = hessian - y
        else:
            against = np.exp(-score)
            total = 1.0 + against
            gradient, hessian = ((1.0 - y) - y * against) / total, against / (total * total)
        _put_cell(cells, i, gradient, hessian, weight, copies)


@internal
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


@internal
def _mean_loss(problem: Problem, raw: Array, odds: Array) -> float:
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


@internal
def _add_rows(
    problem: Problem, work: _Work, tree: int, group: int, to: int, start: int, stop: int, step: int
) -> None:
    """Add a run of rows to the cells of a group of columns, which start at ``to``."""
    pool, n_bag, first = work.pool, len(problem.copies), problem.groups[u64(group)]
    width = problem.groups[u64(group + 1)] - first
    while start < stop:
        row = work.rows[u64(start)]
        added, at = load(work.cells, (tree * n_bag + row) * CELL), first * n_bag + row * width
        for j in range(width):
            place = to + problem.places[u64(at + j)]
            store(pool, place, load(pool, place) + added)
        start += step


@internal
def _tally(problem: Problem, work: _Work, tree: int, node: Any, parent: int) -> None:
    """Make a node's histogram, and take it from the one at ``parent``, unless that is 0."""
    pool, one, two = work.pool, np.int64(1), np.int64(2)
    n_paired = (node.stop - node.start) // 4 * 4 if problem.sums_in_pairs else 0
    for group in range(len(problem.groups) - 1):
        begin = problem.starts[u64(problem.groups[group])]
        size, own = problem.starts[u64(problem.groups[group + 1])] - begin, node.histogram + begin
        for k in range(size):
            pool[u64(own + k)] = 0.0
        odd, unpaired = len(pool) - problem.starts[-1] - MARGIN, node.start + n_paired
        if n_paired:
            _add_rows(problem, work, tree, group, own, node.start, unpaired, two)
            _add_rows(problem, work, tree, group, odd, node.start + 1, unpaired, two)
        _add_rows(problem, work, tree, group, own, unpaired, node.stop, one)
        for k in range(0, size if n_paired else 0, CELL):
            store(pool, own + k, load(pool, own + k) + load(pool, odd + k))
            store(pool, odd + k, cell(0.0, 0.0, 0.0))
        for k in range(0, size if parent else 0, CELL):
            store(pool, parent + begin + k, load(pool, parent + begin + k) - load(pool, own + k))


@internal
def _first_column_bin(problem: Problem, pool: Array, k: int) -> Any:
    """The root's cell as scikit-learn numbers it, with gaps in the last possible bin."""
    is_gap, n_bins = k == problem.blocks[-1] - 1, problem.n_bins[0]
    if is_gap or k < n_bins:
        return load(pool, MARGIN + (n_bins if is_gap else k) * CELL)
    return cell(0.0, 0.0, 0.0)


@internal
def _root_total(problem: Problem, pool: Array) -> Any:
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
    return total


@internal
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
    l2, not_zero, least = spread(problem.l2), spread(_NOT_ZERO), spread(_LEAST_HESSIAN)
    loss, most_rows = spread(node.gradient * node.value), node.count - problem.min_leaf
    place, end = spread(first) + lanes.lane_numbers(), spread(first + n_cuts)
    while n_cuts > 0 and lane(total, 2) <= most_rows:
        total, gradient, hessian, count = lanes.running_totals(pool, at, step, total)
        far_gradient, far_hessian = spread(node.gradient) - gradient, spread(node.hessian) - hessian
        near = gradient * (gradient / (hessian + l2 + not_zero))
        far = far_gradient * (far_gradient / (far_hessian + l2 + not_zero))
        gain = loss + near + far if step > 0 else loss + far + near
        has_rows = (spread(problem.min_leaf) <= count) & (count <= spread(most_rows))
        is_allowed = has_rows & (least <= hessian) & (least <= far_hessian) & (place < end)
        is_better = is_allowed & (best < gain)
        best = lanes.where(is_better, gain, best)
        best_place = lanes.where(is_better, place, best_place)
        at, n_cuts, place = at + WIDTH * step, n_cuts - WIDTH, place + spread(WIDTH)
    return best, best_place


@internal
def _course(problem: Problem, pool: Array, node: Any, scan: int) -> tuple[int, int, Any, int]:
    """Where a scan starts, its step, its first total and its number of cuts.

    Each column has two: with gaps on the right, and with gaps on the left.
    """
    column = u64(scan >> 1)
    at, n_bins = node.histogram + problem.starts[column], problem.n_bins[column]
    if scan & 1 == 0:
        return at, CELL, cell(0.0, 0.0, 0.0), n_bins - 1 + problem.has_gaps[column]
    if problem.scans_gaps_backwards:
        return at + (n_bins - 1) * CELL, -CELL, cell(0.0, 0.0, 0.0), n_bins - 1
    return at, CELL, load(pool, at + n_bins * CELL), n_bins - 1


@internal
def _may_cut(problem: Problem, search: int, column: int) -> bool:
    return len(problem.searched) == 0 or problem.searched[u64(search), u64(column)]


@internal
def _search_numbers(problem: Problem, work: _Work, index: int, first_column: int) -> None:
    """Give a node the first of the best cuts in ordered columns, if that is better than its own."""
    node, pool = work.nodes[u64(index)], work.pool
    best, best_place = spread(node.gain), spread(-1.0)
    for column in range(first_column, len(problem.n_bins)):
        if _may_cut(problem, work.n_searches[0], column):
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
    for k in range(n_bins):
        work.goes_left[u64(index), u64(k)] = k < n_moved
    work.goes_left[u64(index), u64(n_bins)] = scan & 1


@internal
def _set_left(node: Any, total: Any) -> None:
    node.left_gradient, node.left_hessian = lane(total, 0), lane(total, 1)
    node.left_count = lane(total, 2)


@internal
def _value(problem: Problem, gradient: float, hessian: float) -> float:
    return -gradient / (hessian + problem.l2 + _NOT_ZERO)


@internal
def _search_categories(problem: Problem, work: _Work, index: int, column: int) -> None:
    """Order the common categories by their effect, and send up to half left from either end."""
    node, pool, order = work.nodes[u64(index)], work.pool, work.spare
    at, n_bins = node.histogram + problem.starts[u64(column)], problem.n_bins[u64(column)]
    n_common, effects = 0, np.empty(n_bins + 1)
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
                gain -= lane(part, 0) * _value(problem, lane(part, 0), lane(part, 1))
                if lane(part, 2) < problem.min_leaf or lane(part, 1) < _LEAST_HESSIAN:
                    gain = -np.inf
            if gain > node.gain:
                node.gain, node.column = gain, column
                _set_left(node, left)
                for k in range(n_bins + 1):
                    work.goes_left[index, k] = 0
                for k in range(n_moved + 1):
                    work.goes_left[index, order[first + k * step]] = 1


@internal
def _search(problem: Problem, work: _Work, index: int, n_categorical: int | None) -> None:
    """Find a node's best cut. The categorical columns come first; None spares compiling them."""
    first_number = np.int64(0)
    if n_categorical is not None:
        first_number = n_categorical
        for column in range(n_categorical):
            if _may_cut(problem, work.n_searches[0], column):
                _search_categories(problem, work, index, column)
    _search_numbers(problem, work, index, first_number)
    work.n_searches[0] += 1


@internal
def _partition(problem: Problem, work: _Work, index: int, start: int, stop: int) -> int:
    """Put the rows that go left first, keeping their order; return where the others start."""
    rows, column = work.rows, u64(work.nodes[u64(index)].column)
    middle, n_right = u64(start), u64(0)
    for i in range(start, stop):
        row = rows[u64(i)]
        is_left = u64(work.goes_left[u64(index), problem.bins[column, row]])
        rows[middle] = work.spare[n_right] = row  # written to both: a branch would guess wrong
        middle += is_left
        n_right += u64(1) - is_left
    for k in range(n_right):
        rows[middle + u64(k)] = work.spare[k]
    return np.int64(middle)  # type: ignore[return-value]


@internal
def _divide(problem: Problem, work: _Work, index: int, left: Any, right: Any) -> None:
    node = work.nodes[u64(index)]
    left.gradient, right.gradient = node.left_gradient, node.gradient - node.left_gradient
    left.hessian, right.hessian = node.left_hessian, node.hessian - node.left_hessian
    left.count, right.count = node.left_count, node.count - node.left_count
    if not problem.has_gaps[u64(node.column)]:
        gap = problem.n_bins[u64(node.column)]
        work.goes_left[u64(index), u64(gap)] = left.count > right.count
    left.start, right.stop = node.start, node.stop
    left.stop = right.start = _partition(problem, work, index, node.start, node.stop)
    left.riders_start, right.riders_stop = node.riders_start, node.riders_stop
    middle = _partition(problem, work, index, node.riders_start, node.riders_stop)
    left.riders_stop = right.riders_start = middle
    node.is_leaf = False
    for child in (left, right):
        child.value = _value(problem, child.gradient, child.hessian)
        child.depth, child.is_leaf, child.gain = node.depth + 1, True, 0.0


@internal
def _rise(work: _Work, position: int, index: int) -> None:
    """Put a node into the heap, at ``position`` or above it."""
    queue, gain = work.queue, work.nodes[u64(index)].gain
    while position and gain > work.nodes[queue[u64((position - 1) >> 1)]].gain:
        queue[u64(position)] = queue[u64((position - 1) >> 1)]
        position = (position - 1) >> 1
    queue[u64(position)] = index


@internal
def _take_best(work: _Work, n_left: int) -> int:
    """Equal gains leave the heap in the order that Python's ``heapq`` gives them."""
    queue, nodes = work.queue, work.nodes
    best, last, position = np.int64(queue[0]), np.int64(queue[u64(n_left)]), np.int64(0)
    while 2 * position + 1 < n_left:
        child = 2 * position + 1
        if child + 1 < n_left:
            child += nodes[queue[u64(child)]].gain <= nodes[queue[u64(child + 1)]].gain
        queue[u64(position)], position = queue[u64(child)], child
    _rise(work, position, last)
    return best  # type: ignore[return-value]


@internal
def _plant(problem: Problem, work: _Work, tree: int) -> None:
    """Make the root, whose value scikit-learn takes to be zero."""
    root = work.nodes[0]
    for i in range(len(work.rows)):
        work.rows[i] = i
    for k in range(len(work.vacant)):
        work.vacant[k] = MARGIN + (len(work.vacant) - 1 - k) * problem.starts[-1]
    root.start, root.riders_stop = 0, len(work.rows)
    root.stop = root.riders_start = len(problem.copies)
    root.depth, root.is_leaf, root.gain, root.value, root.histogram = 0, True, 0.0, 0.0, MARGIN
    _tally(problem, work, tree, root, np.int64(0))
    total = _root_total(problem, work.pool)
    root.gradient, root.hessian, root.count = lane(total, 0), lane(total, 1), lane(total, 2)


@internal
def _is_open(problem: Problem, node: Any) -> bool:
    return node.count >= 2 * problem.min_leaf and node.depth < problem.max_depth


@internal
def _grow(problem: Problem, work: _Work, tree: int, n_categorical: int | None) -> int:
    """Cut the node that gains most, again and again; return the number of nodes."""
    nodes, vacant = work.nodes, work.vacant
    _plant(problem, work, tree)
    n_seen, n_nodes, n_queued, n_vacant = np.int64(0), np.int64(1), np.int64(0), len(vacant) - 1
    if nodes[0].hessian < _LEAST_HESSIAN:
        return n_nodes
    while True:
        for index in range(n_seen, n_nodes):
            if _is_open(problem, nodes[index]):
                _search(problem, work, index, n_categorical)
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
        _divide(problem, work, index, left, right)
        n_seen, n_nodes, n_vacant = n_nodes, n_nodes + 2, n_vacant - 1
        if n_nodes == len(nodes):
            return n_nodes
        small, large = (left, right) if left.count < right.count else (right, left)
        small.histogram, large.histogram = vacant[n_vacant], nodes[index].histogram
        if _is_open(problem, large):
            _tally(problem, work, tree, small, large.histogram)


@internal
def _add_leaves(problem: Problem, work: _Work, n_nodes: int, raw: Array, tree: int) -> None:
    for index in range(n_nodes):
        node = work.nodes[index]
        if node.is_leaf:
            step = node.value * problem.learning_rate
            for i in range(node.start, node.stop):
                raw[u64(tree), work.rows[u64(i)]] += step
            for i in range(node.riders_start, node.riders_stop):
                raw[u64(tree), work.rows[u64(i)]] += step


@internal
def _has_stalled(problem: Problem, losses: Array, n_rounds: int) -> bool:
    if n_rounds < problem.patience:
        return False
    to_beat, n_better = losses[n_rounds - problem.patience] - problem.tolerance, 0
    for k in range(problem.patience):
        n_better += losses[n_rounds - k] < to_beat
    return n_better == 0


@compiled
def _boost(
    held_problem: Problem,
    held_work: _Work,
    n_categorical: int | None,
    raw: Array,
    odds: Array,
    losses: Array,
    first: int,
    last: int,
) -> bool:
    problem, work = borrowed(held_problem), borrowed(held_work)
    for n_rounds in range(first, last):
        if len(problem.judged):
            losses[n_rounds] = _mean_loss(problem, raw, odds)
            if _has_stalled(problem, losses, n_rounds):
                return True
        _differentiate(problem, raw, work.cells, odds)
        for tree in range(len(raw)):
            _add_leaves(problem, work, _grow(problem, work, tree, n_categorical), raw, tree)
    return False


def boost(problem: Problem, baseline: Array, n_categorical: int, sizes: list[int]) -> list[Array]:
    """The raw predictions, ``[tree of a round, row]``, after each of some rising ``sizes``."""
    n_rows, n_leaves = problem.bins.shape[1], problem.max_leaves
    work = _Work(
        pool=_aligned((n_leaves + 1) * problem.starts[-1] + 2 * MARGIN),
        vacant=np.empty(n_leaves, np.int64),
        cells=_aligned(len(baseline) * len(problem.copies) * CELL),
        rows=np.empty(n_rows, np.uint32),
        spare=np.empty(n_rows + 1, np.uint32),
        nodes=np.empty(2 * n_leaves - 1, _NODE),
        goes_left=np.empty((2 * n_leaves - 1, problem.n_bins.max() + 1), np.uint8),
        queue=np.empty(n_leaves, np.uint32),
        n_searches=np.zeros(1, np.int64),
    )
    raw, odds = np.repeat(baseline[:, None], n_rows, axis=1), np.empty(len(baseline))
    stages, losses, has_stopped = [], np.empty(sizes[-1]), False
    for first, last in zip([0, *sizes], sizes, strict=False):
        if not has_stopped:
            has_stopped = _boost(
                problem, work, n_categorical or None, raw, odds, losses, first, last
            )
        stages.append(raw.copy())
    return stages


def summed_blocks(n_values: int) -> Array:
    """The edges of the blocks in which NumPy sums up to 256 values."""
    edges = [0]
    while (n_left := n_values - edges[-1]) > 128:
        edges.append(edges[-1] + n_left // 16 * 8)
    return np.array([*edges, n_values])


def _aligned(size: int) -> Array:
    """Zeros, placed so that no cell lies across two lines of the cache."""
    array = np.zeros(size + CELL)
    return array[-(array.ctypes.data // array.itemsize) % CELL :][:size]
