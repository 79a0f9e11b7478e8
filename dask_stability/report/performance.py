"""What a report says about how a model would do on new data."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import xarray as xr

from dask_stability.errors import InputError
from dask_stability.metrics.rows import Meaning
from dask_stability.metrics.table import BY_NAME, reported_names
from dask_stability.plots import corrected
from dask_stability.plots.clinical import thresholds_for
from dask_stability.reducers import views
from dask_stability.reducers.validation.curves import (
    calibration_curve,
    decision_curve,
    scores_with_curves,
)
from dask_stability.reducers.validation.performance import validation_of_scores
from dask_stability.reducers.views import study_of
from dask_stability.report import data
from dask_stability.report import scores as names
from dask_stability.report.drafts import Draft, add_pictures, attempt, is_refusal
from dask_stability.report.sections import Section
from dask_stability.report.subject import Subject, has_curves
from dask_stability.report.wording import like_interval

_METHODS = {
    "optimism": "Corrected scores allow for optimism: the gap between a refit's score on its own "
    "resample and on all rows.",
    "oob": "Corrected scores are those of the refits on the rows that they did not see, since the "
    "optimism correction cannot be trusted here. Refits see fewer distinct rows than the "
    "original model, so these scores tend to understate it.",
}
_PLOTS = {
    "calibration curve": ("Calibration", corrected.calibration_from),
    "decision curve": ("Net benefit", corrected.decision_curve_from),
}


class Validated(NamedTuple):
    """The lazy scores and curves of all the models that are shown."""

    scores: xr.Dataset
    curves: dict[str, Any]  # by kind; some may be refusals

    def sketches(self, audit: xr.Dataset, position: dict[str, int]) -> dict[str, Any]:
        """By caption, for the ``audit`` that lies at this position."""
        event, found = self.scores.coords.get("classes"), {}
        label = None if event is None else event.item()
        for kind, curves in self.curves.items():
            topic, sketch = _PLOTS[kind]
            caption = f"{topic}, corrected as the scores are. Intervals are pointwise."
            found[caption] = (
                curves if is_refusal(curves) else sketch(audit, curves.isel(position), label)
            )
        return found


def validate(
    audit: xr.Dataset, class_label: Any, method: str, *, with_curves: bool = True
) -> Validated:
    validation, score_names = validation_of_scores(
        audit,
        method,
        level=0.95,
        scores=None,
        by_default=reported_names,
        class_label=class_label,
        reference=None,
    )
    curves = _curves(audit, class_label, validation.meaning) if with_curves else {}
    kinds = [kind for kind, curve in curves.items() if not is_refusal(curve)]
    scores, *found = scores_with_curves(audit, validation, score_names, [curves[k] for k in kinds])
    return Validated(scores, curves | dict(zip(kinds, found, strict=True)))


def _curves(audit: xr.Dataset, class_label: Any, meaning: Meaning) -> dict[str, Any]:
    if not has_curves(audit):
        return {}
    if meaning.has_risks and meaning.event is None:
        advice = "Corrected curves are about one class. Pass it as class_label."
        return {"calibration curve": InputError(advice)}
    curves = {"calibration curve": calibration_curve(audit, class_label, corrected.N_STEPS)}
    if meaning.has_risks:
        thresholds = thresholds_for(views.one_class(audit, meaning.event_label)["original"])
        curves["decision curve"] = attempt(decision_curve, audit, thresholds, class_label)
    return curves


def performance_draft(subject: Subject, validated: Validated) -> Draft:
    sketches = validated.sketches(subject.audit, subject.position)
    drawn = [kind for kind, curves in validated.curves.items() if not is_refusal(curves)]
    needs = [validated.scores.isel(subject.position), *sketches.values()]
    write = partial(_write, subject, list(sketches), drawn)
    return Draft(subject.title("Performance"), needs, write)


def _write(
    subject: Subject,
    captions: list[str],
    drawn: list[str],
    section: Section,
    scores: xr.Dataset,
    *sketches: Any,
) -> Section:
    scores = scores.sel(score=names.in_order(scores))
    section.text = " ".join(
        [
            "Apparent scores are those of the model on its own rows, and tend to flatter it.",
            _METHODS[scores["method"].item()],
        ]
    )
    section.columns = ["Score", "Apparent", "Corrected (95% CI)"]
    for name in names.in_order(scores):
        score = scores.sel(score=name)
        apparent = like_interval(score["apparent"], score["lower"], score["upper"])
        section.rows.append([BY_NAME[name].label, apparent, names.corrected(score)])
    section.notes = [" ".join(_notes(subject.audit, scores))]
    add_pictures(section, captions, sketches)
    done = {"scores": scores, "uses_outcomes": True} | dict.fromkeys(drawn, True)
    done |= names.by_median(scores)
    if (scores["n_refits_used"] < subject.audit.sizes["refit"]).any():
        done["undefined scores"] = True
    if scores["lower"].notnull().any():
        done["intervals"] = True
    return replace(section, finding=_finding(scores), about=subject.name, done=done)


def _finding(scores: xr.Dataset) -> str:
    headline = names.in_order(scores)[0]
    score = scores.sel(score=headline)
    if score["corrected"].isnull():
        return ""
    value = names.in_words(names.corrected(score))
    return (
        f"On new cases, expect {names.in_a_sentence(headline)} to be {value}: that is "
        f"{BY_NAME[headline].gloss}."
    )


def _notes(audit: xr.Dataset, scores: xr.Dataset) -> list[str]:
    """How to read the table, as far as a reader could go wrong."""
    present, notes = names.in_order(scores), []
    if study_of(audit).outcome.is_censored:
        notes.append("Harrell's C covers all follow-up; the other scores are at the horizon.")
    elif "classes" in scores.coords and study_of(audit).outcome.has_risks:
        notes.append(f"Risks are those of the class {scores['classes'].item()}.")
    elif study_of(audit).outcome.has_risks:
        notes.append("The Brier score is summed over all classes.")
    if "observed_expected" in present:
        notes.append(
            "The intercept is fitted together with the slope, and calibration-in-the-large with "
            "the slope held at 1; both are ideally 0. O/E is the observed risk over the mean "
            "predicted one, ideally 1."
        )
    if "ici" in present:
        notes.append("ICI is the mean distance between a risk and the calibration curve.")
    notes += names.median_notes(scores)
    if scores["lower"].isnull().any():
        notes.append("Where no interval is shown, these resamples cannot give one.")
    if data.has_own_weights(audit):
        notes.append("Rows count by their sample weights.")
    if (fewest := int(scores["n_refits_used"].min())) < audit.sizes["refit"]:
        notes.append(
            f"Some refits leave a score undefined; the fewest that any rests on is {fewest:,}."
        )
    notes.append(
        "A model that ignores its data is perfectly stable, so read instability beside "
        "these scores."
    )
    return notes
