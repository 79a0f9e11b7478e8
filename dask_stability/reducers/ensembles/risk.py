"""An ensemble's risk at every size, from rows that its members did not see."""

from collections import Counter
from functools import partial
from itertools import product
from math import ceil
from typing import Any

import numpy as np
import xarray as xr

from dask_stability.docstrings import documented
from dask_stability.errors import InputError, check_count, check_option
from dask_stability.reducers.bands import Sums, require
from dask_stability.reducers.ensembles import members
from dask_stability.study.plan import Array

#: The chance that two members leave a row out is 0.47 among four bootstrap members, and 0.31 among
#: three. Below this, candidates are compared on mostly different rows, and luck picks the winner.
_LEAST_CHANCE = 0.4
#: That chance for the rarest rows over the commonest, so that no class loses over 5% of its weight.
_LEAST_EVENNESS = 0.95
#: Four standard deviations of a count's square root, so that luck does not get a draw refused.
_MARGIN = 2.0

REMEDY = (
    "Search with cv='auto' or cv=5, which hold rows out, or leave more rows out of bag: more "
    "members, bootstrap=True, a lower max_samples or milder weights."
)
_NO_ROWS = (
    "No row is out of bag for two members, so ECV has nothing to go on. Use bootstrap=True or "
    "max_samples below 1, more members, or cv=5."
)
_NO_WEIGHT = "No held-out row of a split has a sample_weight above 0. Use other folds."


def objection(rarest: float, commonest: float, n_members: int) -> str | None:
    """Why ECV would mislead, given the extremes of a row's chance that one member omits it."""
    if n_members < 2:
        return "ECV needs at least 2 members, to tell their spread from their shared error."
    least, most = (
        1 - (1 - chance) ** (n_members - 1) * (1 + (n_members - 1) * chance)
        for chance in (rarest, commonest)
    )
    if most == 0:
        return "every member sees every row, so there are no out-of-bag rows for ECV."
    start = f"a row's chance of being out of bag for two of the {n_members} members is"
    if least < _LEAST_EVENNESS * most:
        return (
            f"{start} {least:.0%} for some rows and {most:.0%} for others, so the out-of-bag rows "
            "that ECV uses do not represent the data."
        )
    if least < _LEAST_CHANCE:
        return f"{start} only {least:.1%}, so ECV has too few out-of-bag rows to go on."
    return None


def _tally(counts: Array, labels: Array, weights: Array) -> dict[str, Any]:
    """Count a band's rows, and their draws, by kind of row.

    Rows are of one kind if they have the same class, and weights within a factor of two.
    """
    counted = weights > 0
    names, classes = np.unique(labels[counted], return_inverse=True)
    powers, levels = np.unique(np.frexp(weights[counted])[1], return_inverse=True)
    kinds, codes = list(product(names.tolist(), powers.tolist())), classes * len(powers) + levels
    rows = np.bincount(codes, minlength=len(kinds))
    draws = np.bincount(codes, counts.sum(axis=0)[counted], len(kinds))
    return {
        "rows": +Counter(dict(zip(kinds, rows.tolist(), strict=True))),
        "draws": Counter(dict(zip(kinds, draws.tolist(), strict=True))),
        "repeats": np.count_nonzero(counts > 1),
    }


def _objection_to_counts(sums: Sums, n_members: int) -> str | None:
    """`objection`, with the chances estimated from the `_tally` of the draws that were made.

    With replacement, the estimates are moved by `_MARGIN` in favour of ECV.
    """
    slots = n_members * np.array(list(sums["rows"].values()))
    draws = np.array([sums["draws"][kind] for kind in sums["rows"]])
    if not sums["repeats"] and len({power for _, power in sums["rows"]}) > 1:
        return objection((1 - draws / slots).min(), (1 - draws / slots).max(), n_members)
    if not sums["repeats"]:  # without replacement, scikit-learn treats all classes alike
        chance = 1 - draws.sum() / slots.sum()
        return objection(chance, chance, n_members)
    rarest = np.exp(-(np.maximum(np.sqrt(draws) - _MARGIN, 0) ** 2) / slots).min()
    commonest = np.exp(-((np.sqrt(draws) + _MARGIN) ** 2) / slots).max()
    return objection(rarest, max(rarest, commonest), n_members)


@documented
def holdout_risk(
    search: xr.Dataset,
    n_estimators: Any = None,
    *,
    on: str | None = None,
    kind: str = "subsets",
    per_split: bool = False,
    aggregate: str = "mean",
    eta: float | None = None,
    random_state: int = 0,
) -> xr.DataArray:
    """Mean squared error (Brier score for classes) on held-out rows, by ensemble size, lazily.

    Validation rows are weighted by the search's ``sample_weight``, if it has one.

    $parameters
    search : xarray.Dataset
        From `ensemble_predictions`, with a splitter as ``cv`` or with ``X_test``.
    on : {"validation", "test"}, optional
        Each split's held-out rows, or the test rows. By default the first, if there are splits.
    kind : {"subsets", "prefix"}
        ``"subsets"`` is the exact mean over all subsets of the members of each size, and is
        unbiased beyond their number. ``"prefix"`` takes the first members, in order.
    per_split : bool
        Keep the ``split`` dimension, rather than average splits with equal weight.
    aggregate : {"mean", "median_of_means"}
        How the rows' errors are combined, as in `ecv_risk`.
    eta : float, optional
        Sets the number of groups for the median of means, as in `ecv_risk`.
    random_state : int
        Seeds those groups.

    Returns
    -------
    xarray.DataArray
        Mean squared error, or Brier score, along ``n_estimators`` and any ``candidate``, with the
        coordinate ``n_rows_used``.

    Examples
    --------
    $diabetes
    >>> from sklearn.ensemble import BaggingRegressor
    >>> bagging = BaggingRegressor(Ridge(0.1), 10, max_samples=0.5, random_state=0)
    >>> members = dst.ensemble_predictions(bagging, X, y, cv=3)
    >>> dst.holdout_risk(members, [1, 100]).round(-2).values
    array([3200., 3100.])
    """
    check_option("kind", kind, ("subsets", "prefix"))
    on = on or ("validation" if "held_out" in search else "test")
    check_option("on", on, ("validation", "test"))
    predictions, sizes = members.members_and_sizes(
        search, n_estimators, is_bounded=kind == "prefix"
    )
    if on == "validation":
        used = require(search, "held_out", "There are no validation rows. Pass cv=5 or a splitter.")
        outcome, weights = search["outcome"], used * members.weights_of(search)
    else:
        advice = "There are no held-out rows. Pass X_test and y_test, or a splitter as cv."
        test = search.drop_dims("point")
        require(test, "test_predictions", advice)
        test = test.rename(test_point="point")
        predictions, outcome = test["test_predictions"], test["test_outcome"]
        weights = members.weights_of(test)
    groups, n_groups = _point_groups(predictions.sizes["point"], aggregate, eta, random_state)
    contribute = partial(_held_out, kind, n_groups)
    finish = partial(_held_out_curve, kind, sizes)
    result = members.reduce_residuals(
        predictions, outcome, [weights, groups], contribute, finish, sizes
    )
    if "split" in result.dims and not per_split:
        n_used = result["n_rows_used"].sum("split")
        result = result.mean("split", skipna=False, keep_attrs=True).assign(n_rows_used=n_used)
    return members.as_curve(result, n_estimators)


def _point_groups(
    n_points: int, aggregate: str, eta: float | None, random_state: int
) -> tuple[xr.DataArray, int]:
    """Deal points into the near-equal groups of a median of means; a plain mean has one."""
    check_option("aggregate", aggregate, ("mean", "median_of_means"))
    if aggregate == "mean":
        return xr.DataArray(np.zeros(n_points, np.int64), dims="point"), 1
    if eta is not None and not 0 < eta <= 1:
        raise InputError(f"eta must lie between 0 and 1; got {eta!r}.")
    n_groups = int(np.clip(np.ceil(8 * np.log(1 / eta if eta else n_points)), 1, n_points))
    shuffled = np.random.default_rng(check_count("random_state", random_state, 0, 2**128))
    return xr.DataArray(shuffled.permutation(n_points) % n_groups, dims="point"), n_groups


def _by_group(values: Array, weights: Array, groups: Array, n_groups: int) -> dict[str, Array]:
    """Weighted sums of each figure (a row of ``values``) within each group of points."""
    return {
        "totals": np.array([np.bincount(groups, row * weights, n_groups) for row in values]),
        "weight": np.bincount(groups, weights, n_groups),
        "n": np.bincount(groups, minlength=n_groups),
    }


def _held_out(kind: str, n_groups: int, residuals: Array, weights: Array, groups: Array) -> Any:
    per_point = members.prefix_errors if kind == "prefix" else members.pair_moments
    used = weights > 0
    errors = per_point(residuals.compress(used, axis=1))
    return _by_group(errors, weights[used], groups[used], n_groups)


def _medians(sums: Sums, *, if_empty: str) -> Array:
    """The median of the groups' means, for each figure; with one group, the plain mean."""
    filled = sums["n"] > 0
    if not filled.any():
        raise InputError(if_empty)
    return np.asarray(np.median(sums["totals"][:, filled] / sums["weight"][filled], axis=1))


def _held_out_curve(kind: str, sizes: Array, sums: Sums) -> dict[str, Array]:
    risks = _medians(sums, if_empty=_NO_WEIGHT)
    if kind == "prefix":
        return {"risk": risks[sizes - 1]}
    single, limit = risks
    return {"risk": members.on_line(single, limit, sizes)}


@documented
def ecv_risk(
    search: xr.Dataset,
    n_estimators: Any = None,
    *,
    form: str = "per_point",
    aggregate: str = "mean",
    eta: float | None = None,
    random_state: int = 0,
) -> xr.DataArray:
    """Extrapolated cross-validation: the risk at any size from out-of-bag errors, lazily.

    The risk of M members is R∞ + (R₁ - R∞)/M, so two out-of-bag figures give the whole curve.
    Computing it raises `InputError` where the counts show that the rows out of bag twice are few,
    or are short of a class, as they are in a forest with strong class weights. Rows are weighted
    by the search's ``sample_weight``, if it has one.

    $parameters
    search : xarray.Dataset
        From `ensemble_predictions`.
    form : {"per_point", "pairwise"}
        ``"pairwise"`` is the published estimator (Du, Patil, Roeder and Kuchibhotla).
        ``"per_point"``, our extension, takes both figures from the same rows, so that the curve
        never rises and its slope is far less noisy.
    aggregate : {"mean", "median_of_means"}
        The median of means resists outliers, and is biased low for skewed errors.
    eta : float, optional
        The median is over ⌈8 ln(1/eta)⌉ groups of rows. By default eta is 1/n.
    random_state : int
        Seeds the groups.

    Returns
    -------
    xarray.DataArray
        Mean squared error, or Brier score, along ``n_estimators`` and any ``candidate``, with the
        coordinate ``n_rows_used``.

    $references Du et al., 2024

    Examples
    --------
    $diabetes
    >>> from sklearn.ensemble import BaggingRegressor
    >>> bagging = BaggingRegressor(Ridge(0.1), 10, max_samples=0.5, random_state=0)
    >>> members = dst.ensemble_predictions(bagging, X, y)
    >>> dst.ecv_risk(members, [1, 100]).round(-2).values
    array([3100., 3000.])
    """
    return ecv_curve(
        search,
        n_estimators,
        form=form,
        checks_rows=True,
        aggregate=aggregate,
        eta=eta,
        random_state=random_state,
    )


def ecv_curve(
    search: xr.Dataset,
    n_estimators: Any,
    *,
    form: str,
    checks_rows: bool,
    aggregate: str = "mean",
    eta: float | None = None,
    random_state: int = 0,
) -> xr.DataArray:
    """`ecv_risk`; without ``checks_rows`` it takes whatever out-of-bag rows there are."""
    check_option("form", form, ("per_point", "pairwise"))
    predictions = members.members_of(search)
    members.refuse_splits_and_groups(search, "ECV")
    sizes = members.as_sizes(n_estimators, predictions.sizes["refit"])
    groups, n_groups = _point_groups(predictions.sizes["point"], aggregate, eta, random_state)
    labels = search["outcome"] if "classes" in predictions.coords else xr.zeros_like(groups)
    result = members.reduce_residuals(
        predictions,
        search["outcome"],
        [search["counts"], members.weights_of(search), groups, labels],
        partial(_out_of_bag, form, n_groups),
        partial(_out_of_bag_curve, form, sizes, predictions.sizes["refit"], checks_rows),
        sizes,
    )
    return members.as_curve(result, n_estimators)


def _out_of_bag(form: str, n_groups: int, residuals: Array, *band: Array) -> Any:
    counts, weights, groups, labels = band
    if form == "pairwise":
        sums = _pairs(n_groups, residuals, counts, weights, groups)
    else:
        used, moments = members.unseen_moments(residuals, counts, weights)
        sums = _by_group(moments, weights[used], groups[used], n_groups)
    return sums | _tally(counts, labels, weights)


def _out_of_bag_curve(
    form: str, sizes: Array, n_members: int, checks_rows: bool, sums: Sums
) -> dict[str, Array]:
    single, limit = _from_pairs(sums) if form == "pairwise" else _medians(sums, if_empty=_NO_ROWS)
    if checks_rows and (reason := _objection_to_counts(sums, n_members)):
        raise InputError(f"{reason[0].upper()}{reason[1:]} {REMEDY}")
    return {"risk": members.on_line(single, limit, sizes)}


def _pairs(n_groups: int, residuals: Array, counts: Array, weights: Array, groups: Array) -> Any:
    """For each pair of members, on the rows that both omit: their weight and summed error."""
    shared, errors = np.zeros((2, n_groups, len(residuals), len(residuals)))
    for group in np.unique(groups):
        rows = groups == group
        unseen = (counts.compress(rows, axis=1) == 0).astype(np.float64)
        masked, weighted = residuals.compress(rows, axis=1) * unseen, unseen * weights[rows]
        squares = masked**2 @ weighted.T
        shared[group] = unseen @ weighted.T
        errors[group] = (squares + squares.T) / 4 + (masked * weights[rows]) @ masked.T / 2
    n_used = ((counts == 0).any(axis=0) & (weights > 0)).sum()
    return {"shared": shared, "errors": errors, "n": n_used}


def _from_pairs(sums: Sums) -> tuple[float, float]:
    """The risks of one member and of infinitely many, R₁ and 2 R₂ - R₁."""
    shared = sums["shared"]
    means = np.ma.median(
        np.ma.masked_array(sums["errors"] / np.where(shared, shared, 1), shared == 0), axis=0
    )
    singles, pairs = means.diagonal(), means[np.triu_indices(len(means), 1)]
    if not pairs.count():
        raise InputError(_NO_ROWS)
    return singles.mean(), 2 * pairs.mean() - singles.mean()


def extrapolate(curve: Array, sizes: Array) -> Array:
    """Extend a curve known at sizes 1, 2, ... with the line R∞ + (R₁ - R∞)/M that fits it."""
    if len(curve) < 2:
        raise InputError("Extrapolation needs the risk at two sizes or more.")
    known = np.arange(1, len(curve) + 1)
    limit = (curve - curve[0] / known).sum() / (1 - 1 / known).sum()
    within = curve[np.minimum(sizes, len(curve)).astype(int) - 1]
    return np.where(sizes <= len(curve), within, members.on_line(curve[0], limit, sizes))


def smallest_size(single: float, limit: float, slack: float, budget: float) -> float:
    """The least M whose risk is within ``slack`` of the risk at ``budget``, which may be inf."""
    excess = single - limit
    if excess <= 0:
        return 1
    return budget if slack == 0 else min(max(ceil(excess / (slack + excess / budget)), 1), budget)
