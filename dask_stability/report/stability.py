"""What a report says about how far predictions move, overall and in the worst cases."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import xarray as xr

from dask_stability.plots import audit as plots
from dask_stability.plots import clinical, style
from dask_stability.reducers import views
from dask_stability.reducers.instability.intervals import instability_interval
from dask_stability.reducers.views import study_of
from dask_stability.report import wording
from dask_stability.report.drafts import Draft, add_pictures, attempt, is_refusal
from dask_stability.report.sections import Section
from dask_stability.report.subject import Subject, has_curves
from dask_stability.report.withheld import point_labels
from dask_stability.report.wording import number

_N_CASES = 10  # few enough for a reader to look each one up


def instability_draft(subject: Subject, summary: xr.Dataset, *, n_plots: int | None) -> Draft:
    """With only the first ``n_plots``, unless that is None."""
    plotted = list(islice(_sketches(subject, summary), n_plots))
    write = partial(_write_instability, subject, [caption for caption, _ in plotted])
    return Draft(subject.title("Instability"), [summary, *(each for _, each in plotted)], write)


def _sketches(subject: Subject, summary: xr.Dataset) -> Iterator[tuple[str, Any]]:
    """The plots that apply, each after its caption."""
    audit, events = subject.audit, subject.events.labels
    caption = f"{subject.name}: " * bool(subject.name) + "A stable model keeps to the diagonal."
    yield caption, attempt(plots.prediction_instability, audit, events[0])
    yield "Which predictions move most.", attempt(plots.mape_by_prediction, audit, events[0])
    noise = " Each has its own rows, which widens the spread." if views.is_masked(audit) else ""
    if "outcome" in audit and has_curves(audit):
        caption = "Whether predictions match outcomes, refit by refit." + noise
        yield caption, attempt(clinical.calibration, audit, events[0])
    if "outcome" in audit and study_of(audit).outcome.has_risks:
        caption = "The benefit of acting on the model, refit by refit." + noise
        yield from ((caption, attempt(clinical.decision_curves, audit, event)) for event in events)
    yield "A narrow band means that there were enough refits.", plots.convergence(audit, summary)


def _write_instability(
    subject: Subject, captions: list[str], section: Section, summary: xr.Dataset, *sketches: Any
) -> Section:
    audit = subject.audit
    section.text = f"{wording.mape_note(audit, summary)} {subject.events.note}".strip()
    section.columns = ["Figure", "Value", "Monte Carlo standard error"]
    section.rows = wording.figure_rows(audit, summary)
    add_pictures(section, captions, sketches)
    done: dict[str, Any] = {"n_points_left_out": int(summary["n_points_left_out"])}
    if "outcome" in audit and has_curves(audit) and not any(map(is_refusal, sketches)):
        done |= {"curves of refits": True, "uses_outcomes": True}
    return replace(section, finding=wording.finding(audit, summary), about=subject.name, done=done)


def least_stable_draft(subject: Subject, summary: xr.Dataset) -> Draft:
    write = partial(_write_least_stable, subject)
    return Draft(subject.title("Least stable cases"), [summary["mape_per_point"].data], write)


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
        columns[style.reference(audit, "prediction")] = interval["original"]
        columns |= {"2.5%": interval["lower"], "97.5%": interval["upper"], "MAPE": mape[worst]}
    points = point_labels(audit.get_index("point"), worst)
    section.columns = ["Point", *columns]
    section.rows = [
        [point, *map(number, row)] for point, *row in zip(points, *columns.values(), strict=True)
    ]
    return section
