"""A curve's job. A kernel that is right on large halves may be wrong on small ones."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from dask_stability.errors import InputError
from dask_stability.fitting.base import Fits, OwnFit
from dask_stability.fitting.job import Job
from dask_stability.fitting.recorders import Recorder
from dask_stability.study.plan import OWN_FIT, Array, Cell, Pilot
from dask_stability.study.resampling.halves import Half, Halves

#: A pilot tries so many halves before it blames the model, as one of them may be unlucky.
_PILOT_ATTEMPTS = 5


class Redeals(Recorder):
    """How many deals of each half's pair were discarded."""

    @property
    def dims(self) -> Mapping[str, tuple[str, ...]]:
        return {"n_redeals": ()}

    def read(self, fits: Fits, own: OwnFit) -> dict[str, Array]:
        keys = (cast(Half, draw.key) for draw in fits.draws)
        return {"n_redeals": np.array([key.n_redeals for key in keys], np.int32)}


class HeldOut(Recorder):
    """The rows in neither half of each half's pair."""

    @property
    def dims(self) -> Mapping[str, tuple[str, ...]]:
        return {"held_out": ("point",)}

    def read(self, fits: Fits, own: OwnFit) -> dict[str, Array]:
        return {"held_out": np.array([cast(Half, draw.key).held_out for draw in fits.draws])}


@dataclass(frozen=True, kw_only=True)
class CurveJob(Job):
    """Gives each candidate one engine, which has passed its check at every size."""

    resampler: Halves

    def pilot(self, cell: Cell, *, engine: str, cores: int, on_fitted: Callable[[], None]) -> Pilot:
        """Fit at the largest size, which sets the cost; then check its engine at the others."""
        candidate, sizes = cell[0], self.resampler.sizes
        largest = len(sizes) - 1
        unchecked = list(range(largest))
        chosen = self._pilot_at((candidate, largest), engine, cores, on_fitted)
        while unchecked and chosen.engine != OWN_FIT:
            at = unchecked.pop(0)
            try:
                found = self._pilot_at((candidate, at), chosen.engine, cores, lambda: None)
            except (InputError, MemoryError):
                raise
            except Exception:  # the refits' own tasks will report it
                reason = f"the model failed on the first halves of {sizes[at]:,} rows"
                found = replace(
                    chosen,
                    engine=OWN_FIT,
                    reason=reason,
                    seconds=chosen.own_seconds,
                    holds_gil=True,
                )
            if found.engine != chosen.engine:  # always a later one, so this ends
                unchecked = [other for other in range(len(sizes)) if other != at]
                chosen = replace(
                    chosen,
                    engine=found.engine,
                    reason=f"at {sizes[at]:,} rows, {found.reason}" if found.reason else "",
                    seconds=chosen.own_seconds * found.seconds / found.own_seconds,
                    holds_gil=found.holds_gil,
                    fault=found.fault or chosen.fault,
                )
        return chosen

    def _pilot_at(
        self, cell: Cell, engine: str, cores: int, on_fitted: Callable[[], None]
    ) -> Pilot:
        errors = []
        for refit in range(_PILOT_ATTEMPTS):
            job = replace(self, resampler=self.resampler.with_trials_from(refit))
            try:
                return Job.pilot(job, cell, engine=engine, cores=cores, on_fitted=on_fitted)
            except (InputError, MemoryError):
                raise
            except Exception as error:
                errors.append(error)
        raise errors[0]
