"""From a table to each draw's weighted cross-products, and from those to a linear model.

In a matrix of cross-products, the last two columns are y and a column of ones.
"""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from dask_stability.kernels.descent import descend
from dask_stability.kernels.features import Column, Features
from dask_stability.kernels.linear import cholesky
from dask_stability.kernels.preparation.steps import is_variance_lost, scaler_variances
from dask_stability.kernels.products import MOST_NARROW_COLUMNS, cross_products, rows_of
from dask_stability.study.plan import Array
from dask_stability.study.resampling.base import Draw, stacked
from dask_stability.study.sample import Sample

_CACHE_BYTES = 64 * 2**20  # of recent draws' cross-products, which a grid's next cell may want
_ENTRY_BYTES = 300  # what Python spends on a key, an array and their place in the cache
_N_FOR_TYPICAL = 250  # rows, evenly spaced
#: ``LinearRegression`` drops the directions whose eigenvalues are below 1e-12 of the largest.
#: Between these two shares, cross-products are too rough to tell that, or to solve.
_SURELY_DROPPED, LEAST_EIGENVALUE = 1e-13, 1e-9
#: Times the trace and the width. With less, scikit-learn's ridge may warn of ill-conditioning.
_LEAST_PENALTY = 1e-15


class DesignMatrix:
    """Columns shifted by a typical value, so that no draw's moments lose digits to an outlier.

    ``table`` holds the training rows' columns, then y, then a column of ones. ``X`` and ``y`` are
    parts of it, and ``every_row`` is ``X`` followed by any other points.
    """

    def __init__(self, features: Features, sample: Sample) -> None:
        assert sample.target is not None
        self.sample, columns, n_rows = sample, features.columns, sample.n_rows
        outcome = sample.shared(
            "y as a column", lambda: Column(np.asarray(sample.target, np.float64))
        )
        self.shift = np.array([_typical(column, n_rows) for column in (*columns, outcome)])
        is_narrow = len(columns) + 2 <= MOST_NARROW_COLUMNS
        self._all = np.empty((len(columns[0]), len(columns) + 2), order="F" if is_narrow else "C")
        self.every_row, self.table = self._all[:, :-2], self._all[:n_rows]
        if is_narrow:
            for column, shift, out in zip(columns, self.shift[:-1], self.every_row.T, strict=True):
                np.subtract(column.values, shift, out=out)
        else:
            np.subtract(features.matrix, self.shift[:-1], out=self.every_row)
        self.X, self.y = self.table[:, :-2], self.table[:, -2]
        np.subtract(outcome.values, self.shift[-1], out=self.y)
        self._all[n_rows:, -2], self._all[:, -1] = 0.0, 1.0
        if is_narrow:  # for ``cross_products``; it is a copy only if there are other points
            self.table = np.asfortranarray(self.table)
        self._recent: OrderedDict[Any, Array] = OrderedDict()
        self._lock = threading.Lock()

    @classmethod
    def of(cls, features: Features, sample: Sample) -> "DesignMatrix":
        return features.shared("design", lambda: cls(features, sample))

    def weights(self, draws: Sequence[Draw]) -> Array:
        """Each row's weight in each draw."""
        return self.weighted(stacked(draws, "counts"))

    def weighted(self, counts: Array) -> Array:
        weights = self.sample.weights
        return counts.astype(np.float64) if weights is None else counts * weights

    def predict(self, lines: Array, points: slice | Array) -> Array:
        """Apply `Equations.lines`. Each has its own product, so no other affects its rounding."""
        lines = lines.copy()
        lines[..., -1] += self.shift[-1]
        if isinstance(points, slice):
            return np.matvec(self._all[points], lines)
        return np.matvec(rows_of(self.table, points), lines)

    @cached_property
    def row_products(self) -> Array:
        """The inner products of the rows, for fits with fewer rows than columns."""
        return np.asarray(self.X @ self.X.T)

    def products(self, draws: Sequence[Draw], weights: Array) -> Array:
        """Each draw's weighted cross-products, cached so that a grid's cells share them."""
        with self._lock:
            known = [self._recent.get(draw.key) for draw in draws]
        if all(one is not None for one in known):
            return np.array(known)
        if draws[0].columns is None:
            products = cross_products(self.table, weights)
        else:
            tables = (self.table[:, np.r_[draw.columns, -2, -1]] for draw in draws)
            products = np.concatenate(list(map(cross_products, tables, weights[:, None])))
        with self._lock:
            self._recent.update(zip((draw.key for draw in draws), products, strict=True))
            while len(self._recent) * (products[0].nbytes + _ENTRY_BYTES) > _CACHE_BYTES:
                self._recent.popitem(last=False)
        return products


def _typical(column: Column, n_rows: int) -> float:
    """About the median of the training rows. A column that draws share works it out once."""

    def middle() -> float:
        some = column.values[: n_rows : n_rows // _N_FOR_TYPICAL + 1]
        return float(np.partition(some, len(some) // 2)[len(some) // 2])

    return column.shared("design shift", middle)


class Equations:
    """The normal equations of a stack of fits: their cross-products, centred and scaled.

    ``shift`` is what the design took from each column and from y. If there is a scaler, it is
    fitted to the cross-products ``scaled_by``: one matrix for each fit, or one for all.
    """

    def __init__(
        self, products: Array, shift: Array, *, scaled_by: Array | None, fit_intercept: bool
    ) -> None:
        self.scales = np.ones((len(products), products.shape[1] - 1))
        zeros = -shift * self.scales  # of the columns that the model is given
        if scaled_by is not None:
            means, squares = _moments(scaled_by)
            n_rows = scaled_by[:, -1, -1:]
            variances = scaler_variances(means, squares, shift=shift[..., :-1], n_rows=n_rows)
            zeros[:, :-1], self.scales[:, :-1] = means, variances**-0.5
        self.totals, sums = products[:, -1, -1], products[:, -1, :-1]
        means = sums / self.totals[:, None]
        self.scatters = products[:, :-1, :-1] - sums[:, :, None] * means[:, None]
        self.is_variance_lost = is_variance_lost(*_moments(products)).any(axis=1)  # for each fit
        self.origins = means  # through which each fit passes
        if not fit_intercept:
            self.origins = zeros
            offsets = means - self.origins
            self.scatters += (self.totals[:, None] * offsets)[:, :, None] * offsets[:, None]
        if (self.scales != 1).any():
            self.scatters *= self.scales[:, :, None] * self.scales[:, None]

    def lines(self, coefs: Array) -> Array:
        """Each fit's rows of coefficients, as multipliers of the design's columns, y and 1.

        The last is NaN for a fit that is not to be trusted.
        """
        lines = np.zeros((*coefs.shape[:2], coefs.shape[2] + 2))
        slopes = np.multiply(coefs, self.scales[:, None, :-1], out=lines[..., :-2])
        lines[..., -1] = self.origins[:, -1:] - (slopes * self.origins[:, None, :-1]).sum(axis=-1)
        lines[self.is_variance_lost, :, -1] = np.nan
        return lines

    def elastic_net(self, model: Any, alphas: Array, l1_ratio: float) -> Array:
        """A row of coefficients for each penalty, stopping as ``model`` would; NaN if it warns."""
        penalties = self.totals[:, None] * alphas
        return descend(
            self.scatters, penalties, l1_ratio=l1_ratio, tol=model.tol, max_iter=model.max_iter
        )

    def ridge(self, alpha: float) -> tuple[Array, Array]:
        """The Cholesky factors, and a row of coefficients each, which is NaN if in doubt."""
        return cholesky.solve(self.scatters[:, :-1, :-1], alpha, self.scatters[:, -1:, :-1])

    def ridge_in_any_units(self, alpha: float) -> Array:
        """The coefficients, also where a matrix is ill-conditioned only by its columns' units."""
        coefs = self.ridge(alpha)[1]
        for i in np.flatnonzero(np.isnan(coefs[:, 0, 0])):
            gram, with_y = self.scatters[i, :-1, :-1], self.scatters[i, -1, :-1]
            if alpha > _LEAST_PENALTY * len(gram) * gram.trace():
                units = (gram.diagonal() + alpha) ** -0.5
                even = gram * units * units[:, None]
                solved = cholesky.solve(even[None], alpha * units**2, (with_y * units)[None, None])
                coefs[i] = solved[1][0] * units
        return coefs

    def least_squares(self) -> Array:
        """The coefficients; those of least norm where columns are collinear, like one-hot ones."""
        coefs = self.ridge(0.0)[1]
        for i in np.flatnonzero(np.isnan(coefs[:, 0, 0])):
            values, vectors = np.linalg.eigh(self.scatters[i, :-1, :-1])
            is_kept = values > LEAST_EIGENVALUE * values[-1]
            # Centring cancels digits, so a dropped value is judged beside what went into it.
            offsets = self.origins[i, :-1] * self.scales[i, :-1]
            noise = np.finfo(float).eps * self.totals[i] * (offsets @ offsets)
            if np.all(np.abs(values[~is_kept]) + noise < _SURELY_DROPPED * values[-1]):
                kept = vectors[:, is_kept]
                coefs[i] = kept @ (self.scatters[i, -1, :-1] @ kept / values[is_kept])
                coefs[i] *= self.scatters[i].diagonal()[:-1] != 0  # a constant gets none at all
        return coefs


def _moments(products: Array) -> tuple[Array, Array]:
    """Each column's mean and mean square."""
    totals = products[:, -1, -1:]
    return products[:, -1, :-2] / totals, products.diagonal(axis1=1, axis2=2)[:, :-2] / totals
