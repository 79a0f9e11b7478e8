"""An audit's finished refits as the Dataset that users study."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from dask_stability import labels
from dask_stability.errors import InputError
from dask_stability.plan import LABELS, PROBABILITIES, Label
from dask_stability.reducers.instability import PER_POINT, instability, run_counts
from dask_stability.reducers.out_of_bag import memorises
from dask_stability.results import base_dataset
from dask_stability.store import Selection

_LAZY = *PER_POINT, "mape_standard_error", "pairwise_standard_error"
_COUNTS = "n_fit_attempts", "n_resample_attempts", "n_rejected_resamples"
_COORDINATES = "out_of_bag", "event", "sample_weight"


def audit_dataset(
    selection: Selection, index: pd.Index | None = None, out_of_bag: bool | str = "auto"
) -> xr.Dataset:
    """Assemble the Dataset; ``index`` is the caller's own, which the store may hold as text."""
    attrs = selection.manifest.attrs
    variables: dict[str, Any] = dict(selection.variables)
    variables.setdefault("original_labels", variables["original"])
    coded = ["bootstrap", "original", "original_labels"] if attrs["metric"] == LABELS else []
    for name in coded or {"original_labels"} & set(selection.variables):
        variables[name] = _decoded(variables[name], selection.labels["classes"].values)
    variables |= {name: attrs[name] for name in ("task", "prediction_method", "metric")}
    variables |= _resample_facts(selection)
    if "outcome" in selection.labels:
        variables["outcome"] = tuple(selection.labels["outcome"])
    # These are coordinates so that they outlive any selection, and label what is derived.
    coords: dict[str, Any] = {"out_of_bag": _is_out_of_bag(selection, out_of_bag)}
    if attrs["outputs"]:
        coords["output"] = attrs["outputs"]
    if event := selection.manifest.remarks.get("event"):
        coords["event"] = (), event["label"], {"by": event["by"]}
    if weights := _weights(selection):
        coords["sample_weight"] = tuple(weights)
    if index is None:
        index = labels.to_index(selection.labels, attrs["index"])
    audit = base_dataset(
        selection, variables, index, coords, reserved=_LAZY + _COUNTS + _COORDINATES
    )
    audit = audit.assign(run_counts(audit))
    if len(selection.refits) < 2:
        return audit
    figures = instability(audit, _LAZY)
    return audit.assign({name: figures.variables[name] for name in _LAZY})


def check_out_of_bag(choice: Any, at_training_rows: bool) -> None:
    if not (isinstance(choice, bool | np.bool_) or (isinstance(choice, str) and choice == "auto")):
        raise InputError(f"out_of_bag must be True, False or 'auto'; got {choice!r}.")
    if choice and choice != "auto" and not at_training_rows:
        raise InputError(
            "out_of_bag=True needs predictions at the training rows, but these are at other "
            "points, which no refit saw. Leave it out."
        )


def _is_out_of_bag(selection: Selection, choice: bool | str) -> bool:
    manifest, sources = selection.manifest, selection.sources
    check_out_of_bag(choice, "counts" in sources)
    if not isinstance(choice, str):
        return bool(choice)
    if "counts" not in sources or manifest.remarks.get("points_are_named"):
        return False
    return memorises(
        sources["bootstrap"],
        sources["counts"],
        has_grid=manifest.layout.has_grid,
        has_classes=manifest.attrs["metric"] == PROBABILITIES,
    )


def _weights(selection: Selection) -> Label | None:
    """The weights of the points; NaN where a store of format 1 knows only that there were some."""
    given = selection.manifest.inputs.get("sample_weight", {})
    if (
        "sample_weight" not in selection.labels
        and "values" in given
        and "counts" in selection.sources
    ):
        return Label(("point",), np.full(selection.sources["counts"].shape[-1], np.nan))
    return selection.labels.get("sample_weight")


def _decoded(codes: xr.Variable, classes: Any) -> xr.Variable:
    classes = classes.astype(object) if classes.dtype.kind == "U" else classes
    meta = np.empty((0,) * codes.ndim, classes.dtype)
    return xr.Variable(codes.dims, codes.data.map_blocks(classes.take, meta=meta))


def _resample_facts(selection: Selection) -> dict[str, Any]:
    notes, refits = selection.notes, selection.refits
    rejections = np.zeros(len(refits), np.int64)
    for index, note in notes.items():
        if "rejections" in note and len(refits):  # those of a failed refit pass to the next one
            rejections[min(int(np.searchsorted(refits, index)), len(refits) - 1)] += note[
                "rejections"
            ]
    return {
        "rejections": ("refit", rejections),
        "n_failed_refits": len(selection.failures),
        "n_refits_lacking_class": sum("lacks_class" in note for note in notes.values()),
    }
