"""Worker processes for calls with no cluster, kept warm between calls.

An estimator's own ``fit`` may hold the GIL, so long runs need processes. loky starts them without
running the caller's script again, so no ``__main__`` guard is needed. Each process has an executor
to itself. One shared executor would be sent the data with every task, and lose every running task
to one crash.
"""

import multiprocessing
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

# joblib's copy, since a second loky would break joblib's resource tracker.
from joblib.externals.loky import ProcessPoolExecutor
from joblib.externals.loky.process_executor import TerminatedWorkerError

from dask_stability.engine.isolation import keep_scratch_memory
from dask_stability.engine.workload import Parcel

CRASHED = "the worker died"
_ENVIRONMENT = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL")}
_PIECE_BYTES = 2**24  # data goes in pieces, so that the driver never holds a second copy of it
_frames: dict[int, bytearray] = {}  # in a worker, as they arrive
_parcel: Any = None


def _start(driver: int) -> None:
    def follow_driver() -> None:
        while os.getppid() == driver:
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the driver ends its workers itself
    threading.Thread(target=follow_driver, daemon=True).start()
    keep_scratch_memory()


def _receive(frame: int, piece: bytes) -> None:
    _frames.setdefault(frame, bytearray()).extend(piece)


def _take_up(token: str | None) -> None:
    global _parcel
    _parcel = token and Parcel(None, token, list(_frames.values()))
    _frames.clear()


def _run(task: Callable[[Any], Any]) -> Any:
    return _parcel(task)


class _Worker:
    def __init__(self) -> None:
        self.executor = ProcessPoolExecutor(
            1, initializer=_start, initargs=(os.getpid(),), env=_ENVIRONMENT
        )
        self.has_parcel = False

    def send(self, token: str, frames: Sequence[Any]) -> None:
        for number, frame in enumerate(frames):
            for start in range(0, len(frame), _PIECE_BYTES):
                piece = bytes(frame[start : start + _PIECE_BYTES])
                self.executor.submit(_receive, number, piece).result()
        self.executor.submit(_take_up, token).result()
        self.has_parcel = True

    def kill(self) -> None:
        self.executor.shutdown(kill_workers=True)


class Pool:
    """This machine's worker processes, lent to one run at a time."""

    def __init__(self) -> None:
        self.workers: list[_Worker] = []
        self.in_use = threading.Lock()
        self.surroundings: Any = None

    @property
    def is_warm(self) -> bool:
        return bool(self.workers)

    @contextmanager
    def lend(self, size: int, token: str, frames: Sequence[Any]) -> Iterator[Callable[[Any], Any]]:
        """Yield a function that runs a task in a free worker, or returns CRASHED."""
        with self.in_use:
            if (now := (os.getcwd(), list(sys.path), dict(os.environ))) != self.surroundings:
                self.stop()
            self.surroundings, workers = now, self.workers
            workers += [_Worker() for _ in range(size - len(workers))]
            idle: queue.SimpleQueue[int] = queue.SimpleQueue()
            for slot in range(size):
                idle.put(slot)

            def run(task: Any) -> Any:
                slot = idle.get()
                worker = workers[slot]
                try:
                    if not worker.has_parcel:
                        worker.send(token, frames)
                    return worker.executor.submit(_run, task).result()
                except TerminatedWorkerError:
                    worker.kill()
                    workers[slot] = _Worker()
                    return CRASHED
                finally:
                    idle.put(slot)

            try:
                yield run
            except BaseException:
                self.stop()
                raise
            if multiprocessing.parent_process():  # such a child waits for its own before it ends
                self.stop()
            for worker in self.workers:
                if worker.has_parcel:
                    worker.has_parcel = False
                    with suppress(TerminatedWorkerError):
                        worker.executor.submit(_take_up, None)

    def stop(self) -> None:
        workers, self.workers = self.workers, []
        for worker in workers:
            worker.kill()

    def disown(self) -> None:
        """In a forked child: the workers are the parent's, and must not even be finalised."""
        self.inherited, self.workers, self.in_use = self.workers, [], threading.Lock()


POOL = Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=POOL.disown)
