"""What a report says about the data and the run. A fact that an old store lacks is left out."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from dask_stability.metrics.rows import EventSource
from dask_stability.reducers import views
from dask_stability.reducers.views import event_of, study_of
from dask_stability.report.sections import Section
from dask_stability.report.withheld import without_column_lists, without_message
from dask_stability.report.wording import counted, how_many, number, percent
from dask_stability.study.follow_up import FollowUp
from dask_stability.study.plan import Array

_MOST_FAILURES = 20  # that are listed; the rest mostly repeat their causes
_MOST_CLASSES = 12  # that are counted one by one


def covers_training_rows(audit: xr.Dataset) -> bool:
    """Whether the evaluation points are the training rows, all of them."""
    design = study_of(audit).design
    return design.at_training_rows and audit.sizes["point"] == design.n_rows


def has_own_weights(audit: xr.Dataset) -> bool:
    """Whether the points have weights of the user's, apart from any for censoring."""
    if study_of(audit).outcome.is_censored:
        return "design_weight" in audit.coords and bool((audit["design_weight"] != 1).any())
    return "sample_weight" in audit.variables


def observed_risk(audit: xr.Dataset, event: Any) -> float:
    """The weighted share of the event; for a censored outcome, by Kaplan-Meier."""
    if not study_of(audit).outcome.is_censored:
        return _mean(audit["outcome"].values == event, views.weights_of(audit).values)
    follow_up, own = _follow_up(audit)
    horizon = float(audit["horizon"])
    # The stored weights are those of all points, and would not do for a selection.
    weights = own * follow_up.censoring_weights(horizon, own)
    reaches_horizon = np.isclose(weights.sum(), own.sum())
    return _mean(follow_up.happened_by(horizon), weights) if reaches_horizon else np.nan


def _mean(values: Array, weights: Array) -> float:
    return float(weights @ values / weights.sum()) if weights.any() else np.nan


def _follow_up(audit: xr.Dataset) -> tuple[FollowUp, Array]:
    follow_up = FollowUp(audit["follow_up"].values, audit["had_event"].values)
    return follow_up, audit["design_weight"].values


def known_event(audit: xr.Dataset, class_label: Any) -> Any:
    """The class that is the event, or None if nothing says."""
    if not study_of(audit).n_classes or "output" in audit.dims:
        return None
    event = event_of(audit, class_label)
    return None if event.source == EventSource.UNKNOWN else event.label


def data_section(audit: xr.Dataset, class_label: Any) -> Section:
    event = known_event(audit, class_label)
    about, training = _about_outcome(audit, event), _training_data(audit)
    observed = _observed(audit, event)
    design = study_of(audit).design
    if covers_training_rows(audit):
        text = "The model was fitted to these rows, and its predictions are compared at them."
        facts = about | {"Rows": number(design.n_rows)} | observed | training
    else:
        text = "The model was fitted to the training rows, and its predictions are compared at the "
        text += "evaluation points."
        if observed:
            text += " The outcomes below are those of the evaluation points."
        points = number(audit.sizes["point"]) + ", of the training rows" * design.at_training_rows
        facts = about | {"Training rows": number(design.n_rows)} | training
        facts |= {"Evaluation points": points} | observed
    return Section("Data", text, rows=[list(fact) for fact in facts.items()])


def _about_outcome(audit: xr.Dataset, event: Any) -> dict[str, str]:
    study = study_of(audit)
    kind = study.outcome.in_words(study.n_classes)
    names = audit.attrs.get("outcome_names")
    if "output" in audit.coords and names:  # of which some may be selected
        names = np.atleast_1d(audit["output"].values).tolist()
    facts = {"Outcome": f"{', '.join(names)} ({kind})" if names else kind}
    if study.outcome.is_censored:
        if "censored_statuses" in audit.attrs:
            facts["Event"] = audit.attrs["event_status"]
            facts["Counted as censored"] = (
                f"{audit.attrs['censored_statuses']}; if one of these is a competing event, the "
                "risks are too high"
            )
        elif "event_status" in audit.attrs:
            facts["Event"] = f"{audit.attrs['event_status']}; all other rows are censored"
        facts["Horizon"] = f"{float(audit['horizon']):,.6g}, in the units of the times"
    elif event is not None:
        facts["Event"] = f"class {event}"
    return facts


def _training_data(audit: xr.Dataset) -> dict[str, str]:
    attrs, design, facts = audit.attrs, study_of(audit).design, {}
    if "n_predictors" in attrs:
        facts["Predictors"] = f"{counted(attrs['n_predictors'], 'column')}, as given to the model"
    if attrs.get("n_missing_values"):
        incomplete = attrs["n_incomplete_rows"]
        facts["Missing values"] = (
            f"{attrs['n_missing_values']:,}, in {counted(incomplete, 'row')} "
            f"({percent(incomplete / design.n_rows)})"
        )
    elif "n_missing_values" in attrs:
        facts["Missing values"] = "none"
    if design.n_groups:
        facts["Clusters"] = number(design.n_groups)
    if design.n_strata:
        facts["Strata"] = number(design.n_strata)
    if design.n_weighted_rows:
        facts["Sample weights"] = f"given; above zero in {counted(design.n_weighted_rows, 'row')}"
    elif has_own_weights(audit):
        facts["Sample weights"] = "given"
    return facts


def _observed(audit: xr.Dataset, event: Any) -> dict[str, str]:
    """The outcomes at the points. Counts are of rows; only what says so is weighted."""
    if "outcome" not in audit or "output" in audit.dims:
        return {}
    if study_of(audit).outcome.is_censored:
        return _observed_follow_up(audit)
    y, n_classes = audit["outcome"].values, study_of(audit).n_classes
    can_weigh = has_own_weights(audit) and not views.lacks_weights(audit)
    if not n_classes:
        facts = {"Mean outcome": f"{number(y.mean())} (SD {number(pd.Series(y).std())})"}
        if can_weigh:
            facts["Weighted mean outcome"] = number(_mean(y, views.weights_of(audit).values))
        return facts
    facts = {}
    if event is not None:
        facts["Events"] = how_many(y == event)
        if can_weigh:
            facts["Weighted share of events"] = percent(observed_risk(audit, event))
    if (event is None or n_classes > 2) and n_classes <= _MOST_CLASSES:
        facts |= {f"Class {label}": how_many(y == label) for label in np.unique(y)}
    return facts


def _observed_follow_up(audit: xr.Dataset) -> dict[str, str]:
    follow_up, weights = _follow_up(audit)
    horizon, median = float(audit["horizon"]), follow_up.median(weights)
    median_text = number(median) if median < np.inf else "not reached"
    weighted = ", weighted" if has_own_weights(audit) else ""
    return {
        "Events by the horizon": how_many(follow_up.happened_by(horizon)),
        "Censored before the horizon": how_many(~follow_up.had_event & (follow_up.time < horizon)),
        "Events in all follow-up": how_many(follow_up.had_event),
        "Risk by the horizon": f"{percent(observed_risk(audit, 1))} (Kaplan-Meier{weighted})",
        "Median follow-up": f"{median_text} (reverse Kaplan-Meier{weighted})",
    }


def provenance(attrs: Mapping[Any, Any], extra: Mapping[str, Any]) -> list[Section]:
    """The sections on failures and warnings, and on how the run was made, with ``extra`` facts."""
    failures, warned = attrs["failures"], attrs["warnings"]
    section = Section("Failures and warnings")
    if not failures:
        section.text = "No fit failed." if warned else "No fit failed, and none gave a warning."
    elif len(failures) == 1:
        section.text = "1 refit failed and is left out of every figure."
    else:
        section.text = f"{len(failures):,} refits failed and are left out of every figure."
    if len(failures) > _MOST_FAILURES:
        section.text += f" The first {_MOST_FAILURES} are listed."
    section.rows = [["Failure", without_message(text)] for text in failures[:_MOST_FAILURES]]
    section.rows += [["Warning", without_message(text)] for text in warned]
    if section.rows:
        section.notes = [
            "Messages are left out, as they may quote the data. They are in the result's attrs, "
            "under failures and warnings."
        ]
    engine = attrs["engine"]
    if ", " in attrs.get("refits_by_engine", ""):
        engine = f"refits by {attrs['refits_by_engine']}"
    engine = engine.replace("sklearn", "the estimator's own fit")
    facts = {
        "Model": without_column_lists(attrs["model"]),
        "Training rows": number(attrs["n_training_rows"]),
        **extra,
    }
    facts |= {"Seed": attrs["random_state"], "Engine": engine, "Versions": attrs["versions"]}
    how = Section("How the run was made", rows=[list(fact) for fact in facts.items()])
    return [section, how]
