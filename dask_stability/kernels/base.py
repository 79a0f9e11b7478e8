"""What every kernel takes and gives, and how it checks an estimator's parameters."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, cached_property
from math import inf
from numbers import Integral
from typing import Any, NamedTuple, TypeVar

import numpy as np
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

T = TypeVar("T")
#: For each parameter, a test of whether scikit-learn accepts a value.
Ranges = Mapping[str, Callable[[Any], bool]]


class Fitted(NamedTuple):
    """Predictions at every point: numbers, or a probability for each training class."""

    predictions: Array
    leverage: Array | None = None
    attributes: Attributes | None = None  # those in ``sample.recorded`` that the kernel can give


class Kernel:
    """Fits one estimator on draws of a table. The sample gives the outcomes and weights.

    A pipeline may give each draw its own table, so cache what depends on a table in its ``shared``,
    or in a column's. `Unsupported`, raised at any time, leaves the work to the estimator.
    """

    name: str
    is_seeded = False  # whether it reads a draw's ``seed``, ``seeds`` or ``inner_cv``
    takes_bags = False  # whether a draw may be an ensemble's, with its own columns and weights
    takes_scaler = False  # whether the estimator may be a pipeline of StandardScaler and the model
    takes_missing = takes_float32 = takes_categories = False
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
        if not self.takes_missing and features.has_missing:
            raise self.refusal("is given missing values")
        if not self.takes_float32 and features.is_float32:
            raise self.refusal("works in float32 on this table")
        if features.is_sparse and not self._takes_sparse:
            raise self.refusal("is given a sparse table")
        if features.is_too_sparse:
            raise self.refusal("is given a large sparse table")

    def fit(
        self, features: Features, draws: Sequence[Draw], *, leverage: bool = False
    ) -> list[Fitted | None]:
        """Fit each draw, to the same bits whatever the others are.

        None leaves a draw to the estimator. A kernel overrides this if its draws share work, and
        otherwise only `fit_draw`, or only `stages`.
        """
        return [unless_refused(self.fit_draw, features, draw) for draw in draws]

    def fit_draw(self, features: Features, draw: Draw) -> Fitted | None:
        return self.stages(features, draw, [self.size])[0]

    def attempt(
        self, features: Features, draws: Sequence[Draw], *, leverage: bool = False
    ) -> list[Fitted | None]:
        """As ``fit``, but a table that the kernel does not admit gives None for each draw."""
        try:
            self.admit(features)
            return self.fit(features, draws, leverage=leverage)
        except Unsupported:
            return [None] * len(draws)

    def alternatives(self) -> list["Kernel"]:
        """Other kernels of this class for the same estimator, to be tried after this one."""
        return []

    def stages(self, features: Features, draw: Draw, sizes: Sequence[int]) -> list[Fitted]:
        """What ``fit`` would give, to the bit, at each of some rising ``size_parameter`` values."""
        raise NotImplementedError

    def fit_sizes(self, features: Features, draw: Draw, sizes: Iterable[int]) -> dict[int, Fitted]:
        """The `stages` by their size, for any table, and for sizes in any order."""
        self.admit(features)
        rising = sorted(set(sizes))
        return dict(zip(rising, self.stages(features, draw, rising), strict=True))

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


def unless_refused(function: Callable[..., T], *arguments: Any) -> T | None:
    """The function's result, or None if it raises `Unsupported`."""
    try:
        return function(*arguments)
    except Unsupported:
        return None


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
    """The refusal of a parameter. Its value may be a secret, and this text is stored."""
    return Unsupported(f"{type(estimator).__name__} has a {name} that no kernel follows")


def is_count(value: Any, least: int = 1) -> bool:
    return isinstance(value, Integral) and int(value) >= least


def is_share(value: Any, most: float = 1) -> bool:
    return isinstance(value, float | np.floating) and bool(0 < value <= most and value < inf)


def is_flag(value: Any) -> bool:
    return isinstance(value, bool | np.bool_)


def is_one_of(value: Any, *names: str) -> bool:
    return value is None or (isinstance(value, str) and value in names)


def require_within(model: Any, ranges: Ranges, *free: str) -> None:
    """Refuse unless each parameter is in its range, is ``free``, or has its default.

    Compiled code relies on the ranges, and a search may hold a candidate that no fit has checked.
    """
    require_defaults(model, *ranges, *free)
    for name, is_valid in ranges.items():
        if hasattr(model, name) and not is_valid(getattr(model, name)):
            raise unknown_value(model, name)
