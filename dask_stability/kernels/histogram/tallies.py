"""Add up a node's rows into its histogram, in scikit-learn's order."""

from typing import Any

import numpy as np
from numba import uint64 as u64

from dask_stability.jit import inlined
from dask_stability.jit.lanes import lane, store
from dask_stability.kernels.histogram.cells import CELL, cell, load
from dask_stability.kernels.histogram.layout import MARGIN, Problem, Work
from dask_stability.study.plan import Array


@inlined
def _add_rows(
    problem: Problem, work: Work, group: int, to: int, start: int, stop: int, step: int
) -> None:
    """Add a run of rows to the cells of a group of columns, which start at ``to``."""
    pool, n_bag, first = work.pool, len(problem.copies), problem.groups[u64(group)]
    width = problem.groups[u64(group + 1)] - first
    while start < stop:
        row = work.rows[u64(start)]
        added, at = load(work.cells, row * CELL), first * n_bag + row * width
        for j in range(width):
            place = to + problem.places[u64(at + j)]
            store(pool, place, load(pool, place) + added)
        start += step


@inlined
def tally(problem: Problem, work: Work, group: int, node: Any, parent: int) -> None:
    """Make a group's part of a node's histogram, and take it from the one at ``parent``, if any."""
    pool = work.pool
    begin = problem.starts[u64(problem.groups[u64(group)])]
    size, own = problem.starts[u64(problem.groups[u64(group + 1)])] - begin, node.histogram + begin
    for k in range(size):
        pool[u64(own + k)] = 0.0
    n_paired = (node.stop - node.start) // 4 * 4 if problem.sums_in_pairs else 0
    odd, unpaired = len(pool) - problem.starts[-1] - MARGIN, node.start + n_paired
    for to, start, stop, step in (
        (own, node.start, unpaired, 2),
        (odd, node.start + 1, unpaired, 2),
        (own, unpaired, node.stop, 1),
    ):
        _add_rows(problem, work, group, to, start, stop, step)
    for k in range(0, size if n_paired else 0, CELL):
        store(pool, own + k, load(pool, own + k) + load(pool, odd + k))
        store(pool, odd + k, cell(0.0, 0.0, 0.0))
    for k in range(0, size if node.depth else 0, CELL):
        store(pool, parent + begin + k, load(pool, parent + begin + k) - load(pool, own + k))


@inlined
def _first_column_bin(problem: Problem, pool: Array, k: int) -> Any:
    """The root's cell as scikit-learn numbers it, with gaps in the last possible bin."""
    is_gap, n_bins = k == problem.blocks[-1] - 1, problem.n_bins[0]
    if is_gap or k < n_bins:
        return load(pool, MARGIN + (n_bins if is_gap else k) * CELL)
    return cell(0.0, 0.0, 0.0)


@inlined
def total_root(problem: Problem, pool: Array, root: Any) -> None:
    """Sum the first column in NumPy's order: by blocks, and each block in eight strands."""
    zero = total = cell(0.0, 0.0, 0.0)
    for block in range(len(problem.blocks) - 1, 0, -1):
        start, stop = problem.blocks[block - 1], problem.blocks[block]
        rest, whole = stop - (stop - start) % 8, zero
        for half in range(start, start + 8, 4):
            four = zero
            for pair in range(half, half + 4, 2):
                even = odd = zero
                for k in range(pair, rest, 8):
                    even = even + _first_column_bin(problem, pool, k)
                    odd = odd + _first_column_bin(problem, pool, k + 1)
                four = four + (even + odd)
            whole = whole + four
        for k in range(rest, stop):
            whole = whole + _first_column_bin(problem, pool, k)
        total = whole + total
    root.gradient, root.hessian, root.count = lane(total, 0), lane(total, 1), lane(total, 2)


def summed_blocks(n_values: int) -> Array:
    """The edges of the blocks in which NumPy sums up to 256 values."""
    edges = [0]
    while (n_left := n_values - edges[-1]) > 128:
        edges.append(edges[-1] + n_left // 16 * 8)
    return np.array([*edges, n_values])
