"""Internal validation from the refits that an audit already holds."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from dask_stability.errors import InputError, check_option
from dask_stability.plan import Array
from dask_stability.reducers.blocks import Sums, map_refits, reduce_points, require
from dask_stability.reducers.instability import holds_labels, predictions_of
from dask_stability.reducers.scores import Predictions, Score, choose_scores
from dask_stability.reducers.views import holds_probabilities, n_classes, numbers_of, outcome_of

_FIGURES = "apparent", "optimism", "corrected", "standard_error", "n_refits_used"


def corrected_performance(
    audit: xr.Dataset, method: str = "optimism", *, scores: Any = None, class_label: Any = None
) -> xr.Dataset:
    """Estimate, lazily and with no further fit, how the original model performs on new data.

    Parameters
    ----------
    audit : xarray.Dataset
        An audit at its own training rows (``X_eval=None``).
    method : {"optimism", "oob", ".632", ".632+"}
        ``"optimism"`` subtracts the mean gap between a refit's score on its own resample and on
        all rows. It stays too hopeful for models that nearly interpolate, such as deep forests,
        so read ``"oob"`` beside it, which scores refits on the rows that they did not see. The
        others blend that with the apparent score (Efron and Tibshirani, 1997).
    scores : str, callable, list or dict, optional
        ``"auc"``, ``"brier"``, ``"calibration_intercept"``, ``"calibration_slope"``,
        ``"accuracy"``, ``"mse"``, ``"r2"``; any scikit-learn scorer or its name; or any metric of
        ``(y_true, y_pred)``. Rows count equally, whatever their ``sample_weight``.
    class_label : optional
        Score one class, coded 1, against the rest, coded 0.

    Returns
    -------
    xarray.Dataset
        Along ``score``: ``apparent``, ``optimism``, ``corrected`` (their difference), its Monte
        Carlo ``standard_error``, and ``n_refits_used``, which leaves out refits whose score is
        undefined. Out-of-bag methods add ``n_never_out_of_bag``, the rows that they leave out.
    """
    check_option("method", method, ("optimism", "oob", ".632", ".632+"))
    held, refits, original, y = _what_is_scored(audit, class_label)
    counts = require(
        audit,
        "counts",
        "corrected_performance needs predictions at the training rows, but this audit was made "
        "at other points. Run it with X_eval=None.",
    )
    chosen = choose_scores(scores, held)
    each, sizes = list(chosen.values()), {"score": len(chosen)}

    def of_original(measures: list[Any]) -> xr.DataArray:
        if any(s.needs_labels for s in each) and holds_probabilities(audit) and held.is_named:
            check = partial(_checking_labels, held, measures)
            return map_refits([original, y, audit["original_labels"]], check, sizes)
        return map_refits([original, y], partial(_on_all_rows, measures), sizes)

    apparent = of_original([score.measure for score in each])
    uninformed = of_original([s.uninformed for s in each]) if method == ".632+" else apparent
    per_refit = partial(_optimism if method == "optimism" else _on_unseen, each)
    inputs = [map_refits([refits, counts, y], per_refit, sizes), apparent, uninformed]
    extra = {}
    if method != "optimism":
        # Means over rows are pooled row by row, as Efron's is; other scores go refit by refit.
        shapes = {"mean": sizes, "standard_error": sizes, "n_never_out_of_bag": {}}
        pooled = reduce_points([refits, counts, y], partial(_row_by_row, each), _pooled, shapes)
        is_pooled = xr.DataArray([score.per_row is not None for score in each], dims="score")
        inputs += [is_pooled, pooled["mean"], pooled["standard_error"]]
        extra["n_never_out_of_bag"] = pooled["n_never_out_of_bag"].astype(int)
    figures = xr.apply_ufunc(
        partial(_correct, method),
        inputs[0].chunk(refit=-1),
        *inputs[1:],
        input_core_dims=[["refit"]] + [[]] * (len(inputs) - 1),
        output_core_dims=[[]] * len(_FIGURES),
        output_dtypes=[float, float, float, float, int],
        dask="parallelized",
    )
    variables = dict(zip(_FIGURES, figures, strict=True)) | extra
    return xr.Dataset(variables, {"score": list(chosen)}, {"method": method})


def _what_is_scored(
    audit: xr.Dataset, class_label: Any
) -> tuple[Predictions, xr.DataArray, xr.DataArray, xr.DataArray]:
    refits, original = predictions_of(audit)
    y = outcome_of(audit)
    if "classes" not in audit.coords:
        return Predictions("numbers"), *numbers_of(audit, class_label)[:2], y
    classes = np.sort(np.atleast_1d(audit["classes"].values))
    is_whole = class_label is None and len(classes) == n_classes(audit)
    if holds_labels(audit) and class_label is None:
        return Predictions("labels", classes), refits, original, y
    if holds_probabilities(audit) and is_whole and len(classes) > 2:
        if (classes != audit["classes"].values).any():
            refits, original = refits.sel(classes=classes), original.sel(classes=classes)
        return Predictions("probabilities", classes), refits, original, y
    refits, original, event = numbers_of(audit, class_label)
    kind = "risk"
    if event is None:
        if len(classes) != 2 or "output" in refits.dims:
            raise InputError("Scoring several classes needs prediction_method='predict_proba'.")
        is_margin = audit["prediction_method"].values.flat[0] == "decision_function"
        kind, event = "margin" if is_margin else "ranking", classes[-1]
    named = Predictions(kind, classes) if is_whole else Predictions(kind)
    return named, refits, original, outcome_of(audit, event)


def _on_all_rows(measures: Sequence[Any], predicted: Array, y: Array) -> list[float]:
    return [measure(y, predicted) for measure in measures]


def _checking_labels(
    held: Predictions, measures: Sequence[Any], predicted: Array, y: Array, own: Array
) -> list[float]:
    if (held.labels(predicted) != own).any():
        raise InputError(
            "The model's predict is not its most probable class, so the refits' labels cannot be "
            "told from their probabilities. For scores of labels, audit "
            "prediction_method='predict'."
        )
    return _on_all_rows(measures, predicted, y)


def _optimism(scores: Sequence[Score], predicted: Array, counts: Array, y: Array) -> list[float]:
    rows = np.repeat(np.arange(len(y)), counts.astype(np.int64))
    return [s.measure(y[rows], predicted[rows]) - s.measure(y, predicted) for s in scores]


def _on_unseen(scores: Sequence[Score], predicted: Array, counts: Array, y: Array) -> list[float]:
    rows = np.flatnonzero(counts == 0)
    return [s.measure(y[rows], predicted[rows]) if len(rows) else np.nan for s in scores]


def _row_by_row(scores: Sequence[Score], values: Array, counts: Array, y: Array) -> dict[str, Any]:
    n_unseen = (counts == 0).sum(axis=0)
    shares = (counts == 0) / np.maximum(n_unseen, 1)
    totals, influences = np.zeros(len(scores)), np.zeros((len(scores), len(values)))
    for i, score in enumerate(scores):
        if score.per_row is not None:
            losses = score.per_row(y, values)
            by_row = (shares * losses).sum(axis=0)
            totals[i], influences[i] = by_row.sum(), (shares * (losses - by_row)).sum(axis=1)
    return {"totals": totals, "influences": influences, "used": (n_unseen > 0).sum(), "n": len(y)}


def _pooled(sums: Sums) -> dict[str, Any]:
    if not sums["used"]:
        raise InputError("No row is out of bag in any resample. Use method='optimism'.")
    influences = sums["influences"] / sums["used"]
    return {
        "mean": sums["totals"] / sums["used"],
        "standard_error": influences.std(axis=1, ddof=1) * np.sqrt(influences.shape[1]),
        "n_never_out_of_bag": sums["n"] - sums["used"],
    }


def _correct(
    method: str, by_refit: Array, apparent: Array, uninformed: Array, *pooled: Array
) -> tuple[Array, ...]:
    defined = np.ma.masked_invalid(by_refit)
    n_used = defined.count(axis=-1)
    mean = defined.mean(axis=-1).filled(np.nan)
    error = (defined.std(axis=-1, ddof=1) / np.sqrt(n_used)).filled(np.nan)
    if method == "optimism":
        return apparent, mean, apparent - mean, error, n_used
    is_pooled, pooled_mean, pooled_error = pooled
    mean, error = np.where(is_pooled, pooled_mean, mean), np.where(is_pooled, pooled_error, error)
    blend = partial(_blend, method, apparent, uninformed)
    error = np.abs(blend(mean + error) - blend(mean - error)) / 2
    return apparent, apparent - blend(mean), blend(mean), error, n_used


def _blend(method: str, apparent: Array, uninformed: Array, out_of_bag: Array) -> Array:
    if method == "oob":
        return out_of_bag
    plain = 0.368 * apparent + 0.632 * out_of_bag
    if method == ".632":
        return plain
    # How far overfitting has gone, from none (0) to a model that has learnt nothing (1).
    room = uninformed - apparent
    rate = np.clip((out_of_bag - apparent) / np.where(room == 0, np.inf, room), 0, 1)
    return np.asarray(plain + rate * room * (0.368 * 0.632 * rate) / (1 - 0.368 * rate))
