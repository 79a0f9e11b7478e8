"""Read a fitted estimator, through the pipelines, searches and selectors around its model."""

import json
from collections.abc import Collection, Mapping
from inspect import signature
from numbers import Real
from typing import Any

import numpy as np
from scipy import sparse
from sklearn import linear_model
from sklearn.compose import ColumnTransformer
from sklearn.feature_selection import RFE, RFECV, SelectFromModel
from sklearn.model_selection import TunedThresholdClassifierCV
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.utils import check_array

from dask_stability.attributes import (
    BEST_PARAMS,
    COEFFICIENTS,
    IMPORTANCES,
    SPLITS,
    Attributes,
    Names,
    Tree,
)
from dask_stability.attributes.names import changes_columns, names_after, wrapped_model
from dask_stability.errors import RecordError
from dask_stability.study.disclosure import shown, spell
from dask_stability.study.fingerprint import describe
from dask_stability.study.parts import assign, fresh, is_search, seeds
from dask_stability.study.plan import Array
from dask_stability.study.tables import Table, copy_of

_ROUNDING = 1e-5  # relative; some models add up many terms in single precision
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
_OTHERWISE = "For anything else, pass a function of the fitted model: record={'name': function}."


def read(model: Any, kinds: Collection[str], *, names: Names, points: Table) -> Attributes:
    """Read these kinds, or raise `RecordError`. ``names`` and ``points`` are the model's input."""
    found: dict[str, Any] = {"classes": getattr(model, "classes_", None)}
    if BEST_PARAMS in kinds:
        found[BEST_PARAMS] = tuned_values(model)
        if not found[BEST_PARAMS]:
            raise RecordError(
                f"record={BEST_PARAMS!r} needs a search, such as GridSearchCV, or a model that "
                f"tunes itself, such as LassoCV; {type(taken_apart(model)[1]).__name__} is "
                f"neither, and no step before it is. {_OTHERWISE}"
            )
    if set(kinds) - {BEST_PARAMS}:
        steps, final = taken_apart(model)
        found["names"] = names = names_after(steps, names, next_step=final)
    if COEFFICIENTS in kinds:
        found[COEFFICIENTS] = _coefficients(final, len(names))
    if IMPORTANCES in kinds:
        found[IMPORTANCES] = _importances(final, len(names))
    if SPLITS in kinds:
        found[SPLITS] = _tree(steps, final, points)
    return Attributes(**found)


def check_coefficients(model: Any, *, names: Names, points: Table) -> None:
    """An attribute called ``coef_`` may be laid out in any way, so compare it with predictions."""
    steps, final = taken_apart(model)
    coefficients = _coefficients(final, len(names_after(steps, names, next_step=final)))
    if not _give_predictions(coefficients, final, _transformed(steps, points)):
        raise RecordError(
            f"The coef_ of {type(final).__name__}, times the columns that it is given, does not "
            f"match its predictions, so the values may belong to other columns. {_OTHERWISE}"
        )


def _transformed(steps: list[Any], points: Table) -> Table:
    points = copy_of(points)  # a step with copy=False would change them
    for step in steps:
        points = step.transform(points)
    return points


def taken_apart(model: Any) -> tuple[list[Any], Any]:
    """The fitted steps that the columns pass through, and the model that they then reach."""
    steps: list[Any] = []
    if isinstance(model, Pipeline):
        *steps, inner = (step for _, step in model.steps)
    elif (inner := wrapped_model(model)) is None:
        return [], model
    elif isinstance(model, RFE):  # which selects the columns that it hands on
        steps = [model]
    later_steps, final = taken_apart(inner)
    return [*filter(changes_columns, steps), *later_steps], final


def _lacks(model: Any, kind: str, attribute: str) -> RecordError:
    has = {COEFFICIENTS: "coef_", IMPORTANCES: "feature_importances_", SPLITS: "tree_"}
    offered = [repr(other) for other, name in has.items() if other != kind and hasattr(model, name)]
    advice = f"It can record {' or '.join(offered)}. " if offered else ""
    return RecordError(
        f"record={kind!r} needs a model with {attribute}, but {type(model).__name__} has none. "
        f"{advice}{_OTHERWISE}"
    )


def _coefficients(model: Any, n_columns: int) -> Array:
    if not hasattr(model, "coef_"):
        raise _lacks(model, COEFFICIENTS, "coef_")
    if hasattr(model, "decision_function_shape") and len(model.classes_) > 2:
        raise RecordError(
            f"{type(model).__name__} has coefficients for each pair of classes, and not for each "
            f"class. {_OTHERWISE}"
        )
    if hasattr(model, "get_booster"):  # XGBoost, whose coef_ mixes up classes and columns
        [booster] = model.get_booster().get_dump(dump_format="json")
        return np.array(json.loads(booster)["weight"], float).reshape(n_columns, -1).T
    values = np.array(model.coef_.toarray() if sparse.issparse(model.coef_) else model.coef_, float)
    if values.size == n_columns:
        return values.reshape(1, n_columns)
    if values.ndim != 2 or values.shape[1] != n_columns:
        raise _misshapen(model, "coef_", values, n_columns)
    return values


def _importances(model: Any, n_columns: int) -> Array:
    try:
        values = np.array(model.feature_importances_, float)
    except (AttributeError, NotImplementedError):
        raise _lacks(model, IMPORTANCES, "feature_importances_") from None
    if values.shape != (n_columns,):
        raise _misshapen(model, "feature_importances_", values, n_columns)
    return values


def _misshapen(model: Any, attribute: str, values: Array, n_columns: int) -> RecordError:
    return RecordError(
        f"The {attribute} of {type(model).__name__} has shape {values.shape}, which does not suit "
        f"its {n_columns} columns. {_OTHERWISE}"
    )


def _tree(steps: list[Any], model: Any, points: Table) -> Tree:
    if not hasattr(getattr(model, "tree_", None), "children_left"):
        raise _lacks(model, SPLITS, "tree_, as a single decision tree has")
    tree, points = model.tree_, _transformed(steps, points)
    points = check_array(points, dtype=np.float32, accept_sparse="csr", ensure_all_finite=False)
    return Tree(
        column=tree.feature,
        threshold=tree.threshold,
        left=tree.children_left,
        right=tree.children_right,
        leaves=tree.apply(points),
    )


def _give_predictions(coefficients: Array, model: Any, table: Table) -> bool:
    """Whether coefficients give a model's margins up to a constant; or else rank as it does."""
    if sparse.issparse(table):
        X = sparse.csr_array(table, dtype=np.float64, copy=True)
        X.data = np.nan_to_num(X.data)
    else:  # a linear booster skips a missing value
        X = np.nan_to_num(np.array(table, np.float64)).reshape(len(table), -1)
    scores, margins = X @ coefficients.T, None
    if hasattr(model, "decision_function"):
        margins = _columns(model.decision_function(table))
    elif hasattr(model, "predict") and "output_margin" in signature(model.predict).parameters:
        margins = _columns(model.predict(table, output_margin=True))
    if margins is not None:
        sizes = (abs(X) @ np.abs(coefficients).T).max() + np.abs(margins).max()
        is_alike = margins.shape == scores.shape
        return is_alike and bool(np.ptp(margins - scores, axis=0).max() <= _ROUNDING * sizes)
    if hasattr(model, "predict_proba"):
        return _rank_classes(scores, _columns(model.predict_proba(table)))
    if not hasattr(model, "predict"):
        return False
    predictions = model.predict(table)
    if hasattr(model, "classes_"):
        return _rank_classes(scores, np.equal.outer(predictions, model.classes_).astype(float))
    # The link is unknown, and may fall, as from a survival time to a risk.
    return _rise_with(scores, _columns(predictions)) or _rise_with(-scores, _columns(predictions))


def _columns(values: Any) -> Array:
    return np.asarray(values, np.float64).reshape(len(values), -1)


def _rank_classes(scores: Array, chances: Array) -> bool:
    """Whether each class's odds against the one before rise with the difference in their scores."""
    if scores.shape[1] == 1:
        scores = np.column_stack([np.zeros(len(scores)), scores])
    if scores.shape != chances.shape:
        return False
    for k in range(1, scores.shape[1]):
        both = chances[:, k] + chances[:, k - 1]
        rows = both > _ROUNDING
        contrasts, shares = (scores[:, k] - scores[:, k - 1])[rows], chances[rows, k] / both[rows]
        if rows.any() and not _rise_with(contrasts[:, None], shares[:, None]):
            return False
    return True


def _rise_with(scores: Array, values: Array) -> bool:
    if scores.shape != values.shape:
        return False
    falls = -np.diff(np.take_along_axis(values, scores.argsort(axis=0), axis=0), axis=0)
    return bool((falls <= _ROUNDING * np.abs(values).max(axis=0)).all())


def tuned_values(model: Any) -> dict[str, Any]:
    """The chosen values by parameter. Those of a step before the final model have its prefix."""
    if isinstance(model, Pipeline):
        steps, inner = model.steps[:-1], model.steps[-1][1]
    elif isinstance(model, ColumnTransformer):
        steps, inner = model.transformers_, None
    elif isinstance(model, FeatureUnion):
        steps, inner = model.transformer_list, None
    else:
        steps = []
        inner = model.estimator_ if isinstance(model, SelectFromModel) else wrapped_model(model)
    found = {
        f"{name}__{parameter}": value
        for name, step, *_ in steps
        for parameter, value in tuned_values(step).items()
    }
    if inner is not None:
        found |= tuned_values(inner)
    if is_search(model):
        return found | dict(model.best_params_)
    attributes = next((names for kind, names in _CHOICES.items() if isinstance(model, kind)), ())
    if isinstance(model, linear_model.LogisticRegressionCV):
        attributes = tuple(f"{name}_" for name in logistic_choices(model))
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
    if first.keys() != second.keys():
        return False
    differing = [(text, second[name]) for name, text in first.items() if text != second[name]]
    try:
        numbers = ([np.array(json.loads(text), np.float64) for text in pair] for pair in differing)
        return all(
            np.allclose(one, other, rtol=share, atol=_NEARLY_ZERO, equal_nan=True)
            for one, other in numbers
        )
    except (TypeError, ValueError):  # text that is not a number, or a list of them
        return False
