"""A run's predictions in a Zarr store, as the driver sees them."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace

import dask.array as da
import numpy as np

from dask_stability.errors import StoreError
from dask_stability.store import encoding, format_1
from dask_stability.store.backends import Backend
from dask_stability.store.chunks import MARKER, ChunkFiles, Positions, Reader, damaged, record_key
from dask_stability.store.manifest import COPY, KEY, Manifest
from dask_stability.store.tensor import Tensor
from dask_stability.study.disclosure import hides_something
from dask_stability.study.fingerprint import digest
from dask_stability.study.plan import Array, Block, KnownArray, Record


class ZarrTensor(Tensor):
    """The manifest says what is wanted; only a block's record says that it is done."""

    files: ChunkFiles

    def __init__(
        self,
        backend: Backend,
        manifest: Manifest,
        known: dict[str, KnownArray],
        *,
        is_new: bool = False,
    ) -> None:
        super().__init__(manifest, known)
        self.backend = backend
        self.files = ChunkFiles(backend, manifest.layout, manifest.run_id)
        self._saved = None if is_new else deepcopy(manifest)
        self._known_chunks: dict[str, bytes] = {}
        for name, array in known.items():
            manifest.known[name], self._known_chunks[name] = encoding.encode_known(array)
            manifest.known_digests[name] = digest(self._known_chunks[name])
        blocks = [] if is_new else self._blocks_with_a_record()
        self._record_keys = list(map(record_key, blocks))  # whether or not they can be believed
        if blocks:
            self.reload(blocks)

    def _blocks_with_a_record(self) -> list[Block]:
        present = set(self.backend.keys("records/"))
        everyone = range(len(self.manifest.entries))
        of_refits = self.blocks(self.layout.positions(everyone), self.n_refits)
        blocks = self.originals(everyone) + [block for block, _ in of_refits]
        return [block for block in blocks if record_key(block) in present]

    @classmethod
    def open(cls, backend: Backend) -> "ZarrTensor":
        """Open an existing store for reading, without its known arrays."""
        manifest = Manifest.read(backend)
        if manifest is None:
            raise StoreError(f"There is no store at {backend.name}. Check the path.")
        return cls(backend, manifest, {})

    @property
    def n_refits(self) -> int:
        return max(entry.n_refits for entry in self.manifest.entries)

    def reload(self, blocks: Sequence[Block]) -> None:
        """Believe, for these blocks, only what the store says now."""
        found = self.files.read_records({block: self.candidate_key(block) for block in blocks})
        for block in blocks:
            self.records.pop(block, None)
        self.records.update(found)
        for block, record in found.items():
            if (record.failures or record.warnings) and self._may_quote_secrets(block):
                self.records[block] = format_1.without_texts(record)

    def _may_quote_secrets(self, block: Block) -> bool:
        entry = self.manifest.entries[block.candidate]
        described = entry.candidate.model, *self.manifest.inputs.values()
        return entry.format_version == 1 and any(map(hides_something, described))

    def load_known(self) -> None:
        for name, field in self.manifest.known.items():
            if (data := self._read_known(name)) is None:
                raise damaged(self.backend, self._known_key(name))
            self.known[name] = encoding.decode_known(field, data)

    def _read_known(self, name: str) -> bytes | None:
        [data] = self.backend.get([self._known_key(name)])
        return data if data and digest(data) == self.manifest.known_digests[name] else None

    def damaged_files(self) -> list[str]:
        """Read the whole store, and name each file or block that fails its checksum."""
        found = [
            self._known_key(name) for name in self.manifest.known if not self._read_known(name)
        ]
        copies = zip((KEY, COPY), self.backend.get([KEY, COPY]), strict=True)
        is_format_1 = all(entry.format_version == 1 for entry in self.manifest.entries)
        for key, data in copies:
            may_be_absent = is_format_1 and not data  # that format kept no second copy
            if not (may_be_absent or Manifest.parse(data)):
                found.append(key)
        believed = set(map(record_key, self.records))
        found += [key for key in self._record_keys if key not in believed]
        return found + [
            f"the chunks of {record_key(block)}"
            for block, record in self.records.items()
            if not self.files.is_intact(block, record)
        ]

    def _known_key(self, name: str) -> str:
        return encoding.chunk_key(name, [0] * len(self.manifest.known[name].dims))

    def outdated_files(self) -> dict[str, bytes]:
        """Return the files, chunks of refits apart, that the store lacks or has otherwise."""
        files = {MARKER: self.files.marker}
        cells = len(self.manifest.entries), *self.layout.axes.values()
        for name, field in self.layout.fields.items():
            shape = self.layout.leading(name, cells, self.n_refits) + field.shape
            length, *own = self.layout.chunk_shape(name)
            chunks = (*self.layout.one_cell(name, length), *own)
            whole = replace(field, dims=self.layout.dims(name), shape=shape)
            files[f"{name}/{KEY}"] = encoding.array_metadata(whole, chunks)
        for name, data in self._known_chunks.items():
            field = self.manifest.known[name]
            files[f"{name}/{KEY}"] = encoding.array_metadata(field, field.shape)
            files[self._known_key(name)] = data
        stored = dict(zip(files, self.backend.get(list(files)), strict=True))
        outdated = {key: data for key, data in files.items() if stored[key] != data}
        return self.outdated_manifests() | outdated

    def outdated_manifests(self) -> dict[str, bytes]:
        """They are compared as parsed, so that a store keeps its format until it changes."""
        if self._saved not in (None, self.manifest):
            self.manifest.revision += 1
        stored = zip((KEY, COPY), self.backend.get([KEY, COPY]), strict=True)
        return {
            key: self.manifest.to_bytes(replacing=data)
            for key, data in stored
            if Manifest.parse(data) != self.manifest
        }

    def save(self, files: dict[str, bytes]) -> None:
        """Write outdated files. The manifest goes first: the rest can be made again from it."""
        if Manifest.read(self.backend) != self._saved:
            raise self.backend.busy()
        if self._saved is None:
            self.backend.create(KEY, files[KEY])
        elif KEY in files:
            self.backend.put({KEY: files[KEY]})
        self._saved = deepcopy(self.manifest)
        self.backend.put({key: data for key, data in files.items() if key != KEY}, durable=False)

    def keep(self, block: Block, values: Mapping[str, Array], record: Record) -> None:
        self.files.write(block, self.candidate_key(block), values, record, durable=False)
        self.records[block] = record

    def _source(self, name: str, positions: Positions, refits: Array) -> Reader:
        return Reader(self.files, name, self.records, positions, refits)

    def _lazy(self, name: str, reader: Reader, chunks: tuple[int, ...]) -> da.Array:
        meta = np.empty((0,) * reader.ndim, reader.dtype)
        return da.from_array(reader, chunks, name=f"{name}-{reader.token}", fancy=False, meta=meta)
