"""``RandomState(seed).choice(n, size, p=...)`` for many seeds in one call, without the GIL.

NumPy has frozen that stream too: each draw makes a fraction from two words of the generator, and
takes the first row whose cumulative chance is above it.
"""

import numpy as np

from dask_stability.jit import compiled
from dask_stability.plan import Array
from dask_stability.resampling import twister


def weighted(seeds: Array, weights: Array, size: int) -> Array:
    """One row of ``size`` positions for each seed, drawn with replacement."""
    ends = np.cumsum(weights / weights.sum())
    ends /= ends[-1]
    # Where to start looking, for equal slices of the fractions. Their number is a power of two, so
    # that no product rounds, and large enough that most slices lie within one row.
    n_slices = 4 << len(ends).bit_length()
    starts = np.bincount(np.ceil(ends * n_slices).astype(np.int64)).cumsum(dtype=np.uint32)
    words = twister.integers(seeds, limit=2**32, size=2 * size)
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
