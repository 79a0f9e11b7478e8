"""Instability and held-out performance against the size of the training data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from dask_stability.audit.data import AuditData
from dask_stability.audit.overlap import check_points_are_new
from dask_stability.audit.planning import Request
from dask_stability.audit.regressions import has_fixed_coefficients
from dask_stability.audit.sizes import settle_sizes
from dask_stability.engine import open_store
from dask_stability.errors import RefitError, check_count
from dask_stability.fingerprint import describe
from dask_stability.fitting import recorders
from dask_stability.fitting.curve import CurveJob, HeldOut, Redeals
from dask_stability.fitting.refit import Refit
from dask_stability.inputs import models
from dask_stability.inputs.labels import as_class
from dask_stability.inputs.outcomes import Outcome
from dask_stability.plan import KnownArray, Plan
from dask_stability.reducers.pairs import paired
from dask_stability.resampling.halves import Halves, Units
from dask_stability.resampling.seeds import resolve_seed
from dask_stability.results.curve import curve_dataset, remark_on_coefficients


def stability_curve(
    model: Any,
    X: Any,
    y: Any,
    sizes: Sequence[int] | None = None,
    *,
    n_pairs: int = 50,
    prediction_method: str | Callable[[Any, Any], Any] = "predict",
    X_eval: Any = None,
    y_eval: Any = None,
    groups: Any = None,
    sample_weight: Any = None,
    strata: Any = None,
    task: str | None = None,
    event: Any = None,
    horizon: float | None = None,
    param_grid: Any = None,
    inner_cv: str = "grouped",
    random_state: Any = None,
    on_error: str = "raise",
    engine: str = "auto",
    store: Any = None,
) -> xr.Dataset:
    """Measure instability, and a held-out score, at several sizes of the training data.

    At each size the model is fitted to pairs of disjoint subsets, or *halves*, of that many rows.
    These are independent samples, and their predictions are compared at the rows in neither.
    Fitting is eager and the figures are lazy. With a ``store``, the same call resumes the run.

    Parameters
    ----------
    model : estimator, callable or dict
        The whole modelling procedure, or several by name, as in `bootstrap_predictions`.
    X, y : array-like, pandas or sparse
        The data. Errors call them ``X_train`` and ``y_train``.
    sizes : sequence of int, optional
        Rising numbers of rows, up to 0.4 of the data, or half with ``X_eval``. By default four,
        from 0.05 to 0.4 of the data, or from the least at which a half expects 20 rows, 5 groups
        and 5 of the rarer outcome.
    n_pairs : int
        At each size. A larger number extends a stored run.
    prediction_method : {"predict", "predict_proba", "decision_function"} or callable
        As in an audit, the default compares a classifier's labels. For a MAPE of risks, pass
        ``"predict_proba"``.
    X_eval : array-like, optional
        Where to compare predictions, in place of the rows in neither half. They must be new
        rows, and a part of ``X`` is refused; ``X`` itself counts as None.
    y_eval : array-like, optional
        The outcomes at ``X_eval``, without which there is no score.
    groups : array-like, optional
        Cluster labels. Whole clusters are then dealt, and a size is a half's expected rows.
    sample_weight : array-like, optional
        Goes with each row to ``fit``, and weighs the score at the training rows. As in an audit,
        instability counts each point once.
    strata : array-like, optional
        Columns whose groups had fixed sizes by design. Each half keeps their proportions.
    task : {"continuous", "categorical"}, optional
        By default the estimator is asked.
    event : optional
        The class that is scored against the rest.
    horizon : float, optional
        For a censored outcome, compare the risks of the event by this time. The score then allows
        for censoring, as an audit's does.
    param_grid : dict or list of dict, optional
        Fit every cell to the same halves, along a ``candidate`` dimension.
    inner_cv : {"grouped", "naive"}
        ``"grouped"`` keeps each cluster in one fold of the model's own cross-validation.
    random_state : int, optional
        None adopts the store's seed, or else draws one and records it in ``attrs``.
    on_error : {"raise", "skip"}
        ``"skip"`` leaves out the pair of a refit that fails, at every size, warns, and counts it
        in ``n_failed_pairs``.
    engine : {"auto", "sklearn"}
        ``"auto"`` uses a fast kernel that fits the same model at every size.
    store : path, URL or Zarr store, optional
        Without one, the predictions are held in memory.

    Returns
    -------
    xarray.Dataset
        Along ``train_size``, each with its Monte Carlo error in ``*_standard_error``: ``mape``,
        the mean absolute gap between two halves over √2, which is comparable with an audit's;
        ``pairwise``, their mean squared gap; and ``score``, whose ``attrs["name"]`` is ``"auc"``,
        ``"r2"``, ``"accuracy"`` or, for the risks of several classes, ``"brier"``. For labels, a
        gap is 1 where they differ. ``half_predictions`` and ``counts`` hold each refit's
        predictions and rows; refits 2i and 2i + 1 are a pair, and ``held_out`` marks the rows in
        neither. A pair with a one-class half is dealt again and counted in ``n_redeals``, with a
        warning if that is common. The coordinate ``constant_share`` is the share of fits that
        predict the same at every point, ``prediction_spread`` is a fit's standard deviation over
        points, and ``has_fixed_coefficients`` marks a regression.

    See Also
    --------
    required_sample_size : The rows that a target MAPE needs.
    plot_stability_curve : Draw the curve.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import LinearRegression
    >>> X, y = load_diabetes(return_X_y=True)
    >>> curve = stability_curve(LinearRegression(), X, y, [40, 80, 160], random_state=0)
    >>> curve["mape"].values.round()
    array([26., 17., 11.])
    """
    return CurveRequest(
        source=model,
        data=AuditData.check(
            X, y, X_eval=X_eval, y_eval=y_eval, groups=groups, weights=sample_weight, strata=strata
        ),
        sizes=sizes,
        n_pairs=n_pairs,
        task=task,
        random_state=random_state,
        method=prediction_method,
        param_grid=param_grid,
        inner_cv=inner_cv,
        on_error=on_error,
        engine=engine,
        store=store,
        event=event,
        horizon=horizon,
    ).run()


@dataclass(frozen=True, kw_only=True)
class CurveRequest(Request):
    """The arguments of ``stability_curve``."""

    kind = "curve"

    sizes: Any
    n_pairs: int

    def _complete(
        self, cells: list[dict[str, Any]], chosen: list[models.Model], outcome: Outcome
    ) -> xr.Dataset:
        data, n_refits = self.data, 2 * check_count("n_pairs", self.n_pairs, 2)
        check_points_are_new(data)
        units = self._units(outcome)
        sizes = settle_sizes(self.sizes, units, holds_rows_out=data.X_eval is data.X)
        backend, stored_seed = open_store(self.store)
        seed = resolve_seed(self.random_state, stored_seed)
        halves = Halves(units=units, sizes=sizes, seed=seed)
        plan, refits = self._plan_and_refits(cells, chosen, outcome, seed)
        plan = self._with_kinds_of_model(_along_sizes(plan, halves), chosen, sizes[-1])
        with self._start(plan, self._job(halves, refits), backend, n_refits) as run:
            selection = run.complete(n_refits)
        if len(paired(selection.refits)) // 2 < 2:
            raise RefitError(
                "Fewer than 2 pairs succeeded at every size. The first failure was "
                f"{next(iter(selection.failures.values())).rstrip('.')}. Try larger sizes."
            )
        return curve_dataset(selection, data.index)

    def _units(self, outcome: Outcome) -> Units:
        codes, event = outcome.class_codes, None
        is_one_label = codes is not None and codes.ndim == 1
        if self.event is not None and outcome.classes is not None and is_one_label:
            classes = outcome.classes.tolist()
            event = classes.index(as_class("event", self.event, classes))
        data = self.data
        return Units(
            n_rows=len(data.y), clusters=data.clusters, strata=data.strata, codes=codes, event=event
        )

    def _with_kinds_of_model(self, plan: Plan, chosen: list[models.Model], largest: int) -> Plan:
        remarks = dict(plan.remarks)
        for candidate, model in zip(plan.candidates, chosen, strict=True):
            is_fixed = has_fixed_coefficients(model.estimator, self.data.X, largest)
            remarks[remark_on_coefficients(candidate)] = is_fixed
        return replace(plan, remarks=remarks)

    def _job(self, halves: Halves, refits: list[Refit]) -> CurveJob:
        kept = [recorders.Predictions({"half_predictions": "point"}), Redeals()]
        if refits[0].sample.predicts_at_training_rows:
            kept += recorders.Counts("uint8"), HeldOut()
        return CurveJob(
            resampler=halves, candidates=refits, recorders=kept, also_given=[self.method]
        )


def _along_sizes(plan: Plan, halves: Halves) -> Plan:
    sizes, units = halves.sizes, halves.units
    facts = plan.remarks["facts"] | {"n_of_rarer_outcome": units.n_of_rarer_class()}
    if units.are_clusters:
        facts["n_effective_groups"] = units.effective_count
    return replace(
        plan,
        axes={"train_size": len(sizes)},
        known=plan.known | {"train_size": KnownArray(("train_size",), np.array(sizes))},
        inputs=plan.inputs | {"sizes": describe(str(sizes))},
        remarks=plan.remarks | {"facts": facts},
    )
