"""Fitters, which turn draws into fits: by the estimator's own ``fit``, or by a kernel."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dask_stability import kernels
from dask_stability.attributes import Attributes
from dask_stability.errors import Unsupported
from dask_stability.kernels import EstimatorFit, Features, Kernel, UsersFeatures
from dask_stability.kernels.base import Fitted, unless_refused
from dask_stability.study.outcomes import Outcome, check_finite
from dask_stability.study.plan import Array, Cell
from dask_stability.study.resampling.base import Draw, stacked
from dask_stability.study.sample import Sample
from dask_stability.study.tables import Table, copy_of


@dataclass(frozen=True)
class Fits:
    """The fits of some draws. A kernel leaves no ``models``, and gives what is wanted of them."""

    draws: Sequence[Draw]
    predictions: Array  # a fit to a row, at the points of every table in turn
    models: Sequence[Any] = ()
    leverage: Sequence[Array | None] = ()
    attributes: Sequence[Attributes] = ()


class OldFault(NamedTuple):
    """What release 0.2.0, which wrote format 2, did wrong in the refits of some model."""

    words: str  # that follow "the release that began it"
    spoilt_all: bool  # or else only a replay of every refit can tell


class Fitter(ABC):
    @abstractmethod
    def fit(self, draws: Sequence[Draw]) -> Fits:
        """Fit the draws, leaving out any that this fitter declines."""


@dataclass(frozen=True, kw_only=True)
class OwnFit(Fitter):
    """Calls the estimator's own ``fit``. It declines nothing, and is what a kernel must equal."""

    estimator: Any
    sample: Sample
    outcome: Outcome
    threads: int = 1
    position: int = 0  # among the job's candidates

    @abstractmethod
    def fit_model(self, draw: Draw) -> Any:
        """Return the estimator, fitted."""

    @abstractmethod
    def kernel_model(self) -> Any:
        """The unfitted model that a kernel would fit to each draw; or else `Unsupported`."""

    def kernels(self) -> list[Kernel]:
        """The kernels that can fit ``kernel_model``, the best first; or else `Unsupported`."""
        if not self.outcome.has_kernels:
            raise Unsupported("kernels give only predict and predict_proba")
        return kernels.find(self.kernel_model(), self.sample)

    def features(self) -> Features:
        """The table that a kernel is given; or else `Unsupported`."""
        return UsersFeatures.of(self.sample)

    def in_cell(self, cell: Cell) -> "OwnFit":
        """This fitter, or one for the table that this cell of the plan has to itself."""
        return self

    def apart_from(self, parameter: str) -> str | None:
        """A digest of the model without this parameter; None if its fits are never shared."""
        return None

    def prepared(self, trials: Sequence[Draw] = (), fitted: Any = None) -> Fitter:
        """A fitter that does a pipeline's preprocessing from counts; or else `Unsupported`.

        It must preprocess the ``trials`` as the pipeline does. ``fitted`` is the first one's model.
        """
        raise Unsupported()

    def trial(self, fitted: Any, draw: Draw, predictions: Array | None = None) -> EstimatorFit:
        """What a kernel must reproduce of a model that ``fit_model`` made."""
        if predictions is not None and self.outcome.predicts_like_a_kernel:
            return EstimatorFit(fitted, predictions)
        each = [self.outcome.like_a_kernel(fitted, table) for table in self.points(draw)]
        return EstimatorFit(fitted, np.concatenate(each))

    def for_trials(self) -> "OwnFit":
        """This fitter, or a cheaper one that is as good a test of a kernel."""
        return self

    def seeded(self, draws: Sequence[Draw]) -> Sequence[Draw]:
        """The draws, each with the seeds that the kernel's model would have."""
        return draws

    def as_fitted(self, draw: Draw, fitted: Any) -> Draw:
        """The draw that a fit really had, where the estimator makes its own."""
        return draw

    def points(self, draw: Draw) -> list[Table]:
        # Always copies, as a step with copy=False would change the points for every later refit.
        return [copy_of(table) for table in self.sample.points]

    def for_pilot(self, cores: int) -> "OwnFit":
        """This fitter, for a fit that has ``cores`` to itself."""
        return self

    def check(self, first: Draw, fitted: Any) -> None:
        """Refuse an estimator whose refits would silently be another model's."""

    def fault_in_format_2(self) -> OldFault | None:
        """Why this model's refits in a store of that format may not be those of today."""
        return None

    def fit(self, draws: Sequence[Draw]) -> Fits:
        models = [self.fit_model(draw) for draw in draws]
        pairs = list(zip(draws, models, strict=True))
        predictions = np.array([self.predict(model, draw) for draw, model in pairs])
        return Fits([self.as_fitted(*pair) for pair in pairs], predictions, models=models)

    def predict(self, model: Any, draw: Draw) -> Array:
        return np.concatenate([self.outcome.predict(model, table) for table in self.points(draw)])


class Stages:
    """One fit for the cells of a task that differ only in size, such as ``n_estimators``."""

    def __init__(self, kernels: Iterable[Kernel]) -> None:
        by_size = {kernel.size: kernel for kernel in kernels}
        self.sizes, self.largest = list(by_size), by_size[max(by_size)]
        self._fits: dict[int, dict[int, Fitted]] = {}  # by refit, then size

    def fit(self, kernel: Kernel, features: Features, draws: Sequence[Draw]) -> list[Fitted | None]:
        """What ``kernel`` would give. It fits for itself any draw that the largest declines."""
        fits = []
        for draw in draws:
            if draw.refit not in self._fits:
                found = unless_refused(self.largest.fit_sizes, features, draw, self.sizes)
                self._fits[draw.refit] = found or {}
            stage = self._fits[draw.refit].get(kernel.size)
            fits.append(stage or kernel.attempt(features, [draw])[0])
        return fits


@dataclass(frozen=True)
class KernelFit(Fitter):
    """Has a kernel make the fits of an `OwnFit`."""

    kernel: Kernel
    own: OwnFit
    wants_leverage: bool
    stages: Stages | None = None
    further_set: str = ""  # the name of the draws' set, unless that is the main one

    def fit(self, draws: Sequence[Draw]) -> Fits:
        seeded = self.own.seeded(draws) if self.kernel.is_seeded else draws
        if self.further_set:  # kernels cache work by key, and two sets may use the same keys
            seeded = [draw._replace(key=(self.further_set, draw.key)) for draw in seeded]
        features = self.own.features()
        if self.stages:
            found = self.stages.fit(self.kernel, features, seeded)
        else:
            found = self.kernel.attempt(features, seeded, leverage=self.wants_leverage)
        if wanted := self.own.sample.recorded:
            found = [f if f and f.attributes and f.attributes.has(wanted) else None for f in found]
        accepted = [fitted for fitted in found if fitted]
        if not accepted:
            return Fits([], np.empty(0))
        if len(accepted) < len(draws):
            draws = [draw for draw, fitted in zip(draws, found, strict=True) if fitted]
            found = list(accepted)
        predictions = stacked(found, "predictions")  # which a kernel may have stacked already
        check_finite(predictions)
        leverage = [fitted.leverage for fitted in accepted]
        attributes = [fitted.attributes for fitted in accepted if fitted.attributes]
        predictions = self.own.outcome.from_kernel(predictions)
        return Fits(draws, predictions, leverage=leverage, attributes=attributes)
