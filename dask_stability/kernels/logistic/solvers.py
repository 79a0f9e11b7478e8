"""Each solver as the estimator calls it. A solver's loops are compiled only if it is used."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from math import ceil
from typing import Any

import numpy as np

from dask_stability.errors import Unsupported
from dask_stability.kernels.base import unknown_value
from dask_stability.kernels.logistic import lbfgs, liblinear_l1, liblinear_l2, newton, saga
from dask_stability.kernels.logistic.loss import room_for
from dask_stability.kernels.logistic.problem import Bag
from dask_stability.kernels.logistic.settings import (
    HAS_ALPHA,
    SAFE_ITERATIONS,
    Penalty,
    limits_of,
    solver_of,
)
from dask_stability.study.plan import Array
from dask_stability.study.resampling.seeds import SEED_LIMIT, legacy_stream


class Solver(ABC):
    name: str
    is_seeded = takes_sparse = False
    skips_zeros = False  # whether the estimator's solver makes even a dense table sparse
    has_exact_zeros = True  # whether the estimator's fit is all zeros wherever this one's is
    most_coefficients = np.inf
    typical_gain = 12.0

    def __init__(self, model: Any, kind: str) -> None:
        self.kind = kind
        self.tol, self.max_iter = limits_of(model)

    @abstractmethod
    def path(
        self, bag: Bag, penalties: Sequence[Penalty], coef: Array, *, whole: Bag
    ) -> Iterator[int]:
        """Move ``coef`` to the fit for each penalty in turn, and yield the iterations, or -1.

        ``bag`` is ``whole``, or an inner fold of it.
        """

    def fit(
        self, bag: Bag, penalties: Sequence[Penalty], *, whole: Bag, start: Array | None = None
    ) -> Array:
        """A row of coefficients for each penalty. Raise `Unsupported` if any is in doubt."""
        coef = bag.zeros() if start is None else start.copy()
        out = np.empty((len(penalties), len(coef)))
        for row, n_iterations in zip(
            out, self.path(bag, penalties, coef, whole=whole), strict=True
        ):
            if n_iterations < 0:
                raise Unsupported("the solver may not converge")
            row[:] = coef
        return out


class Lbfgs(Solver):
    name, takes_sparse = "lbfgs", True

    def __init__(self, model: Any, kind: str) -> None:
        super().__init__(model, kind)
        self.max_iter = int(SAFE_ITERATIONS * self.max_iter)

    def path(
        self, bag: Bag, penalties: Sequence[Penalty], coef: Array, *, whole: Bag
    ) -> Iterator[int]:
        data = bag.problem, bag.sparse, room_for(bag.problem)
        for penalty in penalties:
            yield lbfgs.minimise(*data, coef, penalty.l2, self.tol, self.max_iter)


class Newton(Solver):
    name, has_exact_zeros = "newton", False  # an intercept may be left with rounding
    most_coefficients = 300  # beyond, the estimator's BLAS catches up

    def path(
        self, bag: Bag, penalties: Sequence[Penalty], coef: Array, *, whole: Bag
    ) -> Iterator[int]:
        problem, descends = bag.problem, self.kind == "newton-cd-gram"
        n_copies = len(bag.draw.rows if bag.draw.given is None else bag.draw.given)
        if descends and n_copies < problem.n_predictors:
            raise Unsupported("with more columns than rows, the solver may be another")
        for penalty in penalties:
            free, n_intercepts = self._free(bag, is_penalised=penalty.strength > 0)
            yield newton.minimise(
                problem=problem,
                work=room_for(problem),
                coef=coef,
                free=free,
                n_intercepts=n_intercepts,
                l1=penalty.l1 / problem.total,
                l2=penalty.l2 / problem.total,
                n_copies=n_copies if descends else None,
                tol=self.tol,
                max_iter=self.max_iter,
            )

    @staticmethod
    def _free(bag: Bag, *, is_penalised: bool) -> tuple[Array, int]:
        """The coefficients that move, and how many are intercepts.

        Adding the same to every class changes nothing, so the last keeps what is not penalised.
        """
        places = np.arange(len(bag.zeros())).reshape(-1, bag.width)
        but_last, n_predictors = places[: max(1, len(places) - 1)], bag.problem.n_predictors
        intercepts = but_last[:, n_predictors:].ravel()
        slopes = (places if is_penalised else but_last)[:, :n_predictors].T.ravel()
        return np.concatenate([intercepts, slopes]), len(intercepts)


class Liblinear(Solver):
    """It starts each fit from zero, and counts rows as well as weighing them."""

    name, is_seeded, skips_zeros = "liblinear", True, True

    def path(
        self, bag: Bag, penalties: Sequence[Penalty], coef: Array, *, whole: Bag
    ) -> Iterator[int]:
        problem, draw = bag.problem, bag.draw
        copies = bag.copies if draw.given is None else np.sign(bag.copies)  # a member has weights
        n_copies, n_events = int(copies.sum()), int(copies @ problem.labels)
        tol = self.tol * min(n_events, n_copies - n_events) / n_copies
        seeds = np.empty(len(penalties), np.int64)
        if any(penalty.l1_ratio for penalty in penalties):
            seeds = legacy_stream(draw.seed).randint(SEED_LIMIT, size=len(penalties))
        for penalty, seed in zip(penalties, seeds.reshape(-1, 1), strict=True):
            C = 1 / penalty.strength
            coef[:] = 0
            if penalty.l1_ratio:
                yield liblinear_l1.minimise(problem, coef, C, tol, self.max_iter, n_copies, seed)
            else:
                yield liblinear_l2.minimise(problem, coef, C, tol, self.max_iter)


class Saga(Solver):
    name, is_seeded, typical_gain = "saga", True, 5.0
    _RESCALING = 1e-9  # the estimator applies its L2 decay once that has compounded to this

    def path(
        self, bag: Bag, penalties: Sequence[Penalty], coef: Array, *, whole: Bag
    ) -> Iterator[int]:
        problem, draw, n = bag.problem, bag.draw, len(bag.draw.rows)
        if bag.table.is_sparse or draw.given is not None or bag.copies.sum() != n:
            raise Unsupported("the solver treats sparse tables, and rows without weight, otherwise")
        table = np.zeros((len(bag.copies), ceil(bag.width / saga.LANES) * saga.LANES))
        table[:, : bag.width] = problem.columns.T
        weights = problem.weights / np.maximum(bag.copies, 1)
        places = (np.cumsum(draw.counts > 0) - 1)[draw.rows]
        if HAS_ALPHA:
            total, weights = problem.total, weights * (n / problem.total)
            longest = np.max(weights * _squared_lengths(bag))
        else:
            total, longest = n, _squared_lengths(whole).max()
        coefs, sums = np.zeros((2, len(problem.scores), table.shape[1]))
        coefs[:, : bag.width] = coef.reshape(-1, bag.width)
        memory = saga.Memory(
            coefs=coefs, sums=sums, residuals=np.zeros((n, len(coefs))), is_seen=np.zeros(n, bool)
        )
        seeds = legacy_stream(draw.seed).randint(1, SEED_LIMIT, size=len(penalties))
        for penalty, seed in zip(penalties, seeds.tolist(), strict=True):
            l1, l2 = penalty.l1 / total, penalty.l2 / total
            n_epochs = saga.minimise(
                table=table,
                labels=problem.labels,
                weights=weights,
                places=places,
                memory=memory,
                n_predictors=problem.n_predictors,
                step=self._step(longest, n, l1, l2),
                l1=l1,
                l2=l2,
                is_saga=self.kind == "saga",
                seed=seed,
                tol=self.tol,
                max_iter=self.max_iter,
            )
            coef[:] = coefs[:, : bag.width].ravel()
            yield n_epochs if np.isfinite(coef).all() else -1

    def _step(self, longest: float, n: int, l1: float, l2: float) -> float:
        if not longest > 0:
            raise Unsupported("the table holds only zeros")
        bound = longest / 4 + l2  # on any row's curvature
        step = 1 / (2 * bound + min(2 * n * l2, bound)) if self.kind == "saga" else 1 / bound
        if l1 and (decay := 1 - step * l2) < 1:
            period = int(np.log(self._RESCALING) / np.log(decay)) + 1
            if n % period == 0:
                raise Unsupported("the solver repeats steps if it rescales just as an epoch ends")
        return float(step)


def _squared_lengths(bag: Bag) -> Array:
    """Of each row, with its intercept."""
    return np.asarray(np.einsum("ji,ji->i", bag.problem.columns, bag.problem.columns))


_SOLVERS: dict[str, type[Solver]] = {
    "lbfgs": Lbfgs,
    "newton-cholesky": Newton,
    "newton-cd-gram": Newton,
    "liblinear": Liblinear,
    "sag": Saga,
    "saga": Saga,
}
_TAKES_L1 = "newton-cd-gram", "saga"  # in any ratio


def solver_for(model: Any, penalties: Sequence[Penalty], *, n_classes: int) -> Solver:
    """Raise `Unsupported` for another solver, or one that rejects these penalties or classes."""
    ratios = {penalty.l1_ratio for penalty in penalties}
    kind = solver_of(model, has_l1=any(ratios))
    if kind == "liblinear":
        is_known = n_classes == 2 and ratios <= {0, 1} and (HAS_ALPHA or len(ratios) == 1)
    else:
        is_known = kind in _SOLVERS and (kind in _TAKES_L1 or not any(ratios))
    needs_penalty = kind in ("liblinear", "newton-cd-gram")
    if not is_known or (needs_penalty and not all(penalty.strength for penalty in penalties)):
        raise unknown_value(model, "solver")
    return _SOLVERS[kind](model, kind)
