"""Dask collections, and Polars' queries, among the inputs."""

import re
import sys
from typing import Any

import dask
from dask.utils import key_split

from dask_stability.errors import InputError

#: The names of the tasks that move a DataFrame's rows about. Only Dask's "tasks" method puts
#: them in the same order each time.
_SHUFFLE = re.compile(r"(?P<unordered>diskshuffle|p2p|barrier)|(task|simple)shuffle")


def computed_together(*inputs: Any) -> list[Any]:
    """Compute the lazy ones among inputs that have the same rows, so that those still line up."""
    polars = sys.modules.get("polars")
    if polars and any(isinstance(value, polars.LazyFrame) for value in inputs):
        raise InputError(
            "A Polars LazyFrame may give its rows in another order each time, so they need not "
            "line up with the other inputs'. Call .collect() once, and pass columns of the result."
        )
    lazy = {id(value): value for value in inputs if dask.is_dask_collection(value)}
    if not lazy:
        return list(inputs)
    with dask.config.set({"dataframe.shuffle.method": "tasks"}):
        if len({_shuffles(value) for value in inputs if value is not None}) > 1:
            raise InputError(
                "The rows of these inputs need not line up: they do not all come from one shuffle "
                "or merge of a Dask DataFrame. Pass columns of the same DataFrame, or compute it "
                "first."
            )
        found = dict(zip(lazy, dask.compute(*lazy.values()), strict=True))
    return [found.get(id(value), value) for value in inputs]


def _shuffles(value: Any) -> frozenset[Any]:
    """Whether rows are shuffled, and by which tasks if their order is left to chance.

    An array made from a DataFrame has its shuffles built in already.
    """
    keys = value.__dask_graph__() if dask.is_dask_collection(value) else ()
    matches = ((key, _SHUFFLE.search(key_split(key))) for key in keys)
    return frozenset(key if match["unordered"] else "ordered" for key, match in matches if match)
