"""Calibration and net benefit as they would be on new data, with their confidence bands."""

from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from dask_stability.docstrings import documented
from dask_stability.errors import InputError
from dask_stability.plots import clinical, style
from dask_stability.plots.style import Sketch
from dask_stability.reducers import views
from dask_stability.reducers.subgroups import Subgroups
from dask_stability.reducers.validation.curves import (
    corrected_calibration,
    corrected_decision_curve,
)
from dask_stability.reducers.views import Result, as_dataset
from dask_stability.study.plan import Array

_LEVEL = 0.95
N_STEPS = 100  # enough for a subgroup that covers only part of the axis
_MOST_BINS = 50  # of a histogram, whose bars are then still wider than their edges
_HISTOGRAM = "Histogram of predictions"
_HISTOGRAM_HEIGHT = 0.14  # as a share of the axes
_DASHES = "-", (0, (6, 1.5)), (0, (4, 1, 1, 1))  # so that series differ in print too


class _Series(NamedTuple):
    """One curve of a plot. ``name`` is None where it is the only one."""

    name: str | None
    curve: xr.Dataset
    colour: str
    dashes: Any


@documented
def plot_corrected_calibration(
    result: Result,
    ax: Axes | None = None,
    *,
    method: str = "auto",
    level: float = _LEVEL,
    class_label: Any = None,
    by: Any = None,
) -> Axes:
    """Plot the calibration curve to expect on new data, with its confidence band.

    The curve is that of `corrected_calibration`. Where it lies below the diagonal, predictions
    are too high. A histogram of the predictions at all rows, censored or not, shows where the
    curve rests on few. A single curve is drawn with the apparent, uncorrected one beside it.

    $parameters
    result : Audit or xarray.Dataset
        An audit of numbers or probabilities, with outcomes. Up to six candidates each get a curve.
    by : array-like, str, DataFrame, list or dict, optional
        Up to six subgroups, as in `summarize`, which each get a curve. Select one candidate first.

    $axes

    $references Harrell et al., 1996

    Examples
    --------
    $audit_of_numbers
    >>> ax = dst.plot_corrected_calibration(audit)
    >>> ax.get_xlabel(), ax.get_ylabel()
    ('Prediction', 'Mean observed outcome')
    """
    audit, codes = _comparable(as_dataset(result), by)
    curves = corrected_calibration(
        audit, method, level=level, class_label=class_label, n_steps=N_STEPS, by=by
    )
    return calibration_from(audit, curves, class_label, level=level, codes=codes).plot(ax)


def calibration_from(
    audit: xr.Dataset,
    curves: xr.Dataset,
    class_label: Any,
    *,
    level: float = _LEVEL,
    codes: Array | None = None,
) -> Sketch:
    """Sketch the result of `corrected_calibration`. ``codes`` gives any subgroup of each point."""
    event = views.numbers_of(audit, class_label).event
    predicted = views.predictions_of(views.one_class(audit, event))[1].transpose(..., "point")
    needs = curves, predicted.data, views.design_weights_of(audit).data

    def draw(ax: Axes, curves: xr.Dataset, predicted: Array, weights: Array) -> Axes:
        series = _series(curves)
        _draw_bands(ax, "predicted", series, level)
        start, end = _span(curves["predicted"].values, are_risks=event is not None)
        ax.plot([start, end], [start, end], "k--", lw=1, label="Perfect calibration")
        ax.set_xlim(start, end)
        shown = _shown(curves).to_dataarray().values
        low, high = _span(np.append(shown, [start, end]), are_risks=event is not None)
        # The histogram has a strip of its own below the curves, where the axis has no ticks.
        ax.set_ylim(low, high)
        ticks = [tick for tick in ax.get_yticks() if low <= tick <= high]
        ax.set_yticks(ticks)
        ax.set_ylim(low - 1.3 * _HISTOGRAM_HEIGHT * (high - low), high + 0.02 * (high - low))
        if codes is None:
            samples = [(row, weights) for row in np.atleast_2d(predicted)]
        else:
            samples = [(predicted[codes == i], weights[codes == i]) for i in np.unique(codes)]
        _draw_histograms(ax, (start, end), series, samples)
        legend = "upper left" if len(series) == 1 else "best"  # small subgroups stray anywhere
        return style.finish(ax, *clinical.calibration_labels(audit, event), legend)

    return Sketch(needs, draw)


@documented
def plot_corrected_decision_curve(
    result: Result,
    ax: Axes | None = None,
    thresholds: Any = None,
    *,
    method: str = "auto",
    level: float = _LEVEL,
    class_label: Any = None,
    by: Any = None,
) -> Axes:
    """Plot the net benefit to expect on new data, with its confidence band.

    The curve is that of `corrected_decision_curve`. A model is useful at the thresholds where it
    lies above both treating all and treating none. A single curve is drawn with the apparent,
    uncorrected one beside it.

    $parameters
    result : Audit or xarray.Dataset
        An audit of probabilities, with outcomes. Up to six candidates each get a curve.
    by : array-like, str, DataFrame, list or dict, optional
        Up to six subgroups, as in `summarize`, which each get a curve. Select one candidate first.

    $axes

    $references Vickers and Elkin, 2006; Harrell et al., 1996

    Examples
    --------
    $audit_of_risks
    >>> ax = dst.plot_corrected_decision_curve(audit)
    >>> ax.get_ylabel()
    'Net benefit'
    """
    audit = _comparable(as_dataset(result), by)[0]
    event = views.numbers_of(audit, class_label).event
    if thresholds is None and event is not None:
        original = views.predictions_of(views.one_class(audit, event))[1]
        thresholds = clinical.thresholds_for(original)
    curves = corrected_decision_curve(
        audit, thresholds, method, level=level, class_label=class_label, by=by
    )
    return decision_curve_from(audit, curves, class_label, level=level).plot(ax)


def decision_curve_from(
    audit: xr.Dataset, curves: xr.Dataset, class_label: Any, *, level: float = _LEVEL
) -> Sketch:
    """Sketch the result of `corrected_decision_curve`."""
    what = style.quantity(audit, views.numbers_of(audit, class_label).event)

    def draw(ax: Axes, curves: xr.Dataset) -> Axes:
        curves = curves.sortby("threshold")
        series, x = _series(curves), curves["threshold"].values
        _draw_bands(ax, "threshold", series, level)
        first = series[0].curve
        if "group" in curves.dims:
            for one in series:
                ax.plot(x, one.curve["treat_all"], ":", color=one.colour, lw=1.2)
            ax.plot([], [], ":", color=style.GREY, lw=1.2, label="Treat all, in each subgroup")
        else:
            ax.plot(x, first["treat_all"], "-.", color=style.GREY, lw=1.2, label="Treat all")
        ax.plot(x, first["treat_none"], "k--", lw=1, label="Treat none")
        clinical.fit_net_benefit(ax, _shown(curves).assign(treat_all=curves["treat_all"]))
        return style.finish(ax, f"Threshold for the {what}", "Net benefit")

    return Sketch((curves,), draw)


def _comparable(result: xr.Dataset, by: Any) -> tuple[xr.Dataset, Array | None]:
    """The audit, once its curves are known to fit in one plot; and each point's subgroup."""
    n_candidates = views.predictions_of(result)[0].sizes.get("candidate", 1)
    if by is None:
        are_few = 1 < n_candidates <= len(style.SERIES)
        return style.one_model(result, keep="candidate" if are_few else None), None
    groups = Subgroups.of(result, by)
    if len(groups.labels) > len(style.SERIES):
        raise InputError(
            f"by has {len(groups.labels)} subgroups, and a plot can tell {len(style.SERIES)} "
            "apart. Merge some, or plot a selection of the points."
        )
    return style.one_model(result), groups.codes


def _series(curves: xr.Dataset) -> list[_Series]:
    if "group" in curves.dims:
        dim, column = "group", curves["group"].attrs["by"]
        names = [f"{column}={label}" if column else label for label in curves["group"].values]
    elif "candidate" in curves.dims:
        dim, names = "candidate", list(curves.get("settings", curves["candidate"]).values)
    else:
        return [_Series(None, curves, style.BLUE, "-")]
    return [
        _Series(style.legend_name(name, 40), curves.isel({dim: at}), style.SERIES[at], dashes)
        for at, (name, dashes) in enumerate(zip(names, cycle(_DASHES)))
    ]


def _shown(curves: xr.Dataset) -> xr.Dataset:
    """The variables that are drawn. Among several curves, apparent ones would crowd the plot."""
    names = ["corrected", "lower", "upper"]
    has_several = "group" in curves.dims or "candidate" in curves.dims
    return curves[names if has_several or _is_at_new_rows(curves) else [*names, "apparent"]]


def _is_at_new_rows(curves: xr.Dataset) -> bool:
    return bool(curves["method"] == "test")


def _draw_bands(ax: Axes, along: str, series: list[_Series], level: float) -> None:
    lone_name = "Model" if _is_at_new_rows(series[0].curve) else "Corrected"
    opacity = 0.22 if len(series) == 1 else 0.3 / len(series)
    for name, curve, colour, dashes in series:
        x, marker = curve[along].values, "o" if len(np.unique(curve[along])) < 5 else ""
        ax.fill_between(x, curve["lower"], curve["upper"], color=colour, alpha=opacity, lw=0)
        line: dict[str, Any] = {"color": colour, "ls": dashes, "lw": 2, "marker": marker}
        ax.plot(x, curve["corrected"], label=name or lone_name, zorder=3, **line)
    band = style.BLUE if len(series) == 1 else style.GREY
    label = f"{100 * level:g}% confidence interval"
    ax.fill_between([], [], [], color=band, alpha=0.22, lw=0, label=label)
    if series[0].name is None and not _is_at_new_rows(series[0].curve):
        curve = series[0].curve
        ax.plot(curve[along], curve["apparent"], ":", color=style.RED, label="Apparent", zorder=4)


def _draw_histograms(
    ax: Axes, limits: tuple[float, float], series: list[_Series], samples: list[tuple[Array, Array]]
) -> None:
    n_bins = int(np.clip(2 * np.sqrt(len(samples[0][0])), 10, _MOST_BINS))
    edges = np.linspace(*limits, n_bins + 1)
    counts = np.array([np.histogram(x, edges, weights=weights)[0] for x, weights in samples])
    heights = _HISTOGRAM_HEIGHT * counts / (counts.max() or 1)
    for one, height in zip(series, heights, strict=True):
        look: dict[str, Any] = {"color": one.colour, "lw": 0.9}
        if one.name is None:
            look = {"color": style.GREY, "alpha": 0.45, "fill": True, "label": _HISTOGRAM}
        ax.stairs(height, edges, transform=ax.get_xaxis_transform(), **look)
    if series[0].name is not None:
        ax.plot([], [], color=style.GREY, lw=0.9, label=_HISTOGRAM)


def _span(values: Array, *, are_risks: bool) -> tuple[float, float]:
    """Limits of an axis with a little room; for risks, within 0 and 1."""
    low, high = float(np.nanmin(values)), float(np.nanmax(values))
    room = 0.03 * (high - low) or 0.05 * (abs(high) or 1)
    if are_risks:
        return 0.0 if low < high / 4 else max(low - room, 0), min(high + room, 1)
    return low - room, high + room
