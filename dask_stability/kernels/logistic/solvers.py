"""An estimator's parameters, however its release spells them, and the solver that they call for.

A solver's loops are compiled only if it is used.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from math import ceil
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from sklearn.linear_model import LogisticRegression

from dask_stability.errors import Unsupported
from dask_stability.kernels.base import is_flag, unknown_value
from dask_stability.kernels.logistic import lbfgs, liblinear, newton, saga
from dask_stability.kernels.logistic.loss import room_for
from dask_stability.kernels.logistic.problem import LogitBag
from dask_stability.study.plan import Array
from dask_stability.study.resampling.base import SEED_LIMIT, legacy_stream

#: 1.10 names the penalty ``alpha``, and weighs rows in other ways than 1.9 did.
HAS_ALPHA = "alpha" in LogisticRegression().get_params()
#: A fit that needs more than this share of ``max_iter`` might have run out, and given a warning,
#: on a similar resample or with other rounding.
SAFE_ITERATIONS = 0.75
_L1_RATIOS = {"l1": 1.0, "l2": 0.0, None: 0.0}


class Penalty(NamedTuple):
    """Added to the summed loss: ``strength * (l1_ratio |w|_1 + (1 - l1_ratio) |w|^2 / 2)``."""

    strength: float
    l1_ratio: float

    @property
    def l1(self) -> float:
        return self.strength * self.l1_ratio

    @property
    def l2(self) -> float:
        return self.strength * (1 - self.l1_ratio)


def _strength(model: Any, name: str, value: Any) -> float:
    """The penalty for a C or an alpha. A search may try values that the estimator rejects."""
    if isinstance(value, Real):
        number, is_inverse = float(value), name.startswith("C")
        if is_inverse and number > 0:
            return 1 / number
        if not is_inverse and 0 <= number < np.inf:
            return number
    raise unknown_value(model, name)


def _l1_ratio(model: Any, name: str, value: Any) -> float:
    """The L1 share of the penalty. In scikit-learn 1.9, ``penalty`` overrules it if set."""
    kind = getattr(model, "penalty", "deprecated")
    if kind not in (*_L1_RATIOS, "deprecated") and (kind, model.solver) != ("elasticnet", "saga"):
        raise unknown_value(model, "penalty")
    if value is None and not HAS_ALPHA and kind != "elasticnet":
        value = 0.0
    if not (isinstance(value, Real) and 0 <= float(value) <= 1):
        raise unknown_value(model, name)
    return _L1_RATIOS.get(kind, float(value))


def _spelling(model: Any, *, old: str, new: str) -> str:
    """Which of two parameters gives the strength."""
    if not HAS_ALPHA:
        return old
    if isinstance(getattr(model, old), str):
        return new
    if not np.array_equal(getattr(model, new), getattr(type(model)(), new)):
        raise unknown_value(model, new)
    return old


def penalty_of(model: Any) -> Penalty:
    name = _spelling(model, old="C", new="alpha")
    strength = _strength(model, name, getattr(model, name))
    if getattr(model, "penalty", "deprecated") is None:
        strength = 0.0
    return Penalty(strength, _l1_ratio(model, "l1_ratio", model.l1_ratio))


def paths_of(model: Any) -> list[list[Penalty]]:
    """The penalties that a model tries: a path for each L1 ratio, or just its own one."""
    if type(model) is LogisticRegression:
        return [[penalty_of(model)]]
    name = _spelling(model, old="Cs", new="alphas")
    values = getattr(model, name)
    if isinstance(values, Integral):
        first, last = (-4, 4) if name == "Cs" else (4, -4)  # the estimator's grid, strongest first
        values = np.logspace(first, last, max(0, int(values)))
    ratios: Any = [None] if isinstance(model.l1_ratios, str | None) else model.l1_ratios
    for given, parameter in (values, name), (ratios, "l1_ratios"):
        if np.ndim(given) != 1 or not len(given):
            raise unknown_value(model, parameter)
    strengths = [_strength(model, name, value) for value in values]
    ratios = [_l1_ratio(model, "l1_ratios", ratio) for ratio in ratios]
    return [[Penalty(strength, ratio) for strength in strengths] for ratio in ratios]


def limits_of(model: Any) -> tuple[float, int]:
    """``tol`` and ``max_iter``."""
    for name, kind in ("tol", Real), ("max_iter", Integral):
        if not (isinstance(getattr(model, name), kind) and getattr(model, name) >= 0):
            raise unknown_value(model, name)
    return float(model.tol), int(model.max_iter)


def intercept_of(model: Any) -> float:
    """The value of the constant column, which only liblinear varies; 0 if there is none."""
    is_scaled = model.solver == "liblinear" and isinstance(model.intercept_scaling, Real)
    if not is_flag(model.fit_intercept):
        raise unknown_value(model, "fit_intercept")
    if isinstance(model.intercept_scaling, Real) and not float(model.intercept_scaling) > 0:
        raise unknown_value(model, "intercept_scaling")
    if not model.fit_intercept:
        return 0.0
    return float(model.intercept_scaling) if is_scaled else 1.0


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
    def path(self, bag: LogitBag, penalties: Sequence[Penalty], coef: Array) -> Iterator[int]:
        """Move ``coef`` to the fit for each penalty in turn, and yield the iterations, or -1."""

    def fit(self, bag: LogitBag, penalties: Sequence[Penalty], start: Array | None = None) -> Array:
        """A row of coefficients for each penalty. Raise `Unsupported` if any is in doubt."""
        coef = np.zeros(len(bag.problem.scores) * bag.width) if start is None else start.copy()
        out = np.empty((len(penalties), len(coef)))
        for row, n_iterations in zip(out, self.path(bag, penalties, coef), strict=True):
            if n_iterations < 0:
                raise Unsupported("the solver may not converge")
            row[:] = coef
        return out


class Lbfgs(Solver):
    name, takes_sparse = "lbfgs", True

    def __init__(self, model: Any, kind: str) -> None:
        super().__init__(model, kind)
        self.max_iter = int(SAFE_ITERATIONS * self.max_iter)

    def path(self, bag: LogitBag, penalties: Sequence[Penalty], coef: Array) -> Iterator[int]:
        data = bag.problem, bag.sparse, room_for(bag.problem)
        for penalty in penalties:
            yield lbfgs.minimise(*data, coef, penalty.l2, self.tol, self.max_iter)


class Newton(Solver):
    name, has_exact_zeros = "newton", False  # an intercept may be left with rounding
    most_coefficients = 300  # beyond, the estimator's BLAS catches up

    def path(self, bag: LogitBag, penalties: Sequence[Penalty], coef: Array) -> Iterator[int]:
        problem, descends = bag.problem, self.kind == "newton-cd-gram"
        n_copies = len(bag.draw.rows if bag.draw.given is None else bag.draw.given)
        if descends and n_copies < problem.n_predictors:
            raise Unsupported("with more columns than rows, the solver may be another")
        # Adding the same to every class changes nothing, so the last class's coefficients move only
        # if they are penalised.
        places = np.arange(len(coef)).reshape(-1, bag.width)
        but_last = places[: max(1, len(places) - 1)]
        intercepts = but_last[:, problem.n_predictors :].ravel()
        for penalty in penalties:
            slopes = (places if penalty.strength > 0 else but_last)[:, : problem.n_predictors]
            yield newton.minimise(
                problem=problem,
                work=room_for(problem),
                coef=coef,
                free=np.concatenate([intercepts, slopes.T.ravel()]),
                n_intercepts=len(intercepts),
                l1=penalty.l1 / problem.total,
                l2=penalty.l2 / problem.total,
                n_copies=n_copies if descends else None,
                tol=self.tol,
                max_iter=self.max_iter,
            )


class Liblinear(Solver):
    """LIBLINEAR starts each fit from zero, and counts rows as well as weighing them."""

    name, is_seeded, skips_zeros = "liblinear", True, True

    def path(self, bag: LogitBag, penalties: Sequence[Penalty], coef: Array) -> Iterator[int]:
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
                yield liblinear.minimise_l1(problem, coef, C, tol, self.max_iter, n_copies, seed)
            else:
                yield liblinear.minimise_l2(problem, coef, C, tol, self.max_iter)


class Saga(Solver):
    name, is_seeded, typical_gain = "saga", True, 5.0
    _RESCALING = 1e-9  # the estimator applies its L2 decay once that has compounded to this

    def path(self, bag: LogitBag, penalties: Sequence[Penalty], coef: Array) -> Iterator[int]:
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
            total, longest = n, _squared_lengths(bag.whole or bag).max()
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


def _squared_lengths(bag: LogitBag) -> Array:
    """Each row's squared length, with its intercept."""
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
    if (kind := str(model.solver)) == "auto":  # as it picks, given no more columns than rows
        kind = "newton-cd-gram" if any(ratios) else "lbfgs"
    if kind == "liblinear":
        is_known = n_classes == 2 and ratios <= {0, 1} and (HAS_ALPHA or len(ratios) == 1)
    else:
        is_known = kind in _SOLVERS and (kind in _TAKES_L1 or not any(ratios))
    needs_penalty = kind in ("liblinear", "newton-cd-gram")
    if not is_known or (needs_penalty and not all(penalty.strength for penalty in penalties)):
        raise unknown_value(model, "solver")
    return _SOLVERS[kind](model, kind)
