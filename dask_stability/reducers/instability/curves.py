"""The stability of calibration and of net benefit (Riley and Collins, 2023)."""

from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from dask_stability.docstrings import documented
from dask_stability.errors import InputError, check_count
from dask_stability.metrics.calibration import smooth_curve
from dask_stability.reducers import views
from dask_stability.reducers.bands import Sums, map_refits, reduce_points
from dask_stability.reducers.instability.intervals import as_thresholds
from dask_stability.reducers.subgroups import Subgroups, by_subgroup, check_enough_for_a_curve
from dask_stability.reducers.views import Result, as_dataset, study_of
from dask_stability.study.plan import Array


@documented
def calibration_stability(
    audit: Result, *, class_label: Any = None, n_steps: int = 50, by: Any = None
) -> xr.Dataset:
    """Fit a calibration curve to the original model and to every refit.

    A calibration curve gives the mean observed outcome at each predicted value, so that of a
    well-calibrated model is the diagonal. Each is a natural cubic spline with four knots. For
    probabilities it is a logistic fit on the log odds, and for numbers a least-squares fit.

    $parameters
    audit : Audit or xarray.Dataset
        An audit of numbers or probabilities, with the outcomes at its points. Rows count by their
        ``sample_weight``, and predictions that are masked with NaN are left out.

    Returns
    -------
    xarray.Dataset
        Lazy. ``predicted`` (``step``) is evenly spaced over the central 99% of the original
        predictions. ``original`` (``step``) and ``bootstrap`` (``refit``, ``step``) are the curves
        there, and are NaN outside the range that their model predicts. The coordinate ``classes``
        names the class.

        If the audit's ``out_of_bag`` is true, each refit's curve comes from the rows that it left
        out, and ``original`` is the mean of those curves. With ``by``, the curves gain the
        dimension ``group``, and all share the same ``predicted``.

    See Also
    --------
    corrected_calibration : The original model's curve as it would be on new data.

    $references Riley and Collins, 2023

    Examples
    --------
    $audit_of_numbers
    >>> curves = dst.calibration_stability(audit, n_steps=3).compute()
    >>> print(curves["predicted"].values.round(), curves["original"].values.round())
    [ 55. 169. 283.] [ 65. 168. 296.]
    >>> curves["bootstrap"].shape
    (20, 3)
    """
    audit = views.for_curves(as_dataset(audit))
    _, reference, event = views.numbers_of(audit, class_label)
    if event is None and study_of(audit).n_classes:
        raise InputError("Calibration of a classifier needs prediction_method='predict_proba'.")
    steps = {"step": check_count("n_steps", n_steps, 2, 10_000)}
    at = map_refits([reference], partial(_central_range, n_steps), steps)
    least_risk = None if event is None else study_of(audit).design.least_risk
    curve = partial(smooth_curve, least_risk=least_risk)

    def curves(part: xr.Dataset) -> xr.Dataset:
        if by is not None:
            check_enough_for_a_curve(part, event)
        refits, reference, _ = views.numbers_of(part, class_label)
        rows = views.outcome_of(part, event), views.weights_of(part), at
        by_refit = map_refits([refits, *rows], curve, steps)
        if views.is_out_of_bag(part):
            original = _mean_curve(by_refit)
        else:
            original = map_refits([reference, *rows], curve, steps)
        return xr.Dataset({"predicted": at, "original": original, "bootstrap": by_refit})

    return by_subgroup(audit, by, curves, shared=["predicted"])


def _mean_curve(by_refit: xr.DataArray) -> xr.DataArray:
    """What stands in for the curve of an original model that has memorised every row.

    The curve of the refits' mean prediction will not do: that is a bagged model, and better.
    """
    count = by_refit.count("refit")
    return by_refit.sum("refit") / count.where(count > 0)


def _central_range(n_steps: int, predicted: Array) -> Array:
    if np.isnan(predicted).all():
        return np.full(n_steps, np.nan)
    low, high = np.nanquantile(predicted, [0.005, 0.995])
    return np.linspace(low, high, n_steps)


@documented
def decision_curve_stability(
    audit: Result, thresholds: Any = None, *, class_label: Any = None, by: Any = None
) -> xr.Dataset:
    """Compute a decision curve for the original model and for every refit.

    A decision curve gives the net benefit of treating every row whose risk is above a threshold
    ``t``. That is ``TP/n - (FP/n) * t / (1 - t)``, where ``TP`` counts the treated rows that have
    the event, ``FP`` the treated rows that do not, and ``n`` all rows.

    $parameters
    audit : Audit or xarray.Dataset
        An audit of probabilities, with the outcomes at its points. Rows count by their
        ``sample_weight``, and predictions that are masked with NaN are left out.

    Returns
    -------
    xarray.Dataset
        Lazy. ``bootstrap`` (``refit``, ``threshold``) and ``original`` (``threshold``) are the
        models' curves. ``treat_all`` and ``treat_none`` are those of the two rules that need no
        model. The coordinate ``classes`` names the event.

        If the audit's ``out_of_bag`` is true, each refit's curve comes from the rows that it left
        out, and ``original`` is the mean of those curves. With ``by``, all gain the dimension
        ``group``.

    See Also
    --------
    corrected_decision_curve : The original model's curve as it would be on new data.

    $references Vickers and Elkin, 2006; Riley and Collins, 2023

    Examples
    --------
    $audit_of_risks
    >>> curves = dst.decision_curve_stability(audit, [0.1, 0.3]).compute()
    >>> print(curves["original"].values.round(2), curves["treat_all"].values.round(2))
    [0.33 0.28] [0.3 0.1]
    """
    audit = views.for_curves(as_dataset(audit))
    refits, reference, event = views.numbers_of(audit, class_label, needs_event="Net benefit")
    if event is None:
        raise InputError("A decision curve needs risks: use prediction_method='predict_proba'.")
    cuts = as_thresholds(
        np.arange(1, 100) / 100 if thresholds is None else thresholds, are_risks=True
    )
    y, groups = views.outcome_of(audit, event), Subgroups.of(audit, by, n_sums=len(cuts))
    weights = views.weights_of(audit) if by is None else groups.weights_for_curves(audit, event)
    grouped, each = {"group": len(groups.labels)}, {"threshold": len(cuts)}
    shapes = dict.fromkeys(("original", "treat_all", "treat_none"), grouped | each)
    shapes["bootstrap"] = grouped | {"refit": refits.sizes["refit"]} | each
    result = reduce_points(
        [refits, reference, y, weights, xr.DataArray(groups.codes, dims="point")],
        partial(_by_risk, cuts, len(groups.labels)),
        partial(_net_benefit, cuts),
        shapes,
    )
    result = result.squeeze("group") if by is None else groups.label(result)
    if views.is_out_of_bag(audit):
        result["original"] = _mean_curve(result["bootstrap"])
    return result.assign_coords(threshold=cuts)


def _by_risk(
    cuts: Array,
    n_groups: int,
    values: Array,
    reference: Array,
    y: Array,
    weights: Array,
    codes: Array,
) -> dict[str, Array]:
    from dask_stability.reducers.instability.compiled import weight_by_risk

    risks = np.vstack([reference, values], dtype=np.float64)
    rising = np.append(np.sort(cuts), np.inf)
    totals = np.zeros((n_groups, len(risks), 2, len(rising)))
    for code in np.unique(codes):
        at: Any = slice(None) if n_groups == 1 else codes == code
        own_risks, own_y, own_weights = (
            np.require(array[..., at], np.float64, ["C", "W"]) for array in (risks, y, weights)
        )
        totals[code] = weight_by_risk(own_risks, own_y, own_weights, rising)
    return {"weight": totals}


def _net_benefit(cuts: Array, sums: Sums) -> dict[str, Array]:
    # By subgroup, model and outcome, the share of rows above at least 0, 1, ... of the cuts.
    above = sums["weight"][..., ::-1].cumsum(axis=-1)[..., ::-1]
    total = above[..., :1].sum(axis=2, keepdims=True)
    others, events = np.moveaxis(above / np.where(total > 0, total, np.nan), 2, 0)
    rank, odds = np.searchsorted(np.sort(cuts), cuts, "right"), cuts / (1 - cuts)
    benefit = events[..., rank] - odds * others[..., rank]
    return {
        "original": benefit[:, 0],
        "bootstrap": benefit[:, 1:],
        "treat_all": events[:, 0, :1] - odds * others[:, 0, :1],
        "treat_none": np.zeros((len(benefit), len(cuts))),
    }
