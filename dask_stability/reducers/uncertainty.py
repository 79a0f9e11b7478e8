"""Confidence intervals for corrected scores and their differences, with no further fit."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from scipy.special import ndtri, stdtrit

from dask_stability.plan import Array
from dask_stability.reducers.bands import Sums, reduce_points
from dask_stability.reducers.corrections import ORDINARY_DRAW, Evidence, is_ordinary, over_refits
from dask_stability.resampling import SCHEMES

#: Harrell's weight for a refit's score on all rows, which he found by simulation.
_WEIGHT_OF_ALL_ROWS = 1.25
#: A score on a share f of the rows varies between draws by sqrt((1 - f) / f) of its own error.
_OUT_OF_BAG_INFLATION = np.sqrt(1 / ORDINARY_DRAW[1] - 1)
_MARK_BITS = 30  # so that a sum of marks over millions of refits is exact in a float


@dataclass(frozen=True)
class Confidence:
    """How far the refits' scores spread gives the width of an interval."""

    method: str
    level: float
    draw: Array | None  # see draw_of
    n_clusters: Array | None  # see clusters_of

    def limits(self, corrected: Array, evidence: Evidence) -> tuple[Array, Array]:
        """Harrell's spread is that of a flattered score, which for an AUC is too small.

        So it is never taken to be less than the sampling error that the out-of-bag scores show.
        """
        sampling_error = over_refits(evidence.out_of_bag)[1] / _OUT_OF_BAG_INFLATION
        least, most = evidence.bounds
        return self._around(corrected, self._varying(evidence), least, most, sampling_error)

    def differences(
        self, corrected: Array, evidence: Evidence, axis: int, reference: int
    ) -> tuple[Array, Array, Array]:
        """From the reference along the axis of candidates, which share their resamples."""
        difference, paired = (
            scores - scores.take([reference], axis)
            for scores in (corrected, self._varying(evidence))
        )
        span = evidence.bounds[1] - evidence.bounds[0]
        return difference, *self._around(difference, paired, -span, span)

    def _varying(self, evidence: Evidence) -> Array:
        """By refit, a quantity that varies about as the error of the corrected score does."""
        if self.method == "optimism":
            return evidence.on_resample - _WEIGHT_OF_ALL_ROWS * evidence.on_all_rows
        return evidence.out_of_bag

    def _around(
        self, centre: Array, varying: Array, least: Array, most: Array, least_spread: Any = 0.0
    ) -> tuple[Array, Array]:
        mean, spread, _ = over_refits(varying)
        below = above = spread
        if self.method == "optimism":  # a large optimism means a low score, so the sides cross
            gaps = varying - mean[..., None, :]
            below, above = (
                np.where(np.isnan(spread), np.nan, np.fmax(_root_mean_square(side), least_spread))
                for side in (gaps, -gaps)
            )
        reach = self._quantile() * self._allowance()
        lower, upper = centre - reach * below, centre + reach * above
        return np.clip(lower, least, most), np.clip(upper, least, most)

    def _quantile(self) -> float:
        """Student's for clusters, which are often few; so NaN for one."""
        tail = (1 + self.level) / 2
        if self.n_clusters is None:
            return float(ndtri(tail))
        return float(stdtrit(self.n_clusters.min() - 1, tail))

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


def _root_mean_square(gaps: Array) -> Array:
    """Over the refits whose gap is positive."""
    is_positive = np.isfinite(gaps) & (gaps > 0)
    total = np.square(np.where(is_positive, gaps, 0)).sum(axis=-2)
    return np.asarray(np.sqrt(total / np.maximum(is_positive.sum(axis=-2), 1)))


def draw_of(audit: xr.Dataset, counts: xr.DataArray) -> dict[str, xr.DataArray]:
    """``draw``, as `is_ordinary` takes it, if the resamples are the caller's own."""
    if SCHEMES[audit.attrs.get("resampling", "given")].is_bootstrap:
        return {}
    return {"draw": reduce_points([counts], _copies, _draw, {"draw": {"part": 2}})["draw"]}


def clusters_of(audit: xr.Dataset, counts: xr.DataArray) -> dict[str, xr.DataArray]:
    """``n_clusters`` among the selected rows, if there are clusters. Only the counts show them."""
    if not SCHEMES[audit.attrs.get("resampling", "given")].has_clusters:
        return {}
    counted = reduce_points([counts], _marks, _distinct, {"n_clusters": {}})
    return {"n_clusters": counted["n_clusters"]}


def _copies(counts: Array) -> dict[str, Any]:
    n_left_out, n_counts = np.count_nonzero(counts == 0), np.count_nonzero(counts == counts)
    return {"copies": np.array([np.nansum(counts), n_left_out]), "n_counts": n_counts}


def _draw(sums: Sums) -> dict[str, Any]:
    return {"draw": sums["copies"] / max(sums["n_counts"], 1)}


def _marks(counts: Array) -> dict[str, Any]:
    """The rows of a cluster have the same count in every refit, and so get the same mark."""
    of_refits = np.random.default_rng(0).integers(2**_MARK_BITS, size=len(counts))
    marks = np.einsum("b,bi->i", of_refits, np.fmax(counts, 0))
    return {"marks": [np.unique(marks[(counts == counts).any(axis=0)])]}


def _distinct(sums: Sums) -> dict[str, Any]:
    return {"n_clusters": len(np.unique(np.concatenate(sums["marks"])))}
