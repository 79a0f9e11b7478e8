"""An ensemble's risk from its training residuals, corrected by its members' degrees of freedom."""

import warnings
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from dask_stability.errors import InputError, StabilityWarning, check_option
from dask_stability.plan import Array
from dask_stability.reducers import members
from dask_stability.reducers.blocks import Sums, require

NO_SMOOTHER = (
    "GCV needs each member's degrees of freedom, and these members have none: they are not a "
    "linear smoother. Bag Ridge, Lasso, ElasticNet or LinearRegression, give the member a "
    "get_gcv_input method, or use ECV."
)
_INTERPOLATES = (
    "A member's degrees of freedom reach the number of rows that it saw, so its residuals say "
    "nothing about its error. Regularise it more, draw more rows, or use ECV."
)


def _checked(search: xr.Dataset, method: str) -> tuple[xr.DataArray, xr.DataArray]:
    predictions = members.members_of(search)
    members.refuse_splits_and_groups(search, method)
    return predictions, require(search, "df", NO_SMOOTHER)


def _shrinkage(df: float, n_rows: Any) -> Any:
    """``(1 - df/n)²``, by which fitting shrinks the squared residuals."""
    if df >= np.min(n_rows) * (1 - 1e-9):
        raise InputError(
            f"The degrees of freedom ({df:.6g}) are at or above n ({np.min(n_rows):g}). "
            f"{_INTERPOLATES}"
        )
    _warn_if_close(df, np.min(n_rows))
    return (1 - df / n_rows) ** 2


def _warn_if_close(df: float, n_rows: float) -> None:
    if df > 0.99 * n_rows:
        message = (
            f"Degrees of freedom ({df:.4g}) are close to n ({n_rows:g}), so GCV is unreliable."
        )
        warnings.warn(message, StabilityWarning, stacklevel=1)


def gcv_risk(search: xr.Dataset, n_estimators: Any = None, *, type: str = "full") -> xr.DataArray:
    """Generalised cross-validation: training error over (1 - df/n)², lazily.

    It is biased for finite ensembles of subsamples; `cgcv_risk` removes that bias.

    Parameters
    ----------
    search : xarray.Dataset
        From `ensemble_predictions`, with linear members.
    n_estimators : number or sequence, optional
        By default, 1 to the number of fitted members, beyond which ``"union"`` cannot go.
    type : {"full", "union"}
        Use all rows, or those that any of the first M members drew.
    """
    return members.as_curve(gcv_curves(search, n_estimators, type), n_estimators)


def gcv_curves(search: xr.Dataset, n_estimators: Any, type: str) -> xr.Dataset:
    """GCV's ``risk``, beside the ``training_error`` that it scales."""
    check_option("type", type, ("full", "union"))
    predictions, df = _checked(search, "GCV")
    sizes = members.as_sizes(n_estimators, predictions.sizes["refit"], type == "union")
    return members.reduce_residuals(
        predictions,
        search["outcome"],
        [search["counts"], df],
        _all_rows if type == "full" else _drawn_rows,
        partial(_gcv, sizes),
        sizes,
        curves=("risk", "training_error"),
    )


def _all_rows(residuals: Array, counts: Array, df: Array) -> dict[str, Any]:
    moments = members.pair_moments(residuals).sum(axis=1)
    return {"moments": moments, "n": np.int64(residuals.shape[1]), "df": [df.mean()]}


def _drawn_rows(residuals: Array, counts: Array, df: Array) -> dict[str, Any]:
    drawn = np.logical_or.accumulate(counts > 0)
    errors = (members.prefix_errors(residuals) * drawn).sum(axis=1)
    return {"errors": errors, "drawn": drawn.sum(axis=1), "n": drawn[-1].sum(), "df": [df.mean()]}


def _gcv(sizes: Array, sums: Sums) -> dict[str, Array]:
    if "drawn" in sums:
        n_rows = sums["drawn"][sizes - 1]
        error = sums["errors"][sizes - 1] / n_rows
    else:
        n_rows = sums["n"]
        single, limit = sums["moments"] / n_rows
        error = members.on_line(single, limit, sizes)
    return {"risk": error / _shrinkage(sums["df"][0], n_rows), "training_error": error}


def cgcv_risk(
    search: xr.Dataset, n_estimators: Any = None, *, type: str | None = None
) -> xr.DataArray:
    """Corrected GCV, which is consistent at every ensemble size, lazily.

    Parameters
    ----------
    search : xarray.Dataset
        From `ensemble_predictions`, with linear members or ones that have ``get_gcv_input``.
    n_estimators : number or sequence, optional
        Any sizes, ``inf`` included. By default, 1 to the number of fitted members.
    type : {"leverage", "full", "ovlp"}, optional
        ``"leverage"``, the default, divides each in-bag residual by one minus its row's leverage,
        and so copes with uneven rows. ``"full"`` and ``"ovlp"`` are the published estimators
        (Bellec, Du, Koriyama, Patil and Tan) if rows are drawn without replacement, and our trace
        form if they repeat. Members with ``get_gcv_input`` have no leverage, and get ``"full"``.
    """
    predictions, df = _checked(search, "CGCV")
    has_hook = "adjustment" in search
    type = type or ("full" if has_hook else "leverage")
    check_option("type", type, ("full", "ovlp") if has_hook else ("leverage", "full", "ovlp"))
    sizes = members.as_sizes(n_estimators, predictions.sizes["refit"])
    contribute: Any
    if has_hook:
        contribute, others = partial(_by_hook, type), [search["adjustment"]]
    elif type == "leverage":
        contribute, others = _by_leverage, [search["leverage"]]
    else:
        contribute, others = _by_trace, [search["trace_step"]]
    others = [search["counts"], df, *others]
    finish = partial(_cgcv, type, sizes)
    result = members.reduce_residuals(
        predictions, search["outcome"], others, contribute, finish, sizes
    )
    return members.as_curve(result, n_estimators)


def _adjusted(adjusted: Array, counts: Array, df: Array, undefined: Array) -> dict[str, Any]:
    extra = {"undefined": undefined.sum(), "distinct": np.count_nonzero(counts) / len(counts)}
    return _all_rows(adjusted, counts, df) | extra


def _by_leverage(residuals: Array, counts: Array, df: Array, leverage: Array) -> dict[str, Any]:
    undefined = leverage > 1 - 1e-9
    return _adjusted(residuals / np.where(undefined, 1, 1 - leverage), counts, df, undefined)


def _by_trace(residuals: Array, counts: Array, df: Array, step: Array) -> dict[str, Any]:
    undefined = np.isinf(step)
    adjusted = residuals * (1 + counts * np.where(undefined, 0, step)[:, None])
    published = {
        "plain": members.pair_moments(residuals).sum(axis=1),
        "in_bag": np.einsum("mi,mi,mi->", counts, residuals, residuals) / len(counts),
        "repeats": np.count_nonzero(counts > 1),
    }
    return _adjusted(adjusted, counts, df, undefined) | published


def _by_hook(type: str, residuals: Array, counts: Array, df: Array, shift: Array) -> dict[str, Any]:
    undefined = np.isinf(shift)
    adjusted = residuals + np.where(undefined, 0, shift)
    sums = _adjusted(adjusted, counts, df, undefined)
    if type == "ovlp":
        in_bag = (counts > 0).astype(np.float64)
        masked = adjusted * in_bag
        sums |= {"products": masked @ masked.T, "overlaps": in_bag @ in_bag.T}
    return sums


def _cgcv(type: str, sizes: Array, sums: Sums) -> dict[str, Array]:
    if sums["undefined"]:
        cause = "A row has leverage 1: it alone fixes a coefficient. Use type='full', or ECV. "
        is_one_row = type == "leverage" and sums["df"][0] < 0.99 * sums["distinct"]
        raise InputError(cause.strip() if is_one_row else _INTERPOLATES)
    _warn_if_close(sums["df"][0], sums["distinct"])
    if "overlaps" in sums:
        means = np.ma.masked_array(sums["products"], sums["overlaps"] == 0) / sums["overlaps"]
        pairs = means[np.triu_indices(len(means), 1)]
        if not pairs.count():
            raise InputError("No two members share a row. Use type='full'.")
        single, limit = means.diagonal().mean(), pairs.mean()
    elif sums.get("repeats") == 0:
        single, limit = _published(type, sums)
    else:
        single, limit = sums["moments"] / sums["n"]
    return {"risk": members.on_line(single, limit, sizes)}


def _published(type: str, sums: Sums) -> tuple[float, float]:
    n, k, d = sums["n"], sums["distinct"], sums["df"][0]
    single, limit = sums["plain"] / n
    if type == "full":
        noise = single / (1 - 2 * d / n + d**2 / (k * n))
    else:
        noise = sums["in_bag"] / k / (1 - d / k) ** 2
    shrinkage = (1 - d / n) ** 2
    return single / shrinkage - (d / (n - d)) ** 2 * (n / k - 1) * noise, limit / shrinkage
