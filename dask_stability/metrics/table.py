"""The built-in measures of performance. Each weighs its rows, and is NaN where undefined."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_stability.metrics.calibration import MANY_ROWS, log_odds, offset_for, surprise
from dask_stability.metrics.rows import Meaning, Sample, Scored
from dask_stability.reducers.validation.intervals import Scale
from dask_stability.study.plan import Array

Measure = Callable[[Sample], Any]
UNBOUNDED, SHARE, _POSITIVE = (-np.inf, np.inf), (0.0, 1.0), (0.0, np.inf)


@dataclass(frozen=True)
class Score:
    """A measure, and its value when predictions carry no information about outcomes."""

    measure: Measure
    uninformed: Measure
    per_row: Callable[[Scored], Array] | None = None  # where the measure is the mean of these
    is_loss: bool = False  # matters only in a score that leads
    bounds: tuple[float, float] = UNBOUNDED  # of what it can be
    width: int = 1  # how many numbers it gives: a curve has one for each step
    scale: Scale = Scale.OPEN  # on which its interval is drawn
    #: For a score that grows as predictions shrink, two measures of how large they make it: their
    #: slope, and one over their spread.
    units: Measure | None = None
    ignores_pairing: bool = False  # whether it matters not which outcome goes with which prediction
    needs_all_rows: bool = False  # whether it is biased on a part of them, and so not given there
    #: From the apparent numbers and a stack of the corrected, lower and upper ones, a better stack.
    amend: Callable[[Array, Array], Array] = lambda apparent, estimates: estimates


def measured(scores: Sequence[Score], sample: Sample, wanted: Sequence[bool] = ()) -> Array:
    """The numbers of all the scores, end to end; NaN for any that is not ``wanted``."""
    has_rows = sample.is_present.any()
    numbers = [
        score.measure(sample) if has_rows and is_wanted else np.full(score.width, np.nan)
        for score, is_wanted in zip(scores, wanted or [True] * len(scores), strict=True)
    ]
    return np.hstack(numbers, dtype=np.float64)


def units_of(scores: Sequence[Score], sample: Sample) -> Array:
    """Two rows that lie as `measured` does, with NaN for a score that has no units."""
    has_rows = sample.is_present.any()
    units = [score.units(sample) if score.units and has_rows else [np.nan] * 2 for score in scores]
    return np.repeat(units, [score.width for score in scores], axis=0).T


def _auc(sample: Sample) -> float:
    order, is_new, happened = sample.whole.ranking
    if len(order) >= MANY_ROWS:
        from dask_stability.metrics.compiled import concordance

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


def units_of_line(sample: Sample) -> tuple[float, float]:
    """The `Score.units` of calibration: of the log odds of risks, or else of the predictions."""
    rows = sample.whole
    if rows.meaning.has_risks:
        slope, predicted = sample.recalibration[1], rows.line_basis[1]
    else:
        slope, predicted = _slope(sample), rows.values
    if not slope or not sample.varies(predicted):
        return np.nan, np.nan
    return slope, float(_variance(predicted, sample.mass) ** -0.5)


def _variance(values: Array, mass: Array) -> Array:
    return np.asarray(mass @ (values - mass @ values) ** 2)


def _concordance(sample: Sample) -> float:
    from dask_stability.metrics.compiled import harrells_concordance

    rows, order = sample.whole, sample.whole.ranking[0]
    assert rows.exits is not None
    share = harrells_concordance(rows.risk[order], rows.exits[order], sample.cohort_mass[order])
    # Class 0 is lasting without the event, whose chance should fall as the event comes sooner.
    return share if rows.meaning.event_label == 1 else 1 - share


def _mixed_squared_error(sample: Sample) -> float:
    """The mean over every pairing of an outcome with a prediction."""
    (y, predicted), mass, cohort = sample.whole.targets, sample.mass, sample.cohort_mass
    gap = mass @ y - cohort @ predicted
    return float(np.sum(_variance(y, mass) + _variance(predicted, cohort) + gap**2))


def _mixed_log_loss(sample: Sample) -> float:
    """The mean over every pairing of an outcome with a prediction."""
    seen, said = sample.whole.targets
    if said.shape[-1] == 1:
        seen, said = np.hstack([seen, 1 - seen]), np.hstack([said, 1 - said])
    by_class = sample.cohort_mass @ surprise(said, sample.whole.meaning.least_risk)
    return float(sample.mass @ seen @ by_class)


def _as_r2(error: float, sample: Sample) -> float:
    y = sample.whole.y
    return float(1 - error / _variance(y, sample.mass)) if sample.varies(y) else np.nan


def _seen_and_said(rows: Scored) -> tuple[Array, Array]:
    if rows.meaning.event is None:
        return rows.y, rows.labels
    return rows.happened, rows.labels == rows.meaning.event


def _right_by_chance(sample: Sample) -> float:
    rows, masses = sample.whole, (sample.mass, sample.cohort_mass)
    seen, said = (
        np.bincount(labels.astype(np.int64), mass, rows.meaning.n_classes)
        for labels, mass in zip(_seen_and_said(rows), masses, strict=True)
    )
    return float(seen @ said)


def _in_the_large(sample: Sample) -> float:
    """The intercept of a logistic fit with the log odds as an offset."""
    if not sample.varies(sample.whole.happened):
        return np.nan
    return offset_for(sample.event_rate, sample.whole.line_basis[1], sample.cohort_mass)


def _observed_over_expected(sample: Sample) -> float:
    expected = sample.cohort_mass @ sample.whole.risk
    return float(sample.event_rate / expected) if expected else np.nan


def _ici(sample: Sample) -> float:
    """The mean absolute gap between a risk and the calibration curve there."""
    rows, mass = sample.whole, sample.cohort_mass
    if not sample.varies(rows.happened):
        return np.nan
    counted = np.flatnonzero(mass > 0)
    risk = rows.risk.take(counted)
    return float(mass.take(counted) @ np.abs(sample.calibration.at(risk, extends=True) - risk))


def _mean_of(per_row: Callable[[Scored], Array], uninformed: Measure, **facts: Any) -> Score:
    return Score(lambda sample: sample.mass @ per_row(sample.whole), uninformed, per_row, **facts)


def _squared_error(most: float) -> Score:
    return _mean_of(
        lambda rows: rows.squared_errors, _mixed_squared_error, is_loss=True, bounds=(0.0, most)
    )


_MSE = _squared_error(np.inf)
_OF_NUMBERS = {
    "mse": _MSE,
    "r2": Score(
        lambda sample: _as_r2(_MSE.measure(sample), sample),
        lambda sample: _as_r2(_mixed_squared_error(sample), sample),
        bounds=(-np.inf, 1.0),
    ),
    "calibration_slope": Score(
        _slope,
        lambda sample: 0.0,
        scale=Scale.ASINH,
        units=units_of_line,
    ),
}
_OF_ALL_CLASSES = {
    "brier": _squared_error(2.0),
    "accuracy": _mean_of(
        lambda rows: np.equal(*_seen_and_said(rows)), _right_by_chance, bounds=SHARE
    ),
    "log_loss": _mean_of(lambda rows: rows.log_losses, _mixed_log_loss, bounds=_POSITIVE),
}
_OF_AN_EVENT = _OF_ALL_CLASSES | {
    "concordance": Score(_concordance, lambda sample: 0.5, bounds=SHARE),
    "auc": Score(_auc, lambda sample: 0.5, bounds=SHARE),
    "brier": _squared_error(1.0),
    "calibration_intercept": Score(
        lambda sample: sample.recalibration[0],
        lambda sample: log_odds(np.array(sample.event_rate), sample.whole.meaning.least_risk),
        units=units_of_line,
    ),
    "calibration_slope": Score(
        lambda sample: sample.recalibration[1],
        lambda sample: 0.0,
        scale=Scale.ASINH,
        units=units_of_line,
    ),
    "calibration_in_the_large": Score(_in_the_large, _in_the_large, ignores_pairing=True),
    "observed_expected": Score(
        _observed_over_expected, _observed_over_expected, bounds=_POSITIVE, ignores_pairing=True
    ),
    # A curve through a part of the rows is noisy, and noise adds to an absolute gap.
    "ici": Score(
        _ici,
        lambda sample: sample.cohort_mass @ np.abs(sample.whole.risk - sample.event_rate),
        bounds=SHARE,
        scale=Scale.LINEAR,  # as the truth is often all but 0
        needs_all_rows=True,
    ),
}
#: Any audit of probabilities has these too, on request.
_MORE_OF_RISKS = "calibration_in_the_large", "observed_expected", "ici", "log_loss"
#: The first of these that an audit has is its lead score.
_LEADS = "auc", "r2", "brier", "accuracy"


@dataclass(frozen=True)
class Menu:
    """The built-in scores that suit some predictions."""

    scores: dict[str, Score]
    defaults: tuple[str, ...]
    lead: Score  # decides between the methods of validation


def menu_for(meaning: Meaning) -> Menu:
    if meaning.classes is None:
        known = _OF_NUMBERS
    else:
        known = _OF_ALL_CLASSES if meaning.event is None else _OF_AN_EVENT
    offered = *meaning.kind.scores, "accuracy", *(_MORE_OF_RISKS if meaning.has_risks else ())
    scores = {name: known[name] for name in offered if name in known}
    defaults = tuple(name for name in meaning.kind.scores if name in known)
    return Menu(scores, defaults, next(scores[name] for name in _LEADS if name in scores))
