"""A scikit-learn scorer, applied to averaged members' predictions."""

import inspect
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from math import isclose
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from sklearn.metrics import get_scorer, get_scorer_names
from sklearn.model_selection import GridSearchCV

from dask_stability.api.search import jackknife
from dask_stability.api.search.candidates import ensemble_in
from dask_stability.api.search.jackknife import Parts
from dask_stability.api.search.request import SearchRequest
from dask_stability.api.search.stand_in import AveragedClassifier, AveragedRegressor
from dask_stability.errors import InputError, Unsupported
from dask_stability.kernels.tuning.folds import Fold
from dask_stability.kernels.tuning.scoring import Scorer as KernelScorer
from dask_stability.study.plan import OWN_FIT, Array
from dask_stability.study.resampling.base import Draw
from dask_stability.study.tables import copy_of, take

_ROUNDING = 1e-10  # relative; far above that of a long sum, and far below any real difference
_MADE_BY_MAKE_SCORER = type(get_scorer("accuracy"))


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


class Scorer:
    """Scores predictions at some of the data's rows.

    A race scores far more often than it reports, and scikit-learn's checks of its inputs would
    take a quarter of the time. So the commonest named scorers have a kernel, which is used for as
    long as it has given just what the scorer did.
    """

    def __init__(self, scoring: Any, request: SearchRequest) -> None:
        self.data, self._is_named = request.data, isinstance(scoring, str)
        self.sample = request.sample
        self.function = as_scorer(scoring, has_weights=self.data.weights is not None)
        self._kernel: KernelScorer | None = None
        if request.engine != OWN_FIT and self.sample.y.ndim == 1:
            with suppress(Unsupported):
                self._kernel = KernelScorer(
                    GridSearchCV(ensemble_in(request.estimator), {}, scoring=scoring),
                    replace(self.sample, weights=self.data.weights),
                )
        everyone = np.arange(self.sample.n_rows)
        self._training = Draw(0, everyone, np.ones_like(everyone), None)  # it knows every class

    def __call__(self, predicted: Predicted) -> float:
        quick = self._by_kernel(predicted)
        return self._by_scorer(predicted) if quick is None else quick

    def checked(self, predicted: Predicted) -> float:
        """The scorer's own figure, against which its kernel is tested."""
        score, quick = self._by_scorer(predicted), self._by_kernel(predicted)
        if quick is not None and not isclose(quick, score, rel_tol=_ROUNDING):
            self._kernel = None
        return score

    def _by_kernel(self, predicted: Predicted) -> float | None:
        if self._kernel is not None:
            with suppress(Unsupported):
                fold = Fold(self._training, predicted.rows)
                return float(self._kernel(predicted.values[None], fold, has_margins=False)[0])
        return None

    def _by_scorer(self, predicted: Predicted) -> float:
        (rows, values), sample, weights = predicted, self.sample, self.data.weights
        # Only the user's own metric could read an index.
        y = sample.y[rows] if self._is_named else take(self.data.for_model.y, rows)
        if type(self.function) is _MADE_BY_MAKE_SCORER:  # it only passes X on
            X = shown = rows[:, None]
        else:  # it might change its X, and then ask about the result
            X = take(sample.X, rows)
            shown = copy_of(X)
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

    def deviations(self, splits: Sequence[Predicted], scores: Array, parts: Parts) -> Array:
        """The terms of the standard error of the mean of these ``scores``, one for each split."""
        if not parts.are_per_split:
            return jackknife.deviations(self._without_each(splits, scores, parts.of_rows))
        alone = [
            self._without_each([split], scores[[at]], parts.of_rows)
            for at, split in enumerate(splits)
        ]
        return jackknife.deviations(np.array(alone)).ravel() / len(splits)

    def _without_each(self, splits: Sequence[Predicted], scores: Array, parts: Array) -> Array:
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
