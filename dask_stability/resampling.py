"""From a seed and a position to rows. Nothing here depends on the order of execution."""

import secrets
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from dask_stability.errors import InputError, check_count
from dask_stability.plan import Array

SEED_LIMIT = 2**31 - 1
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


class Resampler(Protocol):
    """The resamples of an audit."""

    rejections: Array  # one-class draws discarded just before each refit's
    rejects_one_class: bool

    def rows(self, index: int) -> Array:
        """Return the rows of one resample, in drawn order and with repeats."""


class Bootstrap:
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
        self.rejections = np.zeros(count, np.int64)
        self.rejects_one_class = classes is not None
        if classes is None:
            self.seeds = stream.integers(SEED_LIMIT, size=count)
        else:
            self._draw_mixed(stream, count, classes)

    def rows(self, index: int) -> Array:
        return self._draw(int(self.seeds[index]))

    def _draw(self, seed: int, first: int = SEED_LIMIT) -> Array:
        if self.members is None:
            return legacy_stream(seed).randint(0, self.n_rows, min(first, self.n_rows))
        n_clusters = len(self.sizes)
        drawn = np.random.default_rng(seed).integers(0, n_clusters, min(first, n_clusters))
        sizes = self.sizes[drawn]
        shifts = np.repeat(self.starts[drawn] - (np.cumsum(sizes) - sizes), sizes)
        return self.members[shifts + np.arange(len(shifts))]

    def _is_mixed(self, seed: int, classes: Array) -> bool:
        # A draw's first rows nearly always settle it, so the driver seldom makes a whole one.
        for first in (256, SEED_LIMIT):
            drawn = classes[self._draw(seed, first)]
            if (drawn != drawn[0]).any():
                return True
        return False

    def _draw_mixed(self, stream: np.random.Generator, count: int, classes: Array) -> None:
        self.seeds = np.empty(count, np.int64)
        limit, accepted = count + max(100, 10 * count), 0
        for _ in range(limit):
            seed = int(stream.integers(SEED_LIMIT))
            if not self._is_mixed(seed, classes):
                self.rejections[accepted] += 1
                continue
            self.seeds[accepted] = seed
            accepted += 1
            if accepted == count:
                return
        raise InputError(
            f"Only {accepted} of {limit} resamples held two classes, and {count} are needed. "
            "y_train needs more rows, or more groups, of its rarer class."
        )


class GivenResamples:
    """The caller's own row positions, one sequence per refit."""

    rejects_one_class = False

    def __init__(self, resamples: Iterable[Any], n_rows: int) -> None:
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
