"""A forest plot of the scores by site."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from dask_stability.docstrings import documented
from dask_stability.errors import InputError
from dask_stability.metrics.table import BY_NAME, reported_names
from dask_stability.plots import style
from dask_stability.plots.style import Sketch
from dask_stability.reducers.validation.sites import by_site
from dask_stability.reducers.views import Result, as_dataset, refitted

_LONGEST_NAME = 28  # characters of a site's name that fit beside the axis
_MOST_NAMED = 30  # sites, whose names then still fit one above the other
#: The scores that have a value to aim at, short of perfect predictions.
_IDEALS = {"calibration_slope": 1, "observed_expected": 1}
_IDEALS |= {"calibration_intercept": 0, "calibration_in_the_large": 0}


@documented
def plot_site_performance(
    result: Result,
    ax: Axes | None = None,
    *,
    score: Any = None,
    level: float = 0.95,
    class_label: Any = None,
) -> Axes:
    """Plot one score at each left-out site, their pooled mean, and the range at a new site.

    The figures are those of `site_performance`. A site too small to score is not drawn.

    $parameters
    result : Audit or xarray.Dataset
        From `audit` with ``sites``. If it has several candidates, horizons or outputs, select one.
    score : str or callable, optional
        One of the scores of `corrected_performance`. By default, the first that a report gives.

    $axes

    $references Debray et al., 2017

    Examples
    --------
    $diabetes
    >>> audit = dst.audit(Ridge(0.1), X, y, sites=[0, 1, 2, 3] * 110 + [0, 1], n_refits=20)
    >>> dst.plot_site_performance(audit).get_xlabel()
    'R² (95% interval)'
    """
    found = by_site(
        style.one_model(refitted(as_dataset(result))),
        level=level,
        scores=score,
        by_default=lambda meaning: reported_names(meaning)[:1],
        class_label=class_label,
        reference=None,
    )
    if found.sizes["score"] > 1:
        raise InputError("A forest plot shows one score. Pass one as score.")
    return forest_from(found.squeeze("score"), level=level).plot(ax)


def forest_from(scores: xr.Dataset, *, level: float = 0.95) -> Sketch:
    """Sketch one score of the result of `site_performance`."""
    name = scores["score"].item()

    def draw(ax: Axes, scores: xr.Dataset) -> Axes:
        sites = scores.isel(site=slice(-2)).dropna("site", subset=["estimate"])
        pooled, new = scores.isel(site=-2), scores.isel(site=-1)
        n_sites = sites.sizes["site"]
        rows, gap = np.arange(n_sites), max(1.0, n_sites / _MOST_NAMED)
        of_pooled, of_new = n_sites - 1 + 1.5 * gap, n_sites - 1 + 2.5 * gap
        ax.hlines(rows, sites["lower"], sites["upper"], color=style.BLUE, lw=1.2)
        areas = 10 + 50 * sites["n_rows"] / sites["n_rows"].max()
        ax.scatter(sites["estimate"], rows, areas, style.BLUE, marker="s", zorder=3)
        corners = [pooled[side].item() for side in ("lower", "estimate", "upper", "estimate")]
        ax.fill(corners, of_pooled + gap * np.array([0, 0.3, 0, -0.3]), color=style.RED, lw=0)
        ax.hlines(of_new, new["lower"], new["upper"], color=style.RED, lw=3)
        ax.axvline(pooled["estimate"].item(), color=style.RED, ls=":", lw=1)
        if name in _IDEALS:
            ax.axvline(_IDEALS[name], color="k", ls="--", lw=1)
        named = rows if n_sites <= _MOST_NAMED else rows[:0]
        labels = [style.shorten(site, _LONGEST_NAME) for site in sites["site"].values[named]]
        ticks = [*named, of_pooled, of_new]
        ax.set_yticks(ticks, [*labels, "Pooled", "New site"], fontsize="small", **style.PLAIN)
        ax.set_ylim(of_new + gap, -gap)
        label = BY_NAME[name].label if name in BY_NAME else name
        return style.finish(ax, f"{label} ({100 * level:g}% interval)", "Site left out", None)

    return Sketch((scores,), draw)
