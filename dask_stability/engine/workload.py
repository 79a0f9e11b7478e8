"""What every task of a run is given, and how it reaches other processes as the driver has it."""

import io
import json
import os
import pickle
import platform
import sys
import threading
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from types import ModuleType
from typing import Any, Self

import cloudpickle
import numpy as np
import sklearn
from llvmlite.binding import get_host_cpu_name
from threadpoolctl import threadpool_info

from dask_stability.engine.isolation import isolated
from dask_stability.errors import ClusterError
from dask_stability.fitting.agreement import Values, Verdict, compare, shows_change
from dask_stability.fitting.job import Job
from dask_stability.store.manifest import library_versions, versions_for
from dask_stability.study.fingerprint import digest, is_editable, is_users
from dask_stability.study.plan import ORIGINAL, OWN_FIT, Cell
from dask_stability.study.study import Plan

_DIGITS = 8  # every record holds one, and a run meets only a few kinds


@cache
def processor_kind(threads: int) -> str:
    """A digest of the processor, and of all else that decides the order of a fit's sums."""
    blas = {str(each.get("architecture")) for each in threadpool_info() if "architecture" in each}
    compiled_for = os.environ.get("NUMBA_CPU_NAME") or get_host_cpu_name()
    vector_units = np.show_config(mode="dicts").get("SIMD Extensions")
    versions = [library_versions()[name] for name in ("dask-stability", "numpy", "scipy")]
    kind = platform.machine(), sorted(blas), compiled_for, vector_units, versions, threads
    return digest(kind)[:_DIGITS]


_LEAST_FRAME_BYTES = 2**20  # smaller arrays are cheaper to copy into the pickle than to send apart
_MACHINERY = "__builtins__", "__loader__", "__spec__"  # of a module, and not its state
_PICKLING = threading.Lock()  # cloudpickle's list of modules belongs to the process
_IN_THIS_PROCESS: "weakref.WeakValueDictionary[str, Workload]" = weakref.WeakValueDictionary()


class UntrustedWorkerError(ClusterError):
    """A worker would fit another model than the driver's."""


@dataclass
class Workload:
    """The job, its settings, and reference fits of the driver's that workers must reproduce."""

    job: Job
    threads: int
    users_cells: list[Cell]  # one for each body of the user's own code
    libraries: list[str]  # that the models use
    sklearn_config: dict[str, Any] = field(default_factory=sklearn.get_config)
    n_reference_fits: int = 1  # of each of those cells
    reference_fits: dict[Cell, dict[int, Values]] = field(default_factory=dict)  # by cell and refit
    drivers_processor: str = ""
    is_abandoned: bool = False  # tells tasks in the driver's threads to stop

    @classmethod
    def of(cls, plan: Plan, job: Job, threads: int) -> Self:
        cells: dict[frozenset[str], Cell] = {}
        for position, modules in enumerate(plan.modules):
            if users := frozenset(filter(is_users, modules)):
                cells.setdefault(users, plan.first_cell(position))
        return cls(job, threads, users_cells=list(cells.values()), libraries=plan.libraries)

    @property
    def processor(self) -> str:
        """The kind of processor that this process runs on."""
        return processor_kind(self.threads)

    def take_reference_fits(self) -> None:
        """Keep the first refits that succeed, as reference fits.

        The original would not do: at its own rows, a deep tree gives y whatever its settings.
        """
        self.drivers_processor = self.processor
        with self.fitting():
            for cell in self.users_cells:
                made = self.reference_fits[cell] = {}
                for refit in self.job.main.resampler.trials:
                    if refit != ORIGINAL and len(made) < self.n_reference_fits:
                        with suppress(Exception):  # the refit's own task will report it
                            made[refit] = self._fit(cell, refit)

    def reproduces_reference_fits(self) -> bool:
        """A model that draws from a global generator passes, as no comparison can judge it."""
        is_same_processor = self.processor == self.drivers_processor
        with self.fitting():
            for cell, made in self.reference_fits.items():
                verdicts, peers = [], None if is_same_processor else made.values
                for refit, values in made.items():
                    verdicts.append(compare(values, partial(self._fit, cell, refit), peers))
                    if verdicts[0] is not Verdict.APART:  # only then are the others worth the time
                        break
                if shows_change(verdicts):
                    return False
        return True

    def _fit(self, cell: Cell, refit: int) -> Values:
        return self.job.fit(cell, [refit], OWN_FIT)[1]

    @contextmanager
    def fitting(self) -> Iterator[set[str]]:
        """Yield the set into which this thread's warnings go."""
        with isolated(self.threads) as caught, sklearn.config_context(**self.sklearn_config):
            yield caught


class Payload:
    """A workload that is pickled at most once, and checked by each process that opens it."""

    _opening = threading.Lock()
    _last_trusted = ""  # for schedulers that send the payload again with every task

    def __init__(self, workload: Workload | None, token: str = "", frames: Any = None) -> None:
        self.workload, self.token, self._frames = workload, token or uuid.uuid4().hex, frames
        if workload is not None:
            _IN_THIS_PROCESS[self.token] = workload

    def __call__(self, task: Callable[[Workload], Any]) -> Any:
        if self.workload is None:
            with self._opening:
                # Unpickling the user's classes in the driver would overwrite their methods.
                self.workload = _IN_THIS_PROCESS.get(self.token) or self._opened()
                _IN_THIS_PROCESS[self.token] = self.workload
        return task(self.workload)

    def __reduce__(self) -> tuple[Any, ...]:
        frames = [pickle.PickleBuffer(f) if isinstance(f, memoryview) else f for f in self.frames]
        return Payload, (None, self.token, frames)

    @property
    def frames(self) -> list[Any]:
        """The driver's library versions, the pickle, and large arrays as they lie in memory."""
        if self._frames is None:
            assert self.workload is not None
            self.workload.take_reference_fits()
            with suppress(Exception), _by_value(bool(self.workload.users_cells)):
                self._frames = _pickled(self.workload)
            if self._frames is None:  # a module holds what cannot be pickled: workers import it
                self._frames = _pickled(self.workload)
        return list(self._frames)

    def _opened(self) -> Workload:
        versions, pickled, *arrays = self._frames
        libraries, drivers = json.loads(bytes(versions))
        # A library that a worker lacks is no mismatch: the fits will fail, if they do need it.
        ours = drivers | versions_for(libraries)
        if unlike := [name for name in drivers if ours[name] != drivers[name]]:
            has, needs = (", ".join(f"{n} {side[n]}" for n in unlike) for side in (ours, drivers))
            raise UntrustedWorkerError(
                f"A worker has {has} but the driver has {needs}. Install the same versions on both."
            )
        # Some estimators refuse read-only arrays. The copies replace the frames, to free those.
        arrays = [bytearray(each) if memoryview(each).readonly else each for each in arrays]
        self._frames[2:] = arrays
        workload: Workload | None = None
        try:
            workload = pickle.loads(pickled, buffers=arrays)
            assert workload is not None
            is_trusted = Payload._last_trusted == self.token or workload.reproduces_reference_fits()
        except Exception as error:
            cause = str(error)
            if workload is not None:
                for cell in workload.users_cells:
                    cause = workload.job.redactor(cell)(cause)
            raise UntrustedWorkerError(
                f"A worker cannot make the driver's fit ({type(error).__name__}: {cause}). Give "
                "the workers the driver's packages and files."
            ) from error
        if not is_trusted:
            raise UntrustedWorkerError(
                "A worker fits another model than the driver does, from the same rows. Your code "
                "reads something that differs there: a module imported inside a function, an "
                "installed package, a file or an environment variable. Make it a parameter of the "
                "model, or give the workers the same. If the model magnifies rounding, as a neural "
                "network may, give them the driver's kind of processor too."
            )
        Payload._last_trusted = self.token
        return workload


class _Pickler(cloudpickle.Pickler):
    """Makes a module before filling it, since a package and its modules refer to each other."""

    def reducer_override(self, value: Any) -> Any:
        if (
            isinstance(value, ModuleType)
            and value.__name__ in cloudpickle.list_registry_pickle_by_value()
        ):
            content = {k: v for k, v in vars(value).items() if k not in _MACHINERY}
            return ModuleType, (value.__name__,), content
        return super().reducer_override(value)


def _pickled(workload: Workload) -> list[Any]:
    arrays: list[memoryview] = []

    def is_small(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _LEAST_FRAME_BYTES:
            return True
        arrays.append(buffer.raw())
        return False

    pickled = io.BytesIO()
    _Pickler(pickled, protocol=5, buffer_callback=is_small).dump(workload)
    versions = json.dumps([workload.libraries, versions_for(workload.libraries)])
    return [versions.encode(), pickled.getvalue(), *arrays]


@contextmanager
def _by_value(has_users_code: bool) -> Iterator[None]:
    """Have the user's modules pickled as they now are; a fresh import would reset them."""
    with _PICKLING:
        names = set(filter(is_editable, list(sys.modules))) if has_users_code else set()
        modules = [sys.modules[n] for n in names - cloudpickle.list_registry_pickle_by_value()]
        modules = list({module.__name__: module for module in modules}.values())
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        try:
            yield
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)
