"""The elastic net by cyclic coordinate descent on cross-products, stopping where ``fit`` would.

It minimises ``|y - Xw|^2 / 2 + l1 |w|_1 + l2 |w|^2 / 2`` for each penalty in turn, the first from
zero and the others from the last solution. Once a sweep moves little, the duality gap either ends
the fit or shows which columns can be dropped for good (gap-safe screening).
"""

import numpy as np

from dask_stability.jit import borrowed, compiled, inlined
from dask_stability.kernels.duality import duality_gap
from dask_stability.study.plan import Array

LEAST_TOL = 1e-12  # below, rounding decides whether coordinate descent is said to converge

#: The cross-products, both penalties and the solutions; and, as work space, the coefficients, each
#: column's product with the residuals, and which columns are still in play.
_Arrays = tuple[Array, Array, Array, Array, Array, Array, Array]


@inlined
def _move(scatter: Array, coef: Array, pull: Array, j: int, value: float) -> float:
    """Set one coefficient, and return how far it moved."""
    change, coef[j] = value - coef[j], value
    if change:
        for k in range(len(coef)):
            pull[k] -= change * scatter[j, k]
    return abs(change)


@compiled
def _follow_paths(held: _Arrays, tol: float, max_iter: int) -> None:
    """One function, as each more level of helpers adds a quarter of a second of compiling."""
    scatters, l1s, l2s, out, coef, pull, is_kept = borrowed(held)
    width = len(coef)
    for i in range(len(scatters)):
        scatter = scatters[i]
        for j in range(width):
            coef[j], pull[j] = 0.0, scatter[-1, j]
        for step in range(l1s.shape[1]):
            l1, l2, moved, largest = l1s[i, step], l2s[i, step], 0.0, 0.0
            for j in range(width):
                is_kept[j] = scatter[j, j] > 0
            for sweep in range(max_iter + 1):
                if largest == 0 or moved / largest <= tol or sweep == max_iter:
                    gap, divisor = duality_gap(coef, scatter[-1], pull, scatter[-1, -1], l1, l2)
                    if gap <= tol * scatter[-1, -1]:
                        for j in range(width):
                            out[i, step, j] = coef[j]
                        break
                    for j in range(width if l1 else 0):
                        slack = 1 - abs(pull[j] - l2 * coef[j]) / divisor
                        is_kept[j] &= slack <= np.sqrt(2 * gap * (scatter[j, j] + l2)) / l1
                    for j in range(width):
                        _move(scatter, coef, pull, j, coef[j] if is_kept[j] else 0.0)
                moved = largest = 0.0
                for j in range(width):
                    if is_kept[j]:
                        free = pull[j] + coef[j] * scatter[j, j]
                        value = np.copysign(max(abs(free) - l1, 0.0), free) / (scatter[j, j] + l2)
                        moved = max(moved, _move(scatter, coef, pull, j, value))
                        largest = max(largest, abs(value))


def descend(
    scatters: Array, penalties: Array, *, l1_ratio: float, tol: float, max_iter: int
) -> Array:
    """The coefficients of each matrix, whose last column is y's, at its row of penalties.

    They are NaN where they do not converge.
    """
    width = scatters.shape[1] - 1
    out = np.full((*penalties.shape, width), np.nan)
    work = np.empty(width), np.empty(width), np.empty(width, bool)
    l1s, l2s = penalties * l1_ratio, penalties * (1 - l1_ratio)
    _follow_paths((scatters, l1s, l2s, out, *work), float(tol), int(max_iter))
    return out
