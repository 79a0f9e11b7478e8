"""The ``audit`` and ``demo`` commands."""

from functools import partial
from typing import Any

import click
import dask
import numpy as np
import pandas as pd
import xarray as xr
from sklearn.datasets import load_breast_cancer

import dask_stability as dst
from dask_stability.api.bootstrap import figures_of
from dask_stability.cli import inside, presets
from dask_stability.cli.shared import (
    client,
    echo_json,
    echo_paragraph,
    echo_rows,
    echo_table,
    plus_or_minus,
    write_report,
)
from dask_stability.cli.study import read_study
from dask_stability.cli.table import printable
from dask_stability.report.wording import figure_rows, finding, mape_note, number, with_error


def _echo_audit(result: xr.Dataset) -> None:
    summary = dst.summarize(result).compute()
    click.echo(finding(result, summary) + "\n")
    echo_rows(figure_rows(result, summary))
    echo_paragraph(f"{mape_note(result, summary)} Seed: {result.attrs['random_state']}.")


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
        figures = (plus_or_minus(one, name) for name in shown)
        rows.append([printable(one["group"]), number(one["n_points"]), *figures])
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
    *,
    scheduler: str | None,
    as_json: bool,
    n_bootstrap: int,
    record: bool | None,
    resampling: str,
    out_of_bag: bool | str,
    **options: Any,
) -> None:
    study = read_study(**options)
    table, threshold, horizon = study.table, options["threshold"], options["horizon"]
    run = partial(
        dst.bootstrap_predictions,
        study.model,
        table.X,
        study.y,
        n_bootstrap=n_bootstrap,
        resampling=resampling,
        out_of_bag=out_of_bag,
        **study.options,
    )
    with client(scheduler):
        result = inside.run_recording(run, options["model"], options["store"], is_wanted=record)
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
            inside.echo_recorded(result)
        write_report(result, options["report"], threshold=threshold, by=table.by)
