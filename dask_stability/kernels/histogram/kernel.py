"""``HistGradientBoostingRegressor`` and ``HistGradientBoostingClassifier``."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dask_stability.errors import Unsupported
from dask_stability.inputs.sample import Sample
from dask_stability.kernels.base import Fitted, Kernel, require_defaults, unknown_value
from dask_stability.kernels.features import Features
from dask_stability.kernels.histogram import growing
from dask_stability.kernels.histogram.binning import bin_table
from dask_stability.kernels.histogram.release import IS_BEFORE_1_10
from dask_stability.kernels.histogram.training import Training
from dask_stability.plan import Array
from dask_stability.resampling.base import Draw

_KNOWN = (
    *("loss", "learning_rate", "max_iter", "l2_regularization", "max_bins", "class_weight"),
    *("max_leaf_nodes", "max_depth", "min_samples_leaf", "random_state"),
    *("early_stopping", "validation_fraction", "n_iter_no_change", "tol"),
)
_LOSSES = "squared_error", "poisson", "log_loss"
#: Numbers in the histograms of a tree whose every leaf had one: 2 GB, of which little is touched.
_MOST_POOL = 2**28


class HistogramKernel(Kernel):
    """Bins each draw afresh, and grows the model's own trees on its distinct rows."""

    name = "histogram-boosting"
    is_seeded = takes_gaps = takes_float32 = True  # the model turns any table into float64
    size_parameter = "max_iter"
    typical_gain = 10.0

    def __init__(self, estimator: Any, sample: Sample) -> None:
        super().__init__(estimator, sample)
        require_defaults(self.model, *_KNOWN)
        if self.model.loss not in _LOSSES:
            raise unknown_value(self.model, "loss")

    def fit(
        self, features: Features, draws: Sequence[Draw], *, leverage: bool = False
    ) -> list[Fitted | None]:
        each = (self.stages(features, draw, [self.model.max_iter]) for draw in draws)
        return [stages[0] if stages else None for stages in each]

    def stages(self, features: Features, draw: Draw, sizes: Sequence[int]) -> list[Fitted] | None:
        try:
            return self._boost(features, draw, sizes)
        except Unsupported:
            return None

    def _boost(self, features: Features, draw: Draw, sizes: Sequence[int]) -> list[Fitted]:
        model, training = self.model, Training.of(self.model, self.sample, draw)
        n_all = len(features.columns[0])
        counts = np.bincount(training.rows, minlength=n_all)
        bag = np.flatnonzero(counts)
        copies = counts[bag].astype(np.float64)
        rides = np.zeros(n_all, bool)
        rides[features.points] = rides[training.judged] = True
        rides[bag] = False
        members, position = np.append(bag, np.flatnonzero(rides)), np.empty(n_all, np.int64)
        position[members] = np.arange(len(members))
        weights = np.ones(features.n_rows) if training.weights is None else training.weights
        judged_weight = weights[training.judged]
        binned = bin_table(
            [], features.columns, training, members=members, n_bag=len(bag), max_bins=model.max_bins
        )
        problem = growing.Problem(
            *binned,
            target=training.target[members[members < features.n_rows]],
            weight=weights[bag].astype(np.float64),
            copies=copies,
            judged=position[training.judged],
            judged_weight=judged_weight / judged_weight.sum(),
            searched=np.empty((0, 0), bool),
            loss=training.loss,
            learning_rate=float(model.learning_rate),
            max_leaves=self._most_leaves(len(training.rows)),
            max_depth=int(model.max_depth or len(training.rows)),
            min_leaf=float(model.min_samples_leaf),
            l2=float(model.l2_regularization),
            patience=int(model.n_iter_no_change),
            tolerance=float(model.tol),
            scans_gaps_backwards=IS_BEFORE_1_10,
        )
        if problem.max_leaves * binned.starts[-1] > _MOST_POOL:
            raise self.refusal("has too many leaves and columns")
        stages = growing.boost(problem, training.baseline(), 0, list(map(int, sizes)))
        return [self._finish(training, raw[:, position[features.points]]) for raw in stages]

    def _most_leaves(self, n_rows: int) -> int:
        model = self.model
        by_rows = max(1, n_rows // model.min_samples_leaf)
        by_depth = 2 ** min(int(model.max_depth or n_rows), n_rows.bit_length())
        return int(min(model.max_leaf_nodes or by_rows, by_rows, by_depth))

    def _finish(self, training: Training, raw: Array) -> Fitted:
        classes = self.sample.classes
        return Fitted(training.predictions(raw, 0 if classes is None else len(classes)))
