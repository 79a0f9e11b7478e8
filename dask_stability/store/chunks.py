"""How a set of fits is cut into chunks, and how those are written and read with checksums."""

import socket
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import ceil
from typing import Any, NamedTuple

import numpy as np

from dask_stability.errors import StoreDamagedError, StoreError
from dask_stability.store import encoding
from dask_stability.store.backends import Backend
from dask_stability.study.fingerprint import digest
from dask_stability.study.plan import ORIGINAL, Array, Block, Field, Record

#: Some cells: the chosen candidates, then the chosen positions along each other axis.
Positions = tuple[Sequence[int], ...]


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The shape of a set's chunks, which is fixed when the set is first stored."""

    fields: dict[str, Field]
    has_grid: bool
    axes: dict[str, int]  # beside the candidates
    refits_per_chunk: int
    points_per_chunk: dict[str, int]  # by field, along its first dimension

    def fields_of(self, block: Block) -> dict[str, Field]:
        per_refit = block.number != ORIGINAL
        return {name: f for name, f in self.fields.items() if f.per_refit == per_refit}

    def positions(
        self, candidates: Sequence[int], only: Mapping[str, Sequence[int]] = {}
    ) -> Positions:
        """These candidates' cells: all of them, but along the axes that ``only`` names."""
        return candidates, *(only.get(axis, range(size)) for axis, size in self.axes.items())

    def leading(self, name: str, cell: Sequence[Any], refit: Any) -> tuple[Any, ...]:
        """Given a value for each axis of a cell and one for refits, keep those of this array."""
        per_refit = (*cell[1:], refit) if self.fields[name].per_refit else ()
        candidate = cell[:1] if self.has_grid else ()
        return (*candidate, *per_refit)

    def one_cell(self, name: str, refits: int) -> tuple[int, ...]:
        """The lengths, before the field's own, of a chunk of one cell and so many refits."""
        return self.leading(name, [1] * (1 + len(self.axes)), refits)

    def dims(self, name: str) -> tuple[str, ...]:
        return self.leading(name, ["candidate", *self.axes], "refit") + self.fields[name].dims

    def chunk_shape(self, name: str) -> tuple[int, ...]:
        """One chunk's shape: its refits, then the field's own dimensions."""
        shape = self.fields[name].shape
        own = (self.points_per_chunk[name], *shape[1:]) if shape else ()
        return (self.refits_per_chunk if self.fields[name].per_refit else 1, *own)

    @property
    def bytes_per_refit(self) -> int:
        return sum(f.nbytes for f in self.fields.values() if f.per_refit)


#: Holds the id of the run, by which a task knows that it sees the right store.
MARKER = "records/zarr.json"


def _place(block: Block) -> list[int]:
    """A block's position along the axes beside the candidates, or 0, and then its number."""
    return [*(block.cell[1:] or [0]), block.number]


def record_key(block: Block) -> str:
    """Within the folder of the block's set."""
    tail = "original" if block.number == ORIGINAL else ".".join(map(str, _place(block)))
    return f"records/{block.candidate}/{tail}.json"


def damaged(backend: Backend, key: str) -> StoreDamagedError:
    return StoreDamagedError(
        f"{key} in {backend.name} is missing or damaged. Repeat the call that made this store: "
        "it recomputes that part and keeps the rest. (On a cluster, first check that every worker "
        "can see the store.)"
    )


class Chunk(NamedTuple):
    """One of a block's chunks in some field, and what its record says of it."""

    block: Block
    piece: int  # its position along the field's first dimension
    n_rows: int
    checksum: int


@dataclass(frozen=True)
class ChunkFiles:
    """The small handle through which tasks reach one set in a store. It writes no metadata."""

    backend: Backend
    layout: Layout
    run_id: str
    folder: str = ""  # of the set, ending in a slash; the main one lies at the root

    @property
    def marker(self) -> bytes:
        return encoding.group_metadata({"run_id": self.run_id})

    def check_visible(self) -> None:
        """Refuse to work on a machine where the store's address leads somewhere else."""
        if self.backend.get([MARKER]) != [self.marker]:
            raise StoreError(
                f"A worker on {socket.gethostname()} cannot see the store at {self.backend.name}, "
                "or sees another run there. Use a shared file system or object storage that every "
                "worker reaches by the same address."
            )

    def write(
        self,
        block: Block,
        candidate_key: str,
        values: Mapping[str, Array],
        record: Record,
        *,
        durable: bool,
    ) -> None:
        """Write whole chunks and, last, the record that makes them count."""
        for name, field in self.layout.fields_of(block).items():
            shape, rows = self.layout.chunk_shape(name), values[name]
            pieces = [rows]
            if field.dims:
                width = self.layout.points_per_chunk[name]
                pieces = np.split(rows, range(width, rows.shape[1], width), axis=1)
            encoded = [encoding.encode_chunk(piece, shape, field.fill) for piece in pieces]
            record.checksums[name] = [checksum for _, checksum in encoded]
            files = {self._key(name, block, i): data for i, (data, _) in enumerate(encoded)}
            self.backend.put(files, durable)
        content = {"belongs_to": self._identity(block, candidate_key)} | vars(record)
        sealed = encoding.to_json(encoding.seal(content))
        self.backend.put({self.record_key(block): sealed}, durable)

    def record_key(self, block: Block) -> str:
        return self.folder + record_key(block)

    def _key(self, name: str, block: Block, piece: int) -> str:
        n_dims = len(self.layout.fields[name].dims)
        own = (piece, *[0] * (n_dims - 1)) if n_dims else ()
        position = self.layout.leading(name, block.cell, block.number) + own
        return self.folder + encoding.chunk_key(name, position)

    def _identity(self, block: Block, candidate_key: str) -> list[str | int]:
        return [self.run_id, self.folder + candidate_key, block.candidate, *_place(block)]

    def read_records(self, keys: Mapping[Block, str]) -> dict[Block, Record]:
        """Return the records that are whole and belong to this run, candidate and block.

        ``keys`` gives the key of each block's candidate.
        """
        records, stored = {}, self.backend.get(list(map(self.record_key, keys)))
        for block, data in zip(keys, stored, strict=True):
            content = encoding.unseal(encoding.from_json(data)) or {}
            if content.pop("belongs_to", None) == self._identity(block, keys[block]):
                for name in {"failures", "named"} & set(content):  # JSON's keys are text
                    content[name] = {int(at): value for at, value in content[name].items()}
                records[block] = Record(**content)
        return records

    def read(self, name: str, wanted: Sequence[Chunk]) -> Iterable[Array]:
        """Yield the verified rows of some chunks of a field."""
        shape, dtype = self.layout.chunk_shape(name), self.layout.fields[name].dtype
        keys = [self._key(name, chunk.block, chunk.piece) for chunk in wanted]
        for key, data, chunk in zip(keys, self.backend.get(keys), wanted, strict=True):
            rows = encoding.decode_chunk(data, shape, dtype, chunk.n_rows, chunk.checksum)
            if rows is None:
                raise damaged(self.backend, key)
            yield rows

    def _pieces(self, name: str, block: Block, record: Record) -> Iterable[Array]:
        checksums = enumerate(record.checksums[name])
        return self.read(name, [Chunk(block, at, record.count, value) for at, value in checksums])

    def read_block(self, block: Block, record: Record) -> dict[str, Array]:
        """Return every field of a block, with its refits first."""
        values = {}
        for name, field in self.layout.fields_of(block).items():
            pieces = list(self._pieces(name, block, record))
            values[name] = np.hstack(pieces)[:, : field.shape[0]] if field.dims else pieces[0]
        return values

    def is_intact(self, block: Block, record: Record) -> bool:
        try:
            for name in self.layout.fields_of(block):
                list(self._pieces(name, block, record))
        except StoreDamagedError:
            return False
        return True


class Reader:
    """The chosen cells and refits of a field, as an array-like that verifies what it reads."""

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
        n_pieces = ceil(field.shape[0] / layout.points_per_chunk[name]) if field.shape else 1
        self.checksums = np.zeros((*cells, len(self.numbers), 1 + n_pieces), np.uint32)
        for *cell, block in np.ndindex(self.checksums.shape[:-1]):
            record = records[self._block(cell, block)]
            self.checksums[*cell, block] = record.count, *record.checksums[name]
        # Which of the cell's axes, and of the refits' after them, this array has.
        self.axes = layout.leading(name, range(len(cells)), len(cells))
        self.shape = layout.leading(name, cells, len(self.row)) + field.shape
        self.ndim, self.dtype = len(self.shape), np.dtype(field.dtype)
        # Dask caches by name, so the name must change whenever the content might.
        content = [digest(np.ascontiguousarray(part)) for part in (self.checksums, refits)]
        place = files.run_id, files.backend.name, files.folder + name
        self.token = digest([*place, repr(self.positions), content])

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
