"""Score averaged members' predictions, with standard errors from a jackknife over the rows."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from math import ceil, isclose
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from sklearn.metrics import get_scorer

from dask_stability.api.search.request import SearchRequest
from dask_stability.errors import InputError, Unsupported
from dask_stability.metrics.scorers import STAND_IN, StandIn, as_scorer
from dask_stability.metrics.table import exact_scorer
from dask_stability.study.fingerprint import describe_data
from dask_stability.study.plan import OWN_FIT, Array
from dask_stability.study.tables import as_pandas, as_table, copy_of, take

_N_PARTS = 10  # for a scorer, which is called once for each
#: A fold gets a jackknife of its own only if it is this large, as R² or F1 changes its meaning on
#: a few rows. With ten folds of 6 to 20 rows, errors from halves were 1/3 to 5 times the truth.
_FEWEST_PARTS, _LEAST_ROWS, _LEAST_OF_A_CLASS = 3, 100, 10


def deviations(without_each: Array) -> Array:
    """Centre and scale a figure's values without each part, so that their norm is its error.

    The parts run along the last axis. For a difference of two figures, subtract their deviations.
    """
    n_parts = without_each.shape[-1]
    centred = without_each - without_each.mean(axis=-1, keepdims=True)
    return np.asarray(centred * np.sqrt((n_parts - 1) / n_parts))


def standard_error(terms: Array) -> Array:
    """The standard error of a figure that has these `deviations`."""
    return np.asarray(np.linalg.norm(terms, axis=-1))


def dealt(request: SearchRequest, n_parts: int, seed: int, *, rows: Array | None = None) -> Array:
    """Deal all rows, or these, into parts numbered from 0. Parts keep clusters whole.

    Classes are not shared out evenly, as the number of events is part of a score's error.
    """
    sample, clusters, random = request.sample, request.data.clusters, np.random.default_rng(seed)
    rows = np.arange(sample.n_rows) if rows is None else rows
    if clusters is not None:
        parts = random.permutation(clusters.max() + 1) % n_parts
        return np.asarray(parts[clusters[rows]])
    parts = random.permutation(len(rows)) % n_parts
    for label in () if sample.classes is None else sample.classes:
        [own] = np.nonzero(sample.y[rows] == label)
        if len(own) > 1 and np.ptp(parts[own]) == 0:  # without a class, many scores are undefined
            parts[own[0]] = (parts[own[0]] + 1) % n_parts
    return parts


def _parts_for_a_scorer(request: SearchRequest, held_out: Array | None) -> tuple[Array, bool]:
    """Each row's part, and whether each split has a jackknife of its own in place of one for all.

    There are as few parts as will do, as each calls the scorer for every candidate, split and
    round. Folds that share no row err independently, so a few parts of each are as good as ten.
    """
    if (
        held_out is None
        or request.data.clusters is not None
        or held_out.sum(axis=0).max() > 1  # a row is in two splits
        or held_out.sum(axis=1).min() < _N_PARTS
    ):
        return dealt(request, _N_PARTS, request.seed), False
    sample, folds = request.sample, list(map(np.flatnonzero, held_out))
    classes = () if sample.classes is None else sample.classes
    are_per_split = min(map(len, folds)) >= _LEAST_ROWS and all(
        (sample.y[rows] == label).sum() >= _LEAST_OF_A_CLASS for rows in folds for label in classes
    )
    n_parts = _N_PARTS
    if are_per_split:  # with as many degrees of freedom in all
        n_parts = max(_FEWEST_PARTS, 1 + ceil((_N_PARTS - 1) / len(folds)))
    parts = np.zeros(sample.n_rows, np.int64)
    for number, rows in enumerate(folds):
        parts[rows] = dealt(request, n_parts, request.seed + number, rows=rows)
    return parts, are_per_split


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

    def __init__(self, request: SearchRequest, held_out: Array | None) -> None:
        scoring, sample = request.scoring, request.sample
        self.data, self.sample, self._is_named = request.data, sample, isinstance(scoring, str)
        self.function = as_scorer(scoring, has_weights=self.data.weights is not None)
        self._parts, self._are_per_split = _parts_for_a_scorer(request, held_out)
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

    def error_terms(self, splits: Sequence[Predicted], scores: Array) -> Array:
        """The `deviations` of the mean of these ``scores``, of which each split has one."""
        if not self._are_per_split:
            return deviations(self._without_each(splits, scores))
        alone = [self._without_each([split], scores[[at]]) for at, split in enumerate(splits)]
        return deviations(np.array(alone)).ravel() / len(splits)

    def _without_each(self, splits: Sequence[Predicted], scores: Array) -> Array:
        """The mean score over splits without each part of the rows; NaN where there is none."""
        found = np.full(self._parts.max() + 1, np.nan)
        with warnings.catch_warnings(action="ignore"):  # the whole score has given its own
            for part in range(len(found)):
                with suppress(ValueError, ArithmeticError, LookupError):  # a class may have no row
                    each = [
                        whole if kept.all() else self(Predicted(rows[kept], values[kept]))
                        for (rows, values), whole in zip(splits, scores, strict=True)
                        if (kept := self._parts[rows] != part).any()
                    ]
                    found[part] = sum(each) / len(each)
        return found
