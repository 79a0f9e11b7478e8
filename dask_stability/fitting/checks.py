"""Whether refits of the user's own code would be that model on those rows."""

import inspect
from contextlib import suppress
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import BaggingClassifier, BaggingRegressor, VotingClassifier, VotingRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import Pipeline

from dask_stability.errors import InputError
from dask_stability.fitting.agreement import agree
from dask_stability.study.fingerprint import describe
from dask_stability.study.parts import fresh, nested, plain_parts
from dask_stability.study.plan import Array
from dask_stability.study.resampling.base import Draw

if TYPE_CHECKING:
    from dask_stability.fitting.refit import Refit

#: Two effects of the rows' order may differ by rounding alone, up to this share of the gap between
#: the predictions with the rows' own labels and with new ones.
_CLEAR_SHARE = 0.01
_SET_BY_A_REFIT = "cv", "n_jobs"  # and so no sign of learning
_PASS_ON = BaggingClassifier, BaggingRegressor, FixedThresholdClassifier  # and learn nothing


def check_not_frozen(estimator: Any) -> None:
    """Refuse a frozen model, unless something after it learns from the outcomes."""
    if _ends_frozen(estimator):
        raise InputError(
            "The model is a FrozenEstimator, so no refit would learn anything: it would seem "
            "stable, and no optimism would be found. To audit how it was made, pass its "
            ".estimator and the rows that it was trained on. To validate it as it is, score its "
            "predictions on new rows with sklearn.metrics."
        )


def _ends_frozen(estimator: Any) -> bool:
    if isinstance(estimator, FrozenEstimator):
        return True
    if isinstance(estimator, Pipeline):
        return _ends_frozen(estimator.steps[-1][1])
    if isinstance(estimator, VotingClassifier | VotingRegressor):
        return all(voter == "drop" or _ends_frozen(voter) for _, voter in estimator.estimators)
    if isinstance(estimator, _PASS_ON):
        return _ends_frozen(estimator.estimator)
    return isinstance(estimator, TransformedTargetRegressor) and _ends_frozen(estimator.regressor)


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
    """Whether the attributes that are named like its arguments make it again, and hold no fit."""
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
        is_setting = not (given is None or name in _SET_BY_A_REFIT or _holds_model(given))
        harmless = describe(after_fit), describe(parameters[name].default)
        if is_setting and fitted is not None and describe(given) not in harmless:
            return False
    estimators = (e for e in nested(part) if hasattr(e, "get_params") and not isinstance(e, type))
    are_unfitted = all(describe(vars(e)) == describe(vars(fresh(e))) for e in estimators)
    return are_unfitted and describe(new) == describe(part)


def _holds_model(value: Any) -> bool:
    return any(hasattr(each, "fit") for each in nested(value))


def check_ignores_labels(refit: "Refit", everyone: Draw) -> None:
    """A resample gets new row labels, so a model that reads them would read other rows'.

    Code that pairs rows by position depends on the labels too, but needs the new ones. The right
    labels are those under which the order of the rows matters less.
    """
    n_rows, shuffled = len(everyone.counts), np.random.default_rng(0).permutation(everyone.rows)
    half = shuffled[: (len(shuffled) + 1) // 2]  # so some are unseen

    def predictions(rows: Array, *, keeps_labels: bool) -> Array | None:
        draw = everyone._replace(rows=rows, counts=np.bincount(rows, minlength=n_rows))
        with suppress(Exception):
            model = refit.fit_in_place(fresh(refit.estimator), draw, keeps_labels=keeps_labels)
            return refit.predict(model, draw).astype(np.float64)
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
            "The model reads the index of X_train, but a resample repeats rows, so its fit gets a "
            "new index. Put what the model needs into a column, as X_train.reset_index() does."
        )
