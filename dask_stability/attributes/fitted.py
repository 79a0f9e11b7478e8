"""Read a fitted estimator, through the pipelines, searches and selectors around its model."""

import json
from collections.abc import Collection
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.feature_selection import RFE
from sklearn.pipeline import Pipeline
from sklearn.utils import check_array

from dask_stability.attributes.base import (
    BEST_PARAMS,
    COEFFICIENTS,
    IMPORTANCES,
    SPLITS,
    Attributes,
    Names,
    Tree,
)
from dask_stability.attributes.margins import give_predictions
from dask_stability.attributes.names import changes_columns, names_after
from dask_stability.attributes.tuned import tuned_values
from dask_stability.attributes.wrappers import wrapped_model
from dask_stability.errors import RecordError
from dask_stability.study.plan import Array
from dask_stability.study.tables import Table, copy_of

_OTHERWISE = "For anything else, pass a function of the fitted model: record={'name': function}."


def read(model: Any, kinds: Collection[str], *, names: Names, points: Table) -> Attributes:
    """``names`` and ``points`` are as ``model`` gets them. `RecordError` says what it lacks."""
    found: dict[str, Any] = {"classes": getattr(model, "classes_", None)}
    if BEST_PARAMS in kinds:
        found[BEST_PARAMS] = _best_params(model)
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
    if not give_predictions(coefficients, final, _transformed(steps, points)):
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


def _best_params(model: Any) -> dict[str, Any]:
    if found := tuned_values(model):
        return found
    raise RecordError(
        f"record={BEST_PARAMS!r} needs a search, such as GridSearchCV, or a model that tunes "
        f"itself, such as LassoCV; {type(taken_apart(model)[1]).__name__} is neither, and no step "
        f"before it is. {_OTHERWISE}"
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
