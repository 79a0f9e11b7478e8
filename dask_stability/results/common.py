"""What the Datasets of every kind of run share: coordinates, and an account of the run."""

import warnings
from collections.abc import Mapping
from typing import Any

import pandas as pd
import xarray as xr

from dask_stability.engine.isolation import MOST_WARNINGS, merge_warnings
from dask_stability.errors import StabilityWarning
from dask_stability.inputs import grid
from dask_stability.inputs.index import point_coordinates, to_index
from dask_stability.plan import OWN_FIT, CaughtWarning
from dask_stability.results.variables import RESERVED, VARIABLES
from dask_stability.store import Selection

_ALL_DECLINED = "the kernel left every resample to the estimator"
_OBSERVED = "outcome", "test_outcome", "held_out"
_PREDICTIONS = {"bootstrap", "half_predictions", "predictions", "test_predictions"}


def base_dataset(
    selection: Selection,
    *,
    variables: Mapping[str, Any],
    coords: Mapping[str, Any],
    index: pd.Index | None,
    facts: Mapping[str, Any] = {},
) -> xr.Dataset:
    """Label the variables; ``index`` is the caller's own, which the store may hold as text.

    ``facts`` go on the predictions themselves, to outlive a selection of classes or variables.
    """
    manifest, known = selection.manifest, selection.known
    coords = {**coords, "refit": selection.refits}
    taken = RESERVED[manifest.kind] | set(variables)
    if "classes" in known:
        classes = known["classes"].values
        coords["classes"] = classes.astype(str) if classes.dtype.kind == "O" else classes
        facts = {**facts, "n_classes": len(classes)}
    if manifest.layout.has_grid:
        coords |= grid.coordinates(
            [entry.candidate for entry in selection.entries], taken | set(coords)
        )
    observed = {name: tuple(known[name]) for name in _OBSERVED if name in known}
    dataset = xr.Dataset({**variables, **observed}, coords, _account(selection))
    for name in _PREDICTIONS & set(variables):
        dataset.variables[name].attrs = dict(facts)
    index = to_index(known, manifest.attrs["index"]) if index is None else index
    return dataset.assign_coords(point_coordinates(index, taken | set(coords)))


def described(dataset: xr.Dataset) -> xr.Dataset:
    """Give each variable its description, in place."""
    for name, variable in dataset.variables.items():
        if text := VARIABLES[dataset.attrs["kind"]].get(str(name)):
            variable.attrs = variable.attrs | {"description": text}
    return dataset


def _account(selection: Selection) -> dict[str, Any]:
    manifest = selection.manifest
    commonest = merge_warnings(selection.warnings).most_common(MOST_WARNINGS)
    warned = [(CaughtWarning.parse(text), count) for text, count in commonest]
    return {
        "kind": manifest.kind,
        "model": manifest.attrs["model"],
        **_engines(selection),
        "random_state": manifest.seed,
        "resampling": manifest.attrs["resampling"],
        "n_training_rows": manifest.attrs["n_training_rows"],
        "versions": ", ".join(f"{name} {number}" for name, number in manifest.versions.items()),
        "failures": [f"refit {index}: {cause}" for index, cause in selection.failures.items()],
        "warnings": [f"{each.category}: {each.message} ({count} fits)" for each, count in warned],
    }


def _engines(selection: Selection) -> dict[str, str]:
    """A kernel that left every refit to the estimator is not named."""
    counts, entries = selection.engines, selection.entries
    named = (entry.engine if counts[entry.engine] else OWN_FIT for entry in entries)
    reasons = (e.reason if counts[e.engine] else _ALL_DECLINED for e in entries)
    found = {
        "engine": ", ".join(dict.fromkeys(named)),
        "engine_reason": "; ".join(filter(None, dict.fromkeys(reasons))),
    }
    if all(entry.format_version >= 3 or entry.engine == OWN_FIT for entry in entries):
        found["refits_by_engine"] = ", ".join(f"{name}: {n}" for name, n in counts.items())
    return found


def warn_of_failures(result: xr.Dataset) -> None:
    """Leaving refits out conditions every figure on success, so it is never done quietly."""
    if failures := result.attrs["failures"]:
        n_failed, n_kept = len(failures), result.sizes["refit"]
        lost = f"{n_failed} of {n_failed + n_kept} refits failed and are left out"
        if result.attrs["kind"] == "curve":
            n_failed = int(result["n_failed_pairs"])
            lost = f"{n_failed} of {n_failed + n_kept // 2} pairs had a failure and are left out"
        warnings.warn(
            f"{lost}, so the figures describe only those that succeeded. The first was "
            f"{failures[0]}",
            StabilityWarning,
            stacklevel=4,
        )
