"""sklearn-ensemble-cv's names, arguments and return shapes, on this library's engine.

``n_jobs`` and ``verbose`` are accepted and left to Dask. New code is better served by
`dask_stability.EnsembleSearchCV`.
"""

from dask_stability.ensemble_cv.estimator import Ensemble
from dask_stability.ensemble_cv.simulate import generate_data, reset_random_seeds
from dask_stability.ensemble_cv.tuning import (
    ECV,
    GCV,
    KFoldCV,
    comp_empirical_ecv,
    comp_empirical_gcv,
    splitCV,
)

__all__ = [
    "ECV",
    "GCV",
    "Ensemble",
    "KFoldCV",
    "comp_empirical_ecv",
    "comp_empirical_gcv",
    "generate_data",
    "reset_random_seeds",
    "splitCV",
]
