"""One call's run: find what the store lacks, compute it, and hand back the finished tensor."""

import uuid
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext, suppress
from math import prod
from typing import Any, Self

from dask_stability.engine import settings
from dask_stability.engine.isolation import repeat_warnings
from dask_stability.engine.ledger import BlockRunner, Ledger
from dask_stability.engine.pilots import Pilots, check_room, choose_layout, run_pilots
from dask_stability.engine.progress import Progress
from dask_stability.engine.resume import Resumption
from dask_stability.engine.schedulers import scheduler_for
from dask_stability.engine.tasks import RefitTask
from dask_stability.engine.workload import Workload
from dask_stability.errors import StoreError
from dask_stability.fitting.job import Job
from dask_stability.store import (
    Backend,
    Entry,
    Manifest,
    MemoryTensor,
    Positions,
    Selection,
    Tensor,
    ZarrTensor,
    open_backend,
)
from dask_stability.store.manifest import versions_for
from dask_stability.study.plan import NAMED, Cell, Plan, Record

_ROUNDS = 3  # of writing a block, before it is clear that the store does not keep it

#: By the name of an axis, the positions to keep to. An axis that it does not name is taken whole.
Only = Mapping[str, Sequence[int]]
_EVERY_CELL: Only = {}


def open_store(store: Any) -> tuple[Backend | None, int | None]:
    """Return where ``store`` is, and the seed of the run there, if any. Nothing is written."""
    backend = None if store is None else open_backend(store)
    manifest = backend and Manifest.read(backend)
    return backend, manifest.seed if manifest else None


class Run:
    """A plan bound to its store and scheduler, for the length of a ``with`` block.

    Entering it fits the pilots. Then `fill` fits the refits that are missing, `select` reads
    them, and `complete` does both. Each may be called again and again, for up to ``capacity``
    refits. They name a candidate by its position in the plan, and their ``only`` keeps to some
    positions along the axes that it names.

    A failed refit raises `RefitError`, which ends with ``advice_on_failure``; with
    ``skip_failures`` it is recorded, and `failures` tells of it. A failed pilot raises its own
    error; with ``tries_all_pilots``, `PilotsFailedError` names all that fail.
    """

    def __init__(
        self,
        plan: Plan,
        job: Job,
        backend: Backend | None,
        *,
        capacity: int,
        engine: str,
        skip_failures: bool = False,
        advice_on_failure: str = "",
        tries_all_pilots: bool = False,
    ) -> None:
        self.plan, self.job, self.backend, self.capacity = plan, job, backend, capacity
        self.engine = engine
        self.skip_failures, self.advice_on_failure = skip_failures, advice_on_failure
        self.tries_all_pilots = tries_all_pilots
        #: Spent by this call on each cell's refits. It is for display, and must steer nothing.
        self.seconds = defaultdict[Cell, float](float)
        self._is_locked = False
        self._completed: Selection | None = None  # its warnings are issued on leaving

    def __enter__(self) -> Self:
        with ExitStack() as exits:
            workload = Workload.of(self.plan, self.job, settings.threads_per_refit())
            self.scheduler = exits.enter_context(scheduler_for(workload, self.backend))
            manifest = Manifest.read(self.backend) if self.backend else None
            self.is_resumed = manifest is not None
            if self.backend and manifest:
                self.ledger, self._unsaved = self._resume(self.backend, manifest)
            else:
                self.ledger, self._unsaved = self._begin()
            self.tensor = self.ledger.tensor
            self.tensor.manifest.take_metadata(self.plan)
            self._exits = exits.pop_all()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        self._exits.close()
        if kind is None and self._completed:
            repeat_warnings(self._completed.warnings)

    def _begin(self) -> tuple[Ledger, Pilots]:
        """Return the ledger of a new run, and the pilots whose originals are yet to be kept."""
        plan, slots = self.plan, list(range(len(self.plan.candidates)))
        engines = dict.fromkeys(slots, self.engine)
        found = run_pilots(plan, self.scheduler, engines, tries_all=self.tries_all_pilots)
        pilots = list(found.values())
        manifest = Manifest(
            run_id=uuid.uuid4().hex,
            kind=plan.kind,
            seed=plan.seed,
            versions=versions_for(plan.libraries),
            inputs=plan.inputs,
            attrs=plan.attrs,
            layout=choose_layout(plan, pilots, self.capacity, self.scheduler.cores),
            entries=list(map(Entry.of, plan.candidates, plan.code, pilots)),
        )
        tensor: Tensor
        if self.backend:
            tensor = ZarrTensor(self.backend, manifest, plan.known, is_new=True)
        else:
            n_fits = len(slots) * prod(plan.axes.values()) * self.capacity
            check_room(n_fits * manifest.layout.bytes_per_refit, None)
            tensor = MemoryTensor(manifest, plan.known, self.capacity)
        ledger = Ledger(
            tensor=tensor, slots=slots, scheduler=self.scheduler, skip_failures=self.skip_failures
        )
        return ledger, found

    def _resume(self, backend: Backend, manifest: Manifest) -> tuple[Ledger, Pilots]:
        resumption = Resumption(
            plan=self.plan,
            backend=backend,
            manifest=manifest,
            scheduler=self.scheduler,
            skip_failures=self.skip_failures,
            capacity=self.capacity,
        )
        return resumption.ledger, resumption.pilots(
            engine=self.engine, tries_all=self.tries_all_pilots
        )

    def entry(self, candidate: int) -> Entry:
        return self.tensor.manifest.entries[self.ledger.slots[candidate]]

    def complete(self, n_refits: int, only: Only = _EVERY_CELL) -> Selection:
        """Finish the first ``n_refits`` of the cells, and return them as the run's result."""
        self.fill(n_refits, only)
        self._completed = self.select(n_refits, only)
        return self._completed

    def fill(self, n_refits: int, only: Only) -> None:
        """Fit those of the cells' first ``n_refits`` that are missing."""
        tensor, positions = self.tensor, self._positions(only)
        tensor.ask_for(positions[0], n_refits)
        tasks = self.ledger.missing(positions, n_refits)
        n_missing = sum(len(task.positions) for task in tasks)
        has_work = bool(tasks or self._unsaved)
        self._save(n_new=n_missing, is_needed=has_work)
        self._keep_originals()
        total = n_refits * prod(map(len, positions))
        with closing(Progress(total=total, done=total - n_missing)) as progress:
            for _ in range(_ROUNDS):
                if tasks:
                    self._run(tasks, progress)
                    tasks = self.ledger.missing(positions, n_refits)
        if tasks:
            raise StoreError(
                f"Refits written to {self.backend and self.backend.name} do not stay there. "
                "Another process is writing to it, or the workers see a copy of it."
            )
        if has_work:
            tensor.note_finished()
            if isinstance(tensor, ZarrTensor):
                tensor.save(tensor.outdated_manifests())

    def select(self, n_refits: int, only: Only) -> Selection:
        """Return filled refits lazily. In memory, cells that are not adjacent are copied."""
        return self.tensor.select(self._positions(only), n_refits)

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
        slots = self.ledger.slots
        chosen = [slots[position] for position in only.get("candidate", range(len(slots)))]
        return self.tensor.layout.positions(chosen, only)

    def _run(self, tasks: Sequence[RefitTask], progress: Progress) -> None:
        BlockRunner(
            tensor=self.tensor,
            scheduler=self.scheduler,
            progress=progress,
            advice_on_failure=self.advice_on_failure,
            seconds=self.seconds,
        ).run(tasks)
        if isinstance(self.tensor, ZarrTensor):  # ask the store, not the tasks, what was done
            self.tensor.reload([task.block for task in tasks])

    def _save(self, *, n_new: int, is_needed: bool) -> None:
        """Bring the store's metadata up to date. A finished store may well be read-only."""
        tensor = self.tensor
        if not isinstance(tensor, ZarrTensor):
            return
        outdated = tensor.outdated_files()
        if outdated or is_needed:
            check_room(n_new * tensor.layout.bytes_per_refit, tensor.backend)
            with nullcontext() if is_needed else suppress(StoreError):
                if not self._is_locked:
                    self._exits.enter_context(tensor.backend.lock())
                    self._is_locked = True
                tensor.save(outdated)

    def _keep_originals(self) -> None:
        """An original is a block of one fit, its pilot's. A search has none."""
        while self._unsaved:
            position, pilot = self._unsaved.popitem()
            for block in self.tensor.originals([self.ledger.slots[position]]):
                values = {name: pilot.values[name] for name in self.tensor.layout.fields_of(block)}
                named = dict(enumerate(pilot.values.get(NAMED, ())))
                warned = {text: [0] for text in pilot.warnings}
                record = Record(count=1, warnings=warned, named=named, processor=pilot.processor)
                self.tensor.keep(block, values, record)
