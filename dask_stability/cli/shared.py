"""What the commands share: the cluster, the report's path, and printing."""

import json
import textwrap
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import click

import dask_stability as dst
from dask_stability.errors import InputError
from dask_stability.report.wording import with_error
from dask_stability.store import Manifest, open_backend

_LINE_LENGTH = 100  # as in --help


def client(address: str | None) -> AbstractContextManager[Any]:
    if address is None:
        return nullcontext()
    from distributed import Client

    return Client(address)


def manifest_of(store: str | None) -> Manifest | None:
    return Manifest.read(open_backend(store)) if store else None


def check_report_path(path: str | None, *inputs: str) -> None:
    """Find out before the run, not after it."""
    if path is not None and not Path(path).resolve().parent.is_dir():
        raise InputError(f"The folder for the report {path} does not exist.")
    if path is not None and any(Path(path).resolve() == Path(given).resolve() for given in inputs):
        raise InputError(f"The report would overwrite {path}. Choose another name.")


def write_report(result: Any, path: str | None, **options: Any) -> None:
    if path is not None:
        click.echo(f"Wrote {dst.write_report(result, path, **options)}", err=True)


def echo_rows(rows: list[list[str]]) -> None:
    """Each row is a name, a value and perhaps its standard error."""
    width = max(len(row[0]) for row in rows)
    for name, value, *error in rows:
        click.echo(f"  {name:<{width}}  {value}" + (f" ± {error[0]}" if any(error) else ""))


def plus_or_minus(figures: Any, name: str) -> str:
    """One of the figures, with its standard error."""
    return " ± ".join(with_error(figures[name], figures[f"{name}_standard_error"]))


def echo_paragraph(text: str) -> None:
    click.echo("\n" + textwrap.fill(text, _LINE_LENGTH))


def echo_table(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  " + "  ".join(map(str.ljust, row, widths)).rstrip())


def echo_json(document: dict[str, Any]) -> None:
    # An undefined figure is null, as JSON has no NaN.
    click.echo(json.dumps(json.loads(json.dumps(document), parse_constant=lambda _: None)))
