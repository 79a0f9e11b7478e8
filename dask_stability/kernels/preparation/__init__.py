"""A pipeline's preprocessing, refitted on each draw from its counts.

Text is coded, and each column sorted, once. A median, a knot or the set of categories then follows
from how often the draw holds each level. A step is a class, and a line in ``_STEPS``.
"""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn import preprocessing
from sklearn.compose import ColumnTransformer, make_column_selector
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline

from dask_stability.attributes import Names
from dask_stability.attributes.names import changes_columns, names_after
from dask_stability.errors import Unsupported
from dask_stability.kernels.base import require_no_routing
from dask_stability.kernels.features import Column, Features, UsersFeatures
from dask_stability.kernels.preparation.encode import OneHot, Ordinal
from dask_stability.kernels.preparation.steps import (
    Imputer,
    MaxAbs,
    MinMax,
    Polynomial,
    Robust,
    Spline,
    Standard,
    Step,
)
from dask_stability.study.parts import fresh
from dask_stability.study.plan import Array
from dask_stability.study.resampling.base import Draw
from dask_stability.study.sample import Sample

#: A share of a column's largest value. A mean summed in another order differs a millionth as much.
_ROUNDING = 1e-9


def steps_for(transformers: Sequence[Any]) -> list[Step]:
    """What stands in for each transformer that does anything."""
    working = [each for each in transformers if not (each is None or each == "passthrough")]
    for transformer in working:
        if type(transformer) not in _STEPS:
            raise Unsupported(f"{type(transformer).__name__} has no kernel")
    return [_STEPS[type(transformer)](transformer) for transformer in working]


def in_turn(steps: Sequence[Step], features: Features, counts: Array) -> Features:
    for step in steps:
        features = step.fit(features, counts)
        if features.n_columns == 0:
            raise step.refusal("leaves no column")
    return features


class Chain(Step):
    """A ``Pipeline`` within the pipeline."""

    known = "steps", "memory"

    def __init__(self, transformer: Any) -> None:
        super().__init__(transformer)
        self.steps = steps_for([step for _, step in transformer.steps])

    def fit(self, features: Features, counts: Array) -> Features:
        return in_turn(self.steps, features, counts)


class _Joined(NamedTuple):
    columns: list[Column]
    is_sparse: bool
    table: Features


class SideBySide(Step):
    """``ColumnTransformer``."""

    known = "transformers", "remainder", "sparse_threshold", "n_jobs", "verbose_feature_names_out"

    def __init__(self, transformer: Any) -> None:
        super().__init__(transformer)
        self.selections = [selection for _, _, selection in transformer.transformers]
        parts = [*(part for _, part, _ in transformer.transformers), transformer.remainder]
        self.branches = [None if part == "drop" else steps_for([part]) for part in parts]
        self._latest: _Joined | None = None

    def fit(self, features: Features, counts: Array) -> Features:
        self.require_dense(features)
        parts = [
            in_turn(steps, table.predicting_at(features.points), counts)
            for steps, table in features.shared(self, lambda: self._inputs(features))
        ]
        columns = [column for part in parts for column in part.columns]
        if not columns:
            raise self.refusal("leaves no column")
        n_drawn = int(counts.sum())
        n_entries = sum(
            n_drawn * part.n_columns if part.n_entries is None else part.n_entries for part in parts
        )
        is_sparse = any(part.is_sparse for part in parts) and (
            n_entries / (n_drawn * len(columns)) < self.transformer.sparse_threshold
        )
        dtype = np.result_type(*{part.dtype for part in parts})
        # With nothing missing and no rare category, all draws have the same columns: keep them.
        latest = self._latest  # read once, as another thread may replace it
        if latest is None or latest.columns != columns or latest.is_sparse != is_sparse:
            joined = features.changed_to(columns, dtype=dtype)
            latest = self._latest = _Joined(columns, is_sparse, joined)
        table = latest.table.predicting_at(features.points)
        if features.names:
            table.names = tuple((at, key) for at, part in enumerate(parts) for key in part.names)
        # A dense part counts in full towards the density, but its zeros are not kept.
        table.n_entries = _n_stored(parts, counts) if is_sparse else None
        return table

    def _inputs(self, features: Features) -> list[tuple[list[Step], Features]]:
        """Each branch that is kept, and the columns that it is given."""
        chosen = [self._positions(selection, features) for selection in self.selections]
        taken = {position for positions in chosen for position in positions}
        chosen.append([j for j in range(features.n_columns) if j not in taken])
        return [
            (steps, features.selection(positions))
            for steps, positions in zip(self.branches, chosen, strict=True)
            if steps is not None and positions
        ]

    def _positions(self, selection: Any, features: Features) -> list[int]:
        X = features.X if isinstance(features, UsersFeatures) else None
        names = X.columns if isinstance(X, pd.DataFrame) else None
        if type(selection) is make_column_selector and names is not None:
            selection = selection(X)
        if callable(selection):
            raise self.refusal("chooses its columns with a function")
        positions = pd.Series(range(features.n_columns), index=names)
        is_slice = isinstance(selection, slice)
        keys = [selection.start, selection.stop] if is_slice else list(np.ravel(selection))
        if not any(isinstance(key, str) for key in keys):
            return [int(j) for j in positions.iloc[selection if is_slice else keys]]
        if names is None:
            raise self.refusal("names columns that an earlier step made")
        return [int(j) for j in positions.loc[selection if is_slice else keys]]


def _n_stored(parts: Sequence[Features], counts: Array) -> int:
    return sum(
        int(np.sum(counts @ (part.matrix[: len(counts)] != 0)))
        if part.n_entries is None
        else part.n_entries
        for part in parts
    )


_STEPS: dict[type, type[Step]] = {
    Pipeline: Chain,
    ColumnTransformer: SideBySide,
    SimpleImputer: Imputer,
    preprocessing.OneHotEncoder: OneHot,
    preprocessing.OrdinalEncoder: Ordinal,
    preprocessing.StandardScaler: Standard,
    preprocessing.MinMaxScaler: MinMax,
    preprocessing.MaxAbsScaler: MaxAbs,
    preprocessing.RobustScaler: Robust,
    preprocessing.PolynomialFeatures: Polynomial,
    preprocessing.SplineTransformer: Spline,
}


class Head:
    """The first ``length`` steps of a pipeline."""

    def __init__(self, pipeline: Pipeline, length: int, sample: Sample) -> None:
        require_no_routing(sample)
        self.transformers = [step for _, step in pipeline.steps[:length]]
        self.length, self.steps = length, steps_for(self.transformers)
        self._name_of: dict[Any, str] = {}  # by a column's key

    def fit(self, features: Features, counts: Array) -> Features:
        return in_turn(self.steps, features, counts.astype(np.float64))

    def named(self, features: Features, draw: Draw) -> Features:
        """As ``fit``, with the names that the transformers give, if the columns have any.

        The transformers themselves are fitted, and asked, only when a column is new.
        """
        table = self.fit(features, draw.counts)
        if not (features.names and self.steps):
            return table
        if not all(map(self._name_of.__contains__, table.names)):
            names = self._own_names(features, draw)
            if len(names) != len(table.names):
                raise Unsupported("the pipeline names other columns than its kernel makes")
            self._name_of.update(zip(table.names, names, strict=True))
        table = copy.copy(table)
        table.names = tuple(map(self._name_of.__getitem__, table.names))
        return table

    def _own_names(self, features: Features, draw: Draw) -> Names:
        [table] = features.as_given(draw.rows)
        steps = [fresh(step) for step in self.transformers if changes_columns(step)]
        try:
            for step in steps:
                table = step.fit_transform(table)
            return names_after(steps, features.names)
        except Exception:  # the refit's own task will report it
            raise Unsupported("the pipeline does not name its columns") from None

    def retrace(
        self, features: Features, draw: Draw, fitted: Pipeline, *, is_handed_on: bool = False
    ) -> Features:
        """The draw's table as ``fitted`` rounds it, if ours is the same at every row that counts.

        If it ``is_handed_on`` to an estimator's own ``fit``, its type must be the same too.
        """
        ours, points = self.named(features, draw), features.points
        if ours.has_categories:
            raise Unsupported("text or categories reach the pipeline's last step")
        if not self.steps and not is_handed_on:
            return ours
        covers_all = isinstance(points, slice) and points.start == 0
        matrix = None if ours.is_too_sparse else ours.matrix.copy(order="K")
        for rows in [points] if covers_all else [np.flatnonzero(draw.counts), points]:
            theirs = [self._transformed(fitted, table) for table in features.as_given(rows)]
            [own] = Features.as_given(ours, rows)  # as numbers, even if it is the user's table
            if is_handed_on and (type(theirs[0]) is not type(own) or theirs[0].dtype != own.dtype):
                raise Unsupported("the pipeline's last step is given a DataFrame, or objects")
            whole = _checked(own, theirs)
            if matrix is not None:
                matrix[rows] = whole.toarray() if ours.is_sparse else whole
        if matrix is None:
            return ours
        return ours.changed_to(matrix, dtype=ours.dtype, n_entries=ours.n_entries)

    def _transformed(self, fitted: Pipeline, table: Any) -> Any:
        for _, step in fitted.steps[: self.length]:
            table = step.transform(table) if hasattr(step, "transform") else table
        return table


def _checked(ours: Any, theirs: list[Any]) -> Any:
    """Return the estimator's tables as one, or raise `Unsupported` if that differs from ours."""
    mismatch = Unsupported("the pipeline prepares this data otherwise than its kernel does")
    if sparse.issparse(ours) != sparse.issparse(theirs[0]):
        raise mismatch
    if sparse.issparse(ours):
        whole = sparse.vstack(theirs, format="csr")
        if ours.shape != whole.shape or (ours.indptr != whole.indptr).any():
            raise mismatch
        in_order = whole.sorted_indices()
        is_same = (ours.indices == in_order.indices).all() and _is_close(ours.data, in_order.data)
    else:
        whole = np.vstack([np.asarray(table, np.float64) for table in theirs])
        is_same = ours.shape == whole.shape and _is_close(ours.astype(np.float64), whole)
    if not is_same:
        raise mismatch
    return whole


def _is_close(ours: Array, theirs: Array) -> bool:
    """Equal but for rounding. A centred constant is all rounding, so no size is below 1e-3."""
    sizes = np.fmax.reduce(np.abs(theirs), initial=1e-3)
    is_close = np.abs(ours - theirs) <= _ROUNDING * sizes
    return bool(np.all(is_close | (np.isnan(ours) & np.isnan(theirs))))
