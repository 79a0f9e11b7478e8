"""liblinear's method for an L1 penalty (Yuan, Ho and Lin, 2012), with its seeded shuffles.

It minimises ``|w|_1 + C * loss``, intercept included. Each Newton step is found by coordinate
descent, in random order, on a quadratic model. Coefficients that look set to stay at zero are put
aside, both for a whole step and within the descent.
"""

from typing import NamedTuple

import numpy as np

from dask_stability.jit import inlined, subroutine, vectorised
from dask_stability.kernels.logistic.arithmetic import add, dot, scale
from dask_stability.kernels.logistic.curvature import binomial_curvatures, products
from dask_stability.kernels.logistic.loss import Problem, evaluate
from dask_stability.plan import Array
from dask_stability.resampling import twister

# These are all liblinear's.
_MOST_SWEEPS, _MOST_HALVINGS, _MOST_IDLE_STEPS = 1000, 20, 10
_RIDGE, _LEAST_MOVE, _MOST_MOVE, _DECREASE = 1e-12, 1e-12, 10.0, 0.01
_MOST_SCORE = 700.0  # not far beyond, its exponentials overflow, and it takes another course
#: Cross-products cost as much as one sweep over the rows for each so many columns, and then make
#: sweeps all but free.
_COLUMNS_PER_SWEEP = 12
_FIRST_WORDS, _MORE_WORDS = 2048, 4  # at first, and the factor each time that they run out


class _Stream(NamedTuple):
    """The Mersenne Twister's 32-bit words."""

    seed: Array  # just one
    words: Array
    n_used: int


@inlined
def _violation(coef: float, slope: float) -> float:
    """How far one coefficient is from its optimality condition."""
    return max(abs(slope) - 1, 0.0) if coef == 0 else abs(slope + np.copysign(1.0, coef))


@subroutine
def _shuffle(order: Array, size: int, stream: _Stream) -> _Stream:
    """Shuffle the start of ``order``, by Lemire's bounded integers."""
    seed, words, n_used = stream
    place = 0
    while place < size:
        if n_used == len(words):
            n_words = max(_FIRST_WORDS, _MORE_WORDS * n_used)
            words = twister.integers(seed, int(np.int64(2**32)), n_words)[0]
        choices = size - place
        product, n_used = words[n_used] * choices, n_used + 1
        low, other = product & 0xFFFFFFFF, place + (product >> 32)
        if low >= choices or low >= 2**32 % choices:
            order[place], order[other] = order[other], order[place]
            place += 1
    return _Stream(seed, words, n_used)


@subroutine
def _descend(
    columns: Array,
    curvatures: Array,
    active: Array,
    gradient: Array,
    coef: Array,
    goal: Array,
    enough: float,
    n_copies: int,
    n_direct: int,
    stream: _Stream,
) -> tuple[int, bool, _Stream]:
    """Move ``goal`` from ``coef`` towards the model's minimum, and leave ``active`` shuffled.

    The first ``n_direct`` sweeps work on the rows, and the rest on cross-products. Return the
    sweeps, whether anything moved, and what is left of the stream.
    """
    size, n_rows = len(active), len(curvatures)
    order, chosen = np.empty(size, np.int64), np.empty(size, np.int64)
    diagonal, pulls, shifts = np.empty(size), np.empty(size), np.empty(n_rows)
    gram, n_live, margin, has_moved, n_sweeps = np.empty((0, 0)), size, np.inf, False, 0
    for a in range(size):
        j, total = active[a], 0.0
        for r in range(n_rows if n_direct else 0):
            total += curvatures[r] * columns[j, r] * columns[j, r]
        order[a], chosen[a], diagonal[a] = a, j, total + _RIDGE
    scale(shifts, 0.0, curvatures)  # each row's curvature times the change in its score
    while n_sweeps < _MOST_SWEEPS:
        if n_sweeps == n_direct:
            gram = products(columns, chosen, curvatures)
            for a in range(size):
                diagonal[a], pulls[a] = gram[a, a] + _RIDGE, 0.0
                for b in range(size):
                    pulls[a] += gram[a, b] * (goal[chosen[b]] - coef[chosen[b]])
        is_direct, n_sweeps = n_sweeps < n_direct, n_sweeps + 1
        stream = _shuffle(order, n_live, stream)
        place, worst, violations = 0, 0.0, 0.0
        while place < n_live:
            a = order[place]
            j, pull = chosen[a], 0.0 if is_direct else pulls[a]
            for r in range(n_rows if is_direct else 0):
                pull += columns[j, r] * shifts[r]
            slope = gradient[j] + (goal[j] - coef[j]) * _RIDGE + pull
            if goal[j] == 0 and 1 - abs(slope) > margin:
                n_live -= 1
                order[place], order[n_live] = order[n_live], a
                continue
            place, move = place + 1, -goal[j]
            if slope + 1 < diagonal[a] * goal[j]:
                move = -(slope + 1) / diagonal[a]
            elif slope - 1 > diagonal[a] * goal[j]:
                move = -(slope - 1) / diagonal[a]
            if abs(move) < _LEAST_MOVE:
                continue
            violation, move = _violation(goal[j], slope), min(max(move, -_MOST_MOVE), _MOST_MOVE)
            worst, violations, has_moved = max(worst, violation), violations + violation, True
            goal[j] += move
            for r in range(n_rows if is_direct else 0):
                shifts[r] += move * curvatures[r] * columns[j, r]
            for b in range(len(gram)):
                pulls[b] += move * gram[a, b]
        margin = worst / n_copies
        if violations <= enough:
            if n_live == size:
                break
            n_live, margin = size, np.inf
    for place in range(size):
        active[place] = chosen[order[place]]
    return n_sweeps, has_moved, stream


@inlined
def _growth(start: Array, end: Array) -> float:
    """Of the L1 norm."""
    total = 0.0
    for j in range(len(start)):
        total += abs(end[j]) - abs(start[j])
    return total


@vectorised
def minimise(
    problem: Problem, coef: Array, C: float, tol: float, max_iter: int, n_copies: int, seed: Array
) -> int:
    """Move ``coef`` from zero to where liblinear stops, and return the steps; -1 if in doubt."""
    size, scores = len(coef), problem.scores[0]
    order, goal, gradient = np.empty(size, np.int64), np.empty(size), np.empty(size)
    curvatures, earlier = np.empty(len(scores)), np.empty(len(scores))
    for j in range(size):
        order[j], goal[j] = j, 0.0
    loss = evaluate(problem, None, None, coef, gradient)
    margin, at_first, inner_tol, n_idle, n_sweeps = np.inf, 0.0, 1.0, 0, 0
    stream = _Stream(seed, seed[:0], int(np.int64(0)))  # a literal 0 would compile helpers twice
    for iteration in range(max_iter):
        scale(gradient, C, gradient)
        place, n_active, worst, violations = 0, size, 0.0, 0.0
        while place < n_active:
            j = order[place]
            if coef[j] == 0 and 1 - abs(gradient[j]) > margin:
                n_active -= 1
                order[place], order[n_active] = order[n_active], j
                continue
            violation = _violation(coef[j], gradient[j])
            place, worst, violations = place + 1, max(worst, violation), violations + violation
        if iteration == 0:
            at_first = violations
        margin = worst / n_copies
        if violations <= tol * at_first or n_idle >= _MOST_IDLE_STEPS:
            return iteration
        binomial_curvatures(problem, C, curvatures)
        n_direct = n_active // _COLUMNS_PER_SWEEP
        n_sweeps, has_moved, stream = _descend(
            problem.columns,
            curvatures,
            order[:n_active],
            gradient,
            coef,
            goal,
            inner_tol * at_first,
            n_copies,
            n_direct if n_sweeps <= n_direct else 0,  # steps seldom get easier
            stream,
        )
        n_idle = 0 if has_moved else n_idle + 1
        inner_tol *= 0.25 if n_sweeps == 1 else 1.0
        if not has_moved:
            scale(gradient, 1 / C, gradient)
            continue
        promise = dot(gradient, goal) - dot(gradient, coef) + _growth(coef, goal)
        scale(earlier, 1.0, scores)
        for _ in range(_MOST_HALVINGS):
            reached, n_extreme = evaluate(problem, None, None, goal, gradient), 0
            for r in range(len(scores)):
                n_extreme += max(scores[r], abs(scores[r] - earlier[r])) > _MOST_SCORE
            if n_extreme:
                return -1
            if _growth(coef, goal) + C * (reached - loss) <= _DECREASE * promise:
                break
            add(goal, goal, 1.0, coef)
            scale(goal, 0.5, goal)
            promise /= 2
        else:
            return -1
        loss = reached
        scale(coef, 1.0, goal)
    return -1
