"""The elastic net by cyclic coordinate descent on cross-products, stopping where ``fit`` would.

It minimises ``|y - Xw|^2 / 2 + l1 |w|_1 + l2 |w|^2 / 2``. Once a sweep moves little, the duality
gap either ends the fit or shows which columns can be dropped for good (gap-safe screening).
Throughout, ``gram`` is ``X'X``, and ``correlations`` is ``X'(y - Xw)``.
"""

import numpy as np

from dask_stability.jit import borrowed, compiled, inlined
from dask_stability.study.plan import Array

LEAST_TOL = 1e-12  # below, rounding decides whether coordinate descent is said to converge


@inlined
def duality_gap(
    coef: Array, with_y: Array, correlations: Array, y_squared: float, l1: float, l2: float
) -> tuple[float, float]:
    """Return the gap, and the divisor that makes the residuals dual feasible."""
    residuals_with_y, residuals_with_fit, divisor = y_squared, 0.0, l1
    absolute = squares = squared_correlations = 0.0
    for j in range(len(coef)):
        residuals_with_y -= coef[j] * with_y[j]
        residuals_with_fit += coef[j] * correlations[j]
        absolute += abs(coef[j])
        squares += coef[j] * coef[j]
        squared_correlations += correlations[j] * correlations[j]
        divisor = max(divisor, abs(correlations[j] - l2 * coef[j]))
    squared_error = residuals_with_y - residuals_with_fit
    if l1 == 0:  # ridge has a dual of its own
        gap = squared_error + l2 * squares / 2 - residuals_with_y + squared_correlations / (2 * l2)
        return gap, divisor
    share, smooth = l1 / divisor, squared_error + l2 * squares
    return (1 + share * share) * smooth / 2 + l1 * absolute - share * residuals_with_y, divisor


@inlined
def screen(
    gram: Array,
    coef: Array,
    correlations: Array,
    is_kept: Array,
    l1: float,
    l2: float,
    dual: tuple[float, float],
) -> None:
    """Drop the columns that must be zero at the optimum. ``dual`` is from `duality_gap`."""
    (gap, divisor), size = dual, len(coef) if l1 else 0
    for j in range(size):
        slack = 1 - abs(correlations[j] - l2 * coef[j]) / divisor
        is_kept[j] &= slack <= np.sqrt(2 * gap * (gram[j, j] + l2)) / l1
    for j in range(size):
        if coef[j] and not is_kept[j]:
            for k in range(size):
                correlations[k] += coef[j] * gram[j, k]
            coef[j] = 0.0


@inlined
def sweep(
    gram: Array, coef: Array, correlations: Array, is_kept: Array, l1: float, l2: float, tol: float
) -> bool:
    """Minimise along each kept coordinate in turn; return whether all the moves were small."""
    moved = largest = 0.0
    for j in range(len(coef)):
        if is_kept[j]:
            free = correlations[j] + coef[j] * gram[j, j]
            value = np.copysign(max(abs(free) - l1, 0.0), free) / (gram[j, j] + l2)
            change, coef[j] = value - coef[j], value
            if change:
                for k in range(len(coef)):
                    correlations[k] -= change * gram[j, k]
            moved, largest = max(moved, abs(change)), max(largest, abs(value))
    return largest == 0 or moved / largest <= tol


@compiled
def _follow_paths(held: tuple[Array, ...], tol: float, max_iter: int) -> None:
    """The last three arrays are work space."""
    grams, l1s, l2s, out, coef, correlations, is_kept = borrowed(held)
    width = len(coef)
    for i in range(len(grams)):
        gram, y_squared = grams[i], grams[i, -1, -1]
        for j in range(width):
            coef[j], correlations[j] = 0.0, gram[-1, j]
        for step in range(l1s.shape[1]):
            l1, l2, has_settled = l1s[i, step], l2s[i, step], True
            for j in range(width):
                is_kept[j] = gram[j, j] > 0
            for n_sweeps in range(max_iter + 1):
                if has_settled or n_sweeps == max_iter:
                    dual = duality_gap(coef, gram[-1], correlations, y_squared, l1, l2)
                    if dual[0] <= tol * y_squared:
                        for j in range(width):
                            out[i, step, j] = coef[j]
                        break
                    screen(gram, coef, correlations, is_kept, l1, l2, dual)
                has_settled = sweep(gram, coef, correlations, is_kept, l1, l2, tol)


def descend(grams: Array, penalties: Array, *, l1_ratio: float, tol: float, max_iter: int) -> Array:
    """The coefficients of each matrix, whose last column is y's, at its row of penalties.

    Each fit starts from the one before, and the first from zero. NaN if it does not converge.
    """
    width = grams.shape[1] - 1
    out = np.full((*penalties.shape, width), np.nan)
    work = np.empty(width), np.empty(width), np.empty(width, bool)
    l1s, l2s = penalties * l1_ratio, penalties * (1 - l1_ratio)
    _follow_paths((grams, l1s, l2s, out, *work), float(tol), int(max_iter))
    return out
