"""Turn the arguments of an audit into a plan, and run it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import xarray as xr

from dask_stability.audit.planning import Request
from dask_stability.audit.precision import until_precise
from dask_stability.audit.record import ToRecord
from dask_stability.audit.resampling import AUTO, Resampling
from dask_stability.audit.scoring import Scoring
from dask_stability.engine import Run, check_room, open_store
from dask_stability.engine.tasks import Made
from dask_stability.errors import InputError, RefitError, check_count, check_option
from dask_stability.fingerprint import describe, describe_data, digest
from dask_stability.fitting import recorders
from dask_stability.fitting.job import Job
from dask_stability.fitting.refit import Refit
from dask_stability.inputs import models
from dask_stability.inputs.outcomes import Outcome
from dask_stability.plan import Plan
from dask_stability.resampling import BOOTSTRAP, HALVES
from dask_stability.resampling.base import Resampler
from dask_stability.resampling.given import GivenResamples
from dask_stability.resampling.halves import LEAST_UNITS
from dask_stability.resampling.seeds import resolve_seed
from dask_stability.results.audit import audit_dataset, check_out_of_bag
from dask_stability.results.copies import NO_COPIES


@dataclass(frozen=True, kw_only=True)
class AuditRequest(Request):
    """The arguments of ``bootstrap_predictions``, and a scorer for the fits on all rows."""

    kind = "audit"

    n_bootstrap: int
    resampling: str = AUTO
    resamples: Any = None
    precision: float | None = None
    out_of_bag: bool | str = "auto"
    scoring: Scoring | None = None
    record: Any = None

    def _complete(
        self, cells: list[dict[str, Any]], chosen: list[models.Model], outcome: Outcome
    ) -> xr.Dataset:
        to_record, given = ToRecord.check(self.record), self._given(outcome)
        cap = len(given.resamples) if given else check_count("n_bootstrap", self.n_bootstrap, 2)
        backend, stored_seed = open_store(self.store)
        may_stop_early = backend and self.precision
        if stored_seed is None and not may_stop_early:
            least_bytes = 1 if "bootstrap" in outcome.coded_fields else 8  # a class, or a float
            check_room(cap * len(cells) * len(self.data.index) * least_bytes, backend)
        seed = resolve_seed(self.random_state, stored_seed)
        plan, refits = self._plan_and_refits(cells, chosen, outcome, seed)
        plan, resampling = self._with_resamples(plan, given), self._resampling(outcome, seed)
        if given:
            plan, job = to_record.added_to(plan, self._job(given, refits), backend)
            with self._start(plan, job, backend, cap) as run:
                return self._finish(run, {})
        first_kind = resampling.first_kind(plan, backend)
        job = self._job(resampling.resampler(first_kind, cap), refits)
        plan, job = to_record.added_to(plan, resampling.ready_for_trial(plan, job), backend)
        with self._start(plan, job, backend, cap) as run:
            kind, made = resampling.settle(run)
            if kind == first_kind:
                return self._finish(run, made)
        # Nothing is written yet. Kernels are judged on a run's own draws, so this one starts anew.
        plan = replace(run.plan, remarks=run.tensor.manifest.remarks)
        job = replace(job, resampler=resampling.resampler(kind, cap))
        with self._start(plan, job, backend, cap) as run:
            return self._finish(run, made)

    def _finish(self, run: Run, made: Mapping[tuple[int, int], Made]) -> xr.Dataset:
        """``made`` are refits that a trial has fitted already."""

        def audit_of(n_refits: int) -> xr.Dataset:
            return audit_dataset(run.complete(n_refits), self.data.index, self.out_of_bag)

        run.ledger.made, cap = made, run.capacity
        audit = until_precise(audit_of, self.precision, cap) if self.precision else audit_of(cap)
        if audit.sizes["refit"] < 2:
            raise RefitError(
                f"Fewer than 2 refits succeeded. The first failure was {audit.failures[0]}"
            )
        return audit

    def planned(self) -> tuple[Plan, Job]:
        """What ``run`` would fit, without a store, for a given kind of draw and a given seed."""
        cells, chosen, outcome = self._settle()
        plan, refits = self._plan_and_refits(cells, chosen, outcome, self.random_state)
        resampling = self._resampling(outcome, self.random_state)
        resampler = self._given(outcome) or resampling.resampler(self.resampling, self.n_bootstrap)
        return plan, self._job(resampler, refits)

    def _resampling(self, outcome: Outcome, seed: int) -> Resampling:
        asked, clusters = self.resampling, self.data.clusters
        n_units = len(self.data.y) if clusters is None else clusters.max() + 1
        if asked == AUTO and (self.inner_cv == "naive" or n_units < LEAST_UNITS):
            asked = BOOTSTRAP
        return Resampling(asked=asked, data=self.data, codes=outcome.class_codes, seed=seed)

    def _with_resamples(self, plan: Plan, given: GivenResamples | None) -> Plan:
        """The plan, with what a store must know of the caller's own resamples."""
        if given and not given.has_copies:
            plan = replace(plan, remarks=plan.remarks | {NO_COPIES: True})
        if self.store is None:
            return plan
        rows = given and [describe_data(given.rows(i)) for i in range(len(given.resamples))]
        return replace(plan, inputs=plan.inputs | {"resamples": {"": digest(rows)}})

    def _given(self, outcome: Outcome) -> GivenResamples | None:
        if self.resamples is None:
            return None
        return GivenResamples(self.resamples, n_rows=len(self.data.y), codes=outcome.class_codes)

    def _check_options(self) -> None:
        super()._check_options()
        check_option("resampling", self.resampling, (AUTO, BOOTSTRAP, HALVES))
        check_out_of_bag(self.out_of_bag, self.data.X_eval is self.data.X)
        if self.resamples is not None and self.data.strata is not None:
            raise InputError("resamples are drawn already, so strata would do nothing. Pass one.")
        if self.resamples is not None and self.resampling == HALVES:
            raise InputError("resamples are drawn already, so leave resampling out.")
        precision = self.precision
        if precision is not None and not (isinstance(precision, Real) and 0 < precision < 1):
            raise InputError(
                f"precision must lie between 0 and 1, such as 0.02; got {precision!r}."
            )

    def _job(self, resampler: Resampler, refits: list[Refit]) -> Job:
        kept = [recorders.Original(self.scoring), recorders.Predictions({"bootstrap": "point"})]
        if refits[0].sample.predicts_at_training_rows:
            kept.append(recorders.Counts("uint8" if self.resamples is None else "uint32"))
        also_given = self.method, self.scoring and self.scoring.scorer
        return Job(resampler=resampler, candidates=refits, recorders=kept, also_given=also_given)

    def _facts(self, outcome: Outcome, refits: list[Refit]) -> dict[str, Any]:
        facts = super()._facts(outcome, refits)
        if self.scoring and isinstance(self.scoring.scorer, str):
            facts["score_name"] = self.scoring.scorer
        return facts

    def _fingerprints(self, outcome: Outcome, modules: set[str]) -> dict[str, dict[str, str]]:
        inputs = super()._fingerprints(outcome, modules)
        inputs["scoring"] = self.scoring.describe(modules) if self.scoring else describe(None)
        return inputs
