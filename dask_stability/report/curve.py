"""What a report says about a curve."""

from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from dask_stability.plots.curve import plot_stability_curve
from dask_stability.reducers.pairs import redealt_share
from dask_stability.reducers.power_law import FURTHEST, N_FITTED
from dask_stability.reducers.sample_size import (
    Line,
    answer_for,
    compares_labels,
    compares_risks,
    computed,
    lines_of,
    predicted,
)
from dask_stability.report.methods import software
from dask_stability.report.scores import NAMES
from dask_stability.report.sections import Section, picture, provenance
from dask_stability.report.subject import has_named_models
from dask_stability.report.wording import (
    counted,
    listed,
    number,
    percent,
    with_error,
    with_interval,
)
from dask_stability.resampling import SCHEMES

_MOST_FINDINGS = 6  # a larger grid is left to the tables


def curve_sections(curve: xr.Dataset, target: float | None) -> tuple[list[str], list[Section]]:
    """Return the findings, and the sections that back them."""
    figures = computed(curve, "mape", "pairwise", *["score"] * ("score" in curve))
    lines = lines_of(figures)
    findings = [_finding(line, target) for line in lines[:_MOST_FINDINGS]]
    if len(lines) > _MOST_FINDINGS:
        findings.append(f"The other {len(lines) - _MOST_FINDINGS:,} are in the tables.")
    sections = [_pictures(figures, target), _table(curve, lines)]
    if target is not None:
        sections.append(_needed(lines, target))
    methods = Section("Methods", " ".join(_methods(curve, target)))
    return findings, [*sections, *provenance(curve.attrs, _facts(curve)), methods]


def _has_slope(curve: xr.Dataset) -> bool:
    return curve["train_size"].size > 1


def _finding(line: Line, target: float | None) -> str:
    last, n_rows = line.curve.isel(train_size=-1), line.curve.attrs["n_training_rows"]
    mape, error = with_error(last["mape"], last["mape_standard_error"])
    said = [] if target is None else [answer_for(line, target).message]
    said.append(
        f"With {int(last['train_size']):,} training rows, the MAPE of the {predicted(last)} is "
        f"{mape} (standard error {error})."
    )
    if _has_slope(line.curve) and n_rows <= line.law.furthest:
        at_all_rows = with_interval(*line.law.at(np.array(n_rows))).replace("(", "(95% interval: ")
        said.append(f"Extrapolated to all {n_rows:,} rows, it is {at_all_rows}.")
    return f"{line.name}: " * bool(line.name) + " ".join(said)


def _pictures(figures: xr.Dataset, target: float | None) -> Section:
    caption = "Bars are two Monte Carlo standard errors. Any shading is a 95% band."
    pictures = [picture(caption, partial(plot_stability_curve, figures, mape=target))]
    if "score" in figures:
        caption = "The score of the same fits, on rows that they did not see."
        pictures.append(picture(caption, partial(plot_stability_curve, figures, metric="score")))
    text = (
        "MAPE is the mean absolute prediction error: how far a prediction typically lies from "
        "its average over training samples, in the units of the prediction. It is not a "
        "percentage error, and a steady model may still predict badly."
    )
    if compares_labels(figures):
        text = (
            "These figures are about predicted classes, not risks. MAPE is about the share of "
            "cases whose class differs from its commonest one over training samples. A steady "
            "model may still predict badly."
        )
    return Section("The curve", text, pictures=pictures)


def _table(curve: xr.Dataset, lines: list[Line]) -> Section:
    headings = {"mape": "MAPE", "pairwise": "Pairwise instability"}
    if "score" in curve:
        headings["score"] = NAMES[curve["score"].attrs["name"]].short
    rows = [
        [line.name] * bool(line.name)
        + [number(size), *(_cell(line.curve.sel(train_size=size), name) for name in headings)]
        for line in lines
        for size in line.curve["train_size"].values
    ]
    pairwise = "the mean squared gap between two fits"
    if compares_labels(curve):
        pairwise = "how often two fits disagree"
    elif compares_risks(curve):
        pairwise += ", summed over classes"
    note = (
        "In brackets are Monte Carlo standard errors: what other pairs from the same data would "
        f"change. Pairwise instability is {pairwise}."
    )
    columns = ["Model"] * bool(lines[0].name) + ["Training rows", *headings.values()]
    return Section("At each size", columns=columns, rows=rows, notes=[note])


def _cell(at_size: xr.Dataset, name: str) -> str:
    return "{} ({})".format(*with_error(at_size[name], at_size[f"{name}_standard_error"]))


def _needed(lines: list[Line], target: float) -> Section:
    rows = []
    for line in lines:
        answer, law = answer_for(line, target), line.law
        beyond = {0: f"under {law.sizes[0]:,}", np.inf: f"over {law.furthest:,}"}
        limits = [beyond.get(end, f"{end:,.0f}") for end in (answer.lower, answer.upper)]
        size = "none given" if np.isnan(answer.size) else f"{answer.size:,.0f}"
        cells = [size, " to ".join(dict.fromkeys(limits)), answer.status, f"{answer.slope:z.2f}"]
        rows.append([line.name] * bool(line.name) + cells)
    columns = ["Model"] * bool(lines[0].name) + ["Rows", "95% interval", "Status", "Slope"]
    note = (
        "The slope is that of log MAPE on log size. At -0.5, halving MAPE takes four times the "
        "rows; at -0.25, sixteen times. The interval is approximate."
    )
    return Section(f"Rows needed for a MAPE of {target:g}", "", columns, rows, notes=[note])


def _facts(curve: xr.Dataset) -> dict[str, Any]:
    facts = {
        "Pairs at each size": number(curve.sizes["refit"] // 2),
        "Halves": SCHEMES[curve.attrs["resampling"]].all_of_them,
        "Compared": f"the {predicted(curve)}",
    }
    if has_named_models(curve):
        facts["Model"] = listed(np.atleast_1d(curve["settings"].values))
    return facts


def _methods(curve: xr.Dataset, target: float | None) -> list[str]:
    """Every clause is true of the run at hand."""
    return [
        *_fitting(curve),
        *_lost_pairs(curve),
        *_measures(curve),
        *(_extrapolation(curve, target) if _has_slope(curve) else []),
        *software(curve),
    ]


def _fitting(curve: xr.Dataset) -> list[str]:
    attrs, sizes = curve.attrs, np.sort(np.atleast_1d(curve["train_size"].values))
    model = "each model" if curve.sizes.get("candidate", 1) > 1 else "the model"
    sentences = [
        f"At {listed(map(number, sizes))} rows, {model} was fitted, with every step that it "
        f"contains, to {curve.sizes['refit'] // 2:,} pairs of disjoint random subsets of the "
        f"{attrs['n_training_rows']:,} rows."
    ]
    if "n_groups" in attrs:
        sentences.append(
            f"Subsets were made of whole clusters ({attrs['n_groups']:,} in all), so these sizes "
            "are expected numbers of rows."
        )
        if attrs.get("inner_cv") == "grouped":
            sentences.append("Any cross-validation inside a model kept each cluster in one fold.")
    if "n_strata" in attrs:
        strata = counted(attrs["n_strata"], "stratum", "strata")
        sentences.append(f"Each subset kept the proportions of the {strata}.")
    if "n_weighted_rows" in attrs:
        scores = " and weighted the score" * ("score" in curve and "counts" in curve)
        sentences.append(
            f"Sample weights were passed to every fit{scores}; instability counted each point once."
        )
    return sentences


def _lost_pairs(curve: xr.Dataset) -> list[str]:
    sentences = []
    if redealt := {size: share for size, share in redealt_share(curve).items() if share}:
        fault = "only one class"
        if "horizon" in curve.coords:
            fault = "no event by the horizon, or nothing but such events,"
        shares = listed(f"{percent(share)} at {size:,} rows" for size, share in redealt.items())
        sentences.append(f"Pairs in which a subset had {fault} were drawn again ({shares}).")
    if n_failed := int(curve["n_failed_pairs"]):
        sentences.append(
            f"Because a fit failed, the run lost a further {counted(n_failed, 'pair')} at every "
            "size, so the results describe only samples on which fitting succeeds."
        )
    return sentences


def _measures(curve: xr.Dataset) -> list[str]:
    where = "the rows in neither subset"
    if "counts" not in curve:
        where = counted(curve.sizes["point"], "evaluation point")
    gap = f"the mean absolute difference in the {predicted(curve)} between the two fits of a pair"
    if compares_labels(curve):
        gap = "the share of points at which the two fits of a pair predicted different classes"
    elif compares_risks(curve) and curve.sizes.get("classes", 1) > 2:
        gap += ", averaged over classes"
    sentences = [f"Instability (MAPE) was measured at {where}, as {gap}, divided by √2."]
    if "score" in curve:
        score = NAMES[curve["score"].attrs["name"]].in_full
        sentences.append(f"Performance was measured at the same points, as {score}.")
    if "score" in curve and "horizon" in curve.coords:
        sentences.append(
            "For that, outcomes at the horizon were weighted by the inverse probability of "
            "remaining uncensored, which was estimated once by Kaplan-Meier."
        )
    return sentences


def _extrapolation(curve: xr.Dataset, target: float | None) -> list[str]:
    n_fitted = min(N_FITTED, curve.sizes["train_size"])
    sentences = [
        "Log MAPE was interpolated linearly in log size, and extrapolated from the largest size "
        f"with the least-squares slope of the largest {n_fitted}, kept between -1/2 and 0.",
        "Approximate 95% intervals allowed for Monte Carlo error, for the sampling error of the "
        "data, and for a change of slope beyond the sizes tried.",
    ]
    if target is not None:
        sentences.append(
            f"The required sample size was the least from which MAPE stayed within {target:g}; "
            f"none was given beyond {FURTHEST} times the largest size tried."
        )
    return sentences
