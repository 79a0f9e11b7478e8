"""Grow a tree, and find the leaves of other rows.

Nodes and columns are visited in the order that scikit-learn draws for the same seed, since that
order decides ties and ``max_features``.
"""

from typing import NamedTuple

import numpy as np

from dask_stability.kernels.cart import cuts, lanes, layout
from dask_stability.kernels.cart.compiling import Pointer, either, inlined, moved
from dask_stability.kernels.cart.lanes import WIDTH, filled, load, store, where
from dask_stability.kernels.cart.layout import GINI, LEAF, SQUARED_ERROR, Nodes, Problem, Work

#: The threshold between every value and the gaps, whose level is inf.
ABOVE_ALL = 1e300
#: The fields of a pending node. Only a right child has a parent to tell where it is.
_START, _STOP, _DEPTH, _N_CONSTANT, _PARENT, N_PENDING = range(6)


class _Search(NamedTuple):
    merit: float
    column: int
    rank: int  # rows up to this go left
    gaps_left: bool
    n_constant: int  # columns now known to be so
    n_unsearched: int
    state: int  # of the random stream


@inlined
def _xorshift(state: int) -> int:
    state ^= (state << 13) & 0xFFFFFFFF
    state ^= state >> 17
    return state ^ ((state << 5) & 0xFFFFFFFF)


@inlined
def _gather(problem: Problem, work: Work, start: int, size: int) -> tuple[float, float]:
    """Copy a node's rows into the work arrays and total them; return its weight and impurity."""
    rows, stride = moved(work.rows, start), problem.stride
    weights = sums = squares = n_samples = filled(0.0)
    for i in range(0, size, WIDTH):
        is_real = lanes.numbered() < size - i
        weight = where(is_real, lanes.take(work.weight, rows, i), 0.0)
        samples = where(is_real, lanes.take(work.samples, rows, i), 0.0)
        outcome = lanes.take(work.outcome, rows, i)
        store(work.node_rows, i, where(is_real, load(rows, i), rows[0]))
        store(work.node_sums, problem.width * stride + i, samples)
        n_samples += samples
        if problem.criterion == SQUARED_ERROR:
            store(work.node_sums, i, weight)
            store(work.node_sums, stride + i, weight * outcome)
            weights += weight
            sums += weight * outcome
            squares += weight * outcome * outcome
        else:
            store(work.node_weight, i, weight)
            store(work.node_outcome, i, outcome)
    work.total[problem.width] = lanes.total(n_samples)
    if problem.criterion == SQUARED_ERROR:
        work.total[0], work.total[1] = lanes.total(weights), lanes.total(sums)
        mean = work.total[1] / work.total[0]
        return work.total[0], lanes.total(squares) / work.total[0] - mean * mean
    in_all = terms = 0.0
    for k in range(problem.width):
        of_class = filled(0.0)
        for i in range(0, size, WIDTH):
            part = where(load(work.node_outcome, i) == k, load(work.node_weight, i), 0.0)
            store(work.node_sums, k * stride + i, part)
            of_class += part
        work.total[k] = lanes.total(of_class)
        in_all += work.total[k]
        terms += work.total[k] * work.total[k]
    if problem.criterion == GINI:
        return in_all, 1.0 - terms / (in_all * in_all)
    entropy = 0.0
    for k in range(problem.width):
        entropy += cuts.entropy_term(work.total[k], in_all)
    return in_all, entropy


@inlined
def _search(
    problem: Problem, work: Work, size: int, weight: float, n_known: int, state: int
) -> _Search:
    """Search columns in a Fisher-Yates order that sets the constant ones aside."""
    best, best_column, best_rank, best_side = -np.inf, LEAF, 0, False
    order, unsearched = work.order, problem.n_columns
    n_old = n_new = n_visited = 0  # old and new constants drawn, and all columns
    while unsearched > n_known + n_new:
        if n_visited >= problem.max_features and n_visited > n_old + n_new:
            break
        n_visited, state = n_visited + 1, _xorshift(state)
        choices = np.uint32(unsearched - n_new - n_old)
        pick = n_old + np.int64(np.uint32(np.uint32(state & 0x7FFFFFFF) % choices))
        if pick < n_known:
            order[pick], order[n_old] = order[n_old], order[pick]
            n_old += 1
            continue
        column = np.int64(order[pick + n_new])
        span = cuts.gather_ranks(problem, work, column, size)
        if not cuts.are_apart(moved(problem.levels, problem.starts[column]), span[0], span[1]):
            order[pick + n_new], order[n_known + n_new] = order[n_known + n_new], column
            n_new += 1
            continue
        unsearched -= 1
        order[pick + n_new], order[unsearched] = order[unsearched], column
        if size == 2 and best_column != LEAF:  # two rows part in only one way
            continue
        merit, rank, gaps_left = cuts.best_cut(problem, work, column, size, span, weight, best)
        best_column = either(merit > best, column, best_column)
        best_rank = either(merit > best, rank, best_rank)
        best_side = either(merit > best, gaps_left, best_side)
        best = merit
    for k in range(n_known):  # siblings rely on the known constants keeping their places
        order[k] = work.constants[k]
    for k in range(n_known, n_known + n_new):
        work.constants[k] = order[k]
    return _Search(best, best_column, best_rank, best_side, n_known + n_new, unsearched, state)


@inlined
def _their_cut(problem: Problem, work: Work, guide: Pointer, own: _Search) -> tuple[int, int, bool]:
    """The guide's cut, or a leaf if its column was not searched."""
    column, is_searched = int(guide[layout.THEIR_COLUMN]), False
    for k in range(own.n_unsearched, problem.n_columns):
        is_searched |= work.order[k] == column
    if not is_searched:
        return LEAF, 0, False
    levels = moved(problem.levels, problem.starts[column])
    low, high = -1, problem.starts[column + 1] - problem.starts[column] - 1
    while high - low > 1:
        middle = (low + high) >> 1
        if levels[middle] <= guide[layout.THEIR_THRESHOLD]:
            low = middle
        else:
            high = middle
    return column, low, guide[layout.THEIR_GAPS_LEFT] != 0


@inlined
def _split(
    problem: Problem, work: Work, start: int, size: int, cut: tuple[int, int, bool]
) -> tuple[int, float, bool]:
    """Move the left rows to the front; return their number, the threshold and if any has a gap."""
    column, rank, gaps_left = cut
    levels = moved(problem.levels, problem.starts[column])
    gap = problem.starts[column + 1] - problem.starts[column] - 1
    highest = cuts.gather_ranks(problem, work, column, size)[1]
    below, above = cuts.neighbours(work.node_ranks, size, rank)
    if below < 0 or above == cuts.NO_RANK or (gaps_left and above == gap):
        return 0, 0.0, False  # only a guide for other data could ask for this
    rows, also_left, n_left = moved(work.rows, start), gap if gaps_left else -1, 0
    for i in range(size):
        rows[n_left] = work.spare[i - n_left] = work.node_rows[i]
        n_left += (work.node_ranks[i] <= rank) | (work.node_ranks[i] == also_left)
    for i in range(0, size - n_left, WIDTH):
        is_real = lanes.numbered() < size - n_left - i
        store(rows, n_left + i, where(is_real, load(work.spare, i), load(rows, n_left + i)))
    threshold = np.float64(levels[below]) / 2 + np.float64(levels[above]) / 2
    return n_left, ABOVE_ALL if above == gap else threshold, highest == gap


@inlined
def _push(task: Pointer, start: int, stop: int, depth: int, n_constant: int, parent: int) -> None:
    task[_START], task[_STOP], task[_DEPTH] = start, stop, depth
    task[_N_CONSTANT], task[_PARENT] = n_constant, parent


@inlined
def list_bag(problem: Problem, work: Work) -> int:
    """Put the rows that have weight in ``rows``, and count them."""
    count = 0
    for row in range(problem.n_rows):
        work.rows[count] = row
        count += work.weight[row] > 0
    return count


@inlined
def grow(problem: Problem, work: Work, nodes: Nodes, state: int) -> int:
    """Grow a tree on the rows that have weight, and the columns in ``order``; count its nodes.

    Those rows get their ``leaf``. With a guide, its choices are taken and ours only recorded.
    """
    n_in_bag = list_bag(problem, work)
    _push(work.pending, 0, n_in_bag, 0, 0, LEAF)
    n_pending, node, follows_no_gaps = min(n_in_bag, 1), 0, False
    while n_pending:
        n_pending -= 1
        task = moved(work.pending, n_pending * N_PENDING)
        start, size, depth = task[_START], task[_STOP] - task[_START], task[_DEPTH]
        weight, impurity = _gather(problem, work, start, size)
        nodes.samples[node] = n_samples = work.total[problem.width]
        if task[_PARENT] != LEAF:
            nodes.right[task[_PARENT]] = node
        elif follows_no_gaps:  # where training saw none, gaps go the way of most samples
            nodes.gaps_left[node - 1] = 2 * n_samples > nodes.samples[node - 1]

        is_guided, guide = node < nodes.n_guiding, moved(nodes.guide, node * layout.N_GUIDING)
        is_mixed = impurity > layout.PURE and size > 1
        if is_guided:
            is_mixed = guide[layout.THEIR_IMPURITY] > layout.PURE
        own = _Search(-np.inf, LEAF, 0, False, 0, problem.n_columns, state)
        if is_mixed and depth < problem.max_depth and n_samples >= problem.min_split:
            own = _search(problem, work, size, weight, task[_N_CONSTANT], state)
        state, cut = own.state, (own.column, own.rank, own.gaps_left)
        if is_guided:
            cut, record = _their_cut(problem, work, guide, own), node * layout.N_RECORDED
            nodes.record[record + layout.WEIGHT] = weight
            nodes.record[record + layout.IMPURITY] = impurity
            nodes.record[record + layout.OWN_MERIT] = own.merit
            nodes.record[record + layout.OWN_COLUMN] = own.column

        n_left = 0
        if cut[0] != LEAF:
            n_left, nodes.threshold[node], has_gaps = _split(problem, work, start, size, cut)
            nodes.gaps_left[node], follows_no_gaps = cut[2], not has_gaps
        if n_left:
            nodes.column[node], middle = cut[0], start + n_left
            _push(task, middle, start + size, depth + 1, own.n_constant, node)
            _push(moved(task, N_PENDING), start, middle, depth + 1, own.n_constant, LEAF)
            n_pending += 2
        else:
            nodes.column[node] = LEAF
            for i in range(0, size, WIDTH):
                for lane in range(WIDTH):
                    work.leaf[work.node_rows[i + lane]] = node
        if problem.criterion == SQUARED_ERROR:
            nodes.value[node] = work.total[1] / weight
        elif not n_left:
            for k in range(problem.width):
                nodes.value[node * problem.width + k] = work.total[k] / weight
        node += 1
    return node


@inlined
def find_leaves(problem: Problem, work: Work, nodes: Nodes, wanted: Pointer, n_wanted: int) -> None:
    """Give a ``leaf`` to the wanted rows that are out of the bag.

    All go down one level at a time, so that no step waits for the one before it.
    """
    rows, places, n_moving = work.rows, work.spare, 0
    for i in range(n_wanted):
        rows[n_moving], places[n_moving] = wanted[i], 0
        n_moving += work.weight[wanted[i]] == 0
    if nodes.column[0] == LEAF:
        for i in range(n_moving):
            work.leaf[rows[i]] = 0
        return
    while n_moving:
        n_before, n_moving = n_moving, 0
        for i in range(n_before):
            row, node = rows[i], places[i]
            column = nodes.column[node]
            rank = problem.ranks[column * problem.n_all + row]
            value = problem.levels[problem.starts[column] + rank]
            is_left_gap = (value == np.inf) & (nodes.gaps_left[node] != 0)
            is_left = (value <= nodes.threshold[node]) | is_left_gap
            child = either(is_left, node + 1, nodes.right[node])
            rows[n_moving], places[n_moving], work.leaf[row] = row, child, child
            n_moving += nodes.column[child] != LEAF
