"""One call's run: find what the store lacks, compute it, and hand back the finished tensor."""

import uuid
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, nullcontext, suppress
from functools import cached_property
from typing import Any, Self

from dask.base import get_scheduler

from dask_stability import settings
from dask_stability.engine import sizing
from dask_stability.engine.blocks import BlockRunner
from dask_stability.engine.cluster import Cluster
from dask_stability.engine.isolation import repeat_warnings
from dask_stability.engine.local import ThisMachine
from dask_stability.engine.pool import CRASHED
from dask_stability.engine.progress import Progress
from dask_stability.engine.schedulers import Configured, Cost, Scheduler
from dask_stability.engine.tasks import Bench, PilotTask, RefitTask, ReplayTask, VerifyTask
from dask_stability.errors import RefitError, StabilityWarning, StoreError, StoreMismatchError
from dask_stability.plan import ORIGINAL, OWN_FIT, Block, Job, Pilot, Plan, Record
from dask_stability.store import (
    Backend,
    Entry,
    Manifest,
    MemoryTensor,
    Selection,
    Tensor,
    ZarrTensor,
    open_backend,
)
from dask_stability.store.manifest import library_versions

_ROUNDS = 3
_VERIFY_BYTES = 32 * 2**20


def open_store(store: Any) -> tuple[Backend | None, int | None]:
    """Return where ``store`` is, and the seed of the run there, if any. Nothing is written."""
    backend = None if store is None else open_backend(store)
    manifest = backend and Manifest.read(backend)
    return backend, manifest.seed if manifest else None


def _choose_scheduler(bench: Bench, plan: Plan, backend: Backend | None) -> Scheduler:
    """The active Client, else the configured scheduler, else this machine."""
    get = get_scheduler()
    if get is None:
        return ThisMachine(bench, plan.user_modules, shared=backend is None or backend.shared)
    client = getattr(get, "__self__", None)
    return Cluster(bench, client) if hasattr(client, "nthreads") else Configured(bench)


class Run:
    """A plan bound to its store and scheduler. ``complete`` may be called with growing sizes."""

    tensor: Tensor

    def __init__(
        self,
        plan: Plan,
        job: Job,
        backend: Backend | None,
        *,
        capacity: int,
        engine: str,
        skip_failures: bool = False,
    ) -> None:
        self.plan, self.backend, self.capacity = plan, backend, capacity
        self.engine, self.skip_failures = engine, skip_failures
        bench = Bench(job, settings.threads_per_refit())
        self.scheduler = _choose_scheduler(bench, plan, backend)
        self._exits = ExitStack()
        self._exits.callback(self.scheduler.close)
        self._is_locked = False
        self._unsaved: dict[Block, tuple[Pilot, set[str]]] = {}
        self._verified: set[Block] = set()
        self._result: Selection | None = None

    def __enter__(self) -> Self:
        manifest = Manifest.read(self.backend) if self.backend else None
        if self.backend and manifest:
            self._resume(self.backend, manifest)
        else:
            self._begin()
        self.tensor.manifest.take_remarks(self.plan)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        self._exits.close()
        if kind is None and self._result:
            repeat_warnings(self._result.warnings)

    def complete(self, n_refits: int) -> Selection:
        """Finish the first ``n_refits`` of every candidate, and return them lazily."""
        for slot in self.slots:
            entry = self.tensor.manifest.entries[slot]
            entry.n_refits = max(entry.n_refits, n_refits)
        self._verify([block for block, _ in self.tensor.blocks(self.slots, n_refits)])
        tasks = list(self._missing(n_refits))
        self._prepare_store(tasks)
        total = n_refits * len(self.slots) * (self.plan.n_splits or 1)
        with closing(Progress(total, total - sum(task.n_new for task in tasks))) as progress:
            for _ in range(_ROUNDS):
                BlockRunner(self.tensor, self.scheduler, progress).run(tasks)
                self._confirm(tasks)
                if not (tasks := list(self._missing(n_refits))):
                    self._result = self.tensor.select(self.slots, n_refits)
                    return self._result
        raise StoreError(
            f"Refits written to {self.backend and self.backend.name} do not stay there. Another "
            "process is writing to it, or the workers see a copy of it."
        )

    def _begin(self) -> None:
        plan = self.plan
        self.slots = list(range(len(plan.candidates)))
        pilots = self._run_pilots([(position, self.engine) for position in self.slots])
        layout = sizing.choose_layout(plan, pilots, self.capacity, self.scheduler.cores)
        entries = [
            Entry(candidate, pilot.engine, pilot.seconds)
            for candidate, pilot in zip(plan.candidates, pilots, strict=True)
        ]
        identity = uuid.uuid4().hex, plan.kind, plan.seed, library_versions()
        manifest = Manifest(*identity, plan.inputs, plan.attrs, layout, entries)
        if self.backend:
            self.tensor = ZarrTensor(self.backend, manifest, plan.labels, is_new=True)
        else:
            n_fits = len(entries) * (plan.n_splits or 1) * self.capacity
            sizing.check_room(n_fits * layout.bytes_per_refit, None)
            self.tensor = MemoryTensor(manifest, plan.labels, self.capacity)

    def _resume(self, backend: Backend, manifest: Manifest) -> None:
        manifest.check_same_run(self.plan, backend.name)
        self.tensor = ZarrTensor(backend, manifest, self.plan.labels)
        entries = manifest.entries
        slot_of = {entry.candidate.key: slot for slot, entry in enumerate(entries)}
        self.slots = [slot_of.setdefault(c.key, len(slot_of)) for c in self.plan.candidates]
        known = [slot for slot in self.slots if slot < len(entries)]
        if self.engine == OWN_FIT and any(entries[slot].engine != OWN_FIT for slot in known):
            raise StoreMismatchError(
                f"{backend.name} holds refits from a kernel, but engine is {OWN_FIT!r}. Pass "
                "engine='auto' to resume it, or a new store."
            )
        self._verify(self.tensor.originals(known))
        if self.plan.user_modules:
            self._replay(known)
        lost = {b.candidate for b in self.tensor.originals(known) if b not in self.tensor.records}
        wanted = [
            (position, entries[slot].engine if slot in lost else self.engine)
            for position, slot in enumerate(self.slots)
            if slot in lost or slot >= len(entries)
        ]
        for (position, _), pilot in zip(wanted, self._run_pilots(wanted), strict=True):
            sizing.check_fields(manifest.layout.fields, pilot)
            if self.slots[position] == len(entries):
                entries.append(Entry(self.plan.candidates[position], pilot.engine, pilot.seconds))

    def _run_pilots(self, wanted: Sequence[tuple[int, str]]) -> list[Pilot]:
        """Fit candidates once each; the first shows how the others are best run."""
        found: dict[int, Pilot] = {}

        def deliver(task: PilotTask, result: Any) -> None:
            if result == CRASHED:
                title = self.plan.candidates[task.candidate].title
                raise RefitError(f"The first fit of {title} killed its worker, again and again.")
            found[task.candidate] = result[0]
            self._unsaved[Block(self.slots[task.candidate], 0, ORIGINAL)] = result

        n_first = 1 if self.scheduler.is_local else 0
        tasks = [
            PilotTask(position, engine, self.scheduler.cores if i < n_first else 1)
            for i, (position, engine) in enumerate(wanted)
        ]
        self.scheduler.run(tasks[:n_first], deliver, Cost())
        seconds = sum(pilot.own_seconds for pilot in found.values()) * (len(tasks) - n_first)
        self.scheduler.run(tasks[n_first:], deliver, Cost(seconds))
        return [found[position] for position, _ in wanted]

    def _verify(self, blocks: Sequence[Block]) -> None:
        """Forget the blocks whose chunks do not match their records, so that they run again."""
        records, files = self.tensor.records, self.tensor.files
        unseen = [block for block in blocks if block in records and block not in self._verified]
        self._verified.update(blocks)
        if not files or not unseen:
            return
        block_bytes = files.layout.bytes_per_refit * files.layout.refits_per_chunk
        step = min(max(_VERIFY_BYTES // block_bytes, 1), 256)
        tasks = [
            VerifyTask(files, {block: records[block] for block in unseen[start : start + step]})
            for start in range(0, len(unseen), step)
        ]

        def forget(task: VerifyTask, bad: Any) -> None:
            for block in task.records if bad == CRASHED else bad:
                del records[block]

        seconds = min(len(unseen) * block_bytes / 1e9, 10)
        self.scheduler.run(tasks, forget, Cost(seconds, holds_gil=False))

    def _replay(self, slots: Sequence[int]) -> None:
        """A fingerprint cannot see into the user's own code, so refit one stored refit of each."""
        tasks = []
        for slot in slots:
            for block, _ in self.tensor.blocks([slot], self.tensor.manifest.entries[slot].n_refits):
                self._verify([block])
                record = self.tensor.records.get(block, Record())
                if good := [i for i in range(record.count) if i not in record.failures]:
                    tasks.append(ReplayTask(self._task(block, record.count), good[0]))
                    break

        def judge(replay: ReplayTask, same: Any) -> None:
            title = self.plan.candidates[replay.task.candidate].title
            if same is False:
                raise StoreMismatchError(
                    f"The estimator has changed: refit {replay.task.index(replay.position)} of "
                    f"{title} no longer gives its stored predictions, so its code, or a value "
                    "that the code reads, differs. Restore it, or pass a new store."
                )
            if same is not True:
                warnings.warn(
                    f"{title} gives other predictions each time that it is fitted, so nothing "
                    "shows that it is the stored model. Give it a random_state parameter.",
                    StabilityWarning,
                    stacklevel=1,
                )

        seconds = sum(self.tensor.manifest.entries[slot].seconds for slot in slots)
        self.scheduler.run(tasks, judge, Cost(seconds if len(tasks) > 1 else 0))

    def _task(self, block: Block, length: int) -> RefitTask:
        entry = self.tensor.manifest.entries[block.candidate]
        done = self.tensor.records.get(block, Record())
        # Failures that an earlier call skipped are tried again by a call that does not skip.
        retried = [] if self.skip_failures else [at for at in done.failures if at < length]
        return RefitTask(
            block,
            max(length, done.count) if retried else length,
            done,
            min(retried, default=done.count),
            self._positions[block.candidate],
            entry.candidate.key,
            entry.engine,
            self.tensor.layout,
            self.tensor.files,
            self.skip_failures,
        )

    @cached_property
    def _positions(self) -> dict[int, int]:
        return {slot: position for position, slot in enumerate(self.slots)}

    def _missing(self, n_refits: int) -> Iterator[RefitTask]:
        tasks = (self._task(*block) for block in self.tensor.blocks(self.slots, n_refits))
        return (task for task in tasks if task.n_new > 0)

    def _prepare_store(self, tasks: Sequence[RefitTask]) -> None:
        """Write the manifest and the fits on all rows. A finished store is only read."""
        tensor = self.tensor
        if isinstance(tensor, ZarrTensor):
            outdated = tensor.outdated_files()
            if outdated or tasks or self._unsaved:
                n_new = sum(task.n_new for task in tasks)
                sizing.check_room(n_new * tensor.layout.bytes_per_refit, tensor.backend)
                # With nothing to fit, the result is whole even if the store is read-only.
                with nullcontext() if tasks or self._unsaved else suppress(StoreError):
                    if not self._is_locked:
                        self._exits.enter_context(tensor.backend.lock())
                        self._is_locked = True
                    tensor.save(outdated)
        while self._unsaved:
            block, (pilot, caught) = self._unsaved.popitem()
            if pilot.original:
                values = {name: value[None] for name, value in pilot.original.items()}
                tensor.keep(block, values, Record(1, warnings={text: [0] for text in caught}))

    def _confirm(self, tasks: Sequence[RefitTask]) -> None:
        """Ask the store, not the tasks, what was done."""
        if isinstance(self.tensor, ZarrTensor):
            self.tensor.reload([task.block for task in tasks])
