"""An array-like that reads any slice of a stored field, verifying each chunk that it touches."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from dask_stability.fingerprint import digest
from dask_stability.plan import ORIGINAL, Array, Block, Record
from dask_stability.store.chunks import ChunkFiles


class Reader:
    """The chosen candidates and refits of one field, as their records describe them."""

    def __init__(
        self,
        files: ChunkFiles,
        name: str,
        records: Mapping[Block, Record],
        candidates: Sequence[int],
        refits: Array,
    ) -> None:
        layout, field = files.layout, files.layout.fields[name]
        self.files, self.name, self.candidates = files, name, list(candidates)
        numbers, self.row = np.divmod(refits, layout.refits_per_chunk)
        n_splits = layout.n_splits or 1
        if not field.per_refit:
            numbers, self.row, n_splits = np.array([ORIGINAL]), np.array([0]), 1
        self.numbers, self.block = np.unique(numbers, return_inverse=True)
        # For each block: its row count, then each piece's checksum.
        grid = len(candidates), n_splits, len(self.numbers)
        self.vouchers = np.zeros((*grid, 1 + layout.n_pieces(name)), np.uint32)
        for at in np.ndindex(grid):
            record = records[self._block(*at)]
            self.vouchers[at] = record.count, *record.checksums[name]
        self.axes = layout.leading(name, 0, 1, 2)
        self.shape = layout.leading(name, *grid[:2], len(self.row)) + field.shape
        self.ndim, self.dtype = len(self.shape), np.dtype(field.dtype)
        # Dask caches by name, so the name must change whenever the content might.
        content = [digest(np.ascontiguousarray(part)) for part in (self.vouchers, refits)]
        self.token = digest([files.run_id, files.backend.name, name, self.candidates, content])

    def _block(self, candidate: int, split: int, block: int) -> Block:
        return Block(self.candidates[candidate], split, int(self.numbers[block]))

    def __getitem__(self, key: Any) -> Array:
        key = key if isinstance(key, tuple) else (key,)
        key += (slice(None),) * (self.ndim - len(key))
        slices = [k if isinstance(k, slice) else slice(k, k + 1 or None) for k in key]
        ranges = [np.arange(*s.indices(n)) for s, n in zip(slices, self.shape, strict=True)]
        leading = dict(zip(self.axes, ranges, strict=False))
        candidates, splits, refits = (leading.get(axis, np.array([0])) for axis in range(3))
        own = ranges[len(self.axes) :]
        points = own[0] if own else np.array([0])
        trailing = self.shape[len(self.axes) + 1 :]
        out = np.empty(
            (len(candidates), len(splits), len(refits), len(points), *trailing), self.dtype
        )
        if out.size:
            for i, j in np.ndindex(out.shape[:2]):
                self._fill(out[i, j], int(candidates[i]), int(splits[j]), refits, points)
        last: Any = (..., *slices[len(self.axes) + 1 :])
        out = out[last].reshape([len(r) for r in ranges])
        return out[(*(slice(None) if isinstance(k, slice) else 0 for k in key), ...)]

    def _fill(self, out: Array, candidate: int, split: int, refits: Array, points: Array) -> None:
        pieces, columns = np.divmod(points, self.files.layout.points_per_chunk.get(self.name, 1))
        by_piece = _runs(pieces, columns)
        wanted, places = [], []
        for block, to_rows, from_rows in _runs(self.block[refits], self.row[refits]):
            count, *checksums = self.vouchers[candidate, split, block].tolist()
            for piece, to_columns, from_columns in by_piece:
                wanted.append(
                    (self._block(candidate, split, block), piece, count, checksums[piece])
                )
                places.append((to_rows, to_columns, from_rows, from_columns))
        for place, rows in zip(places, self.files.read(self.name, wanted), strict=True):
            rows = rows if rows.ndim > 1 else rows[:, None]
            out[place[:2]] = rows[place[2]][:, place[3]]


def _runs(chunks: Array, offsets: Array) -> list[tuple[int, slice, Any]]:
    """For each run of one chunk: the chunk, the run's place, and its offsets within the chunk."""
    edges = [0, *(np.flatnonzero(np.diff(chunks)) + 1), len(chunks)]
    runs = []
    for start, stop in pairwise(edges):
        within: Any = offsets[start:stop]
        if within[-1] - within[0] == stop - start - 1:
            within = slice(within[0], within[-1] + 1)
        runs.append((int(chunks[start]), slice(start, stop), within))
    return runs
