"""The columns that a model might select: those that reach it if its selectors keep everything."""

import re
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.base import OneToOneFeatureMixin
from sklearn.compose import ColumnTransformer
from sklearn.feature_selection import SelectorMixin
from sklearn.impute import SimpleImputer
from sklearn.model_selection import ParameterGrid, ParameterSampler
from sklearn.pipeline import FeatureUnion, Pipeline

from dask_stability.attributes.names import in_a_row
from dask_stability.attributes.wrappers import wrapped_parameter
from dask_stability.study.grid import with_params
from dask_stability.study.parts import fresh, is_search
from dask_stability.study.plan import Array
from dask_stability.study.rare import marks_few_rows
from dask_stability.study.tables import Table


class Offered(NamedTuple):
    """What is known of a column that is made of all rows."""

    size: float  # of its largest value
    is_rare: bool  # whether it sets only a few rows apart, as a rare category's indicator does


def open_steps(estimator: Any) -> list[Any]:
    """Unfitted copies of the steps before the final model, without the selectors among the last."""
    return _without_selectors(in_a_row(_steps_before_model(fresh(estimator))))


def _steps_before_model(estimator: Any) -> list[Any]:
    if isinstance(estimator, Pipeline):
        *head, last = (step for _, step in estimator.steps)
        return [*head, *_steps_before_model(last)]
    if is_search(estimator):  # whose own estimator may be a mere template
        return _steps_before_model(_first_candidate(estimator))
    parameter = wrapped_parameter(estimator)
    return _steps_before_model(getattr(estimator, parameter)) if parameter else []


def _first_candidate(search: Any) -> Any:
    if hasattr(search, "param_grid"):
        cells = ParameterGrid(search.param_grid)
    else:
        cells = ParameterSampler(search.param_distributions, n_iter=1, random_state=0)
    return with_params(search.estimator, next(iter(cells)))


def _without_selectors(steps: list[Any]) -> list[Any]:
    """A selector stays if a later step makes new columns, which might then be far too many."""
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
    return list(map(Offered, _column_sizes(table).tolist(), marks_few_rows(table).tolist()))


def common_columns(offered: Sequence[Mapping[str, Offered]]) -> list[str]:
    """The names that are rare for no candidate, and are no product of a rare column and others."""
    columns = [pair for own in offered for pair in own.items()]
    rare = {_words(name.rpartition("__")[2]) for name, column in columns if column.is_rare}

    def is_common(name: str) -> bool:
        words = _words(name)
        return not any(words[a:b] in rare for a, b in combinations(range(len(words) + 1), 2))

    return list(filter(is_common, dict.fromkeys(name for name, c in columns if not c.is_rare)))


def _words(name: str) -> tuple[str, ...]:
    """scikit-learn joins a branch's name with __, factors with a space, and a power with ^."""
    return tuple(re.split(r"__|[ ^]", name))


def _column_sizes(table: Table) -> Array:
    """The largest size of each column's values; 1 for all, unless they are numbers."""
    if sparse.issparse(table):
        return np.asarray(abs(sparse.csr_array(table)).max(axis=0).toarray(), np.float64).ravel()
    try:
        values = np.asarray(table, np.float64).reshape(table.shape[0], -1)
    except (TypeError, ValueError):
        return np.ones(table.shape[1])
    return np.asarray(np.fmax(np.fmax.reduce(values), -np.fmin.reduce(values)))
