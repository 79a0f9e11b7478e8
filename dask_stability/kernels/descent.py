"""The elastic net by cyclic coordinate descent on cross-products, stopping where ``fit`` would.

It minimises ``|y - Xw|^2 / 2 + l1 |w|_1 + l2 |w|^2 / 2`` for each penalty in turn, the first from
zero and the others from the last solution. Once a sweep moves little, the duality gap either ends
the fit or shows which columns can be dropped for good (gap-safe screening).
"""

import numpy as np

from dask_stability.jit import borrowed, compiled, inlined
from dask_stability.plan import Array

LEAST_TOL = 1e-12  # below, rounding decides whether coordinate descent is said to converge

#: The coefficients, each column's product with the residuals, and which columns are still in play.
_Work = tuple[Array, Array, Array]
_State = tuple[Array, Array, Array, Array]  # the cross-products, and then the work


@inlined
def _gap(scatter: Array, coef: Array, pull: Array, l1: float, l2: float) -> tuple[float, float]:
    """Return the duality gap, and what the residuals are divided by to be dual feasible."""
    with_y, fitted_part, absolute, squares, largest, pulls = scatter[-1, -1], 0.0, 0.0, 0.0, l1, 0.0
    for j in range(len(coef)):
        with_y -= coef[j] * scatter[-1, j]
        fitted_part += coef[j] * pull[j]
        absolute += abs(coef[j])
        squares += coef[j] * coef[j]
        pulls += pull[j] * pull[j]
        largest = max(largest, abs(pull[j] - l2 * coef[j]))
    residual = with_y - fitted_part
    if l1 == 0:  # ridge has a dual of its own
        return residual + l2 * squares / 2 - with_y + pulls / (2 * l2), largest
    share, smooth = l1 / largest, residual + l2 * squares
    return (1 + share * share) * smooth / 2 + l1 * absolute - share * with_y, largest


@inlined
def _move(scatter: Array, coef: Array, pull: Array, j: int, value: float) -> float:
    change, coef[j] = value - coef[j], value
    if change:
        for k in range(len(coef)):
            pull[k] -= change * scatter[j, k]
    return abs(change)


@inlined
def _settle(state: _State, l1: float, l2: float, tol: float, max_iter: int) -> bool:
    """Move the coefficients to where ``fit`` would stop, and say whether it would converge."""
    scatter, coef, pull, is_kept = state
    width, moved, largest = len(coef), 0.0, 0.0
    for j in range(width):
        is_kept[j] = scatter[j, j] > 0
    for sweep in range(max_iter + 1):
        if largest == 0 or moved / largest <= tol or sweep == max_iter:
            gap, divisor = _gap(scatter, coef, pull, l1, l2)
            if gap <= tol * scatter[-1, -1]:
                return True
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
    return False


@inlined
def _follow_path(
    state: _State, l1s: Array, l2s: Array, limits: tuple[float, int], out: Array
) -> None:
    scatter, coef, pull, _ = state
    for j in range(len(coef)):
        coef[j], pull[j] = 0.0, scatter[-1, j]
    for step in range(len(l1s)):
        has_converged = _settle(state, l1s[step], l2s[step], limits[0], limits[1])
        for j in range(len(coef)):
            out[step, j] = coef[j] if has_converged else np.nan


@compiled
def _descend(
    scatters: Array, l1s: Array, l2s: Array, limits: tuple[float, int], work: _Work, out: Array
) -> None:
    for i in range(len(scatters)):
        _follow_path(borrowed((scatters[i], *work)), l1s[i], l2s[i], limits, out[i])


def descend(
    scatters: Array, penalties: Array, *, l1_ratio: float, tol: float, max_iter: int
) -> Array:
    """The coefficients of each matrix, whose last column is y's, at its row of penalties.

    They are NaN where they do not converge.
    """
    width = scatters.shape[1] - 1
    out = np.empty((*penalties.shape, width))
    work = np.empty(width), np.empty(width), np.empty(width, bool)
    l1s, l2s = penalties * l1_ratio, penalties * (1 - l1_ratio)
    _descend(scatters, l1s, l2s, (float(tol), int(max_iter)), work, out)
    return out
