"""Quantities."""

import numpy as np
import pandas as pd

from dask_stability.errors import InputError
from dask_stability.inputs import tables
from dask_stability.inputs.outcomes.base import Outcome


class Numbers(Outcome):
    """One number per point, or one for each output."""

    task = "continuous"
    methods = "predict", "decision_function", "callable"
    scores = "mse", "r2", "calibration_slope"

    def _read(self, y: tables.Table) -> None:
        if callable(self.method) and not _is_numeric_vector(y):
            return  # outcomes that only the user's model understands
        values = tables.plain_values(self.name, y)
        if values.dtype.kind == "U":
            raise InputError(
                f"{self.name} holds text, such as {str(values.flat[0])!r}, but the task is "
                "'continuous'. Convert it to numbers, or use a classifier."
            )
        self.target = values.astype(np.float64)


def _is_numeric_vector(y: tables.Table) -> bool:
    values = np.asarray(y)
    return values.ndim == 1 and values.dtype.kind in "biuf" and not pd.isna(values).any()
