"""How far predictions move between refits, with the Monte Carlo error of each figure."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from dask_stability.docstrings import documented
from dask_stability.reducers import views
from dask_stability.reducers.averages import commonest_code, mean_over_refits
from dask_stability.reducers.bands import Sums, reduce_points
from dask_stability.reducers.subgroups import Subgroups
from dask_stability.reducers.views import Result, as_dataset, study_of
from dask_stability.study.plan import Array

_ROUNDING = 1e-12  # relative; two refits are always equally far from their mean, but for this
_PER_POINT = "per_point", "pairwise", "mape_per_point"
FIGURES = (
    "instability_mean",
    "instability_p90",
    "instability_max",
    "mape",
    "mape_standard_error",
    "pairwise_mean",
    "pairwise_standard_error",
    "n_points_left_out",
)


@documented
def summarize(audit: Result, by: Any = None) -> xr.Dataset:
    """Measure how far an audit's predictions move between refits.

    The main figure is MAPE, the mean absolute *prediction* error. It is the mean over refits and
    points of ``|refit - original|``, in the units of the prediction. It does not use the outcome.

    If the audit's ``out_of_bag`` is true, each point uses only the refits whose resample left it
    out, and compares them with their own mean (for labels, their commonest class).

    $parameters
    audit : Audit or xarray.Dataset
        From `bootstrap_predictions` or `open_predictions`, or any selection of its refits and
        points. Predictions that are masked with NaN are left out.

    Returns
    -------
    xarray.Dataset
        Lazy figures, each one number. They keep any ``candidate`` and ``output`` dimensions, and
        ``by`` adds the dimension ``group``, with each subgroup's size in ``n_points``.

        - ``mape``: as above; for labels, the share of predictions that differ from the original.
        - ``pairwise_mean``: the mean squared difference between two refits; for labels, how often
          they disagree.
        - ``mape_standard_error``, ``pairwise_standard_error``: how much those two would change
          with another set of resamples of the same data.
        - ``instability_mean``, ``instability_p90``, ``instability_max``: the mean, 90th percentile
          and maximum over points of the variance between refits; for labels, of the share of
          refits outside the point's commonest class.
        - ``n_points_left_out``: points that have fewer than two refits to compare.
        - ``n_fit_attempts``, ``n_resample_attempts``, ``n_rejected_resamples``, and
          ``n_failed_refits`` if any were skipped: counts of the run.

        For probabilities, MAPE is averaged over the classes, and the squared figures are summed.

    $references Riley and Collins, 2023

    Examples
    --------
    $audit_of_numbers
    >>> print(dst.summarize(audit)["mape"].values.round(1))
    5.5
    >>> print(dst.summarize(audit, by=X[:, 1] > 0)["mape"].values.round(1))
    [5.6 5.5]
    """
    audit = as_dataset(audit)
    return instability(audit, FIGURES, by).assign(run_counts(audit))


def run_counts(audit: xr.Dataset) -> dict[str, int]:
    """Count the fits and draws behind the selected refits, and the run's failures if it had any."""

    def total(name: str, *own_dims: str) -> int:
        if name not in audit:
            return 0
        count = audit[name]  # Dataset.where and xarray.concat repeat it along their dimensions
        return int(count.max([dim for dim in count.dims if dim not in own_dims]).sum())

    n_failed, n_rejected = total("n_failed_refits"), total("rejections", "refit")
    n_fits = audit.sizes["refit"] + n_failed
    counts = {
        "n_fit_attempts": n_fits + 1,
        "n_resample_attempts": n_fits + n_rejected,
        "n_rejected_resamples": n_rejected,
    }
    return counts | ({"n_failed_refits": n_failed} if n_failed else {})


def instability(audit: xr.Dataset, names: Sequence[str], by: Any = None) -> xr.Dataset:
    """Return the named figures, per-point arrays or ``mape_per_refit``, from one pass."""
    refits = views.counted(audit)
    n_refits, n_points = refits.sizes["refit"], refits.sizes["point"]
    groups = None if by is None else Subgroups.of(audit, by)
    codes = np.zeros(n_points, np.int64) if groups is None else groups.codes
    arrays = [refits, xr.DataArray(codes, dims="point")]
    if not views.is_out_of_bag(audit):  # the centre is cheaper to find in the same pass
        arrays.append(views.predictions_of(audit)[1])
    grouped = {} if groups is None else {"group": len(groups.labels)}
    shapes = dict.fromkeys(_PER_POINT, {"point": n_points}) | {
        "mape_per_refit": {"refit": n_refits}
    }
    spread = _of_labels if study_of(audit).outcome.has_labels else _of_numbers
    result = reduce_points(
        arrays,
        partial(_contribute, spread, grouped.get("group", 1)),
        partial(_finish, None if groups is None else codes),
        {name: shapes.get(name, grouped) for name in names},
        counts=["n_points_left_out"],
    )
    return result if groups is None else groups.label(result)


def mape_of_each_class(audit: xr.Dataset, name: str) -> xr.DataArray:
    """The figure ``mape`` or ``mape_per_point``, along any ``classes`` and not their mean."""
    if "classes" not in audit["bootstrap"].dims:
        return instability(audit, [name])[name]
    return instability(audit.rename(classes="label"), [name])[name].rename(label="classes")


def _contribute(
    spread: Any, n_groups: int, values: Array, groups: Array, original: Array | None = None
) -> dict[str, Any]:
    """One band's figures by point, and the sums by subgroup and refit of the compiled passes."""
    # The compiled passes take each subgroup as a run of adjacent points.
    order: Any = slice(None) if n_groups == 1 else np.argsort(groups, kind="stable")
    starts = np.flatnonzero(np.diff(groups[order], prepend=-1))
    edges = np.append(starts, len(groups))
    ordered, sums = spread(values[:, order], None if original is None else original[order], edges)
    per_point, by_refit = np.empty_like(ordered), np.zeros((3, n_groups, len(values)))
    per_point[:, order] = ordered
    by_refit[:, groups[order][starts]] = sums  # a band may lack some subgroups
    return {"per_point": [per_point], "by_refit": by_refit}


def _of_numbers(values: Array, original: Array | None, edges: Array) -> tuple[Array, Array]:
    from dask_stability.reducers.instability.compiled import numeric_spread

    n_refits, width = len(values), values[0, 0].size
    reference = mean_over_refits(values) if original is None else original
    rows, base = (np.require(array, np.float64, ["C", "W"]) for array in (values, reference))
    by_column, by_refit = numeric_spread(
        rows.reshape(n_refits, -1), base.ravel(), original is None, edges * width
    )
    variance, mape = by_column.reshape(2, -1, width) @ np.ones(width)
    by_refit[0] /= width
    return np.array([variance, 2 * variance, mape / width]), by_refit


def _of_labels(values: Array, original: Array | None, edges: Array) -> tuple[Array, Array]:
    from dask_stability.reducers.instability.compiled import label_spread

    everything = values.ravel() if original is None else np.append(values, original)
    codes, classes = pd.factorize(everything, sort=True)  # a masked label gets -1
    refits = codes[: values.size].reshape(values.shape)
    reference = commonest_code(refits, len(classes)) if original is None else codes[values.size :]
    return label_spread(refits, reference, original is None, edges, len(classes))


def _finish(groups: Array | None, sums: Sums) -> dict[str, Any]:
    per_point = np.concatenate(sums["per_point"], axis=1)
    if groups is None:
        figures = _figures(per_point, sums["by_refit"][:, 0])
    else:
        ends = np.cumsum(np.bincount(groups))
        parts = np.split(per_point[:, np.argsort(groups)], ends[:-1], axis=1)
        each = [_figures(part, sums["by_refit"][:, i]) for i, part in enumerate(parts)]
        figures = {name: [one[name] for one in each] for name in FIGURES}
    return figures | dict(zip(_PER_POINT, per_point, strict=True))


def _figures(per_point: Array, by_refit: Array) -> dict[str, Any]:
    is_usable, takes_part = ~np.isnan(per_point[0]), by_refit[2] > 0
    n_points, n_refits = is_usable.sum(), takes_part.sum()
    variance, pairwise, mape = per_point[:, is_usable] if n_points else np.full((3, 1), np.nan)
    on_mape, on_pairwise = by_refit[:2] / max(n_points, 1)
    return {
        "instability_mean": variance.mean(),
        "instability_p90": np.quantile(variance, 0.9),
        "instability_max": variance.max(),
        "mape": mape.mean(),
        "mape_standard_error": jackknife_error(on_mape, n_refits),
        "pairwise_mean": pairwise.mean(),
        "pairwise_standard_error": jackknife_error(on_pairwise, n_refits, least=3),
        "n_points_left_out": len(is_usable) - n_points,
        # Jackknife pseudo-values: each refit's own MAPE, where it counts at every point.
        "mape_per_refit": np.where(takes_part, mape.mean() + (n_refits - 1) * on_mape, np.nan),
    }


def jackknife_error(influences: Array, n_refits: int, least: int = 2) -> Array:
    """A figure's standard error, from how far it would fall without each refit in turn."""
    share = (n_refits - 1) / n_refits if n_refits >= least else np.nan
    return np.sqrt(share * np.sum(influences**2, axis=-1))


def in_terms_of_risk(audit: xr.Dataset, summary: xr.Dataset) -> xr.Dataset:
    """Halve the squared figures of two classes, whose sum counts the one risk twice."""
    study = study_of(audit)
    if not (study.outcome.has_risks and audit.sizes.get("classes") == study.n_classes == 2):
        return summary
    squared = [name for name in summary if str(name).startswith(("instability", "pairwise"))]
    return summary.assign(summary[squared] / 2)


def representative_refit(audit: xr.Dataset) -> int:
    """The first of those nearest to the refits' mean, or commonest label, over all the points."""
    refits, n_refits = views.predictions_of(audit)[0], audit.sizes["refit"]
    each = partial(_distances, are_labels=study_of(audit).outcome.has_labels)
    core = "refit", "point", "classes", "output"
    found = reduce_points([refits], each, dict, {"distance": {"refit": n_refits}}, core)
    distances = found["distance"].values
    return int(audit["refit"][np.argmax(distances <= distances.min() * (1 + _ROUNDING))])


def _distances(values: Array, *, are_labels: bool) -> dict[str, Any]:
    values = values.reshape(len(values), -1)
    if not are_labels:
        return {"distance": np.square(values - values.mean(axis=0)).sum(axis=1)}
    codes, classes = pd.factorize(values.ravel(), sort=True)
    codes = codes.reshape(values.shape)
    return {"distance": (codes != commonest_code(codes, len(classes))).sum(axis=1)}
