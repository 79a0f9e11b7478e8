"""What is kept of each fit. A new field is a `Recorder` in the job of the call that wants it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, cast

import numpy as np

from dask_stability.fitting import smoother
from dask_stability.fitting.base import Fits, OwnFit
from dask_stability.study.plan import Array
from dask_stability.study.resampling.base import stacked
from dask_stability.study.resampling.folds import Folds
from dask_stability.study.resampling.halves import Half

Shape = tuple[int, ...]


class Recorder(ABC):
    """Declares some fields, and reads them from a block of fits."""

    per_refit = True  # or else once, from the fit on all rows
    wants_leverage: ClassVar[bool] = False

    @property
    def needs_whole_models(self) -> bool:
        """Whether it reads fitted estimators, which a kernel does not leave."""
        return False

    @property
    @abstractmethod
    def dims(self) -> Mapping[str, tuple[str, ...]]:
        """Each field's dimensions. The outcome's own axis follows them, where there is one."""

    @abstractmethod
    def read(self, fits: Fits, own: OwnFit) -> dict[str, Array]:
        """Return the fields, a fit to a row."""

    def unexpected(self, name: str) -> Exception | None:
        """The error for a refit's field that the run has no room for, unless it may be dropped."""
        return None

    def misshapen(self, name: str, found: Shape | None, expected: Shape) -> Exception:
        """The error for a refit whose field has another shape than the first fit's."""
        return ValueError(f"it gave shape {found} where {expected} was expected")


@dataclass(frozen=True)
class Predictions(Recorder):
    """The predictions at each of the sample's tables of points."""

    dim_of: dict[str, str]  # by field, in the order of the tables

    @property
    def dims(self) -> Mapping[str, tuple[str, ...]]:
        return {name: (dim,) for name, dim in self.dim_of.items()}

    def read(self, fits: Fits, own: OwnFit) -> dict[str, Array]:
        return dict(zip(self.dim_of, _by_table(fits, own), strict=False))


def _by_table(fits: Fits, own: OwnFit) -> list[Array]:
    edges = np.cumsum([table.shape[0] for table in own.sample.points])[:-1]
    return np.split(fits.predictions, edges, axis=1)


@dataclass(frozen=True)
class Counts(Recorder):
    """The copies of each training row in each draw."""

    dtype: str
    dims: ClassVar = {"counts": ("point",)}

    def read(self, fits: Fits, own: OwnFit) -> dict[str, Array]:
        counts = stacked(fits.draws, "counts")
        if counts.max() > np.iinfo(self.dtype).max:
            raise OverflowError(f"a row was drawn {counts.max()} times, which is too many to keep")
        return {"counts": counts.astype(self.dtype)}


@dataclass(frozen=True)
class Original(Recorder):
    """The predictions of the fit on all rows, and perhaps its score."""

    score: Callable[[Any], float] | None
    prefixes: Sequence[str] = ("",)  # of the names that belong to each table of points
    per_refit = False

    @property
    def dims(self) -> Mapping[str, tuple[str, ...]]:
        names = "original", "original_labels"
        return {p + name: (f"{p}point",) for p in self.prefixes for name in names} | {"score": ()}

    def read(self, fits: Fits, own: OwnFit) -> dict[str, Array]:
        [model], values = fits.models, dict[str, Array]()
        tables = zip(self.prefixes, own.sample.points, _by_table(fits, own), strict=True)
        for prefix, points, [predictions] in tables:
            kept = own.outcome.of_original(model, points, predictions)
            values |= {prefix + name: value for name, value in kept.items()}
        if self.score is not None:
            values["score"] = np.array(self.score(model), np.float64)
        return {name: value[None] for name, value in values.items()}


@dataclass(frozen=True)
class Tested(Recorder):
    """The rows that each fold tests."""

    folds: Folds
    dims: ClassVar = {"tested": ("point",)}

    def read(self, fits: Fits, own: OwnFit) -> dict[str, Array]:
        return {"tested": np.array([self.folds.is_tested(draw.refit) for draw in fits.draws])}


class DegreesOfFreedom(Recorder):
    """What the GCV family needs of a member."""

    wants_leverage = True
    dims: ClassVar = {"df": (), "trace_step": (), "leverage": ("point",), "adjustment": ("point",)}

    def read(self, fits: Fits, own: OwnFit) -> dict[str, Array]:
        X, y, each = own.sample.X, own.sample.target, []
        assert y is not None
        for i, draw in enumerate(fits.draws):
            if fits.models:
                each.append(smoother.gcv_inputs(fits.models[i], 0, X, y, draw.rows))
            elif (leverage := fits.leverage[i]) is not None:
                each.append(smoother.from_leverage(leverage, draw.counts))
        return smoother.stack_members(each)


class Redeals(Recorder):
    """For a curve: how many times the pair of halves was drawn again."""

    dims: ClassVar = {"n_redeals": ()}

    def read(self, fits: Fits, own: OwnFit) -> dict[str, Array]:
        keys = (cast(Half, draw.key) for draw in fits.draws)
        return {"n_redeals": np.array([key.n_redeals for key in keys], np.int32)}


class HeldOut(Recorder):
    """For a curve: the rows that are in neither half of the pair."""

    dims: ClassVar = {"held_out": ("point",)}

    def read(self, fits: Fits, own: OwnFit) -> dict[str, Array]:
        return {"held_out": np.array([cast(Half, draw.key).held_out for draw in fits.draws])}
