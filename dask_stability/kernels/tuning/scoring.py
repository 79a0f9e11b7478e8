"""The score by which a model tunes itself, on a kernel's predictions at an inner fold."""

from typing import Any

import numpy as np
from sklearn.base import is_classifier

from dask_stability.errors import Unsupported
from dask_stability.kernels.base import unknown_value
from dask_stability.kernels.tuning.folds import Fold
from dask_stability.metrics.table import exact_scorer
from dask_stability.study.plan import Array
from dask_stability.study.sample import Sample

#: Nearer than this to 0 or 1, probabilities may tie where the margins behind them do not.
_SATURATED = 1e-12
_SAME_SCORE = 1e-5  # of the spread between folds: far less than one changed label or solver step
_ROUNDING = 1e-10  # relative, for where there is one fold, or all score alike


class Scorer:
    """Stands in for ``step.scoring``; if that is None, for ``default`` or the model's ``score``."""

    def __init__(self, step: Any, sample: Sample, *, default: str | None = None) -> None:
        own = "accuracy" if is_classifier(step) else "r2"
        name = (default or own) if step.scoring is None else step.scoring
        classes = sample.classes if is_classifier(step) else None
        if (variant := exact_scorer(name, classes)) is None:
            raise unknown_value(step, "scoring")
        self.variant, self.sample = variant, sample

    def __call__(
        self, predictions: Array, fold: Fold, *, is_weighted: bool = True, has_margins: bool = True
    ) -> Array:
        """Score each of a stack of predictions at ``fold.test``; higher is better.

        The sample's weights count if it ``is_weighted``. A model that ``has_margins``, which is to
        say a ``decision_function``, is ranked by those.
        """
        target, weights = self.sample.target, self.sample.weights
        assert target is not None
        weights = weights[fold.test] if is_weighted and weights is not None else None
        self.variant.check_classes(target[fold.train.rows], predictions)
        if self.variant.needs == "ranks" and has_margins and predictions.min() < _SATURATED:
            raise Unsupported("probabilities of 0 or 1 hide the order of the margins")
        return self.variant(predictions, target[fold.test], weights)


def are_same_scores(ours: Array, theirs: Array) -> Array:
    """Which scores agree, to a sliver of how much they vary between folds, the last axis."""
    slack = _SAME_SCORE * theirs.std(axis=-1, keepdims=True) + _ROUNDING * np.abs(theirs)
    return np.abs(ours - theirs) <= slack
