"""Fit the members of a grid of ensembles, on the engine and store that audits use."""

from typing import Any

import numpy as np
import xarray as xr
from sklearn.base import is_classifier
from sklearn.utils.multiclass import check_classification_targets

from dask_stability import settings
from dask_stability.disclosure import public
from dask_stability.engine import Run, check_room, open_store
from dask_stability.errors import InputError, check_count, check_option
from dask_stability.fingerprint import describe, describe_data, digest
from dask_stability.fitting import recorders
from dask_stability.fitting.job import Job
from dask_stability.fitting.member import Member
from dask_stability.inputs import grid, tables
from dask_stability.inputs.index import from_index
from dask_stability.inputs.lazy import computed_together
from dask_stability.inputs.outcomes import Numbers, Outcome, Probabilities
from dask_stability.inputs.sample import Sample
from dask_stability.plan import KnownArray, Plan
from dask_stability.reducers.gcv import refuse_learned_features
from dask_stability.reducers.members import GROUPS_REFUSED
from dask_stability.resampling.bags import EnsembleBags, with_one_member
from dask_stability.resampling.seeds import resolve_seed
from dask_stability.results.member_kinds import member_kind
from dask_stability.results.search import search_dataset
from dask_stability.search import candidates, method
from dask_stability.search.risk import ESTIMATES
from dask_stability.search.splits import make_splits

#: The arguments behind the arrays that are known before any fit.
_SOURCES = {"outcome": "y", "test_outcome": "y_test", "held_out": "cv's validation rows"}
_BYTES_PER_ROW = 10  # that a member yields at the least: a prediction and a count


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
    n_members = check_count("n_estimators, the number of members,", ensemble.n_estimators, 1)
    if isinstance(cv, str):
        check_option("cv, unless it is a number of folds or a splitter,", cv, ("auto", *ESTIMATES))
        if groups is not None and cv != "auto":
            raise InputError(GROUPS_REFUSED.format(cv.upper()))
    X, y, groups = computed_together(X, y, groups)
    X_test, y_test = computed_together(X_test, y_test)
    sample, outcome, known = _checked_data(X, y, X_test, y_test, is_classifier(ensemble))
    clusters = tables.group_codes(groups, "X", sample.X)
    backend, stored_seed = open_store(store)
    seed = resolve_seed(ensemble.random_state, stored_seed)
    cells = grid.expand(param_grid)
    # The number of members is how far a run has gone, and no part of what it is.
    chosen = [
        with_one_member(candidates.configured(ensemble, cell, sample.X, seed)) for cell in cells
    ]
    if isinstance(cv, str) and cv in ("auto", "ecv"):
        cv = method.settle(
            cv, cells, chosen, sample, clusters, n_members=n_members, backend=backend
        )
    has_splits = not (cv is None or isinstance(cv, str))
    training_rows = [np.arange(sample.n_rows)]
    if has_splits:
        training_rows, held_out = make_splits(cv, sample, clusters, seed)
        known["held_out"] = KnownArray(("split", "point"), held_out)

    described, modules = grid.candidates(cells, chosen)
    smoothers = None if has_splits else candidates.smoother_kind(chosen, sample.X, cv)
    if smoothers == "linear" and cv in ("gcv", "cgcv"):
        refuse_learned_features([member_kind(candidate.model) for candidate in described])
    if stored_seed is None:
        n_fits = len(cells) * len(training_rows) * n_members
        check_room(n_fits * sample.n_rows * _BYTES_PER_ROW, backend)

    inputs = {
        "estimator": public(with_one_member(grid.with_params(ensemble, {"random_state": seed}))),
        "cv": {"splits": digest([digest(rows) for rows in training_rows])},
        "degrees of freedom": describe(smoothers),
    }
    if backend:
        given = {"X": sample.X, "groups": clusters, "X_test": (*sample.points, None)[1]}
        given |= {_SOURCES.get(name, name): array.values for name, array in known.items()}
        inputs |= {name: describe_data(table) for name, table in given.items()}
    index = tables.index_of(sample.X)
    points, levels = from_index(index)
    bags = EnsembleBags(
        name="rows" if clusters is None else "clusters",
        ensembles=chosen,
        training_rows=training_rows,
        shape=sample.X.shape[:2],
        n_members=n_members,
    )
    plan = Plan(
        kind="search",
        seed=seed,
        inputs=inputs,
        candidates=described,
        has_grid=param_grid is not None,
        axes={"split": len(training_rows)} if has_splits else {},
        known=known | points,
        attrs={
            "model": grid.title(ensemble),
            "resampling": bags.name,
            "n_training_rows": sample.n_rows,
            "index": levels,
            "cv": "splits" if has_splits else cv or "ecv",
        },
        modules=modules,
    )
    threads = settings.threads_per_refit()
    job = Job(
        resampler=bags,
        candidates=[
            Member(estimator=e, sample=sample, outcome=outcome, threads=threads) for e in chosen
        ],
        recorders=[
            recorders.Predictions({"predictions": "point", "test_predictions": "test_point"}),
            recorders.Counts("uint16"),
            *([recorders.DegreesOfFreedom()] if smoothers else []),
        ],
    )
    with Run(plan, job, backend, capacity=n_members, engine=engine) as run:
        return search_dataset(run.complete(n_members), index).assign_attrs(cv=plan.attrs["cv"])


def _checked_data(
    X: Any, y: Any, X_test: Any, y_test: Any, has_classes: bool
) -> tuple[Sample, Outcome, dict[str, KnownArray]]:
    X = tables.as_table("X", X)
    if X.ndim != 2:
        raise InputError(f"X must have a row per case and a column per feature; got {X.shape}.")
    given = tables.as_aligned("y", y, "X", X)
    y = tables.plain_values("y", given)
    if has_classes:
        check_classification_targets(y)
        if y.ndim > 1:
            raise InputError(f"A classifier's y must be one column of labels; got shape {y.shape}.")
    kind, method_name = (Probabilities, "predict_proba") if has_classes else (Numbers, "predict")
    outcome = kind(y, method_name, name="y")
    points, known = [X], outcome.known(y, name="y", field="outcome", dim="point")
    if (X_test is None) != (y_test is None):
        raise InputError("Pass both X_test and y_test, or neither.")
    if X_test is not None:
        points.append(tables.as_table("X_test", X_test))
        tables.check_same_columns("X_test", points[1], "X", X)
        y_test = tables.as_aligned("y_test", y_test, "X_test", points[1])
        tables.check_same_columns("y_test", y_test, "y", given)
        known |= outcome.known(y_test, name="y_test", field="test_outcome", dim="test_point")
    return Sample(X, y, tuple(points), outcome.target, outcome.classes), outcome, known
