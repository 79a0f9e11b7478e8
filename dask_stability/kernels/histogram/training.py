"""What a model makes of a draw before its first tree: weights, held-out rows, a baseline, bins."""

from collections.abc import Sequence
from math import ceil
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numba import uint64 as u64
from scipy import special

from dask_stability.errors import Unsupported
from dask_stability.jit import compiled
from dask_stability.kernels.base import unknown_value
from dask_stability.kernels.class_weights import balancing, looked_up
from dask_stability.kernels.features import Column, Features, UsersFeatures
from dask_stability.kernels.histogram.layout import (
    BINOMIAL,
    CELL,
    IS_BEFORE_1_10,
    MULTINOMIAL,
    POISSON,
    SQUARED_ERROR,
)
from dask_stability.study.plan import Array
from dask_stability.study.resampling.base import MOST_ROWS_UNSTOPPED, Draw, legacy_stream
from dask_stability.study.sample import Sample

_EPSILON = np.finfo(np.float64).eps
_SUBSAMPLE = 200_000  # rows, above which scikit-learn finds its bins on so many drawn at random
_LARGEST = 1e300  # it moves thresholds down to this
#: Cells of the columns that are tallied in one pass over the rows: 128 kB, which stay in the cache.
_GROUP_CELLS = 4096
_NO_WEIGHTS = np.empty(0)
_MOST_CHOICES = 2**24  # searches times columns: their random numbers take up to 256 MB
_MOST_BY_FLOYD = 10_000  # columns, beyond which NumPy may choose in another way


class Training:
    """What a model makes of one draw. `Unsupported` leaves it to the model to explain a bad one."""

    def __init__(
        self, model: Any, sample: Sample, features: Features, draw: Draw, *, in_order: bool
    ) -> None:
        assert sample.target is not None
        target, weights, classes = sample.target, sample.weights, np.empty(0, np.int64)
        if sample.classes is None:
            loss = POISSON if model.loss == "poisson" else SQUARED_ERROR
        else:
            is_present = np.bincount(target, draw.counts) > 0
            classes, target = np.flatnonzero(is_present), (np.cumsum(is_present) - 1)[target]
            loss = BINOMIAL if len(classes) == 2 else MULTINOMIAL
            if len(classes) < 2:
                raise Unsupported("a resample has one class")
            if model.class_weight is not None:
                if model.class_weight == "balanced":
                    by_class = balancing(np.bincount(target[draw.rows]))
                else:  # a dictionary is read by position among the draw's classes, not by label
                    by_class = looked_up(model.class_weight, np.arange(len(classes)))
                weights = by_class[target] if weights is None else weights * by_class[target]
        rows, stops_early = draw.rows, model.early_stopping
        if stops_early == "auto":
            stops_early = round(len(rows) * draw.stands_for) > MOST_ROWS_UNSTOPPED
        judged = rows if stops_early else rows[:0]
        if stops_early and model.validation_fraction is not None:
            strata = None if sample.classes is None else target[rows]
            random = legacy_stream(own_seeds(draw)[0])
            rows, judged = held_out(rows, model.validation_fraction, strata, random)
        for part in () if weights is None else (weights[rows], weights[judged]):
            if len(part) and not (part.min() >= 0 and 0 < part.sum() < np.inf):
                raise Unsupported("a resample has negative weights, or none above zero")
        if loss == POISSON and (target.min() < 0 or not target[rows].any()):
            raise Unsupported("a resample's outcomes are not counts")
        self.draw, self.loss = draw, loss
        self.classes = classes  # those that the draw holds, as positions among the sample's
        # For each training row. A class is its position in ``classes``.
        self.target, self.weights = target.astype(np.float64), weights
        self.rows = rows  # that trees are grown on, in the model's order and with repeats
        self.judged = judged  # the rows whose loss decides when to stop, if any

        # The bag has each distinct row once; or, in order, each copy where the model would have it.
        counts = np.bincount(rows, minlength=len(features.columns[0]))
        bag = rows if in_order else np.flatnonzero(counts)
        self.copies = np.ones(len(bag)) if in_order else counts[bag].astype(np.float64)
        # The members go down the trees: the bag's rows, then others that need predictions.
        is_needed = np.zeros(len(counts), bool)
        is_needed[features.points] = is_needed[judged] = True
        self.members = np.append(bag, np.flatnonzero(is_needed & (counts == 0)))
        self.position = np.empty(len(counts), np.int64)  # of a row of the table, among the members
        self.position[self.members] = np.arange(len(self.members))

    def baseline(self) -> Array:
        """The raw prediction of a model with no trees, for each tree of a round."""
        y = self.target[self.rows]
        weights = None if self.weights is None else self.weights[self.rows]
        if self.loss == MULTINOMIAL:
            each = [np.average(y == k, weights=weights) for k in range(len(self.classes))]
            shares = np.clip(each, _EPSILON, 1 - _EPSILON)
            return np.log(shares / np.exp(np.log(shares).mean()))
        mean, margin = np.average(y, weights=weights, keepdims=True), 10 * _EPSILON
        if self.loss == BINOMIAL:
            return special.logit(np.clip(mean, margin, 1 - margin))
        return np.log(np.maximum(mean, margin)) if self.loss == POISSON else mean

    def predictions(self, raw: Array, n_classes: int) -> Array:
        """Numbers, or the probability of each of the sample's classes."""
        if self.loss in (SQUARED_ERROR, POISSON):
            return np.exp(raw[0]) if self.loss == POISSON else raw[0]
        out = np.zeros((raw.shape[1], n_classes))
        if self.loss == MULTINOMIAL:
            out[:, self.classes] = special.softmax(raw, axis=0).T
        else:
            second = special.expit(raw[0])
            out[:, self.classes[0]], out[:, self.classes[1]] = 1 - second, second
        # The model's labels follow the raw predictions, which may differ where these are equal.
        likeliest = raw.argmax(axis=0) if self.loss == MULTINOMIAL else (raw[0] > 0).astype(int)
        labels = self.classes[likeliest]
        tied = np.flatnonzero(out.argmax(axis=1) != labels)
        out[tied, labels[tied]] = np.nextafter(out[tied].max(axis=1), 1)
        return out


def own_seeds(draw: Draw) -> list[int]:
    """The model's seed for choosing rows, and its seed for choosing columns."""
    return legacy_stream(draw.seed).randint(2**32 - 1, size=2, dtype=np.uint64).tolist()


def held_out(
    rows: Array, size: float, classes: Array | None, random: np.random.RandomState
) -> tuple[Array, Array]:
    """The split that ``train_test_split`` makes, without its loops over rows, which hold the GIL.

    Return the rows that are kept, in its order, and the others, in any.
    ``size`` is a number of rows or a share. ``classes`` has one for each row, and skips no number.
    """
    n_out = int(size) if isinstance(size, Integral) else ceil(size * len(rows))
    n_kept = len(rows) - n_out
    totals = np.array([len(rows)]) if classes is None else np.bincount(classes)
    if min(n_kept, n_out) < len(totals) or totals.min() < 2:
        raise Unsupported("a resample has too few rows to hold some out")
    if classes is None:
        shuffled = random.permutation(rows)
        return shuffled[n_out:], shuffled[:n_out]
    quotas = _apportion(n_kept, totals, random)
    _apportion(n_out, totals - quotas, random)  # it can only give the rest, but may draw on the way
    by_class = [random.permutation(rows[classes == k]) for k in range(len(totals))]
    kept, out = zip(*map(np.split, by_class, quotas[:, None]), strict=True)
    return random.permutation(np.concatenate(kept)), np.concatenate(out)


def _apportion(n_seats: int, totals: Array, random: np.random.RandomState) -> Array:
    """The method of largest remainders, with ties drawn by lot."""
    remainders, seats = np.modf(totals / totals.sum() * n_seats)
    while (n_left := n_seats - int(seats.sum())) > 0:
        next_in_line = np.flatnonzero(remainders == remainders.max())
        seats[random.permutation(next_in_line)[:n_left]] += 1
        remainders[next_in_line] = -1
    return seats.astype(np.int64)


class Binned(NamedTuple):
    """The first fields of a `HistProblem`."""

    bins: Array
    n_bins: Array
    has_missing: Array
    starts: Array
    groups: Array
    places: Array


def bin_table(
    categorical: Sequence[Column], numbers: Sequence[Column], training: Training, *, max_bins: int
) -> Binned:
    """Bin the members' values, with the categorical columns first."""
    bins = np.empty((len(categorical) + len(numbers), len(training.members)), np.uint8)
    n_bins = [
        _bin_categories(column, training.draw.counts, max_bins, training.members, out)
        for column, out in zip(categorical, bins, strict=False)
    ]
    rows = training.rows  # those, with repeats, that place the thresholds
    weights = None if training.weights is None else training.weights[rows]
    if len(rows) > _SUBSAMPLE:
        chances = None if weights is None else weights / weights.sum()
        stream = legacy_stream(own_seeds(training.draw)[0])
        rows, weights = rows[stream.choice(len(rows), _SUBSAMPLE, p=chances)], None
    elif weights is not None:
        rows, weights = rows[weights != 0], weights[weights != 0]
    counts, shares = np.bincount(rows), np.linspace(0, 100, max_bins + 1)[1:-1] / 100
    for column, out in zip(numbers, bins[len(categorical) :], strict=True):
        values, codes = column.levels
        if len(values) and max(-values[0], values[-1]) > _LARGEST:
            raise Unsupported("X holds numbers too large to bin")
        below = _NO_WEIGHTS
        if weights is not None and len(values) > max_bins:
            below = _weight_up_to(column, rows, weights)
        n_bins.append(_bin_numbers(values, codes, counts, below, shares, training.members, out))
    if IS_BEFORE_1_10 and 0 in n_bins:
        raise Unsupported("a column of X has only missing values")

    sizes, n_bag = np.maximum(n_bins, 1), len(training.copies)
    starts = np.append(0, np.cumsum(sizes + 1)) * CELL
    n_groups = -(-starts[-1] // (_GROUP_CELLS * CELL))
    groups = np.unique(np.searchsorted(starts, np.arange(n_groups + 1) * starts[-1] // n_groups))
    has_missing, places = np.zeros(len(bins), bool), np.empty(len(bins) * n_bag, np.uint16)
    binned = Binned(bins, sizes, has_missing, starts, groups, places)
    _place(binned, n_bag)
    return binned


def _weight_up_to(column: Column, rows: Array, weights: Array) -> Array:
    """The weight at or below each level.

    It is summed in scikit-learn's order, since with weights such as 0.1 a quantile often falls on
    the very end of a level, and rounding then places the threshold.
    """
    values = column.values[rows]
    if column.has_missing:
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
    """Fill ``out`` with the members' bins; return their number, or 0 if all values are missing."""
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
    """Each category of the draw has a bin, and any other counts as a missing value."""
    *totals, n_missing = column.totals(counts)
    is_known = np.append(np.greater(totals, 0), False)
    n_known = int(is_known.sum())
    if n_known > max_bins or (n_known < 2 and n_missing):
        raise Unsupported("a column of X has too many categories, or only one and missing values")
    out[:] = np.where(is_known, np.cumsum(is_known) - 1, n_known)[column.levels.codes[members]]
    return n_known


@compiled
def _place(binned: Binned, n_bag: int) -> None:
    """Fill in ``places`` and ``has_missing``."""
    bins, n_bins, has_missing, starts, groups, places = binned
    for group in range(len(groups) - 1):
        first, last = groups[group], groups[group + 1]
        for column in range(first, last):
            at, offset = first * n_bag + column - first, starts[column] - starts[first]
            missing, n_missing = n_bins[column], 0
            for row in range(n_bag):
                own = bins[u64(column), row]
                places[u64(at + row * (last - first))] = offset + own * CELL
                n_missing += own == missing
            has_missing[column] = n_missing > 0


def columns_by_kind(model: Any, features: Features) -> tuple[list[Column], list[Column]]:
    """The categorical columns, and the others."""
    chosen = model.categorical_features
    if isinstance(chosen, str):  # "from_dtype"
        chosen = [column.is_pandas_category for column in features.columns]
    chosen = np.asarray([] if chosen is None else chosen)
    if not (chosen.dtype == bool and len(chosen) == features.n_columns):  # positions, or names
        labels: Any = range(features.n_columns)
        if chosen.dtype.kind in "UO" and isinstance(features, UsersFeatures):
            labels = features.X.columns if isinstance(features.X, pd.DataFrame) else []
        if chosen.dtype == bool or not set(chosen.tolist()) <= set(labels):
            raise unknown_value(model, "categorical_features")
        chosen = np.isin(labels, chosen)
    pairs = list(zip(features.columns, chosen.tolist(), strict=True))
    numbers = [column for column, is_categorical in pairs if not is_categorical]
    # A step may hand text on in an array, or a DataFrame, and the model reads them differently.
    may_not_be_text = numbers if isinstance(features, UsersFeatures) else features.columns
    if any(column.categories is not None for column in may_not_be_text):
        raise Unsupported(f"{type(model).__name__} is given text or categories")
    return [column for column, is_categorical in pairs if is_categorical], numbers


def searched_columns(model: Any, draw: Draw, *, n_searches: int, n_columns: int) -> Array:
    """The columns that ``max_features`` leaves to each search in turn; empty if it leaves all."""
    n_chosen = ceil(model.max_features * n_columns)
    if n_chosen == n_columns:
        return np.empty((0, 0), bool)
    if n_searches * n_columns > _MOST_CHOICES or n_columns > _MOST_BY_FLOYD:
        raise Unsupported(f"{type(model).__name__} chooses among too many columns, too often")
    random = np.random.default_rng(own_seeds(draw)[1])
    is_chosen = np.zeros((n_searches, n_columns), bool)
    if IS_BEFORE_1_10:
        is_chosen[:, :n_chosen] = True
        return random.permuted(is_chosen, axis=1, out=is_chosen)
    # ``Generator.choice`` for all searches at once. It is Floyd's algorithm, and then a shuffle,
    # which matters here only for the random numbers that it uses up.
    highest = np.arange(n_columns - n_chosen, n_columns)
    limits = np.append(highest + 1, np.arange(n_chosen, 1, -1))
    picks, each = random.integers(limits, size=(n_searches, len(limits))), np.arange(n_searches)
    for pick, otherwise in zip(picks.T, highest, strict=False):
        is_chosen[each, np.where(is_chosen[each, pick], otherwise, pick)] = True
    return is_chosen
