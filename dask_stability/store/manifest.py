"""The manifest: which run a store holds, and how far it has been asked to go."""

import json
import re
from collections.abc import Iterable, Sequence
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
from dask_stability.study.plan import Candidate, Code, Field, Pilot
from dask_stability.study.study import Plan, Study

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
#: A new release of these is taken to change a refit by rounding alone.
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
class Extent:
    """How far one candidate has got in one set of fits."""

    n_refits: int = 0  # the most ever asked for, which the arrays have room for
    n_asked: int = 0  # by the latest call, or as many as were finished before it
    n_finished: int = 0  # the most that a call saw through


@dataclass(kw_only=True)
class Entry(Extent):
    """A candidate in a store: how it is fitted, and its extent in the main set."""

    candidate: Candidate
    engine: str
    reason: str = ""  # why the model is fitted by its own ``fit``
    seconds: float
    holds_gil: bool
    #: The digests of the user's code that is known to give every stored refit.
    code: dict[str, str] = field(default_factory=dict)
    format_version: int = FORMAT_VERSION  # when it was begun
    is_cleared: bool = False  # of any fault of format 2, by a replay of every refit
    original_suffix: str = ""  # that format 2 added to the key in the original's record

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


@dataclass(kw_only=True)
class StoredSet:
    """A set of fits beside the main one."""

    description: dict[str, str]
    draws: list[str]  # a digest of the training rows of each fit
    layout: Layout
    extents: list[Extent]  # one for each entry

    def take_up(
        self, name: str, description: dict[str, str], draws: list[str], store_name: str
    ) -> None:
        """Refuse another set under this one's name. The same set may be shorter or longer."""
        pairs = enumerate(zip(self.draws, draws, strict=False))
        found = [f"fit {refit} has other rows" for refit, (old, new) in pairs if old != new]
        if found := differences("its description", self.description, description) + found:
            raise StoreMismatchError(
                f"{store_name} holds another set of fits named {name!r}: {found[0]}. Repeat the "
                "original call, or pass a new store."
            )
        self.draws += draws[len(self.draws) :]


@dataclass(kw_only=True)
class Manifest:
    """Strict JSON with a checksum. Only the driver writes it."""

    run_id: str
    kind: str
    study: Study
    seed: int
    versions: dict[str, str]
    inputs: dict[str, dict[str, str]]
    attrs: dict[str, Any]
    layout: Layout
    entries: list[Entry]
    sets: dict[str, StoredSet] = field(default_factory=dict)
    known: dict[str, Field] = field(default_factory=dict)
    known_digests: dict[str, str] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    revision: int = 0  # tells which copy is the later, if a kill comes between the two

    def take_metadata(self, plan: Plan) -> None:
        """Keep the caller's latest word on each subject; an empty one withdraws the last."""
        self.metadata = {
            name: said for name, said in (self.metadata | plan.metadata).items() if said
        }
        stored, self.study = self.study, plan.study
        if plan.study.event is None:
            self.study = replace(plan.study, event=stored.event, event_by=stored.event_by)

    def add_entries(self, entries: Sequence[Entry]) -> None:
        self.entries += entries
        for each in self.sets.values():
            each.extents += (Extent() for _ in entries)

    def take_up(self, plan: Plan, store_name: str) -> Plan:
        """Refuse a plan whose numbers would not belong with the stored ones, or else adopt it.

        Format 2 hid a FunctionModel whole. The plan's fuller descriptions take the place of such
        ones, and it is returned with the keys that the records name.
        """
        plan = self._with_format_2_keys(plan)
        if found := self._differences(plan):
            found = [change for change in (self.version_change(plan), *found) if change]
            shown = "; ".join(found[:_MOST_DIFFERENCES])
            if len(found) > _MOST_DIFFERENCES:
                shown += f"; and {len(found) - _MOST_DIFFERENCES} more"
            raise StoreMismatchError(
                f"{store_name} holds another run: {shown}. Repeat the original call to resume it, "
                "read it with open_predictions, or pass a new store."
            )
        self.inputs, given = plan.inputs, {each.key: each for each in plan.candidates}
        for entry in self.entries:
            if (new := given.get(entry.candidate.key)) and new.model != entry.candidate.model:
                entry.candidate = new
        return plan

    def _with_format_2_keys(self, plan: Plan) -> Plan:
        """Format 2 keyed a FunctionModel in a grid by a digest that is no longer made.

        Such cells are paired by what else they say, then in order. A replay refuses a wrong pair.
        """
        candidates, stored_keys = list(plan.candidates), {e.candidate.key for e in self.entries}
        unclaimed = {e.candidate.key: e.candidate for e in self.entries if e.format_version == 2}
        for each in candidates:
            unclaimed.pop(each.key, None)
        for at, each in enumerate(candidates):
            alike = (key for key, old in unclaimed.items() if _is_same_cell(old, each))
            if each.key not in stored_keys and (key := next(alike, None)):
                candidates[at] = replace(each, key=unclaimed.pop(key).key)
        return replace(plan, candidates=tuple(candidates))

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
        content["study"] = json.loads(self.study.to_json())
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
                content = format_1.with_study(content)
            sets = _with_safe_names(content.get("sets", {}))
            parsed: dict[str, Any] = {
                "study": Study.from_json(json.dumps(content["study"])),
                "layout": _parse_layout(content["layout"]),
                "entries": list(map(_parse_entry, content["entries"])),
                "sets": {name: _parse_set(each) for name, each in sets.items()},
                "known": _parse_fields(content["known"]),
            }
            return cls(**content | parsed)
        except (AttributeError, KeyError, TypeError, ValueError):
            return None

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


def _parse_entry(entry: dict[str, Any]) -> Entry:
    if fixes := entry["candidate"].pop("fixes", None):  # format 2 listed faults of format 1
        entry["original_suffix"] = fixes.get("original", "")
    return Entry(candidate=Candidate(**entry.pop("candidate")), **entry)


def _parse_set(stored: dict[str, Any]) -> StoredSet:
    extents = [Extent(**extent) for extent in stored.pop("extents")]
    return StoredSet(layout=_parse_layout(stored.pop("layout")), extents=extents, **stored)


def _parse_layout(layout: dict[str, Any]) -> Layout:
    return Layout(fields=_parse_fields(layout.pop("fields")), **layout)


def _parse_fields(described: dict[str, Any]) -> dict[str, Field]:
    return {
        name: Field(tuple(f["dims"]), tuple(f["shape"]), f["dtype"], f["per_refit"])
        for name, f in _with_safe_names(described).items()
    }


def _with_safe_names(folders: dict[str, Any]) -> dict[str, Any]:
    if not all(re.fullmatch(r"\w+", name) for name in folders):
        raise ValueError("A folder's name may not point outside the store.")
    return folders
