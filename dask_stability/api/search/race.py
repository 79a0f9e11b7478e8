"""Rank candidates by any score, from members that are really fitted, in rounds that double."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np

from dask_stability.api.search import jackknife
from dask_stability.api.search.averages import Window, averages, members_needed
from dask_stability.api.search.jackknife import Parts
from dask_stability.api.search.method import chances_out_of_bag
from dask_stability.api.search.planning import Members, Search
from dask_stability.api.search.scorer import Predicted, Scorer
from dask_stability.api.search.standings import Standing, Standings
from dask_stability.errors import InputError
from dask_stability.study.plan import Array

#: No candidate is judged on a smaller ensemble, whose score says more about luck than settings.
_LEAST_JUDGED = 12
#: Standard errors of a paired difference: Student's 97.5% point for 9 degrees of freedom.
_CLEARLY = 2.26
#: The 90% point. A gap that one row makes is one standard error, and must never stop a candidate:
#: a single member may yet lift that row's probability from 0, and change the log loss by far.
_PROBABLY = 1.38
#: From size s to m, squared error gains (1 - s/m) times what it gained from s/2 to s. A candidate
#: is credited with more than that, as the log loss of deep trees settles more slowly.
_ALLOWANCE = 1.5
#: The winner's score at a size is the mean of this many ensembles, so that no one's luck counts.
_N_ENSEMBLES = 6


def ladder(largest: int) -> list[int]:
    """The sizes that are scored, rising by a factor of √2."""
    return sorted({max(1, round(largest / 2 ** (k / 2))) for k in range(2 * largest.bit_length())})


def rounds(largest: int) -> list[int]:
    """Every other rung of the ladder."""
    halved = (round(largest / 2**k) for k in range(largest.bit_length(), 0, -1))
    return [*(size for size in halved if size >= _LEAST_JUDGED), largest]


@dataclass(frozen=True, kw_only=True)
class _Heat:
    """How a candidate did in one round."""

    split_scores: Array
    to_come: float  # the share of the members that are still to be fitted
    may_gain: float  # from those
    earlier: "_Heat | None"  # at half the size
    n_rows: int
    #: The terms of the score's standard error. They are costly, and not every round asks for them.
    deviations: Callable[[], Array]

    @property
    def score(self) -> float:
        return float(self.split_scores.mean())

    def is_clearly_behind(self, leader: "_Heat") -> bool:
        """Never so where there is no standard error."""
        gap = leader.score - self.score - self.may_gain
        if not gap > 0:
            return False
        behind = leader.deviations() - self.deviations()
        error = jackknife.standard_error(behind)
        if gap > _CLEARLY * error:
            return True
        if not (self.earlier and leader.earlier and gap > _PROBABLY * error):
            return False
        # The rows stay the same to the end, so only the luck of the members to come can close the
        # gap. The last doubling shows how large that luck is.
        change = behind - (leader.earlier.deviations() - self.earlier.deviations())
        return bool(gap > _CLEARLY * jackknife.standard_error(change) * np.sqrt(self.to_come))


@dataclass(kw_only=True)
class _Runner:
    """One candidate's scores so far."""

    position: int
    members: Members
    scorer: Scorer
    chance: float  # that a member omits a row, at the least; 1 in folds
    by_size: dict[int, float] = field(default_factory=dict)
    heats: dict[int, _Heat] = field(default_factory=dict)

    def n_members(self, size: int) -> int:
        return members_needed(size, self.chance, self.scorer.data.sample.n_rows)

    def _predicted(self, windows: list[Window], pool: int) -> list[list[Predicted]]:
        """By window, then by split."""
        search, held_out = self.members.search, self.members.search.held_out
        arrays = self.members.arrays(self.position, self.n_members(pool))
        everyone = np.ones((1, search.data.sample.n_rows), bool)
        splits = [
            averages(
                arrays,
                (0,) * search.request.has_grid + (split,) * (held_out is not None),
                is_wanted,
                windows,
                pool=pool,
                is_out_of_bag=held_out is None,
            )
            for split, is_wanted in enumerate(everyone if held_out is None else held_out)
        ]
        return [[Predicted(rows, means[i]) for rows, means in splits] for i in range(len(windows))]

    def _score(self, splits: list[Predicted]) -> float:
        """Of a smaller ensemble than the largest; NaN if it has none."""
        try:
            return float(np.mean(list(map(self.scorer, splits))))
        except ValueError:
            return np.nan

    def _checked(self, splits: list[Predicted]) -> Array:
        scores = np.array(list(map(self.scorer.checked, splits)))
        if not np.isfinite(scores).all():
            raise InputError(
                f"scoring gave {scores[~np.isfinite(scores)][0]}. If a fold lacks a class, use "
                "fewer folds or stratified ones."
            )
        return scores

    def _split_scores(self, splits: list[Predicted], *, is_last: bool) -> Array:
        """A small ensemble may predict what a score forbids, as 0 for a Poisson deviance.

        It then goes on unjudged, unless its mean prediction has no score either.
        """
        try:
            return self._checked(splits)
        except ValueError:
            if is_last:
                raise
        self._checked([Predicted(rows, 0 * v + v.mean(axis=0)) for rows, v in splits])
        return np.full(len(splits), np.nan)

    def run(self, size: int, rungs: list[int], parts: Parts) -> None:
        """Score the first members at this size, and at each smaller one that is still unscored."""
        if size in self.heats:
            return
        smaller = [rung for rung in rungs if rung < size and rung not in self.by_size]
        half = rungs[max(rungs.index(size) - 2, 0)]
        windows = [Window(size), Window(half, size - half), *map(Window, smaller)]
        whole, second_half, *others = self._predicted(windows, pool=size)
        scores = self._split_scores(whole, is_last=size == rungs[-1])
        self.by_size |= dict(zip(smaller, map(self._score, others), strict=True))
        self.by_size[size] = float(scores.mean())
        to_come, gained = 1 - size / rungs[-1], 0.0
        if to_come:
            gained = self.by_size[size] - (self.by_size[half] + self._score(second_half)) / 2
        # The copies let go of the other windows' predictions.
        kept = [Predicted(split.rows, split.values.copy()) for split in whole]
        self.heats[size] = _Heat(
            split_scores=scores,
            to_come=to_come,
            may_gain=_ALLOWANCE * max(gained, 0) * to_come,
            earlier=self.heats.get(half),
            deviations=cache(partial(self.scorer.deviations, kept, scores, parts)),
            n_rows=sum(len(split.rows) for split in whole),
        )

    def steady(self, rungs: list[int]) -> None:
        """Make each smaller size's score the mean over ensembles from across all the members."""
        *smaller, largest = rungs
        starts = np.unique(np.arange(_N_ENSEMBLES) * largest // _N_ENSEMBLES)[1:].tolist()
        windows = [Window(size, start) for size in smaller for start in starts]
        scores = list(map(self._score, self._predicted(windows, largest))) if windows else []
        for size, more in zip(
            smaller, np.reshape(scores, (len(smaller), len(starts))), strict=True
        ):
            self.by_size[size] = float(np.mean([self.by_size[size], *more]))

    def standing(self, size: int, rungs: list[int], tol: float) -> Standing:
        heat = self.heats[size]
        curve = -np.array([self.by_size[rung] if rung <= size else np.nan for rung in rungs])
        return Standing(
            scored_size=size,
            split_scores=heat.split_scores,
            standard_error=float(jackknife.standard_error(heat.deviations())),
            curve=curve,
            chosen_size=settled_size(rungs, curve, tol) if size == rungs[-1] else size,
            n_rows_used=heat.n_rows,
        )


def settled_size(sizes: list[int], losses: Array, tol: float) -> int:
    """The smallest size from which every larger one, too, is within ``tol`` of the last."""
    if tol == 0:  # only luck could put a smaller one there
        return sizes[-1]
    outside = np.flatnonzero(~(losses <= losses[-1] + tol * abs(losses[-1])))
    return sizes[outside[-1] + 1 if len(outside) else 0]


def race(search: Search, scoring: Any, *, max_estimators: int, tol: float) -> Standings:
    data, failures, rungs = search.data, search.failures, ladder(max_estimators)
    chances = {at: _least_chance(search, at) for at in failures.sound}
    capacity = members_needed(max_estimators, min(chances.values()), data.sample.n_rows)
    scorer = Scorer(scoring, search.request)
    parts = jackknife.for_a_scorer(data, search.held_out, search.request.seed)
    with search.running(capacity) as members:
        runners = {
            at: _Runner(position=at, members=members, scorer=scorer, chance=chances[at])
            for at in failures.sound
        }
        # A candidate that fails late may have stopped others, so the race is run again without it.
        while not (reached := _run_rounds(members, runners, rungs, parts, tol)):
            pass
        fitted = members.dataset(min(runners[at].n_members(s) for at, s in reached.items()))
        seconds = members.seconds()
    return Standings(
        search=search,
        each={at: runners[at].standing(size, rungs, tol) for at, size in reached.items()},
        sizes=np.array(rungs),
        attrs=fitted.attrs,
        seconds=seconds,
    )


def _least_chance(search: Search, position: int) -> float:
    if search.held_out is not None:
        return 1
    chances = chances_out_of_bag(search.ensembles[position], search.data)
    return 1 if chances is None else float(chances.min())


def _run_rounds(
    members: Members, runners: dict[int, _Runner], rungs: list[int], parts: Parts, tol: float
) -> dict[int, int]:
    """Return the size that each candidate reached; or nothing, if one failed on the way."""
    failures = members.search.failures
    entered, reached = failures.sound, dict[int, int]()
    running = entered
    for size in rounds(rungs[-1]):
        if len(running) == 1 and size < rungs[-1]:
            continue
        members.grow({at: runners[at].n_members(size) for at in running})
        for at in running:
            if at not in failures.causes:
                with failures.charged_to(at, runners[at].scorer.function):
                    runners[at].run(size, rungs, parts)
        if failures.sound != entered:
            return {}
        heats = {at: runners[at].heats[size] for at in running}
        leader = max(heats, key=lambda at: np.nan_to_num(heats[at].score, nan=-np.inf))
        reached |= dict.fromkeys(running, size)
        if size < rungs[-1]:
            running = [at for at in running if not heats[at].is_clearly_behind(heats[leader])]
    if tol:  # or else no smaller size is chosen
        with failures.charged_to(leader, runners[leader].scorer.function):
            runners[leader].steady(rungs)
    return reached if failures.sound == entered else {}
