"""What a report says about decisions that another sample would reverse."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from dask_stability.plots import clinical
from dask_stability.plots.style import Sketch
from dask_stability.reducers import views
from dask_stability.reducers.instability.intervals import as_thresholds
from dask_stability.reducers.views import study_of
from dask_stability.report import data
from dask_stability.report.drafts import Draft, attempt
from dask_stability.report.sections import Picture, Section
from dask_stability.report.subject import Events, Subject
from dask_stability.report.wording import how_many, number, percent, with_error
from dask_stability.study.plan import Array

#: A decision counts as doubtful when more than these shares of the refits reverse it.
_DOUBTFUL = 0.05, 0.25


class Threshold(NamedTuple):
    value: float
    source: str = ""  # what it was rounded from; empty if the user gave it


def choose_threshold(audit: xr.Dataset, events: Events, given: Any) -> Threshold | None:
    """The user's, or else the risk of the event: 0.5 is one that few reach if the event is rare."""
    has_risks = study_of(audit).outcome.has_risks
    if given is not None:
        as_thresholds(given, are_risks=has_risks)
        return Threshold(given)
    if not has_risks:
        return None
    event, risk, source = events.labels[0], np.nan, ""
    if "outcome" in audit and not views.lacks_weights(audit):
        risk = data.observed_risk(audit, event)
        source = "Kaplan-Meier risk" if study_of(audit).outcome.is_censored else "prevalence"
        source = f"the {'weighted' if data.has_own_weights(audit) else 'observed'} {source}"
    if not 0 < risk < 1:
        risk = float(views.one_class(audit, event)["original"].mean())
        source = "the mean predicted risk"
    if not 0 < risk < 1:  # every prediction is 0, or every one is 1
        return None
    # The rarer side is rounded, so that the other class gives the same decisions.
    rarer = float(f"{min(risk, 1 - risk):.2g}")
    return Threshold(rarer if risk <= 0.5 else 1 - rarer, source)


def classification_drafts(subject: Subject, threshold: Threshold | None) -> list[Draft]:
    if threshold is None:
        return []
    # At a half, or at the event's own risk, the other class would give the same decisions.
    is_mirrored = bool(threshold.source) or np.all(threshold.value == 0.5)
    labels = subject.events.labels[:1] if is_mirrored else subject.events.labels
    named = f"class {labels[0]}" if len(labels) == 1 else "each class in turn"
    return [
        Draft(
            subject.title(f"Classification as {event}" if len(labels) > 1 else "Classification"),
            [attempt(clinical.crossings, subject.audit, event, threshold=threshold.value)],
            partial(_write, subject, event, threshold, named),
        )
        for event in labels
    ]


def _write(
    subject: Subject,
    event: Any,
    threshold: Threshold,
    named: str,
    section: Section,
    sketch: Sketch,
) -> Section:
    shares, predictions, error = sketch.needs
    audit, has_share = subject.audit, ~np.isnan(shares)
    shares, predictions = shares[has_share], predictions[has_share]
    why = "as you asked"
    if threshold.source:
        why = (
            f"which is {threshold.source}, rounded, and so parts those at raised risk from the "
            "rest. If decisions are taken at another risk, pass that as the report's threshold"
        )
    other_side = "refits that put it on the other side from the original model"
    if views.is_out_of_bag(audit):
        other_side = "its out-of-bag refits that put it on the other side from their mean"
    what = study_of(audit).prediction_name(event)
    section.text = (
        f"The threshold for the {what} is {threshold.value:g}, {why}. A point's classification "
        f"instability index is the share of {other_side}."
    )
    if len(shares) and not threshold.source:
        share, error = with_error(100 * shares.mean(), 100 * error)
        section.finding = (
            f"At a threshold of {threshold.value:g} for the {what}, a refit reverses the decision "
            f"for {share}% of cases (standard error {error})."
        )
    section.columns = ["Points", "Number", "Mean index"]
    section.columns += [f"Index above {share:.0%}" for share in _DOUBTFUL]
    is_above = predictions > threshold.value
    section.rows = [
        ["All", *_cells(shares)],
        [f"Above {threshold.value:g}", *_cells(shares[is_above])],
        ["At or below it", *_cells(shares[~is_above])],
    ]
    caption = "How often a refit would reverse the decision for a point."
    section.pictures = [Picture(caption, sketch.plot)] if len(shares) else []
    return replace(
        section, about=subject.name, done={"threshold": threshold, "classified_as": named}
    )


def _cells(shares: Array) -> list[str]:
    if not len(shares):
        return ["0", "", *[""] * len(_DOUBTFUL)]
    counts = [how_many(shares > least) for least in _DOUBTFUL]
    return [number(len(shares)), percent(shares.mean()), *counts]
