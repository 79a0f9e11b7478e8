"""Choose where a run's tasks go, wherever the call itself is made."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

import dask
import dask.threaded
from dask.base import get_scheduler

from dask_stability.engine.cluster import Cluster
from dask_stability.engine.isolation import is_inside_a_fit
from dask_stability.engine.local import ThisMachine
from dask_stability.engine.schedulers import Configured, Scheduler, ThisThread
from dask_stability.engine.workload import Workload
from dask_stability.store import Backend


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
            scheduler = Cluster(workload, client)
            _leave_the_workers_pool(exits)
        else:
            scheduler = Configured(workload)
        yield exits.enter_context(closing(scheduler))


def _leave_the_workers_pool(exits: ExitStack) -> None:
    """A call inside a Dask task gives up its thread, or such calls could hold every one."""
    import distributed

    with suppress(ValueError):  # not in a task
        distributed.get_worker()
        exits.enter_context(distributed.worker_client())


def reducing_scheduler() -> str | None:
    """For computing a summary in the library: within another run's refit, only its own thread."""
    return "synchronous" if is_inside_a_fit() else None


def _forget_the_parents_threads() -> None:
    """A forked child has Dask's thread pools and Client but not their threads, and would hang."""
    dask.threaded.default_pool = None
    dask.threaded.pools.clear()
    if "distributed" in sys.modules and dask.config.get("scheduler", None) == "dask.distributed":
        dask.config.set(scheduler="threads")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_the_parents_threads)
