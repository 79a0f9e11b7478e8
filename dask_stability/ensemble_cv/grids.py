"""The peer's four dicts of settings as one grid, and our curves as its tables."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from sklearn.ensemble import BaggingRegressor

from dask_stability.api.search.predictions import ensemble_predictions
from dask_stability.errors import InputError
from dask_stability.study.plan import Array

Params = dict[str, Any]


def _cells(grid: Params | None, fixed: Params | None) -> tuple[list[Params], Params]:
    """A grid's cells, last key fastest; an entry that is not a list joins the fixed settings."""
    axes = {
        k: v for k, v in (grid or {}).items() if isinstance(v, list | tuple | range | np.ndarray)
    }
    if both := set(grid or {}) & set(fixed or {}):
        raise InputError(f"{sorted(both)[0]!r} is given both in a grid and as a fixed setting.")
    if not all(map(len, axes.values())):
        raise InputError("A list of values in the grid is empty.")
    fixed = (fixed or {}) | {k: v for k, v in (grid or {}).items() if k not in axes}
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())], fixed


@dataclass
class Grid:
    """Every pairing of the member's settings with the ensemble's."""

    regr: Any
    pairs: list[tuple[Params, Params]]
    fixed_regr: Params
    fixed_ensemble: Params

    @classmethod
    def of(
        cls,
        regr: Any,
        grid_regr: Params | None,
        grid_ensemble: Params | None,
        kwargs_regr: Params | None,
        kwargs_ensemble: Params | None,
    ) -> "Grid":
        if not grid_regr and not grid_ensemble:
            raise InputError("The grid is empty. Give grid_regr or grid_ensemble some values.")
        members, fixed_regr = _cells(grid_regr, kwargs_regr)
        ensembles, fixed_ensemble = _cells(grid_ensemble, kwargs_ensemble)
        return cls(
            regr=regr,
            pairs=list(product(members, ensembles)),
            fixed_regr=fixed_regr,
            fixed_ensemble={"random_state": 0} | fixed_ensemble,
        )

    def fit(self, X: Any, Y: Any, n_members: int, **options: Any) -> xr.Dataset:
        cells = [
            {f"estimator__{k}": [v] for k, v in member.items()}
            | {k: [v] for k, v in ensemble.items()}
            for member, ensemble in self.pairs
        ]
        bagging = BaggingRegressor(
            self.regr(**self.fixed_regr), **self.fixed_ensemble | {"n_estimators": n_members}
        )
        return ensemble_predictions(
            bagging, X, Y, param_grid=cells if any(cells) else None, **options
        )

    def results(self, sizes: Array, val: Array, test: Array | None, *, as_table: bool) -> Any:
        if not as_table:
            return val if test is None else (val, test)
        members, ensembles = zip(*self.pairs, strict=True)
        parts = [pd.DataFrame(list(members)), pd.DataFrame(list(ensembles))]
        parts.append(pd.DataFrame(val, columns=[f"risk_val-{size:.0f}" for size in sizes]))
        if test is not None:
            parts.append(pd.DataFrame(test).rename(columns=lambda at: f"risk_test-{at + 1}"))
        return pd.concat(parts, axis=1)

    def best(self, index: int, n_members: int, score: float) -> Params:
        member, ensemble = self.pairs[index]
        return {
            "best_params_regr": self.fixed_regr | member,
            "best_params_ensemble": self.fixed_ensemble | {"n_estimators": n_members} | ensemble,
            "best_n_estimators": n_members,
            "best_params_index": index,
            "best_score": float(score),
        }
