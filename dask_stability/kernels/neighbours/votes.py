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
MOST_WEIGHT_ERROR = 1e-4
_NEAR_TIE = 1e-10  # relative; far above the rounding of a long sum, in whatever order


class Voters(NamedTuple):
    """A draw's rows and outcomes, and how neighbours are weighted."""

    counts: Array
    outcomes: Array  # per training row: a number, or a class's position as a float
    n_classes: int  # 0 for numbers
    k: int
    by_distance: bool
    is_squared: bool


@inlined
def _last_place(voters: Voters, rows: Array, i: int) -> int:
    """Where in a point's list the k-th neighbour is; or the list's length."""
    n_seen = 0
    for place in range(rows.shape[1]):
        n_seen += voters.counts[rows[i, place]]
        if n_seen >= voters.k:
            return place
    return int(rows.shape[1])


@inlined
def _judge_ties(
    voters: Voters, rows: Array, distances: Array, i: int, last: int, margin: float
) -> int:
    """A point's state. A tie matters if it leaves out rows, and they have several outcomes."""
    low, high = distances[i, last] - margin, distances[i, last] + margin
    outcome, n_seen, n_distinct, is_mixed = voters.outcomes[rows[i, last]], 0, 0, False
    for place in range(rows.shape[1]):
        if distances[i, place] > high:
            return SETTLED
        count = voters.counts[rows[i, place]]
        n_seen += count
        n_distinct += count > 0
        if distances[i, place] >= low and count:
            is_mixed |= voters.outcomes[rows[i, place]] != outcome
        if (is_mixed and n_seen > voters.k) or n_distinct > voters.k + MOST_TIED:
            return DOUBTFUL
    return SHORT


@inlined
def _weight_error(nearest: float, distance: float, error: float) -> float:
    """How far a row's relative weight may be out, if squared distances may be by ``error``."""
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
    voters: Voters, rows: Array, distances: Array, lists: Array, errors: Array
) -> tuple[Array, Array]:
    """Return the predictions and the state of the points that have these ``lists`` of a listing.

    scikit-learn's own distances from a point may be out by its entry in ``errors``.
    """
    predictions = np.empty((len(lists), max(voters.n_classes, 1)))
    states = np.empty(len(lists), np.int8)
    for point in range(len(lists)):
        i, error = lists[point], errors[point]
        last = _last_place(voters, rows, i)
        if last == rows.shape[1]:
            states[point] = SHORT
            continue
        first = 0
        while not voters.counts[rows[i, first]]:
            first += 1
        nearest, farthest = distances[i, first], distances[i, last]
        is_on_a_row = voters.by_distance and nearest == 0
        last_has_no_weight = (
            is_on_a_row and _weight_error(0.0, farthest, error) <= MOST_WEIGHT_ERROR
        )
        if last_has_no_weight:
            states[point] = SETTLED
        else:
            margin = _NEAR_TIE * farthest + 2 * error
            states[point] = _judge_ties(voters, rows, distances, i, last, margin)
        if states[point] != SETTLED:
            continue

        for position in range(predictions.shape[1]):
            predictions[point, position] = 0.0
        n_left, total, doubt = voters.k, 0.0, 0.0
        for place in range(first, last + 1):
            row = rows[i, place]
            n_taken, outcome = min(n_left, voters.counts[row]), voters.outcomes[row]
            n_left -= n_taken
            weight = float(n_taken)
            if voters.by_distance and n_taken:
                # It is relative to the nearest row's. If that is at zero, only its ties count.
                ratio = 1.0 if distances[i, place] == nearest else nearest / distances[i, place]
                weight *= np.sqrt(ratio) if voters.is_squared else ratio
                may_be_another = last_has_no_weight and distances[i, place] == farthest
                if error and (may_be_another or outcome != voters.outcomes[rows[i, first]]):
                    doubt += n_taken * _weight_error(nearest, distances[i, place], error)
            total += weight
            if voters.n_classes:
                predictions[point, int(outcome)] += weight
            else:
                predictions[point, 0] += weight * outcome
        for position in range(predictions.shape[1]):
            predictions[point, position] /= total

        is_doubtful = doubt > MOST_WEIGHT_ERROR * total
        if voters.by_distance and voters.n_classes and not is_on_a_row:
            is_doubtful |= _is_close_vote(predictions, point, _NEAR_TIE + 2 * doubt)
        if is_doubtful:
            states[point] = DOUBTFUL
    return predictions, states
