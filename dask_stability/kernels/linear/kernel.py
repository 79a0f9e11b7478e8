"""Least squares, ridge, lasso and elastic net, from a draw's weighted cross-products."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
from sklearn.linear_model import ElasticNet, LinearRegression, Ridge

from dask_stability.attributes import Attributes
from dask_stability.kernels.base import Fitted, Kernel, require_defaults, unknown_value
from dask_stability.kernels.features import Features
from dask_stability.kernels.linear import cholesky
from dask_stability.kernels.linear.descent import LEAST_TOL
from dask_stability.kernels.linear.design import Design
from dask_stability.kernels.linear.normal_equations import Equations, Frame
from dask_stability.kernels.products import count_true
from dask_stability.kernels.variances import is_blurred, scaler_variances
from dask_stability.study.plan import Array
from dask_stability.study.resampling.base import Draw, Stacked
from dask_stability.study.sample import Sample

_KNOWN = "fit_intercept", "copy_X", "n_jobs"
_PENALISED = "alpha", "l1_ratio", "max_iter", "tol", "random_state", "precompute"
_MOST_ROW_PRODUCTS = 2**25  # that are kept for all draws: 256 MB
#: Beyond this width, descent on a sparse table's few entries beats dense cross-products.
_MOST_SPARSE_COLUMNS = 200


class LinearKernel(Kernel):
    """``LinearRegression``, ``Ridge``, ``Lasso`` and ``ElasticNet``, perhaps behind a scaler."""

    name, takes_bags, takes_scaler = "linear", True, True
    needs_runs = True

    def __init__(self, estimator: Any, sample: Sample) -> None:
        super().__init__(estimator, sample)
        model = self.model
        known = _KNOWN if isinstance(model, LinearRegression) else _KNOWN + _PENALISED
        require_defaults(model, *known)
        if not isinstance(getattr(model, "alpha", 0), Real):
            raise unknown_value(model, "alpha")

    def admit(self, features: Features) -> None:
        super().admit(features)
        admit_linear(self, features)

    def fit(
        self, features: Features, draws: Sequence[Draw], *, leverage: bool = False
    ) -> list[Fitted | None]:
        design = Design.of(features, self.sample)
        solver = _Solver(self.model, design, features, has_scaler=self.has_scaler)
        return solver.fit(draws, leverage=leverage)


def admit_linear(kernel: Kernel, features: Features) -> None:
    """Refuse a table on which cross-products are slower than ``fit``, or give another model."""
    if features.n_columns > features.n_rows and not isinstance(kernel.model, Ridge):
        raise kernel.refusal("is given more columns than rows")
    uses_descent = hasattr(kernel.model, "selection")  # which is the order of the coordinates
    if features.is_sparse and not uses_descent:
        raise kernel.refusal("has a solver that stops early on a sparse table")
    if features.is_sparse and features.n_columns > _MOST_SPARSE_COLUMNS:
        raise kernel.refusal("is given a wide sparse table")


class _Solver:
    """One model on one table."""

    def __init__(self, model: Any, design: Design, features: Features, *, has_scaler: bool) -> None:
        self.model, self.has_scaler, self.design = model, has_scaler, design
        self.points, self.names = features.points, features.names
        self.alpha = float(getattr(model, "alpha", 0.0))

    def fit(self, draws: Sequence[Draw], *, leverage: bool = False) -> list[Fitted | None]:
        model, weights = self.model, self.design.weights(draws)
        fits: list[Fitted | None] = [None] * len(draws)
        if isinstance(model, ElasticNet) and (not self.alpha or model.tol < LEAST_TOL):
            return fits  # and ``fit`` may have a warning to give
        n_drawn = count_true(weights != 0)
        n_columns = self.design.X.shape[1] if draws[0].columns is None else len(draws[0].columns)
        if (n_drawn > n_columns).all():
            return self._fit_by_columns(draws, weights, leverage)
        if tall := np.flatnonzero(n_drawn > n_columns).tolist():
            found = self._fit_by_columns([draws[i] for i in tall], weights[tall], leverage)
            for i, fitted in zip(tall, found, strict=True):
                fits[i] = fitted
        if isinstance(model, Ridge) and self.alpha and model.fit_intercept:
            for i in np.flatnonzero((n_drawn > 0) & (n_drawn <= n_columns)).tolist():
                fits[i] = self._fit_by_rows(draws[i], weights[i], leverage)
        return fits

    def _coefs(self, equations: Equations, leverage: bool) -> tuple[Array, Array | None]:
        """A row of coefficients for each draw, and for leverages any Cholesky factors."""
        model = self.model
        if isinstance(model, ElasticNet):
            return equations.elastic_net(model, np.array([self.alpha]), model.l1_ratio), None
        if leverage:
            factors, coefs = equations.ridge(self.alpha)
            return coefs, factors
        if isinstance(model, Ridge):
            return equations.ridge_in_any_units(self.alpha), None
        return equations.least_squares(), None

    def _fit_by_columns(
        self, draws: Sequence[Draw], weights: Array, leverage: bool
    ) -> list[Fitted | None]:
        design, model, shift = self.design, self.model, self.design.shift
        chosen = None  # of the design's columns, y and 1
        if draws[0].columns is not None:
            chosen = np.array([np.r_[draw.columns, -2, -1] for draw in draws])
            shift = np.append(shift, 0.0)[chosen[:, :-1]]
        products = design.products(draws, weights)
        frame = Frame.of(products, shift, has_scaler=self.has_scaler)
        equations = Equations(products, frame, fit_intercept=model.fit_intercept)
        coefs, factors = self._coefs(equations, leverage)
        lines = equations.lines(coefs)[:, 0]
        if chosen is not None:
            own, lines = lines, np.zeros((len(draws), design.table.shape[1]))
            np.add.at(lines, (np.arange(len(draws))[:, None], chosen), own)
        predictions = design.predict(lines, self.points)

        def with_leverage(i: int) -> Fitted:
            rows, total = np.flatnonzero(weights[i]), equations.totals[i]
            Z = design.X[rows] if chosen is None else design.X[rows][:, chosen[i, :-2]]
            Z = (Z - equations.origins[i, :-1]) * frame.scales[i, :-1]
            Z *= np.sqrt(weights[i, rows, None])
            if factors is None:
                l2 = self.alpha * total * (1 - model.l1_ratio)
                in_bag = cholesky.leverages(Z[:, coefs[i, 0] != 0], l2)
            else:
                in_bag = cholesky.squared_lengths(cholesky.invert(factors[i]) @ Z.T)
            in_bag += weights[i, rows] / total * model.fit_intercept
            return _with_leverage(predictions[i], weights[i], rows, in_bag)

        def without_leverage(i: int) -> Fitted:
            attributes = Attributes(names=self.names, coefficients=coefs[i]) if self.names else None
            return Fitted(predictions[i], attributes=attributes)

        one_fit = with_leverage if leverage else without_leverage
        fits = [
            None if is_unsolved else one_fit(i)
            for i, is_unsolved in enumerate(np.isnan(lines[:, -1]).tolist())
        ]
        return Stacked(fits, predictions)

    def _fit_by_rows(self, draw: Draw, weights: Array, leverage: bool) -> Fitted | None:
        """Ridge in its dual form, with the intercept as a constraint on the coefficients."""
        design = self.design
        rows = np.flatnonzero(weights)
        w = weights[rows]
        columns = slice(None) if draw.columns is None else draw.columns
        X, scale = None, np.ones(1)
        if draw.columns is None and not self.has_scaler and len(weights) ** 2 <= _MOST_ROW_PRODUCTS:
            products = design.row_products.take(rows, axis=0).take(rows, axis=1)
        else:
            X = design.X[rows][:, columns]
            if self.has_scaler:
                means, squares = w @ X / w.sum(), w @ X**2 / w.sum()
                if is_blurred(means, squares).any():
                    return None
                shift = design.shift[:-1][columns]
                scale = 1 / scaler_variances(means, squares, shift=shift, n_rows=w.sum())
            products = (X * scale) @ X.T
        rights = np.array([[design.y[rows], np.ones(len(rows))]])
        [factor], [solutions] = cholesky.solve(products[None], self.alpha / w, rights)
        if np.isnan(solved := solutions.T).any():
            return None
        intercept = solved[:, 0].sum() / solved[:, 1].sum()
        coef = solved[:, 0] - intercept * solved[:, 1]
        slopes = np.bincount(rows, coef, len(weights)) @ design.X if X is None else coef @ X * scale
        points = design.every_row[self.points]
        predictions = points[:, columns] @ slopes + (intercept + design.shift[-1])
        if not leverage:
            attributes = Attributes(names=self.names, coefficients=(slopes / np.sqrt(scale))[None])
            return Fitted(predictions, attributes=attributes)
        diagonal = cholesky.squared_lengths(cholesky.invert(factor))
        diagonal -= solved[:, 1] ** 2 / solved[:, 1].sum()
        return _with_leverage(predictions, weights, rows, 1 - self.alpha / w * diagonal)


def _with_leverage(predictions: Array, weights: Array, rows: Array, in_bag: Array) -> Fitted:
    leverage = np.zeros(len(weights))
    leverage[rows] = in_bag
    return Fitted(predictions, leverage)
