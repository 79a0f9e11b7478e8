"""The ``audit`` and ``demo`` commands."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click
import dask
import numpy as np
import pandas as pd
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import TimeSeriesSplit

import dask_stability as dst
from dask_stability.api.bootstrap import unusual_facts
from dask_stability.cli import presets
from dask_stability.cli.call import Call, read_call
from dask_stability.cli.shared import client, echo_json, echo_page, manifest_of, write_report
from dask_stability.cli.table import Cases
from dask_stability.errors import InputError, RecordError, check_count, printable, warn
from dask_stability.reducers.instability.summary import run_counts
from dask_stability.reducers.validation.sites import NEW_SITE, POOLED
from dask_stability.reducers.views import event_of, study_of
from dask_stability.report.audit import audit_printout, audit_report
from dask_stability.report.data import is_all_frozen
from dask_stability.report.sections import Page
from dask_stability.study.study import INTERNAL, SITES, TEST

#: Histogram boosting has nothing to show, and nothing is known of the user's own model.
RECORDED = {
    "logistic": ["coefficients"],
    "cox": ["coefficients"],
    "ridge": ["coefficients"],
    "lasso": ["best_params", "coefficients"],
    "tree": ["importances", "splits"],
    "forest": ["importances"],
}
_N_WINDOWS = 5  # of --cv time, as in scikit-learn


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
    cv: str,
    **options: Any,
) -> None:
    splits = _parse_cv(cv)
    call = read_call(**options)
    table, threshold = call.table, options["threshold"]
    chosen: dict[str, Any] = call.options | {
        "n_refits": n_refits,
        "resampling": resampling,
        "out_of_bag": out_of_bag,
        "cv": splits,
        "sites": table.sites,
        "test": {name: _as_test_set(cases) for name, cases in call.tests.items()} or None,
    }
    run = partial(dst.audit, call.model, table.X, call.y, **chosen)
    with client(scheduler):
        found = _run_recording(run, options["model"], options["store"], is_wanted=record)
        if as_json:
            echo_json(_document(found, call, threshold))
        else:
            echo_page(_printout(found, call, threshold))
            click.echo(f"\nSeed: {found.dataset.attrs['random_state']}.")
        write_report(found, options["report"], threshold=threshold, by=table.by)


def _parse_cv(text: str) -> Any:
    if text in ("auto", "none"):
        return None if text == "none" else text
    if text.isdecimal():
        return int(text)
    if found := re.fullmatch(r"time(?::(\d+))?", text):
        return TimeSeriesSplit(check_count("N in --cv time:N", int(found[1] or _N_WINDOWS), 2))
    raise InputError(f"--cv takes auto, none, a number of folds, time or time:N; got {text!r}.")


def _as_test_set(cases: Cases) -> tuple[Any, ...]:
    """Within one cluster, such as one new hospital, the rows are what varies."""
    has_clusters = cases.groups is not None and cases.groups.nunique() > 1
    return cases.X, cases.y, cases.groups if has_clusters else None


def _printout(found: dst.Audit, call: Call, threshold: float | None) -> Page:
    """The library's sections, and then the subgroups of each test set."""
    page = audit_printout(found.dataset, threshold=threshold, by=call.table.by)
    subgroups = [
        replace(section, title=f"{section.title}, in the test set" + f" {name}" * (name != TEST))
        for name, cases in call.tests.items()
        if cases.by is not None
        for section in audit_printout(
            found.at(name).dataset, threshold=threshold, by=cases.by
        ).sections
        if section.title.startswith("Subgroups")
    ]
    return page.showing(*page.sections, *subgroups)


def _document(found: dst.Audit, call: Call, threshold: float | None) -> dict[str, Any]:
    """What ``--json`` prints. Horizons are scored together, so that they share one correction."""
    dataset = found.dataset
    wanted = [INTERNAL] * (not is_all_frozen(dataset)) + [SITES] * (call.table.sites is not None)
    scores = _scores(found, [*wanted, *call.tests])
    if "horizon" not in dataset.dims:
        return _figures(found, scores, call, threshold)

    def at_horizon(time: float) -> dict[str, Any]:
        own = {on: table.xs(time) for on, table in scores.items()}
        return _figures(dst.Audit(dataset.sel(horizon=time)), own, call, threshold)

    return {"horizons": [at_horizon(time) for time in dataset["horizon"].values]}


def _scores(found: dst.Audit, wanted: list[str]) -> dict[str, pd.DataFrame]:
    """By where they are taken. If some are refused, the other figures stand."""
    scores = {}
    for on in wanted:
        try:
            scores[on] = found.scores(on=on)
        except InputError as refusal:
            where = {INTERNAL: "", SITES: " by site"}.get(on, f" for the test set {on!r}")
            warn(f"No scores are given{where}. {refusal}")
    return scores


def _figures(
    found: dst.Audit, scores: dict[str, pd.DataFrame], call: Call, threshold: float | None
) -> dict[str, Any]:
    """At one horizon, if there are any."""
    dataset, outcome = found.dataset, study_of(found.dataset).outcome

    def at_points(there: dst.Audit, on: str, cases: Cases) -> dict[str, Any]:
        own = {} if is_all_frozen(dataset) else _instability(there, threshold, cases.by)
        return own | ({"scores": scores[on].to_dict("index")} if on in scores else {})

    figures = at_points(found, INTERNAL, call.table)
    if not is_all_frozen(dataset):
        figures |= run_counts(dataset) | unusual_facts(dataset)
    if INTERNAL in scores:
        figures["correction"] = scores[INTERNAL].attrs["method"]
    if threshold is not None:
        figures["threshold"] = threshold
        if outcome.has_risks and not outcome.is_censored:
            figures["event"] = event_of(dataset).label
    if outcome.is_censored:
        figures["horizon"] = dataset["horizon"].item()
    if tests := call.tests:
        figures["tests"] = {name: at_points(found.at(name), name, tests[name]) for name in tests}
    if SITES in scores:
        figures["sites"] = _by_site(scores[SITES])
    return figures


def _instability(
    found: dst.Audit, threshold: float | None, by: pd.DataFrame | None
) -> dict[str, Any]:
    def rows(by: pd.DataFrame | None) -> pd.DataFrame:
        table = found.summary(by)
        if threshold is not None:
            reversals = dst.classification_instability(found, threshold, by=by).compute()
            table["classification_instability"] = reversals["mean"].values
            table["classification_instability_standard_error"] = reversals["standard_error"].values
        return table

    figures: dict[Any, Any] = rows(None).to_dict("records")[0]
    if by is not None:
        figures["subgroups"] = rows(by).reset_index().to_dict("records")
    return figures


def _by_site(scores: pd.DataFrame) -> dict[str, Any]:
    own = {site: scores.xs(site).to_dict("index") for site in scores.index.unique("site").tolist()}
    pooled, at_new_site = own.pop(POOLED), own.pop(NEW_SITE)
    each = [{"site": site, "scores": found} for site, found in own.items()]
    return {"each": each, "pooled": pooled, "new_site": at_new_site}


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
