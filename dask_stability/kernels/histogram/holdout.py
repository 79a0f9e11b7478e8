"""The split that ``train_test_split`` makes, without its loops over rows, which hold the GIL."""

from math import ceil
from numbers import Integral

import numpy as np

from dask_stability.errors import Unsupported
from dask_stability.study.plan import Array


def held_out(
    rows: Array, size: float, classes: Array | None, random: np.random.RandomState
) -> tuple[Array, Array]:
    """Return the rows that are kept, in its order, and the others, in any.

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
