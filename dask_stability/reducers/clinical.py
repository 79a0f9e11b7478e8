"""Stability of individual risks and of the decisions made on them (Riley and Collins, 2023)."""

from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from dask_stability.errors import InputError, check_count
from dask_stability.plan import Array
from dask_stability.reducers.blocks import Sums, map_refits, reduce_points
from dask_stability.reducers.curves import smooth_curve
from dask_stability.reducers.instability import holds_labels, predictions_of
from dask_stability.reducers.views import holds_probabilities, numbers_of, outcome_of


def instability_interval(audit: xr.Dataset, level: float = 0.95) -> xr.Dataset:
    """The range that holds the middle ``level`` of the refits' predictions at each point, lazily.

    It shows how far a prediction moves, and is not a confidence interval for the true value.

    Returns
    -------
    xarray.Dataset
        ``lower``, ``upper`` (linearly interpolated quantiles) and ``original``, along ``point``
        and any ``classes`` or ``output``.
    """
    refits, original = predictions_of(audit)
    if holds_labels(audit):
        numbers_of(audit)  # explains that labels have no quantiles
    if not 0 < level < 1:
        raise InputError(f"level must lie between 0 and 1, such as 0.95; got {level!r}.")
    sizes: dict[str, int] = {
        dim: refits.sizes[dim] for dim in ("point", "classes") if dim in refits.dims
    }
    bounds = partial(_bounds, ((1 - level) / 2, (1 + level) / 2))
    result = reduce_points([refits], bounds, _joined, {"lower": sizes, "upper": sizes})
    return result.assign(original=original).transpose(*original.dims).assign_attrs(level=level)


def _bounds(levels: tuple[float, float], values: Array) -> dict[str, Any]:
    ordered = np.moveaxis(values, 0, -1).copy()
    ordered.sort()  # with SIMD, a full sort of short rows beats numpy.quantile's partition
    bounds = {}
    for name, level in zip(("lower", "upper"), levels, strict=True):
        below, share = divmod(level * (len(values) - 1), 1)
        low, high = ordered[..., int(below)], ordered[..., min(int(below) + 1, len(values) - 1)]
        bounds[name] = [low + share * (high - low)]
    return bounds


def _joined(sums: Sums) -> dict[str, Array]:
    return {name: np.concatenate(parts) for name, parts in sums.items()}


def _as_thresholds(thresholds: Any, are_risks: bool) -> Array:
    values = np.atleast_1d(np.asarray(thresholds, np.float64))
    is_valid = (values >= 0) & (values < 1) if are_risks else np.isfinite(values)
    if values.ndim != 1 or not values.size or not is_valid.all():
        kind = "risks from 0 up to 1, such as 0.1 for 10%" if are_risks else "finite numbers"
        raise InputError(f"thresholds must be one or more {kind}; got {thresholds!r}.")
    return values


def classification_instability(
    audit: xr.Dataset, thresholds: Any = 0.5, *, class_label: Any = None
) -> xr.Dataset:
    """How often a refit puts a point on the other side of a threshold than the original does.

    A prediction counts as positive when it is above the threshold. The result is lazy.

    Returns
    -------
    xarray.Dataset
        ``classification_instability`` (``threshold``, ``point``), the share of refits that differ;
        its ``mean`` over points, and that mean's Monte Carlo ``standard_error``. A single number
        as ``thresholds`` gives no ``threshold`` dimension.
    """
    refits, original, _ = numbers_of(audit, class_label)
    cuts = _as_thresholds(thresholds, holds_probabilities(audit))
    each = {"threshold": len(cuts)}
    shapes = {
        "classification_instability": each | {"point": refits.sizes["point"]},
        "mean": each,
        "standard_error": each,
    }
    result = reduce_points([refits, original], partial(_crossings, cuts), _crossing_rates, shapes)
    result = result.assign_coords(threshold=cuts)
    return result if np.ndim(thresholds) else result.squeeze("threshold")


def _crossings(cuts: Array, values: Array, original: Array) -> dict[str, Any]:
    by_point, by_refit = np.empty((len(cuts), len(original))), np.empty((len(cuts), len(values)))
    for i, cut in enumerate(cuts):
        crossed = (values > cut) != (original > cut)
        by_point[i], by_refit[i] = crossed.mean(axis=0), crossed.sum(axis=1)
    return {"by_point": [by_point], "by_refit": by_refit}


def _crossing_rates(sums: Sums) -> dict[str, Array]:
    by_point = np.concatenate(sums["by_point"], axis=1)
    rates = sums["by_refit"] / by_point.shape[1]
    return {
        "classification_instability": by_point,
        "mean": rates.mean(axis=1),
        "standard_error": rates.std(axis=1, ddof=1) / np.sqrt(rates.shape[1]),
    }


def calibration_stability(
    audit: xr.Dataset, *, class_label: Any = None, n_steps: int = 50
) -> xr.Dataset:
    """One smooth curve of the observed outcome against the prediction for each model, lazily.

    Each is a natural cubic spline with four knots: logistic, on the log odds, for probabilities,
    and least squares otherwise. A curve is NaN outside the range that its model predicts.

    Returns
    -------
    xarray.Dataset
        ``predicted`` (``step``), evenly spaced over the central 99% of the original predictions;
        and the mean outcome there, by ``original`` and by ``bootstrap`` (``refit``, ``step``).
    """
    refits, original, event = numbers_of(audit, class_label)
    outcome = outcome_of(audit, event)
    if event is None and "classes" in audit.coords:
        raise InputError("Calibration of a classifier needs prediction_method='predict_proba'.")
    steps = {"step": check_count("n_steps", n_steps, 2, 10_000)}
    at = map_refits([original], partial(_central_range, n_steps), steps)
    curve = partial(smooth_curve, event is not None)
    curves = {"original": original, "bootstrap": refits}
    return xr.Dataset(
        {"predicted": at}
        | {name: map_refits([p, outcome, at], curve, steps) for name, p in curves.items()}
    )


def _central_range(n_steps: int, predicted: Array) -> Array:
    low, high = np.quantile(predicted, [0.005, 0.995])
    return np.linspace(low, high, n_steps)


def decision_curve_stability(
    audit: xr.Dataset, thresholds: Any = None, *, class_label: Any = None
) -> xr.Dataset:
    """The net benefit of treating those whose risk is above a threshold, for each model, lazily.

    Net benefit at threshold t is TP/n - (FP/n) t/(1 - t). ``thresholds`` defaults to 0.01 to 0.99.

    Returns
    -------
    xarray.Dataset
        ``bootstrap`` (``refit``, ``threshold``), ``original``, ``treat_all`` and ``treat_none``.
    """
    refits, original, event = numbers_of(audit, class_label)
    if event is None:
        raise InputError("A decision curve needs risks: use prediction_method='predict_proba'.")
    cuts = _as_thresholds(np.arange(1, 100) / 100 if thresholds is None else thresholds, True)
    each = {"threshold": len(cuts)}
    shapes = dict.fromkeys(("original", "treat_all", "treat_none"), each)
    shapes["bootstrap"] = {"refit": refits.sizes["refit"]} | each
    arrays = [refits, original, outcome_of(audit, event)]
    result = reduce_points(arrays, partial(_benefits, cuts), _per_person, shapes)
    return result.assign_coords(threshold=cuts)


def _benefits(cuts: Array, values: Array, original: Array, y: Array) -> dict[str, Any]:
    def treated(risks: Array) -> Array:
        ordered = np.sort(risks, axis=1)
        return np.array([len(row) - np.searchsorted(row, cuts, "right") for row in ordered])

    risks, odds = np.vstack([original, values]), cuts / (1 - cuts)
    benefit = treated(risks.compress(y == 1, 1)) - odds * treated(risks.compress(y == 0, 1))
    everyone = y.sum() - odds * (len(y) - y.sum())
    return {"n": len(y), "original": benefit[0], "bootstrap": benefit[1:], "treat_all": everyone}


def _per_person(sums: Sums) -> dict[str, Array]:
    shares = {name: total / sums["n"] for name, total in sums.items()}
    return shares | {"treat_none": np.zeros_like(shares["treat_all"])}
