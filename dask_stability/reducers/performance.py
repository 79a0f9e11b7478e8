"""Internal validation from the refits that an audit already holds."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from dask_stability.errors import InputError, check_option
from dask_stability.plan import Array
from dask_stability.reducers import views
from dask_stability.reducers.bands import Sums, map_refits, reduce_points, require
from dask_stability.reducers.corrections import FIGURES, METHODS, Evidence, correct
from dask_stability.reducers.metrics import choose_scores
from dask_stability.reducers.scored import Meaning, Sample, Scored
from dask_stability.reducers.scores import Score, menu_for
from dask_stability.resampling import SCHEMES

#: A band is taken in strips of about this many predictions, so that its temporaries stay small.
_STRIP_VALUES = 2**17
_LEAST_STRIP = 64  # points; with fewer, NumPy's loops are mostly overhead


def corrected_performance(
    audit: xr.Dataset, method: str = "auto", *, scores: Any = None, class_label: Any = None
) -> xr.Dataset:
    """Estimate, lazily and with no further fit, how the original model performs on new data.

    Rows count by their ``sample_weight``, and masked predictions are left out.

    Parameters
    ----------
    audit : xarray.Dataset
        An audit at its own training rows (``X_eval=None``).
    method : {"auto", "optimism", "oob", ".632", ".632+"}
        ``"optimism"`` subtracts the mean gap between a refit's score on its own resample and on
        all rows. ``"oob"`` scores refits on the rows that they did not see. ``".632"`` and
        ``".632+"`` blend that with the apparent score (Efron and Tibshirani, 1997). ``"auto"``
        is optimism where other estimates bear it out, and otherwise out-of-bag, for all scores and
        candidates alike.
    scores : str, callable, list or dict, optional
        ``"auc"``, ``"brier"``, ``"calibration_intercept"``, ``"calibration_slope"``,
        ``"accuracy"``, ``"mse"``, ``"r2"``; any scikit-learn scorer or its name; or any function
        of ``(y_true, y_pred)``. A function gets risks, unless it is one of scikit-learn's metrics
        of labels. Its ``pos_label``, if it has one, chooses the class; otherwise, where an event
        was declared, ``y_true`` is 1 for the event and 0 for the rest.
    class_label : optional
        Score one class, coded 1, against the rest, coded 0. By default, the audit's event.

    Returns
    -------
    xarray.Dataset
        Along ``score``: ``apparent``, ``optimism``, ``corrected`` (their difference), its Monte
        Carlo ``standard_error``, and ``n_refits_used``, which leaves out refits whose rows leave
        the score undefined. ``method`` is the one used, and ``classes`` names any class that was
        scored against the rest. All but ``"optimism"`` add ``n_never_out_of_bag``, the rows that
        an out-of-bag score leaves out.
    """
    check_option("method", method, METHODS)
    meaning = Meaning.of(audit, class_label)
    refits, original, y = _what_is_scored(audit, meaning)
    weights = views.weights_of(audit)
    counts = require(
        audit,
        "counts",
        "corrected_performance needs predictions at the training rows, but this audit was made "
        "at other points. Run it with X_eval=None.",
    )
    counts = counts if "point" in counts.dims else counts.expand_dims("point")
    menu = menu_for(meaning)
    chosen = choose_scores(scores, meaning, menu)
    each = list(chosen.values())
    if method == "auto" and menu.lead not in each:
        each.append(menu.lead)
    sizes = {"score": len(each)}

    blended = each if method == ".632+" else [menu.lead] * (method == "auto")
    at_points = [original, y, weights]
    if meaning.has_risks and "original_labels" in audit:
        at_points.append(_as_codes(views.along_points(audit["original_labels"]), meaning))
    of_original = map_refits(
        at_points,
        partial(_of_original, meaning, each, blended),
        {"part": 2} | sizes,
    )
    arrays = [refits, counts, y, weights]
    by_refit = map_refits(arrays, partial(_of_refit, meaning, each, method), {"part": 2} | sizes)
    inputs, extra = [of_original, by_refit], {}
    if method != "optimism":
        # Means over rows are pooled row by row, as Efron's is; other scores go refit by refit.
        shapes = {"pooled": {"part": 2} | sizes, "draw": {"part": 2}, "n_never_out_of_bag": {}}
        contribute = partial(_of_band, meaning, method, each)
        finish = partial(_of_all_bands, meaning, method, menu.lead)
        shapes["bagged"] = {"part": 2}
        pooled = reduce_points(
            [*arrays, original], contribute, finish, shapes, counts=["n_never_out_of_bag"]
        )
        inputs += [pooled["pooled"], pooled["draw"]] + [pooled["bagged"]] * (method == "auto")
        extra["n_never_out_of_bag"] = pooled["n_never_out_of_bag"]
    is_given = not SCHEMES[audit.attrs.get("resampling", "given")].is_bootstrap
    lead = each.index(menu.lead) if method == "auto" else 0
    figures, used = _all_at_once(partial(_correct, method, each, lead, is_given), inputs)
    figures = {name: figure.isel(score=slice(len(chosen))) for name, figure in figures.items()}
    coords = {"score": list(chosen), "method": used.variable}
    if meaning.classes is not None and meaning.event is not None:
        coords["classes"] = meaning.classes[meaning.event]
    result = xr.Dataset(figures | extra).assign_coords(coords)
    return result.drop_vars(["out_of_bag", "event"], errors="ignore")


def _what_is_scored(
    audit: xr.Dataset, meaning: Meaning
) -> tuple[xr.DataArray, xr.DataArray, xr.DataArray]:
    refits, original = views.predictions_of(audit)
    y = views.outcome_of(audit)
    if meaning.has_labels:
        refits, original = _as_codes(refits, meaning), _as_codes(original, meaning)
    elif meaning.has_risks and "classes" not in refits.dims:
        refits, original = refits.expand_dims("classes"), original.expand_dims("classes")
    elif meaning.has_risks and np.any(meaning.classes != audit["classes"].values):
        refits, original = (array.sel(classes=meaning.classes) for array in (refits, original))
    return refits, original, y if meaning.classes is None else _as_codes(y, meaning)


def _as_codes(labels: xr.DataArray, meaning: Meaning) -> xr.DataArray:
    return xr.apply_ufunc(meaning.codes, labels, dask="parallelized", output_dtypes=[float])


def _measured(scores: Sequence[Score], sample: Sample) -> Array:
    if not sample.is_present.any():
        return np.full(len(scores), np.nan)
    return np.array([score.measure(sample) for score in scores])


def _of_original(
    meaning: Meaning,
    scores: Sequence[Score],
    blended: Sequence[Score],
    predicted: Array,
    y: Array,
    weights: Array,
    own_labels: Array | None = None,
) -> list[Any]:
    """The apparent scores, and the no-information values of those that .632+ blends."""
    whole = Scored(meaning, y, predicted, weights, is_refit=False, own_labels=own_labels)
    rows = whole.rows(whole.usable())
    uninformed = [s.uninformed(rows) if s in blended and len(rows.y) else np.nan for s in scores]
    return [_measured(scores, Sample.of_all(rows)), uninformed]


def _of_refit(
    meaning: Meaning,
    scores: Sequence[Score],
    method: str,
    predicted: Array,
    counts: Array,
    y: Array,
    weights: Array,
) -> Array:
    """A refit's optimism and its out-of-bag scores, as far as ``method`` needs them."""
    whole, found = Scored(meaning, y, predicted, weights), np.full((2, len(scores)), np.nan)
    if not (is_usable := whole.usable()).all():
        whole, counts = whole.rows(is_usable), counts[is_usable]
    if method in ("auto", "optimism"):
        resample = Sample(whole, np.fmax(counts, 0))  # a masked count is NaN
        found[0] = _measured(scores, resample) - _measured(scores, Sample(whole, counts >= 0))
    if method != "optimism":
        found[1] = _measured(scores, Sample(whole, counts == 0))
    return found


def _of_band(
    meaning: Meaning,
    method: str,
    scores: Sequence[Score],
    values: Array,
    counts: Array,
    y: Array,
    weights: Array,
    original: Array,
) -> dict[str, Any]:
    strips, width = [], max(_STRIP_VALUES // len(values), _LEAST_STRIP)
    for start in range(0, len(y), width):
        at = slice(start, start + width)
        strip = values[:, at], counts[:, at], y[at], weights[at]
        sums = _row_by_row(meaning, scores, *strip)
        strips.append(Sums(sums | _bagged(*strip, original[at]) if method == "auto" else sums))
    return sum(strips[1:], strips[0])


def _of_all_bands(meaning: Meaning, method: str, lead: Score, sums: Sums) -> dict[str, Any]:
    bagged = _score_of_bagged(meaning, lead, sums) if method == "auto" else [np.nan, np.nan]
    return _pooled(method, sums) | {"bagged": bagged}


def _row_by_row(
    meaning: Meaning,
    scores: Sequence[Score],
    values: Array,
    counts: Array,
    y: Array,
    weights: Array,
) -> dict[str, Any]:
    is_masked = np.isnan(values if values.ndim == 2 else values[..., 0])
    is_unseen = (counts == 0) & ~is_masked
    unseen = is_unseen.astype(np.float64)
    n_unseen = np.ones(len(unseen)) @ unseen
    share = 1 / np.maximum(n_unseen, 1)
    totals, influences = np.zeros(len(scores)), np.zeros((len(scores), len(values)))
    for i, score in enumerate(scores):
        if score.per_row is not None:
            losses = score.per_row(Scored(meaning, y, values, weights))
            # A product is quicker than a choice, but would keep a NaN.
            losses = np.where(is_unseen, losses, 0) if np.isnan(losses).any() else losses * unseen
            by_row = share * losses.sum(axis=0)
            totals[i] = by_row @ weights
            influences[i] = losses @ (share * weights) - unseen @ (share * weights * by_row)
    return {
        "totals": totals,
        "influences": influences,
        "weight": weights[n_unseen > 0].sum(),
        "n_never_out_of_bag": np.sum(n_unseen == 0),
        "copies": np.array(
            [np.nansum(counts), *map(np.count_nonzero, (counts == 0, counts == counts))]
        ),
    }


def _pooled(method: str, sums: Sums) -> dict[str, Any]:
    if not sums["weight"] and method != "auto":
        raise InputError("No row is out of bag in any resample. Use method='optimism'.")
    totals, influences = (
        sums[name] / (sums["weight"] or np.nan) for name in ("totals", "influences")
    )
    error = influences.std(axis=1, ddof=1) * np.sqrt(influences.shape[1])
    draw = sums["copies"][:2] / max(sums["copies"][2], 1)
    return {
        "pooled": [totals, error],
        "draw": draw,
        "n_never_out_of_bag": sums["n_never_out_of_bag"],
    }


def _bagged(values: Array, counts: Array, y: Array, weights: Array, original: Array) -> Any:
    unseen, gaps = (counts == 0).astype(np.float64), values - original
    n_unseen = unseen.sum(axis=0)
    by_class = np.moveaxis(gaps.reshape(*unseen.shape, -1), 2, 0)
    totals = np.array([np.einsum("bi,bi->i", unseen, column) for column in by_class])
    unseen_gap = (totals / np.where(n_unseen, n_unseen, np.nan)).T.reshape(original.shape)
    shift = np.sum(gaps.mean(axis=0) ** 2)
    variance = (np.vdot(gaps, gaps) - len(gaps) * shift) / (len(gaps) - 1)
    rows = {"y": [y], "values": [original + unseen_gap], "weights": [weights]}
    return rows | {"shift": shift - variance / len(gaps), "variance": variance}


def _score_of_bagged(meaning: Meaning, lead: Score, sums: Sums) -> list[float]:
    if meaning.has_labels or not sums["variance"] > 0:
        return [np.nan, np.nan]
    y, values, weights = (np.concatenate(sums[name]) for name in ("y", "values", "weights"))
    bagged = Scored(meaning, y, values, weights)
    [score] = _measured([lead], Sample.of_all(bagged.rows(bagged.usable() & (y == y))))
    return [score, sums["shift"] / sums["variance"]]


def _all_at_once(
    function: Any, inputs: Sequence[xr.DataArray]
) -> tuple[dict[str, xr.DataArray], xr.DataArray]:
    """One task sees every candidate's scores, which are few, as one choice must serve them all."""
    dims = [dim for dim in inputs[0].dims if dim != "part"]
    *figures, method = xr.apply_ufunc(
        function,
        *(array.chunk(-1) for array in inputs),
        input_core_dims=[array.dims for array in inputs],
        output_core_dims=[dims] * len(FIGURES) + [[]],
        output_dtypes=[float, float, float, float, int, "U8"],
        dask="parallelized",
    )
    return dict(zip(FIGURES, figures, strict=True)), method


def _correct(
    method: str,
    scores: Sequence[Score],
    lead: int,
    is_given: bool,
    of_original: Array,
    by_refit: Array,
    pooled: Array | None = None,
    draw: Array | None = None,
    bagged: Array | None = None,
) -> tuple[Array, ...]:
    evidence = Evidence(
        apparent=of_original[..., 0, :],
        uninformed=of_original[..., 1, :],
        optimism=by_refit[..., 0, :],
        out_of_bag=by_refit[..., 1, :],
        pooled=pooled,
        is_pooled=np.array([score.per_row is not None for score in scores]),
    )
    if bagged is not None:
        method = evidence.choose(lead, scores[lead].is_loss, bagged, draw if is_given else None)
    return *correct(method, evidence), np.array(method, "U8")
