"""Compute several reducers from one reading of the predictions.

Given them all, Dask reads each tile once too. But it may see one reducer through before it starts
the next, and so hold the whole tensor. Here one task serves every reducer for a band of points.
"""

import operator
from collections import defaultdict
from typing import Any

import xarray as xr
from dask.base import unpack_collections
from dask.core import flatten
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef

from dask_stability.reducers.bands import BAND_SUMS, unique_name


def compute_together(audit: xr.Dataset, *results: Any) -> tuple[Any, ...]:
    """As ``dask.compute``, for results that come from ``audit`` and not from one another."""
    collections, repack = unpack_collections(*results)
    if not collections:
        return results
    keys = [collection.__dask_keys__() for collection in collections]
    layers = HighLevelGraph.merge(*(collection.__dask_graph__() for collection in collections))
    graph = layers.cull(set(flatten(keys))).to_dict()
    # A reducer that the audit itself rests on, as for a mask, must run before the others.
    earlier = getattr(audit.__dask_graph__(), "layers", {})
    _join_bands(graph, {n for n in layers.layers if n.startswith(BAND_SUMS) and n not in earlier})
    name = unique_name("together")
    graph[name] = Task(name, list, _references(keys))
    computed = Delayed(name, graph).compute(optimize_graph=False)
    finishers = (collection.__dask_postcompute__() for collection in collections)
    return repack(
        [finish(parts, *more) for (finish, more), parts in zip(finishers, computed, strict=True)]
    )


def _references(keys: Any) -> Any:
    return List(*map(_references, keys)) if isinstance(keys, list) else TaskRef(keys)


def _join_bands(graph: dict[Any, Any], names: set[str]) -> None:
    """Make one task of those that have one of these names and the same position."""
    bands, name = defaultdict(list), unique_name("band")
    for key in graph:
        if isinstance(key, tuple) and key[0] in names:
            bands[(name, *key[1:])].append(key)
    for band, keys in bands.items():
        graph[band] = Task(band, list, List(*(graph[key] for key in keys)))
        for position, key in enumerate(keys):
            graph[key] = Task(key, operator.getitem, TaskRef(band), position)
