"""Arrays that start on a line of the processor's cache, as SIMD is slow across two lines."""

from math import prod
from typing import Any

import numpy as np

from dask_stability.study.plan import Array

CACHE_LINE = 64  # bytes


def aligned(shape: tuple[int, ...], dtype: Any = np.float64, *, zeroed: bool = False) -> Array:
    """As ``np.empty``, or ``np.zeros`` if it is to be ``zeroed``."""
    n_bytes = prod(shape) * np.dtype(dtype).itemsize
    room = (np.zeros if zeroed else np.empty)(n_bytes + CACHE_LINE, np.uint8)
    start = -room.ctypes.data % CACHE_LINE
    return np.ndarray(shape, dtype, buffer=room, offset=start)
