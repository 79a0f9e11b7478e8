"""How scikit-learn's ensembles draw their members."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.base import clone, is_classifier
from sklearn.ensemble import (
    BaggingClassifier,
    BaggingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.random import sample_without_replacement

from dask_stability.errors import InputError
from dask_stability.study.plan import Array, Cell
from dask_stability.study.resampling.base import (
    N_TRIALS,
    Draw,
    Resampler,
    legacy_stream,
    member_seeds,
)

#: The ensembles whose draws are known exactly.
FORESTS = BaggingRegressor, BaggingClassifier, RandomForestRegressor, RandomForestClassifier


@dataclass(frozen=True)
class Bag:
    """How a scikit-learn ensemble draws one member's columns and rows from that member's seed."""

    n_rows: int
    n_drawn_rows: int
    replace_rows: bool
    n_columns: int
    n_drawn_columns: int
    replace_columns: bool

    @property
    def takes_all_columns(self) -> bool:
        return self.n_drawn_columns == self.n_columns and not self.replace_columns

    def draw(self, seed: int, weights: Array | None = None) -> tuple[Array, Array]:
        """Return the member's columns and rows, in drawn order. Weights are the rows' chances."""
        stream = legacy_stream(seed)
        columns = _sample(stream, self.n_columns, self.n_drawn_columns, self.replace_columns)
        if weights is None:
            return columns, _sample(stream, self.n_rows, self.n_drawn_rows, self.replace_rows)
        chances = weights / weights.sum()
        return columns, stream.choice(self.n_rows, self.n_drawn_rows, self.replace_rows, chances)

    def draw_each(self, seeds: Array, weights: Array | None = None) -> tuple[Array, Array]:
        """As ``draw``, a member to a row. A forest's draws are made without the GIL."""
        if not (self.takes_all_columns and self.replace_rows):
            columns, rows = zip(*(self.draw(seed, weights) for seed in seeds), strict=True)
            return np.array(columns, np.int64), np.array(rows, np.int64)
        from dask_stability.study.resampling import twister

        every = np.tile(np.arange(self.n_columns), (len(seeds), 1))
        if weights is None:
            return every, twister.integers(seeds, limit=self.n_rows, size=self.n_drawn_rows)
        return every, twister.weighted(seeds, weights, size=self.n_drawn_rows)


def _sample(stream: np.random.RandomState, size: int, count: int, replace: bool) -> Array:
    if replace:
        return stream.randint(0, size, count)
    if count == size:
        return np.arange(size)
    return np.asarray(sample_without_replacement(size, count, random_state=stream), np.int64)


@dataclass(kw_only=True, eq=False)
class EnsembleBags(Resampler):
    """Each candidate's members, drawn from each split's training rows."""

    ensembles: Sequence[Any]
    training_rows: Sequence[Array]
    n_rows: int
    n_columns: Sequence[Sequence[int]]  # by candidate and split, as earlier steps may change it
    weights: Array | None
    n_members: int

    trials = range(N_TRIALS)

    def __post_init__(self) -> None:
        roots = {ensemble.random_state for ensemble in self.ensembles}
        self.seeds = {root: member_seeds(root, max(self.n_members, N_TRIALS)) for root in roots}

    def draws(self, cell: Cell, refits: Sequence[int]) -> list[Draw]:
        ensemble, split = self.ensembles[cell[0]], cell[1] if len(cell) > 1 else 0
        n_columns = self.n_columns[cell[0]][split]
        try:
            return [self._draw(ensemble, split, n_columns, refit) for refit in refits]
        except (TypeError, ValueError) as error:
            raise InputError(
                f"max_samples={ensemble.max_samples!r} and max_features={ensemble.max_features!r} "
                f"cannot be drawn from {len(self.training_rows[split])} rows of {n_columns} "
                f"columns: {error}"
            ) from None

    def _draw(self, ensemble: Any, split: int, n_columns: int, refit: int) -> Draw:
        given, seed = self.training_rows[split], int(self.seeds[ensemble.random_state][refit])
        weights = self.weights[given] if self.weights is not None and draws_rows(ensemble) else None
        bag = bag_of(ensemble, len(given), n_columns, weights)
        columns, positions = bag.draw(seed, weights)
        return Draw(
            refit=refit,
            rows=given[positions],
            counts=np.bincount(given[positions], minlength=self.n_rows),
            key=(bag, seed, split),
            seed=member_seed(ensemble, seed),
            columns=None if bag.takes_all_columns else columns,
            given=given,
        )


def is_bagging(ensemble: Any) -> bool:
    return isinstance(ensemble, BaggingRegressor | BaggingClassifier)


def draws_rows(ensemble: Any) -> bool:
    """Whether members are drawn with the rows' weights as chances, and not given the weights."""
    return is_bagging(ensemble) or bool(ensemble.bootstrap)


def shows_its_draws(ensemble: Any) -> bool:
    """Whether its draws are known. A forest with its own ``fit`` may draw in any way."""
    return is_bagging(ensemble) or type(ensemble).fit.__module__.startswith("sklearn.")


def with_one_member(ensemble: Any) -> Any:
    """Cut an ensemble to one member, in place. That leaves too few rows out for ``oob_score``."""
    has_score = "oob_score" in ensemble.get_params(deep=False)
    return ensemble.set_params(n_estimators=1, **({"oob_score": False} if has_score else {}))


def member_of(ensemble: Any) -> Any:
    """Return the unfitted estimator of which every member is a copy."""
    if not is_bagging(ensemble):
        params = {name: getattr(ensemble, name) for name in ensemble.estimator_params}
        return clone(ensemble.estimator).set_params(**params)
    if ensemble.estimator is None:
        return DecisionTreeClassifier() if is_classifier(ensemble) else DecisionTreeRegressor()
    return ensemble.estimator


def bag_of(ensemble: Any, n_rows: int, n_columns: int, weights: Array | None = None) -> Bag:
    """Return how members are drawn from data of this shape."""
    n_drawn = _n_drawn_rows(ensemble, n_rows, weights)
    if not is_bagging(ensemble):
        return Bag(n_rows, n_drawn, bool(ensemble.bootstrap), n_columns, n_columns, False)
    columns = _count(ensemble.max_features, n_columns), bool(ensemble.bootstrap_features)
    return Bag(n_rows, n_drawn, bool(ensemble.bootstrap), n_columns, *columns)


def chances_left_out(ensemble: Any, y: Array, weights: Array | None = None) -> Array:
    """Each row's chance of being out of bag for one member.

    Without replacement it takes no account of ``weights``, for which there is no formula.
    """
    n_rows = len(y)
    if not ensemble.bootstrap:
        n_drawn = _n_drawn_rows(ensemble, n_rows, weights)
        return np.full(n_rows, max(1 - n_drawn / n_rows, 0) if is_bagging(ensemble) else 0)
    # A forest draws rows in proportion to their class weights. "balanced_subsample" alone weights
    # the rows after an even draw.
    weights = np.ones(n_rows) if weights is None else weights
    if getattr(ensemble, "class_weight", None) not in (None, "balanced_subsample"):
        classes, codes = np.unique(y, return_inverse=True)
        of_classes = compute_class_weight(
            ensemble.class_weight, classes=classes, y=y, sample_weight=weights
        )
        weights = weights * of_classes[codes]
    return np.asarray((1 - weights / weights.sum()) ** _n_drawn_rows(ensemble, n_rows, weights))


def draws_a_share(ensemble: Any) -> bool:
    return not (ensemble.max_samples is None or isinstance(ensemble.max_samples, Integral))


def _n_drawn_rows(ensemble: Any, n_rows: int, weights: Array | None) -> int:
    """How many rows a member draws. With weights, a share is taken of their sum."""
    if weights is not None and draws_a_share(ensemble):
        return _count(ensemble.max_samples, weights.sum())
    return _count(ensemble.max_samples, n_rows)


def _count(count_or_share: Any, size: float) -> int:
    if count_or_share is None or isinstance(count_or_share, Integral):
        return int(count_or_share or size)
    return max(1, int(count_or_share * size))


def member_seed(ensemble: Any, seed: int) -> int:
    """The ``random_state`` of a member that has just one, given its seed from the ensemble."""
    return next_seed(seed) if is_bagging(ensemble) else int(seed)


@lru_cache(maxsize=4096)  # the candidates of a search ask for the same ones
def next_seed(seed: int) -> int:
    """The first seed that ``RandomState(seed)`` hands out."""
    return int(member_seeds(seed, 1)[0])


def drew(fitted: Any, draw: Draw) -> bool:
    """Whether a fitted ensemble's first member has the columns and rows of ``draw``."""
    assert draw.given is not None
    every = np.arange(fitted.n_features_in_)
    columns = fitted.estimators_features_[0] if is_bagging(fitted) else every
    is_same_rows = np.array_equal(
        np.sort(draw.given[fitted.estimators_samples_[0]]), np.sort(draw.rows)
    )
    return is_same_rows and np.array_equal(columns, every if draw.columns is None else draw.columns)
