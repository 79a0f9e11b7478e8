"""Take up a stored run, once it is sure that new refits would belong with the stored ones."""

from collections.abc import Sequence
from typing import Any, NoReturn

from dask_stability.engine import sizing
from dask_stability.engine.ledger import Ledger
from dask_stability.engine.pilots import Pilots, run_pilots
from dask_stability.engine.replay import Replay, refuse
from dask_stability.engine.schedulers import Cost, Scheduler
from dask_stability.engine.tasks import RetryTask
from dask_stability.errors import StoreMismatchError
from dask_stability.store import Backend, Entry, Manifest, ZarrTensor
from dask_stability.study.fingerprint import UNSEEN, is_users
from dask_stability.study.plan import OWN_FIT
from dask_stability.study.study import Plan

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
            sizing.check_fields(self.tensor.layout.fields, pilots[at])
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
