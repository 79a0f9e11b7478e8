"""Read the files of ``--test``, whose columns take the kinds that the training table gave them."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from dask_stability.cli import columns, files, table
from dask_stability.cli.advice import Doubt
from dask_stability.cli.table import Cases, TableFile
from dask_stability.errors import InputError, printable
from dask_stability.study.study import INTERNAL, SITES, TEST


def paths_by_name(paths: Sequence[str]) -> dict[str, str]:
    """A set is named by its file's stem; if that is taken, by as much of the path as it needs."""
    whole = [Path(os.path.abspath(path)) for path in paths]
    taken = {INTERNAL, SITES} | ({TEST} if len(paths) > 1 else set())
    named = {}
    for given, path in zip(paths, whole, strict=True):
        if whole.count(path) > 1:
            raise InputError(f"--test names {given} twice. Leave one out.")
        alike = [other for other in whole if other.stem == path.stem]
        folder = os.path.commonpath([other.parent for other in alike])
        is_free = len(alike) == 1 and path.stem not in taken
        named[path.stem if is_free else path.relative_to(folder).as_posix()] = given
    if len(named) < len(paths):
        raise InputError("Two files of --test would give their sets one name. Rename one.")
    return named


@contextmanager
def naming(path: str) -> Iterator[None]:
    """Say which file an error is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"--test {path}: {printable(error)}") from None


def read_test(file: TableFile, path: str, training: Cases, *, has_classes: bool) -> Cases:
    """The cases of another file, which is read with the options of ``file``."""
    # A header that has the training table's names needs no judging.
    options: dict[str, Any] = vars(file) | {"table": path, "header": file.header is not False}
    options |= {"categorical": (), "sites": None}
    return _ExternalFile(**options, training=training).cases(has_classes=has_classes)


@dataclass(frozen=True, kw_only=True)
class _ExternalFile(TableFile):
    """No options are suggested for it, as they would also change how the training table is read."""

    training: Cases

    @property
    def _needed(self) -> dict[str, pd.Series]:
        """By name, the training table's columns that this file must have."""
        X, y, time = self.training.X, self.training.y, self.training.time
        own = [y, *([] if time is None else [time]), *(X[name] for name in X)]
        return {column.name: column for column in own}

    def cases(self, *, has_classes: bool) -> Cases:
        training, cells = self.training, self._named_as_in_training(self._cells()[0])
        id_name, groups = (name if name in cells else None for name in _id_and_groups(training))
        doubts: list[Doubt] = []
        frame = replace(self, id=id_name, groups=groups)._cases(cells, doubts)
        found = {}
        for name, known in self._needed.items():
            with table.noting(doubts):
                found[name] = self._of_its_kind(frame[name], known)
        if doubts:
            raise InputError(" ".join(map(str, doubts)))
        y = table.whole(found[training.y.name])
        table.refuse_missing(y)
        if has_classes:
            _refuse_other_classes(y, training.y)
        if (time := None if training.time is None else found[training.time.name]) is not None:
            table.check_times(time)
        if groups is not None:
            table.refuse_missing(frame[groups])
        cases = Cases(
            X=pd.DataFrame({name: found[name] for name in training.X}),
            y=y,
            time=time,
            groups=None if groups is None else table.of_one_type(frame[groups]),
            by=self._subgroups_in(frame),
            cells=frame,
        )
        if id_name is None:
            return cases
        table.refuse_repeats(frame[id_name])
        return cases.labelled(frame[id_name])

    def _named_as_in_training(self, cells: pd.DataFrame) -> pd.DataFrame:
        header = list(self.training.cells)
        if self.header is False and not self.stores_names and cells.shape[1] != len(header):
            raise InputError(
                f"It has {cells.shape[1]} columns, and the training table {len(header)}. With "
                "--no-header they are matched by position, so the files must have the same."
            )
        own_names = {table.match(cells, name): name for name in header}
        cells = cells.rename(columns={k: name for k, name in own_names.items() if k not in header})
        if lacking := [name for name in self._needed if name not in cells]:
            raise InputError(
                f"It lacks {len(lacking)} of the columns in use: {table.first_names(lacking)}. Its "
                f"header holds {table.first_names(list(cells))}. Every file is read with the same "
                "--sep, --skip-rows and --sheet."
            )
        return cells

    def values(self, column: pd.Series, *, has_marks: bool) -> pd.Series:
        known, by = self._needed.get(column.name), self.training.by
        if known is None and by is not None:
            known = by.get(column.name)
        if known is None:
            return super().values(column, has_marks=has_marks)
        if is_numeric_dtype(known):
            return self.as_measurements(column, has_marks=has_marks)
        return self.as_categories(column, known.dropna().unique().tolist(), has_marks=has_marks)

    def _refuse_totals(self, frame: pd.DataFrame, numbers: pd.DataFrame) -> None:
        """A category such as "Average" may occur only once here."""
        texts = self.training.cells.select_dtypes(exclude="number")
        is_known = frame.isin({name: texts[name].unique() for name in texts})
        files.refuse_totals(frame.mask(is_known), numbers)

    def _of_its_kind(self, column: pd.Series, known: pd.Series) -> pd.Series:
        if not is_numeric_dtype(known):
            return columns.typed(column, self, is_categorical=True)
        numbers, present = self.numbers(column), column.dropna().astype("str").astype(object)
        is_number = numbers[present.index].notna()
        if len(texts := present[~is_number]):
            try:
                self.refuse_other_marks(present, is_number)
            except Doubt as doubt:
                raise InputError(f"{doubt} Write numbers as the training table does.") from None
            raise InputError(
                f"Column {column.name!r} holds numbers in the training table, but here "
                f"{texts.iloc[0]!r} in data row {texts.index[0]}. Correct it, or pass --na-values "
                "if it means missing."
            )
        return columns.typed(numbers, self, is_categorical=False)

    def _subgroups_in(self, frame: pd.DataFrame) -> pd.DataFrame | None:
        """In the training table's order, followed by any that it lacks."""
        by = self.training.by
        if by is None or not all(name in frame for name in by):
            return None
        found = {}
        for name, known in by.items():
            order = known.cat.categories.tolist()
            labels = self.as_categories(frame[name], order, has_marks=False)
            labels = labels.fillna(columns.MISSING_CATEGORY)
            kind = pd.CategoricalDtype(list(dict.fromkeys([*order, *sorted(set(labels))])))
            found[name] = labels.astype(kind).cat.remove_unused_categories()
        return pd.DataFrame(found)


def _id_and_groups(cases: Cases) -> list[str | None]:
    return [cases.id_name, None if cases.groups is None else cases.groups.name]


def _refuse_other_classes(y: pd.Series, known: pd.Series) -> None:
    if len(others := y[~y.isin(known)]):
        raise InputError(
            f"Column {y.name!r} holds {others.tolist()[0]!r} in data row {others.index[0]}, which "
            f"is none of the training table's values: {np.unique(known).tolist()[:20]}. Recode or "
            "remove such rows."
        )


def describe_test(name: str, test: Cases, training: Cases, *, task: str) -> str:
    """Say what a test set holds, and what in it the model has never met."""
    X, unseen = test.X, []
    for column, cells in X.select_dtypes(exclude="number").items():
        if len(new := cells[~cells.isin(training.X[column])].dropna()):
            unseen.append(f"{column} ({len(new):,} rows, such as {new.iloc[0]!r})")
    optional = [*_id_and_groups(training), *([] if training.by is None else training.by)]
    roles = {
        "Target": [table.described_target(test.y, task)],
        "Missing": [f"{column} ({n:,})" for column, n in X.isna().sum().items() if n],
        "New categories": unseen,
        **table.described_design(test),
        "Not in this file": [each for each in optional if each and each not in test.cells],
    }
    return table.as_lines(f"Testing on {len(X):,} rows, as {name!r}.", roles)
