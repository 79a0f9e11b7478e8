"""scikit-survival's Cox regression, by its own Newton steps on a draw's counts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dask_stability.inputs.follow_up import FollowUp
from dask_stability.inputs.sample import Sample
from dask_stability.insides import Insides
from dask_stability.kernels.base import Fitted, Kernel, require_defaults
from dask_stability.kernels.features import Features
from dask_stability.plan import Array
from dask_stability.resampling.base import Draw

#: Of the Hessian, with columns in units of their spread. Beyond it, rounding decides the step.
_MOST_CONDITION = 1e9
_MOST_RAW_CONDITION = 1e14  # in the user's units, where SciPy comes near to warning
_MOST_SCORE = 300.0  # the estimator does not centre, and its squared hazards would overflow
_ROUNDING = 1e-13  # of the loss, relative to it


class CoxKernel(Kernel):
    """``CoxPHSurvivalAnalysis``; it gives the risk by the sample's horizon."""

    name, takes_float32 = "cox", True
    typical_gain, holds_gil = 60.0, True  # the estimator loops over rows in Python

    def __init__(self, estimator: Any, sample: Sample) -> None:
        super().__init__(estimator, sample)
        require_defaults(self.model, "alpha", "ties", "n_iter", "tol")
        self.follow_up = FollowUp.read("y", sample.y)
        self.by_time = np.argsort(self.follow_up.time, kind="stable")

    def fit(
        self, features: Features, draws: Sequence[Draw], *, leverage: bool = False
    ) -> list[Fitted | None]:
        with np.errstate(all="ignore"):  # such a draw is declined, and the estimator warns
            return [self._fit_one(features, draw.counts) for draw in draws]

    def _fit_one(self, features: Features, counts: Array) -> Fitted | None:
        rows = self.by_time[counts[self.by_time] > 0]
        X, time = features.matrix[rows], self.follow_up.time[rows]
        if np.shape(self.model.alpha) not in ((), (features.n_columns,)):
            return None
        likelihood = _PartialLikelihood(
            X, time, self.follow_up.had_event[rows], counts[rows], self.model
        )
        if (coef := self._minimise(likelihood)) is None:
            return None
        scores, at_points = X @ coef, features.matrix[features.points] @ coef
        if not max(np.abs(scores).max(), np.abs(at_points).max()) < _MOST_SCORE:
            return None
        is_early = time[likelihood.starts] <= self.sample.horizon
        hazards = likelihood.n_events / likelihood.at_risk(counts[rows] * np.exp(scores))
        survival = np.exp(-hazards[is_early].sum()) ** np.exp(at_points)
        insides = Insides(names=features.names, coefficients=coef[None])
        return Fitted(np.column_stack([survival, 1 - survival]), insides=insides)

    def _minimise(self, likelihood: "_PartialLikelihood") -> Array | None:
        """From zero; a step that raises the loss is replaced by going half a step back."""
        coef = previous = np.zeros(likelihood.X.shape[1])
        loss = np.inf
        for _ in range(self.model.n_iter):
            if (step := likelihood.newton_step(coef)) is None:
                return None
            new_loss = likelihood.loss(coef - step)
            if not np.isfinite(new_loss):
                return None
            if new_loss > loss * (1 + _ROUNDING):
                coef = (previous + coef) / 2
                loss = likelihood.loss(coef)
                continue
            previous, coef = coef, coef - step
            if abs(1 - new_loss / loss) < self.model.tol:
                return coef
            loss = new_loss
        return None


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

    def newton_step(self, coef: Array) -> Array | None:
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
        condition = values[-1] / values[0]
        raw_condition = condition * (units.max() / units.min()) ** 2
        if not (0 < condition < _MOST_CONDITION and raw_condition < _MOST_RAW_CONDITION):
            return None
        return np.asarray(vectors @ ((gradient / units) @ vectors / values) / units)
