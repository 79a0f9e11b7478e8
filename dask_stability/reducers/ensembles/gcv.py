"""An ensemble's risk from its training residuals, corrected by its members' degrees of freedom."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from dask_stability.docstrings import documented
from dask_stability.errors import InputError, check_option, warn
from dask_stability.reducers.bands import Sums, require
from dask_stability.reducers.ensembles import members
from dask_stability.study.plan import Array

NO_SMOOTHER = (
    "GCV needs each member's degrees of freedom, and these members have none: they are not a "
    "linear smoother. Bag Ridge, Lasso, ElasticNet or LinearRegression, give the member a "
    "get_gcv_input method, or use ECV."
)
NO_WEIGHTS = (
    "GCV and CGCV take all rows to count alike, so they have no form for sample_weight. Use "
    "cv='auto', or folds."
)
_INTERPOLATES = (
    "A member's degrees of freedom reach the number of rows that it saw, so its residuals say "
    "nothing about its error. Regularise it more, draw more rows, or use ECV."
)

#: The values of ``member_kind`` that the GCV family takes. Any other names the step at fault.
FIXED_COLUMNS, SELECTS_COLUMNS = "fixed columns", "selects columns"

#: A leverage, or a share of the rows, this near 1 differs from it by rounding alone.
_ROUNDING = 1e-9
#: Slack is 1 - leverage. Dividing by less magnifies the error of the solvers that sparse data get.
_LEAST_SLACK = 1e-4
#: Where df passes this share of the distinct rows, the trace form drifts: up for lasso, by a
#: third at 0.9, and down for least squares. The published formula, on distinct rows, does not.
_TRACE_LIMIT = 0.7
#: Where df passes this share of the distinct rows, one row with under a twentieth of the mean of
#: 1 - leverage can double the leverage form. Wide ridge has no such row.
_LEVERAGE_LIMIT, _UNEVEN = 0.9, 20
#: Where df passes this share of all rows, the published formula can be off by a third or more.
_PUBLISHED_LIMIT = 0.85
#: True risk never rises with size, so a curve that rises by over 1% has lost its slope to noise.
_MOST_RISE = 1.01


def refuse_learned_features(kinds: Any) -> Array:
    """Refuse a step that learns features; or say, of each ``member_kind``, if it is fixed."""
    if steps := set(np.ravel(kinds)) - {FIXED_COLUMNS, SELECTS_COLUMNS}:
        raise InputError(
            f"{min(steps)} learns features from the rows that a member draws, so its residuals "
            "there say little about new rows. GCV and CGCV take only scalers and fixed bases "
            "before the model. Use ECV or folds, as cv='auto' does."
        )
    return np.asarray(np.asarray(kinds) == FIXED_COLUMNS)


def _checked(search: xr.Dataset, method: str) -> tuple[xr.DataArray, xr.DataArray, xr.DataArray]:
    """Return the predictions, the degrees of freedom, and which candidates have fixed columns."""
    predictions = members.members_of(search, least=1)
    members.refuse_splits_and_groups(search, method)
    if "sample_weight" in search.data_vars:
        raise InputError(NO_WEIGHTS)
    df = require(search, "df", NO_SMOOTHER)
    if "adjustment" in search:
        return predictions, df, xr.DataArray(False)
    advice = "This needs the coordinate member_kind, as ensemble_predictions returns it."
    kinds = require(search, "member_kind", advice)
    is_fixed = xr.apply_ufunc(
        refuse_learned_features, kinds, dask="parallelized", output_dtypes=[bool]
    )
    return predictions, df, is_fixed


def _shrinkage(df: float, n_rows: Any) -> Any:
    """``(1 - df/n)²``, by which fitting shrinks the squared residuals."""
    if df >= np.min(n_rows) * (1 - _ROUNDING):
        raise InputError(
            f"The degrees of freedom ({df:.6g}) are at or above n ({np.min(n_rows):g}). "
            f"{_INTERPOLATES}"
        )
    _warn_if_close(df, np.min(n_rows))
    return (1 - df / n_rows) ** 2


def _warn_if_close(df: float, n_rows: float) -> None:
    if df > 0.99 * n_rows:
        warn(f"Degrees of freedom ({df:.4g}) are close to n ({n_rows:g}), so GCV is unreliable.")


@documented
def gcv_risk(search: xr.Dataset, n_estimators: Any = None, *, type: str = "full") -> xr.DataArray:
    """Generalised cross-validation: training error over (1 - df/n)², lazily.

    It is biased for finite ensembles of subsamples; `cgcv_risk` removes that bias.

    $parameters
    search : xarray.Dataset
        From `ensemble_predictions`, with linear members, behind scalers and fixed bases at most.
    n_estimators : number or sequence, optional
        By default, 1 to the number of fitted members, beyond which ``"union"`` cannot go.
    type : {"full", "union"}
        Use all rows, or those that any of the first M members drew.

    Returns
    -------
    xarray.DataArray
        Mean squared error, along ``n_estimators`` and any ``candidate``, with the
        coordinate ``n_rows_used``.

    $references Bellec et al., 2024

    Examples
    --------
    $diabetes
    >>> from sklearn.ensemble import BaggingRegressor
    >>> bagging = BaggingRegressor(Ridge(0.1), 10, max_samples=0.5, random_state=0)
    >>> members = dst.ensemble_predictions(bagging, X, y)
    >>> dst.gcv_risk(members, [1, 100]).round(-2).values
    array([3100., 3000.])
    """
    return members.as_curve(gcv_curves(search, n_estimators, type), n_estimators)


def gcv_curves(search: xr.Dataset, n_estimators: Any, type: str) -> xr.Dataset:
    """GCV's ``risk``, beside the ``training_error`` that it scales."""
    check_option("type", type, ("full", "union"))
    predictions, df, is_fixed = _checked(search, "GCV")
    _, sizes = members.members_and_sizes(search, n_estimators, is_bounded=type == "union")
    return members.reduce_residuals(
        predictions,
        search["outcome"],
        [search["counts"], df, is_fixed],  # the last, once computed, refuses learned features
        _all_rows if type == "full" else _drawn_rows,
        partial(_gcv, sizes),
        sizes,
        curves=("risk", "training_error"),
    )


def _all_rows(residuals: Array, counts: Array, df: Array, *_: Array) -> dict[str, Any]:
    """A band's sums. A list, as of ``df``, is joined across bands and not added up."""
    moments = members.pair_moments(residuals).sum(axis=1)
    return {"moments": moments, "n": np.int64(residuals.shape[1]), "df": [df.mean()]}


def _drawn_rows(residuals: Array, counts: Array, df: Array, *_: Array) -> dict[str, Any]:
    """The same on the rows that any of the first M members drew, for each M."""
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


@documented
def cgcv_risk(
    search: xr.Dataset, n_estimators: Any = None, *, type: str | None = None
) -> xr.DataArray:
    """Corrected GCV, which is consistent at every ensemble size, lazily.

    $parameters
    search : xarray.Dataset
        From `ensemble_predictions`, with linear members or ones that have ``get_gcv_input``.
    type : {"leverage", "full", "ovlp"}, optional
        ``"leverage"`` divides each in-bag residual by one minus its row's leverage, and so copes
        with uneven rows. ``"full"`` and ``"ovlp"`` are the published estimators (Bellec, Du,
        Koriyama, Patil and Tan) if rows are drawn without replacement. If rows repeat they are
        our trace form, or, where that drifts, the published ``"full"`` on the distinct rows.
        By default each candidate gets ``"leverage"`` if it is ridge or least squares and no row
        has leverage near 1, and else ``"full"``. That is refused if the degrees of freedom reach
        the distinct rows drawn or 0.85 of all rows, or if its curve rises. Members with
        ``get_gcv_input`` get ``"full"``.

    Returns
    -------
    xarray.DataArray
        Mean squared error, along ``n_estimators`` and any ``candidate``, with the
        coordinate ``n_rows_used``.

    $references Bellec et al., 2024

    Examples
    --------
    $diabetes
    >>> from sklearn.ensemble import BaggingRegressor
    >>> bagging = BaggingRegressor(Ridge(0.1), 10, max_samples=0.5, random_state=0)
    >>> members = dst.ensemble_predictions(bagging, X, y)
    >>> dst.cgcv_risk(members, [1, 100]).round(-2).values
    array([3100., 3000.])
    """
    predictions, df, is_fixed = _checked(search, "CGCV")
    _, sizes = members.members_and_sizes(search, n_estimators)
    contribute: Any
    if "adjustment" in search:
        contribute, others = partial(_adjusted, type), [search["adjustment"]]
        finish, types = partial(_adjusted_curve, sizes), ["full", "ovlp"]
    else:
        contribute, others = _every_form, [search["leverage"], search["trace_step"], is_fixed]
        finish, types = partial(_linear_curve, type, sizes), ["leverage", "full", "ovlp"]
    if type is not None:
        check_option("type", type, types)
    result = members.reduce_residuals(
        predictions, search["outcome"], [search["counts"], df, *others], contribute, finish, sizes
    )
    return members.as_curve(result, n_estimators)


def _with_distinct_rows(residuals: Array, counts: Array, df: Array) -> dict[str, Any]:
    """`_all_rows`, and the mean number of distinct rows that a member drew."""
    return _all_rows(residuals, counts, df) | {"distinct": np.count_nonzero(counts) / len(counts)}


def _every_form(
    residuals: Array, counts: Array, df: Array, leverage: Array, step: Array, is_fixed: Array
) -> dict[str, Any]:
    """A band's sums for all forms of CGCV, since the choice of one depends on every band."""
    slack, interpolates = 1 - leverage, np.isinf(step)
    by_leverage = residuals / np.maximum(slack, _ROUNDING)
    by_trace = residuals * (1 + counts * np.where(interpolates, 0, step)[:, None])
    return _with_distinct_rows(residuals, counts, df) | {
        "leverage": members.pair_moments(by_leverage).sum(axis=1),
        "trace": members.pair_moments(by_trace).sum(axis=1),
        "in_bag": np.einsum("mi,mi,mi->", counts, residuals, residuals) / len(counts),
        "repeats": np.count_nonzero(counts > 1),
        "slack": [slack.min()],
        "interpolates": [interpolates.any()],
        "is_fixed": [is_fixed.item()],
    }


def _linear_curve(type: str | None, sizes: Array, sums: Sums) -> dict[str, Array]:
    """CGCV of scikit-learn's linear models, in the form asked for or else one that holds."""
    df, n_rows = sums["df"][0], sums["n"]
    if df >= sums["distinct"] * (1 - _ROUNDING):
        raise InputError(_INTERPOLATES)
    df_share = df / sums["distinct"]
    # The leverage form is sound for fixed columns, if no row's leverage is too near 1.
    uneven = (1 - df_share) / _UNEVEN if df_share > _LEVERAGE_LIMIT else 0
    holds = sums["is_fixed"][0] and min(sums["slack"]) > max(_LEAST_SLACK, uneven)
    trace_drifts = not holds and (df_share > _TRACE_LIMIT or sums["interpolates"][0])
    if type == "leverage" or (type is None and holds):
        if min(sums["slack"]) < _ROUNDING:
            raise InputError("A row has leverage 1: it alone fixes a coefficient. Leave type out.")
        if trace_drifts:
            warn("For these members type='leverage' may be many times too high. Leave it out.")
        single, limit = sums["leverage"] / n_rows
    elif sums["repeats"]:
        single, limit = _published("full", sums) if trace_drifts else sums["trace"] / n_rows
    else:
        single, limit = _published(type or "full", sums)
    if not holds and (df > _PUBLISHED_LIMIT * n_rows or limit > _MOST_RISE * single):
        message = (
            f"The degrees of freedom ({df:.4g}) are so near the number of distinct rows drawn "
            f"({sums['distinct']:.4g} of {n_rows}) that no form of CGCV holds. Regularise the "
            "member more, draw fewer rows, or use cv='auto'."
        )
        if type is None:
            raise InputError(message)
        warn(message)
    elif type is not None:
        _warn_if_close(df, sums["distinct"])
    return {"risk": members.on_line(single, limit, sizes)}


def _adjusted(
    type: str | None, residuals: Array, counts: Array, df: Array, shift: Array
) -> dict[str, Any]:
    """A band's sums for members whose own ``get_gcv_input`` says how to ``shift`` residuals."""
    undefined = np.isinf(shift)
    adjusted = residuals + np.where(undefined, 0, shift)
    sums = _with_distinct_rows(adjusted, counts, df) | {"undefined": undefined.sum()}
    if type == "ovlp":
        in_bag = (counts > 0).astype(np.float64)
        masked = adjusted * in_bag
        sums |= {"products": masked @ masked.T, "overlaps": in_bag @ in_bag.T}
    return sums


def _adjusted_curve(sizes: Array, sums: Sums) -> dict[str, Array]:
    if sums["undefined"]:
        raise InputError(_INTERPOLATES)
    _warn_if_close(sums["df"][0], sums["distinct"])
    if len(sums.get("overlaps", ())) == 1:
        single, limit = (sums["products"] / sums["overlaps"]).item(), np.nan
    elif "overlaps" in sums:
        means = np.ma.masked_array(sums["products"], sums["overlaps"] == 0) / sums["overlaps"]
        pairs = means[np.triu_indices(len(means), 1)]
        if not pairs.count():
            raise InputError("No two members share a row. Use type='full'.")
        single, limit = means.diagonal().mean(), pairs.mean()
    else:
        single, limit = sums["moments"] / sums["n"]
    return {"risk": members.on_line(single, limit, sizes)}


def _published(type: str, sums: Sums) -> tuple[float, float]:
    """Bellec and others' risks of one member and of infinitely many.

    There are n rows, of which a member draws k distinct ones, and it has d degrees of freedom.
    """
    n, k, d = sums["n"], sums["distinct"], sums["df"][0]
    single, limit = sums["moments"] / n
    if type == "full":
        noise = single / (1 - 2 * d / n + d**2 / (k * n))
    else:
        noise = sums["in_bag"] / k / (1 - d / k) ** 2
    shrinkage = (1 - d / n) ** 2
    return single / shrinkage - (d / (n - d)) ** 2 * (n / k - 1) * noise, limit / shrinkage


#: In a candidate's description, the path of a step of a member's pipeline.
_STEP = re.compile(r"estimator\.(.*\.)?((steps|transformers)\.\d+\.1|remainder)")
#: These learn at most a few figures per column, so they treat drawn rows and new ones alike.
_SCALERS_AND_FIXED_BASES = {
    "AdditiveChi2Sampler",
    "Binarizer",
    "FunctionTransformer",
    "KBinsDiscretizer",
    "MaxAbsScaler",
    "MinMaxScaler",
    "MissingIndicator",
    "Normalizer",
    "OneHotEncoder",
    "OrdinalEncoder",
    "PolynomialCountSketch",
    "PolynomialFeatures",
    "PowerTransformer",
    "QuantileTransformer",
    "RBFSampler",
    "RobustScaler",
    "SimpleImputer",
    "SkewedChi2Sampler",
    "SplineTransformer",
    "StandardScaler",
}
_SELECTING = {"Lasso", "ElasticNet"}
_MODELS_AND_CONTAINERS = _SELECTING | {"LinearRegression", "Ridge", "Pipeline", "ColumnTransformer"}
_NO_STEP = {"None", "'passthrough'", "'drop'"}
_ACCEPTED = _SCALERS_AND_FIXED_BASES | _MODELS_AND_CONTAINERS | _NO_STEP


def member_kind(description: Mapping[str, str]) -> str:
    """`FIXED_COLUMNS`, `SELECTS_COLUMNS`, or the name of a step that learns features from rows."""
    names = {
        path: text.rpartition(".")[2] if text.startswith("sklearn.") else text
        for path, text in description.items()
    }
    for path, name in names.items():
        if _STEP.fullmatch(path) and name not in _ACCEPTED:
            return name
    selects = any(
        name in _SELECTING or (path.endswith(".positive") and name == "True")
        for path, name in names.items()
    )
    return SELECTS_COLUMNS if selects else FIXED_COLUMNS


def kind_of_members(description: Mapping[str, str]) -> str:
    """`member_kind` for a whole candidate: a step before the ensemble counts as one inside it."""
    own = {at: text for at, text in description.items() if not text.endswith(".BaggingRegressor")}
    return member_kind({f"estimator.{at}": text for at, text in own.items()})
