"""A table and a model, read and checked for the commands that refit the whole model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import click
import numpy as np
import pandas as pd

from dask_stability.cli import censored, presets
from dask_stability.cli.shared import check_report_path
from dask_stability.cli.table import Cases, TableFile, describe
from dask_stability.errors import InputError
from dask_stability.reducers.instability.intervals import as_thresholds
from dask_stability.study.tables import as_class, conventional_event


def class_named(option: str, text: str | None, classes: list[Any]) -> Any:
    """The class that was typed, even in lower case, or as 1 for 1.0."""
    if text is None:
        return None
    by_text = {f"{label:g}": label for label in classes if isinstance(label, float)}
    by_text |= {str(label).lower(): label for label in classes}
    by_text |= {str(label): label for label in classes}
    return as_class(option, by_text.get(text.strip(), text), classes)


def _check_threshold(threshold: float, classes: list[Any], event: Any, *, has_risks: bool) -> None:
    """Find out before the run, not after it."""
    if classes and not has_risks:
        raise InputError("--threshold needs a model that gives probabilities.")
    as_thresholds(threshold, are_risks=has_risks)
    is_mirrored = len(classes) == 2 and threshold == 0.5  # so either class gives the same figure
    if classes and event is None and conventional_event(classes) is None and not is_mirrored:
        raise InputError(f"--threshold needs the event. Pass --event, one of {classes[:20]}.")


class _Target(NamedTuple):
    """What the options and the target column make of the outcome."""

    task: str
    has_risks: bool
    event: Any


def _censored_target(
    status: pd.Series, *, event: str | None, censorings: Sequence[str], threshold: float | None
) -> _Target:
    if threshold is not None:
        as_thresholds(threshold, are_risks=True)
    found = censored.statuses(status)
    settled = censored.settle_event(
        status,
        event=class_named("--event", event, found),
        censored=[class_named("--censored", text, found) for text in censorings],
    )
    return _Target("censored", has_risks=True, event=settled)


def _plain_target(
    y: pd.Series, task: str, *, event: str | None, threshold: float | None, gives_risks: bool
) -> _Target:
    classes = np.unique(y).tolist() if task == "categorical" else []
    if event is not None and not classes:
        raise InputError("--event names a class, but the target is a quantity. Leave it out.")
    label = class_named("--event", event, classes)
    has_risks = task == "categorical" and gives_risks
    if threshold is not None:
        _check_threshold(threshold, classes, label, has_risks=has_risks)
    return _Target(task, has_risks=has_risks, event=label)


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
    censored.check_options(file["time"], horizon, task, censorings)
    if model in presets.AUDITED:
        presets.check_suits_time(model, has_time=horizon is not None)
        source, possible_tasks, gives_risks = None, presets.AUDITED[model], True
    else:
        source = presets.users_model(model, presets.AUDITED)
        estimator, possible_tasks = presets.with_tasks(source)
        gives_risks = hasattr(estimator, "predict_proba")

    def settle(y: pd.Series) -> _Target:
        if horizon is not None:
            return _censored_target(y, event=event, censorings=censorings, threshold=threshold)
        found = presets.settle_task(task, possible_tasks, y)
        return _plain_target(y, found, event=event, threshold=threshold, gives_risks=gives_risks)

    table = TableFile(**file).load(check_target=settle)
    y, target = table.y, settle(table.y)
    click.echo(describe(table, task=target.task, event=target.event), err=True)
    if horizon is not None:
        y = censored.outcome(y, table.time, event=target.event, horizon=horizon)
    options = {
        "task": target.task,
        "prediction_method": "predict_proba" if target.has_risks else "predict",
        "groups": table.groups,
        "strata": table.strata,
        "event": target.event if horizon is None else None,  # a censored y holds its own
        "horizon": horizon,
        "random_state": seed,
        "on_error": on_error,
        "store": store,
    }
    if source is None:
        source = presets.audited_preset(model, target.task, table.X)
    else:
        table = presets.for_users_model(table, store)
    return Call(model=source, table=table, y=y, options=options)
