"""Read a file's cells as they are written, and find rows that are no header or no case."""

import re
import struct
import warnings
from collections.abc import Callable
from contextlib import suppress
from csv import Error as CsvError
from dataclasses import dataclass
from functools import partial
from math import ceil
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import pandas as pd

from dask_stability.cli.advice import Doubt
from dask_stability.cli.columns import MISSING_MARKS
from dask_stability.errors import InputError

LAYOUT_ADVICE = (
    "If a title stands above the header, pass --skip-rows; if the separator is wrong, --sep; "
    "for another sheet of a workbook, --sheet."
)
#: The separators that files in use have.
_SEPARATORS = ",;\t| "
_PARQUET, _SAS = (".parquet", ".pq"), (".xpt", ".sas7bdat")
_LABELLED = {".dta": pd.read_stata, ".sav": pd.read_spss}
_XPORT_ZERO = 2.0**-260  # what pandas makes of a zero in a SAS transport file


@dataclass(frozen=True)
class CellReader:
    """A file, and where in it the cells are."""

    table: str
    sep: str | None
    encoding: str
    sheet: str | None
    skip_rows: int
    header: bool | None

    @property
    def suffix(self) -> str:
        return Path(self.table).suffix.lower()

    @property
    def is_parquet(self) -> bool:
        return self.suffix in _PARQUET

    @property
    def stores_names(self) -> bool:
        """Whether the format keeps the names of columns apart from their values."""
        return self.suffix in (*_PARQUET, *_SAS, *_LABELLED)

    def read(self) -> pd.DataFrame:
        if self.suffix in (".xls", ".xlsm", ".ods", ".rds", ".zsav"):
            raise InputError(f"Save {self.table} as CSV, .xlsx or Parquet.")
        try:
            with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
                if self.is_parquet:
                    return pd.read_parquet(self.table)
                if self.suffix in _SAS:
                    return self._sas()
                if self.suffix in _LABELLED:
                    # Value labels make no categories: an age may have just one, such as "refused".
                    frame = _LABELLED[self.suffix](self.table)
                    return frame.astype(dict.fromkeys(frame.select_dtypes("category"), object))
                return self._sheet() if self.suffix == ".xlsx" else self._text()
        except InputError:
            raise
        except UnicodeError:
            raise InputError(
                f"{self.table} is not {self.encoding.removesuffix('-sig')} text. Pass "
                "--encoding, such as cp1252 or utf-16."
            ) from None
        except (ValueError, CsvError, BadZipFile, struct.error, pd.errors.ParserWarning) as error:
            cause = re.split(r"\.\s|\.$", str(error).strip())[0]  # the rest is for programmers
            advice = "Mend that, or export it as CSV." if self.stores_names else LAYOUT_ADVICE
            raise InputError(f"Cannot read {self.table} as a table: {cause}. {advice}") from None

    def _sas(self) -> pd.DataFrame:
        with pd.read_sas(self.table, encoding=self.encoding, iterator=True) as reader:
            if self.suffix == ".xpt":  # pandas takes blank text in the last row for padding
                n_bytes = len(Path(self.table).read_bytes()[reader.record_start :].rstrip(b" "))
                reader.nobs = ceil(n_bytes / reader.record_length)
            return reader.read().replace(_XPORT_ZERO, 0.0)

    def _parsed(self, read: Callable[..., pd.DataFrame], **options: Any) -> pd.DataFrame:
        options |= {"header": None if self.header is False else 0, "skiprows": self.skip_rows}
        frame = read(dtype=object, keep_default_na=False, **options)
        # Bare numbers as names could be mistaken for values in the first row.
        return frame.rename(columns=lambda i: f"V{i + 1}") if self.header is False else frame

    def _sheet(self) -> pd.DataFrame:
        """Read a sheet. The whole workbook is loaded, or openpyxl would not show merged cells."""
        with pd.ExcelFile(self.table, "openpyxl", engine_kwargs={"read_only": False}) as file:
            name = self.sheet or next(s.title for s in file.book if s.sheet_state == "visible")
            frame = self._parsed(pd.read_excel, io=file, sheet_name=name)
            merged = [str(m) for m in file.book[name].merged_cells if m.max_row > self.skip_rows]
        if merged:
            text = f"Cells {min(merged)} are merged, so that all but one are empty."
            raise InputError(f"{text} Unmerge and fill them. {LAYOUT_ADVICE}")
        return frame

    def _text(self) -> pd.DataFrame:
        read = partial(pd.read_csv, self.table, encoding=self.encoding, engine="python")
        split = partial(self._parsed, read, skipinitialspace=True, index_col=False)
        has_tabs = self.sep in ("\\t", "tab") or (not self.sep and self.suffix == ".tsv")
        frame = split(sep="\t" if has_tabs else self.sep)

        def is_split_by(sep: str) -> bool:  # pandas does not tell which one it detected
            with suppress(ValueError, CsvError, pd.errors.ParserWarning):
                return bool(split(sep=sep).equals(frame))
            return False

        # Stray quotes join several rows into one cell. Unlike a note of several lines, that cell
        # then holds numbers, and on each line as many separators as a row has.
        for (row, _), cell in np.ndenumerate(frame.to_numpy()):
            breaks = cell.count("\n") if isinstance(cell, str) else 0
            for sep in _SEPARATORS if breaks else "":
                if (
                    cell.count(sep) >= breaks * (frame.shape[1] - 1)
                    and re.search(rf"[{sep}\n] *-?\d[\d.,]*[{sep}\r\n]", cell)
                    and is_split_by(sep)
                ):
                    raise InputError(
                        f"A quote in data row {row + 1} takes the next {breaks} line(s) into one "
                        "cell. Remove the stray quotes or, if it is one cell, its line breaks."
                    )
        return frame


#: A number, perhaps with the ".1" that pandas adds to a repeated name.
_NUMBER = r"[-+]?[.,]?\d[\d.,]*(?:[eE][-+]?[\d.]+)?"
#: What spreadsheets call a row of sums or means.
_TOTALS = r"(?i)(?:(?:grand |sub)?totals?|sum|average|mean):?"


def _holds_numbers(numbers: pd.DataFrame, frame: pd.DataFrame) -> pd.Series:
    return numbers.count() > frame.count() / 2


def refuse_data_as_header(frame: pd.DataFrame, numbers: pd.DataFrame, target: str | None) -> None:
    """Stop if the names look like a case. ``target`` is None if no name matches --target."""
    like_data = [
        name
        for name in frame
        if re.fullmatch(_NUMBER, name) or frame[name].isin([re.sub(r"\.\d+$", "", name)]).any()
    ]
    like_names = [
        name
        for name in frame.columns[_holds_numbers(numbers, frame)]
        if name not in (*like_data, *MISSING_MARKS) and re.match(r"(?!Unnamed: )[^\W\d]", name)
    ]
    # pandas heads unnamed columns 0, 1, 2 and so on; a case of small codes may start alike.
    is_counted = list(frame) == list(map(str, range(max(frame.shape[1], 3)))) and not all(
        numbers[name].isin([int(name)]).any() for name in frame
    )
    is_named = target is not None and target not in (*like_data, *MISSING_MARKS)
    if like_data and len(like_data) >= len(like_names) and not is_counted and not is_named:
        place = f", where {target!r} heads V{frame.columns.get_loc(target) + 1}" if target else ""
        raise Doubt(
            f"The first row holds values such as {like_data[0]!r}, so there seems to be no "
            f"header. Pass --no-header and call the columns V1 to V{frame.shape[1]}{place}. If "
            "that row does hold names, pass --header; if it stands above them, --skip-rows."
        )


def refuse_shifted_fields(cells: pd.DataFrame, *, is_guessed: bool) -> None:
    """Stop if fields were split wrongly, or a row has too few.

    Where the separator ``is_guessed`` from a row of data, a decimal comma may pass for it.
    """
    for name in cells if is_guessed else ():
        if cells[name].astype("str").str.contains("[;\t]").mean() > 0.5:
            raise Doubt(f"Column {name} seems to hold several fields. Pass --sep, such as ';'.")
    # An empty field is read as "", and one that is left out as NaN.
    if (is_short := cells.filter(regex="^(?!Unnamed: )").isna().any(axis=1)).any():
        raise Doubt(
            f"Data row {is_short.idxmax()} has too few fields, so its values may have shifted. "
            f"Write NA in empty fields, or remove the row if it is a note. {LAYOUT_ADVICE}"
        )


def refuse_second_header(frame: pd.DataFrame, numbers: pd.DataFrame) -> None:
    """Stop at a row of units or of repeated names, which would seem a flaw in every column."""
    repeats = frame.index[(frame.to_numpy(object) == frame.columns.to_numpy(object)).all(axis=1)]
    if len(repeats):
        raise Doubt(
            f"Data row {repeats[0]} repeats the header. Remove it, or pass --no-header if both "
            "are cases."
        )
    first = frame.iloc[0][_holds_numbers(numbers, frame)].dropna()
    if len(first) > 1 and numbers.iloc[0].isna().all():
        raise Doubt(
            f"Data row 1 holds {first.iloc[0]!r} and no number, where others hold numbers. If "
            "it holds the names, skip what is above with --skip-rows; if units, remove it."
        )


def refuse_totals(frame: pd.DataFrame, numbers: pd.DataFrame) -> None:
    """A spreadsheet's first or last row may sum up the others, and would pass for a case."""
    for row in frame.index[[-1, 0]]:
        body, end = numbers.drop(index=row), numbers.loc[row]
        # Totals are often rounded, and a sum of fewer than three terms matches by chance.
        sums_up = np.isclose(body.sum(), end, rtol=1e-4) & ((body.fillna(0) != 0).sum() >= 3)
        # So does a whole number within the range of the others.
        is_telling = (end > body.max()) | (end < body.min()) | (end % 1 != 0)
        if (sums_up & is_telling & (end != 0)).sum() >= 2:
            raise Doubt(f"Data row {row} is the total of the others. Remove it.")
        for name, cell in frame.loc[row].items():
            # A label that recurs is a category, such as a rating of "Average".
            if re.fullmatch(_TOTALS, str(cell)) and (frame[name] == cell).sum() == 1:
                raise Doubt(
                    f"Data row {row} is labelled {cell!r}, like a mean or total of the others. "
                    "Remove it, or change the label if it is a case."
                )
