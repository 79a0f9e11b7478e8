"""The two ways into a search: `EnsembleSearchCV` and `ensemble_predictions`."""

import time
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from numbers import Real
from typing import Any, Self

import numpy as np
import xarray as xr
from sklearn.base import BaseEstimator, MetaEstimatorMixin
from sklearn.utils import get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, check_X_y, validate_data

from dask_stability.api.data import computed_together
from dask_stability.api.search import candidates
from dask_stability.api.search.planning import AllFailedError, PreparedSearch
from dask_stability.api.search.race import race
from dask_stability.api.search.request import SearchRequest, checked_data
from dask_stability.api.search.standings import Standings, extrapolated
from dask_stability.docstrings import documented
from dask_stability.engine import progress_line
from dask_stability.errors import InputError, check_count, check_option
from dask_stability.metrics.scorers import as_scorer
from dask_stability.reducers.ensembles.choice import loss_name, score_name
from dask_stability.study.parts import OwnSearch


def _refits(search: "EnsembleSearchCV") -> bool:
    if not search.refit:
        raise AttributeError("With refit=False there is no best_estimator_ to predict with.")
    return True


class EnsembleSearchCV(OwnSearch, MetaEstimatorMixin, BaseEstimator):
    """Choose an ensemble's settings and its size, in place of ``GridSearchCV``.

    The candidate with the best score at ``max_estimators`` wins; ties go to the first. By default
    the score is minus the risk: mean squared error, or the Brier score for a classifier. A few
    members give that at every size. With ``scoring``, ensembles of each size are really fitted,
    and candidates that are clearly behind are stopped early.

    Parameters
    ----------
    estimator : Bagging, RandomForest or ExtraTrees estimator, or a Pipeline that ends in one
        The ensemble's ``random_state`` seeds the members. Without ``scoring``, its
        ``n_estimators`` members are fitted per candidate; about 100 tell close candidates apart.
        A pipeline's earlier steps are refitted in each fold, or fitted once if there are no folds.
        They may not resample the rows.
    param_grid : dict or list of dict, optional
        As in ``GridSearchCV``, but without ``n_estimators``. With ``n_iter`` it may hold
        distributions. None chooses the size alone.
    cv : {"auto", "ecv", "gcv", "cgcv"}, int or splitter
        ``"auto"``, or None, uses out-of-bag rows (``"ecv"``) if they represent the data, there are
        no ``groups``, and any steps give the same table without ``y`` as with it. Otherwise all
        candidates get five folds: shuffled by the seed, stratified for classes, with groups kept
        whole, and fewer if the data cannot fill five. A number of folds is not shuffled, as in
        scikit-learn. See `ecv_risk`, `gcv_risk`, `cgcv_risk` and `holdout_risk`.
    scoring : str or callable, optional
        One scikit-learn scorer: a name, the result of ``make_scorer``, or a function of
        ``(estimator, X, y)``. That estimator is a stand-in, which gives the averaged members'
        ``predict`` or ``predict_proba`` for that ``X`` alone. The GCV family takes no scorer.
    n_iter : int, optional
        Try this many cells drawn from ``param_grid``, as ``RandomizedSearchCV`` does.
    random_state : int, optional
        Seeds that draw, and the members too if the ensemble has no seed. By default it is the
        members' seed, which a store keeps.
    error_score : float or "raise"
        The score of a candidate that cannot be fitted or scored. It ranks last, with a warning.
        If all fail, the first one's error is raised.
    max_estimators : int, optional
        The largest size that you would deploy. By default, the ensemble's ``n_estimators``.
    tol : float
        Choose the smallest size whose score is within this share of that at ``max_estimators``.
    refit : bool
        Fit ``best_estimator_`` on all rows.
    engine : {"auto", "sklearn"}
        ``"auto"`` uses a fast kernel where one matches the ensemble's own fit on these data.
    store : path, URL or Zarr store, optional
        Keeps the members' predictions, so that fitting again resumes or extends the search.

    Attributes
    ----------
    best_params_ : dict
        The winning cell and the chosen ``n_estimators``, as ``estimator.set_params`` takes them.
    best_score_ : float
        The estimated score of ``best_params_``. Higher is better.
    best_index_ : int
        The winner's position in ``cv_results_``.
    best_estimator_ : estimator
        The winner, fitted on all rows.
    refit_time_ : float
        The seconds that this took.
    scorer_ : callable or None
        The scorer, if there is one.
    cv_ : str, int or splitter
        The method used: ``"ecv"``, ``"gcv"``, ``"cgcv"``, the number of folds, or the splitter.
    risk_ : xarray.DataArray
        Minus the score, along ``candidate`` and ``n_estimators``: at every size up to
        ``max_estimators``, or with ``scoring`` at those that were scored. It is NaN beyond the
        size at which a candidate was stopped.
    cv_results_ : dict of arrays
        ``params`` and ``param_*``; ``status`` (``"finished"``, ``"stopped"`` or ``"failed"``);
        ``mean_test_score`` and ``test_score_standard_error``, at the size ``n_estimators_scored``;
        ``rank_test_score``; each candidate's chosen ``n_estimators``; ``n_rows_used``, summed over
        splits; and ``mean_fit_time`` and ``std_fit_time``, the seconds per split that this call
        spent on members. With splits, also ``split<i>_test_score`` and ``std_test_score``.

    References
    ----------
    Du, Patil, Roeder and Kuchibhotla (2024). Extrapolated cross-validation for randomized
    ensembles. Journal of Computational and Graphical Statistics.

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
    scorer_: Any
    risk_: xr.DataArray

    def __init__(
        self,
        estimator: Any,
        param_grid: Any = None,
        *,
        cv: Any = "auto",
        scoring: Any = None,
        n_iter: int | None = None,
        random_state: Any = None,
        error_score: float | str = np.nan,
        max_estimators: int | None = None,
        tol: float = 0.0,
        refit: bool = True,
        engine: str = "auto",
        store: Any = None,
    ) -> None:
        self.estimator = estimator
        self.param_grid = param_grid
        self.cv = cv
        self.scoring = scoring
        self.n_iter = n_iter
        self.random_state = random_state
        self.error_score = error_score
        self.max_estimators = max_estimators
        self.tol = tol
        self.refit = refit
        self.engine = engine
        self.store = store

    def fit(self, X: Any, y: Any, groups: Any = None, sample_weight: Any = None) -> Self:
        """Run the search.

        Parameters
        ----------
        X : array-like, DataFrame or sparse matrix
            The predictors, a row per case.
        y : array-like
            The outcomes.
        groups : array-like, optional
            Cluster labels, which folds keep whole.
        sample_weight : array-like, optional
            Given to the ensemble's ``fit`` and to the score, but to no earlier step.

        Returns
        -------
        EnsembleSearchCV
            This search, fitted.
        """
        if not (isinstance(self.tol, Real) and float(self.tol) >= 0):
            raise InputError(f"tol must be a share of the risk, such as 0.01; got {self.tol!r}.")
        if self.max_estimators is not None:
            check_count("max_estimators", self.max_estimators, 1, 1_000_000)
        if not isinstance(self.error_score, Real):
            check_option("error_score, unless it is a number,", self.error_score, ("raise",))
        X, y, groups, sample_weight = computed_together(X, y, groups, sample_weight)
        self.scorer_ = None
        if self.scoring is not None:
            self.scorer_ = as_scorer(self.scoring, has_weights=sample_weight is not None)
        request = self._request(X, y, groups, sample_weight)
        standings = self._standings(request)
        search, error_score = standings.search, self.error_score
        if_failed = np.nan if isinstance(error_score, str) else float(error_score)
        search.failures.warn([candidate.title for candidate in search.described], if_failed)

        self.cv_ = request.cv
        if isinstance(request.cv, str) and request.cv == "auto":
            self.cv_ = "ecv" if search.held_out is None else len(search.held_out)
        self.risk_, self.cv_results_ = standings.risk(), standings.table(if_failed)
        if self.scoring is not None:
            self.risk_.attrs |= {
                "loss": loss_name(self.scoring),
                "scoring": score_name(self.scoring),
            }
        self.best_index_ = best = int(standings.ranks.argmin())
        winner, size = request.configured(best), standings.each[best].chosen_size
        prefix = candidates.taken_apart(winner).prefix
        self.best_params_ = request.cells[best] | {f"{prefix}n_estimators": size}
        self.best_score_ = -float(self.risk_[best].sel(n_estimators=size))
        if self.refit:
            started = time.perf_counter()
            weights = request.data.weights
            self.best_estimator_ = candidates.fit_whole(winner, X, y, weights, size=size)
            self.refit_time_ = time.perf_counter() - started
        return self

    def _request(self, X: Any, y: Any, groups: Any, sample_weight: Any) -> SearchRequest:
        # Make the checks, and note the columns, that scikit-learn expects of an estimator.
        ensemble = candidates.ensemble_in(self.estimator)
        validate_data(self, X, y, skip_check_array=True)
        is_matrix = isinstance(X, np.ndarray) and X.ndim == 2
        if is_matrix or ensemble is self.estimator:  # steps may take dates, records or documents
            loose = {"accept_sparse": True, "dtype": None, "ensure_all_finite": False}
            check_X_y(X, y, multi_output=True, ensure_min_samples=2, **loose)
        is_empty = isinstance(self.param_grid, dict) and not self.param_grid
        cv = "auto" if self.cv is None else self.cv
        return SearchRequest(
            self.estimator,
            checked_data(X, y, groups=groups, sample_weight=sample_weight),
            param_grid=[{}] if is_empty and self.n_iter is None else self.param_grid,
            cv=list(cv) if isinstance(cv, Iterator) else cv,  # a search may be run twice
            engine=self.engine,
            store=self.store,
            scoring=self.scoring,
            n_iter=self.n_iter,
            random_state=self.random_state,
            choice={
                "max_estimators": int(self.max_estimators or ensemble.n_estimators),
                "tol": float(self.tol),
                "scoring": None if self.scoring is None else score_name(self.scoring),
            },
        )

    @progress_line()
    def _standings(self, request: SearchRequest) -> Standings:
        def run(*, tolerates_failures: bool) -> Standings:
            search = PreparedSearch(request, tolerates_failures=tolerates_failures)
            rank = race if request.has_scorer else extrapolated
            return rank(search, max_estimators=request.choice["max_estimators"], tol=self.tol)

        if self.error_score == "raise":
            return run(tolerates_failures=False)
        with suppress(AllFailedError):
            return run(tolerates_failures=True)
        try:  # again, to give the error itself, with its type and traceback
            return run(tolerates_failures=False)
        except Exception as error:
            error.add_note(f"All {len(request.cells)} candidates failed.")
            raise

    @available_if(_refits)
    def predict(self, X: Any) -> Any:
        """Predict with ``best_estimator_``.

        Parameters
        ----------
        X : array-like, DataFrame or sparse matrix
            Rows with the columns that ``fit`` had.

        Returns
        -------
        numpy.ndarray
            A label or a number for each row.
        """
        return self._best().predict(X)

    @available_if(lambda self: _refits(self) and hasattr(self.estimator, "predict_proba"))
    def predict_proba(self, X: Any) -> Any:
        """Predict class probabilities with ``best_estimator_``.

        Parameters
        ----------
        X : array-like, DataFrame or sparse matrix
            Rows with the columns that ``fit`` had.

        Returns
        -------
        numpy.ndarray
            A row for each row of ``X``, and a column for each of ``classes_``.
        """
        return self._best().predict_proba(X)

    @available_if(_refits)
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Score ``best_estimator_``.

        Parameters
        ----------
        X : array-like, DataFrame or sparse matrix
            Rows with the columns that ``fit`` had.
        y : array-like
            Their outcomes.
        sample_weight : array-like, optional
            Their weights.

        Returns
        -------
        float
            By ``scoring``; without it, the estimator's own score, which is R² or accuracy.
        """
        best = self._best()
        options = {} if sample_weight is None else {"sample_weight": sample_weight}
        if self.scorer_ is None:
            return float(best.score(X, y, **options))
        return float(self.scorer_(best, X, y, **options))

    @property
    def classes_(self) -> Any:
        return self._best().classes_

    def _best(self) -> Any:
        check_is_fitted(self, "best_estimator_")
        return self.best_estimator_

    def _page(self) -> Any:
        from dask_stability.report.search import search_display  # it imports Matplotlib

        return search_display(self)

    def __str__(self) -> str:
        return self._page().text() if hasattr(self, "best_params_") else repr(self)

    def _repr_mimebundle_(self, **options: Any) -> Any:
        """Once fitted, a notebook shows the answer in place of the diagram of the estimator."""
        if not hasattr(self, "best_params_"):
            return super()._repr_mimebundle_(**options)
        page = self._page()
        return {"text/plain": page.text(), "text/html": page.html()}

    def __sklearn_tags__(self) -> Any:
        tags = deepcopy(get_tags(self.estimator))
        if tags.classifier_tags:
            tags.classifier_tags.multi_label = tags.target_tags.multi_output = False
        return tags


@documented
def ensemble_predictions(
    ensemble: Any,
    X: Any,
    y: Any,
    *,
    param_grid: Any = None,
    cv: Any = None,
    X_test: Any = None,
    y_test: Any = None,
    groups: Any = None,
    sample_weight: Any = None,
    engine: str = "auto",
    store: Any = None,
) -> xr.Dataset:
    """Fit an ensemble's members, for every cell of a grid, and keep each one's predictions.

    The members are those that scikit-learn itself would fit for the same ``random_state``. With a
    ``store``, the same call resumes; more members or more cells extend the run.

    $parameters
    ensemble : Bagging, RandomForest or ExtraTrees estimator, or a Pipeline that ends in one
        Its ``n_estimators`` members are fitted for each cell and split. A pipeline's earlier steps
        are fitted to each split's training rows. With no splits they are fitted once, and are
        refused unless they give the same table without ``y`` as with it.
    y : array-like
        The outcomes: labels, numbers, or a column of numbers for each output.
    cv : {"auto", "ecv", "gcv", "cgcv"}, int or splitter, optional
        A number of folds, or a splitter, adds a ``split`` dimension. Otherwise members are fitted
        on all rows, and a name checks beforehand that its estimate will apply. ``"auto"`` is
        ``"ecv"`` or five folds, as in `EnsembleSearchCV`.
    X_test : array-like, optional
        Rows for ``holdout_risk(..., on="test")`` alone. They count equally.
    y_test : array-like, optional
        Rows for ``holdout_risk(..., on="test")`` alone. They count equally.
    groups : array-like, optional
        Cluster labels, which folds keep whole. ECV and GCV refuse them.
    sample_weight : array-like, optional
        Given to the ensemble's ``fit``, but to no earlier step. `ecv_risk` and `holdout_risk`
        weight the rows by it, and the GCV family refuses it.

    Returns
    -------
    xarray.Dataset
        ``predictions`` and in-bag ``counts`` (``refit``, one per member, and ``point``) with
        ``outcome``. Where they apply: ``held_out``; ``sample_weight``; ``test_predictions`` and
        ``test_outcome``; and for linear members, ``df``, ``leverage`` and the coordinate
        ``member_kind``. Classifiers give probabilities.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.ensemble import BaggingRegressor
    >>> from dask_stability import ecv_risk
    >>> bagging = BaggingRegressor(n_estimators=20, random_state=0)
    >>> members = ensemble_predictions(bagging, *load_diabetes(return_X_y=True))
    >>> ecv_risk(members, [1, 20, float("inf")]).round(-2).values
    array([6700., 3500., 3400.])
    """
    data = checked_data(
        X, y, groups=groups, sample_weight=sample_weight, X_test=X_test, y_test=y_test
    )
    request = SearchRequest(
        ensemble, data, param_grid=param_grid, cv=cv, engine=engine, store=store
    )
    with PreparedSearch(request).running(request.n_members) as run:
        return run.dataset(request.n_members)
