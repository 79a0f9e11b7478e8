"""Rank candidates by squared error, whose law gives the risk at every size from a few members."""

from typing import Any

import dask
import numpy as np
import xarray as xr

from dask_stability.api.search import jackknife
from dask_stability.api.search.planning import Search
from dask_stability.api.search.standings import Standing, Standings
from dask_stability.engine import reducing_scheduler
from dask_stability.errors import InputError
from dask_stability.reducers.ensembles.choice import (
    enough_members,
    estimated_risk,
    risk_without_each,
)
from dask_stability.reducers.ensembles.risk import holdout_risk
from dask_stability.study.plan import Array

_N_PARTS = 200  # they cost next to nothing, and give a standard error to within about 5%


def extrapolated(search: Search, *, max_estimators: int, tol: float) -> Standings:
    n_members, sizes = search.request.n_members, np.arange(1, max_estimators + 1)
    with search.running(n_members) as members:
        members.grow(dict.fromkeys(search.failures.sound, n_members))
        fitted, seconds = members.dataset(n_members), members.seconds()
    if "candidate" not in fitted.dims:
        fitted = fitted.assign_coords(candidate=0)
    parts = search.data.dealt(_N_PARTS, search.request.seed)
    found = []
    try:
        found.append(_figures(fitted, sizes, parts))
    except InputError:
        if not search.failures.are_tolerated:
            raise
        for at in search.failures.sound:  # find those to which the estimate does not apply
            with search.failures.charged_to(at):
                found.append(_figures(fitted.sel(candidate=[at]), sizes, parts))
    return Standings(
        search=search,
        each={at: one for figures in found for at, one in _standings(figures, tol).items()},
        sizes=sizes,
        attrs=found[0]["risk"].attrs | fitted.attrs,
        seconds=seconds,
    )


def _figures(fitted: xr.Dataset, sizes: Array, parts: Array) -> dict[str, xr.DataArray]:
    lazy = {
        "risk": estimated_risk(fitted, sizes),
        "without_each": risk_without_each(fitted, sizes[-1], parts),
    }
    if "split" in fitted.dims:
        lazy["by_split"] = holdout_risk(fitted, sizes[-1], per_split=True)
    figures: dict[str, Any] = dask.compute(lazy, scheduler=reducing_scheduler())[0]
    return {
        k: v if "candidate" in v.dims else v.expand_dims("candidate") for k, v in figures.items()
    }


def _standings(figures: dict[str, xr.DataArray], tol: float) -> dict[int, Standing]:
    risk, without_each = figures["risk"], figures["without_each"].values
    curves, n_rows = risk.values, np.atleast_1d(risk["n_rows_used"])
    by_split = figures["by_split"].values if "by_split" in figures else curves[:, -1:]
    # GCV scales the training error, and so its standard error. Elsewhere the ratio is 1.
    uncorrected = without_each.mean(axis=1)
    scale = np.abs(curves[:, -1]) / np.where(uncorrected, np.abs(uncorrected), 1)
    errors = jackknife.standard_error(jackknife.deviations(without_each)) * scale
    return {
        int(at): Standing(
            scored_size=curves.shape[1],
            split_scores=-by_split[row],
            standard_error=float(errors[row]),
            curve=curves[row],
            chosen_size=int(size),
            n_rows_used=int(n_rows[row]),
        )
        for row, (at, size) in enumerate(
            zip(risk["candidate"].values, enough_members(curves, tol), strict=True)
        )
    }
