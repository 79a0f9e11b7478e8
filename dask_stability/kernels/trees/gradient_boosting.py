"""Gradient boosting of decision trees, with squared error or log loss."""

from collections.abc import Sequence
from math import inf
from typing import Any

import numpy as np
from scipy.special import expit, logit, softmax

from dask_stability.kernels.base import Fitted
from dask_stability.kernels.features import Features
from dask_stability.kernels.trees.cart.boosting import Boosting, Trees, add_trees
from dask_stability.kernels.trees.cart.grower import Grower, require_fair
from dask_stability.kernels.trees.cart.layout import SQUARED_ERROR
from dask_stability.kernels.trees.cart.ranges import TREE_SIZE, is_count, is_share, require_within
from dask_stability.kernels.trees.tree import EnsembleKernel, stream_starts
from dask_stability.study.plan import Array
from dask_stability.study.resampling.base import Draw
from dask_stability.study.resampling.seeds import SEED_LIMIT, legacy_stream
from dask_stability.study.sample import Sample

_RANGES = {
    **TREE_SIZE,
    "n_estimators": is_count,
    "learning_rate": lambda v: is_count(v) or is_share(v, most=inf),
    "subsample": lambda v: is_share(v) or (is_count(v) and v == 1),
}
_EPSILON = float(np.finfo(np.float64).eps)
_MOST_FRACTIONS = 2**17  # at once: 1 MB, which stays in the processor's cache


class GradientBoostingKernel(EnsembleKernel):
    """``GradientBoostingRegressor`` and ``GradientBoostingClassifier``."""

    name = "gradient-boosting"
    takes_gaps, rounds_sums = False, True
    typical_gain = 20.0

    def __init__(self, model: Any, sample: Sample) -> None:
        super().__init__(model, sample)
        require_within(model, _RANGES, "random_state")

    def follows(self, fitted: Any) -> bool:
        """Rounding decides ties between residuals, and ``retrace`` checks the columns searched."""
        return True

    def grower(self, features: Features) -> Grower:
        return Grower(self.model, SQUARED_ERROR, features, self.sample)

    def grow(
        self, grower: Grower, draw: Draw, sizes: Sequence[int], fitted: Any = None
    ) -> list[Fitted]:
        fit, classes = self._start(grower, draw)
        problem = grower.problem(
            n_given=fit.n_given,
            n_columns=len(grower.every_column),
            whole_weight=None,
            weighs_samples=self.sample.weights is not None,
        )
        stream, fits, n_done = legacy_stream(self.seed_of(draw)), [], 0
        step = max(1, _MOST_FRACTIONS // fit.n_given) if self.model.subsample < 1 else sizes[-1]
        for size in sizes:
            for first in range(n_done, size, step):
                trees = self._draw_stages(stream, fit, first, min(step, size - first))
                batches = [(trees, None)] if fitted is None else _each(trees, fit, fitted)
                for some, guide in batches:
                    nodes = grower.following(guide, grower.every_column)
                    n_nodes = add_trees(problem, grower.work, nodes, fit, some)
                    if n_nodes == 0:
                        raise self.refusal("draws a subsample that has no weight")
                    grower.check(problem, nodes, n_nodes)
            fits.append(self._predictions(fit.scores[:, grower.points], classes))
            n_done = size
        return fits

    def _start(self, grower: Grower, draw: Draw) -> tuple[Boosting, Array]:
        """A fit with no tree yet, and the classes that it is given."""
        target, n_given = self.sample.target, len(draw.rows)
        assert target is not None
        row_weight = np.ones(len(target)) if self.sample.weights is None else self.sample.weights
        weight = draw.counts * row_weight
        require_fair(weight)
        grower.set_rows(weight=weight, samples=draw.counts)
        if self.sample.classes is None:
            classes, first_scores = np.empty(0, np.int64), [np.average(target, weights=weight)]
        else:
            classes = np.flatnonzero(np.bincount(target, draw.counts))
            first_scores = self._prior_scores(np.bincount(target, weight)[classes])
            target = classes.searchsorted(target)
        n_in_bag = max(1, int(self.model.subsample * n_given))
        if self.model.subsample < 1:
            self._require_weight_out_of_bag(row_weight[draw.rows], n_given - n_in_bag)
        is_wanted = np.zeros(grower.table.ranks.shape[1], bool)
        is_wanted[draw.rows] = is_wanted[grower.points] = True
        wanted = np.flatnonzero(is_wanted)
        fit = Boosting(
            n_scores=len(first_scores),
            is_log_loss=self.sample.classes is not None,
            learning_rate=float(self.model.learning_rate),
            target=target.astype(np.float64),
            scores=np.outer(first_scores, np.ones(len(is_wanted))),
            residuals=np.zeros((len(first_scores), len(target))),
            wanted=wanted,
            n_wanted=len(wanted),
            given=np.array(draw.rows, np.int64),
            n_given=n_given,
            n_in_bag=n_in_bag,
            row_weight=np.array(row_weight, np.float64),
            steps=np.empty(len(grower.nodes.column)),
            curvature=np.empty(len(grower.nodes.column)),
        )
        return fit, classes

    def _prior_scores(self, class_weights: Array) -> list[float]:
        if np.count_nonzero(class_weights) < 2:
            raise self.refusal("is given fewer than two classes that have weight")
        shares = np.clip(class_weights / class_weights.sum(), _EPSILON, 1 - _EPSILON)
        if len(shares) == 2:
            return [logit(shares[1])]
        return list(np.log(shares) - np.log(shares).mean())

    def _require_weight_out_of_bag(self, weights: Array, n_left_out: int) -> None:
        """scikit-learn scores the rows that a stage leaves out, and fails if none has weight."""
        chance = np.mean(weights == 0) ** n_left_out  # at most
        if chance > _EPSILON:
            raise self.refusal("may leave only rows with no weight out of a subsample")

    def _draw_stages(
        self, stream: np.random.RandomState, fit: Boosting, first: int, n_stages: int
    ) -> Trees:
        """A stage draws its subsample and then its trees' seeds, all from one stream."""
        if self.model.subsample < 1:
            fractions = np.empty((n_stages, fit.n_given))
            seeds = np.empty((n_stages, fit.n_scores), np.int64)
            for stage in range(n_stages):
                fractions[stage] = stream.random_sample(fit.n_given)
                seeds[stage] = stream.randint(SEED_LIMIT, size=fit.n_scores)
        else:
            fractions = np.empty((0, 0))
            seeds = stream.randint(SEED_LIMIT, size=(n_stages, fit.n_scores))
        return Trees(first * fit.n_scores, seeds.size, stream_starts(seeds.ravel()), fractions)

    def _predictions(self, scores: Array, classes: Array) -> Fitted:
        if not np.isfinite(scores).all():
            raise self.refusal("overflows")
        if self.sample.classes is None:
            return Fitted(scores[0])
        if len(scores) == 1:
            second, chosen = expit(scores[0]), (scores[0] >= 0).astype(int)
            probabilities = np.array([1 - second, second])
        else:
            probabilities, chosen = softmax(scores, axis=0), scores.argmax(axis=0)
        if (probabilities.argmax(axis=0) != chosen).any():
            raise self.refusal("predicts a class by a margin that its probabilities do not show")
        out = np.zeros((scores.shape[1], len(self.sample.classes)))
        out[:, classes] = probabilities.T
        return Fitted(out)


def _each(trees: Trees, fit: Boosting, fitted: Any) -> list[tuple[Trees, Any]]:
    """The trees one at a time, each with the fitted tree that it is to follow."""
    return [
        (
            Trees(trees.first + i, 1, trees.seeds[i:], trees.fractions[i // fit.n_scores :]),
            fitted.estimators_.flat[trees.first + i],
        )
        for i in range(trees.n_trees)
    ]
