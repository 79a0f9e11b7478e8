"""From a seed and a position to rows. Nothing here depends on the order of execution."""

import secrets
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_stability.errors import InputError, check_count
from dask_stability.plan import Array

SEED_LIMIT = 2**31 - 1
#: A kernel is judged on this many resamples, however few are wanted, so that the number of refits
#: never decides the engine. They give a point's spread to within about a fifth.
TRIAL_DRAWS = 16
_FEW_SEEDS = 500  # NumPy checks these in milliseconds, which is not worth importing Numba for
_MOST_SEEDS = 1024  # at once, so that their first rows take 2 MB
_FIRST_ROWS = 256  # of a draw: unless a class is very rare, they show that it holds two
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


class Resampler(ABC):
    """The resamples of an audit."""

    n_rows: int
    rejections: Array  # one-class draws discarded just before each refit's
    rejects_one_class: bool

    @abstractmethod
    def rows(self, index: int) -> Array:
        """Return the rows of one resample, in drawn order and with repeats."""

    def counted(self, indices: Sequence[int]) -> tuple[Iterable[Array], Array]:
        """Return the rows of each resample, and how often it holds each training row."""
        drawn = [self.rows(index) for index in indices]
        return drawn, np.array([np.bincount(rows, minlength=self.n_rows) for rows in drawn])


class Bootstrap(Resampler):
    """Rows, or whole clusters, drawn with replacement; the streams are stable-cart's."""

    def __init__(
        self, n_rows: int, count: int, seed: int, clusters: Array | None, classes: Array | None
    ) -> None:
        self.n_rows = n_rows
        self.members: Array | None = None
        if clusters is not None:
            self.members = np.argsort(clusters, kind="stable")
            self.sizes = np.bincount(clusters)
            self.starts = np.cumsum(self.sizes) - self.sizes
        stream = np.random.default_rng(seed)
        self.rejects_one_class = classes is not None
        if classes is None:
            self.seeds = stream.integers(SEED_LIMIT, size=max(count, TRIAL_DRAWS))
            self.rejections = np.zeros(len(self.seeds), np.int64)
        else:
            self._draw_mixed(stream, count, classes)

    def rows(self, index: int) -> Array:
        return self._draw(int(self.seeds[index]))

    def counted(self, indices: Sequence[int]) -> tuple[Iterable[Array], Array]:
        if self.members is not None:
            return super().counted(indices)
        from dask_stability import twister  # on demand: Numba is slow to import

        rows = twister.integers(self.seeds[list(indices)], limit=self.n_rows, size=self.n_rows)
        return rows, twister.counts(rows, self.n_rows)

    def _draw(self, seed: int, first: int = SEED_LIMIT) -> Array:
        if self.members is None:
            return legacy_stream(seed).randint(0, self.n_rows, min(first, self.n_rows))
        n_clusters = len(self.sizes)
        drawn = np.random.default_rng(seed).integers(0, n_clusters, min(first, n_clusters))
        sizes = self.sizes[drawn]
        shifts = np.repeat(self.starts[drawn] - (np.cumsum(sizes) - sizes), sizes)
        return self.members[shifts + np.arange(len(shifts))]

    def _are_mixed(self, seeds: Array, classes: Array) -> Array:
        def holds_two(rows: Array) -> Array:
            return np.asarray(np.ptp(classes[rows], axis=-1) > 0)

        # A draw's first rows nearly always settle it, so the driver seldom makes a whole one.
        if self.members is None and len(seeds) > _FEW_SEEDS:
            from dask_stability import twister

            size = min(_FIRST_ROWS, self.n_rows)
            are_mixed = holds_two(twister.integers(seeds, limit=self.n_rows, size=size))
        else:
            are_mixed = np.array([holds_two(self._draw(int(s), _FIRST_ROWS)) for s in seeds])
        for i in np.flatnonzero(~are_mixed):
            are_mixed[i] = holds_two(self._draw(int(seeds[i])))
        return are_mixed

    def _draw_mixed(self, stream: np.random.Generator, count: int, classes: Array) -> None:
        limit, accepted = count + max(100, 10 * count), 0
        seeds = stream.integers(SEED_LIMIT, size=limit)
        are_mixed, n_tried, wanted = np.zeros(limit, bool), 0, max(count, TRIAL_DRAWS)
        while accepted < wanted and n_tried < limit:
            tried = slice(n_tried, min(n_tried + wanted - accepted, n_tried + _MOST_SEEDS, limit))
            are_mixed[tried] = self._are_mixed(seeds[tried], classes)
            accepted, n_tried = accepted + int(are_mixed[tried].sum()), tried.stop
        if accepted >= count:
            self.seeds = seeds[are_mixed]
            self.rejections = np.diff(np.flatnonzero(are_mixed), prepend=-1) - 1
            return
        raise InputError(
            f"Only {accepted} of {limit} resamples held two classes, and {count} are needed. "
            "y_train needs more rows, or more groups, of its rarer class."
        )


class GivenResamples(Resampler):
    """The caller's own row positions, one sequence per refit."""

    rejects_one_class = False

    def __init__(self, resamples: Iterable[Any], n_rows: int) -> None:
        self.n_rows = n_rows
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
        self.rejections = np.zeros(len(self.resamples), np.int64)

    def rows(self, index: int) -> Array:
        return self.resamples[index].astype(np.int64, copy=False)


@dataclass(frozen=True)
class Bag:
    """How a scikit-learn ensemble draws one member's columns and rows from that member's seed."""

    n_rows: int
    n_drawn_rows: int
    replace_rows: bool
    n_columns: int
    n_drawn_columns: int
    replace_columns: bool

    def draw(self, seed: int) -> tuple[Array, Array]:
        """Return the member's columns and rows, in drawn order."""
        stream = legacy_stream(seed)
        columns = _sample(stream, self.n_columns, self.n_drawn_columns, self.replace_columns)
        return columns, _sample(stream, self.n_rows, self.n_drawn_rows, self.replace_rows)


def _sample(stream: np.random.RandomState, size: int, count: int, replace: bool) -> Array:
    from sklearn.utils.random import sample_without_replacement

    if replace:
        return stream.randint(0, size, count)
    if count == size:
        return np.arange(size)
    return np.asarray(sample_without_replacement(size, count, random_state=stream), np.int64)


def member_seeds(seed: int, count: int) -> Array:
    """The seeds that a scikit-learn ensemble hands to its first members."""
    return legacy_stream(seed).randint(SEED_LIMIT, size=count)
