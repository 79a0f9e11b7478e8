"""Run tasks as ``dask.delayed``, in waves, with the run's inputs as one node of the graph."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import dask
from dask.callbacks import Callback
from dask.delayed import Delayed
from dask.system import CPU_COUNT

from dask_stability.engine.workload import Parcel, Workload

Task = Callable[[Any], Any]
Deliver = Callable[[Any, Any], None]

#: Tasks per ``dask.compute``, whose cost grows faster than their number.
WAVE = 500


class Cost(NamedTuple):
    """What is known about some tasks before they run."""

    seconds: float = 0.0  # all together, on one core
    holds_gil: bool = True
    may_crash: bool = False  # or run out of memory, and so needs a process of its own
    fits: bool = True  # and so needs the workload


class _Call:
    """Hides a task from Dask's search for collections, and labels its result."""

    def __init__(self, position: int, task: Task) -> None:
        self.position, self.task = position, task

    def __call__(self, inputs: Callable[[Task], Any]) -> tuple[int, Any]:
        return self.position, inputs(self.task)


class _NoWorkload:
    def __call__(self, task: Task) -> Any:
        return task(None)


def delay(tasks: Sequence[Task], start: int, stop: int, shared: Any) -> list[Delayed]:
    # Keys are never reused: Dask would skip a write whose key it had already computed.
    name = f"{type(tasks[0]).__name__.removesuffix('Task').lower()}-{uuid.uuid4().hex}"
    return [
        dask.delayed(_Call(i, task), name=name, traverse=False)(shared, dask_key_name=(name, i))
        for i, task in enumerate(tasks[start:stop], start)
    ]


def as_node(value: Any) -> Delayed:
    node: Delayed = dask.delayed(value, name=f"inputs-{uuid.uuid4().hex}", traverse=False)
    return node


def compute(tasks: Sequence[Task], shared: Any, deliver: Deliver, **options: Any) -> None:
    """``shared`` is called with each task, and runs it."""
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
    node, wave = as_node(shared), max(WAVE, 32 * CPU_COUNT)
    for start in range(0, len(tasks), wave):
        calls = delay(tasks, start, start + wave, node)
        for result in dask.compute(*calls, callbacks=callbacks, optimize_graph=False, **options):
            arrived(*result)  # for schedulers that call no callbacks


class Scheduler(ABC):
    """Somewhere to run tasks. Each takes the run's workload, and its result goes to ``deliver``."""

    cores = CPU_COUNT
    is_local = True

    def __init__(self, workload: Workload) -> None:
        self.workload, self.parcel = workload, Parcel(workload)

    def inputs(self, cost: Cost) -> Callable[[Task], Any]:
        return self.parcel if cost.fits else _NoWorkload()

    @abstractmethod
    def run(self, tasks: Sequence[Task], deliver: Deliver, cost: Cost) -> None:
        """Run the tasks. One that kills its worker is delivered with CRASHED as its result."""

    def close(self) -> None:  # noqa: B027
        """Let go of the run's data."""


class Configured(Scheduler):
    """Whatever ``dask.config`` names."""

    def run(self, tasks: Sequence[Task], deliver: Deliver, cost: Cost) -> None:
        compute(tasks, self.inputs(cost), deliver)


class ThisThread(Scheduler):
    """One task after another."""

    cores = 1

    def run(self, tasks: Sequence[Task], deliver: Deliver, cost: Cost) -> None:
        compute(tasks, self.inputs(cost), deliver, scheduler="synchronous")
