"""Which blocks are done, and the tasks that would do the rest."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dask_stability.engine.pool import CRASHED
from dask_stability.engine.progress import Progress
from dask_stability.engine.schedulers import Cost, Scheduler
from dask_stability.engine.tasks import BlockResult, Made, NestedTask, RefitTask, VerifyTask, nested
from dask_stability.errors import ClusterError, RecordError, RefitError
from dask_stability.store import Positions, Tensor
from dask_stability.study.plan import Block, Cell, Record

#: One task checks this many bytes, or this many blocks: some tens of milliseconds of reading.
_VERIFY_BYTES, _VERIFY_BLOCKS = 32 * 2**20, 256
_BYTES_PER_SECOND = 1e9  # about the pace of reading a chunk and checking its sum
_LONGEST_VERIFY_SECONDS = 10  # as far as a scheduler is told; reading never needs processes


class Ledger:
    """A tensor as one call sees it. ``slots`` are its candidates' positions in that tensor."""

    def __init__(
        self, *, tensor: Tensor, slots: list[int], scheduler: Scheduler, skip_failures: bool
    ) -> None:
        self.tensor, self.slots, self.scheduler = tensor, slots, scheduler
        self.skip_failures = skip_failures
        self.to_retry: set[Block] = set()  # blocks with failures that would not recur
        self.made: Mapping[tuple[int, int], Made] = {}  # by candidate's position, and refit
        self._positions = {slot: position for position, slot in enumerate(slots)}
        self._verified: set[Block] = set()

    def verify(self, blocks: Sequence[Block]) -> None:
        """Forget the blocks whose chunks do not match their records, so that they run again."""
        records, files = self.tensor.records, self.tensor.files
        unseen = [block for block in blocks if block in records and block not in self._verified]
        self._verified.update(blocks)
        if not files or not unseen:
            return
        block_bytes = files.layout.bytes_per_refit * files.layout.refits_per_chunk
        step = min(max(_VERIFY_BYTES // block_bytes, 1), _VERIFY_BLOCKS)
        tasks = [
            VerifyTask(files, {block: records[block] for block in unseen[start : start + step]})
            for start in range(0, len(unseen), step)
        ]

        def forget(task: VerifyTask, bad: Any) -> None:
            for block in task.records if bad == CRASHED else bad:
                del records[block]

        seconds = min(len(unseen) * block_bytes / _BYTES_PER_SECOND, _LONGEST_VERIFY_SECONDS)
        self.scheduler.run(tasks, forget, Cost(seconds=seconds, holds_gil=False, fits=False))

    def task(self, block: Block, length: int) -> RefitTask:
        """The task that would bring a block to this length. It may have nothing to do."""
        entry = self.tensor.manifest.entries[block.candidate]
        done = self.tensor.records.get(block, Record())
        # Failures that an earlier call skipped are tried again by a call that does not skip.
        retries = not self.skip_failures or block in self.to_retry
        retried = [at for at in done.failures if at < length and retries]
        position = self._positions[block.candidate]
        first = block.number * self.tensor.layout.refits_per_chunk
        made = {at: self.made.get((position, first + at)) for at in range(done.count, length)}
        return RefitTask(
            block=block,
            cell=(position, *block.cell[1:]),
            positions=(*sorted(retried), *range(done.count, length)),
            done=done,
            candidate_key=self.tensor.candidate_key(block),
            engine=entry.engine,
            layout=self.tensor.layout,
            files=self.tensor.files,
            skip_failures=self.skip_failures,
            made={at: m for at, m in made.items() if m and m.fields and m.engine == entry.engine},
        )

    def recorded(self, candidate: int, n_refits: int) -> list[tuple[Block, int]]:
        """The blocks of a candidate's first refits that have a record, each with its length."""
        tensor = self.tensor
        blocks = tensor.blocks(tensor.layout.positions([self.slots[candidate]]), n_refits)
        return [(block, length) for block, length in blocks if block in tensor.records]

    def missing(self, positions: Positions, n_refits: int) -> list[RefitTask]:
        """The tasks that would finish the first refits of these cells."""
        blocks = list(self.tensor.blocks(positions, n_refits))
        self.verify([block for block, _ in blocks])
        every = (self.task(block, length) for block, length in blocks)
        tasks = [task for task in every if task.positions]
        self.to_retry -= {task.block for task in tasks}
        return tasks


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
