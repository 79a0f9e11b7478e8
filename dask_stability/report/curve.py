"""What a report says about a curve. Every clause of its methods is true of the run at hand."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import xarray as xr

from dask_stability.metrics.table import BY_NAME
from dask_stability.plots.curve import plot_stability_curve
from dask_stability.reducers.bands import require
from dask_stability.reducers.sample_size.pairs import redealt_share, selected
from dask_stability.reducers.sample_size.power_law import FURTHEST, HALF_LIFE
from dask_stability.reducers.sample_size.required import (
    Line,
    answer_for,
    as_target,
    computed,
    lines_of,
)
from dask_stability.reducers.views import study_of
from dask_stability.report.data import provenance
from dask_stability.report.methods import software
from dask_stability.report.sections import Page, Picture, Section
from dask_stability.report.subject import has_named_models, preview
from dask_stability.report.wording import (
    SUMMED_OVER_CLASSES,
    counted,
    listed,
    number,
    percent,
    with_error,
    with_interval,
)

_HOW_TO_GO_ON = "The curve is an xarray Dataset; required_sample_size gives a target's rows."
_MOST_FINDINGS = 6  # a larger grid is left to the tables


def curve_display(curve: xr.Dataset) -> Page:
    """The findings, the table and the plot of MAPE; of a preview, if the curve is large."""
    curve, caveats = preview(curve)
    page = curve_report(curve, None)
    pictures, table = page.sections[:2]
    table.notes.append(_HOW_TO_GO_ON)
    picture = Section("", pictures=pictures.pictures[:1])
    return Page(page.title, page.findings + caveats, [table, picture])


def curve_report(curve: xr.Dataset, target: float | None) -> Page:
    """Its sections start with the plots, the table, and for a ``target`` the rows that it needs."""
    for name in "n_redeals", "n_failed_pairs":
        require(curve, name, f"A report needs the curve's {name!r}. Pass it with all variables.")
    curve = selected(curve)
    names = ["mape", "pairwise", "score"] if "score" in curve else ["mape", "pairwise"]
    figures = computed(curve, *names)
    if "train_size" in curve.dims:
        curve = curve.drop_duplicates("train_size").sel(train_size=figures["train_size"].values)
    target = None if target is None else as_target(target, curve)
    lines = lines_of(figures)
    findings = [_finding(line, target) for line in lines[:_MOST_FINDINGS]]
    if len(lines) > _MOST_FINDINGS:
        findings.append(f"The other {len(lines) - _MOST_FINDINGS:,} are in the tables.")
    sections = [_pictures(figures, target), _table(curve, lines)]
    if target is not None:
        sections.append(_needed(lines, target))
    facts = {
        "Pairs at each size": number(curve.sizes["refit"] // 2),
        "Halves": study_of(curve).design.draws,
        "Compared": f"the {study_of(curve).prediction_name()}",
    }
    if has_named_models(curve):
        facts["Model"] = listed(np.atleast_1d(curve["settings"].values))
    methods = *_fitting(curve), *_measures(curve), *_extrapolation(lines, target), software(curve)
    sections += *provenance(curve.attrs, facts), Section("Methods", " ".join(methods))
    return Page("Stability and sample size", findings, sections)


def _finding(line: Line, target: float | None) -> str:
    last, n_rows = line.curve.isel(train_size=-1), study_of(line.curve).design.n_rows
    mape, error = with_error(last["mape"], last["mape_standard_error"])
    said = [] if target is None else [answer_for(line, target).message]
    said.append(
        f"With {int(last['train_size']):,} training rows, the MAPE of the "
        f"{study_of(last).prediction_name()} is {mape} (standard error {error})."
    )
    if target is None and line.caveat:  # which an answer includes
        said.append(line.caveat)
    if line.has_law and line.law.peaks_later:
        said.append("MAPE has yet to begin its fall, so it is not extrapolated.")
    elif line.has_law and n_rows <= line.law.furthest:
        at_all_rows = with_interval(*line.law.at(np.array(n_rows))).replace("(", "(95% interval: ")
        said.append(f"Extrapolated to all {n_rows:,} rows, it is {at_all_rows}.")
    return line.named(" ".join(said))


def _pictures(figures: xr.Dataset, target: float | None) -> Section:
    caption = "Bars are two Monte Carlo standard errors. Any shading is a 95% band."
    pictures = [Picture(caption, partial(plot_stability_curve, figures, mape=target))]
    if "score" in figures:
        caption = "The score of the same fits, on rows that they did not see."
        pictures.append(Picture(caption, partial(plot_stability_curve, figures, metric="score")))
    text = (
        "MAPE is the mean absolute prediction error: how far a prediction typically lies from "
        "its average over training samples, in the units of the prediction. It is not a "
        "percentage error, and a steady model may still predict badly."
    )
    if study_of(figures).outcome.has_labels:
        text = (
            "These figures are about predicted classes, not risks. MAPE is about the share of "
            "cases whose class differs from its commonest one over training samples. A steady "
            "model may still predict badly."
        )
    return Section("The curve", text, pictures=pictures)


def _table(curve: xr.Dataset, lines: list[Line]) -> Section:
    headings = {"mape": "MAPE", "pairwise": "Pairwise instability"}
    if "score" in curve:
        headings["score"] = BY_NAME[curve["score"].attrs["name"]].label
    has_constant_fits = any(line.constant_shares.any() for line in lines)
    rows = []
    for line in lines:
        for size, share in zip(line.curve["train_size"].values, line.constant_shares, strict=True):
            at_size = line.curve.sel(train_size=size)
            cells = [number(size)]
            for name in headings:
                value, error = with_error(at_size[name], at_size[f"{name}_standard_error"])
                cells.append(f"{value} ({error})")
            if has_constant_fits:
                cells.append(percent(share))
            rows.append([line.name, *cells])
    pairwise = "the mean squared gap between two fits"
    if study_of(curve).outcome.has_labels:
        pairwise = "how often two fits disagree"
    elif study_of(curve).outcome.has_risks:
        pairwise += f", {SUMMED_OVER_CLASSES}"
    note = (
        "In brackets are Monte Carlo standard errors: what other pairs from the same data would "
        f"change. Pairwise instability is {pairwise}."
    )
    columns = ["Training rows", *headings.values()]
    if has_constant_fits:
        columns.append("Constant fits")
    return _by_model("At each size", columns, rows, note)


def _by_model(title: str, columns: list[str], rows: list[list[str]], note: str) -> Section:
    """A table whose rows start with their model's name, which is dropped if it is empty."""
    if rows[0][0]:
        return Section(title, "", ["Model", *columns], rows, notes=[note])
    return Section(title, "", columns, [row[1:] for row in rows], notes=[note])


def _needed(lines: list[Line], target: float) -> Section:
    rows = []
    for line in lines:
        answer, interval = answer_for(line, target), "none given"
        if line.has_law:
            beyond = {0: f"under {line.law.sizes[0]:,}", np.inf: f"over {line.law.furthest:,}"}
            lower, upper = (beyond.get(end, f"{end:,.0f}") for end in (answer.lower, answer.upper))
            interval = lower if lower == upper else f"{lower} to {upper}"
        size = "none given" if np.isnan(answer.size) else f"{answer.size:,.0f}"
        slope = "undefined" if np.isnan(answer.slope) else f"{answer.slope:z.2f}"
        rows.append([line.name, size, interval, answer.status, slope])
    columns = ["Rows", "95% interval", "Status", "Slope"]
    note = (
        "The slope is that of log MAPE on log size. At -0.5, halving MAPE takes four times the "
        "rows; at -0.25, sixteen times. The interval is approximate."
    )
    return _by_model(f"Rows needed for a MAPE of {target:g}", columns, rows, note)


def _fitting(curve: xr.Dataset) -> Iterator[str]:
    design, sizes = study_of(curve).design, np.sort(np.atleast_1d(curve["train_size"].values))
    model = "each model" if curve.sizes.get("candidate", 1) > 1 else "the model"
    yield (
        f"At {listed(map(number, sizes))} rows, {model} was fitted, with every step that it "
        f"contains, to {curve.sizes['refit'] // 2:,} pairs of disjoint random subsets of the "
        f"{design.n_rows:,} rows."
    )
    if design.n_groups:
        yield (
            f"Subsets were made of whole clusters ({design.n_groups:,} in all), so these sizes "
            "are expected numbers of rows."
        )
        if design.inner_cv == "grouped":
            yield "Any cross-validation inside a model kept each cluster in one fold."
    if design.n_strata:
        strata = counted(design.n_strata, "stratum", "strata")
        yield f"Each subset kept the proportions of the {strata}."
    if design.n_weighted_rows:
        is_scored = "score" in curve and design.at_training_rows
        scores = " and weighted the score" if is_scored else ""
        yield (
            f"Sample weights were passed to every fit{scores}; instability counted each point once."
        )
    if redealt := {size: share for size, share in redealt_share(curve).items() if share}:
        fault = study_of(curve).outcome.one_class_draw
        shares = listed(f"{percent(share)} at {size:,} rows" for size, share in redealt.items())
        yield f"Pairs in which a subset had {fault} were drawn again ({shares})."
    if n_failed := int(curve["n_failed_pairs"].max()):
        yield (
            f"Because a fit failed, the run lost a further {counted(n_failed, 'pair')} at every "
            "size, so the results describe only samples on which fitting succeeds."
        )


def _measures(curve: xr.Dataset) -> Iterator[str]:
    n_points = curve.sizes.get("point", curve.attrs["n_points"])
    if not study_of(curve).design.at_training_rows:
        where = counted(n_points, "evaluation point")
    elif n_points == curve.attrs["n_points"]:
        where = "the rows in neither subset"
    else:
        where = f"those of {counted(n_points, 'selected row')} that were in neither subset"
    what = study_of(curve).prediction_name()
    gap = f"the mean absolute difference in the {what} between the two fits of a pair"
    if study_of(curve).outcome.has_labels:
        gap = "the share of points at which the two fits of a pair predicted different classes"
    elif study_of(curve).outcome.has_risks and curve.sizes.get("classes", 1) > 2:
        gap += ", averaged over classes"
    yield f"Instability (MAPE) was measured at {where}, as {gap}, divided by √2."
    if "score" in curve:
        score = BY_NAME[curve["score"].attrs["name"]].in_words
        yield f"Performance was measured at the same points, as {score}."
    if "score" in curve and study_of(curve).outcome.is_censored:
        yield (
            "For that, outcomes at the horizon were weighted by the inverse probability of "
            "remaining uncensored, which was estimated once by Kaplan-Meier."
        )


def _extrapolation(lines: list[Line], target: float | None) -> Iterator[str]:
    if any(line.n_too_small for line in lines):
        yield (
            "Sizes up to the last at which over a quarter of the fits predicted the same at every "
            "point were not used for a sample size or an extrapolation."
        )
    if not (lines := [line for line in lines if line.has_law]):
        return
    n_fitted = " or ".join(map(str, sorted({line.law.n_fitted for line in lines})))
    yield (
        "Log MAPE was interpolated linearly in log size, and extrapolated from the largest size "
        f"with the least-squares slope of the largest {n_fitted}, kept between -1/2 and 0 unless "
        "it rose beyond Monte Carlo error."
    )
    if steepening := [line.name or "the model" for line in lines if line.law.steepens]:
        yield (
            f"For {listed(steepening)}, with a fixed number of coefficients, that slope was drawn "
            "towards the long-run -1/2: at once as far as its error warranted, and then by half "
            f"the gap each time that the size was multiplied by {HALF_LIFE}."
        )
    yield (
        "Approximate 95% intervals allowed for Monte Carlo error, for the sampling error of the "
        "data, and for a change of slope beyond the sizes tried."
    )
    if target is not None:
        yield (
            f"The required sample size was the least from which MAPE stayed within {target:g}; "
            f"none was given beyond {FURTHEST} times the largest size tried."
        )
