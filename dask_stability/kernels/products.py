"""Weighted cross-products of a table's columns, for many sets of weights."""

import numpy as np

from dask_stability.jit import inlined, vectorised
from dask_stability.plan import Array

MOST_NARROW_COLUMNS = 64  # beyond, BLAS is as fast, and a product outweighs the Python around it
_LEAST_SHARE = 0.25  # with fewer of the rows in a draw, picking them out pays
_STRIP = 1024  # rows that stay in the cache while each set of weights passes over them

Four = tuple[float, float, float, float]


def cross_products(table: Array, weights: Array) -> Array:
    """``table.T @ diag(w) @ table`` for each row of ``weights``; fastest if Fortran-ordered."""
    n_rows, width = table.shape
    out = np.zeros((len(weights), width, width))
    is_narrow = np.full(len(weights), width <= MOST_NARROW_COLUMNS)
    is_narrow &= np.count_nonzero(weights, axis=1) > _LEAST_SHARE * n_rows
    if is_narrow.any():
        _add_products(np.ascontiguousarray(table.T), weights, np.flatnonzero(is_narrow), out)
    for i in np.flatnonzero(~is_narrow):
        rows = np.flatnonzero(weights[i])
        scaled = table[rows]
        scaled *= np.sqrt(weights[i, rows, None])
        out[i] = scaled.T @ scaled
    return out


@inlined
def _plus(sums: Four, a: float, b: Four) -> Four:
    return sums[0] + a * b[0], sums[1] + a * b[1], sums[2] + a * b[2], sums[3] + a * b[3]


@vectorised
def _add_products(columns: Array, weights: Array, chosen: Array, out: Array) -> None:
    """Four columns against four at a time, whose sums fit in registers; the last may repeat."""
    last, n_rows = len(columns) - 1, columns.shape[1]
    for start in range(0, n_rows, _STRIP):
        for i in chosen:
            for j in range(0, last + 1, 4):
                j1, j2, j3 = min(j + 1, last), min(j + 2, last), min(j + 3, last)
                for k in range(0, j + 1, 4):
                    k1, k2, k3 = min(k + 1, last), min(k + 2, last), min(k + 3, last)
                    s0 = s1 = s2 = s3 = 0.0, 0.0, 0.0, 0.0
                    for r in range(np.uint64(start), np.uint64(min(start + _STRIP, n_rows))):
                        w = weights[i, r]
                        b = columns[k, r], columns[k1, r], columns[k2, r], columns[k3, r]
                        s0 = _plus(s0, w * columns[j, r], b)
                        s1 = _plus(s1, w * columns[j1, r], b)
                        s2 = _plus(s2, w * columns[j2, r], b)
                        s3 = _plus(s3, w * columns[j3, r], b)
                    for row, sums in zip(range(j, last + 1), (s0, s1, s2, s3)):  # noqa: B905
                        for column in range(k, min(k + 4, row + 1)):
                            out[i, row, column] += sums[column - k]
                            out[i, column, row] = out[i, row, column]
