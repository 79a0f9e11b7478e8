"""What a report says about how models would do on new data, each alone and side by side."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from dask_stability.errors import InputError
from dask_stability.metrics.table import BY_NAME, reported_names
from dask_stability.plots import corrected
from dask_stability.plots.choice import plot_stability_frontier
from dask_stability.plots.clinical import thresholds_for
from dask_stability.reducers import views
from dask_stability.reducers.instability.summary import in_terms_of_risk
from dask_stability.reducers.validation.corrections import BY_REFITS
from dask_stability.reducers.validation.curves import (
    calibration_curve,
    decision_curve,
    scores_with_curves,
)
from dask_stability.reducers.validation.performance import validation_of_scores
from dask_stability.reducers.views import study_of
from dask_stability.report import data, wording
from dask_stability.report.sections import (
    Draft,
    Picture,
    Section,
    add_pictures,
    attempt,
    is_refusal,
    selected,
)
from dask_stability.report.subject import (
    Subject,
    candidates_shown,
    has_curves,
    has_named_models,
    outputs_of,
)
from dask_stability.report.wording import counted, like_interval, number, with_error

_APPARENT = "Apparent scores are those of the model on its own rows, and tend to flatter it."
_METHODS = {
    "optimism": "Corrected scores allow for optimism: the gap between a refit's score on its own "
    "resample and on all rows.",
    "oob": "Corrected scores are those of the refits on the rows that they did not see, since the "
    "optimism correction cannot be trusted here. Refits see fewer distinct rows than the "
    "original model, so these scores tend to understate it.",
    "folds": "Corrected scores are cross-validated: each row is predicted by a fit that did not "
    "see it ({cv}).",
}
_AT_NEW_ROWS = "These are the original model's scores at rows that it did not see."
_PAIRED = (
    "A difference is paired, resample by resample, so its interval may exclude 0 where the "
    "models' own intervals overlap."
)
_PLOTS = {
    "calibration curve": ("Calibration", corrected.calibration_from),
    "decision curve": ("Net benefit", corrected.decision_curve_from),
}


class Validated(NamedTuple):
    """The lazy scores and curves of all the models that are shown."""

    scores: xr.Dataset
    curves: dict[str, Any]  # by kind; some may be refusals
    is_at_new_rows: bool

    def sketches(self, audit: xr.Dataset, position: dict[str, int]) -> dict[str, Any]:
        """The plots of the curves, by caption, for the model at this position among those shown."""
        event, found = self.scores.coords.get("classes"), {}
        label = None if event is None else event.item()
        for kind, curves in self.curves.items():
            topic, sketch = _PLOTS[kind]
            how = "at the new rows" if self.is_at_new_rows else "corrected as the scores are"
            caption = f"{topic}, {how}. Intervals are pointwise."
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
    meaning, curves = validation.meaning, dict[str, Any]()
    if with_curves and meaning.has_risks and meaning.event is None:
        advice = "Corrected curves are about one class. Pass it as class_label."
        curves["calibration curve"] = InputError(advice)
    elif with_curves and has_curves(audit):
        curves["calibration curve"] = calibration_curve(audit, class_label, corrected.N_STEPS)
        if meaning.has_risks:
            thresholds = thresholds_for(views.one_class(audit, meaning.event_label)["original"])
            curves["decision curve"] = attempt(decision_curve, audit, thresholds, class_label)
    kinds = [kind for kind, curve in curves.items() if not is_refusal(curve)]
    scores, *found = scores_with_curves(audit, validation, score_names, [curves[k] for k in kinds])
    curves |= dict(zip(kinds, found, strict=True))
    return Validated(scores, curves, not study_of(audit).design.at_training_rows)


def performance_draft(subject: Subject, validated: Validated) -> Draft:
    sketches = validated.sketches(subject.audit, subject.position)
    drawn = [kind for kind, curves in validated.curves.items() if not is_refusal(curves)]
    needs = [validated.scores.isel(subject.position), *sketches.values()]

    def write(section: Section, scores: xr.Dataset, *computed: Any) -> Section:
        names = wording.in_order(scores)
        scores, headline = scores.sel(score=names), names[0]
        audit, each = subject.audit, [scores.sel(score=name) for name in names]
        section.text = f"{_how(audit, scores)} {_about_classes(audit, scores)}".rstrip()
        columns = {"Score": [BY_NAME[name].label for name in names]}
        if not _is_test(scores):
            columns["Apparent"] = [
                like_interval(s["apparent"], s["lower"], s["upper"]) for s in each
            ]
        heading = "Estimate (95% CI)" if _is_test(scores) else "Corrected (95% CI)"
        section.set_table(columns | {heading: list(map(wording.corrected, each))})
        section.notes = [" ".join(_notes(subject.audit, scores))]
        add_pictures(section, list(sketches), computed)
        done = {"scores": scores, "uses_outcomes": True} | dict.fromkeys(drawn, True)
        done |= {f"median of {name}": True for name in wording.by_median(scores)}
        if _fewest_refits(audit, scores):
            done["undefined scores"] = True
        if scores["lower"].notnull().any():
            done["intervals"] = True
        if (score := scores.sel(score=headline))["corrected"].notnull():
            what, value = (
                wording.in_a_sentence(headline),
                wording.in_words(wording.corrected(score)),
            )
            said = f"On new cases, expect {what} to be {value}"
            if _is_test(scores):
                said = f"At {counted(audit.sizes['point'], 'new case')}, {what} is {value}"
            section.finding = f"{said}: that is {BY_NAME[headline].gloss}."
        return replace(section, about=subject.name, done=done)

    return Draft(subject.title("Performance"), needs, write)


def _is_test(scores: xr.Dataset) -> bool:
    return bool(scores["method"] == "test")


def _how(audit: xr.Dataset, scores: xr.Dataset) -> str:
    if _is_test(scores):
        return _AT_NEW_ROWS
    method = _METHODS[scores["method"].item()].format(cv=audit.attrs.get("cv"))
    if study_of(audit).design.scheme.is_subsample:
        method = method.replace("cannot be trusted here", "needs bootstrap resamples")
    if scores["method"] == "folds" and (n_untested := int(scores["n_never_out_of_bag"].max())):
        method += f" Both leave out the {counted(n_untested, 'row')} that no fold tests."
    return f"{_APPARENT} {method}"


def _fewest_refits(audit: xr.Dataset, scores: xr.Dataset) -> str:
    """How many refits a score rests on, if any of them leaves one undefined."""
    fewest, is_by_refits = int(scores["n_refits_used"].min()), scores["method"].item() in BY_REFITS
    return f"{fewest:,}" if is_by_refits and fewest < audit.sizes["refit"] else ""


def _about_classes(audit: xr.Dataset, scores: xr.Dataset) -> str:
    study = study_of(audit)
    outcome = study.outcome
    if outcome.is_censored:
        note = "All scores are at the horizon: a C compares only events by then with other cases."
        if study.competing:
            note += " A competing event counts as a known absence of the event, not as censoring."
        return note
    if outcome.has_risks and "classes" in scores.coords:
        return f"Risks are those of the class {scores['classes'].item()}."
    return "The Brier score is summed over all classes." * outcome.has_risks


def _notes(audit: xr.Dataset, scores: xr.Dataset) -> Iterator[str]:
    """How to read the table, as far as a reader could go wrong."""
    present = wording.in_order(scores)
    if "observed_expected" in present:
        yield (
            "The intercept is fitted together with the slope, and calibration-in-the-large with "
            "the slope held at 1; both are ideally 0. O/E is the observed risk over the mean "
            "predicted one, ideally 1."
        )
    if "ici" in present:
        yield "ICI is the mean distance between a risk and the calibration curve."
    yield from wording.median_notes(scores)
    if scores["lower"].isnull().any():
        yield "Where no interval is shown, these resamples cannot give one, as with few events."
    if data.has_own_weights(audit):
        yield "Rows count by their sample weights."
    if fewest := _fewest_refits(audit, scores):
        yield f"Some refits leave a score undefined; the fewest that any rests on is {fewest}."
    if _is_test(scores) and "score" in audit.data_vars and "settings" in audit.coords:
        yield "If these same rows chose the settings, then the scores flatter them a little."
    if not _is_test(scores):
        yield (
            "A model that ignores its data is perfectly stable, so read instability beside "
            "these scores."
        )


def comparison_drafts(
    audit: xr.Dataset, summary: xr.Dataset, scores: Any, validated: Validated | None
) -> list[Draft]:
    """For each output, all candidates in brief; then, if all are ``validated``, each in full."""
    if audit.sizes.get("candidate", 1) == 1:
        return []
    drafts, labels = [], audit["settings"].values
    topic = "Models side by side" if has_named_models(audit) else "Candidates"
    for output, name in outputs_of(audit):
        one, of_output = audit.isel(output), selected(scores, output)
        suffix = f": {name}" if name else ""
        sketches = validated.sketches(one, output) if validated else {}
        needs = [summary.isel(output), of_output, *sketches.values()]
        drafts.append(Draft(topic + suffix, needs, partial(_write_overview, one, list(sketches))))
        if not validated:
            continue
        for at in range(1, len(labels)):
            title = f"{labels[at]} against {labels[0]}{suffix}"
            drafts.append(Draft(title, [of_output], partial(_write_pair, at)))
    return drafts


def _write_overview(
    audit: xr.Dataset,
    captions: list[str],
    section: Section,
    summary: xr.Dataset,
    scores: Any,
    *sketches: Any,
) -> Section:
    summary, of_what = in_terms_of_risk(audit, summary), wording.squared_figures_of(audit)
    labels, text, done = audit["settings"].values, ["All saw the same resamples."], {}
    columns = {"Model" if has_named_models(audit) else "Settings": list(labels)}
    if isinstance(scores, xr.Dataset):
        headline = wording.in_order(scores)[0]
        each = [scores.sel(score=headline).isel(candidate=at) for at in range(len(labels))]
        heading = BY_NAME[headline].label + ", corrected" * (not _is_test(scores))
        columns[f"{heading} (95% CI)"] = [*map(wording.corrected, each)]
        columns["Difference (95% CI)"] = ["reference", *map(wording.difference, each[1:])]
        text += [_PAIRED, *wording.median_notes(scores.sel(score=[headline]))]
        done["reference"] = labels[0]
    if "score" in audit.data_vars:
        score_name = audit.attrs.get("score_name")
        heading = f"Score ({score_name})" if score_name else "Score"
        columns[heading] = [*map(number, audit["score"].values)]
        text.append(
            "A score is that of the fit on all training rows, at the evaluation points; higher is "
            "better."
        )
        done["score name"] = score_name
        if "output" not in audit.coords:
            caption = "Filled points are beaten by no other on both counts."
            section.pictures = [Picture(caption, partial(plot_stability_frontier, audit))]
    mapes = list(map(with_error, summary["mape"].values, summary["mape_standard_error"].values))
    columns[wording.mape_heading(audit)] = [mape for mape, _ in mapes]
    columns["Its Monte Carlo error"] = [error for _, error in mapes]
    pairwise = f"Pairwise instability{of_what}".rstrip(",")
    columns[pairwise] = [*map(number, summary["pairwise_mean"].values)]
    if len(candidates_shown(audit)) == 1:
        which = "best scorer" if "score" in audit.data_vars else "first"
        text.append(f"Only the {which} is described in full.")
        section.finding = _best_and_steadiest(labels, summary, scores)
        section.about = section.title.partition(": ")[2]  # any output
        done["only"] = labels[candidates_shown(audit)[0]]
    section.text = " ".join(text)
    section.set_table(columns)
    add_pictures(section, captions, sketches)
    return replace(section, done=done)


def _best_and_steadiest(labels: Any, summary: xr.Dataset, scores: Any) -> str:
    if summary["mape"].isnull().all():
        return ""
    said = (
        f"Of the {len(labels):,} models, the steadiest is {labels[np.nanargmin(summary['mape'])]}"
    )
    if isinstance(scores, xr.Dataset):
        headline = wording.in_order(scores)[0]
        values = scores["corrected"].sel(score=headline) * (-1 if BY_NAME[headline].is_loss else 1)
        if values.notnull().any():
            best = labels[np.nanargmax(values)]
            said += f", and the best by {wording.in_a_sentence(headline)} is {best}"
    return f"{said}."


def _write_pair(at: int, section: Section, scores: xr.Dataset) -> Section:
    reference, other = (scores.isel(candidate=position) for position in (0, at))
    labels = reference["settings"].item(), other["settings"].item()
    section.text = f"A difference is {labels[1]} minus {labels[0]}."
    section.text = "Corrected scores. " * (not _is_test(scores)) + section.text
    section.columns = ["Score", *(f"{label} (95% CI)" for label in labels), "Difference (95% CI)"]
    for name in wording.in_order(scores):
        pair = reference.sel(score=name), other.sel(score=name)
        cells = *map(wording.corrected, pair), wording.difference(pair[1])
        section.rows.append([BY_NAME[name].label, *cells])
    section.notes = wording.median_notes(scores.isel(candidate=[0, at]))
    headline = wording.in_order(scores)[0]
    gap = wording.in_words(wording.difference(other.sel(score=headline)))
    which = "The" if _is_test(scores) else "The corrected"
    finding = f"{which} difference in {wording.in_a_sentence(headline)} is {gap}."
    return replace(section, finding=finding, about=section.title)
