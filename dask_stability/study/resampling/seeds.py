"""Seeds: the run's, each refit's, each pair's and each member's."""

import secrets
import threading
from typing import Any

import numpy as np

from dask_stability.errors import check_count
from dask_stability.study.plan import Array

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
