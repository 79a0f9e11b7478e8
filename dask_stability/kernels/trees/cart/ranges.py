"""The values that scikit-learn accepts. A search's candidates reach a kernel unchecked."""

from collections.abc import Callable, Mapping
from math import inf
from numbers import Integral
from typing import Any

import numpy as np

from dask_stability.kernels.base import require_defaults, unknown_value

Ranges = Mapping[str, Callable[[Any], bool]]


def is_count(value: Any, least: int = 1) -> bool:
    return isinstance(value, Integral) and int(value) >= least


def is_share(value: Any, most: float = 1) -> bool:
    return isinstance(value, float | np.floating) and bool(0 < value <= most and value < inf)


def is_flag(value: Any) -> bool:
    return isinstance(value, bool | np.bool_)


def is_one_of(value: Any, *names: str) -> bool:
    return value is None or (isinstance(value, str) and value in names)


#: The parameters that decide a tree's size, which forests and boosting have too.
TREE_SIZE: Ranges = {
    "max_depth": lambda v: v is None or is_count(v),
    "min_samples_split": lambda v: is_count(v, 2) or is_share(v),
    "min_samples_leaf": lambda v: is_count(v) or (is_share(v) and v < 1),
    "max_features": lambda v: is_count(v) or is_share(v) or is_one_of(v, "sqrt", "log2"),
}


def require_within(model: Any, ranges: Ranges, *free: str) -> None:
    """Refuse unless each parameter is in its range, is ``free``, or has its default."""
    require_defaults(model, *ranges, *free)
    for name, is_valid in ranges.items():
        if hasattr(model, name) and not is_valid(getattr(model, name)):
            raise unknown_value(model, name)
