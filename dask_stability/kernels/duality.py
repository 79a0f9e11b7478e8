"""The duality gap of an elastic net, at which scikit-learn's coordinate descent stops."""

from dask_stability.jit import inlined
from dask_stability.study.plan import Array


@inlined
def duality_gap(
    coef: Array, with_y: Array, pulls: Array, y_squared: float, l1: float, l2: float
) -> tuple[float, float]:
    """Return the gap, and what the residuals are divided by to be dual feasible.

    The objective is ``|y - Xw|^2 / 2 + l1 |w|_1 + l2 |w|^2 / 2``. ``with_y`` and ``pulls`` are each
    column's products with y and with the residuals.
    """
    residuals_with_y, residuals_with_fit, divisor = y_squared, 0.0, l1
    absolute = squares = squared_pulls = 0.0
    for j in range(len(coef)):
        residuals_with_y -= coef[j] * with_y[j]
        residuals_with_fit += coef[j] * pulls[j]
        absolute += abs(coef[j])
        squares += coef[j] * coef[j]
        squared_pulls += pulls[j] * pulls[j]
        divisor = max(divisor, abs(pulls[j] - l2 * coef[j]))
    squared_error = residuals_with_y - residuals_with_fit
    if l1 == 0:  # ridge has a dual of its own
        gap = squared_error + l2 * squares / 2 - residuals_with_y + squared_pulls / (2 * l2)
        return gap, divisor
    share, smooth = l1 / divisor, squared_error + l2 * squares
    return (1 + share * share) * smooth / 2 + l1 * absolute - share * residuals_with_y, divisor
