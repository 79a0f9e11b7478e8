"""The front door: run or open an audit, and ask it for tables, plots and a report."""

import os
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

import dask_stability
from dask_stability.api.refits import AuditRequest
from dask_stability.api.results.stored import open_predictions
from dask_stability.docstrings import documented
from dask_stability.errors import InputError, check_option
from dask_stability.metrics.rows import EventSource
from dask_stability.metrics.table import given_by, reported_names
from dask_stability.reducers.instability.intervals import case_figures
from dask_stability.reducers.instability.summary import FIGURES, in_terms_of_risk, instability
from dask_stability.reducers.structure import feature_stability
from dask_stability.reducers.validation.held_out import DIFFERENCES
from dask_stability.reducers.validation.performance import validation_of_scores
from dask_stability.reducers.validation.sites import by_site
from dask_stability.reducers.views import (
    HoldsDataset,
    as_dataset,
    at_test,
    event_of,
    refitted,
    study_of,
)
from dask_stability.study.outcomes import Margins
from dask_stability.study.study import INTERNAL, SITES, TEST

#: The dimensions that a table's rows may run along, outermost first, and their names there.
_LEVELS = {"candidate": "model", "horizon": "horizon", "output": "output", "group": "group"}
_LEVELS |= {
    "site": "site",
    "score": "score",
    "point": "case",
    "classes": "class",
    "feature": "feature",
}
_OF_A_CASE = "prediction", "lower", "upper", "mape"
_OF_A_FEATURE = "original", "lower", "upper", "selection_frequency", "sign_agreement"


@documented
def audit(
    model: Any,
    X: Any,
    y: Any,
    *,
    groups: Any = None,
    strata: Any = None,
    sites: Any = None,
    sample_weight: Any = None,
    event: Any = None,
    horizon: Any = None,
    test: Any = None,
    cv: Any = "auto",
    resampling: str = "auto",
    n_refits: int = 200,
    record: Any = None,
    random_state: Any = None,
    store: Any = None,
    prediction_method: str | Callable[[Any, Any], Any] = "auto",
    task: str | None = None,
    X_eval: Any = None,
    y_eval: Any = None,
    param_grid: Any = None,
    out_of_bag: bool | str = "auto",
    resamples: Any = None,
    inner_cv: str = "grouped",
    precision: float | None = None,
    on_error: str = "raise",
    engine: str = "auto",
) -> "Audit":
    """Find how far a model's predictions move with its training sample, and how well it scores.

    The model is fitted to all rows, and refitted to resamples of them, on the active Dask client or
    else on this machine's cores. A classifier that gives risks is audited by them. With a
    ``store``, the same call resumes the run.

    $parameters

    Returns
    -------
    Audit
        Show or print it for the answer; its methods give tables, plots and a report.

    $references Riley and Collins, 2023

    Examples
    --------
    $diabetes
    >>> dst.audit(Ridge(0.1), X, y, random_state=0).summary()["mape"].round(1).item()
    5.6
    """
    return Audit(AuditRequest.of(**locals()).run())


@documented
def open_audit(
    store: Any,
    *,
    partial: bool = False,
    candidates: Sequence[int] | None = None,
    out_of_bag: bool | str = "auto",
) -> "Audit":
    """Open a stored audit. It needs neither the model nor the data, and runs no stored code.

    $parameters
    store : path, URL or Zarr store
        What was passed as ``store`` when the run was made.

    Returns
    -------
    Audit
        With the refits that the calls so far have finished.

    Examples
    --------
    $diabetes
    >>> from zarr.storage import MemoryStore
    >>> _ = dst.audit(Ridge(), X, y, n_refits=10, store=(store := MemoryStore()))
    >>> dst.open_audit(store).cases().shape
    (442, 4)
    """
    return Audit(open_predictions(store, partial, candidates=candidates, out_of_bag=out_of_bag))


@documented
class Audit(HoldsDataset):
    """The refits of an audit, and what they show.

    `audit` and `open_audit` return one. Shown or printed, it gives the answer. Each method computes
    a pandas table, with a level of the index for the models, horizons and outputs if several.

    Parameters
    ----------
    dataset : xarray.Dataset
        From `bootstrap_predictions`, or a selection of another audit's ``dataset``.

    Examples
    --------
    $diabetes
    >>> whole = dst.audit(Ridge(0.1), X, y, n_refits=20)
    >>> dst.Audit(whole.dataset.isel(point=slice(100))).cases().shape
    (100, 4)
    """

    def __init__(self, dataset: xr.Dataset) -> None:
        kind = dataset.attrs.get("kind") if isinstance(dataset, xr.Dataset) else None
        if kind != "audit":
            got = f"a {kind}, which open_predictions reads" if kind else type(dataset).__name__
            raise InputError(f"This needs the Dataset or the store of an audit; got {got}.")
        if not {"refit", "point"} <= set(dataset.dims):
            raise InputError("An audit needs refits and points. Select them with slices or lists.")
        self._dataset = as_dataset(dataset)

    @property
    def dataset(self) -> xr.Dataset:
        """Every refit's predictions, lazily. Functions that take this take the audit itself too."""
        return self._dataset

    def at(self, test: str = TEST) -> "Audit":
        """Turn to one of the test sets, for its instability, cases, plots and subgroups.

        Parameters
        ----------
        test : str, optional
            The set's name, if ``test`` was a dict.

        Returns
        -------
        Audit
            The same fits, with that set's rows as the points.
        """
        tests = study_of(self.dataset).tests
        return Audit(at_test(self.dataset, tests[0] if test == TEST and len(tests) == 1 else test))

    @documented
    def summary(self, by: Any = None) -> pd.DataFrame:
        """Tabulate how far the predictions move, as the report does.

        $parameters

        Returns
        -------
        pandas.DataFrame
            A row for each model or subgroup, with ``mape``, ``mape_standard_error`` and the other
            figures of `summarize`. With two classes, the squared figures are those of the risk:
            half of what `summarize` gives, as it sums them over both classes.
        """
        audit = refitted(self.dataset)
        figures = in_terms_of_risk(audit, instability(audit, FIGURES, by).compute())
        first = "mape", "mape_standard_error", "pairwise_mean", "pairwise_standard_error"
        return self._table(figures, list(dict.fromkeys([*first, *figures])))

    @documented
    def scores(
        self,
        scores: Any = None,
        on: str = INTERNAL,
        *,
        by: Any = None,
        method: str = "auto",
        level: float = 0.95,
        class_label: Any = None,
        reference: Any = None,
    ) -> pd.DataFrame:
        """Tabulate the scores to expect on new data, with their confidence intervals.

        $parameters
        scores : str, callable, list or dict, optional
            As in `corrected_performance`. By default, those that the report gives.
        on : str, default "internal"
            ``"internal"`` gives those of new cases like the audit's own points. ``"test"`` gives
            those of every test set, and a set's name those of that one. ``"sites"`` gives each
            left-out site's, then ``"pooled"`` and ``"new site"``, as `site_performance` does.

        Returns
        -------
        pandas.DataFrame
            A row for each score: the corrected ``estimate``, its interval from ``lower`` to
            ``upper``, and the ``apparent`` score on the training rows. Several models also get
            their ``difference`` from the reference, with its interval. ``attrs["method"]`` names
            the method. If no event is known, ``class`` says which of two was taken.
        """
        audit, tests = self.dataset, study_of(self.dataset).tests
        chosen = {"scores": scores, "class_label": class_label, "reference": reference}
        options: dict[str, Any] = chosen | {"level": level, "by_default": reported_names}
        check_option("on", on, dict.fromkeys([INTERNAL, TEST, SITES, *tests]))
        if on == TEST and len(tests) > 1:
            if by is not None:
                raise InputError(f"by labels the rows of one test set. Pass on=, one of {tests}.")
            each = {
                name: self.scores(on=name, method=method, level=level, **chosen) for name in tests
            }
            return pd.concat(each, names=[TEST])
        is_at_new_rows = not study_of(audit).design.at_training_rows
        if on not in (INTERNAL, SITES) and (tests or not is_at_new_rows):
            return self.at(on).scores(by=by, method=method, level=level, **chosen)
        if on == SITES:
            if by is not None or method != "auto":
                raise InputError("Scores by site take neither by nor method. Leave them out.")
            found, used = by_site(audit, **options).compute(), SITES
        else:
            audit = audit if is_at_new_rows else refitted(audit)
            validation, names = validation_of_scores(audit, method, **options)
            found = validation.of(audit, by).assign_coords(score=names).compute()
            found, used = found.rename(corrected="estimate"), found["method"].item()
        if scores is None:
            found = found.sel(score=given_by(used, found["score"].values))
        columns = ["estimate", "lower", "upper", *["apparent"] * (used != TEST), *DIFFERENCES]
        table = self._table(found, columns, method=used)
        return self._with_class(table, found) if class_label is None else table

    def cases(self) -> pd.DataFrame:
        """Tabulate each case's prediction, and how far the refits move it.

        Returns
        -------
        pandas.DataFrame
            A row for each case, under its label in ``X``: the ``prediction``; ``lower`` and
            ``upper``, between which 95% of its refits lie; and its ``mape``. That range is no
            confidence interval, and class labels have none. With out-of-bag figures, the
            prediction is the mean of the refits that left the case out.

            A risk is that of the event. If none is known, ``class`` says whose it is: the second
            of two, or each of several in turn. A margin of two classes rises with the second.
        """
        figures = case_figures(refitted(self.dataset)).compute()
        table = self._table(figures, _OF_A_CASE)
        if study_of(self.dataset).outcome.has_labels:  # masking has made objects or floats of them
            is_whole = table["prediction"].notna().all()
            return (
                table.astype({"prediction": self.dataset["original"].dtype}) if is_whole else table
            )
        return self._with_class(table, figures)

    @documented
    def features(self, recorded: str | None = None) -> pd.DataFrame:
        """Tabulate how the refits use each predictor. The audit needs ``record=``.

        $parameters

        Returns
        -------
        pandas.DataFrame
            A row for each predictor, with the figures of `feature_stability`.
        """
        return self._table(
            feature_stability(refitted(self.dataset), recorded=recorded).compute(), _OF_A_FEATURE
        )

    @property
    def plot(self) -> "Plots":
        """The audit's plots, as in ``audit.plot.calibration(ax=ax)``."""
        return Plots(self.dataset)

    @documented
    def report(
        self,
        path: str | os.PathLike[str],
        *,
        threshold: float | None = None,
        by: Any = None,
        class_label: Any = None,
    ) -> Path:
        """Write one offline HTML page, as `write_report` does, and return its path.

        $parameters
        class_label : optional
            The event. By default the audit's own.

        Returns
        -------
        pathlib.Path
            Of the page.
        """
        return dask_stability.write_report(
            self, path, threshold=threshold, by=by, class_label=class_label
        )

    def __repr__(self) -> str:
        return str(self._display.text())

    def _repr_html_(self) -> str:
        return str(self._display.html())

    @cached_property
    def _display(self) -> Any:
        from dask_stability.report.audit import audit_display  # on demand: it imports Matplotlib

        return audit_display(self.dataset)

    def _with_class(self, table: pd.DataFrame, figures: xr.Dataset) -> pd.DataFrame:
        """Name the one class that these figures are about, where the reader could not know it."""
        study = study_of(self.dataset)
        if study.outcome is Margins and study.n_classes == 2 and "prediction" in table:
            return table.assign(**{"class": self.dataset["classes"].values[-1]})
        is_of_one = "classes" in figures.coords and figures["classes"].ndim == 0
        if is_of_one and event_of(self.dataset).source == EventSource.UNKNOWN:
            return table.assign(**{"class": figures["classes"].item()})
        return table

    def _table(self, figures: xr.Dataset, columns: Sequence[Any], **attrs: Any) -> pd.DataFrame:
        """Those of the columns that there are, with a row for each combination of labels."""
        names = [name for name in columns if name in figures]
        sizes = {dim: figures.sizes[dim] for dim in _LEVELS if dim in figures[names].dims}
        title = study_of(self.dataset).model.partition("(")[0]
        if "settings" in figures.coords and "candidate" not in sizes:  # one that was selected
            title = figures["settings"].item()
        levels = [] if sizes else [pd.Index([title], name="model")]
        for dim, at in zip(sizes, np.indices(list(sizes.values())), strict=True):
            index = pd.Index(figures["settings"]) if dim == "candidate" else figures.get_index(dim)
            index = index.rename(_LEVELS[dim]) if index.nlevels == 1 else index
            levels += (index.get_level_values(k)[at.ravel()] for k in range(index.nlevels))
        values = {name: figures.variables[name].set_dims(sizes).values.ravel() for name in names}
        table = pd.DataFrame(values, pd.MultiIndex.from_arrays(levels) if levels[1:] else levels[0])
        table.attrs = attrs
        return table


def _one(dataset: xr.Dataset, what: str, name: Any) -> xr.Dataset:
    """The model, horizon or output of this name; with None, all of them."""
    if name is None:
        return dataset
    dim, labels = ("candidate", "settings") if what == "model" else (what, what)
    names = dataset[labels].values.tolist() if dim in dataset.dims else []
    if what == "horizon" and not names and name == study_of(dataset).horizon:
        return dataset
    if not np.isscalar(name) or name not in names:
        raise InputError(f"{what} must be one of the audit's {what}s, {names}; got {name!r}.")
    return dataset.isel({dim: names.index(name)})


def _plot_by(function: str, shows: str, *, needs_refits: bool = True) -> Callable[..., Any]:
    """A method of `Plots`. The function is looked up only when called, as Matplotlib is slow."""

    def method(
        plots: "Plots",
        ax: Any = None,
        *,
        model: Any = None,
        horizon: Any = None,
        output: Any = None,
        **options: Any,
    ) -> Any:
        chosen = plots._dataset
        for what, name in ("model", model), ("horizon", horizon), ("output", output):
            chosen = _one(chosen, what, name)
        if needs_refits or study_of(chosen).design.at_training_rows:
            chosen = refitted(chosen)
        return getattr(dask_stability, function)(chosen, ax=ax, **options)

    method.__doc__ = (
        f"Plot {shows}, and return the axes.\n\n``model``, ``horizon`` and ``output`` name one of "
        f"several, as the tables do. Other options are those of `{function}`."
    )
    return method


class Plots:
    """An audit's plots. Calling this draws the first."""

    def __init__(self, dataset: xr.Dataset) -> None:
        self._dataset = dataset

    predictions = _plot_by("plot_prediction_instability", "refitted against original predictions")
    mape = _plot_by("plot_mape_by_prediction", "which predictions move most")
    decisions = _plot_by("plot_classification_instability", "who changes side of a ``threshold``")
    calibration = _plot_by(
        "plot_corrected_calibration", "calibration on new data", needs_refits=False
    )
    net_benefit = _plot_by(
        "plot_corrected_decision_curve", "net benefit on new data", needs_refits=False
    )
    refit_calibration = _plot_by("plot_calibration_stability", "each refit's calibration")
    refit_net_benefit = _plot_by("plot_decision_curve_stability", "each refit's net benefit")
    sites = _plot_by("plot_site_performance", "a ``score`` at each left-out site, and pooled")
    convergence = _plot_by("plot_convergence", "MAPE as refits are added")
    features = _plot_by("plot_feature_stability", "how the refits use each predictor")
    __call__ = predictions
