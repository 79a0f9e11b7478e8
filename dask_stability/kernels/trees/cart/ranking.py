"""A table as trees see it: each value's place among its column's distinct values."""

from functools import partial
from typing import NamedTuple

import numpy as np

from dask_stability.errors import Unsupported
from dask_stability.kernels.features import Features
from dask_stability.study.plan import Array

SAME_VALUE = np.float32(1e-7)  # scikit-learn never cuts between values as close as this
_LARGEST = float(np.finfo(np.float32).max)


class Ranked(NamedTuple):
    ranks: Array  # [column, row], the points included
    levels: Array  # the distinct values, column after column; each column's last, inf, is a gap
    starts: Array  # where each column's levels start, and where the last ends
    close_spans: Array  # by column: the most that the ranks of values too close to cut may differ
    has_gaps: Array  # by column, as 0 or 1
    most_levels: int


def ranked(features: Features) -> Ranked:
    """Only the columns that no earlier table had are sorted."""

    def build() -> Ranked:
        each = (c.shared("tree ranks", partial(_rank, c.values)) for c in features.columns)
        ranks, levels, spans, gaps = zip(*each, strict=True)
        sizes = list(map(len, levels))
        starts = np.cumsum([0, *sizes])
        return Ranked(
            ranks=np.array(ranks),
            levels=np.concatenate(levels),
            starts=starts,
            close_spans=np.array(spans),
            has_gaps=np.array(gaps, np.uint8),
            most_levels=max(sizes),
        )

    return features.shared("tree ranks", build)


def _rank(values: Array) -> tuple[Array, Array, int, bool]:
    """scikit-learn's trees compare values as float32."""
    if np.fmax.reduce(np.abs(values)) > _LARGEST:
        raise Unsupported("X holds a number too large for float32")
    narrow = np.full(len(values) + 1, np.inf, np.float32)  # the extra one makes sure of a gap level
    np.fmin(values, np.inf, out=narrow[:-1])
    order = narrow.argsort()
    in_order = narrow[order]
    is_new = np.ones(len(narrow), bool)
    np.not_equal(in_order[1:], in_order[:-1], out=is_new[1:])
    ranks = np.empty(len(narrow), np.int32)
    ranks[order] = is_new.cumsum(dtype=np.int32) - 1
    levels = in_order[is_new]
    limits, close_span = levels + SAME_VALUE, 0
    if (levels[1:] <= limits[:-1]).any():
        close_span = int((levels.searchsorted(limits, "right") - np.arange(len(levels))).max()) - 1
    return ranks[:-1], levels, close_span, not is_new[-1]
