"""A scikit-learn scorer, applied to averaged members' predictions."""

import inspect
import warnings
from collections.abc import Sequence
from contextlib import suppress
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from sklearn.metrics import get_scorer, get_scorer_names

from dask_stability.errors import InputError
from dask_stability.inputs.tables import take
from dask_stability.plan import Array
from dask_stability.search.data import Data
from dask_stability.search.stand_in import AveragedClassifier, AveragedRegressor


class Predicted(NamedTuple):
    """One ensemble's predictions at one split's rows."""

    rows: Array
    values: Array


def as_scorer(scoring: Any, *, has_weights: bool) -> Any:
    """Return ``scorer(estimator, X, y)``, or refuse."""
    if isinstance(scoring, str):
        if scoring not in get_scorer_names():
            raise InputError(
                f"scoring={scoring!r} is not a scorer's name. sklearn.metrics.get_scorer_names() "
                "lists them: neg_log_loss, roc_auc, accuracy, r2 and more."
            )
        return get_scorer(scoring)
    if not callable(scoring):
        raise InputError(
            "scoring must be one scorer: a name, the result of make_scorer, or a function of "
            f"(estimator, X, y); got {type(scoring).__name__}."
        )
    try:
        inspect.signature(scoring).bind(0, 0, 0, **({"sample_weight": 0} if has_weights else {}))
    except TypeError:
        raise InputError(
            f"scoring must take (estimator, X, y{', sample_weight' * has_weights}). Pass a metric "
            "of (y_true, y_pred) through make_scorer."
        ) from None
    return scoring


def loss_name(scoring: Any) -> str:
    """What minus the score is called."""
    if not isinstance(scoring, str):
        return "negated score"
    name = scoring.replace("_", " ")
    return name.removeprefix("neg ") if name.startswith("neg ") else f"negated {name}"


class Scorer:
    """Scores predictions at some of the data's rows."""

    def __init__(self, scoring: Any, data: Data) -> None:
        self.function = as_scorer(scoring, has_weights=data.weights is not None)
        self.data, self._is_named = data, isinstance(scoring, str)

    def __call__(self, predicted: Predicted) -> float:
        (rows, values), sample, weights = predicted, self.data.sample, self.data.weights
        if self._is_named:  # it only passes X on, and reads no index, so plain arrays will do
            X = shown = rows[:, None]
            y = sample.y[rows]
        else:  # it might change its X, and then ask about the result
            X, y = take(sample.X, rows), take(self.data.given_y, rows)
            shown = X.copy()
        stand_in = (
            AveragedRegressor(X, values)
            if sample.classes is None
            else AveragedClassifier(X, values, sample.classes)
        )
        options = {} if weights is None else {"sample_weight": weights[rows]}
        score = self.function(stand_in, shown, y, **options)
        if isinstance(score, np.ndarray) and score.size == 1:
            score = score.item()
        if not isinstance(score, Real):
            raise InputError(f"scoring must give one number; got {type(score).__name__}.")
        return float(score)

    def without_each(self, splits: Sequence[Predicted], scores: Array, parts: Array) -> Array:
        """The mean score over splits without each part of the rows; NaN where there is none."""
        found = np.full(parts.max() + 1, np.nan)
        with warnings.catch_warnings(action="ignore"):  # the whole score has given its own
            for part in range(len(found)):
                with suppress(ValueError, ArithmeticError, LookupError):  # a class may have no row
                    found[part] = self._within(splits, scores, parts != part)
        return found

    def _within(self, splits: Sequence[Predicted], scores: Array, is_kept: Array) -> float:
        each = []
        for (rows, values), whole in zip(splits, scores, strict=True):
            if (kept := is_kept[rows]).any():
                each.append(whole if kept.all() else self(Predicted(rows[kept], values[kept])))
        return sum(each) / len(each)
