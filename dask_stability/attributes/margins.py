"""Whether a model's coefficients are those by which it predicts."""

import inspect
from typing import Any

import numpy as np
from scipy import sparse

from dask_stability.study.plan import Array
from dask_stability.study.tables import Table

_ROUNDING = 1e-5  # relative; some models add up many terms in single precision


def give_predictions(coefficients: Array, model: Any, table: Table) -> bool:
    """Whether they give its margins, but for an intercept; or failing those, rank as it does."""
    if sparse.issparse(table):
        X = sparse.csr_array(table, dtype=np.float64, copy=True)
        X.data = np.nan_to_num(X.data)
    else:  # a linear booster skips a missing value
        X = np.nan_to_num(np.array(table, np.float64)).reshape(len(table), -1)
    scores = X @ coefficients.T
    if (margins := _margins(model, table)) is not None:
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


def _margins(model: Any, table: Table) -> Array | None:
    if hasattr(model, "decision_function"):
        return _columns(model.decision_function(table))
    if hasattr(model, "predict") and "output_margin" in inspect.signature(model.predict).parameters:
        return _columns(model.predict(table, output_margin=True))
    return None


def _columns(values: Any) -> Array:
    return np.asarray(values, np.float64).reshape(len(values), -1)


def _rank_classes(scores: Array, chances: Array) -> bool:
    """Each class's share of its own and the next one's chances must rise with their contrast."""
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
