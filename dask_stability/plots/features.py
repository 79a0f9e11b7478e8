"""Which predictors the refits select, and what values they give them."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from dask_stability.attributes.names import for_readers
from dask_stability.docstrings import documented
from dask_stability.errors import check_count, check_option
from dask_stability.plots import style
from dask_stability.plots.style import Sketch
from dask_stability.reducers.structure import (
    along_features,
    feature_stability,
    most_notable,
    selects,
)
from dask_stability.reducers.views import Result, as_dataset

_LONGEST_NAME = 30  # characters, which leave the bars most of the width
_UNITS = {"coefficients": "Coefficient", "importances": "Importance"}


@documented
def plot_feature_stability(
    result: Result,
    ax: Axes | None = None,
    *,
    show: str = "auto",
    max_features: int = 20,
    recorded: str | None = None,
) -> Axes:
    """Plot how often each predictor is selected, or the range of its values over the refits.

    $parameters
    result : Audit or xarray.Dataset
        An audit of one model that recorded coefficients or importances. With coefficients for
        several classes or outputs, select one first, as in ``audit.sel(classes="a")``.
    show : {"auto", "selection", "range"}
        ``"selection"`` gives each predictor a bar as long as its selection frequency, divided by
        sign. ``"range"`` shows the middle 95% of its values, and the original's. ``"auto"`` shows
        the selection if the refits select, on average, under 90% of the predictors.
    max_features : int
        How many predictors to show: those most often selected, or with the largest values.

    $axes

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Lasso
    >>> from dask_stability import bootstrap_predictions
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> audit = bootstrap_predictions(Lasso(), X, y, random_state=0, record="coefficients")
    >>> plot_feature_stability(audit, Figure().add_subplot()).get_xlabel()
    'Share of refits that select it'
    """
    result = as_dataset(result)
    check_option("show", show, ("auto", "selection", "range"))
    check_count("max_features", max_features, 1)
    return features(result, show=show, max_features=max_features, recorded=recorded).plot(ax)


def features(
    result: xr.Dataset, *, show: str, max_features: int, recorded: str | None = None
) -> Sketch:
    stability = feature_stability(result, recorded=recorded)
    refits = along_features(result, recorded)[0]
    n_negative, n_counted = (refits < 0).sum("refit"), refits.count("refit")
    stability["negative"] = n_negative.variable / n_counted.variable.clip(min=1)
    stability = style.only_one_along(stability, set(stability.dims) - {"feature"})
    names = for_readers(stability["feature"].values, result.attrs.get("feature_prefixes", []))
    stability = stability.assign_coords(feature=names)

    def draw(ax: Axes, stability: xr.Dataset) -> Axes:
        by_selection = show == "selection" or (show == "auto" and selects(stability))
        shown = most_notable(stability, by_selection=by_selection)
        n_features, shown = shown.sizes["feature"], shown.isel(feature=slice(max_features))
        rows = np.arange(shown.sizes["feature"])
        label = (_draw_selection if by_selection else _draw_ranges)(ax, rows, shown)
        names = [style.shorten(name, _LONGEST_NAME) for name in shown["feature"].values]
        ax.set_yticks(rows, names, fontsize="small", **style.PLAIN)
        ax.set_ylim(len(rows) - 0.4, -0.6)
        caption = f"The first {len(rows)} of {n_features:,} predictors" * (len(rows) < n_features)
        if favours := stability.attrs.get("favours"):
            label += f" (positive favours {style.shorten(favours, _LONGEST_NAME)})"
        style.finish(ax, label, caption, legend=None)
        options: dict[str, Any] = {"ncols": 3, "frameon": False, "columnspacing": 1.2}
        ax.legend(loc="lower right", bbox_to_anchor=(1, 1), fontsize="small", **options)
        return ax

    return Sketch((stability,), draw)


def _draw_selection(ax: Axes, rows: Any, shown: xr.Dataset) -> str:
    negative = shown["negative"].values
    positive = shown["selection_frequency"].values - negative
    ax.barh(rows, positive, height=0.7, color=style.BLUE, label="Positive")
    if negative.any():
        ax.barh(rows, negative, height=0.7, left=positive, color=style.ORANGE, label="Negative")
    in_original = rows[shown["original"].values != 0]
    ax.scatter([1.03] * len(in_original), in_original, s=14, c="black", label="In the original")
    ax.set_xlim(0, 1.06)
    return "Share of refits that select it"


def _draw_ranges(ax: Axes, rows: Any, shown: xr.Dataset) -> str:
    ax.hlines(rows, shown["lower"], shown["upper"], colors=style.SKY, lw=5, label="95% of refits")
    ax.scatter(shown["original"], rows, s=14, c="black", zorder=3, label="Original")
    ax.axvline(0, color=style.GREY, lw=0.8)
    return _UNITS.get(shown.attrs["recorded"], shown.attrs["recorded"])
