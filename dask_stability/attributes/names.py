"""The columns that reach a model through the steps and wrappers around it, and their names.

The columns "offered" to a model are those that would reach it if its selectors kept everything.
"""

import copy
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import OneToOneFeatureMixin
from sklearn.compose import ColumnTransformer, TransformedTargetRegressor
from sklearn.feature_selection import RFE, SelectorMixin
from sklearn.impute import SimpleImputer
from sklearn.model_selection import (
    FixedThresholdClassifier,
    ParameterGrid,
    ParameterSampler,
    TunedThresholdClassifierCV,
)
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder

from dask_stability.attributes import Names
from dask_stability.errors import RecordError
from dask_stability.study.grid import with_params
from dask_stability.study.parts import fresh, is_search, only_scores, parts
from dask_stability.study.rare import marks_few_rows
from dask_stability.study.tables import Table, as_pandas, is_polars

_WRAPPERS = RFE, FixedThresholdClassifier, TunedThresholdClassifierCV
_SEEN = "feature_names_in_"  # where a fitted step keeps the names of a DataFrame's columns


def wrapped_parameter(estimator: Any) -> str | None:
    """The parameter that holds the unfitted inner model, if the estimator just wraps one."""
    if isinstance(estimator, TransformedTargetRegressor):
        return "regressor"
    is_wrapper = isinstance(estimator, _WRAPPERS) or is_search(estimator) or only_scores(estimator)
    return "estimator" if is_wrapper else None


def wrapped_model(fitted: Any) -> Any:
    """The fitted inner model, or None."""
    if is_search(fitted):
        return getattr(fitted, "best_estimator_", None)
    parameter = wrapped_parameter(fitted)
    return None if parameter is None else getattr(fitted, f"{parameter}_")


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
    """Whether a step transforms columns. A sampler, as in imbalanced-learn, changes only rows."""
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
            if tuple(getattr(step, _SEEN, names)) != names:  # an earlier step only numbered them
                step = copy.copy(step)
                setattr(step, _SEEN, np.array(names, object))
            names = distinct(step.get_feature_names_out(list(names)))
        except RecordError:
            raise
        except (AttributeError, ValueError) as error:
            seen = None  # the names that it handed on; other libraries make names up for an array
            if isinstance(following, pd.DataFrame) or is_polars(following):
                seen = following.columns
            elif type(following).__module__.startswith("sklearn."):
                seen = getattr(following, _SEEN, None)
            if isinstance(error, AttributeError) and seen is not None:
                names = distinct(seen)
                continue
            raise RecordError(
                f"record aligns columns by name, but {type(step).__name__} does not name those "
                f"that it makes ({str(error).splitlines()[0].rstrip('.')}). A class of your own "
                "needs get_feature_names_out, a FunctionTransformer needs "
                "feature_names_out='one-to-one', and set_output must be on all steps or none."
            ) from None
    return names


def has_one_hot(estimator: Any) -> bool:
    return any(isinstance(part, OneHotEncoder) for _, part, _ in parts(estimator))


def refuse_shifting_codes(estimator: Any) -> None:
    """Refuse one-hot columns named after ordinal codes, which shift from resample to resample."""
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


class Offered(NamedTuple):
    """A column that is offered to the model, when its steps are fitted on all rows."""

    size: float  # of its largest value; 1 unless the whole table is of numbers
    is_rare: bool  # whether it sets only a few rows apart, as a rare category's indicator does


def open_steps(estimator: Any) -> list[Any]:
    """Unfitted copies of the steps before the final model, without the selectors among the last."""
    return _without_selectors(in_a_row(_steps_before_model(fresh(estimator))))


def _steps_before_model(estimator: Any) -> list[Any]:
    if isinstance(estimator, Pipeline):
        *head, last = (step for _, step in estimator.steps)
        return [*head, *_steps_before_model(last)]
    if is_search(estimator):  # whose own estimator may be a mere template
        if hasattr(estimator, "param_grid"):
            cells = ParameterGrid(estimator.param_grid)
        else:
            cells = ParameterSampler(estimator.param_distributions, n_iter=1, random_state=0)
        return _steps_before_model(with_params(estimator.estimator, next(iter(cells))))
    parameter = wrapped_parameter(estimator)
    return _steps_before_model(getattr(estimator, parameter)) if parameter else []


def _without_selectors(steps: list[Any]) -> list[Any]:
    """Drop the selectors, but for those before a step that might then make far too many columns."""
    if not steps:
        return []
    *earlier, last = steps
    if isinstance(last, SelectorMixin):
        return _without_selectors(earlier)
    says_so = getattr(last, "feature_names_out", None) == "one-to-one"
    if isinstance(last, OneToOneFeatureMixin | SimpleImputer) or says_so:
        return [*_without_selectors(earlier), last]
    if isinstance(last, ColumnTransformer):
        last.transformers = [(name, _branch(part), at) for name, part, at in last.transformers]
        last.remainder = _branch(last.remainder)
    elif isinstance(last, FeatureUnion):
        last.transformer_list = [(name, _branch(part)) for name, part in last.transformer_list]
    return steps


def _branch(transformer: Any) -> Any:
    if isinstance(transformer, str):
        return transformer
    steps = _without_selectors(in_a_row([transformer]))
    return Pipeline([(str(i), step) for i, step in enumerate(steps)]) if steps else "passthrough"


def described_columns(table: Table) -> list[Offered]:
    if sparse.issparse(table):
        sizes = np.asarray(abs(sparse.csr_array(table)).max(axis=0).toarray(), np.float64).ravel()
    else:
        try:
            values = np.asarray(table, np.float64).reshape(table.shape[0], -1)
        except (TypeError, ValueError):
            values = np.ones((1, table.shape[1]))
        sizes = np.fmax(np.fmax.reduce(values), -np.fmin.reduce(values))
    return list(map(Offered, sizes.tolist(), marks_few_rows(table).tolist()))


def common_columns(offered: Sequence[Mapping[str, Offered]]) -> list[str]:
    """The names that are rare for no candidate, and are no product of a rare column and others."""
    columns = [pair for own in offered for pair in own.items()]
    rare = {_words(name.rpartition("__")[2]) for name, column in columns if column.is_rare}

    def is_common(name: str) -> bool:
        words = _words(name)
        return not any(words[a:b] in rare for a, b in combinations(range(len(words) + 1), 2))

    return list(filter(is_common, dict.fromkeys(name for name, c in columns if not c.is_rare)))


def _words(name: str) -> tuple[str, ...]:
    """A name's parts: scikit-learn joins a branch with __, factors with a space, a power with ^."""
    return tuple(re.split(r"__|[ ^]", name))
