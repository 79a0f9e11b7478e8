"""What a report says about how far predictions move, and which decisions that reverses."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from dask_stability.plots import clinical, style
from dask_stability.plots.audit import convergence, mape_by_prediction, prediction_instability
from dask_stability.plots.style import Sketch
from dask_stability.reducers import views
from dask_stability.reducers.instability.intervals import as_thresholds, instability_interval
from dask_stability.reducers.instability.summary import mape_of_each_class
from dask_stability.reducers.views import study_of
from dask_stability.report import data, wording
from dask_stability.report.sections import (
    Draft,
    Picture,
    Section,
    add_pictures,
    attempt,
    is_refusal,
)
from dask_stability.report.subject import Events, Subject, has_curves
from dask_stability.report.withheld import point_labels
from dask_stability.report.wording import how_many, number, percent, with_error
from dask_stability.study.outcomes import Margins
from dask_stability.study.plan import Array

_N_CASES = 10  # few enough for a reader to look each one up
#: A decision counts as doubtful when more than these shares of the refits reverse it.
_DOUBTFUL = 0.05, 0.25


def instability_draft(subject: Subject, summary: xr.Dataset, *, n_plots: int | None) -> Draft:
    """The figures of instability, and the first ``n_plots`` plots; with None, all of them."""
    audit, plotted = subject.audit, list(islice(_sketches(subject, summary), n_plots))

    def write(section: Section, summary: xr.Dataset, *sketches: Any) -> Section:
        section.text = f"{wording.mape_note(audit, summary)} {subject.events.note}".strip()
        section.columns = ["Figure", "Value", "Monte Carlo standard error"]
        section.rows = wording.figure_rows(audit, summary)
        add_pictures(section, [caption for caption, _ in plotted], sketches)
        done: dict[str, Any] = {"n_points_left_out": int(summary["n_points_left_out"])}
        if "outcome" in audit and has_curves(audit) and not any(map(is_refusal, sketches)):
            done |= {"curves of refits": True, "uses_outcomes": True}
        finding = wording.finding(audit, summary)
        return replace(section, finding=finding, about=subject.name, done=done)

    return Draft(subject.title("Instability"), [summary, *(each for _, each in plotted)], write)


def _sketches(subject: Subject, summary: xr.Dataset) -> Iterator[tuple[str, Any]]:
    """The plots that apply, each after its caption."""
    audit, events = subject.audit, subject.events.labels
    caption = f"{subject.name}: " * bool(subject.name) + "A stable model keeps to the diagonal."
    yield caption, attempt(prediction_instability, audit, events[0])
    yield "Which predictions move most.", attempt(mape_by_prediction, audit, events[0])
    noise = " Each has its own rows, which widens the spread." if views.is_masked(audit) else ""
    if "outcome" in audit and has_curves(audit):
        caption = "Whether predictions match outcomes, refit by refit." + noise
        yield caption, attempt(clinical.calibration, audit, events[0])
    if "outcome" in audit and study_of(audit).outcome.has_risks:
        caption = "The benefit of acting on the model, refit by refit." + noise
        yield from ((caption, attempt(clinical.decision_curves, audit, event)) for event in events)
    yield "A narrow band means that there were enough refits.", convergence(audit, summary)


def least_stable_draft(subject: Subject, summary: xr.Dataset) -> Draft:
    mape, audit = summary["mape_per_point"], subject.audit
    if study_of(audit).outcome.has_risks and study_of(audit).n_classes > 2:
        of_event = views.one_class(audit, subject.events.labels[0])
        mape = mape_of_each_class(of_event, "mape_per_point")
    write = partial(_write_least_stable, subject)
    return Draft(subject.title("Least stable cases"), [mape.data], write)


def _write_least_stable(subject: Subject, section: Section, mape: Any) -> Section:
    audit = subject.audit
    n_cases = min(_N_CASES, np.sum(~np.isnan(mape)))
    worst = np.argsort(-mape, kind="stable")[:n_cases]  # NaN goes last
    if not len(worst):
        section.text = "No row has two refits that count."
        return section
    cases, columns = audit.isel(point=worst), dict[str, Any]()
    if study_of(audit).outcome.has_labels:
        labels = views.compared(cases)[1].values.astype(audit["original"].dtype)
        columns[style.reference(audit, "class")] = labels.astype(str)
        columns["Share of refits that differ"] = mape[worst]
    else:
        event = views.numbers_of(cases, subject.events.labels[0]).event
        interval = instability_interval(views.one_class(cases, event)).compute()
        section.text = (
            f"The {study_of(audit).prediction_name(event)}, and the range that holds 95% of the "
            f"{style.refitted(audit)}. That range is no confidence interval."
        )
        if study_of(audit).outcome is Margins and study_of(audit).n_classes == 2:
            section.text += f" A positive one favours the class {audit['classes'].values[-1]}."
        columns[style.reference(audit, "prediction")] = interval["original"]
        columns |= {"2.5%": interval["lower"], "97.5%": interval["upper"], "MAPE": mape[worst]}
    points = point_labels(audit.get_index("point"), worst)
    section.columns = ["Point", *columns]
    section.rows = [
        [point, *map(number, row)] for point, *row in zip(points, *columns.values(), strict=True)
    ]
    return section


class Threshold(NamedTuple):
    value: float
    source: str = ""  # what it was rounded from; empty if the user gave it


def choose_threshold(audit: xr.Dataset, events: Events, given: Any) -> Threshold | None:
    """The user's threshold, or else the event's overall risk, since few reach 0.5 if it is rare."""
    has_risks = study_of(audit).outcome.has_risks
    if given is not None:
        as_thresholds(given, are_risks=has_risks)
        return Threshold(given)
    if not has_risks:
        return None
    event, risk, source = events.labels[0], np.nan, ""
    if "outcome" in audit and not views.lacks_weights(audit):
        risk = data.observed_risk(audit, event)
        is_censored = study_of(audit).outcome.is_censored
        source = f"{data.risk_estimator(audit)} risk" if is_censored else "prevalence"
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
            partial(_write_classification, subject, event, threshold, named),
        )
        for event in labels
    ]


def _write_classification(
    subject: Subject, event: Any, threshold: Threshold, named: str, section: Section, sketch: Sketch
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
    done = {"threshold": threshold, "classified_as": named}
    return replace(section, about=subject.name, done=done)


def _cells(shares: Array) -> list[str]:
    if not len(shares):
        return ["0", "", *[""] * len(_DOUBTFUL)]
    counts = [how_many(shares > least) for least in _DOUBTFUL]
    return [number(len(shares)), percent(shares.mean()), *counts]
