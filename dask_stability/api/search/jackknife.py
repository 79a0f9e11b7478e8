"""Standard errors from leaving out each part of the rows in turn."""

from math import ceil
from typing import NamedTuple

import numpy as np

from dask_stability.api.search.request import SearchRequest
from dask_stability.study.plan import Array
from dask_stability.study.sample import Sample

_N_PARTS = 10  # for a scorer, which is called once for each
#: A fold gets a jackknife of its own only if it is this large, as R² or F1 changes its meaning on
#: a few rows. With ten folds of 6 to 20 rows, errors from halves were 1/3 to 5 times the truth.
_FEWEST_PARTS, _LEAST_ROWS, _LEAST_OF_A_CLASS = 3, 100, 10


def deviations(without_each: Array) -> Array:
    """Centre and scale a figure's values without each part, so that their norm is its error.

    The parts run along the last axis. For a difference of two figures, subtract their deviations.
    """
    n_parts = without_each.shape[-1]
    centred = without_each - without_each.mean(axis=-1, keepdims=True)
    return np.asarray(centred * np.sqrt((n_parts - 1) / n_parts))


def standard_error(terms: Array) -> Array:
    """The standard error of a figure that has these `deviations`."""
    return np.asarray(np.linalg.norm(terms, axis=-1))


def dealt(request: SearchRequest, n_parts: int, seed: int, *, rows: Array | None = None) -> Array:
    """Deal all rows, or these, into parts numbered from 0. Parts keep clusters whole.

    Classes are not shared out evenly, as the number of events is part of a score's error.
    """
    sample, clusters, random = request.sample, request.data.clusters, np.random.default_rng(seed)
    rows = np.arange(sample.n_rows) if rows is None else rows
    if clusters is not None:
        parts = random.permutation(clusters.max() + 1) % n_parts
        return np.asarray(parts[clusters[rows]])
    parts = random.permutation(len(rows)) % n_parts
    for label in () if sample.classes is None else sample.classes:
        [own] = np.nonzero(sample.y[rows] == label)
        if len(own) > 1 and np.ptp(parts[own]) == 0:  # without a class, many scores are undefined
            parts[own[0]] = (parts[own[0]] + 1) % n_parts
    return parts


class Parts(NamedTuple):
    """The parts that are left out in turn."""

    of_rows: Array
    are_per_split: bool  # each split has a jackknife of its own, in place of one for all


def for_a_scorer(request: SearchRequest, held_out: Array | None) -> Parts:
    """As few parts as will do, as each calls the scorer for every candidate, split and round.

    Folds that share no row err independently, so a few parts of each are as good as ten of all.
    """
    if held_out is None or request.data.clusters is not None or not _are_folds(held_out):
        return Parts(dealt(request, _N_PARTS, request.seed), are_per_split=False)
    folds = list(map(np.flatnonzero, held_out))
    are_per_split = all(_is_large(request.sample, rows) for rows in folds)
    n_parts = _N_PARTS
    if are_per_split:  # with as many degrees of freedom in all
        n_parts = max(_FEWEST_PARTS, 1 + ceil((_N_PARTS - 1) / len(folds)))
    of_rows = np.zeros(request.sample.n_rows, np.int64)
    for number, rows in enumerate(folds):
        of_rows[rows] = dealt(request, n_parts, request.seed + number, rows=rows)
    return Parts(of_rows, are_per_split)


def _are_folds(held_out: Array) -> bool:
    """Whether no row is in two splits, and each split has a row for every part."""
    return bool(held_out.sum(axis=0).max() == 1 and held_out.sum(axis=1).min() >= _N_PARTS)


def _is_large(sample: Sample, rows: Array) -> bool:
    classes = () if sample.classes is None else sample.classes
    sizes = ((sample.y[rows] == label).sum() for label in classes)
    return len(rows) >= _LEAST_ROWS and all(size >= _LEAST_OF_A_CLASS for size in sizes)
