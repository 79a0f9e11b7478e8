"""Decision trees, and what their kernel shares with those of their ensembles."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from dask_stability.attributes import IMPORTANCES, SPLITS, Attributes
from dask_stability.kernels.base import (
    Fitted,
    Kernel,
    Ranges,
    is_count,
    is_one_of,
    is_share,
    require_within,
    unknown_value,
    unless_refused,
)
from dask_stability.kernels.class_weights import ClassWeight
from dask_stability.kernels.features import Column, Features, UsersFeatures
from dask_stability.kernels.trees.grower import Bags, Grower, require_fair
from dask_stability.kernels.trees.layout import ENTROPY, GINI, SQUARED_ERROR
from dask_stability.study.plan import Array
from dask_stability.study.resampling.bags import next_seed
from dask_stability.study.resampling.base import Draw
from dask_stability.study.sample import Sample

#: The parameters that decide a tree's size, which forests and boosting have too.
TREE_SIZE: Ranges = {
    "max_depth": lambda v: v is None or is_count(v),
    "min_samples_split": lambda v: is_count(v, 2) or is_share(v),
    "min_samples_leaf": lambda v: is_count(v) or (is_share(v) and v < 1),
    "max_features": lambda v: is_count(v) or is_share(v) or is_one_of(v, "sqrt", "log2"),
}
_RANGES = {**TREE_SIZE, "class_weight": lambda v: isinstance(v, dict) or is_one_of(v, "balanced")}
_CRITERIA = {"squared_error": SQUARED_ERROR, "gini": GINI, "entropy": ENTROPY, "log_loss": ENTROPY}
_MOST_SUMS = 2**24  # rows times classes; each takes 32 bytes of work
_FARTHEST_MEAN = 1e5  # standard deviations, beyond which sums of outcomes lose too many digits
_MARK_BITS = 30  # so that a sum of marks is exact, and equal for other rows only by a freak


class TreeFamilyKernel(Kernel, ABC):
    """What the kernels of trees, and of ensembles of them, have in common."""

    is_seeded = takes_float32 = takes_missing = True
    tree: Any  # the estimator that has the trees' own parameters, those of `TREE_SIZE`
    criterion: int

    def admit(self, features: Features) -> None:
        super().admit(features)
        if features.is_sparse and features.has_missing:
            raise self.refusal("is given a sparse table with missing values")

    def follows(self, fitted: Any) -> bool:
        return _matches_installed_release()

    @property
    @abstractmethod
    def rounds_sums(self) -> bool:
        """Whether its trees add up outcomes or weights that are not whole numbers."""

    def require_no_opposites(self, features: Features, draw: Draw) -> None:
        if self.rounds_sums and _has_opposite_columns(features, draw.counts):
            raise self.refusal(
                "has opposite columns, and points at which rounding would choose one"
            )

    def grower(self, features: Features) -> Grower:
        return Grower(self.tree, self.criterion, features, self.sample)

    @abstractmethod
    def fit_one(self, grower: Grower, draw: Draw, fitted: Any = None) -> Fitted:
        """Fit a draw, or retrace ``fitted`` on it; or else raise `Unsupported`."""

    def fit(
        self, features: Features, draws: Sequence[Draw], *, leverage: bool = False
    ) -> list[Fitted | None]:
        grower = self.grower(features)
        return [unless_refused(self._checked_fit, features, grower, draw) for draw in draws]

    def retrace(self, features: Features, draw: Draw, fitted: Any) -> Fitted | None:
        return self._checked_fit(features, self.grower(features), draw, fitted)

    def _checked_fit(
        self, features: Features, grower: Grower, draw: Draw, fitted: Any = None
    ) -> Fitted:
        self.require_no_opposites(features, draw)
        return self.fit_one(grower, draw, fitted)

    def seed_of(self, draw: Draw) -> int:
        if not isinstance(draw.seed, int | np.integer):
            raise self.refusal("has a random_state that is not an integer")
        return int(draw.seed)

    def as_fitted(self, out: Array, attributes: Attributes | None = None) -> Fitted:
        return Fitted(out[:, 0] if self.sample.classes is None else out, attributes=attributes)


class TreeKernel(TreeFamilyKernel):
    """``DecisionTreeRegressor`` and ``DecisionTreeClassifier``."""

    name = "tree"
    takes_bags = True

    def __init__(self, tree: Any, sample: Sample) -> None:
        super().__init__(tree, sample)
        if type(tree) not in (DecisionTreeRegressor, DecisionTreeClassifier):
            raise self.refusal("has no kernel as a member")
        require_within(tree, _RANGES, "criterion", "random_state")
        criterion, target, classes = _CRITERIA.get(tree.criterion), sample.target, sample.classes
        assert target is not None
        if criterion is None or (criterion == SQUARED_ERROR) != (classes is None):
            raise unknown_value(tree, "criterion")
        if classes is None and abs(target.mean()) > _FARTHEST_MEAN * target.std():
            raise self.refusal("has outcomes so far from zero that rounding shapes its splits")
        if classes is not None and sample.n_rows * len(classes) > _MOST_SUMS:
            raise self.refusal("has too many rows and classes")
        if classes is not None and len(classes) < 2:
            raise self.refusal("is given one class")
        self.tree, self.criterion = tree, criterion
        self.class_weight = ClassWeight(getattr(tree, "class_weight", None), sample)

    @cached_property
    def rounds_sums(self) -> bool:
        return self.class_weight.is_set or has_fractions(self.sample.target, self.sample.weights)

    def fit_one(self, grower: Grower, draw: Draw, fitted: Any = None) -> Fitted:
        given, samples = draw.rows, draw.counts
        if draw.given is not None:
            given, samples = draw.given, np.minimum(draw.counts, 1)
            self.class_weight.require_no_labels()
        factors = self.sample.weights
        if self.class_weight.is_set:
            of_rows = self.class_weight.of_classes(given)[self.sample.target]
            factors = of_rows if factors is None else factors * of_rows
        weight = draw.counts
        if factors is not None:
            weight = weight * factors
            require_fair(weight)
        grower.set_rows(weight=weight, samples=samples)
        columns = grower.every_column if draw.columns is None else draw.columns
        problem = grower.problem(
            n_given=len(given),
            n_columns=len(columns),
            whole_weight=draw.counts.sum() if factors is None else None,
            weighs_samples=factors is not None or draw.given is not None,
        )
        seeds, out = stream_starts(np.array([next_seed(self.seed_of(draw))])), grower.zeros()
        bags = Bags(seeds, np.array([columns], np.int64))
        if not self.sample.recorded & {IMPORTANCES, SPLITS}:
            grower.add(problem, bags, out, fitted)
            return self.as_fitted(out)
        if self.rounds_sums:  # predictions hardly mind which column is named, but these do
            raise self.refusal("leaves it to rounding which of two equally good columns is split")
        importances = np.zeros(len(grower.every_column))
        tree = grower.last_tree(grower.add(problem, bags, out, fitted, importances=importances))
        return self.as_fitted(out, Attributes(grower.names, importances=importances, splits=tree))


def has_fractions(*arrays: Array | None) -> bool:
    return any(array is not None and bool((array % 1).any()) for array in arrays)


def stream_starts(drawn: Array) -> Array:
    """The first states of trees' xorshift streams, given their seeds. A state is never 0."""
    return np.maximum(drawn, 1, dtype=np.int64)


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
        draw = Draw(refit=0, rows=np.arange(64), counts=everyone, key=None, seed=tree.random_state)
        [ours] = TreeKernel(tree, sample).fit(UsersFeatures(sample), [draw])
        predict = getattr(tree.fit(X, y), "predict" if classes is None else "predict_proba")
        if ours is None or not np.allclose(ours.predictions, predict(points)):
            return False
    return True


def _has_opposite_columns(features: Features, counts: Array) -> bool:
    """Whether two columns of two values are opposite in the draw, and not at every point.

    Such columns, like a one-hot pair, offer the same cut. When sums are not exact, rounding alone
    chooses between them, and a kernel does not round as scikit-learn does. That biases the figures
    only at a point where they are not opposite, such as one whose category the draw lacks.
    """
    if not isinstance(features.points, slice):  # an inner fold, whose points give only a score
        return False
    highs, marks = features.shared("two-valued", partial(_two_valued, features))
    if len(highs) < 2:
        return False
    drawn = marks * (counts > 0)
    sums, total = highs[:, : len(counts)] @ drawn, drawn.sum()
    varying = np.flatnonzero((sums > 0) & (sums < total))
    pairs = np.argwhere(sums[varying, None] + sums[varying] == total)
    at_points = highs[:, features.points]
    return any((at_points[first] == at_points[second]).any() for first, second in varying[pairs])


def _two_valued(features: Features) -> tuple[Array, Array]:
    """A row of 0 and 1 for each such column, and a random whole number for each training row."""
    found = (column.shared("is high", partial(_is_high, column)) for column in features.columns)
    highs = np.array([is_high for is_high in found if is_high is not None], np.float64)
    marks = np.random.default_rng(0).integers(2**_MARK_BITS, size=features.n_rows)
    return highs, marks.astype(np.float64)


def _is_high(column: Column) -> Array | None:
    is_high = column.values == column.values.max()
    return is_high if (is_high | (column.values == column.values.min())).all() else None
