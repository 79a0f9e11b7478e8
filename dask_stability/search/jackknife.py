"""Standard errors from leaving out each part of the rows in turn."""

from math import ceil
from typing import NamedTuple

import numpy as np

from dask_stability.plan import Array
from dask_stability.search.data import Data

_N_PARTS = 10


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
    if held_out is not None and data.clusters is None and held_out.sum(axis=0).max() == 1:
        n_parts = 1 + ceil((_N_PARTS - 1) / len(held_out))  # as many degrees of freedom
        if held_out.sum(axis=1).min() >= n_parts:
            of_rows = np.zeros(data.sample.n_rows, np.int64)
            for number, rows in enumerate(held_out):
                of_rows[rows] = data.dealt(n_parts, seed + number, rows=np.flatnonzero(rows))
            return Parts(of_rows, are_per_split=True)
    return Parts(data.dealt(_N_PARTS, seed), are_per_split=False)
