"""Put together the tasks of cells that nest, so that they share one fit of each resample."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from dask_stability.engine.tasks import BlockResult, RefitTask
from dask_stability.engine.workload import Workload
from dask_stability.fitting.job import Job

_MOST_BYTES = 2**27  # of predictions that one such task holds; a larger family is cut into parts


@dataclass(frozen=True)
class NestedTask:
    """The same block of several cells. Each is written as it would be alone."""

    tasks: Sequence[RefitTask]

    def __call__(self, workload: Workload) -> list[BlockResult]:
        stages = workload.job.stages([task.cell[0] for task in self.tasks], self.tasks[0].engine)
        return [replace(task, stages=stages)(workload) for task in self.tasks]


def nested(tasks: Sequence[RefitTask], job: Job) -> Sequence[RefitTask | NestedTask]:
    """The same work, with the tasks of a family's cells that share their draws as one."""
    engines = {task.cell[0]: task.engine for task in tasks}
    if len(engines) == 1:
        return tasks
    family_of = {candidate: job.family(candidate, engine) for candidate, engine in engines.items()}
    groups: dict[Hashable, list[RefitTask]] = defaultdict(list)
    for task in tasks:
        groups[family_of[task.cell[0]], task.cell[1:], task.block.number].append(task)
    block_bytes = tasks[0].layout.refits_per_chunk * job.bytes_per_kernel_fit
    step = max(1, _MOST_BYTES // block_bytes)
    parts = (
        group[start : start + step]
        for group in groups.values()
        for start in range(0, len(group), step)
    )
    return [part[0] if len(part) == 1 else NestedTask(part) for part in parts]
