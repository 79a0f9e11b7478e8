"""The table, outcome and model of a command that refits the whole model, read and checked."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import click
import numpy as np
import pandas as pd

from dask_stability.cli import presets
from dask_stability.cli.shared import check_report_path
from dask_stability.cli.table import Cases, TableFile, describe, other_statuses
from dask_stability.errors import InputError
from dask_stability.reducers.instability.intervals import as_thresholds
from dask_stability.study.follow_up import (
    COMPETING,
    EVENT_STATUS,
    FollowUp,
    as_horizon,
    may_flag_censoring,
)
from dask_stability.study.rare import WITHHELD, common_values
from dask_stability.study.tables import as_class, conventional_event

_MOST_STATUSES = 10  # more than this are no ways for follow-up to end


def _check_time_options(
    time: str | None, horizon: float | None, task: str | None, censored: Sequence[str]
) -> None:
    if time is None and censored:
        raise InputError("--censored needs --time and --horizon.")
    if time is None and horizon is not None:
        raise InputError("--horizon needs --time, the column that holds each row's follow-up.")
    if time is not None and horizon is None:
        raise InputError("--time needs --horizon: the time by which the risk is wanted.")
    if time is not None and task is not None:
        raise InputError("With --time, the outcome is a censored time. Leave --task out.")
    if horizon is not None:
        as_horizon(horizon)


def _event_status(status: pd.Series, *, event_text: str | None, censorings: Sequence[str]) -> Any:
    """The status that is the event, once it is sure that every other one is a censoring."""
    if status.nunique() > _MOST_STATUSES:
        raise InputError(
            f"Column {status.name!r} holds {status.nunique():,} different values. With --time, "
            "--target is the column that says whether the event happened."
        )
    found = np.unique(status).tolist()
    event = class_named("--event", event_text, found)
    censored = [class_named("--censored", text, found) for text in censorings]
    if event in censored:
        raise InputError(f"--event and --censored both name {event!r}. Change one.")
    left = [value for value in found if value not in censored]
    if not left:
        raise InputError(f"--censored names every value of {status.name!r}. Leave out the event.")
    if len(found) > 2 and len(left) > 1:
        raise InputError(
            f"Column {status.name!r} holds {found}. Name the event with --event, and each value "
            f"that is censoring with a --censored of its own. {COMPETING}"
        )
    if event is None and censored:
        return left[0]
    if event is None and not may_flag_censoring(status.name):
        event = conventional_event(found)
    if event is None:
        raise InputError(
            f"Column {status.name!r} holds {found}, and which is the event is not clear. Name it "
            "with --event, or the other with --censored."
        )
    return event


def _censored_outcome(
    status: pd.Series, time: pd.Series, *, event: Any, horizon: float
) -> pd.DataFrame:
    """The event and the time, as an audit takes them."""
    y = pd.concat([(status == event).astype(bool), time], axis=1)
    FollowUp.read("the table", y).check_horizon(f"column {time.name!r}", horizon)
    common = common_values(status)

    def said(values: list[Any]) -> str:
        shown = (WITHHELD if isinstance(v, str) and v not in common else str(v) for v in values)
        return f"{status.name} = {' or '.join(shown)}"

    meaning = {"event_status": said([event])}
    if len(others := other_statuses(status, event)) > 1:
        meaning["censored_statuses"] = said(others)
    y.attrs[EVENT_STATUS] = meaning
    return y


def class_named(option: str, text: str | None, classes: list[Any]) -> Any:
    """The class that was typed, even in lower case, or as 1 for 1.0."""
    if text is None:
        return None
    if not classes:
        raise InputError(f"{option} names a class, but the target is a quantity. Leave it out.")
    by_text = {f"{label:g}": label for label in classes if isinstance(label, float)}
    by_text |= {str(label).lower(): label for label in classes}
    by_text |= {str(label): label for label in classes}
    return as_class(option, by_text.get(text.strip(), text), classes)


def _event_class(
    y: pd.Series, task: str, *, event_text: str | None, threshold: float | None, gives_risks: bool
) -> Any:
    """The class that --event names. A --threshold is checked against it before the run."""
    classes = np.unique(y).tolist() if task == "categorical" else []
    event = class_named("--event", event_text, classes)
    if threshold is None:
        return event
    if classes and not gives_risks:
        raise InputError("--threshold needs a model that gives probabilities.")
    as_thresholds(threshold, are_risks=bool(classes))
    is_mirrored = len(classes) == 2 and threshold == 0.5  # so either class gives the same figure
    if classes and event is None and conventional_event(classes) is None and not is_mirrored:
        raise InputError(f"--threshold needs the event. Pass --event, one of {classes[:20]}.")
    return event


@dataclass(frozen=True, kw_only=True)
class Call:
    """What `audit` and `stability_curve` are both given."""

    model: Any
    table: Cases
    y: Any
    options: dict[str, Any]


def read_call(
    *,
    model: str,
    task: str | None,
    event: str | None,
    censorings: Sequence[str],
    horizon: float | None,
    on_error: str,
    store: str | None,
    seed: int | None,
    report: str | None,
    threshold: float | None = None,
    **file: Any,
) -> Call:
    """Check the options, read the table, and say what was read."""
    check_report_path(report, file["table"])
    _check_time_options(file["time"], horizon, task, censorings)
    if model in presets.AUDITED:
        presets.check_suits_time(model, has_time=horizon is not None)
        source, possible_tasks, gives_risks = None, presets.AUDITED[model], True
    else:
        source = presets.users_model(model, presets.AUDITED)
        estimator, possible_tasks = presets.with_tasks(source)
        gives_risks = hasattr(estimator, "predict_proba")

    def task_and_event(y: pd.Series) -> tuple[str, Any]:
        if horizon is None:
            found = presets.settle_task(task, possible_tasks, y)
            return found, _event_class(
                y, found, event_text=event, threshold=threshold, gives_risks=gives_risks
            )
        if threshold is not None:
            as_thresholds(threshold, are_risks=True)
        return "censored", _event_status(y, event_text=event, censorings=censorings)

    table = TableFile(**file).load(check_target=task_and_event)
    y, (task, label) = table.y, task_and_event(table.y)
    click.echo(describe(table, task=task, event=label), err=True)
    if horizon is not None:
        y = _censored_outcome(y, table.time, event=label, horizon=horizon)
    has_risks = task == "censored" or (task == "categorical" and gives_risks)
    options = {
        "task": task,
        "prediction_method": "predict_proba" if has_risks else "predict",
        "groups": table.groups,
        "strata": table.strata,
        "event": label if horizon is None else None,  # a censored y holds its own
        "horizon": horizon,
        "random_state": seed,
        "on_error": on_error,
        "store": store,
    }
    if source is None:
        source = presets.audited_preset(model, task, table.X)
    else:
        table = presets.for_users_model(table, store)
    return Call(model=source, table=table, y=y, options=options)
