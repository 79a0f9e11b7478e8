"""Which blocks are done, and the tasks that would do the rest."""

from collections.abc import Mapping, Sequence
from typing import Any

from dask_stability.engine.pool import CRASHED
from dask_stability.engine.schedulers import Cost, Scheduler
from dask_stability.engine.tasks import Made, RefitTask, VerifyTask
from dask_stability.store import Positions, Tensor
from dask_stability.study.plan import Block, Record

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
