"""The built-in measures of performance. Each weighs its rows, and is NaN where undefined."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_stability.plan import Array
from dask_stability.reducers.curves import MANY_ROWS, log_odds
from dask_stability.reducers.scored import Meaning, Sample, Scored

Measure = Callable[[Scored], Any]


@dataclass(frozen=True)
class Score:
    """A measure, and its value when predictions carry no information about outcomes."""

    measure: Callable[[Sample], Any]
    uninformed: Measure
    per_row: Measure | None = None  # where the measure is the mean of these over rows
    is_loss: bool = False  # matters only in a score that leads


def _auc(sample: Sample) -> float:
    order, is_new, happened = sample.whole.ranking
    if len(order) >= MANY_ROWS:
        from dask_stability.reducers.many_rows import concordance

        return concordance(order, is_new, happened, sample.mass)
    mass, ties = sample.mass[order], np.flatnonzero(is_new)
    of_cases = mass * happened
    cases, controls = np.add.reduceat(of_cases, ties), np.add.reduceat(mass - of_cases, ties)
    pairs = cases.sum() * controls.sum()
    return float(cases @ (controls.cumsum() - controls / 2) / pairs) if pairs else np.nan


def _slope(sample: Sample) -> float:
    rows, mass = sample.whole, sample.mass
    if not sample.varies(rows.values):
        return np.nan
    centred = rows.values - mass @ rows.values
    weighted = mass * centred
    return float(weighted @ (rows.y - mass @ rows.y) / (weighted @ centred))


def _variance(values: Array, mass: Array) -> Array:
    return np.asarray(mass @ (values - mass @ values) ** 2)


def _mixed_squared_error(rows: Scored) -> float:
    """The mean over every pairing of an outcome with a prediction."""
    (y, predicted), mass = rows.targets, rows.mass
    gap = mass @ y - mass @ predicted
    return float(np.sum(_variance(y, mass) + _variance(predicted, mass) + gap**2))


def _as_r2(error: float, sample: Sample) -> float:
    y = sample.whole.y
    return float(1 - error / _variance(y, sample.mass)) if sample.varies(y) else np.nan


def _seen_and_said(rows: Scored) -> tuple[Array, Array]:
    if rows.meaning.event is None:
        return rows.y, rows.labels
    return rows.happened, rows.labels == rows.meaning.event


def _right_by_chance(rows: Scored) -> float:
    seen, said = (
        np.bincount(labels.astype(np.int64), rows.mass, rows.meaning.n_classes)
        for labels in _seen_and_said(rows)
    )
    return float(seen @ said)


def _mean_of(per_row: Measure, uninformed: Measure, *, is_loss: bool) -> Score:
    return Score(lambda sample: sample.mass @ per_row(sample.whole), uninformed, per_row, is_loss)


_SQUARED_ERROR = _mean_of(lambda rows: rows.squared_errors, _mixed_squared_error, is_loss=True)
_SCORES = {
    "mse": _SQUARED_ERROR,
    "brier": _SQUARED_ERROR,
    "r2": Score(
        lambda sample: _as_r2(_SQUARED_ERROR.measure(sample), sample),
        lambda rows: _as_r2(_mixed_squared_error(rows), Sample.of_all(rows)),
    ),
    "auc": Score(_auc, lambda rows: 0.5),
    "accuracy": _mean_of(
        lambda rows: np.equal(*_seen_and_said(rows)), _right_by_chance, is_loss=False
    ),
    "calibration_intercept": Score(
        lambda sample: sample.recalibration[0],
        lambda rows: log_odds(rows.mass @ rows.happened, rows.meaning.least_risk),
    ),
    "calibration_slope": Score(lambda sample: sample.recalibration[1], lambda rows: 0.0),
}


@dataclass(frozen=True)
class Menu:
    """The built-in scores that suit some predictions."""

    scores: dict[str, Score]
    defaults: tuple[str, ...]
    lead: Score  # decides between the methods of validation


def menu_for(meaning: Meaning) -> Menu:
    defaults = meaning.kind.scores
    if meaning.classes is None:
        scores = {name: _SCORES[name] for name in defaults}
        return Menu(
            scores | {"calibration_slope": Score(_slope, lambda rows: 0.0)}, defaults, _SCORES["r2"]
        )
    if meaning.event is None:  # the others are about one class
        defaults = tuple(name for name in defaults if name in ("brier", "accuracy"))
    scores = {name: _SCORES[name] for name in (*defaults, "accuracy")}
    return Menu(scores, defaults, scores[defaults[0]])
