"""What the commands share: the cluster, the report's path, and printing."""

import json
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

import dask_stability as dst
from dask_stability.cli.advice import in_own_words
from dask_stability.errors import InputError
from dask_stability.report.sections import Page
from dask_stability.store.backends import open_backend
from dask_stability.store.manifest import Manifest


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


def echo_page(page: Page) -> None:
    """A section that is refused says why, in terms of this command's options."""
    sections = (replace(each, text=in_own_words(each.text)) for each in page.sections)
    click.echo(page.showing(*sections).text())


def echo_json(document: dict[str, Any]) -> None:
    # An undefined figure is null, as JSON has no NaN.
    click.echo(json.dumps(json.loads(json.dumps(document), parse_constant=lambda _: None)))
