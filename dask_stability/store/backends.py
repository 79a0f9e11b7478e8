"""Keys to bytes, in a directory, behind an fsspec URL or in a Zarr store object."""

import asyncio
import os
import shutil
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import fsspec
import fsspec.asyn
import locket

from dask_stability.errors import InputError, StabilityError, StoreError
from dask_stability.fingerprint import without_secrets

#: Bytes, or a NumPy array of them.
Buffer = Any

LOCK = "records/lock"
#: Cached listings go stale when workers write, and s3fs sizes its reads by them.
_UNCACHED = {"use_listings_cache": False}
TEMPORARY = ".dask-stability-partial"


class Backend(ABC):
    """A flat namespace in which each write lands whole or not at all."""

    name: str  # safe to print
    read_only = False
    shared = True  # whether another process on this machine sees the same keys

    @abstractmethod
    def _get(self, keys: Sequence[str]) -> list[bytes | None]: ...

    @abstractmethod
    def _put(self, files: dict[str, Buffer], durable: bool) -> None: ...

    @abstractmethod
    def _walk(self, prefix: str) -> Iterator[str]: ...

    def _create(self, key: str, data: bytes) -> None:
        self._put({key: data}, durable=True)

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        """Return each key's bytes, or None where it is absent."""
        with self._explained("read"):
            return self._get(keys) if keys else []

    def put(self, files: dict[str, Buffer], durable: bool = True) -> None:
        """Write the files; ``durable`` waits until they would outlive a power cut."""
        with self._explained("write to"):
            self._put(files, durable)

    def create(self, key: str, data: bytes) -> None:
        """Write a key that must not exist yet."""
        with self._explained("write to"):
            try:
                self._create(key, data)
            except OSError:  # servers word a lost race in many ways
                if self._get([key]) == [None]:
                    raise
                raise self.busy() from None

    def keys(self, prefix: str = "") -> Iterator[str]:
        """Yield the keys in a folder and its subfolders, as they are now."""
        with self._explained("list"):
            yield from self._walk(prefix)

    def is_vacant(self) -> bool:
        """Whether nothing is here, beyond what a run that was killed at birth leaves."""
        return all(key == LOCK or key.endswith(TEMPORARY) for key in self.keys())

    def free_bytes(self) -> float:
        return float("inf")

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Keep other drivers out, where the storage can. The lock dies with its process."""
        if self.read_only:
            raise StoreError(f"Cannot write to {self.name}: it was opened read-only.")
        yield

    def busy(self) -> StoreError:
        return StoreError(
            f"Another process is writing to {self.name}. Wait for it to end, or follow it with "
            "open_predictions(store, partial=True)."
        )

    @contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except StabilityError:
            raise
        except Exception as error:
            # Not chained: a client library's own message may quote a signed URL.
            raise StoreError(
                f"Cannot {verb} {self.name}: {without_secrets(str(error))}. Finished refits are "
                "kept; once that is put right, the same call carries on."
            ) from None


class Directory(Backend):
    """A folder on a local or network file system."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.root = Path(path).expanduser().resolve()  # workers have other working directories
        self.name = str(self.root)

    def _get(self, keys: Sequence[str]) -> list[bytes | None]:
        return [self._read(key) for key in keys]

    def _read(self, key: str) -> bytes | None:
        try:
            with open(f"{self.name}/{key}", "rb", buffering=0) as file:
                return file.readall()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _put(self, files: dict[str, Buffer], durable: bool) -> None:
        for folder in {os.path.dirname(key) for key in files}:
            os.makedirs(self.root / folder, exist_ok=True)
        for key, data in files.items():
            path = f"{self.name}/{key}"
            temporary = f"{path}.{uuid.uuid4().hex}{TEMPORARY}"
            try:
                with open(temporary, "wb") as file:
                    file.write(data)
                    if durable:
                        file.flush()
                        os.fsync(file.fileno())
                os.replace(temporary, path)
            except BaseException:
                with suppress(OSError):
                    os.unlink(temporary)
                raise

    def _walk(self, prefix: str) -> Iterator[str]:
        if self.root.is_file():
            yield self.root.name
        for folder, subfolders, names in os.walk(self.root / prefix):
            base = Path(folder).relative_to(self.root).as_posix()
            if base == ".":  # even an empty folder of somebody else's makes this place theirs
                yield from names + [f"{name}/" for name in subfolders if name != "records"]
            else:
                yield from (f"{base}/{name}" for name in names)

    def free_bytes(self) -> float:
        existing = next(path for path in (self.root, *self.root.parents) if path.exists())
        return shutil.disk_usage(existing).free

    @contextmanager
    def lock(self) -> Iterator[None]:
        with self._explained("write to"):
            (self.root / LOCK).parent.mkdir(parents=True, exist_ok=True)
            (self.root / LOCK).touch()
        with ExitStack() as held:
            try:
                held.enter_context(locket.lock_file(self.root / LOCK, timeout=0))
            except locket.LockError:
                raise self.busy() from None
            except OSError:  # a file system without locks; checksums still keep results right
                pass
            yield


class Remote(Backend):
    """A prefix on an fsspec file system, such as S3."""

    def __init__(self, filesystem: Any, path: str, name: str, read_only: bool = False) -> None:
        self.filesystem, self.path, self.name = filesystem, path.rstrip("/"), name
        self.read_only = read_only
        self.shared = filesystem.protocol != "memory"

    def _get(self, keys: Sequence[str]) -> list[bytes | None]:
        paths, whole = [f"{self.path}/{key}" for key in keys], [None] * len(keys)
        found = self.filesystem.cat_ranges(paths, whole, whole, on_error="return")
        for item in found:
            if isinstance(item, Exception) and not isinstance(item, FileNotFoundError):
                raise item
        return [None if isinstance(item, Exception) else item for item in found]

    def _put(self, files: dict[str, Buffer], durable: bool) -> None:
        contents = {f"{self.path}/{key}": bytes(data) for key, data in files.items()}
        if not self.filesystem.async_impl:  # object stores have no folders to make
            for folder in {path.rpartition("/")[0] for path in contents}:
                self.filesystem.makedirs(folder, exist_ok=True)
        self.filesystem.pipe(contents)

    def _create(self, key: str, data: bytes) -> None:
        if not self.filesystem.async_impl:
            self.filesystem.makedirs(self.path, exist_ok=True)
        self.filesystem.pipe_file(f"{self.path}/{key}", data, mode="create")

    def _walk(self, prefix: str) -> Iterator[str]:
        for path in self.filesystem.find(f"{self.path}/{prefix}".rstrip("/")):
            yield path.removeprefix(f"{self.path}/")


class StoreObject(Backend):
    """Any other ``zarr.abc.store.Store``."""

    def __init__(self, store: Any) -> None:
        self.store, self.name = store, f"the {type(store).__name__}"
        self.shared, self.read_only = False, store.read_only

    def _run(self, *calls: Any) -> list[Any]:
        async def together() -> list[Any]:
            return await asyncio.gather(*calls)

        return list(fsspec.asyn.sync(fsspec.asyn.get_loop(), together))

    def _get(self, keys: Sequence[str]) -> list[bytes | None]:
        from zarr.buffer import default_buffer_prototype

        found = self._run(*(self.store.get(key, default_buffer_prototype()) for key in keys))
        return [None if item is None else item.to_bytes() for item in found]

    def _put(self, files: dict[str, Buffer], durable: bool) -> None:
        from zarr.buffer.cpu import Buffer as ZarrBuffer

        self._run(*(self.store.set(k, ZarrBuffer.from_bytes(bytes(v))) for k, v in files.items()))

    def _walk(self, prefix: str) -> Iterator[str]:
        async def listed() -> list[str]:
            return [key async for key in self.store.list_prefix(prefix)]

        yield from self._run(listed())[0]


def open_backend(store: Any) -> Backend:
    """Return the backend for a path, an fsspec URL or a Zarr store. Nothing is written."""
    if isinstance(store, str) and "://" in store:
        return _open_url(store)
    if isinstance(store, str | os.PathLike) and os.fspath(store):
        return Directory(store)

    from zarr.abc.store import Store
    from zarr.storage import FsspecStore, LocalStore

    if not isinstance(store, Store):
        got = repr(store) if isinstance(store, str) else type(store).__name__
        raise InputError(f"store must be a path, an fsspec URL or a Zarr store; got {got}.")
    if isinstance(store, LocalStore) and not store.read_only:
        return Directory(store.root)
    if isinstance(store, FsspecStore):
        # Its file system belongs to Zarr's event loop, so open a blocking twin.
        source = getattr(store.fs, "sync_fs", store.fs)
        options = source.storage_options | {"asynchronous": False} | _UNCACHED
        twin = type(source)(*source.storage_args, **options)
        name = without_secrets(twin.unstrip_protocol(store.path))
        return Remote(twin, store.path, name, store.read_only)
    return StoreObject(store)


def _open_url(url: str) -> Backend:
    if url.startswith("file://"):
        return Directory(url.removeprefix("file://"))
    name = without_secrets(url)
    if url.startswith("s3") and name != url:
        raise InputError(
            f"Leave credentials and options out of the URL {name}: set them in the environment, "
            "or pass a zarr.storage.FsspecStore."
        )
    try:
        filesystem, path = fsspec.url_to_fs(url, **_UNCACHED)
        return Remote(filesystem, path, name)
    except (ImportError, ValueError, OSError) as error:
        raise StoreError(f"Cannot open {name}: {without_secrets(str(error))}") from None
