"""What a search chooses by: the risk that its ``cv`` estimates, and the size that is enough."""

from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from dask_stability.errors import InputError
from dask_stability.reducers.bands import Sums
from dask_stability.reducers.ensembles import members
from dask_stability.reducers.ensembles.gcv import cgcv_risk, gcv_risk
from dask_stability.reducers.ensembles.risk import ecv_risk, holdout_risk
from dask_stability.study.plan import Array

ESTIMATES: dict[str, Any] = {"ecv": ecv_risk, "gcv": gcv_risk, "cgcv": cgcv_risk}
NEGATED = "negated "  # starts the name of a loss that is minus a score


def risk_without_each(search: xr.Dataset, size: int, parts: Array) -> xr.DataArray:
    """The risk at one size with each part of the rows left out in turn, for a jackknife.

    It is lazy, and lies along ``part``. For the GCV family it is the training error, uncorrected.
    """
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
    # A split whose held-out rows are all in one part has no risk without it.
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


def estimated_risk(search: xr.Dataset, n_estimators: Any) -> xr.DataArray:
    """The risk by which candidates are compared. Test rows play no part in it."""
    if "held_out" in search:
        return holdout_risk(search, n_estimators, on="validation")
    return ESTIMATES[search.attrs["cv"]](search, n_estimators)


def risk_curves(result: Any) -> xr.DataArray:
    """The computed risk curves of a fitted search, of members' predictions, or as given."""
    risk = getattr(result, "risk_", result)
    if isinstance(risk, xr.Dataset) and "predictions" in risk:
        largest = risk.attrs.get("max_estimators")  # of the search that made the store
        sizes = None if largest is None else np.arange(1, largest + 1)
        risk = estimated_risk(risk, sizes).assign_attrs(risk.attrs)
    dims = risk.dims if isinstance(risk, xr.DataArray) else ()
    if "n_estimators" not in dims or "split" in dims:
        raise InputError(
            "This needs a fitted EnsembleSearchCV, the result of ensemble_predictions, or one risk "
            f"curve per candidate; got {type(result).__name__}."
        )
    risk = risk if "candidate" in risk.dims else risk.expand_dims("candidate")
    return risk.transpose("candidate", "n_estimators").compute()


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
