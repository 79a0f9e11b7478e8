"""From a call's arguments to its plan: what audits and curves share, and in part searches."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import sklearn
from scipy import sparse

from dask_stability.api.data import Data, n_points_seen, task_of_outcome
from dask_stability.engine import Run, open_store, settings
from dask_stability.errors import InputError, check_option, is_column
from dask_stability.fitting import inner_cv
from dask_stability.fitting.job import Job
from dask_stability.fitting.refit import Refit
from dask_stability.store.backends import Backend
from dask_stability.study import grid, models, outcomes, users_code
from dask_stability.study.disclosure import public
from dask_stability.study.fingerprint import UNSEEN, describe, is_users
from dask_stability.study.follow_up import EVENT_STATUS, as_horizon, is_records
from dask_stability.study.function_model import FunctionModel
from dask_stability.study.outcomes import Outcome, Probabilities, RiskAtHorizon
from dask_stability.study.parts import final_model
from dask_stability.study.plan import Code, KnownArray
from dask_stability.study.rare import WITHHELD, common_classes, common_values
from dask_stability.study.resampling import GIVEN
from dask_stability.study.resampling.base import resolve_seed
from dask_stability.study.resampling.units import Units
from dask_stability.study.sample import Sample
from dask_stability.study.study import Design, Plan, Study
from dask_stability.study.tables import Table, as_class, conventional_event, plain_values


def store_and_seed(store: Any, random_state: Any) -> tuple[Backend | None, int, bool]:
    """The store's backend; the seed, by default a stored run's; and whether there is such a run."""
    backend, stored_seed = open_store(store)
    return backend, resolve_seed(random_state, stored_seed), stored_seed is not None


def make_plan(
    data: Data,
    sample: Sample,
    *,
    known: dict[str, KnownArray],
    modules: Iterable[frozenset[str]],
    attrs: Mapping[str, Any] = {},
    **fields: Any,
) -> Plan:
    """A `Plan`, with what any run takes from its tables: the index, and whether they are Polars."""
    labels, levels = data.points
    unseen = {UNSEEN} if sample.has_polars else set()
    return Plan(
        known=labels | known,
        attrs={"index": levels, **attrs},
        modules=tuple(own | unseen for own in modules),
        **fields,
    )


def code_of(
    estimators: Iterable[Any], modules: Iterable[frozenset[str]], also_given: Iterable[Any] = ()
) -> tuple[Code, ...]:
    """Fingerprint the user's code in each estimator. scikit-learn's own are not worth searching."""
    pairs = zip(estimators, modules, strict=True)
    return users_code.fingerprints((model if own else None for model, own in pairs), also_given)


def check_one_horizon(horizon: Any) -> None:
    if np.ndim(horizon):
        raise InputError("Only an audit takes several horizons. Pass one number.")


def settle_outcome(
    estimators: Sequence[Any],
    data: Data,
    *,
    task: str | None,
    method: Any,
    horizon: Any,
    event: Any,
) -> Outcome:
    """The kind of outcome that the arguments ask for, checked against y and the estimators."""
    if is_column(task):
        raise InputError(
            f"task must be a word, such as 'categorical'; got {type(task).__name__}. If these are "
            "the outcomes at X_eval, pass them by name, as y_eval=."
        )
    if task is not None:
        check_option("task", task, dict.fromkeys(kind.task for kind in outcomes.OUTCOMES))
    if isinstance(method, str) and method == "auto":
        is_one_column = horizon is None and prod(data.y.shape[1:]) == 1
        gives_risks = all(hasattr(estimator, "predict_proba") for estimator in estimators)
        has_risks = is_one_column and gives_risks and task in (None, Probabilities.task)
        method = "predict_proba" if has_risks else "predict"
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
        outcome = RiskAtHorizon(
            data.y, method, name=data.names.y, horizon=as_horizon(horizon), event=event
        )
    for estimator in estimators:
        outcome.check_model(estimator)
        if data.weights is not None:
            models.check_takes_weights(estimator)
    return outcome


def _uncensored(estimators: Sequence[Any], data: Data, task: str | None, method: Any) -> Outcome:
    said = {model.predicts for model in _of_functions(estimators)}
    has_risks = "risk" in said
    has_curves = any(hasattr(final_model(e), "predict_survival_function") for e in estimators)
    seems_censored = is_records(data.y) or (data.y.shape[1:] == (2,) and (has_risks or has_curves))
    asks_for_it = task == RiskAtHorizon.task or method == "predict_survival_function"
    if asks_for_it or (seems_censored and not callable(method)):
        raise InputError(
            "The outcome is a censored time. Pass horizon=, in the units of the times, to audit "
            "the risk of the event by then."
        )
    if has_risks and method == "predict":
        method = "predict_proba"
    declared, name = set(map(models.declared_task, estimators)), data.names.y
    if task is None and "numbers" in said:
        values = np.asarray(data.y)
        if values.dtype.kind in "biuf" and np.isin(values, [0, 1]).all():
            raise InputError(
                f"{name} holds only 0 and 1, but the FunctionModel predicts 'numbers'. Give it "
                "predicts='risk'; or, to score it as a regression, pass task='continuous'."
            )
    if task is None and len(declared - {None}) > 1:
        raise InputError("param_grid mixes classifiers and regressors. Audit them separately.")
    task = task or next(filter(None, declared), None)
    if task is None:
        task = "continuous" if callable(method) else task_of_outcome(plain_values(name, data.y))
    if task is None:
        raise InputError(
            f"Neither the estimator nor {name} shows whether these are classes or quantities. "
            "Pass task='categorical' or task='continuous'."
        )
    kind = outcomes.kind_for(task, outcomes.method_name(method))
    if kind is outcomes.Labels and "continuous" in declared:
        raise InputError("task is 'categorical', but the model is a regressor. Leave task out.")
    return kind(data.y, method, name=name)


def _of_functions(estimators: Sequence[Any]) -> list[FunctionModel]:
    return [model for model in map(final_model, estimators) if isinstance(model, FunctionModel)]


_OF_DATA = "X_eval", "y_eval", "groups", "strata", "sites", "names"
_ON_FAILURE = "To count such refits and leave them out, pass on_error='skip'."
_ON_FAILURE_OF_A_HALF = (
    " If half of the rows are too few for the model, pass resampling='bootstrap'."
)


@dataclass(frozen=True, kw_only=True)
class Request:
    """The arguments of a call that refits the user's whole model, under their public names."""

    kind: ClassVar[str]  # of the run

    model: Any
    data: Data
    task: str | None
    random_state: Any
    prediction_method: str | Callable[[Any, Any], Any]
    param_grid: Any
    inner_cv: str = "grouped"
    on_error: str = "raise"
    engine: str = "auto"
    store: Any = None
    event: Any = None
    horizon: Any = None

    @classmethod
    def of(cls, X: Any, y: Any, sample_weight: Any, **arguments: Any) -> Self:
        """Take all the arguments of a public call, and check its tables."""
        of_data = {name: arguments.pop(name) for name in _OF_DATA if name in arguments}
        return cls(data=Data.check(X, y, weights=sample_weight, **of_data), **arguments)

    def __post_init__(self) -> None:
        check_option("inner_cv", self.inner_cv, ("grouped", "naive"))
        check_option("on_error", self.on_error, ("raise", "skip"))
        check_option("engine", self.engine, ("auto", "sklearn"))

    @cached_property
    def candidates(self) -> tuple[list[dict[str, Any]], list[models.Model]]:
        """The cells of the grid, and their models."""
        return models.make_models(self.model, self.param_grid)

    @property
    def estimators(self) -> list[Any]:
        return [model.estimator for model in self.candidates[1]]

    @cached_property
    def outcome(self) -> Outcome:
        return settle_outcome(
            self.estimators,
            self.data,
            task=self.task,
            method=self.prediction_method,
            horizon=self.horizon,
            event=self.event,
        )

    @cached_property
    def units(self) -> Units:
        data, classes, event = self.data, self.outcome.classes, None
        codes, is_one_column = self.outcome.class_codes, data.y.shape[1:] in ((), (1,))
        if self._named_class is not None and classes is not None and is_one_column:
            event = classes.tolist().index(as_class("event", self.event, classes.tolist()))
        return Units(
            n_rows=len(data.y), clusters=data.clusters, strata=data.strata, codes=codes, event=event
        )

    @property
    def _named_class(self) -> Any:
        """With a horizon, ``event`` is a status, and the event is always class 1."""
        return self.event if self.horizon is None else None

    @property
    def tests(self) -> dict[str, Data]:
        """The test sets, by name, at which every fit predicts as well."""
        return {}

    def _start(self, plan: Plan, job: Job, backend: Backend | None) -> Run:
        estimators = (own.estimator for own in job.candidates)
        code = plan.code or code_of(estimators, plan.modules, job.also_given)
        is_half = plan.study.design.scheme.is_subsample
        return Run(
            replace(plan, code=code),
            job,
            backend,
            engine=self.engine,
            skip_failures=self.on_error == "skip",
            advice_on_failure=_ON_FAILURE + _ON_FAILURE_OF_A_HALF * is_half,
        )

    def _plan_and_refits(self, resampling: str, seed: int) -> tuple[Plan, list[Refit]]:
        """The plan, and what refits each candidate. ``resampling`` is a key of ``SCHEMES``."""
        data, outcome, (cells, chosen) = self.data, self.outcome, self.candidates
        sample = Sample(
            X=data.for_model.X,
            y=data.for_model.y,
            points=tuple(each.for_model.X_eval for each in (data, *self.tests.values())),
            target=outcome.target,
            classes=outcome.classes,
            weights=data.weights,
            horizon=outcome.horizon,
            follow_up=outcome.follow_up,
        )
        described, modules = grid.candidates(cells, self.estimators)
        shared_modules = set[str]()
        inputs = self._fingerprints(shared_modules)
        refits = [
            Refit(
                estimator=model.estimator,
                sample=sample,
                outcome=outcome,
                threads=settings.threads_per_refit(),
                model=model,
                seed=seed,
                clusters=data.clusters,
                keeps_copies_together=self.inner_cv == "grouped",
                has_users_code=any(map(is_users, own_modules)),
            )
            for model, own_modules in zip(chosen, modules, strict=True)
        ]
        has_grid = self.param_grid is not None or isinstance(self.model, Mapping)
        title = grid.title(self.model) if has_grid else described[0].title
        study = self._study(title, resampling)
        plan = make_plan(
            data,
            sample,
            kind=self.kind,
            study=study,
            seed=seed,
            inputs=inputs,
            candidates=described,
            has_grid=has_grid,
            axes={},
            known=self._known_at(data),
            modules=(own | shared_modules for own in modules),
            metadata={"facts": self._facts()},
        )
        return plan, refits

    def _known_at(self, data: Data) -> dict[str, KnownArray]:
        """What a store keeps of the evaluation rows of these data."""
        known = self.outcome.at_points(data.y_eval, data.eval_weights, data.names.y_eval)
        if data.eval_clusters is not None:
            known["resampled_cluster"] = KnownArray(("point",), data.eval_clusters)
        return known

    def _study(self, title: str, resampling: str) -> Study:
        data, y, estimators, outcome = self.data, self.data.y, self.estimators, self.outcome
        has_outputs = outcome.method == "predict" and not outcome.is_censored
        has_names = has_outputs and isinstance(y, pd.DataFrame) and y.shape[1] > 1
        event, event_by = _event(estimators, outcome, self._named_class, data.last_level)
        may_be_scored = (
            self.kind == "audit" and data.y_eval is not None and data.X_eval is not data.X
        )
        strata_fix_outcome = False
        if data.strata is not None and outcome.class_codes is not None:
            n_classes = pd.DataFrame(outcome.class_codes).groupby(data.strata).nunique()
            strata_fix_outcome = bool(n_classes.max(axis=None) == 1)
        return Study(
            model=title,
            outcome=type(outcome),
            prediction_method=outcomes.method_name(outcome.method),
            n_classes=0 if outcome.classes is None else len(outcome.classes),
            event=event,
            event_by=event_by,
            horizon=outcome.horizon,
            competing=_competing_statuses(outcome),
            tests=tuple(self.tests),
            outputs=tuple(map(str, y.columns)) if has_names else (),
            design=Design(
                resampling=resampling,
                n_rows=len(y),
                at_training_rows=data.X_eval is data.X,
                points_are_named=data.points_are_named and data.X_eval is data.X,
                points_were_seen=n_points_seen(data) > 0 if may_be_scored else None,
                has_clusters=resampling != GIVEN and data.clusters is not None,
                n_groups=None if data.clusters is None else int(data.clusters.max()) + 1,
                has_strata=data.strata is not None,
                n_strata=None if data.strata is None else int(data.strata.max()) + 1,
                strata_fix_outcome=strata_fix_outcome,
                is_weighted=data.weights is not None,
                n_weighted_rows=None if data.weights is None else int(np.sum(data.weights > 0)),
                inner_cv=self.inner_cv if any(map(inner_cv.tuned_steps, estimators)) else None,
            ),
        )

    def _facts(self) -> dict[str, Any]:
        """What a report says of the training data. Of its values, this names only classes."""
        X, y, outcome = self.data.X, self.data.y, self.outcome
        if sparse.issparse(X):
            is_missing = sparse.csr_array((np.isnan(X.data), X.indices, X.indptr), X.shape)
        else:
            is_missing = np.asarray(pd.isna(X)).reshape(len(X), -1)
        n_missing = np.ravel(is_missing.sum(axis=1))
        names = y.columns if isinstance(y, pd.DataFrame) else [getattr(y, "name", None)]
        return {
            "outcome_names": [str(name) for name in names if name is not None],
            "n_predictors": prod(X.shape[1:]),
            "n_missing_values": int(n_missing.sum()),
            "n_incomplete_rows": int(np.count_nonzero(n_missing)),
            "common_classes": common_classes(outcome.classes, outcome.class_codes),
        } | _event_status(y, outcome)

    def _fingerprints(self, modules: set[str]) -> dict[str, dict[str, str]]:
        """Describe what every candidate shares, adding to ``modules`` the code that it runs."""
        outcome = self.outcome
        inputs = {
            "task": describe(outcome.task),
            "prediction_method": public(outcome.method, modules),
            "inner_cv": describe(self.inner_cv),
            "scikit-learn's transform_output": describe(sklearn.get_config()["transform_output"]),
        }
        if outcome.horizon is not None:
            inputs["horizon"] = describe(outcome.horizon)
        if isinstance(outcome, RiskAtHorizon) and outcome.statuses:
            inputs["event"] = describe(outcome.statuses.event)
        if isinstance(self.model, Mapping):
            inputs["the way that the models are given"] = describe("by name")
        if self.param_grid is not None and models.is_estimator(self.model):
            inputs["estimator"] = public(models.make_model(self.model, {}).estimator)
        if self.store is not None:
            inputs |= self.data.fingerprints()
        return inputs


def _event(
    estimators: Sequence[Any], outcome: Outcome, event: Any, last_level: Any
) -> tuple[Any, str]:
    """The class that risks are about, and whether an "argument" or the outcome's "order" names it.

    By default it is the class whose risk a FunctionModel gives.
    """
    if outcome.classes is None:
        if event is not None:
            raise InputError("event names a class, but the task is 'continuous'. Leave it out.")
        return None, ""
    classes = outcome.classes.tolist()
    of_risks = [model for model in _of_functions(estimators) if model.predicts == "risk"]
    said = set() if outcome.is_censored else {model.event for model in of_risks}
    if None in said and event is not None and event != conventional_event(classes):
        raise InputError(
            f"The audit's event is {event!r}, but nothing says whose risk the FunctionModel gives. "
            "Pass event= to FunctionModel too."
        )
    event = said.pop() if event is None and len(said) == 1 else event
    if event is not None:
        return as_class("event", event, classes), "argument"
    return (as_class("y", last_level, classes), "order") if last_level in classes else (None, "")


def _competing_statuses(outcome: Outcome) -> tuple[str, ...]:
    """As a report may name them."""
    if outcome.follow_up is None or outcome.follow_up.competing is None:
        return ()
    common = common_values(outcome.follow_up.competing)
    return tuple(
        f"{WITHHELD[:-1]} {number})"
        if isinstance(status, str) and number not in common
        else str(status)
        for number, status in enumerate(outcome.competing, 1)
    )


def _event_status(y: Table, outcome: Outcome) -> dict[str, str]:
    """The column and value that mean the event, where a censored outcome codes it as 1.

    Booleans may have been made from any status, which is known only if their maker says.
    """
    if not isinstance(outcome, RiskAtHorizon):
        return {}
    if isinstance(y, pd.DataFrame) and EVENT_STATUS in y.attrs:
        return dict(y.attrs[EVENT_STATUS])
    if outcome.statuses:
        return {"event_status": f"{outcome.statuses.column} = {outcome.statuses.event}"}
    for name, column in y.items() if isinstance(y, pd.DataFrame) else ():
        if column.dtype.kind in "iuf" and np.array_equal(column, outcome.follow_up.had_event):
            return {"event_status": f"{name} = 1"}
    return {}
