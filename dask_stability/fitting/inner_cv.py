"""Keep all copies of a row, or of a cluster, on one side of a model's own cross-validation.

A resample repeats rows. With copies on both sides of an inner split, validation rewards memorising
them, tuning picks far too flexible a model, and instability comes out several times too high.
"""

import inspect
import warnings
from collections.abc import Iterator, Mapping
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

from dask_stability.errors import StabilityWarning
from dask_stability.inputs.follow_up import is_records
from dask_stability.inputs.parts import OwnSearch, Path, assign, follow, parts
from dask_stability.inputs.tables import as_table, take
from dask_stability.plan import Array
from dask_stability.resampling.splits import (
    GROUP_SPLITTERS,
    MOST_RIDGE_FOLDS,
    Split,
    is_labels,
    split_together,
)

#: The words by which a run's warnings show that copies may have been parted after all.
UNTRACED = "cannot be traced to the training rows"
_MOST_ROWS_UNSTOPPED = 10_000  # above which histogram boosting's early_stopping="auto" is on
_ROUNDING = 1e-7  # as a share of the largest hash: a transformer may round copies differently
_NO_ROW = -1  # the source of a row that cannot be traced
_FOR_A_GAP = 0.37  # stands for NaN in a hash; any value that data seldom hold would do
_SQUASH = 20  # an arcsinh over this is in tanh's steep part for values up to about 1e8


def _takes_any_splitter(part: Any, cv: Any) -> bool:
    return (
        hasattr(cv, "get_n_splits")
        or isinstance(part, OwnSearch)
        or any(
            base.__module__.startswith("sklearn.") and "cv" in inspect.signature(base).parameters
            for base in type(part).__mro__
        )
    )


def _cross_validates(part: Any, params: Mapping[str, Any]) -> bool:
    """Nothing is split by "prefit", nor by a chain's None, which elsewhere means five folds."""
    if hasattr(part, "get_n_splits"):  # a repeating splitter's own ``cv`` is what it repeats
        return False
    if isinstance(part, OwnSearch):  # whose named methods test on rows too
        return True
    return "cv" in params and not isinstance(params["cv"], str) and not _is_plain_chain(part)


def _is_plain_chain(part: Any) -> bool:
    return isinstance(part, ClassifierChain | RegressorChain) and part.cv is None


def has_chain_without_folds(estimator: Any) -> bool:
    return any(_is_plain_chain(part) for _, part, _ in parts(estimator))


def has_repeating_splitter(estimator: Any) -> bool:
    return any(hasattr(part, "get_n_splits") and "cv" in own for _, part, own in parts(estimator))


def tuned_steps(estimator: Any) -> list[Path]:
    """Return the paths of the steps whose splits can be replaced."""
    return [
        path
        for path, part, params in parts(estimator)
        if _cross_validates(part, params) and _takes_any_splitter(part, params["cv"])
    ]


def _unreachable_steps(estimator: Any, n_rows: int) -> list[str]:
    """Name the steps that hold rows out in a way that no parameter controls."""
    found = []
    for _, part, params in parts(estimator):
        stops = params.get("early_stopping", params.get("n_iter_no_change") is not None)
        if stops is True or (stops == "auto" and n_rows > _MOST_ROWS_UNSTOPPED):
            found.append(f"{type(part).__name__} (early stopping)")
        elif params.get("probability") is True:
            found.append(f"{type(part).__name__} (probability=True)")
        elif _cross_validates(part, params) and not _takes_any_splitter(part, params["cv"]):
            found.append(f"{type(part).__name__} (cv)")
    return found


def warn_of_unreachable_splits(estimators: list[Any], n_rows: int) -> None:
    steps = {step for estimator in estimators for step in _unreachable_steps(estimator, n_rows)}
    if steps:
        warnings.warn(
            f"The validation split inside {', '.join(sorted(steps))} cannot be reached, so copies "
            "of a row may fall on both sides of it, and instability may be overstated. Turn that "
            "option off, or tune it with a search class.",
            StabilityWarning,
            stacklevel=4,
        )


def needs_groups(estimator: Any, path: Path) -> bool:
    return isinstance(follow(estimator, path).cv, GROUP_SPLITTERS)


class Origins:
    """Which source row each row is a copy of, in a resample and in its inner training folds.

    A splitter is told only X and y, perhaps transformed and perhaps an outer split's training
    part. So the parts handed out are remembered, and one is recognised by its patterns of equal
    outcomes and of copies. The first tells folds apart where there are no copies.
    """

    def __init__(self, rows: Array, clusters: Array | None) -> None:
        self.clusters = clusters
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
        warnings.warn(
            f"The rows that reach {step} {UNTRACED}, as an earlier "
            "step resamples or perturbs them. Only identical rows are kept in one fold.",
            StabilityWarning,
            stacklevel=1,
        )
        rows = pd.factorize(content)[0]
        return np.full(len(rows), _NO_ROW), rows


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
        numbers = np.nan_to_num(table.astype(np.float64), nan=_FOR_A_GAP)
        table = np.tanh(np.arcsinh(numbers) / _SQUASH)
    unrelated_weights = np.cos(np.arange(1, table.shape[1] + 1))
    return np.asarray(table @ unrelated_weights).ravel()


class KeepTogether:
    """Run the user's splitter on distinct rows or clusters, then give each its copies."""

    def __init__(self, step: Any, origins: Origins, seed: int) -> None:
        self.cv, self.origins, self.seed = step.cv, origins, seed
        self.users_cv = None if isinstance(step.cv, _UpToTenFolds) else step.cv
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
            self.cv = ms.StratifiedShuffleSplit(
                1, test_size=self.cv, random_state=step.random_state
            )

    def _splitter(self, y: Any) -> Any:
        if self.cv is None or isinstance(self.cv, Real):
            stratifies = self.stratifies and y is not None and is_labels(y)
            kind = ms.StratifiedKFold if stratifies else ms.KFold
            seed = self.seed if self.shuffles else None
            return kind(self.cv or 5, shuffle=self.shuffles, random_state=seed)
        return self.cv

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

    def fit(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> Any:
        _, units = self.origins.identify(X, y, "RidgeCV")
        _, first, copy_of = np.unique(units, return_index=True, return_inverse=True)
        weights = np.bincount(copy_of, sample_weight).astype(np.float64)
        distinct = take(as_table("X", X), first), take(as_table("y", y), first)
        return super().fit(*distinct, sample_weight=weights, **params)  # type: ignore[misc]


def keep_copies_together(model: Any, steps: list[Path], origins: Origins, seed: int) -> None:
    """Replace, in place, the splits of the given steps of an unfitted model."""
    for path in steps:
        step = follow(model, path)
        if isinstance(step, RidgeCV | RidgeClassifierCV) and step.cv is None:
            if origins.clusters is None:
                # On the class, so that clones of the step keep both the method and the origins.
                bases = _LeavesCopiesOut, type(step)
                step.__class__ = type(type(step).__name__, bases, {"origins": origins})
                continue
            step.cv = _UpToTenFolds()
            if step.scoring is None and isinstance(step, RidgeCV):
                step.scoring = "neg_mean_squared_error"
        assign(model, (*path, "cv"), KeepTogether(step, origins, seed))


def give_back_splitters(fitted: Any) -> None:
    """Undo `keep_copies_together`, so that a fitted model can be pickled, or given new data."""
    for _, part, params in list(parts(fitted)):
        if isinstance(params.get("cv"), KeepTogether):
            part.cv = part.cv.users_cv
        if isinstance(part, _LeavesCopiesOut):
            part.__class__ = type(part).__bases__[1]
        for name, value in getattr(part, "__dict__", {}).items():
            if name not in params:  # what it has learnt may hold fitted copies of its parts
                give_back_splitters(value)
