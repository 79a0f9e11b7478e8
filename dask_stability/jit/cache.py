"""Compiled code on disk. A file that is damaged, or cannot be written, costs only a compile.

Numba's own files have no checksum, and racing writers can leave its index pointing at code for
another processor or signature. It has no public way to store them otherwise, so this module sets
two private attributes, ``_cache`` and ``_cache_file``. tests/test_jit.py fails if either goes.
"""

import hashlib
import pickle
import re
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps

_PACKAGE = Path(__file__).parent.parent
#: The package imports its own modules in this one form. Parsing them in full would slow each start.
_IMPORT = re.compile(rb"from dask_stability([\w.]*) import (\([^)]*\)|.*)")


@cache
def checksum(path: Path) -> str:
    """A digest of all of a module's `sources`."""
    digests = sorted(hashlib.sha256(_text(source)).digest() for source in sources(path))
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16]


def sources(path: Path) -> set[Path]:
    """A module's file, and those of the package that it imports, directly or through others."""
    found, unread = {path}, [path]
    while unread:
        new = _imported_by(unread.pop()) - found
        found |= new
        unread += new
    return found


@cache
def _text(path: Path) -> bytes:
    return path.read_bytes()


@cache
def _imported_by(path: Path) -> frozenset[Path]:
    found = set()
    for module, names in _IMPORT.findall(_text(path)):
        origin = _PACKAGE.joinpath(*module.decode().split("."))
        for name in re.findall(r"\w+", names.decode()):
            found.add(_file_of(origin / name) or _file_of(origin))
    return frozenset(file for file in found if file)


@cache
def _file_of(module: Path) -> Path | None:
    files = module / "__init__.py", module.with_suffix(".py")
    return next((file for file in files if file.is_file()), None)


_DIGEST_BYTES = hashlib.sha256().digest_size


def keep_on_disk(dispatcher: Any) -> None:
    """Cache a compiled function, under a name that ends in the `checksum` of its module.

    Numba caches a copy of each helper and constant, but watches only the function's own file.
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
