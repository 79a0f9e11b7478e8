"""``LogisticRegression`` and ``LogisticRegressionCV`` by the steps of their own solvers."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dask_stability.attributes import Attributes
from dask_stability.attributes.fitted import logistic_choices, rounded
from dask_stability.errors import Unsupported
from dask_stability.kernels.base import Fitted, Kernel, last_step, require_defaults, unless_refused
from dask_stability.kernels.class_weights import LogitClassWeight
from dask_stability.kernels.features import Features
from dask_stability.kernels.logistic.problem import LogitBag, LogitTable, predict
from dask_stability.kernels.logistic.solvers import (
    HAS_ALPHA,
    intercept_of,
    paths_of,
    solver_for,
)
from dask_stability.kernels.tuning.folds import FoldScorer, folds, require_known_splitter
from dask_stability.study.plan import Array
from dask_stability.study.resampling.base import Draw, Stacked
from dask_stability.study.sample import Sample

#: With a smaller share of entries, a loop over those beats SIMD over every cell.
_LEAST_DENSITY = 0.1
_FEW_COLUMNS = 100  # with no more, the estimator's other work outweighs what it saves on zeros
_READS_NO_LABELS = "neg_log_loss", "neg_brier_score", "roc_auc", "average_precision"
_SAME_SCORES = 1e-5  # in the median, as rounding may move where some long fits stop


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
        self.paths = paths_of(self.model)
        assert sample.classes is not None
        penalties = [penalty for path in self.paths for penalty in path]
        self.solver = solver_for(self.model, penalties, n_classes=len(sample.classes))
        self.class_weights = LogitClassWeight(self.model, sample)
        self.intercept = intercept_of(self.model)
        self.name, self.is_seeded = f"logistic-{self.solver.name}", self.solver.is_seeded
        self.typical_gain = self.solver.typical_gain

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
        elif features.has_categories or features.has_missing or features.is_float32:
            raise self.refusal("is given text, missing values or float32")
        n_classes = len(self.sample.classes)
        n_scores = 1 if n_classes == 2 else n_classes
        if features.n_columns * n_scores > self.solver.most_coefficients:
            raise self.refusal("is given too many columns")
        if not features.n_columns:
            raise self.refusal("is given no columns")
        if self.solver.skips_zeros and not self.has_scaler and features.n_columns > _FEW_COLUMNS:
            some = features.matrix[: features.n_rows : features.n_rows // 100 + 1]  # about 100 rows
            if np.count_nonzero(some) < _LEAST_DENSITY / 2 * some.size:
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
        pairs = zip(predictions, draws, strict=True)
        fits = [unless_refused(self._fit_into, out, features, draw) for out, draw in pairs]
        return Stacked(fits, predictions)

    def _fit_into(self, out: Array, features: Features, draw: Draw) -> Fitted | None:
        if draw.columns is not None:
            features = features.selection(draw.columns.tolist())
        if self.is_seeded and self.has_scaler and draw.seed is None:  # it has the pipeline's seeds
            draw = draw.for_part(self.model, "steps", 1, 1)
        bag = self._bag(self._table(features), draw, self.class_weights(draw.counts))
        coefs, choices = self._solved(bag)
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

    def _table(self, features: Features) -> LogitTable:
        sample, keeps_sparse = self.sample, self._keeps_sparse(features)
        key = "logistic table", keeps_sparse, sample.weights is None
        return features.shared(key, lambda: LogitTable(features, sample, keeps_sparse=keeps_sparse))

    def _bag(self, table: LogitTable, draw: Draw, class_weights: Array) -> LogitBag:
        return LogitBag(
            table, draw, class_weights, intercept=self.intercept, scales=self.has_scaler
        )

    def _solved(self, bag: LogitBag) -> tuple[Array, dict[str, float] | None]:
        """The coefficients, and any parameters that were chosen on the way."""
        return self.solver.fit(bag, self.paths[0]), None


class TunedKernel(SolverKernel):
    """``LogisticRegressionCV``: a path of penalties on each inner fold, then a final fit."""

    takes_bags = takes_scaler = False  # a scaler sees the whole draw, and not each fold
    known = "Cs", "alphas", "l1_ratios", "cv", "scoring", "use_legacy_attributes"

    def __init__(self, estimator: Any, sample: Sample) -> None:
        super().__init__(estimator, sample)
        require_known_splitter(self.model)
        self.name, self.is_seeded = f"{self.name}-cv", True
        self.step = copy.copy(self.model)
        if self.step.scoring == "warn":
            self.step.scoring = None
        self._scorer(self.class_weights.fixed)

    def _scorer(self, class_weights: Array) -> FoldScorer:
        """The estimator tells a scorer that the last class is the event, wherever it can."""
        sample = self.sample
        if HAS_ALPHA or self.step.scoring != "average_precision":
            sample = replace(sample, classes=np.arange(len(class_weights)))
        if HAS_ALPHA and self.model.class_weight is not None:
            given = 1.0 if sample.weights is None else sample.weights
            sample = replace(sample, weights=given * class_weights[sample.target])
        return FoldScorer(self.step, sample)

    def _search(self, whole: LogitBag) -> tuple[Array, Array]:
        """The coefficients and the scores, each by fold, strength and L1 ratio."""
        class_weights, table = self.class_weights(whole.draw.counts), whole.table
        scorer, coefs, scores = self._scorer(class_weights), [], []
        for fold in folds(self.model, whole.draw, self.sample):
            bag = self._bag(table, fold.train, class_weights)
            bag.whole = whole
            if len(bag.classes) != len(whole.classes):
                raise Unsupported("an inner fold lacks a class")
            found = np.stack([self.solver.fit(bag, path) for path in self.paths], 1)
            predictions = np.zeros((found[..., 0].size, len(fold.test), table.n_classes))
            is_clear = predict(bag, found, fold.test, predictions)
            if not is_clear and self.step.scoring not in _READS_NO_LABELS:
                raise Unsupported("rounding decides a label in an inner fold")
            coefs.append(found)
            scores.append(scorer(predictions, fold).reshape(found.shape[:2]))
        return np.array(coefs), np.array(scores)

    def _solved(self, bag: LogitBag) -> tuple[Array, dict[str, float] | None]:
        coefs, scores = self._search(bag)
        strength, ratio = np.unravel_index(scores.sum(axis=0).argmax(), scores.shape[1:])
        start = coefs[:, strength, ratio].mean(axis=0)
        best = self.paths[ratio][strength]
        inverse = 1 / best.strength if best.strength else np.inf
        values = {"alpha": best.strength, "C": inverse, "l1_ratio": best.l1_ratio}
        choices = {name: rounded(values[name]) for name in logistic_choices(self.model)}
        return self.solver.fit(bag, [best], start=start), choices

    def retrace(self, features: Features, draw: Draw, fitted: Any) -> Fitted | None:
        """Wrong scores might pick the right penalty on a few draws, so they are compared too."""
        bag = self._bag(self._table(features), draw, self.class_weights(draw.counts))
        ours, theirs = self._search(bag)[1], fitted.scores_
        is_legacy = isinstance(theirs, dict)
        theirs = next(iter(theirs.values())) if is_legacy else theirs.swapaxes(1, 2)
        if ours.size != theirs.size or np.median(abs(ours.ravel() - theirs.ravel())) > _SAME_SCORES:
            raise self.refusal("scores its inner folds otherwise than its kernel does")
        return super().retrace(features, draw, fitted)
