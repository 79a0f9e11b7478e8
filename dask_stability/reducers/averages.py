"""Means, commonest labels and quantiles over refits. Each leaves out a refit that is NaN."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from dask_stability.study.plan import Array

_REFITS_IN_CACHE = 16  # of a band; and few enough to be counted in a byte


def mean_over_refits(values: Array) -> Array:
    """The mean along the first axis, or NaN unless two refits count there."""
    largest = np.fmax.reduce(values, axis=0)  # so that refits which agree give their very value
    count, total = np.zeros(largest.shape, np.int64), np.zeros_like(largest)
    for start in range(0, len(values), _REFITS_IN_CACHE):
        gaps = largest - values[start : start + _REFITS_IN_CACHE]
        count += (gaps == gaps).view(np.uint8).sum(axis=0, dtype=np.uint8)
        total += np.fmax(gaps, 0, out=gaps).sum(axis=0)  # fmax takes NaN to 0
    return np.where(count >= 2, largest - total / np.maximum(count, 1), np.nan)


def commonest_label(values: Array) -> Array:
    codes, classes = pd.factorize(values.ravel(), sort=True)
    winners = commonest_code(codes.reshape(values.shape), len(classes))
    return np.append(classes, np.nan).astype(values.dtype)[winners]


def commonest_code(codes: Array, n_classes: int) -> Array:
    """The first of the commonest codes at each point, or -1 unless two refits count there."""
    winners, most = np.full(codes.shape[1:], -1), np.zeros(codes.shape[1:], np.int64)
    for code in range(n_classes):
        votes = (codes == code).sum(axis=0)
        winners[votes > most] = code
        np.maximum(most, votes, out=most)
    return np.where((codes >= 0).sum(axis=0) >= 2, winners, -1)


def quantiles(values: Array, shares: Sequence[float], *, axis: int, least: int = 1) -> list[Array]:
    """Interpolated linearly; NaN, with no warning, where fewer than ``least`` values count."""
    ordered = np.moveaxis(values, axis, -1).copy()
    ordered.sort()  # NaN goes last. With SIMD, this beats numpy.quantile's partition.
    last = np.sum(values == values, axis=axis)[..., None] - 1
    found = []
    for share in shares:
        below, fraction = np.divmod(share * last, 1)
        low, high = (
            np.take_along_axis(ordered, at.astype(np.int64), axis=-1)
            for at in (below, np.minimum(below + 1, last))
        )
        found.append(np.where(last + 1 >= least, low + fraction * (high - low), np.nan)[..., 0])
    return found
