"""Execution settings, read from Dask's configuration under ``stability``. None changes a result."""

import dask
from dask.utils import parse_timedelta

from dask_stability.errors import check_count


def refits_per_task() -> int | None:
    """Chunk length of a new store along ``refit``; None lets the cost of a refit decide."""
    value = dask.config.get("stability.refits-per-task", None)
    return None if value in (None, "auto") else check_count("stability.refits-per-task", value, 1)


def threads_per_refit() -> int:
    """BLAS, OpenMP and joblib threads that one refit may use."""
    value = dask.config.get("stability.threads-per-refit", 1)
    return check_count("stability.threads-per-refit", value, 1)


def show_progress() -> bool:
    """Whether long runs report their progress on standard error."""
    return bool(dask.config.get("stability.progress", True))


def no_workers_timeout() -> float | None:
    """Seconds to wait on a cluster with no workers; None waits, and says so, for ever."""
    value = dask.config.get("stability.no-workers-timeout", None)
    return None if value is None else float(parse_timedelta(value))
