"""Find which models copies of a row harm, and so choose bootstrap resamples or half-samples."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import starmap
from typing import Any

import numpy as np

from dask_stability.engine import Run
from dask_stability.engine.schedulers import Cost
from dask_stability.engine.tasks import Made, RehearsalTask
from dask_stability.errors import StoreMismatchError
from dask_stability.fitting.base import Fits, OwnFit
from dask_stability.fitting.copies import known_leaks, may_leak, searches_folds
from dask_stability.fitting.job import FitSet, Job
from dask_stability.fitting.recorders import Recorder
from dask_stability.reducers.out_of_bag import own_row_pull
from dask_stability.store.backends import Backend
from dask_stability.store.manifest import Entry, Manifest
from dask_stability.store.tensor import Selection
from dask_stability.study.fingerprint import describe
from dask_stability.study.plan import ORIGINAL, OWN_FIT, Array, Cell
from dask_stability.study.resampling import AUTO, BOOTSTRAP, HALVES, SCHEMES
from dask_stability.study.resampling.base import Draw, Resampler, stacked
from dask_stability.study.resampling.units import Units
from dask_stability.study.study import Plan
from dask_stability.study.tables import take

#: Among a manifest's metadata: by candidate, the verdict of any trial.
TRIALS = "trials"
HARMLESS, HARMED, HALVES_TOO_SMALL = "harmless", "harmed", "harmed, but halves are too small"
#: The attributes that name the harmed parts, of a run that avoided copies or of one that did not.
AVOIDED, LEAKED = "halves_chosen_for", "copies_leak_into"
#: The attribute that says why such a run has no half-samples, if a trial showed it.
REJECTED = "halves_rejected_for"


def harmed_by_copies(manifest: Manifest, entries: Sequence[Entry]) -> list[str]:
    """Name the parts of these candidates that would meet their rows' copies."""
    n_rows, method, found = manifest.study.design.n_rows, manifest.study.prediction_method, []
    for entry in entries:
        known = known_leaks(entry.candidate.model, n_rows=n_rows, method=method)
        verdict = manifest.metadata.get(TRIALS, {}).get(entry.candidate.key, HARMLESS)
        if known or verdict != HARMLESS:
            found += known or ["a procedure that met them in trial refits"]
        if entry.format_version <= 2 and searches_folds(entry.candidate.model):
            found.append("the folds that a search's grid sets")
    return list(dict.fromkeys(found))


def are_halves_too_small(manifest: Manifest) -> bool:
    return HALVES_TOO_SMALL in manifest.metadata.get(TRIALS, {}).values()


def facts_of_copies(selection: Selection) -> dict[str, str]:
    """The attributes of an audit that say which parts of its models copies of a row harm."""
    manifest, design = selection.manifest, selection.manifest.study.design
    if design.scheme.is_subsample:  # one choice served all candidates
        name, harmed = AVOIDED, harmed_by_copies(manifest, manifest.entries)
    elif not design.has_copies or manifest.inputs["inner_cv"] == describe("naive"):
        return {}
    else:
        name, harmed = LEAKED, harmed_by_copies(manifest, selection.entries)
    facts = {name: " and ".join(harmed)} if harmed else {}
    if LEAKED in facts and are_halves_too_small(manifest):
        facts[REJECTED] = "too few rows for the model, in trial refits"
    return facts


N_REFITS = 20  # of each kind; in simulations, thirty gave the same verdicts
MOST_REFITS = 5 * N_REFITS  # that are tried, where many fail
_USUAL_REFITS = 200  # among so many half-samples, a trial looks for the hardest to fit
_LEAST_REFITS = 10  # with fewer that succeed, the figures below are noise
_N_REORDERED = 5  # a search may well choose alike in another order, but seldom five times
_MOST_ROWS = 1000  # at which the refits are compared
_MOST_KEPT_BYTES = 2**28  # of refits that the driver holds for the run; more are fitted again

# The shift is the squared gap between the mean refit and the original, over the refits' variance.
_NO_SHIFT = 0.05  # regressions stay below 0.03, and models that meet their copies above 0.15
_LARGE_SHIFT = 0.7  # stepwise selection stays below 0.55, and editing by neighbours above 0.8
_HUGE_SHIFT = 2.0  # halves that serve stay below this, and those that underfit are above 15
_WIDER = 1.25  # the bootstrap's standard deviation over that of halves; a leak gives 1.4 to 4
_SOMEWHAT_WIDER = 1.1  # which is enough in a model that is seen to split its rows
_MORE_PULL = 0.3  # in variances of halves; harmless models gain under 0.15, and leaks over 0.6
_REORDERING = 0.01  # a squared change, over the refits' variance, that is more than rounding

_SHUFFLED = "shuffled"


@dataclass(frozen=True)
class _AtTrainingRows(Recorder):
    """The predictions at some training rows, and how often each of those was drawn."""

    rows: Array

    @property
    def dims(self) -> Mapping[str, tuple[str, ...]]:
        return dict.fromkeys(("trial_predictions", "trial_counts"), ("trial_point",))

    def read(self, fits: Fits, own: OwnFit) -> dict[str, Array]:
        if own.sample.predicts_at_training_rows:
            predictions = fits.predictions[:, self.rows]
        else:
            there = replace(
                own, sample=replace(own.sample, points=(take(own.sample.X, self.rows),))
            )
            predictions = np.array(list(map(there.predict, fits.models, fits.draws)))
        counts = stacked(fits.draws, "counts")[:, self.rows]
        return {"trial_predictions": predictions, "trial_counts": counts}


class _Shuffled(Resampler):
    """Another resampler's draws, each with its rows in another order."""

    def __init__(self, resampler: Resampler) -> None:
        self.resampler = resampler

    def draws(self, cell: Cell, refits: Sequence[int]) -> list[Draw]:
        return [
            draw._replace(
                rows=np.random.default_rng(draw.refit).permutation(draw.rows),
                key=(_SHUFFLED, draw.refit),
            )
            for draw in self.resampler.draws(cell, refits)
        ]


@dataclass(frozen=True)
class _Refits:
    """One kind's predictions, by refit, row and column; and the original's."""

    values: Array
    counts: Array
    original: Array

    @cached_property
    def variance(self) -> float:
        return float(self.values.var(axis=0, ddof=1).sum())

    @cached_property
    def squared_shift(self) -> float:
        """The squared distance of the refits' mean from the original, less its sampling noise."""
        gaps = self.values.mean(axis=0) - self.original
        return float(np.sum(gaps**2)) - self.variance / len(self.values)

    @cached_property
    def pull_and_variance(self) -> tuple[float, float]:
        """For a typical row: the squared pull of one copy of it, and the variance without it."""
        pull, variance = own_row_pull(
            self.values, is_unseen=self.counts == 0, is_seen=self.counts == 1
        )
        return (float(pull.mean()), float(variance.mean())) if len(pull) else (0.0, 0.0)


def _is_shifted(refits: _Refits, others: _Refits, *, least: float) -> bool:
    """Whether one kind of draw gives another model than the original, and the other does not."""
    return refits.squared_shift > max(least * refits.variance, 2 * others.squared_shift)


def _is_wider(bootstrap: _Refits, halves: _Refits, *, least: float) -> bool:
    return bootstrap.pull_and_variance[1] > least**2 * halves.pull_and_variance[1]


def _leaks(bootstrap: _Refits, halves: _Refits) -> bool:
    """Whether copies give another model, or a more variable one that memorises its rows more."""
    if _is_shifted(bootstrap, halves, least=_LARGE_SHIFT):
        return True
    # A row weighs half as much in a resample as in a half-sample, so it should pull no more.
    pull, variance = halves.pull_and_variance
    memorises_more = bootstrap.pull_and_variance[0] > pull + _MORE_PULL * variance
    return memorises_more and _is_wider(bootstrap, halves, least=_WIDER)


def _seems_to_leak(bootstrap: _Refits, halves: _Refits) -> bool:
    """Whether there are weak signs of a leak, as in a tuned lasso or in stepwise selection."""
    is_further = bootstrap.squared_shift > halves.squared_shift
    return is_further and _is_wider(bootstrap, halves, least=_SOMEWHAT_WIDER)


class Trial:
    """The trial refits of some of a run's candidates, which are fitted as they are needed."""

    def __init__(self, run: Run, candidates: Sequence[int]) -> None:
        self.run, self.candidates = run, candidates
        #: By kind, then by candidate and refit.
        self.made = defaultdict[str, dict[tuple[int, int], Made]](dict)
        self._failed = defaultdict[str, set[int]](set)  # the candidates, by kind
        n_bytes = 2 * N_REFITS * len(candidates) * run.tensor.layout.bytes_per_refit
        self._keeps_refits = n_bytes <= _MOST_KEPT_BYTES

    def of_unknown_code(self) -> dict[int, str]:
        """Whether copies harm each candidate, where its code does not tell."""
        self._fit_enough(BOOTSTRAP, self.candidates, also=[ORIGINAL])
        moved = [c for c in self.candidates if self._has_shift(BOOTSTRAP, c, least=_NO_SHIFT)]
        self._fit_enough(HALVES, moved)
        harmed = [c for c in moved if any(starmap(_leaks, self._pairs(c)))]
        in_doubt = [
            c for c in moved if c not in harmed and any(starmap(_seems_to_leak, self._pairs(c)))
        ]
        self._fit(_SHUFFLED, in_doubt, range(_N_REORDERED))
        harmed += filter(self._minds_order, in_doubt)  # as only a model that splits its rows does
        verdicts = {c: HALVES_TOO_SMALL if self._underfits(c) else HARMED for c in harmed}
        return dict.fromkeys(self.candidates, HARMLESS) | verdicts

    def of_known_leaks(self, is_rare: Array | None) -> dict[int, str]:
        """Whether halves serve candidates that copies harm. ``is_rare`` marks a rare class."""
        hardest = []
        if is_rare is not None:  # the half with the fewest of its rows is tried too
            halves = self.run.job.set_named(HALVES).resampler
            n_rare = [is_rare[halves.draws((0,), [i])[0].rows].sum() for i in range(_USUAL_REFITS)]
            hardest = [int(np.argmin(n_rare))]
        self._fit_enough(HALVES, self.candidates, also=[ORIGINAL, *hardest])
        in_doubt = [
            c
            for c in self.candidates
            if c in self._failed[HALVES] or self._has_shift(HALVES, c, least=_HUGE_SHIFT)
        ]
        self._fit_enough(BOOTSTRAP, in_doubt)
        only_halves_fail = self._failed[HALVES] - self._failed[BOOTSTRAP]
        too_small = [c for c in in_doubt if c in only_halves_fail or self._underfits(c)]
        return {c: HALVES_TOO_SMALL if c in too_small else HARMED for c in self.candidates}

    def _has_shift(self, kind: str, candidate: int, *, least: float) -> bool:
        each = self._outputs(kind, candidate)
        return any(refits.squared_shift > least * refits.variance for refits in each)

    def _pairs(self, candidate: int) -> Iterator[tuple[_Refits, _Refits]]:
        """For each output, the refits on bootstrap resamples and those on half-samples."""
        each_kind = (self._outputs(kind, candidate) for kind in (BOOTSTRAP, HALVES))
        return zip(*each_kind, strict=False)

    def _underfits(self, candidate: int) -> bool:
        """Whether halves are too small, as for a tree's first split or enough steps of descent."""
        pairs = self._pairs(candidate)
        return any(_is_shifted(halves, other, least=_HUGE_SHIFT) for other, halves in pairs)

    def _fit_enough(self, kind: str, candidates: Sequence[int], also: Sequence[int] = ()) -> None:
        """Make trial refits, and more while too few succeed, if the run skips failures."""
        self._fit(kind, candidates, list(dict.fromkeys([*also, *range(N_REFITS)])))
        for start in range(N_REFITS, MOST_REFITS if self.run.skip_failures else 0, N_REFITS):
            candidates = [c for c in candidates if not self._outputs(kind, c)]
            self._fit(kind, candidates, range(start, start + N_REFITS))

    def _fit(self, kind: str, candidates: Sequence[int], refits: Sequence[int]) -> None:
        run, made = self.run, self.made[kind]
        # At other points than the training rows, only a whole model can predict at both.
        has_own_engine = run.job.sample.predicts_at_training_rows
        tasks = [
            RehearsalTask(
                cell=run.plan.first_cell(candidate),
                refit=refit,
                set_name=kind,
                engine=run.entry(candidate).engine if has_own_engine else OWN_FIT,
                keeps_fields=self._keeps_refits,
            )
            for candidate in candidates
            for refit in refits
        ]

        def deliver(task: RehearsalTask, result: Any) -> None:
            if isinstance(result, Made):
                made[task.cell[0], task.refit] = result
            else:  # which is left for the run to meet, and to report
                self._failed[kind].add(task.cell[0])
            run.progress.advance(1)

        seconds = len(refits) * sum(run.entry(candidate).seconds for candidate in candidates)
        if n_tasks := len(tasks):
            cores = run.scheduler.cores
            run.progress.expect("trial refits", n_more=n_tasks, n_missing=n_tasks, cores=cores)
        run.scheduler.run(tasks, deliver, Cost(seconds=seconds))

    def _predictions(self, kind: str, candidate: int) -> dict[int, Array]:
        """By refit, an array of rows and columns. Labels get a column for each class."""
        outcome, found = self.run.job.candidates[0].outcome, {}
        for (owner, refit), made in sorted(self.made[kind].items()):
            if owner == candidate:
                values = made.rehearsed["trial_predictions"][0]
                if "bootstrap" in outcome.coded_fields:
                    assert outcome.classes is not None
                    values = values[..., None] == np.arange(len(outcome.classes))
                found[refit] = values.reshape(len(values), -1).astype(np.float64)
        return found

    def _outputs(self, kind: str, candidate: int) -> list[_Refits]:
        """Outputs may have different units, so each is judged alone; classes are taken together."""
        each_kind = {k: self._predictions(k, candidate) for k in (BOOTSTRAP, HALVES)}
        original = (each_kind[BOOTSTRAP] | each_kind[HALVES]).get(ORIGINAL)
        found = each_kind[kind]
        if original is None:
            return []
        refits = [r for r in found if r != ORIGINAL and found[r].shape == original.shape]
        if len(refits) < _LEAST_REFITS:
            return []
        values = np.array([found[refit] for refit in refits])
        made = (self.made[kind][candidate, refit] for refit in refits)
        counts = np.concatenate([each.rehearsed["trial_counts"] for each in made])
        if self.run.job.sample.classes is not None:
            return [_Refits(values, counts, original)]
        return [_Refits(values[..., [k]], counts, original[:, [k]]) for k in range(values.shape[2])]

    def _minds_order(self, candidate: int) -> bool:
        drawn, shuffled = (self._predictions(kind, candidate) for kind in (BOOTSTRAP, _SHUFFLED))
        variance = sum(refits.variance for refits in self._outputs(BOOTSTRAP, candidate))
        changes = (np.sum((shuffled[r] - drawn[r]) ** 2) for r in shuffled.keys() & drawn.keys())
        return any(change > _REORDERING * variance for change in changes)


#: With no more rows than this, or rows of some class, a half may be too small for a model.
_FEW_ROWS, _FEW_OF_A_CLASS = 2000, 100


@dataclass(frozen=True, kw_only=True)
class Resampling:
    """The argument ``resampling``, and the design that either kind of draw follows."""

    asked: str
    units: Units
    codes: Array | None  # the rows' classes
    seed: int

    def resampler(self, kind: str, count: int) -> Resampler:
        make = SCHEMES[kind].resampler
        assert make is not None
        return make(units=self.units, count=count, seed=self.seed)

    def first_kind(self, plan: Plan, backend: Backend | None) -> str:
        """The kind of draw to start with: a stored run's, or else the choice before any trial."""
        stored = Manifest.read(backend) if backend else None
        if stored and stored.study.design.scheme.resampler:
            return stored.study.design.resampling
        return self._choice(wants_halves=bool(_known_to_leak(plan)))

    def ready_for_trial(self, plan: Plan, job: Job) -> Job:
        """The job, with a set of unstored fits for each kind of draw, if a trial is needed."""
        if not (self.asked == AUTO and self._to_try(plan, job)):
            return job
        resamplers = {kind: self.resampler(kind, MOST_REFITS) for kind in (BOOTSTRAP, HALVES)}
        resamplers[_SHUFFLED] = _Shuffled(resamplers[BOOTSTRAP])
        rows = np.unique(np.linspace(0, job.sample.n_rows - 1, _MOST_ROWS).astype(np.int64))
        kept = [*job.main.recorders, _AtTrainingRows(rows)]
        tried = [
            FitSet(name=name, resampler=each, recorders=kept, size=MOST_REFITS, is_stored=False)
            for name, each in resamplers.items()
        ]
        return replace(job, sets=[*job.sets, *tried])

    def settle(self, run: Run) -> tuple[str, dict[tuple[int, int], Made]]:
        """Return the kind that a run should have, and any refits of that kind that a trial made.

        The verdicts are noted in the run's manifest, so that no candidate is tried twice.
        """
        manifest = run.tensor.manifest
        earlier = manifest.metadata.get(TRIALS, {})
        made: Mapping[str, dict[tuple[int, int], Made]] = {}
        if not all(each.is_stored for each in run.job.sets):
            keys = {at: run.entry(at).candidate.key for at in self._to_try(run.plan, run.job)}
            tried = Trial(run, [at for at, key in keys.items() if key not in earlier])
            if tried.candidates and _known_to_leak(run.plan):
                found = tried.of_known_leaks(self._rare_rows())
            else:
                found = tried.of_unknown_code()
            verdicts = {keys[at]: verdict for at, verdict in found.items()}
            manifest.metadata, made = manifest.metadata | {TRIALS: earlier | verdicts}, tried.made
        harmed = harmed_by_copies(manifest, manifest.entries)
        kind = self._choice(wants_halves=bool(harmed) and not are_halves_too_small(manifest))
        stored = manifest.study.design.resampling
        if run.is_resumed and kind != stored:
            assert run.backend is not None
            held = f"{SCHEMES[stored].noun}s"
            if self.asked == AUTO and stored == BOOTSTRAP:
                held += f", whose copies of a row leak into {' and '.join(harmed)}"
            raise StoreMismatchError(
                f"{run.backend.name} holds refits on {held}. This call would draw another kind, "
                f"so pass a new store; or pass resampling={stored!r} to carry on as before."
            )
        return kind, made.get(kind, {})

    def _to_try(self, plan: Plan, job: Job) -> list[int]:
        """The candidates that are known to leak, if the data are few; else those that may."""
        if known := _known_to_leak(plan):
            return known if self.units.n_rows <= _FEW_ROWS or self._rare_rows() is not None else []
        return [at for at, refit in enumerate(job.candidates) if may_leak(refit.estimator)]

    def _rare_rows(self) -> Array | None:
        """Which rows are of the rarest class, if they are few."""
        if self.codes is None or self.codes.ndim > 1:
            return None
        sizes = np.bincount(self.codes)
        return self.codes == sizes.argmin() if sizes.min() <= _FEW_OF_A_CLASS else None

    def _choice(self, *, wants_halves: bool) -> str:
        if self.asked != AUTO:
            return self.asked
        return HALVES if wants_halves else BOOTSTRAP


def _known_to_leak(plan: Plan) -> list[int]:
    n_rows, method = plan.study.design.n_rows, plan.study.prediction_method
    leaks = (known_leaks(c.model, n_rows=n_rows, method=method) for c in plan.candidates)
    return [at for at, found in enumerate(leaks) if found]
