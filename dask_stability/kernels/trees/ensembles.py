"""Random forests, bagging of decision trees, and gradient boosting of them."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from math import inf
from typing import Any

import numpy as np
from scipy.special import expit, logit, softmax

from dask_stability.attributes import IMPORTANCES, Attributes
from dask_stability.errors import Unsupported
from dask_stability.kernels.base import (
    Fitted,
    is_count,
    is_flag,
    is_one_of,
    is_share,
    require_within,
)
from dask_stability.kernels.class_weights import ClassWeight
from dask_stability.kernels.features import Features
from dask_stability.kernels.trees.grower import Bags, Grower, require_fair
from dask_stability.kernels.trees.layout import SQUARED_ERROR
from dask_stability.kernels.trees.loops import Boosting, Trees, add_trees
from dask_stability.kernels.trees.tree import (
    TREE_SIZE,
    TreeFamilyKernel,
    TreeKernel,
    has_fractions,
    stream_starts,
)
from dask_stability.study.plan import Array
from dask_stability.study.resampling import twister
from dask_stability.study.resampling.bags import Bag, bag_of, draws_a_share, is_bagging, member_of
from dask_stability.study.resampling.base import SEED_LIMIT, Draw, legacy_stream, member_seeds
from dask_stability.study.sample import Sample

_ENSEMBLE = {"n_estimators": is_count, "bootstrap": is_flag, "oob_score": is_flag}
_FOREST = {
    **_ENSEMBLE,
    **TREE_SIZE,
    "max_samples": lambda v: v is None or is_count(v) or is_share(v, most=inf),
    "class_weight": lambda v: isinstance(v, dict) or is_one_of(v, "balanced", "balanced_subsample"),
}
_BAGGING = {
    **_ENSEMBLE,
    "max_samples": lambda v: v is None or is_count(v) or is_share(v),
    "max_features": lambda v: is_count(v) or is_share(v),
    "bootstrap_features": is_flag,
}
_BOOSTING = {
    **TREE_SIZE,
    "n_estimators": is_count,
    "learning_rate": lambda v: is_count(v) or is_share(v, most=inf),
    "subsample": lambda v: is_share(v) or (is_count(v) and v == 1),
}
_EPSILON = float(np.finfo(np.float64).eps)
_MOST_DRAWN = 2**17  # random numbers at once: 1 MB, which stays in the processor's cache


class EnsembleKernel(TreeFamilyKernel):
    """An ensemble of trees, whose first members make up any smaller one."""

    size_parameter = "n_estimators"

    @abstractmethod
    def grow(
        self, grower: Grower, draw: Draw, sizes: Sequence[int], fitted: Any = None
    ) -> list[Fitted]:
        """As ``fit_one``, at each of some rising sizes."""

    def fit_one(self, grower: Grower, draw: Draw, fitted: Any = None) -> Fitted:
        return self.grow(grower, draw, [self.model.n_estimators], fitted)[0]

    def stages(self, features: Features, draw: Draw, sizes: Sequence[int]) -> list[Fitted]:
        self.require_no_opposites(features, draw)
        return self.grow(self.grower(features), draw, sizes)


class ForestKernel(EnsembleKernel):
    """``RandomForestRegressor``, ``RandomForestClassifier``, and ``Bagging*`` of trees."""

    name = "forest"

    def __init__(self, ensemble: Any, sample: Sample) -> None:
        super().__init__(ensemble, sample)
        self.is_bagging = is_bagging(ensemble)
        ranges, own = (_BAGGING, "estimator") if self.is_bagging else (_FOREST, "criterion")
        require_within(ensemble, ranges, own, "n_jobs", "random_state")
        only_with_bootstrap = sample.weights if self.is_bagging else ensemble.max_samples
        if not ensemble.bootstrap and (ensemble.oob_score or only_with_bootstrap is not None):
            raise self.refusal("has settings or weights that need bootstrap=True")
        self.member = TreeKernel(member_of(ensemble), sample)
        self.tree, self.criterion = self.member.tree, self.member.criterion
        self.member.class_weight.require_no_labels()
        setting = getattr(ensemble, "class_weight", None)
        self.balances_bags = setting == "balanced_subsample" and ensemble.bootstrap
        self.class_weight = ClassWeight(None if self.balances_bags else setting, sample)

    @cached_property
    def rounds_sums(self) -> bool:
        """With a bootstrap, the forest's weights are chances, and its trees get whole counts."""
        if self.balances_bags or self.member.class_weight.is_set:
            return True
        if self.model.bootstrap:
            return has_fractions(self.sample.target)
        return self.class_weight.is_set or self.member.rounds_sums

    def grow(
        self, grower: Grower, draw: Draw, sizes: Sequence[int], fitted: Any = None
    ) -> list[Fitted]:
        given = np.array(draw.rows, np.int64)
        bag, weights = self._bag(given, len(grower.every_column))
        draws_rows = self.is_bagging or self.model.bootstrap
        if not draws_rows:
            summed = draw.counts if weights is None else np.bincount(given, weights, grower.n_rows)
            grower.set_rows(weight=summed, samples=draw.counts)
        is_whole = not (self.balances_bags or self.member.class_weight.is_set)
        problem = grower.problem(
            n_given=len(given),
            n_columns=bag.n_drawn_columns,
            whole_weight=bag.n_drawn_rows if is_whole and (draws_rows or weights is None) else None,
            weighs_samples=True,
        )
        seeds = member_seeds(self.seed_of(draw), sizes[-1])
        # Bagging draws a tree's random_state from the member's seed.
        states = _first_integers(seeds) if self.is_bagging else seeds
        theirs = states if fitted is None else [tree.random_state for tree in fitted.estimators_]
        if not np.array_equal(theirs, states):
            raise self.refusal("seeds its members otherwise than its kernel assumes")
        starts = stream_starts(_first_integers(states))

        out, fits, n_done = grower.zeros(), [], 0
        importances = None
        if IMPORTANCES in self.sample.recorded and not self.is_bagging:
            importances = np.zeros(len(grower.every_column))
        never_left_out = np.arange(len(given) if self.model.oob_score else 0)
        step = max(1, _MOST_DRAWN // bag.n_drawn_rows) if fitted is None else 1
        for size in sizes:
            for first in range(n_done, size, step):
                some = slice(first, min(first + step, size))
                if draws_rows:
                    columns, drawn = bag.draw_each(seeds[some], weights)
                    bags = Bags(starts[some], columns, given, drawn, self._of_classes(given, drawn))
                    for of_member in drawn:
                        if len(never_left_out):
                            never_left_out = never_left_out[np.isin(never_left_out, of_member)]
                else:
                    bags = Bags(starts[some], np.tile(grower.every_column, (some.stop - first, 1)))
                guide = None if fitted is None else fitted.estimators_[first]
                grower.add(problem, bags, out, guide, importances=importances)
            if len(never_left_out):
                raise self.refusal("has too few members to give each row an out-of-bag score")
            shares = None if importances is None else importances / (importances.sum() or 1)
            fits.append(self.as_fitted(out / size, Attributes(grower.names, importances=shares)))
            n_done = size
        return fits

    def _bag(self, given: Array, n_columns: int) -> tuple[Bag, Array | None]:
        """How each member is drawn, and the rows' weights, which a bootstrap takes as chances.

        Refuse where scikit-learn would warn or fail.
        """
        n_given = len(given)
        weights = None if self.sample.weights is None else self.sample.weights[given]
        if self.class_weight.is_set:
            assert self.sample.target is not None
            factors = self.class_weight.of_classes(given, weights)[self.sample.target[given]]
            weights = factors if weights is None else weights * factors
        if weights is not None:
            require_fair(weights)
        bag = bag_of(self.model, n_given, n_columns, weights)
        # Below this, scikit-learn warns that a share gives too few rows.
        is_too_few = draws_a_share(self.model) and bag.n_drawn_rows < max(10, n_given ** (1 / 3))
        is_too_many = bag.n_drawn_rows > n_given and not bag.replace_rows
        if is_too_few or is_too_many or bag.n_drawn_columns > n_columns:
            raise Unsupported("max_samples or max_features does not suit the size of the data")
        return bag, weights

    def _of_classes(self, given: Array, drawn: Array) -> Array:
        """What each member multiplies the weights of each class by; empty if by nothing."""
        if self.balances_bags:
            balanced = ClassWeight("balanced", self.sample)
            return np.array([balanced.of_classes(given[positions]) for positions in drawn])
        if self.member.class_weight.is_set:
            return np.tile(self.member.class_weight.of_classes(given), (len(drawn), 1))
        return np.empty((0, 0))


def _first_integers(seeds: Array) -> Array:
    """What each seed's ``RandomState`` gives when it is asked for another seed."""
    return twister.integers(seeds, limit=SEED_LIMIT, size=1).ravel()


class GradientBoostingKernel(EnsembleKernel):
    """``GradientBoostingRegressor`` and ``Classifier``, with squared error or log loss."""

    name = "gradient-boosting"
    takes_missing, rounds_sums = False, True
    typical_gain = 20.0

    def __init__(self, model: Any, sample: Sample) -> None:
        super().__init__(model, sample)
        require_within(model, _BOOSTING, "random_state")
        self.tree, self.criterion = model, SQUARED_ERROR

    def follows(self, fitted: Any) -> bool:
        """Rounding decides ties between residuals, and ``retrace`` checks the columns searched."""
        return True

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
        step = max(1, _MOST_DRAWN // fit.n_given) if self.model.subsample < 1 else sizes[-1]
        for size in sizes:
            for first in range(n_done, size, step):
                trees = self._draw_stages(stream, fit, first, min(step, size - first))
                for i in range(1 if fitted is None else trees.n_trees):
                    some, guide = trees, None
                    if fitted is not None:  # one at a time, each with the tree that it is to follow
                        fractions = trees.fractions[i // fit.n_scores :]
                        some = Trees(trees.first + i, 1, trees.seeds[i:], fractions)
                        guide = fitted.estimators_.flat[some.first]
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
            totals = np.bincount(target, weight)[classes]
            if np.count_nonzero(totals) < 2:
                raise self.refusal("is given fewer than two classes that have weight")
            shares = np.clip(totals / totals.sum(), _EPSILON, 1 - _EPSILON)
            logs = np.log(shares)
            first_scores = [logit(shares[1])] if len(shares) == 2 else list(logs - logs.mean())
            target = classes.searchsorted(target)
        n_in_bag = max(1, int(self.model.subsample * n_given))
        if self.model.subsample < 1:
            # scikit-learn scores the rows that a stage leaves out, and fails if none has weight.
            chance = np.mean(row_weight[draw.rows] == 0) ** (n_given - n_in_bag)  # at most
            if chance > _EPSILON:
                raise self.refusal("may leave only rows with no weight out of a subsample")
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
