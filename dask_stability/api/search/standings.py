"""How each candidate of a search did, and the table that ranks them."""

from dataclasses import dataclass
from typing import Any

import dask
import numpy as np
import xarray as xr

from dask_stability.api.results.variables import RESERVED
from dask_stability.api.search.planning import PreparedSearch
from dask_stability.api.search.scorer import dealt, deviations, standard_error
from dask_stability.engine import reducing_scheduler
from dask_stability.errors import InputError
from dask_stability.reducers.ensembles.choice import (
    enough_members,
    estimated_risk,
    risk_without_each,
)
from dask_stability.reducers.ensembles.risk import holdout_risk
from dask_stability.study import grid
from dask_stability.study.plan import Array


@dataclass(frozen=True, kw_only=True)
class Standing:
    """One candidate's result. Scores are better when higher."""

    scored_size: int
    split_scores: Array  # at that size; one, if there are no splits
    standard_error: float
    curve: Array  # minus the score at each of the search's sizes; NaN beyond ``scored_size``
    chosen_size: int
    n_rows_used: int

    @property
    def score(self) -> float:
        return float(self.split_scores.mean())


@dataclass(frozen=True, kw_only=True)
class Standings:
    """The results of the candidates that did not fail, by position in the grid."""

    search: PreparedSearch
    each: dict[int, Standing]
    sizes: Array  # the last is max_estimators
    attrs: dict[Any, Any]
    seconds: Array  # by candidate and split

    def _column(self, name: str, if_failed: Any) -> Array:
        found = map(self.each.get, range(len(self.search.described)))
        return np.array([if_failed if one is None else getattr(one, name) for one in found])

    @property
    def ranks(self) -> Array:
        """By the size that was scored, then by score, so a stopped or failed one never wins."""
        keys = -np.column_stack([self._column("scored_size", 0), self._column("score", 0.0)])
        _, places, counts = np.unique(keys, axis=0, return_inverse=True, return_counts=True)
        return np.asarray((counts.cumsum() - counts + 1)[places.ravel()], np.int32)

    def risk(self) -> xr.DataArray:
        """The search's ``risk_``."""
        coords: dict[str, Any] = {"candidate": [0]}
        if self.search.request.has_grid:
            coords = grid.coordinates(self.search.described, RESERVED["search"])
        coords["n_estimators"] = self.sizes
        coords["n_rows_used"] = "candidate", self._column("n_rows_used", 0)
        curves = self._column("curve", np.full(len(self.sizes), np.nan))
        return xr.DataArray(curves, coords, ("candidate", "n_estimators"), "risk", self.attrs)

    def table(self, error_score: float) -> dict[str, Any]:
        """The search's ``cv_results_``."""
        cells, scored = self.search.request.cells, self._column("scored_size", 0)
        table: dict[str, Any] = {"params": cells}
        for name in dict.fromkeys(name for cell in cells for name in cell):
            values = np.fromiter((cell.get(name) for cell in cells), object)
            table[f"param_{name}"] = np.ma.masked_array(values, [name not in c for c in cells])
        table |= {
            "mean_test_score": self._column("score", error_score),
            "test_score_standard_error": self._column("standard_error", np.nan),
            "rank_test_score": self.ranks,
            "status": np.select(
                [scored == self.sizes[-1], scored > 0], ["finished", "stopped"], "failed"
            ),
            "n_estimators": self._column("chosen_size", 0),
            "n_estimators_scored": scored,
            "n_rows_used": self._column("n_rows_used", 0),
            "mean_fit_time": self.seconds.mean(axis=1),
            "std_fit_time": self.seconds.std(axis=1),
        }
        if self.search.held_out is not None:
            scores = self._column("split_scores", np.full(len(self.search.held_out), error_score))
            table |= {f"split{number}_test_score": s for number, s in enumerate(scores.T)}
            table["std_test_score"] = np.where(scored[:, None] > 0, scores, np.nan).std(axis=1)
        return table


#: Of the jackknife of squared error. They cost next to nothing, and give it to within about 5%.
_N_PARTS = 200


def extrapolated(search: PreparedSearch, *, max_estimators: int, tol: float) -> Standings:
    """Rank candidates by squared error, which a few members give at every ensemble size."""
    n_members, sizes = search.request.n_members, np.arange(1, max_estimators + 1)
    with search.running(n_members) as run:
        run.grow(dict.fromkeys(search.failures.remaining, n_members))
        fitted, seconds = run.dataset(n_members), run.seconds()
    if "candidate" not in fitted.dims:
        fitted = fitted.assign_coords(candidate=0)
    parts = dealt(search.request, _N_PARTS, search.request.seed)
    found = []
    try:
        found.append(_figures(fitted, sizes, parts))
    except InputError:
        if not search.failures.are_tolerated:
            raise
        for at in search.failures.remaining:  # find those to which the estimate does not apply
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
    """Each candidate's risk by size; and at the largest, without each part and in each split."""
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
    errors = standard_error(deviations(without_each)) * scale
    sizes = enough_members(curves, tol)
    return {
        int(at): Standing(
            scored_size=curves.shape[1],
            split_scores=-by_split[row],
            standard_error=float(errors[row]),
            curve=curves[row],
            chosen_size=int(sizes[row]),
            n_rows_used=int(n_rows[row]),
        )
        for row, at in enumerate(risk["candidate"].values)
    }
