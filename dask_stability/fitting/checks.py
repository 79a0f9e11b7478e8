"""Refuse a model whose audit would run, but would silently measure something else."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from itertools import zip_longest
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import BaggingClassifier, BaggingRegressor, VotingClassifier, VotingRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import Pipeline

from dask_stability.errors import InputError, RefitError
from dask_stability.fitting.agreement import agree
from dask_stability.fitting.base import OwnFit
from dask_stability.study.fingerprint import describe
from dask_stability.study.function_model import FunctionModel
from dask_stability.study.outcomes import Probabilities, RiskAtHorizon
from dask_stability.study.parts import final_model, fresh, nested, plain_parts
from dask_stability.study.plan import Array
from dask_stability.study.resampling.base import Draw
from dask_stability.study.tables import copy_of

#: Two effects of the rows' order may differ by rounding alone, up to this share of the distance
#: between the predictions with the rows' own labels and with new ones.
_CLEAR_SHARE = 0.01
_SET_BY_A_REFIT = "cv", "n_jobs"  # and so no sign of learning
#: Around a frozen model, these learn nothing themselves.
_PASS_ON = BaggingClassifier, BaggingRegressor, FixedThresholdClassifier


def frozen_refusal() -> InputError:
    return InputError(
        "The model is a FrozenEstimator, so no refit would learn anything: it would seem stable, "
        "and no optimism would be found. To audit how it was made, pass its .estimator and the "
        "rows that it was trained on. To validate it as it is, pass new rows to audit as test=."
    )


def ends_frozen(estimator: Any) -> bool:
    """Whether a model is frozen, with nothing after it that learns from the outcomes."""
    if isinstance(estimator, FrozenEstimator):
        return True
    if isinstance(estimator, Pipeline):
        return ends_frozen(estimator.steps[-1][1])
    if isinstance(estimator, VotingClassifier | VotingRegressor):
        return all(voter == "drop" or ends_frozen(voter) for _, voter in estimator.estimators)
    if isinstance(estimator, _PASS_ON):
        return ends_frozen(estimator.estimator)
    return isinstance(estimator, TransformedTargetRegressor) and ends_frozen(estimator.regressor)


def check_starts_afresh(estimator: Any, fitted: Any) -> None:
    """An object with no ``get_params`` is copied with whatever it has learnt, so it must be new."""
    for part, fitted_part in zip_longest(plain_parts(estimator), plain_parts(fitted)):
        if part is not None and not _is_as_made(part, fitted_part):
            name = type(part).__name__
            raise InputError(
                f"This {name} may be fitted already: it has no get_params, and its constructor "
                "does not make the same object from its attributes. Each refit would start from "
                "what it has learnt. Pass a function that builds it and all that it holds, such as "
                f"lambda: {name}(...)."
            )


def _is_as_made(part: Any, fitted: Any) -> bool:
    """Whether its constructor, given its attributes, makes it again, with nothing learnt."""
    try:
        parameters = inspect.signature(type(part)).parameters
        kept_as = {n: a for n in parameters for a in (f"_{n}", n) if hasattr(part, a)}
        new = type(part)(**{name: fresh(getattr(part, a)) for name, a in kept_as.items()})
    except Exception:  # it keeps its arguments in some other form
        return False
    for name, attribute in kept_as.items():
        given, after_fit = getattr(part, attribute), getattr(fitted, attribute, None)
        inner = zip_longest(plain_parts(given), plain_parts(after_fit))
        if not all(_is_as_made(*pair) for pair in inner if pair[0] is not None):
            return False
        # An argument that a fit changes, such as starting weights, may be from an earlier fit.
        holds_model = any(hasattr(each, "fit") for each in nested(given))
        is_setting = not (given is None or name in _SET_BY_A_REFIT or holds_model)
        harmless = describe(after_fit), describe(parameters[name].default)
        if is_setting and fitted is not None and describe(given) not in harmless:
            return False
    estimators = (e for e in nested(part) if hasattr(e, "get_params") and not isinstance(e, type))
    are_unfitted = all(describe(vars(e)) == describe(vars(fresh(e))) for e in estimators)
    return are_unfitted and describe(new) == describe(part)


def check_ignores_labels(
    fit: Callable[..., Any], predict: Callable[[Any, Draw], Array], everyone: Draw
) -> None:
    """Refuse a model that reads X's index, as a resample gets new row labels.

    Code that pairs rows by position depends on the labels too, but needs the new ones. The right
    labels are those under which the order of the rows matters less.
    """
    n_rows, shuffled = len(everyone.counts), np.random.default_rng(0).permutation(everyone.rows)
    half = shuffled[: (len(shuffled) + 1) // 2]  # so some are unseen

    def predictions(rows: Array, *, keeps_labels: bool) -> Array | None:
        draw = everyone._replace(rows=rows, counts=np.bincount(rows, minlength=n_rows))
        with suppress(Exception):
            return predict(fit(draw, keeps_labels=keeps_labels), draw).astype(np.float64)
        return None

    def effect_of_order(first: Array | None, *, keeps_labels: bool) -> float:
        second = predictions(half[::-1], keeps_labels=keeps_labels)
        return np.inf if first is None or second is None else float(np.abs(first - second).mean())

    labelled, relabelled = (predictions(half, keeps_labels=keeps) for keeps in (True, False))
    if labelled is None or (relabelled is not None and agree(labelled, relabelled)):
        return
    again = predictions(half, keeps_labels=True)
    if again is None or not agree(labelled, again):
        return  # chance explains it
    with_labels = effect_of_order(labelled, keeps_labels=True)
    margin = 0 if relabelled is None else _CLEAR_SHARE * np.abs(labelled - relabelled).mean()
    if with_labels + margin < effect_of_order(relabelled, keeps_labels=False):
        raise InputError(
            "The model reads the index of X, but a resample repeats rows, so its fit gets a "
            "new index. Put what the model needs into a column, as X.reset_index() does."
        )


#: In standard errors. A score that is unrelated to the outcome falls so far below chance once in
#: 10,000 samples, and one that was fitted to these rows more seldom still.
_PLAIN = 3.7
_WITHIN_CHANCE = 2.0  # standard errors
#: In a huge sample, a useless score may be surely, but only slightly, worse than chance.
_HIGHEST_AUC = 0.45


class RiskSummary(NamedTuple):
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


def check_not_reversed(refit: OwnFit, fitted: Any, clusters: Array | None) -> None:
    """Refuse a user's function whose risks are plainly those of the other class.

    Only the training rows are judged, as a model may truly fail in another population.
    """
    sample, outcome, model = refit.sample, refit.outcome, final_model(refit.estimator)
    is_users = isinstance(model, FunctionModel) or callable(outcome.method)
    if not (is_users and isinstance(outcome, Probabilities)):
        return
    weights = np.ones(sample.n_rows) if sample.weights is None else sample.weights
    if isinstance(outcome, RiskAtHorizon):
        weights = weights * outcome.follow_up.censoring_weights(outcome.times.max(), weights)
    events = np.asarray(outcome.target == 1, np.float64)
    if len(np.unique(events[weights > 0])) < 2:
        return
    try:
        risks = outcome.predict(fitted, copy_of(sample.X))[..., 1]
    except (RefitError, ValueError):  # its fit may drop incomplete rows, which X_eval lacks
        return
    if isinstance(outcome, RiskAtHorizon):
        risks = risks.reshape(len(risks), -1)[:, outcome.times.argmax()]
    clusters = np.arange(sample.n_rows) if clusters is None else clusters
    evidence = RiskSummary.of(risks, events, weights=weights, clusters=clusters)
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
