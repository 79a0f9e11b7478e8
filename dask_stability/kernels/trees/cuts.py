"""The best cut of one column at one node.

Each ``_by`` function lists cuts in ``cut_ranks``, totals their left sides in ``left`` and returns
their number. They suit different shapes of node, and none has a branch that depends on the data.
"""

from typing import Any, NamedTuple

import numpy as np

from dask_stability.jit import Pointer, count_bits, counting, inlined, lanes, moved
from dask_stability.jit.lanes import WIDTH, filled, load, store, where
from dask_stability.kernels.trees.layout import (
    ENTROPY,
    SAME_VALUE,
    SQUARED_ERROR,
    TreeProblem,
    TreeWork,
)

NO_RANK = 2**31 - 1
#: Comparing every row with every cut beats bins up to these sizes, found by timing.
_FEW_SUMS = 64  # rows times channels
_FEW_CUTS = 6


class Best(NamedTuple):
    """The best cut so far in each lane. A tie goes to the earlier turn, then to the lower rank."""

    merits: Any
    turns: Any
    ranks: Any  # rows up to these go left


@inlined
def overall(best: Best) -> tuple[float, int, int]:
    """The merit, turn and rank of the best of all lanes."""
    merit = lanes.most(best.merits)
    turns = where(best.merits == merit, best.turns, NO_RANK)
    turn = lanes.least(turns)
    return merit, turn, lanes.least(where(turns == turn, best.ranks, NO_RANK))


@inlined
def missing_rank(problem: TreeProblem, column: int) -> int:
    return int(problem.starts[column + 1] - problem.starts[column] - 1)


@inlined
def are_apart(problem: TreeProblem, column: int, low: int, high: int) -> bool:
    """Whether scikit-learn would cut between two ranks. Most can tell without a far look-up."""
    if high - low > problem.close_spans[column]:
        return True
    if high == low:
        return False
    levels = moved(problem.levels, problem.starts[column])
    return bool(levels[high] > levels[low] + SAME_VALUE)


@inlined
def gather_ranks(problem: TreeProblem, work: TreeWork, column: int, size: int) -> tuple[int, int]:
    """Fill ``node_ranks``, and return the lowest and the highest."""
    ranks = moved(problem.ranks, column * problem.n_all)
    lowest, highest = filled(NO_RANK), filled(0)
    for i in counting(size, WIDTH):
        found = lanes.take(ranks, work.node_rows, i)
        store(work.node_ranks, i, found)
        lowest, highest = lanes.lesser(found, lowest), lanes.greater(found, highest)
    return lanes.least(lowest), lanes.most(highest)


@inlined
def _sum_up_to(ranks: Pointer, sums: Pointer, size: int, rank: int) -> float:
    found = filled(0.0)
    for i in counting(size, WIDTH):
        found += where(load(ranks, i) <= rank, load(sums, i), 0.0)
    return float(lanes.total(found))


@inlined
def _by_row(problem: TreeProblem, work: TreeWork, size: int) -> int:
    """For few rows: a cut after each, in any order. Channels are taken in pairs."""
    stride = problem.stride
    for i in counting(size, WIDTH):
        cuts = load(work.node_ranks, i)
        store(work.cut_ranks, i, cuts)
        for channel in range(0, problem.n_channels, 2):
            sums = moved(work.node_sums, channel * stride)
            first = second = filled(0.0)
            for j in range(size):
                is_left = cuts >= work.node_ranks[j]
                first = where(is_left, first + sums[j], first)
                second = where(is_left, second + sums[stride + j], second)
            store(work.left, channel * stride + i, first)
            store(work.left, (channel + 1) * stride + i, second)
    return size


@inlined
def _by_level(problem: TreeProblem, work: TreeWork, size: int, lowest: int, highest: int) -> int:
    """For few levels, as in a one-hot column: a pass over the rows for each."""
    store(work.cut_ranks, 0, lanes.numbered() + lowest)
    for channel in range(problem.n_channels):
        sums, left = moved(work.node_sums, channel * problem.stride), filled(0.0)
        for cut in range(highest - lowest):
            found = _sum_up_to(work.node_ranks, sums, size, lowest + cut)
            left = where(lanes.numbered() == cut, found, left)
        store(work.left, channel * problem.stride, left)
    return highest - lowest


@inlined
def _close_up(work: TreeWork, size: int, n_keys: int, shift: int) -> int:
    """Renumber what is above the last ``shift`` bits of ``node_bins``, leaving no number unused.

    Each number sets a bit, and becomes the count of the bits before it.
    """
    n_words, count = ((n_keys - 1) >> (6 + shift)) + 1, 0
    for word in range(n_words):
        work.marks[word] = 0
    for i in range(size):
        key = work.node_bins[i] >> shift
        work.marks[key >> 6] |= 1 << (key & 63)
    for word in range(n_words):
        work.before[word] = count
        count += count_bits(work.marks[word])
    for i in range((size + WIDTH - 1) & -WIDTH):  # the padding too
        key = work.node_bins[i] >> shift
        place = work.before[key >> 6] + count_bits(work.marks[key >> 6] & ((1 << (key & 63)) - 1))
        work.node_bins[i] = (place << shift) | (work.node_bins[i] & ((1 << shift) - 1))
    return count << shift


@inlined
def _choose_bins(work: TreeWork, size: int, lowest: int, highest: int, allows_empty: bool) -> int:
    """Put each row's bin in ``node_bins``, and each bin's rank in ``cut_ranks``."""
    n_bins = highest - lowest + 1
    for i in counting(size, WIDTH):
        store(work.node_bins, i, load(work.node_ranks, i) - lowest)
    if allows_empty and n_bins <= 2 * size:
        for i in counting(n_bins, WIDTH):
            store(work.cut_ranks, i, lanes.numbered() + (lowest + i))
        return n_bins
    if n_bins > 256 * size:  # even the words of bits would be mostly empty
        n_bins = _close_up(work, size, n_bins, 6)
    n_bins = _close_up(work, size, n_bins, 0)
    store(work.cut_ranks, n_bins, NO_RANK)
    for i in counting(size, WIDTH):
        lanes.put(work.cut_ranks, load(work.node_bins, i), load(work.node_ranks, i))
    return n_bins


@inlined
def _fill_bins(problem: TreeProblem, work: TreeWork, size: int) -> None:
    stride, left, sums = problem.stride, work.left, work.node_sums
    if problem.criterion == SQUARED_ERROR:
        for i in range(size):
            place = work.node_bins[i]
            left[place] += sums[i]
            left[stride + place] += sums[stride + i]
    else:
        for i in range(size):
            left[work.node_channels[i] + work.node_bins[i]] += work.node_weight[i]
    if problem.n_channels > problem.width:
        for i in range(size):
            left[problem.width * stride + work.node_bins[i]] += sums[problem.width * stride + i]


@inlined
def _accumulate(bins: Pointer, index: int, carried: Any) -> Any:
    running = lanes.running_sum(load(bins, index))
    store(bins, index, running + carried)
    return carried + lanes.last(running)


@inlined
def _by_bin(problem: TreeProblem, work: TreeWork, size: int, n_bins: int) -> int:
    """Add the rows into one bin per rank, which orders them and merges ties."""
    for i in counting(n_bins, WIDTH):
        for channel in range(0, problem.n_channels, 2):
            store(work.left, channel * problem.stride + i, 0.0)
            store(work.left, (channel + 1) * problem.stride + i, 0.0)
    _fill_bins(problem, work, size)
    for channel in range(0, problem.n_channels, 2):
        left, first, second = moved(work.left, channel * problem.stride), filled(0.0), filled(0.0)
        for i in counting(n_bins, WIDTH):
            first = _accumulate(left, i, first)
            second = _accumulate(left, problem.stride + i, second)
    return n_bins


@inlined
def _best_by_squares(
    problem: TreeProblem,
    work: TreeWork,
    n_cuts: int,
    stop: int,
    weight: float,
    turn: int,
    so_far: Best,
) -> Best:
    """Try the cuts below rank ``stop``.

    Merits are rounded as scikit-learn rounds them, since that decides between exact ties.
    """
    stride, best, best_ranks = problem.stride, filled(-np.inf), filled(0)
    for i in counting(n_cuts, WIDTH):
        on_left = load(work.left, i)
        if problem.criterion == SQUARED_ERROR:
            sum_left = load(work.left, stride + i)
            sum_right = work.total[1] - sum_left
            merits = sum_left * sum_left / on_left + sum_right * sum_right / (weight - on_left)
        else:
            rest = work.total[0] - on_left
            squares_left, squares_right = on_left * on_left, rest * rest
            for channel in range(1, problem.width):
                part = load(work.left, channel * stride + i)
                rest = work.total[channel] - part
                on_left += part
                squares_left += part * part
                squares_right += rest * rest
            on_right = weight - on_left
            right_part = on_right * (squares_right / (on_right * on_right) - 1.0)
            merits = right_part - on_left * (1.0 - squares_left / (on_left * on_left))
        ranks = load(work.cut_ranks, i)
        merits = where(ranks < stop, merits, -np.inf)
        if problem.min_leaf > 1:
            n_left = on_left
            if problem.n_channels > problem.width:
                n_left = load(work.left, problem.width * stride + i)
            n_right = work.total[problem.width] - n_left
            merits = where(lanes.lesser(n_left, n_right) >= problem.min_leaf, merits, -np.inf)
        best_ranks = where(merits == best, lanes.lesser(ranks, best_ranks), best_ranks)
        best_ranks, best = where(merits > best, ranks, best_ranks), lanes.greater(merits, best)
    is_better = best > so_far.merits
    return Best(
        lanes.greater(best, so_far.merits),
        where(is_better, turn, so_far.turns),
        where(is_better, best_ranks, so_far.ranks),
    )


@inlined
def entropy_term(part: float, weight: float) -> float:
    return -(part / weight) * (np.log(part / weight) / np.log(2.0)) if part > 0 else 0.0


@inlined
def _x_log_x(x: float) -> float:
    return x * np.log2(x) if x > 0 else 0.0


@inlined
def _best_by_entropy(
    problem: TreeProblem,
    work: TreeWork,
    n_cuts: int,
    stop: int,
    weight: float,
    turn: int,
    so_far: Best,
) -> Best:
    """As ``_best_by_squares``. Most cuts can be seen to lose with few logarithms, or none.

    Whole weights have a table. For others, a class's terms are kept until a cut moves its rows.
    """
    for channel in range(problem.width):
        work.known_terms[2 * channel] = np.nan
    stride, table, best, best_rank = problem.stride, problem.x_log_x, lanes.most(so_far.merits), -1
    for i in counting(n_cuts, 1):
        left, rank, on_left = moved(work.left, i), work.cut_ranks[i], 0.0
        if rank >= stop:
            continue
        for channel in range(problem.width):
            on_left += left[channel * stride]
        on_right = weight - on_left
        if problem.min_leaf > 1:
            n_left = left[problem.width * stride] if problem.n_channels > problem.width else on_left
            if n_left < problem.min_leaf or work.total[problem.width] - n_left < problem.min_leaf:
                continue
        if problem.is_tabulated:
            rough = -table[int(on_left)] - table[int(on_right)]
            for channel in range(problem.width):
                part = left[channel * stride]
                rough += table[int(part)] + table[int(work.total[channel] - part)]
        else:
            rough = -_x_log_x(on_left) - _x_log_x(on_right)
            for channel in range(problem.width):
                part, known = left[channel * stride], moved(work.known_terms, 2 * channel)
                if part != known[0]:
                    known[0], known[1] = part, _x_log_x(part) + _x_log_x(work.total[channel] - part)
                rough += known[1]
        if rough < best - 1e-9 * weight:  # far more than rounding
            continue
        of_left = of_right = 0.0
        for channel in range(problem.width):
            of_left += entropy_term(left[channel * stride], on_left)
            of_right += entropy_term(work.total[channel] - left[channel * stride], on_right)
        merit = -on_right * of_right - on_left * of_left
        if merit > best or (merit == best and rank < best_rank):
            best, best_rank = merit, rank
    return so_far if best_rank < 0 else Best(filled(best), filled(turn), filled(best_rank))


@inlined
def _move_missing_left(
    problem: TreeProblem, work: TreeWork, size: int, n_cuts: int, missing: int
) -> int:
    """Add the missing values to the left of every cut; return the other rows' highest rank."""
    stride = problem.stride
    for channel in range(problem.n_channels):
        sums, left = moved(work.node_sums, channel * stride), moved(work.left, channel * stride)
        of_missing = work.total[channel] - _sum_up_to(work.node_ranks, sums, size, missing - 1)
        for i in counting(n_cuts, WIDTH):
            store(left, i, load(left, i) + of_missing)
    highest = filled(0)
    for i in counting(size, WIDTH):
        ranks = load(work.node_ranks, i)
        highest = where(ranks < missing, lanes.greater(ranks, highest), highest)
    return int(lanes.most(highest))


@inlined
def search_column(
    problem: TreeProblem,
    work: TreeWork,
    column: int,
    node: tuple[int, float],
    span: tuple[int, int],
    turn: int,
    is_careful: bool,
    best: Best,
) -> Best:
    """Try a column's cuts, in this turn and, with missing values on the left, in the next.

    ``node`` is a size and a weight, and ``span`` is from ``gather_ranks``. Unless it
    ``is_careful``, the search also tries cuts between values that are too close.
    """
    (size, weight), (lowest, highest) = node, span
    if not is_careful and highest - lowest <= _FEW_CUTS and size > WIDTH:
        n_cuts = _by_level(problem, work, size, lowest, highest)
    elif not is_careful and size * problem.width <= _FEW_SUMS:
        n_cuts = _by_row(problem, work, size)
    else:
        n_bins = _choose_bins(work, size, lowest, highest, not is_careful)
        n_cuts = _by_bin(problem, work, size, n_bins)
    if is_careful:
        for i in counting(n_cuts - 1, 1):
            if not are_apart(problem, column, work.cut_ranks[i], work.cut_ranks[i + 1]):
                work.cut_ranks[i] = NO_RANK
    missing, stop = missing_rank(problem, column), highest
    while True:
        if problem.criterion == ENTROPY:
            best = _best_by_entropy(problem, work, n_cuts, stop, weight, turn, best)
        else:
            best = _best_by_squares(problem, work, n_cuts, stop, weight, turn, best)
        if stop != missing:
            return best
        stop, turn = _move_missing_left(problem, work, size, n_cuts, missing), turn + 1
