"""Worker processes for calls with no cluster, kept warm between calls.

An estimator's own ``fit`` may hold the GIL, so long runs need processes. Each process has an
executor to itself: the run's data is sent to it once, and a crash costs only the task that caused
it. loky starts them without running the caller's script again, so no ``__main__`` guard is needed.
"""

import json
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any

import cloudpickle
from joblib.externals.loky import ProcessPoolExecutor
from joblib.externals.loky.process_executor import TerminatedWorkerError

from dask_stability.engine.isolation import KEPT_BYTES

CRASHED = "the worker died"
_ENVIRONMENT = {
    **{f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL")},
    # Keep one refit's scratch memory for the next, rather than fault every page in again.
    "MALLOC_MMAP_THRESHOLD_": str(KEPT_BYTES // 4),
    "MALLOC_TRIM_THRESHOLD_": str(KEPT_BYTES),
}
_bench: Any = None  # in a worker


def _start(driver: int) -> None:
    def follow_driver() -> None:
        while os.getppid() == driver:
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the driver ends its workers itself
    threading.Thread(target=follow_driver, daemon=True).start()


def _adopt(payload: bytes | None, constants: dict[str, dict[str, Any]]) -> None:
    global _bench
    for module, values in constants.items():
        vars(import_module(module)).update(values)
    _bench = payload and cloudpickle.loads(payload)


def _run(task: Callable[[Any], Any]) -> Any:
    return task(_bench)


class _Worker:
    def __init__(self) -> None:
        self.executor = ProcessPoolExecutor(
            1, initializer=_start, initargs=(os.getpid(),), env=_ENVIRONMENT
        )
        self.has_bench = False

    def kill(self) -> None:
        self.executor.shutdown(kill_workers=True)


class Pool:
    """This machine's worker processes, lent to one run at a time."""

    def __init__(self) -> None:
        self.workers: list[_Worker] = []
        self.in_use = threading.Lock()
        self.state: Any = None
        self.edited: dict[str, float] = {}

    @property
    def is_warm(self) -> bool:
        return bool(self.workers)

    @contextmanager
    def lend(
        self, size: int, payload: bytes, user_modules: Collection[str]
    ) -> Iterator[Callable[[Any], Any]]:
        """Yield a function that runs a task in a free worker, or returns CRASHED."""
        with self.in_use:
            self._refresh(size)
            idle: queue.SimpleQueue[int] = queue.SimpleQueue()
            for slot in range(size):
                idle.put(slot)
            constants = _constants(user_modules)
            workers = self.workers

            def run(task: Any) -> Any:
                slot = idle.get()
                worker = workers[slot]
                try:
                    if not worker.has_bench:
                        worker.executor.submit(_adopt, payload, constants).result()
                        worker.has_bench = True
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
            for worker in workers:
                if worker.has_bench:
                    worker.has_bench = False
                    with suppress(TerminatedWorkerError):
                        worker.executor.submit(_adopt, None, {})

    def stop(self) -> None:
        workers, self.workers = self.workers, []
        for worker in workers:
            worker.kill()

    def _refresh(self, size: int) -> None:
        """Start again if the warm workers might run other code than the driver would."""
        state, edited = (os.getcwd(), list(sys.path), dict(os.environ)), _edit_times()
        if state != self.state or any(edited.get(f, at) != at for f, at in self.edited.items()):
            self.stop()
        self.state, self.edited = state, self.edited | edited
        self.workers += [_Worker() for _ in range(size - len(self.workers))]


def _user_file(module: Any) -> str | None:
    path = getattr(module, "__dict__", {}).get("__file__")
    is_users = isinstance(path, str) and not path.startswith((sys.prefix, sys.base_prefix))
    return path if is_users else None


def _edit_times() -> dict[str, float]:
    paths = filter(None, map(_user_file, list(sys.modules.values())))
    return {path: os.path.getmtime(path) for path in paths if os.path.exists(path)}


def _constants(user_modules: Collection[str]) -> dict[str, dict[str, Any]]:
    """The plain globals of the modules that define the model, which a fresh import would reset."""
    constants = {}
    for name in user_modules:
        if name != "__main__" and _user_file(module := sys.modules.get(name)):
            plain = {k: v for k, v in vars(module).items() if k[:2] != "__" and _is_plain(v)}
            constants[name] = plain
    return constants


def _is_plain(value: Any) -> bool:
    try:
        json.dumps(value)
    except (TypeError, ValueError):
        return False
    return True


POOL = Pool()
