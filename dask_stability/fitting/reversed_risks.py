"""Whether the risks that a user's function gives are plainly those of the other class."""

from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from dask_stability.errors import InputError, RefitError
from dask_stability.study.function_model import FunctionModel
from dask_stability.study.outcomes import Probabilities, RiskAtHorizon
from dask_stability.study.parts import final_model
from dask_stability.study.plan import Array
from dask_stability.study.tables import copy_of

if TYPE_CHECKING:
    from dask_stability.fitting.refit import Refit

#: Standard errors. Chance takes a score that is unrelated to the outcome so far once in 10,000
#: samples, and one that was fitted to these rows more seldom still.
_PLAIN = 3.7
_WITHIN_CHANCE = 2.0  # standard errors
#: In a huge sample, a useless score may be surely, but only slightly, worse than chance.
_HIGHEST_AUC = 0.45


class Evidence(NamedTuple):
    """How some risks compare with the outcomes. Each ``z`` is in standard errors."""

    auc: float
    z_of_auc: float  # from a half
    z_of_mean: float  # of the mean risk, from the share of events
    z_of_reversed_mean: float  # the same, of one minus the risks

    @classmethod
    def of(cls, risks: Array, events: Array, *, weights: Array, clusters: Array) -> Self:
        shares = weights / weights.sum()

        def z(terms: Array) -> float:
            """The terms are not centred, so a few rows or clusters can never give a large z."""
            sums = np.bincount(clusters, shares * terms)
            return float(sums.sum() / np.linalg.norm(sums)) if sums.any() else 0.0

        levels = np.unique(risks, return_inverse=True)[1]
        at_level, rate = np.bincount(levels, shares), shares @ events
        centred_ranks = (np.cumsum(at_level) - at_level / 2)[levels] / at_level.sum() - 0.5
        products = centred_ranks * (events - rate)
        return cls(
            auc=0.5 + float(shares @ products / (rate * (1 - rate))),
            z_of_auc=z(products),
            z_of_mean=z(risks - events),
            z_of_reversed_mean=z(1 - risks - events),
        )

    @property
    def shows_reversal(self) -> bool:
        """A weak model's ranks say little, but its mean risk is then the other class's share."""
        by_ranks = self.auc < _HIGHEST_AUC and self.z_of_auc < -_PLAIN
        by_mean = abs(self.z_of_mean) > _PLAIN and abs(self.z_of_reversed_mean) < _WITHIN_CHANCE
        return by_ranks or (by_mean and self.auc < 0.5)


def check_not_reversed(refit: "Refit", fitted: Any) -> None:
    """Only the training rows are judged, as a model may truly fail in another population."""
    sample, outcome, model = refit.sample, refit.outcome, final_model(refit.estimator)
    is_users = isinstance(model, FunctionModel) or callable(outcome.method)
    if not (is_users and isinstance(outcome, Probabilities)):
        return
    weights = np.ones(sample.n_rows) if sample.weights is None else sample.weights
    if isinstance(outcome, RiskAtHorizon):
        weights = weights * outcome.follow_up.censoring_weights(outcome.horizon, weights)
    events = np.asarray(outcome.target == 1, np.float64)
    if len(np.unique(events[weights > 0])) < 2:
        return
    try:
        risks = outcome.predict(fitted, copy_of(sample.X))[:, 1]
    except (RefitError, ValueError):  # its fit may drop incomplete rows, which X_eval lacks
        return
    clusters = np.arange(sample.n_rows) if refit.clusters is None else refit.clusters
    evidence = Evidence.of(risks, events, weights=weights, clusters=clusters)
    if not evidence.shows_reversal:
        return
    if isinstance(outcome, RiskAtHorizon):
        mistake, advice = "the chance of surviving, not the risk", ""
    else:
        mistake = "the risk of the other class"
        advice = " A statsmodels formula models the first label of booleans or text: give it 0/1."
    raise InputError(
        f"Your function seems to give {mistake}: at the training rows, its AUC is "
        f"{evidence.auc:.2f}. Return one minus what it returns now.{advice}"
    )
