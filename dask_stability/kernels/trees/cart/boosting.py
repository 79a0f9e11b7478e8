"""Grow trees one after another, each on the residuals that those before it leave."""

from typing import NamedTuple

import numpy as np

from dask_stability.jit import Pointer, as_pointers, compiled, counting, inlined, moved
from dask_stability.kernels.trees.cart import growth
from dask_stability.kernels.trees.cart.layout import Nodes, Problem, Work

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
def _subsample(problem: Problem, work: Work, fit: Boosting, fractions: Pointer) -> None:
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
def _find_residuals(problem: Problem, work: Work, fit: Boosting) -> None:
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
def _newton_steps(problem: Problem, work: Work, fit: Boosting, n_nodes: int, score: int) -> None:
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
    held_problem: Problem, held_work: Work, held_nodes: Nodes, held_fit: Boosting, held: Trees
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
