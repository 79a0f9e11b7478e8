"""What an audit and a curve share: their arguments, the checks of those, and the plan."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import sklearn
import xarray as xr

from dask_stability.api.data import AuditData
from dask_stability.api.results.copies import warn_of_leaks
from dask_stability.api.results.datasets import warn_of_failures
from dask_stability.engine import Run, progress_line, settings
from dask_stability.errors import InputError, check_option, is_column
from dask_stability.fitting import inner_cv
from dask_stability.fitting.job import Job
from dask_stability.fitting.refit import Refit
from dask_stability.store import Backend
from dask_stability.study import grid, models, outcomes, users_code
from dask_stability.study.disclosure import public
from dask_stability.study.fingerprint import UNSEEN, describe, is_users
from dask_stability.study.follow_up import as_horizon, is_records
from dask_stability.study.function_model import FunctionModel
from dask_stability.study.outcomes import Outcome, RiskAtHorizon
from dask_stability.study.parts import final_model
from dask_stability.study.plan import Plan
from dask_stability.study.resampling import HALVES, SCHEMES
from dask_stability.study.tables import Table, conventional_event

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


_ON_FAILURE = "To count such refits and leave them out, pass on_error='skip'."
_ON_FAILURE_OF_A_HALF = (
    " If half of the rows are too few for the model, pass resampling='bootstrap'."
)


@dataclass(frozen=True, kw_only=True)
class Request(ABC):
    """The arguments of a call that refits the user's whole model."""

    kind: ClassVar[str]  # of the run

    source: Any
    data: AuditData
    task: str | None
    random_state: Any
    method: str | Callable[[Any, Any], Any]
    param_grid: Any
    inner_cv: str
    on_error: str
    engine: str
    store: Any
    event: Any = None
    horizon: Any = None

    def run(self) -> xr.Dataset:
        cells, chosen, outcome = self._settle()
        with progress_line():
            result = self._complete(cells, chosen, outcome)
        warn_of_failures(result)
        warn_of_leaks(result)
        return result

    def _settle(self) -> tuple[list[dict[str, Any]], list[models.Model], Outcome]:
        self._check_options()
        cells, chosen = models.make_models(self.source, self.param_grid)
        estimators = [model.estimator for model in chosen]
        outcome = settle_outcome(
            estimators, self.data, task=self.task, method=self.method, horizon=self.horizon
        )
        return cells, chosen, outcome

    @abstractmethod
    def _complete(
        self, cells: list[dict[str, Any]], chosen: list[models.Model], outcome: Outcome
    ) -> xr.Dataset:
        """Make the refits that are missing, and return the result."""

    def _check_options(self) -> None:
        check_option("inner_cv", self.inner_cv, ("grouped", "naive"))
        check_option("on_error", self.on_error, ("raise", "skip"))
        check_option("engine", self.engine, ("auto", "sklearn"))
        if self.horizon is not None and self.event is not None:
            raise InputError("With a horizon, the event is the one in y_train. Leave event out.")

    def _start(self, plan: Plan, job: Job, backend: Backend | None) -> Run:
        # A large grid of scikit-learn's own models is not worth searching for code.
        pairs = zip(job.candidates, plan.modules, strict=True)
        estimators = (own.estimator if modules else None for own, modules in pairs)
        code = plan.code or users_code.fingerprints(estimators, job.also_given)
        is_half = SCHEMES[job.main.resampler.name].kind == HALVES
        return Run(
            replace(plan, attrs=plan.attrs | {"resampling": job.main.resampler.name}, code=code),
            job,
            backend,
            engine=self.engine,
            skip_failures=self.on_error == "skip",
            advice_on_failure=_ON_FAILURE + _ON_FAILURE_OF_A_HALF * is_half,
        )

    def _plan_and_refits(
        self,
        cells: list[dict[str, Any]],
        chosen: list[models.Model],
        outcome: Outcome,
        seed: int,
    ) -> tuple[Plan, list[Refit]]:
        sample, estimators = self.data.sample(outcome), [model.estimator for model in chosen]
        described, modules = grid.candidates(cells, estimators)
        shared_modules = {UNSEEN} if sample.has_polars else set()
        inputs = self._fingerprints(outcome, shared_modules)
        refits = [
            Refit(
                estimator=model.estimator,
                sample=sample,
                outcome=outcome,
                threads=settings.threads_per_refit(),
                model=model,
                seed=seed,
                clusters=self.data.clusters,
                keeps_copies_together=self.inner_cv == "grouped",
                has_users_code=any(map(is_users, own_modules)),
            )
            for model, own_modules in zip(chosen, modules, strict=True)
        ]
        event = settle_event(estimators, outcome, self.event)
        has_grid = self.param_grid is not None or isinstance(self.source, Mapping)
        _, index_levels = self.data.points
        plan = Plan(
            kind=self.kind,
            seed=seed,
            inputs=inputs,
            candidates=described,
            has_grid=has_grid,
            axes={},
            known=self.data.known(outcome),
            attrs={
                "task": outcome.task,
                "metric": outcome.metric,
                "prediction_method": outcomes.method_name(outcome.method),
                "model": grid.title(self.source) if has_grid else described[0].title,
                "horizon": outcome.horizon,
                "n_training_rows": sample.n_rows,
                "index": index_levels,
                "outputs": self._output_names(outcome),
            },
            modules=tuple(own_modules | shared_modules for own_modules in modules),
            metadata=self.data.metadata(sample, event) | {"facts": self._facts(outcome, refits)},
        )
        return plan, refits

    def _facts(self, outcome: Outcome, refits: list[Refit]) -> dict[str, Any]:
        """What a report says of the run, which no number depends on."""
        return self.data.facts(outcome) | {"inner_cv": self._inner_cv(refits)}

    def _output_names(self, outcome: Outcome) -> list[str] | None:
        """The names of y's columns, if there are several and the model predicts each."""
        y = self.data.y
        has_outputs = outcome.method == "predict" and outcome.horizon is None
        has_names = has_outputs and isinstance(y, pd.DataFrame) and y.shape[1] > 1
        return [str(name) for name in y.columns] if has_names else None

    def _inner_cv(self, refits: list[Refit]) -> str | None:
        """How the models' own cross-validation split the rows, if any has one."""
        is_tuned = any(inner_cv.tuned_steps(refit.estimator) for refit in refits)
        return self.inner_cv if is_tuned else None

    def _fingerprints(self, outcome: Outcome, modules: set[str]) -> dict[str, dict[str, str]]:
        """Describe what every candidate shares, adding to ``modules`` the code that it runs."""
        inputs = {
            "task": describe(outcome.task),
            "prediction_method": public(outcome.method, modules),
            "inner_cv": describe(self.inner_cv),
            "scikit-learn's transform_output": describe(sklearn.get_config()["transform_output"]),
        }
        if outcome.horizon is not None:
            inputs["horizon"] = describe(outcome.horizon)
        if isinstance(self.source, Mapping):
            inputs["the way that the models are given"] = describe("by name")
        if self.param_grid is not None and models.is_estimator(self.source):
            inputs["estimator"] = public(models.make_model(self.source, {}).estimator)
        if self.store is not None:
            inputs |= self.data.fingerprints()
        return inputs
