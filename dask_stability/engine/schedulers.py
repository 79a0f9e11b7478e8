"""Run tasks as ``dask.delayed``: on a Client, on the configured scheduler or on this machine."""

import logging
import multiprocessing
import os
import queue
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from multiprocessing.pool import ThreadPool
from typing import Any, NamedTuple

import dask
import dask.threaded
from dask.base import get_scheduler
from dask.callbacks import Callback
from dask.delayed import Delayed
from dask.system import CPU_COUNT

from dask_stability.engine import settings
from dask_stability.engine.isolation import is_inside_a_fit
from dask_stability.engine.pool import CRASHED, POOL, spooled
from dask_stability.engine.progress import notice
from dask_stability.engine.workload import Payload, UntrustedWorkerError, Workload
from dask_stability.errors import ClusterError
from dask_stability.store.backends import Backend

Task = Callable[[Any], Any]
Deliver = Callable[[Any, Any], None]

#: Tasks per ``dask.compute``, whose cost grows faster than their number.
_WAVE = 500
_START_SECONDS = 3.0  # about twice what new processes take to import scikit-learn
_WARM_SECONDS = 0.15  # less work than this is not worth sending even to warm processes
_THREAD_SECONDS = 0.03  # nor less than this to threads
_KERNEL_PROCESS_SECONDS = 30.0  # even a kernel's threads queue for the GIL now and then
_QUICK_TASK_SECONDS = 0.6  # a first fit this quick may have spent its time on imports
#: Workers may have other processors. Three refits show how far apart refits are, and outvote one
#: in which rounding has tipped a choice.
_N_REFERENCE_FITS = 3

logger = logging.getLogger("dask_stability")


class Cost(NamedTuple):
    """What is known about some tasks before they run."""

    seconds: float = 0.0  # all together, on one core
    holds_gil: bool = True
    may_crash: bool = False  # or run out of memory, and so needs a process of its own
    fits: bool = True  # and so needs the workload


class _Call:
    """Wraps a task, so that Dask looks for no collections in it, and numbers its result."""

    def __init__(self, position: int, task: Task) -> None:
        self.position, self.task = position, task

    def __call__(self, inputs: Callable[[Task], Any]) -> tuple[int, Any]:
        return self.position, inputs(self.task)


def _without_workload(task: Task) -> Any:
    return task(None)


def _delay(tasks: Sequence[Task], start: int, stop: int, shared: Any) -> list[Delayed]:
    # Keys are never reused: Dask would skip a write whose key it had already computed.
    name = f"{type(tasks[0]).__name__.removesuffix('Task').lower()}-{uuid.uuid4().hex}"
    return [
        dask.delayed(_Call(i, task), name=name, traverse=False)(shared, dask_key_name=(name, i))
        for i, task in enumerate(tasks[start:stop], start)
    ]


def _as_node(value: Any) -> Delayed:
    node: Delayed = dask.delayed(value, name=f"inputs-{uuid.uuid4().hex}", traverse=False)
    return node


def _compute(tasks: Sequence[Task], shared: Any, deliver: Deliver, **options: Any) -> None:
    """Have Dask call ``shared(task)`` for each task, and deliver each result as it comes."""
    waiting = set(range(len(tasks)))

    def arrived(position: int, result: Any) -> None:
        if position in waiting:
            waiting.remove(position)
            deliver(tasks[position], result)

    def after_task(key: Any, result: Any, *_: Any) -> None:
        if isinstance(key, tuple):
            arrived(*result)

    # Dask's five hooks are start, start_state, pretask, posttask and finish.
    callbacks = [(None, None, None, after_task, None), *Callback.active]
    node, wave = _as_node(shared), max(_WAVE, 32 * CPU_COUNT)
    for start in range(0, len(tasks), wave):
        calls = _delay(tasks, start, start + wave, node)
        for result in dask.compute(*calls, callbacks=callbacks, optimize_graph=False, **options):
            arrived(*result)  # for schedulers that call no callbacks


class Scheduler:
    """Runs tasks on the run's workload. This base class uses whatever ``dask.config`` names."""

    cores = CPU_COUNT
    is_local = True

    def __init__(self, workload: Workload) -> None:
        self.workload, self.payload = workload, Payload(workload)

    def inputs(self, cost: Cost) -> Callable[[Task], Any]:
        return self.payload if cost.fits else _without_workload

    def run(self, tasks: Sequence[Task], deliver: Deliver, cost: Cost) -> None:
        """Give ``deliver`` each task and its result, which is CRASHED if it killed its worker."""
        _compute(tasks, self.inputs(cost), deliver)


class ThisThread(Scheduler):
    """One task after another."""

    cores = 1

    def run(self, tasks: Sequence[Task], deliver: Deliver, cost: Cost) -> None:
        _compute(tasks, self.inputs(cost), deliver, scheduler="synchronous")


def local_cores(threads: int = 1) -> int:
    """How many fits of so many threads this machine runs at once."""
    return int(max(1, dask.config.get("num_workers", None) or CPU_COUNT // threads))


class ThisMachine(Scheduler):
    """The calling thread, threads or processes: whichever should finish first."""

    _spent = 0.0  # seconds of fitting without processes; enough short runs justify starting them

    def __init__(self, workload: Workload, *, shared: bool) -> None:
        """``shared`` says that other processes can reach the store."""
        super().__init__(workload)
        # A daemon, such as a worker of multiprocessing.Pool, may have no children.
        self.may_use_processes = shared and not multiprocessing.current_process().daemon
        self.cores = local_cores(workload.threads)

    def run(self, tasks: Sequence[Task], deliver: Deliver, cost: Cost) -> None:
        seconds, inputs = cost.seconds, self.inputs(cost)
        is_quick = len(tasks) > 2 and 0 < seconds < len(tasks) * _QUICK_TASK_SECONDS
        is_quick &= not self.workload.job.sample.is_large  # a refit here would copy it twice
        if is_quick and cost.holds_gil and not (POOL.is_warm or cost.may_crash):
            # A process's first fit is slow, so time a task before paying for processes.
            started = time.perf_counter()
            _compute(tasks[:1], inputs, deliver, scheduler="synchronous")
            tasks, seconds = tasks[1:], (time.perf_counter() - started) * (len(tasks) - 1)
        if tasks and (cost.may_crash or self._deserves_processes(seconds, cost.holds_gil)):
            tasks = self._run_in_processes(tasks, deliver)
        worth_threads = _START_SECONDS if cost.holds_gil else _THREAD_SECONDS
        if len(tasks) <= 1 or seconds < worth_threads:
            if cost.holds_gil and tasks:
                ThisMachine._spent += seconds
            _compute(tasks, inputs, deliver, scheduler="synchronous")
        else:
            self._run_in_threads(tasks, inputs, deliver)

    def _deserves_processes(self, seconds: float, holds_gil: bool) -> bool:
        if not holds_gil:
            return seconds > _KERNEL_PROCESS_SECONDS
        return seconds > _WARM_SECONDS and (POOL.is_warm or seconds + self._spent > _START_SECONDS)

    def _run_in_processes(self, tasks: Sequence[Task], deliver: Deliver) -> Sequence[Task]:
        """Return the tasks that are left, because no process can fit the driver's model."""
        if not self.may_use_processes:
            return tasks
        left = {id(task): task for task in tasks}

        def delivered(task: Task, result: Any) -> None:
            deliver(left.pop(id(task)), result)

        with ExitStack() as exits:
            try:
                spool = exits.enter_context(spooled(self.payload))
            except Exception as error:  # it cannot be pickled, or there is no room for it
                return self._without_processes(tasks, error)
            try:
                with POOL.lend(self.cores, spool) as in_process:
                    self._run_in_threads(tasks, in_process, delivered)
            except UntrustedWorkerError as error:
                return self._without_processes(list(left.values()), error)
        return []

    def _without_processes(self, tasks: Sequence[Task], error: Exception) -> Sequence[Task]:
        logger.info("Threads run the model, as other processes cannot (%s).", type(error).__name__)
        self.may_use_processes = False
        return tasks

    def _run_in_threads(
        self, tasks: Sequence[Task], inputs: Callable[[Task], Any], deliver: Deliver
    ) -> None:
        """After an error, running tasks may finish and be kept; after Ctrl-C, nobody waits."""
        threads = ThreadPool(self.cores)  # of daemons, unlike concurrent.futures'
        try:
            _compute(tasks, inputs, deliver, scheduler="threads", pool=threads)
        except Exception:
            threads.close()
            threads.join()
            raise
        except BaseException:
            self.workload.is_abandoned = True
            raise
        finally:
            threads.terminate()


class Cluster(Scheduler):
    """Feeds the caller's Client a bounded window of tasks, and watches over its workers."""

    is_local = False

    def __init__(self, workload: Workload, client: Any) -> None:
        super().__init__(workload)
        workload.n_reference_fits = _N_REFERENCE_FITS
        self.client = client
        self.cores = max(sum(client.nthreads().values()), CPU_COUNT)
        self._inputs: Delayed | None = None

    def _send_inputs(self, cost: Cost) -> Delayed:
        if not cost.fits:
            return _as_node(self.inputs(cost))
        # Unlike scattered data, a persisted task outlives its workers: the scheduler keeps it.
        if self._inputs is None:
            _ = self.payload.frames  # here, so that the driver's own fits are not made by Dask
            with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1PB"}):
                self._inputs = self.client.persist(_as_node(self.payload), optimize_graph=False)
        return self._inputs

    def close(self) -> None:
        """Let the cluster drop the run's data."""
        self._inputs = None

    def run(self, tasks: Sequence[Task], deliver: Deliver, cost: Cost) -> None:
        if not tasks:
            return
        ended: queue.SimpleQueue[Any] = queue.SimpleQueue()
        fetched: queue.SimpleQueue[tuple[Any, Any]] = queue.SimpleQueue()
        threading.Thread(target=_fetch, args=(ended, fetched), daemon=True).start()
        running: dict[Any, Task] = {}
        n_sent, watch = 0, _Watch(self.client)
        try:
            while running or n_sent < len(tasks):
                # A deep queue also tells an adaptive cluster how far to grow.
                if n_sent < len(tasks) and len(running) <= max(_WAVE, 4 * watch.threads):
                    calls = _delay(tasks, n_sent, n_sent + _WAVE, self._send_inputs(cost))
                    for future in self.client.compute(calls, optimize_graph=False):
                        running[future] = tasks[n_sent]
                        future.add_done_callback(ended.put)
                        n_sent += 1
                    continue
                watch.check()
                try:
                    future, result = fetched.get(timeout=1)
                except queue.Empty:
                    continue
                if isinstance(result, BaseException):
                    raise result
                future.release()
                deliver(running.pop(future), result)
        finally:
            ended.put(None)
            if running and self.client.status == "running":
                self.client.cancel(list(running))


def _fetch(ended: Any, fetched: Any) -> None:
    """Runs in a thread that can be abandoned: it waits for ever if a result's worker has gone."""
    from distributed import KilledWorker
    from distributed.client import FutureCancelledError

    while (future := ended.get()) is not None:
        try:
            _, result = future.result()
        except KilledWorker:
            result = CRASHED
        except FutureCancelledError as error:
            advice = "Finished refits stay in the store; repeat the call on a working cluster."
            result = ClusterError(f"The tasks were dropped ({error.reason}). {advice}")
        except BaseException as error:
            result = error
        fetched.put((future, result))


class _Watch:
    """Says so when a cluster has no workers, rather than wait in silence."""

    _FIRST_NOTICE, _LATER_NOTICES = 5.0, 300.0  # seconds; a batch queue may take hours

    def __init__(self, client: Any) -> None:
        self.client, self.threads = client, 0
        self.last_look = self.last_seen = time.monotonic()
        self.next_notice = self._FIRST_NOTICE

    def check(self) -> None:
        if (now := time.monotonic()) < self.last_look + 1:
            return
        if self.client.status != "running":
            raise ClusterError("The scheduler is gone. Finished refits stay in the store.")
        self.last_look, self.threads = now, sum(self.client.nthreads().values())
        if self.threads:
            self.last_seen, self.next_notice = now, self._FIRST_NOTICE
            return
        waited, limit = now - self.last_seen, settings.no_workers_timeout()
        state = (
            f"The cluster has had no workers for {waited:.0f} s. Finished refits stay in the store"
        )
        if limit is not None and waited > limit:
            raise ClusterError(f"{state}; repeat the call once it has workers.")
        if waited > self.next_notice:
            self.next_notice += self._LATER_NOTICES
            notice(f"{state}, so it is safe to interrupt; or the run goes on when a worker joins.")


@contextmanager
def scheduler_for(workload: Workload, backend: Backend | None) -> Iterator[Scheduler]:
    """The active Client, else the configured scheduler, else this machine."""
    scheduler: Scheduler
    with ExitStack() as exits:
        if is_inside_a_fit():  # the outer run has the cores already
            scheduler = ThisThread(workload)
        elif (get := get_scheduler()) is None:
            scheduler = ThisMachine(workload, shared=backend is None or backend.shared)
        elif hasattr(client := getattr(get, "__self__", None), "nthreads"):
            import distributed

            scheduler = exits.enter_context(closing(Cluster(workload, client)))
            # A call inside a Dask task gives up its thread, or such calls could hold every one.
            with suppress(ValueError):  # not in a task
                distributed.get_worker()
                exits.enter_context(distributed.worker_client())
        else:
            scheduler = Scheduler(workload)
        yield scheduler


def reducing_scheduler() -> str | None:
    """The scheduler for the library's own summaries, which inside a refit keep to its thread."""
    return "synchronous" if is_inside_a_fit() else None


def _forget_the_parents_threads() -> None:
    """A forked child has Dask's thread pools and Client but not their threads, and would hang."""
    dask.threaded.default_pool = None
    dask.threaded.pools.clear()
    if "distributed" in sys.modules and dask.config.get("scheduler", None) == "dask.distributed":
        dask.config.set(scheduler="threads")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_the_parents_threads)
