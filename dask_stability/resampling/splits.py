"""A model's own splits of a draw, with all copies of a row, or of a cluster, on one side.

The estimator's ``fit`` and the kernels both get their folds from here.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from sklearn import model_selection as ms
from sklearn.utils.multiclass import type_of_target

from dask_stability.plan import Array

Split = tuple[Array, Array]  # the positions to train on, and those to test on
Splitting = Callable[[Any, int, Array | None, Array | None], Iterable[Split]]

GROUP_SPLITTERS = (
    ms.GroupKFold,
    ms.GroupShuffleSplit,
    ms.LeaveOneGroupOut,
    ms.LeavePGroupsOut,
    ms.StratifiedGroupKFold,
)
_MOST_BALANCED_CLUSTERS = 200  # for more, balancing row by row is slow and needless


def is_labels(y: Array) -> bool:
    """Whether scikit-learn would stratify on these outcomes."""
    if y.ndim == 1 and y.dtype.kind in "biu":
        return True
    return type_of_target(y) in ("binary", "multiclass")


def is_fixed(splitter: Any) -> bool:
    """Whether the folds name positions in the training data."""
    return isinstance(splitter, ms.PredefinedSplit) or not hasattr(splitter, "split")


def split(splitter: Any, n: int, y: Array | None, groups: Array | None) -> Iterable[Split]:
    """What ``splitter.split`` gives for ``n`` rows. The two defaults skip its costly checks."""
    if type(splitter) in (ms.KFold, ms.StratifiedKFold) and not splitter.shuffle:
        n_splits, fold_of = splitter.n_splits, None
        if type(splitter) is ms.KFold and n >= n_splits:
            fold_of = _in_blocks(0, n, n_splits)
        elif type(splitter) is ms.StratifiedKFold and y is not None and y.ndim == 1:
            fold_of = _in_blocks_by_class(y, n_splits) if is_labels(y) else None
        if fold_of is not None:
            return [
                ((fold_of != k).nonzero()[0], (fold_of == k).nonzero()[0]) for k in range(n_splits)
            ]
    return splitter.split(np.zeros((n, 1)), y, *(() if groups is None else (groups,)))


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
    if is_fixed(splitter):  # each copy goes where its row went
        for train, test in splitter.split() if hasattr(splitter, "split") else splitter:
            yield np.flatnonzero(np.isin(rows, train)), np.flatnonzero(np.isin(rows, test))
        return
    if isinstance(splitter, GROUP_SPLITTERS):
        yield from split(splitter, len(units), y, units)
        return
    # Drawn order is random, as a fresh sample's is; only a time series needs its own.
    codes, distinct = pd.factorize(units, sort=isinstance(splitter, ms.TimeSeriesSplit))
    has_few_clusters = has_clusters and len(distinct) <= _MOST_BALANCED_CLUSTERS
    if isinstance(splitter, ms.StratifiedKFold) and has_few_clusters:
        yield from split(ms.StratifiedGroupKFold(splitter.n_splits), len(units), y, codes)
        return
    typical = None if y is None or type(splitter) is ms.KFold else _typical_outcomes(codes, y)

    def copies_of(side: Array) -> Array:
        is_chosen = np.zeros(len(distinct), bool)
        is_chosen[side] = True
        return is_chosen.take(codes).nonzero()[0]

    for train, test in split(splitter, len(distinct), typical, None):
        yield copies_of(train), copies_of(test)


def _typical_outcomes(codes: Array, y: Array) -> Array:
    """One outcome per unit, to stratify on: the class that it holds most of, for that class."""
    first = np.full(codes.max() + 1, len(codes))
    np.minimum.at(first, codes, np.arange(len(codes)))
    if y.ndim != 1 or np.array_equal(y[first][codes], y) or not is_labels(y):
        return y[first]
    classes, y_codes = np.unique(y, return_inverse=True)
    pairs, pair_of = np.unique(codes * len(classes) + y_codes, return_inverse=True)
    unit, class_ = np.divmod(pairs, len(classes))
    shares = np.bincount(pair_of, 1 / np.bincount(y_codes)[y_codes])
    largest_first = np.lexsort((-shares, unit))
    return classes[class_[largest_first[unit.searchsorted(np.arange(len(first)))]]]
