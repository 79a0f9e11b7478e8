"""Try whether copies of a row harm a model whose code we cannot read.

Refits on bootstrap resamples are compared with the original, and if need be with refits on
half-samples. docs/methods.md gives the rule in words, and the simulations behind its limits.
"""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from dask_stability.engine import Run
from dask_stability.engine.progress import Progress
from dask_stability.engine.schedulers import Cost
from dask_stability.engine.tasks import Made, RehearsalTask
from dask_stability.fitting.base import Fits, OwnFit
from dask_stability.fitting.job import Job
from dask_stability.fitting.recorders import Recorder
from dask_stability.inputs.tables import take
from dask_stability.plan import ORIGINAL, OWN_FIT, Array, Cell
from dask_stability.reducers.out_of_bag import own_row_pull
from dask_stability.resampling import BOOTSTRAP, HALVES
from dask_stability.resampling.base import Draw, Resampler, stacked

N_REFITS = 20  # of each kind; in simulations, thirty gave the same verdicts
_LEAST_REFITS = 10  # with fewer that succeed, the figures below are noise
_N_REORDERED = 5  # a search may well choose alike in another order, but seldom five times
_MOST_ROWS = 1000  # at which the refits are compared
_MOST_KEPT_BYTES = 2**28  # of refits that the driver holds for the run; more are fitted again

# The shift is the squared gap between the mean refit and the original, over the refits' variance.
_NO_SHIFT = 0.05  # regressions stay below 0.03, and models that meet their copies above 0.15
_LARGE_SHIFT = 0.7  # stepwise selection stays below 0.55, and editing by neighbours above 0.8
_WIDER = 1.25  # the bootstrap's standard deviation over that of halves; a leak gives 1.4 to 4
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


def added_to(job: Job, resamplers: Mapping[str, Resampler]) -> Job:
    """The job, with all that its workers need for a trial; given a resampler of each kind."""
    rows = np.unique(np.linspace(0, job.sample.n_rows - 1, _MOST_ROWS).astype(np.int64))
    return replace(
        job,
        other_resamplers={**resamplers, _SHUFFLED: _Shuffled(resamplers[BOOTSTRAP])},
        rehearsal_recorders=[_AtTrainingRows(rows)],
    )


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
        """Of their mean from the original, less what their finite number explains."""
        gaps = self.values.mean(axis=0) - self.original
        return float(np.sum(gaps**2)) - self.variance / len(self.values)

    @cached_property
    def pull_and_variance(self) -> tuple[float, float]:
        """For a typical row: the squared pull of one copy of it, and the variance without it."""
        pull, variance = own_row_pull(
            self.values, is_unseen=self.counts == 0, is_seen=self.counts == 1
        )
        return (float(pull.mean()), float(variance.mean())) if len(pull) else (0.0, 0.0)


def _is_shifted(bootstrap: _Refits, halves: _Refits) -> bool:
    """Whether resamples give another model than the original, and half-samples do not."""
    least = max(_LARGE_SHIFT * bootstrap.variance, 2 * halves.squared_shift)
    return bootstrap.squared_shift > least


def _is_wider(bootstrap: _Refits, halves: _Refits) -> bool:
    return bootstrap.pull_and_variance[1] > _WIDER**2 * halves.pull_and_variance[1]


def _memorises_more(bootstrap: _Refits, halves: _Refits) -> bool:
    """A row weighs half as much in a resample as in a half-sample, so it should pull no more."""
    pull, variance = halves.pull_and_variance
    return bootstrap.pull_and_variance[0] > pull + _MORE_PULL * variance


class Trial:
    """The trial refits of some of a run's candidates, which are fitted as they are needed."""

    def __init__(self, run: Run, candidates: Sequence[int]) -> None:
        self.run, self.candidates = run, candidates
        self.made: dict[str, dict[tuple[int, int], Made]] = {}  # by kind, then candidate and refit
        n_bytes = 2 * N_REFITS * len(candidates) * run.tensor.layout.bytes_per_refit
        self._keeps_refits = n_bytes <= _MOST_KEPT_BYTES

    def verdicts(self) -> dict[int, bool]:
        """Whether copies harm each candidate."""
        harmed = dict.fromkeys(self.candidates, False)
        self._fit(BOOTSTRAP, self.candidates, range(ORIGINAL, N_REFITS))
        moved = [
            candidate
            for candidate in self.candidates
            if any(
                refits.squared_shift > _NO_SHIFT * refits.variance
                for refits in self._outputs(BOOTSTRAP, candidate)
            )
        ]
        self._fit(HALVES, moved, range(N_REFITS))
        in_doubt = []
        for candidate in moved:
            each_kind = (self._outputs(kind, candidate) for kind in (BOOTSTRAP, HALVES))
            for bootstrap, halves in zip(*each_kind, strict=False):
                is_wider = _is_wider(bootstrap, halves)
                if _is_shifted(bootstrap, halves) or (
                    is_wider and _memorises_more(bootstrap, halves)
                ):
                    harmed[candidate] = True
                elif is_wider and bootstrap.squared_shift > halves.squared_shift:
                    in_doubt.append(candidate)
        # Stepwise selection can look like this too, but only a model that splits its rows minds
        # their order.
        in_doubt = [candidate for candidate in dict.fromkeys(in_doubt) if not harmed[candidate]]
        self._fit(_SHUFFLED, in_doubt, range(_N_REORDERED))
        return harmed | {candidate: self._minds_order(candidate) for candidate in in_doubt}

    def _fit(self, kind: str, candidates: Sequence[int], refits: range) -> None:
        run, made = self.run, self.made.setdefault(kind, {})
        # At other points than the training rows, only a whole model can predict at both.
        has_own_engine = run.job.sample.predicts_at_training_rows
        tasks = [
            RehearsalTask(
                cell=run.plan.first_cell(candidate),
                refit=refit,
                resampler=kind,
                engine=run.entry(candidate).engine if has_own_engine else OWN_FIT,
                keeps_fields=self._keeps_refits,
            )
            for candidate in candidates
            for refit in refits
        ]

        def deliver(task: RehearsalTask, result: Any) -> None:
            if isinstance(result, Made):  # a failure is left for the run to meet, and to report
                made[task.cell[0], task.refit] = result
            progress.advance(1)

        seconds = len(refits) * sum(run.entry(candidate).seconds for candidate in candidates)
        with closing(Progress(total=len(tasks), done=0, what="trial refits")) as progress:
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
        original = self._predictions(BOOTSTRAP, candidate).get(ORIGINAL)
        found = self._predictions(kind, candidate)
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
