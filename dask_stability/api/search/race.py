"""Rank candidates by any score, from members that are really fitted, in rounds that double."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from math import ceil, log, prod
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import nbinom

from dask_stability.api.search.planning import PreparedSearch, SearchRun
from dask_stability.api.search.request import chances_out_of_bag
from dask_stability.api.search.scorer import Predicted, Scorer, standard_error
from dask_stability.api.search.standings import Standing, Standings
from dask_stability.errors import InputError
from dask_stability.study.plan import Array

_BAND_VALUES = 2**21  # read at once: 16 MB
#: The share of rows that may fall short of the members wanted. They are one or two short, so
#: their ensemble is barely smaller, and making up the last few would take a fifth more fits.
_MOST_SHORT = 0.05
#: The chance that any row at all is in every member's bag, and so cannot be scored.
_CHANCE_OF_A_LOST_ROW = 1e-3


class Window(NamedTuple):
    """An ensemble: at each row, ``size`` consecutive members of those that did not see it.

    It wraps round from the last of them to the first.
    """

    size: int
    start: int = 0


def members_needed(size: int, chance: float, n_rows: int) -> int:
    """How many members to fit, so that ``size`` of them omit a row, if each does by ``chance``."""
    if chance >= 1:
        return size
    for_every_row = log(_CHANCE_OF_A_LOST_ROW / n_rows) / log(1 - chance)
    return max(size + int(nbinom.ppf(1 - _MOST_SHORT, size, chance)), ceil(for_every_row))


def _averages(
    arrays: Mapping[str, Any],
    cell: tuple[int, ...],
    is_wanted: Array,
    windows: Sequence[Window],
    *,
    pool: int,
    is_out_of_bag: bool,
) -> tuple[Array, Array]:
    """Return the rows that can be scored, and each window's mean prediction at them.

    ``cell`` indexes the leading axes of the arrays. The windows are taken from the first ``pool``
    members that did not see a row.
    """
    n_members, n_points, *trailing = arrays["predictions"].shape[len(cell) :]
    step = max(1, _BAND_VALUES // (n_members * prod(trailing)))
    rows, means = [], []
    for start in range(0, n_points, step):
        band = *cell, slice(None), slice(start, start + step)
        columns = np.flatnonzero(is_wanted[start : start + step])
        chosen = np.arange(pool)[:, None]
        if is_out_of_bag:
            columns, chosen = _first_unseen(arrays["counts"][band] == 0, columns, pool)
        flat = arrays["predictions"][band].reshape(-1, *trailing)  # far quicker to take from
        values = flat.take(chosen * (len(flat) // n_members) + columns, axis=0)
        rows.append(start + columns)
        means.append([_mean(values, window) for window in windows])
    return np.concatenate(rows), np.concatenate(means, axis=1)


def _first_unseen(is_unseen: Array, columns: Array, pool: int) -> tuple[Array, Array]:
    """The points that some member omits, and for each the first ``pool`` members that do.

    Where there are fewer, the first ones are used again.
    """
    columns = columns[is_unseen[:, columns].any(axis=0)]
    by_row = is_unseen.T[columns]
    n_unseen, members = by_row.sum(axis=1), np.flatnonzero(by_row) % len(is_unseen)
    return columns, members[n_unseen.cumsum() - n_unseen + np.arange(pool)[:, None] % n_unseen]


def _mean(values: Array, window: Window) -> Array:
    """A window's mean. It adds in order, as scikit-learn does, so that ties and zeros stay so."""
    stop = window.start + window.size
    total = values[window.start : stop].sum(axis=0)
    if stop > len(values):
        total += values[: stop - len(values)].sum(axis=0)
    return np.asarray(total / window.size)


#: No candidate is judged on a smaller ensemble, whose score says more about luck than settings.
_LEAST_JUDGED = 12
#: A clear gap, in standard errors of a paired difference: Student's 97.5% point for 9 degrees of
#: freedom, which ten parts of the jackknife have.
_CLEARLY = 2.26
#: The 90% point. A gap that one row makes is one standard error, and must never stop a candidate:
#: a single member may yet lift that row's probability from 0, and change the log loss by far.
_PROBABLY = 1.38
#: From size s to m, squared error falls by (1 - s/m) times its fall from s/2 to s. A candidate is
#: allowed this multiple of that, as the log loss of deep trees settles more slowly.
_ALLOWANCE = 1.5
#: The winner's score at a size is the mean of this many ensembles, so that no one's luck counts.
_N_ENSEMBLES = 6


def scored_sizes(largest: int) -> list[int]:
    """The ensemble sizes that are scored, rising by a factor of √2."""
    return sorted({max(1, round(largest / 2 ** (k / 2))) for k in range(2 * largest.bit_length())})


@dataclass(frozen=True, kw_only=True)
class _Round:
    """How a candidate did in one round."""

    split_scores: Array
    to_come: float  # the share of the members that are still to be fitted
    may_gain: float  # the most by which those are expected to raise the score
    earlier: "_Round | None"  # at half the size
    n_rows: int
    #: The terms of the score's standard error. They are costly, and not every round asks for them.
    deviations: Callable[[], Array]

    @property
    def score(self) -> float:
        return float(self.split_scores.mean())

    def is_clearly_behind(self, leader: "_Round") -> bool:
        """Whether to stop this candidate. That is never so where there is no standard error."""
        gap = leader.score - self.score - self.may_gain
        if not gap > 0:
            return False
        behind = leader.deviations() - self.deviations()
        error = standard_error(behind)
        if gap > _CLEARLY * error:
            return True
        if not (self.earlier and leader.earlier and gap > _PROBABLY * error):
            return False
        # The rows stay the same to the end, so only the luck of the members to come can close the
        # gap. The last doubling shows how large that luck is.
        change = behind - (leader.earlier.deviations() - self.earlier.deviations())
        return bool(gap > _CLEARLY * standard_error(change) * np.sqrt(self.to_come))


@dataclass(kw_only=True)
class _Entrant:
    """One candidate's scores so far."""

    position: int
    run: SearchRun
    scorer: Scorer
    chance: float  # that a member omits a row, at the least; 1 in folds
    by_size: dict[int, float] = field(default_factory=dict)
    rounds: dict[int, _Round] = field(default_factory=dict)

    def n_members(self, size: int) -> int:
        return members_needed(size, self.chance, self.run.search.request.sample.n_rows)

    def _predicted(self, windows: list[Window], pool: int) -> list[list[Predicted]]:
        """Each window's mean prediction at the rows that it has not seen, for each split."""
        search, held_out = self.run.search, self.run.search.held_out
        arrays = self.run.arrays(self.position, self.n_members(pool))
        everyone = np.ones((1, search.request.sample.n_rows), bool)
        splits = [
            _averages(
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
        """The mean score over splits; NaN if the scorer refuses a small ensemble's predictions."""
        try:
            return float(np.mean(list(map(self.scorer, splits))))
        except ValueError:
            return np.nan

    def _checked(self, splits: list[Predicted]) -> Array:
        """The score in each split, which must be finite."""
        scores = np.array(list(map(self.scorer.checked, splits)))
        if not np.isfinite(scores).all():
            raise InputError(
                f"scoring gave {scores[~np.isfinite(scores)][0]}. If a fold lacks a class, use "
                "fewer folds or stratified ones."
            )
        return scores

    def _split_scores(self, splits: list[Predicted], *, is_last: bool) -> Array:
        """The score in each split; NaN before the last round, if the scorer refuses.

        A small ensemble may predict what a score forbids, as 0 for a Poisson deviance. It then goes
        on unjudged, unless a constant prediction of its mean has no score either.
        """
        try:
            return self._checked(splits)
        except ValueError:
            if is_last:
                raise
        self._checked([Predicted(rows, 0 * v + v.mean(axis=0)) for rows, v in splits])
        return np.full(len(splits), np.nan)

    def score_round(self, size: int, sizes: list[int]) -> None:
        """Score the first members at this size, and at each smaller one that is still unscored."""
        if size in self.rounds:
            return
        smaller = [each for each in sizes if each < size and each not in self.by_size]
        half = sizes[max(sizes.index(size) - 2, 0)]
        windows = [Window(size), Window(half, size - half), *map(Window, smaller)]
        whole, second_half, *others = self._predicted(windows, pool=size)
        scores = self._split_scores(whole, is_last=size == sizes[-1])
        self.by_size |= dict(zip(smaller, map(self._score, others), strict=True))
        self.by_size[size] = float(scores.mean())
        to_come, gained = 1 - size / sizes[-1], 0.0
        if to_come:
            gained = self.by_size[size] - (self.by_size[half] + self._score(second_half)) / 2
        # The copies let go of the other windows' predictions.
        kept = [Predicted(split.rows, split.values.copy()) for split in whole]
        self.rounds[size] = _Round(
            split_scores=scores,
            to_come=to_come,
            may_gain=_ALLOWANCE * max(gained, 0) * to_come,
            earlier=self.rounds.get(half),
            deviations=cache(partial(self.scorer.error_terms, kept, scores)),
            n_rows=sum(len(split.rows) for split in whole),
        )

    def average_smaller_sizes(self, sizes: list[int]) -> None:
        """Make each smaller size's score the mean over ensembles from across all the members."""
        *smaller, largest = sizes
        starts = np.unique(np.arange(_N_ENSEMBLES) * largest // _N_ENSEMBLES)[1:].tolist()
        windows = [Window(size, start) for size in smaller for start in starts]
        scores = list(map(self._score, self._predicted(windows, largest))) if windows else []
        by_size = np.reshape(scores, (len(smaller), len(starts)))
        for size, more in zip(smaller, by_size, strict=True):
            self.by_size[size] = float(np.mean([self.by_size[size], *more]))

    def standing(self, size: int, sizes: list[int], tol: float) -> Standing:
        last = self.rounds[size]
        curve = -np.array([self.by_size[each] if each <= size else np.nan for each in sizes])
        return Standing(
            scored_size=size,
            split_scores=last.split_scores,
            standard_error=float(standard_error(last.deviations())),
            curve=curve,
            chosen_size=settled_size(sizes, curve, tol) if size == sizes[-1] else size,
            n_rows_used=last.n_rows,
        )


def settled_size(sizes: list[int], losses: Array, tol: float) -> int:
    """The smallest size from which every larger one, too, is within ``tol`` of the last."""
    if tol == 0:  # only luck could put a smaller one there
        return sizes[-1]
    outside = np.flatnonzero(~(losses <= losses[-1] + tol * abs(losses[-1])))
    return sizes[outside[-1] + 1 if len(outside) else 0]


def race(search: PreparedSearch, *, max_estimators: int, tol: float) -> Standings:
    """Rank candidates by a scorer, fitting more members only for those that may yet win."""
    request, failures, sizes = search.request, search.failures, scored_sizes(max_estimators)
    # By candidate, the least chance that a member has not seen a row that is scored.
    chances = dict.fromkeys(failures.remaining, 1.0)
    for at in chances if search.held_out is None else ():
        if (of_rows := chances_out_of_bag(search.ensembles[at], request)) is not None:
            chances[at] = float(of_rows.min())
    capacity = members_needed(max_estimators, min(chances.values()), request.sample.n_rows)
    scorer = Scorer(request, search.held_out)
    with search.running(capacity) as run:
        entrants = {
            at: _Entrant(position=at, run=run, scorer=scorer, chance=chances[at])
            for at in failures.remaining
        }
        # A candidate that fails late may have stopped others, so the race is run again without it.
        while not (reached := _run_rounds(run, entrants, sizes, tol)):
            pass
        fitted = run.dataset(min(entrants[at].n_members(s) for at, s in reached.items()))
        seconds = run.seconds()
    return Standings(
        search=search,
        each={at: entrants[at].standing(size, sizes, tol) for at, size in reached.items()},
        sizes=np.array(sizes),
        attrs=fitted.attrs,
        seconds=seconds,
    )


def _run_rounds(
    run: SearchRun, entrants: dict[int, _Entrant], sizes: list[int], tol: float
) -> dict[int, int]:
    """Return the size that each candidate reached; or nothing, if one failed on the way."""
    failures = run.search.failures
    entered, reached = failures.remaining, dict[int, int]()
    running, largest = entered, sizes[-1]
    # The sizes of the rounds double, and are among those that are scored.
    halved = (round(largest / 2**k) for k in range(largest.bit_length(), 0, -1))
    for size in [*(each for each in halved if each >= _LEAST_JUDGED), largest]:
        if len(running) == 1 and size < largest:
            continue
        run.grow({at: entrants[at].n_members(size) for at in running})
        for at in running:
            if at not in failures.causes:
                with failures.charged_to(at, entrants[at].scorer.function):
                    entrants[at].score_round(size, sizes)
        if failures.remaining != entered:
            return {}
        rounds = {at: entrants[at].rounds[size] for at in running}
        leader = max(rounds, key=lambda at: np.nan_to_num(rounds[at].score, nan=-np.inf))
        reached |= dict.fromkeys(running, size)
        if size < largest:
            running = [at for at in running if not rounds[at].is_clearly_behind(rounds[leader])]
    if tol:  # or else no smaller size is chosen
        with failures.charged_to(leader, entrants[leader].scorer.function):
            entrants[leader].average_smaller_sizes(sizes)
    return reached if failures.remaining == entered else {}
