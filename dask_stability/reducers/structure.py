"""How steadily the refits select predictors, sign them and split on them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from dask_stability.docstrings import documented
from dask_stability.errors import InputError, check_level
from dask_stability.reducers.bands import check_two_refits, reduce_points, require
from dask_stability.reducers.views import Result, as_dataset
from dask_stability.study.plan import OF_ORIGINAL, Array

_BY_DEFAULT = "coefficients", "importances"
_MOST_SELECTED = 0.9  # of the predictors, on average, by a model that is said to select
_NOT_RECORDED = (
    "This needs an audit that was run with record='coefficients' or record='importances'."
)
_NO_SPLITS = "This needs an audit of a decision tree that was run with record='splits'."
_MOST_PAIRS = 2**22  # of trees, compared at once: 32 MB


@documented
def feature_stability(
    audit: Result, *, recorded: str | None = None, level: float = 0.95
) -> xr.Dataset:
    """Say how often each predictor is selected, how often its sign holds, and how far it ranges.

    A predictor is selected where its recorded value is not zero. A column that a refit lacks,
    because a selector dropped it or the resample lacks its category, is not selected. With *p* the
    selection frequencies of *d* predictors in *B* refits, and *k* their sum, the stability index is
    ``1 - mean(p (1 - p)) B / (B - 1) / ((k / d) (1 - k / d))``.

    $parameters
    audit : Audit or xarray.Dataset
        From `bootstrap_predictions` with ``record="coefficients"`` or ``"importances"``.
    level : float
        The share of the refits that lie between ``lower`` and ``upper``.

    Returns
    -------
    xarray.Dataset
        Lazy. Along ``feature``: ``selection_frequency``; ``sign_agreement``, the share of refits
        with the sign of ``original``, where zero is a sign of its own; ``original``, the value in
        the fit on all rows; and ``lower`` and ``upper``, percentiles of the refits, zeros included.
        For the whole model: ``mean_selected``, and ``stability_index``, which is 1 if every refit
        selects the same predictors, near 0 if they select at random, and NaN if all or none are
        always selected. ``n_refits`` counts the refits that are read; with several classes, one
        that lacks a class is left out for it. Other dimensions, such as ``classes``, are kept.

    $references Nogueira et al., 2018

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Lasso
    >>> from dask_stability import bootstrap_predictions
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> audit = bootstrap_predictions(Lasso(), X, y, random_state=0, record="coefficients")
    >>> feature_stability(audit)["selection_frequency"].sel(feature=["age", "bmi"]).values
    array([0., 1.])
    """
    audit = as_dataset(audit)
    check_level(level)
    refits, original = along_features(audit, recorded)
    is_counted = refits.notnull()
    n_counted = is_counted.sum("refit")
    n_refits = n_counted.where(n_counted > 0)
    frequency = (is_counted & (refits != 0)).sum("refit") / n_refits
    agreement = (np.sign(refits) == np.sign(original)).sum("refit") / n_refits
    n_features = frequency.count("feature")
    n_features = n_features.where(n_features > 0)
    variances = frequency * (1 - frequency) * n_refits / (n_refits - 1).where(n_refits > 1)
    share = frequency.sum("feature") / n_features
    by_chance = share * (1 - share)
    index = 1 - variances.sum("feature", min_count=1) / n_features / by_chance.where(by_chance > 0)
    limits = _percentiles(refits, [50 * (1 - level), 50 * (1 + level)])
    figures = {
        "selection_frequency": frequency,
        "sign_agreement": agreement,
        "original": original,
        "lower": limits.isel(limit=0),
        "upper": limits.isel(limit=1),
        "mean_selected": frequency.sum("feature", min_count=1),
        "stability_index": index,
        "n_refits": n_counted.max("feature"),
    }
    # Adding 0 gives each its own last task: dask.compute fails if one variable needs another.
    stability = xr.Dataset({name: figure.drop_attrs() + 0 for name, figure in figures.items()})
    stability.attrs = {"recorded": refits.name, "level": level}
    if favours := audit[refits.name].attrs.get("favours"):
        stability.attrs["favours"] = favours
    return stability.drop_vars("out_of_bag", errors="ignore")


def along_features(audit: xr.Dataset, recorded: str | None) -> tuple[xr.DataArray, xr.DataArray]:
    """The refits' values and the original's, with 0 for a column that a fit lacks.

    NaN is left for a class that a refit lacks, and for a column that is another candidate's.
    """
    require(audit, "refit", _NOT_RECORDED)
    if not isinstance(recorded, str | None):
        raise InputError(f"recorded must be one name; got {type(recorded).__name__}.")
    name = recorded or next((name for name in _BY_DEFAULT if name in audit), _BY_DEFAULT[0])
    advice = _NOT_RECORDED if recorded is None else f"The audit has not recorded {name!r}."
    refits, original = (require(audit, each, advice) for each in (name, OF_ORIGINAL + name))
    if "feature" not in refits.dims:
        refits, original = (_with_features(array, name) for array in (refits, original))
    check_two_refits(refits)
    if "refit" in original.dims:  # as Dataset.where leaves it
        original = original.max("refit")
    is_offered = refits.notnull().any("refit") | original.notnull()
    is_fitted = refits.notnull().any("feature") if name in _BY_DEFAULT else True
    return refits.fillna(0).where(is_offered & is_fitted), original.fillna(0).where(is_offered)


def _with_features(array: xr.DataArray, name: str) -> xr.DataArray:
    """Give a ``feature`` dimension to one selected predictor, or to a function's values."""
    if name in _BY_DEFAULT and "feature" in array.coords:  # one has been selected
        return array.expand_dims("feature", -1)
    if f"{name}_0" not in array.dims or f"{name}_1" in array.dims:
        raise InputError(f"The recorded {name!r} is not one number for each predictor.")
    return array.rename({f"{name}_0": "feature"})


def _percentiles(refits: xr.DataArray, percents: list[float]) -> xr.DataArray:
    def along_last(values: Array) -> Array:
        limits, is_missing = np.percentile(values, percents, axis=-1), np.isnan(values)
        has_some = is_missing.any(axis=-1) & ~is_missing.all(axis=-1)
        if has_some.any():  # nanpercentile is far slower, so only these get it
            limits[:, has_some] = np.nanpercentile(values[has_some], percents, axis=-1)
        return np.moveaxis(limits, 0, -1)

    return xr.apply_ufunc(
        along_last,
        refits.chunk(refit=-1),
        input_core_dims=[["refit"]],
        output_core_dims=[["limit"]],
        dask="parallelized",
        output_dtypes=[float],
        dask_gufunc_kwargs={"output_sizes": {"limit": len(percents)}},
    )


def selects(stability: xr.Dataset) -> bool:
    """Whether a model drops predictors, beyond the odd category that a resample lacks."""
    return bool(stability["selection_frequency"].mean() < _MOST_SELECTED)


def most_notable(stability: xr.Dataset, *, by_selection: bool) -> xr.Dataset:
    """One model's computed figures, its own predictors only, with the largest first."""
    stability = stability.isel(feature=stability["selection_frequency"].notnull().values)
    keys = [-abs(stability["lower"] + stability["upper"]), -abs(stability["original"])]
    if by_selection:
        keys.append(-stability["selection_frequency"])  # the last key sorts first
    return stability.isel(feature=np.lexsort([key.values for key in keys]))


@documented
def tree_stability(audit: Result) -> xr.Dataset:
    """Say how far the refits of a decision tree test the same predictors, in the same order.

    Thresholds play no part. Every refit counts at every point, also in an out-of-bag audit. Read
    these beside the predictions' instability: a useless stump can be perfectly stable.

    $parameters
    audit : Audit or xarray.Dataset
        From `bootstrap_predictions` with ``record="splits"``.

    Returns
    -------
    xarray.Dataset
        Lazy, with a value for each candidate. ``root_agreement`` is the share of refits that have
        the commonest first split. ``explanation_instability`` compares two refits by how often
        each tests each predictor in its first four levels: it is one less the sum of the smaller
        counts over the sum of the larger, averaged over all pairs, so 0 means the same predictors
        and 1 none in common. ``path_agreement`` is the share of refits that test a point on its
        commonest sequence of predictors, averaged over the points.

    References
    ----------
    The three measures are those of the Python package stable-cart, version 3.1.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from sklearn.tree import DecisionTreeClassifier
    >>> from dask_stability import bootstrap_predictions
    >>> X, y = load_wine(return_X_y=True, as_frame=True)
    >>> tree = DecisionTreeClassifier(max_depth=2)
    >>> audit = bootstrap_predictions(tree, X, y, random_state=0, record="splits")
    >>> float(tree_stability(audit)["root_agreement"])
    0.43
    """
    audit = as_dataset(audit)
    tested, paths = (require(audit, name, _NO_SPLITS) for name in ("split_feature", "path"))
    check_two_refits(tested)
    if "point" in tested.dims or "node" in paths.dims:
        raise InputError("Select refits and points with isel or sel; where() mixes the two up.")
    tested = tested if "node" in tested.dims else tested.expand_dims("node")
    if "root" not in tested["node"]:
        raise InputError("The root is not among the nodes that are selected.")
    paths = paths if "point" in paths.dims else paths.expand_dims("point")
    figures = {
        "root_agreement": _of_each_candidate(_root_agreement, tested.sel(node=["root"])),
        "explanation_instability": _of_each_candidate(_mean_distance, tested),
    }
    along_paths = reduce_points([paths], _add_paths, _finish_paths, {"path_agreement": {}})
    return xr.Dataset(figures | dict(along_paths)).drop_vars("out_of_bag", errors="ignore")


def _of_each_candidate(function: Callable[[Array], float], tested: xr.DataArray) -> xr.DataArray:
    return xr.apply_ufunc(
        function,
        tested.chunk(refit=-1, node=-1),
        input_core_dims=[["refit", "node"]],
        vectorize=True,
        dask="parallelized",
        output_dtypes=[float],
        keep_attrs=False,
    )


def _root_agreement(roots: Array) -> float:
    """The share of refits with the commonest first split. Having no split counts as one."""
    return float(np.bincount(pd.factorize(roots.ravel())[0]).max() / len(roots))


def _mean_distance(tested: Array) -> float:
    """The mean Jaccard distance between the refits' multisets of tested predictors."""
    codes = pd.factorize(np.where(tested == "", None, tested).ravel())[0].reshape(tested.shape)  # type: ignore[call-overload]
    multisets, n_alike = np.unique(np.sort(codes), axis=0, return_counts=True)
    # The k-th test of a predictor is an item of its own, which turns the multisets into sets.
    rows, places = np.nonzero(multisets >= 0)
    first_places = np.array([row.searchsorted(row) for row in multisets])[rows, places]
    items = pd.factorize(multisets[rows, places] * tested.shape[1] + places - first_places)[0]
    has_item = np.zeros((len(multisets), items.max(initial=0) + 1), np.float32)
    has_item[rows, items] = 1
    sizes, total = has_item.sum(axis=1, dtype=np.float64), 0.0
    step = max(1, _MOST_PAIRS // len(multisets))
    for some in (slice(start, start + step) for start in range(0, len(multisets), step)):
        shared = has_item[some] @ has_item.T
        either = sizes[some, None] + sizes - shared
        total += n_alike[some] @ ((either - shared) / np.maximum(either, 1)) @ n_alike
    return float(total / (len(tested) * (len(tested) - 1)))


def _add_paths(paths: Array) -> dict[str, Any]:
    """Sum, over points, the share of refits on the commonest path: the longest run when sorted."""
    ordered, places = np.sort(paths, axis=0), np.arange(len(paths))[:, None]
    starts_run = np.ones(ordered.shape, bool)
    starts_run[1:] = ordered[1:] != ordered[:-1]
    lengths = places + 1 - np.maximum.accumulate(places * starts_run)
    return {"shares": lengths.max(axis=0).sum() / len(paths), "n_points": paths.shape[1]}


def _finish_paths(sums: Any) -> dict[str, float]:
    return {"path_agreement": sums["shares"] / sums["n_points"]}
