"""A scikit-learn scorer, applied to averaged members' predictions."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from math import isclose
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from sklearn.metrics import get_scorer

from dask_stability.api.search import jackknife
from dask_stability.api.search.jackknife import Parts
from dask_stability.api.search.request import SearchRequest
from dask_stability.errors import InputError, Unsupported
from dask_stability.metrics.scorers import STAND_IN, StandIn, as_scorer
from dask_stability.metrics.table import exact_scorer
from dask_stability.study.fingerprint import describe_data
from dask_stability.study.plan import OWN_FIT, Array
from dask_stability.study.tables import as_pandas, as_table, copy_of, take

_ROUNDING = 1e-10  # relative; far above that of a long sum, and far below any real difference
_MADE_BY_MAKE_SCORER = type(get_scorer("accuracy"))


class Predicted(NamedTuple):
    """One ensemble's predictions at one split's rows."""

    rows: Array
    values: Array


class Scorer:
    """Scores predictions at some of the data's rows.

    A race scores far more often than it reports, and scikit-learn's checks of its inputs would
    take a quarter of the time. So a named scorer's variant in the table of scores is used, for as
    long as it has given just what the scorer did.
    """

    def __init__(self, scoring: Any, request: SearchRequest) -> None:
        self.data, self._is_named = request.data, isinstance(scoring, str)
        self.sample = request.sample
        self.function = as_scorer(scoring, has_weights=self.data.weights is not None)
        sample = self.sample
        may_be_quick = request.engine != OWN_FIT and sample.y.ndim == 1
        self._variant = exact_scorer(scoring, sample.classes) if may_be_quick else None

    def __call__(self, predicted: Predicted) -> float:
        quick = self._by_variant(predicted)
        return self._by_scorer(predicted) if quick is None else quick

    def checked(self, predicted: Predicted) -> float:
        """The scorer's own figure, against which its variant is tested."""
        score, quick = self._by_scorer(predicted), self._by_variant(predicted)
        if quick is not None and not isclose(quick, score, rel_tol=_ROUNDING):
            self._variant = None
        return score

    def _by_variant(self, predicted: Predicted) -> float | None:
        (rows, values), target, weights = predicted, self.sample.target, self.data.weights
        if self._variant is not None and target is not None:
            with suppress(Unsupported):
                weights = None if weights is None else weights[rows]
                return float(self._variant(values[None], target[rows], weights)[0])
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

        def answer(asked: Any) -> Array:
            if asked is X or describe_data(as_table("X", asked)) == describe_data(as_pandas(X)):
                return values.copy()
            raise InputError(
                f"{STAND_IN} They are for the rows that are passed with it, but the scorer asked "
                "about another table. Predict for X as it is given, and take any subset afterwards."
            )

        method = "predict" if sample.classes is None else "predict_proba"
        stand_in = StandIn({method: answer}, sample.classes)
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
