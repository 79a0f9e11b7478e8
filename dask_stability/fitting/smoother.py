"""Degrees of freedom and leverage of a fitted linear member, which the GCV family needs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse
from scipy.optimize import brentq
from sklearn.linear_model import ElasticNet, Lasso, LinearRegression, Ridge
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import TargetEncoder
from sklearn.utils import check_array

from dask_stability.kernels.linear import cholesky
from dask_stability.study.plan import Array
from dask_stability.study.tables import Table

_LINEAR = LinearRegression, Ridge, Lasso, ElasticNet
_ROUNDING = 1e-9  # of a sum of leverages, which is the number of rows if a member interpolates
_BLIND_TO_Y = tuple(
    f"sklearn.{name}"
    for name in ("preprocessing", "decomposition", "kernel_approximation", "impute")
)


def kind_of(member: Any) -> str | None:
    """Where a member's degrees of freedom come from: "hook", "linear" or nowhere."""
    if hasattr(member, "get_gcv_input"):
        return "hook"
    return "linear" if _is_linear(member) else None


def gcv_inputs(ensemble: Any, number: int, X: Table, y: Array, rows: Array) -> dict[str, Array]:
    """What GCV needs of one member of a fitted bagging ensemble, which drew ``rows`` of X."""
    member, counts = ensemble.estimators_[number], np.bincount(rows, minlength=len(y))
    X = check_array(X, accept_sparse="csr", dtype=None, ensure_all_finite=False)
    X, distinct = X[:, ensemble.estimators_features_[number]], np.flatnonzero(counts)
    per_row = np.zeros(y.shape)
    if kind_of(member) == "hook":
        df, per_row[distinct] = _hook_adjustment(member, X[rows], y[rows], rows)
        return {"df": np.array(df), "adjustment": per_row}
    found = _member_leverage(member, X[distinct], counts[distinct].astype(np.float64))
    per_row[distinct] = found.reshape(per_row[distinct].shape)
    return from_leverage(per_row, counts)


def stack_members(each: Sequence[dict[str, Array]]) -> dict[str, Array]:
    """The members' inputs to GCV, a member to a row."""
    return {name: np.array([member[name] for member in each]) for name in each[0]}


def from_leverage(leverage: Array, counts: Array) -> dict[str, Array]:
    df = np.asarray(leverage.sum(axis=0))
    steps = [_trace_step(counts, one) for one in np.atleast_1d(df)]
    return {"leverage": leverage, "df": df, "trace_step": np.reshape(steps, df.shape)}


def _is_linear(member: Any) -> bool:
    """Whether predictions are a known linear map of y, once the active columns are fixed."""
    if isinstance(member, Pipeline):
        return _is_linear(member[-1]) and all(_ignores_y(step) for _, step in member.steps[:-1])
    return type(member) in _LINEAR


def _ignores_y(step: Any) -> bool:
    if step is None or isinstance(step, str):
        return True
    if hasattr(step, "transformers"):
        return all(_ignores_y(inner) for _, inner, _ in step.transformers)
    if isinstance(step, Pipeline):
        return all(_ignores_y(inner) for _, inner in step.steps)
    return type(step).__module__.startswith(_BLIND_TO_Y) and not isinstance(step, TargetEncoder)


def _member_leverage(member: Any, X: Table, weights: Array) -> Array:
    """The leverage of each distinct row of X, all its copies together: one column per output."""
    while isinstance(member, Pipeline):
        X, member = member[:-1].transform(X) if len(member) > 1 else X, member[-1]
    X = np.asarray(X.toarray() if sparse.issparse(X) else X, np.float64)
    total, coefs = weights.sum(), np.atleast_2d(member.coef_)
    if member.fit_intercept:
        X = X - weights @ X / total
    Z = X * np.sqrt(weights)[:, None]
    penalties = np.broadcast_to(getattr(member, "alpha", 0.0), len(coefs))
    selects = member.positive or getattr(member, "l1_ratio", 0) > 0
    if isinstance(member, ElasticNet):
        penalties = penalties * total * (1 - member.l1_ratio)
    columns = [
        cholesky.leverages(Z[:, coef != 0] if selects else Z, penalty)
        for coef, penalty in zip(coefs, penalties, strict=True)
    ]
    of_intercept = weights[:, None] / total if member.fit_intercept else 0.0
    return np.column_stack(columns) + of_intercept


def _trace_step(curvatures: Array, df: float) -> float:
    """Solve ``sum(c t / (1 + c t)) = df`` for t; infinite if the member interpolates its rows."""
    values, counts = np.unique(curvatures[curvatures > 0], return_counts=True)
    if df <= 0:
        return 0.0
    if df >= counts.sum() * (1 - _ROUNDING):
        return np.inf
    upper = 2 * df / (counts.sum() - df) / values[0]
    step = brentq(lambda t: counts @ (values * t / (1 + values * t)) - df, 0, upper, xtol=1e-15)
    return float(step)


def _hook_adjustment(member: Any, X: Table, y: Array, rows: Array) -> tuple[float, Array]:
    """Return a member's df, and what each of its distinct rows adds to its residual.

    The member's ``get_gcv_input`` gives, on the drawn rows, residuals, the loss's derivative, the
    degrees of freedom and the trace of that derivative's Jacobian.
    """
    residuals, scores, df, trace = member.get_gcv_input(X, y)
    _, first, weights = np.unique(rows, return_index=True, return_counts=True)
    residuals, scores = np.ravel(residuals)[first], np.ravel(scores)[first]
    if df == 0:
        step = 0.0
    elif trace <= 0:
        step = np.inf
    elif weights.max() == 1:
        step = df / trace
    else:  # repeats need the derivative's own slope, which its values at the residuals trace out
        grid, at, place = np.unique(residuals, return_index=True, return_inverse=True)
        step = _trace_step(weights * np.gradient(scores[at], grid)[place], df)
    adjustment = step * weights * scores if np.isfinite(step) else np.full(len(first), np.inf)
    return float(df), adjustment
