"""What lies inside a fitted model: coefficients, importances, tuned parameters and splits.

Kernels and fitted estimators both give an `Insides`, so the two are recorded, and compared, alike.
"""

from dask_stability.insides.base import (
    BEST_PARAMS,
    COEFFICIENTS,
    IMPORTANCES,
    KINDS,
    SPLITS,
    Insides,
    Names,
    Tree,
)

__all__ = [
    "BEST_PARAMS",
    "COEFFICIENTS",
    "IMPORTANCES",
    "KINDS",
    "SPLITS",
    "Insides",
    "Names",
    "Tree",
]
