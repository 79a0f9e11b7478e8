"""Lay out a tree's parameters and a table for the compiled loops, and check what those grow.

To retrace a fitted tree, the loops take its cuts as a guide, and record at each node what they
would have done themselves. Thresholds, leaf values and the side for unseen missing values are still
their own, and show in the predictions.
"""

from functools import lru_cache
from math import ceil, log2, sqrt
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from dask_stability.attributes import Tree
from dask_stability.errors import Unsupported
from dask_stability.jit import aligned
from dask_stability.jit.lanes import WIDTH
from dask_stability.kernels.features import Features
from dask_stability.kernels.trees import growth, layout
from dask_stability.kernels.trees.layout import (
    LEAF,
    PURE,
    SQUARED_ERROR,
    Nodes,
    Ranked,
    TreeProblem,
    TreeWork,
)
from dask_stability.kernels.trees.loops import MemberBags, add_members
from dask_stability.study.plan import Array
from dask_stability.study.sample import Sample

#: The ratio of one weight to another beyond which rounding shapes the splits.
_WIDEST_WEIGHTS = 1e10
_EXACT_SUMS = 2.0**53  # whole numbers below this add up without rounding
_NO_NUMBERS, _NO_POSITIONS, _NO_TABLE = np.empty(0), np.empty(0, np.int64), np.empty((0, 0))
_NONE_DRAWN = np.empty((0, 0), np.int64)


def require_fair(weights: Array) -> None:
    """Raise `Unsupported` unless some weights are positive, and rounding loses none of those."""
    largest = weights.max()
    is_negligible = (weights != 0) & (weights * _WIDEST_WEIGHTS < largest)
    if not 0 < largest < np.inf or is_negligible.any():
        raise Unsupported("the weights are all zero, or some are lost in rounding beside others")


class Bags(NamedTuple):
    """The rows and columns of some trees. If none are ``drawn``, see `Grower.set_rows`."""

    seeds: Array  # of the trees' own random streams
    columns: Array  # [member, column]
    given: Array = _NO_POSITIONS  # the rows that the ensemble is given
    drawn: Array = _NONE_DRAWN  # [member, draw]: positions in those
    class_weight: Array = _NO_TABLE  # [member, class]: a factor of the drawn rows' weights


class Grower:
    """Room to grow trees of one kind on one table, in one thread."""

    def __init__(self, model: Any, criterion: int, features: Features, sample: Sample) -> None:
        """``model`` has the parameters of `tree.TREE_SIZE`."""
        self.model, self.criterion = model, criterion
        self.table = features.shared("tree ranks", lambda: Ranked(features))
        self.n_rows, n_all = features.n_rows, self.table.ranks.shape[1]
        self.points = np.arange(n_all)[features.points]
        self.names, self.every_column = features.names, np.arange(features.n_columns)
        self.n_outputs = 1
        if criterion != layout.SQUARED_ERROR:
            assert sample.classes is not None
            self.n_outputs = len(sample.classes)
        self.width = max(2, self.n_outputs)
        self.max_depth = min(int(model.max_depth or self.n_rows), self.n_rows)
        # Up to half of a node's bins may be empty. The odd lane keeps channels off one cache set.
        self.stride = (2 * self.n_rows // (2 * WIDTH) + 2) * 2 * WIDTH + WIDTH
        self.work = self._new_work(n_all)
        most_nodes = 2 * min(self.n_rows, 2 ** min(self.max_depth, 31))
        self.nodes = Nodes(
            column=np.empty(most_nodes, np.int32),
            threshold=np.empty(most_nodes),
            value=np.empty(most_nodes * self.n_outputs),
            loss=np.empty(most_nodes),
            end=np.empty(most_nodes, np.int32),
            record=_NO_TABLE,
            guide=_NO_TABLE,
            n_guiding=0,
        )
        outcomes = self.work.outcome if criterion == layout.SQUARED_ERROR else self.work.label
        outcomes[: self.n_rows] = sample.target

    def _new_work(self, n_all: int) -> TreeWork:
        n_channels = self.width + 2  # the samples, and a spare one to make a pair
        weight, samples, outcome = np.zeros((3, n_all + WIDTH))
        most_rows = max(n_all, len(self.points)) + 2 * WIDTH  # points may repeat
        label, leaf, rows, others, spare = np.zeros((5, most_rows), np.int32)
        integers = aligned((5, self.stride), np.int32)
        node_rows, node_ranks, node_bins, node_channels, cut_ranks = integers
        sums = aligned((2 * n_channels + 1, self.stride))
        sums[self.width : n_channels] = 0
        marks, before = np.empty((2, self.table.most_levels // 64 + 2 * WIDTH), np.int64)
        order, earlier_order = np.empty((2, len(self.every_column) + WIDTH), np.int32)
        return TreeWork(
            weight=weight,
            samples=samples,
            outcome=outcome,
            label=label,
            leaf=leaf,
            rows=rows,
            others=others,
            spare=spare,
            node_rows=node_rows,
            node_ranks=node_ranks,
            node_bins=node_bins,
            node_weight=sums[-1],
            node_channels=node_channels,
            node_sums=sums[:n_channels],
            total=np.empty(n_channels),
            cut_ranks=cut_ranks,
            left=sums[n_channels:-1],
            known_terms=np.empty((self.width, 2)),
            marks=marks,
            before=before,
            order=order,
            earlier_order=earlier_order,
            pending=np.empty((self.max_depth + 2, growth.N_PENDING), np.int64),
        )

    def problem(
        self, *, n_given: int, n_columns: int, whole_weight: int | None, weighs_samples: bool
    ) -> TreeProblem:
        """The settings of a tree whose ``fit`` is given data of this shape.

        ``whole_weight`` is the sum of the weights, if they are whole numbers. Unless the fit
        ``weighs_samples``, each row's weight is its number of samples.
        """
        model, table = self.model, self.table
        min_leaf = _rows(model.min_samples_leaf, n_given)
        searched = model.max_features or n_columns  # a count, a share, or a function's name
        if isinstance(searched, str):
            searched = {"sqrt": sqrt, "log2": log2}[searched](n_columns)
        elif not isinstance(searched, Integral):
            searched = searched * n_columns
        is_tabulated = self.criterion == layout.ENTROPY and whole_weight is not None
        return TreeProblem(
            ranks=table.ranks,
            levels=table.levels,
            starts=table.starts,
            close_spans=table.close_spans,
            has_missing=table.has_missing,
            n_all=table.ranks.shape[1],
            n_rows=self.n_rows,
            n_columns=n_columns,
            criterion=self.criterion,
            width=self.width,
            n_channels=self.width + int(min_leaf > 1 and weighs_samples),
            stride=self.stride,
            max_depth=self.max_depth,
            min_split=max(_rows(model.min_samples_split, n_given), 2 * min_leaf),
            min_leaf=min_leaf,
            max_features=max(1, int(searched)),
            x_log_x=_x_log_x(int(whole_weight or 0).bit_length()) if is_tabulated else _NO_NUMBERS,
            is_tabulated=is_tabulated,
        )

    def set_rows(self, *, weight: Array, samples: Array) -> None:
        """Give the training rows their weights, for trees that draw none."""
        self.work.weight[: self.n_rows], self.work.samples[: self.n_rows] = weight, samples

    def zeros(self) -> Array:
        return np.zeros((len(self.points), self.n_outputs))

    def add(
        self,
        problem: TreeProblem,
        bags: Bags,
        out: Array,
        fitted: Any = None,
        *,
        importances: Array | None = None,
    ) -> int:
        """Grow a tree on each bag, and add their predictions at the points to ``out``.

        With one bag, ``fitted`` may be scikit-learn's tree on it, which is then retraced.
        Each tree's ``importances``, which sum to 1, are added to any that are given.
        Return the number of nodes of the last tree, which stays in ``nodes``.
        """
        members = MemberBags(
            n_trees=len(bags.seeds),
            seeds=bags.seeds,
            columns=bags.columns,
            given=bags.given,
            n_given=len(bags.given),
            drawn=bags.drawn,
            n_drawn=bags.drawn.shape[1],
            times_drawn=np.zeros(len(bags.given), np.int32),
            class_weight=bags.class_weight,
            weighs_classes=len(bags.class_weight) > 0,
            points=self.points,
            n_points=len(self.points),
            out=out,
            importances=_NO_NUMBERS if importances is None else importances,
            keeps_importances=importances is not None,
        )
        nodes = self.following(fitted, bags.columns[0])
        n_nodes = add_members(problem, self.work, nodes, members)
        self.check(problem, nodes, n_nodes)
        return n_nodes

    def last_tree(self, n_nodes: int) -> Tree:
        """The tree that ``add`` grew last. It must have been asked for importances."""
        nodes, left = self.nodes, np.arange(1, n_nodes + 1)
        return Tree(
            column=nodes.column[:n_nodes].copy(),
            threshold=nodes.threshold[:n_nodes].copy(),
            left=left,
            right=nodes.end[:n_nodes].take(left, mode="clip"),
            leaves=self.work.leaf[self.points],
        )

    def following(self, fitted: Any, columns: Array) -> Nodes:
        """Room for a tree, guided by ``fitted`` if there is one, which was given these columns."""
        if fitted is None:
            return self.nodes
        tree = fitted.tree_
        guide = np.empty((tree.node_count, layout.N_GUIDING))
        of_splits = columns.take(tree.feature, mode="clip")
        guide[:, layout.THEIR_COLUMN] = np.where(tree.children_left < 0, LEAF, of_splits)
        guide[:, layout.THEIR_THRESHOLD] = tree.threshold
        guide[:, layout.THEIR_MISSING_LEFT] = tree.missing_go_to_left
        guide[:, layout.THEIR_IMPURITY] = tree.impurity
        guide[:, layout.THEIR_RIGHT] = tree.children_right
        record = np.empty((tree.node_count, layout.N_RECORDED))
        return self.nodes._replace(guide=guide, n_guiding=tree.node_count, record=record)

    def check(self, problem: TreeProblem, nodes: Nodes, n_nodes: int) -> None:
        """Raise `Unsupported` if the last tree followed a guide where it should not have."""
        if nodes.n_guiding and not is_within_rounding(problem, self.work, nodes, n_nodes):
            raise Unsupported("a fitted tree differs from its kernel's by more than rounding")


@lru_cache(maxsize=2)
def _x_log_x(n_bits: int) -> Array:
    counts = np.arange(2**n_bits)
    return np.asarray(counts * np.log2(np.maximum(counts, 1)))


def _rows(count_or_share: float, n_given: int) -> int:
    is_count = isinstance(count_or_share, Integral)
    return int(count_or_share) if is_count else ceil(count_or_share * n_given)


def is_within_rounding(problem: TreeProblem, work: TreeWork, nodes: Nodes, n_nodes: int) -> bool:
    """Whether the kernel might have grown its last tree's guide by itself, but for rounding."""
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
    terms = np.concatenate([work.weight[work.weight > 0], work.outcome[work.weight > 0]])
    if size[0] < _EXACT_SUMS and (terms == terms.round()).all():
        # Sums of whole numbers are the same in any order, so only the columns' order decides a tie.
        is_best &= own_column[splits] == column[splits]
    is_large_enough = samples[1:] >= problem.min_leaf
    return all(map(np.all, (is_as_pure | is_nearly_pure, gains_nothing, is_best, is_large_enough)))
