"""Score against instability, over a grid of models."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.metrics import accuracy_score, get_scorer, r2_score
from sklearn.model_selection import GroupShuffleSplit, train_test_split

from dask_stability.api.data import Data
from dask_stability.api.refits import AuditRequest
from dask_stability.api.request import check_one_horizon, settle_outcome, store_and_seed
from dask_stability.docstrings import documented
from dask_stability.errors import InputError, check_count, check_option
from dask_stability.metrics.exact import Truth
from dask_stability.metrics.scorers import StandIn, as_scorer
from dask_stability.metrics.table import VARIANTS
from dask_stability.reducers.instability.frontier import frontier_table, pareto_front
from dask_stability.study import models, tables
from dask_stability.study.disclosure import public
from dask_stability.study.outcomes import Outcome, Probabilities
from dask_stability.study.plan import Array
from dask_stability.study.tables import Table

_SPLIT_TRIES = 100  # as many as stable-cart makes, so that both arrive at the same split


def hold_out(data: Data, classes: Array | None, test_size: float, seed: int) -> Data:
    """Move some rows to ``X_eval``: whole clusters, or else rows stratified by ``classes``."""
    try:
        if data.clusters is None:
            rows = np.arange(len(data.y))
            train, test = train_test_split(
                rows, test_size=test_size, random_state=seed, stratify=classes
            )
        else:
            train, test = _split_groups(data.clusters, classes, test_size, seed)
    except ValueError as error:
        raise InputError(f"Cannot hold out test_size={test_size!r}: {error}") from None
    whole = data.for_model
    X, y, groups, weights, strata = (
        None if table is None else tables.take(table, train)
        for table in (whole.X, whole.y, data.clusters, data.weights, data.strata)
    )
    held = Data.check(
        X,
        y,
        X_eval=tables.take(whole.X, test),
        y_eval=tables.take(whole.y, test),
        groups=groups,
        weights=weights,
        strata=strata,
    )
    eval_weights = None if data.weights is None else data.weights[test]
    return replace(
        held,
        index=data.index[test],
        eval_weights=eval_weights,
        eval_clusters=None if data.clusters is None else data.clusters[test],
        last_level=data.last_level,
    )


def _split_groups(
    clusters: Array, classes: Array | None, size: float, seed: int
) -> tuple[Array, Array]:
    """Take the first split with every class on both sides, or failing that, in training."""
    n_classes = 0 if classes is None else len(np.unique(classes))
    fallback = None
    splitter = GroupShuffleSplit(_SPLIT_TRIES, test_size=size, random_state=seed)
    for train, test in splitter.split(clusters, groups=clusters):
        if classes is None:
            return train, test
        if len(np.unique(classes[train])) == n_classes:
            if len(np.unique(classes[test])) == n_classes:
                return train, test
            fallback = fallback or (train, test)
    if fallback is None:
        raise ValueError(
            "no split of the groups leaves every class for training. Pass X_eval and y_eval."
        )
    return fallback


@dataclass(frozen=True)
class HeldOutScore:
    """A scorer, or the name of one, and the held-out rows on which it judges a fitted model."""

    scoring: Any
    X: Table
    y: Table
    weights: Array | None
    outcome: Outcome

    @classmethod
    def of(cls, scoring: Any, data: Data, outcome: Outcome) -> Self:
        y, weights = data.for_model.y_eval, data.eval_weights
        if outcome.horizon is not None:
            known = outcome.at_points(data.y_eval, weights)
            y, weights = known["outcome"].values, known["sample_weight"].values
        as_scorer(scoring, has_weights=weights is not None)
        return cls(scoring, X=data.for_model.X_eval, y=y, weights=weights, outcome=outcome)

    def describe(self, user_modules: set[str]) -> dict[str, str]:
        described = public(get_scorer(self.scoring), user_modules)
        return described if self.weights is None else described | {"sample_weight": "used"}

    def __call__(self, model: Any) -> float:
        """Score a fitted model. For the default scores it need not be a scikit-learn estimator."""
        X, outcome = tables.copy_of(self.X), self.outcome
        if outcome.horizon is not None:  # to a scorer, a classifier of the event by then
            model = StandIn({"predict_proba": partial(outcome.predict, model)}, outcome.classes)
        if self.scoring == "neg_brier_score":  # scikit-learn's refuses text, and a missing class
            classes = np.asarray(getattr(model, "classes_", outcome.classes))
            is_class = np.ravel(self.y)[:, None] == classes
            codes = np.where(is_class.any(axis=1), is_class.argmax(axis=1), -1)
            risks = np.asarray(model.predict_proba(X), np.float64)[None]
            return float(VARIANTS[self.scoring].function(risks, Truth(codes, self.weights, 1))[0])
        weighting = {} if self.weights is None else {"sample_weight": self.weights}
        if self.scoring in ("accuracy", "r2"):
            metric = accuracy_score if self.scoring == "accuracy" else r2_score
            return float(metric(self.y, model.predict(X), **weighting))
        return float(get_scorer(self.scoring)(model, X, self.y, **weighting))


class FrontierTable(pd.DataFrame):
    """A DataFrame that also answers to the keys of the dict that stable-cart returns.

    A column wins over a key of the same name. A table that is derived from this one is a plain
    DataFrame, as the cost of the run is not that of a selection of its rows.
    """

    # The facts stay out of attrs, all of which pandas.concat drops once any of them differs.
    _metadata: ClassVar[list[str]] = ["_facts"]
    _facts: Mapping[str, Any] = {}

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str) and key not in self.columns:
            if key == "points":
                draws = ("n_resample_attempts", "n_rejected_resamples")
                counts = {name: self._facts[name] for name in draws}
                return [row | counts for row in self.to_dict("records")]
            if key == "frontier":
                return pareto_front(self["points"])
            if key in self._facts:
                return self._facts[key]
        return super().__getitem__(key)

    def _page(self) -> Any:
        from dask_stability.report.search import frontier_display  # it imports Matplotlib

        has_risks = self._facts.get("prediction_method") == "predict_proba"
        return frontier_display(self.copy(), has_risks=has_risks)

    def __repr__(self) -> str:
        return "\n\n".join(filter(None, [self._page().text(), super().__repr__()]))

    def _repr_html_(self) -> str:
        return f"{self._page().html()}{super()._repr_html_() or ''}"


@documented
def stability_frontier(
    estimator: Any = None,
    param_grid: Any = None,
    X: Any = None,
    y: Any = None,
    task: str | None = None,
    n_bootstrap: int = 200,
    test_size: float = 0.3,
    random_state: Any = None,
    *,
    X_eval: Any = None,
    y_eval: Any = None,
    prediction_method: Any = "predict",
    instability_metric: str = "pairwise",
    scoring: Any = None,
    groups: Any = None,
    sample_weight: Any = None,
    strata: Any = None,
    event: Any = None,
    horizon: float | None = None,
    resampling: str = "auto",
    inner_cv: str = "grouped",
    precision: float | None = None,
    on_error: str = "raise",
    engine: str = "auto",
    store: Any = None,
    estimator_factory: Any = None,
) -> pd.DataFrame:
    """Audit and score every cell of a grid, on the same resamples and validation rows.

    A candidate is on the frontier if no other is at least as accurate and as stable, and better
    in one of the two. Fitting is eager. With a ``store``, the same call resumes the run.

    $parameters
    estimator : estimator, callable or dict
        The model. A callable is given each cell's parameters as keywords, and returns a model.
        With a dict from names to models, leave ``param_grid`` out; the names label the rows.
    param_grid : dict or list of dict, optional
        The values to try, as for `sklearn.model_selection.GridSearchCV`. They may be whole
        estimators: for a pipeline's step, or under the key ``"estimator"`` in place of the
        estimator itself. None or ``{}`` gives one row, for the model as it is.
    X : array-like, pandas or sparse
        The predictors, one row per case. It is required.
    y : array-like
        The outcome, in one column; or with a ``horizon``, an event and a time. It is required.
    n_bootstrap : int, default 200
        How many times each candidate is refitted.
    test_size : float, default 0.3
        The share of rows, or of groups, held out when ``X_eval`` is not given. The split is
        stratified for classes, and keeps ``groups`` whole.
    X_eval : array-like, optional
        Your own validation rows. All of ``X`` is then used for fitting.
    instability_metric : {"pairwise", "mape"}
        The frontier's measure of instability: the mean squared difference between two refits,
        or the mean absolute difference between a refit and the fit on all training rows; with
        half-samples, between a refit and their mean.
    scoring : str or scorer, optional
        Any scikit-learn scorer, so higher is better. By default R² for numbers, minus the Brier
        score for probabilities, and accuracy for labels. With a ``horizon``, it scores the risk
        by then, with censoring weights.
    store : path, URL or Zarr store, optional
        Keeps every prediction. ``open_predictions(store).sel(candidate=i)`` is then the full
        audit of row ``i``.
    estimator_factory : callable, optional
        The name that stable-cart gives to ``estimator``. Pass one of the two.

    Returns
    -------
    pandas.DataFrame
        One row per candidate: its parameters (also as a dict, in ``params``), ``family``,
        ``score``, ``instability``, ``instability_standard_error``, ``on_frontier``, and both
        ``mape`` and ``pairwise`` with their standard errors.

        It also answers to stable-cart's keys. ``table["n_fits"]`` counts each candidate's
        original fit and its refits, whether they were made now or read from the store, and
        ``table["seconds"]`` is how long the call took. ``table["points"]`` and
        ``table["frontier"]`` are all rows, and those on the frontier, as lists of dicts.

    See Also
    --------
    bootstrap_predictions : The audit that is made of each candidate.
    pareto_front : Keep the rows on the frontier, of one table or of several.
    plot_stability_frontier : Draw the table.

    $references Riley and Collins, 2023

    Examples
    --------
    $diabetes
    >>> grid = {"alpha": [0.1, 10.0]}
    >>> table = stability_frontier(Ridge(), grid, X, y, n_bootstrap=20, random_state=0)
    >>> table["on_frontier"].tolist()  # the first is more accurate, and the second more stable
    [True, True]
    >>> table["n_fits"]
    42
    """
    started = time.perf_counter()
    check_option("instability_metric", instability_metric, ("pairwise", "mape"))
    if estimator is not None and estimator_factory is not None:
        raise InputError("estimator and estimator_factory are two names for one thing. Pass one.")
    if X is None or y is None:
        raise InputError("X and y are required. They follow estimator and param_grid.")
    if X_eval is not None and y_eval is None:
        raise InputError("X_eval needs y_eval, on which each candidate is scored.")
    source = estimator if estimator_factory is None else estimator_factory
    is_named = isinstance(source, Mapping)
    if param_grid is None or (isinstance(param_grid, Mapping) and not param_grid):
        param_grid = None if is_named else [{}]
    cells, made = models.make_models(source, param_grid)
    chosen = [model.estimator for model in made]
    data = Data.check(
        X, y, X_eval=X_eval, y_eval=y_eval, groups=groups, weights=sample_weight, strata=strata
    )
    # This is the outcome of all rows, which the split needs. The audit's is of those that it fits.
    check_one_horizon(horizon)
    outcome = settle_outcome(
        chosen, data, task=task, method=prediction_method, horizon=horizon, event=event
    )
    _, seed, _ = store_and_seed(store, random_state)
    if X_eval is None:
        data = hold_out(data, classes=outcome.class_codes, test_size=test_size, seed=seed)
    if scoring is None and isinstance(outcome, Probabilities):
        scoring = "neg_brier_score"
    elif scoring is None:
        scoring = "r2" if outcome.classes is None else "accuracy"
    audit = AuditRequest(
        model=source,
        data=data,
        task=outcome.task,
        n_refits=check_count("n_bootstrap", n_bootstrap, 2),
        random_state=seed,
        prediction_method=prediction_method,
        param_grid=param_grid,
        resampling=resampling,
        inner_cv=inner_cv,
        on_error=on_error,
        engine=engine,
        store=store,
        precision=precision,
        event=event,
        horizon=horizon,
        scoring=HeldOutScore.of(scoring, data, outcome),
    ).run()
    figures = frontier_table(audit, instability_metric)
    cells = [{} for _ in cells] if is_named else cells
    own = pd.DataFrame({"params": cells, "family": list(map(_family, chosen))}, figures.index)
    table = FrontierTable(figures.assign(**own))
    table.attrs = figures.attrs | {"score_name": scoring if isinstance(scoring, str) else "score"}
    facts = ("task", "prediction_method", "n_resample_attempts", "n_rejected_resamples")
    table._facts = {
        **table.attrs,
        **{name: audit[name].item() for name in facts},
        "n_fits": len(cells) * int(audit["n_fit_attempts"]),
        "seconds": time.perf_counter() - started,
    }
    return table


def _family(estimator: Any) -> str:
    if hasattr(estimator, "steps"):
        return _family(estimator.steps[-1][1])
    return type(estimator).__name__
