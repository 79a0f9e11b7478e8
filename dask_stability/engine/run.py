"""One call's run: find what the store lacks, compute it, and hand back the finished fits."""

import uuid
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from itertools import chain, product
from math import prod
from typing import Any, Self

import numpy as np

from dask_stability.engine import settings
from dask_stability.engine.isolation import repeat_warnings
from dask_stability.engine.ledger import Ledger
from dask_stability.engine.pilots import Pilots, check_fields, check_room, choose_layout, run_pilots
from dask_stability.engine.pool import CRASHED
from dask_stability.engine.progress import progress_line
from dask_stability.engine.resume import Resumption
from dask_stability.engine.schedulers import Cost, scheduler_for
from dask_stability.engine.tasks import BlockResult, NestedTask, RefitTask, nested
from dask_stability.engine.workload import Workload
from dask_stability.errors import (
    ClusterError,
    RecordError,
    RefitError,
    StoreError,
    StoreMismatchError,
)
from dask_stability.fitting.job import FitSet, Job
from dask_stability.store.backends import Backend, open_backend
from dask_stability.store.chunks import Layout, Positions
from dask_stability.store.manifest import Entry, Extent, Manifest, StoredSet, versions_for
from dask_stability.store.tensor import MemoryTensor, Selection, Tensor
from dask_stability.store.zarr_tensor import ZarrTensor
from dask_stability.study.fingerprint import digest
from dask_stability.study.plan import NAMED, OWN_FIT, Cell, Record
from dask_stability.study.study import Plan

_ROUNDS = 3  # of writing a block, before it is clear that the store does not keep it

#: By the name of an axis, the positions to keep to. An axis that it does not name is taken whole.
Only = Mapping[str, Sequence[int]]
_EVERY_CELL: Only = {}


def open_store(store: Any) -> tuple[Backend | None, int | None]:
    """Return the backend that a call is to write to, and the seed of any run that is there."""
    backend = None if store is None else open_backend(store)
    if not (backend and (manifest := Manifest.read(backend))):
        return backend, None
    if any(entry.format_version == 1 for entry in manifest.entries):
        raise StoreMismatchError(
            f"The run in {backend.name} is of store format 1, or was begun in it, so it cannot be "
            "resumed or extended. It can still be read with open_predictions. Pass a new store."
        )
    return backend, manifest.seed


class Run:
    """A plan bound to its store and scheduler, for the length of a ``with`` block.

    Entering it fits the pilots. Then `fill` makes the fits that are missing, `select` reads them,
    and `complete` does both. Each may be called again and again, with a number of refits up to
    the size of the main set; further sets are taken whole. They name a candidate by its position
    in the plan, and their ``only`` keeps to some positions along the axes that it names.

    A failed refit raises `RefitError`, which ends with ``advice_on_failure``; with
    ``skip_failures`` it is recorded, and `failures` tells of it. A failed pilot raises its own
    error; with ``tries_all_pilots``, `PilotsFailedError` names all that fail.
    """

    tensor: Tensor  # of the main set

    def __init__(
        self,
        plan: Plan,
        job: Job,
        backend: Backend | None,
        *,
        engine: str,
        skip_failures: bool = False,
        advice_on_failure: str = "",
        tries_all_pilots: bool = False,
    ) -> None:
        self.plan, self.job, self.backend, self.engine = plan, job, backend, engine
        self.skip_failures, self.advice_on_failure = skip_failures, advice_on_failure
        self.tries_all_pilots = tries_all_pilots
        #: Spent by this call on each cell's refits. It is for display, and must steer nothing.
        self.seconds = defaultdict[Cell, float](float)
        self._slots = list(range(len(plan.candidates)))  # the candidates' positions in the store
        self._ledgers: dict[str, Ledger] = {}  # by the name of each stored set of the job
        self._further_sizes: dict[str, int] = {}  # of the sets that are included
        self._asked = Counter[tuple[str, Cell]]()  # the most fits so far, by set and cell
        self._is_locked = False
        self._completed: list[Selection] = []  # their warnings are issued on leaving

    def __enter__(self) -> Self:
        with ExitStack() as exits:
            self.progress = exits.enter_context(progress_line())
            workload = Workload.of(self.plan, self.job, settings.threads_per_refit())
            self.scheduler = exits.enter_context(scheduler_for(workload, self.backend))
            manifest = Manifest.read(self.backend) if self.backend else None
            self.is_resumed = manifest is not None
            if self.backend and manifest:
                pilots, unsaved = self._resume(self.backend, manifest)
            else:
                pilots, unsaved = self._begin(), self._slots
            self.ledger = self._ledgers[self.job.main.name]
            self._unsaved = {at: pilots[at] for at in unsaved}  # originals that are yet to be kept
            self._pilots = pilots
            for fit_set in self.job.further_stored:
                if fit_set.is_wanted:
                    self.include(fit_set)
            for (name, ledger), pilot in product(self._ledgers.items(), self._unsaved.values()):
                check_fields(ledger.tensor.layout.fields, pilot.fields[name])
            self.tensor.manifest.take_metadata(self.plan)
            self._exits = exits.pop_all()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        self._exits.close()
        if kind is None:
            repeat_warnings(sum((each.warnings for each in self._completed), Counter()))

    def _begin(self) -> Pilots:
        plan, main, engines = self.plan, self.job.main, dict.fromkeys(self._slots, self.engine)
        pilots = run_pilots(plan, self.scheduler, engines, tries_all=self.tries_all_pilots)
        entries = list(map(Entry.of, plan.candidates, plan.code, pilots.values()))
        manifest = Manifest(
            run_id=uuid.uuid4().hex,
            kind=plan.kind,
            study=plan.study,
            seed=plan.seed,
            versions=versions_for(plan.libraries),
            inputs=plan.inputs,
            attrs=plan.attrs,
            layout=self._layout(main, pilots, entries),
            entries=entries,
        )
        if self.backend:
            self.tensor = ZarrTensor(self.backend, manifest, plan.known, is_new=True)
        else:
            self.tensor = MemoryTensor(manifest, plan.known, main.size)
        self._open_ledger(main, self.tensor)
        return pilots

    def _resume(self, backend: Backend, manifest: Manifest) -> tuple[Pilots, list[int]]:
        # The tensor comes first, as it notes what the store holds before the manifest changes.
        self.tensor = ZarrTensor(backend, manifest, self.plan.known)
        plan = manifest.take_up(self.plan, backend.name)
        slot_of = {entry.candidate.key: slot for slot, entry in enumerate(manifest.entries)}
        # New candidates take the next slots.
        self._slots = [slot_of.setdefault(each.key, len(slot_of)) for each in plan.candidates]
        self._open_ledger(self.job.main, self.tensor)
        for fit_set in self.job.further_stored:
            if stored := manifest.sets.get(fit_set.name):
                stored.take_up(fit_set.name, *self._described(fit_set), backend.name)
                self._open_ledger(fit_set, self.tensor.sets[fit_set.name])
        return Resumption(plan, self._ledgers, self.progress).check(
            engine=self.engine, tries_all=self.tries_all_pilots
        )

    def include(self, fit_set: FitSet) -> None:
        """Have `fill` and `select` take one of the job's further sets too."""
        self._further_sizes[fit_set.name] = fit_set.size
        if fit_set.name in self._ledgers:
            return
        # Only a pilot shows the shapes of a new set's fields, and a resumed run may have had none.
        lacking = {at: OWN_FIT for at in range(len(self._slots)) if at not in self._pilots}
        self._pilots |= run_pilots(self.plan, self.scheduler, lacking)
        manifest, (description, draws) = self.tensor.manifest, self._described(fit_set)
        manifest.sets[fit_set.name] = StoredSet(
            description=description,
            draws=draws,
            layout=self._layout(fit_set, self._pilots, manifest.entries),
            extents=[Extent() for _ in manifest.entries],
        )
        self._open_ledger(fit_set, self.tensor.add_set(fit_set.name, fit_set.size))

    def _described(self, fit_set: FitSet) -> tuple[dict[str, str], list[str]]:
        """What a store knows a further set by: a description, and a digest of each fit's rows."""
        cells = [(0, *place) for place in np.ndindex(*self.plan.axes.values())]
        draws = (
            [fit_set.resampler.draws(cell, [refit])[0] for cell in cells]
            for refit in range(fit_set.size)
        )
        digests = [digest([digest(draw.rows.astype("<i8")) for draw in each]) for each in draws]
        return {"fields": ", ".join(sorted(fit_set.dims)), **fit_set.description}, digests

    def _layout(self, fit_set: FitSet, pilots: Pilots, entries: Sequence[Entry]) -> Layout:
        """Lay out a new set. With no store, it must fit in memory beside the others."""
        seconds = max(entry.seconds for entry in entries)
        layout = choose_layout(self.plan, fit_set, pilots, seconds, self.scheduler.cores)
        if not self.backend:
            per_cell = fit_set.size * layout.bytes_per_refit
            for other in self._ledgers.values():
                per_cell += other.fit_set.size * other.tensor.layout.bytes_per_refit
            check_room(per_cell * len(entries) * prod(layout.axes.values()), None)
        return layout

    def _open_ledger(self, fit_set: FitSet, tensor: Tensor) -> None:
        ledger = Ledger(fit_set, tensor, self._slots, self.scheduler, self.skip_failures)
        self._ledgers[fit_set.name] = ledger

    def entry(self, candidate: int) -> Entry:
        return self.tensor.manifest.entries[self._slots[candidate]]

    def complete(self, n_refits: int, only: Only = _EVERY_CELL) -> Selection:
        """Finish the first ``n_refits`` of the cells, and return them as the run's result."""
        self.fill(n_refits, only)
        selection = self.select(n_refits, only)
        self._completed = [selection, *selection.sets.values()]
        return selection

    def fill(self, n_refits: int, only: Only) -> None:
        """Fit what is missing of the cells' first ``n_refits``, and of their further sets."""
        positions, n_before = self._positions(only), self._asked.total()
        sizes = {self.job.main.name: n_refits} | self._further_sizes
        for name, size in sizes.items():
            self._ledgers[name].tensor.ask_for(positions[0], size)
            for cell in product(*positions):
                self._asked[name, cell] = max(self._asked[name, cell], size)
        n_more = self._asked.total() - n_before

        def missing() -> list[RefitTask]:
            by_set = (self._ledgers[name].missing(positions, size) for name, size in sizes.items())
            return list(chain.from_iterable(by_set))

        tasks = missing()
        has_work = bool(tasks or self._unsaved)
        self._save(tasks, is_needed=has_work)
        self._keep_originals()
        for _ in range(_ROUNDS):
            n_missing, cores = sum(len(task.positions) for task in tasks), self.scheduler.cores
            self.progress.expect("refits", n_more=n_more, n_missing=n_missing, cores=cores)
            if not tasks:
                break
            # Preemption looks like a crash, so a task gets a second chance before it is suspected.
            for task in self._attempt(self._attempt(tasks, is_first=True)):
                self._run_singly(task)
            for name, ledger in self._ledgers.items():  # ask the store, not the tasks, what is done
                ledger.tensor.reload([task.block for task in tasks if task.set_name == name])
            tasks, n_more = missing(), 0
        if tasks:
            raise StoreError(
                f"Refits written to {self.backend and self.backend.name} do not stay there. "
                "Another process is writing to it, or the workers see a copy of it."
            )
        if has_work:
            for ledger in self._ledgers.values():
                ledger.tensor.note_finished()
            if isinstance(self.tensor, ZarrTensor):
                self.tensor.save(self.tensor.outdated_manifests())

    def select(self, n_refits: int, only: Only) -> Selection:
        """Return filled refits lazily. In memory, cells that are not adjacent are copied."""
        return self.tensor.select(self._positions(only), n_refits, self._further_sizes)

    def failures(self, n_refits: int, candidate: int) -> list[str]:
        """The cause of each failure among a candidate's first ``n_refits``, once filled."""
        blocks = self.tensor.blocks(self._positions({"candidate": [candidate]}), n_refits)
        return [
            cause
            for block, length in blocks
            for position, cause in self.tensor.records[block].failures.items()
            if position < length
        ]

    def _positions(self, only: Only) -> Positions:
        """The chosen cells, with each candidate's slot in place of its position in the plan."""
        chosen = [self._slots[at] for at in only.get("candidate", range(len(self._slots)))]
        return self.tensor.layout.positions(chosen, only)

    def _save(self, tasks: Sequence[RefitTask], *, is_needed: bool) -> None:
        """Bring the store's metadata up to date. A finished store may well be read-only."""
        tensor = self.tensor
        if isinstance(tensor, ZarrTensor) and ((outdated := tensor.outdated_files()) or is_needed):
            n_bytes = sum(len(task.positions) * task.layout.bytes_per_refit for task in tasks)
            check_room(n_bytes, tensor.backend)
            with nullcontext() if is_needed else suppress(StoreError):
                if not self._is_locked:
                    self._exits.enter_context(tensor.backend.lock())
                    self._is_locked = True
                tensor.save(outdated)

    def _keep_originals(self) -> None:
        """Keep each pilot's fit on all rows, as a block of one fit. A search has none."""
        while self._unsaved:
            position, pilot = self._unsaved.popitem()
            for block in self.tensor.originals([self._slots[position]]):
                values = {name: pilot.values[name] for name in self.tensor.layout.fields_of(block)}
                named = dict(enumerate(pilot.values.get(NAMED, ())))
                warned = {text: [0] for text in pilot.warnings}
                record = Record(count=1, warnings=warned, named=named, processor=pilot.processor)
                self.tensor.keep(block, values, record)

    def _attempt(self, tasks: Sequence[RefitTask], *, is_first: bool = False) -> list[RefitTask]:
        """Run the tasks, and return those whose workers died."""
        crashed: list[RefitTask] = []

        def deliver(task: RefitTask | NestedTask, result: Any) -> None:
            parts = task.tasks if isinstance(task, NestedTask) else [task]
            if result == CRASHED:
                crashed.extend(parts)
                return
            results = result if isinstance(task, NestedTask) else [result]
            self.progress.advance(sum(each.n_done for each in results))
            for part, own in zip(parts, results, strict=True):
                self._accept(part, own)

        if tasks:
            entries = [self.entry(task.cell[0]) for task in tasks]
            n_fits = (len(task.positions) - len(task.made) for task in tasks)
            cost = Cost(
                seconds=sum(n * entry.seconds for n, entry in zip(n_fits, entries, strict=True)),
                holds_gil=any(entry.holds_gil for entry in entries),
                may_crash=not is_first,
            )
            self.scheduler.run(nested(tasks, self.job) if is_first else tasks, deliver, cost)
        return crashed

    def _accept(self, task: RefitTask, result: BlockResult) -> None:
        """Keep what a task has finished, and raise its failure, if it has one."""
        tensor = self._ledgers[task.set_name].tensor
        self.seconds[task.cell] += result.seconds
        if result.n_done and task.files:
            tensor.records[task.block] = result.record
        elif result.n_done:
            tensor.keep(task.block, result.values, result.record)
        if result.failure is not None:
            kept = "Finished refits stay in the store. " if task.files else ""
            name = self._name(task, task.positions[result.n_done])
            failed = f"Refit {name} failed: {result.failure.rstrip('.')}."
            if isinstance(result.error, RecordError):
                raise RecordError(f"{failed} {kept}".rstrip()) from result.error
            raise RefitError(f"{failed} {kept}{self.advice_on_failure}".rstrip()) from result.error

    def _name(self, task: RefitTask, position: int) -> str:
        """A refit's number, and its set and cell."""
        name = self._ledgers[task.set_name].name_of(task.refit_at(position))
        if task.layout.has_grid:
            name += f" of {self.entry(task.cell[0]).candidate.title}"
        for axis, at in zip(task.layout.axes, task.cell[1:], strict=True):
            labels = self.tensor.known.get(axis)
            name += f" on {axis} {at if labels is None else labels.values[at]}"
        return name

    def _run_singly(self, task: RefitTask) -> None:
        """Grow a block one refit at a time, with nothing else running, to find what crashes."""
        records = self._ledgers[task.set_name].tensor.records
        for position in task.positions:
            single = replace(task, done=records.get(task.block, Record()), positions=(position,))
            blamed = replace(single, crashes=frozenset([position]))
            if self._attempt([single]) and self._attempt([blamed]):
                raise ClusterError(
                    f"Workers die on refit {self._name(task, position)} before fitting anything. "
                    "Check their memory limit and their logs."
                )
