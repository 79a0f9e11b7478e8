"""Each candidate's first fit, and what follows from it: the room needed, and the size of tasks."""

import sys
from collections.abc import Mapping
from math import prod
from typing import Any

from dask.utils import format_bytes

from dask_stability.engine import settings
from dask_stability.engine.pool import CRASHED
from dask_stability.engine.schedulers import Cost, Scheduler
from dask_stability.engine.tasks import PilotTask
from dask_stability.errors import InputError, RefitError, StoreError, warn
from dask_stability.fitting.job import FitSet
from dask_stability.store.backends import Backend
from dask_stability.store.chunks import Layout
from dask_stability.store.tensor import band_bytes, even_part, point_bytes
from dask_stability.study.plan import OWN_FIT, Field, Pilot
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
        if isinstance(result, str):
            causes[task.cell[0]] = result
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
        warn(fault)
    if causes:
        raise PilotsFailedError(causes)
    return {position: found[position] for position in engines}


_SURELY_FITS_BYTES = 2**27  # less is not worth importing distributed to ask about
#: The least and the most that a task aims at; scheduling and writing cost about 10 ms a task.
_TASK_SECONDS = 0.25, 1.0
_SHORTEST_TASK_SECONDS = 0.02  # not even an idle core is worth a shorter one
_TASKS_PER_CORE = 4  # so that no core is idle for long at the end
_TASK_BYTES = 32 * 2**20  # of values that a task holds until it writes them
_MOST_REFITS_PER_TASK = 1024  # its record has a note on each
_FEWEST_TO_EVEN_OUT = 20  # refits; a smaller run is a trial, and keeps long blocks for an extension
_MOST_PADDING_BYTES = 2**18  # a chunk is written whole, however few of its refits are wanted
_CHUNK_BYTES = 2**20  # smaller files cost more to open than to read


def check_room(n_bytes: int, backend: Backend | None) -> None:
    """Refuse, before any fit, predictions that plainly cannot be kept."""
    if backend is not None:
        if n_bytes > (free := backend.free_bytes()):
            raise StoreError(
                f"The run needs at least {format_bytes(n_bytes)} more, but the disk of "
                f"{backend.name} has {format_bytes(int(free))} free. Make room, choose another "
                "store, or use fewer refits or evaluation points."
            )
    elif n_bytes > _SURELY_FITS_BYTES and n_bytes > (limit := _memory_limit()) // 2:
        raise InputError(
            f"The predictions need at least {format_bytes(n_bytes)}, more than half of the "
            f"{format_bytes(limit)} of memory here. Pass store= to keep them on disk."
        )


def _memory_limit() -> int:
    """Dask knows the limits of cgroups and batch jobs, but not ``ulimit -v`` or ``-d``."""
    import psutil
    from distributed.system import MEMORY_LIMIT

    limits, process = [MEMORY_LIMIT], psutil.Process()
    if sys.platform == "linux":
        used = process.memory_info()
        for kind, taken in (psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data):
            if (soft := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                limits.append(max(soft - taken, 0))
    return int(min(limits))


def check_fields(fields: dict[str, Field], given: dict[str, Field]) -> None:
    """Refuse a candidate whose ``given`` fields lack any of these, or differ in shape."""
    for name, field in fields.items():
        if given.get(name) != field:
            found = given[name].shape if name in given else "none"
            raise InputError(
                f"The candidates do not yield the same {name!r}: shape {field.shape} against "
                f"{found}. Run them separately."
            )


def choose_layout(
    plan: Plan, fit_set: FitSet, pilots: Pilots, seconds: float, cores: int
) -> Layout:
    """Chunk the fields that all candidates yield, for refits that take up to ``seconds``."""
    each, n_refits = [pilot.fields[fit_set.name] for pilot in pilots.values()], fit_set.size
    fields = {name: f for name, f in each[0].items() if all(name in given for given in each)}
    for given in each:
        check_fields(fields, given)
    per_refit = [field for field in fields.values() if field.per_refit]
    per_core = n_refits * len(pilots) * prod(plan.axes.values()) / cores
    length = _block_length(n_refits, per_refit, seconds=max(seconds, 1e-6), per_core=per_core)
    # A reducer must be able to hold all refits of a chunk's points. They take a quarter of what it
    # may hold, so that the run can grow, unless chunks would then be small.
    band = band_bytes(n_refits * max(field.nbytes for field in per_refit))
    point_in_chunk = point_bytes(per_refit) * length
    point_in_run = point_bytes(per_refit) * max(n_refits, length)
    wanted = max(_CHUNK_BYTES // point_in_chunk, band // (4 * point_in_run))
    most_points = max(1, min(wanted, band // point_in_run))
    points_per_chunk = {
        name: even_part(field.shape[0], most=most_points)
        for name, field in fields.items()
        if field.shape
    }
    return Layout(
        fields=fields,
        has_grid=plan.has_grid,
        axes=plan.axes,
        refits_per_chunk=length,
        points_per_chunk=points_per_chunk,
    )


def _block_length(n_refits: int, fields: list[Field], *, seconds: float, per_core: float) -> int:
    """How many refits of so many seconds share a task, if each core has ``per_core`` to fit."""
    refit_bytes = sum(field.nbytes for field in fields)
    if (asked := settings.refits_per_task()) is not None:
        return min(asked, max(n_refits, _MOST_PADDING_BYTES // refit_bytes))
    balanced = per_core / _TASKS_PER_CORE
    # Tasks are longer than the least only if each core then still gets some dozens of them.
    aim = min(max(balanced * seconds / 8, _TASK_SECONDS[0]), _TASK_SECONDS[1])
    by_time = int(min(aim / seconds, max(balanced, _SHORTEST_TASK_SECONDS / seconds)))
    length = max(1, min(by_time, _TASK_BYTES // refit_bytes, _MOST_REFITS_PER_TASK))
    return even_part(n_refits, most=length) if n_refits >= _FEWEST_TO_EVEN_OUT else length
