"""A curve's figures. Each is a mean over pairs of halves, which gives its Monte Carlo error."""

from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from dask_stability.errors import InputError
from dask_stability.metrics import table
from dask_stability.metrics.rows import Meaning, Scored, Subset
from dask_stability.metrics.table import Score, measured
from dask_stability.reducers import views
from dask_stability.reducers.bands import Sums, map_refits, reduce_points, require
from dask_stability.reducers.views import meaning_of, study_of
from dask_stability.study.plan import Array

_OF_GAPS = "mape", "mape_standard_error", "pairwise", "pairwise_standard_error"
_FIGURES = *_OF_GAPS, "score", "score_standard_error"
_ROUNDING = 1e-12  # predictions that differ by this share of themselves are the same


def paired(refits: Array) -> Array:
    """The positions of the refits that form whole pairs. Refits 2i and 2i + 1 are a pair."""
    partners = np.where(refits % 2 == 0, refits + 1, refits - 1)
    return np.flatnonzero(np.isin(partners, refits))


def extent(curve: xr.Dataset) -> dict[str, int]:
    """How many refits, points and classes a curve has. A later selection changes these."""
    names = {"refit": "n_refits", "point": "n_points", "classes": "n_classes"}
    found = {name: curve[dim].size for dim, name in names.items() if dim in curve.coords}
    return found | {name: curve.sizes[dim] for dim, name in names.items() if dim in curve.dims}


def selected(curve: Any) -> xr.Dataset:
    """The curve, with its figures made again if points, classes or refits have been selected."""
    is_dataset = isinstance(curve, xr.Dataset)
    if not is_dataset or curve.attrs.get("kind") != "curve":
        kinds = {"audit": "an audit", "search": "a search"}
        found = kinds.get(curve.attrs.get("kind", "")) if is_dataset else None
        raise InputError(
            f"This needs a curve, as stability_curve returns; got {found or type(curve).__name__}."
        )
    figures = [name for name in _FIGURES if name in curve]
    if any({"point", "refit", "classes"} & set(curve[name].dims) for name in figures):
        raise InputError("Select a curve's points, refits or classes with isel or sel, not where.")
    if not _is_selection(curve):
        return curve
    needed = ["half_predictions"]
    if study_of(curve).design.at_training_rows:
        needed.append("held_out")
    for name in needed:
        require(curve, name, f"The figures of a selection need {name!r}. Keep that variable.")
    if "held_out" in curve and curve["held_out"].dtype != bool:
        raise InputError("Select a curve's sizes with isel or sel, not where, to select more too.")
    if "point" not in curve.dims or curve.sizes["point"] == 0:
        raise InputError("No points are selected. Keep the dimension, as in .isel(point=[0]).")
    refits, positions = np.unique(curve["refit"].values, return_index=True)
    kept = positions[paired(refits)]
    if len(kept) // 2 < 2:
        raise InputError(
            f"A curve needs 2 whole pairs, but the selection has {len(kept) // 2}. Refits 2i and "
            "2i + 1 are a pair."
        )
    curve = curve.isel(refit=kept).drop_vars(figures)
    fresh = figures_of_pairs(curve)
    return curve.assign({name: fresh.variables[name] for name in figures if name in fresh})


def _is_selection(curve: xr.Dataset) -> bool:
    """Whether the figures were made from other predictions than the Dataset now describes."""
    if any(count != curve.attrs.get(name, count) for name, count in extent(curve).items()):
        return True
    indexes = [curve.indexes[dim] for dim in ("refit", "point") if dim in curve.indexes]
    is_untouched_by_where = "held_out" not in curve or curve["held_out"].dtype == bool
    may_be_resampled = any(index.has_duplicates for index in indexes)
    return may_be_resampled and is_untouched_by_where and "half_predictions" in curve


def variation_over_points(curve: xr.Dataset) -> dict[str, xr.Variable]:
    """Return ``constant_share`` and, unless of labels, ``prediction_spread``, lazily."""
    are_labels = study_of(curve).outcome.has_labels
    names = ["constant_share"] if are_labels else ["constant_share", "prediction_spread"]
    found = reduce_points(
        [curve["half_predictions"]],
        partial(_variation, are_labels),
        partial(_of_variation, are_labels),
        dict.fromkeys(names, {}),
    )
    return {name: found.variables[name] for name in names}


def _variation(are_labels: bool, values: Array) -> dict[str, Any]:
    """Whether each fit varies within a band of points, and one point to compare between bands."""
    found = {
        "n_varying_bands": _varies(are_labels, values).astype(np.int64),
        "first_points": [values[:, 0].copy()],
        "n_points": values.shape[1],
    }
    if not are_labels:
        found |= {"sums": values.sum(axis=1), "squares": np.square(values).sum(axis=1)}
    return found


def _of_variation(are_labels: bool, sums: Sums) -> dict[str, float]:
    n_points = sums["n_points"]
    between_bands = _varies(are_labels, np.stack(sums["first_points"], axis=1))
    varies = (sums["n_varying_bands"] > 0) | between_bands
    # One point cannot show that a fit is constant.
    found = {"constant_share": float(np.mean(~varies)) if n_points > 1 else 0.0}
    if not are_labels:
        variances = sums["squares"] / n_points - (sums["sums"] / n_points) ** 2
        found["prediction_spread"] = float(np.sqrt(max(variances.mean(), 0)))
    return found


def _varies(are_labels: bool, values: Array) -> Array:
    """By refit, whether its predictions differ between points."""
    first = values[:, :1]
    differs = values != first if are_labels else np.abs(values - first) > _ROUNDING * np.abs(first)
    return np.asarray(differs.reshape(len(values), -1).any(axis=1))


def figures_of_pairs(curve: xr.Dataset) -> xr.Dataset:
    """Return ``mape``, ``pairwise`` and any ``score``, with their standard errors, lazily."""
    predictions, outcome = curve["half_predictions"], study_of(curve).outcome
    if outcome.has_risks and "classes" not in predictions.dims:  # one is selected
        predictions = predictions.expand_dims("classes", axis=-1)
    everywhere = xr.DataArray(np.ones(curve.sizes["point"], bool), dims="point")
    arrays = [predictions, curve.get("held_out", everywhere)]
    gaps = partial(_gaps, outcome.has_labels)
    figures = reduce_points(arrays, gaps, _of_gaps, dict.fromkeys(_OF_GAPS, {}))
    if "outcome" not in curve:
        return figures
    try:
        meaning = meaning_of(curve, None)
    except InputError:  # margins or rankings, of which nothing says what class they are about
        return figures
    primary, y = table.primary(meaning), views.outcome_of(curve)
    if meaning.classes is not None:
        y = y.copy(data=meaning.codes(y.values))
    each = partial(_score, meaning, primary)
    by_refit = map_refits([*arrays, y, views.weights_of(curve)], each, {})
    score, error = xr.apply_ufunc(
        _of_scores,
        by_refit.variable.chunk({"refit": -1}),
        input_core_dims=[["refit"]],
        output_core_dims=[[], []],
        dask="parallelized",
        output_dtypes=[np.float64, np.float64],
    )
    score.attrs = {"name": primary.name}
    return figures.assign(score=score, score_standard_error=error)


def redealt_share(curve: xr.Dataset) -> dict[int, float]:
    """By size, the share of pairs of halves that were discarded and drawn again."""
    redeals = curve["n_redeals"]  # the same for every candidate, and for both halves
    others = [dim for dim in redeals.dims if dim != "train_size"]
    per_pair = np.atleast_1d(redeals.mean(others).values)
    sizes = np.atleast_1d(curve["train_size"].values)
    shares = per_pair / (1 + per_pair)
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
    # Of a few selected rows, a pair may hold none out.
    n_points = np.where(sums["n_points"] > 0, sums["n_points"], np.nan)
    # The gap between two independent fits has twice the variance of either.
    mape = _mean_and_error(sums["absolute"] / n_points / np.sqrt(2))
    pairwise = _mean_and_error(sums["squared"] / n_points)
    return dict(zip(_OF_GAPS, (*mape, *pairwise), strict=True))


def _score(
    meaning: Meaning, score: Score, values: Array, held_out: Array, y: Array, weights: Array
) -> float:
    """One half's score. A row that is censored too soon has no weight."""
    at = np.flatnonzero(held_out & (weights > 0))
    if not len(at):
        return np.nan
    values = values.take(at, axis=0)
    values = meaning.codes(values) if meaning.has_labels else values
    rows = Scored(meaning, y.take(at), values, weights.take(at))
    return float(measured([score], Subset.of_all(rows))[0])


def _of_scores(by_refit: Array) -> tuple[Array, Array]:
    return _mean_and_error((by_refit[..., ::2] + by_refit[..., 1::2]) / 2)


def _mean_and_error(by_pair: Array) -> tuple[Array, Array]:
    """Over the pairs that define a figure: held-out rows of one class have no AUC."""
    count = np.sum(~np.isnan(by_pair), axis=-1)
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = np.nansum(by_pair, axis=-1) / count
        squares = np.nansum((by_pair - mean[..., None]) ** 2, axis=-1)
        return mean, np.sqrt(squares / (count * (count - 1)))
