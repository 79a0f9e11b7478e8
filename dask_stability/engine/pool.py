"""Worker processes for calls with no cluster, kept warm between calls.

An estimator's own ``fit`` may hold the GIL, so long runs need processes. loky starts them without
running the caller's script again, so no ``__main__`` guard is needed. Each process has an executor
to itself, as a shared one would lose every running task to one crash.
"""

import mmap
import multiprocessing
import os
import queue
import signal
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import psutil

# joblib's copy, since a second loky would break joblib's resource tracker.
from joblib.externals.loky import ProcessPoolExecutor
from joblib.externals.loky.process_executor import TerminatedWorkerError

from dask_stability.engine.isolation import keep_scratch_memory
from dask_stability.engine.workload import Payload

CRASHED = "the worker died"
_ENVIRONMENT = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL")}
_ALIGNMENT = 64  # bytes, as vector instructions like their arrays
_payload: Payload | None = None  # in a worker


class _Spool(NamedTuple):
    """A payload in a file. The driver needs no second copy to send it, and workers share pages."""

    token: str
    path: str
    spans: list[slice]

    def read(self) -> Payload:
        if sys.platform == "win32":  # where the driver could not delete a file that is mapped
            data = memoryview(bytearray(Path(self.path).read_bytes()))
        else:
            with open(self.path, "rb") as file:
                data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        return Payload(None, self.token, [data[span] for span in self.spans])


@contextmanager
def spooled(payload: Payload) -> Iterator[_Spool]:
    """On Linux the file has no name, so not even SIGKILL leaves the user's data behind."""

    def written(file: IO[bytes], *, path: str) -> _Spool:
        spans = []
        for frame in payload.frames:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            spans.append(slice(file.tell(), file.tell() + len(frame)))
            file.write(frame)
        file.flush()
        return _Spool(token=payload.token, path=path, spans=spans)

    if sys.platform == "linux":
        with tempfile.TemporaryFile() as file:
            yield written(file, path=f"/proc/{os.getpid()}/fd/{file.fileno()}")
    else:  # Windows lets no other process open a NamedTemporaryFile
        with tempfile.TemporaryDirectory() as folder:
            with open(os.path.join(folder, "payload"), "wb") as file:
                spool = written(file, path=file.name)
            yield spool


def _start(driver: int) -> None:
    def follow_driver() -> None:
        # On Windows, getppid goes on naming a parent that has ended.
        while os.getppid() == driver and psutil.pid_exists(driver):
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the driver ends its workers itself
    threading.Thread(target=follow_driver, daemon=True).start()
    keep_scratch_memory()


def _run(spool: _Spool, task: Callable[[Any], Any]) -> Any:
    """loky renews a process whose memory has grown, so any task may be the first that it sees."""
    global _payload
    if _payload is None or _payload.token != spool.token:
        _payload = spool.read()
    return _payload(task)


def _forget() -> None:
    global _payload
    _payload = None


def _new_worker() -> Any:
    return ProcessPoolExecutor(1, initializer=_start, initargs=(os.getpid(),), env=_ENVIRONMENT)


class Pool:
    """This machine's worker processes, lent to one run at a time."""

    def __init__(self) -> None:
        self.workers: list[Any] = []
        self.in_use = threading.Lock()
        self.surroundings: Any = None

    @property
    def is_warm(self) -> bool:
        return bool(self.workers)

    @contextmanager
    def lend(self, size: int, spool: _Spool) -> Iterator[Callable[[Any], Any]]:
        """Yield a function that runs a task in a free worker, or returns CRASHED."""
        with self.in_use:
            surroundings = os.getcwd(), list(sys.path), dict(os.environ)
            if surroundings != self.surroundings:  # a process keeps those that it began with
                self.stop()
            self.surroundings, workers = surroundings, self.workers
            workers += [_new_worker() for _ in range(size - len(workers))]
            idle: queue.SimpleQueue[int] = queue.SimpleQueue()
            for slot in range(size):
                idle.put(slot)

            def run(task: Any) -> Any:
                slot = idle.get()
                worker = workers[slot]
                try:
                    return worker.submit(_run, spool, task).result()
                except TerminatedWorkerError:
                    worker.shutdown(kill_workers=True)
                    workers[slot] = _new_worker()
                    return CRASHED
                finally:
                    idle.put(slot)

            try:
                with warnings.catch_warnings():  # loky's word for a process that it renews
                    warnings.filterwarnings("ignore", "A worker stopped while some jobs")
                    yield run
            except BaseException:
                self.stop()
                raise
            if multiprocessing.parent_process():  # such a child waits for its own before it ends
                self.stop()
            for worker in self.workers:
                with suppress(TerminatedWorkerError):
                    worker.submit(_forget)

    def stop(self) -> None:
        workers, self.workers = self.workers, []
        for worker in workers:
            worker.shutdown(kill_workers=True)

    def disown(self) -> None:
        """In a forked child: the workers are the parent's, and must not even be finalised."""
        self.inherited, self.workers, self.in_use = self.workers, [], threading.Lock()


POOL = Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=POOL.disown)
