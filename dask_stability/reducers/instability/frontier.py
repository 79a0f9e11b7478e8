"""The candidates that no other beats on both score and instability."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from dask_stability.docstrings import documented
from dask_stability.errors import InputError
from dask_stability.reducers.instability.summary import summarize
from dask_stability.study.plan import Array


def _rounded(value: float) -> float:
    """Round to 12 significant digits, so that floating-point error breaks no tie, in any unit."""
    return float(f"{value:.12g}")


def undominated(score: Array, instability: Array) -> Array:
    """Whether no other point matches or beats each on both counts while beating it on one."""
    pairs = list(zip(map(_rounded, -score), map(_rounded, instability), strict=True))
    front, least = set(), np.inf
    for loss, unstable in sorted({pair for pair in pairs if not np.isnan(pair).any()}):
        if unstable < least:
            front.add((loss, unstable))
            least = unstable
    return np.array([pair in front for pair in pairs], bool)


@documented
def pareto_front(points: Any, *, instability_key: str = "instability") -> Any:
    """Keep the candidates that no other beats on both ``score`` and instability.

    Of equal points the first is kept, and points with a NaN are left out.

    $parameters
    points : pandas.DataFrame or list of dict
        The candidates, each with a ``score``, where higher is better, and an instability.
    instability_key : str, default "instability"
        The column or key that holds the instability, such as ``"mape"``. Lower is better.

    Returns
    -------
    pandas.DataFrame or list of dict
        The candidates on the frontier, best score first, in the form in which they came.

    See Also
    --------
    stability_frontier : Make such a table from a grid of models.

    Examples
    --------
    >>> points = [{"score": 0.9, "instability": 2.0}, {"score": 0.8, "instability": 3.0}]
    >>> pareto_front(points)
    [{'score': 0.9, 'instability': 2.0}]
    """
    table, keys = pd.DataFrame(points).reset_index(drop=True), ["score", instability_key]
    if not isinstance(instability_key, str):
        raise InputError(
            f"instability_key must name a column; got {type(instability_key).__name__}."
        )
    if len(table) and not set(keys) <= set(table):
        raise InputError(f"points must have {keys}; got {list(table)}.")
    table = table.reindex(columns=keys).astype(float)
    front = table[undominated(*table.to_numpy().T)].map(_rounded)
    rows = front.drop_duplicates().sort_values("score", ascending=False).index
    return points.iloc[rows] if isinstance(points, pd.DataFrame) else [points[i] for i in rows]


def frontier_table(audit: xr.Dataset, metric: str = "pairwise") -> pd.DataFrame:
    """Tabulate a grid audit that holds scores. Several outputs are refused: their units differ."""
    if "output" in audit.dims:
        raise InputError("A frontier needs one output. Audit each output on its own.")
    summary = summarize(audit).rename(pairwise_mean="pairwise")
    summary = summary.assign(score=audit["score"]).compute()
    settings = [name for name, coord in summary.coords.items() if coord.dims == ("candidate",)]
    table = summary.to_dataframe()
    table["instability"] = table[metric]
    table["instability_standard_error"] = table[f"{metric}_standard_error"]
    table["on_frontier"] = undominated(table["score"].to_numpy(), table["instability"].to_numpy())
    shown = [name for name in settings if name != "candidate"]
    shown += ["score", "instability", "instability_standard_error", "on_frontier"]
    shown += ["mape", "mape_standard_error", "pairwise", "pairwise_standard_error"]
    table = table[shown + (["n_failed_refits"] if "n_failed_refits" in table else [])]
    table.attrs = {name: audit.attrs[name] for name in ("random_state", "resampling")}
    table.attrs["instability_metric"] = metric
    table.attrs["score_name"] = audit.attrs.get("score_name", "score")
    return table
