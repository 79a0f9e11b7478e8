"""Write and read a block's chunks, vouched for by its completion record."""

import socket
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dask_stability.errors import StoreDamagedError, StoreError
from dask_stability.store import encoding
from dask_stability.store.backends import Backend
from dask_stability.store.layout import Layout
from dask_stability.store.manifest import MARKER
from dask_stability.study.plan import ORIGINAL, Array, Block, Record


def _place(block: Block) -> list[int]:
    """A block's position along the axes beside the candidates, or 0, and then its number."""
    return [*(block.cell[1:] or [0]), block.number]


def record_key(block: Block) -> str:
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
    """The small handle through which tasks reach a store. It never touches metadata."""

    backend: Backend
    layout: Layout
    run_id: str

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
            files = {self.layout.key(name, block, i): data for i, (data, _) in enumerate(encoded)}
            self.backend.put(files, durable)
        content = {"belongs_to": self._identity(block, candidate_key)} | vars(record)
        self.backend.put({record_key(block): encoding.to_json(encoding.seal(content))}, durable)

    def _identity(self, block: Block, candidate_key: str) -> list[str | int]:
        return [self.run_id, candidate_key, block.candidate, *_place(block)]

    def read_records(self, keys: Mapping[Block, str]) -> dict[Block, Record]:
        """Return the records that are whole and belong to this run, candidate and block.

        ``keys`` gives the key of each block's candidate.
        """
        records, stored = {}, self.backend.get(list(map(record_key, keys)))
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
        keys = [self.layout.key(name, chunk.block, chunk.piece) for chunk in wanted]
        for key, data, chunk in zip(keys, self.backend.get(keys), wanted, strict=True):
            rows = encoding.decode_chunk(data, shape, dtype, chunk.n_rows, chunk.checksum)
            if rows is None:
                raise damaged(self.backend, key)
            yield rows

    def _pieces(self, name: str, block: Block, record: Record) -> Iterable[Array]:
        wanted = [
            Chunk(block, piece, record.count, checksum)
            for piece, checksum in enumerate(record.checksums[name])
        ]
        return self.read(name, wanted)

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
