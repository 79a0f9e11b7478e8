"""A run's predictions in the driver's memory, for calls that give no store."""

import uuid
from collections.abc import Mapping
from typing import Any

import dask.array as da
import numpy as np

from dask_stability.store.layout import Positions
from dask_stability.store.manifest import Manifest
from dask_stability.store.tensor import Tensor
from dask_stability.study.plan import ORIGINAL, Array, Block, KnownArray, Record


class MemoryTensor(Tensor):
    """One NumPy array per field: the axes of a cell, refits, then the field's own dimensions."""

    def __init__(self, manifest: Manifest, known: dict[str, KnownArray], capacity: int) -> None:
        super().__init__(manifest, known)
        self.arrays = {}
        for name, field in self.layout.fields.items():
            refits = (*self.layout.axes.values(), capacity) if field.per_refit else (1,)
            shape = len(manifest.entries), *refits, *field.shape
            self.arrays[name] = np.empty(shape, field.dtype)

    def keep(self, block: Block, values: Mapping[str, Array], record: Record) -> None:
        start = 0 if block.number == ORIGINAL else block.number * self.layout.refits_per_chunk
        stop = start + record.count
        for name, rows in values.items():
            self.arrays[name][block.cell][stop - len(rows) : stop] = rows
        self.records[block] = record

    def _source(self, name: str, positions: Positions, refits: Array) -> Array:
        values, per_refit = self.arrays[name], self.layout.fields[name].per_refit
        wanted: list[Any] = [*positions, refits] if per_refit else [positions[0]]
        views = list(map(_as_slice, wanted))  # taken first, so that less is copied
        values = values[*(view or slice(None) for view in views)]
        for axis, (chosen, view) in enumerate(zip(wanted, views, strict=True)):
            if view is None:
                values = values[*[slice(None)] * axis, chosen]
        values = values if per_refit else values[:, 0]
        return values if self.layout.has_grid else values[0, ...]

    def _lazy(self, name: str, values: Array, chunks: tuple[int, ...]) -> da.Array:
        # Views, where dask.array.from_array would copy the whole tensor.
        token, tiles = f"{name}-{uuid.uuid4().hex}", da.core.normalize_chunks(chunks, values.shape)
        places = zip(np.ndindex(*map(len, tiles)), da.core.slices_from_chunks(tiles), strict=True)
        graph = {(token, *at): np.asarray(values[where]) for at, where in places}
        return da.Array(graph, token, tiles, meta=np.empty((0,) * values.ndim, values.dtype))


def _as_slice(chosen: Any) -> slice | None:
    """Consecutive positions need no copy."""
    first = int(chosen[0]) if len(chosen) else 0
    is_run = np.array_equal(chosen, np.arange(first, first + len(chosen)))
    return slice(first, first + len(chosen)) if is_run else None
