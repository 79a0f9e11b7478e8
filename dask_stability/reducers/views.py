"""Pick out of an audit the numbers that a reducer or plot needs, or say what is missing."""

from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from dask_stability.errors import InputError
from dask_stability.plan import PROBABILITIES
from dask_stability.reducers.blocks import require
from dask_stability.reducers.instability import holds_labels, metric_of, predictions_of


class Numbers(NamedTuple):
    """One number per refit and point."""

    refits: xr.DataArray
    original: xr.DataArray
    event: Any  # the class whose probability they are, or None


def holds_probabilities(audit: xr.Dataset) -> bool:
    return metric_of(audit) == PROBABILITIES


def n_classes(audit: xr.Dataset) -> int:
    """How many classes the run had, whichever of them are selected."""
    return int(audit["bootstrap"].attrs.get("n_classes", audit["classes"].size))


def numbers_of(audit: xr.Dataset, class_label: Any = None) -> Numbers:
    """Return numeric predictions, or one class's probabilities: of two, by default the second."""
    refits, original = predictions_of(audit)
    if holds_labels(audit):
        raise InputError(
            "This needs numbers, but the audit holds class labels. Run it with "
            "prediction_method='predict_proba'."
        )
    if not holds_probabilities(audit):
        if class_label is not None:
            raise InputError("class_label applies only to an audit of predict_proba. Leave it out.")
        return Numbers(refits, original, None)
    classes = np.atleast_1d(audit["classes"].values).tolist()
    if class_label is None and len(classes) > 1 and n_classes(audit) > 2:
        raise InputError(
            f"The audit has {n_classes(audit)} classes. Pass class_label=, one of {classes}."
        )
    if class_label is not None and class_label not in classes:
        raise InputError(f"class_label must be one of {classes}; got {class_label!r}.")
    at = classes.index(max(classes) if class_label is None else class_label)
    if "classes" in refits.dims:
        refits, original = refits.isel(classes=at), original.isel(classes=at)
    return Numbers(refits, original, classes[at])


def outcome_of(audit: xr.Dataset, event: Any = None) -> xr.DataArray:
    """Return the observed outcomes; given a class, 1 where it occurred and 0 elsewhere."""
    advice = "This needs the outcomes at the evaluation points. Run the audit with y_eval=."
    outcome = require(audit, "outcome", advice)
    return outcome if event is None else (outcome == event).astype(np.float64)
