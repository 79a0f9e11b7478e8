"""The random stream inside scikit-learn's trees and its solvers "sag" and "saga"."""

from dask_stability.jit import inlined


@inlined
def next_state(state: int) -> int:
    """Marsaglia's 32-bit xorshift."""
    state ^= (state << 13) & 0xFFFFFFFF
    state ^= state >> 17
    return state ^ ((state << 5) & 0xFFFFFFFF)
