"""What a fit has learnt: coefficients, importances, tuned parameters and splits.

Kernels and fitted estimators both give an `Attributes`, so the two are recorded and compared alike.
"""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from hashlib import blake2b
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from dask_stability.study.plan import Array

#: The words that ``record`` takes. Each is also a field of `Attributes`.
KINDS = COEFFICIENTS, IMPORTANCES, BEST_PARAMS, SPLITS = (
    "coefficients",
    "importances",
    "best_params",
    "splits",
)

#: The names of a table's columns, in order.
Names = tuple[str, ...]


class Tree(NamedTuple):
    """A decision tree's nodes, the root first, and the leaf that each point falls in."""

    column: Array  # negative at a leaf
    threshold: Array
    left: Array
    right: Array
    leaves: Array


class Attributes(NamedTuple):
    """What a fit has learnt. Whatever was not asked for, or cannot be given, is None."""

    names: Names | None = None  # of the columns that the final model was given
    coefficients: Array | None = None  # a row for each class or output, or only one
    classes: Array | None = None  # that the fit knows
    importances: Array | None = None
    best_params: Mapping[str, Any] | None = None
    splits: Tree | None = None

    def has(self, kinds: Iterable[str]) -> bool:
        return all(getattr(self, kind) is not None for kind in kinds)


#: The root is at depth 0. This is as far as stable-cart reads a tree, and as far as people do.
DEEPEST = 3
#: Each node down to there, by the turns that lead to it, a level at a time.
NODES = tuple(
    "".join(turns) or "root"
    for depth in range(DEEPEST + 1)
    for turns in product("LR", repeat=depth)
)
_ODD = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio, whose multiples spread evenly
_SPARE_BITS = np.uint64(11)  # a float holds the other 53, so xarray's ``where`` loses nothing


def top_splits(tree: Tree, names: Names) -> tuple[dict[str, str], Array]:
    """The column that each of ``NODES`` tests, and their thresholds; NaN where there is none."""
    columns, thresholds = {}, np.full(len(NODES), np.nan)
    waiting = [(0, 0)]  # a place in NODES, and the tree's node
    for place, node in waiting:
        if place < len(NODES) and tree.column[node] >= 0:
            columns[NODES[place]] = names[tree.column[node]]
            thresholds[place] = tree.threshold[node]
            waiting += [(2 * place + 1, tree.left[node]), (2 * place + 2, tree.right[node])]
    return columns, thresholds


def path_codes(tree: Tree, names: Names) -> Array:
    """For each point, a hash of the names that it is tested on, in order, down to its leaf."""
    of_column, codes = _hashes(names), np.zeros(len(tree.column), np.uint64)
    level = np.zeros(1, np.int64)
    while len(forks := level[tree.column[level] >= 0]):
        mixed = (codes[forks] + of_column[tree.column[forks]]) * _ODD
        left, right = tree.left[forks], tree.right[forks]
        codes[left] = codes[right] = mixed ^ (mixed >> np.uint64(32))
        level = np.concatenate([left, right])
    return (codes >> _SPARE_BITS).astype(np.int64)[tree.leaves]


@lru_cache(maxsize=16)  # refits differ only in a rare category or two
def _hashes(names: Names) -> Array:
    digests = (blake2b(name.encode(), digest_size=8).digest() for name in names)
    return np.frombuffer(b"".join(digests), "<u8")
