"""From the user's ensemble and grid to the estimators of a search."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from numbers import Integral
from typing import Any, NamedTuple

import pandas as pd
from joblib import parallel_config
from scipy import sparse
from sklearn import ensemble as ensembles
from sklearn.base import is_classifier
from sklearn.compose import ColumnTransformer
from sklearn.model_selection import ParameterSampler
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer

from dask_stability.engine.isolation import is_inside_a_fit
from dask_stability.engine.schedulers import local_cores
from dask_stability.errors import InputError, check_count
from dask_stability.fitting import smoother
from dask_stability.fitting.libraries import Quirks, hush_catboost
from dask_stability.reducers.ensembles.gcv import NO_SMOOTHER
from dask_stability.study import grid
from dask_stability.study.disclosure import Redactor
from dask_stability.study.parts import close_seeds, parts
from dask_stability.study.plan import Array
from dask_stability.study.resampling.bags import bag_of, is_bagging, member_of
from dask_stability.study.tables import Table, as_pandas, copy_of, is_polars

_KINDS = (
    ensembles.BaggingClassifier,
    ensembles.BaggingRegressor,
    ensembles.ExtraTreesClassifier,
    ensembles.ExtraTreesRegressor,
    ensembles.RandomForestClassifier,
    ensembles.RandomForestRegressor,
)
#: With more rows and columns than this, degrees of freedom are too costly to keep unasked.
_LARGEST_UNASKED_SMOOTHER = 1000


class Pieces(NamedTuple):
    """A pipeline's earlier steps and its ensemble: the objects themselves, not copies."""

    steps: list[Any]
    ensemble: Any
    prefix: str  # what the pipeline puts before the ensemble's parameters, such as "forest__"


def taken_apart(estimator: Any) -> Pieces:
    """Split a pipeline, nested ones included. Anything else is an ensemble with no steps."""
    if not isinstance(estimator, Pipeline) or not estimator.steps:
        return Pieces([], estimator, "")
    if not type(estimator).fit.__module__.startswith(("sklearn.", "imblearn.")):
        raise InputError(
            f"{type(estimator).__name__} has a fit of its own, which a search would not call. Use "
            "scikit-learn's Pipeline."
        )
    *earlier, (name, last) = estimator.steps
    steps = [step for _, step in earlier if not (step is None or isinstance(step, str))]
    for step in steps:
        if hasattr(step, "fit_resample"):
            raise InputError(
                f"{type(step).__name__} resamples the rows, and a search needs each member's "
                "count of every row. Use class_weight, sample_weight or imbalanced-learn's "
                "BalancedRandomForestClassifier in its place, or use GridSearchCV."
            )
    inner = taken_apart(last)
    return Pieces(steps + inner.steps, inner.ensemble, f"{name}__{inner.prefix}")


def ensemble_in(estimator: Any) -> Any:
    """Return the estimator's ensemble, which is itself or ends its pipeline; or else refuse it."""
    ensemble = taken_apart(estimator).ensemble
    if not is_ensemble(ensemble):
        name = type(ensemble).__name__
        advice = (
            "Only ensembles of independent members can be searched so; use GridSearchCV."
            if holds_an_ensemble(ensemble)
            else f"To bag it, wrap the {name} in BaggingRegressor or BaggingClassifier."
        )
        raise InputError(
            "The estimator must be a scikit-learn Bagging, RandomForest or ExtraTrees ensemble, "
            f"or a Pipeline that ends in one; got {name}. {advice}"
        )
    return ensemble


def is_ensemble(model: Any) -> bool:
    return isinstance(model, _KINDS)


def holds_an_ensemble(model: Any) -> bool:
    """Whether any part is an ensemble of any kind. This only chooses the words of a message."""
    return any(
        "n_estimators" in params or type(part).__module__.startswith("sklearn.ensemble")
        for _, part, params in parts(model)
    )


def sampled_cells(distributions: Any, n_iter: int, seed: int) -> list[dict[str, Any]]:
    """The cells that ``RandomizedSearchCV`` would try."""
    n_iter = check_count("n_iter", n_iter, 1, 100_000)
    try:
        return list(ParameterSampler(distributions, n_iter, random_state=seed))
    except (TypeError, ValueError) as error:
        raise InputError(
            "With n_iter, param_grid must map names to lists of values or to distributions. "
            + Redactor(distributions)(str(error))
        ) from None


def grid_cells(param_grid: Any) -> list[dict[str, Any]]:
    """The cells that ``GridSearchCV`` would try."""
    for part in param_grid if isinstance(param_grid, list | tuple) else [param_grid]:
        for name, values in part.items() if isinstance(part, Mapping) else ():
            if hasattr(values, "rvs"):
                raise InputError(
                    f"param_grid gives a distribution for {name}. To draw from it, pass n_iter to "
                    "EnsembleSearchCV."
                )
    return grid.expand(param_grid)


def configured(estimator: Any, cell: Mapping[str, Any], X: Table, seed: int) -> Any:
    """Return one cell's estimator, with integer seeds for its ensemble and for any steps."""
    chosen = grid.with_params(estimator, cell)
    ensemble, (steps, _, prefix) = ensemble_in(chosen), taken_apart(chosen)
    if is_classifier(ensemble) != is_classifier(ensemble_in(estimator)):
        raise InputError("param_grid mixes classifiers and regressors. Search them separately.")
    if f"{prefix}n_estimators" in cell:
        raise InputError(
            f"Leave '{prefix}n_estimators' out of param_grid: the risk is found at every size."
        )
    if not isinstance(ensemble.random_state, Integral):
        if f"{prefix}random_state" in cell:
            raise InputError("random_state in param_grid must be whole numbers.")
        ensemble.set_params(random_state=seed)
    close_seeds(steps, seed)
    Quirks.of(steps).seed(steps, seed)
    if not steps:
        keep_column_names(ensemble, X)
    return chosen


def keep_column_names(ensemble: Any, X: Table) -> Any:
    """Let members choose the columns of this table by name. The ensemble is changed in place."""
    picks_columns = any(isinstance(part, ColumnTransformer) for _, part, _ in parts(ensemble))
    if not (picks_columns and isinstance(frame := as_pandas(X), pd.DataFrame)):
        return ensemble
    bag = bag_of(ensemble, *frame.shape)
    if bag.replace_columns or bag.n_drawn_columns != bag.n_columns:
        raise InputError(
            "The members choose columns by name, so each needs them all. Set max_features=1.0 and "
            "bootstrap_features=False, or put the ColumnTransformer before the search."
        )
    # Bagging hands its members bare arrays, so put back the columns' names and types.
    names = FunctionTransformer(pd.DataFrame, kw_args={"columns": list(frame.columns)})
    types = FunctionTransformer(pd.DataFrame.astype, kw_args={"dtype": frame.dtypes.to_dict()})
    ensemble.set_params(
        estimator=Pipeline([("names", names), ("types", types), ("model", ensemble.estimator)])
    )
    return ensemble


def fit_steps(steps: Sequence[Any], X: Any, y: Any) -> Any:
    """Fit the steps in place, and return what their pipeline would hand its last one."""
    hush_catboost(steps)
    for step in steps:
        is_joint = hasattr(step, "fit_transform")
        X = step.fit_transform(X, y) if is_joint else step.fit(X, y).transform(X)
    return X


def fit_whole(estimator: Any, X: Any, y: Any, weights: Array | None, *, size: int) -> Any:
    """Fit a `configured` estimator in place. As in a search, only the ensemble gets weights."""
    steps, ensemble, _ = taken_apart(estimator)
    hush_catboost(ensemble)
    if steps:
        X = fit_steps(steps, copy_of(X) if hasattr(X, "copy") or is_polars(X) else X, y)
        keep_column_names(ensemble, X)
    options = {} if weights is None else {"sample_weight": weights}
    # A forest's trees are the same in any number of threads. Its own n_jobs, if set, prevails.
    is_threaded = not (is_bagging(ensemble) or is_inside_a_fit())
    with parallel_config("threading", n_jobs=local_cores()) if is_threaded else nullcontext():
        ensemble.set_params(n_estimators=size).fit(X, y, **options)
    return estimator


def smoother_kind(chosen: list[Any], given: list[Table], cv: str | None) -> str | None:
    """How these ensembles' members give degrees of freedom; None if none are to be kept.

    They are kept where GCV asks for them, or where they come cheaply on the ``given`` tables.
    """
    kinds = {smoother.kind_of(member_of(e)) if not is_classifier(e) else None for e in chosen}
    kind = kinds.pop() if len(kinds) == 1 else None
    if cv in ("gcv", "cgcv"):
        if kind is None:
            raise InputError(NO_SMOOTHER)
        return kind
    is_cheap = all(
        not sparse.issparse(X) and min(X.shape) <= _LARGEST_UNASKED_SMOOTHER for X in given
    )
    return kind if is_cheap else None
