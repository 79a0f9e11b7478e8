"""Binary logistic regression by the estimator's own algorithm, run on a draw's counts."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize

from dask_stability.kernels.logistic import SAFE_ITERATIONS, LogisticKernel, Solver, expit
from dask_stability.plan import Array
from dask_stability.resampling.base import Draw

#: What ``LogisticRegression`` asks of SciPy, beside ``tol`` and ``max_iter``.
_OPTIONS = {"maxls": 50, "ftol": 64 * np.finfo(float).eps}


class _Lbfgs(Solver):
    """L-BFGS-B from zero, on the mean loss and in the estimator's units, to stop where it does."""

    def coefficients(self, draws: Sequence[Draw]) -> Array:
        return np.array([self._minimise(weights) for weights in self.design.weights(draws)])

    def _minimise(self, weights: Array) -> Array:
        rows, total = np.flatnonzero(weights), weights.sum()
        Z, y, shares = self.Z.take(rows, axis=1), self.y[rows], weights[rows] / total
        if y.all() or not y.any():
            return np.full(len(Z), np.nan)
        # The estimator sees (Z - origin) * scale; ``to_ours`` turns its coefficients into Z's.
        origin, scale = -self.design.shift[:-1] / self.spread, self.spread
        if self.scales:
            origin = Z[1:] @ shares
            scale = self.unit_variances(weights[None])[0] ** -0.5
        to_ours = np.diag(np.append(1.0, scale))
        to_ours[0, 1:] = -origin * scale
        penalty = np.append(0.0, np.full(len(scale), self.strength / total))

        def loss_and_gradient(coef: Array) -> tuple[float, Array]:
            scores = to_ours @ coef @ Z
            losses = np.log1p(np.exp(-np.abs(scores))) + (np.maximum(scores, 0) - y * scores)
            gradient = Z @ (shares * (expit(scores) - y)) @ to_ours + penalty * coef
            return shares @ losses + penalty @ coef**2 / 2, gradient

        limits = {"gtol": self.model.tol, "maxiter": int(SAFE_ITERATIONS * self.model.max_iter)}
        found = minimize(
            loss_and_gradient,
            np.zeros(len(Z)),
            method="L-BFGS-B",
            jac=True,
            options=_OPTIONS | limits,
        )
        return np.asarray(to_ours @ found.x) if found.success else np.full(len(Z), np.nan)


class LbfgsKernel(LogisticKernel):
    name, solvers, method = "logistic-lbfgs", ("auto", "lbfgs"), _Lbfgs
    finds_optimum = False
    typical_gain, holds_gil = 4.0, True  # SciPy calls back into Python at every step
