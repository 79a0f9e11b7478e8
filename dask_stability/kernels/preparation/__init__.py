"""A pipeline: its preprocessing is refitted from each draw's counts, for its last step's kernel.

Text is coded, and each column sorted, once. A median, a knot or the set of categories then follows
from how often the draw holds each level. A step is a class, and a line in ``_STEPS``.
"""

import copy
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn import preprocessing
from sklearn.compose import ColumnTransformer, make_column_selector
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

from dask_stability.attributes.names import changes_columns, names_after
from dask_stability.errors import Unsupported
from dask_stability.kernels.base import (
    Fitted,
    Kernel,
    require_defaults,
    require_no_routing,
    unless_refused,
)
from dask_stability.kernels.features import Features, UsersFeatures
from dask_stability.kernels.preparation.encode import OneHot, Ordinal
from dask_stability.kernels.preparation.steps import (
    Imputer,
    MaxAbs,
    MinMax,
    Polynomial,
    Robust,
    Spline,
    Standard,
    Step,
)
from dask_stability.study.parts import fresh
from dask_stability.study.plan import Array
from dask_stability.study.resampling.base import Draw
from dask_stability.study.sample import Sample

#: A share of a column's largest value. A mean summed in another order differs a millionth as much.
_ROUNDING = 1e-9


def steps_for(transformers: Sequence[Any]) -> list[Step]:
    """What stands in for each transformer that does anything."""
    working = [each for each in transformers if not (each is None or each == "passthrough")]
    for transformer in working:
        if type(transformer) not in _STEPS:
            raise Unsupported(f"{type(transformer).__name__} has no kernel")
    return [_STEPS[type(transformer)](transformer) for transformer in working]


def in_turn(steps: Sequence[Step], features: Features, counts: Array) -> Features:
    for step in steps:
        features = step.fit(features, counts)
        if features.n_columns == 0:
            raise step.refusal("leaves no column")
    return features


class Chain(Step):
    """A ``Pipeline`` within the pipeline."""

    known = "steps", "memory"

    def __init__(self, transformer: Any) -> None:
        super().__init__(transformer)
        self.steps = steps_for([step for _, step in transformer.steps])

    def fit(self, features: Features, counts: Array) -> Features:
        return in_turn(self.steps, features, counts)


class SideBySide(Step):
    """``ColumnTransformer``."""

    known = "transformers", "remainder", "sparse_threshold", "n_jobs", "verbose_feature_names_out"

    def __init__(self, transformer: Any) -> None:
        super().__init__(transformer)
        self.selections = [selection for _, _, selection in transformer.transformers]
        parts = [*(part for _, part, _ in transformer.transformers), transformer.remainder]
        self.branches = [None if part == "drop" else steps_for([part]) for part in parts]
        self._latest: Features | None = None

    def fit(self, features: Features, counts: Array) -> Features:
        self.require_dense(features)
        parts = [
            in_turn(steps, table.predicting_at(features.points), counts)
            for steps, table in features.shared(self, lambda: self._inputs(features))
        ]
        columns = [column for part in parts for column in part.columns]
        if not columns:
            raise self.refusal("leaves no column")
        n_drawn = int(counts.sum())
        n_entries = sum(
            n_drawn * part.n_columns if part.n_entries is None else part.n_entries for part in parts
        )
        is_sparse = any(part.is_sparse for part in parts) and (
            n_entries / (n_drawn * len(columns)) < self.transformer.sparse_threshold
        )
        dtype = np.result_type(*{part.dtype for part in parts})
        # With nothing missing and no rare category, all draws have the same columns: keep them.
        latest = self._latest  # read once, as another thread may replace it
        if latest is None or latest.columns != columns or latest.is_sparse != is_sparse:
            entries = n_entries if is_sparse else None
            latest = self._latest = features.changed_to(columns, dtype=dtype, n_entries=entries)
        table = latest.predicting_at(features.points)
        if features.names:
            table.names = tuple((at, key) for at, part in enumerate(parts) for key in part.names)
        if is_sparse:  # a dense part counts in full towards the density, but its zeros are not kept
            table.n_entries = sum(
                int(np.sum(counts @ (part.matrix[: len(counts)] != 0)))
                if part.n_entries is None
                else part.n_entries
                for part in parts
            )
        return table

    def _inputs(self, features: Features) -> list[tuple[list[Step], Features]]:
        """Each branch that is kept, and the columns that it is given."""
        chosen = [self._positions(selection, features) for selection in self.selections]
        taken = {position for positions in chosen for position in positions}
        chosen.append([j for j in range(features.n_columns) if j not in taken])
        return [
            (steps, features.selection(positions))
            for steps, positions in zip(self.branches, chosen, strict=True)
            if steps is not None and positions
        ]

    def _positions(self, selection: Any, features: Features) -> list[int]:
        X = features.X if isinstance(features, UsersFeatures) else None
        names = X.columns if isinstance(X, pd.DataFrame) else None
        if type(selection) is make_column_selector and names is not None:
            selection = selection(X)
        if callable(selection):
            raise self.refusal("chooses its columns with a function")
        positions = pd.Series(range(features.n_columns), index=names)
        is_slice = isinstance(selection, slice)
        keys = [selection.start, selection.stop] if is_slice else list(np.ravel(selection))
        if not any(isinstance(key, str) for key in keys):
            return [int(j) for j in positions.iloc[selection if is_slice else keys]]
        if names is None:
            raise self.refusal("names columns that an earlier step made")
        return [int(j) for j in positions.loc[selection if is_slice else keys]]


_STEPS: dict[type, type[Step]] = {
    Pipeline: Chain,
    ColumnTransformer: SideBySide,
    SimpleImputer: Imputer,
    preprocessing.OneHotEncoder: OneHot,
    preprocessing.OrdinalEncoder: Ordinal,
    preprocessing.StandardScaler: Standard,
    preprocessing.MinMaxScaler: MinMax,
    preprocessing.MaxAbsScaler: MaxAbs,
    preprocessing.RobustScaler: Robust,
    preprocessing.PolynomialFeatures: Polynomial,
    preprocessing.SplineTransformer: Spline,
}


class Head:
    """The first ``length`` steps of a pipeline."""

    def __init__(self, pipeline: Pipeline, length: int, sample: Sample) -> None:
        require_no_routing(sample)
        self.transformers = [step for _, step in pipeline.steps[:length]]
        self.length, self.steps = length, steps_for(self.transformers)
        self._name_of: dict[Any, str] = {}  # by a column's key

    def fit(self, features: Features, counts: Array) -> Features:
        return in_turn(self.steps, features, counts.astype(np.float64))

    def named(self, features: Features, draw: Draw) -> Features:
        """As ``fit``, with the names that the transformers give, if the columns have any.

        The transformers themselves are fitted, and asked, only when a column is new.
        """
        table = self.fit(features, draw.counts)
        if not (features.names and self.steps):
            return table
        if not all(map(self._name_of.__contains__, table.names)):
            [given] = features.as_given(draw.rows)
            steps = [fresh(step) for step in self.transformers if changes_columns(step)]
            try:
                for step in steps:
                    given = step.fit_transform(given)
                names = names_after(steps, features.names)
            except Exception:  # the refit's own task will report it
                raise Unsupported("the pipeline does not name its columns") from None
            if len(names) != len(table.names):
                raise Unsupported("the pipeline names other columns than its kernel makes")
            self._name_of.update(zip(table.names, names, strict=True))
        table = copy.copy(table)
        table.names = tuple(map(self._name_of.__getitem__, table.names))
        return table

    def retrace(
        self, features: Features, draw: Draw, fitted: Pipeline, *, is_handed_on: bool = False
    ) -> Features:
        """The draw's table as ``fitted`` rounds it, if ours is the same at every row that counts.

        If it ``is_handed_on`` to an estimator's own ``fit``, its type must be the same too.
        """
        ours, points = self.named(features, draw), features.points
        if ours.has_categories:
            raise Unsupported("text or categories reach the pipeline's last step")
        if not self.steps and not is_handed_on:
            return ours
        covers_all = isinstance(points, slice) and points.start == 0
        matrix = None if ours.is_too_sparse else ours.matrix.copy(order="K")
        for rows in [points] if covers_all else [np.flatnonzero(draw.counts), points]:
            theirs = features.as_given(rows)
            for _, step in fitted.steps[: self.length]:
                theirs = list(map(step.transform, theirs)) if hasattr(step, "transform") else theirs
            [own] = Features.as_given(ours, rows)  # as numbers, even if it is the user's table
            if is_handed_on and (type(theirs[0]) is not type(own) or theirs[0].dtype != own.dtype):
                raise Unsupported("the pipeline's last step is given a DataFrame, or objects")
            whole = _checked(own, theirs)
            if matrix is not None:
                matrix[rows] = whole.toarray() if ours.is_sparse else whole
        if matrix is None:
            return ours
        return ours.changed_to(matrix, dtype=ours.dtype, n_entries=ours.n_entries)


def _checked(ours: Any, theirs: list[Any]) -> Any:
    """Return the estimator's tables as one, or raise `Unsupported` if that differs from ours."""
    mismatch = Unsupported("the pipeline prepares this data otherwise than its kernel does")
    if sparse.issparse(ours) != sparse.issparse(theirs[0]):
        raise mismatch
    if sparse.issparse(ours):
        whole = sparse.vstack(theirs, format="csr")
        if ours.shape != whole.shape or (ours.indptr != whole.indptr).any():
            raise mismatch
        in_order = whole.sorted_indices()
        is_same = (ours.indices == in_order.indices).all() and _is_close(ours.data, in_order.data)
    else:
        whole = np.vstack([np.asarray(table, np.float64) for table in theirs])
        is_same = ours.shape == whole.shape and _is_close(ours.astype(np.float64), whole)
    if not is_same:
        raise mismatch
    return whole


def _is_close(ours: Array, theirs: Array) -> bool:
    """Equal but for rounding. A centred constant is all rounding, so no size is below 1e-3."""
    sizes = np.fmax.reduce(np.abs(theirs), initial=1e-3)
    is_close = np.abs(ours - theirs) <= _ROUNDING * sizes
    return bool(np.all(is_close | (np.isnan(ours) & np.isnan(theirs))))


def in_pipeline(kind: type[Kernel], pipeline: Pipeline, sample: Sample) -> Kernel:
    """The kernel of a pipeline whose last step is served by ``kind``."""
    require_defaults(pipeline, "steps", "memory")
    takes_two = False  # whether the kernel takes a scaler along with the last step
    scaler: Any = pipeline[-2] if len(pipeline) > 1 else None
    if kind.takes_scaler and sample.weights is None and type(scaler) is StandardScaler:
        require_defaults(scaler, "copy", "with_mean", "with_std")
        takes_two = bool(scaler.with_mean and scaler.with_std)
    if takes_two and len(pipeline) == 2:
        return kind(pipeline, sample)
    tail = kind(pipeline[-2:] if takes_two else pipeline[-1], sample)
    return PipelineKernel(pipeline, sample, tail=tail, n_head=len(pipeline) - 1 - takes_two)


class PipelineKernel(Kernel):
    """Steps that can be refitted from counts, and then a ``tail`` that has a kernel."""

    def __init__(self, pipeline: Pipeline, sample: Sample, *, tail: Kernel, n_head: int) -> None:
        super().__init__(pipeline, sample)
        self.tail, self.n_head = tail, n_head
        self.head = Head(pipeline, self.n_head, sample)
        self.name = f"prepared+{tail.name}"
        if tail.size_parameter:
            self.size_parameter = f"{pipeline.steps[-1][0]}__{tail.size_parameter}"
        self.is_seeded = tail.is_seeded
        self.typical_gain, self.holds_gil = tail.typical_gain, tail.holds_gil
        self.holds_gil |= tail.needs_runs  # each draw may have a table of its own

    def alternatives(self) -> list[Kernel]:
        return [
            PipelineKernel(self.estimator, self.sample, tail=tail, n_head=self.n_head)
            for tail in self.tail.alternatives()
        ]

    def admit(self, features: Features) -> None:
        """Each step, and the tail, judges the table that reaches it."""

    def fit(
        self, features: Features, draws: Sequence[Draw], *, leverage: bool = False
    ) -> list[Fitted | None]:
        fits: list[Fitted | None] = []
        pairs = (
            (unless_refused(self.head.named, features, draw), self.for_tail(draw)) for draw in draws
        )
        # Draws that have the same table are fitted together. Those of one sparse table may hold
        # different numbers of entries, and a tail may depend on that.
        for _, group in groupby(pairs, lambda p: (p[0].shared, p[0].n_entries) if p[0] else None):
            tables, alike = zip(*group, strict=True)
            fits += self.tail.attempt(tables[0], alike) if tables[0] else [None] * len(alike)
        return fits

    def stages(self, features: Features, draw: Draw, sizes: Sequence[int]) -> list[Fitted]:
        prepared = self.head.named(features, draw)
        self.tail.admit(prepared)
        return self.tail.stages(prepared, self.for_tail(draw), sizes)

    def follows(self, fitted: Any) -> bool:
        return self.tail.follows(self._tail_of(fitted))

    def retrace(self, features: Features, draw: Draw, fitted: Any) -> Fitted | None:
        prepared = self.head.retrace(features, draw, fitted)
        self.tail.admit(prepared)
        return self.tail.retrace(prepared, self.for_tail(draw), self._tail_of(fitted))

    def _tail_of(self, fitted: Any) -> Any:
        return fitted[-1] if len(fitted) == self.n_head + 1 else fitted[self.n_head :]

    def for_tail(self, draw: Draw) -> Draw:
        """The draw with the last step's seeds, which lie at ``steps[-1][1]``."""
        if not self.is_seeded:
            return draw
        return draw.for_part(self.model, "steps", len(self.estimator) - 1, 1)
