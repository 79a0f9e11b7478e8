"""What every kernel takes and gives."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple, Self

from sklearn.pipeline import Pipeline

from dask_stability.fingerprint import describe
from dask_stability.inputs.sample import Sample
from dask_stability.plan import Array
from dask_stability.resampling.base import Draw


class Fitted(NamedTuple):
    """Predictions at every point: numbers, or a probability for each training class."""

    predictions: Array
    leverage: Array | None = None


class Kernel(ABC):
    """Fits one estimator on many draws of one sample."""

    name: str
    is_solver: bool  # a solver takes no seed, and is compared with the estimator before use
    takes_bags = True  # whether a draw may be an ensemble's, with its own columns and weights
    #: These two decide only where and in what batches refits run.
    typical_gain, holds_gil = 12.0, False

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
