"""Binary logistic regression, by quasi-Newton steps from the full-data fit and its Hessian."""

from collections.abc import Sequence
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from dask_stability.inputs.sample import Sample
from dask_stability.jit import inlined, vectorised
from dask_stability.kernels.base import Fitted, Kernel, last_step, require_defaults, unknown_value
from dask_stability.kernels.design import Design, has_scaler, scaler_variances
from dask_stability.kernels.features import Features
from dask_stability.kernels.products import cross_products
from dask_stability.plan import Array
from dask_stability.resampling.base import Draw, Stacked

_KNOWN = "C", "alpha", "penalty", "solver", "tol", "max_iter", "random_state", "n_jobs"
_MOST_COLUMNS = 500
_MOST_STEPS = 50
#: The last step's squared length, per coefficient, in units of its sampling variance.
_CLOSE_ENOUGH = 1e-6
#: No standardised coefficient may still move this far. Under separation, one never stops.
_LAST_MOVE = 1e-2
#: A fit that needs more than this share of ``max_iter`` might have run out, and given a warning,
#: on a similar resample or with other rounding.
SAFE_ITERATIONS = 0.75
#: With fewer of either outcome among a predictor's carriers, some resamples all but separate
#: them. Where the estimator then stops is far from the optimum, and trials may miss those.
_LEAST_CARRIERS = 10
_STRIP = 512  # rows that stay in the cache while each draw passes over them


class Solver:
    """One model on one table."""

    def __init__(self, model: Any, scales: bool, design: Design, features: Features) -> None:
        self.model, self.scales, self.design = model, scales, design
        self.strength = _strength(model)
        self.spread, self.Z, self.squares, self.every_row = features.shared(
            "logistic", self._prepare
        )
        self.y = np.asarray(design.sample.target, np.float64)

    def _prepare(self) -> tuple[Array, Array, Array, Array]:
        """Standardised columns, one to a row, after a row of ones."""
        design = self.design
        spread = design.X.std(axis=0)
        spread[spread == 0] = 1

        def standardised(X: Array) -> Array:
            return np.ascontiguousarray(np.vstack([np.ones(len(X)), (X / spread).T]))

        Z = standardised(design.X)
        points = Z if design.sample.predicts_at_training_rows else standardised(design.every_row)
        return spread, Z, Z[1:] ** 2, points

    def fit(self, draws: Sequence[Draw], at: slice | Array) -> list[Fitted | None]:
        points = self.every_row[:, at]
        if draws[0].columns is not None:
            return [None] * len(draws)
        coefs = self.coefficients(draws)
        probabilities = np.empty((len(draws), points.shape[1], 2))
        probabilities[..., 1] = risks = expit(np.vecmat(coefs, points))
        np.subtract(1, risks, out=probabilities[..., 0])
        are_solved = np.isfinite(coefs.sum(axis=1))
        fits = [Fitted(p) if ok else None for p, ok in zip(probabilities, are_solved, strict=True)]
        return Stacked(fits, probabilities)

    def coefficients(self, draws: Sequence[Draw]) -> Array:
        """Each draw's coefficients on the standardised columns; NaN declines it."""
        return self._solve(self.design.weights(draws), *self._start)

    def unit_variances(self, weights: Array) -> Array:
        """The variance, in standardised columns, of one unit of what the model is given."""
        if not self.scales:
            return np.tile(self.spread**-2.0, (len(weights), 1))
        sums = np.matvec(self.Z, weights)
        second = np.matvec(self.squares, weights) / sums[:, :1]
        return scaler_variances(second - (sums[:, 1:] / sums[:, :1]) ** 2, second)

    def _penalties(self, weights: Array) -> Array:
        """The penalty on each standardised coefficient; the intercept has none."""
        per_column = self.strength * self.unit_variances(weights)
        return np.column_stack([np.zeros(len(weights)), per_column])

    @cached_property
    def _start(self) -> tuple[Array, Array]:
        """The optimum on all rows, and its inverse Hessian."""
        given = self.design.sample.weights
        weights = np.array([np.ones(len(self.y)) if given is None else given], np.float64)
        penalty, zero = self._penalties(weights), np.zeros((1, len(self.Z)))
        coef = self._solve(weights, zero, self._inverse_hessians(weights, zero, penalty))
        return coef, self._inverse_hessians(weights, np.nan_to_num(coef), penalty)

    def _inverse_hessians(self, weights: Array, coefs: Array, penalties: Array) -> Array:
        """NaN where ill-conditioned."""
        risks = expit(np.vecmat(coefs, self.Z))
        hessians = cross_products(self.Z.T, weights * risks * (1 - risks))
        values, vectors = np.linalg.eigh(hessians + penalties[:, None] * np.eye(len(self.Z)))
        values[values[:, 0] <= 1e-10 * values[:, -1]] = np.nan
        return np.asarray((vectors / values[:, None]) @ vectors.mT)

    def _solve(self, weights: Array, coef: Array, inverse: Array) -> Array:
        """Step all draws together, each until it has converged.

        Hessians are updated by BFGS; the true one is computed if steps are slow and it would pay.
        """
        penalties, totals = self._penalties(weights), weights.sum(axis=1)
        found, left = np.full(penalties.shape, np.nan), np.arange(len(weights))
        coefs, inverses = coef.repeat(len(left), axis=0), inverse.repeat(len(left), axis=0)
        moves, before, width = np.zeros_like(coefs), np.zeros_like(coefs), len(self.Z)
        decrements, ages = np.full(len(left), np.inf), np.zeros(len(left))
        for _ in range(_MOST_STEPS):
            gradients = _gradients(self.Z, self.y, weights, left, coefs) + penalties[left] * coefs
            ages += 1
            is_slow = np.vecdot(gradients, np.matvec(inverses, gradients)) > decrements / 20
            inverses = _bfgs(inverses, moves, gradients - before)
            if (stale := is_slow & (ages > width / 8)).any():
                at, ages[stale] = left[stale], 0
                inverses[stale] = self._inverse_hessians(weights[at], coefs[stale], penalties[at])
            steps = np.matvec(inverses, gradients)
            decrements, longest = np.vecdot(gradients, steps), np.abs(steps).max(axis=1)
            moves = -steps / np.maximum(1, longest / 2)[:, None]  # a long step may never recover
            coefs, before = coefs + moves, gradients
            is_done = decrements < _CLOSE_ENOUGH * width * totals[left] / len(self.y)
            is_done &= longest < _LAST_MOVE
            is_done &= np.abs(gradients).max(axis=1) <= self.model.tol * totals[left]
            found[left[is_done]] = coefs[is_done]
            if not (goes_on := ~is_done & np.isfinite(longest)).any():
                break
            left, coefs, inverses, moves, before, decrements, ages = (
                each[goes_on] for each in (left, coefs, inverses, moves, before, decrements, ages)
            )
        return found


class LogisticKernel(Kernel):
    """``LogisticRegression`` with an L2 penalty or none, perhaps behind a scaler."""

    name, takes_bags, takes_scaler = "logistic", True, True
    solvers: tuple[str, ...] = "auto", "lbfgs", "newton-cg", "newton-cholesky"
    finds_optimum = True  # rather than stop where the estimator does
    method = Solver

    def __init__(self, estimator: Any, sample: Sample) -> None:
        super().__init__(estimator, sample)
        assert sample.classes is not None
        if len(sample.classes) != 2:
            raise self.refusal("has more than two classes")
        require_defaults(self.model, *_KNOWN)
        if self.model.solver not in self.solvers:
            raise unknown_value(self.model, "solver")
        if getattr(self.model, "penalty", None) not in (None, "l2", "deprecated"):
            raise unknown_value(self.model, "penalty")

    def admit(self, features: Features) -> None:
        super().admit(features)
        if features.n_columns > min(_MOST_COLUMNS, features.n_rows):
            raise self.refusal("is given too many columns")
        converges = self.model.solver.startswith("newton") and _strength(self.model) > 0
        if self.finds_optimum and not converges:
            design = Design.of(features, self.sample)
            if features.shared("has rare predictor", lambda: _has_rare_predictor(design)):
                raise self.refusal("is given a rare predictor")

    def follows(self, fitted: Any) -> bool:
        return bool(last_step(fitted).n_iter_.max() < SAFE_ITERATIONS * self.model.max_iter)

    def fit(
        self, features: Features, draws: Sequence[Draw], *, leverage: bool = False
    ) -> list[Fitted | None]:
        design, scales = Design.of(features, self.sample), has_scaler(self.estimator)
        solver = features.shared(self, lambda: self.method(self.model, scales, design, features))
        return solver.fit(draws, features.points)


def _has_rare_predictor(design: Design) -> bool:
    """Carriers are the rows that differ from a column's typical value, which is 0 in the design."""
    is_carrier, is_event = design.X != 0, design.sample.target == 1
    n_carriers, n_events = is_carrier.sum(axis=0), is_carrier[is_event].sum(axis=0)
    fewest = np.minimum(n_events, n_carriers - n_events)
    return bool((fewest[n_carriers > 0] < _LEAST_CARRIERS).any())


def _bfgs(inverses: Array, moves: Array, changes: Array) -> Array:
    """Update inverse Hessians, but for those whose move shows no curvature."""
    curvatures, mapped = np.vecdot(moves, changes)[:, None], np.matvec(inverses, changes)
    curvatures[~(curvatures > 0)] = np.inf
    half = (
        (1 + np.vecdot(changes, mapped)[:, None] / curvatures) / 2 * moves - mapped
    ) / curvatures
    update = half[:, :, None] * moves[:, None]
    return np.asarray(inverses + update + update.mT)


@inlined
def _risk(score: float) -> float:
    """The logistic function to within 1e-14, as arithmetic: a call to ``exp`` prevents SIMD."""
    small, power = -min(max(score, -40.0), 40.0) / 128, 1.0  # beyond 40, a risk rounds to 0 or 1
    for term in range(9, 0, -1):
        power = 1 + power * small * (1 / term)
    for _ in range(7):
        power *= power
    return 1 / (1 + power)


@vectorised
def _gradients(Z: Array, y: Array, weights: Array, chosen: Array, coefs: Array) -> Array:
    """The gradient of the summed loss at each row of ``coefs``, under the chosen weights."""
    out, work = np.zeros(coefs.shape), np.empty(_STRIP)
    for start in range(0, len(y), _STRIP):
        first, size = np.uint64(start), np.uint64(min(_STRIP, len(y) - start))
        for i in range(len(chosen)):
            for r in range(size):
                work[r] = 0.0
            for j in range(len(Z)):
                coef = coefs[i, j]
                for r in range(size):
                    work[r] += coef * Z[j, first + r]
            draw = chosen[i]
            for r in range(size):
                work[r] = weights[draw, first + r] * (_risk(work[r]) - y[first + r])
            for j in range(len(Z)):
                total = 0.0
                for r in range(size):
                    total += work[r] * Z[j, first + r]
                out[i, j] += total
    return out


def _strength(model: Any) -> float:
    """The weight of half the squared norm beside the summed loss, in either spelling."""
    if getattr(model, "penalty", "l2") is None:
        return 0.0
    C = getattr(model, "C", None)
    return 1 / float(C) if isinstance(C, Real) else float(model.alpha)


def expit(scores: Array) -> Array:
    """The logistic function, in place. Unlike SciPy's, it uses SIMD."""
    with np.errstate(over="ignore"):
        np.exp(np.negative(scores, out=scores), out=scores)
    scores += 1
    return np.reciprocal(scores, out=scores)
