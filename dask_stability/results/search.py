"""A search's finished members as the Dataset that users study."""

from typing import Any

import pandas as pd
import xarray as xr

from dask_stability.results.common import base_dataset, described
from dask_stability.results.member_kinds import kind_of_members
from dask_stability.store import Selection


def search_dataset(selection: Selection, index: pd.Index | None = None) -> xr.Dataset:
    coords: dict[str, Any] = {}
    if "leverage" in selection.variables:
        kinds = [kind_of_members(entry.candidate.model) for entry in selection.entries]
        has_grid = selection.manifest.layout.has_grid
        coords["member_kind"] = ("candidate", kinds) if has_grid else kinds[0]
    variables: dict[str, Any] = dict(selection.variables)
    if "sample_weight" in selection.known:
        variables["sample_weight"] = tuple(selection.known["sample_weight"])
    search = base_dataset(selection, variables=variables, coords=coords, index=index)
    choice = selection.manifest.remarks.get("choice", {})  # of the last search, if one made it
    attrs = {"cv": selection.manifest.attrs["cv"]} | choice
    return described(search.assign_attrs({k: v for k, v in attrs.items() if v is not None}))
