"""Validation of any scores or curves, lazily: the choice of a method, and those by refits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from dask_stability.errors import InputError, check_level, check_option
from dask_stability.metrics import table
from dask_stability.metrics.rows import Meaning, Scored, Subset
from dask_stability.metrics.table import Score, measured, units_of
from dask_stability.reducers import views
from dask_stability.reducers.bands import Sums, map_refits, reduce_points, require
from dask_stability.reducers.subgroups import by_subgroup, check_enough_for_a_curve
from dask_stability.reducers.validation.corrections import METHODS, Correction, Evidence, correct
from dask_stability.reducers.validation.held_out import DIFFERENCES, HeldOutScores, held_out_method
from dask_stability.reducers.validation.intervals import Confidence, clusters_of, draw_of
from dask_stability.reducers.validation.operands import as_scored, at_once, own_labels_of, rows_of
from dask_stability.study.plan import Array

#: A band is taken in strips of about this many predictions, so that its temporaries stay small.
_STRIP_VALUES = 2**17
_LEAST_STRIP = 64  # points; with fewer, NumPy's loops are mostly overhead
_METHOD_TYPE = "U8"  # text with room for the longest name of a method
_TYPES = {"n_refits_used": int, "by_median": bool}  # other figures are floats
#: Along the dimension ``of``: a refit's three scores, then its two units and its out-of-bag slope.
_ON_RESAMPLE, _ON_ALL_ROWS, _OUT_OF_BAG, _UNITS, _UNSEEN_SLOPE = 0, 1, 2, slice(3, 5), 5


@dataclass(frozen=True)
class Validation:
    """The scores to correct, and how. Along ``score``, a curve takes one place for each step."""

    meaning: Meaning
    scores: Sequence[Score]
    method: str
    level: float
    reference: int | None = None  # the position of the candidate that the others are compared with

    def __post_init__(self) -> None:
        check_option("method", self.method, METHODS)
        check_level(self.level)

    def of(self, audit: xr.Dataset, by: Any, steps: xr.DataArray | None = None) -> xr.Dataset:
        """Validate on all rows, or in subgroups. A calibration curve is read at ``steps``.

        The method is chosen on all rows, so every subgroup, score and curve gets the same.
        """
        if method := held_out_method(audit, self.method):
            held_out = HeldOutScores(self.meaning, self.scores, self.level, self.reference)
            return held_out.of(audit, method, by, steps)
        scheme = views.study_of(audit).design.scheme
        if scheme.is_subsample and self.method not in ("auto", "oob"):
            raise InputError(
                f"method={self.method!r} needs bootstrap resamples, but this audit has "
                f"{scheme.noun}s. Leave method out, or run the audit with resampling='bootstrap'."
            )
        primary = table.primary(self.meaning) if self.method == "auto" else None
        scores = list(self.scores) if by is None else []
        if primary is not None and primary not in scores:
            scores.append(primary)
        shared = draw_of(audit, _counts_of(audit))
        reading = _Reading(self.meaning, scores, self.method, primary)
        gathered = reading.gather(audit, steps) if scores else {}
        shared["method"] = xr.DataArray(np.array(self.method, _METHOD_TYPE))
        if primary is not None:
            choose = partial(_choose, scores, primary)
            [shared["method"]] = at_once(choose, gathered | shared, dims=[], dtypes=[_METHOD_TYPE])

        def of_subgroup(part: xr.Dataset) -> xr.Dataset:
            event = None if self.meaning.has_labels else self.meaning.event_label
            check_enough_for_a_curve(part, event, what="a score")
            own = _Reading(self.meaning, self.scores, self.method).gather(part, steps)
            return self._figures(part, self.scores, own | shared)

        if by is None:
            result = self._figures(audit, scores, gathered | shared)
        else:
            result = by_subgroup(audit, by, of_subgroup)
        return result.assign_coords(method=shared["method"].variable)

    def _figures(
        self, audit: xr.Dataset, scores: Sequence[Score], gathered: dict[str, xr.DataArray]
    ) -> xr.Dataset:
        """``scores`` are those asked for, and perhaps then the primary score, which is left out."""
        dims = [dim for dim in gathered["of_original"].dims if dim != "figure"]
        names, compared = [*Correction._fields, "lower", "upper"], None
        if self.reference is not None:
            names, compared = [*names, *DIFFERENCES], (dims.index("candidate"), self.reference)
        arrays = at_once(
            partial(_finish, scores, self.level, compared, audit.attrs.get("subgroup")),
            gathered | clusters_of(audit, _counts_of(audit)),
            dims,
            dtypes=[_TYPES.get(name, float) for name in names],
        )
        result = xr.Dataset(dict(zip(names, arrays, strict=True)))
        if "n_never_out_of_bag" in gathered:
            result["n_never_out_of_bag"] = gathered["n_never_out_of_bag"]
        if self.meaning.event is not None:
            result = result.assign_coords(classes=self.meaning.event_label)
        result = result.isel(score=slice(sum(score.width for score in self.scores)))
        return result.drop_vars(["out_of_bag", "event"], errors="ignore")


@dataclass(frozen=True)
class _Reading:
    """Reads the predictions for these scores, as far as the method of correction needs them."""

    meaning: Meaning
    scores: Sequence[Score]
    method: str
    primary: Score | None = None  # the score by which a method is to be chosen, if one is

    def gather(self, audit: xr.Dataset, steps: xr.DataArray | None) -> dict[str, xr.DataArray]:
        """The lazy arrays from which `_evidence` is made."""
        meaning, counts = self.meaning, _counts_of(audit)
        refits, original = (as_scored(each, meaning) for each in views.predictions_of(audit))
        rows = rows_of(audit, meaning, steps)
        y, weights = rows["y"], rows["weights"]
        width = sum(score.width for score in self.scores)
        each = partial(self._of_refit, list(rows))
        by_refit = map_refits([refits, counts, *rows.values()], each, {"of": 6, "score": width})
        rows |= own_labels_of(audit, meaning)
        once = partial(self._of_original, list(rows))
        of_original = map_refits([original, *rows.values()], once, {"figure": 4, "score": width})
        gathered = {"of_original": of_original, "by_refit": by_refit}
        if self.method == "optimism":
            return gathered
        # Means over rows are pooled row by row, as Efron's is; other scores go refit by refit.
        pooled = reduce_points(
            [refits, counts, y, weights, original],
            self._of_band,
            self._of_all_bands,
            {
                "pooled": {"part": 2, "measure": len(self.scores)},
                "bagged": {"part": 2},
                "n_never_out_of_bag": {},
            },
            counts=["n_never_out_of_bag"],
        )
        return gathered | {str(name): array for name, array in pooled.items()}

    def _of_original(self, names: Sequence[str], predicted: Array, *rows: Any) -> Array:
        """The apparent scores, the no-information values that are needed, and the two units."""
        scores, by_row = self.scores, dict(zip(names, rows, strict=True))
        blended = scores if self.method == ".632+" else [self.primary]
        whole = Scored(self.meaning, values=predicted, is_refit=False, **by_row)
        subset = Subset.of_all(whole.rows(whole.usable()))
        apparent, has_rows = measured(scores, subset), subset.is_present.any()
        needed = [score for score in scores if has_rows and (score in blended or score.units)]
        uninformed = [
            np.full(score.width, score.uninformed(subset) if score in needed else np.nan)
            for score in scores
        ]
        return np.array([apparent, np.hstack(uninformed), *units_of(scores, subset)])

    def _of_refit(self, names: Sequence[str], predicted: Array, counts: Array, *rows: Any) -> Array:
        """A refit's scores on its resample, on all rows and out of bag, as far as needed."""
        scores, has_optimism = self.scores, self.method in ("auto", "optimism")
        whole = Scored(self.meaning, values=predicted, **dict(zip(names, rows, strict=True)))
        found = np.full((6, sum(score.width for score in scores)), np.nan)
        if not (is_usable := whole.usable()).all():
            whole, counts = whole.rows(is_usable), counts[is_usable]
        # A masked count is NaN, which puts its row in none of the samples.
        resample = Subset(whole, np.fmax(counts, 0))
        if has_optimism:
            found[_ON_RESAMPLE] = measured(scores, resample)
        wanted = [has_optimism or score.ignores_pairing for score in scores]
        found[_ON_ALL_ROWS] = measured(scores, Subset(whole, counts >= 0), wanted)
        unseen = Subset(whole, counts == 0)
        found[_OUT_OF_BAG] = measured(scores, unseen)
        found[_UNSEEN_SLOPE] = units_of(scores, unseen)[0]
        found[_UNITS] = units_of(scores, resample)
        return found

    def _of_band(
        self, values: Array, counts: Array, y: Array, weights: Array, original: Array
    ) -> Sums:
        strips, width = [], max(_STRIP_VALUES // len(values), _LEAST_STRIP)
        for start in range(0, len(y), width):
            at = slice(start, start + width)
            strip = values[:, at], counts[:, at], y[at], weights[at]
            sums = self._row_by_row(*strip)
            strips.append(Sums(sums | _bagged(*strip, original[at]) if self.primary else sums))
        return sum(strips[1:], strips[0])

    def _row_by_row(self, values: Array, counts: Array, y: Array, weights: Array) -> dict[str, Any]:
        """Weighted sums of each row's mean out-of-bag loss, and of each refit's influence on it."""
        is_masked = np.isnan(values if values.ndim == 2 else values[..., 0])
        is_unseen = (counts == 0) & ~is_masked
        unseen = is_unseen.astype(np.float64)
        n_unseen = np.ones(len(unseen)) @ unseen
        share = 1 / np.maximum(n_unseen, 1)
        totals = np.zeros(len(self.scores))
        influences = np.zeros((len(self.scores), len(values)))
        for i, score in enumerate(self.scores):
            if score.per_row is not None:
                losses = score.per_row(Scored(self.meaning, y, values, weights))
                # A product is quicker than a choice, but would keep a NaN.
                has_nan = np.isnan(losses).any()
                losses = np.where(is_unseen, losses, 0) if has_nan else losses * unseen
                by_row = share * losses.sum(axis=0)
                totals[i] = by_row @ weights
                influences[i] = losses @ (share * weights) - unseen @ (share * weights * by_row)
        return {
            "totals": totals,
            "influences": influences,
            "weight": weights[n_unseen > 0].sum(),
            "n_never_out_of_bag": np.sum(n_unseen == 0),
        }

    def _of_all_bands(self, sums: Sums) -> dict[str, Any]:
        if not sums["weight"] and self.method != "auto":
            raise InputError("No row is out of bag in any resample. Use method='optimism'.")
        weight = sums["weight"] or np.nan
        totals, influences = sums["totals"] / weight, sums["influences"] / weight
        error = influences.std(axis=1, ddof=1) * np.sqrt(influences.shape[1])
        found = {"pooled": [totals, error], "n_never_out_of_bag": sums["n_never_out_of_bag"]}
        if not self.primary or self.meaning.has_labels or not sums["variance"] > 0:
            return found | {"bagged": [np.nan, np.nan]}
        y, values, weights = (np.concatenate(sums[name]) for name in ("y", "values", "weights"))
        bagged = Scored(self.meaning, y, values, weights)
        [score] = measured([self.primary], Subset.of_all(bagged.rows(bagged.usable() & (y == y))))
        return found | {"bagged": [score, sums["shift"] / sums["variance"]]}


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


def _counts_of(audit: xr.Dataset) -> xr.DataArray:
    counts = require(
        audit,
        "counts",
        "That correction needs predictions at the training rows, with their counts. Run the audit "
        "with X_eval=None.",
    )
    return counts if "point" in counts.dims else counts.expand_dims("point")


def _evidence(scores: Sequence[Score], gathered: Mapping[str, Array]) -> Evidence:
    of_original, by_refit = gathered["of_original"], gathered["by_refit"]
    widths = [score.width for score in scores]
    bounds = np.repeat([score.bounds for score in scores], widths, axis=0).T
    units = of_original[..., None, 2:, :] / by_refit[..., _UNITS, :]
    has_units = np.repeat([score.units is not None for score in scores], widths)
    return Evidence(
        apparent=of_original[..., 0, :],
        uninformed=of_original[..., 1, :],
        on_resample=by_refit[..., _ON_RESAMPLE, :],
        on_all_rows=by_refit[..., _ON_ALL_ROWS, :],
        out_of_bag=by_refit[..., _OUT_OF_BAG, :],
        pooled=gathered["pooled"].repeat(widths, axis=-1) if "pooled" in gathered else None,
        is_pooled=np.repeat([score.per_row is not None for score in scores], widths),
        bounds=bounds,
        scales=np.repeat([score.scale for score in scores], widths),
        ignores_pairing=np.repeat([score.ignores_pairing for score in scores], widths),
        needs_all_rows=np.repeat([score.needs_all_rows for score in scores], widths),
        is_ratio=has_units & np.isinf(bounds).all(axis=0),
        unit_by_slope=units[..., 0, :],
        unit_by_spread=units[..., 1, :],
        unseen_slope=by_refit[..., _UNSEEN_SLOPE, :],
    )


def _choose(scores: Sequence[Score], primary: Score, gathered: Mapping[str, Array]) -> Array:
    place = sum(score.width for score in scores[: scores.index(primary)])
    evidence = _evidence(scores, gathered)
    method = evidence.choose(
        place, is_loss=primary.is_loss, bagged=gathered["bagged"], draw=gathered.get("draw")
    )
    return np.array(method, _METHOD_TYPE)


def _finish(
    scores: Sequence[Score],
    level: float,
    compared: tuple[int, int] | None,
    subgroup: str | None,
    gathered: Mapping[str, Array],
) -> tuple[Array, ...]:
    """``compared`` is the axis of the candidates, and the position on it of the reference."""
    method, evidence = str(gathered["method"]), _evidence(scores, gathered)
    if subgroup is not None and method != "oob" and np.any(gathered.get("n_clusters") == 1):
        raise InputError(
            f"In the subgroup '{subgroup}': its rows are one cluster, which a resample takes or "
            "leaves whole, so its optimism cannot be measured. Use method='oob', which scores it "
            "by the refits that left it out."
        )
    confidence = Confidence(method, level, gathered.get("draw"), gathered.get("n_clusters"))
    correction = correct(method, evidence)
    estimates = np.array([correction.corrected, *confidence.limits(correction, evidence)])
    corrected, *limits = table.amended(scores, correction.apparent, estimates)
    figures = *correction._replace(corrected=corrected), *np.clip(limits, *evidence.bounds)
    if compared is None:
        return figures
    return *figures, *confidence.differences(correction, evidence, *compared)
