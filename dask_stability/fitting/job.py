"""The job behind every run: all that a worker needs, and the choice of an engine for it."""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import dropwhile
from typing import Any, Self, cast

import numpy as np

from dask_stability import kernels
from dask_stability.errors import InputError, RefitError, Unsupported, fault_of_kernel
from dask_stability.fitting.base import Fits, Fitter, KernelFit, OwnFit, Stages
from dask_stability.fitting.recorders import Recorder
from dask_stability.kernels import EstimatorFit, Kernel
from dask_stability.kernels.fidelity import check_attributes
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

#: A kernel's attributes are checked on the first two fits, which its predictions need anyway.
_N_ATTRIBUTES_CHECKED = 2


@dataclass(frozen=True, kw_only=True)
class FitSet:
    """Some fits of every cell: a resampler gives their draws, and recorders say what is kept."""

    name: str
    resampler: Resampler
    recorders: Sequence[Recorder]
    size: int  # the most fits of each cell that this call may want
    #: A stored set must have the same training rows, and the same description of whatever else
    #: decides its values, such as the rows that each fold tests. The main set's is in the plan.
    description: Mapping[str, str] = field(default_factory=dict)
    about: str = ""  # what its reader needs beside the arrays. It decides no value, and may change.
    titles: Sequence[str] = ()  # of its fits, for messages
    is_stored: bool = True  # or else it is only tried before the run, to choose how to resample
    is_wanted: bool = True  # or else it is fitted only if `Run.include` asks for it

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[a-z0-9_]+", self.name):  # some file systems ignore capitals
            raise ValueError(f"{self.name!r} cannot name a folder of a store.")

    @property
    def dims(self) -> dict[str, tuple[str, ...]]:
        return {name: dims for each in self.recorders for name, dims in each.dims.items()}

    @property
    def needs_whole_models(self) -> bool:
        return any(recorder.needs_whole_models for recorder in self.recorders)

    def recorder_of(self, name: str) -> Recorder:
        return next(recorder for recorder in self.recorders if name in recorder.dims)

    def read(self, fits: Fits, own: OwnFit, *, per_refit: bool = True) -> dict[str, Array]:
        """The fields that are kept of each refit, or else those of the fit on all rows."""
        chosen = (recorder for recorder in self.recorders if recorder.per_refit == per_refit)
        return {name: v for recorder in chosen for name, v in recorder.read(fits, own).items()}

    def fields(self, values: Mapping[str, Array], own: OwnFit) -> dict[str, Field]:
        """Describe the arrays that `read` has given."""
        dims, axes = self.dims, own.outcome.axes
        return {
            name: Field.of(rows[0], *dims[name], *axes, per_refit=self.recorder_of(name).per_refit)
            for name, rows in values.items()
            if name != NAMED
        }


@dataclass(frozen=True, kw_only=True)
class Job:
    """The candidates, and the sets of fits that are wanted of each.

    The first set is the main one. It alone has a fit on all rows and chooses the engine, so a
    further set never changes its numbers.
    """

    candidates: Sequence[OwnFit]  # they share their rows and one outcome
    sets: Sequence[FitSet]
    also_given: Sequence[Any] = ()  # the user's objects, beside the estimators, that a fit calls

    @property
    def main(self) -> FitSet:
        return self.sets[0]

    @property
    def further_stored(self) -> list[FitSet]:
        return [each for each in self.sets[1:] if each.is_stored]

    def set_named(self, name: str) -> FitSet:
        [found] = (each for each in self.sets if each.name == name)
        return found

    def with_main(self, **changes: Any) -> Self:
        return replace(self, sets=[replace(self.main, **changes), *self.sets[1:]])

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
        given = self.candidates[cell[0]].estimator, *self.also_given
        return self.sample.shared(("redactor", cell[0]), lambda: Redactor(*given))

    def fit(
        self,
        cell: Cell,
        refits: Sequence[int],
        engine: str,
        *,
        set_name: str | None = None,
        stages: Stages | None = None,
    ) -> tuple[list[int], dict[str, Array]]:
        """Return the refits that the engine accepts, and their fields, a refit to a row.

        They are of the main set, unless another is named.
        """
        fit_set = self.set_named(set_name) if set_name else self.main
        if engine != OWN_FIT and fit_set.needs_whole_models:
            return [], {}
        own = self.candidates[cell[0]].in_cell(cell)
        fitter: Fitter = own
        if engine == PREPARED:
            fitter = self.sample.shared((PREPARED, cell[0]), own.prepared)
        elif engine != OWN_FIT:
            fitter = KernelFit(
                kernel=self._kernel(cell[0], engine),
                own=own,
                wants_leverage=any(recorder.wants_leverage for recorder in fit_set.recorders),
                stages=stages,
                further_set="" if fit_set is self.main else fit_set.name,
            )
        fits = fitter.fit(fit_set.resampler.draws(cell, refits))
        return [draw.refit for draw in fits.draws], fit_set.read(fits, own) if fits.draws else {}

    def family(self, candidate: int, engine: str) -> str | int:
        """A key, equal for candidates that can share a fit as they differ only in size."""
        if engine in (OWN_FIT, PREPARED):
            return candidate
        parameter = self._kernel(candidate, engine).size_parameter
        rest = self.candidates[candidate].apart_from(parameter) if parameter else None
        return f"{engine} {rest}" if rest else candidate

    def stages(self, family: Sequence[int], engine: str) -> Stages:
        return Stages(self._kernel(candidate, engine) for candidate in family)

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
        first = self._trial_draws(cell, slice(1))
        try:
            fits = hurried.fit(first)
        except RefitError as error:
            raise RefitError(f"The first fit failed: {self.redactor(cell)(str(error))}.") from None
        of_each_refit = self.main.read(fits, own)
        seconds = (time.perf_counter() - started) * (1 if hurried is own else cores)
        of_original = self.main.read(fits, own, per_refit=False)
        on_fitted()
        own.check(fits.draws[0], fits.models[0])
        fields = {self.main.name: self.main.fields(of_original | of_each_refit, own)}
        for each in self.further_stored:  # only the shapes are wanted, so this fit will do
            on_its_draw = replace(fits, draws=each.resampler.draws(cell, [0]))
            fields[each.name] = each.fields(each.read(on_its_draw, own), own)
        pilot = Pilot(
            engine=OWN_FIT,
            reason="",
            fields=fields,
            values=of_original,
            own_seconds=seconds,
            seconds=seconds,
            holds_gil=True,
        )
        if self.main.needs_whole_models:
            return replace(pilot, reason="record has a function, which needs the fitted model")
        if engine == OWN_FIT:
            return replace(pilot, reason=f"engine={OWN_FIT!r} was asked for")
        # Only now, so that scikit-learn is the one to explain a bad parameter.
        return self._with_best_engine(pilot, cell, engine, first[0], fits)

    def _trial_draws(self, cell: Cell, which: slice) -> list[Draw]:
        """Some of the draws on which an engine is judged. The first is the pilot's."""
        return self.main.resampler.draws(cell, self.main.resampler.trials[which])

    def _kernels(self, candidate: int) -> list[Kernel]:
        return self.sample.shared(candidate, self.candidates[candidate].kernels)

    def _kernel(self, candidate: int, engine: str) -> Kernel:
        try:
            return kernels.required(self._kernels(candidate), engine)
        except Unsupported:
            return kernels.required([], engine)  # which raises ClusterError

    def _with_best_engine(
        self, pilot: Pilot, cell: Cell, engine: str, first: Draw, fits: Fits
    ) -> Pilot:
        """Prefer a kernel, then preprocessing from counts, and say why either was passed over."""
        reasons = list[str]()
        for tries_kernel in True, False:
            try:
                if tries_kernel:
                    best = self._best_kernel(cell, engine, first, fits)
                    quick = pilot.seconds / best.typical_gain
                    return replace(pilot, engine=best.name, seconds=quick, holds_gil=best.holds_gil)
                draws = [first, *self._trial_draws(cell, slice(1, 2))]
                self.candidates[cell[0]].prepared(draws, fits.models[0])
                return replace(pilot, engine=PREPARED, reason=reasons[0])
            except Unsupported as refusal:
                reasons.append(str(refusal))
            except Exception as error:  # the estimator has fitted, so the run need not end
                reasons.append(f"a kernel met an unforeseen {type(error).__name__}")
                fault = "" if isinstance(error, MemoryError) else fault_of_kernel(error)
                pilot = replace(pilot, fault=fault)
        return replace(pilot, reason="; ".join(filter(None, dict.fromkeys(reasons))))

    def _best_kernel(self, cell: Cell, engine: str, first: Draw, fits: Fits) -> Kernel:
        """The best kernel that fits this very model, judged on the data at hand."""
        own, found = self.candidates[cell[0]], self._kernels(cell[0])
        features, tried = own.features(), own.for_trials()
        draws = tried.seeded([first, *self._trial_draws(cell, slice(1, None))])

        @cache
        def trial(i: int) -> EstimatorFit:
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
    """Checks an engine at every size, as one that is right on large halves may err on small."""

    def pilot(self, cell: Cell, *, engine: str, cores: int, on_fitted: Callable[[], None]) -> Pilot:
        """Fit at the largest size, which sets the cost; then check its engine at the others."""
        candidate, sizes = cell[0], cast(Halves, self.main.resampler).sizes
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
                slow = chosen.own_seconds
                found = replace(chosen, engine=OWN_FIT, reason=reason, seconds=slow, holds_gil=True)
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
        halves, errors = cast(Halves, self.main.resampler), []
        for refit in range(_PILOT_ATTEMPTS):
            job = self.with_main(resampler=halves.with_trials_from(refit))
            try:
                return Job.pilot(job, cell, engine=engine, cores=cores, on_fitted=on_fitted)
            except (InputError, MemoryError):
                raise
            except Exception as error:
                errors.append(error)
        raise errors[0]
