"""What a report says about an audit."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from dask_stability.plan import Array
from dask_stability.plots import audit as plots
from dask_stability.plots import clinical, style
from dask_stability.plots.choice import plot_stability_frontier
from dask_stability.plots.sketch import Sketch
from dask_stability.reducers import views
from dask_stability.reducers.events import Source, event_of
from dask_stability.reducers.instability import FIGURES, instability, summarize
from dask_stability.reducers.intervals import instability_interval
from dask_stability.reducers.performance import corrected_performance
from dask_stability.reducers.together import compute_together
from dask_stability.reducers.views import holds_labels, holds_probabilities, is_out_of_bag
from dask_stability.report import wording
from dask_stability.report.sections import Section, picture, provenance
from dask_stability.report.wording import number, with_error
from dask_stability.resampling import SCHEMES

_MOST_OUTPUTS = 8
_METHODS = {
    "optimism": "They are corrected for optimism, by the gap between each refit's score on its own "
    "resample and on all rows.",
    "oob": "They are corrected by scoring each refit on the rows that it did not see, since the "
    "optimism correction would be too hopeful here. Refits see fewer distinct rows than the "
    "original model, so these scores err on the low side.",
}


def audit_sections(
    audit: xr.Dataset, class_label: Any, threshold: float | None
) -> tuple[str, list[Section]]:
    """Return the finding, and the sections that back it."""
    facts = {
        "Evaluation points": number(audit.sizes["point"]),
        "Refits": number(audit.sizes["refit"]),
    }
    facts |= {
        "Resamples": SCHEMES[audit.attrs["resampling"]].all_of_them,
        "Predictions": audit["prediction_method"].item(),
    }
    if "counts" in audit:
        facts["Refits that count at a row"] = (
            "those that left it out" if is_out_of_bag(audit) else "all"
        )
    if "classes" in audit.coords:
        facts["One-class draws redrawn"] = number(audit["n_rejected_resamples"])
        facts["Refits that lacked a class"] = number(audit["n_refits_lacking_class"])
    sections, lead = [], ""
    if "candidate" in audit.dims:
        comparison, audit = _candidates(audit)
        sections.append(comparison)
        lead = f"With {audit['settings'].item()}: "
    findings = []
    for output in range(min(audit.sizes.get("output", 1), _MOST_OUTPUTS)):
        one, suffix = audit, ""
        if "output" in audit.dims:
            one, suffix = audit.isel(output=output), f" for output {audit['output'].values[output]}"
        summary, own_sections = _one_model(one, class_label, threshold)
        findings.append(wording.finding(one, summary, suffix))
        for section in own_sections:
            section.title += suffix
            sections.append(section)
    if audit.sizes.get("output", 1) > _MOST_OUTPUTS:
        findings.append(f"Only the first {_MOST_OUTPUTS} outputs are shown.")
    return lead + " ".join(findings), sections + provenance(audit.attrs, facts)


def _candidates(audit: xr.Dataset) -> tuple[Section, xr.Dataset]:
    """Compare the candidates, and choose the one that the rest of the page describes."""
    first_output = audit.isel(output=0, missing_dims="ignore")
    summary, of_what = wording.in_terms_of_risk(first_output, summarize(first_output).compute())
    pairs = zip(summary["mape"].values, summary["mape_standard_error"].values, strict=True)
    mape = "Out-of-bag MAPE" if is_out_of_bag(audit) else "MAPE"
    names = mape, "Standard error", f"Pairwise{of_what}".rstrip(",")
    columns: list[Any] = [*zip(*(with_error(*pair) for pair in pairs), strict=True)]
    columns.append(summary["pairwise_mean"].values)
    section = Section(
        "Candidates", "All saw the same resamples. The sections below describe the first."
    )
    section.columns, chosen = ["Settings", *names], 0
    if "score" in audit.data_vars:
        columns.append(audit["score"].values)
        section.columns.append("Score")
        section.text, chosen = (
            section.text.replace("the first", "the best scorer"),
            int(np.nanargmax(columns[-1])),
        )
        if "output" not in audit.dims:
            caption = "Filled points are beaten by no other on both counts."
            section.pictures = [picture(caption, partial(plot_stability_frontier, audit))]
    section.rows = [
        [name, *map(number, row)]
        for name, *row in zip(audit["settings"].values, *columns, strict=True)
    ]
    return section, audit.isel(candidate=chosen)


def _one_model(
    audit: xr.Dataset, class_label: Any, threshold: float | None
) -> tuple[xr.Dataset, list[Section]]:
    """The summary and the sections. They are computed together, to share what is read."""
    events, note = _events(audit, class_label)
    audit = views.with_centre(audit)
    summary = instability(audit, [*FIGURES, "mape_per_point", "mape_per_refit"])
    sketches = _sketches(audit, summary, events, threshold)
    can_score = "classes" not in audit.coords or holds_labels(audit) or holds_probabilities(audit)
    has_scores = "counts" in audit and "outcome" in audit and can_score
    scores = None
    if has_scores and not views.lacks_weights(audit):
        scores = corrected_performance(audit, class_label=class_label)
    summary, scores, needs = compute_together(
        audit, summary, scores, [each.needs for _, each in sketches]
    )

    figures = Section("Figures", wording.mape_note(audit, summary))
    figures.columns = ["Figure", "Value", "Standard error"]
    figures.rows = wording.figure_rows(audit, summary)
    pictures = [
        picture(caption, replace(sketch, needs=computed).plot)
        for (caption, sketch), computed in zip(sketches, needs, strict=True)
    ]
    sections = [figures, Section("Plots", note, pictures=pictures)]
    if has_scores:
        sections.append(_performance(audit, scores))
    return summary, [*sections, _least_stable(audit, summary["mape_per_point"].values, events[0])]


def _events(audit: xr.Dataset, class_label: Any) -> tuple[list[Any], str]:
    """The classes whose risks are shown, of which most plots need only the first; and why."""
    if not holds_probabilities(audit):
        return [class_label], ""
    event = event_of(audit, class_label)
    if event.source != Source.UNKNOWN:
        return [event.label], f"The event is {event.label}."
    if event.label is not None:
        note = "Nothing says which class is the event, so what depends on it is shown for both."
        return sorted(event.classes, reverse=True), note
    by_class = instability(audit.rename(classes="label"), ["mape"])["mape"]
    least_stable = event.classes[by_class.values.argmax()]
    return [least_stable], f"These show the least stable class, {least_stable}."


def _sketches(
    audit: xr.Dataset, summary: xr.Dataset, events: list[Any], threshold: float | None
) -> list[tuple[str, Sketch]]:
    """The plots that apply, each after its caption."""

    def drawn(caption: str, sketch: Any, labels: list[Any], **options: Any) -> list[Any]:
        return [(caption, sketch(audit, label, **options)) for label in labels]

    has_risks, first = holds_probabilities(audit), events[:1]
    has_outcomes = "outcome" in audit and not views.lacks_weights(audit)
    found = drawn("A stable model keeps to the diagonal.", plots.prediction_instability, first)
    found += drawn("Which predictions move most.", plots.mape_by_prediction, first)
    if has_risks or threshold is not None:
        cut = 0.5 if threshold is None else threshold
        caption = "How often a refit would reverse the decision for a point."
        found += drawn(caption, clinical.crossings, first if cut == 0.5 else events, threshold=cut)
    noise = " Each has its own rows, which widens the spread." * is_out_of_bag(audit)
    if has_outcomes and (has_risks or "classes" not in audit.coords):
        caption = "Whether predictions match outcomes, refit by refit." + noise
        found += drawn(caption, clinical.calibration, first)
    if has_outcomes and has_risks:
        caption = "The benefit of acting on the model, refit by refit." + noise
        found += drawn(caption, clinical.decision_curves, events)
    caption = "A narrow band means that there were enough refits."
    return [*found, (caption, plots.convergence(audit, summary))]


def _performance(audit: xr.Dataset, scores: xr.Dataset | None) -> Section:
    if scores is None:
        return Section("Performance", views.NO_WEIGHTS)
    rows = [
        [name.replace("_", " "), number(apparent), *with_error(corrected, error)]
        for name, apparent, corrected, error in zip(
            *(scores[v].values for v in ("score", "apparent", "corrected", "standard_error")),
            strict=True,
        )
    ]
    text = [
        "A model that ignores its data is perfectly stable, so read instability beside these "
        "scores.",
        _METHODS[scores["method"].item()],
        "The Monte Carlo error is what other resamples would change, and is no confidence limit.",
    ]
    if "classes" in scores.coords and holds_probabilities(audit):
        text.append(f"Risks are those of the class {scores['classes'].item()}.")
    elif holds_probabilities(audit):
        text.append("The Brier score is summed over all classes.")
    if "sample_weight" in audit.coords:
        text.append("Rows count by their sample weights.")
    if (fewest := int(scores["n_refits_used"].min())) < audit.sizes["refit"]:
        text.append(
            f"Some refits leave a score undefined; the fewest that any rests on is {fewest}."
        )
    columns = ["Score", "Apparent", "Corrected", "Monte Carlo error"]
    return Section("Performance", " ".join(text), columns, rows)


def _least_stable(audit: xr.Dataset, mape: Array, event: Any) -> Section:
    worst = np.argsort(-mape, kind="stable")[: min(10, np.sum(mape == mape))]
    if not len(worst):
        return Section("Least stable cases", "No row has two refits that count.")
    cases, columns = audit.isel(point=worst), dict[str, Any]()
    if holds_labels(audit):
        labels = views.compared(cases)[1].values.astype(audit["original"].dtype)
        columns[style.reference(audit, "class")] = labels.astype(str)
        columns["Share of refits that differ"] = mape[worst]
    else:
        event = views.numbers_of(cases, event).event
        interval = instability_interval(views.one_class(cases, event)).compute()
        what = "prediction" if event is None else f"P({event})"
        columns[style.reference(audit, what)] = interval["original"]
        columns |= {"2.5%": interval["lower"], "97.5%": interval["upper"], "MAPE": mape[worst]}
    rows = [
        [str(point), *map(number, row)]
        for point, *row in zip(cases.get_index("point"), *columns.values(), strict=True)
    ]
    return Section("Least stable cases", "", ["Point", *columns], rows)
