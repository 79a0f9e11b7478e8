"""The ``size`` command."""

import math
import warnings
from typing import Any

import click
import xarray as xr

import dask_stability as dst
from dask_stability.cli.shared import (
    client,
    echo_json,
    echo_paragraph,
    echo_table,
    plus_or_minus,
    write_report,
)
from dask_stability.cli.study import read_study
from dask_stability.errors import InputError, StabilityWarning
from dask_stability.metrics.table import BY_NAME
from dask_stability.reducers.sample_size.required import computed, lines_of
from dask_stability.reducers.views import study_of
from dask_stability.report.wording import number

_FIGURES = "mape", "pairwise", "score"


def size(
    *,
    scheduler: str | None,
    as_json: bool,
    sizes: str | None,
    n_pairs: int,
    mape: float | None,
    **options: Any,
) -> None:
    wanted = _parse_sizes(sizes)
    study = read_study(**options)
    if mape is not None:
        _check_target(mape, sizes=wanted, task=study.options["task"])
    with client(scheduler):
        curve = dst.stability_curve(
            study.model, study.table.X, study.y, wanted, n_pairs=n_pairs, **study.options
        )
        figures = computed(curve, *(name for name in _FIGURES if name in curve))
        with warnings.catch_warnings(action="ignore", category=StabilityWarning):  # it is printed
            needed = None if mape is None else dst.required_sample_size(curve, mape=mape)
        if as_json:
            _echo_as_json(figures, needed)
        else:
            _echo_curve(figures, needed)
        write_report(curve, options["report"], mape=mape)


def _check_target(mape: float, *, sizes: list[int] | None, task: str) -> None:
    """Find out before the run, not after it."""
    if not math.isfinite(mape):
        raise InputError(f"--mape must be a positive number, such as 0.02; got {mape}.")
    if mape >= 1 and task != "continuous":
        raise InputError(f"--mape is a share here. For {mape:g}%, pass {mape / 100:g}.")
    if sizes is not None and len(sizes) < 2:
        raise InputError("--mape needs at least 2 --sizes, as in 100,200,400.")


def _parse_sizes(text: str | None) -> list[int] | None:
    if text is None:
        return None
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise InputError(
            f"--sizes takes numbers of rows, as in 100,200,400; got {text!r}."
        ) from None


def _echo_curve(figures: xr.Dataset, needed: xr.Dataset | None) -> None:
    titles = {"mape": "MAPE"}
    if "score" in figures:
        titles["score"] = f"Held-out {BY_NAME[figures['score'].attrs['name']].label}"
    rows = [["Training rows", *titles.values()]]
    for n_rows in figures["train_size"].values:
        at = figures.sel(train_size=n_rows)
        rows.append([number(n_rows), *(plus_or_minus(at, name) for name in titles)])
    click.echo(
        f"How far the {study_of(figures).prediction_name()} moves with another sample of each size:\n"
    )
    echo_table(rows)
    answer = "Pass --mape for the rows that a target needs."
    if needed is None:
        [line] = lines_of(figures)
        answer = f"{line.caveat} {answer}".strip()
    else:
        answer = needed["message"].item()
    echo_paragraph(f"{answer} Seed: {figures.attrs['random_state']}.")


def _echo_as_json(figures: xr.Dataset, needed: xr.Dataset | None) -> None:
    document = {str(name): figures[name].values.tolist() for name in ("train_size", *figures)}
    document["random_state"] = figures.attrs["random_state"]
    if "score" in figures:
        document["score_name"] = figures["score"].attrs["name"]
    if needed is not None:
        document["required"] = {str(name): value.item() for name, value in needed.items()}
    echo_json(document)
