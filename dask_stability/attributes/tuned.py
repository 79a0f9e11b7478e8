"""The values that a fitted model chose for itself, and how they are written down."""

import json
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
from sklearn import linear_model
from sklearn.compose import ColumnTransformer
from sklearn.feature_selection import RFECV, SelectFromModel
from sklearn.model_selection import TunedThresholdClassifierCV
from sklearn.pipeline import FeatureUnion, Pipeline

from dask_stability.attributes.wrappers import wrapped_model
from dask_stability.study.disclosure import shown, spell
from dask_stability.study.fingerprint import describe
from dask_stability.study.parts import assign, fresh, is_search, seeds

#: The attributes in which each class that tunes itself keeps its choices, where it has them.
_CHOICES: dict[Any, tuple[str, ...]] = {
    (linear_model.LassoCV, linear_model.MultiTaskLassoCV, linear_model.LassoLarsIC): ("alpha_",),
    (linear_model.RidgeCV, linear_model.RidgeClassifierCV, linear_model.LarsCV): ("alpha_",),
    (linear_model.ElasticNetCV, linear_model.MultiTaskElasticNetCV): ("alpha_", "l1_ratio_"),
    linear_model.OrthogonalMatchingPursuitCV: ("n_nonzero_coefs_",),
    RFECV: ("n_features_",),
    TunedThresholdClassifierCV: ("best_threshold_",),
}
#: A kernel's penalties round otherwise than the estimator's, and equal values should tally.
_DIGITS = 12
_NEARLY_ZERO = 1e-12  # what rounding may leave of a zero


def tuned_values(model: Any) -> dict[str, Any]:
    """By the name of the parameter. Those of a step before the final model start with its name."""
    if isinstance(model, Pipeline):
        return _of_steps(model.steps[:-1]) | tuned_values(model.steps[-1][1])
    if isinstance(model, ColumnTransformer):
        return _of_steps(model.transformers_)
    if isinstance(model, FeatureUnion):
        return _of_steps(model.transformer_list)
    inner = model.estimator_ if isinstance(model, SelectFromModel) else wrapped_model(model)
    own = dict(model.best_params_) if is_search(model) else _own_choices(model)
    return own if inner is None else tuned_values(inner) | own


def _of_steps(steps: Any) -> dict[str, Any]:
    return {
        f"{name}__{parameter}": value
        for name, step, *_ in steps
        for parameter, value in tuned_values(step).items()
    }


def _own_choices(model: Any) -> dict[str, Any]:
    attributes = next((names for kind, names in _CHOICES.items() if isinstance(model, kind)), ())
    if isinstance(model, linear_model.LogisticRegressionCV):
        attributes = tuple(f"{name}_" for name in logistic_choices(model))
    found = {}
    for attribute in attributes:
        values = np.ravel(getattr(model, attribute))  # some repeat it for each class or output
        name = attribute.removeprefix("best_").removesuffix("_")
        found[name] = rounded(values[0]) if (values == values[0]).all() else values.tolist()
    return found


def logistic_choices(model: Any) -> tuple[str, ...]:
    """The penalty as the installed release names it, and the L1 ratio if there is a choice."""
    strength = "alpha" if hasattr(model, "alphas") else "C"
    return (strength, "l1_ratio") if np.size(model.l1_ratios) > 1 else (strength,)


def rounded(value: Any) -> float:
    return float(f"{value:.{_DIGITS}g}")


def as_texts(params: Mapping[str, Any]) -> dict[str, str]:
    """Each value as a store may show it."""
    return {name: _as_text(name, value) for name, value in params.items()}


def _as_text(name: str, value: Any) -> str:
    if isinstance(value, Real):
        return repr(value.item() if isinstance(value, np.generic) else value)
    if open_seeds := seeds(value):  # an estimator, whose seeds differ from refit to refit
        value = fresh(value)
        for path in open_seeds:
            assign(value, path, None)
    return spell(value, shown(describe({name: value}), is_cell=True), name)


def same_texts(first: Mapping[str, str], second: Mapping[str, str], *, share: float) -> bool:
    """Numbers may differ by this share of their size, and any other text not at all."""
    return first.keys() == second.keys() and all(
        text == second[name] or _are_close_numbers(text, second[name], share)
        for name, text in first.items()
    )


def _are_close_numbers(first: str, second: str, share: float) -> bool:
    try:
        one, other = (np.array(json.loads(text), np.float64) for text in (first, second))
        return np.allclose(one, other, rtol=share, atol=_NEARLY_ZERO, equal_nan=True)
    except (TypeError, ValueError):
        return False
