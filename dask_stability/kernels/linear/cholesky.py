"""Cholesky factors through SciPy's LAPACK, without the GIL, which its Python wrappers hold."""

import ctypes
from functools import cache
from typing import Any

import numpy as np

from dask_stability.study.plan import Array

_LEAST_RCOND = 1e-9  # normal equations this ill-conditioned have lost too many digits


@cache
def _routine(name: str, n_arguments: int) -> Any:
    from numba import typeof
    from numba.extending import get_cython_function_address

    address = get_cython_function_address("scipy.linalg.cython_lapack", name)
    routine: Any = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * n_arguments)(address)
    routine._numba_type_ = typeof(routine)  # or Numba works it out, slowly, at every call
    return routine


@cache
def _solve_each() -> Any:
    from dask_stability.jit import compiled  # on demand: Numba is slow to import

    return compiled(_solve_in_place)


def _solve_in_place(
    potrf: Any, pocon: Any, potrs: Any, matrices: Array, rights: Array, is_doubtful: Array
) -> Array:
    """Return each matrix's reciprocal condition number: 0 if singular, and 1 if not in doubt."""
    # LAPACK takes every argument by its address, so each number is an array.
    size, n_rights, status = np.full(1, rights.shape[2]), np.full(1, rights.shape[1]), np.full(1, 0)
    lower, n = np.full(1, ord("L")).ctypes, size.ctypes
    norm, work, rconds = np.empty(1), np.empty((2, 3 * size[0])), np.empty(len(matrices))
    for i in range(len(matrices)):
        matrix, norm[0], rconds[i] = matrices[i].ctypes, 0.0, 1.0
        if is_doubtful[i]:  # the estimate of the condition needs the 1-norm
            for j in range(size[0]):
                total = 0.0
                for value in matrices[i, j]:
                    total += abs(value)
                norm[0] = max(norm[0], total)
        potrf(lower, n, matrix, n, status.ctypes)
        if status[0]:
            rconds[i] = 0.0
            continue
        for j in range(size[0]):  # LAPACK leaves the other triangle as it was
            for k in range(j):
                matrices[i, j, k] = 0.0
        if is_doubtful[i]:
            rcond, floats, integers = rconds[i:].ctypes, work[0].ctypes, work[1].ctypes
            pocon(lower, n, matrix, n, norm.ctypes, rcond, floats, integers, status.ctypes)
        potrs(lower, n, n_rights.ctypes, matrix, n, rights[i].ctypes, n, status.ctypes)
    return rconds


def solve(grams: Array, penalty: float | Array, rights: Array) -> tuple[Array, Array]:
    """Solve a stack of systems, each a Gram matrix plus a diagonal, for the rows of ``rights``.

    Return the lower factors, and the solutions, which are NaN where a matrix is ill-conditioned.
    """
    matrices, solved = np.array(grams, np.float64, order="C"), np.array(rights, order="C")
    diagonals = matrices.reshape(len(grams), -1)[:, :: grams.shape[1] + 1]
    diagonals += penalty
    is_doubtful = ~(np.min(penalty) > _LEAST_RCOND * diagonals.sum(axis=1))
    routines = _routine("dpotrf", 5), _routine("dpocon", 9), _routine("dpotrs", 8)
    rconds = _solve_each()(*routines, matrices, solved, is_doubtful)
    solved[~(rconds > _LEAST_RCOND)] = np.nan
    return matrices.mT, solved


def factorise(gram: Array, penalty: float | Array) -> Array | None:
    """The lower factor of ``gram`` plus a diagonal, unless that is ill-conditioned."""
    [factor], solved = solve(gram[None], penalty, np.zeros((1, 1, len(gram))))
    return None if np.isnan(solved).any() else factor


def invert(factor: Array) -> Array:
    """Return a factor's inverse, spoiling the factor."""
    size, status = ctypes.byref(ctypes.c_int64(len(factor))), ctypes.byref(ctypes.c_int64(0))
    _routine("dtrtri", 6)(b"L", b"N", size, factor.ctypes.data, size, status)
    return factor


def squared_lengths(columns: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->j", columns, columns))


def leverages(Z: Array, penalty: float) -> Array:
    """The diagonal of ``Z (Z'Z + penalty I)^+ Z'``."""
    if Z.shape[1] == 0:
        return np.zeros(len(Z))
    if len(Z) > Z.shape[1]:
        if (factor := factorise(Z.T @ Z, penalty)) is not None:
            return squared_lengths(invert(factor) @ Z.T)
    elif penalty and (factor := factorise(Z @ Z.T, penalty)) is not None:
        return 1 - penalty * squared_lengths(invert(factor))
    left, values, _ = np.linalg.svd(Z, full_matrices=False)
    kept = values > values[0] * max(Z.shape) * np.finfo(float).eps
    return np.asarray(left[:, kept] ** 2 @ (values[kept] ** 2 / (values[kept] ** 2 + penalty)))
