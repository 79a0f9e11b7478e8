"""The caller's own resamples."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from dask_stability.errors import InputError, check_count
from dask_stability.study.plan import Array
from dask_stability.study.resampling.base import RowResampler


class GivenResamples(RowResampler):
    """The caller's own row positions, one sequence per refit."""

    name = "given"

    def __init__(self, resamples: Iterable[Any], n_rows: int, codes: Array | None) -> None:
        self.resamples = [np.asarray(rows) for rows in resamples]
        check_count("The number of resamples", len(self.resamples), 2)
        for index, rows in enumerate(self.resamples):
            if rows.ndim != 1 or rows.size == 0 or rows.dtype.kind not in "iu":
                raise InputError(
                    f"resamples[{index}] must be a non-empty sequence of integer row positions; "
                    f"got {rows.dtype} values of shape {rows.shape}."
                )
            if rows.min() < 0 or rows.max() >= n_rows:
                raise InputError(
                    f"resamples[{index}] runs from {rows.min()} to {rows.max()}, but row positions "
                    f"run from 0 to {n_rows - 1}. Subtract 1 from positions that come from R."
                )
        super().__init__(n_rows, n_refits=len(self.resamples), codes=codes)

    @property
    def has_copies(self) -> bool:
        return any(len(np.unique(rows)) < len(rows) for rows in self.resamples)

    def rows(self, refit: int) -> Array:
        return self.resamples[refit].astype(np.int64, copy=False)
