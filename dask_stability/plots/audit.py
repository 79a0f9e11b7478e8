"""How far predictions move, and whether there were enough refits to tell."""

import math
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

from dask_stability.docstrings import documented
from dask_stability.errors import check_count
from dask_stability.plots import style
from dask_stability.plots.style import Sketch
from dask_stability.reducers import views
from dask_stability.reducers.bands import read_again
from dask_stability.reducers.instability.intervals import LEVEL, instability_interval
from dask_stability.reducers.instability.summary import instability
from dask_stability.reducers.views import Result, as_dataset, study_of
from dask_stability.study.plan import Array

_MOST_VALUES = 2_000_000  # that a plot brings into memory
_MOST_DOTS = 40_000  # more would take longer to draw, and show no more
_LEAST_NEIGHBOURS = 15  # fewer would let single points bend a band
_N_NODES = 60  # at which a band is fitted: so many evenly spaced by value, and as many by rank
_MOST_TICKS = 30  # names of classes that fit along an axis
_MOST_NUMBERED = 12  # classes, whose cells of a table still have room for a number
_N_POINTS, _N_BAND_BINS, _N_MAPE_BINS = 400, 25, 20  # defaults, which a report has too


def _sampled(
    refits: xr.DataArray, reference: xr.DataArray, n_points: int, n_values: int, seed: Any
) -> tuple[Array, Array]:
    """The first refits at some random points, lazily."""
    n_all = refits.sizes["point"]
    count = min(n_all, n_points)
    points = np.sort(np.random.default_rng(seed).choice(n_all, count, replace=False))
    first = refits.variable.isel(refit=slice(max(2, n_values // count)))
    if first.chunks is not None and len(first.chunksizes["point"]) > 1:
        first = first.copy(data=read_again(first.data))  # or chunks would wait in memory
    chosen = first.isel(point=points)
    return chosen.transpose("refit", "point").data, reference.variable[points].data


def _smoothed(x: Array, bounds: Array, n_bins: int) -> tuple[Array, Array]:
    """Smooth how far each point's bounds lie from its ``x``, by local linear regression.

    Each node gets a straight line through its neighbours, about two bins' worth of them.
    """
    order = np.argsort(x)[: np.sum(~np.isnan(x))]
    x, offsets = x[order], bounds[:, order] - x[order]
    nodes = np.unique(x)
    if len(nodes) <= check_count("n_bins", n_bins, 1):
        return nodes, nodes + np.transpose([offsets[:, x == node].mean(axis=1) for node in nodes])
    by_value = np.searchsorted(x, np.linspace(x[0], x[-1], _N_NODES))
    nodes = np.unique(x[np.append(by_value, np.linspace(0, len(x) - 1, _N_NODES).astype(int))])
    n_near, fitted = min(max(2 * len(x) // n_bins, _LEAST_NEIGHBOURS), len(x)), []
    for node in nodes:
        at = int(np.searchsorted(x, node))
        candidates = x[max(at - n_near, 0) : at + n_near]
        reach = np.partition(np.abs(candidates - node), n_near - 1)[n_near - 1] * 1.01
        near = np.flatnonzero(np.abs(x - node) <= reach)
        along = (x[near] - node) / (reach or 1)
        root = (1 - np.abs(along) ** 3) ** 1.5  # of the tricube weight
        design, targets = np.transpose([root, root * along]), (root * offsets[:, near]).T
        intercepts, _ = np.linalg.lstsq(design, targets)[0]
        fitted.append(intercepts)
    return nodes, nodes + np.transpose(fitted)


def _bins(values: Array, n_bins: int) -> list[Array]:
    """Near-equal groups of points in rising order, which never part equal values."""
    order = np.argsort(values, kind="stable")
    starts = np.unique(values[order], return_index=True)[1]
    if len(starts) > check_count("n_bins", n_bins, 1):
        wanted = np.arange(n_bins) * len(values) // n_bins
        starts = np.unique(starts[np.searchsorted(starts, wanted, "right") - 1])
    return np.split(order, starts[1:])


@documented
def plot_prediction_instability(
    result: Result,
    ax: Axes | None = None,
    max_points: int = _N_POINTS,
    random_state: int | None = 0,
    band: bool = True,
    n_bins: int = _N_BAND_BINS,
    class_label: Any = None,
) -> Axes:
    """Plot each refit's prediction against the original model's.

    The dots of a stable model hug the diagonal. The two lines around them are each point's 95%
    range, from `instability_interval`, smoothed along the axis. If the audit's ``out_of_bag`` is
    true, the refits that left a point out are drawn against their mean. An audit of labels gets a
    table instead, of the classes that the refits give to each original class.

    $parameters
    max_points : int, default 400
        The most points to draw as dots. The lines use every point.
    random_state : int or None, default 0
        The seed that picks those points.
    band : bool, default True
        Whether to draw the lines.
    n_bins : int, default 25
        How closely the lines follow the points; a larger number smooths less.

    $axes

    $references Riley and Collins, 2023

    Examples
    --------
    $audit_of_numbers
    >>> ax = dst.plot_prediction_instability(audit)
    >>> ax.get_xlabel(), ax.get_ylabel()
    ('Original prediction', 'Refitted prediction')
    """
    sketch = prediction_instability(
        as_dataset(result),
        class_label,
        max_points=max_points,
        random_state=random_state,
        band=band,
        n_bins=n_bins,
    )
    return sketch.plot(ax)


def prediction_instability(
    result: xr.Dataset,
    class_label: Any,
    *,
    max_points: int = _N_POINTS,
    random_state: int | None = 0,
    band: bool = True,
    n_bins: int = _N_BAND_BINS,
) -> Sketch:
    audit = style.one_model(result)
    if study_of(audit).outcome.has_labels:
        n_points = max(10_000, _MOST_VALUES // audit.sizes["refit"])
        sample = _sampled(*views.compared(audit), n_points, _MOST_VALUES, random_state)
        return Sketch(sample, partial(_draw_label_moves, audit))
    refits, reference, event = views.numbers_of(audit, class_label)
    n_points = check_count("max_points", max_points, 1)
    interval = instability_interval(views.one_class(audit, event)).to_dataarray() if band else None
    sample = _sampled(refits, reference, n_points, _MOST_DOTS, random_state)

    def draw(ax: Axes, dots: Array, base: Array, interval: xr.DataArray | None) -> Axes:
        x = np.broadcast_to(base, dots.shape)
        alpha = style.faintness(max(np.sum(~np.isnan(dots)), 1), 300)
        ax.scatter(x, dots, s=7, c=style.BLUE, alpha=alpha, lw=0, rasterized=True)
        ax.scatter([], [], s=12, c=style.BLUE, lw=0, label="One refit at one point")
        if interval is not None:
            *bounds, centres = interval.sel(variable=["lower", "upper", "original"]).values
            centres[np.isnan(bounds[0])] = np.nan
            nodes, edges = _smoothed(centres, np.array(bounds), n_bins)
            low, high = edges if event is None else np.clip(edges, 0, 1)
            marker = "_" if len(nodes) < 5 else ""
            label = f"{LEVEL:.0%} interval of a point, smoothed"
            ax.plot(nodes, low, color=style.RED, marker=marker, label=label)
            ax.plot(nodes, high, color=style.RED, marker=marker)
        start = np.nanmin(base)
        ax.axline((start, start), slope=1, color="black", ls="--", lw=1, label="No change")
        what = style.quantity(audit, event)
        y_label = f"{'Out-of-bag' if views.is_out_of_bag(audit) else 'Refitted'} {what}"
        return style.finish(ax, style.reference(audit, what), y_label, "upper left")

    return Sketch((*sample, interval), draw)


def _name_ticks(axis: Any, classes: Any) -> None:
    names = [style.shorten(name, 14) for name in classes]
    slant = axis.axis_name == "x" and sum(map(len, names)) > 40
    step = math.ceil(len(names) / _MOST_TICKS)
    turned = {"rotation": 45, "ha": "right"} if slant else {}
    axis.set_ticks(range(0, len(names), step), names[::step], **style.PLAIN, **turned)


def _draw_label_moves(audit: xr.Dataset, ax: Axes, values: Array, base: Array) -> Axes:
    codes, classes = pd.factorize(np.append(base, values), sort=True)
    codes, n = codes.reshape(-1, len(base)), len(classes)
    original, refitted = codes[0], codes[1:]  # -1 where masked
    pairs = (refitted * n + original)[(refitted >= 0) & (original >= 0)]
    moves = np.bincount(pairs, minlength=n * n).reshape(n, n)
    shares = 100 * moves / np.maximum(moves.sum(axis=0), 1)
    image = ax.imshow(shares, "Blues", vmin=0, vmax=100, origin="lower", aspect="auto")
    ax.figure.colorbar(image, ax=ax, label=f"Share of {style.refitted(audit)} (%)")
    for (row, column), share in np.ndenumerate(shares if n <= _MOST_NUMBERED else []):
        colour = "white" if share > 55 else "black"
        text = f"{share:.0f}" if share >= 0.5 else ""
        ax.text(column, row, text, ha="center", va="center", color=colour, size="small")
    for axis in ax.xaxis, ax.yaxis:
        _name_ticks(axis, classes.astype(audit["original"].dtype))
    return style.finish(ax, style.reference(audit, "class"), "Refitted class", legend=None)


@documented
def plot_mape_by_prediction(
    result: Result, ax: Axes | None = None, n_bins: int = _N_MAPE_BINS, class_label: Any = None
) -> Axes:
    """Plot which predictions move most: low ones, middling ones or high ones.

    Points are put in bins by their original prediction, and the plot shows the mean and the 90th
    percentile of their MAPE in each bin. A point's MAPE is the mean absolute distance between a
    refit's prediction and the original. It is in the units of the prediction, not a percentage.

    $parameters
    n_bins : int, default 20
        The most bins, which hold about equally many points. Labels get one bin for each class.

    $axes

    $references Riley and Collins, 2023

    Examples
    --------
    $audit_of_numbers
    >>> ax = dst.plot_mape_by_prediction(audit, n_bins=10)
    >>> ax.get_ylabel()
    'Mean absolute prediction error (MAPE)'
    """
    return mape_by_prediction(as_dataset(result), class_label, n_bins=n_bins).plot(ax)


def mape_by_prediction(
    result: xr.Dataset, class_label: Any, *, n_bins: int = _N_MAPE_BINS
) -> Sketch:
    audit, event = style.one_model(result), None
    if not (is_labels := study_of(audit).outcome.has_labels):
        event = views.numbers_of(audit, class_label).event
        audit = views.one_class(audit, event)

    def draw(ax: Axes, mape: Array, base: Array) -> Axes:
        has_mape = ~np.isnan(mape)
        mape, base = mape[has_mape], base[has_mape]
        if is_labels:
            base, classes = pd.factorize(base.astype(audit["original"].dtype), sort=True)
            _name_ticks(ax.xaxis, classes)
        bins = _bins(base, len(classes) if is_labels else n_bins)
        x = [base[rows].mean() for rows in bins]
        means = [mape[rows].mean() for rows in bins]
        upper = [np.quantile(mape[rows], 0.9) for rows in bins]
        look: dict[str, Any] = {"ls": "" if is_labels else "-", "ms": 5, "clip_on": False}
        ax.plot(x, upper, marker="^", color=style.ORANGE, label="90th percentile", **look)
        ax.plot(x, means, marker="o", color=style.BLUE, label="Mean", **look)
        overall = mape.mean()
        ax.axhline(overall, color=style.GREY, ls="--", lw=1, label=f"All points: {overall:.3g}")
        ax.set_ylim(bottom=0)
        if is_labels:
            y_label = f"Share of {style.refitted(audit)} that change the class"
            return style.finish(ax, style.reference(audit, "class"), y_label)
        what = style.quantity(audit, event)
        return style.finish(ax, style.reference(audit, what), _mape_label(audit))

    mape = instability(audit, ["mape_per_point"])["mape_per_point"]
    return Sketch((mape.data, views.compared(audit)[1].data), draw)


def _mape_label(audit: xr.Dataset) -> str:
    return "Out-of-bag MAPE" if views.is_out_of_bag(audit) else style.MAPE


@documented
def plot_convergence(result: Result, ax: Axes | None = None) -> Axes:
    """Plot MAPE as refits are added, to show whether there were enough of them.

    The band is two Monte Carlo standard errors on each side. If it is still too wide for your
    purpose at the right edge, raise ``n_bootstrap``: four times the refits halve its width.

    $parameters

    $axes

    Examples
    --------
    $audit_of_numbers
    >>> ax = dst.plot_convergence(audit)
    >>> ax.get_xlabel()
    'Number of refits'
    """
    result = as_dataset(result)
    return convergence(result, instability(style.one_model(result), ["mape_per_refit"])).plot(ax)


def convergence(audit: xr.Dataset, figures: xr.Dataset) -> Sketch:
    """From ``figures`` that hold ``mape_per_refit``."""

    def draw(ax: Axes, each: Array) -> Axes:
        each = each[~np.isnan(each)]
        running = pd.Series(each, np.arange(1, len(each) + 1)).expanding()
        shown = np.unique(np.linspace(min(5, len(each) - 1), len(each), 500).astype(int))
        mean, error = running.mean().loc[shown], running.std().loc[shown] / np.sqrt(shown)
        ax.plot(shown, mean, color=style.BLUE, label="MAPE so far")
        band = mean - 2 * error, mean + 2 * error
        label = "± 2 standard errors"
        ax.fill_between(shown, *band, color=style.SKY, alpha=0.35, lw=0, label=label)
        ax.axhline(each.mean(), color=style.GREY, ls="--", lw=1, label=f"Final: {each.mean():.3g}")
        return style.finish(ax, "Number of refits", _mape_label(audit))

    return Sketch((figures["mape_per_refit"].data,), draw)
