"""Grow scikit-learn's decision tree without sorting, and predict with it.

Each column is ranked once per run. At a node, the rows' weights and outcomes are added into one
bin per rank, which orders them and merges ties in a single pass. A bin holds a weight, then one sum
per channel: the weighted outcome for regression, or the weight of each class.

Columns are visited in the order that scikit-learn draws for the same seed, since that order
decides ties and ``max_features``. Indexes are unsigned, which spares Numba a check on each one.
The compiled code is all in this file because Numba's cache does not notice changes in another.
"""

from typing import NamedTuple

import numpy as np
from numba import uint64 as u64

from dask_stability.jit import borrowed, compiled, inlined, lowest_bit
from dask_stability.plan import Array

SQUARED_ERROR, GINI, ENTROPY = 0, 1, 2
LEAF = -1
_PURE = np.finfo(np.float64).eps
_SAME_VALUE = np.float32(1e-7)  # scikit-learn never cuts between values as close as this
_ONE = np.uint64(1)


class Problem(NamedTuple):
    """One tree's data and settings."""

    ranks: Array  # [column, row]: the row's place among the column's distinct values
    levels: Array  # those values, column after column
    starts: Array  # where each column's levels start
    outcome: Array  # 1 for classes
    channel: Array  # 1 for regression, else 1 + the class
    weight: Array
    samples: Array  # what each row counts for in min_split and min_leaf
    columns: Array
    x_log_x: Array  # tabulated for entropy if weights are whole numbers, else empty
    criterion: int
    width: int  # of a bin
    max_depth: int
    min_split: int
    min_leaf: int
    max_features: int
    seed: int
    guide: Array  # a fitted tree's nodes, if any: column, threshold and impurity


class _Work(NamedTuple):
    rows: Array  # those in the bag; each node owns a run of them
    spare: Array
    node_weight: Array  # these four follow the current node's rows
    node_sum: Array
    node_channel: Array
    node_ranks: Array
    bins: Array  # bins, tally and marks are all zero between columns
    tally: Array
    marks: Array
    found: Array
    total: Array
    left: Array
    order: Array  # of columns: the known constants come first, and those already searched last
    constants: Array
    state: Array


class _Cut(NamedTuple):
    merit: float
    column: int
    below: int  # the levels on either side
    above: int


@inlined
def _random_below(work: _Work, limit: int) -> int:
    """Draw from a 32-bit xorshift."""
    state = work.state[0]
    state ^= (state << 13) & 0xFFFFFFFF
    state ^= state >> 17
    state ^= (state << 5) & 0xFFFFFFFF
    work.state[0] = state
    return int(np.int64(np.uint32(state & 0x7FFFFFFF) % np.uint32(limit)))


@inlined
def _class_term(count: float, weight: float, criterion: int) -> float:
    if criterion == GINI:
        return count * count
    return -(count / weight) * (np.log(count / weight) / np.log(2.0)) if count > 0 else 0.0


@inlined
def _class_impurity(terms: float, weight: float, criterion: int) -> float:
    return 1.0 - terms / (weight * weight) if criterion == GINI else terms


@inlined
def _gather(problem: Problem, work: _Work, start: int, size: int) -> tuple[int, float]:
    """Copy a node's rows into the work arrays and total them; return its samples and impurity."""
    for k in range(problem.width):
        work.total[u64(k)] = 0.0
    n_samples, weights, sums, squares = 0, 0.0, 0.0, 0.0
    for i in range(size):
        row = work.rows[u64(start + i)]
        weighted = problem.weight[row] * problem.outcome[row]
        work.node_weight[u64(i)], work.node_sum[u64(i)] = problem.weight[row], weighted
        n_samples += problem.samples[row]
        weights += problem.weight[row]
        sums += weighted
        squares += weighted * problem.outcome[row]
        if problem.criterion != SQUARED_ERROR:
            work.node_channel[u64(i)] = problem.channel[row]
            work.total[problem.channel[row]] += weighted
    work.total[0] = weights
    if problem.criterion == SQUARED_ERROR:
        work.total[1] = sums
        return n_samples, squares / weights - (sums / weights) ** 2
    terms = 0.0
    for k in range(1, problem.width):
        terms += _class_term(work.total[u64(k)], weights, problem.criterion)
    return n_samples, _class_impurity(terms, weights, problem.criterion)


@inlined
def _fill_bins(problem: Problem, work: _Work, start: int, size: int, column: int) -> None:
    for i in range(size):
        rank = problem.ranks[u64(column), work.rows[u64(start + i)]]
        work.node_ranks[u64(i)] = rank
        weight = work.node_weight[u64(i)]
        if problem.criterion == SQUARED_ERROR:
            at = u64(rank) << _ONE
            both = work.bins[at] + weight, work.bins[at + _ONE] + work.node_sum[u64(i)]
            work.bins[at], work.bins[at + _ONE] = both
        else:
            at = u64(rank) * u64(problem.width)
            work.bins[at] += weight
            work.bins[at + work.node_channel[u64(i)]] += weight


@inlined
def _list_by_looking(work: _Work, n_levels: int, width: int) -> int:
    """Each ``_list`` puts a node's distinct ranks into ``found``, in order, and counts them."""
    count = 0
    for rank in range(n_levels):
        work.found[u64(count)] = rank
        count += work.bins[u64(rank * width)] != 0
    return count


@inlined
def _list_by_counting(work: _Work, size: int, padded: int) -> int:
    """A rank's place is the number of smaller ones, which SIMD counts with no branch."""
    ranks, found, gap = work.node_ranks, work.found, 0x7FFFFFFF
    for i in range(size, padded):
        ranks[u64(i)] = gap
    for i in range(padded):
        found[u64(i)] = gap
    for i in range(size):
        place = np.int32(0)
        for j in range(padded):
            place = np.int32(place + np.int32(ranks[u64(j)] < ranks[u64(i)]))
        found[u64(place)] = ranks[u64(i)]
    count = 0
    for i in range(size):
        rank = found[u64(i)]
        found[u64(count)] = rank
        count += rank != gap
    return count


@inlined
def _list_by_marking(work: _Work, size: int, n_levels: int) -> int:
    """One bit per rank, under one bit per 64 ranks."""
    marks, n_upper, count = work.marks, u64((n_levels + 4095) >> 12), 0
    for i in range(size):
        rank = u64(work.node_ranks[u64(i)])
        marks[n_upper + (rank >> u64(6))] |= _ONE << (rank & u64(63))
        marks[rank >> u64(12)] |= _ONE << ((rank >> u64(6)) & u64(63))
    for upper in range(n_upper):
        words, marks[upper] = marks[upper], 0
        while words:
            word = (u64(upper) << u64(6)) + lowest_bit(words)
            words &= words - _ONE
            bits, marks[n_upper + word] = marks[n_upper + word], 0
            for _ in range(2):  # most words hold one or two, and a branch would guess wrong
                work.found[u64(count)] = (word << u64(6)) + lowest_bit(bits)
                count += bits != 0
                bits &= bits - _ONE
            while bits:
                work.found[u64(count)] = (word << u64(6)) + lowest_bit(bits)
                bits &= bits - _ONE
                count += 1
    return count


@inlined
def _list_ranks(work: _Work, size: int, n_levels: int, width: int) -> int:
    if n_levels <= 3 * size:
        return _list_by_looking(work, n_levels, width)
    if size <= 4:
        return _list_by_counting(work, size, 4)
    if size <= 8:
        return _list_by_counting(work, size, 8)
    if size <= 16 and n_levels > 256:
        return _list_by_counting(work, size, 16)
    if size <= 64 and n_levels > 1024:
        return _list_by_counting(work, size, 64)
    return _list_by_marking(work, size, n_levels)


@inlined
def _allowed_cuts(
    problem: Problem, work: _Work, start: int, size: int, n_found: int, n_samples: int
) -> tuple[int, int]:
    """The range of cuts, each after a bin, that leave enough samples on both sides."""
    if problem.min_leaf == 1:
        return 0, n_found - 1
    for i in range(size):
        work.tally[work.node_ranks[u64(i)]] += problem.samples[work.rows[u64(start + i)]]
    first = stop = seen = 0
    for i in range(n_found):
        seen += work.tally[work.found[u64(i)]]
        work.tally[work.found[u64(i)]] = 0
        first += seen < problem.min_leaf
        stop += n_samples - seen >= problem.min_leaf
    return first, stop


@inlined
def _loses(squares: tuple[float, float], on_left: float, on_right: float, to_beat: float) -> bool:
    """Most cuts lose by far more than rounding, which can be seen without a division."""
    return squares[0] * on_right + squares[1] * on_left < (1 - 1e-9) * to_beat * on_left * on_right


@inlined
def _class_merit(problem: Problem, work: _Work, to_beat: float) -> float:
    """Minus the weighted impurity of both sides, rounded as scikit-learn rounds it."""
    left, total, criterion = work.left, work.total, problem.criterion
    on_left, on_right = left[0], total[0] - left[0]
    if len(problem.x_log_x):  # as in _loses, but sparing logarithms
        rough = -problem.x_log_x[u64(on_left)] - problem.x_log_x[u64(on_right)]
        for k in range(1, problem.width):
            rough += (
                problem.x_log_x[u64(left[u64(k)])]
                + problem.x_log_x[u64(total[u64(k)] - left[u64(k)])]
            )
        if rough < to_beat - 1e-9 * total[0]:
            return -np.inf
    left_terms = right_terms = 0.0
    for k in range(1, problem.width):
        left_terms += _class_term(left[u64(k)], on_left, criterion)
        right_terms += _class_term(total[u64(k)] - left[u64(k)], on_right, criterion)
    if criterion == GINI and _loses(
        (left_terms, right_terms), on_left, on_right, to_beat + total[0]
    ):
        return -np.inf
    right_part = on_right * _class_impurity(right_terms, on_right, criterion)
    return -right_part - on_left * _class_impurity(left_terms, on_left, criterion)


@inlined
def _scan(
    problem: Problem, work: _Work, column: int, n_found: int, cuts: tuple[int, int], best: _Cut
) -> _Cut:
    """Try each cut of a column from left to right, emptying the bins on the way."""
    bins, found, first_level = work.bins, work.found, problem.starts[u64(column)]
    weights, sums, on_left, sum_left = work.total[0], work.total[1], 0.0, 0.0
    if problem.criterion != SQUARED_ERROR:
        for k in range(problem.width):
            work.left[u64(k)] = 0.0
    for i in range(n_found):
        at = u64(found[u64(i)]) * u64(problem.width)
        is_allowed = cuts[0] <= i < cuts[1]
        if problem.criterion == SQUARED_ERROR:
            on_left += bins[at]
            sum_left += bins[at + _ONE]
            bins[at] = bins[at + _ONE] = 0.0
            squares = sum_left * sum_left, (sums - sum_left) * (sums - sum_left)
            if _loses(squares, on_left, weights - on_left, best.merit):
                continue
            merit = squares[0] / on_left + squares[1] / (weights - on_left)
        else:
            for k in range(problem.width):
                work.left[u64(k)] += bins[at + u64(k)]
                bins[at + u64(k)] = 0.0
            merit = _class_merit(problem, work, best.merit) if is_allowed else -np.inf
        if is_allowed and merit > best.merit:
            low, high = first_level + found[u64(i)], first_level + found[u64(i + 1)]
            if problem.levels[u64(high)] > problem.levels[u64(low)] + _SAME_VALUE:
                best = _Cut(merit, column, low, high)
    return best


@inlined
def _swap(order: Array, i: int, j: int) -> None:
    order[u64(i)], order[u64(j)] = order[u64(j)], order[u64(i)]


@inlined
def _best_cut(
    problem: Problem, work: _Work, start: int, size: int, n_samples: int, n_known: int
) -> tuple[_Cut, int, int]:
    """Search columns in a Fisher-Yates order; also count the constant and the unsearched."""
    best, order = _Cut(-np.inf, LEAF, 0, 0), work.order
    unsearched, n_old, n_new, n_visited = len(order), 0, 0, 0  # old and new constants drawn
    while unsearched > n_known + n_new:
        if n_visited >= problem.max_features and n_visited > n_old + n_new:
            break
        n_visited += 1
        pick = n_old + _random_below(work, unsearched - n_new - n_old)
        if pick < n_known:
            _swap(order, pick, n_old)
            n_old += 1
            continue
        column = order[u64(pick + n_new)]
        first_level = problem.starts[u64(column)]
        if size == 2 and best.column != LEAF:  # two rows part in only one way, already found
            pair = (
                problem.ranks[u64(column), work.rows[u64(start)]],
                problem.ranks[u64(column), work.rows[u64(start + 1)]],
            )
            lowest, highest = min(pair), max(pair)
        else:
            _fill_bins(problem, work, start, size, column)
            n_levels = problem.starts[u64(column + 1)] - first_level
            n_found = _list_ranks(work, size, n_levels, problem.width)
            cuts = _allowed_cuts(problem, work, start, size, n_found, n_samples)
            best = _scan(problem, work, column, n_found, cuts, best)
            lowest, highest = work.found[0], work.found[u64(n_found - 1)]
        span = problem.levels[u64(first_level + lowest)], problem.levels[u64(first_level + highest)]
        if span[1] <= span[0] + _SAME_VALUE:
            _swap(order, pick + n_new, n_known + n_new)
            n_new += 1
        else:
            unsearched -= 1
            _swap(order, pick + n_new, unsearched)
    for k in range(n_known):  # siblings rely on the known constants keeping their places
        order[u64(k)] = work.constants[u64(k)]
    for k in range(n_known, n_known + n_new):
        work.constants[u64(k)] = order[u64(k)]
    return best, n_known + n_new, unsearched


@inlined
def _partition(
    rows: Array, spare: Array, start: int, stop: int, values: Array, limit: float
) -> int:
    """Move the rows whose value is at most ``limit`` to the front, in order and with no branch."""
    middle, n_right = start, 0
    for i in range(start, stop):
        row = rows[u64(i)]
        rows[u64(middle)] = spare[u64(n_right)] = row
        goes_left = values[row] <= limit
        middle += goes_left
        n_right += not goes_left
    for i in range(n_right):
        rows[u64(middle + i)] = spare[u64(i)]
    return middle


@inlined
def _rounding(problem: Problem, work: _Work, start: int, size: int, n_samples: int) -> float:
    """How far rounding may move a merit at this node."""
    squares = 0.0
    for i in range(size):
        squares += work.node_sum[u64(i)] * problem.outcome[work.rows[u64(start + i)]]
    return float(8 * _PURE * (n_samples + 8) * squares)


@inlined
def _guided(
    problem: Problem, work: _Work, node: int, rows: tuple[int, int], unsearched: int
) -> _Cut:
    """The guide's choice at a node with its merit, which is -inf if it is not allowed."""
    column, left, total = int(problem.guide[node, 0]), work.left, work.total
    if column < 0:
        merit = total[1] ** 2 / total[0]
        if problem.criterion != SQUARED_ERROR:
            merit = -np.inf
        return _Cut(merit, LEAF, 0, 0)
    is_searched = False
    for k in range(unsearched, len(work.order)):
        is_searched |= work.order[k] == column
    for k in range(problem.width):
        left[k] = 0.0
    below, above, n_left, n_right = -1, len(problem.levels), 0, 0
    for i in range(rows[0], rows[1] if is_searched else 0):
        row = work.rows[i]
        level = problem.starts[column] + problem.ranks[column, row]
        if problem.levels[level] <= problem.guide[node, 1]:
            below, n_left = max(below, level), n_left + problem.samples[row]
            left[0] += problem.weight[row]
            left[problem.channel[row]] += problem.weight[row] * problem.outcome[row]
        else:
            above, n_right = min(above, level), n_right + problem.samples[row]
    if min(n_left, n_right) < problem.min_leaf:
        return _Cut(-np.inf, LEAF, 0, 0)
    if problem.criterion == SQUARED_ERROR:
        merit = left[1] ** 2 / left[0] + (total[1] - left[1]) ** 2 / (total[0] - left[0])
    else:
        merit = _class_merit(problem, work, -np.inf)
    return _Cut(merit, column, below, above)


@compiled
def _grow(
    held_problem: Problem, held_work: _Work, pending: Array, nodes: tuple[Array, Array, Array]
) -> int:
    problem, work = borrowed(held_problem), borrowed(held_work)
    split_column, threshold, value = nodes
    n_pending, n_nodes, n_leaves = 1, 0, 0
    rounding = np.zeros(len(pending) + 1)  # of the latest node at each depth, from 1
    while n_pending:
        n_pending -= 1
        start, stop = pending[n_pending, 0], pending[n_pending, 1]
        depth, n_constant = pending[n_pending, 2], pending[n_pending, 3]
        n_samples, impurity = _gather(problem, work, start, stop - start)
        cut = _Cut(-np.inf, LEAF, 0, 0)
        is_mixed, is_guided = impurity > _PURE and stop - start > 1, n_nodes < len(problem.guide)
        if is_guided:
            rounding[depth + 1] = _rounding(problem, work, start, stop - start, n_samples)
            if abs(impurity - _PURE) * work.total[0] <= rounding[depth] + rounding[depth + 1]:
                is_mixed = problem.guide[n_nodes, 2] > _PURE
        if depth < problem.max_depth and n_samples >= problem.min_split and is_mixed:
            cut, n_constant, unsearched = _best_cut(
                problem, work, start, stop - start, n_samples, n_constant
            )
            if is_guided:
                theirs = _guided(problem, work, n_nodes, (start, stop), unsearched)
                if abs(theirs.merit - cut.merit) <= rounding[depth + 1]:
                    cut = theirs
        split_column[n_nodes] = cut.column
        if cut.column == LEAF:
            for k in range(1, problem.width):
                value[n_leaves, k - 1] = work.total[u64(k)] / work.total[0]
            n_leaves += 1
        else:
            low, high = np.float64(problem.levels[cut.below]), np.float64(problem.levels[cut.above])
            threshold[n_nodes] = low / 2 + high / 2
            last_rank = cut.below - problem.starts[cut.column]
            middle = _partition(
                work.rows, work.spare, start, stop, problem.ranks[cut.column], last_rank
            )
            for slot, first, last in ((n_pending, middle, stop), (n_pending + 1, start, middle)):
                pending[slot, 0], pending[slot, 1] = first, last
                pending[slot, 2], pending[slot, 3] = depth + 1, n_constant
            n_pending += 2
        n_nodes += 1
    return n_nodes


def grow(problem: Problem, most_levels: int) -> tuple[Array, Array, Array]:
    """Return each node's column (or LEAF) and threshold, depth first, and each leaf's value."""
    rows = np.flatnonzero(problem.weight > 0).astype(np.uint32)
    spare, channel, ranks, found = np.empty((4, len(rows) + 64), np.uint32)
    weight, sums = np.empty((2, len(rows)))
    work = _Work(
        *(rows, spare, weight, sums, channel, ranks),
        bins=np.zeros(most_levels * problem.width),
        tally=np.zeros(most_levels if problem.min_leaf > 1 else 0, np.int64),
        marks=np.zeros(most_levels // 63 + 4, np.uint64),
        found=found,
        total=np.empty(problem.width),
        left=np.empty(problem.width),
        order=problem.columns.copy(),
        constants=problem.columns.copy(),
        state=np.array([problem.seed]),
    )
    pending = np.empty((min(len(rows), problem.max_depth) + 2, 4), np.int64)
    pending[0] = 0, len(rows), 0, 0  # a node's rows, depth and number of constant columns
    n_leaves = min(len(rows), 2 ** min(problem.max_depth, 40))
    column, threshold = np.empty(2 * n_leaves, np.int32), np.empty(2 * n_leaves)
    value = np.empty((n_leaves, problem.width - 1))
    n_nodes = _grow(problem, work, pending, (column, threshold, value))
    return column[:n_nodes], threshold[:n_nodes], value[: (n_nodes + 1) // 2]


@compiled
def add_predictions(
    split_column: Array, threshold: Array, value: Array, points: Array, out: Array
) -> None:
    """Add a tree's predictions to ``out``; ``points`` has one row per column of the data."""
    n_points = points.shape[1]
    rows, spare = np.empty(n_points, np.uint32), np.empty(n_points + 1, np.uint32)
    for i in range(n_points):
        rows[i] = i
    stops = np.empty(len(value) + 1, np.int64)
    stops[0], n_pending, start, leaf = n_points, 1, 0, 0
    for node in range(len(split_column)):
        stop, column = stops[n_pending - 1], split_column[node]
        if column == LEAF:
            for k in range(value.shape[1]):
                for i in range(start, stop):
                    out[rows[u64(i)], u64(k)] += value[leaf, k]
            start, n_pending, leaf = stop, n_pending - 1, leaf + 1
        else:
            stops[n_pending] = _partition(rows, spare, start, stop, points[column], threshold[node])
            n_pending += 1


@compiled
def by_source_row(positions: Array, rows: Array, n_rows: int) -> tuple[Array, Array]:
    """For each training row: how often its copies in ``rows`` were drawn, and how many of them."""
    weight, samples = np.zeros(n_rows), np.zeros(n_rows, np.int64)
    unseen = np.ones(len(rows), np.uint8)
    for position in positions:
        row = u64(rows[u64(position)])
        weight[row] += 1.0
        samples[row] += unseen[u64(position)]
        unseen[u64(position)] = 0
    return weight, samples
