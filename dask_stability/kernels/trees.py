"""Decision trees, and forests and bags of them, on the shared ranking of a sample's columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from math import ceil, log2, sqrt
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from dask_stability.inputs.sample import Sample
from dask_stability.kernels import cart
from dask_stability.kernels.base import Fitted, Kernel, require_defaults, unknown_value
from dask_stability.kernels.features import Features, UsersFeatures
from dask_stability.plan import Array
from dask_stability.resampling.bags import bag_of, drew, is_bagging, member_of, member_seed
from dask_stability.resampling.base import Draw
from dask_stability.resampling.seeds import SEED_LIMIT, legacy_stream, member_seeds

_CRITERIA = {
    "squared_error": cart.SQUARED_ERROR,
    "gini": cart.GINI,
    "entropy": cart.ENTROPY,
    "log_loss": cart.ENTROPY,
}
_TREE_PARAMS = (
    "criterion",
    "max_depth",
    "min_samples_split",
    "min_samples_leaf",
    "max_features",
    "random_state",
)
_ENSEMBLE_PARAMS = "n_estimators", "bootstrap", "max_samples", "n_jobs", "oob_score", "random_state"
_MOST_BINS = 2**26
_NO_GUIDE = np.empty((0, 3))


@dataclass(frozen=True)
class _Ranked:
    """A sample as ``cart`` takes it. Like scikit-learn, it compares features as float32."""

    ranks: Array
    levels: Array
    starts: Array
    outcome: Array
    channel: Array
    points: Array
    width: int
    most_levels: int

    @classmethod
    def of(cls, features: Features, sample: Sample) -> Self:
        target, points = sample.target, np.ascontiguousarray(features.matrix.T, np.float32)
        assert target is not None
        columns = points[:, : features.n_rows]
        ranks, levels = np.empty(columns.shape, np.uint32), []
        for column, out in zip(columns, ranks, strict=True):
            distinct, out[:] = np.unique(column, return_inverse=True)
            levels.append(distinct)
        starts = np.cumsum([0, *map(len, levels)])
        if sample.classes is None:
            outcome, channel, width = target.astype(np.float64), np.ones(len(target)), 2
        else:
            outcome, channel, width = np.ones(len(target)), target + 1, len(sample.classes) + 1
        channel = channel.astype(np.uint32)
        most = max(map(len, levels))
        return cls(ranks, np.concatenate(levels), starts, outcome, channel, points, width, most)


class TreeKernel(Kernel):
    """``DecisionTreeRegressor`` and ``DecisionTreeClassifier``."""

    name = "tree"
    is_seeded = takes_bags = takes_float32 = True

    def __init__(self, tree: Any, sample: Sample) -> None:
        super().__init__(tree, sample)
        if type(tree) not in (DecisionTreeRegressor, DecisionTreeClassifier):
            raise self.refusal("has no kernel as a member")
        require_defaults(tree, *_TREE_PARAMS)
        if tree.criterion not in _CRITERIA:
            raise unknown_value(tree, "criterion")
        assert sample.target is not None
        if sample.classes is None and abs(sample.target.mean()) > 1e5 * sample.target.std():
            raise self.refusal("has outcomes so far from zero that rounding shapes its splits")
        if sample.classes is not None and sample.n_rows * len(sample.classes) > _MOST_BINS:
            raise self.refusal("has too many rows and classes")

    def follows(self, fitted: Any) -> bool:
        return _matches_installed_release()

    def fit(
        self, features: Features, draws: Sequence[Draw], *, leverage: bool = False
    ) -> list[Fitted | None]:
        grower = _Grower(self.model, features, self.sample)
        return [grower._fit_one(draw) for draw in draws]

    def retrace(self, features: Features, draw: Draw, fitted: Any) -> Fitted | None:
        return _Grower(self.model, features, self.sample)._fit_one(draw, fitted)


class _Grower:
    """One tree's settings on one table."""

    def __init__(self, tree: Any, features: Features, sample: Sample) -> None:
        self.tree, self.sample = tree, sample
        self.data = features.shared("ranked", lambda: _Ranked.of(features, sample))
        self.points = np.ascontiguousarray(self.data.points[:, features.points])

    def _fit_one(self, draw: Draw, fitted: Any = None) -> Fitted | None:
        weight = draw.counts.astype(np.float64)
        if self.sample.weights is not None:
            weight *= self.sample.weights
            if not weight.any():
                return None
        if draw.given is not None:
            samples, n_given = np.minimum(draw.counts, 1), len(draw.given)
        else:
            samples, n_given = draw.counts, len(draw.rows)
        out = self.zeros()
        self.add(self.grow(weight, samples, n_given, draw.columns, draw.seed, fitted), out)
        return self.finish(out)

    def zeros(self) -> Array:
        return np.zeros((self.points.shape[1], self.data.width - 1))

    def add(self, nodes: tuple[Array, Array, Array], out: Array) -> None:
        cart.add_predictions(*nodes, self.points, out)

    def finish(self, out: Array) -> Fitted:
        return Fitted(out[:, 0] if self.sample.classes is None else out)

    def grow(
        self,
        weight: Array,
        samples: Array,
        n_given: int,
        columns: Array | None,
        seed: int,
        fitted: Any = None,
    ) -> tuple[Array, Array, Array]:
        """Grow the tree that ``fit`` would, were it given ``n_given`` rows."""
        data, tree = self.data, self.tree
        columns = np.arange(len(data.ranks)) if columns is None else columns
        min_leaf = _rows(tree.min_samples_leaf, n_given)
        criterion, x_log_x = _CRITERIA[tree.criterion], np.empty(0)
        if criterion == cart.ENTROPY and self.sample.weights is None:
            counts = np.arange(weight.sum() + 1)
            x_log_x = counts * np.log2(np.maximum(counts, 1))
        problem = cart.Problem(
            *(data.ranks, data.levels, data.starts, data.outcome, data.channel),
            *(weight, samples, columns, x_log_x),
            criterion=criterion,
            width=data.width,
            max_depth=int(tree.max_depth or SEED_LIMIT),
            min_split=max(_rows(tree.min_samples_split, n_given), 2 * min_leaf),
            min_leaf=min_leaf,
            max_features=_n_searched(tree.max_features, len(columns)),
            seed=int(legacy_stream(seed).randint(0, SEED_LIMIT)) or 1,
            guide=_NO_GUIDE if fitted is None else _guide(fitted.tree_, columns),
        )
        return cart.grow(problem, data.most_levels)


def _guide(nodes: Any, columns: Array) -> Array:
    column = np.where(nodes.feature < 0, cart.LEAF, columns[np.maximum(nodes.feature, 0)])
    return np.column_stack([column, nodes.threshold, nodes.impurity])


def _rows(count_or_share: float, n_given: int) -> int:
    is_count = isinstance(count_or_share, Integral)
    return int(count_or_share) if is_count else ceil(count_or_share * n_given)


def _n_searched(max_features: Any, n_columns: int) -> int:
    if max_features is None or isinstance(max_features, Integral):
        return int(max_features or n_columns)
    by_name = {"sqrt": sqrt(n_columns), "log2": log2(n_columns)}
    return max(
        1, int(by_name[max_features] if max_features in by_name else max_features * n_columns)
    )


class ForestKernel(Kernel):
    """Random forests, and bagging of decision trees."""

    name = "forest"
    is_seeded = takes_float32 = True

    def __init__(self, ensemble: Any, sample: Sample) -> None:
        super().__init__(ensemble, sample)
        own = (
            ("estimator", "max_features", "bootstrap_features")
            if is_bagging(ensemble)
            else _TREE_PARAMS
        )
        if sample.weights is not None:
            raise self.refusal("is given sample weights")
        require_defaults(ensemble, *_ENSEMBLE_PARAMS, *own)
        self.ensemble, self.member = ensemble, TreeKernel(member_of(ensemble), sample)

    def follows(self, model: Any) -> bool:
        bag = bag_of(self.ensemble, self.member.sample.n_rows, model.n_features_in_)
        [seed] = member_seeds(model.random_state, 1)
        columns, rows = bag.draw(seed)
        first = Draw(0, rows, np.bincount(rows), None, columns=columns, given=np.arange(bag.n_rows))
        return (
            drew(model, first)
            and model.estimators_[0].random_state == member_seed(self.ensemble, seed)
            and self.member.follows(model.estimators_[0])
        )

    def fit(
        self, features: Features, draws: Sequence[Draw], *, leverage: bool = False
    ) -> list[Fitted | None]:
        grower = _Grower(self.member.model, features, self.sample)
        return [self._fit_one(grower, draw) for draw in draws]

    def retrace(self, features: Features, draw: Draw, fitted: Any) -> Fitted | None:
        return self._fit_one(_Grower(self.member.model, features, self.sample), draw, fitted)

    def _fit_one(self, grower: _Grower, draw: Draw, fitted: Any = None) -> Fitted:
        n_rows, n_given = len(draw.counts), len(draw.rows)
        bag = bag_of(self.ensemble, n_given, len(grower.data.ranks))
        out = grower.zeros()
        for i, seed in enumerate(member_seeds(draw.seed, self.ensemble.n_estimators)):
            guide = None if fitted is None else fitted.estimators_[i]
            # A member draws positions in the resample, and each position drawn is one sample.
            columns, positions = bag.draw(seed)
            weight, samples = cart.by_source_row(positions, draw.rows, n_rows)
            tree_seed = member_seed(self.ensemble, seed)
            grower.add(grower.grow(weight, samples, n_given, columns, tree_seed, guide), out)
        return grower.finish(out / self.ensemble.n_estimators)


@cache
def _matches_installed_release() -> bool:
    """The order in which columns are visited is no promise of scikit-learn's, so check it."""
    random = np.random.default_rng(0)
    X, y = random.integers(3, size=(64, 6)).astype(float), random.integers(3, size=64)
    points, everyone = random.random((64, 6)) * 2, np.ones(64, np.int64)
    for tree, classes in (
        (DecisionTreeRegressor(max_features=2, max_depth=5, random_state=1), None),
        (DecisionTreeClassifier(max_features=4, random_state=2), np.arange(3)),
    ):
        sample = Sample(X, y, (points,), y, classes)
        draw = Draw(0, np.arange(64), everyone, None, tree.random_state)
        [ours] = TreeKernel(tree, sample).fit(UsersFeatures(sample), [draw])
        predict = getattr(tree.fit(X, y), "predict" if classes is None else "predict_proba")
        if ours is None or not np.allclose(ours.predictions, predict(points)):
            return False
    return True
