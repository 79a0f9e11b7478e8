"""Take up a stored run, once it is sure that new refits would belong with the stored ones."""

import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from itertools import groupby
from typing import Any, NoReturn

import numpy as np

from dask_stability.engine.ledger import Ledger
from dask_stability.engine.pilots import Pilots, check_fields, run_pilots
from dask_stability.engine.pool import CRASHED
from dask_stability.engine.progress import Progress, notice
from dask_stability.engine.schedulers import Cost, Scheduler
from dask_stability.engine.tasks import ReplayTask, RetryTask, StoredRefits
from dask_stability.errors import RefitError, StabilityWarning, StoreMismatchError
from dask_stability.fitting.agreement import Verdict, are_same, shows_change
from dask_stability.store import Backend, Entry, Manifest, ZarrTensor
from dask_stability.study.fingerprint import UNSEEN, is_users
from dask_stability.study.plan import ORIGINAL, OWN_FIT, PYTHON, Block, Candidate, Cell, Pilot, Plan

#: So many refits outvote two that rounding has tipped, and show how far apart refits are.
N_REPLAYS = 5
_MOST_NAMED = 3  # changes, in one message
_NOTICE_SECONDS = 10.0  # of replays; a shorter delay needs no explanation
_MIXED = "mixed"  # in place of a digest, where refits may come from two versions of the code

#: A refit's block, and its position there.
_Place = tuple[Block, int]


def refuse(candidate: Candidate, store_name: str, reason: str) -> NoReturn:
    raise StoreMismatchError(
        f"The refits of {candidate.title} in {store_name} are not those that this call would "
        f"make: {reason}. Pass a new store."
    )


class Replay:
    """The check of some stored candidates. ``at`` is a candidate's position in the plan."""

    def __init__(
        self, plan: Plan, ledger: Ledger, entries: Mapping[int, Entry], capacity: int, upgrade: str
    ) -> None:
        assert ledger.tensor.files is not None
        self.plan, self.ledger, self.entries = plan, ledger, entries
        self.files, self.records = ledger.tensor.files, ledger.tensor.records
        self.capacity, self.upgrade = capacity, upgrade
        self.changes = {at: plan.code[at].changes(entry.code) for at, entry in entries.items()}
        #: What a release did to some refits, and has since been mended.
        self.faults = {
            at: plan.candidates[at].fixes.get("some refits")
            for at, entry in entries.items()
            if "some refits" not in entry.candidate.fixes
        }
        self.varying: set[int] = set()

    def doubts(self, at: int) -> bool:
        return bool(self.changes[at] or self.faults.get(at))

    def check_settings(self) -> None:
        """Another cut-off is another model, unless it may have been changed to mend a failure."""
        for at, entry in self.entries.items():
            changed = self.plan.code[at].settings.intersection(self.changes[at], entry.code)
            changed -= {name for name in changed if entry.code[name] == _MIXED}
            blocks = self.ledger.recorded(at, self.capacity)
            has_failures = any(self.records[block].failures for block, _ in blocks)
            if changed and entry.n_finished >= entry.n_asked and not has_failures:
                raise StoreMismatchError(
                    f"The estimator has changed: there is a change to {min(changed)}. Restore it, "
                    "or pass a new store."
                )

    def check_refits(self, positions: Sequence[int]) -> None:
        """Replay a few of each candidate, from first to last; then the rest of the doubted."""
        places = {at: self._places(at) for at in positions}
        peers = {at: self._peers(places[at]) for at in positions}
        few = {at: _spaced(places[at]) for at in positions}
        self._run(
            [task for at in positions for p in few[at] for task in self._tasks([p], peers[at])]
        )
        doubted = [at for at in positions if self.doubts(at) and at not in self.varying]
        rest = {at: [place for place in places[at] if place not in few[at]] for at in doubted}
        tasks = [task for at in doubted for task in self._tasks(rest[at], peers[at])]
        if self._seconds(tasks) > _NOTICE_SECONDS:
            changes = self._named_changes(doubted[0]) or "An earlier release began this run"
            notice(f"{changes}, so every stored refit is made again, to check it.")
        self._run(tasks)

    def keeps_original(self, at: int, pilot: Pilot) -> bool:
        """False if the pilot should take the place of the stored fit on all rows."""
        for block in self.ledger.tensor.originals([self.ledger.slots[at]]):
            record = self.records[block]
            if are_same(self.files.read_block(block, record), pilot.values):
                continue
            if record.processor != pilot.processor:
                # No spread says how far rounding may move a score, but the refits have vouched for
                # the model. An edit may have changed what only this fit runs, such as the scorer.
                return not self.changes[at]
            again = run_pilots(self.plan, self.ledger.scheduler, {at: OWN_FIT})[at]
            if again.processor == pilot.processor and not are_same(pilot.values, again.values):
                self._note_varying(at, "the fit on all rows")
            else:
                self._refuse(at, "the fit on all rows")
        return True

    def conclude(self) -> None:
        """Nothing was refused, so the store may take today's code for its own."""
        for at, entry in self.entries.items():
            if at in self.varying:
                changes = self._named_changes(at)
                warnings.warn(
                    f"{self.plan.candidates[at].title} gives other predictions each time that it "
                    "is fitted, so nothing shows that it is the stored model. "
                    f"{changes and f'{changes}. '}Give it a random_state parameter.",
                    StabilityWarning,
                    stacklevel=1,
                )
            if self.changes[at] and self._reaches_all(at):
                entry.code = self.plan.code[at].digests
            elif entry.code:
                entry.code = entry.code | dict.fromkeys(self.changes[at], _MIXED)

    def _reaches_all(self, at: int) -> bool:
        """A call for fewer refits has no resamples for the later ones."""
        lengths, slot = dict(self.ledger.recorded(at, self.capacity)), self.ledger.slots[at]
        return all(
            record.count <= lengths.get(block, 0)
            for block, record in self.records.items()
            if block.candidate == slot and block.number != ORIGINAL
        )

    def _places(self, at: int) -> list[_Place]:
        """The stored refits that succeeded and are intact."""
        self.ledger.verify([block for block, _ in self.ledger.recorded(at, self.capacity)])
        return [
            (block, position)
            for block, length in self.ledger.recorded(at, self.capacity)
            for position in range(min(self.records[block].count, length))
            if position not in self.records[block].failures
        ]

    def _by_block(self, places: Sequence[_Place]) -> list[StoredRefits]:
        return [
            StoredRefits(self.ledger.task(block, self.records[block].count), [p for _, p in group])
            for block, group in groupby(places, key=lambda place: place[0])
        ]

    def _peers(self, places: Sequence[_Place]) -> dict[Cell, list[StoredRefits]]:
        by_cell = defaultdict[Cell, list[_Place]](list)
        for place in places:
            by_cell[place[0].cell].append(place)
        return {cell: self._by_block(own[:N_REPLAYS]) for cell, own in by_cell.items()}

    def _tasks(
        self, places: Sequence[_Place], peers: Mapping[Cell, list[StoredRefits]]
    ) -> list[ReplayTask]:
        return [ReplayTask(each, peers[each.task.block.cell]) for each in self._by_block(places)]

    def _seconds(self, tasks: Sequence[ReplayTask]) -> float:
        stored = (replay.stored for replay in tasks)
        return sum(self.entries[s.task.cell[0]].seconds * len(s.positions) for s in stored)

    def _run(self, tasks: Sequence[ReplayTask]) -> None:
        found = defaultdict[int, dict[tuple[Cell, int], Verdict]](dict)  # by cell and refit

        def judge(replay: ReplayTask, verdicts: Any) -> None:
            task, at = replay.stored.task, replay.stored.task.cell[0]
            if verdicts == CRASHED:
                raise RefitError(
                    f"A stored refit of {self.plan.candidates[at].title} killed its worker when it "
                    "was made again, as a check. The store is as it was, so repeat the call."
                )
            for refit, verdict in verdicts.items():
                found[at][task.cell, refit] = verdict
                if verdict is Verdict.VARIES:
                    self._note_varying(at, f"refit {refit}")
                elif verdict is Verdict.CHANGED or (verdict is Verdict.APART and self.doubts(at)):
                    self._refuse(at, f"refit {refit}", is_elsewhere=verdict is Verdict.APART)
            progress.advance(len(verdicts))

        total = sum(len(replay.stored.positions) for replay in tasks)
        with closing(Progress(total=total, done=0, what="replayed refits")) as progress:
            self.ledger.scheduler.run(tasks, judge, Cost(seconds=self._seconds(tasks)))
        for at, verdicts in found.items():
            if shows_change(verdicts.values()):
                refit = min(r for (_, r), verdict in verdicts.items() if verdict is Verdict.APART)
                self._refuse(at, f"refit {refit}", is_elsewhere=True)

    def _note_varying(self, at: int, what: str) -> None:
        """No replay can clear such a model, so it is refused on any sure sign of a change."""
        stored, code = self.entries[at].code, self.plan.code[at]
        is_comparable = stored.get(PYTHON) == code.digests.get(PYTHON)
        if self.upgrade or (is_comparable and code.edits.intersection(self.changes[at], stored)):
            self._refuse(at, what)
        self.varying.add(at)

    def _named_changes(self, at: int) -> str:
        changes = self.changes[at] if self.entries[at].code else []
        if PYTHON in changes:  # which compiles every function otherwise
            changes = [PYTHON]
        more = f" and {len(changes) - _MOST_NAMED} more" if len(changes) > _MOST_NAMED else ""
        return f"There is a change to {', '.join(changes[:_MOST_NAMED])}{more}" if changes else ""

    def _refuse(self, at: int, what: str, *, is_elsewhere: bool = False) -> NoReturn:
        candidate, store_name = self.plan.candidates[at], self.files.backend.name
        if fault := self.faults.get(at):
            refuse(candidate, store_name, f"the release that began it {fault}")
        if self.upgrade:
            reason = f"{self.upgrade}, and {what} does not come out as it was stored"
            refuse(candidate, store_name, reason)
        cause = self._named_changes(at) or "Something that its code or its scorer's reads differs"
        if self.entries[at].format_version == 1:
            cause += ", or an earlier release fitted it otherwise"
        if is_elsewhere:
            cause += ", or it magnifies the rounding of another kind of processor"
        raise StoreMismatchError(
            f"The estimator has changed: {what} of {candidate.title} no longer gives what was "
            f"stored. {cause}. Restore what has changed, or pass a new store."
        )


def _spaced(places: Sequence[_Place]) -> list[_Place]:
    """A few, evenly spaced, since different calls and workers may have made them."""
    n_places = min(N_REPLAYS, len(places))
    return [places[at] for at in np.linspace(0, len(places) - 1, n_places).astype(int)]


#: The cause of a crash has these words, also where the rest of it is withheld.
_KILLED_WORDS = "killed its worker"


class Resumption:
    """No fingerprint sees all that code reads, nor into a new library, so stored fits replay.

    ``at`` is a candidate's position in the plan, and ``slots[at]`` is its position in the store.
    """

    def __init__(
        self,
        *,
        plan: Plan,
        backend: Backend,
        manifest: Manifest,
        scheduler: Scheduler,
        skip_failures: bool,
        capacity: int,
    ) -> None:
        plan = manifest.with_stored_keys(plan)
        manifest.check_same_run(plan, backend.name)
        self.plan, self.name, self.scheduler = plan, backend.name, scheduler
        self.tensor, self.entries = ZarrTensor(backend, manifest, plan.known), manifest.entries
        manifest.take_descriptions(plan)  # after the tensor has noted what the store holds
        self.capacity = capacity  # the job has no resamples beyond it
        self.upgrade = manifest.version_change(plan)  # in words; empty if there was none
        slot_of = {entry.candidate.key: slot for slot, entry in enumerate(self.entries)}
        # New candidates take the next slots.
        self.slots = [slot_of.setdefault(c.key, len(slot_of)) for c in plan.candidates]
        self.ledger = Ledger(
            tensor=self.tensor, slots=self.slots, scheduler=scheduler, skip_failures=skip_failures
        )

    def pilots(self, *, engine: str, tries_all: bool) -> Pilots:
        """Check the stored candidates and add the new; return the pilots still to be stored."""
        stored = {at: self.entries[s] for at, s in enumerate(self.slots) if s < len(self.entries)}
        if engine == OWN_FIT and any(entry.engine != OWN_FIT for entry in stored.values()):
            raise StoreMismatchError(
                f"{self.name} holds refits from a kernel, but engine is {OWN_FIT!r}. Pass "
                "engine='auto' to resume it, or a new store."
            )
        # Before the entries take today's fixes.
        replay = Replay(self.plan, self.ledger, stored, self.capacity, self.upgrade)
        replay.check_settings()
        lost = self._without_original(stored)
        new = [at for at in range(len(self.slots)) if at not in stored]
        self._check_something_replays(list(stored), new)
        # These may have changed where no fingerprint looks.
        unseen = [at for at in stored if self.upgrade or self.plan.modules[at] or replay.doubts(at)]
        # These have a kernel that today's check has not compared with today's scikit-learn.
        unvetted = [
            at
            for at, entry in stored.items()
            if entry.engine != OWN_FIT and (self.upgrade or not entry.is_vetted)
        ]
        wanted = dict.fromkeys(lost + unseen, OWN_FIT) | {at: stored[at].engine for at in unvetted}
        wanted |= dict.fromkeys(new, engine)
        pilots = run_pilots(self.plan, self.scheduler, wanted, tries_all=tries_all)
        for at in unvetted:
            if pilots[at].engine != stored[at].engine:
                self._refuse(at, "its kernel does not match the estimator's own fit at every point")
        replay.check_refits(unseen)
        kept = [at for at in unseen if at not in lost]
        lost += [at for at in kept if not replay.keeps_original(at, pilots[at])]
        replay.conclude()
        for at in lost + new:
            check_fields(self.tensor.layout.fields, pilots[at])
        self.entries += [
            Entry.of(self.plan.candidates[at], self.plan.code[at], pilots[at]) for at in new
        ]
        self.tensor.manifest.note_versions(self.plan)
        if self.ledger.skip_failures:
            self._retry_failures(unseen)
        return {at: pilots[at] for at in lost + new}

    def _check_something_replays(self, stored: Sequence[int], new: Sequence[int]) -> None:
        """Only a cell that the call names can be replayed, so new ones need a stored one too."""
        modules = self.plan.modules
        unchecked = set[str]().union(*(modules[at] for at in new))
        unchecked -= set[str]().union(*(modules[at] for at in stored))
        described = [*self.tensor.manifest.inputs.values()]
        described += [entry.candidate.model for entry in self.entries]
        names = {text for description in described for text in description.values()}
        prefixes = tuple(f"{module}." for module in unchecked if is_users(module))
        has_frozen = UNSEEN in unchecked and any(
            name.endswith(".FrozenEstimator") for name in names
        )
        shares_code = any(name.startswith(prefixes) for name in names)
        if has_frozen or shares_code or (self.upgrade and not stored):
            raise StoreMismatchError(
                f"Nothing shows that the new cells would be fitted as those in {self.name} were, "
                "as the call names none of those that share their code. Add one to param_grid, "
                f"such as {self.entries[0].candidate.title}: it is only checked, not run again."
            )

    def _without_original(self, stored: dict[int, Entry]) -> list[int]:
        """The candidates whose fit on all rows is lost, or was made in a way since mended."""
        records, lost = self.tensor.records, []
        self.ledger.verify(self.tensor.originals([self.slots[at] for at in stored]))
        for at, entry in stored.items():
            candidate = self.plan.candidates[at]
            if candidate.fixes.get("refits") != entry.candidate.fixes.get("refits"):
                self._refuse(at, f"the release that began it {candidate.fixes.get('refits')}")
            for block in self.tensor.originals([self.slots[at]]):
                if candidate.fixes != entry.candidate.fixes:
                    entry.candidate = candidate
                    records.pop(block, None)
                if block not in records:
                    lost.append(at)
        return lost

    def _refuse(self, at: int, reason: str) -> NoReturn:
        refuse(self.plan.candidates[at], self.name, reason)

    def _retry_failures(self, positions: Sequence[int]) -> None:
        """Code may have been mended where it failed, and nowhere else."""
        records = self.tensor.records
        tasks = [
            RetryTask(self.ledger.task(block, records[block].count), position)
            for at in positions
            for block, length in self.ledger.recorded(at, self.capacity)
            for position in records[block].failures
            if position < length
        ]

        def note(retry: RetryTask, succeeds: Any) -> None:
            if succeeds is True:
                self.ledger.to_retry.add(retry.task.block)

        may_crash = any(
            _KILLED_WORDS in retry.task.done.failures[retry.position] for retry in tasks
        )
        seconds = sum(self.entries[retry.task.block.candidate].seconds for retry in tasks)
        self.scheduler.run(tasks, note, Cost(seconds=seconds, may_crash=may_crash))
