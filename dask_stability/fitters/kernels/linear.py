"""Least squares, ridge, lasso and elastic net, from a draw's weighted cross-products."""

from numbers import Real
from typing import Any, Self

import numpy as np
from sklearn import config_context
from sklearn.linear_model import ElasticNet, LinearRegression, Ridge, enet_path

from dask_stability.fitters import cholesky
from dask_stability.fitters.kernels.base import Draw, Fitted, Kernel, only_sets
from dask_stability.fitters.kernels.design import Design, scaler_variances
from dask_stability.fitters.sample import Sample
from dask_stability.fitters.smoother import leverages
from dask_stability.plan import Array

_KNOWN = "fit_intercept", "copy_X", "n_jobs"
_PENALISED = "alpha", "l1_ratio", "max_iter", "tol", "random_state", "precompute"
_MOST_ROW_PRODUCTS = 2**25


class LinearKernel(Kernel):
    """``LinearRegression``, ``Ridge``, ``Lasso`` and ``ElasticNet``, perhaps behind a scaler."""

    name, is_solver = "linear", True

    def __init__(self, model: Any, scales: bool, design: Design) -> None:
        self.model, self.scales, self.design = model, scales, design
        self.alpha = float(getattr(model, "alpha", 0.0))
        # With a scaler in front, the columns are centred whether or not there is an intercept.
        self.centres = bool(model.fit_intercept or scales)

    @classmethod
    def build(cls, model: Any, scaler: Any, sample: Sample) -> Self | None:
        known = _KNOWN if isinstance(model, LinearRegression) else _KNOWN + _PENALISED
        if not only_sets(model, *known) or not isinstance(getattr(model, "alpha", 0), Real):
            return None
        n_rows, n_columns = sample.X.shape
        if n_columns > n_rows and not isinstance(model, Ridge):
            return None
        design = Design.of(sample, scaler)
        return None if design is None else cls(model, scaler is not None, design)

    def follows(self, model: Any) -> bool:
        return True

    def fit(self, draw: Draw, leverage: bool = False) -> Fitted | None:
        is_weighted = self.design.sample.weights is not None
        n_drawn = np.count_nonzero(self.design.weights(draw) if is_weighted else draw.counts)
        n_columns = self.design.X.shape[1] if draw.columns is None else len(draw.columns)
        if n_drawn > n_columns:
            return self._fit_by_columns(draw, leverage)
        if isinstance(self.model, Ridge) and self.alpha and self.model.fit_intercept and n_drawn:
            return self._fit_by_rows(draw, leverage)
        return None

    def _fit_by_columns(self, draw: Draw, leverage: bool) -> Fitted | None:
        design, moments = self.design, self.design.moments(draw)
        columns: Any = slice(None, -1) if draw.columns is None else draw.columns
        shift = design.shift if draw.columns is None else design.shift[np.append(columns, -1)]
        # The fit passes through ``origin``: the draw's mean, or the data's own zero.
        origin = moments.mean.copy() if self.centres else -shift
        if not self.model.fit_intercept:
            origin[-1] = -shift[-1]
        scatter = moments.scatter
        if not self.model.fit_intercept:
            scatter = scatter + moments.total * np.outer(
                moments.mean - origin, moments.mean - origin
            )
        gram, cross, scale = scatter[:-1, :-1], scatter[:-1, -1], np.ones(len(origin) - 1)
        if self.scales:
            variances = gram.diagonal() / moments.total
            scale = scaler_variances(variances, variances + origin[:-1] ** 2) ** -0.5
            gram, cross = gram * np.outer(scale, scale), cross * scale
        penalty, factor = self.alpha, None
        if isinstance(self.model, ElasticNet):
            coef = self._descend(gram, cross, scatter[-1, -1], moments.total)
            penalty *= moments.total * (1 - self.model.l1_ratio)
        elif (factor := cholesky.factorise(gram, penalty)) is None:
            return None
        else:
            coef = cholesky.solve(factor, cross)
        points = design.points if draw.columns is None else design.points[:, columns]
        slopes = coef * scale
        predictions = points @ slopes + (origin[-1] + shift[-1] - origin[:-1] @ slopes)
        if not leverage:
            return Fitted(predictions)
        weights = design.weights(draw)
        rows = np.flatnonzero(weights)
        Z = (design.table[rows][:, columns] - origin[:-1]) * scale * np.sqrt(weights[rows, None])
        base = weights[rows] / moments.total * self.model.fit_intercept
        if factor is None:
            in_bag = leverages(Z[:, coef != 0], penalty)
        else:
            in_bag = cholesky.squared_lengths(cholesky.invert(factor) @ Z.T)
        return _with_leverage(predictions, weights, rows, base + in_bag)

    def _descend(self, gram: Array, cross: Array, squares: float, total: float) -> Array:
        """scikit-learn's own coordinate descent, from zero, so that it stops where ``fit`` would.

        Given the Gram matrix, it reads only the row count of X and the norm of y, so one row does.
        """
        model = self.model
        with config_context(skip_parameter_validation=True):
            path = enet_path(
                np.zeros((1, len(cross))),
                np.sqrt([max(squares, 0) / total]),
                l1_ratio=model.l1_ratio,
                alphas=[self.alpha],
                precompute=gram / total,
                Xy=cross / total,
                check_input=False,
                tol=model.tol,
                max_iter=model.max_iter,
            )
        return np.asarray(path[1][:, 0])

    def _fit_by_rows(self, draw: Draw, leverage: bool) -> Fitted | None:
        """Ridge in its dual form, with the intercept as a constraint on the coefficients."""
        design, weights = self.design, self.design.weights(draw)
        rows = np.flatnonzero(weights)
        w = weights[rows]
        columns = slice(None) if draw.columns is None else draw.columns
        X, scale = None, np.ones(1)
        if draw.columns is None and not self.scales and len(weights) ** 2 <= _MOST_ROW_PRODUCTS:
            products = design.row_products.take(rows, axis=0).take(rows, axis=1)
        else:
            X = design.X[rows][:, columns]
            if self.scales:
                second = w @ X**2 / w.sum()
                scale = 1 / scaler_variances(second - (w @ X / w.sum()) ** 2, second)
            products = (X * scale) @ X.T
        factor = cholesky.factorise(products, self.alpha / w)
        if factor is None:
            return None
        solved = cholesky.solve(factor, np.column_stack([design.y[rows], np.ones(len(rows))]))
        intercept = solved[:, 0].sum() / solved[:, 1].sum()
        coef = solved[:, 0] - intercept * solved[:, 1]
        slopes = np.bincount(rows, coef, len(weights)) @ design.X if X is None else coef @ X * scale
        predictions = design.points[:, columns] @ slopes + (intercept + design.shift[-1])
        if not leverage:
            return Fitted(predictions)
        diagonal = cholesky.squared_lengths(cholesky.invert(factor))
        diagonal -= solved[:, 1] ** 2 / solved[:, 1].sum()
        return _with_leverage(predictions, weights, rows, 1 - self.alpha / w * diagonal)


def _with_leverage(predictions: Array, weights: Array, rows: Array, in_bag: Array) -> Fitted:
    leverage = np.zeros(len(weights))
    leverage[rows] = in_bag
    return Fitted(predictions, leverage)
