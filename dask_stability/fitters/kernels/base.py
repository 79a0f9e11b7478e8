"""What every kernel takes and gives."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.pipeline import Pipeline

from dask_stability.fingerprint import describe
from dask_stability.fitters.sample import Sample
from dask_stability.plan import Array


class Draw(NamedTuple):
    """One fit's share of the training data."""

    rows: Array  # in drawn order, with repeats
    counts: Array  # per training row
    seed: Any  # the estimator's random_state for this fit
    key: Hashable  # equal for draws of the same rows and columns, within a run
    columns: Array | None = None
    n_given: int = 0  # if set, the fit gets this many rows with counts as weights, not repeats


class Fitted(NamedTuple):
    """Predictions at every point: numbers, or a probability for each training class."""

    predictions: Array
    leverage: Array | None = None


class Stacked(list[Any]):
    """Draws or fits whose counts or predictions are, in order, the rows of ``array``.

    Stacking them again would give up the GIL, and queue for it, once per refit.
    """

    def __init__(self, items: Iterable[Any], array: Array) -> None:
        super().__init__(items)
        self.array = array


def stacked(items: Sequence[Any], field: str) -> Array:
    """The ``counts`` of draws, or the ``predictions`` of fits, as one array to be read only."""
    if isinstance(items, Stacked):
        return items.array
    return np.array([getattr(item, field) for item in items])


class Kernel(ABC):
    """Fits one estimator on many draws of one sample."""

    name: str
    is_solver: bool  # a solver takes no seed, and is compared with the estimator before use

    @classmethod
    @abstractmethod
    def build(cls, estimator: Any, sample: Sample) -> Self | None:
        """Return None unless the kernel knows these parameters and this data."""

    @abstractmethod
    def fit(self, draws: Sequence[Draw], *, leverage: bool = False) -> list[Fitted | None]:
        """Fit each draw, to the same bits whatever the others are. None leaves it to ``fit``."""

    @abstractmethod
    def follows(self, model: Any) -> bool:
        """Whether ``model``, fitted by scikit-learn, was made the way that this kernel assumes."""


def last_step(estimator: Any) -> Any:
    return estimator.steps[-1][1] if type(estimator) is Pipeline else estimator


@cache
def _defaults(kind: Any) -> dict[str, Any]:
    return {name: p.default for name, p in inspect.signature(kind).parameters.items()}


def only_sets(estimator: Any, *known: str) -> bool:
    """Whether every other parameter, those of future releases included, has its default."""
    defaults = _defaults(estimator.__class__)
    return all(
        name in known or value is defaults[name] or describe(value) == describe(defaults[name])
        for name, value in estimator.get_params(deep=False).items()
    )
