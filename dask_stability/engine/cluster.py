"""Feed a ``distributed.Client`` a bounded window of tasks, and watch over its workers."""

import queue
import threading
import time
from collections.abc import Sequence
from typing import Any

import dask
from dask.delayed import Delayed
from dask.system import CPU_COUNT

from dask_stability.engine import settings
from dask_stability.engine.pool import CRASHED
from dask_stability.engine.progress import notice
from dask_stability.engine.schedulers import WAVE, Cost, Deliver, Scheduler, Task, as_node, delay
from dask_stability.engine.workload import Workload
from dask_stability.errors import ClusterError

#: Workers may have other processors. Three refits show how far apart refits are, and outvote one
#: in which rounding has tipped a choice.
_N_WITNESSES = 3


class Cluster(Scheduler):
    """The caller's Client."""

    is_local = False

    def __init__(self, workload: Workload, client: Any) -> None:
        super().__init__(workload)
        workload.n_witnesses = _N_WITNESSES
        self.client = client
        self.cores = max(sum(client.nthreads().values()), CPU_COUNT)
        self._inputs: Delayed | None = None

    def _send_inputs(self, cost: Cost) -> Delayed:
        if not cost.fits:
            return as_node(self.inputs(cost))
        # Unlike scattered data, a persisted task outlives its workers: the scheduler keeps it.
        if self._inputs is None:
            _ = self.parcel.frames  # here, so that the driver's own fits are not made by Dask
            with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1PB"}):
                self._inputs = self.client.persist(as_node(self.parcel), optimize_graph=False)
        return self._inputs

    def close(self) -> None:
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
                if n_sent < len(tasks) and len(running) <= max(WAVE, 4 * watch.threads):
                    calls = delay(tasks, n_sent, n_sent + WAVE, self._send_inputs(cost))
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
            fetched.put((future, result))
        except KilledWorker:
            fetched.put((future, CRASHED))
        except FutureCancelledError as error:
            advice = "Finished refits stay in the store; repeat the call on a working cluster."
            fetched.put(
                (future, ClusterError(f"The tasks were dropped ({error.reason}). {advice}"))
            )
        except BaseException as error:
            fetched.put((future, error))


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
