"""The files that a module's compiled code may draw on: its own, and all that it imports of ours."""

import hashlib
import re
from functools import cache
from pathlib import Path

_PACKAGE = Path(__file__).parent.parent
#: The package imports its own modules in this one form. Parsing them in full would slow each start.
_IMPORT = re.compile(rb"from dask_stability([\w.]*) import (\([^)]*\)|.*)")


@cache
def checksum(path: Path) -> str:
    """It changes with any of a module's `sources`."""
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
