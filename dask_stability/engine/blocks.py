"""See a list of blocks through to the end, whatever happens to the workers."""

from collections.abc import Sequence
from dataclasses import replace

from dask_stability.engine.pool import CRASHED
from dask_stability.engine.progress import Progress
from dask_stability.engine.schedulers import Cost, Scheduler
from dask_stability.engine.tasks import Outcome, RefitTask
from dask_stability.errors import ClusterError, RefitError
from dask_stability.plan import LBFGS, OWN_FIT, Record
from dask_stability.store import Tensor


class BlockRunner:
    """Runs refit tasks, keeps their records, and names a refit that fails."""

    def __init__(self, tensor: Tensor, scheduler: Scheduler, progress: Progress) -> None:
        self.tensor, self.scheduler, self.progress = tensor, scheduler, progress

    def run(self, tasks: Sequence[RefitTask]) -> None:
        # Preemption looks like a crash, so a task gets a second chance before it is suspected.
        for task in self._attempt(self._attempt(tasks, may_crash=False)):
            self._run_singly(task)

    def _attempt(self, tasks: Sequence[RefitTask], may_crash: bool = True) -> list[RefitTask]:
        """Run the tasks, and return those whose workers died."""
        crashed: list[RefitTask] = []

        def deliver(task: RefitTask, outcome: Outcome | str) -> None:
            if isinstance(outcome, Outcome):
                self._accept(task, outcome)
            else:
                assert outcome == CRASHED
                crashed.append(task)

        if tasks:
            entries = self.tensor.manifest.entries
            seconds = sum(task.n_new * entries[task.block.candidate].seconds for task in tasks)
            holds_gil = any(task.engine in (OWN_FIT, LBFGS) for task in tasks)
            self.scheduler.run(tasks, deliver, Cost(seconds, holds_gil, may_crash))
        return crashed

    def _accept(self, task: RefitTask, outcome: Outcome) -> None:
        record = outcome.record
        if record.count > task.n_kept:
            if task.files:
                self.tensor.records[task.block] = record
            else:
                self.tensor.keep(task.block, outcome.values, record)
            self.progress.advance(record.count - task.n_kept)
        if outcome.failure is not None:
            kept = " Finished refits stay in the store." if task.files else ""
            if self.tensor.manifest.kind == "audit":
                kept += " To count such refits and leave them out, pass on_error='skip'."
            raise RefitError(
                f"{self._name(task, record.count)} failed: {outcome.failure.rstrip('.')}.{kept}"
            ) from outcome.error

    def _name(self, task: RefitTask, position: int) -> str:
        name = f"Refit {task.index(position)}"
        if task.layout.has_grid:
            name += f" of {self.tensor.manifest.entries[task.block.candidate].candidate.title}"
        return name if task.layout.n_splits is None else f"{name} on split {task.block.split}"

    def _run_singly(self, task: RefitTask) -> None:
        """Grow a block one refit at a time, with nothing else running, to find the culprit."""
        for position in range(task.n_kept, task.length):
            done = self.tensor.records.get(task.block, Record())
            single = replace(task, done=done, n_kept=position, length=position + 1)
            if self._attempt([single]):
                blamed = replace(single, crashes=frozenset([position]))
                if self._attempt([blamed]):
                    raise ClusterError(
                        f"Workers die on {self._name(task, position).lower()} before fitting "
                        "anything. Check their memory limit and their logs."
                    )
