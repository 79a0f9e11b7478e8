"""Which columns a model takes as categories, and which it may cut at each node."""

from collections.abc import Sequence
from math import ceil
from typing import Any

import numpy as np
import pandas as pd

from dask_stability.errors import Unsupported
from dask_stability.kernels.base import unknown_value
from dask_stability.kernels.features import Column, Features
from dask_stability.kernels.histogram.release import IS_BEFORE_1_10
from dask_stability.kernels.histogram.training import own_seeds
from dask_stability.kernels.users_features import UsersFeatures
from dask_stability.study.plan import Array
from dask_stability.study.resampling.base import Draw

_MOST_CHOICES = 2**24  # searches times columns: their random numbers take up to 256 MB
_MOST_BY_FLOYD = 10_000  # columns, beyond which NumPy may choose in another way


def by_kind(model: Any, features: Features) -> tuple[list[Column], list[Column]]:
    """The categorical columns, and the others."""
    pairs = list(zip(features.columns, _are_categorical(model, features), strict=True))
    numbers = [column for column, is_categorical in pairs if not is_categorical]
    # A step may hand text on in an array, or a DataFrame, and the model reads them differently.
    may_not_be_text = numbers if isinstance(features, UsersFeatures) else features.columns
    if any(column.categories is not None for column in may_not_be_text):
        raise Unsupported(f"{type(model).__name__} is given text or categories")
    return [column for column, is_categorical in pairs if is_categorical], numbers


def _are_categorical(model: Any, features: Features) -> Sequence[bool]:
    chosen, n_columns = model.categorical_features, features.n_columns
    if isinstance(chosen, str):  # "from_dtype"
        return [column.is_pandas_category for column in features.columns]
    chosen = np.asarray([] if chosen is None else chosen)
    if chosen.dtype == bool and len(chosen) == n_columns:
        return chosen.tolist()
    labels: Any = range(n_columns)
    if chosen.dtype.kind in "UO" and isinstance(features, UsersFeatures):
        labels = features.X.columns if isinstance(features.X, pd.DataFrame) else []
    if chosen.dtype == bool or not set(chosen.tolist()) <= set(labels):
        raise unknown_value(model, "categorical_features")
    return np.isin(labels, chosen).tolist()


def searched(model: Any, draw: Draw, *, n_searches: int, n_columns: int) -> Array:
    """The columns that ``max_features`` leaves to each search in turn; empty if it leaves all."""
    n_chosen = ceil(model.max_features * n_columns)
    if n_chosen == n_columns:
        return np.empty((0, 0), bool)
    if n_searches * n_columns > _MOST_CHOICES or n_columns > _MOST_BY_FLOYD:
        raise Unsupported(f"{type(model).__name__} chooses among too many columns, too often")
    random = np.random.default_rng(own_seeds(draw)[1])
    is_chosen = np.zeros((n_searches, n_columns), bool)
    if IS_BEFORE_1_10:
        is_chosen[:, :n_chosen] = True
        return random.permuted(is_chosen, axis=1, out=is_chosen)
    # ``Generator.choice`` for all searches at once. It is Floyd's algorithm, and then a shuffle,
    # which matters here only for the random numbers that it uses up.
    highest = np.arange(n_columns - n_chosen, n_columns)
    limits = np.append(highest + 1, np.arange(n_chosen, 1, -1))
    picks, each = random.integers(limits, size=(n_searches, len(limits))), np.arange(n_searches)
    for pick, otherwise in zip(picks.T, highest, strict=False):
        is_chosen[each, np.where(is_chosen[each, pick], otherwise, pick)] = True
    return is_chosen
