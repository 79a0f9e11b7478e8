"""The one real fit of each candidate that comes before its refits."""

from collections.abc import Mapping
from typing import Any

from dask_stability.engine.pool import CRASHED
from dask_stability.engine.schedulers import Cost, Scheduler
from dask_stability.engine.tasks import PilotTask
from dask_stability.errors import RefitError
from dask_stability.fingerprint import is_users
from dask_stability.plan import Pilot, Plan

#: By position in the plan: a candidate's pilot, and the warnings that it gave.
Pilots = dict[int, tuple[Pilot, set[str]]]


def run_pilots(plan: Plan, scheduler: Scheduler, may_use_kernel: Mapping[int, bool]) -> Pilots:
    """Fit the candidates at these positions once each.

    Where the user's own code is involved, the driver fits one candidate for each body of it, and
    a worker must reproduce those fits before it is trusted with any other.
    """
    found: Pilots = {}
    witnesses: dict[frozenset[str], int] = {}
    for position in may_use_kernel:
        if users := frozenset(filter(is_users, plan.modules[position])):
            witnesses.setdefault(users, position)
    # On this machine, the first fit shows how the others are best run.
    in_driver = {*witnesses.values(), *(list(may_use_kernel)[:1] if scheduler.is_local else [])}

    def task(position: int, cores: int = 1) -> PilotTask:
        cell = position, *[0] * len(plan.axes)
        return PilotTask(cell=cell, may_use_kernel=may_use_kernel[position], cores=cores)

    def deliver(task: PilotTask, result: Any) -> None:
        if result == CRASHED:
            title = plan.candidates[task.cell[0]].title
            raise RefitError(f"The first fit of {title} killed its worker, again and again.")
        found[task.cell[0]] = result

    for position in sorted(in_driver):
        own = task(position, scheduler.cores if scheduler.is_local else 1)
        deliver(own, own(scheduler.workload))
        if position in witnesses.values():
            scheduler.workload.witnesses.setdefault(own.cell, found[position][0].values)
    others = [task(position) for position in may_use_kernel if position not in in_driver]
    seconds = max((pilot.own_seconds for pilot, _ in found.values()), default=0) * len(others)
    scheduler.run(others, deliver, Cost(seconds=seconds))
    return {position: found[position] for position in may_use_kernel}
