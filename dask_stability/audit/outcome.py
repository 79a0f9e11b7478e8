"""Settle what an audit's models predict, from the arguments and from what the models say."""

from collections.abc import Sequence
from typing import Any

from dask_stability.audit.data import AuditData
from dask_stability.errors import InputError
from dask_stability.inputs import models, outcomes
from dask_stability.inputs.follow_up import as_horizon, is_records
from dask_stability.inputs.outcomes import Outcome, RiskAtHorizon
from dask_stability.inputs.parts import final_model

_NEEDS_HORIZON = (
    "The outcome is a censored time. Pass horizon=, in the units of the times, to audit the risk "
    "of the event by then."
)


def settle_outcome(
    estimators: Sequence[Any], data: AuditData, *, task: str | None, method: Any, horizon: Any
) -> Outcome:
    if horizon is None:
        outcome = _uncensored(estimators, data, task, method)
    elif task not in (None, RiskAtHorizon.task):
        raise InputError(
            f"horizon is for a censored outcome, but task is {task!r}. Leave task out."
        )
    elif outcomes.method_name(method) not in RiskAtHorizon.methods:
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
    has_risks = any(map(models.gives_risks, estimators))
    has_curves = any(hasattr(final_model(e), "predict_survival_function") for e in estimators)
    seems_censored = is_records(data.y) or (data.y.shape[1:] == (2,) and (has_risks or has_curves))
    asks_for_it = task == RiskAtHorizon.task or method == "predict_survival_function"
    if asks_for_it or (seems_censored and not callable(method)):
        raise InputError(_NEEDS_HORIZON)
    if has_risks and method == "predict":
        method = "predict_proba"
    declared = set(map(models.declared_task, estimators))
    task = data.infer_task(declared, callable(method)) if task is None else task
    kind = outcomes.kind_for(task, outcomes.method_name(method))
    if kind is outcomes.Labels and "continuous" in declared:
        raise InputError("task is 'categorical', but the model is a regressor. Leave task out.")
    return kind(data.y, method, name="y_train")
