"""The ``size`` command."""

import math
import warnings
from typing import Any

import click
import xarray as xr

import dask_stability as dst
from dask_stability.cli.call import read_call
from dask_stability.cli.shared import (
    client,
    echo_json,
    echo_page,
    write_report,
)
from dask_stability.errors import InputError, StabilityWarning
from dask_stability.reducers.sample_size.required import computed
from dask_stability.report.curve import curve_report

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
    try:
        wanted = None if sizes is None else [int(part) for part in sizes.split(",")]
    except ValueError:
        raise InputError(
            f"--sizes takes numbers of rows, as in 100,200,400; got {sizes!r}."
        ) from None
    if len(options["horizon"]) > 1:
        raise InputError("size takes one --horizon. Run it once for each.")
    call = read_call(**options)
    if mape is not None:  # find out before the run, not after it
        if not math.isfinite(mape):
            raise InputError(f"--mape must be a positive number, such as 0.02; got {mape}.")
        if mape >= 1 and call.options["task"] != "continuous":
            raise InputError(f"--mape is a share here. For {mape:g}%, pass {mape / 100:g}.")
        if wanted is not None and len(wanted) < 2:
            raise InputError("--mape needs at least 2 --sizes, as in 100,200,400.")
    with client(scheduler):
        curve = dst.stability_curve(
            call.model, call.table.X, call.y, wanted, n_pairs=n_pairs, **call.options
        )
        if as_json:
            echo_json(_figures(curve, mape))
        else:
            page = curve_report(curve, mape)
            echo_page(page.showing(page.sections[1]))
            advice = "Pass --mape for the rows that a target needs. " * (mape is None)
            click.echo(f"\n{advice}Seed: {curve.attrs['random_state']}.")
        write_report(curve, options["report"], mape=mape)


def _figures(curve: xr.Dataset, mape: float | None) -> dict[str, Any]:
    figures = computed(curve, *(name for name in _FIGURES if name in curve))
    document = {str(name): figures[name].values.tolist() for name in ("train_size", *figures)}
    document["random_state"] = figures.attrs["random_state"]
    if "score" in figures:
        document["score_name"] = figures["score"].attrs["name"]
    if mape is not None:
        with warnings.catch_warnings(action="ignore", category=StabilityWarning):  # it is printed
            needed = dst.required_sample_size(curve, mape=mape)
        document["required"] = {str(name): value.item() for name, value in needed.items()}
    return document
