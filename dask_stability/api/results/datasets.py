"""The finished fits of an audit, a curve or a search, as a labelled Dataset."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from dask_stability.api.results.copies import facts_of_copies
from dask_stability.api.results.recorded import recorded
from dask_stability.api.results.variables import DERIVED, OF_A_HORIZON, RESERVED, VARIABLES
from dask_stability.engine.isolation import MOST_WARNINGS, merge_warnings
from dask_stability.errors import InputError, StabilityWarning
from dask_stability.reducers.ensembles.gcv import kind_of_members
from dask_stability.reducers.instability.summary import instability, run_counts
from dask_stability.reducers.out_of_bag import memorises
from dask_stability.reducers.sample_size.pairs import (
    extent,
    figures_of_pairs,
    paired,
    redealt_share,
    variation_over_points,
)
from dask_stability.reducers.views import AT_NEW_POINTS
from dask_stability.store import Selection
from dask_stability.store.index import point_coordinates, to_index
from dask_stability.study import grid
from dask_stability.study.fingerprint import join
from dask_stability.study.outcomes import Outcome, kind_for
from dask_stability.study.plan import OWN_FIT, Candidate, CaughtWarning, KnownArray
from dask_stability.study.resampling import HALVES, SCHEMES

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
    attributes, own_axes = recorded(selection)
    variables, coords = variables | attributes, coords | own_axes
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
    if event := selection.manifest.metadata.get("event"):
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
    about = selection.manifest.metadata.get("facts", {})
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
    if "counts" not in sources or manifest.metadata.get("points_are_named"):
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


#: A half that is never of one class is a little steadier than a true sample; this share is rare.
_MOST_REDEALT = 0.1


def remark_on_coefficients(candidate: Candidate) -> str:
    """Each candidate has its own, which outlasts a later call with another grid."""
    return f"{candidate.key} has fixed coefficients"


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
    coords["has_fixed_coefficients"] = _has_fixed_coefficients(selection)
    facts = {"metric": kind.metric, "outcome": kind.__name__}
    curve = base_dataset(selection, variables=variables, coords=coords, index=index, facts=facts)
    curve.attrs |= facts_of_data(selection) | facts
    curve.attrs["prediction_method"] = attrs["prediction_method"]
    if len(kept := paired(selection.refits)) < len(selection.refits):
        curve = curve.isel(refit=kept)
    _warn_of_redeals(curve)
    curve.attrs |= extent(curve)
    curve.attrs["points"] = "training rows" if "held_out" in curve else "X_eval"
    figures = figures_of_pairs(curve)
    curve = curve.assign({name: figures.variables[name] for name in figures.data_vars})
    # As coordinates, these stay with the figures through any selection of variables.
    return described(curve.assign_coords(variation_over_points(curve)))


def _has_fixed_coefficients(selection: Selection) -> xr.Variable:
    metadata = selection.manifest.metadata
    flags = [bool(metadata.get(remark_on_coefficients(e.candidate))) for e in selection.entries]
    if selection.manifest.layout.has_grid:
        return xr.Variable("candidate", flags)
    return xr.Variable((), flags[0])


def _warn_of_redeals(curve: xr.Dataset) -> None:
    common = [
        f"{share:.0%} at {size:,} rows"
        for size, share in redealt_share(curve).items()
        if share > _MOST_REDEALT
    ]
    if common:
        warnings.warn(
            f"Some deals gave a half only one class, and were made again: {', '.join(common)}. "
            "The figures there describe only samples that hold two. Use larger sizes.",
            StabilityWarning,
            stacklevel=3,
        )


def search_dataset(selection: Selection, index: pd.Index | None = None) -> xr.Dataset:
    coords: dict[str, Any] = {}
    if "leverage" in selection.variables:
        kinds = [kind_of_members(entry.candidate.model) for entry in selection.entries]
        has_grid = selection.manifest.layout.has_grid
        coords["member_kind"] = ("candidate", kinds) if has_grid else kinds[0]
    variables: dict[str, Any] = dict(selection.variables)
    if "sample_weight" in selection.known:
        variables["sample_weight"] = tuple(selection.known["sample_weight"])
    search = base_dataset(selection, variables=variables, coords=coords, index=index)
    choice = selection.manifest.metadata.get("choice", {})  # of the last search, if one made it
    attrs = {"cv": selection.manifest.attrs["cv"]} | choice
    return described(search.assign_attrs({k: v for k, v in attrs.items() if v is not None}))
