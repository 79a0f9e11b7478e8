"""Grow scikit-learn's decision tree without sorting.

Each column is ranked once per run. At a node, the rows' weights and outcomes are added into one
bin per rank, which orders them and merges ties in a single pass. A bin holds a weight, then one sum
per channel: the weighted outcome for regression, or the weight of each class.

Columns are visited in the order that scikit-learn draws for the same seed, since that order
decides ties and ``max_features``. Indexes are unsigned, which spares Numba a check on each one.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import uint64 as u64

from dask_stability.jit import compiled, inlined
from dask_stability.plan import Array

SQUARED_ERROR, GINI, ENTROPY = 0, 1, 2
LEAF = -1
_PURE = np.finfo(np.float64).eps
_SAME_VALUE = np.float32(1e-7)  # scikit-learn never cuts between values as close as this
_ONE = np.uint64(1)


@numba.extending.intrinsic
def _lowest_bit(context: Any, word: Any) -> tuple[Any, Callable[..., Any]]:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], context.get_constant(numba.boolean, True))

    return word(word), generate


@inlined
def _next_random(state: int) -> int:
    """A 32-bit xorshift."""
    state ^= (state << 13) & 0xFFFFFFFF
    state ^= state >> 17
    return state ^ (state << 5) & 0xFFFFFFFF


@inlined
def _occupied_bins(
    ranks: Array, size: int, n_levels: int, bins: Array, width: int, marks: Array, found: Array
) -> int:
    """List in ``found``, in rising order, the distinct ranks among a node's rows."""
    count = 0
    if n_levels <= 2 * size + 8:  # most bins are in use: look at each
        for rank in range(n_levels):
            found[u64(count)] = rank
            count += bins[u64(rank * width)] != 0
        return count
    if size <= 16:  # a rank's place is the number of smaller ones
        for i in range(size):
            found[u64(i)] = 0xFFFFFFFF
        for i in range(size):
            place = 0
            for j in range(size):
                place += ranks[u64(j)] < ranks[u64(i)]
            found[u64(place)] = ranks[u64(i)]
        for i in range(size):
            found[u64(count)] = found[u64(i)]
            count += found[u64(i)] != 0xFFFFFFFF
        return count
    # One bit per rank, under one bit per 64 ranks.
    n_upper = (n_levels + 4095) >> 12
    for i in range(size):
        rank = u64(ranks[u64(i)])
        marks[u64(n_upper) + (rank >> u64(6))] |= _ONE << (rank & u64(63))
        marks[rank >> u64(12)] |= _ONE << ((rank >> u64(6)) & u64(63))
    for upper in range(n_upper):
        words = marks[u64(upper)]
        marks[u64(upper)] = 0
        while words:
            word = u64(upper << 6) + _lowest_bit(words)
            words &= words - _ONE
            bits = marks[u64(n_upper) + word]
            marks[u64(n_upper) + word] = 0
            while bits:
                found[u64(count)] = (word << u64(6)) + _lowest_bit(bits)
                bits &= bits - _ONE
                count += 1
    return count


@inlined
def _class_term(count: float, weight: float, criterion: int) -> float:
    if criterion == GINI:
        return count * count
    return -(count / weight) * (np.log(count / weight) / np.log(2.0)) if count > 0 else 0.0


@inlined
def _class_impurity(terms: float, weight: float, criterion: int) -> float:
    return 1.0 - terms / (weight * weight) if criterion == GINI else terms


@inlined
def _class_merit(left: Array, total: Array, width: int, criterion: int) -> float:
    """Minus the weighted impurity of both sides, rounded as scikit-learn rounds it."""
    on_left, on_right = left[0], total[0] - left[0]
    left_terms = right_terms = 0.0
    for k in range(1, width):
        left_terms += _class_term(left[u64(k)], on_left, criterion)
        right_terms += _class_term(total[u64(k)] - left[u64(k)], on_right, criterion)
    right_part = on_right * _class_impurity(right_terms, on_right, criterion)
    return -right_part - on_left * _class_impurity(left_terms, on_left, criterion)


@inlined
def _allowed_cuts(
    found: Array, n_found: int, tally: Array, n_samples: int, min_leaf: int
) -> tuple[int, int]:
    """The range of cuts, each after a bin, that leave enough samples on both sides."""
    first = stop = seen = 0
    for i in range(n_found):
        seen += tally[found[u64(i)]]
        tally[found[u64(i)]] = 0
        first += seen < min_leaf
        stop += n_samples - seen >= min_leaf
    return first, stop


@compiled
def grow(
    ranks: Array,
    levels: Array,
    starts: Array,
    outcome: Array,
    channel: Array,
    weight: Array,
    samples: Array,
    columns: Array,
    criterion: int,
    width: int,
    max_depth: int,
    min_split: int,
    min_leaf: int,
    max_features: int,
    state: int,
) -> tuple[Array, Array, Array]:
    """Return each node's column (or LEAF) and threshold, depth first, and each leaf's value.

    ``ranks[j, i]`` is row i's place among column j's distinct values, which are
    ``levels[starts[j]:starts[j + 1]]``. A row adds ``weight * outcome`` to its ``channel``, and
    counts as ``samples`` towards ``min_split`` and ``min_leaf``.
    """
    rows = np.empty(len(weight) + 1, np.uint32)
    n_rows = 0
    for row in range(len(weight)):
        rows[u64(n_rows)] = row
        n_rows += weight[row] > 0
    most_levels = np.diff(starts).max()
    bins = np.zeros(most_levels * width)
    tally = np.zeros(most_levels if min_leaf > 1 else 0, np.int64)
    marks = np.zeros(most_levels // 63 + 4, np.uint64)
    found, spare = np.empty(n_rows + 17, np.uint32), np.empty(n_rows + 1, np.uint32)
    node_ranks, node_channel = np.empty(n_rows, np.uint32), np.empty(n_rows, np.uint32)
    node_weight, node_sum = np.empty(n_rows), np.empty(n_rows)
    total, left = np.empty(width), np.empty(width)

    most_leaves = min(n_rows, 1 << min(max_depth, 40))
    split_column, threshold = np.empty(2 * most_leaves, np.int32), np.zeros(2 * most_leaves)
    value = np.empty((most_leaves, width - 1))
    n_nodes = n_leaves = 0

    # ``order`` starts with the columns known to be constant, and ends with those already searched.
    order, constants = columns.copy(), columns.copy()
    pending = np.empty((min(n_rows, max_depth) + 2, 4), np.int64)
    pending[0] = 0, n_rows, 0, 0
    n_pending = 1
    while n_pending:
        n_pending -= 1
        start, stop = pending[n_pending, 0], pending[n_pending, 1]
        depth, n_known = pending[n_pending, 2], pending[n_pending, 3]
        size = stop - start

        for k in range(width):
            total[u64(k)] = 0.0
        n_samples, weights, sums, squares = 0, 0.0, 0.0, 0.0
        for i in range(size):
            row = rows[u64(start + i)]
            weighted = weight[row] * outcome[row]
            node_weight[u64(i)], node_sum[u64(i)] = weight[row], weighted
            n_samples += samples[row]
            weights += weight[row]
            sums += weighted
            squares += weighted * outcome[row]
            if criterion != SQUARED_ERROR:
                node_channel[u64(i)] = channel[row]
                total[channel[row]] += weighted
        total[0] = weights
        if criterion == SQUARED_ERROR:
            total[1] = sums
            impurity = squares / weights - (sums / weights) ** 2
        else:
            terms = 0.0
            for k in range(1, width):
                terms += _class_term(total[u64(k)], weights, criterion)
            impurity = _class_impurity(terms, weights, criterion)

        best_merit, best_column, below, above = -np.inf, LEAF, 0, 0
        n_constant = n_known
        if depth < max_depth and n_samples >= min_split and size > 1 and impurity > _PURE:
            unsearched, n_drawn_known, n_visited = len(order), 0, 0
            while unsearched > n_constant:
                n_new = n_constant - n_known
                if n_visited >= max_features and n_visited > n_new + n_drawn_known:
                    break
                n_visited += 1
                state = _next_random(state)
                span = np.uint32(unsearched - n_new - n_drawn_known)
                pick = n_drawn_known + np.int64(np.uint32(state & 0x7FFFFFFF) % span)
                if pick < n_known:
                    order[pick], order[n_drawn_known] = order[n_drawn_known], order[pick]
                    n_drawn_known += 1
                    continue
                pick += n_new
                column = order[pick]
                first_level, n_levels = starts[column], starts[column + 1] - starts[column]

                for i in range(size):
                    rank = ranks[u64(column), rows[u64(start + i)]]
                    node_ranks[u64(i)] = rank
                    if criterion == SQUARED_ERROR:
                        bins[u64(rank) << _ONE] += node_weight[u64(i)]
                        bins[(u64(rank) << _ONE) + _ONE] += node_sum[u64(i)]
                    else:
                        bins[u64(rank) * u64(width)] += node_weight[u64(i)]
                        bins[u64(rank) * u64(width) + node_channel[u64(i)]] += node_weight[u64(i)]
                n_found = _occupied_bins(node_ranks, size, n_levels, bins, width, marks, found)
                first_cut, stop_cut = 0, n_found - 1
                if min_leaf > 1:
                    for i in range(size):
                        tally[node_ranks[u64(i)]] += samples[rows[u64(start + i)]]
                    first_cut, stop_cut = _allowed_cuts(found, n_found, tally, n_samples, min_leaf)

                on_left = sum_left = 0.0
                if criterion != SQUARED_ERROR:
                    for k in range(width):
                        left[u64(k)] = 0.0
                for i in range(n_found):
                    at = u64(found[u64(i)]) * u64(width)
                    if criterion == SQUARED_ERROR:
                        on_left += bins[at]
                        sum_left += bins[at + _ONE]
                        bins[at] = bins[at + _ONE] = 0.0
                        merit = sum_left**2 / on_left + (sums - sum_left) ** 2 / (weights - on_left)
                    else:
                        for k in range(width):
                            left[u64(k)] += bins[at + u64(k)]
                            bins[at + u64(k)] = 0.0
                        merit = _class_merit(left, total, width, criterion)
                    if first_cut <= i < stop_cut and merit > best_merit:
                        low, high = first_level + found[u64(i)], first_level + found[u64(i + 1)]
                        if levels[u64(high)] > levels[u64(low)] + _SAME_VALUE:
                            best_merit, best_column, below, above = merit, column, low, high

                lowest = levels[u64(first_level + found[0])]
                if levels[u64(first_level + found[u64(n_found - 1)])] <= lowest + _SAME_VALUE:
                    order[pick], order[n_constant] = order[n_constant], order[pick]
                    n_constant += 1
                else:
                    unsearched -= 1
                    order[pick], order[unsearched] = order[unsearched], order[pick]
            # Siblings rely on the known constants keeping their places.
            for k in range(n_known):
                order[u64(k)] = constants[u64(k)]
            for k in range(n_known, n_constant):
                constants[u64(k)] = order[u64(k)]

        split_column[n_nodes] = best_column
        if best_column == LEAF:
            for k in range(1, width):
                value[n_leaves, k - 1] = total[u64(k)] / weights
            n_leaves += 1
        else:
            threshold[n_nodes] = np.float64(levels[below]) / 2 + np.float64(levels[above]) / 2
            last_rank = below - starts[best_column]
            middle = _partition(rows, start, stop, ranks, best_column, last_rank, spare)
            pending[n_pending] = middle, stop, depth + 1, n_constant
            pending[n_pending + 1] = start, middle, depth + 1, n_constant
            n_pending += 2
        n_nodes += 1
    return split_column[:n_nodes], threshold[:n_nodes], value[:n_leaves]


@inlined
def _partition(
    rows: Array, start: int, stop: int, table: Array, column: int, limit: float, spare: Array
) -> int:
    """Move the rows whose value is at most ``limit`` to the front, in order and with no branch."""
    middle, n_right = start, 0
    for i in range(start, stop):
        row = rows[u64(i)]
        rows[u64(middle)] = spare[u64(n_right)] = row
        goes_left = table[u64(column), row] <= limit
        middle += goes_left
        n_right += not goes_left
    for i in range(n_right):
        rows[u64(middle + i)] = spare[u64(i)]
    return middle


@compiled
def add_predictions(
    split_column: Array, threshold: Array, value: Array, points: Array, out: Array
) -> None:
    """Add a tree's predictions to ``out``; ``points`` has one row per column of the data."""
    n_points = points.shape[1]
    rows, spare = np.arange(n_points).astype(np.uint32), np.empty(n_points + 1, np.uint32)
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
            stops[n_pending] = _partition(rows, start, stop, points, column, threshold[node], spare)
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
