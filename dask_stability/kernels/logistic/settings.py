"""An estimator's parameters, whichever release of scikit-learn spells them."""

from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from sklearn.linear_model import LogisticRegression

from dask_stability.errors import Unsupported
from dask_stability.kernels.base import unknown_value
from dask_stability.kernels.class_weights import balancing, looked_up
from dask_stability.study.plan import Array
from dask_stability.study.sample import Sample

#: 1.10 names the penalty ``alpha``, and weighs rows in other ways than 1.9 did.
HAS_ALPHA = "alpha" in LogisticRegression().get_params()
#: A fit that needs more than this share of ``max_iter`` might have run out, and given a warning,
#: on a similar resample or with other rounding.
SAFE_ITERATIONS = 0.75
_L1_RATIOS = {"l1": 1.0, "l2": 0.0, None: 0.0}


class Penalty(NamedTuple):
    """Beside the summed loss: ``strength * (l1_ratio |w|_1 + (1 - l1_ratio) |w|^2 / 2)``."""

    strength: float
    l1_ratio: float

    @property
    def l1(self) -> float:
        return self.strength * self.l1_ratio

    @property
    def l2(self) -> float:
        return self.strength * (1 - self.l1_ratio)


def _strength(model: Any, name: str, value: Any) -> float:
    """From a C or an alpha. A search may try values that the estimator rejects."""
    if isinstance(value, Real):
        number, is_inverse = float(value), name.startswith("C")
        if is_inverse and number > 0:
            return 1 / number
        if not is_inverse and 0 <= number < np.inf:
            return number
    raise unknown_value(model, name)


def _l1_ratio(model: Any, name: str, value: Any) -> float:
    """1.9's ``penalty``, if it is set, overrules the ratio."""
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
    """The penalties that ``LogisticRegressionCV`` tries: a path for each L1 ratio."""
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


def solver_of(model: Any, *, has_l1: bool) -> str:
    """What "auto" picks, given no more columns than rows."""
    if model.solver == "auto":
        return "newton-cd-gram" if has_l1 else "lbfgs"
    return str(model.solver)


def limits_of(model: Any) -> tuple[float, int]:
    """``tol`` and ``max_iter``."""
    for name, kind in ("tol", Real), ("max_iter", Integral):
        if not (isinstance(getattr(model, name), kind) and getattr(model, name) >= 0):
            raise unknown_value(model, name)
    return float(model.tol), int(model.max_iter)


def intercept_of(model: Any) -> float:
    """The value of the constant column, which only liblinear varies; 0 if there is none."""
    is_scaled = model.solver == "liblinear" and isinstance(model.intercept_scaling, Real)
    if not isinstance(model.fit_intercept, bool | np.bool_):
        raise unknown_value(model, "fit_intercept")
    if isinstance(model.intercept_scaling, Real) and not float(model.intercept_scaling) > 0:
        raise unknown_value(model, "intercept_scaling")
    if not model.fit_intercept:
        return 0.0
    return float(model.intercept_scaling) if is_scaled else 1.0


class ClassWeights:
    """What ``class_weight`` makes each class weigh."""

    def __init__(self, model: Any, sample: Sample) -> None:
        assert sample.classes is not None
        self.sample, self.given = sample, model.class_weight
        self.fixed = np.ones(len(sample.classes))
        if isinstance(self.given, dict):
            self.fixed = looked_up(self.given, sample.classes)
        if not (self.fixed > 0).all() or (isinstance(self.given, str) and self.given != "balanced"):
            raise unknown_value(model, "class_weight")

    def __call__(self, counts: Array) -> Array:
        if not self.given:
            return self.fixed
        assert self.sample.target is not None
        weights = counts if self.sample.weights is None else counts * self.sample.weights
        totals = np.bincount(self.sample.target, weights, len(self.fixed))
        if self.given == "balanced":
            return balancing(totals, if_absent=1.0)
        if not totals.all():  # the estimator may then object to the dictionary
            raise Unsupported("a resample lacks a class that has a weight")
        return self.fixed
