"""Standard errors from leaving out each part of the rows in turn."""

from math import ceil
from typing import NamedTuple

import numpy as np

from dask_stability.api.search.data import Data
from dask_stability.study.plan import Array

_N_PARTS = 10
#: R² or F1 on half of a small fold is another thing than on all of it. In simulations with ten
#: folds of 6 to 20 rows, errors from halves were a third to five times the truth.
_FEWEST_PARTS, _LEAST_ROWS, _LEAST_OF_A_CLASS = 3, 100, 10


def deviations(without_each: Array) -> Array:
    """Given a figure without each part, along the last axis, the terms of its standard error."""
    n_parts = without_each.shape[-1]
    centred = without_each - without_each.mean(axis=-1, keepdims=True)
    return np.asarray(centred * np.sqrt((n_parts - 1) / n_parts))


def standard_error(terms: Array) -> Array:
    """From a figure's `deviations`. Those of a difference are the difference of its sides'."""
    return np.asarray(np.linalg.norm(terms, axis=-1))


class Parts(NamedTuple):
    """The parts that are left out in turn."""

    of_rows: Array
    are_per_split: bool  # each split is left its own parts, in place of all together


def for_a_scorer(data: Data, held_out: Array | None, seed: int) -> Parts:
    """Folds that share no row err independently, so a few parts of each are as good as ten of all.

    Each part costs a call of the scorer, for every candidate, split and round.
    """
    if held_out is None or data.clusters is not None or not _are_folds(held_out):
        return Parts(data.dealt(_N_PARTS, seed), are_per_split=False)
    folds = list(map(np.flatnonzero, held_out))
    are_per_split = all(_is_large(data, rows) for rows in folds)
    n_parts = _N_PARTS
    if are_per_split:  # with as many degrees of freedom in all
        n_parts = max(_FEWEST_PARTS, 1 + ceil((_N_PARTS - 1) / len(folds)))
    of_rows = np.zeros(data.sample.n_rows, np.int64)
    for number, rows in enumerate(folds):
        of_rows[rows] = data.dealt(n_parts, seed + number, rows=rows)
    return Parts(of_rows, are_per_split)


def _are_folds(held_out: Array) -> bool:
    """Whether no row is in two splits, and each split has a row for every part."""
    return bool(held_out.sum(axis=0).max() == 1 and held_out.sum(axis=1).min() >= _N_PARTS)


def _is_large(data: Data, rows: Array) -> bool:
    classes = () if data.sample.classes is None else data.sample.classes
    sizes = ((data.sample.y[rows] == label).sum() for label in classes)
    return len(rows) >= _LEAST_ROWS and all(size >= _LEAST_OF_A_CLASS for size in sizes)
