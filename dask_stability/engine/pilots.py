"""The one real fit of each candidate that comes before its refits."""

import warnings
from collections.abc import Mapping
from typing import Any

from dask_stability.engine.pool import CRASHED
from dask_stability.engine.schedulers import Cost, Scheduler
from dask_stability.engine.tasks import FailedPilot, PilotTask
from dask_stability.errors import RefitError, StabilityWarning
from dask_stability.study.plan import OWN_FIT, Pilot
from dask_stability.study.study import Plan

#: By the candidate's position in the plan.
Pilots = dict[int, Pilot]


class PilotsFailedError(RefitError):
    """Some candidates cannot be fitted, and nothing was written. A plan without them may run."""

    def __init__(self, causes: dict[int, str]) -> None:
        super().__init__(causes)
        self.causes = causes  # by position in the plan


def run_pilots(
    plan: Plan, scheduler: Scheduler, engines: Mapping[int, str], *, tries_all: bool = False
) -> Pilots:
    """Fit the candidates at these positions once each; each may choose up to its engine.

    The first failure is raised as it is. With ``tries_all``, the others are still fitted, and
    `PilotsFailedError` then names every candidate that failed.
    """
    found: Pilots = {}
    causes: dict[int, str] = {}

    def task(position: int, *, cores: int = 1) -> PilotTask:
        cell = plan.first_cell(position)
        return PilotTask(cell=cell, engine=engines[position], cores=cores, skip_failures=tries_all)

    def deliver(task: PilotTask, result: Any) -> None:
        if result == CRASHED:
            title = plan.candidates[task.cell[0]].title
            raise RefitError(f"The first fit of {title} killed its worker, again and again.")
        if isinstance(result, FailedPilot):
            causes[task.cell[0]] = result.cause
        else:
            found[task.cell[0]] = result

    positions, job = list(engines), scheduler.workload.job
    if positions and scheduler.is_local:  # the first fit shows how the others are best run
        first = task(positions.pop(0), cores=scheduler.cores)
        # Large data will go to processes, so the driver is spared the copies that a fit makes.
        in_driver = not job.sample.is_large or (
            first.engine != OWN_FIT and job.may_have_kernel(first.cell[0])
        )
        if in_driver:
            deliver(first, first(scheduler.workload))
        else:
            scheduler.run([first], deliver, Cost(may_crash=True))
    seconds = sum(pilot.own_seconds for pilot in found.values()) * len(positions)
    scheduler.run(list(map(task, positions)), deliver, Cost(seconds=seconds))
    for fault in sorted({pilot.fault for pilot in found.values()} - {""}):
        warnings.warn(fault, StabilityWarning, stacklevel=1)
    if causes:
        raise PilotsFailedError(causes)
    return {position: found[position] for position in engines}
