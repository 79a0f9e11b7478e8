"""Run tasks as ``dask.delayed`` on the caller's Client or scheduler, or on this machine's cores."""

import logging
import queue
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, NamedTuple

import cloudpickle
import dask
from dask.base import get_scheduler
from dask.callbacks import Callback
from dask.delayed import Delayed
from dask.system import CPU_COUNT

from dask_stability import settings
from dask_stability.engine.pool import CRASHED, POOL
from dask_stability.engine.progress import notice
from dask_stability.engine.tasks import Bench
from dask_stability.errors import ClusterError

Task = Callable[[Any], Any]
Deliver = Callable[[Any, Any], None]

#: Tasks per ``dask.compute``, whose cost grows faster than their number.
_WAVE = 500
logger = logging.getLogger("dask_stability")


class Cost(NamedTuple):
    """What is known about some tasks before they run."""

    seconds: float = 0.0  # all together, on one core
    holds_gil: bool = True
    may_crash: bool = False


class _Call:
    """Hides a task from Dask's search for collections, and labels its result."""

    def __init__(self, position: int, task: Task) -> None:
        self.position, self.task = position, task

    def __call__(self, shared: Any) -> tuple[int, Any]:
        return self.position, shared(self.task) if callable(shared) else self.task(shared)


def _delay(tasks: Sequence[Task], start: int, stop: int, shared: Any) -> list[Delayed]:
    # Keys are never reused: Dask would skip a write whose key it had already computed.
    name = f"{type(tasks[0]).__name__.removesuffix('Task').lower()}-{uuid.uuid4().hex}"
    return [
        dask.delayed(_Call(i, task), name=name, traverse=False)(shared, dask_key_name=(name, i))
        for i, task in enumerate(tasks[start:stop], start)
    ]


def _node(value: Any) -> Delayed:
    node: Delayed = dask.delayed(value, name=f"inputs-{uuid.uuid4().hex}", traverse=False)
    return node


def _compute(tasks: Sequence[Task], shared: Any, deliver: Deliver, **options: Any) -> None:
    waiting = set(range(len(tasks)))

    def arrived(position: int, result: Any) -> None:
        if position in waiting:
            waiting.remove(position)
            deliver(tasks[position], result)

    def after_task(key: Any, result: Any, *_: Any) -> None:
        if isinstance(key, tuple):
            arrived(*result)

    callbacks = [(None, None, None, after_task, None), *Callback.active]
    node, wave = _node(shared), max(_WAVE, 32 * CPU_COUNT)
    for start in range(0, len(tasks), wave):
        calls = _delay(tasks, start, start + wave, node)
        for result in dask.compute(*calls, callbacks=callbacks, optimize_graph=False, **options):
            arrived(*result)  # for schedulers that call no callbacks


class Scheduler(ABC):
    """Somewhere to run tasks. Each takes the run's bench, and its result goes to ``deliver``."""

    cores = CPU_COUNT
    is_local = True

    def __init__(self, bench: Bench) -> None:
        self.bench = bench

    @abstractmethod
    def run(self, tasks: Sequence[Task], deliver: Deliver, cost: Cost) -> None:
        """Run the tasks. One that kills its worker is delivered with CRASHED as its result."""

    def close(self) -> None:  # noqa: B027
        """Let go of the run's data."""


class Configured(Scheduler):
    """Whatever ``dask.config`` names."""

    def run(self, tasks: Sequence[Task], deliver: Deliver, cost: Cost) -> None:
        _compute(tasks, self.bench, deliver)


class ThisMachine(Scheduler):
    """The calling thread, threads or processes: whichever should finish first."""

    _START_SECONDS = 3.0  # about twice what new processes take to import scikit-learn
    _spent = 0.0  # without processes, in this interpreter; many short runs also earn them

    def __init__(self, bench: Bench, user_modules: Collection[str], shared: bool) -> None:
        super().__init__(bench)
        self.user_modules, self.shared = user_modules, shared
        self.cores = max(1, dask.config.get("num_workers", None) or CPU_COUNT // bench.threads)

    @cached_property
    def _payload(self) -> bytes | None:
        try:
            return bytes(cloudpickle.dumps(self.bench)) if self.shared else None
        except Exception as error:
            logger.info("The model cannot be sent to other processes, so threads run it: %s", error)
            return None

    def run(self, tasks: Sequence[Task], deliver: Deliver, cost: Cost) -> None:
        seconds, holds_gil, may_crash = cost
        is_doubtful = holds_gil and len(tasks) > 2 and 0 < seconds < len(tasks) / 2
        if is_doubtful and not (POOL.is_warm or may_crash):
            # A process's first fit is slow, so time a task before paying for processes.
            started = time.perf_counter()
            _compute(tasks[:1], self.bench, deliver, scheduler="synchronous")
            tasks, seconds = tasks[1:], (time.perf_counter() - started) * (len(tasks) - 1)
        if (may_crash or self._deserves_processes(seconds, holds_gil)) and self._payload:
            with (
                ThreadPoolExecutor(self.cores) as threads,
                POOL.lend(self.cores, self._payload, self.user_modules) as in_process,
            ):
                _compute(tasks, in_process, deliver, scheduler="threads", pool=threads)
        elif len(tasks) <= 1 or seconds < (self._START_SECONDS if holds_gil else 0.03):
            ThisMachine._spent += seconds if holds_gil else 0
            _compute(tasks, self.bench, deliver, scheduler="synchronous")
        else:
            with ThreadPoolExecutor(self.cores) as threads:
                _compute(tasks, self.bench, deliver, scheduler="threads", pool=threads)

    def _deserves_processes(self, seconds: float, holds_gil: bool) -> bool:
        if not holds_gil:  # even a kernel's threads queue for the GIL now and then
            return seconds > 30
        return seconds > 0.15 and (POOL.is_warm or seconds + self._spent > self._START_SECONDS)


class Cluster(Scheduler):
    """A ``distributed.Client``, fed a bounded window of tasks."""

    is_local = False

    def __init__(self, bench: Bench, client: Any) -> None:
        super().__init__(bench)
        self.client = client
        self.cores = max(sum(client.nthreads().values()), CPU_COUNT)
        self._inputs: Delayed | None = None

    def _send_inputs(self) -> Delayed:
        # Unlike scattered data, a persisted task outlives its workers: the scheduler keeps it.
        if self._inputs is None:
            with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1PB"}):
                self._inputs = self.client.persist(_node(self.bench), optimize_graph=False)
        return self._inputs

    def close(self) -> None:
        self._inputs = None

    def run(self, tasks: Sequence[Task], deliver: Deliver, cost: Cost) -> None:
        from distributed import KilledWorker

        ended: queue.SimpleQueue[tuple[Any, Any]] = queue.SimpleQueue()

        def fetch(future: Any) -> None:  # in the client's thread, as it may wait for new workers
            try:
                ended.put((future, future.result()[1]))
            except BaseException as error:
                ended.put((future, CRASHED if isinstance(error, KilledWorker) else error))

        running: dict[Any, Task] = {}
        n_sent, watch = 0, _Watch(self.client)
        try:
            while running or n_sent < len(tasks):
                # A deep queue also tells an adaptive cluster how far to grow.
                window = max(2 * _WAVE, 4 * watch.threads)
                if n_sent < len(tasks) and len(running) <= window - _WAVE:
                    calls = _delay(tasks, n_sent, n_sent + _WAVE, self._send_inputs())
                    for future in self.client.compute(calls, optimize_graph=False):
                        running[future] = tasks[n_sent]
                        future.add_done_callback(fetch)
                        n_sent += 1
                    continue
                try:
                    future, result = ended.get(timeout=1)
                except queue.Empty:
                    watch.check()
                    continue
                if isinstance(result, BaseException):
                    raise _explained(result)
                future.release()
                deliver(running.pop(future), result)
        finally:
            if running and self.client.status == "running":
                self.client.cancel(list(running))


def _explained(error: BaseException) -> BaseException:
    from distributed.client import FutureCancelledError

    if isinstance(error, FutureCancelledError):
        return ClusterError(
            f"The cluster dropped the run's tasks ({error.reason}). Finished refits stay in the "
            "store; repeat the call on a working cluster."
        )
    return error


class _Watch:
    """Says so when a cluster has no workers, rather than wait in silence."""

    _FIRST_NOTICE, _LATER_NOTICES = 5.0, 300.0

    def __init__(self, client: Any) -> None:
        self.client, self.threads = client, 0
        self.last_seen = time.monotonic()
        self.next_notice = self._FIRST_NOTICE

    def check(self) -> None:
        if self.client.status != "running":
            raise ClusterError("The scheduler is gone. Finished refits stay in the store.")
        self.threads = sum(self.client.nthreads().values())
        if self.threads:
            self.last_seen, self.next_notice = time.monotonic(), self._FIRST_NOTICE
            return
        waited, limit = time.monotonic() - self.last_seen, settings.no_workers_timeout()
        if limit is not None and waited > limit:
            raise ClusterError(
                f"The cluster has had no workers for {waited:.0f} s. Finished refits stay in the "
                "store; repeat the call once it has workers."
            )
        if waited > self.next_notice:
            self.next_notice += self._LATER_NOTICES
            notice(
                f"The cluster has had no workers for {waited:.0f} s; the run goes on when one "
                "joins. It is safe to interrupt: finished refits stay in the store."
            )


def choose_scheduler(bench: Bench, user_modules: Collection[str], shared: bool) -> Scheduler:
    """The active Client, else the configured scheduler, else this machine."""
    get = get_scheduler()
    if get is None:
        return ThisMachine(bench, user_modules, shared)
    client = getattr(get, "__self__", None)
    return Cluster(bench, client) if hasattr(client, "nthreads") else Configured(bench)
