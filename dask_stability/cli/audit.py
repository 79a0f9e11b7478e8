"""The ``audit`` and ``demo`` commands."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
import dask
import numpy as np
import pandas as pd
from sklearn.datasets import load_breast_cancer

import dask_stability as dst
from dask_stability.api.bootstrap import unusual_facts
from dask_stability.cli import presets
from dask_stability.cli.call import read_call
from dask_stability.cli.shared import client, echo_json, echo_page, manifest_of, write_report
from dask_stability.errors import InputError, RecordError, printable, warn
from dask_stability.reducers.instability.summary import run_counts
from dask_stability.reducers.views import event_of, study_of
from dask_stability.report.audit import audit_printout, audit_report

#: Histogram boosting has nothing to show, and nothing is known of the user's own model.
RECORDED = {
    "logistic": ["coefficients"],
    "cox": ["coefficients"],
    "ridge": ["coefficients"],
    "lasso": ["best_params", "coefficients"],
    "tree": ["importances", "splits"],
    "forest": ["importances"],
}


def demo() -> None:
    data = load_breast_cancer(as_frame=True)
    y = np.asarray(data.target_names)[data.target]
    click.echo(
        f"Auditing a logistic regression on the Wisconsin breast cancer data ({len(y)} patients).\n"
    )
    model = presets.audited_preset("logistic", "categorical", data.data)
    # Left to choose, Dask imports distributed to look for a Client, which outlasts these refits.
    with dask.config.set(scheduler=dask.get):
        found = dst.audit(model, data.data, y, event="malignant", random_state=0, store="demo.zarr")
        page = audit_report(found.dataset, class_label=None, threshold=None, by=None)
        Path("demo.html").write_text(page.html(is_document=True), encoding="utf-8")
    echo_page(page.showing(*page.sections[1:3]))
    click.echo(
        "\nWrote demo.zarr (every refit's predictions) and demo.html (the report) in this folder."
    )


def audit(
    *,
    scheduler: str | None,
    as_json: bool,
    n_refits: int,
    record: bool | None,
    resampling: str,
    out_of_bag: bool | str,
    **options: Any,
) -> None:
    call = read_call(**options)
    by, threshold = call.table.by, options["threshold"]
    chosen: dict[str, Any] = {
        "n_refits": n_refits,
        "resampling": resampling,
        "out_of_bag": out_of_bag,
    }
    run = partial(dst.audit, call.model, call.table.X, call.y, **chosen, **call.options)
    with client(scheduler):
        found = _run_recording(run, options["model"], options["store"], is_wanted=record)
        if as_json:
            echo_json(_figures(found, threshold, by))
        else:
            echo_page(audit_printout(found.dataset, threshold=threshold, by=by))
            click.echo(f"\nSeed: {found.dataset.attrs['random_state']}.")
        write_report(found, options["report"], threshold=threshold, by=by)


def _figures(found: dst.Audit, threshold: float | None, by: pd.DataFrame | None) -> dict[str, Any]:
    study = study_of(found.dataset)

    def rows(by: pd.DataFrame | None) -> pd.DataFrame:
        table = found.summary(by)
        if threshold is not None:
            reversals = dst.classification_instability(found, threshold, by=by).compute()
            table["classification_instability"] = reversals["mean"].values
            table["classification_instability_standard_error"] = reversals["standard_error"].values
        return table

    figures: dict[Any, Any] = rows(None).to_dict("records")[0]
    figures |= run_counts(found.dataset) | unusual_facts(found.dataset)
    if threshold is not None:
        figures["threshold"] = threshold
        if study.outcome.has_risks and not study.outcome.is_censored:
            figures["event"] = event_of(found.dataset).label
    if study.outcome.is_censored:
        figures["horizon"] = study.horizon
    if by is not None:
        figures["subgroups"] = rows(by).reset_index().to_dict("records")
    try:
        scores = found.scores()
    except InputError as refusal:  # the other figures stand
        warn(f"No scores are given. {refusal}")
        return figures
    return figures | {"scores": scores.to_dict("index"), "correction": scores.attrs["method"]}


def _run_recording(
    run: Callable[..., dst.Audit], model: str, store: str | None, *, is_wanted: bool | None
) -> dst.Audit:
    """Call ``run(record=...)``. Columns that cannot be named apart do not stop an audit."""
    kinds = _to_record(model, store, is_wanted=is_wanted)
    try:
        return run(record=kinds)
    except RecordError as error:
        if manifest_of(store):  # the run has begun with a recording, and cannot go on without
            raise InputError(f"{error} Or pass --no-record, with a new store.") from None
        click.echo(f"Nothing is recorded of the refits: {printable(str(error))}", err=True)
    return run(record=None)


def _to_record(model: str, store: str | None, *, is_wanted: bool | None) -> list[str]:
    """A stored run goes on as it began. ``is_wanted`` is None if the user did not say."""
    if stored := manifest_of(store):
        is_recorded = "recorded" in stored.attrs
        if is_recorded and is_wanted is False:
            raise InputError(
                f"{store} holds recorded values already. Leave out --no-record, or use a new store."
            )
        if is_wanted and not is_recorded:
            click.echo(f"{store} began with nothing recorded, and goes on so.", err=True)
    else:
        # From stored coefficients and predictions, least squares gives back every row's predictors.
        is_recorded = store is None if is_wanted is None else is_wanted
    return RECORDED.get(model, []) if is_recorded else []
