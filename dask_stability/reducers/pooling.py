"""What out-of-bag validation takes row by row, and so a band of points at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dask_stability.errors import InputError
from dask_stability.plan import Array
from dask_stability.reducers.bands import Sums
from dask_stability.reducers.scored import Meaning, Sample, Scored
from dask_stability.reducers.scores import Score, measured

#: A band is taken in strips of about this many predictions, so that its temporaries stay small.
_STRIP_VALUES = 2**17
_LEAST_STRIP = 64  # points; with fewer, NumPy's loops are mostly overhead


def of_band(
    meaning: Meaning,
    scores: Sequence[Score],
    lead: Score | None,
    values: Array,
    counts: Array,
    y: Array,
    weights: Array,
    original: Array,
) -> dict[str, Any]:
    """Given a ``lead`` score, this also keeps each row's out-of-bag mean prediction."""
    strips, width = [], max(_STRIP_VALUES // len(values), _LEAST_STRIP)
    for start in range(0, len(y), width):
        at = slice(start, start + width)
        strip = values[:, at], counts[:, at], y[at], weights[at]
        sums = _row_by_row(meaning, scores, *strip)
        strips.append(Sums(sums | _bagged(*strip, original[at]) if lead else sums))
    return sum(strips[1:], strips[0])


def of_all_bands(meaning: Meaning, method: str, lead: Score | None, sums: Sums) -> dict[str, Any]:
    if not sums["weight"] and method != "auto":
        raise InputError("No row is out of bag in any resample. Use method='optimism'.")
    totals, influences = (
        sums[name] / (sums["weight"] or np.nan) for name in ("totals", "influences")
    )
    error = influences.std(axis=1, ddof=1) * np.sqrt(influences.shape[1])
    return {
        "pooled": [totals, error],
        "n_never_out_of_bag": sums["n_never_out_of_bag"],
        "bagged": _score_of_bagged(meaning, lead, sums) if lead else [np.nan, np.nan],
    }


def _row_by_row(
    meaning: Meaning,
    scores: Sequence[Score],
    values: Array,
    counts: Array,
    y: Array,
    weights: Array,
) -> dict[str, Any]:
    """Weighted sums of each row's mean out-of-bag loss, and of each refit's influence on that."""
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
    }


def _bagged(values: Array, counts: Array, y: Array, weights: Array, original: Array) -> Any:
    """Each row's out-of-bag mean prediction, and two sums over rows that `Evidence.choose` needs.

    ``shift`` is the squared gap between the mean refit and the original, less its sampling
    variance. ``variance`` is that between refits.
    """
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
    [score] = measured([lead], Sample.of_all(bagged.rows(bagged.usable() & (y == y))))
    return [score, sums["shift"] / sums["variance"]]
