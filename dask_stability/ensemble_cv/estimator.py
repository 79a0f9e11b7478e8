"""A bagging regressor that reports its own risk curves."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from sklearn.ensemble import BaggingRegressor
from sklearn.utils.validation import check_is_fitted, validate_data

from dask_stability.ensemble_cv.parameters import documented
from dask_stability.errors import InputError, check_count, check_option
from dask_stability.fitting import smoother
from dask_stability.fitting.recorders import DegreesOfFreedom
from dask_stability.reducers.ensembles import gcv
from dask_stability.reducers.ensembles.gcv import NO_SMOOTHER, member_kind
from dask_stability.reducers.ensembles.members import as_sizes
from dask_stability.reducers.ensembles.risk import ecv_curve, extrapolate, holdout_risk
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


def aggregation(kwargs_est: dict[str, Any]) -> dict[str, Any]:
    """Turn ``method`` ("AVG" or "MOM") and ``eta`` into the keywords of `ecv_risk`."""
    if unknown := set(kwargs_est) - {"method", "eta", "M0", "n_jobs", "verbose"}:
        raise InputError(
            f"Unknown option {sorted(unknown)[0]!r}; the estimate takes method and eta."
        )
    method = kwargs_est.get("method", "AVG")
    check_option("method", method, ("AVG", "MOM"))
    return {
        "aggregate": "mean" if method == "AVG" else "median_of_means",
        "eta": kwargs_est.get("eta"),
    }


def refuse_median(kwargs_est: dict[str, Any]) -> None:
    if aggregation(kwargs_est)["aggregate"] != "mean":
        raise InputError("GCV is defined by means, so method must be 'AVG'.")


class Ensemble(BaggingRegressor):
    """A bagging regressor that estimates its own risk at every ensemble size.

    It is fitted and used as `sklearn.ensemble.BaggingRegressor` is. Risk means mean squared error.

    Parameters
    ----------
    estimator : estimator, optional
        The member. By default, a decision tree.
    n_estimators : int, default 10
        How many members are fitted.
    max_samples : int or float, optional
        The number, or share, of rows that each member draws. By default, as many as there are.
    max_features : int or float, default 1.0
        The number, or share, of columns that each member draws.
    bootstrap : bool, default True
        Whether rows are drawn with replacement.
    bootstrap_features : bool, default False
        Whether columns are drawn with replacement.
    oob_score : bool, default False
        Whether ``fit`` also works out the out-of-bag R².
    warm_start : bool, default False
        Whether ``fit`` keeps the members that it has, and adds to them.
    n_jobs : int, optional
        How many members are fitted at once, by joblib.
    random_state : int, optional
        Seeds the draws and the members.
    verbose : int, default 0
        How much ``fit`` and ``predict`` print.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> X, y = load_diabetes(return_X_y=True)
    >>> ensemble = Ensemble(Ridge(), n_estimators=5, random_state=0).fit(X, y)
    >>> ensemble.compute_ecv_estimate(X, y, M_test=100).shape
    (100,)
    """

    @documented
    def predict_individual(self, X: Any, M: int = -1, n_jobs: int = -1, verbose: Any = 0) -> Array:
        """Predict with each member on its own.

        $parameters
        X : array-like of shape (n_rows, n_features)
            The rows at which to predict.
        M : int, default -1
            How many members to ask, from the first. -1 means all.

        Returns
        -------
        ndarray of shape (n_rows, M) or (n_rows, n_outputs, M)
            The last axis runs over the members.

        Examples
        --------
        $fitted_ensemble
        >>> ensemble.predict_individual(X).shape
        (442, 5)
        """
        return np.moveaxis(member_predictions(self, X, self._count(None if M < 0 else M)), 0, -1)

    @documented
    def compute_risk(
        self,
        X: Any,
        Y: Any,
        M_test: Any = None,
        return_df: bool = False,
        avg: bool = True,
        n_jobs: int = -1,
        verbose: Any = 0,
        **kwargs_est: Any,
    ) -> Any:
        """Measure the mean squared error on the given rows, at each ensemble size.

        $parameters
        X : array-like of shape (n_rows, n_features)
            The rows on which the ensemble is judged.
        Y : array-like of shape (n_rows,) or (n_rows, n_outputs)
            Their outcomes.
        M_test : int or array-like, optional
            The sizes; a whole number means all up to it, from that many members. By default, all.
        avg : bool, default True
            Whether a size's risk is the mean over all subsets of members, or that of the first.

        Returns
        -------
        ndarray or pandas.DataFrame
            The risk at each size. The table has the columns ``M`` and ``risk``.

        Examples
        --------
        $fitted_ensemble
        >>> ensemble.compute_risk(X, y, return_df=True).shape
        (5, 2)
        """
        sizes = self._sizes(M_test)
        count = self._count(None if np.ndim(M_test) else M_test)
        kind = "subsets" if avg and count > 1 else "prefix"
        members = fitted_dataset(self, X, Y, count, use="test")
        curve = holdout_risk(members, sizes, kind=kind, **aggregation(kwargs_est))
        return _returned(sizes, return_df, risk=curve)

    @documented
    def compute_ecv_estimate(
        self,
        X_train: Any,
        Y_train: Any,
        M_test: Any = None,
        M0: int | None = None,
        return_df: bool = False,
        n_jobs: int = -1,
        verbose: Any = 0,
        **kwargs_est: Any,
    ) -> Any:
        """Estimate the risk at each size from the out-of-bag errors of pairs of members.

        $parameters
        M0 : int, optional
            How many members the estimate is made from. By default, all.

        Returns
        -------
        ndarray or pandas.DataFrame
            The estimate at each size. The table has the columns ``M`` and ``estimate``.

        $references Du et al., 2024

        Examples
        --------
        $fitted_ensemble
        >>> ensemble.compute_ecv_estimate(X, y, M_test=[1, 10, 100]).shape
        (3,)
        """
        members = fitted_dataset(self, X_train, Y_train, self._count(M0), use="ecv")
        sizes = self._sizes(M_test)
        curve = ecv_curve(
            members, sizes, form="pairwise", checks_rows=False, **aggregation(kwargs_est)
        )
        return _returned(sizes, return_df, estimate=curve)

    @documented
    def compute_gcv_estimate(
        self,
        X_train: Any,
        Y_train: Any,
        M: int | None = None,
        type: str = "full",
        return_df: bool = False,
        n_jobs: int = -1,
        verbose: Any = 0,
        **kwargs_est: Any,
    ) -> Any:
        """Estimate the risk of linear members at sizes 1 to ``M``, by plain GCV.

        For one member that saw every row, this is the usual GCV of a single model.

        $parameters
        $gcv_parameters

        Returns
        -------
        ndarray or pandas.DataFrame
            The estimate at each size. The table has the columns ``M`` and ``estimate``, which is
            the training error ``err_train`` divided by ``deno``.

        $references Bellec et al., 2024

        Examples
        --------
        $diabetes
        >>> single = Ensemble(Ridge(0.1), n_estimators=1, bootstrap=False).fit(X, y)
        >>> single.compute_gcv_estimate(X, y).round()
        array([3007.])
        """
        if type == "union":  # which depends on the rows of the very members that are counted
            kwargs_est = kwargs_est | {"M0": None}
        members = self._smoothers(X_train, Y_train, M, kwargs_est)
        sizes = self._sizes(M)
        return _returned(sizes, return_df, **_gcv_columns(members, sizes, type))

    @documented
    def compute_cgcv_estimate(
        self,
        X_train: Any,
        Y_train: Any,
        M: int | None = None,
        type: str = "full",
        return_df: bool = False,
        n_jobs: int = -1,
        verbose: Any = 0,
        **kwargs_est: Any,
    ) -> Any:
        """Estimate the risk of linear members at sizes 1 to ``M``, by corrected GCV.

        $parameters
        $gcv_parameters

        Returns
        -------
        ndarray or pandas.DataFrame
            The estimate at each size. The table has the columns of `compute_gcv_estimate`, and
            ``C``, the correction that was taken off plain GCV.

        $references Bellec et al., 2024

        Examples
        --------
        $fitted_ensemble
        >>> list(ensemble.compute_cgcv_estimate(X, y, return_df=True))
        ['M', 'estimate', 'err_train', 'deno', 'C']
        """
        members = self._smoothers(X_train, Y_train, M, kwargs_est)
        sizes = self._sizes(M)
        columns = _gcv_columns(members, sizes, "full")
        corrected = gcv.cgcv_risk(members, sizes, type=type)
        columns |= {"estimate": corrected, "C": columns["estimate"] - corrected.data}
        return _returned(sizes, return_df, **columns)

    @documented
    def extrapolate(self, risk: Any, M_test: Any = None) -> Array:
        """Extend a risk curve to larger sizes, along the line in 1/M that fits it.

        $parameters
        risk : array-like
            The risk at sizes 1, 2 and so on; at least two of them.

        Returns
        -------
        ndarray
            The risk at each size: as given where it is known, and on the line beyond.

        $references Du et al., 2024

        Examples
        --------
        >>> Ensemble().extrapolate([8.0, 6.0], M_test=4).round(2)
        array([8.  , 6.  , 5.33, 5.  ])
        """
        return extrapolate(np.asarray(risk, np.float64), self._sizes(M_test))

    def _smoothers(self, X: Any, Y: Any, M: int | None, kwargs_est: dict[str, Any]) -> xr.Dataset:
        refuse_median(kwargs_est)
        return fitted_dataset(self, X, Y, self._count(kwargs_est.get("M0") or M), use="gcv")

    def _count(self, M: int | None) -> int:
        check_is_fitted(self)
        n_members = len(self.estimators_)
        return n_members if M is None else check_count("The number of members", M, 1, n_members)

    def _sizes(self, M: Any) -> Array:
        """A whole number means every size up to it."""
        if M is not None and not np.ndim(M) and np.isfinite(M):
            return np.arange(1, check_count("The ensemble size", M, 1) + 1)
        return as_sizes(M, self._count(None))


def _gcv_columns(members: xr.Dataset, sizes: Array, type: str) -> dict[str, xr.DataArray]:
    curves = gcv.gcv_curves(members, sizes, type)
    error = curves["training_error"]
    return {"estimate": curves["risk"], "err_train": error, "deno": error / curves["risk"]}


def _returned(sizes: Array, as_table: bool, **columns: xr.DataArray) -> Any:
    if as_table:
        return pd.DataFrame({"M": sizes} | {name: curve.values for name, curve in columns.items()})
    return next(iter(columns.values())).values
