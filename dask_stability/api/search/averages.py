"""What ensembles of a given size predict at rows that none of their members saw."""

from collections.abc import Mapping, Sequence
from math import ceil, log, prod
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import nbinom

from dask_stability.study.plan import Array

_BAND_VALUES = 2**21  # read at once: 16 MB
#: The share of rows that may fall short of the members wanted. They are one or two short, so
#: their ensemble is barely smaller, and making up the last few would take a fifth more fits.
_MOST_SHORT = 0.05
#: The chance that any row at all is in every member's bag, and so cannot be scored.
_CHANCE_OF_A_LOST_ROW = 1e-3


class Window(NamedTuple):
    """An ensemble: consecutive ones of the members that did not see a row, wrapping around."""

    size: int
    start: int = 0


def members_needed(size: int, chance: float, n_rows: int) -> int:
    """So that rows are out of bag for ``size`` members, given the chance for one."""
    if chance >= 1:
        return size
    for_every_row = log(_CHANCE_OF_A_LOST_ROW / n_rows) / log(1 - chance)
    return max(size + int(nbinom.ppf(1 - _MOST_SHORT, size, chance)), ceil(for_every_row))


def averages(
    arrays: Mapping[str, Any],
    cell: tuple[int, ...],
    is_wanted: Array,
    windows: Sequence[Window],
    *,
    pool: int,
    is_out_of_bag: bool,
) -> tuple[Array, Array]:
    """Return the rows that can be scored, and each window's mean prediction at them.

    ``cell`` indexes the leading axes of the arrays. Windows lie in each row's first ``pool``.
    """
    n_members, n_points, *trailing = arrays["predictions"].shape[len(cell) :]
    step = max(1, _BAND_VALUES // (n_members * prod(trailing)))
    rows, means = [], []
    for start in range(0, n_points, step):
        band = *cell, slice(None), slice(start, start + step)
        columns = np.flatnonzero(is_wanted[start : start + step])
        chosen = np.arange(pool)[:, None]
        if is_out_of_bag:
            columns, chosen = _first_unseen(arrays["counts"][band] == 0, columns, pool)
        flat = arrays["predictions"][band].reshape(-1, *trailing)  # far quicker to take from
        values = flat.take(chosen * (len(flat) // n_members) + columns, axis=0)
        rows.append(start + columns)
        means.append([_mean(values, window) for window in windows])
    return np.concatenate(rows), np.concatenate(means, axis=1)


def _first_unseen(is_unseen: Array, columns: Array, pool: int) -> tuple[Array, Array]:
    """The columns that some member omits, and the first such members; a few may be used twice."""
    columns = columns[is_unseen[:, columns].any(axis=0)]
    by_row = is_unseen.T[columns]
    n_unseen, members = by_row.sum(axis=1), np.flatnonzero(by_row) % len(is_unseen)
    return columns, members[n_unseen.cumsum() - n_unseen + np.arange(pool)[:, None] % n_unseen]


def _mean(values: Array, window: Window) -> Array:
    """Added in order, as scikit-learn does, so that ties and exact zeros stay so."""
    stop = window.start + window.size
    total = values[window.start : stop].sum(axis=0)
    if stop > len(values):
        total += values[: stop - len(values)].sum(axis=0)
    return np.asarray(total / window.size)
