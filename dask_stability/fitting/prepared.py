"""A pipeline whose preprocessing is refitted from counts, and its last step by its own ``fit``."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline

from dask_stability.attributes.fitted import read
from dask_stability.errors import Unsupported
from dask_stability.fitting.base import Fits, Fitter
from dask_stability.kernels import Features, UsersFeatures
from dask_stability.kernels.base import require_defaults
from dask_stability.kernels.preparation import Head
from dask_stability.study.parts import fresh, parts
from dask_stability.study.resampling.base import Draw
from dask_stability.study.tables import take

if TYPE_CHECKING:
    from dask_stability.fitting.refit import Refit


class PreparedFit(Fitter):
    """Stands in for a `Refit`, or raises `Unsupported`."""

    def __init__(self, own: "Refit") -> None:
        pipeline = own.estimator
        if type(pipeline) is not Pipeline or callable(own.outcome.method):
            raise Unsupported()
        require_defaults(pipeline, "steps", "memory")
        self.own, self.head = own, Head(pipeline, len(pipeline) - 1, own.sample)
        if not self.head.steps:
            raise Unsupported()
        self._imputes_means = any(
            isinstance(part, SimpleImputer) and part.strategy == "mean"
            for _, part, _ in parts(pipeline)
        )
        self.features = UsersFeatures.of(own.sample)
        # The last step keeps its place, and so its seeds and the keyword for its weights.
        *head, last = pipeline.steps
        self.last = replace(own, estimator=Pipeline([*((name, None) for name, _ in head), last]))

    def _admit(self, prepared: Features) -> None:
        """Rounding decides if a centred mean is zero, and to XGBoost a sparse zero is a gap."""
        if prepared.is_sparse and self._imputes_means:
            raise Unsupported("SimpleImputer puts means into a sparse table")

    def check(self, draws: Sequence[Draw], fitted: Pipeline) -> None:
        """Compare each draw's table with the pipeline's own; ``fitted`` has the first draw."""
        sample = self.own.sample
        for position, draw in enumerate(draws):
            self._admit(self.head.fit(self.features, draw.counts))
            if position:
                fitted = fresh(self.own.estimator[:-1])
                try:
                    fitted.fit(take(sample.X, draw.rows))
                except Exception:  # the refit's own task will report it
                    raise Unsupported("the pipeline failed on the first resample") from None
            self.head.retrace(self.features, draw, fitted, is_handed_on=True)

    def fit(self, draws: Sequence[Draw]) -> Fits:
        accepted, predictions, attributes, wanted = [], [], [], self.own.sample.recorded
        for draw in draws:
            try:
                prepared = self.head.named(self.features, draw)
                self._admit(prepared)
            except Unsupported:
                continue
            [X], [points] = prepared.as_given(draw.rows), prepared.as_given(prepared.points)
            model = self.last.fit_in_place(fresh(self.last.estimator), draw, X=X)
            accepted.append(draw)
            if wanted:
                attributes.append(read(model, wanted, names=prepared.names, points=points))
            predictions.append(self.own.outcome.predict(model, points))
        return Fits(accepted, np.array(predictions), attributes=attributes)
