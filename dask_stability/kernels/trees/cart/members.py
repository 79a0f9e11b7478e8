"""Grow some trees, each on its own bag, and add up their predictions."""

from typing import NamedTuple

from dask_stability.jit import Pointer, as_pointers, compiled, counting, inlined, moved
from dask_stability.kernels.trees.cart import growth
from dask_stability.kernels.trees.cart.layout import LEAF, SQUARED_ERROR, Nodes, Problem, Work


class Members(NamedTuple):
    """If none are drawn, every member has the ``weight`` and ``samples`` that `Work` holds."""

    n_trees: int
    seeds: Pointer  # of the trees' own random streams
    columns: Pointer  # [member, column]
    given: Pointer  # the table's row at each position of the data that the ensemble is given
    n_given: int
    drawn: Pointer  # [member, position]
    n_drawn: int
    times_drawn: Pointer  # room for a count at each position
    class_weight: Pointer  # [member, class]
    weighs_classes: bool
    points: Pointer
    n_points: int
    out: Pointer  # [point, output]
    importances: Pointer  # by column
    keeps_importances: bool


@inlined
def _fill_bag(problem: Problem, work: Work, members: Members, member: int) -> None:
    """A position is one sample however often it is drawn, and a row may be at several."""
    drawn, times = moved(members.drawn, member * members.n_drawn), members.times_drawn
    for row in range(problem.n_rows):
        work.weight[row] = work.samples[row] = 0.0
    for i in range(members.n_drawn):
        times[drawn[i]] += 1
    for position in range(members.n_given):
        row = members.given[position]
        work.weight[row] += times[position]
        work.samples[row] += times[position] > 0
        times[position] = 0
    if members.weighs_classes:
        for row in range(problem.n_rows):
            work.weight[row] *= members.class_weight[member * problem.width + work.label[row]]


@inlined
def _gain(nodes: Nodes, node: int) -> float:
    return nodes.loss[node] - nodes.loss[node + 1] - nodes.loss[nodes.end[node + 1]]


@inlined
def _add_importances(nodes: Nodes, n_nodes: int, importances: Pointer) -> None:
    """Add each column's share of all that the tree's splits gain."""
    total = 0.0
    for node in range(n_nodes - 1, -1, -1):
        nodes.end[node] = node + 1
        if nodes.column[node] != LEAF:
            nodes.end[node] = nodes.end[nodes.end[node + 1]]
            total += _gain(nodes, node)
    for node in range(n_nodes if total > 0 else 0):
        if nodes.column[node] != LEAF:
            importances[nodes.column[node]] += _gain(nodes, node) / total


@compiled
def add_members(held_problem: Problem, held_work: Work, held_nodes: Nodes, held: Members) -> int:
    """Return the number of nodes of the last tree, which stays in ``held_nodes``."""
    problem = as_pointers(held_problem)
    work, nodes = as_pointers(held_work), as_pointers(held_nodes)
    members, n_nodes = as_pointers(held), 0
    n_outputs = 1 if problem.criterion == SQUARED_ERROR else problem.width
    for member in counting(members.n_trees, 1):
        if members.n_drawn:
            _fill_bag(problem, work, members, member)
        for k in range(problem.n_columns):
            work.order[k] = members.columns[member * problem.n_columns + k]
        n_nodes = growth.grow(
            problem, work, nodes, members.seeds[member], members.points, members.n_points
        )
        if members.keeps_importances:
            _add_importances(nodes, n_nodes, members.importances)
        for k in range(n_outputs):
            for i in range(members.n_points):
                leaf = work.leaf[members.points[i]]
                members.out[i * n_outputs + k] += nodes.value[leaf * n_outputs + k]
    return n_nodes
