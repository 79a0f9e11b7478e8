"""An array-like that reads any slice of a stored field, verifying each chunk that it touches."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from dask_stability.store.chunks import Chunk, ChunkFiles
from dask_stability.store.layout import Positions
from dask_stability.study.fingerprint import digest
from dask_stability.study.plan import ORIGINAL, Array, Block, Record


class Reader:
    """The chosen candidates and refits of one field, as their records describe them."""

    def __init__(
        self,
        files: ChunkFiles,
        name: str,
        records: Mapping[Block, Record],
        positions: Positions,
        refits: Array,
    ) -> None:
        layout, field = files.layout, files.layout.fields[name]
        self.files, self.name, self.positions = files, name, [list(along) for along in positions]
        numbers, self.row = np.divmod(refits, layout.refits_per_chunk)
        if not field.per_refit:  # one row for each candidate
            numbers, self.row = np.array([ORIGINAL]), np.array([0])
            self.positions = self.positions[:1]
        # A refit lies in the block ``numbers[block[refit]]``, at ``row[refit]``.
        self.numbers, self.block = np.unique(numbers, return_inverse=True)
        # For each block: its row count, then each piece's checksum.
        cells = tuple(map(len, self.positions))
        self.checksums = np.zeros((*cells, len(self.numbers), 1 + layout.n_pieces(name)), np.uint32)
        for *cell, block in np.ndindex(self.checksums.shape[:-1]):
            record = records[self._block(cell, block)]
            self.checksums[*cell, block] = record.count, *record.checksums[name]
        # Which of the cell's axes, and of the refits' after them, this array has.
        self.axes = layout.leading(name, range(len(cells)), len(cells))
        self.shape = layout.leading(name, cells, len(self.row)) + field.shape
        self.ndim, self.dtype = len(self.shape), np.dtype(field.dtype)
        # Dask caches by name, so the name must change whenever the content might.
        content = [digest(np.ascontiguousarray(part)) for part in (self.checksums, refits)]
        self.token = digest([files.run_id, files.backend.name, name, repr(self.positions), content])

    def _block(self, cell: list[int], block: int) -> Block:
        in_store = (int(along[i]) for along, i in zip(self.positions, cell, strict=True))
        return Block(tuple(in_store), int(self.numbers[block]))

    def __getitem__(self, key: Any) -> Array:
        key = key if isinstance(key, tuple) else (key,)
        key += (slice(None),) * (self.ndim - len(key))
        slices = [k if isinstance(k, slice) else slice(k, k + 1 or None) for k in key]
        ranges = [np.arange(*s.indices(n)) for s, n in zip(slices, self.shape, strict=True)]
        # Read as if there were every axis of a cell, refits and points; then drop those lacking.
        leading = dict(zip(self.axes, ranges, strict=False))
        *cells, refits = (leading.get(i, np.array([0])) for i in range(len(self.positions) + 1))
        own = ranges[len(self.axes) :]
        points = own[0] if own else np.array([0])
        trailing = self.shape[len(self.axes) + 1 :]
        out = np.empty((*map(len, cells), len(refits), len(points), *trailing), self.dtype)
        for at in np.ndindex(out.shape[: len(cells)] if out.size else 0):
            cell = [along[i] for along, i in zip(cells, at, strict=True)]
            self._fill(out[at], cell, refits, points)
        last: Any = (..., *slices[len(self.axes) + 1 :])
        out = out[last].reshape([len(r) for r in ranges])
        return out[(*(slice(None) if isinstance(k, slice) else 0 for k in key), ...)]

    def _fill(self, out: Array, cell: list[int], refits: Array, points: Array) -> None:
        pieces, columns = np.divmod(points, self.files.layout.points_per_chunk.get(self.name, 1))
        by_piece = _runs(pieces, columns)
        wanted, places = [], []
        for block, to_rows, from_rows in _runs(self.block[refits], self.row[refits]):
            count, *checksums = self.checksums[*cell, block].tolist()
            for piece, to_columns, from_columns in by_piece:
                wanted.append(Chunk(self._block(cell, block), piece, count, checksums[piece]))
                places.append((to_rows, to_columns, from_rows, from_columns))
        for place, rows in zip(places, self.files.read(self.name, wanted), strict=True):
            to_rows, to_columns, from_rows, from_columns = place
            rows = rows if rows.ndim > 1 else rows[:, None]
            out[to_rows, to_columns] = rows[from_rows][:, from_columns]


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
