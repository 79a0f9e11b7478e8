"""The compiled passes over refits. Each leaves out a prediction that is NaN, or a code of -1.

A refit's *influence* on a figure is how far the figure would fall without it. For each subgroup and
refit, `numeric_spread` and `label_spread` give three sums over points: its influence on MAPE, its
influence on pairwise instability, and the points at which it counts. A subgroup is a run of
adjacent points, between two ``edges``.
"""

import numpy as np

from dask_stability.jit import compiled, inlined, vectorised
from dask_stability.study.plan import Array

_STRIP = 512  # points taken together, so that the second pass finds them in the cache
_N_CELLS = 4096  # a power of two, so that a risk's cell is found without rounding


@inlined
def _stretch(count: float, is_centre: bool) -> float:
    """The factor that makes up for refits lying closer to their own centre than to the true one."""
    return float(np.sqrt(count / (count - 1))) if is_centre else 1.0


@vectorised
def numeric_spread(
    values: Array, reference: Array, is_centre: bool, edges: Array
) -> tuple[Array, Array]:
    """Return each column's variance and MAPE, and the sums by refit for each run of columns."""
    n_refits = len(values)
    by_column = np.full((2, len(reference)), np.nan)
    by_refit = np.zeros((3, len(edges) - 1, n_refits))
    for group in range(len(edges) - 1):
        for start in range(edges[group], edges[group + 1], _STRIP):
            stop = min(start + _STRIP, edges[group + 1])
            base, width = reference[start:stop], stop - start
            # Sums are taken about one refit's value, so they are exactly 0 where all agree.
            first = np.full(width, np.nan)
            count, mean, squares = np.zeros(width), np.zeros(width), np.zeros(width)
            distance, lean = np.zeros(width), np.zeros(width)
            for refit in range(n_refits):
                row = values[refit, start:stop]
                for i in range(width):
                    first[i] = first[i] if first[i] == first[i] else row[i]
                    gap = row[i] - base[i]
                    shifted = row[i] - first[i] if gap == gap else 0.0
                    count[i] += 1.0 if gap == gap else 0.0
                    distance[i] += abs(gap) if gap == gap else 0.0
                    mean[i] += shifted
                    squares[i] += shifted * shifted
                if is_centre:  # a refit also moves the centre, and with it every distance
                    for i in range(width):
                        lean[i] += (row[i] < base[i]) - (row[i] > base[i])
            per_distance, per_square = np.zeros(width), np.zeros(width)
            for i in range(width):
                k = count[i]
                if k < 2:
                    mean[i] = np.nan
                    continue
                squares[i] = max(squares[i] - mean[i] * mean[i] / k, 0.0) / k
                mean[i] = first[i] + mean[i] / k
                distance[i] /= k
                lean[i] /= k
                by_column[0, start + i] = squares[i] * k / (k - 1)
                by_column[1, start + i] = distance[i] * _stretch(k, is_centre)
                per_distance[i] = _stretch(k, is_centre) / (k - 1)
                per_square[i] = 2 * k / ((k - 1) * (k - 2)) if k > 2 else 0.0
            for refit in range(n_refits):
                row, on_mape, on_pairwise, n_points = values[refit, start:stop], 0.0, 0.0, 0.0
                for i in range(width):
                    gap, off = row[i] - base[i], row[i] - mean[i]
                    further = (abs(gap) - distance[i] + lean[i] * gap) * per_distance[i]
                    wider = (off * off - squares[i]) * per_square[i]
                    on_mape += further if off == off else 0.0
                    on_pairwise += wider if off == off else 0.0
                    n_points += 1.0 if off == off else 0.0
                by_refit[0, group, refit] += on_mape
                by_refit[1, group, refit] += on_pairwise
                by_refit[2, group, refit] += n_points
    return by_column, by_refit


@compiled
def label_spread(
    codes: Array, reference: Array, is_centre: bool, edges: Array, n_classes: int
) -> tuple[Array, Array]:
    """Return the sums by refit, after three shares at each point.

    They are the refits outside the commonest class, the pairs that disagree, and the refits that
    differ from ``reference``.
    """
    n_refits = len(codes)
    by_point = np.full((3, len(reference)), np.nan)
    by_refit = np.zeros((3, len(edges) - 1, n_refits))
    for group in range(len(edges) - 1):
        for start in range(edges[group], edges[group + 1], _STRIP):
            stop = min(start + _STRIP, edges[group + 1])
            votes, count = np.zeros((stop - start, n_classes)), np.zeros(stop - start)
            for refit in range(n_refits):
                for i in range(start, stop):
                    if codes[refit, i] >= 0 and reference[i] >= 0:
                        votes[i - start, codes[refit, i]] += 1
                        count[i - start] += 1
            for i in range(start, stop):
                k, most, pairs = count[i - start], 0.0, 0.0
                if k >= 2:
                    for n in votes[i - start]:
                        most, pairs = max(most, n), pairs + n * (n - 1)
                    by_point[0, i], by_point[1, i] = 1 - most / k, 1 - pairs / (k * (k - 1))
                    by_point[2, i] = (k - votes[i - start, reference[i]]) / k
                    by_point[2, i] *= _stretch(k, is_centre)
            for refit in range(n_refits):
                for i in range(start, stop):
                    code, k = codes[refit, i], count[i - start]
                    if code < 0 or k < 2:
                        continue
                    changed = (code != reference[i]) * _stretch(k, is_centre)
                    opposed = (k - votes[i - start, code]) / (k - 1)
                    by_refit[0, group, refit] += (changed - by_point[2, i]) / (k - 1)
                    if k > 2:
                        by_refit[1, group, refit] += 2 * (opposed - by_point[1, i]) / (k - 2)
                    by_refit[2, group, refit] += 1
    return by_point, by_refit


@compiled
def weight_by_risk(risks: Array, y: Array, weights: Array, cuts: Array) -> Array:
    """Total the weights by model, by outcome (0 or 1) and by how many cuts lie below the risk.

    The cuts rise, and end with infinity.
    """
    totals = np.zeros((len(risks), 2, len(cuts)))
    # A table of the cuts below each cell of a fine grid starts each search near its answer.
    n_below_cell, n_below = np.zeros(_N_CELLS, np.uint64), np.uint64(0)
    for cell in range(1, _N_CELLS):
        while cuts[n_below] < cell / _N_CELLS:
            n_below += np.uint64(1)
        n_below_cell[cell] = n_below
    for model in range(len(risks)):
        for i in range(len(y)):
            risk = risks[model, i]
            if risk == risk:
                n_below = n_below_cell[np.uint64(min(max(risk * _N_CELLS, 0), _N_CELLS - 1))]
                while cuts[n_below] < risk:
                    n_below += np.uint64(1)
                totals[model, np.uint64(y[i]), n_below] += weights[i]
    return totals
