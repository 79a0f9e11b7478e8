"""Take up a stored run, once it is sure that new refits would belong with the stored ones.

No fingerprint sees all that code reads, nor into a new version of a library, so stored fits are
replayed: made again, and compared. A few are enough while nothing is known to have changed. A
changed cut-off, though, may alter one refit in a hundred, so a doubt is settled only by all.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from dask_stability.engine.ledger import Ledger
from dask_stability.engine.pilots import Pilots, run_pilots
from dask_stability.engine.pool import CRASHED
from dask_stability.engine.progress import Progress, notice
from dask_stability.engine.schedulers import Cost
from dask_stability.engine.tasks import ReplayTask, RetryTask
from dask_stability.errors import KILLED, RefitError, StoreMismatchError, warn
from dask_stability.fitting.agreement import Verdict, are_same, shows_change
from dask_stability.store.manifest import Entry, Extent
from dask_stability.study.fingerprint import UNSEEN, is_users
from dask_stability.study.plan import ORIGINAL, OWN_FIT, PYTHON, Cell, Pilot
from dask_stability.study.study import Plan

_MOST_NAMED = 3  # changes, in one message
_NOTICE_SECONDS = 10.0  # of replays; a shorter delay needs no explanation
_MIXED = "mixed"  # in place of a digest, where refits may come from two versions of the code


class Resumption:
    """The check of a call against its store. ``at`` is a candidate's position in the plan."""

    def __init__(self, plan: Plan, ledgers: Mapping[str, Ledger], progress: Progress) -> None:
        """``ledgers`` are those of the stored sets that the call names, the main one first."""
        self.plan, self.ledgers, self.progress = plan, ledgers, progress
        self.main = main = next(iter(ledgers.values()))
        assert main.tensor.files is not None
        self.files, self.manifest = main.tensor.files, main.tensor.manifest
        self.name, self.scheduler = self.files.backend.name, main.scheduler
        self.upgrade = self.manifest.version_change(plan)  # in words; empty if there was none
        entries, fitters = self.manifest.entries, self.scheduler.workload.job.candidates
        self.stored = {at: entries[s] for at, s in enumerate(main.slots) if s < len(entries)}
        self.new = [at for at in range(len(main.slots)) if at not in self.stored]
        self.changes = {at: plan.code[at].changes(entry.code) for at, entry in self.stored.items()}
        self.faults = {
            at: fault
            for at, entry in self.stored.items()
            if entry.format_version == 2 and not entry.is_cleared
            if (fault := fitters[at].fault_in_format_2())
        }
        #: The candidates that only a replay of every refit can clear.
        self.doubted = {at for at in self.stored if self.changes[at] or at in self.faults}
        self.varying: set[int] = set()  # the candidates that never fit alike twice

    def check(self, *, engine: str, tries_all: bool) -> tuple[Pilots, list[int]]:
        """Check the stored candidates, and add the new ones to the manifest.

        Return the pilots that were fitted, and the candidates whose fit on all rows is yet to be
        stored.
        """
        plan, stored, main = self.plan, self.stored, self.main
        self._check_without_fitting(engine)
        originals = {at: main.tensor.originals([main.slots[at]]) for at in stored}
        main.verify([block for blocks in originals.values() for block in blocks])
        lost = [at for at in stored if any(b not in main.tensor.records for b in originals[at])]
        # These may have changed where no fingerprint looks.
        unseen = [at for at in stored if self.upgrade or plan.modules[at] or at in self.doubted]
        wanted = dict.fromkeys(lost + unseen, OWN_FIT)
        if self.upgrade:  # each kernel must then be compared with today's estimator
            wanted |= {at: entry.engine for at, entry in stored.items()}
        wanted |= dict.fromkeys(self.new, engine)
        pilots = run_pilots(plan, self.scheduler, wanted, tries_all=tries_all)
        for at in stored if self.upgrade else ():
            if pilots[at].engine != stored[at].engine:
                self._refuse(at, "its kernel does not match the estimator's own fit at every point")
        self._replay(unseen, of_the_rest=False)
        self._replay(sorted(self.doubted - self.varying), of_the_rest=True)
        lost += [at for at in unseen if at not in lost and not self._keeps_original(at, pilots[at])]
        self._conclude()
        for at in self.new:
            self.manifest.entries.append(Entry.of(plan.candidates[at], plan.code[at], pilots[at]))
            for stored_set in self.manifest.sets.values():
                stored_set.extents.append(Extent())
        self.manifest.note_versions(plan)
        if main.skip_failures:
            self._retry_failures(unseen)
        return pilots, lost + self.new

    def _check_without_fitting(self, engine: str) -> None:
        if engine == OWN_FIT and any(entry.engine != OWN_FIT for entry in self.stored.values()):
            raise StoreMismatchError(
                f"{self.name} holds refits from a kernel, but engine is {OWN_FIT!r}. Pass "
                "engine='auto' to resume it, or a new store."
            )
        for at, entry in self.stored.items():
            settings = self.plan.code[at].settings.intersection(self.changes[at], entry.code)
            changed = {name for name in settings if entry.code[name] != _MIXED}
            # Another cut-off is another model, unless it may have been changed to mend a failure.
            if changed and self._has_succeeded(at):
                raise StoreMismatchError(
                    f"The estimator has changed: there is a change to {min(changed)}. Restore it, "
                    "or pass a new store."
                )
        for at, fault in self.faults.items():
            if fault.spoilt_all:
                self._refuse(at, f"the release that began it {fault.words}")
        self._check_something_replays()

    def _has_succeeded(self, at: int) -> bool:
        """Whether every set is finished, with no failure."""
        for ledger in self.ledgers.values():
            extent, records = ledger.tensor.extents[ledger.slots[at]], ledger.tensor.records
            has_failures = any(records[block].failures for block in ledger.recorded(at))
            if has_failures or extent.n_finished < extent.n_asked:
                return False
        return True

    def _check_something_replays(self) -> None:
        """Only a cell that the call names is replayed, so a call that adds cells must name one."""
        modules, entries = self.plan.modules, self.manifest.entries
        unchecked = set[str]().union(*(modules[at] for at in self.new))
        unchecked -= set[str]().union(*(modules[at] for at in self.stored))
        described = [*self.manifest.inputs.values(), *(entry.candidate.model for entry in entries)]
        names = {text for description in described for text in description.values()}
        prefixes = tuple(f"{module}." for module in unchecked if is_users(module))
        has_frozen = UNSEEN in unchecked and any(n.endswith(".FrozenEstimator") for n in names)
        shares_code = any(name.startswith(prefixes) for name in names)
        if has_frozen or shares_code or (self.upgrade and not self.stored):
            raise StoreMismatchError(
                f"Nothing shows that the new cells would be fitted as those in {self.name} were, "
                "as the call names none of those that share their code. Add one to param_grid, "
                f"such as {entries[0].candidate.title}: it is only checked, not run again."
            )

    def _replay(self, positions: Sequence[int], *, of_the_rest: bool) -> None:
        """Replay a few refits of these candidates in each set, or else all but those few."""
        tasks = [
            task
            for ledger in self.ledgers.values()
            for at in positions
            for task in ledger.replays(at, of_the_rest=of_the_rest)
        ]
        if not tasks:
            return
        sizes = [(task.stored.task.cell[0], len(task.stored.positions)) for task in tasks]
        seconds = sum(self.stored[at].seconds * size for at, size in sizes)
        if of_the_rest and seconds > _NOTICE_SECONDS:
            changes = self._named_changes(positions[0]) or "An earlier release began this run"
            notice(f"{changes}, so every stored refit is made again, to check it.")
        # By candidate and set, then by cell and refit.
        found = defaultdict[tuple[int, str], dict[tuple[Cell, int], Verdict]](dict)

        def judge(replay: ReplayTask, verdicts: Any) -> None:
            task, at = replay.stored.task, replay.stored.task.cell[0]
            if verdicts == CRASHED:
                raise RefitError(
                    f"A stored refit of {self.plan.candidates[at].title} killed its worker when it "
                    "was made again, as a check. The store is as it was, so repeat the call."
                )
            for refit, verdict in verdicts.items():
                found[at, task.set_name][task.cell, refit] = verdict
                what = f"refit {self.ledgers[task.set_name].name_of(refit)}"
                if verdict is Verdict.VARIES:
                    self._note_varying(at, what)
                elif verdict is Verdict.CHANGED or (
                    verdict is Verdict.APART and at in self.doubted
                ):
                    self._refuse_change(at, what, is_elsewhere=verdict is Verdict.APART)
            self.progress.advance(len(verdicts))

        total, cores = sum(size for _, size in sizes), self.scheduler.cores
        self.progress.expect("replayed refits", n_more=total, n_missing=total, cores=cores)
        self.scheduler.run(tasks, judge, Cost(seconds=seconds))
        for (at, set_name), verdicts in found.items():
            if shows_change(verdicts.values()):
                refit = min(r for (_, r), verdict in verdicts.items() if verdict is Verdict.APART)
                what = f"refit {self.ledgers[set_name].name_of(refit)}"
                self._refuse_change(at, what, is_elsewhere=True)

    def _keeps_original(self, at: int, pilot: Pilot) -> bool:
        """False if the pilot should take the place of the stored fit on all rows."""
        for block in self.main.tensor.originals([self.main.slots[at]]):
            record = self.main.tensor.records[block]
            if are_same(self.files.read_block(block, record), pilot.values):
                continue
            if record.processor != pilot.processor:
                # Nothing says how far rounding may move a score, but the refits have vouched for
                # the model. An edit may have changed what only this fit runs, such as the scorer.
                return at not in self.doubted
            again = run_pilots(self.plan, self.scheduler, {at: OWN_FIT})[at]
            if again.processor == pilot.processor and not are_same(pilot.values, again.values):
                self._note_varying(at, "the fit on all rows")
            else:
                self._refuse_change(at, "the fit on all rows")
        return True

    def _conclude(self) -> None:
        """Note today's code as that of all stored refits, or as mixed if some were not replayed."""
        for at, entry in self.stored.items():
            if at in self.varying:
                changes = self._named_changes(at)
                warn(
                    f"{self.plan.candidates[at].title} gives other predictions each time that it "
                    "is fitted, so nothing shows that it is the stored model. "
                    f"{changes and f'{changes}. '}Give it a random_state parameter."
                )
            if at in self.doubted and self._reaches_all(at):
                entry.code = self.plan.code[at].digests
                entry.is_cleared |= at in self.faults
            elif entry.code:
                entry.code = entry.code | dict.fromkeys(self.changes[at], _MIXED)

    def _reaches_all(self, at: int) -> bool:
        """Whether the call has the draws of all stored refits. It may omit some, or a whole set."""
        main, slot = self.main.tensor, self.main.slots[at]
        reached = {ledger.tensor: ledger.recorded(at) for ledger in self.ledgers.values()}
        return all(
            record.count <= reached.get(tensor, {}).get(block, 0)
            for tensor in (main, *main.sets.values())
            for block, record in tensor.records.items()
            if block.candidate == slot and block.number != ORIGINAL
        )

    def _retry_failures(self, positions: Sequence[int]) -> None:
        """Find the failed refits that would now succeed, as the user may have mended the code."""
        ledgers = self.ledgers
        tasks = [task for each in ledgers.values() for at in positions for task in each.retries(at)]

        def note(retry: RetryTask, succeeds: Any) -> None:
            if succeeds is True:
                ledgers[retry.task.set_name].to_retry.add(retry.task.block)

        may_crash = any(each.task.done.failures[each.position] == KILLED for each in tasks)
        seconds = sum(self.stored[retry.task.cell[0]].seconds for retry in tasks)
        self.scheduler.run(tasks, note, Cost(seconds=seconds, may_crash=may_crash))

    def _note_varying(self, at: int, what: str) -> None:
        """No replay can clear a model that never fits alike, so any sure change refuses it."""
        stored, code = self.stored[at].code, self.plan.code[at]
        is_comparable = stored.get(PYTHON) == code.digests.get(PYTHON)
        if self.upgrade or (is_comparable and code.edits.intersection(self.changes[at], stored)):
            self._refuse_change(at, what)
        self.varying.add(at)

    def _named_changes(self, at: int) -> str:
        changes = self.changes[at] if self.stored[at].code else []
        if PYTHON in changes:  # which compiles every function otherwise
            changes = [PYTHON]
        more = f" and {len(changes) - _MOST_NAMED} more" if len(changes) > _MOST_NAMED else ""
        return f"There is a change to {', '.join(changes[:_MOST_NAMED])}{more}" if changes else ""

    def _refuse(self, at: int, reason: str) -> NoReturn:
        raise StoreMismatchError(
            f"The refits of {self.plan.candidates[at].title} in {self.name} are not those that "
            f"this call would make: {reason}. Pass a new store."
        )

    def _refuse_change(self, at: int, what: str, *, is_elsewhere: bool = False) -> NoReturn:
        """``what`` is the fit that differs, and ``is_elsewhere`` that its processor does too."""
        if at in self.faults:
            self._refuse(at, f"the release that began it {self.faults[at].words}")
        if self.upgrade:
            self._refuse(at, f"{self.upgrade}, and {what} does not come out as it was stored")
        cause = self._named_changes(at) or "Something that its code or its scorer's reads differs"
        if is_elsewhere:
            cause += ", or it magnifies the rounding of another kind of processor"
        raise StoreMismatchError(
            f"The estimator has changed: {what} of {self.plan.candidates[at].title} no longer "
            f"gives what was stored. {cause}. Restore what has changed, or pass a new store."
        )
