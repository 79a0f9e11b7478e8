"""The public entry points of an audit."""

import inspect
from collections.abc import Callable
from typing import Any

import xarray as xr

from dask_stability.api.data import AuditData
from dask_stability.api.refits import AuditRequest
from dask_stability.reducers.instability.summary import summarize
from dask_stability.reducers.views import study_of


def bootstrap_predictions(
    model_factory: Any,
    X_train: Any,
    y_train: Any,
    X_eval: Any = None,
    task: str | None = None,
    n_bootstrap: int = 200,
    random_state: Any = None,
    prediction_method: str | Callable[[Any, Any], Any] = "predict",
    groups: Any = None,
    *,
    y_eval: Any = None,
    sample_weight: Any = None,
    strata: Any = None,
    event: Any = None,
    horizon: float | None = None,
    out_of_bag: bool | str = "auto",
    param_grid: Any = None,
    resampling: str = "auto",
    resamples: Any = None,
    inner_cv: str = "grouped",
    record: Any = None,
    precision: float | None = None,
    on_error: str = "raise",
    engine: str = "auto",
    store: Any = None,
) -> xr.Dataset:
    """Refit a model on bootstrap resamples, and keep every prediction (Riley and Collins, 2023).

    Fitting is eager, on the active Dask client or else on this machine's cores. Everything
    derived from the predictions is lazy. With a ``store``, the same call resumes the run.

    Parameters
    ----------
    model_factory : estimator, callable or dict
        The whole modelling procedure, tuning and preprocessing included, or a function that
        returns it. Seeds that it sets are kept; those left None differ between refits. A dict
        from names to models audits each on the same resamples, along ``candidate``. For a
        procedure that is no estimator, see `FunctionModel`.
    X_train, y_train : array-like, pandas or sparse
        The predictors and the outcome, with one row for each case.
    X_eval : array-like, optional
        Where to compare predictions. By default, at the training rows.
    task : {"continuous", "categorical"}, optional
        By default the estimator is asked.
    n_bootstrap : int
        How many refits. A larger number extends a stored run.
    random_state : int, optional
        None adopts the store's seed, or else draws one and records it in ``attrs``.
    prediction_method : {"predict", "predict_proba", "decision_function"} or callable
        A callable takes ``(model, X)`` and returns one number, or one row of numbers, per point.
    groups : array-like, optional
        Cluster labels. Whole clusters are then resampled.
    y_eval : array-like, optional
        The outcomes at ``X_eval``, for calibration and decision curves.
    sample_weight : array-like, optional
        Goes with each row to ``fit``; in a pipeline, to that of its last step. At the training
        rows it also weighs every score, calibration curve and decision curve.
    strata : array-like, optional
        One or more columns whose groups had fixed sizes by design, such as cases and controls, or
        centres. Each resample keeps those sizes.
    event : optional
        The class that risks, thresholds and net benefit are about; it is kept in the store. It
        need not be named for 0/1, booleans or no/yes, nor the last level of an ordered Categorical.
    horizon : float, optional
        For a censored outcome, audit the risk of the event by this time. ``y_train`` is then a
        scikit-survival array, or a DataFrame of an event and a time; and the model has
        ``predict_survival_function``, or is a `FunctionModel`.
    out_of_bag : bool or "auto"
        Whether figures at a training row come only from the refits that left it out. ``"auto"``
        does so when ``X_eval`` is None and the model memorises its rows, as deep trees do; and
        always with half-samples. Refits are then compared with their mean, not the original.
    param_grid : dict or list of dict, optional
        Audit every cell on the same resamples, along a ``candidate`` dimension.
    resampling : {"auto", "bootstrap", "halves"}
        ``"halves"`` draws half of the rows, with no copies. ``"auto"`` does so if the bootstrap's
        copies of a row would mislead any of the models, as they do early stopping and samplers
        that use neighbours. Your own code is judged by a trial of 21 to 46 fits, of which 20 count
        towards the run. ``attrs["resampling"]`` names the choice.
    resamples : sequence of sequences of int, optional
        Your own row positions for each refit, in place of ``n_bootstrap`` random draws.
    inner_cv : {"grouped", "naive"}
        ``"grouped"`` keeps all copies of a row or cluster in one fold of the model's own
        cross-validation. ``"naive"`` does not, which overstates a tuned model's instability;
        and under it, ``resampling="auto"`` is always the bootstrap.
    record : str, dict or list, optional
        What to keep of each fit beside its predictions: ``"coefficients"``, ``"importances"``,
        ``"best_params"`` or ``"splits"``; a dict from names to functions that take the fitted
        model and return numbers; or a list of these. The values, and the names of the model's
        columns, go into the store. See `feature_stability` and `tree_stability`.
    precision : float, optional
        Stop once the standard errors of MAPE and of pairwise instability are within this share
        of their values. ``n_bootstrap`` is then the cap, and ``precision_reached`` is added.
    on_error : {"raise", "skip"}
        ``"skip"`` leaves out refits that fail, and counts them in ``n_failed_refits``.
    engine : {"auto", "sklearn"}
        ``"auto"`` uses a fast kernel where one fits the same model; ``"sklearn"`` never does.
    store : path, URL or Zarr store, optional
        Without one, the predictions are held in memory.

    Returns
    -------
    xarray.Dataset
        ``bootstrap`` (``refit``, ``point``, and ``classes`` or ``output`` where they apply),
        ``original`` and ``original_labels``; ``per_point``, ``pairwise`` and ``mape_per_point``
        with ``mape_standard_error`` and ``pairwise_standard_error``; and the counts of the run.
        The scalar ``out_of_bag`` says which figures these are; ``bootstrap`` is always whole.
        After selecting refits or points, use `summarize`, which works these out afresh.

    References
    ----------
    Riley and Collins (2023). Stability of clinical prediction models developed using statistical
    or machine learning methods. Biometrical Journal 65, 2200302.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> X, y = load_diabetes(return_X_y=True)
    >>> audit = bootstrap_predictions(Ridge(), X, y, n_bootstrap=50, random_state=0)
    >>> audit["bootstrap"].shape
    (50, 442)
    """
    return AuditRequest(
        source=model_factory,
        data=AuditData.check(
            X_train,
            y_train,
            X_eval=X_eval,
            y_eval=y_eval,
            groups=groups,
            weights=sample_weight,
            strata=strata,
        ),
        task=task,
        n_bootstrap=n_bootstrap,
        random_state=random_state,
        method=prediction_method,
        param_grid=param_grid,
        inner_cv=inner_cv,
        on_error=on_error,
        engine=engine,
        store=store,
        precision=precision,
        resampling=resampling,
        resamples=resamples,
        event=event,
        horizon=horizon,
        out_of_bag=out_of_bag,
        record=record,
    ).run()


def bootstrap_instability(*args: Any, **kwargs: Any) -> dict[str, Any]:
    """Audit a model, and return only the summary of how far its predictions move.

    This runs `bootstrap_predictions`, with the same arguments, and computes `summarize`.

    Returns
    -------
    dict
        The variables of `summarize`, such as ``mape`` and ``pairwise_mean``, as Python numbers.
        With a grid or several outputs, each figure is a list. ``out_of_bag`` and
        ``n_points_left_out`` appear only with out-of-bag figures, ``n_failed_refits`` under
        ``on_error="skip"``, ``precision_reached`` with ``precision``, and ``resampling`` with
        half-samples.

    References
    ----------
    Riley and Collins (2023). Stability of clinical prediction models developed using statistical
    or machine learning methods. Biometrical Journal 65, 2200302.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> import dask_stability as dst
    >>> X, y = load_diabetes(return_X_y=True)
    >>> figures = dst.bootstrap_instability(Ridge(0.1), X, y, n_bootstrap=20, random_state=0)
    >>> round(figures["mape"], 1), round(figures["mape_standard_error"], 1)
    (5.5, 0.3)
    """
    audit = bootstrap_predictions(*args, **kwargs)
    figures = figures_of(audit)
    if kwargs.get("on_error") == "skip":
        figures.setdefault("n_failed_refits", 0)
    return figures


def figures_of(audit: xr.Dataset) -> dict[str, Any]:
    """Compute an audit's summary as Python numbers."""
    variables = dict(summarize(audit).compute().data_vars)
    if audit["out_of_bag"]:
        variables["out_of_bag"] = audit["out_of_bag"]
    else:
        del variables["n_points_left_out"]
    if "precision_reached" in audit:
        variables["precision_reached"] = audit["precision_reached"]
    figures = {str(name): variable.values.tolist() for name, variable in variables.items()}
    if study_of(audit).design.scheme.is_subsample:
        figures["resampling"] = audit.attrs["resampling"]
    return figures


bootstrap_instability.__signature__ = inspect.signature(bootstrap_predictions).replace(  # type: ignore[attr-defined]
    return_annotation=dict[str, Any]
)
if bootstrap_predictions.__doc__ and bootstrap_instability.__doc__:  # python -OO strips them
    # The two have one signature, so help() shows one description of it for both.
    _text = bootstrap_predictions.__doc__
    _parameters = _text[_text.index("Parameters\n") : _text.index("Returns\n")]
    bootstrap_instability.__doc__ = bootstrap_instability.__doc__.replace(
        "Returns\n", f"{_parameters}Returns\n"
    )
