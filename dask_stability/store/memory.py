"""A run's predictions in the driver's memory, for calls that give no store."""

import uuid
from collections.abc import Mapping, Sequence

import dask.array as da
import numpy as np

from dask_stability.plan import Array, Block, Label, Record
from dask_stability.store.manifest import Manifest
from dask_stability.store.tensor import Tensor


class MemoryTensor(Tensor):
    """One NumPy array per field: candidate, split, refit, then the field's own dimensions."""

    def __init__(self, manifest: Manifest, labels: dict[str, Label], capacity: int) -> None:
        super().__init__(manifest, labels)
        self.arrays = {}
        for name, field in self.layout.fields.items():
            refits = (self.layout.n_splits or 1, capacity) if field.per_refit else (1, 1)
            self.arrays[name] = np.empty(
                (len(manifest.entries), *refits, *field.shape), field.dtype
            )

    def keep(self, block: Block, values: Mapping[str, Array], record: Record) -> None:
        stop = max(block.number, 0) * self.layout.refits_per_chunk + record.count
        for name, rows in values.items():
            self.arrays[name][block.candidate, block.split, stop - len(rows) : stop] = rows
        self.records[block] = record

    def _source(self, name: str, candidates: Sequence[int], refits: Array) -> Array:
        values = self.arrays[name]
        if self.layout.fields[name].per_refit:
            has_gaps = len(refits) > 0 and refits[-1] >= len(refits)
            values = values.take(refits, axis=2) if has_gaps else values[:, :, : len(refits)]
        has_axis = self.layout.leading(name, 0, 1, 2)
        return values.squeeze(tuple({0, 1, 2} - set(has_axis)))

    def _lazy(self, name: str, values: Array, chunks: tuple[int, ...]) -> da.Array:
        # Views, where dask.array.from_array would copy the whole tensor.
        token, tiles = f"{name}-{uuid.uuid4().hex}", da.core.normalize_chunks(chunks, values.shape)
        places = zip(np.ndindex(*map(len, tiles)), da.core.slices_from_chunks(tiles), strict=True)
        graph = {(token, *at): np.asarray(values[where]) for at, where in places}
        return da.Array(graph, token, tiles, meta=np.empty((0,) * values.ndim, values.dtype))
