"""Keys to bytes, in a directory or in a Zarr store. Only the latter imports Zarr."""

import asyncio
import copy
import os
import re
import shutil
import uuid
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import fsspec.asyn
import locket
from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper
from fsspec.implementations.cached import CachingFileSystem
from fsspec.implementations.dirfs import DirFileSystem

from dask_stability.errors import InputError, StoreError, warn
from dask_stability.study.fingerprint import without_secrets

LOCK = "records/lock"
TEMPORARY = ".dask-stability-partial"
#: Nobody's work: S3's marker of the folder, and what file browsers, Git, Jupyter and mkfs leave.
_CLUTTER = {"", ".DS_Store", "._.DS_Store", ".localized", "Thumbs.db", "desktop.ini", ".directory"}
_CLUTTER |= {".gitkeep", ".gitignore", ".keep", ".ipynb_checkpoints/", "lost+found/"}
_REQUESTS_AT_ONCE = 256  # hides a server's latency, yet stays below the usual limit on open files


class Backend(ABC):
    """A flat namespace in which each write lands whole or not at all."""

    name: str  # safe to print
    read_only = False
    shared = True  # whether another process on this machine sees the same keys

    @abstractmethod
    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        """Return each key's bytes, or None where it is absent."""

    @abstractmethod
    def put(self, files: dict[str, Any], durable: bool = True, *, replace: bool = True) -> None:
        """Write bytes or arrays of them; ``durable`` waits until they would outlive a power cut."""

    @abstractmethod
    def keys(self, prefix: str = "") -> Iterator[str]:
        """Yield the keys in a folder and its subfolders, as they are now."""

    def create(self, key: str, data: bytes) -> None:
        """Write a key that must not exist yet."""
        try:
            self.put({key: data}, replace=False)
        except StoreError:  # servers word a lost race in many ways, or say nothing
            if self.get([key]) == [None]:
                raise
        if self.get([key]) != [data]:
            raise self.busy()

    def is_vacant(self) -> bool:
        """Whether nothing is here, beyond clutter and what a run killed at birth leaves."""
        harmless = _CLUTTER | {"records/", LOCK}
        return all(key in harmless or key.endswith(TEMPORARY) for key in self.keys())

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
        except Exception as error:  # not chained: a client's own message may quote a signed URL
            raise StoreError(
                f"Cannot {verb} {self.name}: {without_secrets(str(error))}. Finished refits are "
                "kept; once that is put right, the same call carries on."
            ) from None


class Directory(Backend):
    """A folder on a local or network file system."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        for scheme in re.findall(r"(\w+):+/", os.fspath(path)):  # a Path turns :// into :/
            if scheme in fsspec.available_protocols():
                raise InputError(f"store is a garbled URL: pass '{scheme}://...' as a str.")
        self.root = Path(path).expanduser().resolve()  # workers have other working directories
        self.name = str(self.root)

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        with self._explained("read"):
            return [self._read(f"{self.name}/{key}") for key in keys]

    def _read(self, path: str) -> bytes | None:
        with suppress(FileNotFoundError, NotADirectoryError), open(path, "rb", buffering=0) as file:
            return file.readall()
        return None

    def put(self, files: dict[str, Any], durable: bool = True, *, replace: bool = True) -> None:
        with self._explained("write to"):
            for folder in {os.path.dirname(key) for key in files}:
                os.makedirs(self.root / folder, exist_ok=True)
            for key, data in files.items():
                self._write(f"{self.name}/{key}", data, durable=durable, replace=replace)

    def _write(self, path: str, data: Any, *, durable: bool, replace: bool) -> None:
        temporary = f"{path}.{uuid.uuid4().hex}{TEMPORARY}"
        try:
            with open(temporary, "wb") as file:
                file.write(data)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            if not replace:
                with suppress(OSError):  # the path exists, or this file system has no hard links
                    os.link(temporary, path)  # unlike a rename, it lets just one writer win
            if replace or not os.path.exists(path):
                os.replace(temporary, path)
        finally:
            with suppress(OSError):
                os.unlink(temporary)

    def keys(self, prefix: str = "") -> Iterator[str]:
        with self._explained("list"):
            if self.root.is_file():
                yield self.name
            for folder, subfolders, names in os.walk(self.root / prefix):
                base = Path(folder).relative_to(self.root).as_posix()
                if base == ".":  # even an empty folder of somebody else's makes this place theirs
                    yield from names + [f"{name}/" for name in subfolders]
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
            except OSError as error:  # no flock here; checksums still keep results right
                warn(f"Cannot lock {self.name} ({error}), so start one run on it at a time.")
            yield


class ZarrStore(Backend):
    """A ``zarr.abc.store.Store``; ``filesystem`` does what an ``FsspecStore`` over it cannot."""

    def __init__(self, store: Any, *, name: str, filesystem: Any = None) -> None:
        self.store, self.filesystem = store, filesystem
        self.name, self.read_only = name, store.read_only
        self.shared = filesystem is not None and filesystem.protocol != "memory"
        self._is_blocking = filesystem is not None and not filesystem.async_impl

    def _connected(self) -> Any:
        """The store, on a connection that the calling thread may use."""
        if self.filesystem is None:
            return self.store
        store, files = copy.copy(self.store), _reopened(self.filesystem)
        store.fs = AsyncFileSystemWrapper(files, asynchronous=True) if self._is_blocking else files
        return store

    def _each(self, call: Callable[[str], Awaitable[Any]], keys: Sequence[str]) -> list[Any]:
        async def together(batch: Sequence[str]) -> list[Any]:
            return await asyncio.gather(*(call(key) for key in batch))

        loop = fsspec.asyn.get_loop()
        step = 1 if self._is_blocking else _REQUESTS_AT_ONCE  # such clients may not be thread-safe
        batches = (keys[start : start + step] for start in range(0, len(keys), step))
        return [result for batch in batches for result in fsspec.asyn.sync(loop, together, batch)]

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        from zarr.buffer import default_buffer_prototype

        with self._explained("read"):
            store = self._connected()
            found = self._each(lambda key: store.get(key, default_buffer_prototype()), keys)
        return [None if item is None else item.to_bytes() for item in found]

    def put(self, files: dict[str, Any], durable: bool = True, *, replace: bool = True) -> None:
        from zarr.buffer.cpu import Buffer

        with self._explained("write to"):
            store = self._connected()
            write = store.set if replace else store.set_if_not_exists
            if self._is_blocking:  # FsspecStore makes no folders, as object stores need none
                for folder in {os.path.dirname(f"{store.path}/{key}") for key in files}:
                    _make_folder(store.fs.sync_fs, folder)
            if replace or self.filesystem is None:
                self._each(lambda key: write(key, Buffer.from_bytes(bytes(files[key]))), [*files])
            else:  # FsspecStore.set_if_not_exists looks and then writes, so two writers may win
                paths = {f"{store.path}/{key}": data for key, data in files.items()}
                _reopened(self.filesystem).pipe(paths, mode="create")

    def keys(self, prefix: str = "") -> Iterator[str]:
        async def listed(prefix: str) -> list[str]:
            return [key async for key in store.list_prefix(prefix)]

        with self._explained("list"):
            store = self._connected()
            return iter(self._each(listed, [prefix])[0])


def _make_folder(filesystem: Any, folder: str) -> None:
    """SFTP looks for each level and then makes it, so another writer may get to each one first."""
    for _ in range(folder.count("/")):
        with suppress(OSError):
            filesystem.makedirs(folder, exist_ok=True)
            return
    filesystem.makedirs(folder, exist_ok=True)


def _reopened(filesystem: Any) -> Any:
    """fsspec's instance of a file system for this process or, if it blocks, for this thread.

    Workers would make cached listings stale. A file system that caches them has its own
    ``invalidate_cache``. No other gets the option, which SFTP would hand on to its client.
    """
    kind, options = type(filesystem), filesystem.storage_options
    kept = {key: value for key, value in options.items() if key not in ("asynchronous", "loop")}
    if kind.invalidate_cache is not fsspec.AbstractFileSystem.invalidate_cache:
        kept["use_listings_cache"] = False
    return kind(*filesystem.storage_args, **kept)


def open_backend(store: Any) -> Backend:
    """Return the backend for a path, an fsspec URL or a Zarr store. Nothing is written."""
    if isinstance(store, str | os.PathLike) and (text := os.fspath(store)):
        return _open_url(text) if "://" in text else Directory(text)
    from zarr.abc.store import Store
    from zarr.storage import FsspecStore, LocalStore

    if not isinstance(store, Store):
        got = repr(store) if isinstance(store, str) else type(store).__name__
        raise InputError(f"store must be a path, an fsspec URL or a Zarr store; got {got}.")
    if isinstance(store, LocalStore) and not store.read_only:
        return Directory(store.root)
    if isinstance(store, FsspecStore):
        return _open_filesystem(store.fs, store.path, read_only=store.read_only)
    return ZarrStore(store, name=f"the {type(store).__name__}")


def _open_filesystem(filesystem: Any, path: str, *, read_only: bool = False) -> Backend:
    from zarr.storage import FsspecStore

    # A cache goes stale, and any wrapper hides the file system from `_reopened`.
    while isinstance(filesystem, AsyncFileSystemWrapper | CachingFileSystem | DirFileSystem):
        if isinstance(filesystem, DirFileSystem) and filesystem.path:
            path = f"{filesystem.path}/{path}"
        filesystem = getattr(filesystem, "sync_fs", None) or filesystem.fs
    if filesystem.protocol == ("file", "local") and not read_only:
        return Directory(path)
    filesystem, name = _reopened(filesystem), without_secrets(filesystem.unstrip_protocol(path))
    wrapped = AsyncFileSystemWrapper(filesystem, asynchronous=True)
    store = FsspecStore(wrapped, read_only=read_only, path=path.rstrip("/"))
    return ZarrStore(store, name=name, filesystem=filesystem)


def _open_url(url: str) -> Backend:
    name = without_secrets(url)
    if local := re.match(r"(\w+cache::)?file://(localhost)?", url):  # fsspec misreads the host
        if not (path := url[local.end() :]).startswith("/"):
            raise InputError(f"{name} is not of the form file:///folder. Pass a plain path.")
        return Directory(path if os.path.exists(path) else unquote(path))
    if re.search(r"(^|::)s3a?://", url) and name != url:
        raise InputError(
            f"Leave credentials and options out of the URL {name}: set them in the environment, "
            "or pass a zarr.storage.FsspecStore."
        )
    try:
        return _open_filesystem(*fsspec.url_to_fs(url))
    except Exception as error:  # each client has its own, as for a wrong password
        raise StoreError(f"Cannot open {name}: {without_secrets(str(error))}") from None
