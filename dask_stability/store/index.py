"""A pandas index as plain arrays that a store can hold, and back."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from dask_stability.study.plan import KnownArray


def _label_name(level: int, n_levels: int) -> str:
    return "point" if n_levels == 1 else f"point_level_{level}"


def from_index(index: pd.Index) -> tuple[dict[str, KnownArray], list[dict[str, Any]]]:
    """Return one label per level, and each level's name and time zone. Odd types become text."""
    labels, levels = {}, []
    for number in range(index.nlevels):
        level = index.get_level_values(number)
        zone = getattr(level, "tz", None)
        values = np.asarray(level.tz_convert(None) if zone else level)
        if values.dtype.kind == "O":
            values = np.asarray(pd.Index(values).infer_objects())
        if values.dtype.kind not in "biufmM":
            values = np.array([str(value) for value in level], object)
        labels[_label_name(number, index.nlevels)] = KnownArray(("point",), values)
        levels.append(
            {"name": None if level.name is None else str(level.name), "zone": zone and str(zone)}
        )
    return labels, levels


def to_index(labels: Mapping[str, KnownArray], levels: list[dict[str, Any]]) -> pd.Index:
    """Undo ``from_index``."""
    indexes = []
    for number, level in enumerate(levels):
        values = labels[_label_name(number, len(levels))].values
        index = pd.Index(values, name=level["name"])
        indexes.append(
            index.tz_localize("UTC").tz_convert(level["zone"]) if level["zone"] else index
        )
    return indexes[0] if len(indexes) == 1 else pd.MultiIndex.from_arrays(indexes)


def point_coordinates(index: pd.Index, taken: Collection[str]) -> Any:
    """Return ``index`` as the coordinates of ``point``; level names keep clear of ``taken``."""
    if not isinstance(index, pd.MultiIndex):
        return {"point": index.rename("point")}
    names = [
        name if isinstance(name, str) and name not in {*taken, "point"} else f"point_level_{number}"
        for number, name in enumerate(index.names)
    ]
    return xr.Coordinates.from_pandas_multiindex(index.set_names(names), "point")
