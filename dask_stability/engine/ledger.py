"""Which blocks of a set are done, and the tasks that would check them or do the rest."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from dask_stability.engine.pool import CRASHED
from dask_stability.engine.schedulers import Cost, Scheduler
from dask_stability.engine.tasks import (
    Made,
    RefitTask,
    ReplayTask,
    RetryTask,
    StoredRefits,
    VerifyTask,
)
from dask_stability.fitting.job import FitSet
from dask_stability.store.chunks import Positions
from dask_stability.store.tensor import Tensor
from dask_stability.study.plan import Block, Cell, Record

#: One task checks this many bytes, or this many blocks: some tens of milliseconds of reading.
_VERIFY_BYTES, _VERIFY_BLOCKS = 32 * 2**20, 256
_BYTES_PER_SECOND = 1e9  # about the pace of reading a chunk and checking its sum
_LONGEST_VERIFY_SECONDS = 10  # as far as a scheduler is told; reading never needs processes
#: So many refits outvote two that rounding has tipped, and show how far apart refits are.
_N_REPLAYS = 5

#: A refit's block, and its position there.
_Place = tuple[Block, int]


@dataclass
class Ledger:
    """One set's tensor as a call sees it. ``slots`` are its candidates' positions in the store."""

    fit_set: FitSet
    tensor: Tensor
    slots: list[int]
    scheduler: Scheduler
    skip_failures: bool

    def __post_init__(self) -> None:
        self.to_retry: set[Block] = set()  # blocks with failures that would not recur
        #: Refits that a trial has made already, by the candidate's position and the refit.
        self.made: Mapping[tuple[int, int], Made] = {}
        self._positions = {slot: position for position, slot in enumerate(self.slots)}
        self._verified: set[Block] = set()

    def name_of(self, refit: int) -> str:
        """A refit's number for a message, with its set unless that is the main one."""
        if self.fit_set.titles:
            return f"{refit} ({self.fit_set.titles[refit]})"
        is_main = self.fit_set is self.scheduler.workload.job.main
        return str(refit) if is_main else f"{refit} of the set {self.fit_set.name!r}"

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

    def task(self, block: Block, length: int = 0) -> RefitTask:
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
            set_name=self.fit_set.name,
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

    def missing(self, positions: Positions, n_refits: int) -> list[RefitTask]:
        """The tasks that would finish the first refits of these cells."""
        blocks = list(self.tensor.blocks(positions, n_refits))
        self.verify([block for block, _ in blocks])
        every = (self.task(block, length) for block, length in blocks)
        tasks = [task for task in every if task.positions]
        self.to_retry -= {task.block for task in tasks}
        return tasks

    def recorded(self, candidate: int) -> dict[Block, int]:
        """A candidate's blocks that have a record, with how many refits this call may want."""
        tensor = self.tensor
        blocks = tensor.blocks(tensor.layout.positions([self.slots[candidate]]), self.fit_set.size)
        return {block: length for block, length in blocks if block in tensor.records}

    def retries(self, candidate: int) -> list[RetryTask]:
        """A task for each of the candidate's refits that failed."""
        return [
            RetryTask(self.task(block), position)
            for block, length in self.recorded(candidate).items()
            for position in self.tensor.records[block].failures
            if position < length
        ]

    def replays(self, candidate: int, *, of_the_rest: bool) -> list[ReplayTask]:
        """Tasks that replay a few of a candidate's successful refits, or else all the others.

        The few are evenly spaced, since different calls and workers may have made them.
        """
        records = self.tensor.records
        self.verify(list(self.recorded(candidate)))
        places = [
            (block, position)
            for block, length in self.recorded(candidate).items()
            for position in range(min(records[block].count, length))
            if position not in records[block].failures
        ]
        by_cell = defaultdict[Cell, list[_Place]](list)
        for place in places:
            by_cell[place[0].cell].append(place)
        peers = {cell: self._by_block(own[:_N_REPLAYS]) for cell, own in by_cell.items()}
        spaced = np.linspace(0, len(places) - 1, min(_N_REPLAYS, len(places))).astype(int)
        few = [places[at] for at in spaced]
        if of_the_rest:
            stored = self._by_block([place for place in places if place not in few])
        else:  # a task each, so that they run side by side
            stored = [StoredRefits(self.task(block), [position]) for block, position in few]
        return [ReplayTask(each, peers[each.task.block.cell]) for each in stored]

    def _by_block(self, places: Sequence[_Place]) -> list[StoredRefits]:
        return [
            StoredRefits(self.task(block), [position for _, position in group])
            for block, group in groupby(places, key=lambda place: place[0])
        ]
