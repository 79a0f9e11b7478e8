"""The table that a kernel is given: the user's own, or what a pipeline has made of it."""

import copy
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import sklearn
from scipy import sparse

from dask_stability.attributes.names import names_of
from dask_stability.errors import Unsupported
from dask_stability.study.plan import Array
from dask_stability.study.sample import Memo, Sample
from dask_stability.study.tables import Table, as_pandas, copy_of, take

FLOAT, OBJECT = np.dtype(np.float64), np.dtype(object)
#: Values in the dense form of a sparse table: 32 MB.
_MOST_DENSIFIED = 2**22


class Levels(NamedTuple):
    """A column's distinct values in order, and each row's place among them."""

    values: Array
    codes: Array  # a missing value has ``len(values)``


class Column:
    """One predictor at every row. It never changes, so what ``shared`` keeps stays true.

    Draws for which a step leaves a column as it is get the same object.
    """

    is_pandas_category = False  # as against plain text

    def __init__(self, values: Array, categories: Array | None = None) -> None:
        self.values = values  # floats, with NaN for a missing value
        self.categories = categories  # if there are any, the values are positions in them
        self.shared = Memo()

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def has_missing(self) -> bool:
        return bool(np.isnan(self.values).any())

    @cached_property
    def levels(self) -> Levels:
        values, codes = np.unique(self.values, return_inverse=True)
        return Levels(values[:-1] if self.has_missing else values, codes)

    @cached_property
    def entries(self) -> tuple[Array, Array]:
        """The rows that are not zero, and their values."""
        rows = np.flatnonzero(self.values).astype(np.int32)
        return rows, self.values[rows]

    def totals(self, counts: Array) -> Array:
        """How often a draw holds each level, and last NaN."""
        values, codes = self.levels
        return np.bincount(codes[: len(counts)], counts, len(values) + 1)


class CompleteColumn(Column):
    """A column that is known to have no missing values."""

    has_missing = False


class Features:
    """The training rows, followed by any other points. It is given as columns or as a matrix.

    A kernel predicts at the rows ``points``. What it caches in ``shared`` must not depend on them.

    If a fit's attributes are recorded, the columns have ``names``. Between the steps of a pipeline
    these are only keys, which say where a column came from; see `preparation.Head.named`.
    """

    def __init__(
        self,
        content: Array | Sequence[Column],
        *,
        n_rows: int,
        points: slice | Array,
        dtype: Any = FLOAT,
        n_entries: int | None = None,
        names: tuple[Any, ...] = (),
    ) -> None:
        self.names = names
        self._content, self.n_rows, self.points = content, n_rows, points
        self.dtype = dtype  # of the table as an estimator would get it
        self.n_entries = n_entries  # the stored values in the draw's rows, if it would be sparse
        self.n_columns = content.shape[1] if isinstance(content, np.ndarray) else len(content)
        self.shared = Memo()

    def changed_to(self, content: Array | Sequence[Column], **form: Any) -> "Features":
        """Another table of the same rows. Unless it is given ``names``, it keeps these."""
        form.setdefault("names", self.names)
        return Features(content, n_rows=self.n_rows, points=self.points, **form)

    def selection(self, positions: Sequence[int]) -> "Features":
        columns = self.columns
        names = tuple(self.names[j] for j in positions) if self.names else ()
        return self.changed_to([columns[j] for j in positions], dtype=self.dtype, names=names)

    def predicting_at(self, rows: slice | Array) -> Self:
        """The same table, with some training rows as its points."""
        other = copy.copy(self)
        other.points = rows
        return other

    @property
    def is_sparse(self) -> bool:
        return self.n_entries is not None

    @property
    def is_float32(self) -> bool:
        return bool(self.dtype.kind == "f" and self.dtype != FLOAT)

    @property
    def is_too_sparse(self) -> bool:
        """Whether ``matrix`` would be far more work than what an estimator is given."""
        return self.is_sparse and self.n_rows * self.n_columns > _MOST_DENSIFIED

    @property
    def columns(self) -> Sequence[Column]:
        if not isinstance(matrix := self._content, np.ndarray):
            return matrix
        kind = Column if self.has_missing else CompleteColumn
        return self.shared("columns", lambda: list(map(kind, matrix.T)))

    @property
    def matrix(self) -> Array:
        """Every row as floats, in either memory order. It must not be written to."""
        if isinstance(columns := self._content, np.ndarray):
            return columns
        return self.shared("matrix", lambda: np.array([column.values for column in columns]).T)

    @property
    def compressed(self) -> sparse.csr_array:
        """Every row, without the zeros, and without making ``matrix``."""

        def build() -> sparse.csr_array:
            rows, values = zip(*(column.entries for column in self.columns), strict=True)
            starts = np.cumsum([0, *map(len, rows)], dtype=np.int32)
            shape = len(self.columns[0]), self.n_columns
            parts = np.concatenate(values), np.concatenate(rows), starts
            return sparse.csc_array(parts, shape=shape).tocsr()

        return self.shared("compressed", build)

    @property
    def has_missing(self) -> bool:
        def look() -> bool:
            if isinstance(self._content, np.ndarray):
                return bool(np.isnan(self._content.min()))
            return any(column.has_missing for column in self._content)

        return self.shared("has missing", look)

    @property
    def has_categories(self) -> bool:
        """Whether some column is text, or has pandas' categorical type."""
        is_matrix = isinstance(self._content, np.ndarray)
        return not is_matrix and any(column.categories is not None for column in self.columns)

    def as_given(self, rows: slice | Array) -> list[Table]:
        """Fresh tables of ``points``, or of some training rows, as an estimator would get them."""
        if not self.is_sparse:
            return [self.matrix[rows].astype(self.dtype)]
        is_array = sklearn.get_config().get("sparse_interface") == "sparray"
        return [(sparse.csr_array if is_array else sparse.csr_matrix)(self.compressed[rows].copy())]


class UsersFeatures(Features):
    """A sample's own tables."""

    def __init__(self, sample: Sample) -> None:
        self.sample = sample
        self.X = X = as_pandas(sample.X)
        is_only_X = sample.predicts_at_training_rows and len(sample.points) == 1
        others = [] if is_only_X else list(map(as_pandas, sample.points))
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
        """Some columns. Those of a DataFrame may have a narrower type than the whole."""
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
        raise Unsupported(
            "a column of X holds neither numbers nor text, or marks missing values with None"
        )


def _dtypes(table: Table) -> list[Any]:
    return list(table.dtypes) if isinstance(table, pd.DataFrame) else [table.dtype]


def _common_dtype(dtypes: Iterable[Any]) -> Any:
    """The type to which scikit-learn converts a table. pandas' nullable numbers become floats."""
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
    is_missing = pd.isna(cells)
    kind = pd.api.types.infer_dtype(cells[~is_missing])
    is_category = all(isinstance(part.dtype, pd.CategoricalDtype) for part in parts)
    is_sortable = kind in ("string", "empty") or (is_category and kind in ("integer", "floating"))
    if not is_sortable or not all(isinstance(missing, float) for missing in cells[is_missing]):
        return _Unreadable()
    codes, categories = pd.factorize(cells, sort=True)
    column = Column(np.where(is_missing, np.nan, codes), categories)
    column.is_pandas_category = is_category
    return column
