"""Choose a table's columns, gather every doubt about them, and say how they were read."""

import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from dask_stability.cli import columns, files
from dask_stability.cli.advice import Doubt, TableError
from dask_stability.cli.columns import MISSING_CATEGORY, Notation
from dask_stability.cli.files import LAYOUT_ADVICE, CellReader
from dask_stability.errors import InputError, printable
from dask_stability.reducers.subgroups import looks_continuous
from dask_stability.study.tables import as_class, is_pandas

_NAMES_SHOWN, _LETTERS_SHOWN = 12, 300  # enough of a header to recognise it by


@dataclass(frozen=True, kw_only=True)
class Cases:
    """The cases, indexed by id or by data row from 1."""

    X: pd.DataFrame
    y: pd.Series
    time: pd.Series | None
    groups: pd.Series | None
    by: pd.DataFrame | None
    cells: pd.DataFrame  # of every column, whether or not it is used
    strata: pd.DataFrame | None = None
    sites: pd.Series | None = None
    unused: Sequence[str] = ()
    #: The dtypes of the text in X that the file declares categorical.
    categories: dict[str, Any] = field(default_factory=dict)
    id_name: str | None = None

    def labelled(self, labels: pd.Series) -> Self:
        ids = pd.Index(labels)
        indexed = {key: part.set_axis(ids) for key, part in vars(self).items() if is_pandas(part)}
        return replace(self, **indexed, id_name=ids.name)


@dataclass(frozen=True)
class TableFile(CellReader, Notation):
    """A file, and the options that say how to read it."""

    target: str
    features: Sequence[str]
    drop: Sequence[str]
    categorical: Sequence[str]
    groups: str | None
    id: str | None
    time: str | None = None
    by: Sequence[str] = ()
    strata: Sequence[str] = ()
    sites: str | None = None

    def load(self, *, check_target: Callable[[pd.Series], Any]) -> Cases:
        """Read the table, or name all that is in doubt, with what ``check_target`` raises.

        Suggestions are tried before they are made, since settling one doubt can reveal another.
        """
        cells, index = self._cells()
        # An index is no predictor unless it is asked for.
        file = replace(self, drop=(*self.drop, *([] if self.features else map(str, index))))
        settled: list[Doubt] = []
        while True:
            doubts: list[Doubt] = []
            table = None
            with noting(doubts):
                table = file._table(cells, check_target, doubts)
            doubts = [_without_unsafe_comma(doubt, cells) for doubt in doubts]
            # Each remedy is tried once, so that the search ends.
            tried = [doubt.remedy for doubt in settled]
            fresh = [doubt for doubt in doubts if doubt.remedy and doubt.remedy not in tried]
            if not fresh:
                break
            # Another notation changes every column, so the others are judged under it.
            notations = [doubt for doubt in fresh if doubt.remedy.keys() & {"decimal", "thousands"}]
            fresh = notations[:1] or fresh
            for doubt in fresh:  # as if its remedy had been typed after the other options
                for name, value in doubt.remedy.items():
                    old = getattr(file, name)
                    new: Any = (*old, value) if isinstance(old, tuple) else value
                    file = replace(file, **{name: new})
            settled += fresh
        if table is None or settled or doubts:
            raise TableError(settled + [Doubt(text) for text in dict.fromkeys(map(str, doubts))])
        return table

    def _cells(self) -> tuple[pd.DataFrame, list[Any]]:
        """The file's cells under tidy names, and which of the columns were its index."""
        cells = self.read()
        index = [name for name in cells.index.names if name is not None and name not in cells]
        cells = cells.reset_index(index).rename(columns=_tidy_name).reset_index(drop=True)
        if len(twice := cells.columns[cells.columns.duplicated()]):
            raise InputError(f"The header names {twice[0]!r} twice. Rename one.")
        return cells, index

    def _table(
        self, cells: pd.DataFrame, check_target: Callable[[pd.Series], Any], doubts: list[Doubt]
    ) -> Cases | None:
        """The table; or None, with all that is in doubt added to ``doubts``."""
        frame = self._cases(cells, doubts)
        roles = self._roles(frame)
        target, groups, sites = roles["--target"], roles.get("--groups"), roles.get("--sites")
        forced = _find(frame, "--categorical", self.categorical)
        names = self._feature_names(frame, roles)
        with noting(doubts, keep=target):
            y = whole(columns.typed(frame[target], self, is_categorical=target in forced))
            columns.refuse_unknown_class(y, self)
            refuse_missing(y)
            check_target(y)
        time, by, X = None, {}, {}
        if "--time" in roles:
            with noting(doubts, keep=roles["--time"]):
                time = columns.typed(frame[roles["--time"]], self, is_categorical=False)
                check_times(time)
        strata = _find(frame, "--strata", self.strata)
        for name in filter(None, [groups, sites, *strata]):
            with noting(doubts):
                refuse_missing(frame[name])
        if "--id" in roles:
            with noting(doubts):
                refuse_repeats(frame[roles["--id"]])
        for name in _find(frame, "--by", self.by):
            with noting(doubts, keep=name):
                by[name] = self._subgroups(frame[name], is_categorical=name in forced)
        for name in names:
            with noting(doubts):
                X[name] = columns.typed(frame[name], self, is_categorical=name in forced)
                if name not in forced:
                    columns.refuse_row_ids(X[name], is_named=bool(self.features))
        if doubts:
            return None
        table = Cases(
            X=pd.DataFrame(X),
            y=y,
            time=time,
            groups=None if groups is None else of_one_type(frame[groups]),
            strata=pd.DataFrame({n: of_one_type(frame[n]) for n in strata}) if strata else None,
            sites=None if sites is None else whole(of_one_type(frame[sites])),
            by=pd.DataFrame(by) if by else None,
            cells=frame,
            categories=frame[names].select_dtypes("category").dtypes.to_dict(),
            unused=[name for name in frame if name not in (*names, *roles.values(), *strata, *by)],
        )
        return table.labelled(frame[roles["--id"]]) if "--id" in roles else table

    def _roles(self, frame: pd.DataFrame) -> dict[str, str]:
        """By option, the columns that have a part of their own."""
        given = {"--target": self.target, "--time": self.time}
        given |= {"--id": self.id, "--sites": self.sites, "--groups": self.groups or None}
        roles: dict[str, str] = {}
        for option, text in given.items():
            if text is None:
                continue
            name = _find_one(frame, option, text)
            for other, taken in roles.items():
                if taken == name and option != "--groups":
                    raise InputError(f"{other} and {option} both name {name!r}. Change one.")
            roles[option] = name
        return roles

    def _subgroups(self, column: pd.Series, *, is_categorical: bool) -> pd.Series:
        """Labels in their natural order. As for a predictor, missing is a category of its own."""
        values = columns.typed(column, self, is_categorical=is_categorical)
        if looks_continuous(values):
            raise InputError(
                f"--by: column {column.name!r} looks continuous, with {values.nunique():,} "
                "different numbers. Add a column of ranges, or if these are codes, name it in "
                "--categorical."
            )
        labels = whole(values.dropna()).astype("category").cat.rename_categories(str)
        if values.hasnans and MISSING_CATEGORY not in labels.cat.categories:
            labels = labels.cat.add_categories(MISSING_CATEGORY)
        return labels.reindex(values.index).fillna(MISSING_CATEGORY) if values.hasnans else labels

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
            if self.suffix != ".xlsx":
                files.refuse_shifted_fields(cells, is_guessed=self.header is False and not self.sep)
            files.refuse_second_header(frame, numbers)
            if self.header is None:
                files.refuse_data_as_header(frame, numbers, target=match(frame, self.target))
        with noting(doubts):
            self._refuse_totals(frame, numbers)
        given = {"--groups": self.groups, "--sites": self.sites}
        coded = [_find_one(frame, option, text) for option, text in given.items() if text]
        for name in (*coded, *_find(frame, "--categorical", self.categorical)):
            frame[name] = self.codes(cells[name], frame[name])
        if self.id is not None and not frame[name := _find_one(frame, "--id", self.id)].hasnans:
            frame[name] = self.labels(cells[name], frame[name])
        return frame

    def _refuse_totals(self, frame: pd.DataFrame, numbers: pd.DataFrame) -> None:
        files.refuse_totals(frame, numbers)

    def _feature_names(self, frame: pd.DataFrame, roles: dict[str, str]) -> list[str]:
        chosen, target = _find(frame, "--features", self.features), roles["--target"]
        for option, name in roles.items():
            if name in chosen and option != "--groups":
                raise InputError(f"--features includes the {option[2:]}, {name!r}. Leave it out.")
        others = [name for name in frame.dropna(axis=1, how="all") if name not in roles.values()]
        dropped = _find(frame, "--drop", self.drop)
        names = [name for name in chosen or others if name not in dropped]
        for name in [] if chosen else names:
            # pandas made these names up. A first column with none is an index that was saved.
            if name == f"{target}.1" or name.startswith("Unnamed: "):
                raise Doubt(
                    f"Column {name!r} is filled, but has no name of its own. Name it, or --drop it "
                    f"if it holds row ids. Were fields split at decimal commas? {LAYOUT_ADVICE}",
                    **({"drop": name} if name == "Unnamed: 0" else {}),
                )
        if not names:
            raise InputError(
                "No column is left to predict from. Check --features, --drop and --sep."
            )
        return names


@contextmanager
def noting(doubts: list[Doubt], *, keep: str | None = None) -> Iterator[None]:
    """Note a doubt and carry on. No suggestion may drop the column ``keep``, or change its type."""
    try:
        yield
    except InputError as error:
        remedy = error.remedy if isinstance(error, Doubt) else {}
        is_unsafe = keep is not None and keep in (remedy.get("drop"), remedy.get("categorical"))
        doubts.append(Doubt(printable(str(error)), **({} if is_unsafe else remedy)))


def _without_unsafe_comma(doubt: Doubt, cells: pd.DataFrame) -> Doubt:
    """Suggest no decimal comma if other cells have points, as it may then be a slip.

    Such a comma would be no guide to what 1,234 means.
    """
    point = r"\s*-?\d*\.(?:\d\d?|\d{4,})\s*"
    if "decimal" in doubt.remedy and any(
        cells[name].astype("str").str.fullmatch(point).any() for name in cells
    ):
        return Doubt(f"{doubt} Others have a decimal point. Pass {doubt.options} or correct it.")
    return doubt


def refuse_missing(column: pd.Series) -> None:
    if len(rows := column.index[column.isna()]):
        raise InputError(
            f"Column {column.name!r} has {len(rows)} missing value(s), the first in data row "
            f"{rows[0]}. Fill them in or remove those rows, such as a note under the table. If a "
            "mark such as NA is a real value, pass --not-na NA."
        )


def check_times(time: pd.Series) -> None:
    refuse_missing(time)
    if not is_numeric_dtype(time):
        raise InputError(
            f"--time: column {time.name!r} holds text, such as {time.iloc[0]!r}. It must hold the "
            "length of each row's follow-up, as a number."
        )
    if len(rows := time.index[time < 0]):
        raise InputError(
            f"--time: column {time.name!r} is negative in data row {rows[0]}. Times count from "
            "the start of follow-up."
        )


def refuse_repeats(ids: pd.Series) -> None:
    refuse_missing(ids)
    if len(rows := ids.index[ids.duplicated()]):
        raise InputError(
            f"--id: column {ids.name!r} repeats '{ids[rows[0]]}' in data row {rows[0]}. If several "
            "rows belong to one case, name the column in --groups, which resamples them together."
        )


def of_one_type(labels: pd.Series) -> pd.Series:
    return labels.astype("str") if labels.dtype == object else labels


def whole(y: pd.Series) -> pd.Series:
    """Whole numbers as integers, up to the size at which floats stop being exact."""
    is_whole = is_numeric_dtype(y) and (y % 1 == 0).all() and y.abs().max() < 2**53
    return y.astype(np.int64) if is_whole else y


def _tidy_name(name: Any) -> str:
    """A name that can be typed: a header cell may hold a line break or a no-break space."""
    return printable(unicodedata.normalize("NFC", str(name))).strip()


def match(frame: pd.DataFrame, text: str) -> str | None:
    """The column of this name, or else the only one that has it in another letter case."""
    if (name := _tidy_name(text)) in frame:
        return name
    alike = [other for other in frame if other.casefold() == name.casefold()]
    return alike[0] if len(alike) == 1 else None


def first_names(names: Sequence[str]) -> str:
    shown = ", ".join(map(repr, names[:_NAMES_SHOWN])) + ", ..." * (len(names) > _NAMES_SHOWN)
    return shown[:_LETTERS_SHOWN]


def _find_one(frame: pd.DataFrame, option: str, text: str) -> str:
    if (name := match(frame, text)) is None:
        raise InputError(
            f"{option}: no column {text!r}. The header holds {first_names(list(frame))}. "
            f"{LAYOUT_ADVICE}"
        )
    return name


def _find(frame: pd.DataFrame, option: str, given: Sequence[str]) -> list[str]:
    """Resolve an option's values: each is a column's name, or names joined by commas."""
    return [
        _find_one(frame, option, name)
        for text in given
        for name in (text.split(",") if match(frame, text) is None else [text])
    ]


def class_named(option: str, text: str | None, classes: list[Any]) -> Any:
    """The class that was typed, even in lower case, or as 1 for 1.0."""
    if text is None:
        return None
    if not classes:
        raise InputError(f"{option} names a class, but the target is a quantity. Leave it out.")
    by_text = {f"{label:g}": label for label in classes if isinstance(label, float)}
    by_text |= {str(label).lower(): label for label in classes}
    by_text |= {str(label): label for label in classes}
    return as_class(option, by_text.get(text.strip(), text), classes)


#: Enough to show a stray class beside the real ones, on one line.
_CLASSES_SHOWN = 10


def describe(table: Cases, *, task: str, event: str = "") -> str:
    """Say which rows and columns are used, and as what, so that a misreading shows."""
    X = table.X
    numbers = [name for name in X if is_numeric_dtype(X[name])]
    roles: dict[str, Sequence[str]] = {"Target": [described_target(table.y, task)]}
    if (time := table.time) is not None:
        roles |= {"Event": [event], "Time": [f"{time.name} ({time.min():g} to {time.max():g})"]}
    roles |= {
        "Numbers": [_column(X[name]) for name in numbers],
        "Categories": [_column(X[name]) for name in X.columns.drop(numbers)],
        **described_design(table),
        "Not used": table.unused,
    }
    return as_lines(f"Using {len(X):,} rows and {X.shape[1]:,} predictor(s).", roles)


def described_target(y: pd.Series, task: str) -> str:
    if task == "continuous":
        return f"{y.name} (a quantity)"
    counts = y.value_counts()
    shown = [f"{label!r} in {n:,}" for label, n in counts.head(_CLASSES_SHOWN).items()]
    more = ", ..." * (len(shown) < len(counts))
    return f"{y.name} ({len(counts):,} classes: {', '.join(shown)}{more})"


def described_design(table: Cases) -> dict[str, list[str]]:
    return {
        "Groups": _crossed(table.groups, "groups"),
        "Sites": _crossed(table.sites, "sites"),
        "Strata": _crossed(table.strata, "strata"),
        "Subgroups": _crossed(table.by, "subgroups"),
        "Row labels": [] if table.id_name is None else [table.id_name],
    }


def as_lines(heading: str, roles: Mapping[str, Sequence[str]]) -> str:
    lines = [f"  {role}: {', '.join(items)}" for role, items in roles.items() if items]
    return "\n".join([heading, *lines])


def _crossed(labels: pd.DataFrame | pd.Series | None, noun: str) -> list[str]:
    if labels is None:
        return []
    return [f"{' by '.join(pd.DataFrame(labels))} ({len(labels.drop_duplicates()):,} {noun})"]


def _column(column: pd.Series) -> str:
    notes = [] if is_numeric_dtype(column) else [f"{column.nunique():,} values"]
    if n_missing := column.isna().sum():
        notes.append(f"{n_missing:,} missing")
    return f"{column.name} ({', '.join(notes)})" if notes else str(column.name)
