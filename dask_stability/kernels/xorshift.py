"""The random stream inside scikit-learn's trees and its solvers "sag" and "saga"."""

from numba import uint32 as u32

from dask_stability.jit import inlined


@inlined
def next_state(state: int) -> int:
    """Marsaglia's 32-bit xorshift."""
    state ^= (state << 13) & 0xFFFFFFFF
    state ^= state >> 17
    return state ^ ((state << 5) & 0xFFFFFFFF)


@inlined
def below(state: int, limit: int) -> int:
    """The number below ``limit`` that a state stands for. Division is faster in 32 bits."""
    return int(u32(u32(state & 0x7FFFFFFF) % u32(limit)))
