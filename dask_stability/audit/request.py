"""Turn the arguments of an audit into a plan, and run it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import pandas as pd
import sklearn
import xarray as xr

from dask_stability import settings
from dask_stability.audit.data import AuditData
from dask_stability.audit.outcome import settle_event, settle_outcome
from dask_stability.audit.precision import until_precise
from dask_stability.audit.scoring import Scoring
from dask_stability.disclosure import public
from dask_stability.engine import Run, check_room, open_store
from dask_stability.errors import InputError, RefitError, check_count, check_option
from dask_stability.fingerprint import describe, describe_data, digest, is_users
from dask_stability.fitting import inner_cv, recorders
from dask_stability.fitting.job import Job
from dask_stability.fitting.refit import Refit
from dask_stability.inputs import grid, models, outcomes
from dask_stability.inputs.outcomes import Outcome
from dask_stability.plan import Plan
from dask_stability.resampling.base import RowResampler
from dask_stability.resampling.bootstrap import Bootstrap
from dask_stability.resampling.given import GivenResamples
from dask_stability.resampling.seeds import resolve_seed
from dask_stability.results.audit import audit_dataset, check_out_of_bag
from dask_stability.results.common import warn_of_failures

_ON_FAILURE = "To count such refits and leave them out, pass on_error='skip'."


@dataclass(frozen=True, kw_only=True)
class AuditRequest:
    """The arguments of ``bootstrap_predictions``, and a scorer for the fits on all rows."""

    source: Any
    data: AuditData
    task: str | None
    n_bootstrap: int
    random_state: Any
    method: str | Callable[[Any, Any], Any]
    param_grid: Any
    inner_cv: str
    on_error: str
    engine: str
    store: Any
    resamples: Any = None
    precision: float | None = None
    event: Any = None
    horizon: Any = None
    out_of_bag: bool | str = "auto"
    scoring: Scoring | None = None

    def run(self) -> xr.Dataset:
        self._check_options()
        cells, chosen = models.make_models(self.source, self.param_grid)
        estimators = [model.estimator for model in chosen]
        outcome = settle_outcome(
            estimators, self.data, task=self.task, method=self.method, horizon=self.horizon
        )
        if self.inner_cv == "grouped":
            inner_cv.warn_of_unreachable_splits(estimators, len(self.data.y))
        given = None
        if self.resamples is not None:
            codes = None if outcome.classes is None else outcome.target
            given = GivenResamples(self.resamples, len(self.data.y), codes)
        cap = len(given.resamples) if given else check_count("n_bootstrap", self.n_bootstrap, 2)
        backend, stored_seed = open_store(self.store)
        if stored_seed is None and not (backend and self.precision):
            least_bytes = 1 if "bootstrap" in outcome.coded_fields else 8
            check_room(cap * len(cells) * len(self.data.index) * least_bytes, backend)
        seed = resolve_seed(self.random_state, stored_seed)
        resampler = given or self._bootstrap(outcome, cap, seed)
        plan, job = self._plan_and_job(cells, chosen, outcome, resampler, seed)
        with Run(
            plan,
            job,
            backend,
            capacity=cap,
            engine=self.engine,
            skip_failures=self.on_error == "skip",
            advice_on_failure=_ON_FAILURE,
        ) as run:

            def audit_of(n_refits: int) -> xr.Dataset:
                return audit_dataset(run.complete(n_refits), self.data.index, self.out_of_bag)

            audit = (
                until_precise(audit_of, self.precision, cap) if self.precision else audit_of(cap)
            )
        if audit.sizes["refit"] < 2:
            raise RefitError(
                f"Fewer than 2 refits succeeded. The first failure was {audit.failures[0]}"
            )
        warn_of_failures(audit)
        return audit

    def _check_options(self) -> None:
        check_option("inner_cv", self.inner_cv, ("grouped", "naive"))
        check_option("on_error", self.on_error, ("raise", "skip"))
        check_option("engine", self.engine, ("auto", "sklearn"))
        check_out_of_bag(self.out_of_bag, self.data.X_eval is self.data.X)
        if self.resamples is not None and self.data.strata is not None:
            raise InputError("resamples are drawn already, so strata would do nothing. Pass one.")
        if self.horizon is not None and self.event is not None:
            raise InputError("With a horizon, the event is the one in y_train. Leave event out.")
        precision = self.precision
        if precision is not None and not (isinstance(precision, Real) and 0 < precision < 1):
            raise InputError(
                f"precision must lie between 0 and 1, such as 0.02; got {precision!r}."
            )

    def _bootstrap(self, outcome: Outcome, count: int, seed: int) -> Bootstrap:
        codes = None if outcome.classes is None else outcome.target
        n_rows, clusters = len(self.data.y), self.data.clusters
        return Bootstrap(
            n_rows=n_rows,
            count=count,
            seed=seed,
            clusters=clusters,
            codes=codes,
            strata=self.data.strata,
        )

    def _plan_and_job(
        self,
        cells: list[dict[str, Any]],
        chosen: list[models.Model],
        outcome: Outcome,
        resampler: RowResampler,
        seed: int,
    ) -> tuple[Plan, Job]:
        sample, y, shared_modules = self.data.sample(outcome), self.data.y, set[str]()
        described, modules = grid.candidates(cells, [model.estimator for model in chosen])
        inputs = self._fingerprints(outcome, resampler, shared_modules)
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
        kept = [recorders.Original(self.scoring), recorders.Predictions({"bootstrap": "point"})]
        if sample.predicts_at_training_rows:
            kept.append(recorders.Counts("uint8" if self.resamples is None else "uint32"))
        event = settle_event([model.estimator for model in chosen], outcome, self.event)
        has_grid = self.param_grid is not None or isinstance(self.source, Mapping)
        has_outputs = outcome.method == "predict" and outcome.horizon is None
        has_names = has_outputs and isinstance(y, pd.DataFrame) and y.shape[1] > 1
        plan = Plan(
            kind="audit",
            seed=seed,
            inputs=inputs,
            candidates=tuple(
                replace(candidate, fixes=refit.fixes())
                for candidate, refit in zip(described, refits, strict=True)
            ),
            has_grid=has_grid,
            axes={},
            known=self.data.known(outcome),
            attrs={
                "task": outcome.task,
                "metric": outcome.metric,
                "prediction_method": outcomes.method_name(outcome.method),
                "model": grid.title(self.source) if has_grid else described[0].title,
                "resampling": resampler.name,
                "horizon": outcome.horizon,
                "n_training_rows": sample.n_rows,
                "index": self.data.points[1],
                "outputs": [str(name) for name in y.columns] if has_names else None,
            },
            modules=tuple(own_modules | shared_modules for own_modules in modules),
            remarks=self.data.remarks(sample, event)
            | {"facts": self.data.facts(outcome) | {"inner_cv": self._inner_cv(refits)}},
        )
        also_given = self.method, self.scoring and self.scoring.scorer
        return plan, Job(
            resampler=resampler, candidates=refits, recorders=kept, also_given=also_given
        )

    def _inner_cv(self, refits: list[Refit]) -> str | None:
        """How the models' own cross-validation split the rows, if any has one."""
        is_tuned = any(inner_cv.tuned_steps(refit.estimator) for refit in refits)
        return self.inner_cv if is_tuned else None

    def _fingerprints(
        self, outcome: Outcome, resampler: RowResampler, modules: set[str]
    ) -> dict[str, dict[str, str]]:
        """Describe what every candidate shares, adding to ``modules`` the code that it runs."""
        inputs = {
            "task": describe(outcome.task),
            "prediction_method": public(outcome.method, modules),
            "inner_cv": describe(self.inner_cv),
            "scoring": self.scoring.describe(modules) if self.scoring else describe(None),
            "scikit-learn's transform_output": describe(sklearn.get_config()["transform_output"]),
        }
        if outcome.horizon is not None:
            inputs["horizon"] = describe(outcome.horizon)
        if isinstance(self.source, Mapping):
            inputs["the way that the models are given"] = describe("by name")
        if self.param_grid is not None and models.is_estimator(self.source):
            inputs["estimator"] = public(models.make_model(self.source, {}).estimator)
        if self.store is not None:
            rows = None
            if isinstance(resampler, GivenResamples):
                rows = [describe_data(resampler.rows(i)) for i in range(len(resampler.resamples))]
            inputs |= self.data.fingerprints() | {"resamples": {"": digest(rows)}}
        return inputs
