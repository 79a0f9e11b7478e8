"""Cholesky factors through SciPy's LAPACK, without the GIL, which its Python wrappers hold."""

import ctypes
from functools import cache
from typing import Any

import numpy as np
from scipy.linalg import lapack

from dask_stability.plan import Array

_LEAST_RCOND = 1e-9  # normal equations this ill-conditioned have lost too many digits


@cache
def _routine(name: str, n_arguments: int) -> Any:
    from numba.extending import get_cython_function_address

    address = get_cython_function_address("scipy.linalg.cython_lapack", name)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * n_arguments)(address)


def _in_place(name: str, flags: list[bytes], matrix: Array) -> bool:
    """Run a routine on the lower triangle of a square Fortran-ordered matrix; True on success."""
    size, status = ctypes.byref(ctypes.c_int64(len(matrix))), ctypes.c_int64(0)
    _routine(name, len(flags) + 4)(*flags, size, matrix.ctypes.data, size, ctypes.byref(status))
    return status.value == 0


def factorise(gram: Array, penalty: float | Array) -> Array | None:
    """The lower factor of ``gram`` plus a diagonal, unless that is ill-conditioned.

    Its upper triangle is left as it was.
    """
    matrix = np.array(gram, np.float64, order="C").T
    diagonal = matrix.T.reshape(-1)[:: len(matrix) + 1]
    diagonal += penalty
    least = penalty.min() if isinstance(penalty, np.ndarray) else penalty
    is_surely_fine = least > _LEAST_RCOND * diagonal.sum()
    norm = 0.0 if is_surely_fine else np.abs(gram).sum(axis=0).max() + np.max(penalty)
    if not _in_place("dpotrf", [b"L"], matrix):
        return None
    is_fine = is_surely_fine or lapack.dpocon(matrix, norm, uplo="L")[0] > _LEAST_RCOND
    return matrix if is_fine else None


def solve(factor: Array, right: Array) -> Array:
    return np.asarray(lapack.dpotrs(factor, right, lower=True)[0])


def invert(factor: Array) -> Array:
    """Return a factor's inverse, spoiling the factor."""
    _in_place("dtrtri", [b"L", b"N"], factor)
    return np.triu(factor.T).T


def squared_lengths(columns: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->j", columns, columns))
