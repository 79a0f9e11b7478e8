"""A curve's finished pairs as the Dataset that users study."""

import warnings
from typing import Any

import pandas as pd
import xarray as xr

from dask_stability.errors import StabilityWarning
from dask_stability.inputs.outcomes import kind_for
from dask_stability.plan import Candidate
from dask_stability.reducers.pairs import (
    extent,
    figures_of_pairs,
    paired,
    redealt_share,
    variation_over_points,
)
from dask_stability.results.audit import decoded, facts_of_data, outcome_coordinates
from dask_stability.results.common import base_dataset, described
from dask_stability.store import Selection

#: A half that is never of one class is a little steadier than a true sample; this share is rare.
_MOST_REDEALT = 0.1


def remark_on_coefficients(candidate: Candidate) -> str:
    """Each candidate has its own, which outlasts a later call with another grid."""
    return f"{candidate.key} has fixed coefficients"


def curve_dataset(selection: Selection, index: pd.Index | None = None) -> xr.Dataset:
    attrs = selection.manifest.attrs
    kind = kind_for(attrs["task"], attrs["prediction_method"])
    variables: dict[str, Any] = dict(selection.variables)
    variables["n_failed_pairs"] = len({refit // 2 for refit in selection.failures})
    if "bootstrap" in kind.coded_fields:
        classes = selection.known["classes"].values
        variables["half_predictions"] = decoded(variables["half_predictions"], classes)
    # These are few, and are needed at once for the warning.
    variables["n_redeals"] = variables["n_redeals"].dims, selection.sources["n_redeals"][:]
    coords = outcome_coordinates(selection) | {"train_size": selection.known["train_size"].values}
    coords["has_fixed_coefficients"] = _has_fixed_coefficients(selection)
    facts = {"metric": kind.metric, "outcome": kind.__name__}
    curve = base_dataset(selection, variables=variables, coords=coords, index=index, facts=facts)
    curve.attrs |= facts_of_data(selection) | facts
    curve.attrs["prediction_method"] = attrs["prediction_method"]
    if len(kept := paired(selection.refits)) < len(selection.refits):
        curve = curve.isel(refit=kept)
    _warn_of_redeals(curve)
    curve.attrs |= extent(curve)
    curve.attrs["points"] = "training rows" if "held_out" in curve else "X_eval"
    figures = figures_of_pairs(curve)
    curve = curve.assign({name: figures.variables[name] for name in figures.data_vars})
    # As coordinates, these stay with the figures through any selection of variables.
    return described(curve.assign_coords(variation_over_points(curve)))


def _has_fixed_coefficients(selection: Selection) -> xr.Variable:
    remarks = selection.manifest.remarks
    flags = [bool(remarks.get(remark_on_coefficients(e.candidate))) for e in selection.entries]
    if selection.manifest.layout.has_grid:
        return xr.Variable("candidate", flags)
    return xr.Variable((), flags[0])


def _warn_of_redeals(curve: xr.Dataset) -> None:
    common = [
        f"{share:.0%} at {size:,} rows"
        for size, share in redealt_share(curve).items()
        if share > _MOST_REDEALT
    ]
    if common:
        warnings.warn(
            f"Some deals gave a half only one class, and were made again: {', '.join(common)}. "
            "The figures there describe only samples that hold two. Use larger sizes.",
            StabilityWarning,
            stacklevel=3,
        )
