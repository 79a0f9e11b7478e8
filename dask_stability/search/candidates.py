"""From the user's ensemble and grid to the ensembles of a search."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import pandas as pd
from scipy import sparse
from sklearn import ensemble as ensembles
from sklearn.base import is_classifier
from sklearn.compose import ColumnTransformer
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer

from dask_stability.errors import InputError
from dask_stability.fitting import smoother
from dask_stability.inputs import grid
from dask_stability.inputs.parts import parts
from dask_stability.inputs.tables import Table
from dask_stability.reducers.gcv import NO_SMOOTHER
from dask_stability.resampling.bags import bag_of, member_of

_KINDS = (
    ensembles.BaggingClassifier,
    ensembles.BaggingRegressor,
    ensembles.ExtraTreesClassifier,
    ensembles.ExtraTreesRegressor,
    ensembles.RandomForestClassifier,
    ensembles.RandomForestRegressor,
)
_LARGEST_UNASKED_SMOOTHER = 1000


def check_ensemble(ensemble: Any) -> None:
    if not isinstance(ensemble, _KINDS):
        raise InputError(
            "The estimator must be a scikit-learn Bagging, RandomForest or ExtraTrees ensemble; "
            f"got {type(ensemble).__name__}. Wrap it in BaggingRegressor or BaggingClassifier."
        )


def configured(ensemble: Any, cell: Mapping[str, Any], X: Table, seed: int) -> Any:
    """Return one cell's ensemble, with an integer seed."""
    if "n_estimators" in cell:
        raise InputError("Leave n_estimators out of param_grid: the risk is found at every size.")
    chosen = grid.with_params(ensemble, cell)
    if "random_state" not in cell:
        chosen.set_params(random_state=seed)
    elif not isinstance(cell["random_state"], Integral):
        raise InputError("random_state in param_grid must be whole numbers.")
    picks_columns = any(isinstance(part, ColumnTransformer) for _, part, _ in parts(chosen))
    if picks_columns and isinstance(X, pd.DataFrame):
        _restore_frames(chosen, X)
    return chosen


def _restore_frames(bagging: Any, X: pd.DataFrame) -> None:
    """Bagging hands its members bare arrays, so put back the columns' names and types."""
    bag = bag_of(bagging, *X.shape)
    if bag.replace_columns or bag.n_drawn_columns != bag.n_columns:
        raise InputError(
            "The members choose columns by name, so each needs them all. Set max_features=1.0 and "
            "bootstrap_features=False, or put the ColumnTransformer before the search."
        )
    names = FunctionTransformer(pd.DataFrame, kw_args={"columns": list(X.columns)})
    types = FunctionTransformer(pd.DataFrame.astype, kw_args={"dtype": X.dtypes.to_dict()})
    bagging.set_params(
        estimator=Pipeline([("names", names), ("types", types), ("model", bagging.estimator)])
    )


def smoother_kind(chosen: list[Any], X: Table, cv: str | None) -> str | None:
    """Degrees of freedom are kept where GCV asks for them, or where they come cheaply."""
    kinds = {smoother.kind_of(member_of(e)) if not is_classifier(e) else None for e in chosen}
    kind = kinds.pop() if len(kinds) == 1 else None
    if cv in ("gcv", "cgcv"):
        if kind is None:
            raise InputError(NO_SMOOTHER)
        return kind
    return kind if not sparse.issparse(X) and min(X.shape) <= _LARGEST_UNASKED_SMOOTHER else None
