"""The random streams inside scikit-learn's compiled code.

Trees, "sag" and "saga" use Marsaglia's xorshift. LIBLINEAR, as scikit-learn ships it, shuffles by
Fisher and Yates's method, on the words of the Mersenne Twister. A word becomes a place as in
Lemire (2019), Fast random integer generation in an interval.
"""

from typing import NamedTuple

import numpy as np
from numba import uint32 as u32

from dask_stability.jit import inlined
from dask_stability.study.plan import Array
from dask_stability.study.resampling import twister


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


_N_WORDS = 2**32  # that there can be
_FIRST_SUPPLY = 1248  # two rounds of the generator, which is enough for most small fits


class Stream(NamedTuple):
    seed: Array  # of one number
    words: Array  # the first that it gives
    n_used: int


@inlined
def shuffle(things: Array, size: int, stream: Stream) -> Stream:
    """Shuffle the first ``size`` things, and return the rest of the stream."""
    (seed, words, n_used), place = stream, 0
    while place < size:
        if n_used == len(words):  # the generator cannot resume, so it starts again and goes further
            supply = max(4 * n_used, _FIRST_SUPPLY)
            words = twister.integers(seed, int(np.int64(_N_WORDS)), supply)[0]
        n_choices = size - place
        product, n_used = words[n_used] * n_choices, n_used + 1
        other, fraction = place + (product >> 32), product & (_N_WORDS - 1)
        # A few words would bias the choice. The first test nearly always spares the division.
        if fraction >= n_choices or fraction >= _N_WORDS % n_choices:
            things[place], things[other] = things[other], things[place]
            place += 1
    return Stream(seed, words, n_used)
