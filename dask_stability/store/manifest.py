"""The manifest: which run a store holds, and how its arrays are cut into chunks."""

import re
from dataclasses import asdict, dataclass, field
from functools import cache
from importlib.metadata import version
from math import ceil
from typing import Any

from dask_stability.errors import StoreDamagedError, StoreError, StoreMismatchError
from dask_stability.fingerprint import differences
from dask_stability.plan import ORIGINAL, Block, Candidate, Field, Plan
from dask_stability.store import encoding
from dask_stability.store.backends import Backend

FORMAT_VERSION = 2
KEY = "zarr.json"
_ATTRIBUTE = "dask_stability"


@cache
def library_versions() -> dict[str, str]:
    import sklearn

    others = {name: version(name) for name in ("dask-stability", "numpy", "scipy", "pandas")}
    return {"scikit-learn": sklearn.__version__} | others


@dataclass(frozen=True)
class Layout:
    """The shape of a run's chunks, fixed when its store is made."""

    fields: dict[str, Field]
    has_grid: bool
    n_splits: int | None
    refits_per_chunk: int
    points_per_chunk: dict[str, int]  # by field, along its first dimension

    def fields_of(self, block: Block) -> dict[str, Field]:
        per_refit = block.number != ORIGINAL
        return {name: f for name, f in self.fields.items() if f.per_refit == per_refit}

    def leading(self, name: str, candidate: Any, split: Any, refit: Any) -> tuple[Any, ...]:
        """Keep, of one value for each leading axis, those for the axes that this array has."""
        per_refit = self.fields[name].per_refit
        has_axis = self.has_grid, per_refit and self.n_splits is not None, per_refit
        return tuple(v for v, has in zip((candidate, split, refit), has_axis, strict=True) if has)

    def dims(self, name: str) -> tuple[str, ...]:
        return self.leading(name, "candidate", "split", "refit") + self.fields[name].dims

    def chunk_shape(self, name: str) -> tuple[int, ...]:
        """One chunk's shape: its refits, then the field's own dimensions."""
        shape = self.fields[name].shape
        own = (self.points_per_chunk[name], *shape[1:]) if shape else ()
        return (self.refits_per_chunk if self.fields[name].per_refit else 1, *own)

    def n_pieces(self, name: str) -> int:
        """How many chunks one block fills in an array."""
        shape = self.fields[name].shape
        return ceil(shape[0] / self.points_per_chunk[name]) if shape else 1

    def key(self, name: str, block: Block, piece: int) -> str:
        n_dims = len(self.fields[name].dims)
        own = (piece, *[0] * n_dims)[:n_dims]
        return encoding.chunk_key(name, self.leading(name, *block) + own)

    @property
    def bytes_per_refit(self) -> int:
        return sum(f.nbytes for f in self.fields.values() if f.per_refit)


@dataclass
class Entry:
    """A candidate in a store: how it is fitted, and how many refits have been asked of it."""

    candidate: Candidate
    engine: str
    seconds: float
    n_refits: int = 0


@dataclass
class Manifest:
    """Strict JSON in the root group's attributes. Only the driver writes it, and it only grows."""

    run_id: str
    kind: str
    seed: int
    versions: dict[str, str]
    inputs: dict[str, dict[str, str]]
    attrs: dict[str, Any]
    layout: Layout
    entries: list[Entry] = field(default_factory=list)
    labels: dict[str, Field] = field(default_factory=dict)
    label_digests: dict[str, str] = field(default_factory=dict)
    remarks: dict[str, Any] = field(default_factory=dict)

    def take_remarks(self, plan: Plan) -> None:
        self.remarks = {name: said for name, said in (self.remarks | plan.remarks).items() if said}

    def to_bytes(self) -> bytes:
        content = {"format_version": FORMAT_VERSION} | asdict(self)
        return encoding.group_metadata({_ATTRIBUTE: encoding.seal(content)})

    @classmethod
    def read(cls, backend: Backend) -> "Manifest | None":
        """Return the store's manifest, or None where a new store may be made."""
        [data] = backend.get([KEY])
        if data is None and backend.is_vacant():
            return None
        sealed = encoding.from_json(data).get("attributes", {}).get(_ATTRIBUTE)
        if not isinstance(sealed, dict) and backend.get(["records/zarr.json"]) == [None]:
            raise StoreError(
                f"{backend.name} holds something that is not a dask_stability store, so it is "
                "left untouched. Pass a new or empty location as store."
            )
        sealed = sealed if isinstance(sealed, dict) else {}
        found = sealed.get("format_version")
        if isinstance(found, int) and found > FORMAT_VERSION:
            raise StoreError(
                f"{backend.name} has store format {found}, and this release reads formats up to "
                f"{FORMAT_VERSION}. Upgrade dask_stability to open it."
            )
        try:
            return cls._parse(encoding.unseal(sealed) or {})
        except (KeyError, TypeError, ValueError):
            raise StoreDamagedError(
                f"The manifest of {backend.name} ({KEY}) is missing or damaged, so nothing can "
                "vouch for its arrays. Restore that file from a copy, or run into a new store."
            ) from None

    @classmethod
    def _parse(cls, content: dict[str, Any]) -> "Manifest":
        del content["format_version"]
        layout = content["layout"] | {"fields": _parse_fields(content["layout"]["fields"])}
        entries = [
            Entry(**entry | {"candidate": Candidate(**entry["candidate"])})
            for entry in content["entries"]
        ]
        parsed: dict[str, Any] = {"layout": Layout(**layout), "entries": entries}
        parsed["labels"] = _parse_fields(content["labels"])
        return cls(**content | parsed)

    def check_same_run(self, plan: Plan, store_name: str) -> None:
        """Refuse a plan whose numbers would not belong with the stored ones."""
        found = self._differences(plan)
        if found:
            more = f"; and {len(found) - 6} more" if len(found) > 6 else ""
            raise StoreMismatchError(
                f"{store_name} holds another run: {'; '.join(found[:6])}{more}. Repeat the "
                "original call to resume it, read it with open_predictions, or pass a new store."
            )

    def _differences(self, plan: Plan) -> list[str]:
        if plan.kind != self.kind:
            return [f"its kind is {self.kind}, not {plan.kind}"]
        ours = library_versions()["scikit-learn"]
        if self.versions["scikit-learn"] != ours:
            return [f"scikit-learn was {self.versions['scikit-learn']}, is {ours}"]
        found = differences("random_state", {"": str(self.seed)}, {"": str(plan.seed)})
        if plan.has_grid != self.layout.has_grid:
            found.append(f"param_grid was {'given' if self.layout.has_grid else 'None'}")
        for name in self.inputs | plan.inputs:
            found += differences(name, self.inputs.get(name, {}), plan.inputs.get(name, {}))
        stored = {entry.candidate.key: entry.candidate for entry in self.entries}
        for candidate in plan.candidates:
            if not found and candidate.key in stored:
                subject = f"estimator for {candidate.title}"
                found = differences(subject, stored[candidate.key].model, candidate.model)
        return found


def _parse_fields(described: dict[str, Any]) -> dict[str, Field]:
    if not all(re.fullmatch(r"\w+", name) for name in described):
        raise ValueError("An array's name may not point outside the store.")
    return {
        name: Field(tuple(f["dims"]), tuple(f["shape"]), f["dtype"], f["per_refit"])
        for name, f in described.items()
    }
