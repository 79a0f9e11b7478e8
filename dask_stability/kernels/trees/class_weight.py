"""The ``class_weight`` of trees and forests."""

from typing import Any

import numpy as np

from dask_stability.errors import Unsupported
from dask_stability.kernels.class_weights import balancing, looked_up
from dask_stability.study.plan import Array
from dask_stability.study.sample import Sample


class ClassWeight:
    """A ``class_weight``, which scikit-learn works out from the rows that it is given."""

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
        is_present, found = sizes > 0, np.zeros(len(classes))
        if isinstance(self.setting, dict):
            found[is_present] = self._from_dict(classes[is_present], is_present.tobytes())
            return found
        if weights is not None:
            sizes = np.bincount(target[rows], weights, len(classes))
        if not sizes[is_present].all():
            raise Unsupported("a class that is to be balanced has no weight")
        return balancing(sizes, if_absent=0.0)

    def _from_dict(self, present: Array, key: bytes) -> Array:
        if key not in self._by_classes_present:
            self._by_classes_present[key] = looked_up(self.setting, present)
        return self._by_classes_present[key]
