"""Take up a stored run, once it is sure that new refits would belong with the stored ones."""

import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from dask_stability.engine import sizing
from dask_stability.engine.ledger import Ledger
from dask_stability.engine.pilots import Pilots, run_pilots
from dask_stability.engine.schedulers import Cost, Scheduler
from dask_stability.engine.tasks import ReplayTask, RetryTask
from dask_stability.errors import StabilityWarning, StoreMismatchError
from dask_stability.fingerprint import UNSEEN, is_users
from dask_stability.fitting.agreement import Values, reproduces
from dask_stability.plan import OWN_FIT, Block, Pilot, Plan, Record
from dask_stability.store import Backend, Entry, Manifest, ZarrTensor

#: The cause of a crash has these words, also where the rest of it is withheld.
_KILLED_WORDS = "killed its worker"


class Resumption:
    """A fingerprint sees neither into code nor into a new scikit-learn, so stored fits replay.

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
        self.upgrade = manifest.version_change()  # in words; empty if there was none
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
        self._replay_doubted(stored)
        lost = self._without_original(stored)
        new = [at for at in range(len(self.slots)) if at not in stored]
        self._check_something_replays(list(stored), new)
        # These may have changed where no fingerprint looks.
        unseen = [at for at in stored if self.upgrade or self.plan.modules[at]]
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
        self._replay_refits(unseen)
        for at in unseen:
            if at not in lost:
                self._replay_original(at, pilots[at])
        for at in lost + new:
            sizing.check_fields(self.tensor.layout.fields, pilots[at])
        self.entries += [Entry.of(self.plan.candidates[at], pilots[at]) for at in new]
        self.tensor.manifest.note_version()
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
        raise StoreMismatchError(
            f"The refits of {self.plan.candidates[at].title} in {self.name} are not those that "
            f"this call would make: {reason}. Pass a new store."
        )

    def _judge(self, at: int, what: str, is_same: bool | str | None) -> None:
        """Act on a replay. Neither True nor False means that the fit varies, or crashed."""
        title = self.plan.candidates[at].title
        if self.upgrade and is_same is not True:
            self._refuse(at, f"{self.upgrade}, and {what} does not come out as it was stored")
        if is_same is False:
            is_old = self.entries[self.slots[at]].format_version == 1
            earlier = ", or an earlier release fitted it otherwise" if is_old else ""
            raise StoreMismatchError(
                f"The estimator has changed: {what} of {title} no longer gives what was stored. "
                f"Its code or its scorer's differs, or a value that they read{earlier}. Restore "
                "it, or pass a new store."
            )
        if is_same is not True:
            warnings.warn(
                f"{title} gives other predictions each time that it is fitted, so nothing "
                "shows that it is the stored model. Give it a random_state parameter.",
                StabilityWarning,
                stacklevel=1,
            )

    def _replay_original(self, at: int, pilot: Pilot) -> None:
        waiting = [pilot.values]  # the pilot is the first fit; a second is made only on a mismatch

        def fit() -> Values:
            if waiting:
                return waiting.pop()
            return run_pilots(self.plan, self.scheduler, {at: OWN_FIT})[at].values

        for block in self.tensor.originals([self.slots[at]]):
            stored = self.tensor.files.read_block(block, self.tensor.records[block])
            self._judge(at, "the fit on all rows", reproduces(stored, fit))

    def _replay_refits(self, positions: Sequence[int]) -> None:
        """Take each candidate's last refit, which is the likeliest to have come from a worker."""
        tasks = []
        for at in positions:
            for block, length in reversed(self._recorded(at)):
                self.ledger.verify([block])
                record = self.tensor.records.get(block, Record())
                succeeded = set(range(min(record.count, length))) - record.failures.keys()
                if succeeded:
                    tasks.append(ReplayTask(self.ledger.task(block, record.count), max(succeeded)))
                    break

        def judge(replay: ReplayTask, is_same: Any) -> None:
            task = replay.task
            self._judge(task.cell[0], f"refit {task.refit_at(replay.position)}", is_same)

        seconds = self._seconds(tasks) if len(tasks) > 1 else 0.0  # one is not worth a process
        self.scheduler.run(tasks, judge, Cost(seconds=seconds))

    def _replay_doubted(self, stored: dict[int, Entry]) -> None:
        """Where a fault that has been mended spoilt only some refits, repeat them all, once."""
        for at, entry in stored.items():
            fault = self.plan.candidates[at].fixes.get("some refits")
            if fault is None or "some refits" in entry.candidate.fixes:
                continue
            self.ledger.verify([block for block, _ in self._recorded(at)])
            records = self.tensor.records
            tasks = [
                ReplayTask(self.ledger.task(block, records[block].count), position)
                for block, length in self._recorded(at)
                for position in range(min(records[block].count, length))
                if position not in records[block].failures
            ]

            def judge(_: ReplayTask, is_same: Any, at: int = at, fault: str = fault) -> None:
                if is_same is False:
                    self._refuse(at, f"the release that began it {fault}")

            self.scheduler.run(tasks, judge, Cost(seconds=self._seconds(tasks)))

    def _retry_failures(self, positions: Sequence[int]) -> None:
        """Code may have been mended where it failed, and nowhere else."""
        records = self.tensor.records
        tasks = [
            RetryTask(self.ledger.task(block, records[block].count), position)
            for at in positions
            for block, length in self._recorded(at)
            for position in records[block].failures
            if position < length
        ]

        def note(retry: RetryTask, succeeds: Any) -> None:
            if succeeds is True:
                self.ledger.to_retry.add(retry.task.block)

        may_crash = any(
            _KILLED_WORDS in retry.task.done.failures[retry.position] for retry in tasks
        )
        self.scheduler.run(tasks, note, Cost(seconds=self._seconds(tasks), may_crash=may_crash))

    def _recorded(self, at: int) -> list[tuple[Block, int]]:
        """A candidate's blocks that have a record, each with as many refits as the job can make."""
        blocks = self.tensor.blocks(self.tensor.layout.positions([self.slots[at]]), self.capacity)
        return [(block, length) for block, length in blocks if block in self.tensor.records]

    def _seconds(self, tasks: Sequence[ReplayTask | RetryTask]) -> float:
        return sum(self.entries[each.task.block.candidate].seconds for each in tasks)
