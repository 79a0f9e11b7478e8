"""A search's fits: the very members that a scikit-learn ensemble would make, one by one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from dask_stability.errors import Unsupported
from dask_stability.fitting.base import OwnFit
from dask_stability.fitting.libraries import Quirks, hush_catboost
from dask_stability.kernels import EstimatorFit, Features, Kernel
from dask_stability.study.parts import fresh
from dask_stability.study.plan import Array, Cell
from dask_stability.study.resampling.bags import (
    FORESTS,
    draws_rows,
    drew,
    member_of,
    shows_its_draws,
    with_one_member,
)
from dask_stability.study.resampling.base import SEED_LIMIT, Draw
from dask_stability.study.sample import Sample
from dask_stability.study.tables import take


@dataclass(frozen=True, kw_only=True)
class Member(OwnFit):
    """Fits an ensemble of one member. The estimator's ``random_state`` is an integer."""

    #: Of the rows. They shape the draws, so they are not the sample's, which a kernel would apply.
    weights: Array | None = None
    is_prepared: bool = False  # whether a pipeline's earlier steps made the sample's tables
    later_splits: Sequence["Member"] = ()  # if those steps make another table for each split

    def in_cell(self, cell: Cell) -> "Member":
        return self.later_splits[cell[1] - 1] if self.later_splits and cell[1] else self

    @cached_property
    def _quirks(self) -> Quirks:
        return Quirks.of(self.estimator)

    def fit_model(self, draw: Draw) -> Any:
        assert draw.given is not None
        stream = np.random.RandomState(self.estimator.random_state)
        stream.randint(SEED_LIMIT, size=draw.refit)  # the seeds of the earlier members
        single = with_one_member(fresh(self.estimator)).set_params(random_state=stream)
        self._quirks.limit_threads(single, self.threads)
        hush_catboost(single)
        X, y = take(self.sample.X, draw.given), take(self.sample.y, draw.given)
        if self.weights is None:
            return single.fit(X, y)
        return single.fit(X, y, sample_weight=self.weights[draw.given])

    def as_fitted(self, draw: Draw, fitted: Any) -> Draw:
        """Class weights change the draw. An ensemble that hides its draws counts as taking all."""
        assert draw.given is not None
        rows = draw.given[fitted.estimators_samples_[0]] if shows_its_draws(fitted) else draw.given
        return draw._replace(rows=rows, counts=np.bincount(rows, minlength=self.sample.n_rows))

    def kernel_model(self) -> Any:
        ensemble = self.estimator
        if type(ensemble) not in FORESTS or getattr(ensemble, "class_weight", None):
            raise Unsupported(f"no kernel draws the members of this {type(ensemble).__name__}")
        if self.weights is not None and not draws_rows(ensemble):
            raise Unsupported("no kernel weights the members of a forest with bootstrap=False")
        return member_of(ensemble)

    def features(self) -> Features:
        if self.is_prepared and sparse.issparse(self.sample.X):  # as one-hot encoders make it
            return self.sample.shared("dense features", lambda: _densified(self.sample))
        return super().features()

    def kernels(self) -> list[Kernel]:
        if found := [kernel for kernel in super().kernels() if kernel.takes_bags]:
            for member in self.later_splits:  # the pilot sees only the first
                member.features()
            return found
        raise Unsupported(f"{type(self.kernel_model()).__name__} has no kernel as a member")

    def trial(self, fitted: Any, draw: Draw, predictions: Array | None = None) -> EstimatorFit:
        seed = getattr(fitted.estimators_[0], "random_state", draw.seed)  # some members need none
        if not drew(fitted, draw) or seed != draw.seed:
            raise Unsupported("the ensemble draws its members otherwise than kernels assume")
        return super().trial(fitted, draw, predictions)._replace(fitted=fitted.estimators_[0])


def _densified(sample: Sample) -> Features:
    """A search's points are its training rows, and then any test rows."""
    table = sparse.vstack(sample.points)
    form = {"n_rows": sample.n_rows, "points": slice(0, None), "n_entries": sample.X.nnz}
    if Features(np.empty((0, table.shape[1])), **form).is_too_sparse or np.isinf(table.data).any():
        raise Unsupported("the steps give a sparse table that is large, or holds infinity")
    return Features(table.toarray().astype(np.float64), dtype=table.dtype, **form)
