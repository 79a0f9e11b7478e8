"""An audit's arrays in the form that scores take, for every method of validation."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from dask_stability.metrics.rows import Meaning, exit_order
from dask_stability.reducers import views
from dask_stability.reducers.bands import require
from dask_stability.study.plan import Array

_KEEP_CENSORING = (
    "Scores of a censored outcome need the coordinates sample_weight, design_weight, follow_up "
    "and had_event. Keep them all."
)


def as_scored(predictions: xr.DataArray, meaning: Meaning) -> xr.DataArray:
    """Labels as positions, and risks with a column for each of the meaning's classes."""
    if meaning.has_labels:
        return _as_codes(predictions, meaning)
    if meaning.has_risks and "classes" not in predictions.dims:
        return predictions.expand_dims("classes")
    if meaning.has_risks and np.any(meaning.classes != predictions["classes"].values):
        return predictions.sel(classes=meaning.classes)
    return predictions


def rows_of(
    audit: xr.Dataset, meaning: Meaning, steps: xr.DataArray | None
) -> dict[str, xr.DataArray]:
    """What `Scored` needs beside the predictions, by the names of its fields."""
    y = views.outcome_of(audit)
    y = y if meaning.classes is None else _as_codes(y, meaning)
    rows = {"y": y, "weights": views.weights_of(audit)} | _censoring_of(audit, meaning)
    return rows if steps is None else rows | {"steps": steps}


def own_labels_of(audit: xr.Dataset, meaning: Meaning) -> dict[str, xr.DataArray]:
    """The same for the original's own labels, which show whether risks imply the labels."""
    if not (meaning.has_risks and "original_labels" in audit):
        return {}
    return {"own_labels": _as_codes(views.along_points(audit["original_labels"]), meaning)}


def _censoring_of(audit: xr.Dataset, meaning: Meaning) -> dict[str, xr.DataArray]:
    if not meaning.is_censored:
        return {}
    _, design_weights, *follow_up = (
        views.along_points(require(audit, name, _KEEP_CENSORING))
        for name in ("sample_weight", "design_weight", "follow_up", "had_event")
    )
    whole = (array.chunk(-1) for array in follow_up)
    exits = xr.apply_ufunc(exit_order, *whole, dask="parallelized", output_dtypes=[np.int64])
    return {"design_weights": design_weights, "exits": exits}


def _as_codes(labels: xr.DataArray, meaning: Meaning) -> xr.DataArray:
    return xr.apply_ufunc(meaning.codes, labels, dask="parallelized", output_dtypes=[float])


def at_once(
    function: Callable[[dict[str, Array]], Any],
    arrays: Mapping[str, xr.DataArray],
    dims: Sequence[Any],
    dtypes: Sequence[Any],
) -> Sequence[xr.DataArray]:
    """Call ``function`` in one task, on all candidates' scores: one method must serve them all."""
    found = xr.apply_ufunc(
        partial(_by_name, function, list(arrays)),
        *(array.chunk(-1) for array in arrays.values()),
        input_core_dims=[array.dims for array in arrays.values()],
        output_core_dims=[dims] * len(dtypes),
        output_dtypes=dtypes,
        dask="parallelized",
    )
    return found if len(dtypes) > 1 else [found]


def _by_name(function: Callable[..., Any], names: Sequence[str], *arrays: Array) -> Any:
    return function(dict(zip(names, arrays, strict=True)))
