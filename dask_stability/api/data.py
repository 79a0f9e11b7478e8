"""Check the user's tables, and say what a store keeps of them."""

import re
import sys
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import dask
import numpy as np
import pandas as pd
from dask.utils import key_split
from scipy import sparse
from scipy.stats import hypergeom

from dask_stability.errors import InputError
from dask_stability.store.encoding import from_index
from dask_stability.study import tables
from dask_stability.study.fingerprint import describe_data
from dask_stability.study.plan import Array, KnownArray
from dask_stability.study.resampling.units import LEAST_MEAN_SIZE
from dask_stability.study.study import TEST
from dask_stability.study.tables import Table, is_pandas

#: The names of the tasks that move a DataFrame's rows about. Only Dask's "tasks" method puts
#: them in the same order each time.
_SHUFFLE = re.compile(r"(?P<unordered>diskshuffle|p2p|barrier)|(task|simple)shuffle")


def computed_together(*inputs: Any) -> list[Any]:
    """Compute the lazy ones among inputs that have the same rows, so that those still line up."""
    polars = sys.modules.get("polars")
    if polars and any(isinstance(value, polars.LazyFrame) for value in inputs):
        raise InputError(
            "A Polars LazyFrame may give its rows in another order each time, so they need not "
            "line up with the other inputs'. Call .collect() once, and pass columns of the result."
        )
    lazy = {id(value): value for value in inputs if dask.is_dask_collection(value)}
    if not lazy:
        return list(inputs)
    with dask.config.set({"dataframe.shuffle.method": "tasks"}):
        if len({_shuffles(value) for value in inputs if value is not None}) > 1:
            raise InputError(
                "The rows of these inputs need not line up: they do not all come from one shuffle "
                "or merge of a Dask DataFrame. Pass columns of the same DataFrame, or compute it "
                "first."
            )
        found = dict(zip(lazy, dask.compute(*lazy.values()), strict=True))
    return [found.get(id(value), value) for value in inputs]


def _shuffles(value: Any) -> frozenset[Any]:
    """The shuffles in a Dask collection's graph. Inputs line up only if theirs are the same.

    A shuffle whose order is left to chance counts by its tasks' keys, and any other as "ordered".
    An array made from a DataFrame may hold the first kind, since its graph is already built.
    """
    keys = value.__dask_graph__() if dask.is_dask_collection(value) else ()
    matches = ((key, _SHUFFLE.search(key_split(key))) for key in keys)
    return frozenset(key if match["unordered"] else "ordered" for key, match in matches if match)


class ModelTables(NamedTuple):
    """The tables as the user's code gets them, which is as Polars if they came so."""

    X: Table
    y: Table
    X_eval: Table
    y_eval: Table | None


class ArgumentNames(NamedTuple):
    """What the function that the user called names its tables. Only messages use these."""

    X: str
    y: str
    X_eval: str
    y_eval: str


_AUDIT_NAMES = ArgumentNames(X="X", y="y", X_eval="X_eval", y_eval="y_eval")


class Sites(NamedTuple):
    codes: Array  # by row, a position in ``labels``
    labels: list[Any]  # numbers or text

    @classmethod
    def check(cls, sites: Any, table_name: str, table: Table) -> Self:
        codes = tables.label_codes("sites", sites, table_name, table)
        values = np.asarray(tables.as_table("sites", sites)).ravel()
        labels = values[np.unique(codes, return_index=True)[1]]
        is_number = labels.dtype.kind in "biuf"
        return cls(codes, labels.tolist() if is_number else list(map(str, labels)))

    def hold(self, units: Array) -> bool:
        """Whether each cluster lies within one site. ``units`` numbers them by row."""
        return np.array_equal(self.codes[np.unique(units, return_index=True)[1]][units], self.codes)


@dataclass(frozen=True)
class Data:
    """The tables of an audit or a search, checked to have matching rows and columns.

    Where fits predict at the training rows, ``X_eval`` is ``X`` itself, and ``y_eval`` is ``y``.
    """

    X: Table
    y: Table
    X_eval: Table
    y_eval: Table | None
    for_model: ModelTables
    index: pd.Index
    groups: Table | None  # the clusters' own labels
    clusters: Array | None
    strata: Array | None
    sites: Sites | None
    weights: Array | None
    eval_weights: Array | None
    eval_clusters: Array | None
    points_are_named: bool  # whether X_eval was passed, even if it equals the training rows
    last_level: Any  # of an ordered Categorical outcome
    names: ArgumentNames

    @classmethod
    def check(
        cls,
        X: Any,
        y: Any,
        *,
        X_eval: Any = None,
        y_eval: Any = None,
        groups: Any = None,
        weights: Any = None,
        strata: Any = None,
        sites: Any = None,
        names: ArgumentNames = _AUDIT_NAMES,
        keeps_eval_apart: bool = False,
    ) -> Self:
        """Evaluation rows that equal the training rows count as those.

        A search ``keeps_eval_apart``: they are its test rows, and its index is that of ``X``.
        """
        X, y, groups, weights, strata, sites = computed_together(
            X, y, groups, weights, strata, sites
        )
        X_eval, y_eval = computed_together(X_eval, y_eval)
        given = X, y, X_eval, y_eval
        points_are_named, last_level = X_eval is not None, _last_level(y)
        X = tables.as_table(names.X, X)
        y = tables.as_aligned(names.y, y, names.X, X)
        if X_eval is None and y_eval is not None:
            raise InputError(
                f"{names.y_eval} was given without {names.X_eval}. Pass both, or neither."
            )
        X_eval = X if X_eval is None else tables.as_table(names.X_eval, X_eval)
        tables.check_same_columns(names.X_eval, X_eval, names.X, X)
        if y_eval is not None:
            y_eval = tables.as_aligned(names.y_eval, y_eval, names.X_eval, X_eval)
            tables.check_same_columns(names.y_eval, y_eval, names.y, y)
        index = tables.index_of(X if keeps_eval_apart else X_eval)
        is_apart = points_are_named and keeps_eval_apart
        if not is_apart and _same(X, X_eval) and (y_eval is None or _same(y, y_eval)):
            X_eval, y_eval, given = X, y, given[:2] * 2
        elif X_eval is X:  # one object would mean that these are the training rows
            X_eval = X.copy()
        for_model = ModelTables(*map(tables.for_model, given, (X, y, X_eval, y_eval)))
        if X_eval is not X and for_model.X_eval is for_model.X:
            for_model = for_model._replace(X_eval=tables.copy_of(for_model.X))
        weights = tables.as_weights(weights, names.X, X)
        clusters = tables.group_codes(groups, names.X, X)
        strata = tables.stratum_codes(strata, names.X, X)
        sites = None if sites is None else Sites.check(sites, names.X, X)
        return cls(
            X=X,
            y=y,
            X_eval=X_eval,
            y_eval=y_eval,
            for_model=for_model,
            index=index,
            groups=None if groups is None else _as_labels(groups),
            clusters=clusters,
            strata=strata if sites is None else _within_sites(sites, strata, clusters),
            sites=sites,
            weights=weights,
            eval_weights=weights if X_eval is X else None,
            eval_clusters=clusters if X_eval is X else None,
            points_are_named=points_are_named,
            last_level=last_level,
            names=names,
        )

    def at_test(self, name: str, test: Any) -> "Data":
        """The same training rows, with one test set as the evaluation rows."""
        which = "test" if name == TEST else f"test[{name!r}]"
        if not (isinstance(test, tuple | list) and len(test) in (2, 3)) or test[1] is None:
            raise InputError(f"{which} must be (X, y), or for clustered rows (X, y, groups).")
        X_test, y_test, groups = computed_together(*test, None)[:3]
        names = self.names._replace(X_eval=f"the X of {which}", y_eval=f"the y of {which}")
        X, y = self.for_model[:2]
        data = self.check(X, y, X_eval=X_test, y_eval=y_test, names=names, keeps_eval_apart=True)
        return replace(
            data,
            index=tables.index_of(data.X_eval).to_flat_index(),
            eval_clusters=tables.group_codes(groups, names.X_eval, data.X_eval),
        )

    def fingerprints(self) -> dict[str, dict[str, str]]:
        """Describe an audit's tables. The keys are fixed, whatever the arguments are called."""
        given = {"X_train": self.X, "y_train": self.y, "groups": self.clusters}
        given["sample_weight"] = self.weights
        if self.strata is not None:
            given["strata"] = self.strata
        if self.X_eval is not self.X:
            given |= {"X_eval": self.X_eval, "y_eval": self.y_eval}
        described = {name: describe_data(table) for name, table in given.items()}
        labels, _ = self.points
        index = {name: describe_data(level.values)["values"] for name, level in labels.items()}
        return described | {"the index": index}

    @cached_property
    def points(self) -> tuple[dict[str, KnownArray], list[dict[str, Any]]]:
        """The index as a store keeps it: an array for each level, and a description of each."""
        return from_index(self.index)


def _within_sites(sites: Sites, strata: Array | None, clusters: Array | None) -> Array | None:
    """The strata, divided by site, unless that would split a cluster or leave too few to draw."""
    units = np.arange(len(sites.codes)) if clusters is None else clusters
    columns = [sites.codes] if strata is None else [strata, sites.codes]
    divided = np.unique(np.column_stack(columns), axis=0, return_inverse=True)[1].ravel()
    has_enough = units.max() + 1 >= LEAST_MEAN_SIZE * (divided.max() + 1)
    return divided if has_enough and sites.hold(units) else strata


def _as_labels(groups: Any) -> Table:
    """A Categorical stays one, since the order of its levels may be that of time."""
    is_categorical = isinstance(groups, pd.Categorical | pd.CategoricalIndex)
    return pd.Series(groups) if is_categorical else tables.as_table("groups", groups)


def _last_level(y: Any) -> Any:
    if isinstance(y, pd.DataFrame) and y.shape[1] == 1:
        y = y.iloc[:, 0]
    dtype = getattr(y, "dtype", None)
    if isinstance(dtype, pd.CategoricalDtype) and dtype.ordered and len(dtype.categories):
        return dtype.categories[-1]
    return None


def task_of_outcome(values: Array) -> str | None:
    """The task that outcomes imply; None for whole numbers that could be classes or counts."""
    if values.dtype.kind not in "iuf":
        return "categorical"
    if (values % 1).any():
        return "continuous"
    return "categorical" if len(np.unique(values)) <= 2 else None


def _same(first: Table, second: Table) -> bool:
    if first is second:
        return True
    return first.shape == second.shape and describe_data(first) == describe_data(second)


#: The share of the points that may be training rows. So few move a mean over points by little.
_MOST_LEAKED = 0.05
#: The p-value for refusing. It is small, as repeated rows come in sets, so their count varies
#: more than the test assumes.
_CHANCE = 1e-6


def n_points_seen(data: Data) -> int:
    """How many of some other evaluation rows are training rows; 0 if chance explains them.

    By chance, a new row equals a training row about as often as one training row equals another.
    """
    if data.X_eval is data.X:
        return 0
    n_rows, n_points = data.X.shape[0], data.X_eval.shape[0]
    keys = _row_keys(data.X, data.X_eval)
    if data.y_eval is not None:
        keys = _hashed(pd.DataFrame({"X": keys, "y": _row_keys(data.y, data.y_eval)}))
    of_rows, of_points = pd.Series(keys[:n_rows]), pd.Series(keys[n_rows:])
    n_repeated = int(of_rows.duplicated(keep=False).sum())
    n_found = int(of_points.isin(of_rows).sum())
    if n_found / n_points - n_repeated / n_rows <= _MOST_LEAKED:
        return 0
    chance = hypergeom.sf(n_found - 1, n_rows + n_points, n_repeated + n_found, n_points)
    return n_found if chance < _CHANCE else 0


def check_points_are_new(data: Data, advice: str = "") -> None:
    if n_seen := n_points_seen(data):
        X, _, X_eval, _ = data.names
        raise InputError(
            f"{n_seen:,} of the {data.X_eval.shape[0]:,} rows of {X_eval} are also in {X}, so fits "
            f"would be judged on rows that they have seen. Pass new rows. {advice}".rstrip()
        )


def _row_keys(first: Table, second: Table) -> Array:
    """A number for each row of one table and then the other, equal where the rows are.

    Floats are compared in single precision, as a copy may have been rounded on its way.
    """
    if sparse.issparse(first) or sparse.issparse(second):
        return np.concatenate([_sparse_keys(first), _sparse_keys(second)])
    both = pd.concat([_as_frame(first), _as_frame(second)], ignore_index=True).infer_objects()
    with np.errstate(over="ignore"):
        return _hashed(both.astype(dict.fromkeys(both.select_dtypes("floating"), np.float32)))


def _as_frame(table: Table) -> pd.DataFrame:
    """With numbered columns, so that an array lines up with a frame."""
    if not is_pandas(table) and table.ndim > 2:
        table = table.reshape(len(table), -1)
    frame = pd.DataFrame(table)
    return frame.set_axis(range(frame.shape[1]), axis="columns")


def _hashed(frame: pd.DataFrame) -> Array:
    try:
        return np.asarray(pd.util.hash_pandas_object(frame, index=False))
    except (TypeError, ValueError):  # cells such as lists of tokens
        return np.asarray(pd.util.hash_pandas_object(frame.map(repr), index=False))


def _sparse_keys(table: Table) -> Array:
    matrix = sparse.csr_array(table, dtype=np.float32, copy=True)
    matrix.eliminate_zeros()
    columns = np.split(matrix.indices.astype(np.int64), matrix.indptr[1:-1])
    values = np.split(matrix.data, matrix.indptr[1:-1])
    rows = zip(columns, values, strict=True)
    return np.array([hash((at.tobytes(), held.tobytes())) for at, held in rows])
