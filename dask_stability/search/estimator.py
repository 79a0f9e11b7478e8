"""Tune an ensemble's settings and size, as a scikit-learn estimator."""

from copy import deepcopy
from numbers import Real
from typing import Any, Self

import numpy as np
import xarray as xr
from scipy.stats import rankdata
from sklearn.base import BaseEstimator, MetaEstimatorMixin
from sklearn.utils import get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, check_X_y, validate_data

from dask_stability.engine import reducing_scheduler
from dask_stability.errors import InputError, check_count
from dask_stability.inputs import grid
from dask_stability.inputs.lazy import computed_together
from dask_stability.plan import Array
from dask_stability.reducers.risk import holdout_risk
from dask_stability.search.candidates import configured
from dask_stability.search.predictions import ensemble_predictions
from dask_stability.search.risk import estimated_risk


def _refits(search: "EnsembleSearchCV") -> bool:
    if not search.refit:
        raise AttributeError("With refit=False there is no best_estimator_ to predict with.")
    return True


class EnsembleSearchCV(MetaEstimatorMixin, BaseEstimator):
    """Choose an ensemble's settings and its size from a few fitted members per candidate.

    The candidate with the least estimated risk at ``max_estimators`` wins; ties go to the first.
    Risk is mean squared error, or the Brier score for a classifier.

    Parameters
    ----------
    estimator : Bagging, RandomForest or ExtraTrees estimator
        Its ``n_estimators`` members are fitted per candidate, seeded by its ``random_state``.
    param_grid : dict or list of dict, or None to choose the size alone
    cv : {"auto", "ecv", "gcv", "cgcv"}, int or splitter
        ``"auto"``, or None, is ECV if there are no ``groups`` and every candidate gives all rows
        a fair and near-equal chance of being out of bag twice. Otherwise all candidates get five
        folds: shuffled by the estimator's seed, stratified for classes, with groups kept whole,
        and fewer if the data cannot fill five. A number of folds is not shuffled, as in
        scikit-learn. See `ecv_risk`, `gcv_risk`, `cgcv_risk` and `holdout_risk`.
    max_estimators : int, optional
        The largest size that you would deploy. By default, the estimator's ``n_estimators``.
    tol : float
        Choose the smallest size whose risk is within this share of that at ``max_estimators``.
    refit : bool
        Fit ``best_estimator_`` on all rows.
    engine : {"auto", "sklearn"}
    store : path, URL or Zarr store, optional
        Keeps the members' predictions, so that fitting again resumes or extends the search.

    Attributes
    ----------
    best_params_ : dict
        The winning cell, and ``n_estimators``.
    best_score_ : float
        Minus the estimated risk of ``best_params_``, so that higher is better.
    best_index_ : int
    best_estimator_ : estimator
    cv_ : str, int or splitter
        The method used: ``"ecv"``, ``"gcv"``, ``"cgcv"``, the number of folds, or the splitter.
    risk_ : xarray.DataArray
        Along ``candidate`` and ``n_estimators``, from 1 to ``max_estimators``.
    cv_results_ : dict of arrays
        ``params``, ``param_*``, ``mean_test_score`` (minus the risk at ``max_estimators``),
        ``rank_test_score``, each candidate's chosen ``n_estimators``, and ``n_rows_used``, the
        rows behind its score (summed over splits); with splits, also ``split<i>_test_score`` and
        ``std_test_score``.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.ensemble import RandomForestRegressor
    >>> forest = RandomForestRegressor(n_estimators=20, random_state=0)
    >>> search = EnsembleSearchCV(forest, {"max_depth": [1, 4]}, max_estimators=500, tol=0.01)
    >>> search.fit(*load_diabetes(return_X_y=True)).best_params_["max_depth"]
    4
    """

    best_estimator_: Any
    best_params_: dict[str, Any]
    best_score_: float
    risk_: xr.DataArray

    def __init__(
        self,
        estimator: Any,
        param_grid: Any = None,
        *,
        cv: Any = "auto",
        max_estimators: int | None = None,
        tol: float = 0.0,
        refit: bool = True,
        engine: str = "auto",
        store: Any = None,
    ) -> None:
        self.estimator = estimator
        self.param_grid = param_grid
        self.cv = cv
        self.max_estimators = max_estimators
        self.tol = tol
        self.refit = refit
        self.engine = engine
        self.store = store

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Run the search. ``groups`` are cluster labels, which folds keep whole."""
        if not (isinstance(self.tol, Real) and float(self.tol) >= 0):
            raise InputError(f"tol must be a share of the risk, such as 0.01; got {self.tol!r}.")
        if self.max_estimators is not None:
            check_count("max_estimators", self.max_estimators, 1, 1_000_000)
        X, y, groups = computed_together(X, y, groups)
        validate_data(self, X, y, skip_check_array=True)
        loose = {"accept_sparse": True, "dtype": None, "ensure_all_finite": False}
        check_X_y(X, y, multi_output=True, ensure_min_samples=2, **loose)
        cv = "auto" if self.cv is None else self.cv
        options = {"param_grid": self.param_grid, "engine": self.engine, "store": self.store}
        members = ensemble_predictions(self.estimator, X, y, cv=cv, groups=groups, **options)
        is_automatic = isinstance(cv, str) and cv == "auto"
        self.cv_ = members.sizes.get("split", "ecv") if is_automatic else cv
        if "candidate" not in members.dims:
            members = members.assign_coords(candidate=0)
        sizes = np.arange(1, (self.max_estimators or self.estimator.n_estimators) + 1)
        risk = (
            estimated_risk(members, sizes)
            .compute(scheduler=reducing_scheduler())
            .assign_attrs(members.attrs)
        )
        self.risk_ = risk if "candidate" in risk.dims else risk.expand_dims("candidate")

        cells, curves = grid.expand(self.param_grid), self.risk_.values
        chosen = enough_members(curves, self.tol)
        self.best_index_ = best = int(curves[:, -1].argmin())
        self.best_params_ = cells[best] | {"n_estimators": int(chosen[best])}
        self.best_score_ = -float(curves[best, chosen[best] - 1])
        self.cv_results_ = _table(cells, -curves[:, -1], chosen) | _split_scores(members, sizes[-1])
        self.cv_results_["n_rows_used"] = np.atleast_1d(risk["n_rows_used"]).astype(np.int64)
        if self.refit:
            winner = configured(self.estimator, cells[best], X, members.attrs["random_state"])
            self.best_estimator_ = winner.set_params(n_estimators=int(chosen[best])).fit(X, y)
        return self

    @available_if(_refits)
    def predict(self, X: Any) -> Any:
        """Predict with ``best_estimator_``."""
        return self._best().predict(X)

    @available_if(lambda self: _refits(self) and hasattr(self.estimator, "predict_proba"))
    def predict_proba(self, X: Any) -> Any:
        """Predict class probabilities with ``best_estimator_``."""
        return self._best().predict_proba(X)

    @available_if(_refits)
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """``best_estimator_``'s own score: R² or accuracy."""
        return float(self._best().score(X, y, sample_weight=sample_weight))

    @property
    def classes_(self) -> Any:
        return self._best().classes_

    def _best(self) -> Any:
        check_is_fitted(self, "best_estimator_")
        return self.best_estimator_

    def __sklearn_tags__(self) -> Any:
        tags = deepcopy(get_tags(self.estimator))
        if tags.classifier_tags:
            tags.classifier_tags.multi_label = tags.target_tags.multi_output = False
        return tags


def enough_members(curves: Array, tol: float) -> Array:
    """For each curve over sizes 1, 2, ...: the first size within ``tol`` of the last."""
    last = curves[:, -1:]
    return np.asarray((curves <= last + tol * np.abs(last)).argmax(axis=1) + 1)


def _table(cells: list[dict[str, Any]], scores: Array, sizes: Array) -> dict[str, Any]:
    table: dict[str, Any] = {"params": cells}
    for name in dict.fromkeys(name for cell in cells for name in cell):
        values = np.fromiter((cell.get(name) for cell in cells), object)
        table[f"param_{name}"] = np.ma.masked_array(values, [name not in cell for cell in cells])
    ranks = rankdata(-scores, "min").astype(np.int32)
    return table | {"mean_test_score": scores, "rank_test_score": ranks, "n_estimators": sizes}


def _split_scores(members: xr.Dataset, size: int) -> dict[str, Array]:
    if "split" not in members.dims:
        return {}
    risks = holdout_risk(members, size, per_split=True).compute(scheduler=reducing_scheduler())
    scores = -np.atleast_2d(risks.values)
    by_split = {f"split{number}_test_score": column for number, column in enumerate(scores.T)}
    return by_split | {"std_test_score": scores.std(axis=1)}
