"""Turn the arguments of an audit into a plan, and run it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil
from numbers import Real
from typing import Any

import numpy as np
import xarray as xr

from dask_stability.api.data import Data, check_points_are_new
from dask_stability.api.folds import Splitting, is_auto
from dask_stability.api.record import ToRecord
from dask_stability.api.request import Request, store_and_seed
from dask_stability.api.resampling import Resampling
from dask_stability.api.results.datasets import (
    audit_dataset,
    check_out_of_bag,
    does_memorise,
    with_caveats,
)
from dask_stability.api.results.held_out import FOLDS, WITHDRAWN, differ_in_level, frozen_key
from dask_stability.engine import Run, check_room, progress_line
from dask_stability.engine.tasks import Made
from dask_stability.errors import (
    InputError,
    RefitError,
    StoreMismatchError,
    check_count,
    check_option,
    warn,
)
from dask_stability.fitting import recorders
from dask_stability.fitting.checks import ends_frozen, frozen_refusal
from dask_stability.fitting.job import FitSet, Job
from dask_stability.fitting.refit import Refit
from dask_stability.reducers.instability.summary import instability
from dask_stability.reducers.out_of_bag import shrinks_unevenly
from dask_stability.store.backends import Backend
from dask_stability.store.manifest import FORMAT_VERSION, Manifest
from dask_stability.store.tensor import Selection
from dask_stability.study.fingerprint import describe, describe_data, digest
from dask_stability.study.plan import KnownArray
from dask_stability.study.resampling import AUTO, BOOTSTRAP, CHOICES, GIVEN
from dask_stability.study.resampling.base import GivenResamples, Resampler
from dask_stability.study.resampling.halves import LEAST_UNITS
from dask_stability.study.study import INTERNAL, SITES, TEST, Plan, prefix_of_test

_FIRST_LOOK = 50  # a standard error from fewer refits is too noisy to stop on
_GROWTH = 1.15  # from one look to the next, and so about the most by which a run overshoots
#: The size that an error foretells is noisy too, so a leap goes only this share of the way there,
#: and to at most this many times the present size.
_SHARE_OF_LEAP, _LONGEST_LEAP = 0.8, 4
_LEAST_REFITS = 3  # for a standard error of pairwise instability
_PAIRS = ("mape", "mape_standard_error"), ("pairwise_mean", "pairwise_standard_error")


def _next_look(size: int, excess: float) -> int:
    """When to check the precision next, if the error is now ``excess`` times too large.

    Sizes come from one fixed series, by the figures alone, so that every run stops alike. Errors
    fall as the root of the size, so those that plainly cannot succeed are skipped.
    """
    aim = min(_SHARE_OF_LEAP * size * excess**2, _LONGEST_LEAP * size)
    size = ceil(size * _GROWTH)
    while size < aim:
        size = ceil(size * _GROWTH)
    return size


def _relative_error(audit: xr.Dataset) -> float:
    """The largest relative standard error of MAPE or pairwise instability, in any candidate."""
    if audit.sizes["refit"] < _LEAST_REFITS:
        return np.inf
    figures = instability(audit, [name for pair in _PAIRS for name in pair]).compute()
    ratios = [
        figures[error] / figures[value].where(figures[value] > 0, 1) for value, error in _PAIRS
    ]
    return max(float(ratio.max()) for ratio in ratios)


def _needs_folds(selection: Selection) -> bool:
    """Whether these models' refits would have to score them out of bag, and so too low."""
    return selection.manifest.study.design.scheme.is_subsample or does_memorise(selection)


def _include(run: Run, role: str, fit_set: FitSet) -> None:
    run.include(fit_set)
    run.tensor.manifest.metadata |= {role: [fit_set.name, fit_set.about]}


def _with_folds_if_they_suit(run: Run, folds: FitSet, selection: Selection, size: int) -> Selection:
    """Add folds, unless their predictions, which are scored together, would misjudge a model."""
    manifest = run.tensor.manifest
    has_other_models = len(selection.entries) < len(manifest.entries)
    if has_other_models and manifest.metadata.get(FOLDS) == WITHDRAWN:
        return selection  # the store would open with folds for the models that they do not suit
    # A refit's calibration slope can be put in the original's unit, but not that of pooled folds.
    if not shrinks_unevenly(
        selection.sources["bootstrap"],
        selection.sources["original"],
        has_grid=manifest.layout.has_grid,
        has_classes=manifest.study.outcome.has_risks,
    ):
        _include(run, FOLDS, folds)
        selection = run.complete(size)
        if not differ_in_level(audit_dataset(selection, out_of_bag=False), selection):
            return selection
    manifest.metadata |= {FOLDS: WITHDRAWN}  # an earlier call's too
    return run.complete(size)  # which saves that


def _check_same_strata(plan: Plan, backend: Backend) -> None:
    """Name the true cause, if sites would change the draws of a stored run of the same rows."""
    stored = (Manifest.read(backend) or plan).inputs
    has_same_rows = stored.get("X_train") == plan.inputs["X_train"]
    if has_same_rows and stored.get("strata") != plan.inputs.get("strata"):
        raise StoreMismatchError(
            f"{backend.name} holds refits that were not drawn within these sites and strata, as "
            "this call's would be. Pass a new store."
        )


@dataclass(frozen=True, kw_only=True)
class AuditRequest(Request):
    """The arguments of an audit, and a frontier's scorer for the fits on all rows."""

    kind = "audit"

    n_refits: int
    resampling: str = AUTO
    resamples: Any = None
    precision: float | None = None
    out_of_bag: bool | str = "auto"
    scoring: Any = None  # a frontier's HeldOutScore
    record: Any = None
    cv: Any = None
    test: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_option("resampling", self.resampling, CHOICES)
        check_out_of_bag(self.out_of_bag, self.data.X_eval is self.data.X)
        if self.resamples is not None and self.data.sites is not None:
            raise InputError("resamples are drawn already, so sites cannot be strata. Pass one.")
        if self.resamples is not None and self.data.strata is not None:
            raise InputError("resamples are drawn already, so strata would do nothing. Pass one.")
        if self.resamples is not None and self.resampling not in (AUTO, BOOTSTRAP):
            raise InputError("resamples are drawn already, so leave resampling out.")
        wants_folds = not (self.cv is None or is_auto(self.cv)) or self.data.sites is not None
        if wants_folds and self.data.X_eval is not self.data.X:
            raise InputError(
                "cv and sites score the training rows. Leave X_eval out, or pass its rows as test=."
            )
        precision = self.precision
        if precision is not None and not (isinstance(precision, Real) and 0 < precision < 1):
            raise InputError(
                f"precision must lie between 0 and 1, such as 0.02; got {precision!r}."
            )

    def run(self) -> xr.Dataset:
        """Make the refits that are missing, and return the result."""
        outcome, to_record, given = self.outcome, ToRecord.check(self.record), self._given
        size = len(given.resamples) if given else check_count("n_refits", self.n_refits, 2)
        if self._check_frozen():
            size = len(given.resamples) if given else 2  # the least that a run has; none is shown
        backend, seed, resumes = store_and_seed(self.store, self.random_state)
        may_stop_early = backend and self.precision
        if not (resumes or may_stop_early):
            least_bytes = 1 if outcome.has_labels else 8  # a class, or a float
            check_room(size * len(self.estimators) * len(self.data.index) * least_bytes, backend)
        plan, refits = self._plan_and_refits(GIVEN if given else BOOTSTRAP, seed)
        if backend and self.data.sites is not None:
            _check_same_strata(plan, backend)
        choice = self._choice(seed)
        if given:
            kind, plan = GIVEN, plan.with_design(has_copies=given.has_copies)
        else:
            kind = choice.first_kind(plan, backend)
        job = self._job(given or choice.resampler(kind, size), refits, size)
        plan, job = to_record.added_to(plan.with_design(resampling=kind), job, backend)
        further = self._further_sets(seed)
        job = replace(job, sets=[*job.sets, *further.values()])
        job = job if given else choice.ready_for_trial(plan, job)
        with progress_line():
            with self._start(plan, job, backend) as run:
                settled, made = (kind, {}) if given else choice.settle(run)
                if settled == kind:
                    return self._finish(run, made, further)
            # Nothing is written yet. Kernels are judged on a run's own draws, so it starts anew.
            plan = replace(run.plan, metadata=run.tensor.manifest.metadata)
            job = job.with_main(resampler=choice.resampler(settled, size))
            with self._start(plan.with_design(resampling=settled), job, backend) as run:
                return self._finish(run, made, further)

    @cached_property
    def tests(self) -> dict[str, Data]:
        if self.test is None:
            return {}
        given = self.test if isinstance(self.test, Mapping) else {TEST: self.test}
        taken = {INTERNAL, SITES} | ({TEST} if len(given) > 1 else set())
        if not given or not all(isinstance(n, str) and n and n not in taken for n in given):
            raise InputError(
                f"test must name each set by some text other than {sorted(taken)}; got "
                f"{list(given)}."
            )
        tests = {name: self.data.at_test(name, test) for name, test in given.items()}
        for test in tests.values() if self.outcome.task == "categorical" else ():
            if len(np.unique(self._known_at(test)["outcome"].values)) == 1:
                raise InputError(
                    f"There is one class in {test.names.y_eval}, so it cannot be scored. For "
                    "instability alone, pass those rows as X_eval."
                )
        return tests

    def _check_frozen(self) -> bool:
        """Whether every model is frozen. Rows that some fit has seen cannot test it."""
        frozen = list(map(ends_frozen, self.estimators))
        has_new_rows = self.data.X_eval is not self.data.X and self.data.y_eval is not None
        if any(frozen) and (self.scoring or not (self.tests or has_new_rows)):
            raise frozen_refusal()
        if all(frozen) and not (self.data.sites is None and (self.cv is None or is_auto(self.cv))):
            raise InputError("A frozen model cannot be refitted, so leave cv and sites out.")
        for test in () if all(frozen) else self.tests.values():
            check_points_are_new(test)
        return all(frozen)

    def _further_sets(self, seed: int) -> dict[str, FitSet]:
        """The folds and the sites that the run may want, by what they are for."""
        if self.data.X_eval is not self.data.X:
            return {}
        splitting = Splitting(data=self.data, outcome=self.outcome, units=self.units, seed=seed)
        # The caller's own resamples may follow a design of which random folds would know nothing.
        cv = None if is_auto(self.cv) and self._given else self.cv
        found = {FOLDS: splitting.folds(cv), SITES: splitting.sites(cv)}
        return {role: fit_set for role, fit_set in found.items() if fit_set}

    def _finish(
        self, run: Run, made: Mapping[tuple[int, int], Made], further: Mapping[str, FitSet]
    ) -> xr.Dataset:
        """Refit until all are done, or ``precision`` is reached. A trial has ``made`` some."""
        run.ledger.made, most = made, run.job.main.size
        size, manifest = min(_FIRST_LOOK, most) if self.precision else most, run.tensor.manifest
        # A run of an earlier release keeps its scores, and may well be read-only.
        is_old = any(entry.format_version < FORMAT_VERSION for entry in manifest.entries)
        may_add_folds = FOLDS in further and is_auto(self.cv) and not is_old
        for role, fit_set in further.items():
            if role == SITES or not is_auto(self.cv):
                _include(run, role, fit_set)
        while True:
            selection = run.complete(size)
            if may_add_folds and _needs_folds(selection):
                selection = _with_folds_if_they_suit(run, further[FOLDS], selection, size)
                may_add_folds = False
            audit = audit_dataset(selection, self.data.index, self.out_of_bag)
            error = _relative_error(audit) if self.precision else np.inf
            if not self.precision or error <= self.precision or size == most:
                break
            size = min(_next_look(size, error / self.precision), most)
        if audit.sizes["refit"] < 2:
            raise RefitError(
                f"Fewer than 2 refits succeeded. The first failure was {audit.failures[0]}"
            )
        if not is_auto(self.cv) and differ_in_level(audit, selection):
            warn(
                "The fits to these folds differ in level, and their predictions are scored "
                "together. That understates how well the model ranks cases, and its calibration "
                "slope. Unless the folds follow time, use cv='auto' or a stratified splitter."
            )
        if self.precision:
            is_precise = error <= self.precision
            audit = audit.assign(precision_reached=is_precise, relative_standard_error=error)
            if not is_precise:
                warn(
                    f"precision={self.precision:g} was not reached: after {most} refits the "
                    f"relative standard error is {error:.3g}. Ask for more refits; with a store, "
                    "the run carries on."
                )
        return with_caveats(audit)

    def planned(self) -> tuple[Plan, Job]:
        """What ``run`` would fit, without a store, for a given kind of draw and a given seed."""
        seed, given = self.random_state, self._given
        plan, refits = self._plan_and_refits(GIVEN if given else self.resampling, seed)
        resampler = given or self._choice(seed).resampler(self.resampling, self.n_refits)
        return plan, self._job(resampler, refits, self.n_refits)

    def _choice(self, seed: int) -> Resampling:
        asked, codes = self.resampling, self.outcome.class_codes
        if asked == AUTO and (self.inner_cv == "naive" or self.units.count < LEAST_UNITS):
            asked = BOOTSTRAP
        return Resampling(asked=asked, units=self.units, codes=codes, seed=seed)

    @cached_property
    def _given(self) -> GivenResamples | None:
        if self.resamples is None:
            return None
        return GivenResamples(self.resamples, len(self.data.y), codes=self.outcome.class_codes)

    def _job(self, resampler: Resampler, refits: list[Refit], size: int) -> Job:
        prefixes = ["", *map(prefix_of_test, range(len(self.tests)))]
        kept = [
            recorders.Original(self.scoring, prefixes),
            recorders.Predictions({f"{prefix}bootstrap": f"{prefix}point" for prefix in prefixes}),
        ]
        if refits[0].sample.predicts_at_training_rows:
            kept.append(recorders.Counts("uint8" if self.resamples is None else "uint32"))
        also_given = self.prediction_method, self.scoring and self.scoring.scoring
        main = FitSet(name="refits", resampler=resampler, recorders=kept, size=size)
        return Job(candidates=refits, sets=[main], also_given=also_given)

    def _plan_and_refits(self, resampling: str, seed: int) -> tuple[Plan, list[Refit]]:
        plan, refits = super()._plan_and_refits(resampling, seed)
        known, attrs = dict(plan.known), dict(plan.attrs)
        for number, test in enumerate(self.tests.values()):
            prefix, (labels, levels) = prefix_of_test(number), test.points
            attrs[f"{prefix}index"] = levels
            for name, ((dim, *others), values) in (labels | self._known_at(test)).items():
                if dim == "point":
                    known[prefix + name] = KnownArray((prefix + dim, *others), values)
        pairs = zip(plan.candidates, self.estimators, strict=True)
        frozen = {frozen_key(candidate): ends_frozen(estimator) for candidate, estimator in pairs}
        return replace(plan, known=known, attrs=attrs, metadata=plan.metadata | frozen), refits

    def _facts(self) -> dict[str, Any]:
        facts = super()._facts()
        if self.scoring and isinstance(self.scoring.scoring, str):
            facts["score_name"] = self.scoring.scoring
        return facts

    def _fingerprints(self, modules: set[str]) -> dict[str, dict[str, str]]:
        inputs = super()._fingerprints(modules)
        inputs["scoring"] = self.scoring.describe(modules) if self.scoring else describe(None)
        if self.store is not None:
            given = self._given
            rows = given and [describe_data(given.rows(i)) for i in range(len(given.resamples))]
            inputs["resamples"] = {"": digest(rows)}
            for number, (name, test) in enumerate(self.tests.items()):
                described = test.fingerprints()
                inputs[f"test[{name!r}]"] = {
                    "position": str(number),
                    **{part: digest(described[part]) for part in ("X_eval", "y_eval", "the index")},
                    "groups": digest(describe_data(test.eval_clusters)),
                }
        return inputs
