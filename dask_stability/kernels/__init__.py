"""Fast paths that share work between refits. In any doubt there is none, and ``fit`` is called."""

from collections.abc import Sequence
from pkgutil import resolve_name
from typing import Any

from sklearn import ensemble, linear_model, tree
from sklearn.base import is_classifier

from dask_stability.errors import ClusterError
from dask_stability.inputs.sample import Sample
from dask_stability.kernels.base import Fitted, Kernel, last_step
from dask_stability.kernels.fidelity import first_faithful

__all__ = ["Fitted", "Kernel", "find", "first_faithful", "longest_run", "required", "serves"]

#: Each kernel, in order of preference, and the exact classes (of a pipeline, its last step's) that
#: it serves. They are imported on demand: Numba alone takes a good part of a second.
_REGISTRY = {
    "trees:TreeKernel": (tree.DecisionTreeRegressor, tree.DecisionTreeClassifier),
    "trees:ForestKernel": (
        ensemble.RandomForestRegressor,
        ensemble.RandomForestClassifier,
        ensemble.BaggingRegressor,
        ensemble.BaggingClassifier,
    ),
    "linear:LinearKernel": (
        linear_model.LinearRegression,
        linear_model.Ridge,
        linear_model.Lasso,
        linear_model.ElasticNet,
    ),
    "logistic:LogisticKernel": (linear_model.LogisticRegression,),
    "lbfgs:LbfgsKernel": (linear_model.LogisticRegression,),
}
#: Numbers in one copy of a run's counts, predictions and cross-products. Longer runs spend less
#: time in Python, and shorter ones stay in the processor's cache.
_RUN_SIZE = 2**19


def serves(estimator: Any) -> bool:
    """Whether any kernel is for this class; its parameters and the data may still rule that out."""
    return any(type(last_step(estimator)) in classes for classes in _REGISTRY.values())


def find(estimator: Any, sample: Sample) -> list[Kernel]:
    """Return the kernels for this exact class, these parameters and this data, the best first."""
    model = last_step(estimator)
    names = [name for name, classes in _REGISTRY.items() if type(model) in classes]
    if not names or is_classifier(model) != (sample.classes is not None):
        return []
    if sample.target is None or sample.target.ndim != 1 or sample.dense() is None:
        return []
    built = (resolve_name(f"{__name__}.{name}").build(estimator, sample) for name in names)
    return [kernel for kernel in built if kernel is not None]


def required(kernels: Sequence[Kernel], name: str) -> Kernel:
    """A run never changes engine halfway."""
    for kernel in kernels:
        if kernel.name == name:
            return kernel
    raise ClusterError(f"the run uses the {name} kernel, which this installation lacks for it")


def longest_run(sample: Sample) -> int:
    """How many draws to give a kernel at once."""
    n_points = sum(points.shape[0] for points in sample.points)
    width = 1 if sample.classes is None else len(sample.classes)
    return max(1, int(_RUN_SIZE // (sample.n_rows + n_points * width + sample.X.shape[1] ** 2)))
