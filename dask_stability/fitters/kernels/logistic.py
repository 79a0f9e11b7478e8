"""Binary logistic regression, by quasi-Newton steps from the full-data fit and its Hessian."""

from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any, Self

import numpy as np
from sklearn.pipeline import Pipeline

from dask_stability.fitters.kernels.base import Draw, Fitted, Kernel, only_sets
from dask_stability.fitters.kernels.design import Design, scaler_variances
from dask_stability.fitters.sample import Sample
from dask_stability.plan import Array

_KNOWN = "C", "alpha", "penalty", "solver", "tol", "max_iter", "random_state", "n_jobs"
_SOLVERS = "auto", "lbfgs", "newton-cg", "newton-cholesky"
_MOST_COLUMNS = 500
_MOST_STEPS = 50
#: The last step's squared length, per coefficient, in units of its sampling variance.
_CLOSE_ENOUGH = 1e-6
#: No standardised coefficient may still move this far. Under separation, one never stops.
_LAST_MOVE = 1e-2


@dataclass(frozen=True)
class _Optimum:
    coef: Array
    inverse_hessian: Array
    residual: Array


class LogisticKernel(Kernel):
    """``LogisticRegression`` with an L2 penalty or none, perhaps behind a scaler."""

    name, is_solver = "logistic", True

    def __init__(self, model: Any, scales: bool, design: Design) -> None:
        self.design, self.scales, self.tol = design, scales, model.tol
        self.strength = _strength(model)
        sample = design.sample
        self.spread, self.Z, self.squares, self.points = sample.shared("logistic", self._prepare)
        self.y = np.asarray(sample.target, np.float64)

    def _prepare(self) -> tuple[Array, Array, Array, Array]:
        """Standardised columns, one to a row, after a row of ones."""
        design = self.design
        spread = design.X.std(axis=0)
        spread[spread == 0] = 1

        def standardised(X: Array) -> Array:
            return np.ascontiguousarray(np.vstack([np.ones(len(X)), (X / spread).T]))

        Z = standardised(design.X)
        points = Z if design.sample.predicts_at_training_rows else standardised(design.points)
        return spread, Z, Z[1:] ** 2, points

    @classmethod
    def build(cls, model: Any, scaler: Any, sample: Sample) -> Self | None:
        assert sample.classes is not None
        if (
            len(sample.classes) != 2
            or not only_sets(model, *_KNOWN)
            or model.solver not in _SOLVERS
        ):
            return None
        if getattr(model, "penalty", None) not in (None, "l2", "deprecated"):
            return None
        if sample.X.shape[1] > min(_MOST_COLUMNS, sample.n_rows):
            return None
        design = Design.of(sample, scaler)
        return None if design is None else cls(model, scaler is not None, design)

    def follows(self, model: Any) -> bool:
        """A fit that ran out of iterations is not the optimum that this kernel finds."""
        last = model[-1] if isinstance(model, Pipeline) else model
        return bool(last.n_iter_.max() < last.max_iter)

    @cached_property
    def _full(self) -> _Optimum | None:
        n_rows = len(self.y)
        everyone = Draw(np.arange(n_rows), np.ones(n_rows), None, key=None)
        weights = self.design.weights(everyone)
        coef = self._solve(weights, None)
        if coef is None:
            return None
        risk = _expit(coef @ self.Z)
        inverse = self._inverse_hessian(weights, risk, self._penalty(weights))
        return None if inverse is None else _Optimum(coef, inverse, risk - self.y)

    def fit(self, draw: Draw, leverage: bool = False) -> Fitted | None:
        if draw.columns is not None or self._full is None:
            return None
        coef = self._solve(self.design.weights(draw), self._full)
        if coef is None:
            return None
        probabilities = np.empty((self.points.shape[1], 2))
        probabilities[:, 1] = risk = _expit(coef @ self.points)
        np.subtract(1, risk, out=probabilities[:, 0])
        return Fitted(probabilities)

    def _penalty(self, weights: Array) -> Array:
        """The penalty on each standardised coefficient; the intercept has none."""
        per_column = self.spread**-2.0
        if self.scales and self.strength:
            second = self.squares @ weights / weights.sum()
            variances = second - (self.Z[1:] @ weights / weights.sum()) ** 2
            per_column = scaler_variances(variances, second)
        return np.append(0.0, self.strength * per_column)

    def _inverse_hessian(self, weights: Array, risk: Array, penalty: Array) -> Array | None:
        scaled = self.Z * np.sqrt(weights * risk * (1 - risk))
        values, vectors = np.linalg.eigh(scaled @ scaled.T + np.diag(penalty))
        return (vectors / values) @ vectors.T if values[0] > 1e-10 * values[-1] else None

    def _solve(self, weights: Array, start: _Optimum | None) -> Array | None:
        """Update the Hessian by BFGS; compute the true one if steps are slow and it would pay."""
        penalty, tolerance = self._penalty(weights), self.tol * weights.sum()
        coef = np.zeros(len(self.Z)) if start is None else start.coef
        residual = 0.5 - self.y if start is None else start.residual
        inverse = None if start is None else start.inverse_hessian
        previous, age, last = np.inf, 0, None
        for _ in range(_MOST_STEPS):
            gradient = self.Z @ (weights * residual) + penalty * coef
            age += 1
            if inverse is None or (
                age > len(coef) / 8 and gradient @ inverse @ gradient > previous / 20
            ):
                inverse, age = self._inverse_hessian(weights, residual + self.y, penalty), 0
                if inverse is None:
                    return None
            elif last is not None:
                inverse = _bfgs(inverse, coef - last[0], gradient - last[1])
            step, last = inverse @ gradient, (coef, gradient)
            previous, move = float(gradient @ step), np.abs(step).max()
            coef = coef - step / max(1.0, move / 2)  # a long step may overshoot for good
            is_close = previous < _CLOSE_ENOUGH * len(coef) * weights.mean() and move < _LAST_MOVE
            if is_close and np.abs(gradient).max() <= tolerance:
                return np.asarray(coef)
            residual = _expit(coef @ self.Z)
            residual -= self.y
        return None


def _bfgs(inverse: Array, moved: Array, change: Array) -> Array:
    curvature, mapped = moved @ change, inverse @ change
    if not curvature > 0:
        return inverse
    half = ((1 + change @ mapped / curvature) / 2 * moved - mapped) / curvature
    return inverse + np.array([half, moved]).T @ np.array([moved, half])


def _strength(model: Any) -> float:
    """The weight of half the squared norm beside the summed loss, in either spelling."""
    if getattr(model, "penalty", "l2") is None:
        return 0.0
    C = getattr(model, "C", None)
    return 1 / float(C) if isinstance(C, Real) else float(model.alpha)


def _expit(scores: Array) -> Array:
    """The logistic function, in place. Unlike SciPy's, it uses SIMD."""
    with np.errstate(over="ignore"):
        np.exp(np.negative(scores, out=scores), out=scores)
    scores += 1
    return np.reciprocal(scores, out=scores)
