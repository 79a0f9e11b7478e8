"""A search's members as a Dataset, and the risk curve that each kind of ``cv`` reads from it."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from sklearn.utils.validation import validate_data

from dask_stability import labels, tables
from dask_stability.ensemble.smoothers import member_kind
from dask_stability.errors import InputError
from dask_stability.fingerprint import describe
from dask_stability.fitters import smoother
from dask_stability.fitters.members import field_of
from dask_stability.fitters.sample import finite_numbers
from dask_stability.plan import Array
from dask_stability.reducers.gcv import NO_SMOOTHER, cgcv_risk, gcv_risk
from dask_stability.reducers.risk import ecv_risk, holdout_risk
from dask_stability.results import base_dataset
from dask_stability.store import Selection

ESTIMATES: dict[str, Any] = {"ecv": ecv_risk, "gcv": gcv_risk, "cgcv": cgcv_risk}


def search_dataset(selection: Selection, index: pd.Index | None = None) -> xr.Dataset:
    """Assemble the Dataset; ``index`` is the caller's own, which the store may hold as text."""
    variables: dict[str, Any] = dict(selection.variables)
    for name in {"outcome", "test_outcome", "held_out"} & set(selection.labels):
        variables[name] = tuple(selection.labels[name])
    if index is None:
        index = labels.to_index(selection.labels, selection.manifest.attrs["index"])
    coords: dict[str, Any] = {}
    if "leverage" in variables:
        kinds = [member_kind(entry.candidate.model) for entry in selection.entries]
        has_grid = selection.manifest.layout.has_grid
        coords["member_kind"] = ("candidate", kinds) if has_grid else kinds[0]
    reserved = "n_estimators", "n_rows_used", "member_kind"
    search = base_dataset(selection, variables, index, coords, reserved=reserved)
    return search.assign_attrs(cv=selection.manifest.attrs["cv"])


def estimated_risk(search: xr.Dataset, n_estimators: Any, cv: Any = None) -> xr.DataArray:
    """The risk by which candidates are compared. Test rows play no part in it."""
    if "held_out" in search:
        return holdout_risk(search, n_estimators, on="validation")
    return ESTIMATES[cv or search.attrs["cv"]](search, n_estimators)


def member_predictions(ensemble: Any, X: Any, count: int) -> Array:
    """The predictions of a fitted bagging regressor's first members, one member to a row."""
    X = validate_data(
        ensemble, X, accept_sparse="csr", dtype=None, ensure_all_finite=False, reset=False
    )
    members = zip(ensemble.estimators_[:count], ensemble.estimators_features_, strict=False)
    return np.array([finite_numbers(member.predict(X[:, columns])) for member, columns in members])


def fitted_dataset(ensemble: Any, X: Any, y: Any, count: int, use: str) -> xr.Dataset:
    """The Dataset of an ensemble that is already fitted, for ``use`` "test", "ecv" or "gcv"."""
    X = tables.as_table("X", X)
    y = tables.plain_values("y", tables.as_aligned("y", y, "X", X)).astype(np.float64)
    values = {"predictions": member_predictions(ensemble, X, count)}
    if use == "test":
        values["test_predictions"] = values["predictions"]
    else:
        drawn = ensemble.estimators_samples_[:count]
        if max(rows.max() for rows in drawn) >= len(y):
            raise InputError(f"X has {len(y)} rows, so it is not the data that the members saw.")
        values["counts"] = np.array([np.bincount(rows, minlength=len(y)) for rows in drawn])
    if use == "gcv":
        if smoother.kind_of(ensemble.estimators_[0]) is None:
            raise InputError(NO_SMOOTHER)
        each = [smoother.gcv_inputs(ensemble, m, X, y, rows) for m, rows in enumerate(drawn)]
        values |= {name: np.array([one[name] for one in each]) for name in each[0]}
    variables = {name: (("refit", *field_of(name, v[0]).dims), v) for name, v in values.items()}
    name, dim = ("test_outcome", "test_point") if use == "test" else ("outcome", "point")
    coords = {}
    if "leverage" in values:
        coords["member_kind"] = member_kind(describe({"estimator": ensemble.estimator}))
    return xr.Dataset(variables | {name: ((dim, "output")[: y.ndim], y)}, coords)
