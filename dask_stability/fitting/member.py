"""A search's fits: the very members that a scikit-learn ensemble would make, one by one."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from sklearn.base import clone

from dask_stability.errors import Unsupported
from dask_stability.fitting.base import OwnFit
from dask_stability.fitting.libraries import Quirks
from dask_stability.inputs.tables import take
from dask_stability.kernels import Kernel, Trial
from dask_stability.plan import Array
from dask_stability.resampling.bags import (
    FORESTS,
    drew,
    member_of,
    shows_its_draws,
    with_one_member,
)
from dask_stability.resampling.base import Draw
from dask_stability.resampling.seeds import SEED_LIMIT


@dataclass(frozen=True, kw_only=True)
class Member(OwnFit):
    """Fits an ensemble of one member. The estimator's ``random_state`` is an integer."""

    @cached_property
    def _quirks(self) -> Quirks:
        return Quirks.of(self.estimator)

    def fit_model(self, draw: Draw) -> Any:
        assert draw.given is not None
        stream = np.random.RandomState(self.estimator.random_state)
        stream.randint(SEED_LIMIT, size=draw.refit)  # the seeds of the earlier members
        single = with_one_member(clone(self.estimator)).set_params(random_state=stream)
        self._quirks.limit_threads(single, self.threads)
        return single.fit(take(self.sample.X, draw.given), take(self.sample.y, draw.given))

    def as_fitted(self, draw: Draw, fitted: Any) -> Draw:
        """Class weights change the draw. One that is hidden counts as having taken every row."""
        assert draw.given is not None
        rows = draw.given[fitted.estimators_samples_[0]] if shows_its_draws(fitted) else draw.given
        return draw._replace(rows=rows, counts=np.bincount(rows, minlength=self.sample.n_rows))

    def kernel_model(self) -> Any:
        ensemble = self.estimator
        if type(ensemble) not in FORESTS or getattr(ensemble, "class_weight", None):
            raise Unsupported(f"no kernel draws the members of this {type(ensemble).__name__}")
        return member_of(ensemble)

    def kernels(self) -> list[Kernel]:
        if found := [kernel for kernel in super().kernels() if kernel.takes_bags]:
            return found
        raise Unsupported(f"{type(self.kernel_model()).__name__} has no kernel as a member")

    def trial(self, fitted: Any, draw: Draw, predictions: Array | None = None) -> Trial:
        if not drew(fitted, draw) or not _has_seed(fitted.estimators_[0], draw.seed):
            raise Unsupported("the ensemble draws its members otherwise than kernels assume")
        return super().trial(fitted, draw, predictions)._replace(fitted=fitted.estimators_[0])


def _has_seed(member: Any, seed: int) -> bool:
    """A member with no ``random_state`` of its own needs none."""
    return bool(getattr(member, "random_state", seed) == seed)
