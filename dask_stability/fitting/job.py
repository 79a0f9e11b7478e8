"""The one job behind audits and searches: all that a worker needs, sent to it once."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import dropwhile
from typing import Any, NamedTuple

import numpy as np

from dask_stability import kernels
from dask_stability.errors import InputError, RefitError, Unsupported, fault_of_kernel
from dask_stability.fitting.base import Fits, Fitter, KernelFit, OwnFit
from dask_stability.fitting.recorders import Recorder
from dask_stability.fitting.stages import Stages
from dask_stability.kernels import Kernel, Trial
from dask_stability.kernels.fidelity_of_attributes import check_attributes
from dask_stability.study.disclosure import Redactor
from dask_stability.study.plan import (
    ANY_ENGINE,
    NAMED,
    OWN_FIT,
    PREPARED,
    Array,
    Cell,
    Field,
    Pilot,
)
from dask_stability.study.resampling.base import Draw, Resampler
from dask_stability.study.resampling.halves import Halves
from dask_stability.study.sample import Sample

#: The fit on all rows and the first resample, which the check of predictions nearly always makes.
_N_ATTRIBUTES_CHECKED = 2


class _Choice(NamedTuple):
    engine: str
    reason: str = ""
    gain: float = 1.0
    holds_gil: bool = True
    fault: str = ""


@dataclass(frozen=True, kw_only=True)
class Job:
    """A resampler gives draws, a fitter fits them, and recorders say what is kept."""

    resampler: Resampler
    candidates: Sequence[OwnFit]  # they share their rows and one outcome
    recorders: Sequence[Recorder]
    also_given: Sequence[Any] = ()  # the user's objects, beside the estimators, that a fit calls
    #: For refits that are only looked at before the run: draws by name, and what else is read.
    other_resamplers: Mapping[str, Resampler] = field(default_factory=dict)
    rehearsal_recorders: Sequence[Recorder] = ()

    @property
    def sample(self) -> Sample:
        return self.candidates[0].sample

    @cached_property
    def longest_run(self) -> int:
        """How many refits to ask of a kernel at once."""
        return kernels.longest_run(self.sample)

    @property
    def bytes_per_kernel_fit(self) -> int:
        return np.dtype(np.float64).itemsize * kernels.n_predictions(self.sample)

    def redactor(self, cell: Cell) -> Redactor:
        """What takes this candidate's hidden values out of a failure or a warning."""
        estimator = self.candidates[cell[0]].estimator
        return self.sample.shared(
            ("redactor", cell[0]), lambda: Redactor(estimator, *self.also_given)
        )

    def fit(
        self, cell: Cell, refits: Sequence[int], engine: str, stages: Stages | None = None
    ) -> tuple[list[int], dict[str, Array]]:
        """Return the refits that the engine accepts, and their fields, a refit to a row."""
        own = self.candidates[cell[0]].in_cell(cell)
        fitter: Fitter = own
        if engine == PREPARED:
            fitter = self.sample.shared((PREPARED, cell[0]), own.prepared)
        elif engine != OWN_FIT:
            wants_leverage = any(recorder.wants_leverage for recorder in self.recorders)
            fitter = KernelFit(self._kernel(cell[0], engine), own, wants_leverage, stages)
        fits = fitter.fit(self.resampler.draws(cell, refits))
        values = self._read(fits, own, per_refit=True) if fits.draws else {}
        return [draw.refit for draw in fits.draws], values

    def family(self, candidate: int, engine: str) -> str | int:
        """Candidates of one family are stages of one fit."""
        if engine in (OWN_FIT, PREPARED):
            return candidate
        parameter = self._kernel(candidate, engine).size_parameter
        rest = self.candidates[candidate].apart_from(parameter) if parameter else None
        return f"{engine} {rest}" if rest else candidate

    def stages(self, family: Sequence[int], engine: str) -> Stages:
        return Stages(self._kernel(candidate, engine) for candidate in family)

    def _read(self, fits: Fits, own: OwnFit, *, per_refit: bool) -> dict[str, Array]:
        chosen = (recorder for recorder in self.recorders if recorder.per_refit == per_refit)
        return {name: v for recorder in chosen for name, v in recorder.read(fits, own).items()}

    def recorder_of(self, name: str) -> Recorder:
        return next(recorder for recorder in self.recorders if name in recorder.dims)

    def may_have_kernel(self, candidate: int) -> bool:
        try:
            return kernels.serves(self.candidates[candidate].kernel_model())
        except Unsupported:
            return False

    def pilot(self, cell: Cell, *, engine: str, cores: int, on_fitted: Callable[[], None]) -> Pilot:
        """Fit once with the estimator itself, and choose the engine for the refits.

        ``engine`` is ANY_ENGINE, or the best one that may be chosen.
        ``on_fitted`` is called after that fit, and before any that only check it.
        """
        own = self.candidates[cell[0]]
        hurried = own if engine == OWN_FIT else own.for_pilot(cores)
        started = time.perf_counter()
        first = self.resampler.draws(cell, self.resampler.trials[:1])
        try:
            fits = hurried.fit(first)
        except RefitError as error:
            raise RefitError(f"The first fit failed: {self.redactor(cell)(str(error))}.") from None
        of_each_refit = self._read(fits, own, per_refit=True)
        seconds = (time.perf_counter() - started) * (1 if hurried is own else cores)
        of_original = self._read(fits, own, per_refit=False)
        on_fitted()
        own.check(fits.draws[0], fits.models[0])
        # Only now, so that scikit-learn is the one to explain a bad parameter.
        choice = self._choose_engine(cell, engine, first[0], fits)
        dims = {name: d for recorder in self.recorders for name, d in recorder.dims.items()}
        axis = own.outcome.axis
        return Pilot(
            engine=choice.engine,
            reason=choice.reason,
            own_seconds=seconds,
            seconds=seconds / choice.gain,
            holds_gil=choice.holds_gil,
            fault=choice.fault,
            fields={
                name: Field.of(rows[0], *dims[name], axis, per_refit=name in of_each_refit)
                for name, rows in (of_original | of_each_refit).items()
                if name != NAMED
            },
            values=of_original,
        )

    def _kernels(self, candidate: int) -> list[Kernel]:
        return self.sample.shared(candidate, self.candidates[candidate].kernels)

    def _kernel(self, candidate: int, engine: str) -> Kernel:
        try:
            return kernels.required(self._kernels(candidate), engine)
        except Unsupported:
            return kernels.required([], engine)  # which raises ClusterError

    def _choose_engine(self, cell: Cell, engine: str, first: Draw, fits: Fits) -> _Choice:
        """A kernel, else preprocessing from counts, else the estimator; and why nothing better."""
        if any(recorder.needs_whole_models for recorder in self.recorders):
            return _Choice(OWN_FIT, reason="record has a function, which needs the fitted model")
        if engine == OWN_FIT:
            return _Choice(OWN_FIT, reason=f"engine={OWN_FIT!r} was asked for")
        reasons, fault = list[str](), ""
        for choose in self._choose_kernel, self._choose_preparation:
            try:
                choice = choose(cell, engine, first, fits)
                return choice._replace(reason="".join(reasons), fault=fault)
            except Unsupported as refusal:
                reasons.append(str(refusal))
            except Exception as error:  # the estimator has fitted, so the run need not end
                reasons.append(f"a kernel met an unforeseen {type(error).__name__}")
                fault = "" if isinstance(error, MemoryError) else fault_of_kernel(error)
        return _Choice(OWN_FIT, reason="; ".join(filter(None, dict.fromkeys(reasons))), fault=fault)

    def _choose_kernel(self, cell: Cell, engine: str, first: Draw, fits: Fits) -> _Choice:
        kernel = self._faithful_kernel(cell, engine, first, fits)
        return _Choice(kernel.name, gain=kernel.typical_gain, holds_gil=kernel.holds_gil)

    def _choose_preparation(self, cell: Cell, engine: str, first: Draw, fits: Fits) -> _Choice:
        second = self.resampler.draws(cell, self.resampler.trials[1:2])
        self.candidates[cell[0]].check_prepared([first, *second], fits.models[0])
        return _Choice(PREPARED)

    def _faithful_kernel(self, cell: Cell, engine: str, first: Draw, fits: Fits) -> Kernel:
        """The best kernel that fits this very model, judged on the data at hand."""
        own, found = self.candidates[cell[0]], self._kernels(cell[0])
        features, tried = own.features(), own.for_trials()
        draws = tried.seeded([first, *self.resampler.draws(cell, self.resampler.trials[1:])])

        @cache
        def trial(i: int) -> Trial:
            if i == 0 and tried is own:
                return own.trial(fits.models[0], first, fits.predictions[0])
            return tried.trial(tried.fit_model(draws[i]), draws[i])

        rivals = found if tried is own else tried.kernels()
        # A resumed run may have no better kernel than the one that it began with.
        rivals = list(dropwhile(lambda kernel: engine not in (ANY_ENGINE, kernel.name), rivals))
        if not rivals:
            raise Unsupported(f"the run began with the engine {engine}")
        faithful = kernels.first_faithful(rivals, features, draws, trial)
        for i in range(_N_ATTRIBUTES_CHECKED if self.sample.recorded else 0):
            check_attributes(faithful, features, draws[i], trial(i).fitted)
        return kernels.required(found, faithful.name)


#: A pilot tries so many halves before it blames the model, as one of them may be unlucky.
_PILOT_ATTEMPTS = 5


@dataclass(frozen=True, kw_only=True)
class CurveJob(Job):
    """Gives each candidate one engine, which has passed its check at every size."""

    resampler: Halves

    def pilot(self, cell: Cell, *, engine: str, cores: int, on_fitted: Callable[[], None]) -> Pilot:
        """Fit at the largest size, which sets the cost; then check its engine at the others."""
        candidate, sizes = cell[0], self.resampler.sizes
        largest = len(sizes) - 1
        unchecked = list(range(largest))
        chosen = self._pilot_at((candidate, largest), engine, cores, on_fitted)
        while unchecked and chosen.engine != OWN_FIT:
            at = unchecked.pop(0)
            try:
                found = self._pilot_at((candidate, at), chosen.engine, cores, lambda: None)
            except (InputError, MemoryError):
                raise
            except Exception:  # the refits' own tasks will report it
                reason = f"the model failed on the first halves of {sizes[at]:,} rows"
                found = replace(
                    chosen,
                    engine=OWN_FIT,
                    reason=reason,
                    seconds=chosen.own_seconds,
                    holds_gil=True,
                )
            if found.engine != chosen.engine:  # always a later one, so this ends
                unchecked = [other for other in range(len(sizes)) if other != at]
                chosen = replace(
                    chosen,
                    engine=found.engine,
                    reason=f"at {sizes[at]:,} rows, {found.reason}" if found.reason else "",
                    seconds=chosen.own_seconds * found.seconds / found.own_seconds,
                    holds_gil=found.holds_gil,
                    fault=found.fault or chosen.fault,
                )
        return chosen

    def _pilot_at(
        self, cell: Cell, engine: str, cores: int, on_fitted: Callable[[], None]
    ) -> Pilot:
        errors = []
        for refit in range(_PILOT_ATTEMPTS):
            job = replace(self, resampler=self.resampler.with_trials_from(refit))
            try:
                return Job.pilot(job, cell, engine=engine, cores=cores, on_fitted=on_fitted)
            except (InputError, MemoryError):
                raise
            except Exception as error:
                errors.append(error)
        raise errors[0]
