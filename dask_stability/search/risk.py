"""The risk curve that each kind of ``cv`` reads from a search's members."""

from typing import Any

import xarray as xr

from dask_stability.reducers.gcv import cgcv_risk, gcv_risk
from dask_stability.reducers.risk import ecv_risk, holdout_risk

ESTIMATES: dict[str, Any] = {"ecv": ecv_risk, "gcv": gcv_risk, "cgcv": cgcv_risk}


def estimated_risk(search: xr.Dataset, n_estimators: Any, cv: Any = None) -> xr.DataArray:
    """The risk by which candidates are compared. Test rows play no part in it."""
    if "held_out" in search:
        return holdout_risk(search, n_estimators, on="validation")
    return ESTIMATES[cv or search.attrs["cv"]](search, n_estimators)
