"""The compiled passes behind the instability figures: per point, and per refit within groups."""

import numpy as np

from dask_stability.jit import compiled, vectorised
from dask_stability.plan import Array

_STRIP = 512  # points taken together, so that the second pass finds them in the cache


@vectorised
def numeric_spread(values: Array, original: Array, edges: Array) -> tuple[Array, Array]:
    """Sum absolute deviations from ``original``, and squared ones from the mean over refits.

    Returns both by column, and both by refit for each run of columns between ``edges``.
    """
    n_refits = len(values)
    by_column = np.zeros((2, len(original)))
    by_refit = np.zeros((2, len(edges) - 1, n_refits))
    for group in range(len(edges) - 1):
        for start in range(edges[group], edges[group + 1], _STRIP):
            stop = min(start + _STRIP, edges[group + 1])
            base, first = original[start:stop], values[0, start:stop]
            deviations, squares = by_column[0, start:stop], by_column[1, start:stop]
            centre = np.zeros(stop - start)
            for refit in range(n_refits):
                row, total = values[refit, start:stop], 0.0
                for i in range(len(row)):
                    deviation = abs(row[i] - base[i])
                    deviations[i] += deviation
                    total += deviation
                    centre[i] += row[i] - first[i]  # exactly 0 where the refits all agree
                by_refit[0, group, refit] += total
            centre = first + centre / n_refits
            for refit in range(n_refits):
                row, total = values[refit, start:stop], 0.0
                for i in range(len(row)):
                    square = (row[i] - centre[i]) ** 2
                    squares[i] += square
                    total += square
                by_refit[1, group, refit] += total
    return by_column, by_refit


@compiled
def label_spread(
    codes: Array, original: Array, edges: Array, n_classes: int
) -> tuple[Array, Array]:
    """Count votes: against the original, for the commonest class, and agreeing ordered pairs.

    Returns those by point; and by refit, for each run of points between ``edges``, the
    disagreements with the original and with the other refits.
    """
    n_refits = len(codes)
    by_point = np.zeros((3, len(original)))
    by_refit = np.zeros((2, len(edges) - 1, n_refits))
    for group in range(len(edges) - 1):
        for start in range(edges[group], edges[group + 1], _STRIP):
            stop = min(start + _STRIP, edges[group + 1])
            votes = np.zeros((stop - start, n_classes), np.int64)
            for refit in range(n_refits):
                for i in range(start, stop):
                    votes[i - start, codes[refit, i]] += 1
            for i in range(start, stop):
                by_point[0, i] = n_refits - votes[i - start, original[i]]
                for count in votes[i - start]:
                    by_point[1, i] = max(by_point[1, i], count)
                    by_point[2, i] += count * (count - 1)
            for refit in range(n_refits):
                changed = opposed = 0
                for i in range(start, stop):
                    changed += codes[refit, i] != original[i]
                    opposed += n_refits - votes[i - start, codes[refit, i]]
                by_refit[0, group, refit] += changed
                by_refit[1, group, refit] += opposed
    return by_point, by_refit
