"""The scalers. Each ignores gaps when it learns, and leaves them as they are."""

from abc import abstractmethod

import numpy as np

from dask_stability.kernels.features import Features
from dask_stability.kernels.preparation.base import Step, median, quantiles
from dask_stability.kernels.variances import is_constant
from dask_stability.study.plan import Array

_EPSILON = np.finfo(np.float64).eps


class _Scaler(Step):
    def fit(self, features: Features, counts: Array) -> Features:
        self.require_numbers(features)
        if features.is_too_sparse or not self.keeps_zeros():
            self.require_dense(features)
        if features.has_gaps and not all(c.totals(counts)[:-1].any() for c in features.columns):
            raise self.refusal("is given a column that has no values")
        return features.changed_to(self.scaled(features, counts), n_entries=features.n_entries)

    def keeps_zeros(self) -> bool:
        return False

    @abstractmethod
    def scaled(self, features: Features, counts: Array) -> Array:
        """A new matrix of every row."""


def _divisors(spreads: Array) -> Array:
    """A column that hardly varies is not divided."""
    return np.where(spreads < 10 * _EPSILON, 1.0, spreads)


def _drawn(features: Features, counts: Array) -> Array:
    return features.matrix[np.flatnonzero(counts)]


class Standard(_Scaler):
    known = "copy", "with_mean", "with_std"

    def keeps_zeros(self) -> bool:
        return not self.transformer.with_mean

    def scaled(self, features: Features, counts: Array) -> Array:
        matrix = features.matrix

        def sums(values: Array) -> Array:
            return np.asarray(counts @ (np.nan_to_num(values) if features.has_gaps else values))

        training = matrix[: features.n_rows]
        sizes = sums(~np.isnan(training)) if features.has_gaps else counts.sum()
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
    known = ("copy",)

    def keeps_zeros(self) -> bool:
        return True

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
