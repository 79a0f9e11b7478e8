"""Which models have a fixed number of coefficients, so that MAPE falls as 1/√n in the end."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.compose import ColumnTransformer
from sklearn.preprocessing import OneHotEncoder, TargetEncoder

from dask_stability.inputs.parts import final_model, parts
from dask_stability.inputs.tables import Table

_OF_REGRESSIONS = "sklearn.linear_model.", "sksurv.linear_model.cox"
#: These stop short of an optimum, or fit a random few rows, so more rows need not steady them.
_STOCHASTIC = "SGD", "PassiveAggressive", "Perceptron", "RANSAC", "TheilSen"
#: A category is rare if the largest half expects fewer rows of it than this.
_RARE = 5
#: With more rare categories, new rows bring new coefficients into play, and the curve stays flat.
_MOST_RARE_CATEGORIES = 10


def has_fixed_coefficients(estimator: Any, X: Table, largest: int) -> bool:
    """Whether its class says so, and halves of ``largest`` rows have rows for its coefficients."""
    kind = type(final_model(estimator))  # not its bases: a user's subclass may fit anything
    if not kind.__module__.startswith(_OF_REGRESSIONS) or kind.__name__.startswith(_STOCHASTIC):
        return False
    if X.ndim > 2 or (X.ndim == 2 and X.shape[1] > largest):
        return False
    least = _RARE * X.shape[0] / largest
    n_rare = sum(count < least for count in _rows_by_category(estimator, X) if count)
    return n_rare <= _MOST_RARE_CATEGORIES


def _rows_by_category(estimator: Any, X: Table) -> Iterator[int]:
    """A column of numbers that is not encoded is one category: its rows that are not the usual."""
    if sparse.issparse(X):
        yield from np.bincount(X.indices).tolist()
        return
    frame = pd.DataFrame(X).infer_objects()
    encoded = _encoded_columns(estimator, frame)
    for name, column in frame.items():
        if not pd.api.types.is_numeric_dtype(column) or name in encoded:
            yield from column.astype(str).value_counts().tolist()
        else:
            yield len(column) - int(column.value_counts(dropna=False).max())


def _encoded_columns(estimator: Any, frame: pd.DataFrame) -> set[Any]:
    """The columns that go to an encoder. All may, unless column transformers list which."""
    encoded, n_listed = set[Any](), 0
    for _, part, _ in parts(estimator):
        if isinstance(part, ColumnTransformer):
            for _, step, columns in part.transformers:
                if n_encoders := _n_encoders(step):
                    encoded.update(_names(columns, frame))
                    n_listed += n_encoders
    return encoded if n_listed >= _n_encoders(estimator) else set(frame.columns)


def _n_encoders(estimator: Any) -> int:
    return sum(isinstance(part, OneHotEncoder | TargetEncoder) for _, part, _ in parts(estimator))


def _names(columns: Any, frame: pd.DataFrame) -> list[Any]:
    """The columns that a column transformer's selection means; all, if that cannot be told."""
    try:
        chosen = np.atleast_1d(columns(frame) if callable(columns) else columns)
        is_positional = chosen.dtype.kind in "iub"
        return list(frame.columns[chosen] if is_positional else frame[chosen].columns)
    except (KeyError, IndexError, TypeError, ValueError):  # it is of an earlier step's output
        return list(frame.columns)
