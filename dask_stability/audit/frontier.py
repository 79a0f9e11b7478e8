"""Score against instability, over a grid of models."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from sklearn.model_selection import GroupShuffleSplit, train_test_split

from dask_stability.audit.data import AuditData
from dask_stability.audit.outcome import settle_outcome
from dask_stability.audit.request import AuditRequest
from dask_stability.audit.scoring import BRIER, Scoring
from dask_stability.engine import open_store
from dask_stability.errors import InputError, check_option
from dask_stability.inputs import models, tables
from dask_stability.inputs.outcomes import Probabilities
from dask_stability.plan import Array
from dask_stability.reducers.instability import summarize
from dask_stability.resampling.seeds import resolve_seed

_SPLIT_TRIES = 100


def stability_frontier(
    estimator: Any,
    param_grid: Any,
    X: Any,
    y: Any,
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
    horizon: float | None = None,
    inner_cv: str = "grouped",
    precision: float | None = None,
    on_error: str = "raise",
    engine: str = "auto",
    store: Any = None,
) -> pd.DataFrame:
    """Audit and score every cell of a grid, on the same resamples and validation rows.

    Parameters
    ----------
    estimator : estimator, callable or dict
        A callable is given each cell's parameters as keywords. With a dict from names to models,
        ``param_grid`` is None, and the names label the rows.
    param_grid : dict or list of dict
        Values may be whole estimators: for a pipeline's step, or under the key ``"estimator"``
        in place of the estimator itself.
    test_size : float
        The share of rows, or of groups, held out when ``X_eval`` is not given. The split is
        stratified for classes, and keeps ``groups`` whole.
    instability_metric : {"pairwise", "mape"}
    scoring : str or scorer, optional
        Any scikit-learn scorer, so higher is better. By default R² for numbers, minus the Brier
        score for probabilities, and accuracy for labels. Held-out rows keep their
        ``sample_weight``. With a ``horizon``, it scores the risk by then, with censoring weights.

    The other arguments are those of `bootstrap_predictions`. With a ``store``,
    ``open_predictions(store).sel(candidate=i)`` is the full audit of row ``i``.

    Returns
    -------
    pandas.DataFrame
        One row per candidate: its parameters (also as a dict, in ``params``), ``family``,
        ``score``, ``instability``, ``instability_standard_error``, ``on_frontier``, and both
        ``mape`` and ``pairwise`` with their standard errors.
    """
    check_option("instability_metric", instability_metric, ("pairwise", "mape"))
    if param_grid is None and not isinstance(estimator, Mapping):
        raise InputError("param_grid is empty. Name a parameter, or pass several models by name.")
    cells, made = models.make_models(estimator, param_grid)
    chosen = [model.estimator for model in made]
    data = AuditData.check(
        X, y, X_eval=X_eval, y_eval=y_eval, groups=groups, weights=sample_weight, strata=strata
    )
    if X_eval is not None and y_eval is None:
        raise InputError("X_eval needs y_eval, on which each candidate is scored.")
    outcome = settle_outcome(chosen, data, task=task, method=prediction_method, horizon=horizon)
    seed = resolve_seed(random_state, open_store(store)[1])
    if X_eval is None:
        data = _held_out(data, None if outcome.classes is None else outcome.target, test_size, seed)
    if scoring is None:
        by_task = "r2" if outcome.classes is None else "accuracy"
        scoring = BRIER if isinstance(outcome, Probabilities) else by_task
    audit = AuditRequest(
        source=estimator,
        data=data,
        task=outcome.task,
        n_bootstrap=n_bootstrap,
        random_state=seed,
        method=prediction_method,
        param_grid=param_grid,
        inner_cv=inner_cv,
        on_error=on_error,
        engine=engine,
        store=store,
        precision=precision,
        horizon=horizon,
        scoring=Scoring.of(scoring, data, outcome),
    ).run()
    table = frontier_table(audit, instability_metric)
    cells = [{} for _ in cells] if isinstance(estimator, Mapping) else cells
    own = pd.DataFrame({"params": cells, "family": list(map(_family, chosen))}, table.index)
    table.attrs["score_name"] = scoring if isinstance(scoring, str) else "score"
    return table.assign(**own)


def frontier_table(audit: xr.Dataset, metric: str = "pairwise") -> pd.DataFrame:
    """Tabulate a grid audit that holds scores. Several outputs are refused: their units differ."""
    if "output" in audit.dims:
        raise InputError("A frontier needs one output. Audit each output on its own.")
    summary = (
        summarize(audit).rename(pairwise_mean="pairwise").assign(score=audit["score"]).compute()
    )
    settings = [name for name, coord in summary.coords.items() if coord.dims == ("candidate",)]
    table = summary.to_dataframe()
    table["instability"] = table[metric]
    table["instability_standard_error"] = table[f"{metric}_standard_error"]
    table["on_frontier"] = _undominated(table["score"].to_numpy(), table["instability"].to_numpy())
    shown = [name for name in settings if name != "candidate"]
    shown += ["score", "instability", "instability_standard_error", "on_frontier"]
    shown += ["mape", "mape_standard_error", "pairwise", "pairwise_standard_error"]
    table = table[shown + (["n_failed_refits"] if "n_failed_refits" in table else [])]
    table.attrs = {"instability_metric": metric, "random_state": audit.attrs["random_state"]}
    return table


def _family(estimator: Any) -> str:
    return (
        _family(estimator.steps[-1][1]) if hasattr(estimator, "steps") else type(estimator).__name__
    )


def _held_out(data: AuditData, classes: Array | None, test_size: float, seed: int) -> AuditData:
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
    X, y, groups, weights, strata = (
        None if table is None else tables.take(table, train)
        for table in (data.X, data.y, data.clusters, data.weights, data.strata)
    )
    held = AuditData.check(
        X,
        y,
        X_eval=tables.take(data.X, test),
        y_eval=tables.take(data.y, test),
        groups=groups,
        weights=weights,
        strata=strata,
    )
    eval_weights = None if data.weights is None else data.weights[test]
    return replace(
        held, index=data.index[test], eval_weights=eval_weights, last_level=data.last_level
    )


def _split_groups(
    clusters: Array, classes: Array | None, size: float, seed: int
) -> tuple[Array, Array]:
    """Take the first split with every class on both sides, or failing that, in training."""
    n_classes, fallback = 0 if classes is None else len(np.unique(classes)), None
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


def _undominated(score: Array, instability: Array) -> Array:
    """Whether no other point matches or beats each on both counts while beating it on one."""
    # Rounding to 12 digits, not decimals, treats small units like large ones.
    pairs = [
        tuple(float(f"{x:.12g}") for x in pair) for pair in zip(-score, instability, strict=True)
    ]
    front, least = set(), np.inf
    for pair in sorted({pair for pair in pairs if not np.isnan(pair).any()}):
        if pair[1] < least:
            front.add(pair)
            least = pair[1]
    return np.array([pair in front for pair in pairs], bool)


def pareto_front(points: Any, *, instability_key: str = "instability") -> Any:
    """Keep the candidates that no other beats on both ``score`` and instability.

    Takes a DataFrame or a list of dicts, and returns the same kind, best score first. Of equal
    points the first is kept, and points with a NaN are left out.

    Examples
    --------
    >>> points = [{"score": 0.9, "instability": 2.0}, {"score": 0.8, "instability": 3.0}]
    >>> pareto_front(points)
    [{'score': 0.9, 'instability': 2.0}]
    """
    table, keys = pd.DataFrame(points).reset_index(drop=True), ["score", instability_key]
    if len(table) and not set(keys) <= set(table):
        raise InputError(f"points must have {keys}; got {list(table)}.")
    table = table.reindex(columns=keys).astype(float)
    front = table[_undominated(*table.to_numpy().T)].map("{:.12g}".format).astype(float)
    rows = front.drop_duplicates().sort_values("score", ascending=False).index
    return points.iloc[rows] if isinstance(points, pd.DataFrame) else [points[i] for i in rows]
