"""One of an audit's refits, fitted again and checked against what the audit holds."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from dask_stability.api.refits import AuditRequest
from dask_stability.docstrings import documented
from dask_stability.engine import settings
from dask_stability.engine.isolation import isolated, repeat_warnings
from dask_stability.errors import ClusterError, InputError, Unsupported, warn
from dask_stability.fitting import inner_cv
from dask_stability.fitting.agreement import agree
from dask_stability.fitting.job import Job
from dask_stability.fitting.libraries import OnClassesPresent
from dask_stability.reducers.instability.summary import representative_refit
from dask_stability.reducers.views import Result, as_dataset, predictions_of, study_of
from dask_stability.study.plan import OWN_FIT, Array
from dask_stability.study.resampling import BOOTSTRAP
from dask_stability.study.resampling.base import GivenResamples
from dask_stability.study.study import Plan

#: A gap between a kernel and ``fit`` below this share of the predictions' range shows in no plot.
_UNNOTICEABLE = 1e-3


@documented
def rebuild_refit(
    model: Any,
    X: Any,
    y: Any,
    audit: Result,
    refit: int | str = "representative",
    *,
    X_eval: Any = None,
    groups: Any = None,
    sample_weight: Any = None,
    strata: Any = None,
    sites: Any = None,
    event: Any = None,
    resamples: Any = None,
    param_grid: Any = None,
    prediction_method: Callable[[Any, Any], Any] | None = None,
) -> Any:
    """Return one of an audit's refits as a fitted estimator.

    A store holds no models, so the refit is fitted again, on the same rows and with the same seeds.
    Its predictions must equal the stored ones, or else `InputError` is raised. Pass the model, the
    data and the keyword arguments as they were passed to `bootstrap_predictions`.

    $parameters
    model : estimator, callable or dict
        The audited model, its factory, or the dict of named models.
    audit : Audit or xarray.Dataset
        With all its points. Of a grid or of named models, select one ``candidate`` first.
    refit : int or "representative"
        A value of the audit's ``refit`` coordinate. The representative refit is the one whose
        predictions are nearest, in squared distance, to the mean of all refits; or for labels, the
        one that most often gives the commonest label. Ties go to the first.
    X_eval : array-like, optional
        The points at which the audit compared predictions, unless those are the training rows.
    event : optional
        Needed only if it named one of a censored outcome's statuses.
    prediction_method : callable, optional
        Needed only if the audit was given a function.

    Returns
    -------
    estimator
        A fitted copy of the model. With competing risks it is the event's, and its
        ``competing_models_`` are those of the other causes.

    Warns
    -----
    StabilityWarning
        If a kernel made the stored refit, and the estimator's own fit is noticeably another. That
        happens where rounding chooses between equally good splits, as in a deep regression tree.

    Examples
    --------
    $diabetes
    >>> from dask_stability import bootstrap_predictions
    >>> audit = bootstrap_predictions(Ridge(), X, y, n_bootstrap=20, random_state=0)
    >>> third = rebuild_refit(Ridge(), X, y, audit, refit=2)
    >>> bool(abs(third.predict(X) - audit["bootstrap"].sel(refit=2)).max() < 1e-9)
    True
    """
    audit = as_dataset(audit)
    predictions_of(audit)  # refuses what is no audit
    if audit.sizes.get("candidate", 1) > 1:
        raise InputError(
            f"The audit has {audit.sizes['candidate']} candidates. Choose one, as in "
            "audit.isel(candidate=0)."
        )
    audit = audit.squeeze("candidate") if "candidate" in audit.dims else audit
    number, study = _number_of(refit, audit), study_of(audit)
    by_function = study.prediction_method == "callable"
    if by_function and not callable(prediction_method):
        raise InputError("The audit predicted with a function. Pass it as prediction_method.")
    plan, job = AuditRequest.of(
        X,
        y,
        sample_weight,
        X_eval=X_eval,
        groups=groups,
        strata=strata,
        sites=sites,
        model=model,
        task=study.outcome.task,
        n_refits=number + 1,
        random_state=int(audit.attrs["random_state"]),
        prediction_method=prediction_method if by_function else study.prediction_method,
        param_grid=param_grid,
        inner_cv="naive" if study.design.inner_cv == "naive" else "grouped",
        resampling=study.design.resampling if study.design.scheme.resampler else BOOTSTRAP,
        resamples=resamples,
        event=study.event if study.horizon is None else event,
        horizon=study.horizon,
    ).planned()
    job = replace(job, candidates=[job.candidates[_position_of(audit, plan)]])
    _check_same_design(plan, job, audit, number)
    with isolated(settings.threads_per_refit()) as caught:
        fits = job.candidates[0].fit(job.main.resampler.draws((0,), [number]))
    repeat_warnings(Counter(caught))
    _check_predictions(fits.predictions[0], job, audit, number)
    [fitted] = fits.models
    inner_cv.give_back_splitters(fitted.model if isinstance(fitted, OnClassesPresent) else fitted)
    return fitted


def _number_of(refit: Any, audit: xr.Dataset) -> int:
    if isinstance(refit, str) and refit == "representative":
        return representative_refit(audit)
    refit = refit.item() if isinstance(refit, xr.DataArray) and refit.size == 1 else refit
    numbers = audit["refit"].values
    if isinstance(refit, bool) or not isinstance(refit, Integral) or refit not in numbers:
        raise InputError(
            "refit must be 'representative', or one of the audit's refits, which run from "
            f"{numbers.min()} to {numbers.max()} less any that failed; got {refit!r}."
        )
    return int(refit)


def _position_of(audit: xr.Dataset, plan: Plan) -> int:
    """Candidates are found by their titles, as a store may hold them in another order."""
    if not plan.has_grid:
        return 0
    titles = [candidate.title for candidate in plan.candidates]
    title = audit["settings"].item() if "settings" in audit.coords else None
    if title not in titles:
        raise InputError(f"The audit's candidate, {title}, is not among the models that are given.")
    position = audit["candidate"].item()  # which tells apart two lambdas, say
    is_in_place = isinstance(position, int) and titles[position : position + 1] == [title]
    return position if is_in_place else titles.index(title)


def _check_same_design(plan: Plan, job: Job, audit: xr.Dataset, number: int) -> None:
    """Refuse arguments that plainly differ from the audit's, before a fit that may be long."""
    sample, given, stored = job.sample, plan.study.design, study_of(audit).design
    if given.n_rows != stored.n_rows:
        raise InputError(f"X has {given.n_rows:,} rows, but the audit's had {stored.n_rows:,}.")
    if given.label != stored.label:
        raise InputError(
            f"The audit resampled {stored.label!r}, but these arguments would resample "
            f"{given.label!r}. Pass the audit's groups, strata, sites and resamples."
        )
    if (n_points := sample.points[0].shape[0]) != audit.sizes.get("point", 1):
        raise InputError(
            f"The audit has {audit.sizes.get('point', 1):,} points, but {n_points:,} are given. "
            "Pass the audit's X_eval, and an audit with all its points."
        )
    resampler = job.main.resampler
    if isinstance(resampler, GivenResamples) and number >= len(resampler.resamples):
        raise InputError(f"resamples is too short to hold refit {number}.")


def _check_predictions(found: Array, job: Job, audit: xr.Dataset, number: int) -> None:
    """Refuse a fit that differs from the stored one, unless a kernel gives the stored one."""
    stored = audit["bootstrap"].sel(refit=number).transpose("point", ...).values
    if study_of(audit).outcome.has_labels:  # a fit gives their positions among the classes
        stored = pd.Index(job.sample.classes).get_indexer(stored.ravel()).reshape(stored.shape)
    if agree(stored, found):
        return
    by_kernels = list[Array]()
    for engine in set(audit.attrs["engine"].split(", ")) - {OWN_FIT}:
        with suppress(ClusterError, Unsupported):  # it may be another candidate's engine
            by_kernels.extend(job.fit((0,), [number], engine)[1].get("bootstrap", ()))
    if not any(agree(stored, each) for each in by_kernels):
        raise InputError(
            f"Refit {number}, fitted again, does not give the audit's predictions. The model, the "
            "data, X_eval, sample_weight or groups differ from the audit's, or points or classes "
            "have been selected from it, or the model draws random numbers that no random_state "
            f"controls. The audit was made with {audit.attrs['versions']}."
        )
    gaps = np.abs(stored - found.astype(np.float64)).reshape(len(stored), -1).max(axis=1)
    if n_apart := np.count_nonzero(gaps > _UNNOTICEABLE * np.ptp(stored)):
        warn(
            f"This is the estimator's own fit to the rows of refit {number}. The audit's came "
            f"from a kernel, which rounds otherwise, and differs at {n_apart:,} of {len(gaps):,} "
            "points. An audit with engine='sklearn' can be rebuilt exactly."
        )
