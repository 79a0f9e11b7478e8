"""The solvers "saga" and "sag" on a dense table, visiting rows in the estimator's seeded order."""

from typing import NamedTuple

import numpy as np

from dask_stability.jit import inlined, vectorised
from dask_stability.jit.arithmetic import exp_of_negative, logistic
from dask_stability.kernels.streams import below, next_state
from dask_stability.study.plan import Array

LANES = 8  # rows are padded to a multiple of this, so that no loop has a remainder


class Memory(NamedTuple):
    """What one fit of a path hands on to the next."""

    coefs: Array  # a row per class, padded
    sums: Array  # likewise: the sum of every row's latest gradient
    residuals: Array  # the latest of each row of the draw
    is_seen: Array


@inlined
def _to_probabilities(scores: Array) -> None:
    if len(scores) == 1:
        scores[0] = logistic(scores[0])
        return
    highest, total = -np.inf, 0.0
    for k in range(len(scores)):
        highest = max(highest, scores[k])
    for k in range(len(scores)):
        scores[k] = exp_of_negative(scores[k] - highest)
        total += scores[k]
    for k in range(len(scores)):
        scores[k] /= total


@vectorised
def minimise(
    table: Array,
    labels: Array,
    weights: Array,
    places: Array,
    memory: Memory,
    n_predictors: int,
    step: float,
    l1: float,
    l2: float,
    is_saga: bool,
    seed: int,
    tol: float,
    max_iter: int,
) -> int:
    """Advance ``memory`` to where the estimator stops, and return the epochs; -1 if it does not.

    ``places`` are the rows of the draw in ``table``, ``labels`` and ``weights``.
    """
    coefs, sums, residuals, is_seen = memory
    n_scores, width = coefs.shape
    earlier, risks = np.empty((n_scores, width)), np.empty(n_scores)
    decays, thresholds = np.empty(width), np.empty(width)
    for j in range(width):
        decays[j] = 1 - step * l2 * (j < n_predictors)
        thresholds[j] = step * l1 * (j < n_predictors)
        for k in range(n_scores):
            earlier[k, j] = 0.0
    state, n_seen = seed, 0
    for was_seen in is_seen:
        n_seen += was_seen
    for epoch in range(1, max_iter):
        for _ in range(len(places)):
            state = next_state(state)
            i = below(state, len(places))
            row = np.uint64(places[i])
            n_seen += not is_seen[i]
            is_seen[i] = True
            for k in range(n_scores):
                score = 0.0
                for j in range(width):
                    score += coefs[k, j] * table[row, j]
                risks[k] = score
            _to_probabilities(risks)
            on_mean = step / n_seen
            on_own = (step - on_mean) * is_saga
            for k in range(n_scores):
                residual = weights[row] * (risks[k] - (labels[row] == k + (n_scores == 1)))
                change, residuals[i, k] = residual - residuals[i, k], residual
                for j in range(width):
                    own = change * table[row, j]
                    sums[k, j] = total = sums[k, j] + own
                    value = decays[j] * coefs[k, j] - on_own * own - on_mean * total
                    coefs[k, j] = value - min(max(value, -thresholds[j]), thresholds[j])
        moved = biggest = 0.0
        for k in range(n_scores):
            for j in range(n_predictors):
                moved = max(moved, abs(coefs[k, j] - earlier[k, j]))
                biggest, earlier[k, j] = max(biggest, abs(coefs[k, j])), coefs[k, j]
        if moved <= tol * biggest:
            return epoch
    return -1
