"""The built-in measures of performance. Each weighs its rows, and is NaN where undefined."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dask_stability.plan import Array
from dask_stability.reducers.curves import log_odds
from dask_stability.reducers.scored import Meaning, Scored

Measure = Callable[[Scored], Any]


@dataclass(frozen=True)
class Score:
    """A measure, and its value when predictions carry no information about outcomes."""

    measure: Measure
    uninformed: Measure
    per_row: Measure | None = None  # where the measure is the mean of these over rows
    is_loss: bool = False  # matters only in a score that leads


def _auc(rows: Scored) -> float:
    order = np.argsort(rows.risk)
    risk, mass = rows.risk[order], rows.mass[order]
    ties = np.flatnonzero(np.append(True, risk[1:] != risk[:-1]))
    of_cases = mass * rows.happened[order]
    cases, controls = np.add.reduceat(of_cases, ties), np.add.reduceat(mass - of_cases, ties)
    pairs = cases.sum() * controls.sum()
    return float(cases @ (controls.cumsum() - controls / 2) / pairs) if pairs else np.nan


def _slope(rows: Scored) -> float:
    if not np.ptp(rows.values):
        return np.nan
    centred, y = rows.values - rows.mass @ rows.values, rows.y - rows.mass @ rows.y
    return float(rows.mass @ (centred * y) / (rows.mass @ centred**2))


def _targets(rows: Scored) -> tuple[Array, Array]:
    """Outcomes and predictions as vectors, between which a squared error is taken."""
    if rows.meaning.classes is None:
        return rows.y[:, None], rows.values[..., None]
    if rows.meaning.event is not None:
        return rows.happened[:, None], rows.risk[..., None]
    return rows.y[:, None] == np.arange(rows.meaning.n_classes), rows.values


def _squared_errors(rows: Scored) -> Array:
    errors = np.subtract(*_targets(rows))
    return np.asarray(np.einsum("...c,...c->...", errors, errors))


def _variance(values: Array, mass: Array) -> Array:
    return np.asarray(mass @ (values - mass @ values) ** 2)


def _mixed_squared_error(rows: Scored) -> float:
    """The mean over every pairing of an outcome with a prediction."""
    (y, predicted), mass = _targets(rows), rows.mass
    gap = mass @ y - mass @ predicted
    return float(np.sum(_variance(y, mass) + _variance(predicted, mass) + gap**2))


def _as_r2(error: Measure, rows: Scored) -> float:
    return float(1 - error(rows) / _variance(rows.y, rows.mass)) if np.ptp(rows.y) else np.nan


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
    return Score(lambda rows: rows.mass @ per_row(rows), uninformed, per_row, is_loss)


_SQUARED_ERROR = _mean_of(_squared_errors, _mixed_squared_error, is_loss=True)
_SCORES = {
    "mse": _SQUARED_ERROR,
    "brier": _SQUARED_ERROR,
    "r2": Score(partial(_as_r2, _SQUARED_ERROR.measure), partial(_as_r2, _mixed_squared_error)),
    "auc": Score(_auc, lambda rows: 0.5),
    "accuracy": _mean_of(
        lambda rows: np.equal(*_seen_and_said(rows)), _right_by_chance, is_loss=False
    ),
    "calibration_intercept": Score(
        lambda rows: rows.recalibration[0],
        lambda rows: log_odds(rows.mass @ rows.happened, rows.meaning.least_risk),
    ),
    "calibration_slope": Score(lambda rows: rows.recalibration[1], lambda rows: 0.0),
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
