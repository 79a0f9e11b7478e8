"""The names of a table's columns, as they pass through a pipeline's fitted steps."""

import copy
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn.compose import ColumnTransformer
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder

from dask_stability.attributes.base import Names
from dask_stability.errors import RecordError
from dask_stability.study.parts import parts
from dask_stability.study.tables import Table, as_pandas, is_polars

_SEEN = "feature_names_in_"  # where a fitted step keeps the names of a DataFrame's columns


def names_of(X: Table) -> Names:
    """As in scikit-learn, columns are numbered unless all of them are named by text."""
    X = as_pandas(X)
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


def in_a_row(steps: Iterable[Any]) -> list[Any]:
    """The steps that change columns, with those of any pipelines among them in their places."""
    row = []
    for step in steps:
        if isinstance(step, Pipeline):
            row += in_a_row(inner for _, inner in step.steps)
        elif changes_columns(step):
            row.append(step)
    return row


def names_after(steps: Iterable[Any], names: Names, *, next_step: Any = None) -> Names:
    """Ask each fitted step what it calls its columns.

    One that does not say is no obstacle if it hands a DataFrame on, whose names the next one keeps.
    After the last comes ``next_step``: the fitted model, or else the table itself.
    """
    row = in_a_row(steps)
    for step, following in zip(row, [*row[1:], next_step], strict=False):
        try:
            names = distinct(_accepting(step, names).get_feature_names_out(list(names)))
        except RecordError:
            raise
        except (AttributeError, ValueError) as error:
            if isinstance(error, AttributeError) and (seen := _seen_by(following)) is not None:
                names = distinct(seen)
                continue
            raise RecordError(
                f"record aligns columns by name, but {type(step).__name__} does not name those "
                f"that it makes ({str(error).splitlines()[0].rstrip('.')}). A class of your own "
                "needs get_feature_names_out, a FunctionTransformer needs "
                "feature_names_out='one-to-one', and set_output must be on all steps or none."
            ) from None
    return names


def _seen_by(step: Any) -> Any:
    """The names of the DataFrame that it was given. Other libraries make up names for an array."""
    if isinstance(step, pd.DataFrame) or is_polars(step):
        return step.columns
    return getattr(step, _SEEN, None) if type(step).__module__.startswith("sklearn.") else None


def _accepting(step: Any, names: Names) -> Any:
    """The step, set to accept these names where an earlier one only numbered its columns."""
    if tuple(getattr(step, _SEEN, names)) == names:
        return step
    step = copy.copy(step)
    setattr(step, _SEEN, np.array(names, object))
    return step


def has_one_hot(estimator: Any) -> bool:
    return any(isinstance(part, OneHotEncoder) for _, part, _ in parts(estimator))


def refuse_shifting_codes(estimator: Any) -> None:
    """An ordinal code is a category's place among those that a resample has, and so is no name."""
    for _, part, _ in parts(estimator):
        if not isinstance(part, Pipeline):
            continue
        has_codes = False
        for _, step in part.steps:
            inside = [each for _, each, _ in parts(step)]
            if has_codes and has_one_hot(step):
                raise RecordError(
                    "record aligns columns by name, but a OneHotEncoder would name its columns "
                    "after an OrdinalEncoder's codes, which shift when a resample lacks a "
                    "category. Drop the OrdinalEncoder, or list its categories."
                )
            has_codes |= any(
                isinstance(each, OrdinalEncoder) and isinstance(each.categories, str)
                for each in inside
            )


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
