"""The functions that run on workers. Any of them may run twice."""

import pickle
import time
import traceback
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial

import numpy as np

from dask_stability.engine.workload import Workload
from dask_stability.errors import (
    KILLED,
    ClusterError,
    RecordError,
    StabilityWarning,
    fault_of_kernel,
)
from dask_stability.fitting.agreement import Values, Verdict, compare
from dask_stability.fitting.base import Stages
from dask_stability.fitting.job import FitSet, Job
from dask_stability.store.chunks import ChunkFiles, Layout
from dask_stability.study.disclosure import cause_of, redacted
from dask_stability.study.plan import (
    NAMED,
    OWN_FIT,
    PREPARED,
    Array,
    Block,
    CaughtWarning,
    Cell,
    Pilot,
    Record,
)

#: Work that took less than this is cheaper to repeat after a power cut than to flush to disk.
_DURABLE_SECONDS = 1.0
#: These errors are no fault of one resample, so skipping such refits would bias the result.
_NEVER_SKIPPED = MemoryError, RecordError


@dataclass(frozen=True, kw_only=True)
class PilotTask:
    """Fit one candidate once, and return what that shows."""

    cell: Cell
    engine: str  # the best that it may choose
    cores: int = 1
    skip_failures: bool = False  # return a failure's cause, in place of raising

    def __call__(self, workload: Workload) -> Pilot | str:
        job, of_first_fit = workload.job, set[str]()
        with workload.fitting() as caught:
            try:
                pilot = job.pilot(
                    self.cell,
                    engine=self.engine,
                    cores=self.cores,
                    on_fitted=lambda: of_first_fit.update(caught),
                )
            except Exception as error:
                if not self.skip_failures or isinstance(error, _NEVER_SKIPPED):
                    raise
                return cause_of(error, job.redactor(self.cell))
            warned = redacted(of_first_fit, job.redactor(self.cell))
        return replace(pilot, warnings=frozenset(warned), processor=workload.processor)


@dataclass(frozen=True)
class Made:
    """One refit's values, each as a stack of one."""

    engine: str  # that made it
    fields: Values
    warnings: frozenset[str] = frozenset()
    rehearsed: Values = field(default_factory=dict)  # the fields that the main set does not have


@dataclass(frozen=True, kw_only=True)
class RehearsalTask:
    """Fit one draw of a set that is tried before the run, and not stored."""

    cell: Cell
    refit: int
    set_name: str
    engine: str
    keeps_fields: bool  # those of the main set, so that the run need not fit this draw again

    def __call__(self, workload: Workload) -> Made | None:
        """None if the model cannot be fitted to this draw."""
        with workload.fitting() as caught:
            try:
                made = _fit_alone(workload.job, self.set_name, self.cell, self.refit, self.engine)
            except MemoryError:
                raise
            except Exception:  # if the run has this draw, its own task will report the failure
                return None
        fields, of_main = dict(made.fields), {*workload.job.main.dims, NAMED}
        rehearsed = {name: fields.pop(name) for name in made.fields if name not in of_main}
        kept = fields if self.keeps_fields else {}
        return replace(made, fields=kept, rehearsed=rehearsed, warnings=made.warnings | caught)


def _fit_alone(
    job: Job, set_name: str, cell: Cell, refit: int, engine: str, stages: Stages | None = None
) -> Made:
    """Make one refit by the engine; or, if a kernel declines or fails, by the estimator itself."""
    fit, faults = partial(job.fit, cell, [refit], set_name=set_name, stages=stages), set()
    if engine != OWN_FIT:
        try:
            accepted, fitted = fit(engine)
            if accepted:
                return Made(engine, fitted)
        except (MemoryError, ClusterError):
            raise
        except Exception as error:
            faults.add(_as_warning(error))
    return Made(OWN_FIT, fit(OWN_FIT)[1], frozenset(faults))


def _as_warning(fault: Exception) -> str:
    category = StabilityWarning
    return CaughtWarning(category.__module__, category.__name__, fault_of_kernel(fault)).text


@dataclass
class BlockResult:
    """A block's new record; the new values too, if there is no store to take them."""

    record: Record
    n_done: int = 0  # of the task's positions
    values: Mapping[str, Array] = field(default_factory=dict)
    failure: str | None = None  # why the refit at the next position ended the run
    error: BaseException | None = None
    seconds: float = 0.0  # spent on fitting; never stored


@dataclass(frozen=True, kw_only=True)
class RefitTask:
    """Fit some refits of one block, and keep those that it has already."""

    set_name: str
    block: Block  # its place in the store
    cell: Cell  # its place in the job, whose candidates may come in another order
    positions: tuple[int, ...]  # within the block: failures to try again, then new refits
    done: Record  # as the store has it
    candidate_key: str
    engine: str
    layout: Layout
    files: ChunkFiles | None
    skip_failures: bool
    crashes: frozenset[int] = frozenset()  # positions known to kill their worker
    stages: Stages | None = None  # shared with other cells, within one worker's task
    made: Mapping[int, Made] = field(default_factory=dict)  # by position; these need no new fit

    def refit_at(self, position: int) -> int:
        return self.block.number * self.layout.refits_per_chunk + position

    def __call__(self, workload: Workload) -> BlockResult:
        started, fields = time.perf_counter(), self.layout.fields_of(self.block)
        n_kept = self.done.count
        length = max(n_kept, self.positions[-1] + 1)
        values = {name: np.empty((length, *f.shape), f.dtype) for name, f in fields.items()}
        if self.files:
            self.files.check_visible()
            if n_kept:
                for name, rows in self.files.read_block(self.block, self.done).items():
                    values[name][:n_kept] = rows
        fitting_began = time.perf_counter()
        result = self._fit(workload, values)
        result.seconds = time.perf_counter() - fitting_began
        count = result.record.count
        if not self.files:
            result.values = {name: rows[n_kept:count] for name, rows in values.items()}
        elif result.n_done and not workload.is_abandoned:
            self.files.check_visible()
            if not n_kept or self.done.processor == workload.processor:
                result.record.processor = workload.processor
            durable = time.perf_counter() - started > _DURABLE_SECONDS
            finished = {name: rows[:count] for name, rows in values.items()}
            self.files.write(
                self.block, self.candidate_key, finished, result.record, durable=durable
            )
        return result

    def _fit(self, workload: Workload, values: dict[str, Array]) -> BlockResult:
        record, job = self.done.head(self.done.count), workload.job
        result, redact = BlockResult(record), job.redactor(self.cell)
        fit_set = job.set_named(self.set_name)
        with workload.fitting() as caught:
            for position, engine in self._fit_batches(job, values, record, caught):
                if workload.is_abandoned:
                    break
                refit = self.refit_at(position)
                try:
                    if position in self.crashes:
                        raise ClusterError(KILLED)
                    if engine is not None:
                        made = self.made.get(position) or _fit_alone(
                            job, self.set_name, self.cell, refit, engine, self.stages
                        )
                        _keep(fit_set, made.fields, [position], values, record)
                        caught.update(made.warnings)
                        if made.engine != self.engine:
                            record.left_to_fit.append(position)
                    record.failures.pop(position, None)
                except Exception as error:
                    cause = cause_of(error, redact)
                    if not self.skip_failures or isinstance(error, _NEVER_SKIPPED):
                        return replace(result, failure=cause, error=_portable(error))
                    record.failures[position] = cause
                    for name, rows in values.items():
                        rows[position] = self.layout.fields[name].fill
                for text in redacted(caught, redact):
                    record.warn(text, position)
                caught.clear()
                if position == record.count:
                    record.notes.append(fit_set.resampler.notes(refit))
                    record.count += 1
                result.n_done += 1
        return result

    def _fit_batches(
        self, job: Job, values: dict[str, Array], record: Record, caught: set[str]
    ) -> Iterator[tuple[int, str | None]]:
        """Give the kernel several refits at once; yield each position, and its engine if unfitted.

        A batch that fails or warns is repeated one refit at a time, to find the refit at fault.
        """
        one_at_a_time = self.engine in (OWN_FIT, PREPARED) or bool(self.crashes or self.made)
        longest = 1 if one_at_a_time else job.longest_run
        first, fit = self.refit_at(0), partial(job.fit, set_name=self.set_name, stages=self.stages)
        for start in range(0, len(self.positions), longest):
            batch = self.positions[start : start + longest]
            engines: dict[int, str | None] = dict.fromkeys(batch, self.engine)
            fault = None
            if len(batch) > 1:
                try:
                    refits, fitted = fit(self.cell, [first + at for at in batch], self.engine)
                    if accepted := [refit - first for refit in refits]:
                        _keep(job.set_named(self.set_name), fitted, accepted, values, record)
                    if not caught:  # those that the kernel declined are left to the estimator
                        engines = dict.fromkeys(batch, OWN_FIT)
                        engines.update(dict.fromkeys(accepted, None))
                except Exception as error:  # one refit at a time may need less memory
                    fault = None if isinstance(error, MemoryError) else _as_warning(error)
                caught.clear()
            yield from engines.items()
            is_explained = fault in record.warnings or not record.failures.keys().isdisjoint(batch)
            if fault and not is_explained:  # no refit alone repeats the batch's fault
                record.warn(fault, batch[0])

    def fit_again(self, job: Job, position: int) -> Values:
        """One refit's values, each as a stack of one; or none at all if it fails."""
        refit = self.refit_at(position)
        try:
            return _fit_alone(job, self.set_name, self.cell, refit, self.engine).fields
        except MemoryError:
            raise
        except Exception:  # the caller wants to know only whether it fails
            return {}


def _keep(
    fit_set: FitSet, fitted: Values, positions: list[int], values: dict[str, Array], record: Record
) -> None:
    """Put some fits' fields into the block's ``values``, and what they named into its record."""
    for name, rows in values.items():
        shape = fitted[name].shape[1:] if name in fitted else None
        if shape != rows.shape[1:]:
            raise fit_set.recorder_of(name).misshapen(name, shape, rows.shape[1:])
        rows[positions] = fitted[name].astype(rows.dtype, copy=False)
    for name in fitted.keys() - values.keys() - {NAMED}:
        if error := fit_set.recorder_of(name).unexpected(name):
            raise error
    if NAMED in fitted:
        by_position = zip(positions, fitted[NAMED], strict=True)
        record.named |= {position: named for position, named in by_position if named}


def _portable(error: Exception) -> BaseException | None:
    """Return a copy that can cross processes, with the worker's traceback as a note."""
    with suppress(Exception):
        copy: BaseException = pickle.loads(pickle.dumps(error))
        copy.add_note("".join(traceback.format_tb(error.__traceback__)))
        return copy
    return None


@dataclass(frozen=True)
class VerifyTask:
    """Return the blocks whose chunks no longer match their records."""

    files: ChunkFiles
    records: dict[Block, Record]

    def __call__(self, workload: None) -> list[Block]:
        return [b for b, record in self.records.items() if not self.files.is_intact(b, record)]


@dataclass(frozen=True)
class StoredRefits:
    """Some successful refits of one stored block."""

    task: RefitTask
    positions: Sequence[int]

    def read(self) -> list[Values]:
        task = self.task
        assert task.files is not None
        block, named = task.files.read_block(task.block, task.done), task.done.named
        return [
            {name: rows[[at]] for name, rows in block.items()}
            | ({NAMED: np.array([named[at]])} if at in named else {})
            for at in self.positions
        ]


@dataclass(frozen=True)
class ReplayTask:
    """Fit stored refits again, up to the first that differs. Return the verdicts, by refit."""

    stored: StoredRefits
    peers: Sequence[StoredRefits]  # of the same cell, to show how far apart refits are

    def __call__(self, workload: Workload) -> dict[int, Verdict]:
        task, verdicts = self.stored.task, {}
        peers = cache(lambda: [values for each in self.peers for values in each.read()])
        is_same_processor = task.done.processor == workload.processor
        with workload.fitting():
            for position, values in zip(self.stored.positions, self.stored.read(), strict=True):
                fit = partial(task.fit_again, workload.job, position)
                verdict = compare(values, fit, None if is_same_processor else peers)
                verdicts[task.refit_at(position)] = verdict
                if verdict is not Verdict.SAME:
                    break
        return verdicts


@dataclass(frozen=True)
class RetryTask:
    """Whether a refit that failed would now succeed. Nothing is written."""

    task: RefitTask
    position: int

    def __call__(self, workload: Workload) -> bool:
        with workload.fitting(), suppress(MemoryError):
            return bool(self.task.fit_again(workload.job, self.position))
        return False


_MOST_BYTES = 2**27  # of predictions in one NestedTask; more cells get several


@dataclass(frozen=True)
class NestedTask:
    """The same block of several cells, from one fit of each draw. Each is written as if alone."""

    tasks: Sequence[RefitTask]

    def __call__(self, workload: Workload) -> list[BlockResult]:
        stages = workload.job.stages([task.cell[0] for task in self.tasks], self.tasks[0].engine)
        return [replace(task, stages=stages)(workload) for task in self.tasks]


def nested(tasks: Sequence[RefitTask], job: Job) -> Sequence[RefitTask | NestedTask]:
    """The same work, but one task for the cells that differ only in size and share their draws."""
    engines = {task.cell[0]: task.engine for task in tasks}
    if len(engines) == 1:
        return tasks
    family_of = {candidate: job.family(candidate, engine) for candidate, engine in engines.items()}
    groups: dict[Hashable, list[RefitTask]] = defaultdict(list)
    for task in tasks:
        same_draws = task.set_name, task.cell[1:], task.block.number
        groups[family_of[task.cell[0]], same_draws].append(task)
    sent: list[RefitTask | NestedTask] = []
    for group in groups.values():
        step = max(1, _MOST_BYTES // (group[0].layout.refits_per_chunk * job.bytes_per_kernel_fit))
        parts = (group[start : start + step] for start in range(0, len(group), step))
        sent += (part[0] if len(part) == 1 else NestedTask(part) for part in parts)
    return sent
