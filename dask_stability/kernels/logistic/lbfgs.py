"""L-BFGS on the mean loss, with the steps and stopping rules of SciPy's L-BFGS-B without bounds."""

import numpy as np

from dask_stability.jit import inlined, vectorised
from dask_stability.kernels.logistic import line_search
from dask_stability.kernels.logistic.arithmetic import add, dot, largest, scale
from dask_stability.kernels.logistic.line_search import Point
from dask_stability.kernels.logistic.loss import Problem, SparsePart, evaluate, to_penalised_mean
from dask_stability.study.plan import Array

_EPSILON = float(np.finfo(np.float64).eps)
_MEMORY, _MOST_EVALUATIONS = 10, 15_000  # SciPy's defaults
_LEAST_FALL = 64 * _EPSILON  # what ``LogisticRegression`` asks of SciPy


@inlined
def _descend(
    moves: Array, changes: Array, curvatures: Array, n_pairs: int, gradient: Array, out: Array
) -> None:
    """The direction, by the two-loop recursion. Pair ``i`` is in row ``i % _MEMORY``."""
    scale(out, -1.0, gradient)
    oldest, shares = max(0, n_pairs - _MEMORY), np.empty(_MEMORY)
    for pair in range(n_pairs - 1, oldest - 1, -1):
        i = pair % _MEMORY
        shares[i] = dot(moves[i], out) / curvatures[i]
        add(out, out, -shares[i], changes[i])
    if n_pairs:
        i = (n_pairs - 1) % _MEMORY
        scale(out, curvatures[i] / dot(changes[i], changes[i]), out)
    for pair in range(oldest, n_pairs):
        i = pair % _MEMORY
        add(out, out, shares[i] - dot(changes[i], out) / curvatures[i], moves[i])


@vectorised
def minimise(
    problem: Problem,
    sparse: SparsePart | None,
    work: Array | None,
    coef: Array,
    strength: float,
    tol: float,
    max_iter: int,
) -> int:
    """Move ``coef`` to where SciPy stops, and return the iterations; -1 if it would not succeed."""
    size = len(coef)
    moves, changes = np.empty((_MEMORY, size)), np.empty((_MEMORY, size))
    gradient, earlier, curvatures = np.empty(size), np.empty(size), np.empty(_MEMORY)
    start, direction = np.empty(size), np.empty(size)
    loss = evaluate(problem, sparse, work, coef, gradient)
    loss = to_penalised_mean(problem, strength, coef, loss, gradient)
    # A literal 0 would have the direction compiled a second time.
    n_pairs, n_evaluations, has_stalled = int(np.int64(0)), 1, False
    for iteration in range(max_iter):
        if not np.isfinite(loss) or n_evaluations > _MOST_EVALUATIONS:
            break
        if has_stalled or largest(gradient) <= tol:
            return iteration
        _descend(moves, changes, curvatures, n_pairs, gradient, direction)
        scale(start, 1.0, coef)
        scale(earlier, 1.0, gradient)
        origin = Point(0.0, loss, dot(gradient, direction))
        step = 1.0 if iteration else 1 / np.sqrt(dot(direction, direction))
        search = line_search.begin(origin, step)
        while line_search.is_hopeful(search):
            add(coef, start, search.step, direction)
            loss = evaluate(problem, sparse, work, coef, gradient)
            loss = to_penalised_mean(problem, strength, coef, loss, gradient)
            trial = Point(search.step, loss, dot(gradient, direction))
            n_evaluations += 1
            if line_search.accepts(search, trial):
                break
            search = line_search.after(search, trial)
        else:
            return -1
        has_stalled = origin.value - loss <= _LEAST_FALL * max(origin.value, loss, 1.0)
        if trial.slope - origin.slope > -_EPSILON * origin.slope:
            i = n_pairs % _MEMORY
            scale(moves[i], trial.step, direction)
            add(changes[i], gradient, -1.0, earlier)
            curvatures[i] = (trial.slope - origin.slope) * trial.step
            n_pairs += 1
    return -1
