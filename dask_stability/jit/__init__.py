"""How the library's loops are compiled. Importing this imports Numba, which is slow.

Python calls a `compiled` or `vectorised` function. That may call an `inlined` function or a
`subroutine` from any file, as its cache is kept under a checksum of all that its module imports.
"""

from dask_stability.jit.decorators import (
    compiled,
    inlined,
    inlined_in_order,
    intrinsic,
    subroutine,
    vectorised,
)
from dask_stability.jit.intrinsics import (
    Pointer,
    as_pointers,
    borrowed,
    count_bits,
    counting,
    moved,
)

__all__ = [
    "Pointer",
    "as_pointers",
    "borrowed",
    "compiled",
    "count_bits",
    "counting",
    "inlined",
    "inlined_in_order",
    "intrinsic",
    "moved",
    "subroutine",
    "vectorised",
]
