"""Least squares, ridge, lasso and elastic net, from a draw's weighted cross-products."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
from sklearn.linear_model import ElasticNet, LinearRegression, Ridge

from dask_stability.inputs.sample import Sample
from dask_stability.kernels import cholesky
from dask_stability.kernels.base import Fitted, Kernel, require_defaults, unknown_value
from dask_stability.kernels.descent import descend
from dask_stability.kernels.design import Design, has_scaler, scaler_variances
from dask_stability.kernels.features import Features
from dask_stability.plan import Array
from dask_stability.resampling.base import Draw, Stacked

_KNOWN = "fit_intercept", "copy_X", "n_jobs"
_PENALISED = "alpha", "l1_ratio", "max_iter", "tol", "random_state", "precompute"
_MOST_ROW_PRODUCTS = 2**25
_LEAST_TOL = 1e-12  # below, rounding decides whether coordinate descent is said to converge


class LinearKernel(Kernel):
    """``LinearRegression``, ``Ridge``, ``Lasso`` and ``ElasticNet``, perhaps behind a scaler."""

    name, takes_bags, takes_scaler = "linear", True, True
    needs_runs = True

    def __init__(self, estimator: Any, sample: Sample) -> None:
        super().__init__(estimator, sample)
        model = self.model
        require_defaults(
            model, *_KNOWN, *(() if isinstance(model, LinearRegression) else _PENALISED)
        )
        if not isinstance(getattr(model, "alpha", 0), Real):
            raise unknown_value(model, "alpha")

    def admit(self, features: Features) -> None:
        super().admit(features)
        if features.n_columns > features.n_rows and not isinstance(self.model, Ridge):
            raise self.refusal("is given more columns than rows")

    def fit(
        self, features: Features, draws: Sequence[Draw], *, leverage: bool = False
    ) -> list[Fitted | None]:
        design = Design.of(features, self.sample)
        solver = _Solver(self.model, has_scaler(self.estimator), design, features.points)
        return solver.fit(draws, leverage=leverage)


class _Solver:
    """One model on one table."""

    def __init__(self, model: Any, scales: bool, design: Design, points: slice | Array) -> None:
        self.model, self.scales, self.design = model, scales, design
        self.points = design.every_row[points]
        self.alpha = float(getattr(model, "alpha", 0.0))
        # With a scaler in front, the columns are centred whether or not there is an intercept.
        self.centres = bool(model.fit_intercept or scales)

    def fit(self, draws: Sequence[Draw], *, leverage: bool = False) -> list[Fitted | None]:
        model, weights = self.model, self.design.weights(draws)
        fits: list[Fitted | None] = [None] * len(draws)
        if isinstance(model, ElasticNet) and (not self.alpha or model.tol < _LEAST_TOL):
            return fits  # and ``fit`` may have a warning to give
        n_drawn = np.count_nonzero(weights, axis=1)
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

    def _scatters(self, products: Array, shift: Array) -> tuple[Array, Array, Array]:
        """Each draw's cross-products as the model sees them, with their origin and scale."""
        totals, sums = products[:, -1, -1:], products[:, -1, :-1]
        means = sums / totals
        scatters = products[:, :-1, :-1] - sums[:, :, None] * means[:, None]
        # The fit passes through ``origins``: the draw's mean, or the data's own zero.
        origins, scales = means.copy() if self.centres else -shift, np.ones_like(means)
        if not self.model.fit_intercept:
            origins[:, -1] = -shift[:, -1]
            offsets = means - origins
            scatters += (totals * offsets)[:, :, None] * offsets[:, None]
        if self.scales:
            variances = scatters.diagonal(axis1=1, axis2=2)[:, :-1] / totals
            scales[:, :-1] = scaler_variances(variances, variances + origins[:, :-1] ** 2) ** -0.5
            scatters *= scales[:, :, None] * scales[:, None]
        return scatters, origins, scales[:, :-1]

    def _fit_by_columns(
        self, draws: Sequence[Draw], weights: Array, leverage: bool
    ) -> list[Fitted | None]:
        design, model, every = self.design, self.model, np.arange(self.design.X.shape[1])
        columns = np.array([every if draw.columns is None else draw.columns for draw in draws])
        shift = design.shift[np.column_stack([columns, np.full(len(draws), -1)])]
        products = design.products(draws, weights)
        totals, factors = products[:, -1, -1], None
        scatters, origins, scales = self._scatters(products, shift)
        if isinstance(model, ElasticNet):
            l1, l2 = (self.alpha * share * totals for share in (model.l1_ratio, 1 - model.l1_ratio))
            coefs = descend(scatters, l1, l2, float(model.tol), int(model.max_iter))
        else:
            factors, solved = cholesky.solve(
                scatters[:, :-1, :-1], self.alpha, scatters[:, -1:, :-1]
            )
            coefs = solved[:, 0]
        slopes = np.zeros((len(draws), len(every)))
        np.add.at(slopes, (np.arange(len(draws))[:, None], columns), coefs * scales)
        # One product per draw: a product across draws would round by their number.
        predictions = np.matvec(self.points, slopes)
        at_origin = origins[:, -1] + shift[:, -1] - (origins[:, :-1] * coefs * scales).sum(axis=1)
        predictions += at_origin[:, None]

        def with_leverage(i: int) -> Fitted:
            rows = np.flatnonzero(weights[i])
            Z = (design.X[rows][:, columns[i]] - origins[i, :-1]) * scales[i]
            Z *= np.sqrt(weights[i, rows, None])
            if factors is None:
                in_bag = cholesky.leverages(Z[:, coefs[i] != 0], l2[i])
            else:
                in_bag = cholesky.squared_lengths(cholesky.invert(factors[i]) @ Z.T)
            in_bag += weights[i, rows] / totals[i] * model.fit_intercept
            return _with_leverage(predictions[i], weights[i], rows, in_bag)

        fits = [
            None if is_unsolved else with_leverage(i) if leverage else Fitted(predictions[i])
            for i, is_unsolved in enumerate(np.isnan(at_origin).tolist())
        ]
        return Stacked(fits, predictions)

    def _fit_by_rows(self, draw: Draw, weights: Array, leverage: bool) -> Fitted | None:
        """Ridge in its dual form, with the intercept as a constraint on the coefficients."""
        design = self.design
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
        rights = np.array([[design.y[rows], np.ones(len(rows))]])
        [factor], [solutions] = cholesky.solve(products[None], self.alpha / w, rights)
        if np.isnan(solved := solutions.T).any():
            return None
        intercept = solved[:, 0].sum() / solved[:, 1].sum()
        coef = solved[:, 0] - intercept * solved[:, 1]
        slopes = np.bincount(rows, coef, len(weights)) @ design.X if X is None else coef @ X * scale
        predictions = self.points[:, columns] @ slopes + (intercept + design.shift[-1])
        if not leverage:
            return Fitted(predictions)
        diagonal = cholesky.squared_lengths(cholesky.invert(factor))
        diagonal -= solved[:, 1] ** 2 / solved[:, 1].sum()
        return _with_leverage(predictions, weights, rows, 1 - self.alpha / w * diagonal)


def _with_leverage(predictions: Array, weights: Array, rows: Array, in_bag: Array) -> Fitted:
    leverage = np.zeros(len(weights))
    leverage[rows] = in_bag
    return Fitted(predictions, leverage)
