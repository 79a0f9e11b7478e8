"""Calibration and net benefit, corrected step by step as the scores are."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from dask_stability.plan import Array
from dask_stability.reducers.clinical import calibration_stability, decision_curve_stability
from dask_stability.reducers.events import event_of
from dask_stability.reducers.scored import Meaning, Sample
from dask_stability.reducers.scores import SHARE, UNBOUNDED, Score
from dask_stability.reducers.validation import Validation

_ONLY_OF_SCORES = "optimism", "standard_error", "n_never_out_of_bag"


class Curve(NamedTuple):
    """A curve as a wide score, and what will ``label`` its part of a validation's result."""

    score: Score
    label: Callable[[xr.Dataset], xr.Dataset]
    steps: xr.DataArray | None = None


def corrected_calibration(
    audit: xr.Dataset,
    method: str = "auto",
    *,
    level: float = 0.95,
    class_label: Any = None,
    by: Any = None,
    n_steps: int = 50,
) -> xr.Dataset:
    """The original model's calibration curve, corrected for optimism, with a band; lazily.

    The curves are those of `calibration_stability`. Each step is corrected as a score is by
    `corrected_performance`, which describes the arguments, and ``"auto"`` makes the same choice.

    Returns
    -------
    xarray.Dataset
        Along ``step``: ``predicted``; the mean outcome there, ``apparent`` and ``corrected``;
        ``lower`` and ``upper``, a confidence interval at each step by itself; and
        ``n_refits_used``, which leaves out refits whose predictions do not reach that step.
        ``method`` is the one used, and ``classes`` names the class.
    """
    curve = calibration_curve(audit, class_label, n_steps)
    validation = Validation(_meaning(audit, class_label), [curve.score], method, level)
    return curve.label(validation.of(audit, by, curve.steps))


def calibration_curve(audit: xr.Dataset, class_label: Any, n_steps: int) -> Curve:
    steps = calibration_stability(audit, class_label=class_label, n_steps=n_steps)["predicted"]
    bounds = SHARE if _meaning(audit, class_label).has_risks else UNBOUNDED
    return Curve(
        score=Score(_calibration, _mean_outcome, bounds=bounds, width=n_steps),
        label=lambda found: _as_curve(found, "step").assign(predicted=steps.variable),
        steps=steps,
    )


def corrected_decision_curve(
    audit: xr.Dataset,
    thresholds: Any = None,
    method: str = "auto",
    *,
    level: float = 0.95,
    class_label: Any = None,
    by: Any = None,
) -> xr.Dataset:
    """The original model's net benefit, corrected for optimism, with a band; lazily.

    Net benefit and ``thresholds`` are those of `decision_curve_stability`. Each threshold is
    corrected as a score is by `corrected_performance`, which describes the other arguments, and
    ``"auto"`` makes the same choice.

    Returns
    -------
    xarray.Dataset
        Along ``threshold``: ``apparent`` and ``corrected``; ``lower`` and ``upper``, a confidence
        interval at each threshold by itself; ``n_refits_used``; ``treat_all`` and ``treat_none``.
        ``method`` is the one used, and ``classes`` names the event.
    """
    curve = decision_curve(audit, thresholds, class_label, by)
    validation = Validation(_meaning(audit, class_label), [curve.score], method, level)
    return curve.label(validation.of(audit, by))


def decision_curve(audit: xr.Dataset, thresholds: Any, class_label: Any, by: Any = None) -> Curve:
    plain = decision_curve_stability(audit, thresholds, class_label=class_label, by=by)
    cuts = plain["threshold"].values
    score = Score(
        partial(_net_benefit, cuts),
        partial(_benefit_by_chance, cuts),
        bounds=(-np.inf, 1.0),
        width=len(cuts),
    )

    def label(found: xr.Dataset) -> xr.Dataset:
        found = _as_curve(found, "threshold").assign_coords(threshold=cuts)
        return found.assign({name: plain[name].variable for name in ("treat_all", "treat_none")})

    return Curve(score, label)


def _as_curve(found: xr.Dataset, dim: str) -> xr.Dataset:
    return found.drop_vars(_ONLY_OF_SCORES, errors="ignore").rename_dims(score=dim)


def _meaning(audit: xr.Dataset, class_label: Any) -> Meaning:
    """A curve is about one class, even where scores would be about all."""
    meaning = Meaning.of(audit, class_label)
    if meaning.classes is None or meaning.event is not None:
        return meaning
    return Meaning.of(audit, event_of(audit).required())


def _calibration(sample: Sample) -> Array:
    assert sample.whole.steps is not None
    return sample.calibration.at(sample.whole.steps)


def _mean_outcome(sample: Sample) -> float:
    if sample.whole.meaning.has_risks:
        return sample.event_rate
    return float(sample.mass @ sample.whole.y)


def _above(cuts: Array, sample: Sample, *masses: Array) -> list[Array]:
    """How much of each mass lies at risks strictly above each cut."""
    order = sample.whole.ranking[0]
    n_above = len(order) - sample.whole.risk[order].searchsorted(cuts, "right")
    return [np.append(0, mass[order[::-1]].cumsum())[n_above] for mass in masses]


def _net_benefit(cuts: Array, sample: Sample) -> Array:
    of_events = sample.mass * sample.whole.happened
    events, others = _above(cuts, sample, of_events, sample.mass - of_events)
    return np.asarray(events - others * cuts / (1 - cuts))


def _benefit_by_chance(cuts: Array, sample: Sample) -> Array:
    """That of treating as many rows as the model does, but picked at random."""
    [treated], rate = _above(cuts, sample, sample.cohort_mass), sample.event_rate
    return np.asarray(treated * (rate - (1 - rate) * cuts / (1 - cuts)))
