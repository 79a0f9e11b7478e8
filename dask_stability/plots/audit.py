"""How far predictions move, and whether there were enough refits to tell."""

from typing import Any

import dask
import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

from dask_stability.errors import check_count
from dask_stability.plan import Array
from dask_stability.plots import style
from dask_stability.reducers.instability import holds_labels, instability, predictions_of
from dask_stability.reducers.views import numbers_of

_MOST_VALUES = 2_000_000  # that a plot brings into memory
_MOST_DOTS = 40_000


def _sampled(refits: xr.DataArray, original: xr.DataArray, seed: Any) -> tuple[Array, Array]:
    """All predictions of a small audit, or those at random points of a large one; shuffled."""
    n_refits, n_points = refits.sizes["refit"], refits.sizes["point"]
    random = np.random.default_rng(seed)
    count = min(n_points, max(10_000, _MOST_VALUES // n_refits))
    points = np.sort(random.choice(n_points, count, replace=False))
    chosen = refits.variable.isel(refit=slice(_MOST_VALUES // count), point=points)
    values, base = dask.compute(
        chosen.transpose("refit", "point").data, original.variable[points].data
    )
    order = random.permutation(count)
    return values[:, order], base[order]


def _bins(values: Array, n_bins: int) -> list[Array]:
    """Near-equal groups of points in rising order, which never part equal values."""
    order = np.argsort(values, kind="stable")
    starts = np.unique(values[order], return_index=True)[1]
    if len(starts) > check_count("n_bins", n_bins, 1):
        wanted = np.arange(n_bins) * len(values) // n_bins
        starts = np.unique(starts[np.searchsorted(starts, wanted, "right") - 1])
    return np.split(order, starts[1:])


def plot_prediction_instability(
    result: xr.Dataset,
    ax: Axes | None = None,
    max_points: int = 400,
    random_state: int | None = 0,
    band: bool = True,
    n_bins: int = 25,
    class_label: Any = None,
) -> Axes:
    """Each refit's prediction against the original's; a stable model hugs the diagonal.

    Dots show up to ``max_points`` random points. The band holds the middle 90% of predictions in
    bins of the original one; beyond two million predictions, it comes from a random sample of the
    points. An audit of labels gets a table of where each original class goes.
    """
    audit = style.one_model(result)
    if holds_labels(audit):
        return _plot_label_moves(*_sampled(*predictions_of(audit), random_state), style.axes(ax))
    refits, original, event = numbers_of(audit, class_label)
    values, base = _sampled(refits, original, random_state)
    ax = style.axes(ax)
    dots = values[
        : max(1, _MOST_DOTS // min(check_count("max_points", max_points, 1), len(base))),
        :max_points,
    ]
    x = np.broadcast_to(base[:max_points], dots.shape)
    ax.scatter(x, dots, 7, style.BLUE, alpha=style.faintness(dots.size, 300), lw=0, rasterized=True)
    ax.scatter([], [], 12, style.BLUE, lw=0, label="One refit at one point")
    if band:
        bins = _bins(base, n_bins)
        centres = [base[rows].mean() for rows in bins]
        low, high = np.transpose([np.quantile(values[:, rows], [0.05, 0.95]) for rows in bins])
        marker = "_" if len(bins) < 5 else ""
        ax.plot(centres, low, color=style.RED, marker=marker, label="5th and 95th percentiles")
        ax.plot(centres, high, color=style.RED, marker=marker)
    ax.axline((base[0], base[0]), slope=1, color="black", ls="--", lw=1, label="No change")
    what = style.quantity(event)
    return style.finish(ax, f"Original {what}", f"Refitted {what}", "upper left")


def _name_ticks(axis: Any, classes: Any) -> None:
    names = [style.shorten(name, 14) for name in classes]
    slant = axis.axis_name == "x" and sum(map(len, names)) > 40
    step = -(-len(names) // 30)
    turned = {"rotation": 45, "ha": "right"} if slant else {}
    axis.set_ticks(range(0, len(names), step), names[::step], **style.PLAIN, **turned)


def _plot_label_moves(values: Array, base: Array, ax: Axes) -> Axes:
    codes, classes = pd.factorize(np.append(base, values), sort=True)
    codes, n = codes.reshape(-1, len(base)), len(classes)
    moves = np.bincount((codes[1:] * n + codes[0]).ravel(), minlength=n * n).reshape(n, n)
    shares = 100 * moves / np.maximum(moves.sum(axis=0), 1)
    image = ax.imshow(shares, "Blues", vmin=0, vmax=100, origin="lower", aspect="auto")
    ax.figure.colorbar(image, ax=ax, label="Share of refits (%)")
    for (row, column), share in np.ndenumerate(shares if n <= 12 else []):
        colour = "white" if share > 55 else "black"
        text = f"{share:.0f}" if share >= 0.5 else ""
        ax.text(column, row, text, ha="center", va="center", color=colour, size="small")
    _name_ticks(ax.xaxis, classes)
    _name_ticks(ax.yaxis, classes)
    return style.finish(ax, "Original class", "Refitted class", legend=None)


def plot_mape_by_prediction(
    result: xr.Dataset, ax: Axes | None = None, n_bins: int = 20, class_label: Any = None
) -> Axes:
    """The mean and 90th percentile of each point's MAPE, in bins of the original prediction.

    MAPE is the mean absolute *prediction* error, a refit's distance from the original model. It
    is in the units of the prediction, not a percentage.
    """
    audit, event = style.one_model(result), None
    is_labels = holds_labels(audit)
    if not is_labels:
        refits, original, event = numbers_of(audit, class_label)
        audit = xr.Dataset({"bootstrap": refits, "original": original})
    mape, base = dask.compute(
        instability(audit, ["mape_per_point"])["mape_per_point"].data, audit["original"].data
    )
    ax = style.axes(ax)
    if is_labels:
        base, classes = pd.factorize(base, sort=True)
        _name_ticks(ax.xaxis, classes)
    bins = _bins(base, len(classes) if is_labels else n_bins)
    x, line = [base[rows].mean() for rows in bins], "" if is_labels else "-"
    upper = [np.quantile(mape[rows], 0.9) for rows in bins]
    ax.plot(x, upper, "^" + line, color=style.ORANGE, ms=5, clip_on=False, label="90th percentile")
    ax.plot(
        x,
        [mape[rows].mean() for rows in bins],
        "o" + line,
        color=style.BLUE,
        ms=5,
        clip_on=False,
        label="Mean",
    )
    ax.axhline(mape.mean(), color=style.GREY, ls="--", lw=1, label=f"All points: {mape.mean():.3g}")
    ax.set_ylim(bottom=0)
    if is_labels:
        return style.finish(ax, "Original class", "Share of refits that change the class")
    return style.finish(
        ax, f"Original {style.quantity(event)}", "Mean absolute prediction error (MAPE)"
    )


def plot_convergence(result: xr.Dataset, ax: Axes | None = None) -> Axes:
    """MAPE from the first refits as their number grows, within two Monte Carlo standard errors."""
    each = instability(style.one_model(result), ["mape_per_refit"])["mape_per_refit"].values
    running = pd.Series(each, np.arange(1, len(each) + 1)).expanding()
    shown = np.unique(np.linspace(min(5, len(each) - 1), len(each), 500).astype(int))
    mean, error = running.mean().loc[shown], running.std().loc[shown] / np.sqrt(shown)
    ax = style.axes(ax)
    ax.plot(shown, mean, color=style.BLUE, label="MAPE so far")
    ax.fill_between(
        shown,
        mean - 2 * error,
        mean + 2 * error,
        color=style.SKY,
        alpha=0.35,
        lw=0,
        label="± 2 standard errors",
    )
    ax.axhline(each.mean(), color=style.GREY, ls="--", lw=1, label=f"Final: {each.mean():.3g}")
    return style.finish(ax, "Number of refits", "Mean absolute prediction error (MAPE)")
