"""Grow a tree, with columns drawn at each node as in Breiman (2001), Random forests.

Nodes and columns are visited in the order that scikit-learn draws for the same seed, since that
order decides ties and ``max_features``.
"""

from typing import NamedTuple

import numpy as np

from dask_stability.jit import Pointer, counting, inlined, lanes, moved
from dask_stability.jit.lanes import WIDTH, filled, load, store, where
from dask_stability.kernels import streams
from dask_stability.kernels.trees import cuts, layout
from dask_stability.kernels.trees.layout import (
    GINI,
    LEAF,
    SQUARED_ERROR,
    Nodes,
    TreeProblem,
    TreeWork,
)


class _Node(NamedTuple):
    start: int  # of its run of ``rows``
    size: int
    first_other: int  # of its run of ``others``
    n_others: int
    depth: int
    n_constant: int  # the columns known to be constant


N_PENDING = len(_Node._fields)


class _Cut(NamedTuple):
    column: int
    rank: int  # rows up to this go left
    missing_left: bool


class _Sides(NamedTuple):
    n_left: int
    below: int  # the ranks next to the cut
    above: int
    has_missing: bool


class _Search(NamedTuple):
    merit: float
    cut: _Cut
    n_constant: int  # the columns now known to be constant
    n_unsearched: int
    state: int  # of the random stream


@inlined
def _gather_samples(problem: TreeProblem, work: TreeWork, rows: Pointer, size: int) -> float:
    """Fill the channel of the samples, and return their number."""
    total = filled(0.0)
    for i in counting(size, WIDTH):
        samples = where(lanes.numbered() < size - i, lanes.take(work.samples, rows, i), 0.0)
        store(work.node_sums, problem.width * problem.stride + i, samples)
        total += samples
    return float(lanes.total(total))


@inlined
def _gather_numbers(
    problem: TreeProblem, work: TreeWork, rows: Pointer, size: int
) -> tuple[float, float]:
    """Copy a node's rows into the work arrays and total them; return its weight and impurity."""
    weights = sums = squares = filled(0.0)
    for i in counting(size, WIDTH):
        is_real = lanes.numbered() < size - i
        weight = where(is_real, lanes.take(work.weight, rows, i), 0.0)
        outcome = lanes.take(work.outcome, rows, i)
        store(work.node_rows, i, where(is_real, load(rows, i), rows[0]))
        store(work.node_sums, i, weight)
        store(work.node_sums, problem.stride + i, weight * outcome)
        weights += weight
        sums += weight * outcome
        squares += weight * outcome * outcome
    work.total[0], work.total[1] = lanes.total(weights), lanes.total(sums)
    mean = work.total[1] / work.total[0]
    return work.total[0], lanes.total(squares) / work.total[0] - mean * mean


@inlined
def _gather_classes(
    problem: TreeProblem, work: TreeWork, rows: Pointer, size: int
) -> tuple[float, float]:
    """As ``_gather_numbers``. The first two classes are totalled on the way."""
    stride, first, second = problem.stride, filled(0.0), filled(0.0)
    for i in counting(size, WIDTH):
        is_real = lanes.numbered() < size - i
        weight = where(is_real, lanes.take(work.weight, rows, i), 0.0)
        label = lanes.take(work.label, rows, i)
        store(work.node_rows, i, where(is_real, load(rows, i), rows[0]))
        store(work.node_weight, i, weight)
        store(work.node_channels, i, label * stride)
        of_first, of_second = where(label == 0, weight, 0.0), where(label == 1, weight, 0.0)
        store(work.node_sums, i, of_first)
        store(work.node_sums, stride + i, of_second)
        first, second = first + of_first, second + of_second
    work.total[0], work.total[1] = lanes.total(first), lanes.total(second)
    in_all = work.total[0] + work.total[1]
    squares = work.total[0] * work.total[0] + work.total[1] * work.total[1]
    for k in range(2, problem.width):
        of_class = filled(0.0)
        for i in counting(size, WIDTH):
            part = where(load(work.node_channels, i) == k * stride, load(work.node_weight, i), 0.0)
            store(work.node_sums, k * stride + i, part)
            of_class += part
        work.total[k] = lanes.total(of_class)
        in_all += work.total[k]
        squares += work.total[k] * work.total[k]
    if squares == in_all * in_all:  # the commonest case needs no slow division
        return in_all, 0.0
    if problem.criterion == GINI:
        return in_all, 1.0 - squares / (in_all * in_all)
    entropy = 0.0
    for k in range(problem.width):
        entropy += cuts.entropy_term(work.total[k], in_all)
    return in_all, entropy


@inlined
def _search_once(
    problem: TreeProblem,
    work: TreeWork,
    node: tuple[int, float],
    n_known: int,
    state: int,
    is_careful: bool,
) -> _Search:
    """The best cut among the columns that are drawn for a node.

    They come from an urn, which holds a blank for each column that is known to be constant, and
    the columns ``order[first:stop]``. A drawn column leaves that stretch at the front if it is
    constant, and at the back if it varies: Durstenfeld's shuffle (1964), towards both ends. There
    are ``max_features`` draws, and more if no column has yet varied.
    """
    order, size, last = work.order, node[0], problem.n_columns - 1
    n_blanks, first, stop = n_known, n_known, problem.n_columns
    best, n_draws = cuts.Best(filled(-np.inf), filled(0), filled(0)), 0
    while first < stop and (n_draws < problem.max_features or stop > last):
        state, n_draws = streams.next_state(state), n_draws + 1
        ticket = np.int64(streams.below(state, n_blanks + stop - first))
        if ticket < n_blanks:
            n_blanks -= 1
            continue
        place = first + ticket - n_blanks
        column = int(np.int64(order[place]))
        span = lowest, highest = cuts.gather_ranks(problem, work, column, size)
        if cuts.are_apart(problem, column, lowest, highest):
            stop -= 1
            order[place], order[stop] = order[stop], column
            turn = 2 * (last - stop)
            if size > 2 or turn == 0:  # every column parts two rows alike, and the first wins
                best = cuts.search_column(problem, work, column, node, span, turn, is_careful, best)
        else:
            order[place], order[first] = order[first], column
            first += 1
    merit, turn, rank = cuts.overall(best)
    winner = int(np.int64(order[last - (turn >> 1)])) if merit > -np.inf else LEAF
    return _Search(merit, _Cut(winner, rank, turn & 1 == 1), first, stop, state)


@inlined
def _search(
    problem: TreeProblem, work: TreeWork, node: tuple[int, float], n_known: int, state: int
) -> _Search:
    """A node's best cut. Values too close to cut between are rare, so are checked only after."""
    for k in counting(problem.n_columns, WIDTH):
        store(work.earlier_order, k, load(work.order, k))
    is_careful = False
    while True:
        found = _search_once(problem, work, node, n_known, state, is_careful)
        column, rank, _ = found.cut
        if is_careful or column == LEAF or cuts.are_apart(problem, column, rank, rank + 1):
            return found
        for k in counting(problem.n_columns, WIDTH):
            store(work.order, k, load(work.earlier_order, k))
        is_careful = True


@inlined
def _last_rank_up_to(levels: Pointer, threshold: float, low: int, high: int) -> int:
    """Bisect for the last level not above the threshold, from ``low`` to below ``high``."""
    n_possible = high - low
    while n_possible > 1:
        half = n_possible >> 1
        low += half * (levels[low + half] <= threshold)
        n_possible -= half
    return low


@inlined
def _their_cut(problem: TreeProblem, work: TreeWork, guide: Pointer, own: _Search) -> _Cut:
    """The guide's cut, or a leaf if its column was not searched."""
    column, is_searched = int(guide[layout.THEIR_COLUMN]), False
    for k in counting(problem.n_columns - own.n_unsearched, 1):
        is_searched |= work.order[own.n_unsearched + k] == column
    if not is_searched:
        return _Cut(LEAF, 0, False)
    levels, missing = (
        moved(problem.levels, problem.starts[column]),
        cuts.missing_rank(problem, column),
    )
    rank = _last_rank_up_to(levels, guide[layout.THEIR_THRESHOLD], -1, missing)
    return _Cut(column, rank, guide[layout.THEIR_MISSING_LEFT] != 0)


@inlined
def _partition(problem: TreeProblem, work: TreeWork, rows: Pointer, size: int, cut: _Cut) -> _Sides:
    """Move the rows that go left to the front."""
    column, rank, missing_left = cut
    ranks, missing = (
        moved(problem.ranks, column * problem.n_all),
        cuts.missing_rank(problem, column),
    )
    also_left, n_left, n_right = missing if missing_left else -1, 0, 0
    below, above, highest = filled(-1), filled(cuts.NO_RANK), filled(0)
    following = load(rows, size)  # these are another node's, and whole lanes run over them
    for i in counting(size, WIDTH):
        is_real = lanes.numbered() < size - i
        found, their_ranks = load(rows, i), where(is_real, lanes.take(ranks, rows, i), -1)
        is_left = is_real & ((their_ranks <= rank) | (their_ranks == also_left))
        n_left = lanes.append(rows, n_left, found, is_left)
        n_right = lanes.append(work.spare, n_right, found, is_real ^ is_left)
        below = where(their_ranks <= rank, lanes.greater(their_ranks, below), below)
        above = where(is_real ^ is_left, lanes.lesser(their_ranks, above), above)
        highest = lanes.greater(their_ranks, highest)
    for i in counting(n_right, WIDTH):
        store(rows, n_left + i, load(work.spare, i))
    store(rows, size, following)
    return _Sides(n_left, lanes.most(below), lanes.least(above), lanes.most(highest) == missing)


@inlined
def _split(problem: TreeProblem, work: TreeWork, node: _Node, cut: _Cut) -> tuple[int, int, float]:
    """Split a node; return how many rows go left, in the bag and out of it, and the threshold."""
    rows, levels = moved(work.rows, node.start), moved(problem.levels, problem.starts[cut.column])
    n_left, below, above, has_missing = _partition(problem, work, rows, node.size, cut)
    if below < 0 or above == cuts.NO_RANK:
        return 0, 0, 0.0  # only a guide for other data could ask for this
    threshold = np.float64(levels[below]) / 2 + np.float64(levels[above]) / 2
    if node.n_others == 0:
        return n_left, 0, threshold
    missing_left = cut.missing_left
    if problem.has_missing[cut.column] and not has_missing:  # unseen ones follow most samples
        on_left = _gather_samples(problem, work, rows, n_left)
        on_right = _gather_samples(problem, work, moved(rows, n_left), node.size - n_left)
        missing_left = on_left > on_right
    cut = _Cut(cut.column, _last_rank_up_to(levels, threshold, below, above), missing_left)
    others = moved(work.others, node.first_other)
    return n_left, _partition(problem, work, others, node.n_others, cut).n_left, threshold


@inlined
def _children(node: _Node, n_left: int, n_others_left: int, n_constant: int) -> tuple[_Node, _Node]:
    left = _Node(node.start, n_left, node.first_other, n_others_left, node.depth + 1, n_constant)
    right = _Node(
        start=node.start + n_left,
        size=node.size - n_left,
        first_other=node.first_other + n_others_left,
        n_others=node.n_others - n_others_left,
        depth=node.depth + 1,
        n_constant=n_constant,
    )
    return left, right


@inlined
def _make_leaf(work: TreeWork, rows: Pointer, size: int, number: int) -> None:
    for i in counting(size, WIDTH):
        lanes.put(work.leaf, where(lanes.numbered() < size - i, load(rows, i), rows[0]), number)


@inlined
def _push(work: TreeWork, place: int, node: _Node) -> None:
    for field in range(N_PENDING):
        work.pending[place * N_PENDING + field] = node[field]


@inlined
def _pop(work: TreeWork, place: int) -> _Node:
    fields = moved(work.pending, place * N_PENDING)
    return _Node(fields[0], fields[1], fields[2], fields[3], fields[4], fields[5])


@inlined
def list_bag(problem: TreeProblem, work: TreeWork) -> int:
    """Put the rows that have weight in ``rows``, and count them."""
    count = 0
    for i in counting(problem.n_rows, WIDTH):
        count = lanes.append(work.rows, count, lanes.numbered() + i, load(work.weight, i) > 0)
    store(work.rows, count, 0)
    return count


@inlined
def _list_others(work: TreeWork, wanted: Pointer, n_wanted: int) -> int:
    count = 0
    for i in counting(n_wanted, 1):
        work.others[count] = wanted[i]
        count += work.weight[wanted[i]] == 0
    return count


@inlined
def grow(
    problem: TreeProblem, work: TreeWork, nodes: Nodes, state: int, wanted: Pointer, n_wanted: int
) -> int:
    """Grow a tree on the rows that have weight, and the columns in ``order``; count its nodes.

    Those rows get their ``leaf``, and so do the wanted ones, which go down the tree as it grows.
    With a guide, its choices are taken and ours only recorded.
    """
    n_in_bag, n_others = list_bag(problem, work), _list_others(work, wanted, n_wanted)
    root = _Node(start=0, size=n_in_bag, first_other=0, n_others=n_others, depth=0, n_constant=0)
    _push(work, 0, root)
    n_pending, number = min(root.size, 1), 0
    while n_pending:
        n_pending -= 1
        node = _pop(work, n_pending)
        rows = moved(work.rows, node.start)
        if problem.criterion == SQUARED_ERROR:
            weight, impurity = _gather_numbers(problem, work, rows, node.size)
        else:
            weight, impurity = _gather_classes(problem, work, rows, node.size)
        n_samples = float(node.size)  # at least
        if problem.min_split > 2 or nodes.n_guiding:
            n_samples = work.total[problem.width] = _gather_samples(problem, work, rows, node.size)
        is_guided, guide = number < nodes.n_guiding, moved(nodes.guide, number * layout.N_GUIDING)
        is_mixed = impurity > layout.PURE and node.size > 1
        if is_guided:
            is_mixed = guide[layout.THEIR_IMPURITY] > layout.PURE
        own = _Search(-np.inf, _Cut(LEAF, 0, False), 0, problem.n_columns, state)
        if is_mixed and node.depth < problem.max_depth and n_samples >= problem.min_split:
            own = _search(problem, work, (node.size, weight), node.n_constant, state)
        state, cut = own.state, own.cut
        if is_guided:
            cut = _their_cut(problem, work, guide, own)
            record = moved(nodes.record, number * layout.N_RECORDED)
            record[layout.SAMPLES], record[layout.WEIGHT] = n_samples, weight
            record[layout.IMPURITY], record[layout.OWN_MERIT] = impurity, own.merit
            record[layout.OWN_COLUMN] = own.cut.column

        n_left = n_others_left = 0
        if cut.column != LEAF:
            n_left, n_others_left, nodes.threshold[number] = _split(problem, work, node, cut)
        nodes.column[number] = cut.column if n_left else LEAF
        nodes.loss[number] = weight * impurity
        if n_left:
            left, right = _children(node, n_left, n_others_left, own.n_constant)
            _push(work, n_pending, right)
            _push(work, n_pending + 1, left)
            n_pending += 2
        else:
            _make_leaf(work, work.node_rows, node.size, number)
            _make_leaf(work, moved(work.others, node.first_other), node.n_others, number)
        if problem.criterion == SQUARED_ERROR:
            nodes.value[number] = work.total[1] / weight
        elif not n_left:
            for k in counting(problem.width, 1):
                nodes.value[number * problem.width + k] = work.total[k] / weight
        number += 1
    return number
