"""An audit's finished refits as the Dataset that users study."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from dask_stability import labels
from dask_stability.plan import LABELS
from dask_stability.reducers.instability import PER_POINT, instability, run_counts
from dask_stability.results import base_dataset
from dask_stability.store import Selection

_LAZY = *PER_POINT, "mape_standard_error", "pairwise_standard_error"
_COUNTS = "n_fit_attempts", "n_resample_attempts", "n_rejected_resamples"


def audit_dataset(selection: Selection, index: pd.Index | None = None) -> xr.Dataset:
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
    coords = {"output": attrs["outputs"]} if attrs["outputs"] else {}
    if index is None:
        index = labels.to_index(selection.labels, attrs["index"])
    audit = base_dataset(selection, variables, index, coords, reserved=_LAZY + _COUNTS)
    audit = audit.assign(run_counts(audit))
    if len(selection.refits) < 2:
        return audit
    figures = instability(audit, _LAZY)
    return audit.assign({name: figures.variables[name] for name in _LAZY})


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
