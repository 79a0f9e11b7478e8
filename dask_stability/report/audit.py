"""The sections about an audit that a report, a command and a display each have."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from dask_stability.errors import InputError
from dask_stability.metrics.table import reported_names
from dask_stability.reducers.instability.summary import FIGURES, instability, run_counts
from dask_stability.reducers.validation.performance import corrected_performance
from dask_stability.reducers.views import is_out_of_bag, meaning_of, study_of
from dask_stability.report import wording
from dask_stability.report.attributes import inside_drafts
from dask_stability.report.data import data_section, provenance
from dask_stability.report.instability import (
    Threshold,
    choose_threshold,
    classification_drafts,
    instability_draft,
    least_stable_draft,
)
from dask_stability.report.methods import methods_section
from dask_stability.report.performance import comparison_drafts, performance_draft, validate
from dask_stability.report.sections import (
    Draft,
    Page,
    Section,
    attempt,
    finish,
    is_refusal,
    refused,
)
from dask_stability.report.subgroups import subgroups_draft
from dask_stability.report.subject import (
    Events,
    candidates_shown,
    choose_events,
    has_named_models,
    preview,
    subjects,
)
from dask_stability.report.wording import listed, number

_MOST_OUTPUTS = 8  # each has a page's worth of plots


def audit_report(audit: xr.Dataset, *, class_label: Any, threshold: Any, by: Any) -> Page:
    if {"refit", "point"} & set(audit["task"].dims):
        raise InputError("For a report, select refits and points with isel or sel, not with where.")
    events = choose_events(audit, class_label)
    wanted = _Wanted(
        events=events,
        class_label=class_label,
        threshold=choose_threshold(audit, events, threshold),
        by=by,
        has_attributes=True,
        is_whole=True,
    )
    page = _page(audit, wanted)
    done = {name: fact for section in page.sections for name, fact in section.done.items()}
    return page.showing(
        data_section(audit, class_label),
        *page.sections,
        *provenance(audit.attrs, _facts(audit)),
        methods_section(_first_outputs(audit), done),
    )


def audit_printout(audit: xr.Dataset, *, threshold: Any = None, by: Any = None) -> Page:
    """For a terminal. Of what was recorded, only a model's selection or its splits is shown."""
    events = choose_events(audit, None)
    wanted = _Wanted(
        events=events,
        threshold=None if threshold is None else choose_threshold(audit, events, threshold),
        by=by,
        has_attributes="best_params" in audit or "split_feature" in audit,
    )
    return _page(audit, wanted)


def audit_display(audit: xr.Dataset) -> Page:
    """The findings, the scores and one plot; of a preview, if the audit is large."""
    audit, caveats = preview(audit)
    page = _page(audit, _Wanted(events=choose_events(audit, None), has_main_plot=True))
    has_several = audit.sizes.get("candidate", 1) > 1
    topics = ("Models side by side", "Candidates") if has_several else ("Performance",)
    tables = [replace(s, notes=[]) for s in page.sections if s.title.startswith(topics)]
    pictures = next(s for s in page.sections if s.title.startswith("Instability")).pictures
    design = study_of(audit).design
    if design.harmed_by_copies and not design.scheme.is_subsample:
        caveats.append(wording.leak_note(design))
    if n_failed := len(audit.attrs.get("failures", ())):
        caveats.append(f"The figures leave out {wording.counted(n_failed, 'refit')} that failed.")
    tables = [replace(table, pictures=[]) for table in tables]
    return Page(page.title, page.findings + caveats, [*tables, Section("", pictures=pictures)])


@dataclass(frozen=True, kw_only=True)
class _Wanted:
    """What is wanted beside instability and the scores."""

    events: Events
    class_label: Any = None
    threshold: Threshold | None = None
    by: Any = None
    has_attributes: bool = False
    has_main_plot: bool = False
    is_whole: bool = False  # with every plot and curve, and the least stable cases


def _first_outputs(audit: xr.Dataset) -> xr.Dataset:
    return audit.isel(output=slice(_MOST_OUTPUTS), missing_dims="ignore")


def _page(audit: xr.Dataset, wanted: _Wanted) -> Page:
    is_validated = study_of(audit).design.at_training_rows
    title = "Validation and stability" if is_validated else "Prediction stability"
    described = _first_outputs(audit)
    comparisons, of_each = _drafts(described, wanted)
    sections = finish(described, of_each + comparisons)  # each model's own findings lead the page
    page = Page.of(title, sections).showing(*sections[len(of_each) :], *sections[: len(of_each)])
    if audit.sizes.get("output", 1) > _MOST_OUTPUTS:
        page.findings.append(f"Only the first {_MOST_OUTPUTS} outputs are shown.")
    return page


def _drafts(audit: xr.Dataset, wanted: _Wanted) -> tuple[list[Draft], list[Draft]]:
    """The sections that compare models, and those about each model."""
    class_label, is_whole = wanted.class_label, wanted.is_whole
    positions = {"candidate": candidates_shown(audit)} if "candidate" in audit.dims else {}
    shown = audit.isel(positions)
    summary = instability(audit, [*FIGURES, "mape_per_point", "mape_per_refit"])
    if shown.sizes == audit.sizes:
        validated = attempt(validate, audit, class_label, method="auto", with_curves=is_whole)
        scores = validated if is_refusal(validated) else validated.scores
        of_all = None if is_refusal(validated) else validated
    else:  # those shown take the method that all the candidates call for
        scores = validated = attempt(_headline_scores, audit, class_label)
        if not is_refusal(scores):
            method = scores["method"].item()
            validated = attempt(validate, shown, class_label, method, with_curves=is_whole)
        of_all = None
    overall = validated if is_refusal(validated) else validated.scores
    n_plots = None if is_whole else int(wanted.has_main_plot)
    drafts = []
    for subject in subjects(shown, wanted.events):
        own_summary = summary.isel(positions).isel(subject.position)
        drafts.append(instability_draft(subject, own_summary, n_plots=n_plots))
        if not is_refusal(validated):
            drafts.append(performance_draft(subject, validated))
        drafts += classification_drafts(subject, wanted.threshold)
        drafts += inside_drafts(subject) if wanted.has_attributes else []
        if wanted.by is not None:
            drafts.append(
                subgroups_draft(subject, wanted.by, class_label, overall, wanted.threshold)
            )
        drafts += [least_stable_draft(subject, own_summary)] if is_whole else []
    if is_refusal(validated):
        drafts.insert(1, refused("Performance", validated))
    return comparison_drafts(audit, summary[list(FIGURES)], scores, of_all), drafts


def _headline_scores(audit: xr.Dataset, class_label: Any) -> xr.Dataset:
    """Of every candidate. Only one of a grid is worth all the scores and curves."""
    headline = reported_names(meaning_of(audit, class_label))[0]
    return corrected_performance(audit, scores=headline, class_label=class_label).compute()


def _facts(audit: xr.Dataset) -> dict[str, Any]:
    study = study_of(audit)
    facts = {
        "Evaluation points": number(audit.sizes["point"]),
        "Refits": number(audit.sizes["refit"]),
        "Resamples": study.design.draws,
        "Compared": f"the {study.prediction_name()}",
    }
    if has_named_models(audit):
        facts["Model"] = listed(np.atleast_1d(audit["settings"].values))
    if study.design.at_training_rows:
        facts["Refits that count at a row"] = (
            "those that left it out" if is_out_of_bag(audit) else "all"
        )
    if study.n_classes:
        facts["One-class draws redrawn"] = number(run_counts(audit)["n_rejected_resamples"])
        facts["Refits that lacked a class"] = number(audit["n_refits_lacking_class"])
    return facts
