"""Keep all copies of a row, or of a cluster, on one side of a model's own cross-validation.

A resample repeats rows. With copies on both sides of an inner split, validation rewards memorising
them, tuning picks far too flexible a model, and instability comes out several times too high.
"""

import inspect
from collections.abc import Iterator
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn import model_selection as ms
from sklearn.base import is_classifier
from sklearn.linear_model import RidgeClassifierCV, RidgeCV
from sklearn.multioutput import ClassifierChain, RegressorChain
from sklearn.preprocessing import TargetEncoder

from dask_stability.errors import warn
from dask_stability.study.follow_up import is_records
from dask_stability.study.parts import (
    OwnSearch,
    Path,
    assign,
    extend,
    follow,
    parts,
    restore_class,
    tried_values,
)
from dask_stability.study.plan import Array
from dask_stability.study.resampling.splits import (
    MOST_RIDGE_FOLDS,
    Split,
    split_together,
    splitter_for,
)
from dask_stability.study.tables import as_table, take

#: By these words a run's warnings show that copies may lie on both sides of a split after all.
UNTRACED = "cannot be traced to the training rows"
_ROUNDING = 1e-7  # as a share of the largest hash: a transformer may round copies differently
_NO_ROW = -1  # the source of a row that cannot be traced
_FOR_MISSING = 0.37  # stands for NaN in a hash; any value that data seldom hold would do
_SQUASH = 20  # an arcsinh over this is in tanh's steep part for values up to about 1e8


def _can_be_replaced(part: Any, cv: Any) -> bool:
    """Whether ``cv`` splits rows. "prefit" does not, nor does a chain's None."""
    if hasattr(part, "get_n_splits"):  # a repeating splitter's own ``cv`` is what it repeats
        return False
    if isinstance(part, OwnSearch):  # even its named methods, such as out-of-bag, hold rows out
        return True
    if isinstance(cv, str) or (cv is None and isinstance(part, ClassifierChain | RegressorChain)):
        return False
    return hasattr(cv, "get_n_splits") or any(  # scikit-learn's ``cv`` takes any splitter
        base.__module__.startswith("sklearn.") and "cv" in inspect.signature(base).parameters
        for base in type(part).__mro__
    )


def tuned_steps(estimator: Any) -> list[Path]:
    """Return the paths of the steps whose splits can be replaced."""
    return [
        path
        for path, part, params in parts(estimator)
        if "cv" in params and _can_be_replaced(part, params["cv"])
    ]


class Origins:
    """Which source row each row is a copy of, in a resample and in its inner training folds.

    A splitter is told only X and y, perhaps transformed and perhaps an outer split's training
    part. So the parts handed out are remembered, and one is recognised by its patterns of equal
    outcomes and of copies. The first tells folds apart where there are no copies.
    """

    def __init__(self, rows: Array, clusters: Array | None) -> None:
        self.rows, self.clusters = rows, clusters
        # By their number of rows, the parts handed out: each one's source rows, and its `_pattern`.
        self.known: dict[int, list[tuple[Array, bytes]]] = {len(rows): [(rows, b"")]}

    def __deepcopy__(self, memo: Any) -> "Origins":
        return self  # clones of a step must see the folds that their parent made

    def remember(self, rows: Array, y: Array | None) -> None:
        self.known.setdefault(len(rows), []).append((rows, _pattern(y)))

    def identify(self, X: Any, y: Any, step: str) -> tuple[Array, Array]:
        """Return each row's source row, and its unit: that row again, or its cluster."""
        content = _row_hashes(X) + (0.0 if y is None else _row_hashes(y))
        tolerance = _ROUNDING * np.abs(content).max()
        known = self.known.get(len(content), [])[::-1]
        if len(known) > 1:
            pattern = _pattern(y)
            known.sort(key=lambda part: part[1] != pattern)  # those that match come first
        for rows, _ in known:
            _, first, copy_of = np.unique(rows, return_index=True, return_inverse=True)
            if np.abs(content[first][copy_of] - content).max() <= tolerance:
                return rows, rows if self.clusters is None else self.clusters[rows]
        untraced = np.full(len(content), _NO_ROW)
        if self.clusters is None and np.bincount(self.rows).max() == 1:  # nothing to keep together
            return untraced, np.arange(len(content))
        warn(
            f"The rows that reach {step} {UNTRACED}, as an earlier "
            "step resamples or perturbs them. Only identical rows are kept in one fold."
        )
        return untraced, pd.factorize(content)[0]


def _pattern(y: Any) -> bytes:
    """Each outcome's rank, which is the same however a step recodes them in order."""
    if y is None:
        return b""
    values = np.asarray(y)
    if values.ndim > 1 or is_records(values):
        values = _row_hashes(values)
    codes, _ = pd.factorize(values, sort=True)
    return codes.tobytes()


def _row_hashes(table: Any) -> Array:
    """One number per row, equal for equal rows."""
    if not sparse.issparse(table):
        table = as_table("X", table)
        if is_records(table):  # censored outcomes
            table = pd.DataFrame(table).astype(np.float64)
        table = np.asarray(table).reshape(table.shape[0], -1)
        if table.dtype.kind not in "biuf":
            hashes = pd.util.hash_pandas_object(pd.DataFrame(table).astype(str), index=False)
            return np.asarray(hashes, np.float64) / 2**64
        # Values are squashed, so that one large column does not drown the others.
        numbers = np.nan_to_num(table.astype(np.float64), nan=_FOR_MISSING)
        table = np.tanh(np.arcsinh(numbers) / _SQUASH)
    unrelated_weights = np.cos(np.arange(1, table.shape[1] + 1))
    return np.asarray(table @ unrelated_weights).ravel()


class KeepTogether:
    """Run the user's splitter on distinct rows or clusters, then give each its copies."""

    def __init__(self, step: Any, cv: Any, origins: Origins, seed: int) -> None:
        self.cv, self.origins, self.seed = cv, origins, seed
        self.users_cv = None if isinstance(cv, _UpToTenFolds) else cv
        self.step = type(step).__name__
        inner = getattr(step, "estimator", None)
        self.shuffles = isinstance(step, TargetEncoder) and bool(step.shuffle)
        if self.shuffles and isinstance(step.random_state, int):
            self.seed = step.random_state
        if isinstance(step, OwnSearch) and isinstance(self.cv, str | None):
            # A row that a member omits is no test of it if the member drew a copy.
            self.cv, self.shuffles = None, True
        self.stratifies = _is_classifier(step) or _is_classifier(inner)
        if isinstance(step, TargetEncoder):
            self.stratifies = step.target_type != "continuous"
        if isinstance(self.cv, Real) and self.cv < 1:  # TunedThresholdClassifierCV's one split
            self.cv = ms.StratifiedShuffleSplit(1, test_size=cv, random_state=step.random_state)

    def _splitter(self, y: Any) -> Any:
        seed = self.seed if self.shuffles else None
        return splitter_for(self.cv, y, stratifies=self.stratifies, seed=seed)

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        splitter = self._splitter(None)
        if not hasattr(splitter, "split"):
            return len(splitter)
        if X is None or hasattr(splitter, "n_splits"):
            return int(splitter.get_n_splits())
        return sum(1 for _ in self.split(X, y))

    def split(self, X: Any, y: Any = None, groups: Any = None) -> Iterator[Split]:
        rows, units = self.origins.identify(X, y, self.step)
        y = None if y is None else np.asarray(y)
        has_clusters = self.origins.clusters is not None
        splitter = self._splitter(y)
        for train, test in split_together(splitter, rows, units, y, has_clusters=has_clusters):
            if rows[0] != _NO_ROW:
                self.origins.remember(rows[train], None if y is None else y[train])
            yield train, test


def _is_classifier(part: Any) -> bool:
    return hasattr(part, "__sklearn_tags__") and bool(is_classifier(part))


class _UpToTenFolds:
    """Stands in for leaving out each cluster, for which ridge has no shortcut."""

    def split(self, X: Array, y: Any = None) -> Iterator[Split]:
        yield from ms.KFold(min(MOST_RIDGE_FOLDS, len(X))).split(X)


class _LeavesCopiesOut:
    """Ridge's fast leave-one-out, on distinct rows weighted by their number of copies."""

    origins: Origins
    cv: Any

    def fit(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> Any:
        if self.cv is None:  # a search may have given it folds
            _, units = self.origins.identify(X, y, "RidgeCV")
            _, first, copy_of = np.unique(units, return_index=True, return_inverse=True)
            sample_weight = np.bincount(copy_of, sample_weight).astype(np.float64)
            X, y = take(as_table("X", X), first), take(as_table("y", y), first)
        return super().fit(X, y, sample_weight=sample_weight, **params)  # type: ignore[misc]


def keep_copies_together(model: Any, steps: list[Path], origins: Origins, seed: int) -> None:
    """Replace, in place, the splits of the given steps of an unfitted model, and in their grids."""

    def together(step: Any, cv: Any) -> Any:
        if cv is None and isinstance(step, RidgeCV | RidgeClassifierCV):
            if origins.clusters is None:
                extend(step, _LeavesCopiesOut, origins=origins)
                return None
            cv = _UpToTenFolds()
            if step.scoring is None and isinstance(step, RidgeCV):
                step.scoring = "neg_mean_squared_error"
        return KeepTogether(step, cv, origins, seed) if _can_be_replaced(step, cv) else cv

    for path in steps:
        step = follow(model, path)
        assign(model, (*path, "cv"), together(step, step.cv))
        for in_grid, inner in tried_values(step, "cv"):
            if np.iterable(tried := follow(step, in_grid)):  # and not a distribution
                assign(step, in_grid, [together(inner, cv) for cv in tried])


def give_back_splitters(fitted: Any) -> None:
    """Undo `keep_copies_together`, so that a fitted model can be pickled, or given new data."""
    pending, seen = [fitted], set[int]()
    while pending:
        part = pending.pop()
        if id(part) in seen or isinstance(part, type):
            continue
        seen.add(id(part))
        restore_class(part)
        is_model = hasattr(part, "fit") or type(part).__module__.startswith("sklearn.")
        holder: Any = getattr(part, "__dict__", None) if is_model else part
        is_column = isinstance(holder, np.ma.MaskedArray) and holder.dtype == object  # of results
        if is_column or isinstance(holder, dict | list | tuple):
            for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
                if isinstance(value, KeepTogether):
                    holder[key] = value.users_cv
                else:
                    pending.append(value)
