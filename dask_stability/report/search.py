"""What a report says about a search, and a display about a search or a frontier."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from dask_stability.errors import InputError
from dask_stability.plots.choice import plot_risk_curve, plot_stability_frontier
from dask_stability.reducers.ensembles.choice import (
    NEGATED,
    enough_members,
    risk_curves,
)
from dask_stability.report.data import provenance
from dask_stability.report.sections import Page, Picture, Section
from dask_stability.report.wording import SUMMED_OVER_CLASSES, number, with_error

_METHODS = {
    "ecv": "extrapolated cross-validation (ECV)",
    "gcv": "generalised cross-validation (GCV)",
    "cgcv": "corrected generalised cross-validation (CGCV)",
    "splits": "validation on held-out rows",
}
_MOST_ROWS = 50
#: With the kind of each one's dtype.
_FRONTIER_COLUMNS = dict.fromkeys(["score", "instability", "instability_standard_error"], "f")
_FRONTIER_COLUMNS["on_frontier"] = "b"


def ranked_rows(search: Any) -> list[list[str]]:
    """A fitted search's candidates, best first, under a row of titles."""
    results, risk = search.cv_results_, search.risk_
    title, sign = (
        (risk.attrs["scoring"], 1) if "scoring" in risk.attrs else (risk.attrs["loss"], -1)
    )
    rows, names = [["Rank", title, "At size", "Status", "Settings"]], _names(risk)
    for at in np.argsort(results["rank_test_score"], kind="stable"):
        score, size = sign * results["mean_test_score"][at], results["n_estimators_scored"][at]
        error = results["test_score_standard_error"][at]
        figure = " ± ".join(with_error(score, error)) if error > 0 else number(score)
        scored = [figure, f"{size:,}"] if size else ["", ""]
        rank = str(results["rank_test_score"][at])
        rows.append([rank, *scored, results["status"][at], names[at]])
    return rows


def _names(risk: xr.DataArray) -> Any:
    return risk["settings"].values.ravel() if "settings" in risk.coords else ["the given settings"]


def frontier_display(table: pd.DataFrame, *, has_risks: bool) -> Page:
    """What stands above a frontier's table, unless its columns have been changed."""
    kinds = {name: dtype.kind for name, dtype in table.dtypes.items()}
    is_intact = "settings" in kinds and kinds.items() >= _FRONTIER_COLUMNS.items()
    if not (is_intact and table["on_frontier"].any()):
        return Page("", [], [])
    front = table[table["on_frontier"]].sort_values("score", ascending=False)
    best, steadiest = (
        f"{row.settings} (score {number(row.score)}, instability {number(row.instability)})"
        for row in (front.iloc[0], front.iloc[-1])
    )
    finding = f"No candidate scores better or is steadier than {best}."
    if best != steadiest:
        finding = (
            f"Of {len(table):,} candidates, {len(front):,} are beaten by no other on both score "
            f"and stability. They run from the best scorer, {best}, to the steadiest, {steadiest}."
        )
    if has_risks:
        finding += f" Pairwise instability is {SUMMED_OVER_CLASSES}."
    picture = Picture("Filled points are on the frontier.", partial(plot_stability_frontier, table))
    return Page("Frontier", [finding], [Section("", pictures=[picture])])


def search_display(search: Any) -> Page:
    page = search_report(search)
    curve, table = page.sections[:2]
    return page.showing(table, Section("", pictures=curve.pictures))


def search_report(result: Any) -> Page:
    """Its sections start with the plot of risk by size, and the table of candidates."""
    if isinstance(result, xr.Dataset) and "scoring" in result.attrs:
        raise InputError(
            f"These members were ranked by {result.attrs['scoring']}, and a store keeps no score. "
            "Report the fitted search, or repeat the tune command with --report. With the same "
            "store, no member is fitted again."
        )
    risk, is_fitted = risk_curves(result), hasattr(result, "best_params_")
    curves, sizes, names = risk.values, risk["n_estimators"].values, _names(risk)
    ranked = np.argsort(curves[:, -1], kind="stable")
    best, size = ranked[0], sizes[-1]
    if is_fitted:
        size = result.cv_results_["n_estimators"][result.best_index_]
    elif isinstance(result, xr.Dataset) and "tol" in result.attrs:
        size = enough_members(curves, result.attrs["tol"])[best]
    name, figures = risk.attrs["loss"], curves[best, [sizes.searchsorted(size), 0]]
    if name.startswith(NEGATED):
        name, figures = name.removeprefix(NEGATED), -figures
    finding = (
        f"The best ensemble has {names[best]}. With {size:,} members, its estimated "
        f"{name} is {number(figures[0])}, against {number(figures[1])} for one member."
    )
    if isinstance(result, xr.Dataset):  # a store holds what all its searches have fitted
        finding += (
            f" This compares all {len(curves):,} candidate(s) of the run, from "
            f"{result.sizes['refit']:,} fitted members each."
        )
    shown = sorted({0, min(9, len(sizes) - 1), len(sizes) - 1})
    titles = ["Settings", *(f"{sizes[i]:,} member{'s' * (i > 0)}" for i in shown)]
    rows = [[names[row], *map(number, curves[row, shown])] for row in ranked]
    order = f"Estimated {risk.attrs['loss']}, best first."
    caption, method = "Risk falls as one over the number of members.", _METHODS[risk.attrs["cv"]]
    if is_fitted and ("scoring" in risk.attrs or np.isnan(curves).any()):
        titles, *rows = ranked_rows(result)
        order = "Best first, with standard errors. A stopped candidate was clearly behind."
    if "scoring" in risk.attrs:
        caption = "Each size was scored on members that were really fitted."
        method = "validation on out-of-bag rows" if risk.attrs["cv"] == "ecv" else method
    caveat = "The winner's estimate is a little hopeful, since it was chosen for being the best."
    table = Section("Candidates", f"{order} {caveat}", titles, rows[:_MOST_ROWS])
    plot = partial(plot_risk_curve, result if is_fitted else risk)
    curve = Section("Risk at every size", pictures=[Picture(caption, plot)])
    facts = {"Estimate": method, "Candidates": number(len(curves))}
    return Page("Ensemble search", [finding], [curve, table, *provenance(risk.attrs, facts)])
