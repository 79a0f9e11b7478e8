"""Compiled code that calls into other files of this package."""

import zlib
from pathlib import Path

from dask_stability.jit import F, compiled

_SOURCES = sorted(Path(__file__).parent.glob("*.py"))
_VERSION = zlib.crc32(b"".join(path.read_bytes() for path in _SOURCES))


def linked(function: F) -> F:
    """As ``vectorised``, and cached under a name that changes with any file of this package.

    Numba keeps a copy of every callee with its caller, but watches only the caller's file.
    """
    function.__qualname__ += f"_{_VERSION:08x}"
    return compiled(function, fastmath={"reassoc", "contract"})
