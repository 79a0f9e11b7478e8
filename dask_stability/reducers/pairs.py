"""A curve's figures. Each is a mean over pairs of halves, which gives its Monte Carlo error."""

from functools import partial

import numpy as np
import xarray as xr

from dask_stability.errors import InputError
from dask_stability.inputs.outcomes import Numbers
from dask_stability.plan import Array
from dask_stability.reducers import views
from dask_stability.reducers.bands import Sums, map_refits, reduce_points
from dask_stability.reducers.scored import Meaning, Sample, Scored
from dask_stability.reducers.scores import Score, measured, menu_for

_OF_GAPS = "mape", "mape_standard_error", "pairwise", "pairwise_standard_error"


def figures_of_pairs(curve: xr.Dataset) -> xr.Dataset:
    """Return ``mape``, ``pairwise`` and any ``score``, with their standard errors, lazily."""
    # Under an audit's name, the predictions can be put to the views of one.
    halves = curve.rename(half_predictions="bootstrap")
    everywhere = xr.DataArray(np.ones(halves.sizes["point"], bool), dims="point")
    arrays = [halves["bootstrap"], halves.get("held_out", everywhere)]
    gaps = partial(_gaps, views.holds_labels(halves))
    figures = reduce_points(arrays, gaps, _of_gaps, dict.fromkeys(_OF_GAPS, {}))
    meaning = _meaning(halves)
    return figures if meaning is None else figures.assign(_scores(halves, arrays, meaning))


def redealt_share(curve: xr.Dataset) -> dict[int, float]:
    """By size, the share of deals that were discarded."""
    redeals = curve["n_redeals"]  # the same for every candidate, and for both halves
    per_pair = redeals.mean([dim for dim in redeals.dims if dim != "train_size"]).values
    sizes, shares = np.atleast_1d(curve["train_size"].values, per_pair / (1 + per_pair))
    return dict(zip(sizes.tolist(), shares.tolist(), strict=True))


def _gaps(are_labels: bool, values: Array, held_out: Array) -> dict[str, Array]:
    """As in an audit, the absolute gap is a mean over classes, and the squared gap a sum."""
    first, second = values[::2], values[1::2]
    gaps = (first != second).astype(np.float64) if are_labels else np.abs(first - second)
    gaps = gaps.reshape(*first.shape[:2], -1)
    counts = np.broadcast_to(held_out, values.shape[:2])[::2]
    gaps *= counts[..., None]
    return {
        "absolute": gaps.sum(axis=(1, 2)) / gaps.shape[-1],
        "squared": np.einsum("ipc,ipc->i", gaps, gaps),
        "n_points": counts.sum(axis=1),
    }


def _of_gaps(sums: Sums) -> dict[str, Array]:
    # The gap between two independent fits has twice the variance of either.
    mape = _mean_and_error(sums["absolute"] / sums["n_points"] / np.sqrt(2))
    pairwise = _mean_and_error(sums["squared"] / sums["n_points"])
    return dict(zip(_OF_GAPS, (*mape, *pairwise), strict=True))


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


def _scores(
    halves: xr.Dataset, arrays: list[xr.DataArray], meaning: Meaning
) -> dict[str, xr.Variable]:
    menu, y = menu_for(meaning), views.outcome_of(halves)
    if meaning.classes is not None:
        y = y.copy(data=meaning.codes(y.values))
    each = partial(_score, meaning, menu.lead)
    by_refit = map_refits([*arrays, y, views.weights_of(halves)], each, {})
    score, error = xr.apply_ufunc(
        _of_scores,
        by_refit.variable.chunk({"refit": -1}),
        input_core_dims=[["refit"]],
        output_core_dims=[[], []],
        dask="parallelized",
        output_dtypes=[np.float64, np.float64],
    )
    score.attrs = {"name": next(name for name, one in menu.scores.items() if one is menu.lead)}
    return {"score": score, "score_standard_error": error}


def _score(
    meaning: Meaning, score: Score, values: Array, held_out: Array, y: Array, weights: Array
) -> float:
    """One half's score. A row that is censored too soon has no weight."""
    at = np.flatnonzero(held_out & (weights > 0))
    values = values.take(at, axis=0)
    values = meaning.codes(values) if meaning.has_labels else values
    rows = Scored(meaning, y.take(at), values, weights.take(at))
    return float(measured([score], Sample.of_all(rows))[0])


def _of_scores(by_refit: Array) -> tuple[Array, Array]:
    return _mean_and_error((by_refit[..., ::2] + by_refit[..., 1::2]) / 2)


def _mean_and_error(by_pair: Array) -> tuple[Array, Array]:
    """Over the pairs that define a figure: held-out rows of one class have no AUC."""
    count = np.sum(~np.isnan(by_pair), axis=-1)
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = np.nansum(by_pair, axis=-1) / count
        squares = np.nansum((by_pair - mean[..., None]) ** 2, axis=-1)
        return mean, np.sqrt(squares / (count * (count - 1)))
