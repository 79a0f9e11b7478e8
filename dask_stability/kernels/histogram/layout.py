"""What the compiled loops are given, the room that they work in, and the cells of a histogram."""

import re
from typing import Any, NamedTuple

import numpy as np
import sklearn
from numba import types

from dask_stability.jit import intrinsic
from dask_stability.jit.lanes import WIDTH, Lanes, address, loader, shuffled
from dask_stability.study.plan import Array

#: Releases of scikit-learn differ from there on. A later change would fail the check on the data.
IS_BEFORE_1_10 = tuple(map(int, re.findall(r"\d+", sklearn.__version__)[:2])) < (1, 10)


#: A cell holds a gradient, a Hessian, a count and padding: one addition updates it.
CELL = 4
_CELL, _FIELD = Lanes(types.float64, CELL), Lanes(types.float64)

load = loader(CELL)


@intrinsic
def cell(context: Any, gradient: Any, hessian: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        fields = context.get_value_type(_CELL)(None)
        for position, value in enumerate(arguments):
            place = context.get_constant(types.int32, position)
            fields = builder.insert_element(fields, value, place)
        return fields

    return _CELL(types.float64, types.float64, types.float64), generate


@intrinsic
def running_totals(context: Any, array: Any, at: Any, step: Any, total: Any) -> Any:
    """Add ``WIDTH`` cells to ``total`` in turn.

    Return the last total, and the gradients, Hessians and counts of them all.
    """
    result = types.Tuple([_CELL, _FIELD, _FIELD, _FIELD])

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        cells, at, step, total = arguments
        totals = []
        for _ in range(WIDTH):
            following = builder.load(address(context, builder, array, cells, at, _CELL), align=8)
            total, at = builder.fadd(total, following), builder.add(at, step)
            totals.append(total)
        while len(totals) > 2:
            pairs = zip(totals[::2], totals[1::2], strict=True)
            totals = [shuffled(builder, a, b, range(2 * a.type.count)) for a, b in pairs]
        first, second = totals
        fields = [shuffled(builder, first, second, range(k, WIDTH * CELL, CELL)) for k in range(3)]
        return context.make_tuple(builder, result, [total, *fields])

    return result(array, types.intp, types.intp, _CELL), generate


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


class HistProblem(NamedTuple):
    """One fit. Its rows are those in the bag, then the others that need predictions."""

    bins: Array  # [column, row]; a missing value is in the bin after a column's last
    n_bins: Array  # without that one
    has_missing: Array  # in the bag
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
    scans_missing_backwards: bool
    sums_in_pairs: bool  # whether every other row is summed apart
    blocks: Array  # from ``summed_blocks``


class HistWork(NamedTuple):
    pool: Array  # of histograms; the last, for sums in pairs, is zero between uses
    vacant: Array  # a stack of the pool's unused places
    gradient: Array  # [tree of a round, row in the bag]
    hessian: Array
    odds: Array  # of each class, for one row
    cells: Array  # what each row in the bag adds to a histogram of the current tree
    rows: Array  # those in the bag; each node owns a run of them. As much room again follows.
    node_of: Array  # the node that each row outside the bag has reached
    nodes: Array
    goes_left: Array  # [node, bin]
    queue: Array  # a heap of the nodes that can be cut
    n_searches: Array
