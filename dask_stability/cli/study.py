"""A table and a model, read and checked for the commands that refit the whole model."""

from dataclasses import dataclass
from typing import Any

import click
import numpy as np
import pandas as pd

from dask_stability.cli import censored, presets
from dask_stability.cli.overview import describe
from dask_stability.cli.shared import (
    check_report_path,
)
from dask_stability.cli.table import Table, TableFile
from dask_stability.errors import InputError
from dask_stability.inputs.labels import as_class, conventional_event
from dask_stability.reducers.intervals import as_thresholds


def class_named(option: str, text: str | None, classes: list[Any]) -> Any:
    """The class that was typed, even in lower case, or as 1 for 1.0."""
    if text is None:
        return None
    by_text = {f"{label:g}": label for label in classes if isinstance(label, float)}
    by_text |= {str(label).lower(): label for label in classes}
    by_text |= {str(label): label for label in classes}
    return as_class(option, by_text.get(text.strip(), text), classes)


def _check_threshold(threshold: float, classes: list[Any], event: Any, has_risks: bool) -> None:
    """Find out before the run, not after it."""
    if classes and not has_risks:
        raise InputError("--threshold needs a model that gives probabilities.")
    as_thresholds(threshold, are_risks=has_risks)
    is_mirrored = len(classes) == 2 and threshold == 0.5
    if classes and event is None and conventional_event(classes) is None and not is_mirrored:
        raise InputError(f"--threshold needs the event. Pass --event, one of {classes[:20]}.")


@dataclass(frozen=True, kw_only=True)
class Study:
    """What `bootstrap_predictions` and `stability_curve` are both given."""

    model: Any
    table: Table
    y: Any
    options: dict[str, Any]


def read_study(
    *,
    model: str,
    task: str | None,
    event: str | None,
    horizon: float | None,
    on_error: str,
    store: str | None,
    seed: int | None,
    report: str | None,
    threshold: float | None = None,
    **file: Any,
) -> Study:
    """Check the options, read the table, and say what was read."""
    check_report_path(report, file["table"])
    censored.check_options(file["time"], horizon, task)
    if model in presets.AUDITED:
        presets.check_suits_time(model, has_time=horizon is not None)
    source = None if model in presets.AUDITED else presets.users_model(model, presets.AUDITED)
    estimator, possible = (
        (None, presets.AUDITED[model]) if source is None else presets.with_tasks(source)
    )

    def settle(y: pd.Series) -> tuple[str, bool, Any]:
        """The task, whether there are risks, and the event."""
        if horizon is not None:
            if threshold is not None:
                as_thresholds(threshold, are_risks=True)
            named = class_named("--event", event, censored.statuses(y))
            return "censored", True, censored.settle_event(y, named)
        found = presets.settle_task(task, possible, y)
        is_able = source is None or hasattr(estimator, "predict_proba")
        has_risks = found == "categorical" and is_able
        classes = np.unique(y).tolist() if found == "categorical" else []
        if event is not None and not classes:
            raise InputError("--event names a class, but the target is a quantity. Leave it out.")
        label = class_named("--event", event, classes)
        if threshold is not None:
            _check_threshold(threshold, classes, label, has_risks)
        return found, has_risks, label

    table = TableFile(**file).load(check_target=settle)
    y = table.y
    task, has_risks, event = settle(y)
    click.echo(describe(table, task=task, event=event), err=True)
    if horizon is not None:
        y, event = censored.outcome(y, table.time, event=event, horizon=horizon), None
    options = {
        "task": task,
        "prediction_method": "predict_proba" if has_risks else "predict",
        "groups": table.groups,
        "strata": table.strata,
        "event": event,
        "horizon": horizon,
        "random_state": seed,
        "on_error": on_error,
        "store": store,
    }
    if source is None:
        source = presets.audited_preset(model, task, table.X)
    return Study(model=source, table=table, y=y, options=options)
