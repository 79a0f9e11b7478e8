"""One fit for all the cells of a grid that differ only in size, such as ``n_estimators``."""

from collections.abc import Iterable, Sequence

from dask_stability.kernels.base import Fitted, Kernel, unless_refused
from dask_stability.kernels.features import Features
from dask_stability.study.resampling.base import Draw


class Stages:
    """Keeps each refit's predictions at every size, for as long as one task lasts."""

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
