"""Calibration and net benefit, corrected step by step as the scores are."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from dask_stability.docstrings import documented
from dask_stability.metrics.rows import Meaning, Subset
from dask_stability.metrics.table import SHARE, UNBOUNDED, Scale, Score, units_of_line
from dask_stability.reducers.instability.curves import (
    calibration_stability,
    decision_curve_stability,
)
from dask_stability.reducers.validation.internal import Validation
from dask_stability.reducers.views import Result, as_dataset, event_of, meaning_of
from dask_stability.study.plan import Array

_ONLY_OF_SCORES = ["optimism", "standard_error", "n_never_out_of_bag"]
_ONLY_OF_SCORES += ["difference", "difference_lower", "difference_upper"]


class CurveScore(NamedTuple):
    """A calibration or decision curve, validated as a score with one number for each step."""

    score: Score
    label: Callable[[xr.Dataset], xr.Dataset]  # turns its part of the result into the curve
    steps: xr.DataArray | None = None  # the predictions at which a calibration curve is read


@documented
def corrected_calibration(
    audit: Result,
    method: str = "auto",
    *,
    level: float = 0.95,
    class_label: Any = None,
    by: Any = None,
    n_steps: int = 50,
) -> xr.Dataset:
    """Estimate the original model's calibration curve on new data, with a confidence band.

    The curve on the training rows, from `calibration_stability`, flatters the model. Here its
    height at each predicted value is corrected as `corrected_performance` corrects a score. No
    further model is fitted.

    $parameters
    audit : Audit or xarray.Dataset
        An audit of numbers or probabilities, at its training rows or at new rows with outcomes.

    Returns
    -------
    xarray.Dataset
        Lazy, along ``step``, any ``candidate``, and with ``by`` also ``group``.

        - ``predicted``: where the curve is read.
        - ``apparent``, ``corrected``: the mean outcome there, before and after the correction.
        - ``lower``, ``upper``: a confidence interval for each step alone, not for the whole curve.
        - ``n_refits_used``: the refits behind the correction.
        - ``by_median``: where their median stands for their mean, as it may for a calibration
          slope. A curve of risks always keeps the mean.

        The coordinate ``method`` is the correction used, and ``classes`` names the class.

    $references Harrell et al., 1996

    Examples
    --------
    $audit_of_numbers
    >>> curve = dst.corrected_calibration(audit, n_steps=5).isel(step=2).compute()
    >>> [round(curve[name].item()) for name in ("predicted", "lower", "corrected", "upper")]
    [169, 159, 167, 175]
    """
    audit = as_dataset(audit)
    curve = calibration_curve(audit, class_label, n_steps)
    validation = Validation(_meaning(audit, class_label), [curve.score], method, level)
    return curve.label(validation.of(audit, by, curve.steps))


def calibration_curve(audit: xr.Dataset, class_label: Any, n_steps: int) -> CurveScore:
    steps = calibration_stability(audit, class_label=class_label, n_steps=n_steps)["predicted"]
    bounds = SHARE if _meaning(audit, class_label).has_risks else UNBOUNDED
    score = Score(
        measure=_calibration,
        uninformed=_mean_outcome,
        bounds=bounds,
        width=n_steps,
        scale=Scale.LINEAR,
        units=units_of_line,
        # A subgroup's predictions may cover only some of the steps.
        amend=lambda apparent, estimates: np.where(np.isnan(apparent), np.nan, estimates),
    )
    return CurveScore(
        score, lambda found: _as_curve(found, "step").assign(predicted=steps.variable), steps
    )


@documented
def corrected_decision_curve(
    audit: Result,
    thresholds: Any = None,
    method: str = "auto",
    *,
    level: float = 0.95,
    class_label: Any = None,
    by: Any = None,
) -> xr.Dataset:
    """Estimate the original model's net benefit on new data, with a confidence band.

    Net benefit is defined in `decision_curve_stability`. On the training rows it flatters the
    model, so at each threshold it is corrected as `corrected_performance` corrects a score. Where
    the model treats every row or none, it has the net benefit and the band of that rule. No further
    model is fitted.

    $parameters
    audit : Audit or xarray.Dataset
        An audit of probabilities, at its training rows or at new rows with outcomes.

    Returns
    -------
    xarray.Dataset
        Lazy, along ``threshold``, any ``candidate``, and with ``by`` also ``group``.

        - ``apparent``, ``corrected``: net benefit before and after the correction.
        - ``lower``, ``upper``: a confidence interval for each threshold alone.
        - ``treat_all``, ``treat_none``: the net benefit of the two rules that need no model.
        - ``n_refits_used``: the refits behind the correction.

        The coordinate ``method`` is the correction used, and ``classes`` names the event.

    $references Vickers and Elkin, 2006; Harrell et al., 1996

    Examples
    --------
    $audit_of_risks
    >>> curve = dst.corrected_decision_curve(audit, [0.3]).compute()
    >>> [round(curve[name].item(), 2) for name in ("treat_all", "lower", "corrected", "upper")]
    [0.1, 0.23, 0.28, 0.32]
    """
    audit = as_dataset(audit)
    curve = decision_curve(audit, thresholds, class_label)
    validation = Validation(_meaning(audit, class_label), [curve.score], method, level)
    return curve.label(validation.of(audit, by))


def decision_curve(audit: xr.Dataset, thresholds: Any, class_label: Any) -> CurveScore:
    cuts = decision_curve_stability(audit, thresholds, class_label=class_label)["threshold"].values
    score = Score(
        measure=partial(_decisions, cuts),
        uninformed=partial(_decisions_by_chance, cuts),
        bounds=(-np.max(cuts / (1 - cuts)), 1.0),
        width=3 * len(cuts),
        scale=Scale.LINEAR,
        amend=_without_drift,
    )

    def label(found: xr.Dataset) -> xr.Dataset:
        # Of the rows that were scored, which under some splitters are not all.
        everyone = found["apparent"].variable.isel(score=slice(len(cuts), 2 * len(cuts)))
        found = found.isel(score=slice(len(cuts))).drop_vars("by_median")
        found = found.assign(treat_all=everyone, treat_none=xr.zeros_like(everyone))
        return _as_curve(found, "threshold").assign_coords(threshold=cuts)

    return CurveScore(score, label)


def _without_drift(apparent: Array, estimates: Array) -> Array:
    """Take out of corrected net benefit the resamples' chance differences in prevalence.

    Treating everyone has no optimism, so its correction measures that drift alone. The model has
    the drift in proportion to the rows that it treats. A model that treats all rows or none gets
    the net benefit of that rule, whatever its refits do.
    """
    _, everyone, treated = np.split(apparent, 3, axis=-1)
    of_model, of_everyone, rest = np.split(estimates, 3, axis=-1)
    drift = of_everyone[0] - everyone
    steady = np.select([treated == 0, treated == 1], [0, of_everyone], of_model) - treated * drift
    return np.concatenate([steady, of_everyone, rest], axis=-1)


def _as_curve(found: xr.Dataset, dim: str) -> xr.Dataset:
    return found.drop_vars(_ONLY_OF_SCORES, errors="ignore").rename_dims(score=dim)


def _meaning(audit: xr.Dataset, class_label: Any) -> Meaning:
    """A curve is about one class, even where scores would be about all."""
    meaning = meaning_of(audit, class_label)
    if meaning.classes is None or meaning.event is not None:
        return meaning
    return meaning_of(audit, event_of(audit).required())


def _calibration(subset: Subset) -> Array:
    """A refit's curve is extended to every step, or only those that overshoot would count there."""
    assert subset.whole.steps is not None
    return subset.calibration.at(subset.whole.steps, extends=subset.whole.is_refit)


def _mean_outcome(subset: Subset) -> float:
    if subset.whole.meaning.has_risks:
        return subset.event_rate
    return float(subset.weights @ subset.whole.y)


def _above(cuts: Array, subset: Subset, *weightings: Array) -> list[Array]:
    """How much of each set of weights lies at risks strictly above each cut."""
    order = subset.whole.ranking[0]
    n_above = len(order) - subset.whole.risk[order].searchsorted(cuts, "right")
    return [np.append(0, weights[order[::-1]].cumsum())[n_above] for weights in weightings]


def _decisions(cuts: Array, subset: Subset) -> Array:
    """The net benefit of the model, that of treating everyone, and the share that is treated."""
    of_events = subset.weights * subset.whole.happened
    events, others = _above(cuts, subset, of_events, subset.weights - of_events)
    return np.hstack([events - others * cuts / (1 - cuts), *_everyone_and_treated(cuts, subset)])


def _decisions_by_chance(cuts: Array, subset: Subset) -> Array:
    """If as many rows are treated as by the model, but they are picked at random."""
    everyone, treated = _everyone_and_treated(cuts, subset)
    return np.hstack([treated * everyone, everyone, treated])


def _everyone_and_treated(cuts: Array, subset: Subset) -> tuple[Array, Array]:
    [above] = _above(np.append(cuts, -np.inf), subset, subset.cohort_weights)
    rate = subset.event_rate
    # Over the same running sum, so that all rows make a share of exactly 1.
    return rate - (1 - rate) * cuts / (1 - cuts), above[:-1] / above[-1]


def scores_with_curves(
    audit: xr.Dataset, validation: Validation, names: list[str], curves: Sequence[CurveScore]
) -> list[xr.Dataset]:
    """The lazy results of `corrected_performance`, then of each corrected curve.

    ``validation`` is that of the scores with these ``names``. Scores and curves must be about
    the same class, and only one curve may have steps.
    """
    steps = next((curve.steps for curve in curves if curve.steps is not None), None)
    joint = replace(validation, scores=[*validation.scores, *(curve.score for curve in curves)])
    found, start = joint.of(audit, None, steps), len(names)
    results = [found.isel(score=slice(start)).assign_coords(score=names)]
    for curve in curves:
        results.append(curve.label(found.isel(score=slice(start, start + curve.score.width))))
        start += curve.score.width
    return results
