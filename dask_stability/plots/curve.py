"""Instability, or the held-out score, against the size of the training data."""

from itertools import cycle

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from dask_stability.docstrings import documented
from dask_stability.errors import InputError, check_option
from dask_stability.plots import style
from dask_stability.reducers.sample_size.required import (
    answer_for,
    as_target,
    computed,
    lines_of,
)
from dask_stability.reducers.views import study_of

_SCORES = {"auc": "AUC", "r2": "R²", "brier": "Brier score", "accuracy": "accuracy"}
_MARGIN = 1.25  # how far an extrapolation is drawn past the size that it must reach
_N_STEPS = 100
_MOST_BANDS = 3  # more would hide each other


@documented
def plot_stability_curve(
    curve: xr.Dataset, ax: Axes | None = None, *, metric: str = "mape", mape: float | None = None
) -> Axes:
    """Plot a figure against training size, with two Monte Carlo standard errors.

    MAPE is on a log scale, where a straight line is a power law. It is extrapolated, dashed, to the
    size of the data or to the target, within the 95% band that `required_sample_size` uses. Sizes
    that it leaves out, as their fits are constant, are crossed out.

    $parameters
    curve : xarray.Dataset
        From `stability_curve`. Each candidate and output gets a line.
    metric : {"mape", "pairwise", "score"}
        The figure to draw.
    mape : float, optional
        A target, drawn as a level line with a star at the size that it needs.

    $axes

    Examples
    --------
    $diabetes
    >>> from sklearn.linear_model import LinearRegression
    >>> curve = dst.stability_curve(LinearRegression(), X, y, random_state=0)
    >>> dst.plot_stability_curve(curve, mape=5).get_ylabel()
    'MAPE of the prediction'
    """
    check_option("metric", metric, ("mape", "pairwise", "score"))
    if mape is not None and metric != "mape":
        raise InputError(f"mape is a target for MAPE, but metric is {metric!r}. Leave one out.")
    figures = computed(curve, metric)
    lines = lines_of(figures)
    needed = []
    if mape is not None:
        mape = as_target(mape, figures)
        needed = [answer_for(line, mape).size for line in lines]
    ax, n_rows = style.axes(ax), study_of(curve).design.n_rows
    is_extended = metric == "mape" and any(line.has_law for line in lines)
    for line, colour, marker in zip(lines, cycle(style.SERIES), cycle("os^DvPX"), strict=False):
        ax.errorbar(
            line.curve["train_size"],
            line.curve[metric],
            2 * line.curve[f"{metric}_standard_error"],
            color=colour,
            marker=marker,
            markersize=4.5,
            label=style.legend_name(line.name or "Measured", 40),
        )
        if is_extended and line.has_law:
            law = line.law
            end = min(_MARGIN * np.nanmax([n_rows, *needed]), law.furthest)
            sizes = np.union1d(np.geomspace(law.sizes[0], end, _N_STEPS), law.sizes)
            band, is_beyond = law.at(sizes), sizes >= law.sizes[-1]
            if not law.peaks_later:
                ax.plot(sizes[is_beyond], band.middle[is_beyond], "--", color=colour)
            if len(lines) <= _MOST_BANDS:
                ax.fill_between(sizes, band.lower, band.upper, color=colour, alpha=0.15, lw=0)
    is_marked = metric != "score" and any(line.n_too_small for line in lines)
    if is_marked:
        unused = [line.curve.isel(train_size=slice(line.n_too_small)) for line in lines]
        x, y = (np.concatenate([each[name] for each in unused]) for name in ("train_size", metric))
        ax.plot(x, y, "kx", ms=10, zorder=4, label="Left out: constant fits")
    if is_extended:
        if any(line.has_law and not line.law.peaks_later for line in lines):
            ax.plot([], [], "--", color=style.GREY, label="Extrapolated")
        if len(lines) <= _MOST_BANDS:
            ax.fill_between([], [], [], color=style.GREY, alpha=0.15, lw=0, label="95% band")
        ax.axvline(n_rows, color=style.GREY, ls=":", lw=1, label=f"The data: {n_rows:,} rows")
    if mape is not None:
        ax.axhline(mape, color="black", lw=0.8, label=f"Target: {mape:g}")
    if reached := [size for size in needed if not np.isnan(size)]:
        label = f"Needed: {reached[0]:,.0f} rows" if len(needed) == 1 else "Rows needed"
        ax.plot(reached, np.full(len(reached), mape), "k*", ms=11, zorder=4, label=label)
    ax.set_xscale("log")
    _plain_ticks(ax.xaxis, "{x:,.0f}")
    if metric != "score" and not (figures[metric] <= 0).any():
        ax.set_yscale("log")
        _plain_ticks(ax.yaxis, "{x:,g}")
    legend = "best" if is_extended or is_marked or len(lines) > 1 else None
    return style.finish(ax, "Training rows", _name(figures, metric), legend)


def _plain_ticks(axis: Axis, pattern: str) -> None:
    """On a log scale, ordinary numbers, and enough of them however short the range."""
    low, high = axis.get_view_interval()
    if high < 6 * low:
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    else:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 500 * low else (1,)))
    axis.set_major_formatter(pattern)
    axis.set_minor_formatter(NullFormatter())


def _name(figures: xr.Dataset, metric: str) -> str:
    if metric == "score":
        return f"Held-out {_SCORES[figures['score'].attrs['name']]}"
    if metric == "mape":
        return f"MAPE of the {study_of(figures).prediction_name()}"
    if study_of(figures).outcome.has_labels:
        return "Share of cases on which two fits disagree"
    return "Mean squared gap between two fits"
