"""``OneHotEncoder`` and ``OrdinalEncoder``. A category that a draw lacks is unknown to it."""

from abc import abstractmethod
from functools import cached_property, lru_cache
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dask_stability.kernels.base import unknown_value
from dask_stability.kernels.features import Column, Features
from dask_stability.kernels.preparation.steps import Step
from dask_stability.study.plan import Array
from dask_stability.study.sample import Memo

_UNKNOWN = -1
_N_RECENT = 4  # encodings kept of each column; draws differ only in a rare category or two


class _Indicator(Column):
    """One where a row has any of some levels. A sparse table never needs its ``values``."""

    categories, has_missing = None, False

    def __init__(self, codes: Array, levels: Any) -> None:
        self._codes, self._levels, self.shared = codes, levels, Memo()

    def __len__(self) -> int:
        return len(self._codes)

    @cached_property
    def values(self) -> Array:  # type: ignore[override]
        return np.isin(self._codes, self._levels).astype(np.float64)

    @cached_property
    def entries(self) -> tuple[Array, Array]:
        rows = np.flatnonzero(np.isin(self._codes, self._levels)).astype(np.int32)
        return rows, np.ones(len(rows))


class _Grouping(NamedTuple):
    groups: Array  # the number of each level, and last of NaN; or _UNKNOWN
    n_frequent: int  # infrequent categories share the next number
    has_infrequent: bool
    frequent: list[Any]  # each one's value, or its place among those that the user listed


class _Encoding(NamedTuple):
    columns: list[Column]
    is_unknown: Array  # for each level, and last NaN
    has_entry: Array  # in a sparse table
    categories: list[Any]  # what tells each column from the others that this one may ever give


class _Encoder(Step):
    objects_to_unknown: bool  # with an error or a warning
    is_sparse = False

    def __init__(self, transformer: Any) -> None:
        super().__init__(transformer)
        self._recent = Memo()

    @abstractmethod
    def _encode(self, position: int, column: Column, totals: Array) -> _Encoding: ...

    def fit(self, features: Features, counts: Array) -> Features:
        self.require_dense(features)
        columns, names, n_entries = [], [], 0
        for position, column in enumerate(features.columns):
            totals = column.totals(counts)
            encoding = self._recalled(position, column, totals)
            if self.objects_to_unknown:
                (values, codes), is_unknown = column.levels, encoding.is_unknown
                lacks_some = is_unknown[: len(values) + column.has_missing].any()
                if lacks_some and (is_unknown[codes[features.points]].any() or totals @ is_unknown):
                    raise self.refusal("warns of, or refuses, a category that a resample lacks")
            columns += encoding.columns
            if features.names:
                names += [(features.names[position], each) for each in encoding.categories]
            n_entries += int(totals @ encoding.has_entry) if self.is_sparse else 0
        return features.changed_to(
            columns, n_entries=n_entries if self.is_sparse else None, names=tuple(names)
        )

    def _recalled(self, position: int, column: Column, totals: Array) -> _Encoding:
        """The encoding, from a cache if it depends only on which categories the draw has."""
        encoder = self.transformer
        is_capped = encoder.max_categories is not None and encoder.max_categories <= len(totals)
        if is_capped or encoder.min_frequency or not isinstance(encoder.categories, str):
            return self._encode(position, column, totals)

        def encode(column: Column, is_present: bytes) -> _Encoding:
            return self._encode(position, column, np.frombuffer(is_present, bool).astype(float))

        recent = self._recent(position, lambda: lru_cache(_N_RECENT)(encode))
        return recent(column, (totals > 0).tobytes())

    def _grouping(self, position: int, column: Column, totals: Array, n_drawn: float) -> _Grouping:
        """Number the categories among the levels that ``totals`` counts."""
        encoder = self.transformer
        if isinstance(encoder.categories, str):
            levels = np.flatnonzero(totals)  # of each category, in the encoder's order
        else:
            key, listed = (self, "listed", position), encoder.categories[position]
            levels = column.shared(key, lambda: self._levels_of(listed, column))
        has_rows = levels != _UNKNOWN  # a listed category may have none
        sizes = np.where(has_rows, totals[levels], 0)
        least, most = encoder.min_frequency or 0, encoder.max_categories
        is_rare = sizes < (least if isinstance(least, Integral) else least * n_drawn)
        if most is not None and np.sum(~is_rare) >= most:
            is_rare[np.argsort(sizes, kind="stable")[: len(sizes) - most + 1]] = True
        n_frequent = len(levels) - int(np.count_nonzero(is_rare))
        groups = np.full(len(column.levels.values) + 1, _UNKNOWN)
        groups[levels[has_rows]] = np.where(is_rare, n_frequent, np.cumsum(~is_rare) - 1)[has_rows]
        frequent = np.flatnonzero(~is_rare)
        if isinstance(encoder.categories, str):  # no column holds inf, so it marks NaN
            frequent = np.append(column.levels.values, np.inf)[levels[frequent]]
        return _Grouping(groups, n_frequent, n_frequent < len(levels), frequent.tolist())

    def _levels_of(self, listed: Any, column: Column) -> Array:
        values = column.levels.values
        if column.categories is not None:
            values = column.categories[values.astype(np.int64)]
        listed = pd.Index(list(listed))
        levels = pd.Index(values).get_indexer(listed)
        if listed.hasnans or column.has_missing:
            raise self.refusal("lists the categories of a column that may have missing values")
        return np.asarray(levels)


class OneHot(_Encoder):
    known = (
        *("categories", "drop", "sparse_output", "handle_unknown"),
        *("min_frequency", "max_categories", "feature_name_combiner"),
    )

    def __init__(self, transformer: Any) -> None:
        super().__init__(transformer)
        if not isinstance(transformer.drop, str | None):
            raise unknown_value(transformer, "drop")
        self.objects_to_unknown = (
            transformer.handle_unknown in ("error", "warn") or transformer.drop is not None
        )
        self.is_sparse = transformer.sparse_output

    def _encode(self, position: int, column: Column, totals: Array) -> _Encoding:
        encoder = self.transformer
        grouping = self._grouping(position, column, totals, totals.sum())
        groups, is_unknown = grouping.groups, grouping.groups == _UNKNOWN
        # A level's own indicator is made once, whichever draws have that level.
        codes = column.levels.codes
        singles = column.shared(
            "indicators", lambda: [_Indicator(codes, level) for level in range(len(groups) + 1)]
        )
        is_frequent = ~is_unknown & (groups < grouping.n_frequent)
        level_of = np.full(grouping.n_frequent, len(groups))  # a level that no row has
        level_of[groups[is_frequent]] = np.flatnonzero(is_frequent)
        columns: list[Column] = [singles[level] for level in level_of.tolist()]
        if grouping.has_infrequent:
            if encoder.handle_unknown == "infrequent_if_exist":
                groups[is_unknown] = grouping.n_frequent
            columns.append(_Indicator(codes, np.flatnonzero(groups == grouping.n_frequent)))
        n_dropped = int(
            encoder.drop == "first" or (encoder.drop == "if_binary" and len(columns) == 2)
        )
        categories = [*grouping.frequent, "infrequent"]
        return _Encoding(
            columns=columns[n_dropped:],
            is_unknown=is_unknown,
            has_entry=groups >= n_dropped,
            categories=categories[n_dropped : len(columns)],
        )


class Ordinal(_Encoder):
    known = (
        *("categories", "handle_unknown", "unknown_value", "encoded_missing_value"),
        *("min_frequency", "max_categories"),
    )

    def __init__(self, transformer: Any) -> None:
        super().__init__(transformer)
        self.objects_to_unknown = transformer.handle_unknown == "error"

    def _encode(self, position: int, column: Column, totals: Array) -> _Encoding:
        encoder = self.transformer
        # A missing value is no category here, and so is never infrequent.
        grouping = self._grouping(position, column, totals[:-1], totals.sum())
        groups, n_frequent = grouping.groups, grouping.n_frequent
        numbers, is_unknown, special = groups.astype(np.float64), groups == _UNKNOWN, []
        if totals[-1]:
            numbers[-1], is_unknown[-1] = encoder.encoded_missing_value, False
            special.append(encoder.encoded_missing_value)
        if not self.objects_to_unknown:
            numbers[is_unknown] = encoder.unknown_value
            special.append(encoder.unknown_value)
        if any(0 <= value < n_frequent for value in special):
            raise self.refusal("would use one number for two things")
        return _Encoding(
            columns=[Column(numbers[column.levels.codes])],
            is_unknown=is_unknown,
            has_entry=~is_unknown,
            categories=[None],
        )
