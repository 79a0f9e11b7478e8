"""A pipeline: its steps prepare a table for each draw, and the last step's kernel fits that."""

from collections.abc import Hashable, Sequence
from itertools import groupby
from typing import Any

from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

from dask_stability.kernels.base import Fitted, Kernel, require_defaults, unless_refused
from dask_stability.kernels.features import Features
from dask_stability.kernels.preparation import Head
from dask_stability.study.resampling.base import Draw
from dask_stability.study.sample import Sample


def in_pipeline(kind: type[Kernel], pipeline: Pipeline, sample: Sample) -> Kernel:
    """The kernel of a pipeline whose last step is served by ``kind``."""
    require_defaults(pipeline, "steps", "memory")
    takes_two = kind.takes_scaler and sample.weights is None and _ends_in_scaler(pipeline)
    if takes_two and len(pipeline) == 2:
        return kind(pipeline, sample)
    tail = kind(pipeline[-2:] if takes_two else pipeline[-1], sample)
    return PipelineKernel(pipeline, sample, tail=tail, n_head=len(pipeline) - 1 - takes_two)


def _ends_in_scaler(pipeline: Pipeline) -> bool:
    if len(pipeline) < 2 or type(scaler := pipeline[-2]) is not StandardScaler:
        return False
    require_defaults(scaler, "copy", "with_mean", "with_std")
    return bool(scaler.with_mean and scaler.with_std)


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
        for _, group in groupby(pairs, key=lambda pair: _identity(pair[0])):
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


def _identity(table: Features | None) -> Hashable:
    """A key that draws share if they have the same table, so that the tail fits them together.

    Draws of one sparse table may hold different numbers of entries, and a tail may depend on that.
    """
    return None if table is None else (table.shared, table.n_entries)
