"""Users' tables and columns: accept them, check that they line up, and take their rows."""

import sys
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from dask_stability.errors import InputError, RefitError
from dask_stability.study.plan import Array

#: A NumPy array, a pandas object or a CSR matrix, with one row per case. One that is on its way to
#: the user's code may be a Polars object too, which this library reads through `as_pandas`.
Table = Any


def is_pandas(table: Table) -> bool:
    return isinstance(table, pd.DataFrame | pd.Series)


def is_polars(table: Any) -> bool:
    polars = sys.modules.get("polars")
    return polars is not None and isinstance(table, polars.DataFrame | polars.Series)


def as_pandas(table: Table) -> Table:
    """Return a Polars table as pandas, and any other as it is."""
    return table.to_pandas() if is_polars(table) else table


def for_model(given: Any, table: Table) -> Table:
    """What the user's code gets: a Polars table as it was ``given``, any other as ``table``.

    Converting back from pandas would confuse null with NaN, and round large integers.
    """
    return given if is_polars(given) else table


def as_table(name: str, value: Any) -> Table:
    """Return ``value`` in a form whose rows can be taken, keeping names, dtypes and index."""
    if sparse.issparse(value):
        table = value.tocsr(copy=True)
        table.sum_duplicates()
    elif is_pandas(value):
        table = value
    elif hasattr(value, "to_pandas"):
        table = value.to_pandas()
    elif isinstance(value, pd.Index | pd.api.extensions.ExtensionArray):
        table = np.asarray(value)
    else:
        table = _as_array(name, value)
    if 0 in table.shape:
        raise InputError(f"{name} is empty: its shape is {table.shape}. Pass at least one row.")
    return table


def _as_array(name: str, value: Any) -> Array:
    if np.ma.is_masked(value):
        raise InputError(f"{name} has masked values. Fill them with NaN, or drop their rows.")
    try:
        array = np.asarray(value, order="C")
    except ValueError:  # rows of unequal length, such as lists of tokens
        array = np.fromiter(value, object)
    if array.ndim == 0:
        raise InputError(f"{name} must hold one row per case; got {type(value).__name__}.")
    if array.dtype.kind == "U" and not isinstance(value, np.ndarray):
        return np.array(value, dtype=object)  # NumPy would turn numbers and NaN among text to text
    return array


def as_aligned(name: str, value: Any, table_name: str, table: Table) -> Table:
    """Return ``value`` as a table that has the rows of ``table``, in the same order."""
    column = as_table(name, value.toarray() if sparse.issparse(value) else value)
    if column.shape[0] != table.shape[0]:
        raise InputError(
            f"{name} has {column.shape[0]} rows but {table_name} has {table.shape[0]}. "
            "Pass one value per row."
        )
    if is_pandas(column) and is_pandas(table) and _is_reordering(column.index, table.index):
        raise InputError(
            f"{name} and {table_name} have the same index labels in another order, so their rows "
            "do not line up. Put them in one order with .loc, or use .to_numpy() if the positions "
            "are right."
        )
    return column


def check_same_columns(name: str, table: Table, other_name: str, other: Table) -> None:
    """Refuse a held-out table whose columns would be matched to the wrong ones by position."""
    if prod(table.shape[1:]) != prod(other.shape[1:]):
        raise InputError(
            f"{name} has shape {table.shape} but {other_name} has {other.shape}. Pass the same "
            "columns."
        )
    are_named = isinstance(table, pd.DataFrame) and isinstance(other, pd.DataFrame)
    if are_named and table.shape[1] > 1 and not table.columns.equals(other.columns):
        raise InputError(
            f"{name} and {other_name} have other column names, or another order. Select "
            "the same columns of both, in the same order."
        )


def _is_reordering(first: pd.Index, second: pd.Index) -> bool:
    return not first.equals(second) and first.isin(second).all() and second.isin(first).all()


def in_order_of(points: Table, predictions: Any) -> Any:
    """Put labelled predictions in the order of their rows; lifelines, for one, may regroup them."""
    if not is_pandas(predictions):
        return predictions
    wanted = index_of(points)
    if len(predictions) != len(wanted) and predictions.ndim == 2:  # a column for each point
        predictions = predictions.T
    given = predictions.index
    is_unlabelled = isinstance(given, pd.RangeIndex) and given.equals(pd.RangeIndex(len(given)))
    if is_unlabelled or len(given) != len(wanted) or not _is_reordering(given, wanted):
        return predictions
    if not wanted.is_unique:
        raise RefitError(
            "it gave its predictions in another order, and the rows' labels repeat, so they cannot "
            "be matched; give X a unique index"
        )
    return predictions.loc[wanted]


def plain_values(name: str, column: Table) -> Array:
    """Return outcomes as a NumPy array of numbers, booleans or text, with none missing."""
    values = np.asarray(column)
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    _refuse_missing(name, values)
    if values.dtype.kind in "OT":
        kind = pd.api.types.infer_dtype(values.ravel())
        if kind in ("mixed", "mixed-integer"):
            raise InputError(f"{name} mixes values of several types. Convert them to one type.")
        values = np.array(values.tolist())
    if values.dtype.kind not in "biufU" or values.ndim > 2:
        raise InputError(
            f"{name} must hold numbers, booleans or text in one or two dimensions; got "
            f"{values.dtype} values of shape {values.shape}. Other outcomes need a callable "
            "prediction_method."
        )
    return values


def _refuse_missing(name: str, values: Array) -> None:
    missing = np.flatnonzero(pd.isna(values).reshape(len(values), -1).any(axis=1))
    if len(missing):
        raise InputError(
            f"{name} has {len(missing)} missing value(s), the first at position {missing[0]}. "
            "Drop those rows or fill them in."
        )


def check_coded_alike(
    name: str, values: Array, other: str, target: Array, classes: Array | None
) -> None:
    """Refuse held-out outcomes that cannot be compared with the training ones."""
    is_text = classes is not None and classes.dtype.kind == "U"
    if values.shape[1:] != target.shape[1:] or (values.dtype.kind == "U") != is_text:
        raise InputError(
            f"{name} ({values.dtype}, shape {values.shape}) is not coded like {other}."
        )
    if classes is not None and not (known := np.isin(values, classes)).all():
        raise InputError(
            f"{name} holds {values[~known][0].item()!r}, which is not a class of {other}: "
            f"{classes.tolist()[:20]}. Recode or drop those rows."
        )


def group_codes(groups: Any, table_name: str, table: Table) -> Array | None:
    """Number the clusters in the sorted order of their labels."""
    if groups is None:
        return None
    codes = label_codes("groups", groups, table_name, table)
    if codes.max() == 0:
        raise InputError("groups holds a single group. Pass at least two, or leave groups out.")
    return codes


def stratum_codes(strata: Any, table_name: str, table: Table) -> Array | None:
    """Number the strata; each combination of several columns is one."""
    if strata is None:
        return None
    strata = as_aligned("strata", strata, table_name, table)
    columns = [column for _, column in pd.DataFrame(strata).items()]
    codes = np.column_stack(
        [label_codes("strata", np.asarray(c), table_name, table) for c in columns]
    )
    return np.asarray(np.unique(codes, axis=0, return_inverse=True)[1].ravel(), np.int64)


def label_codes(name: str, labels: Any, table_name: str, table: Table) -> Array:
    values = np.asarray(as_aligned(name, labels, table_name, table))
    if values.size != len(values):
        raise InputError(f"{name} must hold one label per row; got shape {values.shape}.")
    _refuse_missing(name, values)
    return np.asarray(pd.factorize(values.ravel(), sort=True)[0], np.int64)


def as_weights(weights: Any, table_name: str, table: Table) -> Array | None:
    """Return sample weights as finite, non-negative floats."""
    if weights is None:
        return None
    values = plain_values("sample_weight", as_aligned("sample_weight", weights, table_name, table))
    numeric = values.ndim == 1 and values.dtype.kind != "U"
    if not (numeric and np.isfinite(values).all() and values.min() >= 0 and values.any()):
        raise InputError(
            "sample_weight must hold one finite, non-negative number per row, not all of them zero."
        )
    return values.astype(np.float64)


def take(table: Table, rows: Array) -> Table:
    """Return a copy of the given rows, which its user may overwrite."""
    if isinstance(table, np.ndarray):
        return table.take(rows, axis=0)
    if not is_pandas(table):
        return table[rows]
    # Of all rows in order, pandas gives a view, which scikit-learn's copy=False writes through.
    return table.copy() if np.array_equal(rows, np.arange(len(table))) else table.iloc[rows]


def copy_of(table: Table) -> Table:
    """Return a copy of all rows, which its user may overwrite."""
    return table.clone() if is_polars(table) else table.copy()


def index_of(table: Table) -> pd.Index:
    """Return the row labels, or the row positions of a table that has none."""
    return table.index if is_pandas(table) else pd.RangeIndex(table.shape[0])


#: Pairs of labels that say by themselves that the second is the event.
_CONVENTIONS = ("0", "1"), ("0.0", "1.0"), ("false", "true"), ("no", "yes")


def conventional_event(classes: Sequence[Any]) -> Any:
    """The event among 0 and 1, False and True, or no and yes; None for any other labels."""
    by_spelling = {str(label).lower(): label for label in classes}
    for pair in _CONVENTIONS:
        if len(classes) == 2 and set(pair) == set(by_spelling):
            return by_spelling[pair[1]]
    return None


def as_class(name: str, label: Any, classes: list[Any]) -> Any:
    """Return the class that ``label`` equals, or refuse the argument ``name``."""
    if np.ndim(label) or label not in classes:
        raise InputError(f"{name} must be one of the classes {classes[:20]}; got {label!r}.")
    return classes[classes.index(label)]
