"""The tables that a pipeline's earlier steps make for its ensemble, without leaking outcomes."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from dask_stability.api.search.candidates import Pieces, fit_steps
from dask_stability.engine import settings
from dask_stability.engine.isolation import isolated
from dask_stability.errors import InputError
from dask_stability.fitting.libraries import Quirks
from dask_stability.study.disclosure import Redactor, redacted
from dask_stability.study.fingerprint import describe_data, scalar
from dask_stability.study.parts import fresh
from dask_stability.study.plan import Array
from dask_stability.study.sample import Memo, Sample
from dask_stability.study.tables import (
    Table,
    as_pandas,
    as_table,
    copy_of,
    for_model,
    is_polars,
    take,
)


class Preparer:
    """Fits candidates' steps, and makes their samples. Steps with equal settings share one fit.

    ``given_y`` has any name and index, which the steps may read.
    """

    def __init__(self, sample: Sample, given_y: Table) -> None:
        self.sample, self.given_y, self._made = sample, given_y, Memo()
        self.warnings = Counter[str]()

    def on_all_rows(self, pieces: Pieces, cell: Mapping[str, Any]) -> Sample | None:
        """The sample that the steps make of all rows; None if it depends on the outcome."""
        if not pieces.steps:
            return self.sample
        return self._made(("all", _key(pieces, cell)), lambda: self._without_outcome(pieces.steps))

    def on_splits(
        self, pieces: Pieces, cell: Mapping[str, Any], training_rows: list[Array], held_out: Array
    ) -> list[Sample]:
        """For each split, the sample that the steps make when fitted to its training rows."""
        if not pieces.steps:
            return [self.sample] * len(training_rows)
        splits = zip(training_rows, held_out, strict=True)
        return self._made(
            ("splits", _key(pieces, cell)), lambda: [self._split(pieces.steps, *s) for s in splits]
        )

    def _without_outcome(self, steps: list[Any]) -> Sample | None:
        everyone, threads = np.arange(self.sample.n_rows), settings.threads_per_refit()
        with self._fitting(steps):
            _, informed = self._fitted(steps, everyone, take(self.given_y, everyone))
        with isolated(threads), suppress(Exception):  # most steps that use y fail without it
            fitted, table = self._fitted(steps, everyone, None)
            if describe_data(as_pandas(table)) == describe_data(as_pandas(informed)):
                informed = None
        if informed is not None:
            return None
        with self._fitting(steps):
            return self._sample(fitted, table)

    def _split(self, steps: list[Any], train: Array, is_held_out: Array) -> Sample:
        """Fit the steps to the training rows alone, and transform every row, in its own place."""
        if len(np.unique(train)) < len(train):
            raise InputError("With a pipeline, a split of cv may not repeat a training row.")
        X, held_out = self.sample.X, np.flatnonzero(is_held_out)
        unused = np.setdiff1d(np.flatnonzero(~is_held_out), train)
        with self._fitting(steps):
            fitted, table = self._fitted(steps, train, take(self.given_y, train))
            others = [_applied(fitted, take(X, rows)) for rows in (held_out, unused) if len(rows)]
            order = np.concatenate([train, held_out, unused]).argsort()
            return self._sample(fitted, take(_joined([table, *others]), order))

    def _fitted(self, steps: list[Any], rows: Array, y: Table | None) -> tuple[list[Any], Table]:
        """Copies of the steps, fitted to these rows, and the table that they make of them."""
        copies = list(map(fresh, steps))
        Quirks.of(copies).limit_threads(copies, settings.threads_per_refit())
        return copies, _checked(fit_steps(copies, take(self.sample.X, rows), y), len(rows))

    def _sample(self, fitted: list[Any], table: Table) -> Sample:
        tests = [_applied(fitted, copy_of(test)) for test in self.sample.points[1:]]
        return replace(self.sample, X=table, points=(table, *tests), shared=Memo())

    @contextmanager
    def _fitting(self, steps: list[Any]) -> Iterator[None]:
        """Note warnings, and use a refit's threads, so that no sum depends on the cores."""
        with isolated(settings.threads_per_refit()) as caught:
            yield
        self.warnings.update(redacted(caught, Redactor(*steps)))


def _key(pieces: Pieces, cell: Mapping[str, Any]) -> tuple[Any, ...]:
    """The cell's settings for steps. Objects count by identity, as two functions may look alike."""
    of_steps = (name for name in cell if not f"{name}__".startswith(pieces.prefix))
    return pieces.prefix, *((name, scalar(cell[name]) or id(cell[name])) for name in of_steps)


def _applied(fitted: list[Any], X: Table) -> Table:
    n_rows = X.shape[0]
    for step in fitted:
        X = step.transform(X)
    return _checked(X, n_rows)


def _checked(made: Any, n_rows: int) -> Table:
    table = as_table("The table that the pipeline's steps make", made)
    if table.ndim != 2 or table.shape[0] != n_rows:
        raise InputError(
            f"The pipeline's steps turn {n_rows} rows into a table of shape {table.shape}. They "
            "must keep every row, and give a column per feature."
        )
    return for_model(made, table)


def _joined(parts: list[Table]) -> Table:
    if sparse.issparse(parts[0]):
        return sparse.vstack(parts, format="csr")
    if not (isinstance(parts[0], pd.DataFrame) or is_polars(parts[0])):
        return np.concatenate(parts)
    if not all(pd.Index(part.columns).equals(pd.Index(parts[0].columns)) for part in parts):
        raise InputError("The pipeline's steps give held-out rows other columns than the rest.")
    if is_polars(parts[0]):
        import polars

        return polars.concat(parts, how="vertical_relaxed")
    return pd.concat(parts)
