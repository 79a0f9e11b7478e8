"""What the plots share: colours, axes, and users' words kept as plain text."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import dask
import xarray as xr
from matplotlib.axes import Axes

from dask_stability.errors import InputError
from dask_stability.reducers.views import is_out_of_bag, predictions_of, study_of

# Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN = "#0072B2", "#E69F00", "#009E73"
RED, PINK, SKY = "#D55E00", "#CC79A7", "#56B4E9"
SERIES = BLUE, ORANGE, GREEN, RED, PINK, SKY
GREY, PALE_GREY = "#767676", "#C8C8C8"
_LONGEST_CLASS = 24  # characters of its name that fit along an axis
MAPE = "Mean absolute prediction error (MAPE)"
#: Without these, Matplotlib reads a "$" in a class or column name as mathematics.
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}


def axes(ax: Axes | None) -> Axes:
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=(6, 4.4), layout="constrained")[1]
    return ax


def finish(ax: Axes, x: str, y: str, legend: str | None = "best") -> Axes:
    """Label the axes, and gather the labelled artists into a legend."""
    ax.set_xlabel(x, **PLAIN)
    ax.set_ylabel(y, **PLAIN)
    ax.spines[["top", "right"]].set_visible(False)
    if legend:
        box = ax.legend(loc=legend, fontsize="small", framealpha=0.85, edgecolor="none")  # type: ignore[call-overload]
        for text in box.get_texts():
            text.set(**PLAIN)
    return ax


def shorten(text: Any, width: int) -> str:
    text = str(text)
    return text if len(text) <= width else text[: width - 1] + "…"


def legend_name(text: Any, width: int) -> str:
    """Shorten a label, and keep a legend from skipping one that is empty or starts with "_"."""
    name = shorten(text, width)
    return f" {name}" if name[:1] in ("", "_") else name


def quantity(audit: xr.Dataset, event: Any) -> str:
    """Name what is predicted; ``event`` is None unless that is a class's probability."""
    is_long = len(str(event)) > _LONGEST_CLASS
    return study_of(audit).prediction_name(shorten(event, _LONGEST_CLASS) if is_long else event)


def reference(audit: xr.Dataset, what: str) -> str:
    """Name what the refits are compared with."""
    if not is_out_of_bag(audit):
        return f"Original {what}"
    return "Commonest out-of-bag class" if what == "class" else f"Mean out-of-bag {what}"


def refitted(audit: xr.Dataset) -> str:
    return "out-of-bag refits" if is_out_of_bag(audit) else "refits"


def one_model(audit: xr.Dataset, keep: str | None = None) -> xr.Dataset:
    """A plot shows one candidate, output and horizon, unless it can ``keep`` that dimension."""
    dims = set(_CHOSEN_BY) & set(predictions_of(audit)[0].dims)
    return only_one_along(audit, dims - {keep})


_CHOSEN_BY = {"candidate": "model", "output": "output", "horizon": "horizon"}


def only_one_along(result: xr.Dataset, dims: Iterable[Any]) -> xr.Dataset:
    """Drop these dimensions, or ask the user to choose where one has several values."""
    for dim in sorted(dims):
        if result.sizes[dim] > 1:
            first = result[dim].values.tolist()[0]
            choice = f"sel({dim}={first!r})" if isinstance(first, str) else f"isel({dim}=0)"
            raise InputError(
                f"The audit has {result.sizes[dim]} values along {dim!r}. Choose one, as in "
                f"audit.{choice}"
                + (f"; or in Audit.plot, with {_CHOSEN_BY[dim]}=." if dim in _CHOSEN_BY else ".")
            )
        result = result.squeeze(dim)
    return result


def faintness(n_marks: int, solid: float) -> float:
    """An opacity at which ``n_marks`` overlapping marks still show where they are dense."""
    return float(min(0.6, max(0.02, (solid / n_marks) ** 0.5)))


@dataclass(frozen=True)
class Sketch:
    """A plot whose figures are still lazy, so that a report can compute them with others.

    ``draw`` takes the axes, and then what the plot ``needs``, once that is computed.
    """

    needs: tuple[Any, ...]
    draw: Callable[..., Axes]

    def plot(self, ax: Axes | None) -> Axes:
        figures = dask.compute(*self.needs)
        return self.draw(axes(ax), *figures)
