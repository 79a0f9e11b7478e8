"""The manifest: which run a store holds, and how far it has been asked to go."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from importlib import import_module
from importlib.metadata import version
from typing import Any, Self

from dask_stability.errors import StoreDamagedError, StoreError, StoreMismatchError
from dask_stability.store import encoding, old_formats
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
_MOST_DIFFERENCES = 4  # in one message


def versions_for(libraries: Iterable[str]) -> dict[str, str]:
    """The versions of these libraries, and of those that every run uses."""
    versions = dict(library_versions())
    for library in libraries:
        project = _PROJECTS.get(library, library)
        if project not in versions:
            with suppress(ImportError):  # it is absent, as code may allow for, or does not say
                # Ask the loaded module first, as the files may have been upgraded beneath it.
                loaded = getattr(import_module(library), "__version__", None)
                if found := str(loaded) if isinstance(loaded, str) else version(project):
                    versions[project] = found
    return versions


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
        """Take the plan's study and metadata. An empty item of metadata deletes the stored one."""
        latest = self.metadata | plan.metadata
        self.metadata = {name: value for name, value in latest.items() if value}
        stored, self.study = self.study, plan.study
        if plan.study.event is None:
            self.study = replace(plan.study, event=stored.event, event_by=stored.event_by)

    def take_up(self, plan: Plan, store_name: str) -> Plan:
        """Refuse a plan whose numbers would not belong with the stored ones, or else adopt it.

        Format 2 hid a FunctionModel whole. The plan's fuller descriptions take the place of such
        ones, and it is returned with the keys that the records name.
        """
        of_format_2 = [entry.candidate for entry in self.entries if entry.format_version == 2]
        keys = {entry.candidate.key for entry in self.entries}
        plan = old_formats.with_format_2_keys(plan, of_format_2, taken=keys)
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

    def version_change(self, plan: Plan) -> str:
        """Say how the models' libraries differ from any of those that made the refits."""
        return ", ".join(
            f"{name} was {self.versions[name]}, is {ours}"
            for name, ours in _versions_of_models(plan).items()
            if self.versions.get(name, ours) != ours
        )

    def note_versions(self, plan: Plan) -> None:
        """Add today's versions to those that made the refits."""
        for name, ours in _versions_of_models(plan).items():
            earlier = self.versions.get(name, ours).split(" and ")
            self.versions[name] = " and ".join(dict.fromkeys([*earlier, ours]))

    def to_bytes(self, replacing: bytes | None = None) -> bytes:
        """A group's metadata, with whatever other attributes the file to be replaced has."""
        content: dict[str, Any] = {"format_version": FORMAT_VERSION} | asdict(self)
        content["study"] = json.loads(self.study.to_json())
        ours = {_ATTRIBUTE: encoding.seal(content)}
        return encoding.group_metadata(_attributes(replacing) | ours)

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
                content = old_formats.from_format_1(content)
            if format_version <= 2:
                content = old_formats.from_format_2(content)
            for entry in content["entries"]:
                entry["candidate"] = Candidate(**entry["candidate"])
            sets = _with_safe_names(content.get("sets", {}))
            for each in content, *sets.values():
                each["layout"]["fields"] = _parse_fields(each["layout"]["fields"])
                each["layout"] = Layout(**each["layout"])
            for each in sets.values():
                each["extents"] = [Extent(**extent) for extent in each["extents"]]
            content |= {
                "study": Study.from_json(json.dumps(content["study"])),
                "entries": [Entry(**entry) for entry in content["entries"]],
                "sets": {name: StoredSet(**each) for name, each in sets.items()},
                "known": _parse_fields(content["known"]),
            }
            return cls(**content)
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


def _attributes(data: bytes | None) -> dict[str, Any]:
    attributes = encoding.from_json(data).get("attributes")
    return attributes if isinstance(attributes, dict) else {}


def _sealed(data: bytes | None) -> dict[str, Any]:
    sealed = _attributes(data).get(_ATTRIBUTE)
    return sealed if isinstance(sealed, dict) else {}


def _parse_fields(described: dict[str, Any]) -> dict[str, Field]:
    return {
        name: Field(tuple(f["dims"]), tuple(f["shape"]), f["dtype"], f["per_refit"])
        for name, f in _with_safe_names(described).items()
    }


def _with_safe_names(folders: dict[str, Any]) -> dict[str, Any]:
    if not all(re.fullmatch(r"\w+", name) for name in folders):
        raise ValueError("A folder's name may not point outside the store.")
    return folders
