"""``SimpleImputer``, from the counts of each column's levels."""

from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from numbers import Real
from typing import Any

import numpy as np

from dask_stability.kernels.base import unknown_value
from dask_stability.kernels.features import FLOAT, OBJECT, Column, Features, Levels, WholeColumn
from dask_stability.kernels.preparation.base import Step, median
from dask_stability.study.plan import Array


class Imputer(Step):
    known = "strategy", "fill_value", "copy", "add_indicator", "keep_empty_features"

    def __init__(self, transformer: Any) -> None:
        super().__init__(transformer)
        if not isinstance(transformer.strategy, str):
            raise unknown_value(transformer, "strategy")
        self.averages = transformer.strategy in ("mean", "median")

    def fit(self, features: Features, counts: Array) -> Features:
        self.require_dense(features)
        if self.averages or features.dtype != OBJECT:
            self.require_numbers(features)
        filled, indicators, indicated = [], [], []
        for position, column in enumerate(features.columns):
            if not column.has_gaps:
                filled.append(column)
                continue
            totals = column.totals(counts)
            filled.append(self._filled(column, totals, is_among_text=features.dtype == OBJECT))
            if self.transformer.add_indicator and totals[-1]:
                indicators.append(column.shared("gaps", partial(_indicator_of_gaps, column)))
                indicated.append(position)
        dtype = FLOAT if self.averages else features.dtype
        names = features.names
        if names:
            names += tuple((names[j], self) for j in indicated)
        return features.changed_to(filled + indicators, dtype=dtype, names=names)

    def _filled(self, column: Column, totals: Array, *, is_among_text: bool) -> Column:
        imputer, is_empty = self.transformer, not totals[:-1].any()
        if is_empty and not imputer.keep_empty_features:
            raise self.refusal("drops a column that has no values")
        if imputer.strategy == "constant":
            return self._with_constant(column, is_among_text=is_among_text)
        if is_empty and column.categories is not None:
            raise self.refusal("is given a text column that has no values")
        fill, levels = _filler(column), column.levels.values
        if is_empty:
            return fill(0.0)
        if imputer.strategy == "median":
            return fill(median(column, totals))
        if imputer.strategy == "mean":
            return fill(totals[:-1] @ levels / totals[:-1].sum())
        # Draws nearly always agree on the commonest value, and then share the filled column.
        recent = column.shared("filled", lambda: lru_cache(maxsize=2)(fill))
        return recent(levels[totals[:-1].argmax()])

    def _with_constant(self, column: Column, *, is_among_text: bool) -> Column:
        value: Any = self.transformer.fill_value
        if value is None:
            value = "missing_value" if is_among_text else 0
        if column.categories is None and isinstance(value, Real) and np.isfinite(float(value)):
            return column.shared(self, lambda: _filler(column)(float(value)))
        if column.categories is None or not all(
            isinstance(text, str) for text in (value, *column.categories[:1])
        ):
            raise self.refusal("fills a column with a value of another kind")
        return column.shared(self, lambda: _with_text(column, value))


class _Filled(WholeColumn):
    """Its levels follow from those of the column with gaps, so it needs no sorting."""

    def __init__(
        self, values: Array, levels: Levels, categories: Array | None, fill: float
    ) -> None:
        super().__init__(np.where(np.isnan(values), fill, values), categories)
        self._with_gaps, self._fill = levels, fill

    @cached_property
    def levels(self) -> Levels:
        values, codes = self._with_gaps
        at = int(values.searchsorted(self._fill))
        new_codes = np.arange(len(values) + 1)
        if at == len(values) or values[at] != self._fill:
            values = np.concatenate([values[:at], [self._fill], values[at:]])
            new_codes[at:] += 1
        new_codes[-1] = at
        return Levels(values, new_codes.take(codes))


def _filler(column: Column) -> Callable[[float], Column]:
    """It does not refer to the column, so the column may keep it."""
    return partial(_Filled, column.values, column.levels, column.categories)


def _with_text(column: Column, text: str) -> Column:
    assert column.categories is not None
    categories, places = np.unique(np.append(column.categories, text), return_inverse=True)
    codes = np.nan_to_num(column.values, nan=-1).astype(np.int64)
    return Column(places[codes].astype(np.float64), categories)


def _indicator_of_gaps(column: Column) -> Column:
    return Column(np.isnan(column.values).astype(np.float64))
