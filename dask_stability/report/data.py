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
from dask_stability.report.wording import counted, how_many, listed, number, percent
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
    """The weighted share of the event; if censored, by Kaplan-Meier or Aalen-Johansen."""
    if not study_of(audit).outcome.is_censored:
        return _mean(audit["outcome"].values == event, views.weights_of(audit).values)
    follow_up, own = views.follow_up_of(audit)
    horizon = float(audit["horizon"])
    # The stored weights are those of all points, and would not do for a selection.
    weights = own * follow_up.censoring_weights(horizon, own)
    reaches_horizon = np.isclose(weights.sum(), own.sum())
    return _mean(follow_up.happened_by(horizon), weights) if reaches_horizon else np.nan


def _mean(values: Array, weights: Array) -> float:
    return float(weights @ values / weights.sum()) if weights.any() else np.nan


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
    if is_all_frozen(audit):
        text = "The model was fitted beforehand. It is compared with the rows that it is tested at."
        facts = about | ({} if design.at_training_rows else observed_at(audit, class_label))
    elif covers_training_rows(audit):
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


def is_all_frozen(audit: xr.Dataset) -> bool:
    return bool(np.all(audit.coords.get("is_frozen", False)))


def observed_at(audit: xr.Dataset, class_label: Any) -> dict[str, str]:
    """The number of the points, of any clusters, and their outcomes."""
    facts = {"Rows": number(audit.sizes["point"])}
    if "resampled_cluster" in audit.coords:
        facts["Clusters"] = number(len(np.unique(audit["resampled_cluster"])))
    return facts | _observed(audit, known_event(audit, class_label))


def risk_estimator(audit: xr.Dataset) -> str:
    return "Aalen-Johansen" if study_of(audit).competing else "Kaplan-Meier"


def _about_outcome(audit: xr.Dataset, event: Any) -> dict[str, str]:
    study = study_of(audit)
    kind = study.outcome.in_words(study.n_classes)
    names = audit.attrs.get("outcome_names")
    if "output" in audit.coords and names:  # of which some may be selected
        names = np.atleast_1d(audit["output"].values).tolist()
    facts = {"Outcome": f"{', '.join(names)} ({kind})" if names else kind}
    if study.outcome.is_censored:
        if study.competing:
            facts["Outcome"] = facts["Outcome"].replace(
                "censoring", "censoring and competing risks"
            )
            facts["Event"] = audit.attrs["event_status"]
            facts["Competing events"] = listed(study.competing)
            if "censored_statuses" in audit.attrs:
                facts["Counted as censored"] = audit.attrs["censored_statuses"]
        elif "censored_statuses" in audit.attrs:
            facts["Event"] = audit.attrs["event_status"]
            facts["Counted as censored"] = (
                f"{audit.attrs['censored_statuses']}; if one of these is a competing event, the "
                "risks are too high"
            )
        elif "event_status" in audit.attrs:
            facts["Event"] = f"{audit.attrs['event_status']}; all other rows are censored"
        times = listed(f"{time:,.6g}" for time in np.ravel(audit["horizon"]))
        facts["Horizon"] = f"{times}, in the units of the times"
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
    follow_up, weights = views.follow_up_of(audit)
    median, facts = follow_up.median(weights), {}
    weighted = ", weighted" if has_own_weights(audit) else ""
    causes = {
        status: np.asarray(follow_up.competing == number)
        for number, status in enumerate(study_of(audit).competing, 1)
    }
    for at, horizon in enumerate(np.ravel(audit["horizon"])):
        when = f"time {horizon:,.6g}" if "horizon" in audit.dims else "the horizon"
        facts[f"Events by {when}"] = how_many(follow_up.happened_by(horizon))
        for status, had_it in causes.items():
            facts[f"Competing event {status} by {when}"] = how_many(
                had_it & (follow_up.time <= horizon)
            )
        facts[f"Censored before {when}"] = how_many(
            follow_up.is_censored & (follow_up.time < horizon)
        )
        risk = observed_risk(audit.isel(horizon=at, missing_dims="ignore"), 1)
        facts[f"Risk by {when}"] = f"{percent(risk)} ({risk_estimator(audit)}{weighted})"
    facts["Events in all follow-up"] = how_many(follow_up.had_event)
    for status, had_it in causes.items():
        facts[f"Competing event {status} in all follow-up"] = how_many(had_it)
    median_text = number(median) if median < np.inf else "not reached"
    return facts | {"Median follow-up": f"{median_text} (reverse Kaplan-Meier{weighted})"}


def failed_folds(attrs: Mapping[Any, Any]) -> str:
    """A sentence on the folds and the sites whose failures were skipped; or nothing."""
    failed = {what: len(attrs.get(f"failed_{what}s", ())) for what in ("fold", "site")}
    counts = [counted(count, what) for what, count in failed.items() if count]
    return f"The scores leave out {listed(counts)} whose fit failed." if counts else ""


def provenance(attrs: Mapping[Any, Any], extra: Mapping[str, Any]) -> list[Section]:
    """The sections on failures and warnings, and on how the run was made, with ``extra`` facts."""
    failures, warned = attrs["failures"], attrs["warnings"]
    section = Section("Failures and warnings")
    if not failures and failed_folds(attrs):
        section.text = "No refit failed."
    elif not failures:
        section.text = "No fit failed." if warned else "No fit failed, and none gave a warning."
    elif len(failures) == 1:
        section.text = "1 refit failed and is left out of every figure."
    else:
        section.text = f"{len(failures):,} refits failed and are left out of every figure."
    if len(failures) > _MOST_FAILURES:
        section.text += f" The first {_MOST_FAILURES} are listed."
    if left_out := failed_folds(attrs):
        section.text += f" {left_out}"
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
