"""What a stored audit shows of the harm that copies of a row do to its models."""

from collections.abc import Sequence

import xarray as xr

from dask_stability.errors import warn
from dask_stability.fitting.copies import known_leaks, searches_folds
from dask_stability.store import Entry, Manifest, Selection
from dask_stability.study.fingerprint import describe

#: Among a manifest's metadata: by candidate, the verdict of any trial.
TRIALS = "trials"
HARMLESS, HARMED, HALVES_TOO_SMALL = "harmless", "harmed", "harmed, but halves are too small"
#: The attributes that name the harmed parts, of a run that avoided copies or of one that did not.
AVOIDED, LEAKED = "halves_chosen_for", "copies_leak_into"
#: The attribute that says why such a run has no half-samples, if a trial showed it.
REJECTED = "halves_rejected_for"


def harmed_by_copies(manifest: Manifest, entries: Sequence[Entry]) -> list[str]:
    """Name the parts of these candidates that would meet their rows' copies."""
    n_rows, method, found = manifest.study.design.n_rows, manifest.study.prediction_method, []
    for entry in entries:
        known = known_leaks(entry.candidate.model, n_rows=n_rows, method=method)
        verdict = manifest.metadata.get(TRIALS, {}).get(entry.candidate.key, HARMLESS)
        if known or verdict != HARMLESS:
            found += known or ["a procedure that met them in trial refits"]
        if entry.format_version <= 2 and searches_folds(entry.candidate.model):
            found.append("the folds that a search's grid sets")
    return list(dict.fromkeys(found))


def are_halves_too_small(manifest: Manifest) -> bool:
    return HALVES_TOO_SMALL in manifest.metadata.get(TRIALS, {}).values()


def facts_of_copies(selection: Selection) -> dict[str, str]:
    manifest, design = selection.manifest, selection.manifest.study.design
    if design.scheme.is_subsample:  # one choice served all candidates
        name, harmed = AVOIDED, harmed_by_copies(manifest, manifest.entries)
    elif not design.has_copies or manifest.inputs["inner_cv"] == describe("naive"):
        return {}
    else:
        name, harmed = LEAKED, harmed_by_copies(manifest, selection.entries)
    facts = {name: " and ".join(harmed)} if harmed else {}
    if LEAKED in facts and are_halves_too_small(manifest):
        facts[REJECTED] = "too few rows for the model, in trial refits"
    return facts


def warn_of_leaks(result: xr.Dataset) -> None:
    if LEAKED in result.attrs:
        advice = "A new run with resampling='auto' avoids that, if half of the rows are enough."
        if REJECTED in result.attrs:
            advice = f"Half-samples hold none, but had {result.attrs[REJECTED]}."
        warn(
            f"These resamples hold copies of a row, which leak into {result.attrs[LEAKED]}, so "
            f"instability may be overstated and scores understated. {advice}"
        )
