"""What lies inside a fitted model: coefficients, importances, tuned parameters and splits.

Kernels and fitted estimators both give an `Attributes`, so the two are recorded, and
compared, alike.
"""

from dask_stability.attributes.base import (
    BEST_PARAMS,
    COEFFICIENTS,
    IMPORTANCES,
    KINDS,
    SPLITS,
    Attributes,
    Names,
    Tree,
)

__all__ = [
    "BEST_PARAMS",
    "COEFFICIENTS",
    "IMPORTANCES",
    "KINDS",
    "SPLITS",
    "Attributes",
    "Names",
    "Tree",
]
