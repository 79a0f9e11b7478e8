"""The stability of classification, calibration and net benefit."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from dask_stability.docstrings import documented
from dask_stability.errors import InputError
from dask_stability.plots import style
from dask_stability.plots.style import Sketch
from dask_stability.reducers import views
from dask_stability.reducers.instability.curves import (
    calibration_stability,
    decision_curve_stability,
)
from dask_stability.reducers.instability.intervals import classification_instability
from dask_stability.reducers.views import Result, as_dataset
from dask_stability.study.plan import Array

# More curves or dots than these would take longer to draw, and show no more.
_MOST_CURVES = 200
_MOST_DOTS = 20_000


@documented
def plot_classification_instability(
    result: Result, ax: Axes | None = None, threshold: float = 0.5, class_label: Any = None
) -> Axes:
    """Plot how often the refits reverse each point's decision, against its original prediction.

    The heights are those of `classification_instability`. They peak at the threshold, and the
    narrower the peak, the fewer decisions depend on the training sample.

    $parameters
    result : Audit or xarray.Dataset
        An audit of numbers or probabilities, with one candidate and one output.
    threshold : float, default 0.5
        Predictions above it count as positive. For probabilities, any but 0.5 needs a known event.

    $axes

    $references Riley and Collins, 2023

    Examples
    --------
    $audit_of_risks
    >>> ax = dst.plot_classification_instability(audit, threshold=0.2)
    >>> ax.get_ylabel()
    'Share of refits on the other side'
    """
    return crossings(as_dataset(result), class_label, threshold=threshold).plot(ax)


def crossings(result: xr.Dataset, class_label: Any, *, threshold: float) -> Sketch:
    """It needs each point's share and prediction; and for a report, the mean share's error."""
    if np.ndim(threshold):
        raise InputError(f"threshold must be one number; got {threshold!r}.")
    audit = style.one_model(result)
    _, original, event = views.numbers_of(audit, class_label)
    found = classification_instability(audit, threshold, class_label=class_label)
    needs = found["classification_instability"].data, original.data, found["standard_error"].data

    def draw(ax: Axes, shares: Array, base: Array, _: Array) -> Axes:
        has_share = ~np.isnan(shares)
        shares, base = shares[has_share], base[has_share]
        shown = np.random.default_rng(0).permutation(len(base))[:_MOST_DOTS]
        alpha = style.faintness(len(shown), 200)
        dot: dict[str, Any] = {"s": 14, "c": style.BLUE, "lw": 0}
        ax.scatter(base[shown], shares[shown], alpha=alpha, rasterized=True, **dot)
        ax.scatter([], [], label=f"One point (mean {shares.mean():.3g})", **dot)
        ax.axvline(threshold, color="black", ls="--", lw=1, label=f"Threshold {threshold:.3g}")
        ax.set_ylim(-0.02, 1.02)
        y_label = f"Share of {style.refitted(audit)} on the other side"
        x_label = style.reference(audit, style.quantity(audit, event))
        return style.finish(ax, x_label, y_label, "upper right")

    return Sketch(needs, draw)


def _first_refits(result: xr.Dataset) -> xr.Dataset:
    audit = style.one_model(result)
    if audit.sizes["refit"] > _MOST_CURVES:
        audit = audit.isel(refit=slice(_MOST_CURVES)).drop_vars(views.CENTRE, errors="ignore")
    return views.with_centre(audit)


def _draw_curves(ax: Axes, x: Array, curves: xr.Dataset) -> None:
    refits = curves["bootstrap"].transpose("refit", ...).values
    lines = np.stack(np.broadcast_arrays(x, refits), axis=-1)
    alpha = style.faintness(len(refits), 12)
    ax.add_collection(LineCollection(list(lines), colors=style.SKY, lw=0.7, alpha=alpha))
    ax.plot(*lines.reshape(-1, 2).T, ls="")  # unseen: a legend avoids lines, but not collections
    where, typical = "", "Original model"
    if views.is_out_of_bag(curves):
        where, typical = ", at their out-of-bag rows", "Their mean"
    ax.plot([], [], color=style.SKY, label=f"{len(refits)} refits{where}")
    ax.plot(x, curves["original"], color=style.BLUE, lw=2, label=typical)


@documented
def plot_calibration_stability(
    result: Result, ax: Axes | None = None, class_label: Any = None
) -> Axes:
    """Plot the calibration curves of the original model and of the first 200 refits.

    The curves are those of `calibration_stability`. Where they fan out, a model from another
    training sample could be poorly calibrated, even if the original follows the diagonal.

    $parameters
    result : Audit or xarray.Dataset
        An audit of numbers or probabilities, with its outcomes, one candidate and one output.

    $axes

    $references Riley and Collins, 2023

    Examples
    --------
    $audit_of_numbers
    >>> ax = dst.plot_calibration_stability(audit)
    >>> ax.get_xlabel(), ax.get_ylabel()
    ('Prediction', 'Mean observed outcome')
    """
    return calibration(as_dataset(result), class_label).plot(ax)


def calibration(result: xr.Dataset, class_label: Any) -> Sketch:
    audit = _first_refits(result)
    curves = calibration_stability(audit, class_label=class_label, n_steps=100)
    labels = calibration_labels(audit, views.numbers_of(audit, class_label).event)

    def draw(ax: Axes, curves: xr.Dataset) -> Axes:
        x = curves["predicted"].values
        _draw_curves(ax, x, curves)
        ax.axline((x[0], x[0]), slope=1, color="black", ls="--", lw=1, label="Perfect calibration")
        return style.finish(ax, *labels, "upper left")

    return Sketch((curves,), draw)


def calibration_labels(audit: xr.Dataset, event: Any) -> tuple[str, str]:
    if event is None:
        return "Prediction", "Mean observed outcome"
    what = style.quantity(audit, event)
    observed = what if views.study_of(audit).outcome.is_censored else "share"
    return f"Predicted {what}", f"Observed {observed}"


@documented
def plot_decision_curve_stability(
    result: Result, ax: Axes | None = None, thresholds: Any = None, class_label: Any = None
) -> Axes:
    """Plot the decision curves of the original model and of the first 200 refits.

    The curves are those of `decision_curve_stability`. A model is useful at the thresholds where
    its net benefit is above that of treating all and that of treating none.

    $parameters
    result : Audit or xarray.Dataset
        An audit of probabilities, with its outcomes and one candidate.

    $axes

    $references Vickers and Elkin, 2006; Riley and Collins, 2023

    Examples
    --------
    $audit_of_risks
    >>> ax = dst.plot_decision_curve_stability(audit)
    >>> ax.get_ylabel()
    'Net benefit'
    """
    return decision_curves(as_dataset(result), class_label, thresholds=thresholds).plot(ax)


def decision_curves(result: xr.Dataset, class_label: Any, *, thresholds: Any = None) -> Sketch:
    audit = _first_refits(result)
    _, original, event = views.numbers_of(audit, class_label)
    if thresholds is None and event is not None:
        thresholds = thresholds_for(original)
    curves = decision_curve_stability(audit, thresholds, class_label=class_label)

    def draw(ax: Axes, curves: xr.Dataset) -> Axes:
        x = curves["threshold"].values
        _draw_curves(ax, x, curves)
        ax.plot(x, curves["treat_all"], color=style.ORANGE, ls="-.", label="Treat all")
        ax.plot(x, curves["treat_none"], color="black", ls="--", lw=1, label="Treat none")
        fit_net_benefit(ax, curves[["bootstrap", "treat_all"]])
        return style.finish(ax, f"Threshold for the {style.quantity(audit, event)}", "Net benefit")

    return Sketch((curves,), draw)


def thresholds_for(risks: xr.DataArray) -> Array:
    """From 0 to where hardly anyone would be treated."""
    return np.linspace(0, np.clip(np.nanquantile(risks.values, 0.99), 1e-6, 0.95), 100)


def fit_net_benefit(ax: Axes, curves: xr.Dataset) -> None:
    """Limit the vertical axis to all gains and the start of the losses, which have no bound."""
    top = max(1e-6, *(float(curve.max()) for curve in curves.values()))
    ax.set_ylim(-0.15 * top, 1.08 * top)
