"""See a list of blocks through to the end, whatever happens to the workers."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from dask_stability.engine.nesting import NestedTask, nested
from dask_stability.engine.pool import CRASHED
from dask_stability.engine.progress import Progress
from dask_stability.engine.schedulers import Cost, Scheduler
from dask_stability.engine.tasks import BlockResult, RefitTask
from dask_stability.errors import ClusterError, RecordError, RefitError
from dask_stability.store import Tensor
from dask_stability.study.plan import Cell, Record


@dataclass(frozen=True)
class BlockRunner:
    """Runs refit tasks, keeps their records, and names a refit that fails."""

    tensor: Tensor
    scheduler: Scheduler
    progress: Progress
    advice_on_failure: str
    seconds: defaultdict[Cell, float]  # gains the time spent on fitting each cell of the job

    def run(self, tasks: Sequence[RefitTask]) -> None:
        # Preemption looks like a crash, so a task gets a second chance before it is suspected.
        crashed = self._attempt(tasks, is_first=True)
        for task in self._attempt(crashed):
            self._run_singly(task)

    def _attempt(self, tasks: Sequence[RefitTask], *, is_first: bool = False) -> list[RefitTask]:
        """Run the tasks, and return those whose workers died."""
        crashed: list[RefitTask] = []

        def deliver(task: RefitTask | NestedTask, result: Any) -> None:
            is_nested = isinstance(task, NestedTask)
            parts = task.tasks if isinstance(task, NestedTask) else [task]
            if result == CRASHED:
                crashed.extend(parts)
                return
            for part, own in zip(parts, result if is_nested else [result], strict=True):
                self._accept(part, own)

        if tasks:
            entries = self.tensor.manifest.entries
            seconds = sum(
                (len(task.positions) - len(task.made)) * entries[task.block.candidate].seconds
                for task in tasks
            )
            holds_gil = any(entries[task.block.candidate].holds_gil for task in tasks)
            cost = Cost(seconds=seconds, holds_gil=holds_gil, may_crash=not is_first)
            sent = nested(tasks, self.scheduler.workload.job) if is_first else tasks
            self.scheduler.run(sent, deliver, cost)
        return crashed

    def _accept(self, task: RefitTask, result: BlockResult) -> None:
        record = result.record
        self.seconds[task.cell] += result.seconds
        if result.n_done:
            if task.files:
                self.tensor.records[task.block] = record
            else:
                self.tensor.keep(task.block, result.values, record)
            self.progress.advance(result.n_done)
        if result.failure is not None:
            kept = "Finished refits stay in the store. " if task.files else ""
            name = self._name(task, task.positions[result.n_done])
            failed = f"Refit {name} failed: {result.failure.rstrip('.')}."
            if isinstance(result.error, RecordError):
                raise RecordError(f"{failed} {kept}".rstrip()) from result.error
            raise RefitError(f"{failed} {kept}{self.advice_on_failure}".rstrip()) from result.error

    def _name(self, task: RefitTask, position: int) -> str:
        """A refit's number, and its cell."""
        name = str(task.refit_at(position))
        if task.layout.has_grid:
            name += f" of {self.tensor.manifest.entries[task.block.candidate].candidate.title}"
        for axis, at in zip(task.layout.axes, task.block.cell[1:], strict=True):
            labels = self.tensor.known.get(axis)
            name += f" on {axis} {at if labels is None else labels.values[at]}"
        return name

    def _run_singly(self, task: RefitTask) -> None:
        """Grow a block one refit at a time, with nothing else running, to find the culprit."""
        for position in task.positions:
            done = self.tensor.records.get(task.block, Record())
            single = replace(task, done=done, positions=(position,))
            if self._attempt([single]):
                blamed = replace(single, crashes=frozenset([position]))
                if self._attempt([blamed]):
                    raise ClusterError(
                        f"Workers die on refit {self._name(task, position)} before fitting "
                        "anything. Check their memory limit and their logs."
                    )
