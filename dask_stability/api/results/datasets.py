"""The finished fits of an audit, a curve or a search, as a labelled Dataset."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from dask_stability.api.resampling import AVOIDED, LEAKED, REJECTED, facts_of_copies
from dask_stability.api.results.held_out import FOLDS, HeldOut, frozen_key
from dask_stability.api.results.recorded import recorded
from dask_stability.api.results.variables import DERIVED, OF_A_HORIZON, RESERVED, VARIABLES
from dask_stability.engine.isolation import MOST_WARNINGS, merge_warnings
from dask_stability.errors import InputError, warn
from dask_stability.fitting.inner_cv import UNTRACED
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
from dask_stability.store.encoding import point_coordinates, to_index
from dask_stability.store.tensor import Selection
from dask_stability.study import grid
from dask_stability.study.fingerprint import join
from dask_stability.study.plan import OWN_FIT, Candidate, CaughtWarning
from dask_stability.study.study import SITES, prefix_of_test

_ALL_DECLINED = "the kernel left every resample to the estimator"
_OBSERVED = "outcome", "test_outcome", "held_out"
_PREDICTIONS = {"bootstrap", "half_predictions", "predictions", "test_predictions"}


def base_dataset(
    selection: Selection,
    *,
    variables: Mapping[str, Any],
    coords: Mapping[str, Any],
    index: pd.Index | None,
    copies: Mapping[str, str] = {},
) -> xr.Dataset:
    """Label the variables; ``index`` is the caller's own, which the store may hold as text."""
    manifest, known = selection.manifest, selection.known
    coords = {**coords, "refit": selection.refits}
    taken = RESERVED[manifest.kind] | set(variables)
    if "classes" in known:
        classes = known["classes"].values
        coords["classes"] = classes.astype(str) if classes.dtype.kind == "O" else classes
    if manifest.layout.has_grid:
        coords |= grid.coordinates(
            [entry.candidate for entry in selection.entries], taken | set(coords)
        )
    observed = {name: tuple(known[name]) for name in _OBSERVED if name in known}
    study = manifest.study.with_design(
        harmed_by_copies=copies.get(AVOIDED) or copies.get(LEAKED, "")
    )
    if study.design.inner_cv == "grouped" and any(UNTRACED in text for text in selection.warnings):
        study = study.with_design(inner_cv="identical")
    carried = {"study": study.to_json()}
    dataset = xr.Dataset(
        {**variables, **observed}, coords, _account(selection) | {**copies, **carried}
    )
    for name in _PREDICTIONS & set(variables):  # so that it outlives the Dataset's own attrs
        dataset.variables[name].attrs = dict(carried)
    index = to_index(known, manifest.attrs["index"]) if index is None else index
    return dataset.assign_coords(point_coordinates(index, taken | set(coords)))


def described(dataset: xr.Dataset) -> xr.Dataset:
    """Give each variable its description, in place."""
    for name, variable in dataset.variables.items():
        if text := VARIABLES[dataset.attrs["kind"]].get(str(name)):
            variable.attrs = variable.attrs | {"description": text}
    return dataset


def _account(selection: Selection) -> dict[str, Any]:
    """The attributes that say how the run was made, and what went wrong in it."""
    manifest, design = selection.manifest, selection.manifest.study.design
    counts = {"n_groups": design.n_groups, "n_strata": design.n_strata}
    facts = manifest.metadata.get("facts", {}) | counts
    commonest = merge_warnings(selection.warnings).most_common(MOST_WARNINGS)
    warned = [(CaughtWarning.parse(text), count) for text, count in commonest]
    return {name: fact for name, fact in facts.items() if fact not in (None, [])} | {
        "kind": manifest.kind,
        "model": manifest.study.model,
        **_engines(selection),
        "random_state": manifest.seed,
        "resampling": design.label,
        "n_training_rows": design.n_rows,
        "versions": ", ".join(f"{name} {number}" for name, number in manifest.versions.items()),
        "failures": [f"refit {index}: {cause}" for index, cause in selection.failures.items()],
        "warnings": [f"{each.category}: {each.message} ({count} fits)" for each, count in warned],
    }


def _engines(selection: Selection) -> dict[str, str]:
    """The engines that made the refits, and why. A kernel that made none is not named."""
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


def audit_dataset(
    selection: Selection, index: pd.Index | None = None, out_of_bag: bool | str = "auto"
) -> xr.Dataset:
    attrs, study = selection.manifest.attrs, selection.manifest.study
    held_out, frozen = HeldOut(selection), _frozen_coordinate(selection)
    variables = _predictions(selection, held_out, frozen) | held_out.outcomes
    variables |= {"task": study.outcome.task, "prediction_method": study.prediction_method}
    notes, refits = selection.notes, selection.refits
    rejections = np.zeros(len(refits), np.int64)
    for refit, note in notes.items():
        if "rejections" in note and len(refits):  # those of a failed refit pass to the next one
            at = min(int(np.searchsorted(refits, refit)), len(refits) - 1)
            rejections[at] += note["rejections"]
    variables |= {
        "metric": study.outcome.metric,
        "rejections": ("refit", rejections),
        "n_failed_refits": len(selection.failures),
        "n_refits_lacking_class": sum("lacks_class" in note for note in notes.values()),
    }
    # These are coordinates so that they outlive any selection, and label what is derived.
    coords = {"out_of_bag": _is_out_of_bag(selection, out_of_bag)} | outcome_coordinates(selection)
    if "resampled_cluster" in selection.known:
        coords["resampled_cluster"] = tuple(selection.known["resampled_cluster"])
    values, own_axes = recorded(selection)
    audit = base_dataset(
        selection,
        variables=variables | values,
        coords=coords | own_axes | held_out.coords | frozen,
        index=index,
        copies=facts_of_copies(selection),
    )
    audit.attrs |= held_out.attrs | {
        name: attrs[name] for name in ("recorded", "feature_prefixes") if attrs.get(name)
    }
    audit = audit.assign(run_counts(audit))
    if len(refits) >= 2:
        figures = instability(audit, list(DERIVED))
        audit = audit.assign({name: figures.variables[name] for name in DERIVED})
    return described(audit)


def _frozen_coordinate(selection: Selection) -> dict[str, xr.Variable]:
    manifest = selection.manifest
    flags = [frozen_key(entry.candidate) in manifest.metadata for entry in selection.entries]
    flagged = xr.Variable("candidate", flags)
    return {"is_frozen": flagged if manifest.layout.has_grid else flagged[0]} if any(flags) else {}


def _predictions(
    selection: Selection, held_out: HeldOut, frozen: Mapping[str, xr.Variable]
) -> dict[str, Any]:
    """The run's fields, with classes by their labels, and NaN where no fit has predicted."""
    study, variables = selection.manifest.study, selection.variables | held_out.predictions
    prefixes = ["", *map(prefix_of_test, range(len(study.tests)))]
    coded = [prefix + name for prefix in prefixes for name in study.outcome.coded_fields]
    for name in coded + list(held_out.predictions) * study.outcome.has_labels:
        variables[name] = decoded(variables[name], selection.known["classes"].values)
    for name, is_tested in held_out.is_tested.items():
        variables[name] = variables[name].where(is_tested)
    for prefix in prefixes:
        variables.setdefault(f"{prefix}original_labels", variables[f"{prefix}original"].copy(False))
    if frozen:  # such a model's refits are the original again, and would make it seem stable
        for name in *(f"{prefix}bootstrap" for prefix in prefixes), *held_out.predictions:
            variables[name] = variables[name].where(~frozen["is_frozen"])
    return variables


def outcome_coordinates(selection: Selection) -> dict[str, Any]:
    """The outputs, event, weights and follow-up, as far as the run has them."""
    study, known, coords = selection.manifest.study, selection.known, dict[str, Any]()
    if study.outputs:
        coords["output"] = list(study.outputs)
    if study.event is not None:
        coords["event"] = (), study.event, {"by": study.event_by}
    if "sample_weight" in known:
        coords["sample_weight"] = tuple(known["sample_weight"])
    elif study.design.is_weighted and study.design.at_training_rows:  # format 1 kept no weights
        coords["sample_weight"] = "point", np.full(study.design.n_rows, np.nan)
    if study.outcome.is_censored:
        censored: dict[str, Any] = {name: tuple(array) for name, array in known.items()}
        times = np.array(study.horizon)
        censored["horizon"] = ("horizon",)[: times.ndim], times
        for name in OF_A_HORIZON.keys() & censored:
            coords[name] = *censored[name], {"description": OF_A_HORIZON[name]}
    return coords


def check_out_of_bag(choice: Any, at_training_rows: bool) -> None:
    if not (isinstance(choice, bool | np.bool_) or (isinstance(choice, str) and choice == "auto")):
        raise InputError(f"out_of_bag must be True, False or 'auto'; got {choice!r}.")
    if choice and choice != "auto" and not at_training_rows:
        raise InputError(
            "out_of_bag=True needs predictions at the training rows, but these are at other "
            "points, which no refit saw. Leave it out."
        )


def _is_out_of_bag(selection: Selection, choice: bool | str) -> bool:
    design = selection.manifest.study.design
    check_out_of_bag(choice, design.at_training_rows)
    if not isinstance(choice, str):
        return bool(choice)
    if design.scheme.is_subsample:
        return True
    return design.at_training_rows and not design.points_are_named and does_memorise(selection)


def does_memorise(selection: Selection) -> bool:
    """Whether any model of an audit at its training rows memorises them."""
    manifest = selection.manifest
    if manifest.study.design.n_groups == 2:  # the refits that leave one out all have the same rows
        return False
    return memorises(
        selection.sources["bootstrap"],
        selection.sources["counts"],
        are_regressions=[_is_regression(entry.candidate.model) for entry in selection.entries],
        has_grid=manifest.layout.has_grid,
        has_classes=manifest.study.outcome.has_risks,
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


def decoded(codes: xr.Variable, classes: Any) -> xr.Variable:
    classes = classes.astype(object) if classes.dtype.kind == "U" else classes
    meta = np.empty((0,) * codes.ndim, classes.dtype)
    return xr.Variable(codes.dims, codes.data.map_blocks(classes.take, meta=meta))


#: A half that is never of one class is a little steadier than a true sample; this share is rare.
_MOST_REDEALT = 0.1


class CurveDataset(xr.Dataset):
    """A curve, which shows its answer. Once edited or derived from, it shows its variables."""

    __slots__ = ("_made_with",)

    @classmethod
    def of(cls, curve: xr.Dataset) -> Self:
        made = cls(curve.data_vars, curve.coords, curve.attrs)
        made._made_with = {*made.variables, *made.attrs}
        return made

    def _page(self) -> Any:
        from dask_stability.report.curve import curve_display  # on demand: it imports Matplotlib

        is_whole = getattr(self, "_made_with", None) == {*self.variables, *self.attrs}
        return curve_display(self) if is_whole else None

    def __repr__(self) -> str:
        return page.text() if (page := self._page()) else super().__repr__()

    def _repr_html_(self) -> str:
        return page.html() if (page := self._page()) else super()._repr_html_()


def fixed_coefficients_key(candidate: Candidate) -> str:
    """A key of the metadata. It is per candidate, to outlast a later call with another grid."""
    return f"{candidate.key} has fixed coefficients"


def curve_dataset(selection: Selection, index: pd.Index | None = None) -> xr.Dataset:
    variables: dict[str, Any] = dict(selection.variables)
    variables["n_failed_pairs"] = len({refit // 2 for refit in selection.failures})
    if selection.manifest.study.outcome.has_labels:
        classes = selection.known["classes"].values
        variables["half_predictions"] = decoded(variables["half_predictions"], classes)
    # These are few, and are needed at once for the warning.
    variables["n_redeals"] = variables["n_redeals"].dims, selection.sources["n_redeals"][:]
    coords = outcome_coordinates(selection) | {"train_size": selection.known["train_size"].values}
    metadata, has_grid = selection.manifest.metadata, selection.manifest.layout.has_grid
    flags = [bool(metadata.get(fixed_coefficients_key(e.candidate))) for e in selection.entries]
    coords["has_fixed_coefficients"] = ("candidate", flags) if has_grid else flags[0]
    curve = base_dataset(selection, variables=variables, coords=coords, index=index)
    if len(kept := paired(selection.refits)) < len(selection.refits):
        curve = curve.isel(refit=kept)
    shares = redealt_share(curve).items()
    if common := [f"{share:.0%} at {n:,} rows" for n, share in shares if share > _MOST_REDEALT]:
        warn(
            f"Some deals gave a half only one class, and were made again: {', '.join(common)}. "
            "The figures there describe only samples that hold two. Use larger sizes."
        )
    curve.attrs |= extent(curve)
    figures = figures_of_pairs(curve)
    curve = curve.assign({name: figures.variables[name] for name in figures.data_vars})
    # As coordinates, these stay with the figures through any selection of variables.
    return described(curve.assign_coords(variation_over_points(curve)))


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


def with_caveats(result: xr.Dataset) -> xr.Dataset:
    """Warn of what biases a finished result: refits that failed, and copies of rows that leak."""
    if failures := result.attrs["failures"]:
        n_failed, n_kept = len(failures), result.sizes["refit"]
        lost = f"{n_failed} of {n_failed + n_kept} refits failed and are left out"
        if result.attrs["kind"] == "curve":
            n_failed = int(result["n_failed_pairs"])
            lost = f"{n_failed} of {n_failed + n_kept // 2} pairs had a failure and are left out"
        warn(
            f"{lost}, so the figures describe only those that succeeded. The first was "
            f"{failures[0]}"
        )
    for role in FOLDS, SITES:
        if failures := result.attrs.get(f"failed_{role}"):
            warn(
                f"{len(failures)} of the fits for the {role} failed, so the scores leave out the "
                f"rows that they would have tested. The first was {failures[0]}"
            )
    if LEAKED in result.attrs:
        advice = "A new run with resampling='auto' avoids that, if half of the rows are enough."
        if REJECTED in result.attrs:
            advice = f"Half-samples hold none, but had {result.attrs[REJECTED]}."
        warn(
            f"These resamples hold copies of a row, which leak into {result.attrs[LEAKED]}, so "
            f"instability may be overstated and scores understated. {advice}"
        )
    return result
