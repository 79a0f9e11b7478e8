"""Turn the arguments of an audit into a plan, and run it."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import xarray as xr

from dask_stability.audit.planning import Request
from dask_stability.audit.precision import until_precise
from dask_stability.audit.record import ToRecord
from dask_stability.audit.scoring import Scoring
from dask_stability.engine import check_room, open_store
from dask_stability.errors import InputError, RefitError, check_count
from dask_stability.fingerprint import describe, describe_data, digest
from dask_stability.fitting import recorders
from dask_stability.fitting.job import Job
from dask_stability.fitting.refit import Refit
from dask_stability.inputs import models
from dask_stability.inputs.outcomes import Outcome
from dask_stability.plan import Plan
from dask_stability.resampling.base import Resampler
from dask_stability.resampling.bootstrap import Bootstrap
from dask_stability.resampling.given import GivenResamples
from dask_stability.resampling.seeds import resolve_seed
from dask_stability.results.audit import audit_dataset, check_out_of_bag


@dataclass(frozen=True, kw_only=True)
class AuditRequest(Request):
    """The arguments of ``bootstrap_predictions``, and a scorer for the fits on all rows."""

    kind = "audit"

    n_bootstrap: int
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
        resampler = given or self._bootstrap(outcome, cap, seed)
        plan, refits = self._plan_and_refits(cells, chosen, outcome, resampler, seed)
        plan, job = to_record.added_to(plan, self._job(resampler, refits), backend)
        with self._start(plan, job, backend, cap) as run:

            def audit_of(n_refits: int) -> xr.Dataset:
                return audit_dataset(run.complete(n_refits), self.data.index, self.out_of_bag)

            audit = (
                until_precise(audit_of, self.precision, cap) if self.precision else audit_of(cap)
            )
        if audit.sizes["refit"] < 2:
            raise RefitError(
                f"Fewer than 2 refits succeeded. The first failure was {audit.failures[0]}"
            )
        return audit

    def planned(self) -> tuple[Plan, Job]:
        """What ``run`` would fit, without a store, for an integer ``random_state``."""
        cells, chosen, outcome = self._settle()
        seed = self.random_state
        resampler = self._given(outcome) or self._bootstrap(outcome, self.n_bootstrap, seed)
        plan, refits = self._plan_and_refits(cells, chosen, outcome, resampler, seed)
        return plan, self._job(resampler, refits)

    def _given(self, outcome: Outcome) -> GivenResamples | None:
        if self.resamples is None:
            return None
        return GivenResamples(self.resamples, n_rows=len(self.data.y), codes=outcome.class_codes)

    def _check_options(self) -> None:
        super()._check_options()
        check_out_of_bag(self.out_of_bag, self.data.X_eval is self.data.X)
        if self.resamples is not None and self.data.strata is not None:
            raise InputError("resamples are drawn already, so strata would do nothing. Pass one.")
        precision = self.precision
        if precision is not None and not (isinstance(precision, Real) and 0 < precision < 1):
            raise InputError(
                f"precision must lie between 0 and 1, such as 0.02; got {precision!r}."
            )

    def _bootstrap(self, outcome: Outcome, count: int, seed: int) -> Bootstrap:
        return Bootstrap(
            n_rows=len(self.data.y),
            count=count,
            seed=seed,
            clusters=self.data.clusters,
            codes=outcome.class_codes,
            strata=self.data.strata,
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

    def _fingerprints(
        self, outcome: Outcome, resampler: Resampler, modules: set[str]
    ) -> dict[str, dict[str, str]]:
        inputs = super()._fingerprints(outcome, resampler, modules)
        inputs["scoring"] = self.scoring.describe(modules) if self.scoring else describe(None)
        if self.store is not None:
            rows = None
            if isinstance(resampler, GivenResamples):
                rows = [describe_data(resampler.rows(i)) for i in range(len(resampler.resamples))]
            inputs["resamples"] = {"": digest(rows)}
        return inputs
