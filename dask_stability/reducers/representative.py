"""The refit that is most like the others."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from dask_stability.plan import Array
from dask_stability.reducers.bands import reduce_points
from dask_stability.reducers.views import holds_labels, predictions_of

_ROUNDING = 1e-12  # relative; two refits are always equally far from their mean, but for this


def representative_refit(audit: xr.Dataset) -> int:
    """The first of those nearest to the refits' mean, or commonest label, over all the points."""
    refits, n_refits = predictions_of(audit)[0], audit.sizes["refit"]
    each = partial(_distances, are_labels=holds_labels(audit))
    core = "refit", "point", "classes", "output"
    found = reduce_points([refits], each, dict, {"distance": {"refit": n_refits}}, core)
    distances = found["distance"].values
    return int(audit["refit"][np.argmax(distances <= distances.min() * (1 + _ROUNDING))])


def _distances(values: Array, *, are_labels: bool) -> dict[str, Any]:
    values = values.reshape(len(values), -1)
    if not are_labels:
        return {"distance": np.square(values - values.mean(axis=0)).sum(axis=1)}
    codes = pd.factorize(values.ravel(), sort=True)[0].reshape(values.shape)
    votes = np.array([(codes == code).sum(axis=0) for code in range(codes.max() + 1)])
    return {"distance": (codes != votes.argmax(axis=0)).sum(axis=1)}
