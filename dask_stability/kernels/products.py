"""Weighted cross-products of a table's columns, for many sets of weights."""

import numpy as np

from dask_stability.jit import compiled, inlined, vectorised
from dask_stability.study.plan import Array

MOST_NARROW_COLUMNS = 64  # beyond, BLAS is as fast, and a product outweighs the Python around it
_LEAST_SHARE = 0.25  # with fewer of the rows in a draw, picking them out pays
_STRIP = 1024  # rows that stay in the cache while each set of weights passes over them

_Four = tuple[float, float, float, float]


def cross_products(table: Array, weights: Array) -> Array:
    """``table.T @ diag(w) @ table`` for each row of ``weights``; fastest if Fortran-ordered."""
    n_rows, width = table.shape
    out = np.zeros((len(weights), width, width))
    is_drawn = weights != 0  # NumPy counts and finds booleans many times faster than floats
    is_by_loop = (count_true(is_drawn) > _LEAST_SHARE * n_rows) & (width <= MOST_NARROW_COLUMNS)
    if is_by_loop.any():
        _add_products(np.ascontiguousarray(table.T), weights, np.flatnonzero(is_by_loop), out)
    for i in np.flatnonzero(~is_by_loop):
        rows = np.flatnonzero(is_drawn[i])
        scaled = rows_of(table, rows)
        scaled *= np.sqrt(weights[i, rows, None])
        out[i] = scaled.T @ scaled
    return out


def cross_products_of_few(table: Array, weights: Array) -> Array:
    """As ``cross_products``, where most weights are zero, as for the test rows of folds."""
    width = table.shape[1]
    if width > MOST_NARROW_COLUMNS:
        return cross_products(table, weights)
    out = np.zeros((len(weights), width, width))
    rows, strip, of_strip = np.empty(_STRIP, np.uint64), np.empty((width, _STRIP)), np.empty(_STRIP)
    _add_picked(np.ascontiguousarray(table.T), weights, rows, strip, of_strip, out)
    return out


def rows_of(table: Array, rows: Array) -> Array:
    """A copy of some rows, picked in the way that is fastest for the table's memory order."""
    return table.T.take(rows, axis=1).T if table.flags.f_contiguous else table[rows]


def count_true(rows: Array) -> Array:
    """The number of True in each row; faster than ``sum``."""
    return np.bitwise_count(np.packbits(rows, axis=1)).sum(axis=1)


@inlined
def _plus_four(sums: _Four, a: float, b: _Four) -> _Four:
    """Add ``a`` times each of four numbers to four sums."""
    return sums[0] + a * b[0], sums[1] + a * b[1], sums[2] + a * b[2], sums[3] + a * b[3]


@inlined
def add_strip(
    columns: Array, chosen: Array, weights: Array, start: int, stop: int, out: Array
) -> None:
    """Add the ``chosen`` columns' weighted cross-products, over a range of rows, to ``out``.

    Four columns go against four at a time, whose sums fit in registers; the last may repeat.
    """
    last = len(chosen) - 1
    for j in range(0, last + 1, 4):
        j0, j1 = chosen[j], chosen[min(j + 1, last)]
        j2, j3 = chosen[min(j + 2, last)], chosen[min(j + 3, last)]
        for k in range(0, j + 1, 4):
            k0, k1 = chosen[k], chosen[min(k + 1, last)]
            k2, k3 = chosen[min(k + 2, last)], chosen[min(k + 3, last)]
            s0 = s1 = s2 = s3 = 0.0, 0.0, 0.0, 0.0
            for r in range(np.uint64(start), np.uint64(stop)):
                b = columns[k0, r], columns[k1, r], columns[k2, r], columns[k3, r]
                s0 = _plus_four(s0, weights[r] * columns[j0, r], b)
                s1 = _plus_four(s1, weights[r] * columns[j1, r], b)
                s2 = _plus_four(s2, weights[r] * columns[j2, r], b)
                s3 = _plus_four(s3, weights[r] * columns[j3, r], b)
            sums = s0, s1, s2, s3
            for row in range(j, min(j + 3, last) + 1):
                for column in range(k, min(k + 3, row) + 1):
                    out[row, column] += sums[row - j][column - k]
                    out[column, row] = out[row, column]


@vectorised
def _add_products(columns: Array, weights: Array, draws: Array, out: Array) -> None:
    every, n_rows = np.arange(len(columns)), weights.shape[1]
    for start in range(0, n_rows, _STRIP):
        for i in draws:
            add_strip(columns, every, weights[i], start, min(start + _STRIP, n_rows), out[i])


@compiled
def _add_picked(
    columns: Array, weights: Array, rows: Array, strip: Array, of_strip: Array, out: Array
) -> None:
    """Copy the rows that have weight, a strip at a time, and add each strip's products."""
    n_rows, only = weights.shape[1], np.zeros(1, np.intp)
    for i in range(len(weights)):
        row = 0
        while row < n_rows:
            n_picked = 0
            while row < n_rows and n_picked < _STRIP:
                rows[n_picked] = row  # written either way: a branch would guess wrong
                n_picked += weights[i, row] != 0
                row += 1
            for k in range(n_picked):
                of_strip[k] = weights[i, rows[k]]
            for j in range(len(columns)):
                for k in range(n_picked):
                    strip[j, k] = columns[j, rows[k]]
            _add_products(strip, of_strip[:n_picked].reshape(1, n_picked), only, out[i : i + 1])
