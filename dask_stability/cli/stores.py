"""The commands that read a store: ``status`` and ``report``."""

from pathlib import Path

import click
from dask.utils import format_bytes

import dask_stability as dst
from dask_stability.api.results.stored import store_status
from dask_stability.cli.shared import check_report_path, write_report
from dask_stability.cli.table import class_named
from dask_stability.report.sections import Section
from dask_stability.report.wording import number

_MOST_FAILURES, _MOST_DAMAGED = 5, 20  # that are listed, so that the status fits on one screen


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
        *(["", text] for text in found.failures[:_MOST_FAILURES]),
    ]
    if found.damage is not None:
        rows += [
            ["Integrity", "damaged" if found.damage else "every checksum holds"],
            *(["", key] for key in found.damage[:_MOST_DAMAGED]),
        ]
    click.echo(Section("", rows=rows).as_text())
    if found.damage:
        raise click.ClickException(
            "The store is damaged. Repeat the command that made it, to recompute those parts."
        )


def report(
    store: str,
    output: str | None,
    partial: bool,
    class_label: str | None,
    threshold: float | None,
    mape: float | None,
    out_of_bag: bool | str,
) -> None:
    output = output or f"{Path(store).resolve().stem}.html"
    check_report_path(output)
    result = dst.open_predictions(store, partial, out_of_bag=out_of_bag)
    classes = result["classes"].values.tolist() if "classes" in result.coords else []
    label = class_named("--class-label", class_label, classes)
    write_report(result, output, class_label=label, threshold=threshold, mape=mape)
