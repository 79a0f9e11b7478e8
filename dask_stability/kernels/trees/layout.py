"""What the compiled loops are given. Python fills in arrays, and the loops see them as pointers."""

from functools import partial
from typing import NamedTuple

import numpy as np

from dask_stability.errors import Unsupported
from dask_stability.jit import Pointer
from dask_stability.kernels.features import Features
from dask_stability.study.plan import Array

SQUARED_ERROR, GINI, ENTROPY = 0, 1, 2
LEAF = -1
PURE = float(np.finfo(np.float64).eps)  # scikit-learn does not split a node of this impurity
#: The fields of a node's record.
SAMPLES, WEIGHT, IMPURITY, OWN_MERIT, OWN_COLUMN, N_RECORDED = range(6)
#: The fields of a guide's node.
THEIR_COLUMN, THEIR_THRESHOLD, THEIR_MISSING_LEFT, THEIR_IMPURITY, THEIR_RIGHT, N_GUIDING = range(6)


class TreeProblem(NamedTuple):
    """A table, and a tree's settings.

    Rows are totalled in channels: weight and weighted outcome for regression, or the weight of
    each class. One more, after these ``width``, counts samples.
    """

    ranks: Pointer  # these five are those of `Ranked`
    levels: Pointer
    starts: Pointer
    close_spans: Pointer
    has_missing: Pointer
    n_all: int  # rows, the points included
    n_rows: int  # for training
    n_columns: int  # that the tree is given
    criterion: int
    width: int
    n_channels: int  # that a cut needs: the samples only if min_leaf cannot go by weight
    stride: int  # between channels
    max_depth: int
    min_split: int
    min_leaf: int
    max_features: int
    x_log_x: Pointer  # tabulated for entropy, if weights are whole numbers
    is_tabulated: bool


class TreeWork(NamedTuple):
    """One tree's rows, and room to grow it. What follows a node's rows is padded to whole lanes."""

    weight: Pointer  # these five are by row of the table
    samples: Pointer  # what a row counts for in min_split and min_leaf
    outcome: Pointer  # for regression
    label: Pointer  # for classes
    leaf: Pointer
    rows: Pointer  # those in the bag; each node owns a run of them
    others: Pointer  # the rows out of the bag that need a leaf, likewise
    spare: Pointer
    node_rows: Pointer  # these six follow the current node's rows, padded with the first
    node_ranks: Pointer
    node_bins: Pointer
    node_weight: Pointer  # padded with zeros, like the sums
    node_channels: Pointer  # where the channel of each row's class starts
    node_sums: Pointer  # [channel, row]
    total: Pointer  # of each channel
    cut_ranks: Pointer  # the last rank on the left of each cut
    left: Pointer  # [channel, cut]
    known_terms: Pointer  # [class, 2]: a weight on the left, and its terms of the entropy
    marks: Pointer  # a bit for each rank in the node
    before: Pointer  # the bits set before each word of those
    order: Pointer  # of columns: the known constants come first, and those already searched last
    earlier_order: Pointer
    pending: Pointer  # nodes to come


class Nodes(NamedTuple):
    """A tree, depth first, so that a left child follows its parent."""

    column: Pointer  # or LEAF
    threshold: Pointer
    value: Pointer  # [node, output]
    loss: Pointer  # the node's weight times its impurity
    end: Pointer  # the node after its last descendant; set only where importances are kept
    record: Pointer  # [node, field], kept only with a guide
    guide: Pointer  # [node, field]: a fitted tree to follow
    n_guiding: int  # its nodes; 0 for none


SAME_VALUE = np.float32(1e-7)  # scikit-learn never cuts between values as close as this
_LARGEST = float(np.finfo(np.float32).max)


class Ranked:
    """A table as trees see it: each value's place among its column's distinct values.

    Only the columns that no earlier table had are sorted.
    """

    def __init__(self, features: Features) -> None:
        each = (c.shared("tree ranks", partial(_rank, c.values)) for c in features.columns)
        ranks, levels, spans, missing = zip(*each, strict=True)
        self.ranks = np.array(ranks)  # [column, row], the points included
        self.levels = np.concatenate(levels)  # column after column; each one's last, inf, is NaN
        self.starts = np.cumsum([0, *map(len, levels)])  # of each column's levels, and the end
        # By column: the most that the ranks of values too close to cut between may differ.
        self.close_spans = np.array(spans)
        self.has_missing = np.array(missing, np.uint8)
        self.most_levels = max(map(len, levels))


def _rank(values: Array) -> tuple[Array, Array, int, bool]:
    """One column's part of `Ranked`. scikit-learn's trees compare values as float32."""
    if np.fmax.reduce(np.abs(values)) > _LARGEST:
        raise Unsupported("X holds a number too large for float32")
    narrow = np.full(len(values) + 1, np.inf, np.float32)  # the extra one gives NaN a level
    np.fmin(values, np.inf, out=narrow[:-1])
    order = narrow.argsort()
    in_order = narrow[order]
    is_new = np.ones(len(narrow), bool)
    np.not_equal(in_order[1:], in_order[:-1], out=is_new[1:])
    ranks = np.empty(len(narrow), np.int32)
    ranks[order] = is_new.cumsum(dtype=np.int32) - 1
    levels = in_order[is_new]
    limits, close_span = levels + SAME_VALUE, 0
    if (levels[1:] <= limits[:-1]).any():
        close_span = int((levels.searchsorted(limits, "right") - np.arange(len(levels))).max()) - 1
    return ranks[:-1], levels, close_span, not is_new[-1]
