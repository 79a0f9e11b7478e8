"""Find the categories that so few rows have that naming one may point to a person."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from dask_stability.study.plan import Array
from dask_stability.study.tables import Table

#: The smallest count that publishers of health statistics commonly print.
LEAST_ROWS = 5
WITHHELD = "(withheld)"


def common_values(values: Any) -> list[Any]:
    sizes = pd.Series(np.ravel(values)).value_counts(sort=False)
    return list(sizes.index[sizes >= LEAST_ROWS])


def common_classes(classes: Array | None, codes: Array | None) -> list[str]:
    """Those of the classes that are text and not rare. ``codes`` are each row's."""
    if classes is None or codes is None:
        return []
    labels = classes[np.array(common_values(codes), int)].tolist()
    return [label for label in labels if isinstance(label, str)]


def n_rare_texts(table: Table) -> int:
    """How many values of the columns that do not hold plain numbers are rare."""
    if sparse.issparse(table):
        return 0
    others = _as_frame(table).select_dtypes(exclude=["number", "bool"]).astype("str")
    return sum(int((column.value_counts() < LEAST_ROWS).sum()) for _, column in others.items())


def marks_few_rows(table: Table) -> Array:
    """For each column, whether it singles out a few rows, as a rare category's indicator does.

    That is so if nearly all rows are at one end of its range, however it is scaled or centred.
    """
    if sparse.issparse(table):
        return np.asarray((table != 0).sum(axis=0)).ravel() < LEAST_ROWS
    frame = _as_frame(table)
    is_numeric = np.array([dtype.kind in "biuf" for dtype in frame.dtypes], bool)
    values = frame.loc[:, is_numeric].to_numpy(np.float64, na_value=np.nan)
    is_above, is_below = values > np.fmin.reduce(values), values < np.fmax.reduce(values)
    is_rare = np.zeros(len(is_numeric), bool)
    for at in np.flatnonzero(~is_numeric):  # such as a dummy whose dtype is a category
        sizes = frame.iloc[:, at].value_counts()
        is_rare[at] = sizes.iloc[1:].sum() < LEAST_ROWS
    is_rare[is_numeric] = np.minimum(is_above.sum(axis=0), is_below.sum(axis=0)) < LEAST_ROWS
    return is_rare


def _as_frame(table: Table) -> pd.DataFrame:
    if not isinstance(table, pd.DataFrame):
        table = pd.DataFrame(np.asarray(table).reshape(table.shape[0], -1))
    return table.infer_objects()
