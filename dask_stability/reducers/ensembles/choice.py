"""What a search chooses by: the risk that its ``cv`` estimates, and the size that is enough."""

from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from dask_stability.reducers.bands import Sums
from dask_stability.reducers.ensembles import members
from dask_stability.reducers.ensembles.gcv import cgcv_risk, gcv_risk
from dask_stability.reducers.ensembles.risk import ecv_risk, holdout_risk
from dask_stability.study.plan import Array


def risk_without_each(search: xr.Dataset, size: int, parts: Array) -> xr.DataArray:
    """Along ``part``, lazily. For the GCV family it is the training error, uncorrected."""
    weights, n_parts = members.weights_of(search), int(parts.max()) + 1
    if "held_out" in search:
        weights = search["held_out"] * weights
    unseen = [search["counts"]] if search.attrs["cv"] == "ecv" else []
    risk = members.reduce_residuals(
        search["predictions"],
        search["outcome"],
        [weights, xr.DataArray(parts, dims="point"), *unseen],
        partial(_by_part, np.array(size), n_parts),
        _without_each,
        np.arange(n_parts),
    )["risk"].rename(n_estimators="part")
    # A split whose rows are all in the part has no say.
    return risk.mean("split", skipna=True) if "split" in risk.dims else risk


def _by_part(
    size: Array,
    n_parts: int,
    residuals: Array,
    weights: Array,
    parts: Array,
    counts: Array | None = None,
) -> dict[str, Any]:
    if counts is None:
        used = weights > 0
        single, limit = members.pair_moments(residuals.compress(used, axis=1))
    else:
        used, (single, limit) = members.unseen_moments(residuals, counts, weights)
    losses = members.on_line(single, limit, size)
    return {
        "loss": np.bincount(parts[used], losses * weights[used], n_parts),
        "weight": np.bincount(parts[used], weights[used], n_parts),
        "n": used.sum(),
    }


def _without_each(sums: Sums) -> dict[str, Array]:
    loss, weight = (sums[name].sum() - sums[name] for name in ("loss", "weight"))
    return {"risk": loss / np.where(weight > 0, weight, np.nan)}


ESTIMATES: dict[str, Any] = {"ecv": ecv_risk, "gcv": gcv_risk, "cgcv": cgcv_risk}


def estimated_risk(search: xr.Dataset, n_estimators: Any, cv: Any = None) -> xr.DataArray:
    """The risk by which candidates are compared. Test rows play no part in it."""
    if "held_out" in search:
        return holdout_risk(search, n_estimators, on="validation")
    return ESTIMATES[cv or search.attrs["cv"]](search, n_estimators)


NEGATED = "negated "


def score_name(scoring: Any) -> str:
    return scoring if isinstance(scoring, str) else "score"


def loss_name(scoring: Any) -> str:
    """What minus the score is called."""
    name = score_name(scoring).replace("_", " ")
    return name.removeprefix("neg ") if name.startswith("neg ") else NEGATED + name


def enough_members(curves: Array, tol: float) -> Array:
    """For each curve over sizes 1, 2, ...: the first size within ``tol`` of the last."""
    last = curves[:, -1:]
    return np.asarray((curves <= last + tol * np.abs(last)).argmax(axis=1) + 1)
