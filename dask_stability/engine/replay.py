"""Make stored fits again, to show that today's code and libraries would have made them.

A few refits of a candidate are enough while nothing is known to have changed. A changed cut-off,
though, may alter one refit in a hundred, so a doubt is settled only by all of them.
"""

import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from itertools import groupby
from typing import Any, NoReturn

import numpy as np

from dask_stability.engine.ledger import Ledger
from dask_stability.engine.pilots import run_pilots
from dask_stability.engine.pool import CRASHED
from dask_stability.engine.progress import Progress, notice
from dask_stability.engine.schedulers import Cost
from dask_stability.engine.tasks import ReplayTask, StoredRefits
from dask_stability.errors import RefitError, StabilityWarning, StoreMismatchError
from dask_stability.fitting.agreement import Verdict, are_same, shows_change
from dask_stability.store import Entry
from dask_stability.study.plan import ORIGINAL, OWN_FIT, PYTHON, Block, Candidate, Cell, Pilot
from dask_stability.study.study import Plan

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
