"""Use this machine's cores, for calls with no Client and no configured scheduler."""

import logging
import time
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import cloudpickle
import dask
from dask.system import CPU_COUNT

from dask_stability.engine.pool import POOL
from dask_stability.engine.schedulers import Cost, Deliver, Scheduler, Task, compute
from dask_stability.engine.tasks import Bench

logger = logging.getLogger("dask_stability")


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
        is_doubtful = holds_gil and len(tasks) > 2 and 0 < seconds < len(tasks) * 0.6
        if is_doubtful and not (POOL.is_warm or may_crash):
            # A process's first fit is slow, so time a task before paying for processes.
            started = time.perf_counter()
            compute(tasks[:1], self.bench, deliver, scheduler="synchronous")
            tasks, seconds = tasks[1:], (time.perf_counter() - started) * (len(tasks) - 1)
        if (may_crash or self._deserves_processes(seconds, holds_gil)) and self._payload:
            with (
                ThreadPoolExecutor(self.cores) as threads,
                POOL.lend(self.cores, self._payload, self.user_modules) as in_process,
            ):
                compute(tasks, in_process, deliver, scheduler="threads", pool=threads)
        elif len(tasks) <= 1 or seconds < (self._START_SECONDS if holds_gil else 0.03):
            ThisMachine._spent += seconds if holds_gil else 0
            compute(tasks, self.bench, deliver, scheduler="synchronous")
        else:
            with ThreadPoolExecutor(self.cores) as threads:
                compute(tasks, self.bench, deliver, scheduler="threads", pool=threads)

    def _deserves_processes(self, seconds: float, holds_gil: bool) -> bool:
        if not holds_gil:  # even a kernel's threads queue for the GIL now and then
            return seconds > 30
        return seconds > 0.15 and (POOL.is_warm or seconds + self._spent > self._START_SECONDS)
