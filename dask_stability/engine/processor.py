"""Tell apart the machines on which the same fit may round differently."""

import os
import platform
from functools import cache

import numpy as np
from llvmlite.binding import get_host_cpu_name
from threadpoolctl import threadpool_info

from dask_stability.store.manifest import library_versions
from dask_stability.study.fingerprint import digest

_DIGITS = 8  # every record holds one, and a run meets only a few kinds


@cache
def processor_kind(threads: int) -> str:
    """A digest of the processor, and of all else that decides the order of a fit's sums."""
    blas = {str(each.get("architecture")) for each in threadpool_info() if "architecture" in each}
    compiled_for = os.environ.get("NUMBA_CPU_NAME") or get_host_cpu_name()
    vector_units = np.show_config(mode="dicts").get("SIMD Extensions")
    versions = [library_versions()[name] for name in ("dask-stability", "numpy", "scipy")]
    kind = platform.machine(), sorted(blas), compiled_for, vector_units, versions, threads
    return digest(kind)[:_DIGITS]
