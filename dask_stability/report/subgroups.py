"""What a report says about subgroups of the points."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from dask_stability.metrics.table import BY_NAME
from dask_stability.reducers.instability.intervals import classification_instability
from dask_stability.reducers.instability.summary import summarize
from dask_stability.reducers.subgroups import Subgroups
from dask_stability.reducers.validation.performance import corrected_performance
from dask_stability.reducers.views import study_of
from dask_stability.report import data, wording
from dask_stability.report.instability import Threshold
from dask_stability.report.sections import Draft, Section, attempt, compute_all, is_refusal
from dask_stability.report.subject import Subject
from dask_stability.report.wording import counted, how_many, mape_heading, number, percent
from dask_stability.study.rare import LEAST_ROWS

_MOST_GROUPS = 30  # scoring each takes its own pass over the predictions
#: Beside the headline score, those that the table has room for.
_SCORES = "mse", "brier", "calibration_slope", "observed_expected"


def subgroups_draft(
    subject: Subject, by: Any, class_label: Any, scores: Any, threshold: Threshold | None
) -> Draft:
    """``scores`` are those of all points, whose method the subgroups take; or their refusal."""
    audit, reversals = subject.audit, None
    if threshold and not threshold.source:  # the user's own
        event = subject.events.labels[0]
        found = attempt(
            classification_instability, audit, threshold.value, class_label=event, by=by
        )
        reversals = None if is_refusal(found) else found["mean"].data
    write = partial(_write, audit, Subgroups.of(audit, by), class_label)
    return Draft(subject.title("Subgroups"), [summarize(audit, by), scores, reversals], write)


def _write(
    audit: xr.Dataset,
    groups: Subgroups,
    class_label: Any,
    section: Section,
    summary: xr.Dataset,
    overall: Any,
    reversals: Any,
) -> Section:
    common = np.flatnonzero(np.bincount(groups.codes) >= LEAST_ROWS)
    shown, n_rare = common[:_MOST_GROUPS], len(groups.labels) - len(common)
    labels = [str(label) for label in groups.labels[shown]]
    members = [groups.codes == code for code in shown]
    columns = {
        f"By {groups.name}" if groups.name else "Subgroup": labels,
        "Size": [number(rows.sum()) for rows in members],
    }
    if "outcome" in audit and (event := data.known_event(audit, class_label)) is not None:
        happened = audit["outcome"].values == event
        heading = "Events by the horizon" if study_of(audit).outcome.is_censored else "Events"
        columns[heading] = [how_many(happened[rows]) for rows in members]
    columns[mape_heading(audit)] = list(map(number, summary["mape"].values[shown]))
    if reversals is not None:
        columns["Decisions reversed"] = list(map(percent, reversals[shown]))
    section.text = "The same refits are read at each subgroup's points."
    done = {"subgroups": counted(len(groups.labels), "subgroup")}
    if groups.name:
        done["subgroups"] += f" by {groups.name}"
    if labels and not is_refusal(overall):
        headline, *others = wording.in_order(overall)
        chosen = [headline, *(name for name in others if name in _SCORES)]
        options = {"method": overall["method"].item(), "scores": chosen, "class_label": class_label}

        def score(label: str, rows: Any) -> xr.Dataset:
            by = np.full(rows.sum(), label, object)
            return corrected_performance(audit.isel(point=rows), by=by, **options).isel(group=0)

        # Each subgroup is asked for alone, so that one that is too small does not stop the rest.
        attempts = [attempt(score, *group) for group in zip(labels, members, strict=True)]
        [each] = compute_all(audit, [attempts])
        for name in chosen:
            columns[f"{BY_NAME[name].label} (95% CI)"] = [
                "not given" if is_refusal(found) else wording.corrected(found.sel(score=name))
                for found in each
            ]
        section.text += " Scores are corrected, as above." * (options["method"] != "test")
        section.notes = [str(found) for found in each if is_refusal(found)]
        if len(section.notes) < len(each):
            done["subgroup scores"] = "given"
        for label, found in zip(labels, each, strict=True):
            if not is_refusal(found):
                section.notes += (f"{label}: {note}" for note in wording.median_notes(found))
    if len(common) > len(labels):
        section.text += f" Only the first {len(labels)} of {len(common):,} are shown."
    if n_rare:
        section.text += f" Not shown: {counted(n_rare, 'subgroup')} of under {LEAST_ROWS} rows."
    section.set_table(columns)
    return replace(section, done=done)
