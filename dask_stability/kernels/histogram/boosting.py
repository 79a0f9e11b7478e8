"""Boost histogram trees on binned rows, each of which may stand for several copies."""

import numpy as np

from dask_stability.jit import borrowed, compiled, inlined
from dask_stability.kernels.histogram.cells import CELL
from dask_stability.kernels.histogram.growing import add_leaves, grow
from dask_stability.kernels.histogram.layout import MARGIN, NODE, Problem, Work
from dask_stability.kernels.histogram.losses import differentiate, fill_cells, mean_loss
from dask_stability.kernels.memory import aligned
from dask_stability.study.plan import Array


@inlined
def _has_stalled(problem: Problem, losses: Array, n_rounds: int) -> bool:
    if n_rounds < problem.patience:
        return False
    to_beat, n_better = losses[n_rounds - problem.patience] - problem.tolerance, 0
    for k in range(problem.patience):
        n_better += losses[n_rounds - k] < to_beat
    return n_better == 0


@compiled
def _boost(
    held_problem: Problem,
    held_work: Work,
    n_categorical: int | None,
    raw: Array,
    losses: Array,
    first: int,
    last: int,
) -> bool:
    problem, work = borrowed(held_problem), borrowed(held_work)
    for n_rounds in range(first, last):
        if len(problem.judged):
            losses[n_rounds] = mean_loss(problem, raw, work.odds)
            if _has_stalled(problem, losses, n_rounds):
                return True
        differentiate(problem, work, raw)
        for tree in range(len(raw)):
            fill_cells(problem, work, tree)
            add_leaves(problem, work, grow(problem, work, n_categorical), raw, tree)
    return False


def boost(problem: Problem, baseline: Array, sizes: list[int]) -> list[Array]:
    """The raw predictions, ``[tree of a round, row]``, after each of some rising ``sizes``."""
    n_rows, n_bag, n_leaves = problem.bins.shape[1], len(problem.copies), problem.max_leaves
    work = Work(
        pool=aligned(((n_leaves + 1) * problem.starts[-1] + 2 * MARGIN,), zeroed=True),
        vacant=np.empty(n_leaves, np.int64),
        gradient=np.empty((len(baseline), n_bag)),
        hessian=np.empty((len(baseline), n_bag)),
        odds=np.empty(len(baseline)),
        cells=aligned((n_bag * CELL,), zeroed=True),
        rows=np.empty(2 * n_bag, np.uint32),
        seats=np.empty(n_rows - n_bag, np.uint16),
        nodes=np.empty(2 * n_leaves - 1, NODE),
        goes_left=np.empty((2 * n_leaves - 1, problem.n_bins.max() + 1), np.uint8),
        queue=np.empty(n_leaves, np.uint32),
        n_searches=np.zeros(1, np.int64),
    )
    raw = np.repeat(baseline[:, None], n_rows, axis=1)
    stages, losses, has_stopped = [], np.empty(sizes[-1]), False
    for first, last in zip([0, *sizes], sizes, strict=False):
        if not has_stopped:
            has_stopped = _boost(
                problem, work, problem.n_categorical or None, raw, losses, first, last
            )
        stages.append(raw.copy())
    return stages
