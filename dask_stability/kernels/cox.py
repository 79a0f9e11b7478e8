"""Cox regression on a draw's counts, by the damped Newton method.

See Boyd and Vandenberghe, Convex Optimization, section 9.5.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from dask_stability.attributes import Attributes
from dask_stability.kernels.base import Fitted, Kernel, require_defaults, unknown_value
from dask_stability.kernels.features import Features
from dask_stability.study.follow_up import FollowUp
from dask_stability.study.hazards import Hazards, proportional_hazards, risks_from_hazards
from dask_stability.study.plan import Array
from dask_stability.study.resampling.base import Draw
from dask_stability.study.sample import Sample

#: Of the Hessian, with columns in units of their spread. Beyond it, rounding decides the step.
_MOST_CONDITION = 1e9
_MOST_RAW_CONDITION = 1e14  # in the user's units, where SciPy comes near to warning
_MOST_SCORE = 300.0  # the estimator does not centre, and its squared hazards would overflow
#: Half the squared Newton decrement estimates the distance to the least loss. Below this, the
#: coefficients are within 1e-4 standard errors of the optimum, and one more step squares that.
_NEAR_OPTIMUM = 5e-9
_ENOUGH_FALL = 0.01  # the share of the fall foreseen by the gradient that a step must achieve
_MOST_STEPS = _MOST_HALVINGS = 20  # a finite optimum takes a quarter as many
#: Where the loss only levels off towards infinity, each step moves some log hazard by about 1.
_MOST_LAST_MOVE = 0.01
_LOOSEST_TOL = 1e-9  # the estimator's default, with which it reaches the optimum


class CoxKernel(Kernel):
    """``CoxPHSurvivalAnalysis``; it gives the risk by each horizon, from a fit to each cause."""

    name, takes_float32 = "cox", True
    typical_gain, holds_gil = 60.0, True  # the estimator loops over rows in Python

    def __init__(self, estimator: Any, sample: Sample) -> None:
        super().__init__(estimator, sample)
        require_defaults(self.model, "alpha", "ties", "n_iter", "tol")
        if self.model.n_iter < 2 * _MOST_STEPS:  # its steps need not be as long as the kernel's
            raise unknown_value(self.model, "n_iter")
        if self.model.tol > _LOOSEST_TOL:
            raise unknown_value(self.model, "tol")
        assert sample.follow_up is not None and sample.horizon is not None
        self.follow_up, self.horizons = sample.follow_up, np.atleast_1d(sample.horizon)
        self.by_time = np.argsort(self.follow_up.time, kind="stable")

    @np.errstate(all="ignore")  # a draw that overflows is declined, and the estimator warns
    def fit_draw(self, features: Features, draw: Draw) -> Fitted | None:
        if np.shape(self.model.alpha) not in ((), (features.n_columns,)):
            return None
        rows = self.by_time[draw.counts[self.by_time] > 0]
        X, points = features.matrix[rows], features.matrix[features.points]
        causes = self.follow_up.at(rows).by_cause()
        found = [self._fit_cause(cause, X, draw.counts[rows], points) for cause in causes]
        if len(fits := list(filter(None, found))) < len(causes):
            return None
        risks = risks_from_hazards(self.horizons, [hazards for _, hazards in fits])
        attributes = Attributes(names=features.names, coefficients=fits[0][0][None])
        predictions = np.stack([1 - risks, risks], axis=-1).reshape(len(risks), -1)
        return Fitted(predictions, attributes=attributes)

    def _fit_cause(
        self, cause: FollowUp, X: Array, counts: Array, points: Array
    ) -> tuple[Array, Iterator[Hazards]] | None:
        """The coefficients, and the hazards at the points; None if they are not well determined."""
        likelihood = _PartialLikelihood(X, cause.time, cause.had_event, counts, self.model)
        if (coef := likelihood.minimise()) is None:
            return None
        scores, at_points = X @ coef, points @ coef
        if not max(np.abs(scores).max(), np.abs(at_points).max()) < _MOST_SCORE:
            return None
        baseline = np.cumsum(likelihood.n_events / likelihood.at_risk(counts * np.exp(scores)))
        return coef, proportional_hazards(cause.time[likelihood.starts], baseline, at_points)


class _PartialLikelihood:
    """Minus the penalised log partial likelihood of rows that come in order of time."""

    def __init__(self, X: Array, time: Array, had_event: Array, counts: Array, model: Any) -> None:
        self.X, self.counts, self.had_event = X - X.mean(axis=0), counts, had_event
        self.penalty = np.broadcast_to(model.alpha, X.shape[1])
        is_first = np.append(True, time[1:] != time[:-1])
        self.starts, self.time_of_row = np.flatnonzero(is_first), np.cumsum(is_first) - 1
        self.n_events = np.add.reduceat(counts * had_event, self.starts)
        # Each copy of an event has a term. By Efron's rule, the tied events leave its risk set
        # in equal parts; by Breslow's they all stay.
        self.time_of_term = at = np.repeat(np.arange(len(self.starts)), self.n_events)
        places = np.arange(len(at)) - (np.cumsum(self.n_events) - self.n_events)[at]
        self.share_gone = places / self.n_events[at] if model.ties == "efron" else np.zeros(len(at))

    def at_risk(self, values: Array) -> Array:
        """The sum over the rows still followed at each distinct time."""
        return np.cumsum(np.add.reduceat(values, self.starts)[::-1], axis=0)[::-1]

    def _by_term(self, values: Array) -> Array:
        """The sum of each column over each term's risk set."""
        sums = self.at_risk(values)[self.time_of_term]
        if self.share_gone.any():
            tied = np.add.reduceat(values * self.had_event[:, None], self.starts)
            sums -= self.share_gone[:, None] * tied[self.time_of_term]
        return sums

    def loss(self, coef: Array) -> float:
        scores = self.X @ coef
        totals = self._by_term((self.counts * np.exp(scores))[:, None])
        of_events = (self.counts * self.had_event) @ scores
        return float(np.log(totals).sum() - of_events + self.penalty @ coef**2 / 2)

    def minimise(self) -> Array | None:
        """The coefficients of least loss; None unless they are finite and well determined."""
        coef = np.zeros(self.X.shape[1])
        loss = self.loss(coef)
        for _ in range(_MOST_STEPS):
            if (newton := self.newton_step(coef)) is None:
                return None
            step, squared_decrement = newton
            if squared_decrement / 2 <= _NEAR_OPTIMUM:
                has_settled = np.abs(self.X @ step).max() <= _MOST_LAST_MOVE
                return coef + step if has_settled else None
            for length in 0.5 ** np.arange(_MOST_HALVINGS):
                trial = coef + length * step
                trial_loss = self.loss(trial)
                if -np.inf < trial_loss <= loss - _ENOUGH_FALL * length * squared_decrement:
                    break
            else:
                return None
            coef, loss = trial, trial_loss
        return None

    def newton_step(self, coef: Array) -> tuple[Array, float] | None:
        """The step, and how fast the loss falls at its start; None if it is ill-conditioned."""
        X, hazards = self.X, self.counts * np.exp(self.X @ coef)
        sums = self._by_term(np.column_stack([hazards, hazards[:, None] * X]))
        inverses, means = 1 / sums[:, 0], sums[:, 1:] / sums[:, :1]
        whole, gone = (
            np.bincount(self.time_of_term, part, len(self.starts))
            for part in (inverses, inverses * self.share_gone)
        )
        expected = hazards * (
            np.cumsum(whole)[self.time_of_row] - self.had_event * gone[self.time_of_row]
        )
        gradient = (expected - self.counts * self.had_event) @ X + self.penalty * coef
        hessian = (X.T * expected) @ X - means.T @ means + np.diag(self.penalty)
        units = np.sqrt(expected @ X**2 + self.penalty)
        if not (np.isfinite(hessian).all() and units.min() > 0):
            return None
        values, vectors = np.linalg.eigh(hessian / units / units[:, None])
        condition = max(values[-1], 1) / values[0]  # the terms that cancel in it are of size 1
        raw_condition = condition * (units.max() / units.min()) ** 2
        if not (0 < condition < _MOST_CONDITION and raw_condition < _MOST_RAW_CONDITION):
            return None
        step = -vectors @ ((gradient / units) @ vectors / values) / units
        return step, float(-gradient @ step)
