"""NumPy's legacy ``randint`` and ``choice``, for many seeds in one call and without the GIL."""

import numpy as np
from numba import uint32 as u32

from dask_stability.jit import compiled, inlined
from dask_stability.study.plan import Array


@inlined
def _twisted(word: int, following: int, far: int) -> int:
    """One step of the Mersenne Twister, MT19937, whose constants these are."""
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


def weighted(seeds: Array, weights: Array, size: int) -> Array:
    """One row of ``size`` positions for each seed, drawn with replacement."""
    ends = np.cumsum(weights / weights.sum())
    ends /= ends[-1]
    # Where to start looking, for equal slices of the fractions. Their number is a power of two, so
    # that no product rounds, and large enough that most slices lie within one row.
    n_slices = 4 << len(ends).bit_length()
    starts = np.bincount(np.ceil(ends * n_slices).astype(np.int64)).cumsum(dtype=np.uint32)
    words = integers(seeds, limit=2**32, size=2 * size)
    out = np.empty((len(seeds), size), np.int64)
    _look_up(words.ravel(), ends, starts, out.ravel())
    return out


@compiled
def _look_up(words: Array, ends: Array, starts: Array, out: Array) -> None:
    n_slices = len(starts) - 1
    for i in range(len(out)):
        fraction = (((words[2 * i] >> 5) << 26) + (words[2 * i + 1] >> 6)) * 2.0**-53
        row = np.uint64(starts[np.uint64(np.int64(fraction * n_slices))])
        row += np.uint64(ends[row] <= fraction)  # the likeliest step, with no branch
        while ends[row] <= fraction:
            row += np.uint64(1)
        out[i] = row
