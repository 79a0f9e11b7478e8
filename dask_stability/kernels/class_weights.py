"""The two kinds of ``class_weight``. Models differ in the rows and labels that they apply it to."""

from typing import Any

import numpy as np
from sklearn.utils.class_weight import compute_class_weight

from dask_stability.errors import Unsupported
from dask_stability.study.plan import Array


def balancing(totals: Array, *, if_absent: float) -> Array:
    """The weights that make the classes' totals equal, and keep their sum."""
    shares = np.count_nonzero(totals) * totals
    return np.divide(totals.sum(), shares, out=np.full(len(totals), if_absent), where=totals > 0)


def looked_up(setting: Any, classes: Array) -> Array:
    """The weights that a dictionary gives to these classes."""
    try:
        return compute_class_weight(setting, classes=classes, y=classes)
    except (TypeError, ValueError):
        raise Unsupported("class_weight does not fit the classes") from None
