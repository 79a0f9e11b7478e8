"""An audit's finished refits as the Dataset that users study."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from dask_stability.errors import InputError
from dask_stability.fingerprint import join
from dask_stability.inputs.outcomes import Outcome, kind_for
from dask_stability.plan import KnownArray
from dask_stability.reducers.instability import instability, run_counts
from dask_stability.reducers.out_of_bag import memorises
from dask_stability.reducers.views import AT_NEW_POINTS
from dask_stability.resampling import HALVES, SCHEMES
from dask_stability.results.common import base_dataset, described
from dask_stability.results.copies import facts_of_copies
from dask_stability.results.recorded import recorded
from dask_stability.results.variables import DERIVED, OF_A_HORIZON
from dask_stability.store import Selection


def audit_dataset(
    selection: Selection, index: pd.Index | None = None, out_of_bag: bool | str = "auto"
) -> xr.Dataset:
    attrs = selection.manifest.attrs
    kind = kind_for(attrs["task"], attrs["prediction_method"])
    variables: dict[str, Any] = dict(selection.variables)
    for name in kind.coded_fields:
        variables[name] = decoded(variables[name], selection.known["classes"].values)
    variables.setdefault("original_labels", variables["original"].copy(deep=False))
    variables |= {name: attrs[name] for name in ("task", "prediction_method", "metric")}
    variables |= _resample_facts(selection)
    # These are coordinates so that they outlive any selection, and label what is derived.
    coords: dict[str, Any] = {"out_of_bag": _out_of_bag(selection, kind, out_of_bag)}
    coords |= outcome_coordinates(selection)
    insides, own_axes = recorded(selection)
    variables, coords = variables | insides, coords | own_axes
    facts = {"metric": kind.metric, "outcome": kind.__name__}
    audit = base_dataset(selection, variables=variables, coords=coords, index=index, facts=facts)
    audit.attrs |= facts_of_data(selection) | facts_of_copies(selection)
    audit.attrs |= {
        name: attrs[name] for name in ("recorded", "feature_prefixes") if attrs.get(name)
    }
    audit = audit.assign(run_counts(audit))
    if len(selection.refits) >= 2:
        figures = instability(audit, list(DERIVED))
        audit = audit.assign({name: figures.variables[name] for name in DERIVED})
    return described(audit)


def outcome_coordinates(selection: Selection) -> dict[str, Any]:
    """The outputs, event, weights and follow-up, as far as the run has them."""
    attrs, coords = selection.manifest.attrs, dict[str, Any]()
    if attrs["outputs"]:
        coords["output"] = attrs["outputs"]
    if event := selection.manifest.remarks.get("event"):
        coords["event"] = (), event["label"], {"by": event["by"]}
    if weights := _weights(selection):
        coords["sample_weight"] = tuple(weights)
    if attrs.get("horizon") is not None:
        censored = {name: tuple(known) for name, known in selection.known.items()}
        censored["horizon"] = (), attrs["horizon"]
        for name in OF_A_HORIZON.keys() & censored:
            coords[name] = *censored[name], {"description": OF_A_HORIZON[name]}
    return coords


def facts_of_data(selection: Selection) -> dict[str, Any]:
    about = selection.manifest.remarks.get("facts", {})
    return {name: fact for name, fact in about.items() if fact not in (None, [])}


def check_out_of_bag(choice: Any, at_training_rows: bool) -> None:
    if not (isinstance(choice, bool | np.bool_) or (isinstance(choice, str) and choice == "auto")):
        raise InputError(f"out_of_bag must be True, False or 'auto'; got {choice!r}.")
    if choice and choice != "auto" and not at_training_rows:
        raise InputError(
            "out_of_bag=True needs predictions at the training rows, but these are at other "
            "points, which no refit saw. Leave it out."
        )


def _out_of_bag(selection: Selection, kind: type[Outcome], choice: bool | str) -> xr.Variable:
    is_out_of_bag = _is_out_of_bag(selection, kind, choice)
    needs_no_counts = is_out_of_bag and "counts" not in selection.sources
    return xr.Variable((), is_out_of_bag, AT_NEW_POINTS if needs_no_counts else {})


def _is_out_of_bag(selection: Selection, kind: type[Outcome], choice: bool | str) -> bool:
    manifest, sources = selection.manifest, selection.sources
    check_out_of_bag(choice, "counts" in sources)
    if not isinstance(choice, str):
        return bool(choice)
    if SCHEMES[manifest.attrs["resampling"]].kind == HALVES:
        return True  # with half the rows, refits differ from the original by more than chance
    if "counts" not in sources or manifest.remarks.get("points_are_named"):
        return False
    return memorises(
        sources["bootstrap"],
        sources["counts"],
        are_regressions=[_is_regression(entry.candidate.model) for entry in selection.entries],
        has_grid=manifest.layout.has_grid,
        has_classes=kind.axis == "classes",
    )


def _is_regression(model: Mapping[str, str], part: str = "") -> bool:
    """Whether a described model is a linear one, at the end of any pipelines and searches."""
    name = model.get(part, "")
    if name in ("sklearn.pipeline.Pipeline", "imblearn.pipeline.Pipeline"):
        n_steps = int(model[join(part, "steps")].removesuffix(" items"))
        return _is_regression(model, join(part, f"steps.{n_steps - 1}.1"))
    if name.startswith("sklearn.model_selection."):
        return _is_regression(model, join(part, "estimator"))
    return name.startswith(("sklearn.linear_model.", "sksurv.linear_model."))


def _weights(selection: Selection) -> KnownArray | None:
    """The weights of the points; NaN where a store of format 1 knows only that there were some."""
    was_weighted = "values" in selection.manifest.inputs.get("sample_weight", {})
    if was_weighted and "counts" in selection.sources and "sample_weight" not in selection.known:
        return KnownArray(("point",), np.full(selection.sources["counts"].shape[-1], np.nan))
    return selection.known.get("sample_weight")


def decoded(codes: xr.Variable, classes: Any) -> xr.Variable:
    classes = classes.astype(object) if classes.dtype.kind == "U" else classes
    meta = np.empty((0,) * codes.ndim, classes.dtype)
    return xr.Variable(codes.dims, codes.data.map_blocks(classes.take, meta=meta))


def _resample_facts(selection: Selection) -> dict[str, Any]:
    notes, refits = selection.notes, selection.refits
    rejections = np.zeros(len(refits), np.int64)
    for index, note in notes.items():
        if "rejections" in note and len(refits):  # those of a failed refit pass to the next one
            at = min(int(np.searchsorted(refits, index)), len(refits) - 1)
            rejections[at] += note["rejections"]
    return {
        "rejections": ("refit", rejections),
        "n_failed_refits": len(selection.failures),
        "n_refits_lacking_class": sum("lacks_class" in note for note in notes.values()),
    }
