"""The table, outcome and model of a command that refits the whole model, read and checked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any

import click
import numpy as np
import pandas as pd

from dask_stability.cli import external, presets
from dask_stability.cli.shared import check_report_path
from dask_stability.cli.statuses import Endings
from dask_stability.cli.table import Cases, TableFile, class_named, describe
from dask_stability.errors import InputError
from dask_stability.reducers.instability.intervals import as_thresholds
from dask_stability.study.follow_up import Horizon, as_horizon
from dask_stability.study.tables import conventional_event


def _checked_horizon(
    horizons: Sequence[float], *, time: str | None, task: str | None, censorings: Sequence[str]
) -> Horizon | None:
    if time is None and censorings:
        raise InputError("--censored needs --time and --horizon.")
    if time is None and horizons:
        raise InputError("--horizon needs --time, the column that holds each row's follow-up.")
    if time is None:
        return None
    if not horizons:
        raise InputError("--time needs --horizon: the time by which the risk is wanted.")
    if task is not None:
        raise InputError("With --time, the outcome is a censored time. Leave --task out.")
    return as_horizon(list(horizons) if len(horizons) > 1 else horizons[0])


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
    """What `audit` and `stability_curve` are both given, and an audit's test sets by name."""

    model: Any
    table: Cases
    y: Any
    options: dict[str, Any]
    tests: dict[str, Cases]  # whose outcomes are coded as ``y`` is


def read_call(
    *,
    model: str,
    task: str | None,
    event: str | None,
    censorings: Sequence[str],
    horizon: Sequence[float],
    on_error: str,
    store: str | None,
    seed: int | None,
    report: str | None,
    threshold: float | None = None,
    test: Sequence[str] = (),
    **reading: Any,
) -> Call:
    """Check the options, read the table, and say what was read."""
    file, paths = TableFile(**reading), external.paths_by_name(test)
    check_report_path(report, file.table, *test)
    times = _checked_horizon(horizon, time=file.time, task=task, censorings=censorings)
    if model in presets.AUDITED:
        presets.check_suits_time(model, has_time=times is not None)
        source, possible_tasks, gives_risks = None, presets.AUDITED[model], True
    else:
        source = presets.users_model(model, presets.AUDITED)
        estimator, possible_tasks = presets.with_tasks(source)
        gives_risks = hasattr(estimator, "predict_proba")

    def task_and_event(y: pd.Series) -> tuple[str, Any]:
        """The task; and the class that is the event, or for a time its `Endings`."""
        if times is None:
            found = presets.settle_task(task, possible_tasks, y)
            return found, _event_class(
                y, found, event_text=event, threshold=threshold, gives_risks=gives_risks
            )
        if threshold is not None:
            as_thresholds(threshold, are_risks=True)
        return "censored", Endings.of(y, event_text=event, censorings=censorings)

    table = file.load(check_target=task_and_event)
    task, meant = task_and_event(table.y)
    outcome_of: Callable[[Cases], Any] = attrgetter("y")
    if times is None:
        click.echo(describe(table, task=task), err=True)
        label = meant
    else:
        click.echo(describe(table, task=task, event=meant.described(table.y)), err=True)
        meant.warn_of_doubtful_causes()
        codes = meant.codes(table.y, table.time)
        outcome_of = partial(meant.outcome, codes=codes, horizon=times)
        label = codes[meant.event] if meant.competing else None  # booleans need no event
    y, tests = outcome_of(table), {}
    for name, path in paths.items():
        with external.naming(path):
            cases = external.read_test(file, path, table, has_classes=task != "continuous")
            tests[name] = replace(cases, y=outcome_of(cases))
        click.echo(external.describe_test(name, cases, table, task=task), err=True)
    has_risks = task == "censored" or (task == "categorical" and gives_risks)
    options = {
        "task": task,
        "prediction_method": "predict_proba" if has_risks else "predict",
        "groups": table.groups,
        "strata": table.strata,
        "event": label,
        "horizon": times,
        "random_state": seed,
        "on_error": on_error,
        "store": store,
    }
    if source is None:
        has_gaps = any(cases.X.isna().any(axis=None) for cases in tests.values())
        source = presets.audited_preset(model, task, table.X, imputes=has_gaps)
        prepared: Callable[..., pd.DataFrame] = partial(presets.new_rows_for_preset, model)
    else:
        table, prepared = presets.for_users_model(table, store), presets.with_dtypes_of
    tests = {name: replace(cases, X=prepared(table.X, cases.X)) for name, cases in tests.items()}
    return Call(model=source, table=table, y=y, options=options, tests=tests)
