"""Standard errors from leaving out each part of the rows in turn."""

import numpy as np

from dask_stability.plan import Array


def standard_error(without_each: Array) -> Array:
    """Of a figure, given its value without each part along the last axis."""
    n_parts = without_each.shape[-1]
    return np.asarray(np.sqrt((n_parts - 1) * without_each.var(axis=-1)))
