"""Binary logistic regression to its optimum, by quasi-Newton steps from the full-data fit.

It serves where `SolverKernel` does not, as for "newton-cg", if the estimator stops close enough to
the optimum. Stores of released versions name it as their engine, and resume with it.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from dask_stability.jit import vectorised
from dask_stability.jit.arithmetic import logistic
from dask_stability.kernels.base import Fitted, Kernel, last_step, require_defaults, unknown_value
from dask_stability.kernels.features import Features, UsersFeatures
from dask_stability.kernels.logistic.loss import add_dots, add_scores
from dask_stability.kernels.logistic.solvers import SAFE_ITERATIONS, limits_of, penalty_of
from dask_stability.kernels.preparation.steps import is_variance_lost, scaler_variances
from dask_stability.kernels.products import cross_products
from dask_stability.study.plan import Array
from dask_stability.study.resampling.base import Draw, Stacked, stacked
from dask_stability.study.sample import Sample

_KNOWN = "C", "alpha", "penalty", "solver", "tol", "max_iter", "random_state", "n_jobs"
_SOLVERS = "auto", "lbfgs", "newton-cg", "newton-cholesky"
_MOST_COLUMNS = 500  # each draw holds an inverse Hessian, and updates it at every step
_MOST_STEPS = 50  # far more than a draw needs, unless it has no optimum
_LEAST_EIGENVALUE = 1e-10  # of the largest; with less, an inverse Hessian is mostly rounding
#: The true Hessian is computed if a step shrinks the decrement by less than the first factor, and
#: it has been a step for every so many columns since the last, which is about what one costs.
_FAST_SHRINKAGE, _COLUMNS_PER_STEP = 20, 8
#: The last step's squared length, per coefficient, in units of its sampling variance.
_CLOSE_ENOUGH = 1e-6
#: No standardised coefficient may still move this far. Under separation, one never stops.
_LAST_MOVE = 1e-2
#: With fewer of either outcome among a predictor's carriers, some resamples all but separate
#: them. Where the estimator then stops is far from the optimum, and trials may miss those.
_LEAST_CARRIERS = 10
_STRIP = 512  # rows that stay in the cache while each draw passes over them


class _Standardised:
    """A table with a column to a row, after a row of ones.

    Each column is less its typical value, so that few draws' moments lose digits to an outlier.
    """

    def __init__(self, features: Features) -> None:
        self.every_row = table = np.ones((1 + features.n_columns, len(features.matrix)))
        typical = _typical_values(features)
        np.subtract(features.matrix.T, typical[:, None], out=table[1:])
        self.spreads = table[1:, : features.n_rows].std(axis=1)
        self.spreads[self.spreads == 0] = 1
        table[1:] /= self.spreads[:, None]
        self.shifts = typical / self.spreads
        self.training = np.ascontiguousarray(table[:, : features.n_rows])
        self.squares = self.training[1:] ** 2


class _Optimiser:
    """Fits one model to many draws of one table at once."""

    def __init__(self, model: Any, sample: Sample, features: Features, *, has_scaler: bool) -> None:
        self.model, self.has_scaler, self.given = model, has_scaler, sample.weights
        self.strength, self.y = penalty_of(model).strength, np.asarray(sample.target, np.float64)
        self.table = features.shared("logistic", lambda: _Standardised(features))
        self.Z = self.table.training

    def fit(self, draws: Sequence[Draw], at: slice | Array) -> list[Fitted | None]:
        points = self.table.every_row[:, at]
        if draws[0].columns is not None:
            return [None] * len(draws)
        weights = stacked(draws, "counts").astype(np.float64)
        coefs = self._solve(weights if self.given is None else weights * self.given, *self._start)
        probabilities = np.empty((len(draws), points.shape[1], 2))
        probabilities[..., 1] = risks = _expit(np.vecmat(coefs, points))
        np.subtract(1, risks, out=probabilities[..., 0])
        are_solved = np.isfinite(coefs.sum(axis=1))
        fits = [Fitted(p) if ok else None for p, ok in zip(probabilities, are_solved, strict=True)]
        return Stacked(fits, probabilities)

    def _penalties(self, weights: Array) -> Array:
        """The penalty on each standardised coefficient, or NaN if rounding hides a variance."""
        if self.has_scaler:
            sums = np.matvec(self.Z, weights)
            totals = sums[:, :1]
            means, squares = sums[:, 1:] / totals, np.matvec(self.table.squares, weights) / totals
            variances = scaler_variances(means, squares, shift=self.table.shifts, n_rows=totals)
            squared_units = np.where(is_variance_lost(means, squares), np.nan, variances)
        else:  # the model is given the user's own units
            squared_units = np.tile(self.table.spreads**-2.0, (len(weights), 1))
        of_intercept = np.zeros(len(weights))
        return np.column_stack([of_intercept, self.strength * squared_units])

    @cached_property
    def _start(self) -> tuple[Array, Array]:
        """The optimum on all rows, and its inverse Hessian."""
        weights = np.array([np.ones(len(self.y)) if self.given is None else self.given], np.float64)
        penalty, zero = self._penalties(weights), np.zeros((1, len(self.Z)))
        coef = self._solve(weights, zero, self._inverse_hessians(weights, zero, penalty))
        return coef, self._inverse_hessians(weights, np.nan_to_num(coef), penalty)

    def _inverse_hessians(self, weights: Array, coefs: Array, penalties: Array) -> Array:
        """One for each row of ``weights``; NaN where it is ill-conditioned."""
        risks = _expit(np.vecmat(coefs, self.Z))
        hessians = cross_products(self.Z.T, weights * risks * (1 - risks))
        values, vectors = np.linalg.eigh(hessians + penalties[:, None] * np.eye(len(self.Z)))
        values[values[:, 0] <= _LEAST_EIGENVALUE * values[:, -1]] = np.nan
        return np.asarray((vectors / values[:, None]) @ vectors.mT)

    def _solve(self, weights: Array, coef: Array, inverse: Array) -> Array:
        """Step all draws together, each until it has converged.

        Hessians are updated by BFGS; the true one is computed if steps are slow and it would pay.
        """
        penalties, totals = self._penalties(weights), weights.sum(axis=1)
        found = np.full(penalties.shape, np.nan)
        left = np.flatnonzero(np.isfinite(penalties).all(axis=1))  # the draws still being solved
        coefs, inverses = coef.repeat(len(left), axis=0), inverse.repeat(len(left), axis=0)
        moves, before, width = np.zeros_like(coefs), np.zeros_like(coefs), len(self.Z)
        decrements, ages = np.full(len(left), np.inf), np.zeros(len(left))
        for _ in range(_MOST_STEPS):
            gradients = _gradients(self.Z, self.y, weights, left, coefs) + penalties[left] * coefs
            ages += 1
            is_slow = (
                np.vecdot(gradients, np.matvec(inverses, gradients)) > decrements / _FAST_SHRINKAGE
            )
            inverses = _bfgs(inverses, moves, gradients - before)
            if (stale := is_slow & (ages > width / _COLUMNS_PER_STEP)).any():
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


class OptimumKernel(Kernel):
    """``LogisticRegression`` with an L2 penalty or none, perhaps behind a scaler."""

    name, takes_bags, takes_scaler = "logistic", True, True

    def __init__(self, estimator: Any, sample: Sample) -> None:
        super().__init__(estimator, sample)
        assert sample.classes is not None
        if len(sample.classes) != 2:
            raise self.refusal("has more than two classes")
        require_defaults(self.model, *_KNOWN)
        if self.model.solver not in _SOLVERS:
            raise unknown_value(self.model, "solver")
        if getattr(self.model, "penalty", None) not in (None, "l2", "deprecated"):
            raise unknown_value(self.model, "penalty")
        self.strength = penalty_of(self.model).strength
        _, self.max_iter = limits_of(self.model)

    def admit(self, features: Features) -> None:
        super().admit(features)
        if features.n_columns > min(_MOST_COLUMNS, features.n_rows):
            raise self.refusal("is given too many columns")
        if not isinstance(features, UsersFeatures) and self.model.solver != "newton-cg":
            # The start from all rows would serve one draw, and the solver's own steps are followed.
            raise self.refusal("is given a new table for each resample")
        converges = self.model.solver.startswith("newton") and self.strength > 0
        if not converges and features.shared(
            "has rare predictor", lambda: _has_rare_predictor(features, self.sample)
        ):
            raise self.refusal("is given a rare predictor")

    def follows(self, fitted: Any) -> bool:
        return bool(last_step(fitted).n_iter_.max() < SAFE_ITERATIONS * self.max_iter)

    def fit(
        self, features: Features, draws: Sequence[Draw], *, leverage: bool = False
    ) -> list[Fitted | None]:
        solver = features.shared(
            self, lambda: _Optimiser(self.model, self.sample, features, has_scaler=self.has_scaler)
        )
        return solver.fit(draws, features.points)


def _typical_values(features: Features) -> Array:
    """Medians of about a thousand training rows."""
    return np.median(features.matrix[: features.n_rows : features.n_rows // 1000 + 1], axis=0)


def _has_rare_predictor(features: Features, sample: Sample) -> bool:
    """Whether either outcome is scarce among the rows that differ from a column's median."""
    is_carrier = features.matrix[: features.n_rows] != _typical_values(features)
    is_event = sample.target == 1
    n_carriers, n_events = is_carrier.sum(axis=0), is_carrier[is_event].sum(axis=0)
    fewest = np.minimum(n_events, n_carriers - n_events)
    return bool((fewest[n_carriers > 0] < _LEAST_CARRIERS).any())


def _bfgs(inverses: Array, moves: Array, changes: Array) -> Array:
    """Update inverse Hessians, but for those whose move shows no curvature."""
    curvatures, mapped = np.vecdot(moves, changes)[:, None], np.matvec(inverses, changes)
    curvatures[~(curvatures > 0)] = np.inf
    stretches = 1 + np.vecdot(changes, mapped)[:, None] / curvatures
    half = (stretches / 2 * moves - mapped) / curvatures  # the update is this and its transpose
    update = half[:, :, None] * moves[:, None]
    return np.asarray(inverses + update + update.mT)


@vectorised
def _gradients(Z: Array, y: Array, weights: Array, chosen: Array, coefs: Array) -> Array:
    """The gradient of the summed loss at each row of ``coefs``, under the chosen weights."""
    out, work = np.zeros(coefs.shape), np.empty(len(y))
    for first in range(0, len(y), _STRIP):
        stop = min(first + _STRIP, len(y))
        for i, draw in enumerate(chosen):
            for r in range(np.uint64(first), np.uint64(stop)):
                work[r] = 0.0
            add_scores(Z, coefs[i], first, stop, work)
            for r in range(np.uint64(first), np.uint64(stop)):
                work[r] = weights[draw, r] * (logistic(work[r]) - y[r])
            add_dots(Z, work, first, stop, out[i])
    return out


def _expit(scores: Array) -> Array:
    """The logistic function, in place. Unlike SciPy's, it uses SIMD."""
    with np.errstate(over="ignore"):
        np.exp(np.negative(scores, out=scores), out=scores)
    scores += 1
    return np.reciprocal(scores, out=scores)
