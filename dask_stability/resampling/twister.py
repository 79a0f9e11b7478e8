"""``RandomState(seed).randint(0, limit, size)`` for many seeds in one call, without the GIL.

NumPy has frozen that stream: it is the Mersenne Twister (MT19937), each word cut to the bits of
``limit - 1`` and dropped if too large. The constants below are the generator's definition.
"""

import numpy as np
from numba import uint32 as u32

from dask_stability.jit import compiled, inlined
from dask_stability.plan import Array


@inlined
def _twisted(word: int, following: int, far: int) -> int:
    joined = (word & 0x80000000) | (following & 0x7FFFFFFF)
    return far ^ (joined >> 1) ^ ((joined & 1) * 0x9908B0DF)


@compiled
def integers(seeds: Array, limit: int, size: int) -> Array:
    """One row of ``size`` integers below ``limit`` for each seed."""
    out, mask = np.empty((len(seeds), size), np.int64), 0
    while mask < limit - 1:
        mask = 2 * mask + 1
    state, words = np.empty(2 * 624, np.uint32), np.empty(624, np.uint32)
    for i in range(len(seeds)):
        word, row, n_kept = u32(seeds[i]), out[i], 0
        for k in range(624):
            state[k] = word
            word = u32(1812433253 * (word ^ (word >> 30)) + k + 1)
        while n_kept < size:
            for k in range(624):
                state[k + 624] = _twisted(state[k], state[k + 1], state[k + 397])
            for k in range(624):
                state[k] = word = state[k + 624]
                word = u32(word ^ (word >> 11))
                word = u32(word ^ ((word << 7) & 0x9D2C5680))
                word = u32(word ^ ((word << 15) & 0xEFC60000))
                words[k] = (word ^ (word >> 18)) & mask
            for k in range(624):
                if n_kept == size:
                    break
                row[np.uint64(n_kept)] = words[k]  # written either way: a branch would guess wrong
                n_kept += words[k] < limit
    return out


@compiled
def counts(rows: Array, n_rows: int) -> Array:
    """How often each draw, a row of ``rows``, holds each training row."""
    out = np.empty((len(rows), n_rows), np.int64)
    for i in range(len(rows)):
        for k in range(n_rows):
            out[i, k] = 0
        for k in range(rows.shape[1]):
            out[i, np.uint64(rows[i, k])] += 1
    return out
