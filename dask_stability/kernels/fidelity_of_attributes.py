"""Whether a kernel gives the estimator's own attributes.

Equal predictions do not show it: collinear columns can share a coefficient in many ways.
"""

from typing import Any

import numpy as np

from dask_stability.attributes import Attributes, Tree
from dask_stability.attributes.fitted import read
from dask_stability.attributes.tuned import as_texts, same_texts
from dask_stability.kernels.base import Kernel
from dask_stability.kernels.features import Features
from dask_stability.study.plan import Array
from dask_stability.study.resampling.base import Draw

#: Of the largest value. A solver that takes the same steps ends within about a hundredth of this.
_MOST_ERROR = 1e-5


def check_attributes(kernel: Kernel, features: Features, draw: Draw, fitted: Any) -> None:
    """Raise `Unsupported` unless the kernel gives what is recorded, as ``fitted`` has it."""
    kinds = kernel.sample.recorded
    found = kernel.retrace(features, draw, fitted)
    if found is None:  # the run, too, will leave this draw to the estimator
        return
    ours = found.attributes or Attributes()
    if missing := [kind for kind in sorted(kinds) if not ours.has([kind])]:
        raise kernel.refusal(f"has a kernel that does not give its {missing[0]}")
    theirs = read(fitted, kinds, names=features.names, points=kernel.sample.points[0])
    if theirs.names not in (None, ours.names):
        raise kernel.refusal("is given other columns than its kernel is")
    for kind in sorted(kinds):
        if not _are_same(getattr(ours, kind), getattr(theirs, kind)):
            raise kernel.refusal(f"has other {kind} than its kernel on this data")


def _are_same(ours: Any, theirs: Any) -> bool:
    if isinstance(theirs, Tree):
        return _are_same_trees(ours, theirs)
    if isinstance(theirs, dict):
        return same_texts(as_texts(ours), as_texts(theirs), share=_MOST_ERROR)
    return _are_close(ours, theirs)


def _are_close(ours: Array, theirs: Array) -> bool:
    if ours.shape != theirs.shape:
        return False
    return bool(np.abs(ours - theirs).max() <= _MOST_ERROR * np.abs(theirs).max())


def _are_same_trees(ours: Tree, theirs: Tree) -> bool:
    is_split = theirs.column >= 0
    return (
        np.array_equal(ours.column >= 0, is_split)
        and np.array_equal(ours.column[is_split], theirs.column[is_split])
        and np.array_equal(ours.threshold[is_split], theirs.threshold[is_split])
        and np.array_equal(ours.leaves, theirs.leaves)
    )
