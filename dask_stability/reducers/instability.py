"""How far predictions move between refits, with the Monte Carlo error of each figure."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from dask_stability.errors import InputError
from dask_stability.plan import LABELS, NUMERIC, Array
from dask_stability.reducers.blocks import Sums, reduce_points, require
from dask_stability.tables import as_aligned

PER_POINT = "per_point", "pairwise", "mape_per_point"
FIGURES = (
    "instability_mean",
    "instability_p90",
    "instability_max",
    "mape",
    "mape_standard_error",
    "pairwise_mean",
    "pairwise_standard_error",
)
_MOST_GROUP_SUMS = 25_000_000


def predictions_of(audit: xr.Dataset) -> tuple[xr.DataArray, xr.DataArray]:
    """Return the refits' predictions and the original's, both along ``point``."""
    advice = (
        "This needs an audit, as bootstrap_predictions returns, with 'bootstrap' and 'original'."
    )
    refits, original = require(audit, "bootstrap", advice), require(audit, "original", advice)
    if refits.sizes.get("refit", 1) < 2:
        raise InputError(f"At least 2 refits are needed; got {refits.sizes.get('refit', 1)}.")
    if "point" not in refits.dims:
        return refits.expand_dims("point"), original.expand_dims("point")
    return refits, original


def metric_of(audit: xr.Dataset) -> str:
    """What the audit compares; for a bare Dataset, whatever its values suggest."""
    refits = audit["bootstrap"]
    if "metric" in refits.attrs:
        return str(refits.attrs["metric"])
    if "metric" in audit.variables:
        return str(audit["metric"].values.flat[0])
    return NUMERIC if refits.dtype.kind == "f" else LABELS


def holds_labels(audit: xr.Dataset) -> bool:
    return metric_of(audit) == LABELS


def summarize(audit: xr.Dataset, by: Any = None) -> xr.Dataset:
    """Summarise an audit, or any selection of its refits and points, lazily.

    Parameters
    ----------
    audit : xarray.Dataset
        From `bootstrap_predictions` or `open_predictions`.
    by : array-like or str, optional
        One subgroup label per point, or the name of a coordinate that holds them. The figures
        then gain a ``group`` dimension, and ``n_points``.

    Returns
    -------
    xarray.Dataset
        ``instability_mean``, ``instability_p90`` and ``instability_max``: the variance over refits
        at a point (for labels, the share outside the commonest class), summarised over points.
        ``mape``: the mean absolute difference between a refit and the original fit.
        ``pairwise_mean``: the mean squared difference between two refits (for labels, how often
        they disagree). ``mape_standard_error`` and ``pairwise_standard_error``: what another set
        of resamples would change. ``n_fit_attempts``, ``n_resample_attempts``,
        ``n_rejected_resamples``, and ``n_failed_refits`` if any were skipped.
        Dimensions ``candidate`` and ``output`` are kept.

    Examples
    --------
    >>> import xarray as xr
    >>> audit = xr.Dataset({
    ...     "bootstrap": (("refit", "point"), [[1.0, 5.0], [3.0, 5.0]]),
    ...     "original": ("point", [2.0, 5.0]),
    ... })
    >>> float(summarize(audit)["mape"])
    0.5
    """
    return instability(audit, FIGURES, by).assign(run_counts(audit))


def run_counts(audit: xr.Dataset) -> dict[str, int]:
    """Count the fits and draws behind the selected refits, and the run's failures if it had any."""

    def total(name: str) -> int:
        if name not in audit:
            return 0
        count = audit[name]  # Dataset.where and xarray.concat repeat it along their dimensions
        return int(count.max([dim for dim in count.dims if dim != "refit"]).values.sum())

    n_failed, n_rejected = total("n_failed_refits"), total("rejections")
    n_fits = audit.sizes["refit"] + n_failed
    counts = {
        "n_fit_attempts": n_fits + 1,
        "n_resample_attempts": n_fits + n_rejected,
        "n_rejected_resamples": n_rejected,
    }
    return counts | ({"n_failed_refits": n_failed} if n_failed else {})


def instability(audit: xr.Dataset, names: Sequence[str], by: Any = None) -> xr.Dataset:
    """Return the named figures, per-point arrays or ``mape_per_refit``, from one pass."""
    refits, original = predictions_of(audit)
    n_refits, n_points = refits.sizes["refit"], refits.sizes["point"]
    arrays, groups, codes = [refits, original], None, None
    if by is not None:
        codes, groups = _subgroups(refits, audit[by] if isinstance(by, str) and by in audit else by)
        arrays.append(xr.DataArray(codes, dims="point"))
    grouped = {} if groups is None else {"group": len(groups)}
    shapes = dict.fromkeys(PER_POINT, {"point": n_points}) | {"mape_per_refit": {"refit": n_refits}}
    is_labels = holds_labels(audit)
    result = reduce_points(
        arrays,
        partial(_contribute, is_labels, grouped.get("group", 1)),
        partial(_finish, is_labels, codes),
        {name: shapes.get(name, grouped) for name in names},
    )
    if codes is None:
        return result
    return result.assign_coords(group=groups).assign(n_points=("group", np.bincount(codes)))


def _subgroups(refits: xr.DataArray, by: Any) -> tuple[Array, Array]:
    if isinstance(by, str):
        raise InputError(f"by={by!r} is not a coordinate of the audit. Pass one label per point.")
    if isinstance(by, xr.DataArray):
        by = by.to_series() if "point" in by.indexes and by.ndim == 1 else by.values
    points = pd.Series(0, refits.get_index("point"))
    labels = as_aligned("by", by, "the audit", points)
    if labels.ndim != 1 or pd.isna(labels).any():
        raise InputError(
            "by must hold one label per point, with none missing. Name the gaps first."
        )
    codes, groups = pd.factorize(labels, sort=True)
    if len(groups) * refits.sizes["refit"] > _MOST_GROUP_SUMS:
        raise InputError(
            f"by has {len(groups):,} groups, too many for this many refits. Merge some."
        )
    return codes, np.asarray(groups)


def _contribute(
    is_labels: bool, n_groups: int, values: Array, original: Array, groups: Array | None = None
) -> dict[str, Any]:
    order: Any = slice(None)
    present, edges = np.array([0]), np.array([0, len(original)])
    if groups is not None:
        order = np.argsort(groups, kind="stable")
        present, starts = np.unique(groups[order], return_index=True)
        edges = np.append(starts, len(original))
    spread = _of_labels if is_labels else _of_numbers
    ordered, sums = spread(values[:, order], original[order], edges)
    per_point, by_refit = np.empty_like(ordered), np.zeros((2, n_groups, len(values)))
    per_point[:, order], by_refit[:, present] = ordered, sums
    return {"per_point": [per_point], "by_refit": by_refit}


def _of_numbers(values: Array, original: Array, edges: Array) -> tuple[Array, Array]:
    from dask_stability.reducers.spread import numeric_spread

    n_refits, width = len(values), original[0].size
    rows, base = (np.require(array, np.float64, ["C", "W"]) for array in (values, original))
    by_column, by_refit = numeric_spread(rows.reshape(n_refits, -1), base.ravel(), edges * width)
    deviations, squares = by_column.reshape(2, -1, width) @ np.ones(width)
    by_refit[0] /= width
    variance = squares / (n_refits - 1)
    return np.array([variance, 2 * variance, deviations / (n_refits * width)]), by_refit


def _of_labels(values: Array, original: Array, edges: Array) -> tuple[Array, Array]:
    from dask_stability.reducers.spread import label_spread

    n_refits = len(values)
    codes, classes = pd.factorize(np.append(original, values), use_na_sentinel=False)
    codes = codes.reshape(n_refits + 1, -1)
    (changed, most, pairs), by_refit = label_spread(codes[1:], codes[0], edges, len(classes))
    pairwise = 1 - pairs / (n_refits * (n_refits - 1))
    return np.array([1 - most / n_refits, pairwise, changed / n_refits]), by_refit


def _finish(is_labels: bool, groups: Array | None, sums: Sums) -> dict[str, Any]:
    per_point = np.concatenate(sums["per_point"], axis=1)
    if groups is None:
        figures = _figures(is_labels, per_point, sums["by_refit"][:, 0])
    else:
        parts = np.split(per_point[:, np.argsort(groups)], np.cumsum(np.bincount(groups))[:-1], 1)
        each = [_figures(is_labels, part, sums["by_refit"][:, i]) for i, part in enumerate(parts)]
        figures = {name: [one[name] for one in each] for name in FIGURES}
    return figures | dict(zip(PER_POINT, per_point, strict=True))


def _figures(is_labels: bool, per_point: Array, by_refit: Array) -> dict[str, Any]:
    variance, pairwise, mape = per_point
    deviation, distance = by_refit / len(mape)
    n = len(deviation)
    if not is_labels:  # a refit's summed distance to the others, but for a constant
        distance = n * distance
    # The delete-one jackknife of a mean over pairs, in closed form.
    jackknife = 2 * distance.std() / ((n - 2) * np.sqrt(n - 1)) if n > 2 else np.nan
    return {
        "instability_mean": variance.mean(),
        "instability_p90": np.quantile(variance, 0.9),
        "instability_max": variance.max(),
        "mape": mape.mean(),
        "mape_standard_error": deviation.std(ddof=1) / np.sqrt(n),
        "pairwise_mean": pairwise.mean(),
        "pairwise_standard_error": jackknife,
        "mape_per_refit": deviation,
    }
