"""An ensemble that is already fitted, as the Dataset that the risk estimates take."""

from typing import Any

import numpy as np
import xarray as xr
from sklearn.utils.validation import validate_data

from dask_stability.errors import InputError
from dask_stability.fitting import smoother
from dask_stability.fitting.recorders import DegreesOfFreedom
from dask_stability.reducers.ensembles.gcv import NO_SMOOTHER, member_kind
from dask_stability.study import tables
from dask_stability.study.fingerprint import describe
from dask_stability.study.outcomes import finite_numbers
from dask_stability.study.plan import Array

_DIMS = {"predictions": ("point",), "counts": ("point",), "test_predictions": ("test_point",)}


def member_predictions(ensemble: Any, X: Any, count: int) -> Array:
    """The predictions of a fitted bagging regressor's first members, one member to a row."""
    X = validate_data(
        ensemble, X, accept_sparse="csr", dtype=None, ensure_all_finite=False, reset=False
    )
    members = zip(ensemble.estimators_[:count], ensemble.estimators_features_, strict=False)
    return np.array([finite_numbers(member.predict(X[:, columns])) for member, columns in members])


def fitted_dataset(ensemble: Any, X: Any, y: Any, count: int, *, use: str) -> xr.Dataset:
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
        values |= smoother.stack_members(each)
    dims = {**_DIMS, **DegreesOfFreedom().dims}
    variables = {
        name: (("refit", *dims[name], "output")[: v.ndim], v) for name, v in values.items()
    }
    name, dim = ("test_outcome", "test_point") if use == "test" else ("outcome", "point")
    coords = {}
    if "leverage" in values:
        coords["member_kind"] = member_kind(describe({"estimator": ensemble.estimator}))
    return xr.Dataset(variables | {name: ((dim, "output")[: y.ndim], y)}, coords)
