"""Open or inspect a stored run, which needs neither its model nor its data."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from numbers import Integral
from typing import Any

import numpy as np
import xarray as xr

from dask_stability.api.results.datasets import (
    CurveDataset,
    audit_dataset,
    curve_dataset,
    search_dataset,
    with_caveats,
)
from dask_stability.api.results.held_out import is_superseded
from dask_stability.docstrings import documented
from dask_stability.errors import InputError, StoreError, warn
from dask_stability.reducers.sample_size.pairs import paired
from dask_stability.store.backends import open_backend
from dask_stability.store.zarr_tensor import ZarrTensor


@documented
def open_predictions(
    store: Any,
    partial: bool = False,
    *,
    candidates: Sequence[int] | None = None,
    out_of_bag: bool | str = "auto",
) -> xr.Dataset:
    """Open a stored audit, curve or search, lazily. No code from the store is run.

    It has what the calls so far have finished; an unfinished extension is left out, with a warning.
    Each chunk is checked against its completion record whenever it is read.

    $parameters
    store : path, URL or Zarr store
        What was passed as ``store`` when the run was made.

    Returns
    -------
    xarray.Dataset
        The lazy result of the call that made the store, such as `bootstrap_predictions`.

    Examples
    --------
    $diabetes
    >>> from zarr.storage import MemoryStore
    >>> from dask_stability import bootstrap_predictions
    >>> store = MemoryStore()
    >>> _ = bootstrap_predictions(Ridge(), X, y, n_bootstrap=10, store=store)
    >>> open_predictions(store)["bootstrap"].shape
    (10, 442)
    """
    tensor = ZarrTensor.open(open_backend(store))
    name, entries = tensor.backend.name, tensor.manifest.entries
    chosen = _chosen_slots(candidates, len(entries))
    if partial:
        n_refits = tensor.n_refits
        begun = [
            slot
            for slot in chosen
            if _has_original(tensor, slot) and tensor.n_ended(slot, n_refits)
        ]
    else:
        begun, n_refits = _finished(tensor, chosen, is_everyone=candidates is None)
    if begun:
        tensor.load_known()
        selection = tensor.select(
            tensor.layout.positions(begun), n_refits, tensor.finished_sets(begun)
        )
    if not begun or not len(selection.refits):
        raise StoreError(f"No refit in {name} has finished yet.")
    current = (each for each in tensor.sets if not is_superseded(each, tensor.manifest.metadata))
    if left_out := [each for each in current if each not in selection.sets]:
        message = f"In {name}, these sets of fits are unfinished, and so left out: {left_out}."
        warn(f"{message} Repeat the call that added them.")
    if tensor.manifest.kind == "audit":
        result = audit_dataset(selection, out_of_bag=out_of_bag)
    elif tensor.manifest.kind == "curve":
        if (n_pairs := len(paired(selection.refits)) // 2) < 2:
            raise StoreError(f"A curve needs 2 pairs at every size, and {name} has {n_pairs}.")
        result = curve_dataset(selection)
    else:
        result = search_dataset(selection)
    is_numbered = "candidate" in result.dims and result["candidate"].dtype.kind == "i"
    result = with_caveats(result.assign_coords(candidate=begun) if is_numbered else result)
    return CurveDataset.of(result) if tensor.manifest.kind == "curve" else result


def _chosen_slots(candidates: Any, n_stored: int) -> list[int]:
    if candidates is None:
        return list(range(n_stored))
    chosen = list(candidates) if np.iterable(candidates) else []
    # A mask would pass for the positions 0 and 1.
    are_positions = all(isinstance(at, Integral) and not isinstance(at, bool) for at in chosen)
    if not (chosen and are_positions and set(chosen) <= set(range(n_stored))):
        raise InputError(
            f"candidates must be a list of positions that lie between 0 and {n_stored - 1}; got "
            f"{candidates!r}."
        )
    return [int(at) for at in chosen]


def _has_original(tensor: ZarrTensor, slot: int) -> bool:
    return all(block in tensor.records for block in tensor.originals([slot]))


def _finished(tensor: ZarrTensor, chosen: list[int], *, is_everyone: bool) -> tuple[list[int], int]:
    """The candidates to open and their number of refits. Leaving any out warns, or is refused."""
    name, entries, sizes = tensor.backend.name, tensor.manifest.entries, tensor.finished_sizes()
    finished = [slot for slot in chosen if sizes[slot] or not is_everyone] or chosen
    if not any(sizes[slot] for slot in finished):  # name one that has not ended, if there is one
        finished = sorted(finished, key=lambda slot: tensor.has_ended(slot, entries[slot].n_asked))
    for slot in finished:
        size = sizes[slot] or entries[slot].n_asked
        if not (sizes[slot] and tensor.has_ended(slot, size) and _has_original(tensor, slot)):
            n_ended = tensor.n_ended(slot, size) // prod(tensor.layout.axes.values())
            raise StoreError(
                f"The run in {name} is unfinished, or has lost records: {n_ended} of {size} refits "
                f"of {entries[slot].candidate.title} are complete. Repeat the call that made it, "
                "or pass partial=True to read what is there."
            )
    n_refits, most = min(sizes[slot] for slot in finished), max(sizes[slot] for slot in finished)
    if is_everyone and n_refits < most:
        longest = [slot for slot in finished if sizes[slot] == most]
        uneven = (
            f"The cells of the grid in {name} have from {n_refits} to {most} refits. Pass "
            f"candidates={longest} for those with {most}, or candidates=range({len(entries)}) for "
            f"the first {n_refits} of all."
        )
        if not tensor.manifest.metadata.get("raced"):
            raise StoreError(uneven)
        message = f"A race stopped some candidates, so this has the members that all have. {uneven}"
        warn(message)
    if any(entries[slot].n_asked > sizes[slot] for slot in chosen):
        warn(
            f"An extension of the run in {name} is unfinished, so this has only the {n_refits} "
            f"refits of {len(finished)} candidate(s) that were finished before. Repeat that call "
            "to finish it, or pass partial=True."
        )
    return finished, n_refits


@dataclass(frozen=True, kw_only=True)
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
    manifest, n_wanted, n_finished, n_bytes, failures = tensor.manifest, 0, 0, 0, []
    for name, each in {"": tensor, **tensor.sets}.items():
        layout, of_set = each.layout, name and f" of {name}"
        n_ended = sum(each.n_ended(slot, e.n_asked) for slot, e in enumerate(each.extents))
        n_wanted += sum(extent.n_asked for extent in each.extents) * prod(layout.axes.values())
        n_finished += n_ended
        n_bytes += n_ended * layout.bytes_per_refit
        failures += [
            f"refit {block.number * layout.refits_per_chunk + at}{of_set}: {cause}"
            for block, record in each.records.items()
            for at, cause in record.failures.items()
        ]
    return Status(
        kind=manifest.kind,
        model=manifest.study.model,
        n_candidates=len(manifest.entries),
        n_wanted=n_wanted,
        n_finished=n_finished,
        n_bytes=n_bytes,
        failures=failures,
        damage=tensor.damaged_files() if verify else None,
    )
