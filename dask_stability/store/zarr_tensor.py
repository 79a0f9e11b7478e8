"""A run's sets of fits in a Zarr store, as the driver sees them."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace

import dask.array as da
import numpy as np

from dask_stability.errors import StoreError
from dask_stability.store import encoding, old_formats
from dask_stability.store.backends import Backend
from dask_stability.store.chunks import MARKER, ChunkFiles, Positions, Reader, damaged
from dask_stability.store.manifest import COPY, KEY, Manifest
from dask_stability.store.tensor import Tensor
from dask_stability.study.disclosure import hides_something
from dask_stability.study.fingerprint import digest
from dask_stability.study.plan import Array, Block, KnownArray, Record

_SETS = "sets"  # the folder of the further sets


class ZarrSet(Tensor):
    """One set in a store. The manifest says what is wanted, and records say what is done."""

    files: ChunkFiles

    def __init__(
        self, backend: Backend, manifest: Manifest, known: dict[str, KnownArray], name: str = ""
    ) -> None:
        super().__init__(manifest, known, name)
        self.backend, folder = backend, name and f"{_SETS}/{name}/"
        self.files = ChunkFiles(backend, self.layout, manifest.run_id, folder)
        self.listed: list[Block] = []  # the blocks that have a record, even a damaged one
        if self.n_refits:
            present, everyone = set(backend.keys(f"{folder}records/")), range(len(self.extents))
            of_refits = self.blocks(self.layout.positions(everyone), self.n_refits)
            blocks = self.originals(everyone) + [block for block, _ in of_refits]
            self.listed = [block for block in blocks if self.files.record_key(block) in present]
            self.reload(self.listed)

    def add_set(self, name: str, size: int) -> Tensor:
        if _SETS in map(str.lower, self.layout.fields):
            raise StoreError(f"A run that records {_SETS!r} has no room for {name}. Rename that.")
        return self.sets.setdefault(name, ZarrSet(self.backend, self.manifest, self.known, name))

    def reload(self, blocks: Sequence[Block]) -> None:
        found = self.files.read_records({block: self.candidate_key(block) for block in blocks})
        for block in blocks:
            self.records.pop(block, None)
        for block, record in found.items():
            entry = self.manifest.entries[block.candidate]
            if entry.format_version == 1 and (record.failures or record.warnings):
                described = entry.candidate.model, *self.manifest.inputs.values()
                if any(map(hides_something, described)):  # which their texts may quote
                    found[block] = old_formats.without_texts(record)
        self.records.update(found)

    def metadata_files(self) -> dict[str, bytes]:
        """What Zarr needs in order to read the set's arrays."""
        layout, folder, files = self.layout, self.files.folder, {}
        cells = len(self.extents), *layout.axes.values()
        for name, field in layout.fields.items():
            shape = layout.leading(name, cells, self.n_refits) + field.shape
            length, *own = layout.chunk_shape(name)
            chunks = (*layout.one_cell(name, length), *own)
            whole = replace(field, dims=layout.dims(name), shape=shape)
            files[f"{folder}{name}/{KEY}"] = encoding.array_metadata(whole, chunks)
        groups = [f"{_SETS}/", folder, f"{folder}records/"] if folder else []
        return files | {group + KEY: encoding.group_metadata({}) for group in groups}

    def keep(self, block: Block, values: Mapping[str, Array], record: Record) -> None:
        self.files.write(block, self.candidate_key(block), values, record, durable=False)
        self.records[block] = record

    def _source(self, name: str, positions: Positions, refits: Array) -> Reader:
        return Reader(self.files, name, self.records, positions, refits)

    def _lazy(self, name: str, reader: Reader, chunks: tuple[int, ...]) -> da.Array:
        meta = np.empty((0,) * reader.ndim, reader.dtype)
        return da.from_array(reader, chunks, name=f"{name}-{reader.token}", fancy=False, meta=meta)


class ZarrTensor(ZarrSet):
    """A store's main set, which also looks after the manifest and the known arrays."""

    sets: dict[str, ZarrSet]  # type: ignore[assignment]

    def __init__(
        self,
        backend: Backend,
        manifest: Manifest,
        known: dict[str, KnownArray],
        *,
        is_new: bool = False,
    ) -> None:
        super().__init__(backend, manifest, known)
        self._saved = None if is_new else deepcopy(manifest)
        self.sets = {name: ZarrSet(backend, manifest, known, name) for name in manifest.sets}
        self._known_chunks: dict[str, bytes] = {}
        for name, array in known.items():
            manifest.known[name], self._known_chunks[name] = encoding.encode_known(array)
            manifest.known_digests[name] = digest(self._known_chunks[name])

    @classmethod
    def open(cls, backend: Backend) -> "ZarrTensor":
        """Open an existing store for reading, without its known arrays."""
        manifest = Manifest.read(backend)
        if manifest is None:
            raise StoreError(f"There is no store at {backend.name}. Check the path.")
        return cls(backend, manifest, {})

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
        known = self.manifest.known
        found = [self._known_key(name) for name in known if not self._read_known(name)]
        copies = zip((KEY, COPY), self.backend.get([KEY, COPY]), strict=True)
        is_format_1 = all(entry.format_version == 1 for entry in self.manifest.entries)
        for key, data in copies:
            may_be_absent = is_format_1 and not data  # that format kept no second copy
            if not (may_be_absent or Manifest.parse(data)):
                found.append(key)
        for each in self, *self.sets.values():
            files, records = each.files, each.records
            found += [files.record_key(block) for block in each.listed if block not in records]
            broken = (block for block in records if not files.is_intact(block, records[block]))
            found += [f"the chunks of {files.record_key(block)}" for block in broken]
        return found

    def _known_key(self, name: str) -> str:
        return encoding.chunk_key(name, [0] * len(self.manifest.known[name].dims))

    def outdated_files(self) -> dict[str, bytes]:
        """Return the files, chunks of refits apart, that the store lacks or has otherwise."""
        files = {MARKER: self.files.marker}
        for each in self, *self.sets.values():
            files |= each.metadata_files()
        for name, data in self._known_chunks.items():
            field = self.manifest.known[name]
            files[f"{name}/{KEY}"] = encoding.array_metadata(field, field.shape)
            files[self._known_key(name)] = data
        stored = dict(zip(files, self.backend.get(list(files)), strict=True))
        outdated = {key: data for key, data in files.items() if stored[key] != data}
        return self.outdated_manifests() | outdated

    def outdated_manifests(self) -> dict[str, bytes]:
        """The copies to rewrite. They are compared as parsed, so no format is raised needlessly."""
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
