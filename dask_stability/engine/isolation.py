"""Keep fits from disturbing their process: thread limits, heap settings and warnings."""

import ctypes
import os
import platform
import re
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import Any

from joblib import parallel_config
from threadpoolctl import ThreadpoolController

from dask_stability.errors import StabilityWarning, warn
from dask_stability.study.plan import CaughtWarning

#: Freed memory that a fitting process may keep for its next refit.
_KEPT_BYTES = 2**27
MOST_WARNINGS = 20  # distinct ones that a run repeats, or that its result lists
_LONGEST_WARNING = 2000  # characters; a record keeps each distinct one
_per_thread = threading.local()


class _ProcessWide:
    """BLAS limits and warning filters are global: the first task sets them, the last restores."""

    lock = threading.Lock()
    users = 0
    undo = ExitStack()


@lru_cache(maxsize=1)
def _thread_pools(n_modules: int) -> ThreadpoolController:
    # Looking takes milliseconds, so look again only when an import may have loaded a library.
    return ThreadpoolController()


def _collect(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
    caught = getattr(_per_thread, "caught", None)
    if caught is not None:
        shortened = str(message)[:_LONGEST_WARNING]
        caught.add(CaughtWarning(category.__module__, category.__name__, shortened).text)
    else:  # from a thread that is not fitting
        print(f"{category.__name__}: {message}", file=sys.stderr)


def _set_heap(*, trim_above: int, map_above: int) -> None:
    """glibc's ``mallopt`` is the only way to change these in a running process."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        trim_option, map_option = -1, -3  # M_TRIM_THRESHOLD and M_MMAP_THRESHOLD
        mallopt(trim_option, trim_above)
        mallopt(map_option, map_above)


def keep_scratch_memory() -> None:
    """Keep one refit's temporary arrays for the next, rather than fault every page in again."""
    _set_heap(trim_above=_KEPT_BYTES, map_above=_KEPT_BYTES // 4)


@contextmanager
def _without_dasks_trimming() -> Iterator[None]:
    """Suspend the eager trimming that Dask sets for its workers' heaps."""
    trim = os.environ.get("MALLOC_TRIM_THRESHOLD_", "")
    if not (trim.isdigit() and int(trim) < _KEPT_BYTES):
        yield
        return
    keep_scratch_memory()
    try:
        yield
    finally:
        glibcs_default = 2**17
        map_above = int(os.environ.get("MALLOC_MMAP_THRESHOLD_", glibcs_default))
        _set_heap(trim_above=int(trim), map_above=map_above)


def _in_a_passing_thread(function: Callable[..., Any], **options: Any) -> Any:
    """While a thread that has limited OpenBLAS lives, threadpoolctl ignores every other one."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, **options).result()


def is_inside_a_fit() -> bool:
    return getattr(_per_thread, "caught", None) is not None


@contextmanager
def isolated(threads: int) -> Iterator[set[str]]:
    """Limit threads while fitting, and yield the set into which this thread's warnings go."""
    pools, shared = _thread_pools(len(sys.modules)), _ProcessWide
    with shared.lock:
        if shared.users == 0:
            limit = _in_a_passing_thread(pools.select(user_api="blas").limit, limits=threads)
            shared.undo.callback(_in_a_passing_thread, limit.restore_original_limits)
            shared.undo.enter_context(warnings.catch_warnings(action="always"))
            shared.undo.enter_context(_without_dasks_trimming())
            warnings.simplefilter("ignore", ResourceWarning)
            warnings.showwarning = _collect
        shared.users += 1
    outer = getattr(_per_thread, "caught", None)  # a fit may itself start a run
    _per_thread.caught = set()
    backend = "sequential" if threads == 1 else "threading"
    try:
        # OpenMP, and some builds of BLAS, have a limit for each thread.
        with pools.limit(limits=threads), parallel_config(backend):
            yield _per_thread.caught
    finally:
        _per_thread.caught = outer
        with shared.lock:
            shared.users -= 1
            if shared.users == 0:
                shared.undo.close()


def repeat_warnings(counts: Counter[str]) -> None:
    """Issue each caught warning once, in its own category, with the number of fits that gave it."""
    for text, count in merge_warnings(counts).most_common(MOST_WARNINGS):
        module, name, message = CaughtWarning.parse(text)
        category = getattr(sys.modules.get(module), name, None)  # never imported on a store's word
        if category is None and module.startswith("dask_stability."):  # the class has moved
            ours = (each for each in StabilityWarning.__subclasses__() if each.__name__ == name)
            category = next(ours, StabilityWarning)
        if not (isinstance(category, type) and issubclass(category, Warning)):
            category, message = UserWarning, f"{name}: {message}"
        fits = f"{count:,} fits" if count > 1 else "1 fit"
        warn(f"{message} (in {fits})", category)


def merge_warnings(counts: Counter[str]) -> Counter[str]:
    """Count warnings that differ only in their numbers, or in their class's module, as one."""
    first_like: dict[tuple[str, str], str] = {}
    merged: Counter[str] = Counter()
    for text, count in sorted(counts.items()):
        _, category, message = CaughtWarning.parse(text)
        likeness = category, re.sub(r"\d[\d.e+-]*", "", message)
        merged[first_like.setdefault(likeness, text)] += count
    return merged
