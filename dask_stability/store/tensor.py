"""What a store and its stand-in in memory have in common: records, and a lazy view of them."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import ceil, prod
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from dask_stability.plan import ORIGINAL, Array, Block, Field, Label, Record
from dask_stability.store.chunks import ChunkFiles
from dask_stability.store.manifest import Entry, Manifest


def band_bytes(total: int) -> int:
    """The most that a reducer holds at once: all refits of some points, or the reverse.

    It grows with tensors beyond 12 GB, as their graphs would otherwise grow quadratically.
    """
    return max(48 * 2**20, total // 256)


def point_bytes(fields: Iterable[Field]) -> int:
    """The most memory that one refit takes at one point, once class codes are labels again."""
    return max(8 * prod(field.shape[1:]) for field in fields)


@dataclass
class Selection:
    """Finished refits of chosen candidates, as lazy arrays and plain facts."""

    manifest: Manifest
    entries: list[Entry]
    variables: dict[str, xr.Variable]
    sources: dict[str, Any]  # the same arrays, for small slices that are read at once
    labels: dict[str, Label]
    refits: Array
    notes: dict[int, dict[str, int]]  # by refit, failed ones too
    failures: dict[int, str]
    warnings: Counter[str]


class Tensor(ABC):
    """The predictions of a run, block by block."""

    files: ChunkFiles | None = None  # None where tasks hand their values back instead

    def __init__(self, manifest: Manifest, labels: dict[str, Label]) -> None:
        self.manifest, self.layout, self.labels = manifest, manifest.layout, labels
        self.records: dict[Block, Record] = {}

    @abstractmethod
    def keep(self, block: Block, values: Mapping[str, Array], record: Record) -> None:
        """Keep the last refits of a block, which are in the driver's hands."""

    @abstractmethod
    def _source(self, name: str, candidates: Sequence[int], refits: Array) -> Any:
        """Return a field as an array-like that can be sliced."""

    @abstractmethod
    def _lazy(self, name: str, source: Any, /, chunks: tuple[int, ...]) -> da.Array: ...

    def blocks(self, candidates: Sequence[int], n_refits: int) -> Iterator[tuple[Block, int]]:
        """Yield each block with its length; refits come first so that a partial run is of use."""
        length = self.layout.refits_per_chunk
        for number in range(ceil(n_refits / length)):
            for split in range(self.layout.n_splits or 1):
                for candidate in candidates:
                    yield Block(candidate, split, number), min(length, n_refits - number * length)

    def originals(self, candidates: Sequence[int]) -> list[Block]:
        """Return the blocks of the fits on all rows, if this kind of run keeps them."""
        blocks = [Block(candidate, 0, ORIGINAL) for candidate in candidates]
        return [block for block in blocks if self.layout.fields_of(block)]

    def n_finished(self, candidate: int) -> int:
        """Count a candidate's refits that have ended, over all splits."""
        wanted = self.blocks([candidate], self.manifest.entries[candidate].n_refits)
        return sum(min(n, self.records[b].count) for b, n in wanted if b in self.records)

    def select(self, candidates: Sequence[int], n_refits: int) -> Selection:
        """Expose those of the first refits that every one of the candidates has finished."""
        finished = np.ones(n_refits, bool)
        notes: dict[int, dict[str, int]] = {}
        failures: dict[int, str] = {}
        warned: Counter[str] = Counter()
        for block, length in self.blocks(candidates, n_refits):
            start = block.number * self.layout.refits_per_chunk
            record = self.records.get(block, Record())
            record = record.head(min(length, record.count))
            finished[start + record.count : start + length] = False
            notes.update(enumerate(record.notes, start))
            failures.update({start + at: cause for at, cause in record.failures.items()})
            warned.update({text: len(at) for text, at in record.warnings.items()})
        for block in self.originals(candidates):
            warned.update(self.records[block].warnings.keys())
        notes = {index: note for index, note in notes.items() if finished[index]}
        failures = {index: failures[index] for index in sorted(failures) if finished[index]}
        finished[list(failures)] = False
        refits = np.flatnonzero(finished)
        sources = {name: self._source(name, candidates, refits) for name in self.layout.fields}
        return Selection(
            manifest=self.manifest,
            entries=[self.manifest.entries[candidate] for candidate in candidates],
            variables={name: self._variable(name, sources[name], refits) for name in sources},
            sources=sources,
            labels=self.labels,
            refits=refits,
            notes=notes,
            failures=failures,
            warnings=warned,
        )

    def _variable(self, name: str, source: Any, refits: Array) -> xr.Variable:
        field = self.layout.fields[name]
        n_refits = max(len(refits), 1) if field.per_refit else 1
        # Every field of a run gets the same tiles, so that reducers can pair them up.
        widest = point_bytes(self.layout.fields.values())
        n_points = max(field.shape[:1], default=1)
        band = band_bytes(len(refits) * n_points * widest)
        along_refit = _tile(band // (n_points * widest), self.layout.refits_per_chunk)
        own: tuple[int, ...] = ()
        if field.dims:
            stored = self.layout.points_per_chunk[name]
            own = (_tile(band // (max(len(refits), 1) * widest), stored, most=1), *field.shape[1:])
        chunks = self.layout.leading(name, 1, 1, min(along_refit, n_refits)) + own
        return xr.Variable(self.layout.dims(name), self._lazy(name, source, chunks))


def _tile(limit: int, stored: int, most: int = 2**62) -> int:
    """A length within ``limit``: some whole stored chunks, or else an even part of one."""
    if limit >= stored:
        return min(limit // stored, most) * stored
    return ceil(stored / ceil(stored / max(limit, 1)))
