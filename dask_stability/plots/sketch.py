"""A plot before it is computed, so that several can share one reading of the predictions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import dask
from matplotlib.axes import Axes

from dask_stability.plots import style


@dataclass(frozen=True)
class Sketch:
    """The lazy figures that a plot ``needs``, and what will ``draw`` them, given axes first."""

    needs: tuple[Any, ...]
    draw: Callable[..., Axes]

    def plot(self, ax: Axes | None) -> Axes:
        figures = dask.compute(*self.needs)
        return self.draw(style.axes(ax), *figures)
