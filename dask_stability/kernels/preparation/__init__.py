"""A pipeline's preprocessing, refitted on each draw from its counts.

Text is coded, and each column sorted, once. A median, a knot or the set of categories then follows
from how often the draw holds each level. A step is a class, and a line in ``compose._STEPS``.
"""

import copy
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.pipeline import Pipeline

from dask_stability.attributes import Names
from dask_stability.attributes.names import changes_columns, names_after
from dask_stability.errors import Unsupported
from dask_stability.kernels.base import require_no_routing
from dask_stability.kernels.features import Features
from dask_stability.kernels.preparation.compose import in_turn, steps_for
from dask_stability.study.parts import fresh
from dask_stability.study.plan import Array
from dask_stability.study.resampling.base import Draw
from dask_stability.study.sample import Sample

#: Of a column's largest value. A mean summed in another order differs by about a millionth of this.
_ROUNDING = 1e-9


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
            names = self._own_names(features, draw)
            if len(names) != len(table.names):
                raise Unsupported("the pipeline names other columns than its kernel makes")
            self._name_of.update(zip(table.names, names, strict=True))
        table = copy.copy(table)
        table.names = tuple(map(self._name_of.__getitem__, table.names))
        return table

    def _own_names(self, features: Features, draw: Draw) -> Names:
        [table] = features.as_given(draw.rows)
        steps = [fresh(step) for step in self.transformers if changes_columns(step)]
        try:
            for step in steps:
                table = step.fit_transform(table)
            return names_after(steps, features.names)
        except Exception:  # the refit's own task will report it
            raise Unsupported("the pipeline does not name its columns") from None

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
            theirs = [self._transformed(fitted, table) for table in features.as_given(rows)]
            [own] = Features.as_given(ours, rows)  # as numbers, even if it is the user's table
            if is_handed_on and (type(theirs[0]) is not type(own) or theirs[0].dtype != own.dtype):
                raise Unsupported("the pipeline's last step is given a DataFrame, or objects")
            whole = _checked(own, theirs)
            if matrix is not None:
                matrix[rows] = whole.toarray() if ours.is_sparse else whole
        if matrix is None:
            return ours
        return ours.changed_to(matrix, dtype=ours.dtype, n_entries=ours.n_entries)

    def _transformed(self, fitted: Pipeline, table: Any) -> Any:
        for _, step in fitted.steps[: self.length]:
            table = step.transform(table) if hasattr(step, "transform") else table
        return table


def _checked(ours: Any, theirs: list[Any]) -> Any:
    """Return the estimator's tables as one, if it equals ours."""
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
    """A centred constant is all rounding, so no column is taken to be smaller than 1e-3."""
    sizes = np.fmax.reduce(np.abs(theirs), initial=1e-3)
    is_close = np.abs(ours - theirs) <= _ROUNDING * sizes
    return bool(np.all(is_close | (np.isnan(ours) & np.isnan(theirs))))
