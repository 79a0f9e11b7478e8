"""Fit the members of a grid of ensembles, and keep their predictions."""

from typing import Any

import xarray as xr
from sklearn.base import is_classifier

from dask_stability.api.search import candidates
from dask_stability.api.search.data import Data
from dask_stability.api.search.planning import Request, Search
from dask_stability.engine import open_store
from dask_stability.study.resampling.seeds import resolve_seed


def ensemble_predictions(
    ensemble: Any,
    X: Any,
    y: Any,
    *,
    param_grid: Any = None,
    cv: Any = None,
    X_test: Any = None,
    y_test: Any = None,
    groups: Any = None,
    sample_weight: Any = None,
    engine: str = "auto",
    store: Any = None,
) -> xr.Dataset:
    """Fit an ensemble's members, for every cell of a grid, and keep each one's predictions.

    The members are those that scikit-learn itself would fit for the same ``random_state``. With a
    ``store``, the same call resumes; more members or more cells extend the run.

    Parameters
    ----------
    ensemble : Bagging, RandomForest or ExtraTrees estimator, or a Pipeline that ends in one
        Its ``n_estimators`` members are fitted for each cell and split. A pipeline's earlier steps
        are fitted to each split's training rows. With no splits they are fitted once, and are
        refused unless they give the same table without ``y`` as with it.
    X : array-like, DataFrame or sparse matrix
        The predictors, a row per case.
    y : array-like
        The outcomes: labels, numbers, or a column of numbers for each output.
    param_grid : dict or list of dict, optional
        As in ``GridSearchCV``. Adds a ``candidate`` dimension.
    cv : {"auto", "ecv", "gcv", "cgcv"}, int or splitter, optional
        A number of folds, or a splitter, adds a ``split`` dimension. Otherwise members are fitted
        on all rows, and a name checks beforehand that its estimate will apply. ``"auto"`` is
        ``"ecv"`` or five folds, as in `EnsembleSearchCV`.
    X_test, y_test : array-like, optional
        Rows for ``holdout_risk(..., on="test")`` alone. They count equally.
    groups : array-like, optional
        Cluster labels, which folds keep whole. ECV and GCV refuse them.
    sample_weight : array-like, optional
        Given to the ensemble's ``fit``, but to no earlier step. `ecv_risk` and `holdout_risk`
        weight the rows by it, and the GCV family refuses it.
    engine : {"auto", "sklearn"}
        ``"auto"`` uses a fast kernel where one matches the ensemble's own fit on these data.
    store : path, URL or Zarr store, optional
        Where to keep the predictions. By default they stay in memory.

    Returns
    -------
    xarray.Dataset
        ``predictions`` and in-bag ``counts`` (``refit``, one per member, and ``point``) with
        ``outcome``. Where they apply: ``held_out``; ``sample_weight``; ``test_predictions`` and
        ``test_outcome``; and for linear members, ``df``, ``leverage`` and the coordinate
        ``member_kind``. Classifiers give probabilities.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.ensemble import BaggingRegressor
    >>> from dask_stability import ecv_risk
    >>> bagging = BaggingRegressor(n_estimators=20, random_state=0)
    >>> members = ensemble_predictions(bagging, *load_diabetes(return_X_y=True))
    >>> ecv_risk(members, [1, 20, float("inf")]).round(-2).values
    array([6700., 3500., 3400.])
    """
    last = candidates.ensemble_in(ensemble)
    data = Data.checked(
        X,
        y,
        has_classes=is_classifier(last),
        groups=groups,
        sample_weight=sample_weight,
        X_test=X_test,
        y_test=y_test,
    )
    backend, stored_seed = open_store(store)
    request = Request(
        estimator=ensemble,
        cells=candidates.grid_cells(param_grid),
        has_grid=param_grid is not None,
        data=data,
        cv=cv,
        seed=resolve_seed(last.random_state, stored_seed),
        engine=engine,
        backend=backend,
        resumes=stored_seed is not None,
    )
    with Search(request).running(request.n_members) as members:
        return members.dataset(request.n_members)
