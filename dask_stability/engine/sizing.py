"""How much room a run needs, and how to cut it into tasks and chunks."""

import sys
from collections.abc import Sequence
from math import ceil, prod

from dask.utils import format_bytes

from dask_stability import settings
from dask_stability.errors import InputError, StoreError
from dask_stability.plan import Field, Pilot, Plan
from dask_stability.store import Backend, Layout
from dask_stability.store.tensor import band_bytes, point_bytes

_TASK_SECONDS = 0.25, 1.0  # scheduling and writing cost about 10 ms a task
_SHORTEST_TASK_SECONDS = 0.02
_SURELY_FITS_BYTES = 2**27  # less is not worth importing distributed to ask about
_TASK_BYTES = 32 * 2**20
_CHUNK_BYTES = 2**20
_MOST_REFITS_PER_TASK = 1024
_MOST_PADDING_BYTES = 2**18  # a chunk is written whole, however few of its refits are wanted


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


def common_fields(pilots: Sequence[Pilot]) -> dict[str, Field]:
    """The fields that every candidate yields; all must predict the same shape."""
    first = pilots[0].fields
    fields = {name: f for name, f in first.items() if all(name in p.fields for p in pilots)}
    for pilot in pilots:
        check_fields(fields, pilot)
    return fields


def check_fields(fields: dict[str, Field], pilot: Pilot) -> None:
    for name, field in fields.items():
        if pilot.fields.get(name) != field:
            found = pilot.fields[name].shape if name in pilot.fields else "none"
            raise InputError(
                f"The candidates do not yield the same {name!r}: shape {field.shape} against "
                f"{found}. Run them separately."
            )


def choose_layout(plan: Plan, pilots: Sequence[Pilot], n_refits: int, cores: int) -> Layout:
    """Cheap refits share a task; a column of chunks, all refits deep, stays easy to hold."""
    fields = common_fields(pilots)
    per_refit = [field for field in fields.values() if field.per_refit]
    refit_bytes = sum(field.nbytes for field in per_refit)
    if (length := settings.refits_per_task()) is not None:
        length = min(length, max(n_refits, _MOST_PADDING_BYTES // refit_bytes))
    else:
        seconds = max(*(pilot.seconds for pilot in pilots), 1e-6)
        n_cells = len(pilots) * prod(plan.axes.values())
        balanced = n_refits * n_cells / (4 * cores)  # leaves no core idle for long at the end
        aim = min(max(balanced * seconds / 8, _TASK_SECONDS[0]), _TASK_SECONDS[1])
        length = int(min(aim / seconds, max(balanced, _SHORTEST_TASK_SECONDS / seconds)))
        fits_in_memory = _TASK_BYTES // refit_bytes
        length = max(1, min(length, fits_in_memory, _MOST_REFITS_PER_TASK))
        if n_refits >= 20:  # equal blocks; a small trial run keeps long ones for its extension
            length = ceil(n_refits / ceil(n_refits / length))
    width = point_bytes(per_refit)
    band = band_bytes(n_refits * max(field.nbytes for field in per_refit))
    column = width * max(n_refits, length)
    points = max(
        1, min(band // column, max(_CHUNK_BYTES // (width * length), band // (4 * column)))
    )
    points_per_chunk = {
        name: ceil(field.shape[0] / ceil(field.shape[0] / points))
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
