"""What each command does, through the library's own entry points."""

import textwrap
from pathlib import Path
from typing import Any

import click
import dask
import numpy as np
import pandas as pd
import xarray as xr
from dask.utils import format_bytes
from sklearn.datasets import load_breast_cancer

import dask_stability as dst
from dask_stability.audit.api import figures_of
from dask_stability.cli import censored, presets
from dask_stability.cli.overview import describe
from dask_stability.cli.shared import (
    check_report_path,
    client,
    echo_json,
    echo_rows,
    echo_table,
    write_report,
)
from dask_stability.cli.table import TableFile, printable
from dask_stability.errors import InputError
from dask_stability.inputs.labels import as_class, conventional_event
from dask_stability.reducers.intervals import as_thresholds
from dask_stability.report.wording import figure_rows, finding, mape_note, number, with_error
from dask_stability.results.stored import store_status


def _echo_audit(result: xr.Dataset) -> None:
    summary = dst.summarize(result).compute()
    click.echo(finding(result, summary) + "\n")
    echo_rows(figure_rows(result, summary))
    note = f"{mape_note(result, summary)} Seed: {result.attrs['random_state']}."
    click.echo("\n" + textwrap.fill(note, 100))


def _class_named(option: str, text: str | None, classes: list[Any]) -> Any:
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


def _crossings(result: xr.Dataset, threshold: float) -> dict[str, Any]:
    found = dst.classification_instability(result, threshold).compute()
    names_class = "classes" in found.coords and "horizon" not in found.coords
    return {
        "threshold": threshold,
        "classification_instability": found["mean"].item(),
        "classification_instability_standard_error": found["standard_error"].item(),
    } | ({"event": found["classes"].item()} if names_class else {})


def _echo_crossings(figures: dict[str, Any], horizon: float | None) -> None:
    name = "classification_instability"
    share, error = with_error(100 * figures[name], 100 * figures[f"{name}_standard_error"])
    of_what = f" for the risk of {figures['event']}" if "event" in figures else ""
    if horizon is not None:
        of_what = f" for the risk by {horizon:g}"
    click.echo(
        f"\nAt a threshold of {figures['threshold']:g}{of_what}, a refit reverses the decision "
        f"for {share}% of cases (standard error {error})."
    )


def _subgroups(result: xr.Dataset, by: pd.DataFrame, threshold: float | None) -> list[Any]:
    """Each subgroup's label and figures."""
    found = dst.summarize(result, by)
    if threshold is not None:
        name = "classification_instability"
        crossings = dst.classification_instability(result, threshold, by=by)
        found[name] = crossings["mean"].variable
        found[f"{name}_standard_error"] = crossings["standard_error"].variable
    figures = [name for name in found if "group" in found[name].dims]
    table = found[figures].reset_coords(drop=True).compute().to_dataframe()
    return list(table.reset_index().to_dict("records"))


def _echo_subgroups(subgroups: list[dict[str, Any]], title: str) -> None:
    titles = {"mape": "MAPE", "classification_instability": "Share of decisions reversed"}
    shown = [name for name in titles if name in subgroups[0]]
    rows = [[title, "Rows", *(titles[name] for name in shown)]]
    for one in subgroups:
        figures = (with_error(one[name], one[f"{name}_standard_error"]) for name in shown)
        rows.append([printable(one["group"]), number(one["n_points"]), *map(" ± ".join, figures)])
    click.echo()
    echo_table(rows)


def demo() -> None:
    data = load_breast_cancer(as_frame=True)
    y = np.asarray(data.target_names)[data.target]
    click.echo(
        f"Auditing a logistic regression on the Wisconsin breast cancer data ({len(y)} patients).\n"
    )
    model = presets.audited_preset("logistic", "categorical", data.data)
    # Left to choose, Dask imports distributed to look for a Client, which outlasts these refits.
    with dask.config.set(scheduler=dask.get):
        result = dst.bootstrap_predictions(
            model,
            data.data,
            y,
            random_state=0,
            prediction_method="predict_proba",
            event="malignant",
            store="demo.zarr",
        )
        _echo_audit(result)
        dst.write_report(result, "demo.html")
    click.echo(
        "Wrote demo.zarr (every refit's predictions) and demo.html (the report) in this folder."
    )


def audit(
    model: str,
    task: str | None,
    store: str | None,
    seed: int | None,
    scheduler: str | None,
    report: str | None,
    as_json: bool,
    n_bootstrap: int,
    event: str | None,
    threshold: float | None,
    horizon: float | None,
    on_error: str,
    **file: Any,
) -> None:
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
            named = _class_named("--event", event, censored.statuses(y))
            return "censored", True, censored.settle_event(y, named)
        found = presets.settle_task(task, possible, y)
        is_able = source is None or hasattr(estimator, "predict_proba")
        has_risks = found == "categorical" and is_able
        classes = np.unique(y).tolist() if found == "categorical" else []
        if event is not None and not classes:
            raise InputError("--event names a class, but the target is a quantity. Leave it out.")
        label = _class_named("--event", event, classes)
        if threshold is not None:
            _check_threshold(threshold, classes, label, has_risks)
        return found, has_risks, label

    table = TableFile(**file).load(check_target=settle)
    X, y, groups = table.X, table.y, table.groups
    task, has_risks, event = settle(y)
    click.echo(describe(table, task=task, event=event), err=True)
    if horizon is not None:
        y, event = censored.outcome(y, table.time, event=event, horizon=horizon), None
    if source is None:
        source = presets.audited_preset(model, task, X)
    with client(scheduler):
        result = dst.bootstrap_predictions(
            *(source, X, y, None, task, n_bootstrap, seed),
            prediction_method="predict_proba" if has_risks else "predict",
            groups=groups,
            strata=table.strata,
            event=event,
            horizon=horizon,
            on_error=on_error,
            store=store,
        )
        crossings = {} if threshold is None else _crossings(result, threshold)
        subgroups = [] if table.by is None else _subgroups(result, table.by, threshold)
        if as_json:
            more = {"horizon": horizon, "subgroups": subgroups}
            echo_json(figures_of(result) | crossings | {k: v for k, v in more.items() if v})
        else:
            _echo_audit(result)
            if crossings:
                _echo_crossings(crossings, horizon)
            if table.by is not None:
                _echo_subgroups(subgroups, " by ".join(table.by))
        write_report(result, report, threshold=threshold, by=table.by)


def status(store: str, verify: bool) -> None:
    found = store_status(store, verify)
    state = "finished" if found.n_finished == found.n_wanted else "unfinished"
    rows = [
        ["Kind", found.kind],
        ["Model", found.model],
        ["Candidates", number(found.n_candidates)],
        ["Refits", f"{found.n_finished:,} of {found.n_wanted:,} ({state})"],
        ["Size", format_bytes(found.n_bytes)],
        ["Failures", number(len(found.failures))],
        *(["", text] for text in found.failures[:5]),
    ]
    if found.damage is not None:
        rows += [
            ["Integrity", "damaged" if found.damage else "every checksum holds"],
            *(["", key] for key in found.damage[:20]),
        ]
    # A store may be a stranger's, so its text must not drive the terminal.
    echo_rows([[name, printable(text)] for name, text in rows])
    if found.damage:
        raise click.ClickException(
            "The store is damaged. Repeat the command that made it, to recompute those parts."
        )


def report(
    store: str, output: str | None, partial: bool, class_label: str | None, threshold: float | None
) -> None:
    output = output or f"{Path(store).resolve().stem}.html"
    check_report_path(output)
    result = dst.open_predictions(store, partial)
    classes = result["classes"].values.tolist() if "classes" in result.coords else []
    label = _class_named("--class-label", class_label, classes)
    write_report(result, output, class_label=label, threshold=threshold)
