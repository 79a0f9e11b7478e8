"""The sections about an audit that a report, a command and a display each have."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from dask_stability.errors import InputError
from dask_stability.metrics.table import reported_names
from dask_stability.reducers.instability.summary import FIGURES, instability, run_counts
from dask_stability.reducers.validation.performance import corrected_performance
from dask_stability.reducers.views import at_test, is_out_of_bag, meaning_of, refitted, study_of
from dask_stability.report import wording
from dask_stability.report.attributes import inside_drafts
from dask_stability.report.data import (
    data_section,
    failed_folds,
    is_all_frozen,
    observed_at,
    provenance,
)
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
from dask_stability.report.sites import sites_draft, sites_of
from dask_stability.report.subgroups import subgroups_draft
from dask_stability.report.subject import (
    Events,
    Subject,
    candidates_shown,
    choose_events,
    has_named_models,
    preview,
    subjects,
)
from dask_stability.report.wording import listed, number
from dask_stability.study.study import TEST

_MOST_OUTPUTS = 8  # each has a page's worth of plots


def audit_report(audit: xr.Dataset, *, class_label: Any, threshold: Any, by: Any) -> Page:
    if {"refit", "point"} & set(audit["task"].dims):
        raise InputError("For a report, select refits and points with isel or sel, not with where.")
    wanted = _Wanted(
        events=choose_events(audit, class_label),
        class_label=class_label,
        threshold=threshold,
        by=by,
        has_attributes=True,
        n_plots=None,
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
    wanted = _Wanted(
        events=choose_events(audit, None),
        threshold=threshold,
        by=by,
        has_attributes="best_params" in audit or "split_feature" in audit,
    )
    return _page(audit, wanted)


def audit_display(audit: xr.Dataset) -> Page:
    """The findings, the scores and one plot; of a preview, wherever the audit is large."""
    page = _page(audit, _Wanted(events=choose_events(audit, None), n_plots=1, is_preview=True))
    has_several = audit.sizes.get("candidate", 1) > 1
    topics = ("Models side by side", "Candidates") if has_several else ("Performance", "Sites")
    tables = [
        replace(s, notes=[], pictures=[]) for s in page.sections if s.title.startswith(topics)
    ]
    pictures = next((s.pictures for s in page.sections if s.title.startswith("Instability")), [])
    design, caveats = study_of(audit).design, []
    if design.harmed_by_copies and not design.scheme.is_subsample:
        caveats.append(wording.leak_note(design))
    if n_failed := len(audit.attrs.get("failures", ())):
        caveats.append(f"The figures leave out {wording.counted(n_failed, 'refit')} that failed.")
    if left_out := failed_folds(audit.attrs):
        caveats.append(left_out)
    return Page(page.title, page.findings + caveats, [*tables, Section("", pictures=pictures)])


@dataclass(frozen=True, kw_only=True)
class _Wanted:
    """What is wanted beside instability and the scores."""

    events: Events
    class_label: Any = None
    threshold: Any = None  # the user's own
    by: Any = None
    has_attributes: bool = False
    n_plots: int | None = 0  # of instability; None for all, and for the least stable cases
    is_whole: bool = False  # with the curves and the forest plots
    is_preview: bool = False


def _first_outputs(audit: xr.Dataset) -> xr.Dataset:
    return audit.isel(output=slice(_MOST_OUTPUTS), missing_dims="ignore")


def _page(audit: xr.Dataset, wanted: _Wanted) -> Page:
    """The sections about the audit's own points, then those about each test set."""
    study, described = study_of(audit), _first_outputs(audit)
    title = "Validation and stability" if "outcome" in audit else "Prediction stability"
    pages = []
    if not study.design.at_training_rows:
        pages.append(_at_its_points(described, wanted))
    elif not is_all_frozen(audit):
        pages.append(_at_its_points(refitted(described), wanted))
    pages += [_at_test_set(described, name, wanted) for name in study.tests]
    findings = list(dict.fromkeys(finding for page in pages for finding in page.findings))
    if audit.sizes.get("output", 1) > _MOST_OUTPUTS:
        findings.append(f"Only the first {_MOST_OUTPUTS} outputs are shown.")
    return Page(title, findings, [section for page in pages for section in page.sections])


def _at_its_points(audit: xr.Dataset, wanted: _Wanted) -> Page:
    audit, caveats = preview(audit) if wanted.is_preview else (audit, [])
    if caveats and "at_left_out_site" in audit:  # a share of the rows may leave sites too small
        audit = audit.drop_vars("at_left_out_site")
        caveats.append("For the scores by site, call scores(on='sites').")
    comparisons, of_each = _drafts(audit, wanted)
    sections = finish(audit, of_each + comparisons)  # each model's own findings lead the page
    page = Page.of("", sections).showing(*sections[len(of_each) :], *sections[: len(of_each)])
    return replace(page, findings=page.findings + caveats)


def _at_test_set(audit: xr.Dataset, name: str, wanted: _Wanted) -> Page:
    """Its outcomes, scores and curves, and instability in brief."""
    there, where = at_test(audit, name), "the test set" + f" {name}" * (name != TEST)
    brief = replace(wanted, by=None, has_attributes=False, n_plots=int(wanted.n_plots != 0))
    page = _at_its_points(there, brief)
    facts = Section("Data", rows=[list(f) for f in observed_at(there, wanted.class_label).items()])
    done = {fact: value for section in page.sections for fact, value in section.done.items()}
    sections = [
        replace(section, title=f"{section.title}, in {where}", done={(TEST, name): done})
        for section in [facts, *page.sections]
    ]
    return Page("", [f"In {where}: {finding}" for finding in page.findings], sections)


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
    sites = sites_of(shown, class_label) if "at_left_out_site" in audit else None
    drafts = []
    for subject in subjects(shown, wanted.events):
        own_summary = summary.isel(positions).isel(subject.position)
        if not subject.is_frozen:
            drafts.append(instability_draft(subject, own_summary, n_plots=wanted.n_plots))
        if not is_refusal(validated):
            drafts.append(performance_draft(subject, validated))
        if sites is not None:
            drafts.append(sites_draft(subject, sites, has_plots=is_whole))
        threshold = None if subject.is_frozen else _threshold(audit, subject, wanted)
        drafts += classification_drafts(subject, threshold)
        drafts += inside_drafts(subject) if wanted.has_attributes and not subject.is_frozen else []
        if wanted.by is not None:
            drafts.append(subgroups_draft(subject, wanted.by, class_label, overall, threshold))
        if wanted.n_plots is None and not subject.is_frozen:
            drafts.append(least_stable_draft(subject, own_summary))
    if is_refusal(validated):
        drafts.insert(1, refused("Performance", validated))
    return comparison_drafts(audit, summary[list(FIGURES)], scores, of_all), drafts


def _threshold(audit: xr.Dataset, subject: Subject, wanted: _Wanted) -> Threshold | None:
    """All models share one. Only a report's main part has one that the user did not give."""
    if wanted.threshold is None and wanted.n_plots is not None:
        return None
    at_its_horizon = audit.isel(horizon=subject.position.get("horizon"), missing_dims="ignore")
    return choose_threshold(at_its_horizon, wanted.events, wanted.threshold)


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
    if is_all_frozen(audit):
        return {"Refits": "none, as the model is frozen"}
    if "cv" in audit.attrs:
        facts["Folds"] = audit.attrs["cv"]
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
