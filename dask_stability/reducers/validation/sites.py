"""Internal-external validation: each site's scores by a model of the others, and their mean."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from scipy.optimize import minimize_scalar

from dask_stability.docstrings import documented
from dask_stability.errors import InputError, check_level
from dask_stability.metrics.rows import Meaning
from dask_stability.metrics.table import Scale, default_names
from dask_stability.reducers import views
from dask_stability.reducers.bands import require
from dask_stability.reducers.subgroups import check_enough_for_a_curve
from dask_stability.reducers.validation.corrections import moments
from dask_stability.reducers.validation.held_out import (
    DIFFERENCES,
    HeldOutScores,
    Resampled,
    difference,
    within_any_cluster,
)
from dask_stability.reducers.validation.intervals import Scaling, critical_value
from dask_stability.reducers.validation.operands import at_once
from dask_stability.reducers.validation.performance import validation_of_scores
from dask_stability.reducers.views import Result, as_dataset
from dask_stability.study.plan import Array

POOLED, NEW_SITE = "pooled", "new site"  # the labels that follow those of the sites
LEAST_SITES = 3  # two would give the variance between sites one degree of freedom
_NO_SITES = "This needs an audit with sites=, which leaves out each site in turn."
#: The variance between sites is first tried at so many values: its likelihood may have two peaks.
_N_TRIED = 50


@documented
def site_performance(
    audit: Result,
    *,
    level: float = 0.95,
    scores: Any = None,
    class_label: Any = None,
    reference: Any = None,
) -> xr.Dataset:
    """Score each site by the model that left it out, and pool the sites.

    The scores are pooled by a random-effects meta-analysis, a bounded one on a logit or log scale.
    The variance between sites is estimated by REML, and the mean has Hartung and Knapp's variance,
    but never less than the usual one.

    $parameters
    audit : Audit or xarray.Dataset
        From `audit` with ``sites``.
    scores : str, callable, list or dict, optional
        As in `corrected_performance`.

    Returns
    -------
    xarray.Dataset
        Lazy, along ``site``, ``score``, and any ``candidate``, ``horizon`` or ``output``.

        - ``estimate``, ``lower``, ``upper``: each site's score and its confidence interval. Two
          labels follow the sites: ``"pooled"`` has their mean, and ``"new site"`` the range in
          which the score at another site should lie. A site too small to score has NaN.
        - ``tau``: the standard deviation between sites, on the scale of the pooling.
        - ``n_rows``: the size of each site.
        - ``difference``, ``difference_lower``, ``difference_upper``: with several candidates, the
          same for each one's score minus that of ``reference``.

    $references Debray et al., 2017

    Examples
    --------
    $diabetes
    >>> audit = dst.audit(Ridge(0.1), X, y, sites=[0, 1, 2, 3] * 110 + [0, 1], n_refits=20)
    >>> pooled = dst.site_performance(audit).sel(site="pooled", score="r2")
    >>> round(pooled["estimate"].values.item(), 1)
    0.5
    """
    return by_site(
        as_dataset(audit), level=level, scores=scores, class_label=class_label, reference=reference
    )


def by_site(
    audit: xr.Dataset,
    *,
    level: float,
    by_default: Callable[[Meaning], list[str]] = default_names,
    **chosen: Any,
) -> xr.Dataset:
    """What `site_performance` gives. ``chosen`` are its arguments that choose the scores."""
    check_level(level)
    audit = views.refitted(audit)
    require(audit, "at_left_out_site", _NO_SITES)
    validation, names = validation_of_scores(
        audit, "auto", level=level, by_default=by_default, **chosen
    )
    wanted = HeldOutScores(validation.meaning, validation.scores, level, validation.reference)
    if "horizon" not in audit.dims:
        found = _at_one_horizon(wanted, audit)
    else:  # a site may have enough events by one, and not by another
        each = [
            _at_one_horizon(wanted, one.squeeze("horizon")) for _, one in audit.groupby("horizon")
        ]
        found = xr.concat(each, "horizon", data_vars="all").sel(horizon=audit["horizon"].values)
    if wanted.meaning.event is not None:
        found = found.assign_coords(classes=wanted.meaning.event_label)
    return found.assign_coords(score=names).drop_vars(["out_of_bag", "event"], errors="ignore")


def _at_one_horizon(wanted: HeldOutScores, audit: xr.Dataset) -> xr.Dataset:
    codes, labels = pd.factorize(views.along_points(audit["left_out_site"]).values, sort=True)
    parts = [_scorable(audit.isel(point=codes == code), wanted) for code in range(len(labels))]
    gathered, has_clusters = {}, {}
    for code, part in enumerate(parts):
        if part is not None:
            held_out = views.along_points(part["at_left_out_site"]).expand_dims("cv_repeat")
            gathered[str(code)] = wanted.resampled(part, held_out, is_refit=True)
            has_clusters[str(code)] = "resampled_cluster" in part.variables
    if len(gathered) < LEAST_SITES:
        small = [label for label, part in zip(labels.tolist(), parts, strict=True) if part is None]
        when = f" by the horizon {audit['horizon'].item():g}" if "horizon" in audit.coords else ""
        others = f" {len(small)} more have too few known outcomes{when}." if small else ""
        raise InputError(
            f"Pooling needs at least {LEAST_SITES} sites that can be scored, and these rows have "
            f"{len(gathered)}.{others}"
        )
    first = next(iter(gathered.values()))
    dims = [dim for dim in first.dims if dim not in ("block", "refit", "of")]
    names = ["estimate", "lower", "upper", "tau", *DIFFERENCES * (wanted.reference is not None)]
    finish = partial(_finish, wanted, dims, len(labels), has_clusters)
    sites = pd.Index([*labels.tolist(), POOLED, NEW_SITE], dtype=object)
    gathered["site"] = xr.DataArray(np.arange(len(sites)), dims="site")
    arrays = at_once(finish, gathered, ["site", *dims], [float] * len(names))
    found = xr.Dataset(dict(zip(names, arrays, strict=True)))
    sizes = np.bincount(codes[codes >= 0])
    n_scored = sum(size for size, part in zip(sizes, parts, strict=True) if part is not None)
    found = found.assign(tau=found["tau"].isel(site=0))
    return found.assign_coords(site=sites).assign(n_rows=("site", [*sizes, n_scored, 0]))


def _scorable(site: xr.Dataset, wanted: HeldOutScores) -> xr.Dataset | None:
    """A site's rows with their own censoring; None if they are too few, or end too soon."""
    meaning = wanted.meaning
    try:
        if meaning.is_censored:
            site = views.with_weights(site, views.follow_up_of(site)[1])
        check_enough_for_a_curve(site, None if meaning.has_labels else meaning.event_label)
    except InputError:
        return None
    return within_any_cluster(site)


def _finish(
    wanted: HeldOutScores,
    dims: Sequence[Any],
    n_sites: int,
    has_clusters: Mapping[str, bool],
    gathered: Mapping[str, Array],
) -> tuple[Array, ...]:
    """``has_clusters`` and ``gathered`` are by each scored site's position, as text."""
    level, places = wanted.level, [*map(int, has_clusters), n_sites, n_sites + 1]
    sites = [
        Resampled.of(wanted.scores, gathered[code], has_clusters=has_own)
        for code, has_own in has_clusters.items()
    ]
    own = np.stack([(site.estimate, *site.limits(level)) for site in sites], axis=1)
    means, tau = _pooled_scores(sites, level)
    figures = [
        *np.concatenate([own, means], axis=1),
        np.broadcast_to(tau, (len(places), *tau.shape)),
    ]
    if wanted.reference is not None:
        axis = dims.index("candidate")
        paired = partial(difference, axis=axis, reference=wanted.reference)
        own = np.stack([site.differences(level, axis, wanted.reference) for site in sites], axis=1)
        means, _ = _pooled(own[0], np.array([site.variance(paired) for site in sites]), level)
        means[..., sites[0].by_place("needs_all_rows")] = np.nan
        figures += list(np.concatenate([own, means], axis=1))
    whole = np.full((len(figures), n_sites + 2, *tau.shape), np.nan)
    whole[:, places], whole[3] = figures, tau
    return tuple(whole)


def _pooled_scores(sites: Sequence[Resampled], level: float) -> tuple[Array, Array]:
    """As `_pooled`, with each score on its own scale, where a slope is as it is."""
    first, estimates = sites[0], np.array([site.estimate for site in sites])
    (least, most), scales = first.by_place("bounds"), first.by_place("scale")
    typical = moments(np.moveaxis(estimates, 0, -2))[0][..., None, :]
    scales = np.where(scales == Scale.ASINH, Scale.LINEAR, scales)
    common = Scaling(scales, least, most, typical, noise=np.ones(1))
    values, variances = [], []
    for site, estimate in zip(sites, estimates[..., None, :], strict=True):
        is_inside = (least < estimate) & (estimate < most)  # as an AUC of 1 has no logit
        scaling = replace(common, centre=np.where(is_inside, estimate, typical))
        values.append(scaling.forward(estimate)[..., 0, :])
        variances.append(site.variance(scaling.forward))
    on_scale = np.where(first.by_place("needs_all_rows"), np.nan, values)
    means, tau = _pooled(on_scale, np.array(variances), level)
    return common.back(means[..., None, :])[..., 0, :], tau


def _pooled(estimates: Array, variances: Array, level: float) -> tuple[Array, Array]:
    """Along the first axis: the estimate and limits, of the mean and of a new site; and tau."""
    means, tau = np.full((3, 2, *estimates.shape[1:]), np.nan), np.full(estimates.shape[1:], np.nan)
    for at in np.ndindex(tau.shape):
        is_known = np.isfinite(estimates[:, *at] + variances[:, *at])
        if is_known.sum() >= LEAST_SITES:
            found = random_effects(estimates[is_known, *at], variances[is_known, *at])
            errors = np.sqrt([found.variance, found.variance + found.between])
            margins = critical_value(level, is_known.sum()) * errors
            means[:, :, *at] = found.mean + np.outer([0, -1, 1], margins)
            tau[at] = np.sqrt(found.between)
    return means, tau


class RandomEffects(NamedTuple):
    mean: float
    variance: float  # of the mean, by Hartung and Knapp's formula
    between: float  # the variance of the true values, tau squared


def random_effects(estimates: Array, variances: Array) -> RandomEffects:
    """Pool estimates with known sampling variances, by restricted maximum likelihood."""
    if not (np.ptp(estimates) or variances.any()):
        return RandomEffects(estimates[0], 0.0, 0.0)
    # A score that no resample moves is at a bound. It is not exact, but the least sure of all.
    variances = np.where(variances > 0, variances, variances.max() or estimates.var())

    def fit(between: float) -> tuple[Array, float, float]:
        weights = 1 / (variances + between)
        mean = weights @ estimates / weights.sum()
        return weights, mean, weights @ (estimates - mean) ** 2

    def deviance(between: float) -> float:
        weights, _, squares = fit(between)
        return float(squares + np.log(weights.sum()) - np.log(weights).sum())

    tried = np.linspace(0, np.ptp(estimates), _N_TRIED) ** 2
    best = int(np.argmin(list(map(deviance, tried))))
    around = tried[max(best - 1, 0)], tried[min(best + 1, _N_TRIED - 1)]
    found = minimize_scalar(deviance, bounds=around, options={"xatol": 1e-9 * around[1]}).x
    between = min(0.0, found, key=deviance)
    weights, mean, squares = fit(between)
    # Sites that agree by chance must not make the mean surer than their own errors allow.
    inflation = max(squares / (len(estimates) - 1), 1)
    return RandomEffects(mean, inflation / weights.sum(), between)
