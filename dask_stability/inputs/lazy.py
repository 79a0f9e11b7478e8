"""Dask collections among the inputs."""

from typing import Any

import dask
from dask.utils import key_split

from dask_stability.errors import InputError


def computed_together(*inputs: Any) -> list[Any]:
    """Return the inputs with every lazy one computed, so that their rows still line up.

    After a merge or a shuffle, two computations of one Dask DataFrame may order its rows
    differently. So they share one, and use the shuffle whose order is fixed.
    """
    lazy = {id(value): value for value in inputs if dask.is_dask_collection(value)}
    if not lazy:
        return list(inputs)
    with dask.config.set({"dataframe.shuffle.method": "tasks"}):
        _refuse_separate_shuffles(list(lazy.values()))
        found = dict(zip(lazy, dask.compute(*lazy.values()), strict=True))
    return [found.get(id(value), value) for value in inputs]


def _refuse_separate_shuffles(collections: list[Any]) -> None:
    """An array made from a DataFrame has its shuffles built in already, each with its own order."""
    shuffles = {
        frozenset(key for key in value.__dask_graph__() if _is_unordered_shuffle(key))
        for value in collections
    }
    if len(shuffles - {frozenset()}) > 1:
        raise InputError(
            "These Dask arrays come from separate shuffles of a DataFrame, so their rows need not "
            "line up. Pass the DataFrame's own columns, or compute it first."
        )


def _is_unordered_shuffle(key: Any) -> bool:
    name = key_split(key).lower()
    return "diskshuffle" in name or "p2p" in name or "barrier" in name
