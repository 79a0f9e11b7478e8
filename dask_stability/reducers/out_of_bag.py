"""Tell from its first refits whether a model memorises its training rows, or shrinks unevenly.

A model that memorises moves at a training row mostly because that row comes and goes, which another
training sample would not do to a new case.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dask_stability.reducers.validation.corrections import are_unlike
from dask_stability.study.plan import Array

#: A row's *pull* is the squared shift in its prediction when it is drawn. Beyond this share of the
#: variance there, figures from all refits stray from fresh samples'. Logistic regression has 0.1.
_MOST_OWN_ROW_SHARE = 0.5
#: A regression fits the only row of a category whatever its outcome, and memorises nothing else.
#: Such a row pulls by more than this many variances, both its own and the typical row's.
_LONE_PULL = 10
_MOST_LONE_SHARE = 0.05  # of the rows; more are an id among the predictors
#: With fewer, most rows are not both in and out of bag twice, and the share is noise.
_LEAST_REFITS = 10
#: The first refits decide, as many as ``precision`` starts with, so a longer run agrees.
_MOST_REFITS = 50
#: Points are read in a few runs, which is cheap, spread out because tables are often sorted.
_N_RUNS, _RUN_LENGTH = 8, 512
_FEW_POINTS = 20_000  # the runs then share stored chunks, which are best read once


def memorises(
    refits: Any, counts: Any, *, are_regressions: Sequence[bool], has_grid: bool, has_classes: bool
) -> bool:
    """Whether any candidate, for any output, is pulled too far by a row's own presence.

    ``refits`` and ``counts`` are array-likes that can be sliced, with class labels as integer
    codes. ``has_classes`` says that a last dimension holds the probabilities of classes.
    """
    if counts.shape[-2] < _LEAST_REFITS:
        return False
    copies = _sample(counts, (0,) if has_grid else ())  # candidates share their resamples
    for candidate, is_regression in enumerate(are_regressions):
        values = _sample(refits, (candidate,) if has_grid else ()).reshape(*copies.shape, -1)
        for output in [values] if has_classes else np.split(values, values.shape[2], axis=2):
            pull, variance = own_row_pull(output, is_unseen=copies == 0, is_seen=copies != 0)
            # Not so for a tree: with a skewed outcome, a few rows show all that it memorises.
            if is_regression and values.dtype.kind == "f" and len(pull):
                is_lone = pull > _LONE_PULL * np.maximum(variance, variance.mean())
                pull = pull if is_lone.mean() > _MOST_LONE_SHARE else pull[~is_lone]
            if pull.sum() > _MOST_OWN_ROW_SHARE * variance.sum():
                return True
    return False


def shrinks_unevenly(refits: Any, original: Any, *, has_grid: bool, has_classes: bool) -> bool:
    """Whether any candidate's refits are shrunk unlike its original, as under a tuned penalty.

    The arguments are like those of `memorises`.
    """
    if refits.shape[has_grid] < _LEAST_REFITS or refits.dtype.kind != "f":
        return False
    original = np.expand_dims(original[:], int(has_grid))  # as a run of one refit
    for candidate in np.ndindex(*refits.shape[:has_grid]):
        values = np.concatenate([_sample(each, candidate) for each in (original, refits)])
        gaps = (values - values[:, :1]).reshape(*values.shape[:2], -1)  # exactly 0 for a constant
        variance = gaps.var(axis=1).sum(axis=1, keepdims=True) if has_classes else gaps.var(axis=1)
        spread = np.sqrt(variance) + np.finfo(np.float32).tiny  # so that two constants are alike
        if are_unlike(spread[1:] / spread[0]).any():
            return True
    return False


def _sample(array: Any, leading: tuple[int, ...]) -> Array:
    """The first refits at some runs of points. ``leading`` selects a candidate."""
    n_points = array.shape[len(leading) + 1]
    first = *leading, slice(_MOST_REFITS)
    if n_points <= _N_RUNS * _RUN_LENGTH:
        return np.asarray(array[first])
    if n_points <= _FEW_POINTS:
        array, first = array[first], (slice(None),)
    starts = np.linspace(0, n_points - _RUN_LENGTH, _N_RUNS).astype(int).tolist()
    return np.concatenate([array[*first, start : start + _RUN_LENGTH] for start in starts], axis=1)


def own_row_pull(values: Array, *, is_unseen: Array, is_seen: Array) -> tuple[Array, Array]:
    """How far each row's presence in a draw moves its prediction, and the variance without it.

    The first is the squared gap between the means of the two sets of refits, less its sampling
    variance. Rows that lack two refits of each set are left out.
    """
    usable = (is_unseen.sum(axis=0) >= 2) & (is_seen.sum(axis=0) >= 2)
    if not usable.all():
        values, is_unseen, is_seen = values[:, usable], is_unseen[:, usable], is_seen[:, usable]
    sides = [(side.astype(np.float64), side.sum(axis=0)) for side in (is_unseen, is_seen)]
    columns = np.moveaxis(values, 2, 0)
    if values.dtype.kind != "f":
        columns = (columns[0] == np.unique(values)[:, None, None]).view(np.int8)
    pull, variance = np.zeros((2, values.shape[1]))
    for column in columns:
        shifted = np.subtract(column, column[0], dtype=np.float64)  # exactly 0 where refits agree
        squares = shifted * shifted
        (mean_out, spread_out, n_out), (mean_in, spread_in, n_in) = (
            _moments(shifted, squares, *side) for side in sides
        )
        pull += (mean_out - mean_in) ** 2 - spread_out / n_out - spread_in / n_in
        variance += spread_out
    return pull, variance


def _moments(
    values: Array, squares: Array, chosen: Array, count: Array
) -> tuple[Array, Array, Array]:
    mean = np.einsum("bi,bi->i", chosen, values) / count
    return mean, (np.einsum("bi,bi->i", chosen, squares) - count * mean**2) / (count - 1), count
