"""What the Datasets of audits and searches share: coordinates, and an account of the run."""

import warnings
from collections.abc import Collection, Mapping
from typing import Any

import pandas as pd
import xarray as xr

from dask_stability import grid, labels
from dask_stability.engine.isolation import merge_warnings
from dask_stability.errors import StabilityWarning
from dask_stability.store import Selection

_DIMS = "refit", "split", "classes", "output", "test_point", "settings"
#: Names that reducers give to their own results.
_REDUCED = "score", "threshold", "step", "group", "mean", "lower", "upper", "mape", "risk", "method"


def base_dataset(
    selection: Selection,
    variables: Mapping[str, Any],
    index: pd.Index,
    coords: Mapping[str, Any],
    reserved: Collection[str] = (),
) -> xr.Dataset:
    """Label the variables. Users' own names give way to any that the library uses."""
    taken = {*variables, *reserved, *_DIMS, *_REDUCED, "point"}
    coords = {**coords, "refit": selection.refits}
    if "classes" in selection.labels:
        classes = selection.labels["classes"].values
        coords["classes"] = classes.astype(str) if classes.dtype.kind == "O" else classes
    if selection.manifest.layout.has_grid:
        coords |= grid.coordinates([entry.candidate for entry in selection.entries], taken)
    dataset = xr.Dataset(variables, coords, _account(selection))
    for name in {"bootstrap", "predictions", "test_predictions"} & set(variables):
        # On the array itself, where they outlive a selection of classes or of variables.
        facts = {
            "n_classes": len(coords.get("classes", ())),
            "metric": selection.manifest.attrs.get("metric"),
        }
        dataset.variables[name].attrs = {key: fact for key, fact in facts.items() if fact}
    return dataset.assign_coords(labels.point_coordinates(index, taken | set(coords)))


def _account(selection: Selection) -> dict[str, Any]:
    manifest = selection.manifest
    warned = merge_warnings(selection.warnings).most_common(20)
    return {
        "kind": manifest.kind,
        "model": manifest.attrs["model"],
        "engine": ", ".join(dict.fromkeys(entry.engine for entry in selection.entries)),
        "random_state": manifest.seed,
        "resampling": manifest.attrs["resampling"],
        "n_training_rows": manifest.attrs["n_training_rows"],
        "versions": ", ".join(f"{name} {number}" for name, number in manifest.versions.items()),
        "failures": [f"refit {index}: {cause}" for index, cause in selection.failures.items()],
        "warnings": [
            f"{': '.join(text.split(':', 2)[1:])} ({count} fits)" for text, count in warned
        ],
    }


def warn_of_failures(result: xr.Dataset) -> None:
    """Leaving refits out conditions every figure on success, so it is never done quietly."""
    if failures := result.attrs["failures"]:
        warnings.warn(
            f"{len(failures)} of {len(failures) + result.sizes['refit']} refits failed and are "
            "left "
            f"out, so the figures describe only those that succeeded. The first was {failures[0]}",
            StabilityWarning,
            stacklevel=4,
        )
