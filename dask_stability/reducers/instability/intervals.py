"""The stability of single predictions, and of decisions made on them (Riley and Collins, 2023)."""

from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from dask_stability.docstrings import documented
from dask_stability.errors import InputError, check_level
from dask_stability.reducers import views
from dask_stability.reducers.averages import quantiles
from dask_stability.reducers.bands import Sums, reduce_points
from dask_stability.reducers.instability.summary import jackknife_error, mape_of_each_class
from dask_stability.reducers.subgroups import Subgroups
from dask_stability.reducers.views import Result, as_dataset, study_of
from dask_stability.study.plan import Array

#: Riley and Collins's instability interval holds this share of the refits.
LEVEL = 0.95


@documented
def instability_interval(audit: Result, level: float = LEVEL, *, by: Any = None) -> xr.Dataset:
    """Find the range in which the refits' predictions lie at each point.

    The range runs from the ``(1 - level) / 2`` quantile over refits to the ``(1 + level) / 2``
    quantile, interpolated linearly. It shows how far a prediction moves with the training sample.
    It is not a confidence interval for the true value.

    $parameters
    audit : Audit or xarray.Dataset
        An audit of numbers or probabilities. Predictions that are masked with NaN are left out.
    level : float, default 0.95
        The share of the refits that the range holds.

    Returns
    -------
    xarray.Dataset
        Lazy ``lower``, ``upper`` and ``original``, along ``point`` and any ``candidate``,
        ``classes`` or ``output``. A point with fewer than two refits gets NaN bounds.

        If the audit's ``out_of_bag`` is true, all three come from the refits that left the point
        out, and ``original`` is their mean. ``by`` adds ``mean_width`` along ``group``, and the
        coordinate ``point_group``, which names each point's subgroup.

    $references Riley and Collins, 2023

    Examples
    --------
    $audit_of_numbers
    >>> first = dst.instability_interval(audit).isel(point=0).compute()
    >>> [round(first[name].item()) for name in ("lower", "original", "upper")]
    [185, 200, 210]
    """
    audit = as_dataset(audit)
    refits, reference = views.compared(audit)
    if study_of(audit).outcome.has_labels:
        views.numbers_of(audit)  # explains that labels have no quantiles
    check_level(level)
    sizes: dict[str, int] = {
        dim: refits.sizes[dim] for dim in ("point", "classes") if dim in refits.dims
    }
    shapes = {"lower": sizes, "upper": sizes}
    groups = None if by is None else Subgroups.of(audit, by)
    if groups is not None:
        by_class = {dim: size for dim, size in sizes.items() if dim != "point"}
        shapes["mean_width"] = {"group": len(groups.labels)} | by_class
    result = reduce_points([refits], partial(_bounds, level), partial(_joined, groups), shapes)
    result = result.assign(original=reference.variable).transpose(..., *reference.dims)
    return (result if groups is None else groups.label(result)).assign_attrs(level=level)


def _bounds(level: float, values: Array) -> dict[str, Any]:
    lower, upper = quantiles(values, [(1 - level) / 2, (1 + level) / 2], axis=0, least=2)
    return {"lower": [lower], "upper": [upper]}


def _joined(groups: Subgroups | None, sums: Sums) -> dict[str, Array]:
    bounds = {name: np.concatenate(parts) for name, parts in sums.items()}
    if groups is None:
        return bounds
    return bounds | {"mean_width": groups.means(bounds["upper"] - bounds["lower"])}


def case_figures(audit: xr.Dataset) -> xr.Dataset:
    """Each point's ``prediction`` and ``mape``; and unless it is a label, ``lower`` and ``upper``.

    Risks are those of the event, or of the second of two classes. Failing both, of every class.
    """
    outcome = study_of(audit).outcome
    audit = views.one_class(audit, views.event_of(audit).label if outcome.has_risks else None)
    mape = mape_of_each_class(audit, "mape_per_point")
    if outcome.has_labels:
        return mape.to_dataset(name="mape").assign(prediction=views.compared(audit)[1].variable)
    return instability_interval(audit).rename(original="prediction").assign(mape=mape.variable)


def as_thresholds(thresholds: Any, *, are_risks: bool) -> Array:
    values = np.atleast_1d(np.asarray(thresholds, np.float64))
    is_valid = (values >= 0) & (values < 1) if are_risks else np.isfinite(values)
    if values.ndim != 1 or not values.size or not is_valid.all():
        kind = "risks from 0 up to 1, such as 0.1 for 10%" if are_risks else "finite numbers"
        raise InputError(f"thresholds must be one or more {kind}; got {thresholds!r}.")
    return values


@documented
def classification_instability(
    audit: Result, thresholds: Any = 0.5, *, class_label: Any = None, by: Any = None
) -> xr.Dataset:
    """Find how often a refit reverses the decision that the original model makes at a threshold.

    At each point, this is the share of refits for which ``refit > threshold`` differs from
    ``original > threshold``. If the audit's ``out_of_bag`` is true, only the refits that left the
    point out count, and their mean takes the place of the original.

    $parameters
    audit : Audit or xarray.Dataset
        An audit of numbers or probabilities. Predictions that are masked with NaN are left out.
    thresholds : float or sequence of float, default 0.5
        In the units of the prediction. For probabilities, any but 0.5 needs a known event.

    Returns
    -------
    xarray.Dataset
        Lazy. ``classification_instability`` (``threshold``, ``point``) is that share, ``mean``
        (``threshold``) is its mean over points, and ``standard_error`` is the Monte Carlo error of
        the mean. A single threshold gives no ``threshold`` dimension. The coordinate ``classes``
        names the class.

        With ``by``, the mean and its error gain the dimension ``group``, and the coordinate
        ``point_group`` names each point's subgroup.

    $references Riley and Collins, 2023

    Examples
    --------
    $audit_of_risks
    >>> print(dst.classification_instability(audit, [0.2, 0.5])["mean"].values.round(2))
    [0.01 0.01]
    """
    audit = as_dataset(audit)
    cuts = as_thresholds(thresholds, are_risks=study_of(audit).outcome.has_risks)
    needs_event = "" if (cuts == 0.5).all() else "A threshold other than 0.5"
    refits, reference, _ = views.numbers_of(audit, class_label, needs_event=needs_event)
    each = {"threshold": len(cuts)}
    groups = Subgroups.of(audit, by, n_sums=len(cuts))
    shapes = dict.fromkeys(("mean", "standard_error"), {"group": len(groups.labels)} | each)
    result = reduce_points(
        [refits, reference, xr.DataArray(groups.codes, dims="point")],
        partial(_crossings_by_group, cuts, len(groups.labels)),
        partial(_crossing_rates, groups),
        {"classification_instability": each | {"point": refits.sizes["point"]}} | shapes,
    ).assign_coords(threshold=cuts)
    result = result.squeeze("group") if by is None else groups.label(result)
    return result if np.ndim(thresholds) else result.squeeze("threshold")


def _crossings_by_group(
    cuts: Array, n_groups: int, values: Array, reference: Array, codes: Array
) -> dict[str, Any]:
    by_point = np.empty((len(cuts), len(codes)))
    influence = np.zeros((n_groups, len(cuts), len(values)))
    n_points = np.zeros((n_groups, len(values)))
    for code in np.unique(codes):
        at: Any = slice(None) if n_groups == 1 else codes == code
        found = _crossings(cuts, values[:, at], reference[at])
        by_point[:, at], influence[code], n_points[code] = found
    return {"by_point": [by_point], "influence": influence, "n_points": n_points}


def _crossings(cuts: Array, values: Array, reference: Array) -> tuple[Array, Array, Array]:
    """Return the share of refits that reverse each point's decision, at each cut.

    Then, for the jackknife: each refit's influence on the sum of those shares, and the number of
    points at which it counts.
    """
    takes_part = (values == values) & (reference == reference)
    takes_part &= takes_part.sum(axis=0) >= 2
    count = np.maximum(takes_part.sum(axis=0), 2)
    by_point, influence = np.empty((len(cuts), len(count))), np.empty((len(cuts), len(values)))
    for i, cut in enumerate(cuts):
        crossed = ((values > cut) != (reference > cut)) & takes_part
        by_point[i] = crossed.sum(axis=0) / count
        influence[i] = np.einsum("bi,i->b", crossed, 1 / (count - 1))
    influence -= by_point / (count - 1) @ takes_part.T
    by_point[:, ~takes_part.any(axis=0)] = np.nan
    return by_point, influence, takes_part.sum(axis=1)


def _crossing_rates(groups: Subgroups, sums: Sums) -> dict[str, Any]:
    by_point = np.concatenate(sums["by_point"], axis=1)
    n_usable = np.bincount(groups.codes, ~np.isnan(by_point[0]))
    errors = [
        jackknife_error(influence / (n or np.nan), int(np.count_nonzero(n_points)))
        for influence, n_points, n in zip(
            sums["influence"], sums["n_points"], n_usable, strict=True
        )
    ]
    return {
        "classification_instability": by_point,
        "mean": groups.means(by_point.T),
        "standard_error": errors,
    }
