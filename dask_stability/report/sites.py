"""What a report says about leaving out each site in turn."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from dask_stability.metrics.table import BY_NAME, given_by, reported_names
from dask_stability.plots.sites import forest_from
from dask_stability.reducers.validation.sites import NEW_SITE, POOLED, by_site
from dask_stability.report import wording
from dask_stability.report.sections import Draft, Picture, Section, attempt, selected
from dask_stability.report.subject import Subject
from dask_stability.report.wording import counted, listed, number, with_interval
from dask_stability.study.rare import LEAST_ROWS
from dask_stability.study.study import SITES

#: Beside the headline score, those that the table has room for, and that get a forest plot.
_SCORES = "mse", "calibration_slope", "observed_expected"
_MOST_SITES = 30  # in the table; the plots and the pooling have them all
_TEXT = (
    "Each site is scored by a model that was fitted to all the others. The pooled score is their "
    "random-effects mean. The last row is the range in which a new site's score should lie, 95% "
    "of the time."
)


def _names(meaning: Any) -> list[str]:
    headline, *others = given_by(SITES, reported_names(meaning))
    return [headline, *(name for name in others if name in _SCORES)]


def sites_of(audit: xr.Dataset, class_label: Any) -> Any:
    """The lazy scores by site of all the models, or their refusal."""
    chosen = {"scores": None, "class_label": class_label, "reference": None}
    return attempt(by_site, audit, level=0.95, by_default=_names, **chosen)


def sites_draft(subject: Subject, scores: Any, *, has_plots: bool) -> Draft:
    write = partial(_write, subject.name, has_plots)
    return Draft(subject.title("Sites"), [selected(scores, subject.position)], write)


def _write(about: str, has_plots: bool, section: Section, scores: xr.Dataset) -> Section:
    names, sites = scores["score"].values.tolist(), scores.isel(site=slice(-2))
    is_scored = sites["estimate"].notnull().any("score").values
    listed_sites = np.flatnonzero(is_scored)[:_MOST_SITES]
    shown = scores.isel(site=[*listed_sites, -2, -1])
    columns = {
        "Site left out": [*map(str, shown["site"].values[:-2]), "Pooled", "Range at a new site"],
        "Rows": [*map(number, shown["n_rows"].values[:-1]), ""],
    }
    for name in names:
        figures = (shown[part].sel(score=name).values for part in ("estimate", "lower", "upper"))
        *cells, new = map(with_interval, *figures)
        columns[f"{BY_NAME[name].label} (95% CI)"] = [*cells, _range(new)]
    section.set_table(columns)
    section.text = _TEXT
    if is_scored.sum() > _MOST_SITES:
        section.text += f" Only the first {_MOST_SITES} of {is_scored.sum():,} sites are listed."
    if not is_scored.all():
        section.notes = [_too_small(sites.isel(site=~is_scored))]
    for name in names if has_plots else ():
        caption = f"{BY_NAME[name].label} at each left-out site, pooled, and at a new site."
        section.pictures.append(Picture(caption, forest_from(scores.sel(score=name)).plot))
    if scores["lower"].sel(site=[POOLED, NEW_SITE], score=names[0]).notnull().all():
        *_, pooled, new = columns[f"{BY_NAME[names[0]].label} (95% CI)"]
        section.finding = (
            f"Over {counted(is_scored.sum(), 'site')}, each left out in turn, "
            f"{wording.in_a_sentence(names[0])} is {wording.in_words(pooled)} on average; at a new "
            f"site, expect {new}."
        )
    done = {SITES: (len(is_scored), int(np.sum(~is_scored))), "uses_outcomes": True}
    return replace(section, about=about, done=done)


def _range(cell: str) -> str:
    """The interval alone, of a value that has one."""
    return cell.partition("(")[2].rstrip(")") or "undefined"


def _too_small(sites: xr.Dataset) -> str:
    names = sites["site"].values[sites["n_rows"].values >= LEAST_ROWS].tolist()
    if n_unnamed := sites.sizes["site"] - len(names):
        names.append(f"{counted(n_unnamed, 'site')} of under {LEAST_ROWS} rows")
    return f"Left out, with too few known outcomes to score: {listed(names)}."
