"""The ``tune`` command."""

import ast
import warnings
from typing import Any

import click
import numpy as np
import pandas as pd
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.ensemble import BaggingClassifier, BaggingRegressor
from sklearn.pipeline import make_pipeline

import dask_stability as dst
from dask_stability.api.search import candidates
from dask_stability.api.search.candidates import taken_apart
from dask_stability.cli import presets
from dask_stability.cli.shared import (
    check_report_path,
    client,
    echo_json,
    echo_page,
    write_report,
)
from dask_stability.cli.table import TableFile, class_named, describe
from dask_stability.errors import InputError
from dask_stability.metrics.scorers import as_scorer
from dask_stability.report.search import ranked_rows
from dask_stability.report.sections import Page, Section
from dask_stability.report.wording import number
from dask_stability.study.disclosure import Redactor, cause_of
from dask_stability.study.resampling.bags import with_one_member
from dask_stability.study.tables import conventional_event

#: Twenty give the slope of a risk curve, but leave the order of close candidates to luck.
_N_MEMBERS = 100
_MOST_SHOWN = 30  # candidates; about a screen
#: The scorers whose value depends on which of two classes is the event.
OF_AN_EVENT = (
    "average_precision",
    "f1",
    "jaccard",
    "neg_negative_likelihood_ratio",
    "positive_likelihood_ratio",
    "precision",
    "recall",
)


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
    scoring: str | None,
    event: str | None,
    n_estimators: int | None,
    max_estimators: int,
    tol: float,
    **file: Any,
) -> None:
    check_report_path(report, file["table"])
    if scoring is not None:
        as_scorer(scoring, has_weights=False)
    if is_preset := model in presets.TUNED:
        possible = presets.TUNED[model]
    else:
        estimator, possible = presets.with_tasks(presets.users_model(model, presets.TUNED))
    table = TableFile(**file).load(check_target=lambda y: presets.settle_task(task, possible, y))
    table = table if is_preset else presets.for_users_model(table, store)
    X, y = table.X, table.y
    task = presets.settle_task(task, possible, y)
    click.echo(describe(table, task=task), err=True)
    y = _for_the_scorer(y, task, scoring, event)
    estimator = _as_ensemble(possible[task]() if is_preset else estimator, task, is_preset)
    settings = {"n_estimators": n_estimators, "random_state": seed}
    candidates.ensemble_in(estimator).set_params(
        **{name: value for name, value in settings.items() if value is not None}
    )
    param_grid = _parse_grid(grid, estimator)
    X = _prepared(model, X) if is_preset else _as_it_takes(estimator, param_grid, X, y)
    if table.id_name is not None and not isinstance(X, pd.DataFrame):
        X = pd.DataFrame(X, table.X.index)
    search = dst.EnsembleSearchCV(
        estimator,
        param_grid,
        cv=int(cv) if cv.isdigit() else cv,
        scoring=scoring,
        max_estimators=max_estimators,
        tol=tol,
        refit=False,
        store=store,
    )
    with client(scheduler):
        search.fit(X, y, table.groups)
    (_echo_as_json if as_json else _echo_ranking)(search)
    write_report(search, report)


def _for_the_scorer(y: pd.Series, task: str, scoring: str | None, event: str | None) -> pd.Series:
    """Scorers such as F1 take the class 1 for the event, so a named event is coded so."""
    classes = np.unique(y).tolist() if task == "categorical" else []
    if event is None and len(classes) == 2 and scoring in OF_AN_EVENT:
        if (usual := conventional_event(classes)) is None:
            raise InputError(
                f"--scoring {scoring} needs the event. Pass --event, one of {classes}."
            )
        y = y if usual == 1 else (y == usual).astype(int)
    elif event is not None:
        if len(classes) != 2:
            raise InputError("In tune, --event names one of two classes. Leave it out.")
        y = (y == class_named("--event", event, classes)).astype(int)
    if scoring is not None:
        dummy = DummyClassifier() if classes else DummyRegressor()
        try:
            with warnings.catch_warnings(action="ignore"):
                as_scorer(scoring, has_weights=False)(dummy.fit(y, y), y, y)
        except (ValueError, AttributeError) as error:  # the second, if it needs probabilities
            advice = "Choose one for several classes, such as roc_auc_ovr, f1_macro or neg_log_loss"
            if not classes:
                advice = "Choose one for a quantity, such as r2 or neg_mean_absolute_error"
            elif len(classes) == 2:
                advice = f"If it needs the event, pass --event, one of {classes}"
            raise InputError(
                f"--scoring {scoring} cannot score this target ({error}). {advice}."
            ) from None
    return y


def _as_ensemble(model: Any, task: str, is_preset: bool) -> Any:
    """Bag a model that is no ensemble; and say so, if it is the user's."""
    if candidates.is_ensemble(last := taken_apart(model).ensemble):
        return model.set_params(n_estimators=_N_MEMBERS) if is_preset else model
    if not is_preset:
        notice = (
            f"{type(last).__name__} is no Bagging, RandomForest or ExtraTrees ensemble, so a bag "
            "of copies of your model is tuned, and n_estimators counts those copies."
        )
        if candidates.holds_an_ensemble(model):
            notice = (
                f"Warning: {notice} Each is an ensemble itself, which is slow and seldom meant."
            )
        click.echo(notice, err=True)
    return (BaggingClassifier if task == "categorical" else BaggingRegressor)(model, _N_MEMBERS)


def _prepared(name: str, X: pd.DataFrame) -> Any:
    """The table after a preset's steps. They never see the outcome, so one fit serves all folds."""
    steps = presets.preparation(name, X)
    return make_pipeline(*steps).fit_transform(X) if steps else X


def _as_it_takes(estimator: Any, param_grid: Any, X: pd.DataFrame, y: pd.Series) -> Any:
    """The table as it is, if one member can be fitted to it; else prepared as for a preset."""
    if not presets.preparation("", X):
        return X
    prepared, causes = _prepared("", X), []
    for cell in candidates.grid_cells(param_grid):  # one may fail for reasons of its own
        for table in X, prepared:
            trial = candidates.configured(estimator, cell, table, seed=0)
            with_one_member(candidates.ensemble_in(trial))
            try:
                with warnings.catch_warnings(action="ignore"):  # the search gives them
                    candidates.fit_whole(trial, table, y, None, size=1)
            except Exception as error:
                causes.append(cause_of(error, Redactor(trial)))
                continue
            if table is prepared:
                click.echo(
                    "Your model cannot be fitted to the table as it is, so text is one-hot "
                    "encoded and missing numbers get the median.",
                    err=True,
                )
            return table
    raise InputError(
        f"The model cannot be fitted to the table as it is ({causes[0]}), nor with its text "
        f"encoded and missing numbers filled in ({causes[1]})."
    )


def _parse_grid(specs: tuple[str, ...], model: Any) -> dict[str, list[Any]] | None:
    """Read NAME=A,B. A name that the model lacks is taken to be its ensemble's, or a member's."""
    grid, known, prefix = {}, model.get_params(), taken_apart(model).prefix
    of_member = f"{prefix}estimator__"
    of_last_step = of_member + taken_apart(known.get(f"{prefix}estimator")).prefix
    for spec in specs:
        name, _, values = (text.strip() for text in spec.partition("="))
        if not values:
            raise InputError(f"--grid takes NAME=A,B; got {spec!r}.")
        spellings = (f"{each}{name}" for each in ("", prefix, of_member, of_last_step))
        name = next((spelling for spelling in spellings if spelling in known), name)
        grid[name] = [_value(text.strip()) for text in values.split(",")]
    return grid or None


def _value(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def _echo_ranking(search: Any) -> None:
    attrs, n_candidates = search.risk_.attrs, search.risk_.sizes["candidate"]
    name, value = search.scoring, search.best_score_
    if name is None:
        name, value = attrs["loss"], -value
    best = f"Best of {n_candidates} candidate(s), with an estimated {name} of {number(value)}:"
    columns, *rows = ranked_rows(search)
    more = [f"And {n_candidates - _MOST_SHOWN} more, which --json lists."]
    sections = [
        Section(best, rows=[list(setting) for setting in search.best_params_.items()]),
        Section("", "", columns, rows[:_MOST_SHOWN], notes=more * (n_candidates > _MOST_SHOWN)),
    ]
    echo_page(Page("", [], sections))
    click.echo(f"\nSeed: {attrs['random_state']}.")


def _echo_as_json(search: Any) -> None:
    results = search.cv_results_
    columns = {
        "rank": "rank_test_score",
        "status": "status",
        "score": "mean_test_score",
        "standard_error": "test_score_standard_error",
        "n_estimators_scored": "n_estimators_scored",
    }
    ranked = [
        {"params": results["params"][at]} | {k: results[v][at].item() for k, v in columns.items()}
        for at in np.argsort(results["rank_test_score"], kind="stable")
    ]
    echo_json(
        {
            "best_params": search.best_params_,
            "risk": -search.best_score_,
            "score": search.best_score_,
            "scoring": search.scoring,
            "random_state": search.risk_.attrs["random_state"],
            "candidates": ranked,
        }
    )
