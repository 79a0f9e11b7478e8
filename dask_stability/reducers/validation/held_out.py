"""Scores of predictions at rows that their fit never saw, which need no correction.

They are those of folds, of left-out sites, or of the original at new rows. Intervals come from
resampling those rows, or their clusters, with the predictions held fixed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import dask.array as da
import numpy as np
import xarray as xr

from dask_stability.errors import InputError
from dask_stability.metrics.rows import Meaning, Scored, Subset
from dask_stability.metrics.table import Score, amended, measured
from dask_stability.reducers import views
from dask_stability.reducers.averages import quantiles
from dask_stability.reducers.bands import map_refits, require
from dask_stability.reducers.subgroups import (
    by_subgroup,
    check_enough_for_a_curve,
    has_enough_events,
)
from dask_stability.reducers.validation.corrections import (
    are_wild,
    central_spread,
    deviation,
    moments,
)
from dask_stability.reducers.validation.intervals import Scaling, critical_value
from dask_stability.reducers.validation.operands import as_scored, at_once, own_labels_of, rows_of
from dask_stability.study.plan import Array

DIFFERENCES = "difference", "difference_lower", "difference_upper"
#: The resamples of the rows, in blocks that run side by side. So many give an interval's width to
#: within about 4%. They are the same for every model and repeat, so differences are paired.
_N_BLOCKS, _DRAWS_PER_BLOCK = 4, 75
N_DRAWS = _N_BLOCKS * _DRAWS_PER_BLOCK
#: A row that a fold tests has trained the other folds, so their errors go together. That adds
#: nothing to a score's variance if the model is steady, and doubles it if the model fits noise.
FOLDS_ALLOWANCE = 1.5
#: Along the dimension ``of``: the scores on all rows, the number of units, whether there are too
#: few events for an interval, then each resample's scores.
_ESTIMATE, _N_UNITS, _HAS_TOO_FEW, _FIRST_DRAW = range(4)
_NO_FOLDS = "method='folds' needs folds, and this audit has none. Run it with cv=10."


def held_out_method(audit: xr.Dataset, method: str) -> str:
    """The method, if the one that is asked for is "folds" or "test"; or else empty."""
    design = views.study_of(audit).design
    if design.at_training_rows and method == "test":
        raise InputError("method='test' needs an audit at new rows. Use scores(on='test').")
    if design.at_training_rows:
        is_by_folds = method == "folds" or (method == "auto" and "cross_validated" in audit)
        return "folds" if is_by_folds else ""
    if method not in ("auto", "test"):
        raise InputError(
            f"method={method!r} needs predictions at the training rows, but this audit was made at "
            "other points. Leave method out, or run it with X_eval=None."
        )
    if design.points_were_seen:
        raise InputError(
            "Some rows of X_eval are training rows, where scores would flatter the model. Pass "
            "only new rows; or for corrected scores, run the audit with X_eval=None."
        )
    if design.points_were_seen is None and method == "auto":
        views.outcome_of(audit)  # whose absence is the plainer cause
        raise InputError(
            "This audit does not say whether its points are new rows. If they are, pass "
            "method='test'; or repeat its call, which checks that."
        )
    return "test"


@dataclass(frozen=True)
class Resampled:
    """Scores and their resamples. Axes: any models and outputs, repeats or draws, then scores."""

    scores: Sequence[Score]
    by_repeat: Array
    by_draw: Array  # the mean over repeats; for a score with a ``distance``, that from all rows
    n_clusters: float | None  # unless rows were resampled
    has_too_few_events: Array  # by model and score
    are_folds: bool

    @classmethod
    def of(
        cls, scores: Sequence[Score], found: Array, *, has_clusters: bool, are_folds: bool = False
    ) -> Self:
        """``found`` is what `HeldOutScores.resampled` gives, once computed."""
        draws = np.concatenate(np.moveaxis(found[..., _FIRST_DRAW:, :], -4, 0), axis=-2)
        by_repeat, n_units = found[..., 0, :, _ESTIMATE, :], found[..., _N_UNITS, :].max()
        by_draw = moments(draws.swapaxes(-2, -3))[0]
        return cls(
            scores=scores,
            by_repeat=by_repeat,
            by_draw=by_draw,
            n_clusters=n_units if has_clusters else None,
            has_too_few_events=found[..., 0, 0, _HAS_TOO_FEW, :] == 1,
            are_folds=are_folds,
        )

    def by_place(self, name: str) -> Array:
        """A property of each score, for each of its numbers."""
        each = [getattr(score, name) for score in self.scores]
        return np.repeat(each, [score.width for score in self.scores], axis=0).T

    @property
    def estimate(self) -> Array:
        return moments(self.by_repeat)[0]

    def variance(self, transform: Any) -> Array:
        """Of the estimate, for the scores as ``transform`` gives them.

        The resamples hold the fits fixed, so folds get an allowance, and the variance between
        their repeats.
        """
        draws = transform(self.by_draw)
        is_ratio = np.isinf(self.by_place("bounds")).all(axis=0)
        sampling = np.square(deviation(draws, is_ratio & are_wild(draws, draws)))
        if self.n_clusters is not None and self.n_clusters > 1:
            sampling *= self.n_clusters / (self.n_clusters - 1)
        if self.are_folds:
            sampling *= np.where(self.by_place("ignores_pairing"), 1, FOLDS_ALLOWANCE)
        return np.asarray(sampling + np.nan_to_num(moments(transform(self.by_repeat))[1] ** 2))

    def limits(self, level: float) -> tuple[Array, Array]:
        centre, (least, most) = self.estimate[..., None, :], self.by_place("bounds")
        noise = central_spread(self.by_draw)[..., None, :]
        scaling = Scaling(self.by_place("scale"), least, most, centre, noise)
        margin = self._margin(level, scaling.forward, self._distance(level))[..., None, :]
        lower, upper = (scaling.back(scaling.forward(centre) + step) for step in (-margin, margin))
        return lower[..., 0, :], upper[..., 0, :]

    def differences(self, level: float, axis: int, reference: int) -> tuple[Array, Array, Array]:
        """Paired differences from the ``reference`` along the axis of candidates, and limits."""
        paired, distance = (
            partial(difference, axis=axis, reference=reference),
            self._distance(level),
        )
        both = distance + distance.take([reference], axis)
        np.moveaxis(both, axis, 0)[reference] = 0
        gap, margin = paired(self.estimate), self._margin(level, paired, both)
        span = np.diff(self.by_place("bounds"), axis=0)[0]
        return gap, np.clip(gap - margin, -span, span), np.clip(gap + margin, -span, span)

    def _distance(self, level: float) -> Array:
        return quantiles(self.by_draw, [level], axis=-2)[0]

    def _margin(self, level: float, transform: Any, distance: Array) -> Array:
        margin = critical_value(level, self.n_clusters) * np.sqrt(self.variance(transform))
        margin = np.where(self.has_too_few_events, np.nan, margin)
        return np.where(self.by_place("needs_all_rows") & ~np.isnan(margin), distance, margin)


def difference(scores: Array, *, axis: int, reference: int) -> Array:
    return np.asarray(scores - scores.take([reference], axis))


@dataclass(frozen=True)
class HeldOutScores:
    """The scores to take, as `Validation` describes them."""

    meaning: Meaning
    scores: Sequence[Score]
    level: float
    reference: int | None

    def of(self, audit: xr.Dataset, method: str, by: Any, steps: xr.DataArray | None) -> xr.Dataset:
        """What `Validation.of` gives, for the method "folds" or "test"."""
        if method == "folds":
            require(audit, "cross_validated", _NO_FOLDS)
        figures = partial(self._figures, method, steps, by is not None)
        return by_subgroup(audit, by, figures).assign_coords(method=method)

    def _figures(
        self, method: str, steps: xr.DataArray | None, is_subgroup: bool, audit: xr.Dataset
    ) -> xr.Dataset:
        original, n_fits, is_tested = views.predictions_of(audit)[1], 0, np.ones(1, bool)
        held_out = original.expand_dims("cv_repeat")
        if method == "folds":
            held_out, folds = _by_repeat(audit["cross_validated"]), _by_repeat(audit["cv_fold"])
            is_tested = (folds >= 0).any("cv_repeat").values
            n_fits = len(np.setdiff1d(folds, [-1]))
        if is_tested.any() and not is_tested.all():  # as later months have a follow-up of their own
            audit = views.with_weights(audit, views.design_weights_of(audit).values * is_tested)
        if is_subgroup and is_tested.any():
            event = None if self.meaning.has_labels else self.meaning.event_label
            check_enough_for_a_curve(audit, event, what="a score")
            audit = within_any_cluster(audit)
        rows = rows_of(audit, self.meaning, steps) | own_labels_of(audit, self.meaning)
        once, width = partial(self._of_original, list(rows)), sum(s.width for s in self.scores)
        gathered = {
            "apparent": map_refits(
                [as_scored(original, self.meaning), *rows.values()], once, {"score": width}
            ),
            "resampled": self.resampled(audit, held_out, steps, is_refit=method == "folds"),
        }
        dims, names = gathered["apparent"].dims, ["corrected", "lower", "upper", "standard_error"]
        names += DIFFERENCES * (self.reference is not None)
        design = {"has_clusters": "resampled_cluster" in audit, "are_folds": method == "folds"}
        finish = partial(self._finish, dims, design)
        found = dict(zip(names, at_once(finish, gathered, dims, [float] * len(names)), strict=True))
        apparent = gathered["apparent"]
        result = xr.Dataset(
            {"apparent": apparent, "optimism": apparent - found["corrected"], **found}
            | {"n_refits_used": xr.full_like(apparent, n_fits, int)}
            | {"by_median": xr.full_like(apparent, False, bool)}
        )
        if method == "folds":
            result["n_never_out_of_bag"] = np.sum(~is_tested)
        if self.meaning.event is not None:
            result = result.assign_coords(classes=self.meaning.event_label)
        return result.drop_vars(["out_of_bag", "event"], errors="ignore")

    def resampled(
        self,
        audit: xr.Dataset,
        held_out: xr.DataArray,
        steps: xr.DataArray | None = None,
        *,
        is_refit: bool,
    ) -> xr.DataArray:
        """The scores of predictions along ``cv_repeat``, on all rows and on each resample.

        Its dimensions are any models and outputs, then ``block``, ``refit``, ``of`` and ``score``.
        """
        rows = rows_of(audit, self.meaning, steps)
        if "resampled_cluster" in audit.variables:
            rows["units"] = views.along_points(audit["resampled_cluster"])
        blocks = xr.DataArray(da.arange(_N_BLOCKS, chunks=1), dims="block")
        predictions = as_scored(held_out, self.meaning).drop_vars("refit", errors="ignore")
        predictions = predictions.rename(cv_repeat="refit").expand_dims(block=_N_BLOCKS, axis=-1)
        sizes = {"of": _FIRST_DRAW + _DRAWS_PER_BLOCK, "score": sum(s.width for s in self.scores)}
        each = partial(self._of_block, list(rows), is_refit)
        return map_refits([predictions.chunk(refit=1), blocks, *rows.values()], each, sizes)

    def _of_original(self, names: Sequence[str], predicted: Array, *rows: Any) -> Array:
        by_row = dict(zip(names, rows, strict=True))
        whole = Scored(self.meaning, values=predicted, is_refit=False, **by_row)
        return measured(self.scores, Subset.of_all(whole.rows(whole.usable())))

    def _of_block(
        self, names: Sequence[str], is_refit: bool, predicted: Array, block: Array, *rows: Any
    ) -> Array:
        by_row = dict(zip(names, rows, strict=True))
        units = by_row.pop("units", np.arange(len(predicted)))
        whole = Scored(self.meaning, values=predicted, is_refit=is_refit, **by_row)
        # Every repeat and model numbers the units alike, whichever rows it has predictions for.
        is_counted, is_usable = whole.cohort_weights > 0, whole.usable()
        distinct, numbers = np.unique(units[is_counted], return_inverse=True)
        numbers, n_units = numbers[is_usable[is_counted]], len(distinct)
        sample = Subset.of_all(whole.rows(is_usable))
        estimate = measured(self.scores, sample)
        facts = len(np.unique(numbers)), _has_too_few_events(whole)
        found = [estimate, *(np.full(len(estimate), fact) for fact in facts)]
        random = np.random.default_rng(int(block))
        for _ in range(_DRAWS_PER_BLOCK):
            copies = np.bincount(random.integers(max(n_units, 1), size=n_units), minlength=n_units)
            found.append(self._of_resample(sample, Subset(sample.whole, copies[numbers])))
        return np.array(found)

    def _of_resample(self, sample: Subset, resample: Subset) -> Array:
        found = measured(self.scores, resample, [not score.distance for score in self.scores])
        places = np.cumsum([score.width for score in self.scores]) - 1
        for place, score in zip(places, self.scores, strict=True):
            if score.distance and resample.is_present.any():
                found[place] = score.distance(sample, resample)
        return found

    def _finish(
        self, dims: Sequence[Any], design: Mapping[str, bool], gathered: Mapping[str, Array]
    ) -> tuple[Array, ...]:
        found = Resampled.of(self.scores, gathered["resampled"], **design)
        estimates = np.array([found.estimate, *found.limits(self.level)])
        _, spread, n_repeats = moments(found.by_repeat)
        error = np.where(n_repeats == 1, 0, spread / np.sqrt(np.maximum(n_repeats, 1)))
        figures = *amended(self.scores, gathered["apparent"], estimates), error
        if self.reference is None:
            return figures
        return *figures, *found.differences(self.level, dims.index("candidate"), self.reference)


def _has_too_few_events(rows: Scored) -> bool:
    """Or too few non-events. Resamples of one or two cannot show how such cases vary."""
    if rows.meaning.event is None:
        return False
    happened = rows.happened[rows.weights > 0]
    return not has_enough_events(len(happened), int(happened.sum()))


def within_any_cluster(part: xr.Dataset) -> xr.Dataset:
    """If a subgroup or a site is one cluster, such as a month, then its rows are resampled."""
    is_one = "resampled_cluster" in part.variables and not np.ptp(part["resampled_cluster"].values)
    return part.drop_vars("resampled_cluster") if is_one else part


def _by_repeat(array: xr.DataArray) -> xr.DataArray:
    """Undo what selecting does to the dimensions of the folds' arrays."""
    array = views.along_points(array)
    return array if "cv_repeat" in array.dims else array.expand_dims("cv_repeat")
