"""``LogisticRegression`` by its own solver's steps, on a draw's counts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dask_stability.attributes import Attributes
from dask_stability.errors import Unsupported
from dask_stability.kernels.base import Fitted, Kernel, last_step, require_defaults
from dask_stability.kernels.features import Features
from dask_stability.kernels.logistic.problem import Bag, Table, bag_of, predict
from dask_stability.kernels.logistic.settings import ClassWeights, Penalty, intercept_of, penalty_of
from dask_stability.kernels.logistic.solvers import solver_for
from dask_stability.study.plan import Array
from dask_stability.study.resampling.base import Draw, Stacked
from dask_stability.study.sample import Sample

#: With a smaller share of entries, a loop over those beats SIMD over every cell.
_LEAST_DENSITY = 0.1
_FEW_COLUMNS = 100  # with no more, the estimator's other work outweighs what it saves on zeros


class SolverKernel(Kernel):
    """Takes the steps of the estimator's solver, after which it is named."""

    takes_bags = takes_scaler = True
    common: tuple[str, ...] = (
        *("penalty", "solver", "tol", "max_iter", "fit_intercept", "class_weight"),
        *("random_state", "n_jobs"),
    )
    known: tuple[str, ...] = "C", "alpha", "l1_ratio", "intercept_scaling"

    def __init__(self, estimator: Any, sample: Sample) -> None:
        super().__init__(estimator, sample)
        require_defaults(self.model, *self.common, *self.known)
        self.paths = self._paths()
        assert sample.classes is not None
        penalties = [penalty for path in self.paths for penalty in path]
        self.solver = solver_for(self.model, penalties, n_classes=len(sample.classes))
        self.class_weights = ClassWeights(self.model, sample)
        self.intercept = intercept_of(self.model)
        self.name, self.is_seeded = f"logistic-{self.solver.name}", self.solver.is_seeded
        self.typical_gain = self.solver.typical_gain

    def _paths(self) -> list[list[Penalty]]:
        return [[penalty_of(self.model)]]

    def _keeps_sparse(self, features: Features) -> bool:
        n_cells = features.n_rows * features.n_columns
        return features.n_entries is not None and features.n_entries < _LEAST_DENSITY * n_cells

    def admit(self, features: Features) -> None:
        assert self.sample.classes is not None
        if features.is_sparse and self.has_scaler:
            raise self.refusal("is given a sparse table")
        if not self._keeps_sparse(features):
            super().admit(features)
        elif not self.solver.takes_sparse:
            raise self.refusal("is given a sparse table")
        elif features.has_categories or features.has_gaps or features.is_float32:
            raise self.refusal("is given text, missing values or float32")
        n_classes = len(self.sample.classes)
        n_scores = 1 if n_classes == 2 else n_classes
        if features.n_columns * n_scores > self.solver.most_coefficients:
            raise self.refusal("is given too many columns")
        if not features.n_columns:
            raise self.refusal("is given no columns")
        if self.solver.skips_zeros and not self.has_scaler and _is_mostly_zeros(features):
            raise self.refusal("is given a table that is mostly zeros")

    def follows(self, fitted: Any) -> bool:
        return bool(last_step(fitted).n_iter_.max() < self.solver.max_iter)

    def fit(
        self, features: Features, draws: Sequence[Draw], *, leverage: bool = False
    ) -> list[Fitted | None]:
        assert self.sample.classes is not None
        points = features.points
        if isinstance(points, slice):
            n_points = len(range(self._table(features).columns.shape[1])[points])
        else:
            n_points = len(points)
        predictions = np.zeros((len(draws), n_points, len(self.sample.classes)))
        fits = [self._fit_into(out, features, d) for out, d in zip(predictions, draws, strict=True)]
        return Stacked(fits, predictions)

    def _fit_into(self, out: Array, features: Features, draw: Draw) -> Fitted | None:
        if draw.columns is not None:
            features = features.selection(draw.columns.tolist())
        try:
            class_weights = self.class_weights(draw.counts)
            bag = self._bag(self._table(features), self._for_model(draw), class_weights)
            coefs, choices = self._solved(bag)
        except Unsupported:
            return None
        is_clear = predict(bag, coefs, features.points, out[None])
        if not (is_clear and (self.solver.has_exact_zeros or coefs.any())):
            return None
        if not self.sample.recorded:
            return Fitted(out)
        assert self.sample.classes is not None
        attributes = Attributes(
            names=features.names,
            coefficients=coefs.reshape(-1, bag.width)[:, : features.n_columns],
            classes=self.sample.classes[bag.classes],
            best_params=choices,
        )
        return Fitted(out, attributes=attributes)

    def _table(self, features: Features) -> Table:
        sample, keeps_sparse = self.sample, self._keeps_sparse(features)
        key = "logistic table", keeps_sparse, sample.weights is None
        return features.shared(key, lambda: Table(features, sample, keeps_sparse=keeps_sparse))

    def _for_model(self, draw: Draw) -> Draw:
        """Behind a scaler alone, a draw still has the seeds of the whole pipeline."""
        if self.is_seeded and self.has_scaler and draw.seed is None:
            return draw.for_part(self.model, "steps", 1, 1)
        return draw

    def _bag(self, table: Table, draw: Draw, class_weights: Array) -> Bag:
        return bag_of(
            table, draw, class_weights, intercept=self.intercept, standardises=self.has_scaler
        )

    def _solved(self, bag: Bag) -> tuple[Array, dict[str, float] | None]:
        """The coefficients, and any parameters that were chosen on the way."""
        return self.solver.fit(bag, self.paths[0], whole=bag), None


def _is_mostly_zeros(features: Features) -> bool:
    """Judged by about a hundred training rows."""
    if features.n_columns <= _FEW_COLUMNS:
        return False
    some = features.matrix[: features.n_rows : features.n_rows // 100 + 1]
    return bool(np.count_nonzero(some) < _LEAST_DENSITY / 2 * some.size)
