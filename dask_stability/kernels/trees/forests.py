"""Random forests, and bagging of decision trees."""

from collections.abc import Sequence
from functools import cached_property
from math import inf
from typing import Any

import numpy as np

from dask_stability.attributes import IMPORTANCES, Attributes
from dask_stability.errors import Unsupported
from dask_stability.kernels.base import Fitted
from dask_stability.kernels.features import Features
from dask_stability.kernels.trees.cart.grower import Bags, Grower, require_fair
from dask_stability.kernels.trees.cart.ranges import (
    TREE_SIZE,
    is_count,
    is_flag,
    is_one_of,
    is_share,
    require_within,
)
from dask_stability.kernels.trees.class_weight import ClassWeight
from dask_stability.kernels.trees.tree import (
    EnsembleKernel,
    TreeKernel,
    has_fractions,
    stream_starts,
)
from dask_stability.study.plan import Array
from dask_stability.study.resampling import twister
from dask_stability.study.resampling.bags import Bag, bag_of, draws_a_share, is_bagging, member_of
from dask_stability.study.resampling.base import Draw
from dask_stability.study.resampling.seeds import SEED_LIMIT, member_seeds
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
_MOST_DRAWN = 2**17  # positions at once: 1 MB, which stays in the processor's cache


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

    def grower(self, features: Features) -> Grower:
        return self.member.grower(features)

    def grow(
        self, grower: Grower, draw: Draw, sizes: Sequence[int], fitted: Any = None
    ) -> list[Fitted]:
        given, weights = np.array(draw.rows, np.int64), self._weights(draw.rows)
        bag = self._bag(len(given), len(grower.every_column), weights)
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
        starts = self._stream_starts(seeds, fitted)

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
                    never_left_out = _in_every(drawn, never_left_out)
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

    def _stream_starts(self, seeds: Array, fitted: Any) -> Array:
        """Of each tree. Bagging draws a tree's ``random_state`` from the member's seed."""
        states = _first_integers(seeds) if self.is_bagging else seeds
        if fitted is not None and [tree.random_state for tree in fitted.estimators_] != list(
            states
        ):
            raise self.refusal("seeds its members otherwise than its kernel assumes")
        return stream_starts(_first_integers(states))

    def _weights(self, given: Array) -> Array | None:
        """Those of the given rows. With a bootstrap they are chances, not the trees' weights."""
        weights = None if self.sample.weights is None else self.sample.weights[given]
        if self.class_weight.is_set:
            assert self.sample.target is not None
            factors = self.class_weight.of_classes(given, weights)[self.sample.target[given]]
            weights = factors if weights is None else weights * factors
        if weights is not None:
            require_fair(weights)
        return weights

    def _bag(self, n_given: int, n_columns: int, weights: Array | None) -> Bag:
        """Refuse where scikit-learn would warn or fail."""
        bag = bag_of(self.model, n_given, n_columns, weights)
        # Below this, scikit-learn warns that a share gives too few rows.
        is_too_few = draws_a_share(self.model) and bag.n_drawn_rows < max(10, n_given ** (1 / 3))
        is_too_many = bag.n_drawn_rows > n_given and not bag.replace_rows
        if is_too_few or is_too_many or bag.n_drawn_columns > n_columns:
            raise Unsupported("max_samples or max_features does not suit the size of the data")
        return bag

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


def _in_every(drawn: Array, positions: Array) -> Array:
    """Those of the positions that each member has drawn."""
    for of_member in drawn:
        if len(positions):
            positions = positions[np.isin(positions, of_member)]
    return positions
