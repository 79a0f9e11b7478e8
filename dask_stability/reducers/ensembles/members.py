"""What the risk estimates share: members' residuals, and a curve over ensemble sizes."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from dask_stability.errors import InputError
from dask_stability.reducers.bands import Sums, reduce_points, require
from dask_stability.reducers.views import n_classes_of, study_of
from dask_stability.study.plan import Array

GROUPS_REFUSED = (
    "{} takes rows to be independent, but members draw rows without regard to groups, so it "
    "would be too hopeful. With groups, use cv='auto', cv=5 or a group splitter."
)


def members_of(search: xr.Dataset, *, least: int = 2) -> xr.DataArray:
    """The members' predictions, of which there must be at least so many."""
    advice = "This needs the members' predictions, as ensemble_predictions returns them."
    predictions = require(search, "predictions", advice)
    if predictions.sizes.get("refit", 0) < least:
        raise InputError(
            f"At least {least} members are needed to tell their spread from their shared error; "
            f"got {predictions.sizes.get('refit', 1)}. Raise n_estimators."
        )
    return predictions


def members_and_sizes(
    search: xr.Dataset, n_estimators: Any, *, is_bounded: bool = False
) -> tuple[xr.DataArray, Array]:
    """The predictions, and the sizes asked for. Any size above 1 needs two members."""
    predictions = members_of(search, least=1)
    sizes = as_sizes(n_estimators, predictions.sizes["refit"], is_bounded=is_bounded)
    return (predictions if sizes.max() == 1 else members_of(search)), sizes


def refuse_splits_and_groups(search: xr.Dataset, method: str) -> None:
    if "held_out" in search:
        raise InputError(
            f"{method} needs members fitted on all rows. Run the search with no splitter."
        )
    if study_of(search).design.has_clusters:
        raise InputError(GROUPS_REFUSED.format(method))


def weights_of(search: xr.Dataset) -> xr.DataArray:
    """Each point's weight in a risk."""
    if "sample_weight" in search.data_vars:
        return search["sample_weight"]
    return xr.DataArray(np.ones(search.sizes["point"]), dims="point")


def as_sizes(n_estimators: Any, n_members: int, *, is_bounded: bool = False) -> Array:
    """The ensemble sizes asked for; by default, 1 to the number of members.

    A curve that ``is_bounded`` cannot be extended beyond the members that were fitted.
    """
    sizes = np.arange(1, n_members + 1) if n_estimators is None else np.atleast_1d(n_estimators)
    is_numeric = sizes.dtype.kind in "iuf" and sizes.ndim == 1 and sizes.size > 0
    if not (is_numeric and (sizes >= 1).all() and (sizes == np.floor(sizes)).all()):
        raise InputError(
            f"n_estimators must be whole numbers from 1, or inf; got {n_estimators!r}."
        )
    if is_bounded and sizes.max() > n_members:
        raise InputError(f"This curve ends at the {n_members} fitted members; got {sizes.max():g}.")
    return sizes.astype(np.int64) if np.isfinite(sizes).all() else sizes


def on_line(single: float, limit: float, sizes: Array) -> Array:
    """The risk at each size M, R∞ + (R₁ - R∞)/M, from that of one member and that of very many."""
    return np.where(sizes == 1, single, limit + (single - limit) / sizes)


def pair_moments(residuals: Array) -> Array:
    """Per point: the mean squared residual, and the mean product of two members' residuals."""
    n_members = len(residuals)
    squares = np.einsum("mi,mi->i", residuals, residuals)
    if n_members == 1:  # there is no pair
        return np.array([squares, np.full_like(squares, np.nan)])
    products = residuals.sum(axis=0) ** 2 - squares
    return np.array([squares / n_members, products / (n_members * (n_members - 1))])


def unseen_moments(residuals: Array, counts: Array, weights: Array) -> tuple[Array, Array]:
    """The points that are out of bag twice, and `pair_moments` of the members that omit each.

    The in-bag ``residuals`` are set to 0, in place.
    """
    residuals *= counts == 0
    n_unseen = (counts == 0).sum(axis=0)
    used = (n_unseen >= 2) & (weights > 0)
    n, squares = n_unseen[used], np.einsum("mi,mi->i", residuals, residuals)[used]
    products = residuals.sum(axis=0)[used] ** 2 - squares
    return used, np.array([squares / n, products / (n * (n - 1))])


def prefix_errors(residuals: Array) -> Array:
    """The squared residual of the mean of the first M members, for each M."""
    return np.asarray((residuals.cumsum(axis=0) / np.arange(1, len(residuals) + 1)[:, None]) ** 2)


def reduce_residuals(
    predictions: xr.DataArray,
    outcome: xr.DataArray,
    others: Sequence[xr.DataArray],
    contribute: Callable[..., Mapping[str, Any]],
    finish: Callable[[Sums], Mapping[str, Any]],
    sizes: Array,
    curves: Sequence[str] = ("risk",),
) -> xr.Dataset:
    """Reduce residuals to curves over ``sizes``, lazily, averaging over any outputs.

    ``contribute`` gets a band of residuals (members by points) and of each of ``others``, and
    returns sums, with ``n`` for the rows that it used. ``finish`` turns their totals into curves.
    For classes the result is the Brier score: of one class if there are two, else summed.
    """
    if "classes" in predictions.coords:
        if "classes" not in predictions.dims:
            predictions = predictions.expand_dims("classes", -1)
        elif n_classes_of(predictions) == 2:
            predictions = predictions.isel(classes=[-1])
        outcome = (outcome == predictions["classes"]).astype(np.float64)
    predictions = predictions.drop_vars("member_kind", errors="ignore")
    title = predictions.coords.get("settings", xr.DataArray(""))
    shapes = {name: {"n_estimators": len(sizes)} for name in curves}
    shapes["n_rows_used"] = {}
    result = reduce_points(
        [predictions, outcome, title, *others],
        partial(_with_residuals, contribute),
        partial(_with_title, finish),
        shapes,
        core=("refit", "point"),
    ).assign_coords(n_estimators=sizes)
    if "classes" in result.dims:
        used = result["n_rows_used"].isel(classes=0, drop=True)
        summed = result.sum("classes", skipna=False).assign(n_rows_used=used)
        return summed.assign_attrs(loss="Brier score")
    result = result.mean("output", skipna=False) if "output" in result.dims else result
    return result.assign_attrs(loss="mean squared error")


def _with_residuals(contribute: Any, values: Array, y: Array, title: Array, *others: Array) -> Any:
    return {**contribute(y - values, *others), "title": [title.item()]}


def _with_title(finish: Any, sums: Sums) -> Any:
    """Finish a candidate's curves; if they are refused, say for which settings."""
    try:
        return {"n_rows_used": sums["n"].sum()} | finish(sums)
    except InputError as error:
        raise InputError(f"{sums['title'][0]}: {error}".removeprefix(": ")) from None


def as_curve(result: xr.Dataset, n_estimators: Any) -> xr.DataArray:
    """Return the risk alone; a single size gives no ``n_estimators`` dimension."""
    risk = result.set_coords("n_rows_used")["risk"].assign_attrs(result.attrs)
    return risk if n_estimators is None or np.ndim(n_estimators) else risk.squeeze("n_estimators")
