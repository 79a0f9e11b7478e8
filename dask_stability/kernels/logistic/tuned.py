"""``LogisticRegressionCV``: a path of penalties on each inner fold, then a refit with the best."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np

from dask_stability.attributes.tuned import logistic_choices, rounded
from dask_stability.errors import Unsupported
from dask_stability.kernels.base import Fitted
from dask_stability.kernels.features import Features
from dask_stability.kernels.logistic.kernel import SolverKernel
from dask_stability.kernels.logistic.problem import Bag, predict
from dask_stability.kernels.logistic.settings import HAS_ALPHA, Penalty, paths_of
from dask_stability.kernels.tuning.folds import folds, require_known_splitter
from dask_stability.kernels.tuning.scoring import Scorer
from dask_stability.study.plan import Array
from dask_stability.study.resampling.base import Draw
from dask_stability.study.sample import Sample

_READS_NO_LABELS = "neg_log_loss", "neg_brier_score", "roc_auc", "average_precision"
_SAME_SCORES = 1e-5  # in the median, as rounding may move where some long fits stop


class TunedKernel(SolverKernel):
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

    def _paths(self) -> list[list[Penalty]]:
        return paths_of(self.model)

    def _scorer(self, class_weights: Array) -> Scorer:
        """The estimator tells a scorer that the last class is the event, wherever it can."""
        sample = self.sample
        if HAS_ALPHA or self.step.scoring != "average_precision":
            sample = replace(sample, classes=np.arange(len(class_weights)))
        if HAS_ALPHA and self.model.class_weight is not None:
            given = 1.0 if sample.weights is None else sample.weights
            sample = replace(sample, weights=given * class_weights[sample.target])
        return Scorer(self.step, sample)

    def _search(self, whole: Bag) -> tuple[Array, Array]:
        """The coefficients and the scores, each by fold, strength and L1 ratio."""
        class_weights, table = self.class_weights(whole.draw.counts), whole.table
        scorer, coefs, scores = self._scorer(class_weights), [], []
        for fold in folds(self.model, whole.draw, self.sample):
            bag = self._bag(table, fold.train, class_weights)
            if len(bag.classes) != len(whole.classes):
                raise Unsupported("an inner fold lacks a class")
            found = np.stack([self.solver.fit(bag, path, whole=whole) for path in self.paths], 1)
            predictions = np.zeros((found[..., 0].size, len(fold.test), table.n_classes))
            is_clear = predict(bag, found, fold.test, predictions)
            if not is_clear and self.step.scoring not in _READS_NO_LABELS:
                raise Unsupported("rounding decides a label in an inner fold")
            coefs.append(found)
            scores.append(scorer(predictions, fold).reshape(found.shape[:2]))
        return np.array(coefs), np.array(scores)

    def _solved(self, bag: Bag) -> tuple[Array, dict[str, float] | None]:
        coefs, scores = self._search(bag)
        strength, ratio = np.unravel_index(scores.sum(axis=0).argmax(), scores.shape[1:])
        start = coefs[:, strength, ratio].mean(axis=0)
        best = self.paths[ratio][strength]
        inverse = 1 / best.strength if best.strength else np.inf
        values = {"alpha": best.strength, "C": inverse, "l1_ratio": best.l1_ratio}
        choices = {name: rounded(values[name]) for name in logistic_choices(self.model)}
        return self.solver.fit(bag, [best], whole=bag, start=start), choices

    def retrace(self, features: Features, draw: Draw, fitted: Any) -> Fitted | None:
        """Wrong scores might pick the right penalty on a few draws, so they are compared too."""
        bag = self._bag(self._table(features), draw, self.class_weights(draw.counts))
        ours, theirs = self._search(bag)[1], fitted.scores_
        is_legacy = isinstance(theirs, dict)
        theirs = next(iter(theirs.values())) if is_legacy else theirs.swapaxes(1, 2)
        if ours.size != theirs.size or np.median(abs(ours.ravel() - theirs.ravel())) > _SAME_SCORES:
            raise self.refusal("scores its inner folds otherwise than its kernel does")
        return super().retrace(features, draw, fitted)
