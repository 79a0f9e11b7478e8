"""Arithmetic for compiled loops.

``exp`` and ``log1p`` are series, since a call to the C library prevents SIMD. The vector operations
are loops, since NumPy's would allocate or call BLAS, and are slow to compile.
"""

import math

import numpy as np
from numpy.typing import NDArray

from dask_stability.jit import inlined, inlined_in_order

Vector = NDArray[np.float64]

_LN2, _ROOT2 = math.log(2), math.sqrt(2)
_BIAS, _FRACTION_BITS = 1023, 52  # of a float64
#: Series, from the highest power down. The first term left out of each is below rounding.
_EXP_SERIES = tuple(1 / math.factorial(power) for power in range(12, -1, -1))
_ATANH_SERIES = tuple(1 / power for power in range(19, 0, -2))


@inlined_in_order
def exp_of_negative(x: float) -> float:
    """``exp(x)`` for ``x <= 0``. Below -708 it stays at 3e-308, just short of underflow."""
    doublings = max(x, -708.0) * (1 / _LN2)
    whole = np.floor(doublings + 0.5)
    rest, total = (doublings - whole) * _LN2, 0.0
    for term in _EXP_SERIES:
        total = total * rest + term
    bits = np.int64((np.int32(whole) + _BIAS) << _FRACTION_BITS)
    return total * bits.view(np.float64)


@inlined_in_order
def log1p(x: float) -> float:
    """``log(1 + x)`` for ``x >= 0``, by splitting off the nearest power of two."""
    exponent = np.float64((1 + x) * _ROOT2).view(np.int64) >> _FRACTION_BITS
    power = np.int64(exponent << _FRACTION_BITS).view(np.float64)
    ratio, total = (x + (1 - power)) / (x + (1 + power)), 0.0
    for term in _ATANH_SERIES:
        total = total * (ratio * ratio) + term
    return 2 * ratio * total + np.int32(exponent - _BIAS) * _LN2


@inlined
def logistic(score: float) -> float:
    """The probability that has these log odds."""
    small = exp_of_negative(-abs(score))
    return (1.0 if score > 0 else small) / (1 + small)


@inlined
def dot(first: Vector, second: Vector) -> float:
    total = 0.0
    for j in range(len(first)):
        total += first[j] * second[j]
    return total


@inlined
def largest(values: Vector) -> float:
    """The largest absolute value."""
    found = 0.0
    for j in range(len(values)):
        found = max(found, abs(values[j]))
    return found


@inlined
def add(out: Vector, start: Vector, factor: float, direction: Vector) -> None:
    """Set ``out``, which may be either of the others, to ``start + factor * direction``."""
    for j in range(len(out)):
        out[j] = start[j] + factor * direction[j]


@inlined
def scale(out: Vector, factor: float, values: Vector) -> None:
    for j in range(len(out)):
        out[j] = factor * values[j]
