"""The rows nearest to each of some points, found exactly.

A k-d tree is searched for a packet of nearby points at once, one to each SIMD lane. Where boxes
prune nothing, as with many independent columns, that is still a fast brute force. A distance has
the same bits whatever else is searched with it.
"""

from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import binding

from dask_stability.jit import CACHE_LINE, compiled, inlined
from dask_stability.jit.lanes import is_any, loader, magnitude, multiply_add, spreader, store, where
from dask_stability.study.plan import Array

_PROCESSOR = vars(numba.config)["CPU_FEATURES"] or binding.get_host_cpu_features().flatten()
#: Points in a packet. More would not leave four running sums in registers. It affects only speed.
_WIDTH = 16 if "+avx512f" in _PROCESSOR else 8
_load, _spread = loader(_WIDTH), spreader(_WIDTH)
_LEAF_SIZE = 32  # rows; testing a box costs as much as measuring several
#: A split must part this many rows from the rest, or each of many categories makes a level.
_LEAST_SIDE = 8
_SAMPLED = 256  # rows that choose a node's split, which affects only speed


class NeighbourLists(NamedTuple):
    """Each point's nearest rows, by distance and then by row. No other is nearer than the last.

    If there are too few rows, infinite distances follow.
    """

    rows: Array
    distances: Array  # Euclidean ones are squared


class _KdTree(NamedTuple):
    rows: Array  # in the order of the leaves
    starts: Array  # per node: its share of ``rows``
    ends: Array
    children: Array  # the left one, which the right one follows; 0 for a leaf
    columns: Array
    cuts: Array


def nearest(
    matrix: Array, *, rows: Array, points: Array, depth: int, is_squared: bool
) -> NeighbourLists:
    """List ``depth`` of the ``rows`` for each of the ``points``. Both are rows of ``matrix``."""
    leaf_size = max(_LEAF_SIZE, _WIDTH * len(rows) // len(points))  # few points repay few splits
    tree = _KdTree(*_grow(matrix, rows.astype(np.int64), leaf_size))
    values = matrix.take(tree.rows, axis=0)
    homes = _homes(tree, matrix, points)
    order = np.argsort(tree.starts[homes])
    shape = len(points), depth
    found = NeighbourLists(np.empty(shape, np.int32), np.empty(shape))
    _search(tree, values, *_boxes(tree, values), matrix, points, homes, order, is_squared, found)
    return found


@inlined
def _split(matrix: Array, rows: Array, start: int, end: int, room: Array) -> tuple[int, float]:
    """The column that best parts a node's rows at its mean, and that mean; or infinity.

    Empty space at the cut counts, as well as variance. With one-hot columns that saves two thirds
    of the search.
    """
    n_columns, step = matrix.shape[1], 1 + (end - start) // _SAMPLED
    n_seen = len(range(start, end, step))
    means, scatters, n_below, below, above = room[0], room[1], room[2], room[3], room[4]
    for j in range(n_columns):
        means[j] = scatters[j] = n_below[j] = 0.0
        below[j], above[j] = -np.inf, np.inf
    for place in range(start, end, step):
        row = rows[place]
        for j in range(n_columns):
            means[j] += matrix[row, j]
    for j in range(n_columns):
        means[j] /= n_seen
    for place in range(start, end, step):
        row = rows[place]
        for j in range(n_columns):
            offset = matrix[row, j] - means[j]
            scatters[j] += offset * offset
            n_below[j] += offset < 0
            below[j] = max(below[j], offset if offset < 0 else -np.inf)
            above[j] = min(above[j], np.inf if offset < 0 else offset)
    column, most = 0, 0.0
    for j in range(n_columns):
        merit = scatters[j] / n_seen + (above[j] - below[j]) ** 2
        if merit > most and min(n_below[j], n_seen - n_below[j]) >= _LEAST_SIDE:
            column, most = j, merit
    return column, means[column] if most else np.inf


@compiled
def _grow(matrix: Array, rows: Array, leaf_size: int) -> tuple[Array, ...]:
    """Split at means, which unlike medians fall between a one-hot column's two values."""
    size = 2 * len(rows)
    starts, ends = np.empty(size, np.int64), np.empty(size, np.int64)
    children, columns = np.empty(size, np.int64), np.empty(size, np.int64)
    cuts, room = np.empty(size), np.empty((5, matrix.shape[1]))
    starts[0], ends[0] = 0, len(rows)
    node, n = 0, 1
    while node < n:
        start, end = starts[node], ends[node]
        children[node] = 0
        if end - start > leaf_size:
            column, cut = _split(matrix, rows, start, end, room)
            middle = start
            for place in range(start, end):
                row = rows[place]
                rows[place], rows[middle] = rows[middle], row
                middle += matrix[row, column] < cut
            if not start < middle < end:  # no column parts them
                middle = (start + end) // 2
            children[node], columns[node], cuts[node] = n, column, cut
            starts[n], ends[n], starts[n + 1], ends[n + 1] = start, middle, middle, end
            n += 2
        node += 1
    return rows, starts[:n], ends[:n], children[:n], columns[:n], cuts[:n]


@compiled
def _boxes(tree: _KdTree, values: Array) -> tuple[Array, Array]:
    """The least and the greatest value of each column in each node."""
    n_nodes, n_columns = len(tree.starts), values.shape[1]
    lows, highs = np.empty((n_nodes, n_columns)), np.empty((n_nodes, n_columns))
    for node in range(n_nodes - 1, -1, -1):
        left = tree.children[node]
        if left:
            for j in range(n_columns):
                lows[node, j] = min(lows[left, j], lows[left + 1, j])
                highs[node, j] = max(highs[left, j], highs[left + 1, j])
            continue
        for j in range(n_columns):
            lows[node, j], highs[node, j] = np.inf, -np.inf
        for place in range(tree.starts[node], tree.ends[node]):
            for j in range(n_columns):
                lows[node, j] = min(lows[node, j], values[place, j])
                highs[node, j] = max(highs[node, j], values[place, j])
    return lows, highs


@compiled
def _homes(tree: _KdTree, matrix: Array, points: Array) -> Array:
    """The leaf that each point falls in."""
    homes = np.empty(len(points), np.int64)
    for i in range(len(points)):
        node = 0
        while tree.children[node]:
            is_right = matrix[points[i], tree.columns[node]] >= tree.cuts[node]
            node = tree.children[node] + is_right
        homes[i] = node
    return homes


@inlined
def _plus(total: Any, difference: Any, is_squared: bool) -> Any:
    return (
        multiply_add(difference, difference, total) if is_squared else total + magnitude(difference)
    )


@inlined
def _to_box(packet: Array, lows: Array, highs: Array, node: int, is_squared: bool) -> Any:
    """The distance to a node's box. It is summed like a row's, so rounding keeps it a bound."""
    total = _spread(0.0)
    for j in range(len(packet)):
        own, low, high = _load(packet, j * _WIDTH), _spread(lows[node, j]), _spread(highs[node, j])
        closest = where(own < low, low, own)
        closest = where(high < closest, high, closest)
        total = _plus(total, own - closest, is_squared)
    return total


@inlined
def _insert(best: Array, whose: Array, distance: Any, row: int) -> None:
    """Put a row in its place in each lane's list, if it has one there."""
    at, label = (len(best) - 1) * _WIDTH, _spread(float(row))
    here = _load(best, at)
    while is_any(distance < here):
        kept = where(distance < here, distance, here)
        kept_label = where(distance < here, label, _load(whose, at))
        here = _load(best, at - _WIDTH)
        store(best, at, where(distance < here, here, kept))
        store(whose, at, where(distance < here, _load(whose, at - _WIDTH), kept_label))
        at -= _WIDTH


@compiled
def _scan(
    packet: Array,
    values: Array,
    rows: Array,
    start: int,
    end: int,
    best: Array,
    whose: Array,
    is_squared: bool,
) -> None:
    """Measure a leaf's rows four at a time, as one sum alone would wait on its own last step."""
    for first in range(start, end, 4):
        second = min(first + 1, end - 1)
        third = min(first + 2, end - 1)
        fourth = min(first + 3, end - 1)
        a = b = c = d = _spread(0.0)
        for j in range(len(packet)):
            own = _load(packet, j * _WIDTH)
            a = _plus(a, own - _spread(values[first, j]), is_squared)
            b = _plus(b, own - _spread(values[second, j]), is_squared)
            c = _plus(c, own - _spread(values[third, j]), is_squared)
            d = _plus(d, own - _spread(values[fourth, j]), is_squared)
        _insert(best, whose, a, rows[first])
        if first + 1 < end:
            _insert(best, whose, b, rows[second])
        if first + 2 < end:
            _insert(best, whose, c, rows[third])
        if first + 3 < end:
            _insert(best, whose, d, rows[fourth])


@inlined
def _write(best: Array, whose: Array, lane: int, found: NeighbourLists, i: int) -> None:
    """Copy out a lane's list. Tied rows are sorted, so sums over them never depend on the tree."""
    for rank in range(len(best) - 1):
        distance, row = best[rank + 1, lane], int(whose[rank + 1, lane])
        found.distances[i, rank] = distance
        place = rank
        while place and best[place, lane] == distance and found.rows[i, place - 1] > row:
            found.rows[i, place] = found.rows[i, place - 1]
            place -= 1
        found.rows[i, place] = row


@inlined
def _packed(n_rows: int) -> Array:
    """An empty array with a column for each lane. This is `jit.aligned` for compiled code."""
    room = np.empty(n_rows * _WIDTH + CACHE_LINE // 8)
    start = -np.int64(room.ctypes.data) % CACHE_LINE // 8
    return room[start : start + n_rows * _WIDTH].reshape((n_rows, _WIDTH))


@compiled
def _search(
    tree: _KdTree,
    values: Array,
    lows: Array,
    highs: Array,
    matrix: Array,
    points: Array,
    homes: Array,
    order: Array,
    is_squared: bool,
    found: NeighbourLists,
) -> None:
    depth, n_nodes = found.rows.shape[1], len(tree.starts)
    # The lists have an entry before the first, which no distance is less than.
    packet, best, whose = _packed(matrix.shape[1]), _packed(depth + 1), _packed(depth + 1)
    stack, last_visitor = np.empty(n_nodes + _WIDTH, np.int64), np.empty(n_nodes, np.int64)
    for node in range(n_nodes):
        last_visitor[node] = -1
    for first in range(0, len(order), _WIDTH):
        size = min(_WIDTH, len(order) - first)
        for place in range(depth + 1):
            store(best, place * _WIDTH, _spread(np.inf if place else -1.0))
            store(whose, place * _WIDTH, _spread(0.0))
        stack[0] = 0
        for lane in range(_WIDTH):
            i = order[first + min(lane, size - 1)]
            stack[1 + lane] = homes[i]  # these come before the root, so that it prunes well
            for j in range(len(packet)):
                packet[j, lane] = matrix[points[i], j]
        height = 1 + size
        while height:
            height -= 1
            node = stack[height]
            if last_visitor[node] == first:
                continue
            last_visitor[node] = first
            to_box = _to_box(packet, lows, highs, node, is_squared)
            if not is_any(to_box < _load(best, depth * _WIDTH)):
                continue
            left = tree.children[node]
            if left:
                is_right = packet[tree.columns[node], size // 2] >= tree.cuts[node]
                stack[height], stack[height + 1] = left + 1 - is_right, left + is_right
                height += 2
            else:
                start, end = tree.starts[node], tree.ends[node]
                _scan(packet, values, tree.rows, start, end, best, whose, is_squared)
        for lane in range(size):
            _write(best, whose, lane, found, order[first + lane])
