"""``LassoCV``, ``ElasticNetCV`` and ``RidgeCV``. Folds and penalties share cross-products."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from dask_stability.attributes import Attributes
from dask_stability.attributes.tuned import rounded
from dask_stability.errors import Unsupported
from dask_stability.kernels.base import Fitted, Kernel, last_step, require_defaults, unknown_value
from dask_stability.kernels.features import Features
from dask_stability.kernels.linear.descent import LEAST_TOL
from dask_stability.kernels.linear.design import Design
from dask_stability.kernels.linear.kernel import admit_linear
from dask_stability.kernels.linear.normal_equations import LEAST_EIGENVALUE, Equations, Frame
from dask_stability.kernels.products import cross_products, cross_products_of_few, rows_of
from dask_stability.kernels.tuning.folds import (
    Fold,
    folds,
    keeps_copies_together,
    require_known_splitter,
    require_traceable,
    split_rows,
)
from dask_stability.kernels.tuning.scoring import Scorer, are_same_scores
from dask_stability.study.plan import Array
from dask_stability.study.resampling.base import Draw
from dask_stability.study.resampling.splits import MOST_RIDGE_FOLDS, Split
from dask_stability.study.sample import Sample

_MSE = "neg_mean_squared_error"
_LEAST_PULL = 1e-14  # scikit-learn has another grid where the largest penalty is below 1e-15
_LEAST_LEFT_OUT = 1e-7  # of one minus a leverage, by which a rounded residual is divided
#: In the counts and cross-products of all folds, which are held at once: 64 MB a copy.
_MOST_NUMBERS = 2**23


class _Tuned(NamedTuple):
    line: Array  # the final model; see `Equations.lines`
    scores: Array  # those that the estimator keeps, for the check
    scales: Array  # by which the model's columns are those of the design
    choices: dict[str, float]


def _as_fitted(tuned: _Tuned, design: Design, features: Features) -> Fitted:
    attributes = Attributes(
        names=features.names,
        coefficients=(tuned.line[:-2] / tuned.scales[0, :-1])[None],
        best_params={name: rounded(value) for name, value in tuned.choices.items()},
    )
    return Fitted(design.predict(tuned.line, features.points), attributes=attributes)


class _TunedKernel(Kernel):
    """A scaler in front is fitted once to the draw, and so is the same for all its folds."""

    name, is_seeded, takes_scaler = "linear-cv", True, True
    typical_gain, holds_gil = 20.0, True  # about half of a draw's time is small NumPy calls

    @abstractmethod
    def _tune(self, design: Design, draw: Draw) -> _Tuned:
        """Or else raise `Unsupported`."""

    @abstractmethod
    def _scores_of(self, fitted: Any) -> Array: ...

    def admit(self, features: Features) -> None:
        super().admit(features)
        admit_linear(self, features)

    def fit(
        self, features: Features, draws: Sequence[Draw], *, leverage: bool = False
    ) -> list[Fitted | None]:
        design = Design.of(features, self.sample)
        return [self._fit_one(design, draw, features) for draw in draws]

    def _fit_one(self, design: Design, draw: Draw, features: Features) -> Fitted | None:
        try:
            return _as_fitted(self._tune(design, draw), design, features)
        except Unsupported:
            return None

    def retrace(self, features: Features, draw: Draw, fitted: Any) -> Fitted | None:
        design = Design.of(features, self.sample)
        tuned = self._tune(design, draw)
        ours = tuned.scores
        theirs = self._scores_of(last_step(fitted))
        if ours.size != theirs.size or not are_same_scores(ours, theirs.reshape(ours.shape)).all():
            raise self.refusal("scores its penalties otherwise than its kernel does")
        return _as_fitted(tuned, design, features)

    def _equations(self, design: Design, whole: Array, parts: Array | None = None) -> Equations:
        """Those of the ``parts`` of a draw, or else of the ``whole``."""
        parts = whole if parts is None else parts
        if not (parts[:, -1, -1] > 0).all():
            raise self.refusal("has a fold with no weight")
        frame = Frame.of(whole, design.shift, has_scaler=self.has_scaler)
        equations = Equations(parts, frame, fit_intercept=self.model.fit_intercept)
        if equations.is_blurred.any():
            raise self.refusal("is given only rows that lie far out in some column")
        return equations

    def _products(self, design: Design, draw: Draw, pairs: Sequence[Split]) -> tuple[Array, ...]:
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

    def _scores_of(self, fitted: Any) -> Array:
        return np.asarray(fitted.mse_path_)

    def _tune(self, design: Design, draw: Draw) -> _Tuned:
        whole, trains, tests = self._products(
            design, draw, split_rows(self.model, draw, self.sample)
        )
        final, inner = self._equations(design, whole), self._equations(design, whole, trains)
        if not (tests[:, -1, -1] > 0).all():
            raise self.refusal("has a fold with no weight")
        grids, errors = self._grids(final), []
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

    def _grids(self, final: Equations) -> list[Array]:
        """For each L1 ratio. A grid of its own falls from the least penalty that keeps nothing."""
        if not self.makes_grid:
            return [self.grid] * len(self.l1_ratios)
        pull = np.abs(final.scatters[0, -1, :-1]).max() / final.totals[0]
        if not (pull > _LEAST_PULL and self.l1_ratios.all()):
            raise self.refusal("has no grid of penalties for this data")
        return [pull / l1_ratio * self.grid for l1_ratio in self.l1_ratios]

    def _paths(self, equations: Equations, alphas: Array, l1_ratio: float) -> Array:
        return equations.lines(self._solved(equations.elastic_net(self.model, alphas, l1_ratio)))


class RidgeCVKernel(_TunedKernel):
    """``RidgeCV``, by leaving out one row and its copies, or by folds."""

    def __init__(self, estimator: Any, sample: Sample) -> None:
        super().__init__(estimator, sample)
        model = self.model
        require_defaults(
            model, "alphas", "cv", "scoring", "fit_intercept", "gcv_mode", "store_cv_results"
        )
        require_known_splitter(model)
        self.alphas = np.array(model.alphas, np.float64, ndmin=1)
        self.scorer = Scorer(model, sample, default=_MSE if model.cv is None else None)

    def _scores_of(self, fitted: Any) -> Array:
        return np.array([fitted.best_score_])

    def _tune(self, design: Design, draw: Draw) -> _Tuned:
        if self.model.cv is not None:
            return self._by_folds(design, draw, folds(self.model, draw, self.sample))
        if draw.inner_cv is None or draw.inner_cv.clusters is None:
            return self._by_leaving_one_out(design, draw)
        cv = min(MOST_RIDGE_FOLDS, len(np.unique(draw.inner_cv.units(draw.rows))))
        return self._by_folds(design, draw, folds(self.model, draw, self.sample, cv=cv))

    def _by_folds(self, design: Design, draw: Draw, inner: Sequence[Fold]) -> _Tuned:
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
        choices = {"alpha": self.alphas[best]}
        return _Tuned(
            line=line, scores=means[best : best + 1], scales=final.scales, choices=choices
        )

    def _ridges(self, equations: Equations, alphas: Array) -> Array:
        coefs = [equations.ridge_in_any_units(alpha) for alpha in alphas.tolist()]
        return equations.lines(self._solved(np.concatenate(coefs, axis=1)))

    def _by_leaving_one_out(self, design: Design, draw: Draw) -> _Tuned:
        weights, rows = design.weights([draw]), np.flatnonzero(draw.counts)
        equations = self._equations(design, design.products([draw], weights))
        lines, residuals, unit_leverages = self._every_ridge(design, equations, rows)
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
        return _Tuned(
            line=lines[best],
            scores=scores[best : best + 1],
            scales=equations.scales,
            choices=choices,
        )

    def _every_ridge(self, design: Design, equations: Equations, rows: Array) -> tuple[Array, ...]:
        """For each penalty: its line, and the rows' residuals and leverages per unit of weight."""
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
        return lines, residuals, unit_leverages + self.model.fit_intercept / equations.totals[0]
