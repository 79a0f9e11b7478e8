"""Refuse evaluation points that are training rows, which a fit may have seen."""

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.stats import hypergeom

from dask_stability.audit.data import AuditData
from dask_stability.errors import InputError
from dask_stability.inputs.tables import Table, is_pandas
from dask_stability.plan import Array

#: Of the points. Fewer leaked ones move a mean over points by little.
_MOST_LEAKED = 0.05
#: Small, as copies come in sets, so their count varies more than that of independent rows.
_CHANCE = 1e-6


def check_points_are_new(data: AuditData) -> None:
    """A new row equals a training row about as often as one training row equals another."""
    if data.X_eval is data.X:
        return
    n_rows, n_points = data.X.shape[0], data.X_eval.shape[0]
    keys = _row_keys(data.X, data.X_eval)
    if data.y_eval is not None:
        keys = _hashed(pd.DataFrame({"X": keys, "y": _row_keys(data.y, data.y_eval)}))
    of_rows, of_points = pd.Series(keys[:n_rows]), pd.Series(keys[n_rows:])
    n_repeated = int(of_rows.duplicated(keep=False).sum())
    n_found = int(of_points.isin(of_rows).sum())
    if n_found / n_points - n_repeated / n_rows <= _MOST_LEAKED:
        return
    chance = hypergeom.sf(n_found - 1, n_rows + n_points, n_repeated + n_found, n_points)
    if chance < _CHANCE:
        raise InputError(
            f"{n_found:,} of the {n_points:,} rows of X_eval are also in X_train, so fits would be "
            "judged on rows that they have seen. Pass new rows. For the curve at some training "
            "rows, leave X_eval out and select them from the result with .isel(point=...)."
        )


def _row_keys(first: Table, second: Table) -> Array:
    """A number for each row of one table and then the other, equal where the rows are."""
    if sparse.issparse(first) or sparse.issparse(second):
        return np.concatenate([_sparse_keys(first), _sparse_keys(second)])
    return _hashed(pd.concat([_as_frame(first), _as_frame(second)], ignore_index=True))


def _as_frame(table: Table) -> pd.DataFrame:
    """With numbered columns, so that an array lines up with a frame."""
    if not is_pandas(table) and table.ndim > 2:
        table = table.reshape(len(table), -1)
    frame = pd.DataFrame(table)
    return frame.set_axis(range(frame.shape[1]), axis="columns")


def _hashed(frame: pd.DataFrame) -> Array:
    try:
        return np.asarray(pd.util.hash_pandas_object(frame, index=False))
    except (TypeError, ValueError):  # cells such as lists of tokens
        return np.asarray(pd.util.hash_pandas_object(frame.map(repr), index=False))


def _sparse_keys(table: Table) -> Array:
    matrix = sparse.csr_array(table, dtype=np.float64, copy=True)
    matrix.eliminate_zeros()
    columns = np.split(matrix.indices.astype(np.int64), matrix.indptr[1:-1])
    values = np.split(matrix.data, matrix.indptr[1:-1])
    rows = zip(columns, values, strict=True)
    return np.array([hash((at.tobytes(), held.tobytes())) for at, held in rows])
