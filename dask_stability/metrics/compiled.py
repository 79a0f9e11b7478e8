"""The compiled parts of scores and calibration fits."""

import numpy as np

from dask_stability.jit import compiled, inlined, vectorised
from dask_stability.jit.arithmetic import exp_of_negative, log1p
from dask_stability.study.plan import Array

_STRIP = 512  # rows taken together, so that every sum over them finds them in the cache


@vectorised
def likelihood(basis: Array, y: Array, weights: Array, coef: Array) -> tuple[float, Array, Array]:
    """The logistic loss, the direction in which it falls, and its Hessian."""
    n_terms = len(coef)
    loss, descent, hessian = 0.0, np.zeros(n_terms), np.zeros((n_terms, n_terms))
    scores, tails = np.empty(_STRIP), np.empty(_STRIP)
    residuals, curvatures = np.empty(_STRIP), np.empty(_STRIP)
    for start in range(0, len(y), _STRIP):
        stop = min(start + _STRIP, len(y))
        outcomes, shares, width = y[start:stop], weights[start:stop], stop - start
        scores[:] = 0.0
        for term in range(n_terms):
            row, factor = basis[term, start:stop], coef[term]
            for i in range(width):
                scores[i] += factor * row[i]
        for i in range(width):
            tails[i] = exp_of_negative(-abs(scores[i]))
        for i in range(width):
            excess = max(scores[i], 0.0) - outcomes[i] * scores[i]
            loss += shares[i] * (excess + log1p(tails[i]))
        for i in range(width):
            tail = tails[i]
            risk = (1.0 if scores[i] > 0 else tail) / (1 + tail)
            residuals[i] = shares[i] * (outcomes[i] - risk)
            curvatures[i] = shares[i] * risk * (1 - risk)
        for term in range(n_terms):
            row, total = basis[term, start:stop], 0.0
            for i in range(width):
                total += row[i] * residuals[i]
            descent[term] += total
            for other in range(term + 1):
                other_row, total = basis[other, start:stop], 0.0
                for i in range(width):
                    total += row[i] * other_row[i] * curvatures[i]
                hessian[term, other] += total
                hessian[other, term] = hessian[term, other]
    return loss, descent, hessian


@compiled
def auc(order: Array, is_new: Array, happened: Array, weights: Array) -> float:
    """The area under the ROC curve; NaN without both classes.

    ``order`` sorts the rows by risk. In that order, ``is_new`` marks each row whose risk is above
    that of the last, and ``happened`` marks the events.
    """
    cases = controls = below = level = above = 0.0
    for rank in range(len(order)):
        weight = weights[order[rank]]
        of_case = weight * happened[rank]
        if is_new[rank]:
            below, level = controls, cases
        # Each pair is met once, at its later row: half for a tie, and all for a case above.
        above += of_case * (below + controls) + (weight - of_case) * (cases - level)
        cases += of_case
        controls += weight - of_case
    return above / (2 * cases * controls)


@compiled
def natural_spline(x: Array, knots: Array) -> Array:
    """The basis of a cubic spline that is straight beyond its outer knots, a function to a row."""
    basis = np.empty((max(len(knots), 2), len(x)))
    for i in range(len(x)):
        basis[0, i], basis[1, i] = 1.0, x[i]
    for term in range(2, len(knots)):
        row, knot, last_inner, last = basis[term], knots[term - 2], knots[-2], knots[-1]
        scale, last_scale = 1 / (last - knot), 1 / (last - last_inner)
        for i in range(len(x)):
            outer = max(x[i] - last, 0.0) ** 3
            bend = (max(x[i] - knot, 0.0) ** 3 - outer) * scale
            row[i] = bend - (max(x[i] - last_inner, 0.0) ** 3 - outer) * last_scale
    return basis


_TIED = 1e-8  # risks this close are tied, as in scikit-survival


@inlined
def _add(tree: Array, place: int, weight: float) -> None:
    """The tree is Fenwick's, counted from its end so that sums run over later places."""
    node = len(tree) - 1 - place
    while node < len(tree):
        tree[node] += weight
        node += node & -node


@inlined
def _weight_after(tree: Array, place: int) -> float:
    node, total = len(tree) - 2 - place, 0.0
    while node > 0:
        total += tree[node]
        node -= node & -node
    return total


@compiled
def concordant_pairs(risk: Array, exits: Array, of_cases: Array, of_others: Array) -> Array:
    """The weight of the pairs of a case and a later exit where the case's risk is higher; then all.

    The rows are in order of risk, and ``exits`` are ranks in time. A pair weighs its case's
    ``of_cases`` times the other row's ``of_others``, and counts half if its risks are tied.
    """
    tree, cases = np.zeros(exits.max() + 2), np.flatnonzero(of_cases > 0)
    halves, n_below, n_tied = 0.0, 0, 0
    # Rows enter the tree by rising risk. A case earns a half for each later exit there, once
    # before the rows that tie with it have entered, and once after.
    for row in range(len(risk) + 1):
        entering = risk[row] if row < len(risk) else np.inf
        while n_below < len(cases) and risk[cases[n_below]] - entering <= _TIED:
            halves += of_cases[cases[n_below]] * _weight_after(tree, exits[cases[n_below]])
            n_below += 1
        while n_tied < len(cases) and entering - risk[cases[n_tied]] > _TIED:
            halves += of_cases[cases[n_tied]] * _weight_after(tree, exits[cases[n_tied]])
            n_tied += 1
        if row < len(risk) and of_others[row] > 0:
            _add(tree, exits[row], of_others[row])
    pairs = 0.0
    for case in cases:
        pairs += of_cases[case] * _weight_after(tree, exits[case])
    return np.array([halves / 2, pairs])
