"""From a fitted survival model to each point's risk by a horizon."""

from typing import Any

import numpy as np

from dask_stability.errors import RefitError
from dask_stability.study import tables
from dask_stability.study.parts import parts
from dask_stability.study.plan import Array
from dask_stability.study.tables import Table

_POINTS_AT_ONCE = 1000  # each gets a whole survival curve, as long as the training rows
#: A baseline hazard beyond this, or below its inverse, came from sums that may have overflowed.
_LARGEST_BASELINE = 1e290


def risks_by(horizon: float, model: Any, points: Table) -> Array:
    """A resample's follow-up may end before the horizon; its curves then stay level."""
    if (risks := _from_hazards(horizon, model, points)) is not None:
        return risks
    found = list[float]()
    for start in range(0, points.shape[0], _POINTS_AT_ONCE):
        rows = np.arange(start, min(start + _POINTS_AT_ONCE, points.shape[0]))
        curves = model.predict_survival_function(tables.take(points, rows))
        found += (_from_curve(horizon, curve) for curve in curves)
    return np.array(found)


def proportional_risks(baseline: float, scores: Array) -> Array:
    """The risks where the cumulative hazard is ``baseline * exp(scores)``.

    The baseline's survival, raised to a power, would not do. With a predictor far from zero, such
    as a calendar year, it rounds to exactly 0 or 1.
    """
    with np.errstate(divide="ignore", over="ignore"):  # whose infinities are risks of 0 and 1
        return np.asarray(-np.expm1(-np.exp(np.log(baseline) + scores)))


def _from_hazards(horizon: float, model: Any, points: Table) -> Array | None:
    """None unless the model's own curves show that its hazards are proportional.

    scikit-survival gives such a curve as a factor ``a`` times the baseline ``y``. In anyone else's
    model, a few curves would say nothing of the other points, which may be of other strata.
    """
    is_known = _is_scikit_survivals(model.predict_survival_function)
    if not (is_known and hasattr(model, "predict_cumulative_hazard_function")):
        return None
    scores = np.asarray(model.predict(points), np.float64)
    ends = np.array([scores.argmin(), scores.argmax()])
    with np.errstate(over="ignore"):
        lowest, highest = model.predict_cumulative_hazard_function(tables.take(points, ends))
        are_factors = np.allclose([lowest.a, highest.a], np.exp(scores[ends]), atol=0)
    if not (are_factors and np.array_equal(lowest.y, highest.y, equal_nan=True)):
        return None
    if scores.any() and not 1 / _LARGEST_BASELINE < lowest.y[-1] < _LARGEST_BASELINE:
        raise RefitError(
            "its hazards overflow, as a predictor is far from zero; centre it, or put a "
            "StandardScaler before the model"
        )
    return proportional_risks(lowest.y[lowest.x <= horizon].max(initial=0), scores)


def _from_curve(horizon: float, survival: Any) -> float:
    if not callable(survival):
        raise RefitError(
            "its predict_survival_function does not give one function of time per point; "
            "wrap it in a FunctionModel that gives the risk by the horizon"
        )
    end = survival.x[-1] if hasattr(survival, "x") else np.inf
    return 1 - float(survival(min(horizon, end)))


def has_cox_model(estimator: Any) -> bool:
    """Whether a part has Cox's loss, or is one of scikit-survival's Cox regressions."""
    return any(
        params.get("loss") == "coxph"
        or any(_is_scikit_survivals(k) and k.__name__.startswith("Cox") for k in type(part).__mro__)
        for _, part, params in parts(estimator)
    )


def _is_scikit_survivals(code: Any) -> bool:
    return str(getattr(code, "__module__", "")).startswith("sksurv.")
