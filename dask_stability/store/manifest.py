"""The manifest: which run a store holds, and how far it has been asked to go."""

import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from importlib import import_module
from importlib.metadata import version
from typing import Any, Self

from dask_stability.errors import StoreDamagedError, StoreError, StoreMismatchError
from dask_stability.store import encoding, format_1
from dask_stability.store.backends import Backend
from dask_stability.store.chunks import MARKER, Layout
from dask_stability.study.disclosure import differences, shortened
from dask_stability.study.plan import Candidate, Code, Field, Pilot, Plan

FORMAT_VERSION = 3
#: Other tools replace the root's attributes as a matter of course, so there is a second copy.
KEY, COPY = "zarr.json", "records/manifest.json"
_ATTRIBUTE = "dask_stability"
#: The packages that are installed under another name than they are imported by.
_PROJECTS = {
    "dask_stability": "dask-stability",
    "imblearn": "imbalanced-learn",
    "sklearn": "scikit-learn",
    "sksurv": "scikit-survival",
}
#: A new release of these changes a refit by rounding alone, or else by one of a candidate's fixes.
_FOUNDATIONS = "dask-stability", "numpy", "scipy", "pandas"
_HIDDEN_MODEL = re.compile(r"<FunctionModel \w+>")  # as format 2 spelled it
_MOST_DIFFERENCES = 4  # in one message


def versions_for(libraries: Iterable[str]) -> dict[str, str]:
    """The versions of these libraries, and of those that every run uses."""
    versions = dict(library_versions())
    for library in libraries:
        project = _PROJECTS.get(library, library)
        if project not in versions and (found := _version(library, project)):
            versions[project] = found
    return versions


def _version(library: str, project: str) -> str | None:
    """Ask the loaded module first, as the files may have been upgraded beneath it."""
    try:
        loaded = getattr(import_module(library), "__version__", None)
        return str(loaded) if isinstance(loaded, str) else version(project)
    except ImportError:  # it is absent, as code may allow for, or does not say
        return None


@cache
def library_versions() -> dict[str, str]:
    import sklearn

    others = {name: version(name) for name in _FOUNDATIONS}
    return {"scikit-learn": sklearn.__version__} | others


@dataclass(kw_only=True)
class Entry:
    """A candidate in a store: how it is fitted, and how far."""

    candidate: Candidate
    engine: str
    reason: str = ""  # why the model is fitted by its own ``fit``
    seconds: float
    holds_gil: bool
    #: The digests of the user's code that is known to give every stored refit.
    code: dict[str, str] = field(default_factory=dict)
    format_version: int = FORMAT_VERSION  # when it was begun
    n_refits: int = 0  # the most ever asked for, which the arrays have room for
    n_asked: int = 0  # by the latest call, or as many as were finished before it
    n_finished: int = 0  # the most that a call saw through

    @classmethod
    def of(cls, candidate: Candidate, code: Code, pilot: Pilot) -> Self:
        return cls(
            candidate=candidate,
            code=code.digests,
            engine=pilot.engine,
            reason=pilot.reason,
            seconds=pilot.seconds,
            holds_gil=pilot.holds_gil,
        )

    @property
    def is_vetted(self) -> bool:
        """Format 1 judged its two solver kernels by their mean error, and not point by point."""
        return self.format_version > 1 or self.engine not in ("linear", "logistic")


@dataclass(kw_only=True)
class Manifest:
    """Strict JSON with a checksum. Only the driver writes it."""

    run_id: str
    kind: str
    seed: int
    versions: dict[str, str]
    inputs: dict[str, dict[str, str]]
    attrs: dict[str, Any]
    layout: Layout
    entries: list[Entry]
    known: dict[str, Field] = field(default_factory=dict)
    known_digests: dict[str, str] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    revision: int = 0  # tells which copy is the later, if a kill comes between the two

    def take_metadata(self, plan: Plan) -> None:
        """Keep the caller's latest word on each subject; an empty one withdraws the last."""
        self.metadata = {
            name: said for name, said in (self.metadata | plan.metadata).items() if said
        }
        # Facts that only describe a run are no reason for a store to leave format 1.
        if all(entry.format_version == 1 for entry in self.entries):
            self.metadata.pop("facts", None)

    def with_stored_keys(self, plan: Plan) -> Plan:
        """The plan, with the keys that the records of a store begun in an earlier format name."""
        former = {entry.candidate.key for entry in self.entries if entry.format_version == 1}
        candidates = [
            replace(each, key=each.former_key) if each.former_key in former else each
            for each in plan.candidates
        ]
        # Format 2 keyed a FunctionModel in a grid by a digest that is no longer made. Such cells
        # are paired by what else they say, then in order. A replay refuses any wrong pair.
        unclaimed = {e.candidate.key: e.candidate for e in self.entries if e.format_version == 2}
        stored_keys = {entry.candidate.key for entry in self.entries}
        for each in candidates:
            unclaimed.pop(each.key, None)
        for at, each in enumerate(candidates):
            alike = (key for key, old in unclaimed.items() if _is_same_cell(old, each))
            if each.key not in stored_keys and (key := next(alike, None)):
                candidates[at] = replace(each, key=unclaimed.pop(key).key)
        return replace(plan, candidates=tuple(candidates))

    def take_descriptions(self, plan: Plan) -> None:
        """Fill in, from the same call, what could not be shown or compared of format 1."""
        self.inputs = plan.inputs
        if self.attrs["model"].endswith(format_1.CUT):
            self.attrs = self.attrs | {"model": plan.attrs["model"]}
        given = {candidate.key: candidate for candidate in plan.candidates}
        for entry in self.entries:
            stored = entry.candidate
            is_cut = format_1.CUT in stored.title
            if (new := given.get(stored.key)) and (is_cut or new.model != stored.model):
                entry.candidate = replace(new, fixes=stored.fixes)

    def version_change(self, plan: Plan) -> str:
        """Say how the models' libraries differ from any of those that made the refits."""
        return ", ".join(
            f"{name} was {self.versions[name]}, is {ours}"
            for name, ours in _versions_of_models(plan).items()
            if self.versions.get(name, ours) != ours
        )

    def note_versions(self, plan: Plan) -> None:
        """Add today's versions to those that made the refits."""
        self.versions = self.versions | {
            name: " and ".join(dict.fromkeys([*self.versions.get(name, ours).split(" and "), ours]))
            for name, ours in _versions_of_models(plan).items()
        }

    def to_bytes(self, replacing: bytes | None = None) -> bytes:
        """A group's metadata, with whatever other attributes the file to be replaced has."""
        content: dict[str, Any] = {"format_version": FORMAT_VERSION} | asdict(self)
        for entry in content["entries"]:
            del entry["candidate"]["former_key"]
        return encoding.group_metadata(
            _attributes(replacing) | {_ATTRIBUTE: encoding.seal(content)}
        )

    @classmethod
    def read(cls, backend: Backend) -> "Manifest | None":
        """Return the store's manifest, or None where a new store may be made."""
        root, copy = backend.get([KEY, COPY])
        if root is None and copy is None and backend.is_vacant():
            return None
        for data in root, copy:
            found = _sealed(data).get("format_version")
            if isinstance(found, int) and found > FORMAT_VERSION:
                raise StoreError(
                    f"{backend.name} has store format {found}, and this release reads formats up "
                    f"to {FORMAT_VERSION}. Upgrade dask_stability to open it."
                )
        first, second = cls.parse(root), cls.parse(copy)
        if first and second:  # the copy lies among the records, so it is the one that is theirs
            is_later = first.run_id == second.run_id and first.revision >= second.revision
            return first if is_later else second
        if first or second:
            return first or second
        if not (_sealed(root) or copy) and backend.get([MARKER]) == [None]:
            raise StoreError(
                f"{backend.name} holds something that is not a dask_stability store, so it is "
                "left untouched. Pass a new or empty location as store."
            )
        raise StoreDamagedError(
            f"The manifest of {backend.name} is missing or damaged, in both {KEY} and {COPY}, so "
            "nothing can vouch for its arrays. Restore either file, or run into a new store."
        )

    @classmethod
    def parse(cls, data: bytes | None) -> Self | None:
        """Return the manifest in a file, or None unless it is whole."""
        try:
            content = encoding.unseal(_sealed(data)) or {}
            if (format_version := content.pop("format_version")) == 1:
                content = format_1.upgraded(content)
            if format_version <= 2:
                content["metadata"] = content.pop("remarks", {})
            layout = content["layout"] | {"fields": _parse_fields(content["layout"]["fields"])}
            entries = [
                Entry(**entry | {"candidate": Candidate(**entry["candidate"])})
                for entry in content["entries"]
            ]
            parsed: dict[str, Any] = {"layout": Layout(**layout), "entries": entries}
            parsed["known"] = _parse_fields(content["known"])
            return cls(**content | parsed)
        except (AttributeError, KeyError, TypeError, ValueError):
            return None

    def check_same_run(self, plan: Plan, store_name: str) -> None:
        """Refuse a plan whose numbers would not belong with the stored ones."""
        if found := self._differences(plan):
            found = [change for change in (self.version_change(plan), *found) if change]
            shown = "; ".join(found[:_MOST_DIFFERENCES])
            if len(found) > _MOST_DIFFERENCES:
                shown += f"; and {len(found) - _MOST_DIFFERENCES} more"
            raise StoreMismatchError(
                f"{store_name} holds another run: {shown}. Repeat the original call to resume it, "
                "read it with open_predictions, or pass a new store."
            )

    def _differences(self, plan: Plan) -> list[str]:
        if plan.kind != self.kind:
            return [f"its kind is {self.kind}, not {plan.kind}"]
        found = differences("random_state", {"": str(self.seed)}, {"": str(plan.seed)})
        if plan.has_grid != self.layout.has_grid:
            found.append(f"param_grid was {'given' if self.layout.has_grid else 'None'}")
        for name in self.inputs | plan.inputs:
            found += differences(name, self.inputs.get(name, {}), plan.inputs.get(name, {}))
        stored = {entry.candidate.key: entry.candidate for entry in self.entries}
        for candidate in plan.candidates:
            if not found and candidate.key in stored:
                subject = f"estimator for {shortened(candidate.title)}"
                found = differences(subject, stored[candidate.key].model, candidate.model)
        return found


def _versions_of_models(plan: Plan) -> dict[str, str]:
    return {name: v for name, v in versions_for(plan.libraries).items() if name not in _FOUNDATIONS}


def _is_same_cell(stored: Candidate, given: Candidate) -> bool:
    pattern = _HIDDEN_MODEL.split(stored.title)
    is_match = re.fullmatch(r"FunctionModel\(.*".join(map(re.escape, pattern)), given.title)
    return "FunctionModel(" in given.title and bool(is_match)


def _attributes(data: bytes | None) -> dict[str, Any]:
    attributes = encoding.from_json(data).get("attributes")
    return attributes if isinstance(attributes, dict) else {}


def _sealed(data: bytes | None) -> dict[str, Any]:
    sealed = _attributes(data).get(_ATTRIBUTE)
    return sealed if isinstance(sealed, dict) else {}


def _parse_fields(described: dict[str, Any]) -> dict[str, Field]:
    if not all(re.fullmatch(r"\w+", name) for name in described):
        raise ValueError("An array's name may not point outside the store.")
    return {
        name: Field(tuple(f["dims"]), tuple(f["shape"]), f["dtype"], f["per_refit"])
        for name, f in described.items()
    }
