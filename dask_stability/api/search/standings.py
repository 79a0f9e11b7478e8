"""How each candidate of a search did, and the table that ranks them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from dask_stability.api.results.variables import RESERVED
from dask_stability.api.search.planning import Search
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

    search: Search
    each: dict[int, Standing]
    sizes: Array  # the last is max_estimators
    attrs: dict[Any, Any]
    seconds: Array  # by candidate and split

    @property
    def _positions(self) -> range:
        return range(len(self.search.described))

    def _column(self, name: str, if_failed: Any) -> Array:
        return np.array(
            [
                getattr(self.each[at], name) if at in self.each else if_failed
                for at in self._positions
            ]
        )

    @property
    def ranks(self) -> Array:
        """Whoever went further ranks first, so a stopped or failed candidate can never win."""
        keys = -np.column_stack([self._column("scored_size", 0), self._column("score", 0.0)])
        _, places, counts = np.unique(keys, axis=0, return_inverse=True, return_counts=True)
        return np.asarray((counts.cumsum() - counts + 1)[places.ravel()], np.int32)

    def risk(self) -> xr.DataArray:
        coords: dict[str, Any] = {"candidate": [0]}
        if self.search.request.has_grid:
            coords = grid.coordinates(self.search.described, RESERVED["search"])
        coords["n_estimators"] = self.sizes
        coords["n_rows_used"] = "candidate", self._column("n_rows_used", 0)
        curves = self._column("curve", np.full(len(self.sizes), np.nan))
        return xr.DataArray(curves, coords, ("candidate", "n_estimators"), "risk", self.attrs)

    def table(self, error_score: float) -> dict[str, Any]:
        """``cv_results_``."""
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
