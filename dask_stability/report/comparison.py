"""What a report says about several models, or the candidates of a grid, side by side."""

from dataclasses import replace
from functools import partial
from typing import Any

import xarray as xr

from dask_stability.metrics.table import BY_NAME
from dask_stability.plots.choice import plot_stability_frontier
from dask_stability.reducers.instability.summary import in_terms_of_risk
from dask_stability.report import scores as names
from dask_stability.report import wording
from dask_stability.report.drafts import Draft, add_pictures, selected
from dask_stability.report.performance import Validated
from dask_stability.report.sections import Picture, Section
from dask_stability.report.subject import candidates_shown, has_named_models, outputs_of
from dask_stability.report.wording import number, with_error

_PAIRED = (
    "A difference is paired, resample by resample, so its interval may exclude 0 where the "
    "models' own intervals overlap."
)


def comparison_drafts(
    audit: xr.Dataset, summary: xr.Dataset, scores: Any, validated: Validated | None
) -> list[Draft]:
    """For each output, all candidates in brief; then, if all are ``validated``, each in full."""
    if audit.sizes.get("candidate", 1) == 1:
        return []
    drafts, labels = [], audit["settings"].values
    topic = "Models side by side" if has_named_models(audit) else "Candidates"
    for output, name in outputs_of(audit):
        one, of_output = audit.isel(output), selected(scores, output)
        suffix = f": {name}" if name else ""
        sketches = validated.sketches(one, output) if validated else {}
        needs = [summary.isel(output), of_output, *sketches.values()]
        drafts.append(Draft(topic + suffix, needs, partial(_write_overview, one, list(sketches))))
        if not validated:
            continue
        for at in range(1, len(labels)):
            title = f"{labels[at]} against {labels[0]}{suffix}"
            drafts.append(Draft(title, [of_output], partial(_write_pair, at)))
    return drafts


def _write_overview(
    audit: xr.Dataset,
    captions: list[str],
    section: Section,
    summary: xr.Dataset,
    scores: Any,
    *sketches: Any,
) -> Section:
    summary, of_what = in_terms_of_risk(audit, summary), wording.squared_figures_of(audit)
    labels, text, done = audit["settings"].values, ["All saw the same resamples."], {}
    columns = {"Model" if has_named_models(audit) else "Settings": list(labels)}
    if isinstance(scores, xr.Dataset):
        headline = names.in_order(scores)[0]
        each = [scores.sel(score=headline).isel(candidate=at) for at in range(len(labels))]
        columns[f"{BY_NAME[headline].label}, corrected (95% CI)"] = [*map(names.corrected, each)]
        columns["Difference (95% CI)"] = ["reference", *map(names.difference, each[1:])]
        text += [_PAIRED, *names.median_notes(scores.sel(score=[headline]))]
        done["reference"] = labels[0]
    if "score" in audit.data_vars:
        score_name = audit.attrs.get("score_name")
        heading = f"Score ({score_name})" if score_name else "Score"
        columns[heading] = [*map(number, audit["score"].values)]
        text.append(
            "A score is that of the fit on all training rows, at the evaluation points; higher is "
            "better."
        )
        done["score name"] = score_name
        if "output" not in audit.coords:
            caption = "Filled points are beaten by no other on both counts."
            section.pictures = [Picture(caption, partial(plot_stability_frontier, audit))]
    mapes, errors = zip(
        *map(with_error, summary["mape"].values, summary["mape_standard_error"].values), strict=True
    )
    columns[wording.mape_heading(audit)] = list(mapes)
    columns["Its Monte Carlo error"] = list(errors)
    pairwise = f"Pairwise instability{of_what}".rstrip(",")
    columns[pairwise] = [*map(number, summary["pairwise_mean"].values)]
    if len(candidates_shown(audit)) == 1:
        which = "best scorer" if "score" in audit.data_vars else "first"
        text.append(f"The sections below describe the {which}.")
        done["only"] = labels[candidates_shown(audit)[0]]
    section.text = " ".join(text)
    section.set_table(columns)
    add_pictures(section, captions, sketches)
    return replace(section, done=done)


def _write_pair(at: int, section: Section, scores: xr.Dataset) -> Section:
    reference, other = (scores.isel(candidate=position) for position in (0, at))
    labels = reference["settings"].item(), other["settings"].item()
    section.text = f"Corrected scores. A difference is {labels[1]} minus {labels[0]}."
    section.columns = ["Score", *(f"{label} (95% CI)" for label in labels), "Difference (95% CI)"]
    section.rows = [
        [
            BY_NAME[name].label,
            names.corrected(reference.sel(score=name)),
            names.corrected(other.sel(score=name)),
            names.difference(other.sel(score=name)),
        ]
        for name in names.in_order(scores)
    ]
    section.notes = names.median_notes(scores.isel(candidate=[0, at]))
    headline = names.in_order(scores)[0]
    gap = names.in_words(names.difference(other.sel(score=headline)))
    finding = f"The corrected difference in {names.in_a_sentence(headline)} is {gap}."
    return replace(section, finding=finding, about=section.title)
