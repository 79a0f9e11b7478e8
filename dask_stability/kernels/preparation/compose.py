"""Steps made of steps: in a row, or side by side on some columns each."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn import preprocessing
from sklearn.compose import ColumnTransformer, make_column_selector
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline

from dask_stability.errors import Unsupported
from dask_stability.kernels.features import Column, Features
from dask_stability.kernels.preparation import encode, expand, impute, scale
from dask_stability.kernels.preparation.base import Step
from dask_stability.kernels.users_features import UsersFeatures
from dask_stability.study.plan import Array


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
        # With no gaps and no rare category, every draw has the same columns: keep their table.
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
    SimpleImputer: impute.Imputer,
    preprocessing.OneHotEncoder: encode.OneHot,
    preprocessing.OrdinalEncoder: encode.Ordinal,
    preprocessing.StandardScaler: scale.Standard,
    preprocessing.MinMaxScaler: scale.MinMax,
    preprocessing.MaxAbsScaler: scale.MaxAbs,
    preprocessing.RobustScaler: scale.Robust,
    preprocessing.PolynomialFeatures: expand.Polynomial,
    preprocessing.SplineTransformer: expand.Spline,
}
