"""How far the refits of a decision tree tell the same story."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from dask_stability.errors import InputError
from dask_stability.plan import Array
from dask_stability.reducers.bands import check_two_refits, reduce_points, require

_NOT_RECORDED = "This needs an audit of a decision tree that was run with record='splits'."
_MOST_PAIRS = 2**22  # of trees, compared at once: 32 MB


def tree_stability(audit: xr.Dataset) -> xr.Dataset:
    """Say how far the refits of a decision tree test the same predictors, in the same order.

    Thresholds play no part. Every refit counts at every point, also in an out-of-bag audit. Read
    these beside the predictions' instability: a useless stump can be perfectly stable.

    Parameters
    ----------
    audit : xarray.Dataset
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
    tested, paths = (require(audit, name, _NOT_RECORDED) for name in ("split_feature", "path"))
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
    """A tree with no split has a root of its own kind."""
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
    """Sorted, equal codes form runs, and the commonest is the longest."""
    ordered, places = np.sort(paths, axis=0), np.arange(len(paths))[:, None]
    starts_run = np.ones(ordered.shape, bool)
    starts_run[1:] = ordered[1:] != ordered[:-1]
    lengths = places + 1 - np.maximum.accumulate(places * starts_run)
    return {"shares": lengths.max(axis=0).sum() / len(paths), "n_points": paths.shape[1]}


def _finish_paths(sums: Any) -> dict[str, float]:
    return {"path_agreement": sums["shares"] / sums["n_points"]}
