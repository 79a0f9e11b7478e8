"""Which models a report describes, and the class and threshold that it describes them by."""

from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from dask_stability.errors import InputError
from dask_stability.metrics.rows import EventSource
from dask_stability.reducers import views
from dask_stability.reducers.instability.summary import mape_of_each_class
from dask_stability.reducers.validation.held_out import N_DRAWS
from dask_stability.reducers.views import event_of, study_of

#: Each has a page's worth of plots. More named models than this are treated as a grid is.
_MOST_MODELS = 4
#: In predictions. Scoring a million takes over half a second of one core.
_MOST_SHOWN_WHOLE, _PREVIEWED = 4_000_000, 2_000_000
_TENSORS = "bootstrap", "original", "original_labels", "counts", "cross_validated"
_OF_MODELS = "candidate", "horizon", "output", "train_size"
_LEAST_POINTS = 2_000  # below which a preview would be mostly noise
_LEAST_REFITS, _ENOUGH_REFITS = 20, 100
_MOST_READ = 20_000_000  # predictions, about a second's worth: a chosen refit is read whole


class Events(NamedTuple):
    """The classes whose risks are shown, of which most plots need only the first; and why."""

    labels: list[Any]
    note: str = ""


@dataclass(frozen=True)
class Subject:
    """One candidate's predictions of one output, and their ``position`` among those shown."""

    audit: xr.Dataset
    position: dict[str, int]
    name: str  # empty if the audit holds nothing else
    events: Events

    @property
    def is_frozen(self) -> bool:
        return bool(self.audit.coords.get("is_frozen", False))

    def title(self, topic: str) -> str:
        return f"{topic}: {self.name}" if self.name else topic


def choose_events(audit: xr.Dataset, class_label: Any) -> Events:
    if not study_of(audit).outcome.has_risks:
        if class_label is not None and not study_of(audit).outcome.has_labels:
            views.numbers_of(audit, class_label)  # refuses it
        return Events([class_label])
    event = event_of(audit, class_label)
    if study_of(audit).outcome.is_censored and event.label != 1:
        raise InputError(
            "The report of a censored outcome is about the risk of the event, which is class 1. "
            "Leave class_label out, and keep that class."
        )
    if event.source != EventSource.UNKNOWN:
        return Events([event.label])
    if event.label is not None:
        note = "Nothing says which class is the event, so what depends on it is shown for both."
        return Events(sorted(event.classes, reverse=True), note)
    mape = mape_of_each_class(audit, "mape").compute()
    least_stable = event.classes[mape.mean(set(mape.dims) - {"classes"}).values.argmax()]
    return Events([least_stable], f"Plots show the least stable class, {least_stable}.")


def has_curves(audit: xr.Dataset) -> bool:
    """Whether predictions are on the scale of the outcome, and so have a calibration curve."""
    return study_of(audit).outcome.has_risks or not study_of(audit).n_classes


def has_named_models(audit: xr.Dataset) -> bool:
    return "candidate" in audit.coords and audit["candidate"].dtype.kind in "OUT"


def candidates_shown(audit: xr.Dataset) -> list[int]:
    """The positions of those that get sections of their own."""
    if has_named_models(audit) and audit.sizes["candidate"] <= _MOST_MODELS:
        return list(range(audit.sizes["candidate"]))
    return [int(np.nanargmax(audit["score"].values)) if "score" in audit.data_vars else 0]


def outputs_of(audit: xr.Dataset) -> list[tuple[dict[str, int], str]]:
    """The position and name of each output or horizon; both are empty if there is one."""
    if "horizon" in audit.dims:
        times = enumerate(audit["horizon"].values)
        return [({"horizon": at}, f"by time {time:,.6g}") for at, time in times]
    if "output" not in audit.dims:
        return [({}, "")]
    return [({"output": at}, f"output {name}") for at, name in enumerate(audit["output"].values)]


def subjects(audit: xr.Dataset, events: Events) -> list[Subject]:
    """Each of the audit's models, output by output."""
    candidates: list[tuple[dict[str, int], str]] = [({}, "")]
    if "candidate" in audit.dims:
        candidates = [({"candidate": at}, name) for at, name in enumerate(audit["settings"].values)]
    return [
        Subject(
            audit=views.with_centre(audit.isel(candidate | output)),
            position=candidate | output,
            name=", ".join(filter(None, [candidate_name, output_name])),
            events=events,
        )
        for output, output_name in outputs_of(audit)
        for candidate, candidate_name in candidates
    ]


def preview(result: xr.Dataset) -> tuple[xr.Dataset, list[str]]:
    """As much of a result as can be shown at once, and a sentence if that is not all of it."""
    n_refits, n_points = result.sizes["refit"], result.sizes.get("point", 1)
    n_models = prod(result.sizes.get(dim, 1) for dim in _OF_MODELS)
    most = _PREVIEWED // n_models
    # Held-out scores take as long as those of so many refits, however few the audit has.
    is_held_out = "cross_validated" in result or ("outcome" in result and "counts" not in result)
    least_work = N_DRAWS * (is_held_out and "original" in result)
    if max(n_refits, least_work) * n_points * n_models <= _MOST_SHOWN_WHOLE:
        return result, []
    affordable = np.clip(_MOST_READ // (n_points * n_models), _LEAST_REFITS, _ENOUGH_REFITS)
    some_refits = min(n_refits, max(most // n_points, int(affordable)) // 2 * 2)  # whole pairs
    some_points = min(n_points, max(most // max(some_refits, least_work), _LEAST_POINTS))
    if (some_refits, some_points) == (n_refits, n_points):
        return result, []
    # At random, since tables are often sorted, or alternate between cases and controls.
    chosen = np.sort(np.random.default_rng(0).choice(n_points, some_points, replace=False))
    part = result.isel(refit=slice(some_refits), point=chosen)
    if some_refits * some_points * n_models <= _MOST_SHOWN_WHOLE:  # read the store only once
        part = part.assign(part[[name for name in _TENSORS if name in part]].compute().data_vars)
    return part, [
        f"This is a quick preview, from {some_refits:,} of the {n_refits:,} refits and "
        f"{some_points:,} of the {n_points:,} cases, so it is less precise. Every method and "
        "report uses them all."
    ]
