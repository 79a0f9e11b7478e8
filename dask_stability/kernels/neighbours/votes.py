"""Predictions from listed neighbours, wherever neither a tie nor rounding could change them."""

from typing import NamedTuple

import numpy as np

from dask_stability.jit import compiled, inlined
from dask_stability.study.plan import Array

#: What may become of a point: it has its prediction; its list is too short to tell; or only
#: scikit-learn can say. A longer list never changes the first or the last.
SETTLED, SHORT, DOUBTFUL = range(3)
#: A point is doubtful if this many rows beyond k reach its last place, whatever their outcomes.
MOST_TIED = 32
#: The share of a point's weight that scikit-learn's rounding may move, in the very worst case.
MOST_BLUR = 1e-4
_NEAR_TIE = 1e-10  # relative; far above the rounding of a long sum, in whatever order


class Ballot(NamedTuple):
    """Who votes, and how."""

    counts: Array
    outcomes: Array  # per training row: a number, or a class's position as a float
    n_classes: int  # 0 for numbers
    k: int
    by_distance: bool
    is_squared: bool


@inlined
def _last_place(ballot: Ballot, rows: Array, i: int) -> int:
    """Where in a point's list the k-th neighbour is; or the list's length."""
    n_seen = 0
    for place in range(rows.shape[1]):
        n_seen += ballot.counts[rows[i, place]]
        if n_seen >= ballot.k:
            return place
    return int(rows.shape[1])


@inlined
def _judge_ties(
    ballot: Ballot, rows: Array, distances: Array, i: int, last: int, margin: float
) -> int:
    """A tie matters if some of its rows are left out, and they do not all have one outcome."""
    low, high = distances[i, last] - margin, distances[i, last] + margin
    outcome, n_seen, n_distinct, is_mixed = ballot.outcomes[rows[i, last]], 0, 0, False
    for place in range(rows.shape[1]):
        if distances[i, place] > high:
            return SETTLED
        count = ballot.counts[rows[i, place]]
        n_seen += count
        n_distinct += count > 0
        if distances[i, place] >= low and count:
            is_mixed |= ballot.outcomes[rows[i, place]] != outcome
        if (is_mixed and n_seen > ballot.k) or n_distinct > ballot.k + MOST_TIED:
            return DOUBTFUL
    return SHORT


@inlined
def _weight(ballot: Ballot, nearest: float, distance: float) -> float:
    """As a share of the nearest's. If that is at zero, so is every row that has any weight."""
    ratio = 1.0 if distance == nearest else nearest / distance
    return np.sqrt(ratio) if ballot.is_squared else ratio


@inlined
def _blur(nearest: float, distance: float, error: float) -> float:
    """How uncertain that weight is, if both squared distances may be out by ``error``."""
    if distance <= error:
        return np.inf
    most = np.sqrt((nearest + error) / (distance - error))
    return float(most - np.sqrt(max(nearest - error, 0.0) / (distance + error)))


@inlined
def _is_close_vote(shares: Array, i: int, margin: float) -> bool:
    first = second = -1.0
    for position in range(shares.shape[1]):
        second = max(second, min(first, shares[i, position]))
        first = max(first, shares[i, position])
    return first - second <= margin


@compiled
def vote(
    ballot: Ballot, rows: Array, distances: Array, lists: Array, errors: Array
) -> tuple[Array, Array]:
    """Return the predictions and the state of the points that have these ``lists`` of a listing.

    scikit-learn's own distances from a point may be out by its entry in ``errors``.
    """
    predictions = np.empty((len(lists), max(ballot.n_classes, 1)))
    states = np.empty(len(lists), np.int8)
    for point in range(len(lists)):
        i, error = lists[point], errors[point]
        last = _last_place(ballot, rows, i)
        if last == rows.shape[1]:
            states[point] = SHORT
            continue
        first = 0
        while not ballot.counts[rows[i, first]]:
            first += 1
        nearest, farthest = distances[i, first], distances[i, last]
        is_on_a_row = ballot.by_distance and nearest == 0
        last_has_no_weight = is_on_a_row and _blur(0.0, farthest, error) <= MOST_BLUR
        if last_has_no_weight:
            states[point] = SETTLED
        else:
            margin = _NEAR_TIE * farthest + 2 * error
            states[point] = _judge_ties(ballot, rows, distances, i, last, margin)
        if states[point] != SETTLED:
            continue

        for position in range(predictions.shape[1]):
            predictions[point, position] = 0.0
        n_left, total, blurs = ballot.k, 0.0, 0.0
        for place in range(first, last + 1):
            row = rows[i, place]
            n_taken, outcome = min(n_left, ballot.counts[row]), ballot.outcomes[row]
            n_left -= n_taken
            weight = float(n_taken)
            if ballot.by_distance and n_taken:
                weight *= _weight(ballot, nearest, distances[i, place])
                may_be_another = last_has_no_weight and distances[i, place] == farthest
                if error and (may_be_another or outcome != ballot.outcomes[rows[i, first]]):
                    blurs += n_taken * _blur(nearest, distances[i, place], error)
            total += weight
            if ballot.n_classes:
                predictions[point, int(outcome)] += weight
            else:
                predictions[point, 0] += weight * outcome
        for position in range(predictions.shape[1]):
            predictions[point, position] /= total

        is_doubtful = blurs > MOST_BLUR * total
        if ballot.by_distance and ballot.n_classes and not is_on_a_row:
            is_doubtful |= _is_close_vote(predictions, point, _NEAR_TIE + 2 * blurs)
        if is_doubtful:
            states[point] = DOUBTFUL
    return predictions, states
