"""Compiled code on disk. A file that is damaged, or cannot be written, costs only a compile.

Numba's own files have no checksum, and racing writers can leave its index pointing at code for
another processor or signature. It has no public way to store them otherwise, so this module sets
two private attributes, ``_cache`` and ``_cache_file``. tests/test_jit.py fails if either goes.
"""

import hashlib
import pickle
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps

from dask_stability.jit.sources import checksum

_DIGEST_BYTES = hashlib.sha256().digest_size


def keep_on_disk(dispatcher: Any) -> None:
    """Numba caches a copy of each helper and constant, but watches only the function's own file.

    A name that ends in a checksum makes the cache notice the other files.
    """
    function = dispatcher.py_func
    with suppress(OSError, RuntimeError):  # no source to read, or nowhere to write
        function.__qualname__ += f"_{checksum(Path(function.__code__.co_filename))}"
        dispatcher._cache = _Cache(function)


class _Cache(FunctionCache):
    _cache_file: Any

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        code = function.__code__
        name = f"{Path(code.co_filename).stem}.{function.__name__}-{code.co_firstlineno}"
        self._cache_file = _Files(Path(self.cache_path, name), version=function.__qualname__)

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(OSError):  # a full disk or quota, or a folder that has become read-only
            super().save_overload(signature, result)


class _Files:
    """A file for each of Numba's keys, which hold the signature, the processor and its features.

    A file starts with a checksum, so one that is half written is passed over like a damaged one.
    """

    def __init__(self, stem: Path, *, version: str) -> None:
        self.stem, self.versions = stem, (version, numba.__version__, sys.version)

    def _path(self, key: Any) -> Path:
        digest = hashlib.sha256(repr((self.versions, key)).encode()).hexdigest()
        return Path(f"{self.stem}.{digest[:16]}.nbc")

    def load(self, key: Any) -> Any:
        try:
            content = self._path(key).read_bytes()
        except OSError:
            return None
        digest, pickled = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
        if hashlib.sha256(pickled).digest() != digest:
            return None
        saved_key, code = pickle.loads(pickled)
        return code if saved_key == key else None  # two types may print alike

    def save(self, key: Any, code: Any) -> None:
        pickled = dumps((key, code))
        self._path(key).write_bytes(hashlib.sha256(pickled).digest() + pickled)
