"""What a report says about an audit: which sections it has, and in what order."""

from typing import Any

import numpy as np
import xarray as xr

from dask_stability.errors import InputError
from dask_stability.metrics.table import reported_names
from dask_stability.reducers.instability.summary import FIGURES, instability, run_counts
from dask_stability.reducers.validation.performance import corrected_performance
from dask_stability.reducers.views import is_out_of_bag, meaning_of, study_of
from dask_stability.report.attributes import inside_drafts
from dask_stability.report.classification import choose_threshold, classification_drafts
from dask_stability.report.comparison import comparison_drafts
from dask_stability.report.data import data_section
from dask_stability.report.drafts import Draft, Part, attempt, finish, is_refusal, refused
from dask_stability.report.methods import methods_section
from dask_stability.report.performance import performance_draft, validate
from dask_stability.report.sections import Section, provenance
from dask_stability.report.stability import instability_draft, least_stable_draft
from dask_stability.report.subgroups import subgroups_draft
from dask_stability.report.subject import (
    candidates_shown,
    choose_events,
    has_named_models,
    subjects,
)
from dask_stability.report.wording import listed, number

_MOST_OUTPUTS = 8  # each has a page's worth of plots


def audit_sections(
    audit: xr.Dataset, *, class_label: Any, threshold: float | None, by: Any
) -> tuple[list[str], list[Section]]:
    """Return the findings, and the sections that back them."""
    if {"refit", "point"} & set(audit["task"].dims):
        raise InputError("For a report, select refits and points with isel or sel, not with where.")
    described = audit.isel(output=slice(_MOST_OUTPUTS), missing_dims="ignore")
    parts = finish(described, _drafts(described, class_label, threshold, by))
    findings = _findings(parts)
    if audit.sizes.get("output", 1) > _MOST_OUTPUTS:
        findings.append(f"Only the first {_MOST_OUTPUTS} outputs are shown.")
    done = {name: fact for part in parts for name, fact in part.done.items()}
    return findings, [
        data_section(audit, class_label),
        *(part.section for part in parts),
        *provenance(audit.attrs, _facts(audit)),
        methods_section(described, done),
    ]


def _drafts(audit: xr.Dataset, class_label: Any, given_threshold: Any, by: Any) -> list[Draft]:
    events = choose_events(audit, class_label)
    threshold = choose_threshold(audit, events, given_threshold)
    positions = {"candidate": candidates_shown(audit)} if "candidate" in audit.dims else {}
    shown = audit.isel(positions)
    summary = instability(audit, [*FIGURES, "mape_per_point", "mape_per_refit"])
    if shown.sizes == audit.sizes:
        validated = attempt(validate, audit, class_label, method="auto")
        scores = validated if is_refusal(validated) else validated.scores
        of_all = None if is_refusal(validated) else validated
    else:  # those shown take the method that all the candidates call for
        scores = validated = attempt(_lead_scores, audit, class_label)
        if not is_refusal(scores):
            validated = attempt(validate, shown, class_label, method=scores["method"].item())
        of_all = None
    drafts = comparison_drafts(audit, summary[list(FIGURES)], scores, of_all)
    if is_refusal(validated):
        drafts.append(refused("Performance", validated))
    for subject in subjects(shown, events):
        own_summary = summary.isel(positions).isel(subject.position)
        if not is_refusal(validated):
            drafts.append(performance_draft(subject, validated))
        drafts.append(instability_draft(subject, own_summary))
        drafts += classification_drafts(subject, threshold)
        drafts += inside_drafts(subject)
        if by is not None:
            overall = validated if is_refusal(validated) else validated.scores
            drafts.append(subgroups_draft(subject, by, class_label, overall))
        drafts.append(least_stable_draft(subject, own_summary))
    return drafts


def _lead_scores(audit: xr.Dataset, class_label: Any) -> xr.Dataset:
    """Of every candidate. Only one of a grid is worth all the scores and curves."""
    headline = reported_names(meaning_of(audit, class_label))[0]
    return corrected_performance(audit, scores=headline, class_label=class_label).compute()


def _findings(parts: list[Part]) -> list[str]:
    """A paragraph for each model."""
    by_model: dict[str, list[str]] = {}
    for part in parts:
        if part.finding:
            by_model.setdefault(part.about, []).append(part.finding)
    return [(f"{name}: " if name else "") + " ".join(said) for name, said in by_model.items()]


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
