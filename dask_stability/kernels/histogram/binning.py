"""Put a table into the bins that scikit-learn would choose for a draw, without sorting again."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numba import uint64 as u64

from dask_stability.errors import Unsupported
from dask_stability.jit import compiled
from dask_stability.kernels.features import Column
from dask_stability.kernels.histogram.cells import CELL
from dask_stability.kernels.histogram.release import IS_BEFORE_1_10
from dask_stability.kernels.histogram.training import Members, Training
from dask_stability.study.plan import Array

_SUBSAMPLE = 200_000  # rows, above which scikit-learn finds its bins on so many drawn at random
_LARGEST = 1e300  # it moves thresholds down to this
_EPSILON = np.finfo(np.float64).eps
#: Cells of the columns that are tallied in one pass over the rows: 128 kB, which stay in the cache.
_GROUP_CELLS = 4096
_NO_WEIGHTS = np.empty(0)


class Binned(NamedTuple):
    """The first fields of a ``growing.Problem``."""

    bins: Array
    n_bins: Array
    has_gaps: Array
    starts: Array
    groups: Array
    places: Array


def bin_table(
    categorical: Sequence[Column],
    numbers: Sequence[Column],
    training: Training,
    members: Members,
    *,
    max_bins: int,
) -> Binned:
    """Bin the members' values, with the categorical columns first."""
    bins = np.empty((len(categorical) + len(numbers), len(members.rows)), np.uint8)
    n_bins = [
        _bin_categories(column, training.draw.counts, max_bins, members.rows, out)
        for column, out in zip(categorical, bins, strict=False)
    ]
    rows, weights = _deciding_rows(training)
    counts, shares = np.bincount(rows), _shares(max_bins)
    for column, out in zip(numbers, bins[len(categorical) :], strict=True):
        values, codes = column.levels
        if len(values) and max(-values[0], values[-1]) > _LARGEST:
            raise Unsupported("X holds numbers too large to bin")
        below = _NO_WEIGHTS
        if weights is not None and len(values) > max_bins:
            below = _weight_up_to(column, rows, weights)
        n_bins.append(_bin_numbers(values, codes, counts, below, shares, members.rows, out))
    if IS_BEFORE_1_10 and 0 in n_bins:
        raise Unsupported("a column of X has only missing values")
    return _laid_out(bins, np.maximum(n_bins, 1), len(members.copies))


def _deciding_rows(training: Training) -> tuple[Array, Array | None]:
    """The rows, with repeats, that place the thresholds; and their weights."""
    rows = training.rows
    weights = None if training.weights is None else training.weights[rows]
    if len(rows) > _SUBSAMPLE:
        chances = None if weights is None else weights / weights.sum()
        return rows[training.stream().choice(len(rows), _SUBSAMPLE, p=chances)], None
    return (rows, None) if weights is None else (rows[weights != 0], weights[weights != 0])


@cache
def _shares(max_bins: int) -> Array:
    return np.linspace(0, 100, max_bins + 1)[1:-1] / 100


def _weight_up_to(column: Column, rows: Array, weights: Array) -> Array:
    """The weight at or below each level.

    It is summed in scikit-learn's order, since with weights such as 0.1 a quantile often falls on
    the very end of a level, and rounding then places the threshold.
    """
    values = column.values[rows]
    if column.has_gaps:
        is_known = ~np.isnan(values)
        values, rows, weights = values[is_known], rows[is_known], weights[is_known]
    order = np.argsort(values)
    if IS_BEFORE_1_10:  # it sorts twice, which moves equal values about
        order = order[np.argsort(values[order], stable=False)]
    levels, codes = column.levels
    n_up_to = np.cumsum(np.bincount(codes[rows], minlength=len(levels)))
    return np.append(0.0, np.cumsum(weights[order]))[n_up_to]


@compiled
def _bin_numbers(
    values: Array,
    codes: Array,
    counts: Array,
    weight_up_to: Array,
    shares: Array,
    members: Array,
    out: Array,
) -> int:
    """Fill ``out`` with the members' bins; return their number, or 0 if there are only gaps."""
    totals = np.empty(len(values) + 1, np.int64)
    for level in range(len(totals)):
        totals[level] = 0
    for row in range(len(counts)):
        totals[u64(codes[row])] += counts[row]
    present, up_to = np.empty(len(values)), np.empty(len(values))
    n_present, n_rows, is_weighted = 0, 0, len(weight_up_to) > 0
    for level in range(len(values)):
        n_rows += totals[level]
        present[u64(n_present)] = values[level]
        up_to[u64(n_present)] = weight_up_to[level] if is_weighted else n_rows
        n_present += totals[level] > 0

    has_own_bins = n_present <= len(shares) + 1
    thresholds, n_thresholds, at = np.empty(len(shares)), 0, 0
    for k in range(n_present - 1 if has_own_bins else len(shares)):
        if has_own_bins:
            threshold = (present[k] + present[k + 1]) / 2
        else:
            rank = shares[k] * up_to[n_present - 1]
            while up_to[at] < rank:
                at += 1
            threshold = present[at]
            if up_to[at] - rank <= _EPSILON * is_weighted and at + 1 < n_present:
                low, high = present[at], present[at + 1]  # the two formulas round differently
                threshold = (low + high) / 2 if is_weighted else high - (high - low) / 2
        if n_thresholds == 0 or threshold > thresholds[n_thresholds - 1]:
            thresholds[n_thresholds] = threshold
            n_thresholds += 1

    bin_of, at = np.empty(len(values) + 1, np.uint8), 0
    for level in range(len(values)):
        while at < n_thresholds and thresholds[u64(at)] < values[level]:
            at += 1
        bin_of[level] = at
    bin_of[len(values)] = n_thresholds + 1
    for i in range(len(members)):
        out[i] = bin_of[u64(codes[u64(members[i])])]
    return n_thresholds + 1 if n_present else 0


def _bin_categories(
    column: Column, counts: Array, max_bins: int, members: Array, out: Array
) -> int:
    """Each category of the draw has a bin, and any other counts as a gap."""
    *totals, n_gaps = column.totals(counts)
    is_known = np.append(np.greater(totals, 0), False)
    n_known = int(is_known.sum())
    if n_known > max_bins or (n_known < 2 and n_gaps):
        raise Unsupported("a column of X has too many categories, or only one beside its gaps")
    out[:] = np.where(is_known, np.cumsum(is_known) - 1, n_known)[column.levels.codes[members]]
    return n_known


def _laid_out(bins: Array, n_bins: Array, n_bag: int) -> Binned:
    starts = np.append(0, np.cumsum(n_bins + 1)) * CELL
    n_groups = -(-starts[-1] // (_GROUP_CELLS * CELL))
    groups = np.unique(np.searchsorted(starts, np.arange(n_groups + 1) * starts[-1] // n_groups))
    has_gaps, places = np.zeros(len(bins), bool), np.empty(len(bins) * n_bag, np.uint16)
    _place(bins, n_bins, starts, groups, n_bag, has_gaps, places)
    return Binned(bins, n_bins, has_gaps, starts, groups, places)


@compiled
def _place(
    bins: Array,
    n_bins: Array,
    starts: Array,
    groups: Array,
    n_bag: int,
    has_gaps: Array,
    places: Array,
) -> None:
    for group in range(len(groups) - 1):
        first, last = groups[group], groups[group + 1]
        for column in range(first, last):
            at, offset = first * n_bag + column - first, starts[column] - starts[first]
            gap, n_gaps = n_bins[column], 0
            for row in range(n_bag):
                own = bins[u64(column), row]
                places[u64(at + row * (last - first))] = offset + own * CELL
                n_gaps += own == gap
            has_gaps[column] = n_gaps > 0
