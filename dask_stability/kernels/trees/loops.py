"""Grow many trees in one compiled call: each on its own bag, or on the residuals of the last."""

from typing import NamedTuple

import numpy as np

from dask_stability.jit import Pointer, as_pointers, compiled, counting, inlined, moved
from dask_stability.kernels.trees import growth
from dask_stability.kernels.trees.layout import LEAF, SQUARED_ERROR, Nodes, TreeProblem, TreeWork


class MemberBags(NamedTuple):
    """An ensemble's members. If no rows are drawn, all have the weights in `TreeWork`."""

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
def _fill_bag(problem: TreeProblem, work: TreeWork, members: MemberBags, member: int) -> None:
    """Weigh a member's rows. Each position drawn is one sample, and a row may have several."""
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
def add_members(
    held_problem: TreeProblem, held_work: TreeWork, held_nodes: Nodes, held: MemberBags
) -> int:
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


_FLAT = 1e-150  # scikit-learn takes no step in a leaf whose loss curves less than this


class Boosting(NamedTuple):
    """A fit in progress. Each stage has one tree for each score."""

    n_scores: int  # 1, or the number of classes if there are more than two
    is_log_loss: bool
    learning_rate: float
    target: Pointer  # by training row: a number, or a class
    scores: Pointer  # [score, row of the table]
    residuals: Pointer  # [score, training row], as the stage began
    wanted: Pointer  # the rows whose scores are kept up: those given, and the points
    n_wanted: int
    given: Pointer  # the rows that the fit is given, in order
    n_given: int
    n_in_bag: int  # of those, at each stage
    row_weight: Pointer
    steps: Pointer  # these two are by node
    curvature: Pointer


class Trees(NamedTuple):
    """Some consecutive trees of a fit."""

    first: int
    n_trees: int
    seeds: Pointer  # of their own random streams
    fractions: Pointer  # [stage, position]: what chooses a subsample, for stages that start here


@inlined
def _subsample(problem: TreeProblem, work: TreeWork, fit: Boosting, fractions: Pointer) -> None:
    """Take each position with the chance that fills the bag by the end (selection sampling)."""
    for row in range(problem.n_rows):
        work.samples[row] = 0.0
    n_needed = fit.n_in_bag
    for position in range(fit.n_given):
        is_taken = fractions[position] * (fit.n_given - position) < n_needed
        work.samples[fit.given[position]] += is_taken
        n_needed -= is_taken
    for row in range(problem.n_rows):
        work.weight[row] = work.samples[row] * fit.row_weight[row]


@inlined
def _find_residuals(problem: TreeProblem, work: TreeWork, fit: Boosting) -> None:
    """The negative gradient of the loss, at the rows in the bag."""
    n_rows, n_all = problem.n_rows, problem.n_all
    if not fit.is_log_loss:
        for row in range(n_rows):
            fit.residuals[row] = fit.target[row] - fit.scores[row]
        return
    n_in_bag = growth.list_bag(problem, work)
    for i in range(n_in_bag):
        row = work.rows[i]
        target = fit.target[row]
        scores, residuals = moved(fit.scores, row), moved(fit.residuals, row)
        if fit.n_scores == 1:
            odds_against = np.exp(min(-scores[0], 700.0))  # a little more would overflow
            residuals[0] = (target * odds_against - (1 - target)) / (1 + odds_against)
            continue
        largest, total = scores[0], 0.0
        for k in range(1, fit.n_scores):
            largest = max(largest, scores[k * n_all])
        for k in range(fit.n_scores):
            residuals[k * n_rows] = np.exp(scores[k * n_all] - largest)
            total += residuals[k * n_rows]
        for k in range(fit.n_scores):
            residuals[k * n_rows] = (target == k) - residuals[k * n_rows] / total


@inlined
def _newton_steps(
    problem: TreeProblem, work: TreeWork, fit: Boosting, n_nodes: int, score: int
) -> None:
    """One step on the log loss in each leaf, with Friedman's factor for several classes."""
    for node in range(n_nodes):
        fit.steps[node] = fit.curvature[node] = 0.0
    label = 1 if fit.n_scores == 1 else score
    for i in range(growth.list_bag(problem, work)):
        row = work.rows[i]
        probability = (fit.target[row] == label) - work.outcome[row]
        fit.steps[work.leaf[row]] += work.weight[row] * work.outcome[row]
        fit.curvature[work.leaf[row]] += work.weight[row] * (probability * (1 - probability))
    factor = 1.0 if fit.n_scores == 1 else (fit.n_scores - 1) / fit.n_scores
    for node in range(n_nodes):
        is_curved = abs(fit.curvature[node]) > _FLAT
        fit.steps[node] = fit.steps[node] * factor / fit.curvature[node] if is_curved else 0.0


@compiled
def add_trees(
    held_problem: TreeProblem,
    held_work: TreeWork,
    held_nodes: Nodes,
    held_fit: Boosting,
    held: Trees,
) -> int:
    """Return the number of nodes of the last tree, which stays in ``held_nodes``."""
    problem = as_pointers(held_problem)
    work, nodes = as_pointers(held_work), as_pointers(held_nodes)
    fit, trees = as_pointers(held_fit), as_pointers(held)
    n_nodes, fractions = 0, trees.fractions
    for tree in counting(trees.n_trees, 1):
        score = (trees.first + tree) % fit.n_scores
        if score == 0:
            if fit.n_in_bag < fit.n_given:
                _subsample(problem, work, fit, fractions)
                fractions = moved(fractions, fit.n_given)
            _find_residuals(problem, work, fit)
        for row in range(problem.n_rows):
            work.outcome[row] = fit.residuals[score * problem.n_rows + row]
        for column in range(problem.n_columns):
            work.order[column] = column
        n_nodes = growth.grow(problem, work, nodes, trees.seeds[tree], fit.wanted, fit.n_wanted)
        if n_nodes == 0:
            break
        steps = nodes.value
        if fit.is_log_loss:
            _newton_steps(problem, work, fit, n_nodes, score)
            steps = fit.steps
        scores = moved(fit.scores, score * problem.n_all)
        for i in range(fit.n_wanted):
            scores[fit.wanted[i]] += fit.learning_rate * steps[work.leaf[fit.wanted[i]]]
    return n_nodes
