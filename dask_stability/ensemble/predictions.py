"""Fit the members of a grid of ensembles, on the engine and store that audits use."""

from typing import Any

import numpy as np
import xarray as xr
from sklearn.base import is_classifier
from sklearn.utils.multiclass import check_classification_targets

from dask_stability import grid, labels, tables
from dask_stability.engine import Run, check_room, open_store
from dask_stability.ensemble import candidates, method
from dask_stability.ensemble.dataset import ESTIMATES, search_dataset
from dask_stability.ensemble.smoothers import member_kind
from dask_stability.ensemble.splits import make_splits
from dask_stability.errors import InputError, check_count, check_option
from dask_stability.fingerprint import describe, describe_data, digest
from dask_stability.fitters.members import Members
from dask_stability.fitters.sample import Sample
from dask_stability.plan import Label, Plan
from dask_stability.reducers.gcv import refuse_learned_features
from dask_stability.reducers.members import GROUPS_REFUSED
from dask_stability.reducers.representation import REMEDY
from dask_stability.resampling import resolve_seed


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
    engine: str = "auto",
    store: Any = None,
) -> xr.Dataset:
    """Fit an ensemble's members, for every cell of a grid, and keep each one's predictions.

    The members are those that scikit-learn itself would fit for the same ``random_state``. With a
    ``store``, the same call resumes; more members or more cells extend the run.

    Parameters
    ----------
    ensemble : Bagging, RandomForest or ExtraTrees estimator
        Its ``n_estimators`` members are fitted for each cell and split.
    X, y : array-like, pandas or sparse
    param_grid : dict or list of dict, optional
        Adds a ``candidate`` dimension.
    cv : {"auto", "ecv", "gcv", "cgcv"}, int or splitter, optional
        A number of folds, or a splitter, adds a ``split`` dimension. Otherwise members are fitted
        on all rows, and a name checks beforehand that its estimate will apply. ``"auto"`` is
        ``"ecv"`` or five folds, as in `EnsembleSearchCV`.
    X_test, y_test : array-like, optional
        Rows for ``holdout_risk(..., on="test")`` alone.
    groups : array-like, optional
        Cluster labels, which folds keep whole. ECV and GCV refuse them.
    engine : {"auto", "sklearn"}
    store : path, URL or Zarr store, optional

    Returns
    -------
    xarray.Dataset
        ``predictions`` and in-bag ``counts`` (``refit``, one per member, and ``point``) with
        ``outcome``. Where they apply: ``held_out``; ``test_predictions`` and ``test_outcome``;
        and for linear members, ``df``, ``leverage`` and the coordinate ``member_kind``.
        Classifiers give probabilities.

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
    candidates.check_ensemble(ensemble)
    check_option("engine", engine, ("auto", "sklearn"))
    n_members = check_count("n_estimators, the number of members,", ensemble.n_estimators, 2)
    if isinstance(cv, str):
        check_option("cv, unless it is a number of folds or a splitter,", cv, ("auto", *ESTIMATES))
        if groups is not None and cv != "auto":
            raise InputError(GROUPS_REFUSED.format(cv.upper()))
    sample, known = _checked_data(X, y, X_test, y_test, is_classifier(ensemble))
    clusters = tables.group_codes(groups, "X", sample.X)
    backend, stored_seed = open_store(store)
    seed = resolve_seed(ensemble.random_state, stored_seed)
    cells, user_modules = grid.expand(param_grid), set[str]()
    chosen = [_template(candidates.configured(ensemble, cell, sample.X, seed)) for cell in cells]

    is_automatic = isinstance(cv, str) and cv == "auto"
    if isinstance(cv, str) and cv in ("auto", "ecv"):
        titles = [candidate.title for candidate in grid.candidates(cells, chosen, set())]
        reason = method.objection_to_ecv(chosen, titles, sample, n_members)
        if clusters is not None:
            reason = "Members draw rows without regard to groups."
        if is_automatic:
            method.check_stored_method(backend, reason)
            cv = method.automatic_folds(sample, clusters) if reason else "ecv"
        elif reason:
            raise InputError(f"{reason} {REMEDY}")
    has_splits = not (cv is None or isinstance(cv, str))
    training_rows = [np.arange(sample.n_rows)]
    if has_splits:
        training_rows, held_out = make_splits(cv, sample, clusters, seed)
        known["held_out"] = Label(("split", "point"), held_out)
    if is_automatic and has_splits:
        for one in chosen:
            method.count_to_share(one, sample.n_rows)

    described = grid.candidates(cells, chosen, user_modules)
    smoothers = None if has_splits else candidates.smoother_kind(chosen, sample.X, cv)
    if smoothers == "linear" and cv in ("gcv", "cgcv"):
        refuse_learned_features([member_kind(candidate.model) for candidate in described])
    if stored_seed is None:
        check_room(len(cells) * len(training_rows) * n_members * sample.n_rows * 10, backend)

    inputs = {
        "estimator": describe(_template(grid.with_params(ensemble, {"random_state": seed}))),
        "cv": {"splits": digest([digest(rows) for rows in training_rows])},
        "degrees of freedom": describe(smoothers),
    }
    if backend:
        given = {"X": sample.X, "groups": clusters, "X_test": (*sample.points, None)[1]}
        given |= {_SOURCES.get(name, name): label.values for name, label in known.items()}
        inputs |= {name: describe_data(table) for name, table in given.items()}
    index = tables.index_of(sample.X)
    points, levels = labels.from_index(index)
    attrs = {
        "model": grid.title(ensemble),
        "resampling": "rows" if clusters is None else "clusters",
        "n_training_rows": sample.n_rows,
        "index": levels,
        "cv": "splits" if has_splits else cv or "ecv",
    }
    shape = param_grid is not None, len(training_rows) if has_splits else None
    plan = Plan(
        "search", seed, inputs, described, *shape, known | points, attrs, frozenset(user_modules)
    )
    job = Members(sample, chosen, training_rows, n_members, smoothers is not None)
    with Run(plan, job, backend, capacity=n_members, engine=engine) as run:
        return search_dataset(run.complete(n_members), index).assign_attrs(cv=attrs["cv"])


_SOURCES = {"outcome": "y", "test_outcome": "y_test", "held_out": "cv's validation rows"}


def _template(ensemble: Any) -> Any:
    """The number of members is how far a run has gone, and no part of what it is."""
    return ensemble.set_params(n_estimators=1, oob_score=False)


def _checked_data(
    X: Any, y: Any, X_test: Any, y_test: Any, has_classes: bool
) -> tuple[Sample, dict[str, Label]]:
    X = tables.as_table("X", X)
    given = tables.as_aligned("y", y, "X", X)
    y = tables.plain_values("y", given)
    if (X_test is None) != (y_test is None):
        raise InputError("Pass both X_test and y_test, or neither.")
    points, outcomes = [X], {"outcome": ("point", y)}
    if X_test is not None:
        points.append(tables.as_table("X_test", X_test))
        tables.check_same_columns("X_test", points[1], "X", X)
        y_test = tables.as_aligned("y_test", y_test, "X_test", points[1])
        tables.check_same_columns("y_test", y_test, "y", given)
        y_test = tables.plain_values("y_test", y_test)
        outcomes["test_outcome"] = "test_point", y_test
    known, classes = {}, None
    if has_classes:
        check_classification_targets(y)
        if y.ndim > 1:
            raise InputError(f"A classifier's y must be one column of labels; got shape {y.shape}.")
        classes, target = np.unique(y, return_inverse=True)
        known["classes"] = Label(("classes",), classes)
    elif y.dtype.kind == "U":
        raise InputError("y holds text, but the ensemble is a regressor. Convert it to numbers.")
    else:
        target = y.astype(np.float64)
    if y_test is not None:
        tables.check_coded_alike("y_test", y_test, "y", target, classes)
    for name, (dim, values) in outcomes.items():
        known[name] = Label(
            (dim, "output")[: values.ndim], values if has_classes else values.astype(float)
        )
    return Sample(X, y, tuple(points), target, classes), known
