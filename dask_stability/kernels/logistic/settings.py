"""An estimator's parameters, whichever release of scikit-learn spells them."""

from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.utils.class_weight import compute_class_weight

from dask_stability.errors import Unsupported
from dask_stability.inputs.sample import Sample
from dask_stability.kernels.base import unknown_value
from dask_stability.plan import Array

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


def penalty_of(model: Any) -> Penalty:
    kind = getattr(model, "penalty", "deprecated")
    if kind is None:
        return Penalty(0.0, 0.0)
    strength = 1 / float(model.C) if isinstance(model.C, Real) else float(model.alpha)
    l1_ratio = _L1_RATIOS.get(kind, float(model.l1_ratio or 0))
    return Penalty(strength, l1_ratio if strength else 0.0)


def paths_of(model: Any) -> list[list[Penalty]]:
    """The penalties that ``LogisticRegressionCV`` tries: a path for each L1 ratio."""
    given = model.alphas if isinstance(model.Cs, str) else model.Cs
    if isinstance(model.Cs, str):
        strengths = np.logspace(4, -4, given) if np.ndim(given) == 0 else np.asarray(given, float)
    else:
        Cs = np.logspace(-4, 4, given) if np.ndim(given) == 0 else np.asarray(given, float)
        if not (Cs > 0).all():
            raise unknown_value(model, "Cs")
        strengths = 1 / Cs
    ratios = [0.0] if isinstance(model.l1_ratios, str | None) else list(model.l1_ratios)
    if (kind := getattr(model, "penalty", "deprecated")) in _L1_RATIOS:
        ratios = [_L1_RATIOS[kind]] * len(ratios)
    return [[Penalty(float(strength), float(ratio)) for strength in strengths] for ratio in ratios]


def solver_of(model: Any, *, has_l1: bool) -> str:
    """What "auto" picks, given no more columns than rows."""
    if model.solver == "auto":
        return "newton-cd-gram" if has_l1 else "lbfgs"
    return str(model.solver)


def intercept_of(model: Any) -> float:
    """The value of the constant column, which only liblinear varies; 0 if there is none."""
    is_scaled = model.solver == "liblinear" and isinstance(model.intercept_scaling, Real)
    return float(model.fit_intercept * (model.intercept_scaling if is_scaled else 1))


class ClassWeights:
    """What ``class_weight`` makes each class weigh."""

    def __init__(self, model: Any, sample: Sample) -> None:
        assert sample.classes is not None
        self.sample, self.given = sample, model.class_weight
        self.fixed = np.ones(len(sample.classes))
        if isinstance(self.given, dict):
            self.fixed = compute_class_weight(self.given, classes=sample.classes, y=sample.classes)
            if not (self.fixed > 0).all():
                raise unknown_value(model, "class_weight")

    def __call__(self, counts: Array) -> Array:
        if not self.given:
            return self.fixed
        assert self.sample.target is not None
        weights = counts if self.sample.weights is None else counts * self.sample.weights
        totals = np.bincount(self.sample.target, weights, len(self.fixed))
        if self.given == "balanced":
            shares = np.count_nonzero(totals) * totals
            return np.divide(totals.sum(), shares, out=np.ones(len(totals)), where=totals > 0)
        if not totals.all():  # the estimator may then object to the dictionary
            raise Unsupported("a resample lacks a class that has a weight")
        return self.fixed
