"""What ``by=`` means, for every reducer: read the subgroups, and reduce each as an audit."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from dask_stability.errors import InputError
from dask_stability.reducers import views
from dask_stability.reducers.bands import read_again, require
from dask_stability.study import tables
from dask_stability.study.outcomes import LEAST_EVENTS
from dask_stability.study.plan import Array

#: Numbers with more values than this are a measurement, unless they look like codes of centres.
_MOST_LEVELS = 20
_MOST_GROUP_SUMS = 25_000_000  # that one task holds
#: A calibration curve has four coefficients; with less than this, it only traces single rows.
LEAST_SCORED_ROWS = 20


@dataclass(frozen=True)
class Subgroups:
    """Which subgroup each point of an audit is in."""

    codes: Array  # for each point, a position in ``labels``
    labels: Array
    name: str  # of the column, where there is one and it has a name

    @classmethod
    def of(cls, audit: xr.Dataset, by: Any, *, n_sums: int = 1) -> Self:
        """One column's values are the labels; several give labels such as "sex=F, stage=2".

        With no ``by``, all points are in one. ``n_sums`` is how many numbers the reducer keeps
        for each subgroup and refit.
        """
        refits = views.predictions_of(audit)[0]
        if by is None:
            return cls(np.zeros(refits.sizes["point"], np.int64), np.array(["all"]), "")
        points = refits.get_index("point")
        columns = [_lined_up(audit, column, points) for column in _columns(audit, by, len(points))]
        if len(columns) == 1:
            (codes, labels), name = _levels(columns[0]), _name(columns[0])
        else:
            (codes, labels), name = _combinations(columns), ""
        if len(labels) * refits.sizes["refit"] * n_sums > _MOST_GROUP_SUMS:
            raise InputError(
                f"by has {len(labels):,} groups, too many for this many refits. Merge some."
            )
        return cls(codes, labels, name)

    def label(self, result: xr.Dataset) -> xr.Dataset:
        """Name the ``group`` dimension of a result, and add ``n_points``."""
        result = result.assign_coords(group=("group", self.labels, {"by": self.name}))
        if "point" in result.dims:
            result = result.assign_coords(point_group=("point", self.labels[self.codes]))
        return result.assign(n_points=("group", np.bincount(self.codes)))

    def means(self, values: Array) -> Array:
        """Each subgroup's mean along the first axis, leaving out NaN."""
        means = pd.DataFrame(values.reshape(len(values), -1)).groupby(self.codes).mean()
        return np.asarray(means).reshape(-1, *values.shape[1:])

    def each(self, audit: xr.Dataset, function: Callable[[xr.Dataset], Any]) -> list[Any]:
        """Call a function of outcomes on each subgroup's audit, as `by_subgroup` describes."""
        views.outcome_of(audit)  # refuses an audit without outcomes, and blames no subgroup
        results = []
        for code, label in enumerate(self.labels):
            part = _read_apart(audit).isel(point=self.codes == code, missing_dims="ignore")
            which = f"{self.name}={label}" if self.name else str(label)
            try:
                results.append(function(_with_own_censoring(part).assign_attrs(subgroup=which)))
            except InputError as error:
                raise InputError(f"In the subgroup '{which}': {error}") from None
        return results

    def weights_for_curves(self, audit: xr.Dataset, event: Any) -> xr.DataArray:
        """Each point's weight within its subgroup, for a reducer that takes all in one pass."""

        def checked(part: xr.Dataset) -> Array:
            check_enough_for_a_curve(part, event)
            is_weighted = "sample_weight" in part.variables
            return views.weights_of(part).values if is_weighted else np.ones(part.sizes["point"])

        without_refits = audit.drop_vars(set(audit.data_vars) - {"outcome", "sample_weight"})
        in_turn = np.concatenate(self.each(without_refits, checked))
        weights = np.empty_like(in_turn, np.float64)
        weights[np.argsort(self.codes, kind="stable")] = in_turn
        return xr.DataArray(weights, dims=("point", "horizon")[: weights.ndim])


def by_subgroup(
    audit: xr.Dataset,
    by: Any,
    reducer: Callable[[xr.Dataset], xr.Dataset],
    *,
    shared: Collection[str] = (),
) -> xr.Dataset:
    """Apply a reducer of outcomes to each subgroup's points, or to all if ``by`` is None.

    The result gains ``group``, but for the variables named in ``shared``, which must be the same
    for all. A censored subgroup gets its own censoring weights. An ``InputError`` that the reducer
    raises is told which subgroup it is about; for a lazy one, ``attrs["subgroup"]`` has the name.
    """
    if by is None:
        return reducer(audit)
    groups = Subgroups.of(audit, by)
    results = groups.each(audit, reducer)
    joined = xr.concat(
        results,
        "group",
        data_vars=[name for name in results[0].data_vars if name not in shared],
        # A coordinate that is yet to be computed, such as a chosen method, may differ.
        coords=[name for name, coord in results[0].coords.items() if coord.chunks is not None],
        compat="override",
        join="exact",
    )
    return groups.label(joined)


def check_enough_for_a_curve(part: xr.Dataset, event: Any, what: str = "a curve") -> None:
    """Refuse a subgroup with too few known outcomes; ``event`` is None unless they are classes."""
    for at in range(part.sizes.get("horizon", 0)):
        check_enough_for_a_curve(part.isel(horizon=at), event, what)
    if "horizon" in part.dims:
        return
    outcome = views.outcome_of(part).values
    is_known = ~pd.isna(outcome).reshape(len(outcome), -1).all(axis=1)
    if "sample_weight" in part.variables:
        is_known &= views.weights_of(part).values > 0
    n_events = None if event is None else int(np.sum(outcome[is_known] == event))
    if lacking := shortfall(int(is_known.sum()), n_events):
        raise InputError(
            f"it is too small for {what}, with {lacking}. Merge it with another subgroup, or "
            "select the other points."
        )


def has_enough_events(n_known: int, n_events: int) -> bool:
    """Whether so many known outcomes hold enough events, and enough non-events."""
    return min(n_events, n_known - n_events) >= LEAST_EVENTS


def shortfall(n_known: int, n_events: int | None) -> str:
    """What so many known outcomes lack for a score or a curve; empty if they are enough."""
    found, least = f"{n_known} row(s) with a known outcome", f"{LEAST_SCORED_ROWS} rows"
    is_enough = n_known >= LEAST_SCORED_ROWS
    if n_events is not None:
        is_enough &= has_enough_events(n_known, n_events)
        found += f" and {n_events} event(s)"
        least += f", {LEAST_EVENTS} with the event and {LEAST_EVENTS} without"
    return "" if is_enough else f"{found}. That needs at least {least}"


def _read_apart(audit: xr.Dataset) -> xr.Dataset:
    """If subgroups shared chunks, Dask would hold them all until the last subgroup had its turn."""
    for name in "bootstrap", "counts":
        tensor = audit.variables.get(name)
        if tensor is not None and len(tensor.chunksizes.get("point", ())) > 1:
            audit = audit.assign({name: tensor.copy(data=read_again(tensor.data))})
    return audit


def _with_own_censoring(part: xr.Dataset) -> xr.Dataset:
    """Censoring often differs by subgroup, whose event rate must be its own Kaplan-Meier risk."""
    if not views.study_of(part).outcome.is_censored:
        return part
    return views.with_weights(part, views.follow_up_of(part)[1])


def _columns(audit: xr.Dataset, by: Any, n_points: int) -> list[Any]:
    """The columns of ``by``. A list may hold columns, their names, or one label per point."""
    if isinstance(by, pd.DataFrame):
        columns = [column for _, column in by.items()]
    elif isinstance(by, Mapping):
        points = views.predictions_of(audit)[0].get_index("point")
        columns = [_lined_up(audit, column, points).rename(name) for name, column in by.items()]
    elif isinstance(by, list | tuple):
        are_text = all(isinstance(item, str) for item in by)
        are_names = are_text and (
            all(item in audit.variables for item in by) or len(by) < min(n_points, _MOST_LEVELS)
        )
        has_column = any(hasattr(item, "__len__") and not np.isscalar(item) for item in by)
        columns = list(by) if are_names or has_column else [by]
    else:
        columns = [by]
    if not columns:
        raise InputError("by is empty. Pass one label per point, or leave it out.")
    return columns


def _lined_up(audit: xr.Dataset, column: Any, points: pd.Index) -> pd.Series:
    """Return one label per point. Labelled rows must be the audit's, in its order."""
    if isinstance(column, str):
        missing = f"by={column!r} is not a coordinate of the audit. Pass one label per point."
        column = views.along_points(require(audit, column, missing))
    if isinstance(column, xr.DataArray):
        is_labelled = "point" in column.indexes and column.ndim == 1
        column = column.to_series() if is_labelled else _named(column.values, column.name, points)
    if isinstance(column, pd.Categorical | pd.Index):  # as an array, it would lose its order
        column = _named(column, getattr(column, "name", None), points)
    labels = tables.as_aligned("by", column, "the audit", pd.Series(0, points))
    if labels.ndim != 1:
        raise InputError(
            f"by must hold one label per point; got shape {labels.shape}. Pass several columns "
            "as a DataFrame."
        )
    if not tables.is_pandas(labels):
        return pd.Series(labels, points)
    # Points that are only numbered have no labels to compare. A store holds odd labels as text.
    is_numbered = points.equals(pd.RangeIndex(len(points)))
    are_same = is_numbered or labels.index.equals(points)
    if not are_same and list(map(str, labels.index)) != list(map(str, points)):
        raise InputError(
            "by has other index labels than the audit's points, so their rows may not line up. "
            "Pass by.loc[audit.get_index('point')], or by.to_numpy() if the positions are right."
        )
    return labels


def _named(values: Any, name: Any, points: pd.Index) -> Any:
    """Values in the order of the points; any of another shape are left to be refused."""
    return pd.Series(values, points, name=name) if values.shape == points.shape else values


def _name(column: pd.Series) -> str:
    return "" if column.name is None else str(column.name)


def _levels(column: pd.Series) -> tuple[Array, Array]:
    """Number a column's values in their order, which for a Categorical is its own."""
    which = f"by ({_name(column)!r})" if _name(column) else "by"
    if (is_missing := column.isna().to_numpy()).any():
        raise InputError(
            f"{which} has {is_missing.sum()} missing label(s), the first at position "
            f"{is_missing.argmax()}. Name them first, as in .fillna('unknown')."
        )
    if looks_continuous(column):
        raise InputError(
            f"{which} looks continuous: it holds {column.nunique():,} different numbers. Cut it "
            "into ranges, as with pandas.qcut(column, 4); or, if the numbers name subgroups, "
            "pass them as text or as a Categorical."
        )
    codes, levels = pd.factorize(column, sort=True)
    return codes, np.asarray(levels)


def looks_continuous(column: pd.Series) -> bool:
    """Whether these are many numbers, with fractions, or with a value to each row or two."""
    if column.dtype.kind not in "iuf" or len(sizes := column.value_counts()) <= _MOST_LEVELS:
        return False
    return bool(sizes.mean() < 2 or (np.asarray(sizes.index, np.float64) % 1).any())


def _combinations(columns: list[pd.Series]) -> tuple[Array, Array]:
    """Each combination that occurs is a subgroup."""
    each_codes, words = [], []
    for column in columns:
        codes, levels = _levels(column)
        prefix = f"{_name(column)}=" if _name(column) else ""
        each_codes.append(codes)
        words.append([f"{prefix}{level}" for level in levels])
    found, codes = np.unique(np.column_stack(each_codes), axis=0, return_inverse=True)
    labels = [", ".join(own[at] for own, at in zip(words, row, strict=True)) for row in found]
    if len(set(labels)) < len(labels):
        raise InputError("Two subgroups of by would get the same label. Rename their values.")
    return codes.ravel(), np.array(labels, object)
