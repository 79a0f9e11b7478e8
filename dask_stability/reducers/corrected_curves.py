"""Calibration and net benefit, corrected step by step as the scores are."""

from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from dask_stability.plan import Array
from dask_stability.reducers.clinical import calibration_stability, decision_curve_stability
from dask_stability.reducers.curves import smooth_curve
from dask_stability.reducers.events import event_of
from dask_stability.reducers.scored import Meaning, Sample
from dask_stability.reducers.scores import SHARE, UNBOUNDED, Score
from dask_stability.reducers.validation import Validation

_ONLY_OF_SCORES = "optimism", "standard_error", "n_never_out_of_bag"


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
    steps = calibration_stability(audit, class_label=class_label, n_steps=n_steps)["predicted"]
    meaning = _meaning(audit, class_label)
    bounds = SHARE if meaning.has_risks else UNBOUNDED
    curve = Score(_calibration, _mean_outcome, bounds=bounds, width=n_steps)
    found = Validation(meaning, [curve], method, level).of(audit, by, steps)
    return _as_curve(found, "step").assign(predicted=steps.variable)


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
    plain = decision_curve_stability(audit, thresholds, class_label=class_label, by=by)
    cuts = plain["threshold"].values
    curve = Score(
        partial(_net_benefit, cuts),
        partial(_benefit_by_chance, cuts),
        bounds=(-np.inf, 1.0),
        width=len(cuts),
    )
    found = Validation(_meaning(audit, class_label), [curve], method, level).of(audit, by)
    found = _as_curve(found, "threshold").assign_coords(threshold=cuts)
    return found.assign({name: plain[name].variable for name in ("treat_all", "treat_none")})


def _as_curve(found: xr.Dataset, dim: str) -> xr.Dataset:
    return found.drop_vars(_ONLY_OF_SCORES, errors="ignore").rename_dims(score=dim)


def _meaning(audit: xr.Dataset, class_label: Any) -> Meaning:
    """A curve is about one class, even where scores would be about all."""
    meaning = Meaning.of(audit, class_label)
    if meaning.classes is None or meaning.event is not None:
        return meaning
    return Meaning.of(audit, event_of(audit).required())


def _predicted_and_seen(sample: Sample) -> tuple[Array, Array]:
    rows = sample.whole
    return (rows.risk, rows.happened) if rows.meaning.has_risks else (rows.values, rows.y)


def _calibration(sample: Sample) -> Array:
    meaning, steps = sample.whole.meaning, sample.whole.steps
    assert steps is not None
    least_risk = meaning.least_risk if meaning.has_risks else None
    return smooth_curve(*_predicted_and_seen(sample), sample.mass, steps, least_risk=least_risk)


def _mean_outcome(sample: Sample) -> float:
    return float(sample.mass @ _predicted_and_seen(sample)[1])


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
