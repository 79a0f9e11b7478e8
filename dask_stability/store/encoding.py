"""The bytes of a store's files: Zarr 3 arrays with a CRC-32C per chunk, and sealed JSON.

Chunks are encoded here rather than through ``zarr.Array``, which reads a missing chunk as its fill
value and cannot tell a chunk from a valid copy of another. The checksum that Zarr appends to a
chunk also goes into a completion record, so one pass over the bytes serves both.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from math import prod
from typing import Any

import google_crc32c
import numpy as np
import pandas as pd
import xarray as xr
from numcodecs import VLenUTF8

from dask_stability.study.fingerprint import digest
from dask_stability.study.plan import Array, Field, KnownArray

_TRAILER = 4  # bytes at the end of every chunk: the CRC-32C of the rest
_TIME_UNITS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}


def to_json(document: Any) -> bytes:
    return json.dumps(document, allow_nan=False, separators=(",", ":")).encode()


def seal(content: dict[str, Any]) -> dict[str, Any]:
    """Add a checksum to a JSON object."""
    content = json.loads(to_json(content))
    return content | {"checksum": digest(content)}


def unseal(document: dict[str, Any]) -> dict[str, Any] | None:
    """Return a sealed object's content, or None if it has changed."""
    content = {key: value for key, value in document.items() if key != "checksum"}
    return content if document.get("checksum") == digest(content) else None


def from_json(data: bytes | None) -> dict[str, Any]:
    """Return the JSON object in ``data``, which is empty if there is none."""
    try:
        document = json.loads(data or b"")
    except ValueError:
        return {}
    return document if isinstance(document, dict) else {}


def group_metadata(attributes: dict[str, Any]) -> bytes:
    return to_json({"zarr_format": 3, "node_type": "group", "attributes": attributes})


def array_metadata(field: Field, chunks: Sequence[int]) -> bytes:
    """The ``zarr.json`` of a whole array.

    It is not taken from ``zarr.create_array``, because a repeated call compares these bytes with
    the stored ones. Zarr's have other keys, so every existing store would be rewritten. Importing
    Zarr would also add 50 ms or more to a process's first run in a folder, and each array 0.5 ms.
    """
    dtype, attributes = np.dtype(field.dtype), {}
    serializer = {"name": "bytes", "configuration": {"endian": "little"}}
    data_type, fill = dtype.name, {"f": "NaN", "b": False}.get(dtype.kind, field.fill)
    if dtype.kind == "O":
        serializer, data_type, fill = {"name": "vlen-utf8", "configuration": {}}, "string", ""
    elif dtype.kind in "mM":  # whole numbers with CF units, as xarray writes them
        epoch = " since 1970-01-01" if dtype.kind == "M" else ""
        data_type, attributes = "int64", {"units": _TIME_UNITS[np.datetime_data(dtype)[0]] + epoch}
    return to_json(
        {
            "zarr_format": 3,
            "node_type": "array",
            "shape": field.shape,
            "dimension_names": field.dims,
            "data_type": data_type,
            "fill_value": fill,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunks}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
            "codecs": [serializer, {"name": "crc32c"}],
            "attributes": attributes,
        }
    )


def chunk_key(name: str, position: Sequence[int]) -> str:
    return "/".join([name, "c", *map(str, position)])


def _little_endian(dtype: Any) -> np.dtype[Any]:
    return np.dtype(dtype).newbyteorder("<")


def _checksums(payload: Array, n_written: int) -> tuple[int, int]:
    """The checksum of the first bytes, and that of them all, in one pass."""
    written = google_crc32c.value(payload[:n_written])
    return written, google_crc32c.extend(written, payload[n_written:])


def encode_chunk(rows: Array, shape: tuple[int, ...], fill: float) -> tuple[Array, int]:
    """Pad ``rows`` to a chunk; return its bytes, and the checksum of the rows written so far.

    That checksum ignores later rows, so a record stays true while its last chunk grows.
    """
    data = np.empty(prod(shape) * rows.itemsize + _TRAILER, np.uint8)
    chunk = data[:-_TRAILER].view(_little_endian(rows.dtype)).reshape(shape)
    if rows.shape != shape:
        chunk.fill(fill)
    chunk[tuple(map(slice, rows.shape))] = rows
    written, whole = _checksums(data[:-_TRAILER], chunk[: len(rows)].nbytes)
    data[-_TRAILER:].view("<u4")[0] = whole
    return data, written


def decode_chunk(
    data: bytes | None, shape: tuple[int, ...], dtype: str, n_rows: int, checksum: int
) -> Array | None:
    """Return a chunk's first rows, or None unless they are the ones that ``checksum`` saw."""
    if data is None or len(data) != prod(shape) * np.dtype(dtype).itemsize + _TRAILER:
        return None
    payload = np.frombuffer(data, np.uint8)[:-_TRAILER]
    rows = payload.view(_little_endian(dtype)).reshape(shape)[:n_rows]
    expected = checksum, int.from_bytes(data[-_TRAILER:], "little")
    return rows if _checksums(payload, rows.nbytes) == expected else None


def encode_known(known: KnownArray) -> tuple[Field, bytes]:
    """Return an array's description, and its only chunk."""
    values = known.values
    if values.dtype.kind in "OU":
        values = values.astype(object)
        payload = bytes(VLenUTF8().encode(values.ravel()))
    else:
        payload = values.astype(_little_endian(values.dtype)).tobytes()
    trailer = google_crc32c.value(payload).to_bytes(_TRAILER, "little")
    return Field.of(values, *known.dims, per_refit=False), payload + trailer


def decode_known(field: Field, data: bytes) -> KnownArray:
    if field.dtype == "object":
        values = VLenUTF8().decode(data[:-_TRAILER])
    else:
        values = np.frombuffer(data[:-_TRAILER], _little_endian(field.dtype)).astype(field.dtype)
    return KnownArray(field.dims, values.reshape(field.shape))


def _label_name(level: int, n_levels: int) -> str:
    return "point" if n_levels == 1 else f"point_level_{level}"


def from_index(index: pd.Index) -> tuple[dict[str, KnownArray], list[dict[str, Any]]]:
    """An index as an array per level, and each level's name and time zone. Odd types are text."""
    labels, levels = {}, []
    for number in range(index.nlevels):
        level = index.get_level_values(number)
        zone = getattr(level, "tz", None)
        values = np.asarray(level.tz_convert(None) if zone else level)
        if values.dtype.kind == "O":
            values = np.asarray(pd.Index(values).infer_objects())
        if values.dtype.kind not in "biufmM":
            values = np.array([str(value) for value in level], object)
        labels[_label_name(number, index.nlevels)] = KnownArray(("point",), values)
        name = None if level.name is None else str(level.name)
        levels.append({"name": name, "zone": zone and str(zone)})
    return labels, levels


def to_index(labels: Mapping[str, KnownArray], levels: list[dict[str, Any]]) -> pd.Index:
    """Undo ``from_index``."""
    indexes = []
    for number, level in enumerate(levels):
        values = labels[_label_name(number, len(levels))].values
        index, zone = pd.Index(values, name=level["name"]), level["zone"]
        indexes.append(index.tz_localize("UTC").tz_convert(zone) if zone else index)
    return indexes[0] if len(indexes) == 1 else pd.MultiIndex.from_arrays(indexes)


def point_coordinates(index: pd.Index, taken: Collection[str]) -> Any:
    """Return ``index`` as the coordinates of ``point``; level names keep clear of ``taken``."""
    if not isinstance(index, pd.MultiIndex):
        return {"point": index.rename("point")}
    names = [
        name if isinstance(name, str) and name not in {*taken, "point"} else f"point_level_{number}"
        for number, name in enumerate(index.names)
    ]
    return xr.Coordinates.from_pandas_multiindex(index.set_names(names), "point")
