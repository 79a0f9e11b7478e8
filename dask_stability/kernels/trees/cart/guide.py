"""Whether a fitted tree is one that the kernel might have grown, but for rounding.

The kernel takes the fitted tree's cuts, and records at each node what it would have done itself.
Thresholds, leaf values and the way of unseen gaps are still its own, and show in its predictions.
"""

from typing import Any

import numpy as np

from dask_stability.kernels.trees.cart import layout
from dask_stability.kernels.trees.cart.layout import LEAF, PURE, SQUARED_ERROR, Nodes, Problem, Work
from dask_stability.study.plan import Array

_EXACT_SUMS = 2.0**53


def guided_by(nodes: Nodes, tree: Any, columns: Array) -> Nodes:
    """``tree`` is a fitted estimator's ``tree_``, and was given these columns of the table."""
    guide = np.empty((tree.node_count, layout.N_GUIDING))
    is_leaf = tree.children_left < 0
    guide[:, layout.THEIR_COLUMN] = np.where(is_leaf, LEAF, columns.take(tree.feature, mode="clip"))
    guide[:, layout.THEIR_THRESHOLD] = tree.threshold
    guide[:, layout.THEIR_GAPS_LEFT] = tree.missing_go_to_left
    guide[:, layout.THEIR_IMPURITY] = tree.impurity
    guide[:, layout.THEIR_RIGHT] = tree.children_right
    record = np.empty((tree.node_count, layout.N_RECORDED))
    return nodes._replace(guide=guide, n_guiding=tree.node_count, record=record)


def is_within_rounding(problem: Problem, work: Work, nodes: Nodes, n_nodes: int) -> bool:
    """Judge a tree that has just been grown with a guide."""
    column = nodes.column[:n_nodes]
    if not np.array_equal(column, nodes.guide[:, layout.THEIR_COLUMN]):
        return False
    samples, weight, impurity, own_merit, own_column = nodes.record.T
    splits = np.flatnonzero(column != LEAF)
    left, right = splits + 1, nodes.guide[splits, layout.THEIR_RIGHT].astype(int)
    if problem.criterion == SQUARED_ERROR:
        merit = weight * np.square(nodes.value[:n_nodes])  # of leaving the node whole
        size = merit + weight * np.abs(impurity)
    else:
        merit, size = -weight * impurity, weight * np.log2(problem.width)
    # A sum of n terms may be off by n roundings, and a merit or an impurity is a few such sums.
    rounding = 8 * PURE * (samples + 8) * size
    inherited = rounding.copy()  # scikit-learn gets a child's impurity from its parent's sums
    inherited[left] += rounding[splits]
    inherited[right] += rounding[splits]

    is_as_pure = (impurity > PURE) == (nodes.guide[:, layout.THEIR_IMPURITY] > PURE)
    is_nearly_pure = np.abs(impurity - PURE) * weight <= inherited
    gains_nothing = (own_merit - merit <= inherited)[column == LEAF]
    is_best = np.abs(merit[left] + merit[right] - own_merit[splits]) <= rounding[splits]
    if _is_exact(work, float(size[0])):  # only the order of the columns decides a tie
        is_best &= own_column[splits] == column[splits]
    is_large_enough = samples[1:] >= problem.min_leaf
    return all(map(np.all, (is_as_pure | is_nearly_pure, gains_nothing, is_best, is_large_enough)))


def _is_exact(work: Work, size: float) -> bool:
    """Whether the sums are of whole numbers, and so the same in any order."""
    in_bag = work.weight > 0
    terms = np.concatenate([work.weight[in_bag], work.outcome[in_bag]])
    return size < _EXACT_SUMS and bool((terms == terms.round()).all())
