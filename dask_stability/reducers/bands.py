"""Run NumPy functions over the tensor of predictions, a band at a time.

A *band* is all refits of some points (`reduce_points`), or all points of some refits
(`map_refits`). Dimensions that a reducer does not name, such as ``candidate``, are looped over.
"""

import operator
import uuid
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from dask.base import unpack_collections
from dask.core import flatten
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef

from dask_stability.errors import InputError
from dask_stability.study.plan import Array

_BAND_BYTES = 32 * 2**20  # of an array in memory, so that a band's temporaries stay small
_FAN_IN = 8  # the most sums that one task adds
#: How the names of the tasks that each reduce one band of points begin.
_BAND_SUMS = "band-sums"


class Sums(dict[str, Any]):
    """What some points contribute. Adding two adds their arrays and joins their lists."""

    def __add__(self, other: "Sums") -> "Sums":
        return Sums({name: value + other[name] for name, value in self.items()})


def require(dataset: Any, name: str, otherwise: str) -> xr.DataArray:
    """Return a variable, or say what the result lacks."""
    if not isinstance(dataset, xr.Dataset):
        raise InputError(
            f"Expected the Dataset of an audit or a search; got {type(dataset).__name__}."
        )
    if name not in dataset.variables:
        raise InputError(otherwise)
    return dataset[name]


def check_two_refits(array: xr.DataArray) -> None:
    """Refuse a selection with no two refits to compare."""
    if (n_refits := array.sizes.get("refit", 1)) < 2:
        raise InputError(f"At least 2 refits are needed; got {n_refits}.")


def _unique_name(name: str) -> str:
    return f"{name}-{uuid.uuid4().hex}"


def _boxed(value: Any, ndim: int) -> Array:
    """Any object as an array of one element, which Dask can pass on as a chunk."""
    box = np.empty((1,) * ndim, object)
    box.flat[0] = value
    return box


def _contribute(function: Any, n_loops: Sequence[int], *blocks: Array) -> Array:
    # Dask hands over a selected scalar bare. Looped dimensions come first, with a length of 1.
    arrays = zip(map(np.asarray, blocks), n_loops, strict=True)
    sums = function(*(array.reshape(array.shape[n:]) for array, n in arrays))
    return _boxed(Sums(sums), n_loops[0] + 1)


def _finish(function: Any, boxes: Sequence[Array]) -> Array:
    total = reduce(operator.add, (box.flat[0] for box in boxes))
    return _boxed(function(total), boxes[0].ndim)


def _pick(name: str, dtype: Any, box: Array) -> Array:
    value = np.asarray(box.flat[0][name], dtype)
    return value.reshape((1,) * (box.ndim - 1) + value.shape)


def _operands(
    arrays: Sequence[xr.DataArray], core: Sequence[str], loops: Sequence[Any], along: str
) -> tuple[list[Any], list[int]]:
    """Return arguments for ``blockwise``, and how many looped dimensions each array starts with."""
    operands: list[Any] = []
    n_loops, band_lengths = [], None  # the first array that lies along the bands sets them
    for array in arrays:
        own = [dim for dim in loops if dim in array.dims]
        variable = array.variable.transpose(*own, *(dim for dim in core if dim in array.dims))
        data = variable.data
        if not isinstance(data, da.Array):
            step = max(1, _BAND_BYTES * variable.sizes.get(along, 1) // max(variable.nbytes, 1))
            chunks = [(band_lengths or step) if dim == along else -1 for dim in variable.dims]
            data = da.from_array(data, tuple(chunks), name=False)
        wanted: dict[int, Any] = {axis: (1,) * data.shape[axis] for axis in range(len(own))}
        if along in variable.dims:
            axis = variable.dims.index(along)
            band_lengths = band_lengths or data.chunks[axis]
            wanted[axis] = band_lengths
        if any(data.chunks[axis] != lengths for axis, lengths in wanted.items()):
            data = data.rechunk(wanted)
        operands += [data, variable.dims]
        n_loops.append(len(own))
    return operands, n_loops


def _blockwise(
    function: Any, name: str, dims: Any, *operands: Any, dtype: Any, **options: Any
) -> Any:
    meta = np.empty((0,) * len(dims), dtype)
    options |= {"name": _unique_name(name), "meta": meta, "align_arrays": False}
    options.setdefault("concatenate", True)
    return da.blockwise(function, tuple(dims), *operands, **options)


def _coordinates_along(array: xr.DataArray, dims: Any) -> xr.Coordinates:
    """The coordinates of ``array`` that need no other dimension than ``dims``."""
    others = [name for name, coord in array.coords.variables.items() if set(coord.dims) - set(dims)]
    return array.coords.to_dataset().drop_vars(others).coords


def reduce_points(
    arrays: Sequence[xr.DataArray],
    contribute: Callable[..., Mapping[str, Any]],
    finish: Callable[[Sums], Mapping[str, Any]],
    outputs: Mapping[str, Mapping[str, int]],
    core: Sequence[str] = ("refit", "point", "classes"),
    counts: Collection[str] = (),
) -> xr.Dataset:
    """Add up what each band of points contributes, then ``finish`` the total, lazily.

    ``contribute`` gets one block of each array, with its ``core`` dimensions in that order.
    ``outputs`` gives the dimensions and sizes of each array that ``finish`` returns, and
    ``counts`` names those that are whole numbers.
    """
    first = arrays[0]
    if first.sizes.get("point", 0) == 0:
        raise InputError("No points are selected. Keep the dimension, as in .isel(point=[0]).")
    loops = [dim for dim in first.dims if dim not in core]
    operands, n_loops = _operands(arrays, core, loops, "point")
    boxes = [*loops, "point"]
    each = partial(_contribute, contribute, n_loops)
    parts = _blockwise(each, _BAND_SUMS, boxes, *operands, dtype=object, adjust_chunks={"point": 1})
    if parts.numblocks[-1] > _FAN_IN:
        parts = parts.sum(axis=-1, keepdims=True, dtype=object, split_every=_FAN_IN)
    ends, last = [*loops, "total"], partial(_finish, finish)
    options: dict[str, Any] = {"new_axes": {"total": 1}, "concatenate": False}
    total = _blockwise(last, "finish", ends, parts, boxes, dtype=object, **options)
    variables = {}
    for name, sizes in outputs.items():
        dims, dtype = [*loops, *sizes], np.int64 if name in counts else np.float64
        pick = partial(_pick, name, dtype)
        data = _blockwise(pick, name, dims, total, ends, dtype=dtype, new_axes=sizes)
        variables[name] = xr.Variable(dims, data)
    used = {dim for variable in variables.values() for dim in variable.dims}
    return xr.Dataset(variables, _coordinates_along(first, used))


def across_refits(array: xr.DataArray, function: Callable[[Array], Array]) -> xr.DataArray:
    """Apply ``function`` to all refits of each band of points; it drops the first axis."""
    dims = [dim for dim in array.dims if dim != "refit"]
    operands, _ = _operands([array], ["refit", *map(str, dims)], [], "point")
    data = _blockwise(function, "across", dims, *operands, dtype=array.dtype)
    return xr.DataArray(data, _coordinates_along(array, dims), dims)


def _each_refit(
    function: Any, n_loops: Sequence[int], by_refit: Sequence[bool], *blocks: Any
) -> Array:
    """Join chunks a refit at a time, which halves the memory and keeps a row in the cache."""
    operands = list(zip(blocks, n_loops, by_refit, strict=True))
    shared = [None if own else _joined(tiles, (0,) * n) for tiles, n, own in operands]
    first = blocks[0]
    while isinstance(first, list):
        first = first[0]
    rows = []
    for refit in range(first.shape[n_loops[0]]):
        arrays = (
            _joined(tiles, (*(0,) * n, refit)) if own else array
            for (tiles, n, own), array in zip(operands, shared, strict=True)
        )
        rows.append(function(*arrays))
    return np.array(rows, np.float64)[(None,) * n_loops[0]]


def _joined(tiles: Any, leading: tuple[int, ...], axis: int = 0) -> Array:
    """Take one position on the leading axes of each tile, and join what is left.

    ``tiles`` are in nested lists, with one level for each axis that is left.
    """
    if not isinstance(tiles, list):
        index: Any = *leading, ...
        return np.asarray(tiles)[index]
    parts = [_joined(tile, leading, axis + 1) for tile in tiles]
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis)


def read_again(array: Any) -> Any:
    """The same array under new task keys, so that Dask reads its chunks a second time.

    Shared by two reducers that go through them in different orders, all would stay in memory.
    The public route, ``dask.graph_manipulation.clone``, loses dependencies.
    """
    graph, token = dict(array.dask), uuid.uuid4().hex
    tasks = {k: t for k, t in graph.items() if isinstance(k, tuple) and hasattr(t, "dependencies")}
    keys = {key: (f"{key[0]}-{token}", *key[1:]) for key in tasks}
    if not all((array.name, *block) in keys for block in np.ndindex(array.numblocks)):
        return array  # in memory already
    for key, task in tasks.items():
        renamed = {needed: keys[needed] for needed in task.dependencies if needed in keys}
        graph[keys[key]] = task.substitute(renamed, key=keys[key])
    meta = np.empty((0,) * array.ndim, array.dtype)
    return da.Array(graph, f"{array.name}-{token}", array.chunks, meta=meta)


def map_refits(
    arrays: Sequence[xr.DataArray], function: Callable[..., Any], sizes: Mapping[str, int]
) -> xr.DataArray:
    """Apply ``function`` to each refit's whole row, or to the one row of the original fit."""
    first = arrays[0]
    if "refit" not in first.dims:
        as_one_refit = [first.expand_dims("refit"), *arrays[1:]]
        return map_refits(as_one_refit, function, sizes).squeeze("refit")
    core = "refit", "point", "classes", "step"
    loops = [dim for dim in first.dims if dim not in core]
    operands, n_loops = _operands(arrays, core, loops, "refit")
    by_refit = ["refit" in array.dims for array in arrays]
    # The operands alternate: an array, then its dimensions.
    for position in np.flatnonzero(by_refit):
        if len(operands[2 * position].chunks[n_loops[position]]) > 1:
            operands[2 * position] = read_again(operands[2 * position])
    kept = [*loops, "refit"]
    # Each array's other dimensions get names of its own, or Dask repeats one that has fewer tiles.
    for at in range(1, len(operands), 2):
        operands[at] = tuple(dim if dim in kept else f"{dim} {at}" for dim in operands[at])
    axes = {f"new {dim}": size for dim, size in sizes.items()}
    each = partial(_each_refit, function, n_loops, by_refit)
    data = _blockwise(
        each, "refits", [*kept, *axes], *operands, dtype=float, new_axes=axes, concatenate=False
    )
    dims = [*kept, *sizes]
    return xr.DataArray(data, _coordinates_along(first, dims), dims)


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
    _join_bands(graph, {n for n in layers.layers if n.startswith(_BAND_SUMS) and n not in earlier})
    name = _unique_name("together")
    graph[name] = Task(name, list, _references(keys))
    computed = Delayed(name, graph).compute(optimize_graph=False)
    finishers = (collection.__dask_postcompute__() for collection in collections)
    return repack(
        [finish(parts, *more) for (finish, more), parts in zip(finishers, computed, strict=True)]
    )


def _references(keys: Any) -> Any:
    return List(*map(_references, keys)) if isinstance(keys, list) else TaskRef(keys)


def _join_bands(graph: dict[Any, Any], names: set[str]) -> None:
    """Merge the named tasks that read the same band, so that it is read once and then freed."""
    bands, name = defaultdict(list), _unique_name("band")
    for key in graph:
        if isinstance(key, tuple) and key[0] in names:
            bands[(name, *key[1:])].append(key)
    for band, keys in bands.items():
        graph[band] = Task(band, list, List(*(graph[key] for key in keys)))
        for position, key in enumerate(keys):
            graph[key] = Task(key, operator.getitem, TaskRef(band), position)
