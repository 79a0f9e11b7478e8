"""Fast paths that share work between refits. In any doubt there is none, and ``fit`` is called."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn import ensemble, linear_model, tree
from sklearn.base import is_classifier
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

from dask_stability.errors import ClusterError
from dask_stability.fitters.kernels.base import Draw, Fitted, Kernel, only_sets
from dask_stability.fitters.sample import Sample
from dask_stability.plan import Array

__all__ = ["Draw", "Fitted", "Kernel", "agrees", "find", "required"]

_TREES = tree.DecisionTreeRegressor, tree.DecisionTreeClassifier
_FORESTS = (
    ensemble.RandomForestRegressor,
    ensemble.RandomForestClassifier,
    ensemble.BaggingRegressor,
    ensemble.BaggingClassifier,
)
_LEAST_SQUARES = (
    linear_model.LinearRegression,
    linear_model.Ridge,
    linear_model.Lasso,
    linear_model.ElasticNet,
)


def find(estimator: Any, sample: Sample) -> Kernel | None:
    """Return the kernel for this exact class, these parameters and this data, if there is one."""
    scaler = None
    if type(estimator) is Pipeline and only_sets(estimator, "steps"):
        *before, estimator = (step for _, step in estimator.steps)
        if before:
            scaler = before[0]
            if len(before) > 1 or type(scaler) is not StandardScaler:
                return None
        if type(estimator) in _TREES + _FORESTS:
            return None
    kind = type(estimator)
    if kind not in (*_TREES, *_FORESTS, *_LEAST_SQUARES, linear_model.LogisticRegression):
        return None
    if is_classifier(estimator) != (sample.classes is not None):
        return None
    if sample.target is None or sample.target.ndim != 1 or sample.dense() is None:
        return None
    # Imported on demand: Numba alone takes a good part of a second.
    if kind in _TREES or kind in _FORESTS:
        from dask_stability.fitters.kernels.trees import ForestKernel, TreeKernel

        return (TreeKernel if kind in _TREES else ForestKernel).build(estimator, sample)
    from dask_stability.fitters.kernels.linear import LinearKernel
    from dask_stability.fitters.kernels.logistic import LogisticKernel

    solver = LinearKernel if kind in _LEAST_SQUARES else LogisticKernel
    return solver.build(estimator, scaler, sample)


def required(kernel: Kernel | None, name: str) -> Kernel:
    """A run never changes engine halfway."""
    if kernel is None or kernel.name != name:
        raise ClusterError(f"the run uses the {name} kernel, which this installation lacks for it")
    return kernel


def agrees(
    kernel: Kernel, draws: Sequence[Draw], expected: Sequence[Array], distance: float
) -> bool:
    """Whether a solver stays within 5% of ``distance``, a refit's distance from the original.

    scikit-learn's solvers stop early, and where they stop is part of the user's procedure.
    """
    for draw, own in zip(draws, expected, strict=True):
        fitted = kernel.fit(draw)
        if fitted is None:
            return False
        error = np.abs(fitted.predictions - np.reshape(own, fitted.predictions.shape)).mean()
        if not error <= 0.05 * distance + 1e-12 * np.abs(own).mean():
            return False
    return True
