"""``PolynomialFeatures`` and ``SplineTransformer``, which make several columns of each."""

from itertools import combinations, combinations_with_replacement
from numbers import Integral
from typing import Any

import numpy as np
from scipy.interpolate import BSpline

from dask_stability.kernels.base import unknown_value
from dask_stability.kernels.features import Column, Features
from dask_stability.kernels.preparation.base import Step, quantiles
from dask_stability.study.plan import Array


class _Expansion(Step):
    def admit(self, features: Features) -> None:
        self.require_dense(features)
        self.require_numbers(features)
        if features.has_gaps:
            raise self.refusal("is given missing values")


class Polynomial(_Expansion):
    known = "degree", "interaction_only", "include_bias", "order"

    def fit(self, features: Features, counts: Array) -> Features:
        self.admit(features)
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


class Spline(_Expansion):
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
        self.admit(features)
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
