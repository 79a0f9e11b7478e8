"""The loss to second order, at a point that moves along one coordinate at a time.

A slope is first found by a pass over the rows. Once the Hessian is tabulated it is just looked up,
which repays the table's cost if there are many moves.
"""

from typing import NamedTuple

import numpy as np

from dask_stability.jit import inlined
from dask_stability.kernels.logistic.curvature import products
from dask_stability.study.plan import Array

_RIDGE = 1e-12  # LIBLINEAR adds this to the Hessian's diagonal


class Quadratic(NamedTuple):
    columns: Array  # the problem's
    curvatures: Array  # of each row
    chosen: Array  # the column of each coordinate; the next three follow this
    point: Array
    slopes: Array  # at the point; until there is a Hessian, without the share of the pulls
    hessian: Array  # empty until it is tabulated
    pulls: Array  # each row's curvature, times the change in its score


@inlined
def expand(
    columns: Array, curvatures: Array, coordinates: Array, coef: Array, gradient: Array
) -> Quadratic:
    """The expansion about ``coef``, in some of its coordinates."""
    size, pulls = len(coordinates), np.empty(len(curvatures))
    chosen, point, slopes = np.empty(size, np.int64), np.empty(size), np.empty(size)
    for k in range(size):
        j = coordinates[k]
        chosen[k], point[k], slopes[k] = j, coef[j], gradient[j]
    for r in range(len(pulls)):
        pulls[r] = 0.0
    return Quadratic(columns, curvatures, chosen, point, slopes, np.empty((0, 0)), pulls)


@inlined
def derivatives(model: Quadratic, k: int) -> tuple[float, float]:
    """The first and the second, along a coordinate."""
    if len(model.hessian):
        return model.slopes[k], model.hessian[k, k] + _RIDGE
    j, slope, bend = model.chosen[k], 0.0, 0.0
    for r in range(len(model.pulls)):
        slope += model.columns[j, r] * model.pulls[r]
        bend += model.columns[j, r] * model.columns[j, r] * model.curvatures[r]
    return model.slopes[k] + slope, bend + _RIDGE


@inlined
def move(model: Quadratic, k: int, distance: float) -> None:
    model.point[k] += distance
    model.slopes[k] += distance * _RIDGE
    if len(model.hessian):
        for other in range(len(model.slopes)):
            model.slopes[other] += distance * model.hessian[k, other]
    else:
        j = model.chosen[k]
        for r in range(len(model.pulls)):
            model.pulls[r] += distance * model.curvatures[r] * model.columns[j, r]


@inlined
def tabulated(model: Quadratic, has_moved: bool) -> Quadratic:
    columns, curvatures, chosen, point, slopes, _, pulls = model
    if has_moved:
        for k in range(len(chosen)):
            slopes[k] = derivatives(model, k)[0]
    hessian = products(columns, chosen, curvatures)
    return Quadratic(columns, curvatures, chosen, point, slopes, hessian, pulls)
