"""The ``tune`` command."""

from typing import Any

import click
import pandas as pd
from sklearn.pipeline import make_pipeline

import dask_stability as dst
from dask_stability.cli import presets
from dask_stability.cli.overview import describe
from dask_stability.cli.shared import check_report_path, client, echo_json, echo_rows, write_report
from dask_stability.cli.table import TableFile
from dask_stability.report.wording import number


def tune(
    model: str,
    task: str | None,
    store: str | None,
    seed: int | None,
    scheduler: str | None,
    report: str | None,
    as_json: bool,
    grid: tuple[str, ...],
    cv: str,
    n_estimators: int | None,
    max_estimators: int,
    tol: float,
    **file: Any,
) -> None:
    check_report_path(report, file["table"])
    if is_preset := model in presets.TUNED:
        possible = presets.TUNED[model]
    else:
        estimator, possible = presets.with_tasks(presets.users_model(model, presets.TUNED))
    table = TableFile(**file).load(check_target=lambda y: presets.settle_task(task, possible, y))
    X, y, groups = table.X, table.y, table.groups
    task = presets.settle_task(task, possible, y)
    click.echo(describe(table, task=task), err=True)
    if is_preset:
        estimator = possible[task]()
        if steps := presets.preparation(model, X):  # blind to the outcome, so done once for all
            X = make_pipeline(*steps).fit_transform(X)
            X = X if table.id_name is None else pd.DataFrame(X, table.X.index)
    ensemble = presets.as_ensemble(estimator, task, n_estimators, is_preset)
    if seed is not None:
        ensemble.set_params(random_state=seed)
    search = dst.EnsembleSearchCV(
        ensemble,
        presets.parse_grid(grid, ensemble),
        cv=int(cv) if cv.isdigit() else cv,
        max_estimators=max_estimators,
        tol=tol,
        refit=False,
        store=store,
    )
    with client(scheduler):
        search.fit(X, y, groups)
    attrs = search.risk_.attrs
    if as_json:
        echo_json(
            {
                "best_params": search.best_params_,
                "risk": -search.best_score_,
                "random_state": attrs["random_state"],
            }
        )
    else:
        click.echo(
            f"Best of {search.risk_.sizes['candidate']} candidate(s), with an estimated "
            f"{attrs['loss']} of {number(-search.best_score_)}:"
        )
        echo_rows([[name, str(value)] for name, value in search.best_params_.items()])
        click.echo(f"Seed: {attrs['random_state']}.")
    write_report(search, report)
