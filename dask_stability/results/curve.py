"""A curve's finished pairs as the Dataset that users study."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from dask_stability.errors import StabilityWarning
from dask_stability.inputs.outcomes import kind_for
from dask_stability.plan import Array
from dask_stability.reducers.pairs import figures_of_pairs, redealt_share
from dask_stability.results.audit import decoded, facts_of_data, outcome_coordinates
from dask_stability.results.common import base_dataset, described
from dask_stability.store import Selection

#: A half that is never of one class is a little steadier than a true sample; this share is rare.
_MOST_REDEALT = 0.1


def paired(refits: Array) -> Array:
    """The positions of the refits whose partner is there too."""
    return np.flatnonzero(np.isin(refits ^ 1, refits))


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
    facts = {"metric": kind.metric, "outcome": kind.__name__}
    curve = base_dataset(selection, variables=variables, coords=coords, index=index, facts=facts)
    curve.attrs |= facts_of_data(selection) | facts
    curve.attrs["prediction_method"] = attrs["prediction_method"]
    if len(kept := paired(selection.refits)) < len(selection.refits):
        curve = curve.isel(refit=kept)
    _warn_of_redeals(curve)
    figures = figures_of_pairs(curve)
    return described(curve.assign({name: figures.variables[name] for name in figures.data_vars}))


def _warn_of_redeals(curve: xr.Dataset) -> None:
    shares = redealt_share(curve)
    if common := [f"{s:.0%} at {size:,} rows" for size, s in shares.items() if s > _MOST_REDEALT]:
        warnings.warn(
            f"Some deals gave a half only one class, and were made again: {', '.join(common)}. "
            "The figures there describe only samples that hold two. Use larger sizes.",
            StabilityWarning,
            stacklevel=3,
        )
