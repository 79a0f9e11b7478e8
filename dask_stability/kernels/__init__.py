"""Fast paths that share work between refits. In any doubt there is none, and ``fit`` is called."""

from collections.abc import Sequence
from pkgutil import resolve_name
from typing import Any

from sklearn import ensemble, linear_model, model_selection, tree
from sklearn.base import is_classifier
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import Pipeline

from dask_stability.errors import ClusterError, Unsupported
from dask_stability.kernels.base import Fitted, Kernel, last_step
from dask_stability.kernels.features import Features, UsersFeatures
from dask_stability.kernels.fidelity import EstimatorFit, first_faithful
from dask_stability.kernels.preparation import in_pipeline
from dask_stability.study.sample import Sample

__all__ = [
    "EstimatorFit",
    "Features",
    "Fitted",
    "Kernel",
    "UsersFeatures",
    "find",
    "first_faithful",
    "last_step",
    "longest_run",
    "n_predictions",
    "required",
    "serves",
]

#: Each kernel, in order of preference, and the exact classes that it serves. They are imported on
#: demand: Numba alone takes a good part of a second.
_REGISTRY: dict[str, tuple[Any, ...]] = {
    "trees.tree:TreeKernel": (tree.DecisionTreeRegressor, tree.DecisionTreeClassifier),
    "trees.ensembles:ForestKernel": (
        ensemble.RandomForestRegressor,
        ensemble.RandomForestClassifier,
        ensemble.BaggingRegressor,
        ensemble.BaggingClassifier,
    ),
    "tuning.search:SearchKernel": (
        model_selection.GridSearchCV,
        model_selection.RandomizedSearchCV,
    ),
    "trees.ensembles:GradientBoostingKernel": (
        ensemble.GradientBoostingRegressor,
        ensemble.GradientBoostingClassifier,
    ),
    "histogram.kernel:HistogramKernel": (
        ensemble.HistGradientBoostingRegressor,
        ensemble.HistGradientBoostingClassifier,
    ),
    "linear.kernel:LinearKernel": (
        linear_model.LinearRegression,
        linear_model.Ridge,
        linear_model.Lasso,
        linear_model.ElasticNet,
    ),
    "linear.kernel:ElasticNetCVKernel": (linear_model.LassoCV, linear_model.ElasticNetCV),
    "linear.kernel:RidgeCVKernel": (linear_model.RidgeCV,),
    "neighbours.kernel:NeighboursKernel": (KNeighborsClassifier, KNeighborsRegressor),
    "logistic.kernel:SolverKernel": (linear_model.LogisticRegression,),
    "logistic.optimum:OptimumKernel": (linear_model.LogisticRegression,),
    "logistic.kernel:TunedKernel": (linear_model.LogisticRegressionCV,),
}
#: The same for censored outcomes. Classes go by their full names, as their library is optional.
_FOR_CENSORED = {"cox:CoxKernel": ("sksurv.linear_model.coxph.CoxPHSurvivalAnalysis",)}
#: Numbers in one copy of a run's counts, predictions and cross-products. Longer runs spend less
#: time in Python, and shorter ones stay in the processor's cache.
_RUN_SIZE = 2**19


def serves(estimator: Any) -> bool:
    """Whether any kernel is for this class; its parameters and the data may still rule that out."""
    return bool(_names_for(last_step(estimator)))


def _names_for(model: Any) -> list[str]:
    kind = type(model)
    spellings = {kind, f"{kind.__module__}.{kind.__qualname__}"}
    return [name for name, served in (_REGISTRY | _FOR_CENSORED).items() if spellings & {*served}]


def find(estimator: Any, sample: Sample) -> list[Kernel]:
    """Return the kernels for this exact class and these parameters, the best first.

    If there is none, `Unsupported` says why.
    """
    model = last_step(estimator)
    names = _names_for(model)
    if not names:
        raise Unsupported(f"{type(model).__name__} has no kernel")
    if sample.target is None or sample.target.ndim != 1:
        raise Unsupported("the outcome is not one number or one label per row")
    is_censored = sample.horizon is not None
    has_classes = sample.classes is not None and not is_censored
    if is_classifier(model) != has_classes or (names[0] in _FOR_CENSORED) != is_censored:
        raise Unsupported(f"{type(model).__name__} is not made for this task")
    found, refusals = [], []
    for name in names:
        kind = resolve_name(f"{__name__}.{name}")
        try:
            if type(estimator) is Pipeline:
                kernel = in_pipeline(kind, estimator, sample)
            else:
                kernel = kind(estimator, sample)
            found += [kernel, *kernel.alternatives()]
        except Unsupported as refusal:
            refusals.append(refusal)
    if not found:
        raise refusals[-1]
    return found


def required(kernels: Sequence[Kernel], name: str) -> Kernel:
    """The kernel that a run began with, as a run never changes engine halfway."""
    for kernel in kernels:
        if kernel.name == name:
            return kernel
    raise ClusterError(f"the run uses the {name} kernel, which this installation lacks for it")


def longest_run(sample: Sample) -> int:
    """How many draws to give a kernel at once."""
    size = sample.n_rows + n_predictions(sample) + sample.X.shape[1] ** 2
    return max(1, int(_RUN_SIZE // size))


def n_predictions(sample: Sample) -> int:
    """How many numbers a kernel gives for each draw."""
    n_points = sum(int(points.shape[0]) for points in sample.points)
    n_horizons = len(sample.horizon) if isinstance(sample.horizon, tuple) else 1
    return n_points * n_horizons * (1 if sample.classes is None else len(sample.classes))
