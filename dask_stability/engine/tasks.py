"""The functions that run on workers. Any of them may run twice."""

import pickle
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import sklearn

from dask_stability.engine.isolation import isolated
from dask_stability.errors import ClusterError, StabilityError
from dask_stability.fingerprint import without_secrets
from dask_stability.plan import OWN_FIT, Array, Block, Job, Pilot, Record
from dask_stability.store import ChunkFiles, Layout

#: Work that took less than this is cheaper to repeat after a power cut than to flush to disk.
_DURABLE_SECONDS = 1.0


@dataclass(frozen=True)
class Bench:
    """What every task of a run is given, once per worker."""

    job: Job
    threads: int
    sklearn_version: str = sklearn.__version__
    sklearn_config: dict[str, object] = field(default_factory=sklearn.get_config)

    def check_worker(self) -> None:
        if sklearn.__version__ != self.sklearn_version:
            raise ClusterError(
                f"A worker has scikit-learn {sklearn.__version__} but the driver has "
                f"{self.sklearn_version}. Install the same version on both."
            )


@dataclass(frozen=True)
class PilotTask:
    """Fit one candidate on all rows."""

    candidate: int
    engine: str
    cores: int

    def __call__(self, bench: Bench) -> tuple[Pilot, set[str]]:
        bench.check_worker()
        with isolated(bench.threads) as caught, sklearn.config_context(**bench.sklearn_config):
            return bench.job.pilot(self.candidate, self.engine, self.cores), caught


@dataclass
class Outcome:
    """A block's new record; the new values too, if there is no store to take them."""

    record: Record
    values: Mapping[str, Array] = field(default_factory=dict)
    failure: str | None = None  # why the refit after the recorded ones ended the run
    error: BaseException | None = None


@dataclass(frozen=True)
class RefitTask:
    """Bring one block up to ``length`` refits, keeping those that ``done`` records."""

    block: Block
    length: int
    done: Record  # as the store has it
    n_kept: int
    candidate: int  # its position in the job, where ``block`` has its position in the store
    owner: str
    engine: str
    layout: Layout
    files: ChunkFiles | None
    skip_failures: bool
    crashes: frozenset[int] = frozenset()  # positions known to kill their worker

    @property
    def n_new(self) -> int:
        return self.length - self.n_kept

    def index(self, position: int) -> int:
        return self.block.number * self.layout.refits_per_chunk + position

    def __call__(self, bench: Bench) -> Outcome:
        bench.check_worker()
        started, fields = time.perf_counter(), self.layout.fields_of(self.block)
        values = {name: np.empty((self.length, *f.shape), f.dtype) for name, f in fields.items()}
        if self.files:
            self.files.check_visible()
            if self.n_kept:
                for name, rows in self.files.read_block(self.block, self.done).items():
                    values[name][: self.n_kept] = rows[: self.n_kept]
        outcome = self._fit(bench, values)
        count = outcome.record.count
        if not self.files:
            outcome.values = {name: rows[self.n_kept : count] for name, rows in values.items()}
        elif count > self.n_kept:
            self.files.check_visible()
            durable = time.perf_counter() - started > _DURABLE_SECONDS
            finished = {name: rows[:count] for name, rows in values.items()}
            self.files.write(self.block, self.owner, finished, outcome.record, durable)
        return outcome

    def _fit(self, bench: Bench, values: dict[str, Array]) -> Outcome:
        record = self.done.head(self.n_kept)
        with isolated(bench.threads) as caught, sklearn.config_context(**bench.sklearn_config):
            for position, engine in self._fit_runs(bench.job, values, caught):
                try:
                    if engine is not None:
                        _keep(self.fit_alone(bench.job, position, engine), [position], values)
                except Exception as error:
                    cause = _cause(error)
                    # Running out of memory says nothing about the resample, so it is never skipped.
                    if not self.skip_failures or isinstance(error, MemoryError):
                        return Outcome(record, failure=cause, error=_portable(error))
                    record.failures[position] = cause
                    for name, rows in values.items():
                        rows[position] = self.layout.fields[name].fill
                for text in caught:
                    record.warnings.setdefault(without_secrets(text), []).append(position)
                caught.clear()
                record.notes.append(bench.job.notes(self.index(position)))
                record.count += 1
        return Outcome(record)

    def _fit_runs(
        self, job: Job, values: dict[str, Array], caught: set[str]
    ) -> Iterator[tuple[int, str | None]]:
        """Hand runs to the kernel; yield each position, and the engine that must still fit it.

        A run that fails or warns is repeated one refit at a time, which shows the one to charge.
        """
        longest = 1 if self.engine == OWN_FIT or self.crashes else job.longest_run()
        first = self.index(0)
        for start in range(self.n_kept, self.length, longest):
            run = range(start, min(start + longest, self.length))
            engines: dict[int, str | None] = dict.fromkeys(run, self.engine)
            if len(run) > 1:
                with suppress(Exception):
                    indices, fitted = job.refit_together(
                        self.candidate, self.block.split, [first + at for at in run], self.engine
                    )
                    if positions := [index - first for index in indices]:
                        _keep(fitted, positions, values)
                    if not caught:
                        engines = {**dict.fromkeys(run, OWN_FIT), **dict.fromkeys(positions)}
                caught.clear()
            yield from engines.items()

    def fit_alone(self, job: Job, position: int, engine: str) -> Mapping[str, Array]:
        """Return one refit's values, each as a stack of one."""
        if position in self.crashes:
            raise ClusterError("it killed its worker (a crash, or too little memory), run alone")
        cell, index = (self.candidate, self.block.split), self.index(position)
        if engine != OWN_FIT:
            accepted, fitted = job.refit_together(*cell, [index], engine)
            if accepted:
                return fitted
        return {name: value[None] for name, value in job.refit(*cell, index).items()}


def _keep(fitted: Mapping[str, Array], positions: list[int], values: dict[str, Array]) -> None:
    for name, rows in values.items():
        value = fitted[name]
        if value.shape[1:] != rows.shape[1:]:
            raise ValueError(f"it gave shape {value.shape[1:]} where {rows.shape[1:]} was expected")
        if rows.dtype.kind != "f" and value.max() > np.iinfo(rows.dtype).max:
            raise OverflowError(f"{name} reached {value.max()}, which {rows.dtype} cannot hold")
        rows[positions] = value.astype(rows.dtype, copy=False)


def _cause(error: Exception) -> str:
    kind = "" if isinstance(error, StabilityError) else f"{type(error).__name__}: "
    return without_secrets(kind + str(error))[:1000]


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

    def __call__(self, bench: object) -> list[Block]:
        return [b for b, record in self.records.items() if not self.files.is_intact(b, record)]


@dataclass(frozen=True)
class ReplayTask:
    """Fit a stored refit again: False if the model has changed, None if that cannot be told."""

    task: RefitTask
    position: int

    def __call__(self, bench: Bench) -> bool | None:
        bench.check_worker()
        assert self.task.files is not None
        block = self.task.files.read_block(self.task.block, self.task.done)
        stored = {name: rows[[self.position]] for name, rows in block.items()}
        first = self._refit(bench)
        if _agree(stored, first):
            return True
        return False if _agree(first, self._refit(bench)) else None

    def _refit(self, bench: Bench) -> Mapping[str, Array]:
        with isolated(bench.threads), sklearn.config_context(**bench.sklearn_config):
            return self.task.fit_alone(bench.job, self.position, self.task.engine)


def _agree(first: Mapping[str, Array], second: Mapping[str, Array]) -> bool:
    def close(a: Array, b: Array) -> bool:
        # Room for another processor's rounding, measured against the spread of the values.
        scale = float(np.ptp(np.nan_to_num(a.astype(float))))
        return a.shape == b.shape and np.allclose(a, b, 1e-9, 1e-6 * scale, equal_nan=True)

    return all(close(value, second[name]) for name, value in first.items())
