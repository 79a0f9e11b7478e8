"""Use this machine's cores, for calls with no Client and no configured scheduler."""

import logging
import multiprocessing
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from multiprocessing.pool import ThreadPool
from typing import Any

import dask
from dask.system import CPU_COUNT

from dask_stability.engine.pool import POOL, spooled
from dask_stability.engine.schedulers import Cost, Deliver, Scheduler, Task, compute
from dask_stability.engine.workload import UntrustedWorkerError, Workload

logger = logging.getLogger("dask_stability")

_START_SECONDS = 3.0  # about twice what new processes take to import scikit-learn
_WARM_SECONDS = 0.15  # less work than this is not worth sending even to warm processes
_THREAD_SECONDS = 0.03  # nor less than this to threads
_KERNEL_PROCESS_SECONDS = 30.0  # even a kernel's threads queue for the GIL now and then
_QUICK_TASK_SECONDS = 0.6  # a first fit this quick may have spent its time on imports


def local_cores(threads: int = 1) -> int:
    """How many fits of so many threads this machine runs at once."""
    return int(max(1, dask.config.get("num_workers", None) or CPU_COUNT // threads))


class ThisMachine(Scheduler):
    """The calling thread, threads or processes: whichever should finish first."""

    _spent = 0.0  # without processes, in this interpreter; many short runs also earn them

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
            compute(tasks[:1], inputs, deliver, scheduler="synchronous")
            tasks, seconds = tasks[1:], (time.perf_counter() - started) * (len(tasks) - 1)
        if tasks and (cost.may_crash or self._deserves_processes(seconds, cost.holds_gil)):
            tasks = self._run_in_processes(tasks, deliver)
        worth_threads = _START_SECONDS if cost.holds_gil else _THREAD_SECONDS
        if len(tasks) <= 1 or seconds < worth_threads:
            if cost.holds_gil and tasks:
                ThisMachine._spent += seconds
            compute(tasks, inputs, deliver, scheduler="synchronous")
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
                spool = exits.enter_context(spooled(self.parcel))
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
            compute(tasks, inputs, deliver, scheduler="threads", pool=threads)
        except Exception:
            threads.close()
            threads.join()
            raise
        except BaseException:
            self.workload.is_abandoned = True
            raise
        finally:
            threads.terminate()
