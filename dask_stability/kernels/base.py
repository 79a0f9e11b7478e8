"""What every kernel takes and gives."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import sklearn
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags

from dask_stability.attributes import Attributes
from dask_stability.errors import Unsupported
from dask_stability.kernels.features import Features
from dask_stability.study.fingerprint import describe
from dask_stability.study.plan import Array
from dask_stability.study.resampling.base import Draw
from dask_stability.study.sample import Sample


class Fitted(NamedTuple):
    """Predictions at every point: numbers, or a probability for each training class."""

    predictions: Array
    leverage: Array | None = None
    attributes: Attributes | None = None  # as much as it can of what the sample has ``recorded``


class Kernel(ABC):
    """Fits one estimator on draws of a table. The sample gives the outcomes and weights.

    The table may be another for each draw. What a kernel works out from one belongs in its
    ``shared``, or in a column's. `Unsupported`, raised at any time, leaves the work to ``fit``.
    """

    name: str
    is_seeded = False  # whether it reads a draw's ``seed``, ``seeds`` or ``inner_cv``
    takes_bags = False  # whether a draw may be an ensemble's, with its own columns and weights
    takes_scaler = False  # whether the estimator may be a pipeline of StandardScaler and the model
    takes_gaps = takes_float32 = takes_categories = False
    #: The parameter whose smaller values are early stages of the same fit; see ``stages``.
    size_parameter: str | None = None
    # These three decide only where and in what batches refits run.
    typical_gain = 12.0  # how many times faster than the estimator's own fit
    holds_gil = False
    needs_runs = False  # whether it holds the GIL for most of a call that has only one draw

    def __init__(self, estimator: Any, sample: Sample) -> None:
        """Raise `Unsupported` unless the kernel knows these parameters and outcomes."""
        self.estimator, self.model, self.sample = estimator, last_step(estimator), sample

    @cached_property
    def _takes_sparse(self) -> bool:
        return bool(get_tags(self.estimator).input_tags.sparse)

    @property
    def has_scaler(self) -> bool:
        """For a kernel that ``takes_scaler``: whether it was given one."""
        return self.estimator is not self.model

    @cached_property
    def size(self) -> int:
        return int(self.estimator.get_params()[self.size_parameter])

    def admit(self, features: Features) -> None:
        """Raise `Unsupported` unless the kernel can fit this table. It comes before ``fit``."""
        if not self.takes_categories and features.has_categories:
            raise self.refusal("is given text or categories")
        if not self.takes_gaps and features.has_gaps:
            raise self.refusal("is given missing values")
        if not self.takes_float32 and features.is_float32:
            raise self.refusal("works in float32 on this table")
        if features.is_sparse and not self._takes_sparse:
            raise self.refusal("is given a sparse table")
        if features.is_too_sparse:
            raise self.refusal("is given a large sparse table")

    @abstractmethod
    def fit(
        self, features: Features, draws: Sequence[Draw], *, leverage: bool = False
    ) -> list[Fitted | None]:
        """Fit each draw, to the same bits whatever the others are. None leaves it to ``fit``."""

    def attempt(
        self, features: Features, draws: Sequence[Draw], *, leverage: bool = False
    ) -> list[Fitted | None]:
        """As ``fit``, for any table."""
        try:
            self.admit(features)
            return self.fit(features, draws, leverage=leverage)
        except Unsupported:
            return [None] * len(draws)

    def alternatives(self) -> list["Kernel"]:
        """Other kernels of this class for the same estimator, to be tried after this one."""
        return []

    def stages(self, features: Features, draw: Draw, sizes: Sequence[int]) -> list[Fitted] | None:
        """What ``fit`` would give, to the bit, at each of some rising ``size_parameter`` values."""
        raise NotImplementedError

    def follows(self, fitted: Any) -> bool:
        """Whether scikit-learn made ``fitted`` in the way that this kernel assumes."""
        return True

    def retrace(self, features: Features, draw: Draw, fitted: Any) -> Fitted | None:
        """Fit the draw that ``fitted`` had, to be compared with it point by point.

        Where only rounding decides between equally good choices, choose as ``fitted`` did.
        """
        return self.fit(features, [draw])[0]

    def require_applies(self, features: Features, fitted: Any) -> None:
        """Raise `Unsupported` unless ``fitted`` may be retraced on this table."""
        if not self.follows(fitted):
            raise self.refusal("stops short, or is fitted otherwise than its kernel assumes")
        self.admit(features)

    def refusal(self, reason: str) -> Unsupported:
        return Unsupported(f"{type(self.model).__name__} {reason}")


def last_step(estimator: Any) -> Any:
    return estimator.steps[-1][1] if type(estimator) is Pipeline else estimator


@cache
def _defaults(kind: Any) -> dict[str, Any]:
    return {name: p.default for name, p in inspect.signature(kind).parameters.items()}


def require_defaults(estimator: Any, *known: str) -> None:
    """Refuse unless every other parameter, those of future releases included, has its default."""
    defaults = _defaults(estimator.__class__)
    for name, value in estimator.get_params(deep=False).items():
        if name in known or value is defaults[name]:
            continue
        if describe(value) != describe(defaults[name]):
            raise unknown_value(estimator, name)


def require_no_routing(sample: Sample) -> None:
    if sample.weights is not None and sklearn.get_config()["enable_metadata_routing"]:
        raise Unsupported("metadata routing may give the weights to any step")


def unknown_value(estimator: Any, name: str) -> Unsupported:
    """The value is not shown, as it may be a secret and this reason is stored."""
    return Unsupported(f"{type(estimator).__name__} has a {name} that no kernel follows")
