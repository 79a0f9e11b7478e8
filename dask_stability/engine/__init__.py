"""Turn a plan into delayed tasks, and run those that the store lacks."""

from dask_stability.engine.pilots import PilotsFailedError, check_room
from dask_stability.engine.progress import progress_line
from dask_stability.engine.run import Run, open_store
from dask_stability.engine.schedulers import reducing_scheduler

__all__ = [
    "PilotsFailedError",
    "Run",
    "check_room",
    "open_store",
    "progress_line",
    "reducing_scheduler",
]
