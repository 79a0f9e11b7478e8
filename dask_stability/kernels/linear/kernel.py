"""Least squares, ridge, lasso and elastic net, from a draw's weighted cross-products.

In ``LassoCV``, ``ElasticNetCV`` and ``RidgeCV``, all the folds and penalties share those.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from sklearn.linear_model import ElasticNet, LinearRegression, Ridge

from dask_stability.attributes import Attributes
from dask_stability.attributes.fitted import rounded
from dask_stability.kernels.base import Fitted, Kernel, last_step, require_defaults, unknown_value
from dask_stability.kernels.descent import LEAST_TOL
from dask_stability.kernels.features import Features
from dask_stability.kernels.linear import cholesky
from dask_stability.kernels.linear.equations import LEAST_EIGENVALUE, DesignMatrix, Equations
from dask_stability.kernels.preparation.steps import is_variance_lost, scaler_variances
from dask_stability.kernels.products import (
    count_true,
    cross_products,
    cross_products_of_few,
    rows_of,
)
from dask_stability.kernels.tuning.folds import (
    Fold,
    FoldScorer,
    are_same_scores,
    folds,
    keeps_copies_together,
    require_known_splitter,
    require_traceable,
    split_rows,
)
from dask_stability.study.plan import Array
from dask_stability.study.resampling.base import Draw, Stacked
from dask_stability.study.resampling.splits import MOST_RIDGE_FOLDS, Split
from dask_stability.study.sample import Sample

_KNOWN = "fit_intercept", "copy_X", "n_jobs"
_PENALISED = "alpha", "l1_ratio", "max_iter", "tol", "random_state", "precompute"
_MOST_ROW_PRODUCTS = 2**25  # that are kept for all draws: 256 MB
#: Beyond this width, descent on a sparse table's few entries beats dense cross-products.
_MOST_SPARSE_COLUMNS = 200
_MSE = "neg_mean_squared_error"
_LEAST_CORRELATION = 1e-14  # scikit-learn has another grid if its top penalty is below 1e-15
_LEAST_LEFT_OUT = 1e-7  # of one minus a leverage, by which a rounded residual is divided
#: Numbers in the counts and cross-products of all folds, which are held at once: 64 MB a copy.
_MOST_NUMBERS = 2**23


class _LinearFamilyKernel(Kernel):
    takes_scaler = True

    def admit(self, features: Features) -> None:
        """Refuse a table on which cross-products are slower than ``fit``, or give another model."""
        super().admit(features)
        if features.n_columns > features.n_rows and not isinstance(self.model, Ridge):
            raise self.refusal("is given more columns than rows")
        uses_descent = hasattr(self.model, "selection")  # which is the order of the coordinates
        if features.is_sparse and not uses_descent:
            raise self.refusal("has a solver that stops early on a sparse table")
        if features.is_sparse and features.n_columns > _MOST_SPARSE_COLUMNS:
            raise self.refusal("is given a wide sparse table")


class LinearKernel(_LinearFamilyKernel):
    """``LinearRegression``, ``Ridge``, ``Lasso`` and ``ElasticNet``, perhaps behind a scaler."""

    name, takes_bags, needs_runs = "linear", True, True

    def __init__(self, estimator: Any, sample: Sample) -> None:
        super().__init__(estimator, sample)
        model = self.model
        known = _KNOWN if isinstance(model, LinearRegression) else _KNOWN + _PENALISED
        require_defaults(model, *known)
        if not isinstance(getattr(model, "alpha", 0), Real):
            raise unknown_value(model, "alpha")
        self.alpha = float(getattr(model, "alpha", 0.0))

    def fit(
        self, features: Features, draws: Sequence[Draw], *, leverage: bool = False
    ) -> list[Fitted | None]:
        model, weights = self.model, DesignMatrix.of(features, self.sample).weights(draws)
        fits: list[Fitted | None] = [None] * len(draws)
        if isinstance(model, ElasticNet) and (not self.alpha or model.tol < LEAST_TOL):
            return fits  # and ``fit`` may have a warning to give
        n_drawn = count_true(weights != 0)
        n_columns = features.n_columns if draws[0].columns is None else len(draws[0].columns)
        if (n_drawn > n_columns).all():
            return self._fit_by_columns(features, draws, weights, leverage)
        if tall := np.flatnonzero(n_drawn > n_columns).tolist():
            some = [draws[i] for i in tall]
            found = self._fit_by_columns(features, some, weights[tall], leverage)
            for i, fitted in zip(tall, found, strict=True):
                fits[i] = fitted
        if isinstance(model, Ridge) and self.alpha and model.fit_intercept:
            for i in np.flatnonzero((n_drawn > 0) & (n_drawn <= n_columns)).tolist():
                fits[i] = self._fit_by_rows(features, draws[i], weights[i], leverage)
        return fits

    def _fit_by_columns(
        self, features: Features, draws: Sequence[Draw], weights: Array, leverage: bool
    ) -> list[Fitted | None]:
        """Solve the normal equations, for draws with more rows than columns."""
        design, model = DesignMatrix.of(features, self.sample), self.model
        shift, chosen = design.shift, None  # of the design's columns, y and 1
        if draws[0].columns is not None:
            chosen = np.array([np.r_[draw.columns, -2, -1] for draw in draws])
            shift = np.append(shift, 0.0)[chosen[:, :-1]]
        products = design.products(draws, weights)
        scaled_by, fit_intercept = products if self.has_scaler else None, model.fit_intercept
        equations = Equations(products, shift, scaled_by=scaled_by, fit_intercept=fit_intercept)
        factors = None  # Cholesky's, which give the leverages
        if isinstance(model, ElasticNet):
            coefs = equations.elastic_net(model, np.array([self.alpha]), model.l1_ratio)
        elif leverage:
            factors, coefs = equations.ridge(self.alpha)
        elif isinstance(model, Ridge):
            coefs = equations.ridge_in_any_units(self.alpha)
        else:
            coefs = equations.least_squares()
        lines = equations.lines(coefs)[:, 0]
        if chosen is not None:
            own, lines = lines, np.zeros((len(draws), design.table.shape[1]))
            np.add.at(lines, (np.arange(len(draws))[:, None], chosen), own)
        predictions = design.predict(lines, features.points)

        def fitted(i: int) -> Fitted:
            if not leverage:
                names = features.names
                attributes = Attributes(names=names, coefficients=coefs[i]) if names else None
                return Fitted(predictions[i], attributes=attributes)
            rows, total = np.flatnonzero(weights[i]), equations.totals[i]
            Z = design.X[rows] if chosen is None else design.X[rows][:, chosen[i, :-2]]
            Z = (Z - equations.origins[i, :-1]) * equations.scales[i, :-1]
            Z *= np.sqrt(weights[i, rows, None])
            if factors is None:
                l2 = self.alpha * total * (1 - model.l1_ratio)
                in_bag = cholesky.leverages(Z[:, coefs[i, 0] != 0], l2)
            else:
                in_bag = cholesky.squared_lengths(cholesky.invert(factors[i]) @ Z.T)
            in_bag += weights[i, rows] / total * fit_intercept
            return Fitted(predictions[i], np.bincount(rows, in_bag, weights.shape[1]))

        are_unsolved = np.isnan(lines[:, -1]).tolist()
        fits = [None if is_unsolved else fitted(i) for i, is_unsolved in enumerate(are_unsolved)]
        return Stacked(fits, predictions)

    def _fit_by_rows(
        self, features: Features, draw: Draw, weights: Array, leverage: bool
    ) -> Fitted | None:
        """Ridge in its dual form, with the intercept as a constraint on the coefficients."""
        design, rows = DesignMatrix.of(features, self.sample), np.flatnonzero(weights)
        w = weights[rows]
        columns = slice(None) if draw.columns is None else draw.columns
        X, scale = None, np.ones(1)
        if draw.columns is None and not self.has_scaler and len(weights) ** 2 <= _MOST_ROW_PRODUCTS:
            products = design.row_products.take(rows, axis=0).take(rows, axis=1)
        else:
            X = design.X[rows][:, columns]
            if self.has_scaler:
                means, squares = w @ X / w.sum(), w @ X**2 / w.sum()
                if is_variance_lost(means, squares).any():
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
        points = design.every_row[features.points]
        predictions = points[:, columns] @ slopes + (intercept + design.shift[-1])
        if not leverage:
            coefs = (slopes / np.sqrt(scale))[None]
            return Fitted(predictions, attributes=Attributes(features.names, coefficients=coefs))
        diagonal = cholesky.squared_lengths(cholesky.invert(factor))
        diagonal -= solved[:, 1] ** 2 / solved[:, 1].sum()
        return Fitted(predictions, np.bincount(rows, 1 - self.alpha / w * diagonal, len(weights)))


class _Tuned(NamedTuple):
    line: Array  # the final model, as multipliers of the design's columns; see `Equations.lines`
    scores: Array  # those that the estimator keeps, for the check
    scales: Array  # what a scaler multiplies the design's columns by
    choices: dict[str, float]


class _TunedKernel(_LinearFamilyKernel, ABC):
    """A model that chooses its penalty. A scaler in front is fitted once, for all the folds."""

    name, is_seeded = "linear-cv", True
    typical_gain, holds_gil = 20.0, True  # about half of a draw's time is small NumPy calls
    scores_attribute: str  # where the fitted estimator keeps the scores of its penalties

    @abstractmethod
    def _tune(self, design: DesignMatrix, draw: Draw) -> _Tuned:
        """Choose the penalty and fit the draw with it, or raise `Unsupported`."""

    def fit_draw(self, features: Features, draw: Draw, fitted: Any = None) -> Fitted:
        """If the estimator's ``fitted`` is given, the scores of the penalties must be its own."""
        design = DesignMatrix.of(features, self.sample)
        line, ours, scales, choices = self._tune(design, draw)
        if fitted is not None:
            theirs = np.asarray(getattr(last_step(fitted), self.scores_attribute))
            is_same_size = ours.size == theirs.size
            if not (is_same_size and are_same_scores(ours, theirs.reshape(ours.shape)).all()):
                raise self.refusal("scores its penalties otherwise than its kernel does")
        attributes = Attributes(
            names=features.names,
            coefficients=(line[:-2] / scales[0, :-1])[None],
            best_params={name: rounded(value) for name, value in choices.items()},
        )
        return Fitted(design.predict(line, features.points), attributes=attributes)

    def retrace(self, features: Features, draw: Draw, fitted: Any) -> Fitted | None:
        return self.fit_draw(features, draw, fitted)

    def _equations(
        self, design: DesignMatrix, whole: Array, parts: Array | None = None
    ) -> Equations:
        """The normal equations of the ``parts`` of a draw, or else of the ``whole``."""
        parts = whole if parts is None else parts
        if not (parts[:, -1, -1] > 0).all():
            raise self.refusal("has a fold with no weight")
        scaled_by, fit_intercept = whole if self.has_scaler else None, self.model.fit_intercept
        equations = Equations(parts, design.shift, scaled_by=scaled_by, fit_intercept=fit_intercept)
        if equations.is_variance_lost.any():
            raise self.refusal("is given only rows that lie far out in some column")
        return equations

    def _products(
        self, design: DesignMatrix, draw: Draw, pairs: Sequence[Split]
    ) -> tuple[Array, ...]:
        """The cross-products of the draw, of each fold's training rows, and of its test rows."""
        if len(pairs) * (design.table.shape[1] ** 2 + len(draw.counts)) > _MOST_NUMBERS:
            raise self.refusal("has too many folds for so large a table")

        def counted(parts: Iterable[Array]) -> Array:
            return np.array([np.bincount(rows, minlength=len(draw.counts)) for rows in parts])

        tested = counted(test for _, test in pairs)
        tests = cross_products_of_few(design.table, design.weighted(tested))
        is_partition = (
            not isinstance(self.model.cv, list | tuple)  # whose two sides might overlap
            and all(len(train) + len(test) == len(draw.rows) for train, test in pairs)
            and np.array_equal(tested.sum(axis=0), draw.counts)
        )
        if is_partition:  # taking one fold from the whole could cancel digits, so add the others
            before, after = tests.cumsum(axis=0), tests[::-1].cumsum(axis=0)[::-1]
            trains = np.zeros_like(tests)
            trains[1:] += before[:-1]
            trains[:-1] += after[1:]
            return before[-1:], trains, tests
        counts = counted([draw.rows, *(train for train, _ in pairs)])
        both = cross_products(design.table, design.weighted(counts))
        return both[:1], both[1:], tests

    def _solved(self, coefs: Array) -> Array:
        if np.isnan(coefs).any():
            raise self.refusal("does not converge, or is ill-conditioned, on this data")
        return coefs


class ElasticNetCVKernel(_TunedKernel):
    """``ElasticNetCV`` and ``LassoCV``: a path of penalties on each fold, and then one fit."""

    scores_attribute = "mse_path_"

    def __init__(self, estimator: Any, sample: Sample) -> None:
        super().__init__(estimator, sample)
        model = self.model
        require_defaults(
            model,
            *("alphas", "eps", "l1_ratio", "cv", "fit_intercept", "max_iter", "tol"),
            *("precompute", "copy_X", "n_jobs", "random_state"),
        )
        require_known_splitter(model)
        if not isinstance(model.precompute, str | bool):
            raise unknown_value(model, "precompute")
        if model.tol < LEAST_TOL:
            raise unknown_value(model, "tol")
        self.l1_ratios = np.array(getattr(model, "l1_ratio", 1), np.float64, ndmin=1)
        self.makes_grid = isinstance(model.alphas, Integral)
        if self.makes_grid:
            self.grid = np.geomspace(1, model.eps, model.alphas)
        elif np.ndim(model.alphas) == 1 and np.min(model.alphas) > 0:
            self.grid = np.array(model.alphas, np.float64)
        else:
            raise unknown_value(model, "alphas")
        if self.makes_grid and model.eps > 1:
            raise unknown_value(model, "eps")
        self.grid = np.sort(self.grid)[::-1]

    def _tune(self, design: DesignMatrix, draw: Draw) -> _Tuned:
        whole, trains, tests = self._products(
            design, draw, split_rows(self.model, draw, self.sample)
        )
        final, inner = self._equations(design, whole), self._equations(design, whole, trains)
        if not (tests[:, -1, -1] > 0).all():
            raise self.refusal("has a fold with no weight")
        grids, errors = [self.grid] * len(self.l1_ratios), []
        if self.makes_grid:  # the penalties fall from the least that makes every coefficient 0
            correlation = np.abs(final.scatters[0, -1, :-1]).max() / final.totals[0]
            if not (correlation > _LEAST_CORRELATION and self.l1_ratios.all()):
                raise self.refusal("has no grid of penalties for this data")
            grids = [correlation / l1_ratio * self.grid for l1_ratio in self.l1_ratios]
        for l1_ratio, alphas in zip(self.l1_ratios, grids, strict=True):
            to_errors = self._paths(inner, alphas, l1_ratio)
            to_errors[..., -2] = -1  # a line less y gives the errors
            # A product for each line, so that penalties with the same coefficients tie exactly.
            squares = np.vecdot(np.matvec(tests[:, None], to_errors), to_errors)
            errors.append(squares / tests[:, -1, -1:])
        by_fold = np.array(errors)
        ratio, step = divmod(int(by_fold.mean(axis=1).argmin()), len(self.grid))
        [[line]] = self._paths(final, grids[ratio][step : step + 1], self.l1_ratios[ratio])
        choices = {"alpha": grids[ratio][step]}
        if hasattr(self.model, "l1_ratio"):
            choices["l1_ratio"] = self.l1_ratios[ratio]
        return _Tuned(line=line, scores=by_fold.mT, scales=final.scales, choices=choices)

    def _paths(self, equations: Equations, alphas: Array, l1_ratio: float) -> Array:
        return equations.lines(self._solved(equations.elastic_net(self.model, alphas, l1_ratio)))


class RidgeCVKernel(_TunedKernel):
    """``RidgeCV``, by leaving out one row and its copies, or by folds."""

    scores_attribute = "best_score_"

    def __init__(self, estimator: Any, sample: Sample) -> None:
        super().__init__(estimator, sample)
        model = self.model
        require_defaults(
            model, "alphas", "cv", "scoring", "fit_intercept", "gcv_mode", "store_cv_results"
        )
        require_known_splitter(model)
        self.alphas = np.array(model.alphas, np.float64, ndmin=1)
        self.scorer = FoldScorer(model, sample, default=_MSE if model.cv is None else None)

    def _tune(self, design: DesignMatrix, draw: Draw) -> _Tuned:
        if (cv := self.model.cv) is None:
            if draw.inner_cv is None or draw.inner_cv.clusters is None:
                return self._by_leaving_one_out(design, draw)
            cv = min(MOST_RIDGE_FOLDS, len(np.unique(draw.inner_cv.units(draw.rows))))
        inner = folds(self.model, draw, self.sample, cv=cv)
        if self.model.store_cv_results:
            raise unknown_value(self.model, "store_cv_results")
        whole, trains, _ = self._products(design, draw, [(f.train.rows, f.test) for f in inner])
        lines = self._ridges(self._equations(design, whole, trains), self.alphas)
        scores = [
            self.scorer(design.predict(own, fold.test), fold)
            for fold, own in zip(inner, lines, strict=True)
        ]
        means = np.column_stack(scores).mean(axis=1)
        best = int(means.argmax())
        final = self._equations(design, whole)
        [[line]] = self._ridges(final, self.alphas[best : best + 1])
        return _Tuned(line, means[[best]], final.scales, choices={"alpha": self.alphas[best]})

    def _ridges(self, equations: Equations, alphas: Array) -> Array:
        coefs = [equations.ridge_in_any_units(alpha) for alpha in alphas.tolist()]
        return equations.lines(self._solved(np.concatenate(coefs, axis=1)))

    def _by_leaving_one_out(self, design: DesignMatrix, draw: Draw) -> _Tuned:
        weights, rows = design.weights([draw]), np.flatnonzero(draw.counts)
        equations = self._equations(design, design.products([draw], weights))

        # One eigendecomposition gives each penalty's line, residuals and leverages per unit weight.
        [scatter], [origin], [scales] = equations.scatters, equations.origins, equations.scales
        values, vectors = np.linalg.eigh(scatter[:-1, :-1])
        if not values[0] + self.alphas.min() > LEAST_EIGENVALUE * values[-1]:
            raise self.refusal("is ill-conditioned on this data")
        inverses = 1 / (values + self.alphas[:, None])
        along = inverses * (scatter[-1, :-1] @ vectors)
        [lines] = equations.lines((along @ vectors.T)[None])
        # One product centres, scales and rotates the columns, as the last of them is 1.
        turn = vectors.T * scales[:-1]
        turn = np.column_stack([turn, np.zeros(len(turn)), -turn @ origin[:-1]])
        rotated = turn @ rows_of(design.table, rows).T
        residuals = design.y[rows] - origin[-1] - along @ rotated
        unit_leverages = inverses @ np.square(rotated, out=rotated)
        unit_leverages += self.model.fit_intercept / equations.totals[0]

        if is_together := keeps_copies_together(None, draw):
            require_traceable(None, draw)
        weights = weights[0, rows]
        remainders = 1 - unit_leverages * (weights if is_together else weights / draw.counts[rows])
        if remainders.min() < _LEAST_LEFT_OUT:
            raise self.refusal("all but passes through some row")
        errors = residuals / remainders
        if self.model.scoring is None:
            scores = -np.vecdot(errors**2, weights) / len(rows if is_together else draw.rows)
        elif weights.all():
            assert self.sample.target is not None
            left_out = np.repeat(self.sample.target[rows] - errors, draw.counts[rows], axis=1)
            scores = self.scorer(left_out, Fold(draw, np.repeat(rows, draw.counts[rows])))
        else:
            raise self.refusal("cannot score a row that has no weight")
        best = int(scores.argmax())
        choices = {"alpha": self.alphas[best]}
        return _Tuned(lines[best], scores[[best]], equations.scales, choices)
