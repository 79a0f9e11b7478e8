"""The names of a table's columns, as they pass through a pipeline's fitted steps."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import pandas as pd
from sklearn.compose import ColumnTransformer

from dask_stability.errors import RecordError
from dask_stability.inputs.parts import parts
from dask_stability.inputs.tables import Table
from dask_stability.insides.base import Names


def names_of(X: Table) -> Names:
    """As in scikit-learn, columns are numbered unless all of them are named by text."""
    if isinstance(X, pd.DataFrame) and all(isinstance(name, str) for name in X.columns):
        return distinct(X.columns)
    return tuple(f"x{j}" for j in range(X.shape[1] if X.ndim > 1 else 1))


def distinct(names: Iterable[Any]) -> Names:
    found = tuple(map(str, names))
    if len(set(found)) < len(found):
        [(repeated, _)] = Counter(found).most_common(1)
        raise RecordError(
            f"record aligns values by name, but more than one is called {repeated!r}. Rename them."
        )
    return found


def changes_columns(step: Any) -> bool:
    """A sampler, as imbalanced-learn has, only changes the rows."""
    return hasattr(step, "transform") and not hasattr(step, "fit_resample")


def names_after(steps: Iterable[Any], names: Names, *, next_step: Any = None) -> Names:
    """Ask each fitted step what it calls its columns.

    One that does not say is no obstacle if it hands a DataFrame on, whose names the next one keeps.
    """
    current: Any = names
    silent = None
    for step in filter(changes_columns, steps):
        current = getattr(step, "feature_names_in_", current)
        if current is None:
            continue
        try:
            current = step.get_feature_names_out(list(current))
        except AttributeError as error:
            current, silent = None, (step, error)
    current = getattr(next_step, "feature_names_in_", current)
    if current is None:
        assert silent is not None
        step, cause = silent
        raise RecordError(
            f"record aligns columns by name, but {type(step).__name__} does not name those that it "
            f"makes ({str(cause).rstrip('.')}). Give it a get_feature_names_out method; a "
            "FunctionTransformer takes feature_names_out='one-to-one'."
        )
    return distinct(current)


def prefixes_in(estimator: Any) -> set[str]:
    """What its column transformers put before a column's name."""
    return {
        f"{branch}__"
        for _, part, _ in parts(estimator)
        if isinstance(part, ColumnTransformer) and part.verbose_feature_names_out is True
        for branch in (*(name for name, _, _ in part.transformers), "remainder")
    }


def for_readers(names: Collection[Any], prefixes: Sequence[str]) -> list[str]:
    """The names without those prefixes, but for any that would then be mistaken for another."""
    each = "|".join(map(re.escape, prefixes))
    short = [re.sub(f"^(?:{each})(?=.)", "", str(name)) for name in names]
    sizes = Counter(short)
    return [own if sizes[own] == 1 else str(name) for name, own in zip(names, short, strict=True)]
