"""A survival model's risks by some horizons, with or without competing causes."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline

from dask_stability.errors import RefitError
from dask_stability.study import tables
from dask_stability.study.parts import only_scores, parts
from dask_stability.study.plan import Array
from dask_stability.study.tables import Table

_POINTS_AT_ONCE = 1000  # each gets a whole curve, as long as the training rows
#: A baseline hazard beyond this, or below its inverse, came from sums that may have overflowed.
_LARGEST_BASELINE = 1e290
#: With competing causes, each point's risk is a sum over the times of events. If hazards are
#: proportional, more are merged into this many steps, which keeps the cost linear in the rows.
#: In simulations that moves the average risk by about 1e-5, and the worst by 3e-4.
_MOST_STEPS = 500
_LARGEST_HAZARD = 1e300  # in place of infinity, whose differences would be NaN


class Hazards(NamedTuple):
    """The cumulative hazard of one cause at some points, as a function of time."""

    jumps: Array  # the times at which it rises
    at: Callable[[Array], Array]  # from times to a row for each point
    is_proportional: bool  # or else one point's may rise by much at any time, as a tree's does


def proportional_hazards(times: Array, baseline: Array, scores: Array) -> Iterator[Hazards]:
    """``baseline * exp(scores)``, some points at a time. ``baseline`` is cumulative, at ``times``.

    The baseline's survival, raised to a power, would not do. With a predictor far from zero, such
    as a calendar year, it rounds to exactly 0 or 1.
    """
    jumps, levels = times[np.diff(baseline, prepend=0) > 0], np.append(0, baseline)
    for start in range(0, len(scores), _POINTS_AT_ONCE):

        def at(wanted: Array, scores: Array = scores[start : start + _POINTS_AT_ONCE]) -> Array:
            with np.errstate(divide="ignore", over="ignore"):  # for risks of 0 and 1
                logs = np.log(levels[times.searchsorted(wanted, side="right")])
                return np.asarray(np.minimum(np.exp(logs + scores[:, None]), _LARGEST_HAZARD))

        yield Hazards(jumps, at, is_proportional=True)


def risks_from_hazards(horizons: Array, by_cause: Sequence[Iterator[Hazards]]) -> Array:
    """A row for each point, and a column for each horizon. The first cause is the event."""
    risks = []
    for event, *competing in zip(*by_cause, strict=True):
        if competing:
            risks.append(np.column_stack([_incidence(h, event, competing) for h in horizons]))
        else:
            risks.append(-np.expm1(-event.at(horizons)))
    return np.concatenate(risks)


def _incidence(horizon: float, event: Hazards, competing: Sequence[Hazards]) -> Array:
    """The sum over steps of the chance of lasting until one, and then of having the event in it.

    The causes share those who leave within a step as they share its hazard. So no risk exceeds 1,
    and with no competing hazard the sum is the usual 1 - exp(-hazard).
    """
    starts, ends = _steps(event.jumps[event.jumps <= horizon], [event, *competing])
    edges = np.concatenate([starts, ends])
    of_event = event.at(edges)
    before, after = np.hsplit(of_event + sum(cause.at(edges) for cause in competing), 2)
    own, rise = of_event[:, len(starts) :] - of_event[:, : len(starts)], after - before
    share = np.divide(own, rise, out=np.zeros_like(own), where=rise > 0)
    return np.asarray(np.minimum((np.exp(-before) * -np.expm1(-rise) * share).sum(axis=1), 1))


def _steps(jumps: Array, causes: Sequence[Hazards]) -> tuple[Array, Array]:
    """The times just before and at the end of each step, which holds one or more ``jumps``.

    Merged steps are shortest at both ends of follow-up. The points of highest risk all leave near
    its start, and near its end so few rows remain that each adds much to a hazard.
    """
    firsts = lasts = jumps
    if len(jumps) > _MOST_STEPS and all(cause.is_proportional for cause in causes):
        of_all = np.sort(np.concatenate([cause.jumps for cause in causes]))
        angles = np.arcsin(np.sqrt(of_all.searchsorted(jumps) / len(of_all)))
        step = np.digitize(angles, np.linspace(angles[0], angles[-1], _MOST_STEPS, endpoint=False))
        is_last = np.append(step[1:] > step[:-1], True)
        firsts, lasts = jumps[np.roll(is_last, 1)], jumps[is_last]
    return np.nextafter(firsts, -np.inf), lasts


def risks_by(horizons: Array, by_cause: Sequence[Any], points: Table) -> Array:
    """The risks from models that were fitted to each cause in turn, the event first.

    A curve that ends before a horizon is taken to stay level.
    """
    models = [innermost(model, tables.copy_of(points)) for model in by_cause]
    hazards = [_if_proportional(*each) for each in models]
    if len(models) == 1 and hazards[0] is None:
        curves = _curves(models[0][0].predict_survival_function, models[0][1])
        return 1 - np.concatenate([_read(some, horizons) for some in curves])
    by_curves = (own or _from_curves(*each) for own, each in zip(hazards, models, strict=True))
    return risks_from_hazards(horizons, list(by_curves))


def innermost(model: Any, points: Table) -> tuple[Any, Table]:
    """The fitted model within any wrappers, such as pipelines, and the points as they reach it."""
    if isinstance(model, FrozenEstimator):
        return innermost(model.estimator, points)
    if isinstance(model, Pipeline):
        return innermost(model[-1], model[:-1].transform(points) if len(model) > 1 else points)
    if hasattr(model, "best_estimator_"):
        return innermost(model.best_estimator_, points)
    if only_scores(model):
        return innermost(model.estimator_, points)
    return model, points


def _curves(predict: Callable[[Table], Any], points: Table) -> Iterator[list[Any]]:
    """Each point's function of time, some points at a time."""
    points = tables.for_model(points, tables.as_table("X", points))
    for start in range(0, points.shape[0], _POINTS_AT_ONCE):
        rows = np.arange(start, min(start + _POINTS_AT_ONCE, points.shape[0]))
        curves = list(predict(tables.take(points, rows)))
        if not all(map(callable, curves)):
            raise RefitError(
                "its predict_survival_function does not give one function of time per point; "
                "wrap it in a FunctionModel that gives the risk by the horizon"
            )
        yield curves


def _read(curves: Sequence[Any], times: Array) -> Array:
    ends = (curve.x[-1] if hasattr(curve, "x") else np.inf for curve in curves)
    pairs = zip(curves, ends, strict=True)
    return np.array([[float(curve(min(time, end))) for time in times] for curve, end in pairs])


def _from_curves(model: Any, points: Table) -> Iterator[Hazards]:
    """From scikit-survival's step functions, each ``a * y + b`` from the times ``x`` on."""
    for curves in _curves(model.predict_cumulative_hazard_function, points):
        if not all(hasattr(curve, name) for curve in curves for name in "xyab"):
            raise RefitError(
                "its cumulative hazards are not scikit-survival's step functions; wrap it in a "
                "FunctionModel that gives the risk by the horizon"
            )
        times = np.unique(np.concatenate(list({id(c.x): c.x for c in curves}.values())))
        steps = [np.append(0, c.a * c.y + c.b)[c.x.searchsorted(times, "right")] for c in curves]
        levels = np.pad(steps, [(0, 0), (1, 0)])

        def at(wanted: Array, times: Array = times, levels: Array = levels) -> Array:
            return levels[:, times.searchsorted(wanted, side="right")]

        yield Hazards(times[np.diff(levels).any(axis=0)], at, is_proportional=False)


def _if_proportional(model: Any, points: Table) -> Iterator[Hazards] | None:
    """The hazards from two curves alone, if those show that they are proportional.

    scikit-survival gives such a curve as a factor ``a`` times the baseline ``y``. In anyone else's
    model, a few curves would say nothing of the other points, which may be of other strata.
    """
    is_known = _is_scikit_survivals(model.predict_survival_function)
    if not (is_known and hasattr(model, "predict_cumulative_hazard_function")):
        return None
    points = tables.for_model(points, tables.as_table("X", points))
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
    return proportional_hazards(lowest.x, lowest.y, scores)


def has_cox_model(estimator: Any) -> bool:
    """Whether a part has Cox's loss, or is one of scikit-survival's Cox regressions."""
    return any(
        params.get("loss") == "coxph"
        or any(_is_scikit_survivals(k) and k.__name__.startswith("Cox") for k in type(part).__mro__)
        for _, part, params in parts(estimator)
    )


def _is_scikit_survivals(code: Any) -> bool:
    return str(getattr(code, "__module__", "")).startswith("sksurv.")
