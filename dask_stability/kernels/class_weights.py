"""``class_weight``. Models differ in the rows and labels that they apply it to."""

from typing import Any

import numpy as np
from sklearn.utils.class_weight import compute_class_weight

from dask_stability.errors import Unsupported
from dask_stability.kernels.base import unknown_value
from dask_stability.study.plan import Array
from dask_stability.study.sample import Sample


def balancing(totals: Array, *, if_absent: float = 0.0) -> Array:
    """The weights that make the classes' totals equal, and keep their sum."""
    shares = np.count_nonzero(totals) * totals
    return np.divide(totals.sum(), shares, out=np.full(len(totals), if_absent), where=totals > 0)


def looked_up(setting: Any, classes: Array) -> Array:
    """The weights that a dictionary gives to these classes."""
    try:
        return compute_class_weight(setting, classes=classes, y=classes)
    except (TypeError, ValueError):
        raise Unsupported("class_weight does not fit the classes") from None


class ClassWeight:
    """The ``class_weight`` of trees, which scikit-learn works out from the rows of a fit."""

    def __init__(self, setting: Any, sample: Sample) -> None:
        self.setting, self.sample, self.is_set = setting, sample, setting is not None
        self._by_classes_present: dict[bytes, Array] = {}

    def require_no_labels(self) -> None:
        if isinstance(self.setting, dict):
            raise Unsupported("class_weight names labels, which bagging recodes for its members")

    def of_classes(self, rows: Array, weights: Array | None = None) -> Array:
        """Each class's weight, if a fit is given these rows, and balances these weights of them."""
        target, classes = self.sample.target, self.sample.classes
        assert target is not None and classes is not None
        sizes = np.bincount(target[rows], minlength=len(classes))
        is_present = sizes > 0
        if isinstance(self.setting, dict):
            if (key := is_present.tobytes()) not in self._by_classes_present:
                found = np.zeros(len(classes))
                found[is_present] = looked_up(self.setting, classes[is_present])
                self._by_classes_present[key] = found
            return self._by_classes_present[key]
        if weights is not None:
            sizes = np.bincount(target[rows], weights, len(classes))
        if not sizes[is_present].all():
            raise Unsupported("a class that is to be balanced has no weight")
        return balancing(sizes)


class LogitClassWeight:
    """The ``class_weight`` of logistic regression, which is summed from a draw's counts."""

    def __init__(self, model: Any, sample: Sample) -> None:
        assert sample.classes is not None
        self.sample, self.given = sample, model.class_weight
        self.fixed = np.ones(len(sample.classes))
        if isinstance(self.given, dict):
            self.fixed = looked_up(self.given, sample.classes)
        if not (self.fixed > 0).all() or (isinstance(self.given, str) and self.given != "balanced"):
            raise unknown_value(model, "class_weight")

    def __call__(self, counts: Array) -> Array:
        if not self.given:
            return self.fixed
        assert self.sample.target is not None
        weights = counts if self.sample.weights is None else counts * self.sample.weights
        totals = np.bincount(self.sample.target, weights, len(self.fixed))
        if self.given == "balanced":
            return balancing(totals, if_absent=1.0)
        if not totals.all():  # the estimator may then object to the dictionary
            raise Unsupported("a resample lacks a class that has a weight")
        return self.fixed
