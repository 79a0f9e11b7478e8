"""What a report says about an audit."""

from typing import Any

import dask
import numpy as np
import xarray as xr

from dask_stability.plots import audit as plots
from dask_stability.plots import clinical
from dask_stability.plots.choice import plot_stability_frontier
from dask_stability.reducers.clinical import instability_interval
from dask_stability.reducers.instability import holds_labels, instability, summarize
from dask_stability.reducers.performance import corrected_performance
from dask_stability.reducers.views import holds_probabilities, numbers_of
from dask_stability.report.sections import Section, picture, provenance
from dask_stability.report.wording import MAPE_NOTE, figure_rows, finding, number

_MOST_OUTPUTS = 8
_RESAMPLING = {
    "rows": "rows, with replacement",
    "clusters": "whole clusters, with replacement",
    "given": "the caller's own",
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
        "Resamples": _RESAMPLING[audit.attrs["resampling"]],
        "Predictions": audit["prediction_method"].item(),
    }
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
        summary = summarize(one).compute()
        findings.append(finding(one, summary, suffix))
        for section in _one_model(one, summary, class_label, threshold):
            section.title += suffix
            sections.append(section)
    if audit.sizes.get("output", 1) > _MOST_OUTPUTS:
        findings.append(f"Only the first {_MOST_OUTPUTS} outputs are shown.")
    return lead + " ".join(findings), sections + provenance(audit.attrs, facts)


def _candidates(audit: xr.Dataset) -> tuple[Section, xr.Dataset]:
    """Compare the candidates, and choose the one that the rest of the page describes."""
    first_output = audit.isel(output=0, missing_dims="ignore")
    summary, has_scores = summarize(first_output).compute(), "score" in audit.data_vars
    names = {"mape": "MAPE", "mape_standard_error": "Standard error", "pairwise_mean": "Pairwise"}
    columns = [summary[name].values for name in names]
    section = Section(
        "Candidates", "All saw the same resamples. The sections below describe the first."
    )
    section.columns, chosen = ["Settings", *names.values()], 0
    if has_scores:
        columns.append(audit["score"].values)
        section.columns.append("Score")
        section.text, chosen = (
            section.text.replace("the first", "the best scorer"),
            int(np.nanargmax(columns[-1])),
        )
        if "output" not in audit.dims:
            caption = "Filled points are beaten by no other on both counts."
            section.pictures = [picture(caption, plot_stability_frontier, audit)]
    section.rows = [
        [name, *map(number, row)]
        for name, *row in zip(audit["settings"].values, *columns, strict=True)
    ]
    return section, audit.isel(candidate=chosen)


def _one_model(
    audit: xr.Dataset, summary: xr.Dataset, class_label: Any, threshold: float | None
) -> list[Section]:
    sections = [
        Section(
            "Figures", MAPE_NOTE, ["Figure", "Value", "Standard error"], figure_rows(audit, summary)
        )
    ]
    note, shown = "", class_label
    if holds_probabilities(audit) and audit.sizes.get("classes", 1) > 2 and class_label is None:
        by_class = instability(audit[["bootstrap", "original"]].rename(classes="label"), ["mape"])[
            "mape"
        ]
        shown = audit["classes"].values[by_class.values.argmax()].item()
        note = f"These show the least stable class, {shown}."
    sections.append(Section("Plots", note, pictures=_pictures(audit, shown, threshold)))
    can_score = "classes" not in audit.coords or holds_labels(audit) or holds_probabilities(audit)
    if "counts" in audit and "outcome" in audit and can_score:
        sections.append(_performance(audit, class_label))
    return [*sections, _least_stable(audit, shown)]


def _pictures(
    audit: xr.Dataset, class_label: Any, threshold: float | None
) -> list[tuple[str, str]]:
    has_risks, has_outcomes = holds_probabilities(audit), "outcome" in audit
    wanted: list[tuple[str, Any, dict[str, Any]]] = [
        ("A stable model keeps to the diagonal.", plots.plot_prediction_instability, {}),
        ("Which predictions move most.", plots.plot_mape_by_prediction, {}),
    ]
    if has_risks or threshold is not None:
        caption = "How often a refit would reverse the decision for a point."
        wanted.append(
            (
                caption,
                clinical.plot_classification_instability,
                {"threshold": 0.5 if threshold is None else threshold},
            )
        )
    if has_outcomes and (has_risks or "classes" not in audit.coords):
        wanted.append(
            (
                "Whether predictions match outcomes, refit by refit.",
                clinical.plot_calibration_stability,
                {},
            )
        )
    if has_outcomes and has_risks:
        wanted.append(
            (
                "The benefit of acting on the model, refit by refit.",
                clinical.plot_decision_curve_stability,
                {},
            )
        )
    pictures = [
        picture(text, plot, audit, class_label=class_label, **more) for text, plot, more in wanted
    ]
    return [
        *pictures,
        picture(
            "A narrow band means that there were enough refits.", plots.plot_convergence, audit
        ),
    ]


def _performance(audit: xr.Dataset, class_label: Any) -> Section:
    both = (
        corrected_performance(audit, method, class_label=class_label)
        for method in ("optimism", "oob")
    )
    optimism, unseen = dask.compute(*both)
    rows = [
        [
            name.replace("_", " "),
            number(optimism["apparent"][i]),
            *(
                f"{number(r['corrected'][i])} ± {number(r['standard_error'][i])}"
                for r in (optimism, unseen)
            ),
        ]
        for i, name in enumerate(optimism["score"].values)
    ]
    text = (
        "A model that ignores its data is perfectly stable, so read instability beside these "
        "scores. "
        "Correcting for optimism stays too hopeful for models that nearly interpolate; the "
        "out-of-bag "
        "figure errs the other way. ± is the Monte Carlo standard error."
    )
    if (
        fewest := int(min(optimism["n_refits_used"].min(), unseen["n_refits_used"].min()))
    ) < audit.sizes["refit"]:
        text += (
            f" Some scores are undefined in some refits; the fewest that any rests on is {fewest}."
        )
    return Section(
        "Performance", text, ["Score", "Apparent", "Corrected for optimism", "Out of bag"], rows
    )


def _least_stable(audit: xr.Dataset, class_label: Any) -> Section:
    mape = instability(audit, ["mape_per_point"])["mape_per_point"].values
    worst = np.argsort(-mape, kind="stable")[:10]
    cases = audit.isel(point=worst)
    columns: dict[str, Any] = {"MAPE": mape[worst]}
    if holds_labels(audit):
        columns = {
            "Original class": cases["original"].values.astype(str),
            "Share of refits that differ": mape[worst],
        }
    else:
        refits, original, event = numbers_of(cases, class_label)
        interval = instability_interval(
            xr.Dataset({"bootstrap": refits, "original": original})
        ).compute()
        title = "Original" if event is None else f"Original P({event})"
        columns = {
            title: interval["original"],
            "2.5%": interval["lower"],
            "97.5%": interval["upper"],
        } | columns
    rows = [
        [str(point), *map(number, row)]
        for point, *row in zip(cases.get_index("point"), *columns.values(), strict=True)
    ]
    return Section("Least stable cases", "", ["Point", *columns], rows)
