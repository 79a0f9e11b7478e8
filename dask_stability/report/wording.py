"""An audit's figures in plain words, for the report and the command line."""

from typing import Any

import numpy as np
import xarray as xr

from dask_stability.reducers.instability import holds_labels
from dask_stability.reducers.views import holds_probabilities

MAPE_NOTE = (
    "MAPE is the mean absolute prediction error: the distance between a refit's prediction and the "
    "original model's, in the units of the prediction. It is not a percentage error. Standard "
    "errors show what another set of resamples of the same data would change."
)


def number(value: Any) -> str:
    """Three significant digits, but never an exponent for an everyday size."""
    value = np.asarray(value).item()
    if not isinstance(value, float):
        return f"{value:,}" if type(value) is int else str(value)
    if np.isnan(value):
        return "undefined"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:#.3g}".rstrip(".")


def finding(audit: xr.Dataset, summary: xr.Dataset, subject: str = "") -> str:
    """The main result, in one sentence."""
    mape, error = float(summary["mape"]), float(summary["mape_standard_error"])
    if holds_labels(audit):
        moved = f"changes the predicted class{subject} of {number(100 * mape)}% of cases"
    elif holds_probabilities(audit):
        moved = f"moves a predicted probability by {number(100 * mape)} percentage points"
    else:
        moved = f"moves a prediction{subject} by {number(mape)}"
    scale = 100 if holds_labels(audit) or holds_probabilities(audit) else 1
    return (
        f"Training on another sample of the same size {moved} on average (standard error "
        f"{number(scale * error)}, from {audit.sizes['refit']:,} refits)."
    )


def figure_rows(audit: xr.Dataset, summary: xr.Dataset) -> list[list[str]]:
    """Each figure's name, value and standard error."""
    if holds_labels(audit):
        pairs, spread = "two refits disagree", "Share outside the commonest class"
    else:
        pairs, spread = "squared gap between two refits", "Variance at a point"
    rows = [
        ("MAPE", "mape", "mape_standard_error"),
        (f"Pairwise instability ({pairs})", "pairwise_mean", "pairwise_standard_error"),
        (f"{spread}: mean", "instability_mean", None),
        (f"{spread}: 90th percentile", "instability_p90", None),
        (f"{spread}: largest", "instability_max", None),
    ]
    return [
        [name, number(summary[value]), number(summary[error]) if error else ""]
        for name, value, error in rows
    ]
