"""Turn the arguments of an audit into a plan, and run it."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from math import ceil
from numbers import Real
from typing import Any

import numpy as np
import xarray as xr

from dask_stability.api.record import ToRecord
from dask_stability.api.request import Request
from dask_stability.api.resampling import Resampling
from dask_stability.api.results.datasets import audit_dataset, check_out_of_bag
from dask_stability.engine import Run, check_room, open_store
from dask_stability.engine.tasks import Made
from dask_stability.errors import (
    InputError,
    RefitError,
    StabilityWarning,
    check_count,
    check_option,
)
from dask_stability.fitting import recorders
from dask_stability.fitting.job import FitSet, Job
from dask_stability.fitting.refit import Refit
from dask_stability.reducers.instability.summary import instability
from dask_stability.study import models
from dask_stability.study.fingerprint import describe, describe_data, digest
from dask_stability.study.outcomes import Outcome
from dask_stability.study.resampling import AUTO, BOOTSTRAP, CHOICES, GIVEN
from dask_stability.study.resampling.base import GivenResamples, Resampler
from dask_stability.study.resampling.halves import LEAST_UNITS
from dask_stability.study.resampling.seeds import resolve_seed
from dask_stability.study.resampling.units import Units
from dask_stability.study.study import Plan

_FIRST_LOOK = 50  # a standard error from fewer refits is too noisy to stop on
_GROWTH = 1.15  # from one look to the next, and so about the most by which a run overshoots
#: The size that an error foretells is noisy too, so a leap goes only this share of the way there,
#: and to at most this many times the present size.
_SHARE_OF_LEAP, _LONGEST_LEAP = 0.8, 4
_LEAST_REFITS = 3  # for a standard error of pairwise instability
_PAIRS = ("mape", "mape_standard_error"), ("pairwise_mean", "pairwise_standard_error")


def until_precise(audit_of: Callable[[int], xr.Dataset], precision: float, cap: int) -> xr.Dataset:
    """Look only at fixed sizes, chosen by the figures alone, so that every run stops alike."""
    size = min(_FIRST_LOOK, cap)
    while True:
        audit = audit_of(size)
        error = _relative_error(audit)
        if error <= precision or size == cap:
            break
        # Errors fall as the root of the size: skip the looks that plainly cannot succeed.
        aim = min(_SHARE_OF_LEAP * size * (error / precision) ** 2, _LONGEST_LEAP * size)
        size = ceil(size * _GROWTH)
        while size < aim:
            size = ceil(size * _GROWTH)
        size = min(size, cap)
    if error > precision:
        warnings.warn(
            f"precision={precision:g} was not reached: after {cap} refits the relative standard "
            f"error is {error:.3g}. Ask for more refits; with a store, the run carries on.",
            StabilityWarning,
            stacklevel=4,
        )
    return audit.assign(precision_reached=error <= precision, relative_standard_error=error)


def _relative_error(audit: xr.Dataset) -> float:
    """The worst over both figures, all candidates and all outputs."""
    if audit.sizes["refit"] < _LEAST_REFITS:
        return np.inf
    figures = instability(audit, [name for pair in _PAIRS for name in pair]).compute()
    ratios = [
        figures[error] / figures[value].where(figures[value] > 0, 1) for value, error in _PAIRS
    ]
    return max(float(ratio.max()) for ratio in ratios)


@dataclass(frozen=True, kw_only=True)
class AuditRequest(Request):
    """The arguments of ``bootstrap_predictions``, and a scorer for the fits on all rows."""

    kind = "audit"

    n_bootstrap: int
    resampling: str = AUTO
    resamples: Any = None
    precision: float | None = None
    out_of_bag: bool | str = "auto"
    scoring: Any = None  # a frontier's HeldOutScore
    record: Any = None

    @property
    def scheme(self) -> str:
        if self.resamples is not None:
            return GIVEN
        return BOOTSTRAP if self.resampling == AUTO else self.resampling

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
            plan, job = to_record.added_to(plan, self._job(given, refits, cap), backend)
            with self._start(plan, job, backend) as run:
                return self._finish(run, {})
        first_kind = resampling.first_kind(plan, backend)
        job = self._job(resampling.resampler(first_kind, cap), refits, cap)
        plan, job = to_record.added_to(plan, job, backend)
        job = resampling.ready_for_trial(plan, job)
        with self._start(plan, job, backend) as run:
            kind, made = resampling.settle(run)
            if kind == first_kind:
                return self._finish(run, made)
        # Nothing is written yet. Kernels are judged on a run's own draws, so this one starts anew.
        plan = replace(run.plan, metadata=run.tensor.manifest.metadata)
        job = job.with_main(resampler=resampling.resampler(kind, cap))
        with self._start(plan, job, backend) as run:
            return self._finish(run, made)

    def _finish(self, run: Run, made: Mapping[tuple[int, int], Made]) -> xr.Dataset:
        """``made`` are refits that a trial has fitted already."""

        def audit_of(n_refits: int) -> xr.Dataset:
            return audit_dataset(run.complete(n_refits), self.data.index, self.out_of_bag)

        run.ledger.made, cap = made, run.job.main.size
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
        return plan, self._job(resampler, refits, self.n_bootstrap)

    def _resampling(self, outcome: Outcome, seed: int) -> Resampling:
        data, asked = self.data, self.resampling
        units = Units(
            n_rows=len(data.y),
            clusters=data.clusters,
            strata=data.strata,
            codes=outcome.class_codes,
        )
        if asked == AUTO and (self.inner_cv == "naive" or units.count < LEAST_UNITS):
            asked = BOOTSTRAP
        return Resampling(asked=asked, units=units, codes=outcome.class_codes, seed=seed)

    def _with_resamples(self, plan: Plan, given: GivenResamples | None) -> Plan:
        """The plan, with what a store must know of the caller's own resamples."""
        if given and not given.has_copies:
            plan = replace(plan, study=plan.study.with_design(has_copies=False))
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
        check_option("resampling", self.resampling, CHOICES)
        check_out_of_bag(self.out_of_bag, self.data.X_eval is self.data.X)
        if self.resamples is not None and self.data.strata is not None:
            raise InputError("resamples are drawn already, so strata would do nothing. Pass one.")
        if self.resamples is not None and self.resampling not in (AUTO, BOOTSTRAP):
            raise InputError("resamples are drawn already, so leave resampling out.")
        precision = self.precision
        if precision is not None and not (isinstance(precision, Real) and 0 < precision < 1):
            raise InputError(
                f"precision must lie between 0 and 1, such as 0.02; got {precision!r}."
            )

    def _job(self, resampler: Resampler, refits: list[Refit], size: int) -> Job:
        kept = [recorders.Original(self.scoring), recorders.Predictions({"bootstrap": "point"})]
        if refits[0].sample.predicts_at_training_rows:
            kept.append(recorders.Counts("uint8" if self.resamples is None else "uint32"))
        also_given = self.method, self.scoring and self.scoring.scoring
        main = FitSet(name="refits", resampler=resampler, recorders=kept, size=size)
        return Job(candidates=refits, sets=[main], also_given=also_given)

    def _facts(self, outcome: Outcome) -> dict[str, Any]:
        facts = super()._facts(outcome)
        if self.scoring and isinstance(self.scoring.scoring, str):
            facts["score_name"] = self.scoring.scoring
        return facts

    def _fingerprints(self, outcome: Outcome, modules: set[str]) -> dict[str, dict[str, str]]:
        inputs = super()._fingerprints(outcome, modules)
        inputs["scoring"] = self.scoring.describe(modules) if self.scoring else describe(None)
        return inputs
