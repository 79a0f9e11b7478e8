"""What a fit is given, and the room that it works in."""

from typing import NamedTuple

import numpy as np

from dask_stability.jit.lanes import WIDTH
from dask_stability.kernels.histogram.cells import CELL
from dask_stability.study.plan import Array

SQUARED_ERROR, POISSON, BINOMIAL, MULTINOMIAL = range(4)
#: Numbers before and after the histograms, as a scan reads ``WIDTH`` cells at a time.
MARGIN = WIDTH * CELL
MOST_LEAVES = 2**15  # so that 16 bits number the nodes
LEAST_HESSIAN = 1e-3  # of a leaf, in scikit-learn

NODE = np.dtype(
    [
        *[(name, np.int64) for name in ("start", "stop", "depth")],
        *[(name, np.float64) for name in ("gradient", "hessian", "count", "value")],
        ("histogram", np.int64),  # where it starts in the pool
        ("is_leaf", np.int64),
        ("search", np.int64),  # how many nodes of the fit were searched before it; -1 if it is not
        # The best cut, and the totals on its left.
        ("column", np.int64),
        ("first_right", np.int64),  # bin, if the column is ordered
        *[(name, np.float64) for name in ("gain", "left_gradient", "left_hessian", "left_count")],
    ]
)


class Problem(NamedTuple):
    """One fit. Its rows are those in the bag, followed by the riders."""

    bins: Array  # [column, row]; a gap is in the bin after a column's last
    n_bins: Array  # without that one
    has_gaps: Array  # in the bag
    starts: Array  # of each column in a histogram, and last its length: in numbers, not cells
    groups: Array  # the first column of each set that is tallied together, and last their number
    places: Array  # [group, row in the bag, column], flat: a cell's place among its group's
    target: Array
    weight: Array
    copies: Array  # of each row in the bag
    judged: Array  # the rows whose loss decides when to stop, if any
    judged_weight: Array  # sums to 1
    searched: Array  # [search, column]: whether it may be cut; empty if all may
    n_categorical: int  # these columns come first
    loss: int
    learning_rate: float
    max_leaves: int
    max_depth: int
    min_leaf: float
    l2: float
    patience: int
    tolerance: float
    scans_gaps_backwards: bool
    sums_in_pairs: bool  # whether every other row is summed apart
    blocks: Array  # from ``summed_blocks``


class Work(NamedTuple):
    pool: Array  # of histograms; the last, for sums in pairs, is zero between uses
    vacant: Array  # a stack of the pool's unused places
    gradient: Array  # [tree of a round, row in the bag]
    hessian: Array
    odds: Array  # of each class, for one row
    cells: Array  # what each row in the bag adds to a histogram of the current tree
    rows: Array  # those in the bag; each node owns a run of them. As much room again follows.
    seats: Array  # the node that each rider has reached
    nodes: Array
    goes_left: Array  # [node, bin]
    queue: Array  # a heap of the nodes that can be cut
    n_searches: Array
