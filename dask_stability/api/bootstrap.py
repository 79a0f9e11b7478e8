"""The public entry points of an audit."""

import inspect
import re
from collections.abc import Callable
from typing import Any

import xarray as xr

from dask_stability.api.data import ArgumentNames
from dask_stability.api.refits import AuditRequest
from dask_stability.docstrings import documented
from dask_stability.errors import check_count
from dask_stability.reducers.instability.summary import summarize
from dask_stability.reducers.views import study_of

#: From stable-cart's names to those of `audit`.
_RENAMED = {"model_factory": "model", "X_train": "X", "y_train": "y", "n_bootstrap": "n_refits"}


@documented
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
    horizon: Any = None,
    cv: Any = "auto",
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

    This is `audit` with the signature of stable-cart, and it returns the lazy Dataset. Its
    default compares a classifier's labels.

    Fitting is eager, on the active Dask client or else on this machine's cores. Everything
    derived from the predictions is lazy. With a ``store``, the same call resumes the run.

    $parameters
    model_factory : estimator, callable or dict
        As ``model`` in `audit`: the whole modelling procedure, a function that returns it, or a
        dict from names to models.
    X_train : array-like, DataFrame or sparse matrix
        The predictors, with a row for each case.
    y_train : array-like
        The outcomes, in the same order.
    n_bootstrap : int, default 200
        How many refits. A larger number extends a stored run.

    Returns
    -------
    xarray.Dataset
        ``bootstrap`` (``refit``, ``point``, and ``classes`` or ``output`` where they apply),
        ``original`` and ``original_labels``; ``per_point``, ``pairwise`` and ``mape_per_point``
        with ``mape_standard_error`` and ``pairwise_standard_error``; and the counts of the run.
        The scalar ``out_of_bag`` says which figures these are; ``bootstrap`` is always whole.
        After selecting refits or points, use `summarize`, which works these out afresh.

    $references Riley and Collins, 2023

    Examples
    --------
    $diabetes
    >>> audit = bootstrap_predictions(Ridge(), X, y, n_bootstrap=50, random_state=0)
    >>> audit["bootstrap"].shape
    (50, 442)
    """
    arguments = {_RENAMED.get(name, name): value for name, value in locals().items()}
    if resamples is None:
        check_count("n_bootstrap", n_bootstrap, 2)
    return AuditRequest.of(
        names=ArgumentNames("X_train", "y_train", "X_eval", "y_eval"), **arguments
    ).run()


@documented
def bootstrap_instability(*args: Any, **kwargs: Any) -> dict[str, Any]:
    """Audit a model, and return only the summary of how far its predictions move.

    This runs `bootstrap_predictions`, with the same arguments but no folds, and computes
    `summarize`.

    Returns
    -------
    dict
        The variables of `summarize`, such as ``mape`` and ``pairwise_mean``, as Python numbers.
        With a grid or several outputs, each figure is a list. ``out_of_bag`` and
        ``n_points_left_out`` appear only with out-of-bag figures, ``n_failed_refits`` under
        ``on_error="skip"``, ``precision_reached`` with ``precision``, and ``resampling`` with
        half-samples.

    $references Riley and Collins, 2023

    Examples
    --------
    $diabetes
    >>> figures = dst.bootstrap_instability(Ridge(0.1), X, y, n_bootstrap=20, random_state=0)
    >>> round(figures["mape"], 1), round(figures["mape_standard_error"], 1)
    (5.5, 0.3)
    """
    audit = bootstrap_predictions(*args, cv=None, **kwargs)
    figures = {str(name): each.values.tolist() for name, each in summarize(audit).compute().items()}
    if not audit["out_of_bag"]:
        del figures["n_points_left_out"]
    figures |= unusual_facts(audit)
    if kwargs.get("on_error") == "skip":
        figures.setdefault("n_failed_refits", 0)
    return figures


def unusual_facts(audit: xr.Dataset) -> dict[str, Any]:
    """What a bare dict of figures must say too, if the audit is not the published one."""
    facts: dict[str, Any] = {"out_of_bag": True} if audit["out_of_bag"] else {}
    if "precision_reached" in audit:
        facts["precision_reached"] = audit["precision_reached"].item()
    if (design := study_of(audit).design).scheme.is_subsample:
        facts["resampling"] = design.label
    return facts


_signature = inspect.signature(bootstrap_predictions)
bootstrap_instability.__signature__ = _signature.replace(  # type: ignore[attr-defined]
    parameters=[each for name, each in _signature.parameters.items() if name != "cv"],
    return_annotation=dict[str, Any],
)
if bootstrap_predictions.__doc__ and bootstrap_instability.__doc__:  # python -OO strips them
    # The two have one signature, so help() shows one description of it for both.
    _text = bootstrap_predictions.__doc__
    _parameters = _text[_text.index("Parameters\n") : _text.index("Returns\n")]
    _parameters = re.sub(r"\ncv : .*(\n    .*)*", "", _parameters)
    bootstrap_instability.__doc__ = bootstrap_instability.__doc__.replace(
        "Returns\n", f"{_parameters}Returns\n"
    )
