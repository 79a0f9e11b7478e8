"""Choose a table's columns, and gather every doubt about them."""

import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from dask_stability.cli import columns, rows
from dask_stability.cli.advice import Doubt, TableError
from dask_stability.cli.cells import Notation
from dask_stability.cli.files import LAYOUT_ADVICE, Source
from dask_stability.errors import InputError


@dataclass(frozen=True)
class Table:
    """The cases, indexed by data row from 1, and the names of the columns that are not used."""

    X: pd.DataFrame
    y: pd.Series
    groups: pd.Series | None
    unused: list[str]


@dataclass(frozen=True)
class TableFile(Source, Notation):
    """A file, and the options that say how to read it."""

    target: str
    features: Sequence[str]
    drop: Sequence[str]
    categorical: Sequence[str]
    groups: str | None

    def load(self, *, check_target: Callable[[pd.Series], Any]) -> Table:
        """Read the table, or name all that is in doubt, with what ``check_target`` raises.

        Suggestions are tried before they are made, since settling one doubt can reveal another.
        """
        cells = self.read().rename(columns=_tidy_name).reset_index(drop=True)
        if len(twice := cells.columns[cells.columns.duplicated()]):
            raise InputError(f"The header names {twice[0]!r} twice. Rename one.")
        file, settled = self, list[Doubt]()
        while True:
            doubts: list[Doubt] = []
            table = None
            with _noting(doubts):
                table = file._table(cells, check_target, doubts)
            doubts = [_unless_points(doubt, cells) for doubt in doubts]
            # Each remedy is tried once, so that the search ends.
            tried = [doubt.remedy for doubt in settled]
            if not (fresh := [d for d in doubts if d.remedy and d.remedy not in tried]):
                break
            # Another notation changes every column, so the others are judged under it.
            fresh = [d for d in fresh if d.remedy.keys() & {"decimal", "thousands"}][:1] or fresh
            for doubt in fresh:
                file = file._with(doubt.remedy)
            settled += fresh
        if table is None or settled or doubts:
            raise TableError(settled + [Doubt(str(doubt)) for doubt in doubts])
        return table

    def _with(self, remedy: dict[str, str]) -> Self:
        """These options as they would be with a remedy typed after them."""
        changes: dict[str, Any] = {
            name: (*old, value) if isinstance(old := getattr(self, name), tuple) else value
            for name, value in remedy.items()
        }
        return replace(self, **changes)

    def _table(
        self, cells: pd.DataFrame, check_target: Callable[[pd.Series], Any], doubts: list[Doubt]
    ) -> Table | None:
        frame = self._cases(cells, doubts)
        target = _find_one(frame, "--target", self.target)
        groups = _find_one(frame, "--groups", self.groups) if self.groups else None
        forced = _find(frame, "--categorical", self.categorical)
        names = self._feature_names(frame, target, groups)
        with _noting(doubts, keep=target):
            y = _whole(columns.typed(frame[target], self, is_categorical=target in forced))
            _refuse_gaps(y)
            check_target(y)
        if groups is not None:
            with _noting(doubts):
                _refuse_gaps(frame[groups])
        X = {}
        for name in names:
            with _noting(doubts):
                X[name] = columns.typed(frame[name], self, is_categorical=name in forced)
                if name not in forced:
                    columns.refuse_row_ids(X[name], is_named=bool(self.features))
        if doubts:
            return None
        clusters = None if groups is None else frame[groups]
        if clusters is not None and clusters.dtype == object:
            clusters = clusters.astype("str")
        unused = [name for name in frame if name not in (*names, target, groups)]
        return Table(X=pd.DataFrame(X), y=y, groups=clusters, unused=unused)

    def _cases(self, cells: pd.DataFrame, doubts: list[Doubt]) -> pd.DataFrame:
        """The rows that hold anything, once it is clear that each is a case."""
        frame = pd.DataFrame(
            {name: self.values(cells[name], has_marks=not self.is_parquet) for name in cells}
        ).dropna(how="all")
        if frame.empty:
            raise InputError(f"{self.table} has no rows below its header. {LAYOUT_ADVICE}")
        index = pd.RangeIndex(1, len(frame) + 1, name="row")
        cells, frame = cells.loc[frame.index].set_axis(index), frame.set_axis(index)
        numbers = frame.apply(self.numbers).astype(np.float64)
        if not self.stores_names:
            if self.header is False and self.sep is None and self.suffix != ".xlsx":
                rows.refuse_other_separator(frame)
            rows.refuse_second_header(frame, numbers)
            if self.header is None:
                rows.refuse_data_as_header(frame, numbers, target=_match(frame, self.target))
        with _noting(doubts):
            rows.refuse_totals(frame, numbers)
        groups = [_find_one(frame, "--groups", self.groups)] if self.groups else []
        for name in (*groups, *_find(frame, "--categorical", self.categorical)):
            frame[name] = self.codes(cells[name], frame[name])
        return frame

    def _feature_names(self, frame: pd.DataFrame, target: str, groups: str | None) -> list[str]:
        chosen = _find(frame, "--features", self.features)
        if target in chosen:
            raise InputError(f"--features includes the target, {target!r}. Leave it out.")
        others = [name for name in frame.dropna(axis=1, how="all") if name not in (target, groups)]
        dropped = _find(frame, "--drop", self.drop)
        names = [name for name in chosen or others if name not in dropped]
        if not chosen and (copy := f"{target}.1") in names:
            raise InputError(
                f"The header names {target!r} twice. Rename one, or --drop the second, {copy!r}."
            )
        if not names:
            raise InputError(
                "No column is left to predict from. Check --features, --drop and --sep."
            )
        return names


@contextmanager
def _noting(doubts: list[Doubt], *, keep: str | None = None) -> Iterator[None]:
    """Note a doubt and carry on. The column ``keep`` is never dropped or recast for the user."""
    try:
        yield
    except InputError as error:
        remedy = error.remedy if isinstance(error, Doubt) else {}
        is_unsafe = keep is not None and keep in (remedy.get("drop"), remedy.get("categorical"))
        doubts.append(Doubt(_printable(str(error)), **({} if is_unsafe else remedy)))


def _unless_points(doubt: Doubt, cells: pd.DataFrame) -> Doubt:
    """Beside decimal points a comma may be a slip, and is no guide to what 1,234 means."""
    point = r"\s*-?\d*\.(?:\d\d?|\d{4,})\s*"
    if "decimal" in doubt.remedy and any(
        cells[name].astype("str").str.fullmatch(point).any() for name in cells
    ):
        return Doubt(f"{doubt} Others have a decimal point. Pass {doubt.options} or correct it.")
    return doubt


def _refuse_gaps(column: pd.Series) -> None:
    if len(gaps := column.index[column.isna()]):
        raise InputError(
            f"Column {column.name!r} has {len(gaps)} missing value(s), the first in data row "
            f"{gaps[0]}. Fill them in or remove those rows, such as a note under the table. If a "
            "mark such as NA is a real value, pass --not-na NA."
        )


def _whole(y: pd.Series) -> pd.Series:
    """Whole numbers as integers, up to the size at which floats stop being exact."""
    is_whole = is_numeric_dtype(y) and (y % 1 == 0).all() and y.abs().max() < 2**53
    return y.astype(np.int64) if is_whole else y


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)


def _tidy_name(name: Any) -> str:
    """A name that can be typed: a header cell may hold a line break or a no-break space."""
    return _printable(unicodedata.normalize("NFC", str(name))).strip()


def _match(frame: pd.DataFrame, text: str) -> str | None:
    """The column of this name, or else the only one that has it in another letter case."""
    if (name := _tidy_name(text)) in frame:
        return name
    alike = [other for other in frame if other.casefold() == name.casefold()]
    return alike[0] if len(alike) == 1 else None


def _find_one(frame: pd.DataFrame, option: str, text: str) -> str:
    if (name := _match(frame, text)) is None:
        # Enough of the header to recognise it by.
        found = ", ".join(map(repr, frame.columns[:12])) + ", ..." * (frame.shape[1] > 12)
        raise InputError(
            f"{option}: no column {text!r}. The header holds {found[:300]}. {LAYOUT_ADVICE}"
        )
    return name


def _find(frame: pd.DataFrame, option: str, given: Sequence[str]) -> list[str]:
    """Resolve an option's values: each is a column's name, or names joined by commas."""
    return [
        _find_one(frame, option, name)
        for text in given
        for name in (text.split(",") if _match(frame, text) is None else [text])
    ]
