"""Open or inspect a stored run, which needs neither its model nor its data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import xarray as xr

from dask_stability.audit.dataset import audit_dataset
from dask_stability.ensemble.dataset import search_dataset
from dask_stability.errors import InputError, StoreError
from dask_stability.results import warn_of_failures
from dask_stability.store import ZarrTensor, open_backend


def open_predictions(
    store: Any,
    partial: bool = False,
    *,
    candidates: Sequence[int] | None = None,
    out_of_bag: bool | str = "auto",
) -> xr.Dataset:
    """Open a stored audit or search, lazily. No code from the store is run.

    Each chunk is checked against its completion record whenever it is read.

    Parameters
    ----------
    store : path, URL or Zarr store
    partial : bool
        Open an unfinished run, even one that is still going, with the refits that every
        candidate has finished. Candidates that have finished none are left out.
    candidates : sequence of int, optional
        Open only these cells of a grid, numbered in the order in which the store met them.
        Where cells have different numbers of refits, the result has the smallest.
    out_of_bag : bool or "auto"
        For an audit, as in `bootstrap_predictions`. ``"auto"`` reads a few thousand points of the
        first 50 refits at once.
    """
    tensor = ZarrTensor.open(open_backend(store))
    name, entries = tensor.backend.name, tensor.manifest.entries
    chosen = list(range(len(entries)) if candidates is None else candidates)
    if not chosen or not set(chosen) <= set(range(len(entries))):
        raise InputError(
            f"candidates must lie between 0 and {len(entries) - 1}; got {candidates!r}."
        )
    lost = {block.candidate for block in tensor.originals(chosen) if block not in tensor.records}
    begun = [slot for slot in chosen if slot not in lost and tensor.n_finished(slot)]
    n_refits = min(entries[slot].n_refits for slot in chosen)
    selection = tensor.select(begun, n_refits) if begun else None
    n_ended = len(selection.refits) + len(selection.failures) if selection else 0
    if not partial and (begun != chosen or n_ended < n_refits):
        raise StoreError(
            f"The run in {name} is unfinished, or has lost records: "
            f"{n_ended if begun == chosen else 0} of {n_refits} refits are complete. Repeat the "
            "call that made it, or pass partial=True to read what is there."
        )
    if selection is None or not len(selection.refits):
        raise StoreError(f"No refit in {name} has finished yet.")
    tensor.load_labels()
    if tensor.manifest.kind == "audit":
        result = audit_dataset(selection, out_of_bag=out_of_bag)
    else:
        result = search_dataset(selection)
    warn_of_failures(result)
    return result.assign_coords(candidate=begun) if "candidate" in result.dims else result


@dataclass(frozen=True)
class Status:
    """How far a stored run has got."""

    kind: str
    model: str
    n_candidates: int
    n_wanted: int
    n_finished: int
    n_bytes: int
    failures: list[str]
    damage: list[str] | None  # None unless the chunks were read


def store_status(store: Any, verify: bool = False) -> Status:
    """Count a store's refits from its records; ``verify`` also reads and checks every chunk."""
    tensor = ZarrTensor.open(open_backend(store))
    manifest, layout = tensor.manifest, tensor.layout
    n_finished = sum(map(tensor.n_finished, range(len(manifest.entries))))
    failures = [
        f"refit {block.number * layout.refits_per_chunk + at}: {cause}"
        for block, record in tensor.records.items()
        for at, cause in record.failures.items()
    ]
    return Status(
        manifest.kind,
        manifest.attrs["model"],
        len(manifest.entries),
        sum(entry.n_refits for entry in manifest.entries) * (layout.n_splits or 1),
        n_finished,
        n_finished * layout.bytes_per_refit,
        failures,
        tensor.damaged_files() if verify else None,
    )
