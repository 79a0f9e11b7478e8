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

from dask_stability.jit import borrowed, compiled, inlined
from dask_stability.jit.lanes import WIDTH, as_floats, lane, numbered, spread, store, where
from dask_stability.kernels.histogram.cells import CELL, cell, load, running_totals
from dask_stability.plan import Array

SQUARED_ERROR, POISSON, BINOMIAL, MULTINOMIAL = range(4)
#: Numbers before and after the histograms, as a scan reads ``WIDTH`` cells at a time.
MARGIN = WIDTH * CELL
MOST_LEAVES = 2**15  # so that 16 bits number the nodes
# These four are scikit-learn's.
_LEAST_HESSIAN = 1e-3  # of a leaf
_NOT_ZERO = 1e-15  # added to a divisor
_CATEGORY_SUPPORT = 10.0  # rows that a category needs to be sent left; it also smooths their order
_FAR_BELOW = -37.0  # log-odds at which a probability is just their exponential
#: A cut's place in the order of search is ``scan * _SCAN + steps taken``; see ``_course``.
_SCAN = 512
#: Given a plain literal, Numba would compile a helper once more for that very value.
_int: Any = np.int64

_NODE = np.dtype(
    [
        *[(name, np.int64) for name in ("start", "stop", "depth")],
        *[(name, np.float64) for name in ("gradient", "hessian", "count", "value")],
        ("histogram", np.int64),  # where it starts in the pool
        ("is_leaf", np.int64),
        ("search", np.int64),  # how many nodes of the fit were searched before it; -1 if it is not
        # The best cut, and the totals on its left.
        ("column", np.int64),
        ("first_right", np.int64),  # bin, if the column is ordered
        *[(name, np.float64) for name in ("gain", "left_gradient", "left_hessian", "left_count")],
    ]
)


class Problem(NamedTuple):
    """One fit. Its rows are those in the bag, followed by the riders."""

    bins: Array  # [column, row]; a gap is in the bin after a column's last
    n_bins: Array  # without that one
    has_gaps: Array  # in the bag
    starts: Array  # of each column in a histogram, and last its length: in numbers, not cells
    groups: Array  # the first column of each set that is tallied together, and last their number
    places: Array  # [group, row in the bag, column], flat: a cell's place among its group's
    target: Array
    weight: Array
    copies: Array  # of each row in the bag
    judged: Array  # the rows whose loss decides when to stop, if any
    judged_weight: Array  # sums to 1
    searched: Array  # [search, column]: whether it may be cut; empty if all may
    n_categorical: int  # these columns come first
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
    gradient: Array  # [tree of a round, row in the bag]
    hessian: Array
    odds: Array  # of each class, for one row
    cells: Array  # what each row in the bag adds to a histogram of the current tree
    rows: Array  # those in the bag; each node owns a run of them. As much room again follows.
    seats: Array  # the node that each rider has reached
    nodes: Array
    goes_left: Array  # [node, bin]
    queue: Array  # a heap of the nodes that can be cut
    n_searches: Array


@inlined
def _differentiate(problem: Problem, work: _Work, raw: Array) -> None:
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
def _fill_cells(problem: Problem, work: _Work, tree: int) -> None:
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


@inlined
def _add_rows(
    problem: Problem, work: _Work, group: int, to: int, start: int, stop: int, step: int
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
def _tally(problem: Problem, work: _Work, group: int, node: Any, parent: int) -> None:
    """Make a group's part of a node's histogram, and take it from the one at ``parent``, if any."""
    pool, one, two = work.pool, _int(1), _int(2)
    begin = problem.starts[u64(problem.groups[u64(group)])]
    size, own = problem.starts[u64(problem.groups[u64(group + 1)])] - begin, node.histogram + begin
    for k in range(size):
        pool[u64(own + k)] = 0.0
    n_paired = (node.stop - node.start) // 4 * 4 if problem.sums_in_pairs else 0
    odd, unpaired = len(pool) - problem.starts[-1] - MARGIN, node.start + n_paired
    for to, start, stop, step in (
        (own, node.start, unpaired, two),
        (odd, node.start + 1, unpaired, two),
        (own, unpaired, node.stop, one),
    ):
        _add_rows(problem, work, group, to, start, stop, step)
    for k in range(0, size if n_paired else 0, CELL):
        store(pool, own + k, load(pool, own + k) + load(pool, odd + k))
        store(pool, odd + k, cell(0.0, 0.0, 0.0))
    for k in range(0, size if node.depth else 0, CELL):
        store(pool, parent + begin + k, load(pool, parent + begin + k) - load(pool, own + k))


@inlined
def _first_column_bin(problem: Problem, pool: Array, k: int) -> Any:
    """The root's cell as scikit-learn numbers it, with gaps in the last possible bin."""
    is_gap, n_bins = k == problem.blocks[-1] - 1, problem.n_bins[0]
    if is_gap or k < n_bins:
        return load(pool, MARGIN + (n_bins if is_gap else k) * CELL)
    return cell(0.0, 0.0, 0.0)


@inlined
def _total_root(problem: Problem, pool: Array, root: Any) -> None:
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
    l2, not_zero, least = spread(problem.l2), spread(_NOT_ZERO), spread(_LEAST_HESSIAN)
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
def _search_numbers(problem: Problem, work: _Work, index: int, first: int, last: int) -> None:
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
def _value(problem: Problem, gradient: float, hessian: float) -> float:
    return -gradient / (hessian + problem.l2 + _NOT_ZERO)


@inlined
def _search_categories(problem: Problem, work: _Work, index: int, column: int) -> None:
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


@inlined
def _partition(problem: Problem, work: _Work, index: int) -> int:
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
def _move_riders(problem: Problem, work: _Work, index: int, left: int) -> None:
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
def _divide(problem: Problem, work: _Work, index: int, first_child: int) -> None:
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
        child.value = _value(problem, child.gradient, child.hessian)
        child.depth, child.is_leaf, child.gain = node.depth + 1, True, 0.0


@inlined
def _rise(work: _Work, position: int, index: int) -> None:
    """Put a node into the heap, at ``position`` or above it."""
    queue, gain = work.queue, work.nodes[u64(index)].gain
    while position and gain > work.nodes[queue[u64((position - 1) >> 1)]].gain:
        queue[u64(position)] = queue[u64((position - 1) >> 1)]
        position = (position - 1) >> 1
    queue[u64(position)] = index


@inlined
def _take_best(work: _Work, n_left: int) -> int:
    """Equal gains leave the heap in the order that Python's ``heapq`` gives them."""
    queue, nodes = work.queue, work.nodes
    best, last, position = _int(queue[0]), _int(queue[u64(n_left)]), _int(0)
    while 2 * position + 1 < n_left:
        child = 2 * position + 1
        if child + 1 < n_left:
            child += nodes[queue[u64(child)]].gain <= nodes[queue[u64(child + 1)]].gain
        queue[u64(position)], position = queue[u64(child)], child
    _rise(work, position, last)
    return best


@inlined
def _plant(problem: Problem, work: _Work) -> None:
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
def _enrol(problem: Problem, work: _Work, node: Any) -> bool:
    """Return whether a node is to be searched, and if so give it the next number."""
    is_open = node.count >= 2 * problem.min_leaf and node.depth < problem.max_depth
    is_open = is_open and (node.depth > 0 or node.hessian >= _LEAST_HESSIAN)
    node.search = work.n_searches[0] if is_open else -1
    work.n_searches[0] += is_open
    return bool(is_open)


@inlined
def _grow(problem: Problem, work: _Work, n_categorical: int | None) -> int:
    """Cut the node that gains most, again and again; return the number of nodes.

    A group of columns is searched as soon as it is tallied, while it is in the cache.
    """
    nodes, vacant = work.nodes, work.vacant
    _plant(problem, work)
    n_seen, n_nodes, n_queued, n_vacant = _int(0), _int(1), _int(0), len(vacant) - 1
    small, large, needs_search = nodes[0], nodes[0], True
    while True:
        for group in range(len(problem.groups) - 1 if needs_search else 0):
            _tally(problem, work, group, small, large.histogram)
            if n_seen == 0 and group == 0:
                _total_root(problem, work.pool, small)
                _enrol(problem, work, small)
            start, stop = problem.groups[group], problem.groups[group + 1]
            first_number = min(max(start, problem.n_categorical), stop)
            for index in range(n_seen, n_nodes):
                if nodes[index].search >= 0:
                    if n_categorical is not None:  # None spares compiling this
                        for column in range(start, first_number):
                            _search_categories(problem, work, index, column)
                    _search_numbers(problem, work, index, first_number, stop)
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
def _add_leaves(problem: Problem, work: _Work, n_nodes: int, raw: Array, tree: int) -> None:
    for index in range(n_nodes):
        node = work.nodes[index]
        if node.is_leaf:
            step = node.value * problem.learning_rate
            for i in range(node.start, node.stop):
                raw[u64(tree), work.rows[u64(i)]] += step
    for i in range(len(work.seats)):
        step = work.nodes[work.seats[i]].value * problem.learning_rate
        raw[u64(tree), u64(len(problem.copies) + i)] += step


@inlined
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
    losses: Array,
    first: int,
    last: int,
) -> bool:
    problem, work = borrowed(held_problem), borrowed(held_work)
    for n_rounds in range(first, last):
        if len(problem.judged):
            losses[n_rounds] = _mean_loss(problem, raw, work.odds)
            if _has_stalled(problem, losses, n_rounds):
                return True
        _differentiate(problem, work, raw)
        for tree in range(len(raw)):
            _fill_cells(problem, work, tree)
            _add_leaves(problem, work, _grow(problem, work, n_categorical), raw, tree)
    return False


def boost(problem: Problem, baseline: Array, sizes: list[int]) -> list[Array]:
    """The raw predictions, ``[tree of a round, row]``, after each of some rising ``sizes``."""
    n_rows, n_bag, n_leaves = problem.bins.shape[1], len(problem.copies), problem.max_leaves
    work = _Work(
        pool=_aligned((n_leaves + 1) * problem.starts[-1] + 2 * MARGIN),
        vacant=np.empty(n_leaves, np.int64),
        gradient=np.empty((len(baseline), n_bag)),
        hessian=np.empty((len(baseline), n_bag)),
        odds=np.empty(len(baseline)),
        cells=_aligned(n_bag * CELL),
        rows=np.empty(2 * n_bag, np.uint32),
        seats=np.empty(n_rows - n_bag, np.uint16),
        nodes=np.empty(2 * n_leaves - 1, _NODE),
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
