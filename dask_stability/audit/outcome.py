"""Settle what an audit's models predict, from the arguments and from what the models say."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dask_stability.audit.data import AuditData
from dask_stability.errors import InputError, check_option, is_column
from dask_stability.inputs import models, outcomes
from dask_stability.inputs.follow_up import as_horizon, is_records
from dask_stability.inputs.function_model import FunctionModel
from dask_stability.inputs.labels import conventional_event
from dask_stability.inputs.outcomes import Outcome, RiskAtHorizon
from dask_stability.inputs.parts import final_model
from dask_stability.inputs.tables import Table

_NEEDS_HORIZON = (
    "The outcome is a censored time. Pass horizon=, in the units of the times, to audit the risk "
    "of the event by then."
)


def settle_outcome(
    estimators: Sequence[Any], data: AuditData, *, task: str | None, method: Any, horizon: Any
) -> Outcome:
    if is_column(task):
        raise InputError(
            f"task must be a word, such as 'categorical'; got {type(task).__name__}. If these are "
            "the outcomes at X_eval, pass them by name, as y_eval=."
        )
    if task is not None:
        check_option("task", task, dict.fromkeys(kind.task for kind in outcomes.OUTCOMES))
    method_name = outcomes.method_name(method)
    if horizon is None:
        outcome = _uncensored(estimators, data, task, method)
    elif task not in (None, RiskAtHorizon.task):
        raise InputError(
            f"horizon is for a censored outcome, but task is {task!r}. Leave task out."
        )
    elif method_name not in RiskAtHorizon.methods:
        raise InputError("With a horizon, the prediction is a risk. Leave prediction_method out.")
    else:
        outcome = RiskAtHorizon(data.y, method, name="y_train", horizon=as_horizon(horizon))
    for estimator in estimators:
        outcome.check_model(estimator)
        if data.weights is not None:
            models.check_takes_weights(estimator)
    return outcome


def _uncensored(
    estimators: Sequence[Any], data: AuditData, task: str | None, method: Any
) -> Outcome:
    said = {model.predicts for model in _of_functions(estimators)}
    has_risks = "risk" in said
    has_curves = any(hasattr(final_model(e), "predict_survival_function") for e in estimators)
    seems_censored = is_records(data.y) or (data.y.shape[1:] == (2,) and (has_risks or has_curves))
    asks_for_it = task == RiskAtHorizon.task or method == "predict_survival_function"
    if asks_for_it or (seems_censored and not callable(method)):
        raise InputError(_NEEDS_HORIZON)
    if has_risks and method == "predict":
        method = "predict_proba"
    declared = set(map(models.declared_task, estimators))
    if task is None and "numbers" in said and _is_binary(data.y):
        raise InputError(
            "y_train holds only 0 and 1, but the FunctionModel predicts 'numbers'. Give it "
            "predicts='risk'; or, to score it as a regression, pass task='continuous'."
        )
    task = data.infer_task(declared, is_custom=callable(method)) if task is None else task
    kind = outcomes.kind_for(task, outcomes.method_name(method))
    if kind is outcomes.Labels and "continuous" in declared:
        raise InputError("task is 'categorical', but the model is a regressor. Leave task out.")
    return kind(data.y, method, name="y_train")


def _of_functions(estimators: Sequence[Any]) -> list[FunctionModel]:
    return [model for model in map(final_model, estimators) if isinstance(model, FunctionModel)]


def _is_binary(y: Table) -> bool:
    values = np.asarray(y)
    return values.dtype.kind in "biuf" and bool(np.isin(values, [0, 1]).all())


def settle_event(estimators: Sequence[Any], outcome: Outcome, event: Any) -> Any:
    """The audit's event is by default the one whose risk the user's functions say they give."""
    if outcome.horizon is not None or outcome.classes is None:
        return event
    said = {model.event for model in _of_functions(estimators) if model.predicts == "risk"}
    assumed = conventional_event(outcome.classes.tolist())
    if None in said and event is not None and event != assumed:
        raise InputError(
            f"The audit's event is {event!r}, but nothing says whose risk the FunctionModel gives. "
            "Pass event= to FunctionModel too."
        )
    return said.pop() if event is None and len(said) == 1 else event
