"""Turn the arguments of an audit into a plan, and run it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import pandas as pd
import sklearn
import xarray as xr

from dask_stability import settings
from dask_stability.audit.data import AuditData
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
    out_of_bag: bool | str = "auto"
    scoring: Scoring | None = None

    def run(self) -> xr.Dataset:
        self._check_options()
        cells = grid.expand(self.param_grid)
        chosen = [models.make_model(self.source, cell) for cell in cells]
        outcome = self._outcome(chosen)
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
        precision = self.precision
        if precision is not None and not (isinstance(precision, Real) and 0 < precision < 1):
            raise InputError(
                f"precision must lie between 0 and 1, such as 0.02; got {precision!r}."
            )

    def _outcome(self, chosen: list[models.Model]) -> Outcome:
        declared = {models.declared_task(model.estimator) for model in chosen}
        task = self.task
        if task is None:
            task = self.data.infer_task(declared, callable(self.method))
        kind = outcomes.kind_for(task, outcomes.method_name(self.method))
        if kind is outcomes.Labels and "continuous" in declared:
            raise InputError("task is 'categorical', but the model is a regressor. Leave task out.")
        for model in chosen:
            models.check_model(model, self.method, self.data.weights is not None)
        if self.inner_cv == "grouped":
            inner_cv.warn_of_unreachable_splits([m.estimator for m in chosen], len(self.data.y))
        return kind(self.data.y, self.method, name="y_train")

    def _bootstrap(self, outcome: Outcome, count: int, seed: int) -> Bootstrap:
        codes = None if outcome.classes is None else outcome.target
        n_rows, clusters = len(self.data.y), self.data.clusters
        return Bootstrap(n_rows=n_rows, count=count, seed=seed, clusters=clusters, codes=codes)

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
        has_grid = self.param_grid is not None
        has_names = self.method == "predict" and isinstance(y, pd.DataFrame) and y.shape[1] > 1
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
                "prediction_method": outcomes.method_name(self.method),
                "model": grid.title(self.source) if has_grid else described[0].title,
                "resampling": resampler.name,
                "n_training_rows": sample.n_rows,
                "index": self.data.points[1],
                "outputs": [str(name) for name in y.columns] if has_names else None,
            },
            modules=tuple(own_modules | shared_modules for own_modules in modules),
            remarks=self.data.remarks(sample, self.event),
        )
        also_given = self.method, self.scoring and self.scoring.scorer
        return plan, Job(
            resampler=resampler, candidates=refits, recorders=kept, also_given=also_given
        )

    def _fingerprints(
        self, outcome: Outcome, resampler: RowResampler, modules: set[str]
    ) -> dict[str, dict[str, str]]:
        """Describe what every candidate shares, adding to ``modules`` the code that it runs."""
        inputs = {
            "task": describe(outcome.task),
            "prediction_method": public(self.method, modules),
            "inner_cv": describe(self.inner_cv),
            "scoring": self.scoring.describe(modules) if self.scoring else describe(None),
            "scikit-learn's transform_output": describe(sklearn.get_config()["transform_output"]),
        }
        if self.param_grid is not None and models.is_estimator(self.source):
            inputs["estimator"] = public(models.make_model(self.source, {}).estimator)
        if self.store is not None:
            rows = None
            if isinstance(resampler, GivenResamples):
                rows = [describe_data(resampler.rows(i)) for i in range(len(resampler.resamples))]
            inputs |= self.data.fingerprints() | {"resamples": {"": digest(rows)}}
        return inputs
