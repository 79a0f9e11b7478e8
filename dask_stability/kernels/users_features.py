"""The user's own tables, read as `Features`."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse

from dask_stability.attributes.names import names_of
from dask_stability.errors import Unsupported
from dask_stability.kernels.features import FLOAT, OBJECT, Column, Features
from dask_stability.study.plan import Array
from dask_stability.study.sample import Sample
from dask_stability.study.tables import Table, as_pandas, copy_of, take


class UsersFeatures(Features):
    """A sample's own tables."""

    def __init__(self, sample: Sample) -> None:
        self.sample = sample
        self.X = X = as_pandas(sample.X)
        others = [] if sample.predicts_at_training_rows else list(map(as_pandas, sample.points))
        tables = [X, *others]
        if any(sparse.issparse(table) or table.ndim != 2 for table in tables):
            raise Unsupported("X is sparse, or is not a table")
        content: Array | list[Column]
        if all(dtype.kind in "biuf" for table in tables for dtype in _dtypes(table)):
            matrices = [_floats(table) for table in tables]
            content = np.vstack(matrices) if others else matrices[0]
        elif all(isinstance(table, pd.DataFrame) for table in tables):
            content = [_read([t.iloc[:, j] for t in tables]) for j in range(X.shape[1])]
        else:
            raise Unsupported("X is an array of text or objects, and not a DataFrame")
        super().__init__(
            content,
            n_rows=sample.n_rows,
            points=slice(sample.n_rows if others else 0, None),
            dtype=_common_dtype(_dtypes(X)),
            names=names_of(X) if sample.recorded else (),
        )

    @classmethod
    def of(cls, sample: Sample) -> Self:
        return sample.shared("features", lambda: cls(sample))

    def selection(self, positions: Sequence[int]) -> Features:
        """Only a DataFrame's columns have types of their own."""
        chosen = super().selection(positions)
        if isinstance(self.X, pd.DataFrame):
            chosen.dtype = _common_dtype(self.X.dtypes.iloc[positions])
        return chosen

    def as_given(self, rows: slice | Array) -> list[Table]:
        if isinstance(rows, slice):
            return [copy_of(table) for table in self.sample.points]
        return [take(self.sample.X, rows)]


class _Unreadable(Column):
    """Dates, or a mixture of kinds. A pipeline may still drop such a column."""

    def __init__(self) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        raise Unsupported("a column of X holds neither numbers nor text, or marks gaps with None")


def _dtypes(table: Table) -> list[Any]:
    return list(table.dtypes) if isinstance(table, pd.DataFrame) else [table.dtype]


def _common_dtype(dtypes: Iterable[Any]) -> Any:
    """scikit-learn takes pandas' nullable numbers as floats."""
    kinds = set(dtypes)
    if any(dtype.kind not in "biuf" for dtype in kinds):
        return OBJECT
    return np.result_type(*kinds) if all(isinstance(d, np.dtype) for d in kinds) else FLOAT


def _floats(table: Any) -> Array:
    if isinstance(table, pd.DataFrame | pd.Series):
        table = table.to_numpy(np.float64, na_value=np.nan)
    values = np.asarray(table, np.float64)
    if np.isinf(values).any():
        raise Unsupported("X holds infinity")
    return values


def _read(parts: list[pd.Series]) -> Column:
    """One column of a DataFrame, from each table in turn."""
    if all(part.dtype.kind in "biuf" for part in parts):
        return Column(np.concatenate(list(map(_floats, parts))))
    cells = np.concatenate([part.to_numpy(object) for part in parts])
    is_gap = pd.isna(cells)
    kind = pd.api.types.infer_dtype(cells[~is_gap])
    is_category = all(isinstance(part.dtype, pd.CategoricalDtype) for part in parts)
    is_sortable = kind in ("string", "empty") or (is_category and kind in ("integer", "floating"))
    if not is_sortable or not all(isinstance(gap, float) for gap in cells[is_gap]):
        return _Unreadable()
    codes, categories = pd.factorize(cells, sort=True)
    column = Column(np.where(is_gap, np.nan, codes), categories)
    column.is_pandas_category = is_category
    return column
