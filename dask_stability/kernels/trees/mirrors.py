"""Pairs of columns that are each other's opposite in a draw, as a one-hot pair is.

They offer the same cut, so when sums are not exact, rounding alone chooses between them, and a
kernel does not round as scikit-learn does. That shows, and biases the figures, only at a point
where they are not opposite, such as one whose category the draw lacks.
"""

from functools import partial

import numpy as np

from dask_stability.kernels.features import Column, Features
from dask_stability.study.plan import Array

_MARK_BITS = 30  # so that a sum of marks is exact, and equal for other rows only by a freak


def part_at_some_point(features: Features, counts: Array) -> bool:
    """Whether two columns of two values are opposite in the draw, and not at every point."""
    if not isinstance(features.points, slice):  # an inner fold, whose points give only a score
        return False
    highs, marks = features.shared("two-valued", partial(_two_valued, features))
    if len(highs) < 2:
        return False
    drawn = marks * (counts > 0)
    sums, total = highs[:, : len(counts)] @ drawn, drawn.sum()
    varying = np.flatnonzero((sums > 0) & (sums < total))
    pairs = np.argwhere(sums[varying, None] + sums[varying] == total)
    at_points = highs[:, features.points]
    return any((at_points[first] == at_points[second]).any() for first, second in varying[pairs])


def _two_valued(features: Features) -> tuple[Array, Array]:
    """A row of 0 and 1 for each such column, and a random whole number for each training row."""
    found = (column.shared("is high", partial(_is_high, column)) for column in features.columns)
    highs = np.array([is_high for is_high in found if is_high is not None], np.float64)
    marks = np.random.default_rng(0).integers(2**_MARK_BITS, size=features.n_rows)
    return highs, marks.astype(np.float64)


def _is_high(column: Column) -> Array | None:
    is_high = column.values == column.values.max()
    return is_high if (is_high | (column.values == column.values.min())).all() else None
