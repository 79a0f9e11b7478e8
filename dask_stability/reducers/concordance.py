"""Harrell's concordance, in O(n log n)."""

import numpy as np

from dask_stability.jit import compiled, inlined
from dask_stability.plan import Array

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
def harrells_concordance(risk: Array, exits: Array, mass: Array) -> float:
    """Of the pairs in which one row's event came first, the share where it had the higher risk.

    The rows are in order of risk, and ``exits`` is their `scored.exit_order`. A pair weighs the
    product of its rows' masses, and counts half if its risks are tied. NaN if there is no pair.
    """
    tree = np.zeros(exits.max() + 2)
    events = np.flatnonzero((exits % 2 == 0) & (mass > 0))
    halves, n_below, n_tied = 0.0, 0, 0
    # Rows enter the tree by rising risk. An event earns a half for each later exit there, once
    # before the rows that tie with it have entered, and once after.
    for row in range(len(risk) + 1):
        entering = risk[row] if row < len(risk) else np.inf
        while n_below < len(events) and risk[events[n_below]] - entering <= _TIED:
            halves += mass[events[n_below]] * _weight_after(tree, exits[events[n_below]])
            n_below += 1
        while n_tied < len(events) and entering - risk[events[n_tied]] > _TIED:
            halves += mass[events[n_tied]] * _weight_after(tree, exits[events[n_tied]])
            n_tied += 1
        if row < len(risk) and mass[row] > 0:
            _add(tree, exits[row], mass[row])
    pairs = 0.0
    for event in events:
        pairs += mass[event] * _weight_after(tree, exits[event])
    return halves / (2 * pairs)
