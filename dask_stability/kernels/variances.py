"""When a column's variance in a draw is only rounding: ``StandardScaler``'s, or a kernel's own.

`is_constant` is the scaler's one rule. The variance that it judges comes from whatever a kernel has
at hand: a pipeline's whole table, the rows gathered for a logistic solver, or just two moments.
"""

from typing import Any

import numpy as np

from dask_stability.study.plan import Array

_EPSILON = float(np.finfo(np.float64).eps)
#: Of the mean square. A smaller variance, found by taking away the squared mean, keeps fewer than
#: about five digits.
_LEAST_VARIANCE = 1e-10


def is_constant(variances: Any, means: Any, n_rows: Any) -> Any:
    """Whether ``StandardScaler`` leaves a column undivided. It takes numbers or arrays."""
    return variances <= (n_rows * _EPSILON * means) ** 2


def is_variance_lost(means: Array, squares: Array) -> Array:
    """Whether a draw lies so far from a column's zero that its two moments hide its variance.

    Kernels shift each column by a typical value, so this is a draw of only untypical rows.
    """
    return squares - means**2 < _LEAST_VARIANCE * squares


def scaler_variances(means: Array, squares: Array, *, shift: Array, n_rows: Array) -> Array:
    """What ``StandardScaler`` divides by, squared, from shifted columns' two moments.

    For a column that `is_variance_lost` it is 1, which may be wrong.
    """
    variances = squares - means**2
    is_left_alone = is_constant(variances, means + shift, n_rows) | is_variance_lost(means, squares)
    return np.where(is_left_alone, 1.0, variances)
