"""Draws of the training data, their seeds, and what makes them."""

import secrets
import threading
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dask_stability.errors import InputError, check_count
from dask_stability.study.plan import ORIGINAL, Array, Cell

SEED_LIMIT = 2**31 - 1  # scikit-learn's and stable-cart's, whose streams are followed
_per_thread = threading.local()


def resolve_seed(random_state: Any, stored: int | None) -> int:
    """Turn ``random_state`` into one integer; None adopts the store's seed or draws one."""
    if random_state is None:
        return secrets.randbelow(SEED_LIMIT) if stored is None else stored
    if isinstance(random_state, np.random.Generator | np.random.RandomState):
        return int.from_bytes(random_state.bytes(4), "little") >> 1
    return check_count("random_state", random_state, 0, 2**128)


def legacy_stream(seed: int) -> np.random.RandomState:
    """Return ``RandomState(seed)``, valid until this thread asks for another.

    Seeding an existing generator takes a small fraction of the time of building one.
    """
    if not hasattr(_per_thread, "stream"):
        _per_thread.stream = np.random.RandomState()
    stream: np.random.RandomState = _per_thread.stream
    stream.seed(seed)
    return stream


def refit_seeds(seed: int, index: int, count: int) -> list[int]:
    """Seeds for the ``random_state`` parameters that a refit's estimator leaves open."""
    if count == 0:
        return []
    words = np.random.SeedSequence(seed, spawn_key=(index + 1,)).generate_state(count)
    return [int(word) >> 1 for word in words]


def pair_stream(seed: int, size: int, pair: int) -> np.random.Generator:
    """What deals one pair of halves. Its key is longer than a refit's, so the two never meet."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(size, pair)))


def member_seeds(seed: int, count: int) -> Array:
    """The seeds that a scikit-learn ensemble hands to its first members."""
    return legacy_stream(seed).randint(SEED_LIMIT, size=count)


#: A kernel is judged on this many resamples, however few are wanted, so that the number of refits
#: never decides the engine. They give a point's spread to within about a fifth.
N_TRIALS = 16
#: Above this many rows, histogram boosting's ``early_stopping="auto"`` is on.
MOST_ROWS_UNSTOPPED = 10_000


class InnerCV(NamedTuple):
    """What a model's own cross-validation is to keep on one side of each split."""

    clusters: Array | None  # per training row
    has_copies: bool  # or clusters; if not, only a splitter that needs groups is given any
    siblings: Sequence[Array] = ()  # for an inner fold: the training rows of each fold of its split

    def units(self, rows: Array) -> Array:
        return rows if self.clusters is None else self.clusters[rows]


class Draw(NamedTuple):
    """One fit's share of the training data."""

    refit: int  # or ORIGINAL
    rows: Array  # in drawn order, with repeats
    counts: Array  # per training row
    key: Hashable  # equal for draws of the same rows and columns, within a run
    seed: Any = None  # the model's own random_state for this fit
    columns: Array | None = None
    given: Array | None = None  # if set, the fit gets these rows with counts as weights
    seeds: Mapping[tuple[Any, ...], int] = {}  # those that the estimator leaves open, by path
    inner_cv: InnerCV | None = None  # if None, a model splits these rows as it would any others
    stands_for: float = 1.0  # how many rows each counts as, for a setting that goes by their number

    def for_part(self, part: Any, *path: Any) -> "Draw":
        """This draw as it reaches the part of the estimator that lies at ``path``."""
        seeds = {p[len(path) :]: s for p, s in self.seeds.items() if p[: len(path)] == path}
        own = getattr(part, "random_state", None)
        return self._replace(seed=seeds.get(("random_state",), own), seeds=seeds)


class Stacked(list[Any]):
    """Draws or fits whose counts or predictions are, in order, the rows of ``array``.

    Stacking them again would give up the GIL, and queue for it, once per refit.
    """

    def __init__(self, items: Iterable[Any], array: Array) -> None:
        super().__init__(items)
        self.array = array


def stacked(items: Sequence[Any], field: str) -> Array:
    """The ``counts`` of draws, or the ``predictions`` of fits, as one array to be read only."""
    if isinstance(items, Stacked):
        return items.array
    return np.array([getattr(item, field) for item in items])


class Resampler(ABC):
    """Gives the draw of any refit of any cell."""

    trials: Sequence[int]  # the refits on which a kernel is judged; the first is the pilot's

    @abstractmethod
    def draws(self, cell: Cell, refits: Sequence[int]) -> list[Draw]: ...

    def notes(self, refit: int) -> dict[str, int]:
        """Small counts about a refit's resample, which are kept even if its fit fails."""
        return {}


class RowResampler(Resampler):
    """Resamples that every cell shares, beside an original that has every row once."""

    def __init__(self, n_rows: int, n_refits: int, codes: Array | None) -> None:
        """``codes`` are the rows' classes, wherever a resample might lack one."""
        self.n_rows, self.codes = n_rows, codes
        self.trials = [ORIGINAL, *range(min(N_TRIALS, n_refits))]

    @abstractmethod
    def rows(self, refit: int) -> Array:
        """Return the rows of one resample, in drawn order and with repeats."""

    def _counted(self, refits: Sequence[int]) -> tuple[Iterable[Array], Array]:
        """Return the rows of each resample, and how often it holds each training row."""
        drawn = [np.arange(self.n_rows) if i == ORIGINAL else self.rows(i) for i in refits]
        return drawn, np.array([np.bincount(rows, minlength=self.n_rows) for rows in drawn])

    def draws(self, cell: Cell, refits: Sequence[int]) -> list[Draw]:
        drawn, counts = self._counted(refits)
        return Stacked(map(Draw, refits, drawn, counts, refits), counts)

    def notes(self, refit: int) -> dict[str, int]:
        if self.codes is None:
            return {}
        seen = np.bincount(self.codes[self.rows(refit)].ravel(), minlength=self.codes.max() + 1)
        return {} if seen.all() else {"lacks_class": 1}


class GivenResamples(RowResampler):
    """The caller's own row positions, one sequence per refit."""

    def __init__(self, resamples: Iterable[Any], n_rows: int, codes: Array | None) -> None:
        self.resamples = [np.asarray(rows) for rows in resamples]
        check_count("The number of resamples", len(self.resamples), 2)
        for index, rows in enumerate(self.resamples):
            if rows.ndim != 1 or rows.size == 0 or rows.dtype.kind not in "iu":
                raise InputError(
                    f"resamples[{index}] must be a non-empty sequence of integer row positions; "
                    f"got {rows.dtype} values of shape {rows.shape}."
                )
            if rows.min() < 0 or rows.max() >= n_rows:
                raise InputError(
                    f"resamples[{index}] runs from {rows.min()} to {rows.max()}, but row positions "
                    f"run from 0 to {n_rows - 1}. Subtract 1 from positions that come from R."
                )
        super().__init__(n_rows, n_refits=len(self.resamples), codes=codes)

    @property
    def has_copies(self) -> bool:
        return any(len(np.unique(rows)) < len(rows) for rows in self.resamples)

    def rows(self, refit: int) -> Array:
        return self.resamples[refit].astype(np.int64, copy=False)
