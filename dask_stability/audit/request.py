"""Turn the arguments of an audit into a plan, and run it."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import sklearn
import xarray as xr

from dask_stability import grid
from dask_stability.audit import models
from dask_stability.audit.data import AuditData, choose_metric
from dask_stability.audit.dataset import audit_dataset, check_out_of_bag
from dask_stability.audit.precision import until_precise
from dask_stability.audit.scoring import Scoring
from dask_stability.engine import Run, check_room, open_store
from dask_stability.errors import InputError, RefitError, check_count, check_option
from dask_stability.fingerprint import describe, describe_data, digest
from dask_stability.fitters.refits import Model, Refits
from dask_stability.fitters.sample import Sample
from dask_stability.plan import LABELS, Plan
from dask_stability.resampling import Bootstrap, GivenResamples, Resampler, resolve_seed
from dask_stability.results import warn_of_failures


@dataclass(frozen=True)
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
        given = None if self.resamples is None else GivenResamples(self.resamples, len(self.data.y))
        cap = len(given.resamples) if given else check_count("n_bootstrap", self.n_bootstrap, 2)
        cells = grid.expand(self.param_grid)
        chosen = [
            models.make_model(self.source, cell, self.inner_cv == "grouped") for cell in cells
        ]
        task, metric = self._settle_task(chosen)
        sample = self.data.sample(task, callable(self.method))
        backend, stored_seed = open_store(self.store)
        if stored_seed is None and not (backend and self.precision):
            least = cap * len(cells) * len(self.data.index) * (1 if metric == LABELS else 8)
            check_room(least, backend)
        seed = resolve_seed(self.random_state, stored_seed)
        plan = self._plan(cells, chosen, sample, seed, task, metric, given)
        job = self._job(chosen, sample, given or self._bootstrap(sample, cap, seed), seed, metric)
        skips = self.on_error == "skip"
        with Run(plan, job, backend, capacity=cap, engine=self.engine, skip_failures=skips) as run:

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

    def _settle_task(self, chosen: list[Model]) -> tuple[str, str]:
        declared = {models.declared_task(model.estimator) for model in chosen}
        task = self.task
        if task is None:
            task = self.data.infer_task(declared, callable(self.method))
        metric = choose_metric(task, self.method)
        if metric == LABELS and "continuous" in declared:
            raise InputError("task is 'categorical', but the model is a regressor. Leave task out.")
        for model in chosen:
            models.check_model(model, self.method, self.data.weights is not None)
        if self.inner_cv == "grouped":
            models.warn_of_unreachable_splits(chosen, len(self.data.y))
        return task, metric

    def _bootstrap(self, sample: Sample, count: int, seed: int) -> Bootstrap:
        classes = None if sample.classes is None else sample.target
        if classes is not None and classes.ndim > 1:
            classes = np.unique(classes, axis=0, return_inverse=True)[1].ravel()
        return Bootstrap(sample.n_rows, count, seed, self.data.clusters, classes)

    def _job(
        self, chosen: list[Model], sample: Sample, resampler: Resampler, seed: int, metric: str
    ) -> Refits:
        data, counts = self.data, None
        if sample.predicts_at_training_rows:
            counts = "uint8" if self.resamples is None else "uint32"
        return Refits(
            sample,
            chosen,
            resampler,
            data.clusters,
            self.method,
            metric,
            seed,
            counts,
            self.scoring,
        )

    def _plan(
        self,
        cells: list[dict[str, Any]],
        chosen: list[Model],
        sample: Sample,
        seed: int,
        task: str,
        metric: str,
        given: GivenResamples | None,
    ) -> Plan:
        user_modules: set[str] = set()
        candidates = grid.candidates(cells, [model.estimator for model in chosen], user_modules)
        inputs = {
            "task": describe(task),
            "prediction_method": describe(self.method, user_modules),
            "inner_cv": describe(self.inner_cv),
            "scoring": self.scoring.describe(user_modules) if self.scoring else describe(None),
            "scikit-learn's transform_output": describe(sklearn.get_config()["transform_output"]),
        }
        has_grid = self.param_grid is not None
        if has_grid and models.is_estimator(self.source):
            inputs["estimator"] = describe(models.make_model(self.source, {}, False).estimator)
        if self.store is not None:
            rows = given and [describe_data(given.rows(i)) for i in range(len(given.resamples))]
            inputs |= self.data.fingerprints() | {"resamples": {"": digest(rows)}}
        y = self.data.y
        has_names = self.method == "predict" and isinstance(y, pd.DataFrame) and y.shape[1] > 1
        unit = "rows" if self.data.clusters is None else "clusters"
        attrs = {
            "task": task,
            "metric": metric,
            "prediction_method": self.method if isinstance(self.method, str) else "callable",
            "model": grid.title(self.source) if has_grid else candidates[0].title,
            "resampling": "given" if given else unit,
            "n_training_rows": sample.n_rows,
            "index": self.data.points[1],
            "outputs": [str(name) for name in y.columns] if has_names else None,
        }
        return Plan(
            kind="audit",
            seed=seed,
            inputs=inputs,
            candidates=candidates,
            has_grid=has_grid,
            n_splits=None,
            labels=self.data.labels(sample),
            attrs=attrs,
            user_modules=frozenset(user_modules),
            remarks=self.data.remarks(sample, self.event),
        )
