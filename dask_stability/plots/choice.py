"""Pictures for choosing among candidates."""

import re
from collections.abc import Mapping
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter

from dask_stability.docstrings import documented
from dask_stability.errors import InputError
from dask_stability.plots import style
from dask_stability.reducers.ensembles.choice import risk_curves
from dask_stability.reducers.instability.frontier import frontier_table, pareto_front
from dask_stability.reducers.views import as_dataset

_WIDEST_LINEAR = 50  # a ratio of instabilities, beyond which the steadiest would merge at 0
_MOST_FINELY_TICKED = 2000  # members; beyond it, labels at 2 and 5 as well as 1 would collide
_INSTABILITY = {"pairwise": "Pairwise instability", "mape": style.MAPE}


@documented
def plot_stability_frontier(
    result: Any, ax: Axes | None = None, annotate: bool = True, metric: str = "instability"
) -> Axes:
    """Plot each candidate's score against its instability; the best lie at the top left.

    The frontier is the candidates that no other beats on both counts. They are filled and joined,
    and the rest are hollow. Bars are two Monte Carlo standard errors of instability on each side.

    $parameters
    result : DataFrame, dict of DataFrame or xarray.Dataset
        What `stability_frontier` returns; a dict of such tables, by the name of each family of
        models; or a frontier's store, opened with `open_predictions`.
    annotate : bool, default True
        Whether to write the settings beside the points of the frontier, where they fit.
    metric : {"instability", "mape", "pairwise"}, default "instability"
        The column to put on the horizontal axis. The default is the one that the frontier used.

    $axes

    Examples
    --------
    $diabetes
    >>> table = dst.stability_frontier(Ridge(), {"alpha": [0.1, 3]}, X, y, n_bootstrap=10)
    >>> ax = dst.plot_stability_frontier(table, metric="mape")
    >>> ax.get_xlabel()
    'Mean absolute prediction error (MAPE), lower is steadier'
    """
    table, attrs = _frontier_points(result, metric)
    if not (isinstance(metric, str) and metric in table):
        raise InputError(f"metric must be 'instability', 'mape' or 'pairwise'; got {metric!r}.")
    front, ax = pareto_front(table, instability_key=metric), style.axes(ax)
    ax.plot(front[metric], front["score"], color=style.GREY, lw=1, zorder=1, label="Frontier")
    looks = zip(cycle(style.SERIES), cycle("os^DvPX"), strict=False)
    for family, rows in table.groupby("family", sort=False):
        colour, marker = next(looks)
        x, y, errors = rows[metric], rows["score"], 2 * rows[f"{metric}_standard_error"]
        ax.errorbar(x, y, xerr=errors, fmt="none", color=colour, lw=1, zorder=2)
        faces = np.where(rows.index.isin(front.index), colour, "white")
        ax.scatter(x, y, s=40, c=faces, marker=marker, edgecolors=colour, zorder=3)
        ax.scatter([], [], s=40, c=colour, marker=marker, label=style.legend_name(family, 32))
    least, most = table[metric].min(), table[metric].max()
    if least > 0 and most > _WIDEST_LINEAR * least:
        ax.set_xscale("log")
    ax.margins(0.1)
    if annotate:
        _annotate(ax, front, metric)
    measure = attrs.get("instability_metric", "pairwise") if metric == "instability" else metric
    score = attrs.get("score_name", "score")
    return style.finish(ax, f"{_INSTABILITY[measure]}, lower is steadier", f"Validation {score}")


def _frontier_points(result: Any, metric: str) -> tuple[pd.DataFrame, Mapping[Any, Any]]:
    """One table with a ``family`` column, and the attrs that name its score and instability."""
    result = as_dataset(result)
    if isinstance(result, xr.Dataset) and "score" in result.data_vars:
        result = frontier_table(result)
    if isinstance(result, pd.DataFrame):
        table = result.reset_index(drop=True)
        return table.assign(family=table.get("family", "Candidates")), result.attrs
    given = result.values() if isinstance(result, Mapping) else []
    if not given or not all(isinstance(table, pd.DataFrame) for table in given):
        raise InputError("This plot needs scores: pass what stability_frontier returns.")
    tables = [table.assign(family=str(name)) for name, table in result.items()]
    scores = {table.attrs.get("score_name", "score") for table in tables} - {"score"}
    if len(scores) > 1:
        raise InputError(
            f"These frontiers have different scores, {sorted(scores)}, which cannot share an "
            "axis. Make them with the same scoring."
        )
    measures = {table.attrs.get("instability_metric") for table in tables} - {None}
    if metric == "instability" and len(measures) > 1:
        raise InputError(
            "These frontiers differ in instability_metric. Pass metric='mape' or "
            "metric='pairwise', which all of them hold."
        )
    return pd.concat(tables, ignore_index=True), tables[0].attrs


def _annotate(ax: Axes, front: pd.DataFrame, metric: str) -> None:
    """Name frontier points, best first, passing over those whose names would collide."""
    low, high = ax.get_ylim()
    previous, names = np.inf, front.get("settings", [])
    for x, y, settings in zip(front[metric], front["score"], names, strict=False):
        if previous - y > 0.05 * (high - low):
            previous, is_top = y, previous == np.inf
            is_right = (ax.transScale + ax.transLimits).transform((x, y))[0] > 0.6
            ax.annotate(
                style.shorten(_brief(settings), 44),
                (x, y),
                (-4 if is_right else 5, 6 if is_right or is_top else -11),
                textcoords="offset points",
                ha="right" if is_right else "left",
                size="x-small",
                **style.PLAIN,
            )


def _brief(settings: str) -> str:
    """Drop the step names that scikit-learn puts before nested parameters."""
    return re.sub(r"\b\w+__(?=\w+=)|\bestimator=", "", settings)


@documented
def plot_risk_curve(result: Any, ax: Axes | None = None) -> Axes:
    """Plot each candidate's estimated risk against the number of members in the ensemble.

    Risk here is the expected loss on new data, so lower is better. Once a curve is flat, more
    members gain nothing. The six best candidates are named, and a star marks a search's choice.

    $parameters
    result : EnsembleSearchCV, xarray.Dataset or xarray.DataArray
        A fitted search; what `ensemble_predictions` returns; or the curves of `ecv_risk`,
        `gcv_risk`, `cgcv_risk` or `holdout_risk`.

    $axes

    $references Du et al., 2024

    Examples
    --------
    $diabetes
    >>> from sklearn.ensemble import BaggingRegressor
    >>> members = dst.ensemble_predictions(BaggingRegressor(Ridge(), random_state=0), X, y)
    >>> ax = dst.plot_risk_curve(dst.ecv_risk(members, [1, 3, 10, 30, 100]))
    >>> ax.get_xlabel()
    'Number of members'
    """
    risk, ax = risk_curves(result), style.axes(ax)
    is_finite = np.isfinite(risk["n_estimators"].values)
    sizes, curves = risk["n_estimators"].values[is_finite], risk.values[:, is_finite]
    names = ["Ensemble"] * len(risk)
    if "settings" in risk.coords:
        names = risk["settings"].values.ravel().tolist()
    ranked = np.argsort(risk.values[:, -1], kind="stable")
    for index, colour, dashes in zip(ranked, style.SERIES, cycle(["-", "--", "-."]), strict=False):
        label = style.legend_name(_brief(names[index]), 48)
        ax.plot(sizes, curves[index], dashes, color=colour, label=label, zorder=3)
    if len(others := ranked[len(style.SERIES) :]):
        ax.plot(sizes, curves[others].T, color=style.PALE_GREY, lw=0.8)
        ax.plot([], [], color=style.PALE_GREY, label=f"{len(others)} more")
    if not is_finite.all():
        limit = risk.values[ranked[0], ~is_finite][0]
        ax.axhline(limit, color=style.GREY, ls=":", label="Limit of the best")
    if hasattr(result, "best_params_"):
        size = result.cv_results_["n_estimators"][result.best_index_]
        ax.plot(size, -result.best_score_, "k*", ms=11, zorder=4, label=f"Chosen: {size:,} members")
    ax.set_xscale("log")
    ticks = (1, 2, 5) if sizes.max(initial=1) <= _MOST_FINELY_TICKED else (1,)
    ax.xaxis.set_major_locator(LogLocator(subs=ticks))
    ax.xaxis.set_major_formatter("{x:,.0f}")
    ax.xaxis.set_minor_formatter(NullFormatter())
    loss = risk.attrs.get("loss", "Risk").capitalize()
    return style.finish(ax, "Number of members", loss, "upper right")
