"""A bagging regressor that reports its own risk curves."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from sklearn.ensemble import BaggingRegressor
from sklearn.utils.validation import check_is_fitted

from dask_stability.ensemble_cv.fitted import fitted_dataset, member_predictions
from dask_stability.errors import InputError, check_count, check_option
from dask_stability.plan import Array
from dask_stability.reducers import gcv
from dask_stability.reducers.members import as_sizes
from dask_stability.reducers.risk import ecv_curve, extrapolate, holdout_risk


def aggregation(kwargs_est: dict[str, Any]) -> dict[str, Any]:
    """Translate ``method`` ("AVG" or "MOM") and ``eta``."""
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
    """`sklearn.ensemble.BaggingRegressor`, with risk estimates at every size."""

    def predict_individual(self, X: Any, M: int = -1, n_jobs: int = -1, verbose: Any = 0) -> Array:
        """Return the first ``M`` members' predictions, one column each."""
        return np.moveaxis(member_predictions(self, X, self._count(None if M < 0 else M)), 0, -1)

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
        """The risk on ``X`` and ``Y`` by size: over all subsets, or of the first members."""
        sizes = self._sizes(M_test)
        count = self._count(None if np.ndim(M_test) else M_test)
        kind = "subsets" if avg and count > 1 else "prefix"
        members = fitted_dataset(self, X, Y, count, "test")
        curve = holdout_risk(members, sizes, kind=kind, **aggregation(kwargs_est))
        return _returned(sizes, return_df, risk=curve)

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
        """The published ECV estimate by size, from the first ``M0`` members."""
        members, sizes = (
            fitted_dataset(self, X_train, Y_train, self._count(M0), "ecv"),
            self._sizes(M_test),
        )
        curve = ecv_curve(
            members, sizes, form="pairwise", checks_rows=False, **aggregation(kwargs_est)
        )
        return _returned(sizes, return_df, estimate=curve)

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
        """The GCV estimate at sizes 1 to ``M``; ``type`` is "full" or "union".

        With ``M0=``, "full" uses only that many members, as `compute_cgcv_estimate` does.
        """
        members = self._smoothers(
            X_train, Y_train, M, {**kwargs_est, "M0": None} if type == "union" else kwargs_est
        )
        return _returned(self._sizes(M), return_df, **_gcv_columns(members, self._sizes(M), type))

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
        """Corrected GCV at sizes 1 to ``M``; ``type`` is "full", "ovlp" or "leverage"."""
        members = self._smoothers(X_train, Y_train, M, kwargs_est)
        sizes = self._sizes(M)
        columns, corrected = (
            _gcv_columns(members, sizes, "full"),
            gcv.cgcv_risk(members, sizes, type=type),
        )
        columns |= {"estimate": corrected, "C": columns["estimate"] - corrected.data}
        return _returned(sizes, return_df, **columns)

    def extrapolate(self, risk: Any, M_test: Any = None) -> Array:
        """Extend a risk curve, known at sizes 1, 2, ..., to ``M_test``."""
        return extrapolate(np.asarray(risk, np.float64), self._sizes(M_test))

    def _smoothers(self, X: Any, Y: Any, M: int | None, kwargs_est: dict[str, Any]) -> xr.Dataset:
        refuse_median(kwargs_est)
        return fitted_dataset(self, X, Y, self._count(kwargs_est.get("M0") or M), "gcv")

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
