"""Trial fits that show whether refits of the user's own code would be that model on those rows."""

import inspect
from contextlib import suppress
from copy import deepcopy
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse
from sklearn.ensemble import VotingClassifier, VotingRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline

from dask_stability.errors import InputError
from dask_stability.fingerprint import describe, scalar
from dask_stability.fitting.agreement import agree
from dask_stability.inputs.parts import fresh, plain_parts
from dask_stability.inputs.tables import Table, as_table, take
from dask_stability.insides.wrappers import wrapped_parameter
from dask_stability.plan import Array
from dask_stability.resampling.base import Draw

if TYPE_CHECKING:
    from dask_stability.fitting.refit import Refit

#: Two effects of the rows' order may differ by rounding alone, up to this share of the gap between
#: the predictions with the rows' own labels and with new ones.
_CLEAR_SHARE = 0.01
_N_HALVES = 4  # an imputer's median, say, may well come out the same in one or two


def check_not_frozen(refit: "Refit", first: Draw, fitted: Any) -> None:
    """Refuse a frozen model, unless something around it learns from the rows."""
    if not _ends_frozen(refit.estimator):
        return
    expected, random, are_same = refit.predict(fitted, first), np.random.default_rng(0), []
    for _ in range(_N_HALVES):
        rows = random.permutation(first.rows)[: (len(first.rows) + 1) // 2]
        half = first._replace(rows=rows, counts=np.bincount(rows, minlength=len(first.counts)))
        with suppress(ValueError):  # as when the half lacks a category
            are_same.append(agree(expected, refit.predict(refit.fit_model(half), half)))
    if are_same and all(are_same):
        raise InputError(
            "The model is a FrozenEstimator, so every refit would be the same: it would seem "
            "perfectly stable, and no optimism would be found. To audit how it was made, pass its "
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
    parameter = wrapped_parameter(estimator)
    return parameter is not None and _ends_frozen(getattr(estimator, parameter))


def check_starts_afresh(refit: "Refit", everyone: Draw) -> None:
    """An object with no ``get_params`` is copied with whatever it has learnt, so look for that."""
    for part in plain_parts(refit.estimator):
        new, arguments = _rebuilt(part)
        if all(map(scalar, arguments)) and describe(new) == describe(part):
            continue  # it is as its constructor made it
        try:
            with suppress(Exception):
                refit.fit_in_place(deepcopy(refit.estimator, {id(part): _Listener(part)}), everyone)
        except _HeardError as heard:
            if _keeps_what_it_learnt(part, new, *heard.args):
                name = type(part).__name__
                raise InputError(
                    f"This {name} is fitted already, and its fit does not start afresh. It has no "
                    "get_params, so each refit would start from what it has learnt. Pass a new "
                    f"one, or a function that builds the model, such as lambda: {name}(...)."
                ) from None


class _HeardError(BaseException):
    """Carries X and y out through any estimator that catches errors."""


class _Listener:
    """Takes a part's place, to learn what it would be fitted to."""

    def __init__(self, part: Any) -> None:
        self.part = part

    def fit(self, X: Any, y: Any = None, *_: Any, **__: Any) -> None:
        raise _HeardError(as_table("X", X), None if y is None else as_table("y", y))

    fit_transform = fit

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "part":
            raise AttributeError(name)
        return getattr(self.part, name)


def _rebuilt(part: Any) -> tuple[Any, list[Any]]:
    """A new object, or None, from the attributes that are named like its arguments; and those."""
    with suppress(Exception):
        names = inspect.signature(type(part)).parameters
        given = {name: fresh(getattr(part, name)) for name in names if hasattr(part, name)}
        return type(part)(**given), list(given.values())
    return None, []


def _keeps_what_it_learnt(part: Any, new: Any, X: Table, y: Table | None) -> bool:
    """Whether a fit depends on an earlier one, or differs from that of a ``new`` object."""
    n_even = X.shape[0] // 2 * 2
    half, other = np.array_split(np.random.default_rng(0).permutation(n_even), 2)
    proper, nonsense = (half, half), (other, half)  # the rows of X, and those of y

    def output(model: Any, *fits: tuple[Array, Array]) -> Array | None:
        """What a copy gives at every row, after fits to some rows of X and of y."""
        with suppress(Exception):
            model = deepcopy(model)
            for rows, outcomes in fits:
                model.fit(take(X, rows), None if y is None else take(y, outcomes))
            names = "predict_proba", "predict", "transform"
            found = next(getattr(model, name) for name in names if hasattr(model, name))(X.copy())
            return np.asarray(found.toarray() if sparse.issparse(found) else found)
        return None

    def differs(first: Array | None, second: Array | None) -> bool:
        if first is None or second is None:
            return False
        is_numeric = first.dtype.kind in "biuf"
        return not (agree(first, second) if is_numeric else np.array_equal(first, second))

    at_once = output(part)
    if at_once is None or (at_once == at_once[:1]).all():
        return False  # it can say nothing about the rows, so it is not fitted
    expected = output(part, proper)
    if differs(expected, output(part, nonsense, proper)):
        return True
    is_new_unfitted = getattr(output(new), "shape", None) != at_once.shape
    return is_new_unfitted and differs(expected, output(new, proper))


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
