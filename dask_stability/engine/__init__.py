"""Turn a plan into delayed tasks, and run those that the store lacks."""

from dask_stability.engine.pilots import PilotsFailedError
from dask_stability.engine.placement import reducing_scheduler
from dask_stability.engine.run import Run, open_store
from dask_stability.engine.sizing import check_room

__all__ = ["PilotsFailedError", "Run", "check_room", "open_store", "reducing_scheduler"]
