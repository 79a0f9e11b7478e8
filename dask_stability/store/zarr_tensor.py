"""A run's predictions in a Zarr store, as the driver sees them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import dask.array as da
import numpy as np

from dask_stability.errors import StoreError
from dask_stability.fingerprint import digest
from dask_stability.plan import Array, Block, Label, Record
from dask_stability.store import encoding
from dask_stability.store.backends import Backend
from dask_stability.store.chunks import MARKER, ChunkFiles, damaged, record_key
from dask_stability.store.manifest import KEY, Manifest
from dask_stability.store.reader import Reader
from dask_stability.store.tensor import Tensor


class ZarrTensor(Tensor):
    """The manifest says what is wanted; only a block's record says that it is done."""

    files: ChunkFiles

    def __init__(
        self, backend: Backend, manifest: Manifest, labels: dict[str, Label], is_new: bool = False
    ) -> None:
        super().__init__(manifest, labels)
        self.backend = backend
        self.files = ChunkFiles(backend, manifest.layout, manifest.run_id)
        self._saved = None if is_new else manifest.to_bytes()
        self._label_chunks: dict[str, bytes] = {}
        for name, label in labels.items():
            manifest.labels[name], self._label_chunks[name] = encoding.encode_label(label)
            manifest.label_digests[name] = digest(self._label_chunks[name])
        self._record_keys: list[str] = []
        if not is_new:
            present = set(backend.keys("records/"))
            everyone = range(len(manifest.entries))
            blocks = self.originals(everyone) + [b for b, _ in self.blocks(everyone, self.n_refits)]
            blocks = [block for block in blocks if record_key(block) in present]
            self._record_keys = list(map(record_key, blocks))
            self.reload(blocks)

    @classmethod
    def open(cls, backend: Backend) -> "ZarrTensor":
        """Open an existing store for reading, without its labels."""
        manifest = Manifest.read(backend)
        if manifest is None:
            raise StoreError(f"There is no store at {backend.name}. Check the path.")
        return cls(backend, manifest, {})

    @property
    def n_refits(self) -> int:
        return max(entry.n_refits for entry in self.manifest.entries)

    def owner(self, block: Block) -> str:
        return self.manifest.entries[block.candidate].candidate.key

    def reload(self, blocks: Sequence[Block]) -> None:
        """Believe, for these blocks, only what the store says now."""
        owners = [entry.candidate.key for entry in self.manifest.entries]
        found = self.files.read_records(blocks, owners)
        for block in blocks:
            self.records.pop(block, None)
        self.records.update(found)

    def load_labels(self) -> None:
        for name, field in self.manifest.labels.items():
            if (data := self._read_label(name)) is None:
                raise damaged(self.backend, self._label_key(name))
            self.labels[name] = encoding.decode_label(field, data)

    def _read_label(self, name: str) -> bytes | None:
        [data] = self.backend.get([self._label_key(name)])
        return data if data and digest(data) == self.manifest.label_digests[name] else None

    def damaged_files(self) -> list[str]:
        """Read the whole store, and name each label, record or block that fails its checksum."""
        found = [
            self._label_key(name) for name in self.manifest.labels if not self._read_label(name)
        ]
        believed = set(map(record_key, self.records))
        found += [key for key in self._record_keys if key not in believed]
        return found + [
            f"the chunks of {record_key(block)}"
            for block, record in self.records.items()
            if not self.files.is_intact(block, record)
        ]

    def _label_key(self, name: str) -> str:
        return encoding.chunk_key(name, [0] * len(self.manifest.labels[name].dims))

    def outdated_files(self) -> dict[str, bytes]:
        """Return the files, chunks of refits apart, that the store lacks or has otherwise."""
        files = {KEY: self.manifest.to_bytes(), MARKER: self.files.marker}
        sizes = len(self.manifest.entries), self.layout.n_splits, self.n_refits
        for name, field in self.layout.fields.items():
            shape = self.layout.leading(name, *sizes) + field.shape
            length, *own = self.layout.chunk_shape(name)
            chunks = (*self.layout.leading(name, 1, 1, length), *own)
            whole = replace(field, dims=self.layout.dims(name), shape=shape)
            files[f"{name}/{KEY}"] = encoding.array_metadata(whole, chunks)
        for name, data in self._label_chunks.items():
            field = self.manifest.labels[name]
            files[f"{name}/{KEY}"] = encoding.array_metadata(field, field.shape)
            files[self._label_key(name)] = data
        stored = dict(zip(files, self.backend.get(list(files)), strict=True))
        stored[KEY] = self._saved  # so that a store keeps its format until its content changes
        return {key: data for key, data in files.items() if stored[key] != data}

    def save(self, files: dict[str, bytes]) -> None:
        """Write outdated files. The manifest goes first: the rest can be made again from it."""
        current = Manifest.read(self.backend)
        if (current and current.to_bytes()) != self._saved:
            raise self.backend.busy()
        if self._saved is None:
            self.backend.create(KEY, files[KEY])
        elif KEY in files:
            self.backend.put({KEY: files[KEY]})
        self._saved = self.manifest.to_bytes()
        self.backend.put({key: data for key, data in files.items() if key != KEY}, durable=False)

    def keep(self, block: Block, values: Mapping[str, Array], record: Record) -> None:
        self.files.write(block, self.owner(block), values, record, durable=False)
        self.records[block] = record

    def _source(self, name: str, candidates: Sequence[int], refits: Array) -> Reader:
        return Reader(self.files, name, self.records, candidates, refits)

    def _lazy(self, name: str, reader: Reader, chunks: tuple[int, ...]) -> da.Array:
        meta = np.empty((0,) * reader.ndim, reader.dtype)
        return da.from_array(reader, chunks, name=f"{name}-{reader.token}", fancy=False, meta=meta)
