"""A curve's figures, from one pair of halves at a time."""

from functools import partial

import numpy as np
import xarray as xr

from dask_stability.errors import InputError
from dask_stability.inputs.outcomes import Numbers
from dask_stability.plan import Array
from dask_stability.reducers import views
from dask_stability.reducers.bands import map_refits
from dask_stability.reducers.scored import Meaning, Sample, Scored
from dask_stability.reducers.scores import Score, measured, menu_for


def figures_of_pairs(curve: xr.Dataset) -> xr.Dataset:
    """Return ``mape``, ``pairwise`` and any ``score``, with their standard errors, lazily."""
    # Under an audit's name, the predictions can be put to the views of one.
    halves = curve.rename(half_predictions="bootstrap")
    pairs = _by_half(halves["bootstrap"])
    held_out = _held_out(halves)
    gaps = partial(_gaps, views.holds_labels(halves))
    by_pair = map_refits([*pairs, held_out], gaps, {"figure": 2})
    figures = _mean("mape", by_pair.isel(figure=0)) | _mean("pairwise", by_pair.isel(figure=1))
    if (meaning := _meaning(halves)) is not None:
        menu = menu_for(meaning)
        arrays = [*pairs, held_out, views.outcome_of(halves), views.weights_of(halves)]
        scores = map_refits(arrays, partial(_score, meaning, menu.lead), {})
        figures |= _mean("score", scores)
        [name] = (name for name, score in menu.scores.items() if score is menu.lead)
        figures["score"].attrs = {"name": name}
    return xr.Dataset(figures)


def redealt_share(curve: xr.Dataset) -> dict[int, float]:
    """By size, the share of deals that were discarded."""
    redeals = curve["n_redeals"]  # the same for every candidate, and for both halves
    per_pair = redeals.mean([dim for dim in redeals.dims if dim != "train_size"]).values
    sizes, shares = np.atleast_1d(curve["train_size"].values, per_pair / (1 + per_pair))
    return dict(zip(sizes.tolist(), shares.tolist(), strict=True))


def _by_half(array: xr.DataArray) -> list[xr.DataArray]:
    """The first halves and the second, each with one ``refit`` for a pair."""
    bare = xr.DataArray(array.variable)
    return [bare.isel(refit=slice(first, None, 2)) for first in (0, 1)]


def _held_out(halves: xr.Dataset) -> xr.DataArray:
    """The points at which each pair is compared."""
    if "counts" not in halves:
        return xr.DataArray(np.ones(halves.sizes["point"], bool), dims="point")
    first, second = _by_half(halves["counts"])
    return (first + second) == 0


def _meaning(halves: xr.Dataset) -> Meaning | None:
    """What the predictions mean to a score, or None if they can have none."""
    if "outcome" not in halves:
        return None
    if "classes" not in halves.coords:
        return Meaning(Numbers, is_weighted="sample_weight" in halves.coords)
    try:
        return Meaning.of(halves, None)
    except InputError:  # margins or rankings, of which nothing says what class they are about
        return None


def _gaps(are_labels: bool, first: Array, second: Array, held_out: Array) -> tuple[float, float]:
    """As in an audit, the absolute gap is a mean over classes, and the squared gap a sum."""
    first, second = first.compress(held_out, axis=0), second.compress(held_out, axis=0)
    gaps = (first != second).astype(np.float64) if are_labels else np.abs(first - second)
    # The gap between two independent fits has twice the variance of either.
    return gaps.mean() / np.sqrt(2), np.square(gaps).sum() / len(gaps)


def _score(
    meaning: Meaning,
    score: Score,
    first: Array,
    second: Array,
    held_out: Array,
    y: Array,
    weights: Array,
) -> float:
    """The mean of the two halves' scores. A row that is censored too soon has no weight."""
    at = np.flatnonzero(held_out & (weights > 0))
    y, weights = y.take(at), weights.take(at)
    y = y if meaning.classes is None else meaning.codes(y)
    scores = []
    for values in first.take(at, axis=0), second.take(at, axis=0):
        values = meaning.codes(values) if meaning.has_labels else values
        scores.append(measured([score], Sample.of_all(Scored(meaning, y, values, weights))))
    return float(np.mean(scores))


def _mean(name: str, by_pair: xr.DataArray) -> dict[str, xr.Variable]:
    """A mean over the pairs that define it, and its standard error."""
    mean, error = xr.apply_ufunc(
        _mean_and_error,
        by_pair.variable.chunk({"refit": -1}),
        input_core_dims=[["refit"]],
        output_core_dims=[[], []],
        dask="parallelized",
        output_dtypes=[np.float64, np.float64],
    )
    return {name: mean, f"{name}_standard_error": error}


def _mean_and_error(values: Array) -> tuple[Array, Array]:
    count = np.sum(~np.isnan(values), axis=-1)
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = np.nansum(values, axis=-1) / count
        squares = np.nansum((values - mean[..., None]) ** 2, axis=-1)
        return mean, np.sqrt(squares / (count * (count - 1)))
