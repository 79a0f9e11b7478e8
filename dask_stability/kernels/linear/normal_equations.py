"""From stacks of weighted cross-products to linear models. The last two columns are y and 1."""

from typing import Any, NamedTuple, Self

import numpy as np

from dask_stability.kernels.linear import cholesky
from dask_stability.kernels.linear.descent import descend
from dask_stability.kernels.variances import is_blurred, scaler_variances
from dask_stability.study.plan import Array

#: ``LinearRegression`` drops the directions whose eigenvalues are below 1e-12 of the largest.
#: Between these two shares, cross-products are too rough to tell that, or to solve.
_SURELY_DROPPED, LEAST_EIGENVALUE = 1e-13, 1e-9
#: Per column, of the trace. With less, scikit-learn's ridge may warn of an ill-conditioned matrix.
_LEAST_PENALTY = 1e-15


class Frame(NamedTuple):
    """How a model sees the design's columns and y: for each fit, their zero and their scale."""

    zeros: Array
    scales: Array

    @classmethod
    def of(cls, products: Array, shift: Array, *, has_scaler: bool) -> Self:
        """``shift`` is what the design took from each column and from y."""
        scales = np.ones((len(products), products.shape[1] - 1))
        zeros = -shift * scales
        if has_scaler:
            totals = products[:, -1, -1:]
            zeros[:, :-1] = means = products[:, -1, :-2] / totals
            squares = products.diagonal(axis1=1, axis2=2)[:, :-2] / totals
            variances = scaler_variances(means, squares, shift=shift[..., :-1], n_rows=totals)
            scales[:, :-1] = variances**-0.5
        return cls(zeros, scales)


class Equations:
    """Cross-products as a model sees them. One frame may serve all, as for a draw's folds."""

    def __init__(self, products: Array, frame: Frame, *, fit_intercept: bool) -> None:
        self.totals, self.scales, sums = products[:, -1, -1], frame.scales, products[:, -1, :-1]
        means = sums / self.totals[:, None]
        self.scatters = products[:, :-1, :-1] - sums[:, :, None] * means[:, None]
        squares = products.diagonal(axis1=1, axis2=2)[:, :-2] / self.totals[:, None]
        self.is_blurred = is_blurred(means[:, :-1], squares).any(axis=1)  # for each fit
        self.origins = means  # through which each fit passes
        if not fit_intercept:
            self.origins = np.broadcast_to(frame.zeros, means.shape)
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
        lines[self.is_blurred, :, -1] = np.nan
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
        """The coefficients, and the shortest where columns are collinear, as one-hot ones are."""
        coefs = self.ridge(0.0)[1]
        for i in np.flatnonzero(np.isnan(coefs[:, 0, 0])):
            values, vectors = np.linalg.eigh(self.scatters[i, :-1, :-1])
            is_kept = values > LEAST_EIGENVALUE * values[-1]
            # Centring cancels digits, so a dropped value is judged beside what went into it.
            offsets = self.origins[i, :-1] * self.scales[i % len(self.scales), :-1]
            noise = np.finfo(float).eps * self.totals[i] * (offsets @ offsets)
            if np.all(np.abs(values[~is_kept]) + noise < _SURELY_DROPPED * values[-1]):
                kept = vectors[:, is_kept]
                coefs[i] = kept @ (self.scatters[i, -1, :-1] @ kept / values[is_kept])
                coefs[i] *= self.scatters[i].diagonal()[:-1] != 0  # a constant gets none at all
        return coefs
