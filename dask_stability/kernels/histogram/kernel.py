"""``HistGradientBoostingRegressor`` and ``HistGradientBoostingClassifier``."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dask_stability.kernels.base import Fitted, Kernel, Ranges, is_count, require_within
from dask_stability.kernels.features import Features
from dask_stability.kernels.histogram.boosting import boost, summed_blocks
from dask_stability.kernels.histogram.layout import IS_BEFORE_1_10, MOST_LEAVES, HistProblem
from dask_stability.kernels.histogram.training import (
    Training,
    bin_table,
    columns_by_kind,
    searched_columns,
)
from dask_stability.study.resampling.base import Draw
from dask_stability.study.sample import Sample

_RANGES: Ranges = {
    "loss": lambda v: v in ("squared_error", "poisson", "log_loss"),
    "max_bins": lambda v: is_count(v, 2) and v <= 255,
    "max_leaf_nodes": lambda v: v is None or is_count(v, 2),
    "max_depth": lambda v: v is None or is_count(v),
    **dict.fromkeys(("max_iter", "min_samples_leaf", "n_iter_no_change"), is_count),
}
_FREE = (
    *("learning_rate", "l2_regularization", "class_weight", "max_features", "categorical_features"),
    *("early_stopping", "validation_fraction", "tol", "random_state"),
)
#: Numbers in the histograms of a tree whose every leaf had one: 2 GB, of which little is touched.
_MOST_POOL = 2**28


class HistogramKernel(Kernel):
    """Bins each draw afresh, and grows the model's own trees on its distinct rows.

    Where gradients span so many powers of ten that their sums are rounded, the order of the rows
    may decide between equally good cuts. A fit ``in_order`` then still equals the model's: it takes
    each copy of a row by itself, and sums them in the same order.
    """

    name = "histogram-boosting"
    is_seeded = takes_missing = takes_categories = True
    takes_float32 = True  # the model turns any table into float64
    size_parameter = "max_iter"
    typical_gain = 10.0

    def __init__(self, estimator: Any, sample: Sample) -> None:
        super().__init__(estimator, sample)
        require_within(self.model, _RANGES, *_FREE)

    def admit(self, features: Features) -> None:
        super().admit(features)
        columns_by_kind(self.model, features)

    def stages(self, features: Features, draw: Draw, sizes: Sequence[int]) -> list[Fitted]:
        # Small weights make for rounded sums, and a scan in each direction makes for many ties.
        in_order = IS_BEFORE_1_10 and self.sample.weights is not None and features.has_missing
        return self._boost(features, draw, sizes, in_order=in_order)

    def retrace(self, features: Features, draw: Draw, fitted: Any) -> Fitted | None:
        return self._boost(features, draw, [self.model.max_iter], in_order=True)[0]

    def _boost(
        self, features: Features, draw: Draw, sizes: Sequence[int], *, in_order: bool
    ) -> list[Fitted]:
        model, training = (
            self.model,
            Training(self.model, self.sample, features, draw, in_order=in_order),
        )
        members, baseline = training.members, training.baseline()
        categorical, numbers = columns_by_kind(model, features)
        binned = bin_table(categorical, numbers, training, max_bins=model.max_bins)
        n_rows = len(training.rows)
        by_rows = max(1, n_rows // model.min_samples_leaf)
        by_depth = 2 ** min(int(model.max_depth or n_rows), n_rows.bit_length())
        n_leaves = int(min(model.max_leaf_nodes or by_rows, by_rows, by_depth))  # at most
        if n_leaves > MOST_LEAVES or n_leaves * binned.starts[-1] > _MOST_POOL:
            raise self.refusal("has too many leaves and columns")
        weights = np.ones(features.n_rows) if training.weights is None else training.weights
        judged_weight = weights[training.judged]
        n_searches = sizes[-1] * len(baseline) * (2 * n_leaves - 1)
        problem = HistProblem(
            *binned,
            target=training.target[members[members < features.n_rows]],
            weight=weights[members[: len(training.copies)]].astype(np.float64),
            copies=training.copies,
            judged=training.position[training.judged],
            judged_weight=judged_weight / judged_weight.sum(),
            searched=searched_columns(
                model, draw, n_searches=n_searches, n_columns=features.n_columns
            ),
            n_categorical=len(categorical),
            loss=training.loss,
            learning_rate=float(model.learning_rate),
            max_leaves=n_leaves,
            max_depth=int(model.max_depth or n_leaves),
            min_leaf=float(model.min_samples_leaf),
            l2=float(model.l2_regularization),
            patience=int(model.n_iter_no_change),
            tolerance=float(model.tol),
            scans_missing_backwards=IS_BEFORE_1_10,
            sums_in_pairs=in_order and not IS_BEFORE_1_10,
            blocks=summed_blocks(model.max_bins + 1),
        )
        stages = boost(problem, baseline, list(map(int, sizes)))
        if not np.isfinite(stages[-1]).all():
            raise self.refusal("overflows")
        points, classes = training.position[features.points], self.sample.classes
        n_classes = 0 if classes is None else len(classes)
        return [Fitted(training.predictions(raw[:, points], n_classes)) for raw in stages]
