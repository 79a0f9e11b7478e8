"""Say which rows and columns are used, and as what, so that a misreading shows."""

from typing import Any

import pandas as pd
from pandas.api.types import is_numeric_dtype

from dask_stability.cli.censored import other_statuses
from dask_stability.cli.table import Table

#: Enough to show a stray class beside the real ones, on one line.
_CLASSES_SHOWN = 10


def describe(table: Table, *, task: str, event: Any = None) -> str:
    """A line for the size, one for the target, and one for each role that columns have."""
    X, y, groups = table.X, table.y, table.groups
    numbers = [name for name in X if is_numeric_dtype(X[name])]
    roles = {
        "Target": [f"{y.name} ({'a quantity' if task == 'continuous' else _classes(y)})"],
        **_follow_up(table, event),
        "Numbers": [_column(X[name]) for name in numbers],
        "Categories": [_column(X[name]) for name in X.columns.drop(numbers)],
        "Groups": [] if groups is None else [f"{groups.name} ({groups.nunique():,} groups)"],
        "Strata": _crossed(table.strata, "strata"),
        "Subgroups": _crossed(table.by, "subgroups"),
        "Row labels": [] if table.id_name is None else [table.id_name],
        "Not used": table.unused,
    }
    lines = [f"  {role}: {', '.join(items)}" for role, items in roles.items() if items]
    return "\n".join([f"Using {len(X):,} rows and {X.shape[1]:,} predictor(s).", *lines])


def _follow_up(table: Table, event: Any) -> dict[str, list[str]]:
    if table.time is None:
        return {}
    others = " and ".join(map(repr, other_statuses(table.y, event)))
    said = f"{event!r}" + (f"; {others} censored" if others else "")
    if table.y.nunique() > 2:
        said += " (if one is a competing event, the risks are too high)"
    span = f"{table.time.min():g} to {table.time.max():g}"
    return {"Event": [said], "Time": [f"{table.time.name} ({span})"]}


def _crossed(columns: pd.DataFrame | None, noun: str) -> list[str]:
    if columns is None:
        return []
    return [f"{' by '.join(columns)} ({len(columns.drop_duplicates()):,} {noun})"]


def _classes(y: pd.Series) -> str:
    counts = y.value_counts()
    shown = [f"{label!r} in {n:,}" for label, n in counts.head(_CLASSES_SHOWN).items()]
    if len(shown) < len(counts):
        shown.append("...")
    return f"{len(counts):,} classes: {', '.join(shown)}"


def _column(column: pd.Series) -> str:
    notes = [] if is_numeric_dtype(column) else [f"{column.nunique():,} values"]
    if n_missing := column.isna().sum():
        notes.append(f"{n_missing:,} missing")
    return f"{column.name} ({', '.join(notes)})" if notes else str(column.name)
