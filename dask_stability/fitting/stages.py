"""One fit for all the cells of a grid that differ only in size, such as ``n_estimators``."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from dask_stability.errors import Unsupported
from dask_stability.kernels import Features, Fitted, Kernel
from dask_stability.study.resampling.base import Draw


class Stages:
    """Keeps each refit's predictions at every size, for as long as one task lasts."""

    def __init__(self, kernels: Iterable[Kernel]) -> None:
        self.kernels = sorted(kernels, key=lambda kernel: kernel.size)
        self.sizes = sorted({kernel.size for kernel in self.kernels})
        self._fits: dict[int, dict[int, Fitted]] = {}  # by refit, then size

    def fit(self, kernel: Kernel, features: Features, draws: Sequence[Draw]) -> list[Fitted | None]:
        """What ``kernel`` would give. It fits for itself any draw that the largest declines."""
        return [
            self._of_draw(features, draw).get(kernel.size) or kernel.attempt(features, [draw])[0]
            for draw in draws
        ]

    def _of_draw(self, features: Features, draw: Draw) -> dict[int, Fitted]:
        if draw.refit not in self._fits:
            largest, fits = self.kernels[-1], None
            with suppress(Unsupported):
                largest.admit(features)
                fits = largest.stages(features, draw, self.sizes)
            self._fits[draw.refit] = dict(zip(self.sizes, fits, strict=True)) if fits else {}
        return self._fits[draw.refit]
