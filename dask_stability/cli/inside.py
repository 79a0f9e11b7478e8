"""What the presets record of each refit, and the few lines that are printed about it."""

from collections.abc import Callable
from math import isnan

import click
import xarray as xr

import dask_stability as dst
from dask_stability.cli.shared import echo_rows, echo_table, manifest_of
from dask_stability.cli.table import printable
from dask_stability.errors import InputError, RecordError
from dask_stability.reducers.structure import most_notable
from dask_stability.report.withheld import column_names
from dask_stability.report.wording import number

#: Histogram boosting has nothing to show, and nothing is known of the user's own model.
RECORDED = {
    "logistic": ["coefficients"],
    "cox": ["coefficients"],
    "ridge": ["coefficients"],
    "lasso": ["best_params", "coefficients"],
    "tree": ["importances", "splits"],
    "forest": ["importances"],
}
_MOST_SHOWN = 10  # predictors; the report has more


def run_recording(
    run: Callable[..., xr.Dataset], model: str, store: str | None, *, is_wanted: bool | None
) -> xr.Dataset:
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


def echo_recorded(result: xr.Dataset) -> None:
    """Only a lasso's selection and a tree's splits are printed. The rest is left to the report."""
    if "split_feature" in result:
        figures = dst.tree_stability(result).compute()
        click.echo("\nHow far the refits agree on their splits:")
        titles = {name: str(name).replace("_", " ").capitalize() for name in figures}
        echo_rows([[title, number(figures[name])] for name, title in titles.items()])
    elif "best_params" in result:
        _echo_selection(result)


def _echo_selection(result: xr.Dataset) -> None:
    stability = dst.feature_stability(result).compute()
    names = column_names(result, stability["feature"].values)
    ordered = most_notable(stability.assign_coords(feature=names), by_selection=True)
    n_selected, index = float(stability["mean_selected"]), float(stability["stability_index"])
    shown_index = "undefined" if isnan(index) else f"{index:z.2f}"
    click.echo(
        f"\nA refit selects {n_selected:,.1f} of {len(names):,} column(s) on average; the "
        f"stability index is {shown_index}."
    )
    shown = ordered.isel(feature=slice(_MOST_SHOWN)).to_dataframe()
    rows = [
        [printable(row.Index), f"{row.selection_frequency:.1%}", number(row.original)]
        for row in shown.itertuples()
    ]
    echo_table(
        [["Predictor", "Selected", "Coefficient per standard deviation, from all rows"], *rows]
    )
