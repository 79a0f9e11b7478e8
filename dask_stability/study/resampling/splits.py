"""A model's own splits of a draw, with all copies of a row, or of a cluster, on one side.

The estimator's ``fit`` and the kernels both get their folds from here.
"""

from collections.abc import Callable, Iterable, Iterator
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from sklearn import model_selection as ms
from sklearn.utils.multiclass import type_of_target

from dask_stability.study.plan import Array

Split = tuple[Array, Array]  # the positions to train on, and those to test on
Splitting = Callable[[Any, int, Array | None, Array | None], Iterable[Split]]

GROUP_SPLITTERS = (
    ms.GroupKFold,
    ms.GroupShuffleSplit,
    ms.LeaveOneGroupOut,
    ms.LeavePGroupsOut,
    ms.StratifiedGroupKFold,
)
_DEFAULT_FOLDS = 5  # scikit-learn's
MOST_RIDGE_FOLDS = 10  # in place of leaving out each cluster, for which RidgeCV has no shortcut
_MOST_BALANCED_CLUSTERS = 200  # for more, balancing row by row is slow and needless


def is_labels(y: Array) -> bool:
    """Whether scikit-learn would stratify on these outcomes."""
    if y.ndim == 1 and y.dtype.kind in "biu":
        return True
    return type_of_target(y) in ("binary", "multiclass")


def splitter_for(cv: Any, y: Array | None, *, stratifies: bool, seed: int | None = None) -> Any:
    """The splitter that a number of folds, or None, stands for. It shuffles if given a seed."""
    if not (cv is None or isinstance(cv, Real)):
        return cv
    kind = ms.StratifiedKFold if stratifies and y is not None and is_labels(y) else ms.KFold
    return kind(cv or _DEFAULT_FOLDS, shuffle=seed is not None, random_state=seed)


def split(splitter: Any, n: int, y: Array | None, groups: Array | None) -> Iterable[Split]:
    """What ``splitter.split`` gives for ``n`` rows."""
    if (fold_of := _default_folds(splitter, n, y)) is not None:
        return _each_in_turn(fold_of, splitter.n_splits)
    return splitter.split(np.zeros((n, 1)), y, *(() if groups is None else (groups,)))


def _default_folds(splitter: Any, n: int, y: Array | None) -> Array | None:
    """Each row's fold, if the splitter is a default one whose checks would pass.

    Skipping those checks makes a stratified split about seven times faster.
    """
    if type(splitter) not in (ms.KFold, ms.StratifiedKFold) or splitter.shuffle:
        return None
    if type(splitter) is ms.KFold:
        return _in_blocks(0, n, splitter.n_splits) if n >= splitter.n_splits else None
    is_stratified = y is not None and y.ndim == 1 and is_labels(y)
    return _in_blocks_by_class(np.asarray(y), splitter.n_splits) if is_stratified else None


def _each_in_turn(fold_of: Array, n_splits: int) -> list[Split]:
    return [((fold_of != k).nonzero()[0], (fold_of == k).nonzero()[0]) for k in range(n_splits)]


def _in_blocks(start: int, stop: int, n_splits: int) -> Array:
    """Consecutive folds, each as large as if ``start`` to ``stop`` were dealt out in turn."""
    sizes = [len(range(start + (k - start) % n_splits, stop, n_splits)) for k in range(n_splits)]
    return np.repeat(np.arange(n_splits), sizes)


def _in_blocks_by_class(y: Array, n_splits: int) -> Array | None:
    """Classes are dealt out in order of appearance. None if one is too small for every fold."""
    codes, classes = pd.factorize(y)
    fold_of, n_dealt = np.empty(len(y), np.intp), 0
    for code in range(len(classes)):
        members = (codes == code).nonzero()[0]
        if len(members) < n_splits:
            return None
        fold_of[members] = _in_blocks(n_dealt, n_dealt + len(members), n_splits)
        n_dealt += len(members)
    return fold_of


def split_together(
    splitter: Any,
    rows: Array,
    units: Array,
    y: Array | None,
    *,
    has_clusters: bool,
    split: Splitting = split,
) -> Iterator[Split]:
    """Split the distinct ``units``, which are the ``rows`` or their clusters; copies follow."""
    if isinstance(splitter, ms.PredefinedSplit) or not hasattr(splitter, "split"):
        # Fixed folds name positions in the training data: each copy goes where its row went.
        for train, test in splitter.split() if hasattr(splitter, "split") else splitter:
            yield np.flatnonzero(np.isin(rows, train)), np.flatnonzero(np.isin(rows, test))
        return
    if isinstance(splitter, GROUP_SPLITTERS):
        yield from split(splitter, len(units), y, units)
        return
    # Drawn order is random, as a fresh sample's is; only a time series needs its own.
    codes, first = _numbered(units, is_sorted=isinstance(splitter, ms.TimeSeriesSplit))
    has_few_clusters = has_clusters and len(first) <= _MOST_BALANCED_CLUSTERS
    if isinstance(splitter, ms.StratifiedKFold) and has_few_clusters:
        yield from split(ms.StratifiedGroupKFold(splitter.n_splits), len(units), y, codes)
        return
    typical = None
    if y is not None and type(splitter) is not ms.KFold:
        typical = _typical_outcomes(codes, first, y)
    if (fold_of := _default_folds(splitter, len(first), typical)) is not None:
        yield from _each_in_turn(fold_of.take(codes), splitter.n_splits)
        return

    def copies_of(side: Array) -> Array:
        is_chosen = np.zeros(len(first), bool)
        is_chosen[side] = True
        return is_chosen.take(codes).nonzero()[0]

    for train, test in split(splitter, len(first), typical, None):
        yield copies_of(train), copies_of(test)


def _numbered(units: Array, *, is_sorted: bool) -> tuple[Array, Array]:
    """Number whole ``units`` in order of appearance, or of size; and say where each first is."""
    positions, first = np.arange(len(units)), np.full(units.max() + 1, len(units))
    np.minimum.at(first, units, positions)
    if is_sorted:
        in_order = first[first < len(units)]
    else:
        in_order = (first.take(units) == positions).nonzero()[0]
    numbers = np.empty_like(first)
    numbers[units.take(in_order)] = positions[: len(in_order)]
    return numbers.take(units), in_order


def _typical_outcomes(codes: Array, first: Array, y: Array) -> Array:
    """One outcome per unit, to stratify on: the class of whose rows it holds the largest share."""
    if y.ndim != 1 or np.array_equal(y[first][codes], y) or not is_labels(y):
        return y[first]
    classes, y_codes = np.unique(y, return_inverse=True)
    pairs, pair_of = np.unique(codes * len(classes) + y_codes, return_inverse=True)
    unit, class_ = np.divmod(pairs, len(classes))
    shares = np.bincount(pair_of, 1 / np.bincount(y_codes)[y_codes])
    largest_first = np.lexsort((-shares, unit))
    return classes[class_[largest_first[unit.searchsorted(np.arange(len(first)))]]]
