"""The steps that impute, scale and expand columns, each fitted from a draw's counts.

`is_constant` is ``StandardScaler``'s one rule, here and in the kernels that take a scaler. The
variance that it judges may come from a whole table, a solver's gathered rows, or just two moments.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from itertools import combinations, combinations_with_replacement
from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np
from scipy.interpolate import BSpline

from dask_stability.errors import Unsupported
from dask_stability.kernels.base import require_defaults, unknown_value
from dask_stability.kernels.features import FLOAT, OBJECT, Column, CompleteColumn, Features, Levels
from dask_stability.study.plan import Array

_EPSILON = float(np.finfo(np.float64).eps)
#: Of the mean square. A smaller variance, found by taking away the squared mean, keeps fewer than
#: about five digits.
_LEAST_VARIANCE = 1e-10


def is_constant(variances: Any, means: Any, n_rows: Any) -> Any:
    """Whether ``StandardScaler`` leaves a column undivided. It takes numbers or arrays."""
    return variances <= (n_rows * _EPSILON * means) ** 2


def is_variance_lost(means: Array, squares: Array) -> Array:
    """Whether a draw lies so far from a column's zero that its two moments hide its variance.

    Kernels shift each column by a typical value, so this is a draw of only untypical rows.
    """
    return squares - means**2 < _LEAST_VARIANCE * squares


def scaler_variances(means: Array, squares: Array, *, shift: Array, n_rows: Array) -> Array:
    """What ``StandardScaler`` divides by, squared, from shifted columns' two moments.

    For a column that `is_variance_lost` it is 1, which may be wrong.
    """
    variances = squares - means**2
    is_left_alone = is_constant(variances, means + shift, n_rows) | is_variance_lost(means, squares)
    return np.where(is_left_alone, 1.0, variances)


class Step(ABC):
    """Stands in for one transformer.

    It raises `Unsupported` wherever the transformer would warn or fail, so the user is still told.
    """

    known: ClassVar[tuple[str, ...]] = ()  # the parameters that may be set

    def __init__(self, transformer: Any) -> None:
        require_defaults(transformer, *self.known)
        self.transformer = transformer

    @abstractmethod
    def fit(self, features: Features, counts: Array) -> Features:
        """Learn from the training rows, each taken ``counts`` times, and transform every row."""

    def refusal(self, reason: str) -> Unsupported:
        return Unsupported(f"{type(self.transformer).__name__} {reason}")

    def require_dense(self, features: Features) -> None:
        if features.is_sparse:
            raise self.refusal("is given a sparse table")

    def require_numbers(self, features: Features) -> None:
        if features.has_categories:
            raise self.refusal("is given text or categories")
        if features.is_float32:
            raise self.refusal("works in float32 on this table")

    def require_complete_numbers(self, features: Features) -> None:
        self.require_dense(features)
        self.require_numbers(features)
        if features.has_missing:
            raise self.refusal("is given missing values")


def quantiles(column: Column, totals: Array, shares: Array) -> Array:
    """NumPy's default quantiles of a draw, to the bit. Some value must not be missing."""
    ends = np.cumsum(totals[:-1])
    places = (ends[-1] - 1) * shares
    below = np.floor(places)
    low, high = (_at(column, ends, at) for at in (below, np.minimum(below + 1, ends[-1] - 1)))
    part = places - below
    return np.where(part < 0.5, low + (high - low) * part, high - (high - low) * (1 - part))


def median(column: Column, totals: Array) -> float:
    """A draw's median, which NumPy rounds otherwise than the middle quantile."""
    ends = np.cumsum(totals[:-1])
    low, high = _at(column, ends, np.array([(ends[-1] - 1) // 2, ends[-1] // 2]))
    return float(low + high) / 2


def _at(column: Column, ends: Array, places: Array) -> Array:
    """The values at these places in the sorted draw."""
    return column.levels.values[ends.searchsorted(places, side="right")]


class Imputer(Step):
    """``SimpleImputer``, from the counts of each column's levels."""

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
            if not column.has_missing:
                filled.append(column)
                continue
            totals = column.totals(counts)
            filled.append(self._filled(column, totals, is_among_text=features.dtype == OBJECT))
            if self.transformer.add_indicator and totals[-1]:
                indicators.append(column.shared("is missing", partial(_missing_indicator, column)))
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
            value: Any = imputer.fill_value
            if value is None:
                value = "missing_value" if is_among_text else 0
            if column.categories is None:
                if isinstance(value, Real) and np.isfinite(float(value)):
                    return column.shared(self, lambda: _filler(column)(float(value)))
            elif all(isinstance(text, str) for text in (value, *column.categories[:1])):
                return column.shared(self, lambda: _with_text(column, value))
            raise self.refusal("fills a column with a value of another kind")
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


class _Filled(CompleteColumn):
    """An imputed column. Its levels follow from the original's, so it needs no sorting."""

    def __init__(
        self, values: Array, levels: Levels, categories: Array | None, fill: float
    ) -> None:
        super().__init__(np.where(np.isnan(values), fill, values), categories)
        self._unfilled, self._fill = levels, fill

    @cached_property
    def levels(self) -> Levels:
        values, codes = self._unfilled
        at = int(values.searchsorted(self._fill))
        new_codes = np.arange(len(values) + 1)
        if at == len(values) or values[at] != self._fill:
            values = np.concatenate([values[:at], [self._fill], values[at:]])
            new_codes[at:] += 1
        new_codes[-1] = at
        return Levels(values, new_codes.take(codes))


def _filler(column: Column) -> Callable[[float], Column]:
    """A function that imputes a value. It holds no reference to the column, which may cache it."""
    return partial(_Filled, column.values, column.levels, column.categories)


def _with_text(column: Column, text: str) -> Column:
    assert column.categories is not None
    categories, places = np.unique(np.append(column.categories, text), return_inverse=True)
    codes = np.nan_to_num(column.values, nan=-1).astype(np.int64)
    return Column(places[codes].astype(np.float64), categories)


def _missing_indicator(column: Column) -> Column:
    return Column(np.isnan(column.values).astype(np.float64))


class _Scaler(Step):
    """A scaler ignores missing values when it learns, and leaves them as they are."""

    keeps_zeros = False  # and so takes a sparse table

    def fit(self, features: Features, counts: Array) -> Features:
        self.require_numbers(features)
        if features.is_too_sparse or not self.keeps_zeros:
            self.require_dense(features)
        if features.has_missing and not all(c.totals(counts)[:-1].any() for c in features.columns):
            raise self.refusal("is given a column that has no values")
        return features.changed_to(self.scaled(features, counts), n_entries=features.n_entries)

    @abstractmethod
    def scaled(self, features: Features, counts: Array) -> Array:
        """A new matrix of every row."""


def _divisors(spreads: Array) -> Array:
    """What scalers divide by: the spread, or 1 for a column that hardly varies."""
    return np.where(spreads < 10 * _EPSILON, 1.0, spreads)


def _drawn(features: Features, counts: Array) -> Array:
    return features.matrix[np.flatnonzero(counts)]


class Standard(_Scaler):
    known = "copy", "with_mean", "with_std"

    def __init__(self, transformer: Any) -> None:
        super().__init__(transformer)
        self.keeps_zeros = not transformer.with_mean

    def scaled(self, features: Features, counts: Array) -> Array:
        matrix = features.matrix

        def sums(values: Array) -> Array:
            return np.asarray(counts @ (np.nan_to_num(values) if features.has_missing else values))

        training = matrix[: features.n_rows]
        sizes = sums(~np.isnan(training)) if features.has_missing else counts.sum()
        means = sums(training) / sizes
        centred = matrix - means
        variances = sums(np.square(centred[: features.n_rows])) / sizes
        out = centred if self.transformer.with_mean else matrix.copy(order="K")
        if self.transformer.with_std:
            out /= np.where(is_constant(variances, means, sizes), 1.0, np.sqrt(variances))
        return np.asarray(out)


class MinMax(_Scaler):
    known = "copy", "feature_range", "clip"

    def scaled(self, features: Features, counts: Array) -> Array:
        drawn, (low, high) = _drawn(features, counts), self.transformer.feature_range
        least = np.fmin.reduce(drawn)
        scales = (high - low) / _divisors(np.fmax.reduce(drawn) - least)
        out = features.matrix * scales + (low - least * scales)
        return np.asarray(out.clip(low, high) if self.transformer.clip else out)


class MaxAbs(_Scaler):
    known, keeps_zeros = ("copy",), True

    def scaled(self, features: Features, counts: Array) -> Array:
        return features.matrix / _divisors(np.fmax.reduce(np.abs(_drawn(features, counts))))


class Robust(_Scaler):
    known = "copy", "with_centering", "with_scaling", "quantile_range"

    def scaled(self, features: Features, counts: Array) -> Array:
        scaler = self.transformer
        shares = np.divide(scaler.quantile_range, 100)
        centres, spreads = np.zeros(features.n_columns), np.ones(features.n_columns)
        for j, column in enumerate(features.columns):
            totals = column.totals(counts)
            if scaler.with_centering:
                centres[j] = median(column, totals)
            if scaler.with_scaling:
                [spreads[j]] = np.diff(quantiles(column, totals, shares))
        return np.asarray((features.matrix - centres) / _divisors(spreads))


class Polynomial(Step):
    known = "degree", "interaction_only", "include_bias", "order"

    def fit(self, features: Features, counts: Array) -> Features:
        self.require_complete_numbers(features)
        # It learns nothing from the draw.
        return features.shared(self, lambda: self._terms(features)).predicting_at(features.points)

    def _terms(self, features: Features) -> Features:
        settings, columns = self.transformer, features.columns
        degree = settings.degree
        lowest, highest = (0, degree) if isinstance(degree, Integral) else degree
        choose = combinations if settings.interaction_only else combinations_with_replacement
        terms: dict[tuple[int, ...], Column] = {(): Column(np.ones(len(columns[0])))}
        for size in range(1, int(highest) + 1):
            for first, *rest in choose(range(len(columns)), size):
                product = columns[first].values * terms[tuple(rest)].values
                terms[first, *rest] = Column(product) if rest else columns[first]
        kept = [
            factors
            for factors in terms
            if (len(factors) >= lowest if factors else settings.include_bias)
        ]
        keys = features.names
        names = tuple((self, *(keys[j] for j in factors)) for factors in kept) if keys else ()
        return features.changed_to([terms[factors] for factors in kept], names=names)


class Spline(Step):
    known = "n_knots", "degree", "knots", "extrapolation", "include_bias", "order"

    def __init__(self, transformer: Any) -> None:
        super().__init__(transformer)
        if transformer.extrapolation not in ("constant", "continue", "linear"):
            raise unknown_value(transformer, "extrapolation")
        if not isinstance(transformer.n_knots, Integral):
            raise unknown_value(transformer, "n_knots")
        least_degree = 2 if transformer.extrapolation == "linear" else 1
        if not isinstance(transformer.degree, Integral) or int(transformer.degree) < least_degree:
            raise unknown_value(transformer, "degree")
        self.shares = 100 * np.linspace(0, 1, transformer.n_knots) / 100  # rounded as percentiles
        self.reach = np.arange(1, int(transformer.degree) + 1)

    def fit(self, features: Features, counts: Array) -> Features:
        self.require_complete_numbers(features)
        columns = features.columns
        bases = [
            self._basis(column.levels.values, self._knots(position, column, counts))
            for position, column in enumerate(columns)
        ]
        out = np.empty((len(columns), len(bases[0]), len(columns[0])))
        for column, basis, rows in zip(columns, bases, out, strict=True):
            basis.take(column.levels.codes, axis=1, out=rows, mode="clip")
        names = tuple((key, i) for key in features.names for i in range(len(bases[0])))
        return features.changed_to(out.reshape(-1, out.shape[-1]).T, names=names)

    def _knots(self, position: int, column: Column, counts: Array) -> Array:
        """The inner knots, continued at their end spacings for ``degree`` more each way."""
        rule = self.transformer.knots
        if not isinstance(rule, str):
            inner = np.asarray(rule, np.float64)[:, position]
        elif rule == "quantile":
            inner = quantiles(column, column.totals(counts), self.shares)
        else:
            drawn = column.levels.values[column.totals(counts)[:-1] > 0]
            inner = np.linspace(drawn[0], drawn[-1], len(self.shares))
        before = inner[0] - self.reach[::-1] * (inner[1] - inner[0])
        return np.concatenate([before, inner, inner[-1] + self.reach * (inner[-1] - inner[-2])])

    def _basis(self, levels: Array, knots: Array) -> Array:
        """Each spline, one to a row, at a column's distinct values."""
        degree, beyond = self.transformer.degree, self.transformer.extrapolation
        n_splines, low, high = len(knots) - degree - 1, knots[degree], knots[-degree - 1]
        if low == high and beyond == "continue":
            raise self.refusal("is given a constant column")
        splines = BSpline.construct_fast(knots, np.eye(n_splines), degree)
        if beyond == "continue":
            basis = splines(levels)
        else:
            within = levels.clip(low, high)
            basis = splines(within)
            below, above = levels.searchsorted(low), levels.searchsorted(high, side="right")
            if beyond == "linear":
                slopes, distances = splines([low, high], nu=1), (levels - within)[:, None]
                basis[:below] += distances[:below] * slopes[0]
                basis[above:] += distances[above:] * slopes[1]
            basis[:below, degree:] = basis[above:, :-degree] = 0
        return np.ascontiguousarray(basis.T[: None if self.transformer.include_bias else -1])
