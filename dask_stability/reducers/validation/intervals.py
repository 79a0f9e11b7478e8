"""Confidence intervals for corrected scores and their differences, with no further fit."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import expit, ndtri, stdtrit

from dask_stability.metrics.table import Scale
from dask_stability.reducers.bands import Sums, reduce_points
from dask_stability.reducers.validation.corrections import (
    ORDINARY_DRAW,
    Correction,
    Evidence,
    are_wild,
    central_spread,
    deviation,
    is_ordinary,
)
from dask_stability.reducers.views import along_points, study_of
from dask_stability.study.plan import Array

#: A score at a bound, such as an AUC of 1, has no logit. So none counts as nearer to a bound than
#: this share of the corrected score's distance from it.
_NEAREST = 0.1


@dataclass(frozen=True)
class Scaling:
    """Transforms scores to the scales of their intervals, and back. Arrays broadcast to scores."""

    scales: Array
    least: Array
    most: Array
    centre: Array  # the corrected scores; one that is at a bound stays on a linear scale
    noise: Array  # the spread of each score out of bag

    def forward(self, scores: Array) -> Array:
        has_least, has_most = self._opened()
        with np.errstate(all="ignore"):  # for the bounds that a score lacks
            above = np.log(np.maximum(scores - self.least, _NEAREST * (self.centre - self.least)))
            below = np.log(np.maximum(self.most - scores, _NEAREST * (self.most - self.centre)))
            return np.select(
                [has_least & has_most, has_least, has_most, self.scales == Scale.ASINH],
                [above - below, above, -below, np.arcsinh(scores / self._bend())],
                scores,
            )

    def back(self, values: Array) -> Array:
        (has_least, has_most), least, most = self._opened(), self.least, self.most
        with np.errstate(all="ignore"):
            between = least + (most - least) * expit(values)
            above, below = least + np.exp(values), most - np.exp(-values)
            scores = np.select(
                [has_least & has_most, has_least, has_most, self.scales == Scale.ASINH],
                [between, above, below, np.sinh(values) * self._bend()],
                values,
            )
        return np.asarray(np.clip(scores, least, most))

    def _bend(self) -> Array:
        """The size of score at which ``ASINH`` turns from a straight line into a logarithm.

        A logarithm would stretch noise that crosses 0. So this is 1 for an ordinary slope, and far
        beyond the noise for a model that is all but constant.
        """
        return np.asarray(np.fmax(self.noise, 1) ** 2)

    def _opened(self) -> tuple[Array, Array]:
        """Which scores have their lower bound, and which their upper, moved to infinity."""
        is_open = (self.scales == Scale.OPEN) & (self.least < self.centre)
        is_open &= self.centre < self.most
        return is_open & np.isfinite(self.least), is_open & np.isfinite(self.most)


def critical_value(level: float, n_clusters: float | None) -> float:
    """Student's for clusters, which are often few; so NaN for one."""
    tail = (1 + level) / 2
    return float(ndtri(tail) if n_clusters is None else stdtrit(n_clusters - 1, tail))


#: The optimism is measured as if the sample were the population, so it too is uncertain. This share
#: of it is added as a standard error: at 95%, that allows for anything from none to twice as much.
_DOUBT_OF_OPTIMISM = 0.5
#: A score on a share f of the rows varies between draws by sqrt((1 - f) / f) of its own error.
_OUT_OF_BAG_INFLATION = np.sqrt(1 / ORDINARY_DRAW[1] - 1)


@dataclass(frozen=True)
class Confidence:
    """Confidence intervals, whose width comes from the spread of the refits' scores."""

    method: str
    level: float
    draw: Array | None  # see draw_of
    n_clusters: Array | None  # see clusters_of

    def limits(self, correction: Correction, evidence: Evidence) -> tuple[Array, Array]:
        """The corrected score, less and plus its margin of error, on each score's own scale."""
        evidence, centre = _comparable(correction, evidence), correction.corrected[..., None, :]
        noise = central_spread(evidence.out_of_bag)[..., None, :]
        scaling = Scaling(evidence.scales, evidence.bounds[0], evidence.bounds[1], centre, noise)
        margin = self._margin(correction, evidence, scaling.forward)
        other = np.where(self._may_be_noise(evidence), evidence.uninformed[..., None, :], centre)
        ends = scaling.forward(centre), scaling.forward(other)
        lower, upper = np.minimum(*ends) - margin, np.maximum(*ends) + margin
        return scaling.back(lower)[..., 0, :], scaling.back(upper)[..., 0, :]

    def differences(
        self, correction: Correction, evidence: Evidence, axis: int, reference: int
    ) -> tuple[Array, Array, Array]:
        """Paired differences from the ``reference`` along the axis of candidates, and limits."""

        def paired(scores: Array) -> Array:
            return np.asarray(scores - scores.take([reference], axis))

        margin = self._margin(correction, _comparable(correction, evidence), paired)[..., 0, :]
        difference, span = paired(correction.corrected), evidence.bounds[1] - evidence.bounds[0]
        lower, upper = (np.clip(difference + step, -span, span) for step in (-margin, margin))
        return difference, lower, upper

    def _margin(
        self, correction: Correction, evidence: Evidence, transform: Callable[[Array], Array]
    ) -> Array:
        """Half the width of an interval, for the scores as ``transform`` gives them.

        The bootstrap treats all rows as the population, so a refit's score on them is its true
        score. The distance from that to its score on the resample, or out of bag, varies as a
        score's error does.
        """

        def variance(by_refit: Array) -> Array:
            is_wild = evidence.is_ratio & are_wild(by_refit, by_refit)
            return np.square(deviation(by_refit, is_wild))[..., None, :]

        on_all_rows, out_of_bag = transform(evidence.on_all_rows), transform(evidence.out_of_bag)
        multiple = self._quantile() * self._allowance()
        if self.method != "optimism":
            # A resample with many events gives high risks and leaves few events out, which counts
            # the error of O/E twice. The score on all rows takes out the refit's own part.
            varying = np.where(evidence.ignores_pairing, out_of_bag - on_all_rows, out_of_bag)
            return np.asarray(multiple * np.sqrt(variance(varying)))
        seen = variance(transform(evidence.on_resample) - on_all_rows)
        unseen = variance(out_of_bag - on_all_rows) / _OUT_OF_BAG_INFLATION**2
        sampling = np.where(np.isnan(unseen), seen, (seen + unseen) / 2)
        apparent, corrected = (
            transform(figure[..., None, :]) for figure in (evidence.apparent, correction.corrected)
        )
        doubt = _DOUBT_OF_OPTIMISM * (apparent - corrected)
        return np.asarray(multiple * np.sqrt(sampling + doubt**2))

    def _may_be_noise(self, evidence: Evidence) -> Array:
        """Where the interval of a calibration line or curve must also hold that of no information.

        The optimism correction takes the signal in the sample to be real, and so gives a slope of
        about a half to a model of pure noise. Out of bag, such slopes fall on both sides of 0.
        """
        slopes = evidence.unseen_slope
        n_negative, n_defined = (
            holds.sum(axis=-2, keepdims=True) for holds in (slopes < 0, np.isfinite(slopes))
        )
        return np.asarray((n_negative > (1 - self.level) * n_defined) & (self.method == "optimism"))

    def _quantile(self) -> float:
        return critical_value(
            self.level, None if self.n_clusters is None else self.n_clusters.min()
        )

    def _allowance(self) -> float:
        """For resamples unlike a bootstrap's, what brings their spread to that of one.

        A score on a share f of the rows varies between draws as (1 - f) / f. Optimism has no
        such rule, and gets no interval.
        """
        if self.draw is None or is_ordinary(self.draw):
            return 1.0
        left_out, usual = self.draw[..., 1].max(), ORDINARY_DRAW[1]
        if self.method == "optimism" or not 0 < left_out < 1:
            return np.nan
        return float(np.sqrt(left_out / (1 - left_out) * (1 - usual) / usual))


def _comparable(correction: Correction, evidence: Evidence) -> Evidence:
    """Rescale by spread. Rescaled by their own slopes, the refits would look too alike."""
    return evidence.in_unit(evidence.unit_by_spread, where=correction.by_median)


def draw_of(audit: xr.Dataset, counts: xr.DataArray) -> dict[str, xr.DataArray]:
    """``draw``: the mean count and the share of rows left out, unless this is a bootstrap."""
    if study_of(audit).design.is_bootstrap:
        return {}
    return {"draw": reduce_points([counts], _copies, _draw, {"draw": {"part": 2}})["draw"]}


def clusters_of(audit: xr.Dataset, counts: xr.DataArray) -> dict[str, xr.DataArray]:
    """``n_clusters`` among the rows that are selected and not masked, if clusters were drawn."""
    if not study_of(audit).design.has_clusters:
        return {}
    known = [along_points(audit["resampled_cluster"])] if "resampled_cluster" in audit else []
    counted = reduce_points(
        [counts, *known],
        _clusters_seen,
        lambda sums: {"n_clusters": len(np.unique(np.concatenate(sums["seen"])))},
        {"n_clusters": {}},
    )
    return {"n_clusters": counted["n_clusters"]}


def _clusters_seen(counts: Array, clusters: Array | None = None) -> dict[str, Any]:
    if clusters is None:  # as before format 3: a cluster's rows have the same count in every refit
        by_row = pd.DataFrame(np.fmax(counts, 0).T)
        clusters = pd.util.hash_pandas_object(by_row, index=False).to_numpy()
    return {"seen": [clusters[(counts == counts).any(axis=0)]]}


def _copies(counts: Array) -> dict[str, Any]:
    n_left_out, n_counts = np.count_nonzero(counts == 0), np.count_nonzero(counts == counts)
    return {"copies": np.array([np.nansum(counts), n_left_out]), "n_counts": n_counts}


def _draw(sums: Sums) -> dict[str, Any]:
    return {"draw": sums["copies"] / max(sums["n_counts"], 1)}
