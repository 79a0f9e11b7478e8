"""A set of fits block by block: which are finished, and a lazy view of their arrays."""

import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import ceil, prod
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from dask_stability.store.chunks import ChunkFiles, Positions
from dask_stability.store.manifest import Entry, Extent, Manifest
from dask_stability.study.plan import (
    ORIGINAL,
    OWN_FIT,
    Array,
    Block,
    Field,
    KnownArray,
    Named,
    Record,
)


def band_bytes(total: int) -> int:
    """The most that a reducer holds at once: all refits at some points, or some at all points.

    It grows with tensors beyond 12 GB, as their graphs would otherwise grow quadratically.
    """
    return max(48 * 2**20, total // 256)


def point_bytes(fields: Iterable[Field]) -> int:
    """The most memory that one refit takes at one point, once class codes are labels again."""
    along_points = (field for field in fields if any(d.endswith("point") for d in field.dims))
    return max((8 * prod(field.shape[1:]) for field in along_points), default=8)


def even_part(total: int, *, most: int) -> int:
    """The length of the fewest parts, as equal as can be, that are no longer than ``most``."""
    return ceil(total / ceil(total / most))


@dataclass
class Selection:
    """Finished refits of chosen candidates, as lazy arrays and plain facts."""

    manifest: Manifest
    entries: list[Entry]
    variables: dict[str, xr.Variable]
    sources: dict[str, Any]  # the same arrays, for small slices that are read at once
    known: dict[str, KnownArray]
    refits: Array
    notes: dict[int, dict[str, int]]  # by refit, failed ones too
    failures: dict[int, str]  # by refit; one that failed in any cell is left out of all
    warnings: Counter[str]  # the fits that gave each
    engines: Counter[str]  # the refits that each made, over all cells
    named: list[dict[int, Named]]  # by candidate, then by refit or ORIGINAL
    sets: dict[str, "Selection"]  # the same cells in further sets of fits, by name


class Tensor(ABC):
    """One set of fits, block by block. The main set's tensor holds the others in ``sets``."""

    files: ChunkFiles | None = None  # None where tasks hand their values back instead

    def __init__(self, manifest: Manifest, known: dict[str, KnownArray], name: str = "") -> None:
        """``name`` is that of a further set in the manifest, or is empty for the main set."""
        self.manifest, self.known = manifest, known
        self.layout = manifest.sets[name].layout if name else manifest.layout
        self.extents: Sequence[Extent] = manifest.sets[name].extents if name else manifest.entries
        self.records: dict[Block, Record] = {}
        self.sets: dict[str, Tensor] = {}

    @property
    def n_refits(self) -> int:
        return max(extent.n_refits for extent in self.extents)

    def reload(self, blocks: Sequence[Block]) -> None:  # noqa: B027
        """Believe, for these blocks, only what the store says now, if there is a store."""

    @abstractmethod
    def add_set(self, name: str, size: int) -> "Tensor":
        """Make room for a further set, which has just been entered in the manifest."""

    @abstractmethod
    def keep(self, block: Block, values: Mapping[str, Array], record: Record) -> None:
        """Keep the values of a block's last refits, with the record of the whole block."""

    @abstractmethod
    def _source(self, name: str, positions: Positions, refits: Array) -> Any:
        """Return a field as an array-like that can be sliced."""

    @abstractmethod
    def _lazy(self, name: str, source: Any, /, chunks: tuple[int, ...]) -> da.Array: ...

    def blocks(self, positions: Positions, n_refits: int) -> Iterator[tuple[Block, int]]:
        """Yield each block with its length; refits come first so that a partial run is of use."""
        length, (candidates, *others) = self.layout.refits_per_chunk, positions
        numbers = range(ceil(n_refits / length))
        for number, *place, candidate in product(numbers, *others, candidates):
            yield Block((candidate, *place), number), min(length, n_refits - number * length)

    def originals(self, candidates: Sequence[int]) -> list[Block]:
        """Return the blocks of the fits on all rows, if this kind of run keeps them."""
        blocks = [Block((candidate,), ORIGINAL) for candidate in candidates]
        return [block for block in blocks if self.layout.fields_of(block)]

    def candidate_key(self, block: Block) -> str:
        """What the block's record must name as its candidate."""
        entry = self.manifest.entries[block.candidate]
        return entry.candidate.key + (entry.original_suffix if block.number == ORIGINAL else "")

    def n_ended(self, candidate: int, n_refits: int) -> int:
        """Count those of a candidate's first refits that have ended, over all its cells."""
        wanted = self.blocks(self.layout.positions([candidate]), n_refits)
        return sum(min(n, self.records[b].count) for b, n in wanted if b in self.records)

    def has_ended(self, candidate: int, n_refits: int) -> bool:
        return self.n_ended(candidate, n_refits) == n_refits * prod(self.layout.axes.values())

    def finished_sizes(self) -> list[int]:
        """For each candidate, the most refits that some call has seen through.

        The records are asked too, as a driver may be killed before it can say so.
        """
        # One call asks the same of all its candidates, and is finished only when they all are.
        open_sizes = {
            e.n_asked
            for slot, e in enumerate(self.extents)
            if e.n_asked > e.n_finished and not self.has_ended(slot, e.n_asked)
        }
        return [e.n_finished if e.n_asked in open_sizes else e.n_asked for e in self.extents]

    def finished_sets(self, candidates: Sequence[int]) -> dict[str, int]:
        """The further sets that all these candidates have finished, each with its length."""
        found = {}
        for name, tensor in self.sets.items():
            sizes = tensor.finished_sizes()
            size = min(sizes[slot] for slot in candidates)
            if size and all(tensor.has_ended(slot, size) for slot in candidates):
                found[name] = size
        return found

    def note_finished(self) -> None:
        for extent, size in zip(self.extents, self.finished_sizes(), strict=True):
            extent.n_finished = size

    def ask_for(self, candidates: Sequence[int], n_refits: int) -> None:
        """Make room for these refits, and give up any longer extension that was left unfinished."""
        extents, sizes = self.extents, self.finished_sizes()
        if any(extents[slot].n_asked != max(n_refits, sizes[slot]) for slot in candidates):
            self.note_finished()
            for extent in (extents[slot] for slot in candidates):
                extent.n_asked = max(n_refits, extent.n_finished)
                extent.n_refits = max(n_refits, extent.n_refits)

    def select(
        self, positions: Positions, n_refits: int, sets: Mapping[str, int] = {}
    ) -> Selection:
        """Expose those of the first refits that every one of the cells has finished.

        ``sets`` names the further sets to expose with them, each with its number of fits.
        """
        candidates = positions[0]
        finished = np.ones(n_refits, bool)
        notes: dict[int, dict[str, int]] = {}
        failures: dict[int, str] = {}
        warned: Counter[str] = Counter()
        named: dict[int, dict[int, Named]] = {candidate: {} for candidate in candidates}
        left_to_fit: dict[int, list[int]] = {candidate: [] for candidate in candidates}
        for block, length in self.blocks(positions, n_refits):
            start = block.number * self.layout.refits_per_chunk
            record = self.records.get(block, Record())
            record = record.head(min(length, record.count))
            finished[start + record.count : start + length] = False
            notes.update(enumerate(record.notes, start))
            failures.update({start + at: cause for at, cause in record.failures.items()})
            warned.update({text: len(at) for text, at in record.warnings.items()})
            named[block.candidate] |= {start + at: values for at, values in record.named.items()}
            left_to_fit[block.candidate] += (start + at for at in record.left_to_fit)
        for block in self.originals(candidates):
            warned.update(self.records[block].warnings.keys())
            named[block.candidate][ORIGINAL] = self.records[block].named.get(0, {})
        notes = {index: note for index, note in notes.items() if finished[index]}
        failures = {index: failures[index] for index in sorted(failures) if finished[index]}
        finished[list(failures)] = False
        refits = np.flatnonzero(finished)
        engines: Counter[str] = Counter()
        for candidate, left in left_to_fit.items():
            n_fits, n_left = len(refits) * prod(map(len, positions[1:])), int(finished[left].sum())
            engines[self.manifest.entries[candidate].engine] += n_fits - n_left
            engines[OWN_FIT] += n_left
        sources = {name: self._source(name, positions, refits) for name in self.layout.fields}
        return Selection(
            manifest=self.manifest,
            entries=[self.manifest.entries[candidate] for candidate in candidates],
            variables={name: self._variable(name, sources[name], refits) for name in sources},
            sources=sources,
            known={name: self._at(positions, array) for name, array in self.known.items()},
            refits=refits,
            notes=notes,
            failures=failures,
            warnings=warned,
            engines=+engines,
            named=[named[candidate] for candidate in candidates],
            sets={name: self.sets[name].select(positions, size) for name, size in sets.items()},
        )

    def _at(self, positions: Positions, array: KnownArray) -> KnownArray:
        """Cut an array that lies along an axis of the plan to the chosen cells."""
        chosen = dict(zip(self.layout.axes, positions[1:], strict=True)).get(array.dims[0])
        return array if chosen is None else array._replace(values=array.values[list(chosen)])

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
            points_in_band = band // (max(len(refits), 1) * widest)
            own = (_tile(min(points_in_band, stored), stored), *field.shape[1:])
        chunks = self.layout.one_cell(name, min(along_refit, n_refits)) + own
        return xr.Variable(self.layout.dims(name), self._lazy(name, source, chunks))


def _tile(limit: int, stored: int) -> int:
    """A length within ``limit``: some whole stored chunks, or else an even part of one."""
    if limit >= stored:
        return limit // stored * stored
    return even_part(stored, most=max(limit, 1))


class MemoryTensor(Tensor):
    """For a call with no store: one NumPy array per field, by cell and then by refit."""

    def __init__(
        self, manifest: Manifest, known: dict[str, KnownArray], capacity: int, name: str = ""
    ) -> None:
        super().__init__(manifest, known, name)
        self.arrays = {}
        for field_name, field in self.layout.fields.items():
            refits = (*self.layout.axes.values(), capacity) if field.per_refit else (1,)
            shape = len(manifest.entries), *refits, *field.shape
            self.arrays[field_name] = np.empty(shape, field.dtype)

    def add_set(self, name: str, size: int) -> Tensor:
        return self.sets.setdefault(name, MemoryTensor(self.manifest, self.known, size, name))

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
