"""sklearn-ensemble-cv's tuning functions. Each returns its results, and a dict on the best."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from sklearn.ensemble import BaggingRegressor
from sklearn.model_selection import KFold, ShuffleSplit

from dask_stability.api.search.estimator import ensemble_predictions
from dask_stability.ensemble_cv.estimator import Ensemble, aggregation, refuse_median
from dask_stability.ensemble_cv.parameters import documented
from dask_stability.errors import InputError, check_count
from dask_stability.reducers.ensembles.gcv import cgcv_risk, gcv_risk
from dask_stability.reducers.ensembles.members import on_line
from dask_stability.reducers.ensembles.risk import (
    ecv_curve,
    extrapolate,
    holdout_risk,
    smallest_size,
)
from dask_stability.study.plan import Array
from dask_stability.study.resampling.base import SEED_LIMIT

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


_LARGEST_SIZE = 1_000_000  # the results have a column for every size up to M_max


def _sizes(M: int, M_max: float) -> Array:
    if M_max == np.inf:
        return np.append(np.arange(1, check_count("M", M, 1) + 1), np.inf)
    return np.arange(1, check_count("M_max", int(M_max), 1, _LARGEST_SIZE) + 1)


def _fit(
    grid: Grid, X: Any, Y: Any, M: int, M0: int, X_test: Any, Y_test: Any, **options: Any
) -> tuple[xr.Dataset, Array | None]:
    """Return the first M0 members and the test risks; only those need all M members."""
    M0 = min(check_count("M0", M0, 1 if M == 1 else 2), M)
    members = grid.fit(X, Y, M0 if X_test is None else M, X_test=X_test, y_test=Y_test, **options)
    test = None if X_test is None else _rows(holdout_risk(members, on="test"))
    return members.isel(refit=slice(M0)), test


def _rows(curve: xr.DataArray) -> Array:
    """The curves as an array with a row for each cell, even if there is only one."""
    return curve.values if "candidate" in curve.dims else curve.values[None]


def _ecv(members: xr.Dataset, sizes: Array, kwargs_est: Params | None) -> Array:
    """The published estimate, which takes as few as two members."""
    how = aggregation(kwargs_est or {})
    return _rows(ecv_curve(members, sizes, form="pairwise", checks_rows=False, **how))


def _gcv(members: xr.Dataset, sizes: Array, *, corrected: bool, type: str) -> Array:
    estimate = cgcv_risk if corrected else gcv_risk
    if members.sizes["refit"] == 1:  # which says nothing of larger ensembles
        single = _rows(estimate(members, type=type))
        return np.where(sizes == 1, single, np.nan)
    if corrected or type != "union":
        return _rows(estimate(members, sizes, type=type))
    return np.array([extrapolate(curve, sizes) for curve in _rows(gcv_risk(members, type=type))])


def _refuse_unknown(kwargs: Params) -> None:
    if unknown := set(kwargs) - {"verbose"}:
        raise InputError(f"Unknown parameter {sorted(unknown)[0]!r}.")


@documented
def ECV(
    X_train: Any,
    Y_train: Any,
    regr: Any,
    grid_regr: Params | None = None,
    grid_ensemble: Params | None = None,
    kwargs_regr: Params | None = None,
    kwargs_ensemble: Params | None = None,
    M: int = 20,
    M0: int = 20,
    M_max: float = np.inf,
    delta: float = 0.0,
    return_df: bool = False,
    n_jobs: int = -1,
    X_test: Any = None,
    Y_test: Any = None,
    kwargs_est: Params | None = None,
    *,
    engine: str = "auto",
    store: Any = None,
    **kwargs: Any,
) -> tuple[Any, Params]:
    """Tune a bagged ensemble by extrapolated cross-validation.

    The out-of-bag errors of ``M0`` members give the risk at every size. The best cell has the
    least risk at ``M_max``.

    $parameters

    Returns
    -------
    $results
    info : dict
        The best cell's ``best_params_regr``, ``best_params_ensemble`` and ``best_params_index``.
        ``best_n_estimators_extrapolate`` is the least size whose risk is within ``delta`` of that
        at ``M_max``, and ``best_n_estimators`` is the same size capped at ``M``. Their risks are
        ``best_score_extrapolate`` and ``best_score``.

    $references Du et al., 2024

    Examples
    --------
    $diabetes
    >>> risks, info = ECV(X, y, Ridge, {"alpha": [0.1, 10.0]}, M=10, M0=10)
    >>> risks.shape  # sizes 1 to 10, and inf
    (2, 11)
    >>> info["best_params_regr"]
    {'alpha': 0.1}
    """
    _refuse_unknown(kwargs)
    if not delta >= 0:
        raise InputError(f"delta must be 0 or more; got {delta!r}.")
    grid = Grid.of(regr, grid_regr, grid_ensemble, kwargs_regr, kwargs_ensemble)
    sizes = _sizes(M, M_max)
    members, test = _fit(grid, X_train, Y_train, M, M0, X_test, Y_test, engine=engine, store=store)
    curves = _ecv(members, np.append(sizes, np.inf), kwargs_est)
    val = curves[:, :-1]
    best = int(val[:, -1].argmin())
    ends = curves[best, 0], curves[best, -1]  # of one member, and of infinitely many
    size = smallest_size(*ends, delta, M_max)
    built, extrapolated = on_line(*ends, np.array([min(size, M), size]))
    info = grid.best(best, int(min(size, M)), built) | {"delta": delta, "M_max": M_max}
    info |= {"best_n_estimators_extrapolate": size, "best_score_extrapolate": float(extrapolated)}
    return grid.results(sizes, val, test, as_table=return_df), info


@documented
def GCV(
    X_train: Any,
    Y_train: Any,
    regr: Any,
    grid_regr: Params | None = None,
    grid_ensemble: Params | None = None,
    kwargs_regr: Params | None = None,
    kwargs_ensemble: Params | None = None,
    M: int = 20,
    M0: int = 20,
    M_max: float = np.inf,
    corrected: bool = True,
    type: str = "full",
    return_df: bool = False,
    n_jobs: int = -1,
    X_test: Any = None,
    Y_test: Any = None,
    kwargs_est: Params | None = None,
    *,
    engine: str = "auto",
    store: Any = None,
    **kwargs: Any,
) -> tuple[Any, Params]:
    """Tune a bagged linear model by generalised cross-validation, corrected or plain.

    The risk comes from the training residuals and the members' degrees of freedom, so no row is
    held out. The best cell has the least risk at ``M_max``.

    ``M=1`` tunes a single model. Its risk at larger sizes is unknown and given as NaN, so the
    best cell is then the one with the least risk at size 1.

    $parameters

    Returns
    -------
    $results
    info : dict
        The best cell's ``best_params_regr``, ``best_params_ensemble`` and ``best_params_index``;
        its best size up to ``M``, ``best_n_estimators``; and the risk there, ``best_score``.

    $references Bellec et al., 2024

    Examples
    --------
    $diabetes
    >>> all_rows = {"max_samples": 1.0, "bootstrap": False}
    >>> risks, info = GCV(X, y, Ridge, {"alpha": [0.1, 10.0]}, all_rows, M=1)
    >>> info["best_params_regr"]
    {'alpha': 0.1}
    """
    _refuse_unknown(kwargs)
    refuse_median(kwargs_est or {})
    grid = Grid.of(regr, grid_regr, grid_ensemble, kwargs_regr, kwargs_ensemble)
    sizes = _sizes(M, M_max)
    members, test = _fit(
        grid, X_train, Y_train, M, M0, X_test, Y_test, cv="gcv", engine=engine, store=store
    )
    val = _gcv(members, sizes, corrected=corrected, type=type)
    best = int(val[:, 0 if M == 1 else -1].argmin())
    size = int(val[best, sizes <= M].argmin()) + 1
    info = grid.best(best, size, val[best, size - 1])
    return grid.results(sizes, val, test, as_table=return_df), info


def _validate(
    grid: Grid, X: Any, Y: Any, M: int, kwargs_est: Params | None, *, as_table: bool, **options: Any
) -> tuple[Any, Params, Params]:
    """Return the results, the best cell's description, and the risks by cell, size and split."""
    how = aggregation(kwargs_est or {})
    members = grid.fit(X, Y, M, **options)

    def by_split(on: str) -> Array:
        return _rows(holdout_risk(members, on=on, per_split=True, **how)).swapaxes(1, 2)

    val = by_split("validation")
    test = by_split("test") if "test_outcome" in members else None
    curves = val.mean(axis=2)
    best = int(curves[:, -1].argmin())
    size = int((curves[best] <= curves[best, -1]).argmax()) + 1
    test_curves = None if test is None else test.mean(axis=2)
    results = grid.results(np.arange(1, M + 1), curves, test_curves, as_table=as_table)
    info = grid.best(best, size, curves[best, size - 1])
    return results, info, {"val_score": val, "test_score": test}


@documented
def splitCV(
    X_train: Any,
    Y_train: Any,
    regr: Any,
    grid_regr: Params | None = None,
    grid_ensemble: Params | None = None,
    kwargs_regr: Params | None = None,
    kwargs_ensemble: Params | None = None,
    M: int = 20,
    return_df: bool = False,
    n_jobs: int = -1,
    X_test: Any = None,
    Y_test: Any = None,
    kwargs_est: Params | None = None,
    *,
    engine: str = "auto",
    store: Any = None,
    verbose: Any = 0,
    **kwargs: Any,
) -> tuple[Any, Params]:
    """Tune a bagged ensemble on one validation split.

    The best cell has the least validation risk with all ``M`` members.

    $parameters
    **kwargs : dict
        Passed to `sklearn.model_selection.ShuffleSplit`: ``test_size``, ``random_state``.

    Returns
    -------
    $results
    info : dict
        The best cell's ``best_params_regr``, ``best_params_ensemble`` and ``best_params_index``;
        the least size that does as well as ``M``, ``best_n_estimators``; the risk there,
        ``best_score``; and ``split_params``, with the rows on each side of the split.

    Examples
    --------
    $diabetes
    >>> grid = {"alpha": [0.1, 10.0]}
    >>> risks, info = splitCV(X, y, Ridge, grid, M=5, test_size=0.25, random_state=0)
    >>> info["best_params_regr"]
    {'alpha': 0.1}
    """
    grid = Grid.of(regr, grid_regr, grid_ensemble, kwargs_regr, kwargs_ensemble)
    splitter = ShuffleSplit(1, **kwargs)
    described = {"test_size": splitter.test_size, "random_state": splitter.random_state}
    if store is not None and splitter.random_state is None:
        splitter.random_state = 0  # a resumed run must meet the same split
    split = next(splitter.split(X_train))
    options = {"cv": [split], "X_test": X_test, "y_test": Y_test, "engine": engine, "store": store}
    results, info, _ = _validate(
        grid, X_train, Y_train, M, kwargs_est, as_table=return_df, **options
    )
    train, val = split
    return results, info | {"split_params": {"index_train": train, "index_val": val} | described}


@documented
def KFoldCV(
    X_train: Any,
    Y_train: Any,
    regr: Any,
    grid_regr: Params | None = None,
    grid_ensemble: Params | None = None,
    kwargs_regr: Params | None = None,
    kwargs_ensemble: Params | None = None,
    M: int = 20,
    return_df: bool = False,
    n_jobs: int = -1,
    X_test: Any = None,
    Y_test: Any = None,
    kwargs_est: Params | None = None,
    *,
    engine: str = "auto",
    store: Any = None,
    verbose: Any = 0,
    **kwargs: Any,
) -> tuple[Any, Params]:
    """Tune a bagged ensemble by K-fold cross-validation.

    The best cell has the least mean validation risk with all ``M`` members.

    $parameters
    **kwargs : dict
        Passed to `sklearn.model_selection.KFold`: ``n_splits``, ``shuffle``, ``random_state``.

    Returns
    -------
    $results
    info : dict
        The best cell's ``best_params_regr``, ``best_params_ensemble`` and ``best_params_index``;
        the least size that does as well as ``M``, ``best_n_estimators``; the risk there,
        ``best_score``; and ``split_params``. ``val_score`` and ``test_score`` hold the risks by
        cell, size and fold.

    Examples
    --------
    $diabetes
    >>> risks, info = KFoldCV(X, y, Ridge, {"alpha": [0.1, 10.0]}, M=5, n_splits=3)
    >>> info["val_score"].shape
    (2, 5, 3)
    """
    grid = Grid.of(regr, grid_regr, grid_ensemble, kwargs_regr, kwargs_ensemble)
    folds = KFold(**kwargs)
    options = {"cv": folds, "X_test": X_test, "y_test": Y_test, "engine": engine, "store": store}
    results, info, by_fold = _validate(
        grid, X_train, Y_train, M, kwargs_est, as_table=return_df, **options
    )
    described = {name: getattr(folds, name) for name in ("n_splits", "random_state", "shuffle")}
    return results, info | by_fold | {"split_params": described}


def _single(
    regr: Any, kwargs_regr: Params | None, kwargs_ensemble: Params | None, store: Any
) -> Grid:
    """A grid of one cell. An open seed is the store's, or comes from NumPy's global generator."""
    settings = dict(kwargs_ensemble or {})
    if settings.get("random_state") is None and store is None:
        settings["random_state"] = np.random.randint(SEED_LIMIT)  # noqa: NPY002  (reset_random_seeds)
    return Grid(regr, pairs=[({}, {})], fixed_regr=kwargs_regr or {}, fixed_ensemble=settings)


def _with_ensemble(
    grid: Grid, members: xr.Dataset, X: Any, M: int, *, val: Array, test: Array | None
) -> tuple[Ensemble, Any]:
    """Fit an `Ensemble` of the same members, and pair it with their risks."""
    seed = members.attrs["random_state"]
    settings = grid.fixed_ensemble | {"n_estimators": M, "random_state": seed}
    ensemble = Ensemble(grid.regr(**grid.fixed_regr), **settings).fit(X, members["outcome"].values)
    return ensemble, val[0] if test is None else (val[0], test[0])


@documented
def comp_empirical_ecv(
    X_train: Any,
    Y_train: Any,
    regr: Any,
    kwargs_regr: Params | None = None,
    kwargs_ensemble: Params | None = None,
    M: int = 20,
    M0: int = 20,
    M_max: float = np.inf,
    n_jobs: int = -1,
    X_test: Any = None,
    Y_test: Any = None,
    _check_input: bool = True,
    *,
    X_val: Any = None,
    Y_val: Any = None,
    engine: str = "auto",
    store: Any = None,
    **kwargs_est: Any,
) -> tuple[Ensemble, Any]:
    """Fit one ensemble, and estimate its risk by extrapolated cross-validation.

    $parameters
    **kwargs_est : dict
        ``method`` and ``eta``, as in the ``kwargs_est`` of `ECV`.

    Returns
    -------
    $ensemble_and_risks

    $references Du et al., 2024

    Examples
    --------
    $diabetes
    >>> ensemble, risks = comp_empirical_ecv(X, y, Ridge, M=10, M0=10, M_max=100)
    >>> len(ensemble.estimators_), risks.shape
    (10, (100,))
    """
    held_out = (X_val, Y_val) if X_test is None else (X_test, Y_test)
    grid = _single(regr, kwargs_regr, kwargs_ensemble, store)
    members, test = _fit(grid, X_train, Y_train, M, M0, *held_out, engine=engine, store=store)
    val = _ecv(members, _sizes(M, M_max), kwargs_est)
    return _with_ensemble(grid, members, X_train, M, val=val, test=test)


@documented
def comp_empirical_gcv(
    X_train: Any,
    Y_train: Any,
    regr: Any,
    kwargs_regr: Params | None = None,
    kwargs_ensemble: Params | None = None,
    M: int = 20,
    M0: int = 20,
    M_max: float = np.inf,
    corrected: bool = True,
    type: str = "full",
    n_jobs: int = -1,
    X_test: Any = None,
    Y_test: Any = None,
    _check_input: bool = True,
    *,
    engine: str = "auto",
    store: Any = None,
    **kwargs_est: Any,
) -> tuple[Ensemble, Any]:
    """Fit one ensemble of linear models, and estimate its risk by corrected or plain GCV.

    $parameters
    **kwargs_est : dict
        Accepted as by `comp_empirical_ecv`, but a median of means is refused.

    Returns
    -------
    $ensemble_and_risks

    $references Bellec et al., 2024

    Examples
    --------
    $diabetes
    >>> ensemble, risks = comp_empirical_gcv(X, y, Ridge, M=5, M0=5, M_max=100)
    >>> len(ensemble.estimators_), risks.shape
    (5, (100,))
    """
    refuse_median(kwargs_est)
    grid = _single(regr, kwargs_regr, kwargs_ensemble, store)
    members, test = _fit(
        grid, X_train, Y_train, M, M0, X_test, Y_test, cv="gcv", engine=engine, store=store
    )
    val = _gcv(members, _sizes(M, M_max), corrected=corrected, type=type)
    return _with_ensemble(grid, members, X_train, M, val=val, test=test)
