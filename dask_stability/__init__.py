"""How stable are a model's predictions, and how good is a bagged ensemble at every size?

Names are imported when first used, so importing the package loads no heavy library.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:  # for editors and type checkers, which do not run __getattr__
    from dask_stability.audit.api import bootstrap_instability, bootstrap_predictions
    from dask_stability.audit.frontier import pareto_front, stability_frontier
    from dask_stability.ensemble.predictions import ensemble_predictions
    from dask_stability.ensemble.search import EnsembleSearchCV
    from dask_stability.errors import (
        ClusterError,
        InputError,
        RefitError,
        StabilityError,
        StabilityWarning,
        StoreDamagedError,
        StoreError,
        StoreMismatchError,
    )
    from dask_stability.plots.audit import (
        plot_convergence,
        plot_mape_by_prediction,
        plot_prediction_instability,
    )
    from dask_stability.plots.choice import plot_risk_curve, plot_stability_frontier
    from dask_stability.plots.clinical import (
        plot_calibration_stability,
        plot_classification_instability,
        plot_decision_curve_stability,
    )
    from dask_stability.reducers.clinical import calibration_stability, decision_curve_stability
    from dask_stability.reducers.gcv import cgcv_risk, gcv_risk
    from dask_stability.reducers.instability import summarize
    from dask_stability.reducers.intervals import classification_instability, instability_interval
    from dask_stability.reducers.performance import corrected_performance
    from dask_stability.reducers.risk import ecv_risk, holdout_risk
    from dask_stability.report.page import write_report
    from dask_stability.stored import open_predictions

_HOMES = {
    "audit.api": "bootstrap_instability bootstrap_predictions",
    "audit.frontier": "pareto_front stability_frontier",
    "ensemble.predictions": "ensemble_predictions",
    "ensemble.search": "EnsembleSearchCV",
    "errors": "ClusterError InputError RefitError StabilityError StabilityWarning "
    "StoreDamagedError StoreError StoreMismatchError",
    "plots.audit": "plot_convergence plot_mape_by_prediction plot_prediction_instability",
    "plots.choice": "plot_risk_curve plot_stability_frontier",
    "plots.clinical": "plot_calibration_stability plot_classification_instability "
    "plot_decision_curve_stability",
    "reducers.clinical": "calibration_stability decision_curve_stability",
    "reducers.intervals": "classification_instability instability_interval",
    "reducers.gcv": "cgcv_risk gcv_risk",
    "reducers.instability": "summarize",
    "reducers.performance": "corrected_performance",
    "reducers.risk": "ecv_risk holdout_risk",
    "report.page": "write_report",
    "stored": "open_predictions",
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names.split()}
__all__ = sorted(_HOME_OF)


def __getattr__(name: str) -> Any:
    if name == "ensemble_cv":
        return import_module(f"{__name__}.{name}")
    if name not in _HOME_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOME_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
