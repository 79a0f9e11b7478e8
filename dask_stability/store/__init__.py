"""Where predictions are kept: a verified Zarr store, or memory."""

from dask_stability.store.backends import Backend, open_backend
from dask_stability.store.chunks import ChunkFiles, Layout, Positions
from dask_stability.store.manifest import Entry, Extent, Manifest, StoredSet
from dask_stability.store.tensor import MemoryTensor, Selection, Tensor
from dask_stability.store.zarr_tensor import ZarrTensor

__all__ = [
    "Backend",
    "ChunkFiles",
    "Entry",
    "Extent",
    "Layout",
    "Manifest",
    "MemoryTensor",
    "Positions",
    "Selection",
    "StoredSet",
    "Tensor",
    "ZarrTensor",
    "open_backend",
]
