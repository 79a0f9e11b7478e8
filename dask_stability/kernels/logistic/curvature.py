"""Second derivatives of the loss, at the scores that ``evaluate`` left in a problem."""

import numpy as np

from dask_stability.jit import subroutine
from dask_stability.kernels.logistic.arithmetic import exp_of_negative
from dask_stability.kernels.logistic.loss import Problem
from dask_stability.kernels.products import plus_four
from dask_stability.study.plan import Array


@subroutine
def binomial_curvatures(problem: Problem, factor: float, out: Array) -> None:
    """Each row's weight, times its outcome's variance, times ``factor``."""
    weights, scores = problem.weights, problem.scores
    for r in range(len(out)):
        small = exp_of_negative(-abs(scores[0, r]))
        out[r] = factor * weights[r] * small / ((1 + small) * (1 + small))


@subroutine
def products(columns: Array, chosen: Array, weights: Array) -> Array:
    """The weighted cross-products of some columns, four against four so as to fill registers."""
    last, out = len(chosen) - 1, np.empty((len(chosen), len(chosen)))
    for j in range(0, last + 1, 4):
        j0, j1 = chosen[j], chosen[min(j + 1, last)]
        j2, j3 = chosen[min(j + 2, last)], chosen[min(j + 3, last)]
        for k in range(0, j + 1, 4):
            k0, k1 = chosen[k], chosen[min(k + 1, last)]
            k2, k3 = chosen[min(k + 2, last)], chosen[min(k + 3, last)]
            s0 = s1 = s2 = s3 = 0.0, 0.0, 0.0, 0.0
            for r in range(np.uint64(len(weights))):
                b = columns[k0, r], columns[k1, r], columns[k2, r], columns[k3, r]
                s0 = plus_four(s0, weights[r] * columns[j0, r], b)
                s1 = plus_four(s1, weights[r] * columns[j1, r], b)
                s2 = plus_four(s2, weights[r] * columns[j2, r], b)
                s3 = plus_four(s3, weights[r] * columns[j3, r], b)
            sums = s0, s1, s2, s3
            for row in range(j, min(j + 3, last) + 1):
                for column in range(k, min(k + 3, row) + 1):
                    out[row, column] = out[column, row] = sums[row - j][column - k]
    return out
