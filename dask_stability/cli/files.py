"""Read a file's cells as they are written, with pandas' reader for its format."""

import re
import struct
import warnings
from csv import Error as CsvError
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import pandas as pd

from dask_stability.errors import InputError

LAYOUT_ADVICE = (
    "If a title stands above the header, pass --skip-rows; if the separator is wrong, --sep; "
    "for another sheet of a workbook, --sheet."
)
#: The separators that files in use have.
_SEPARATORS = ",;\t| "


@dataclass(frozen=True)
class Source:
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
        return self.suffix in (".parquet", ".pq")

    @property
    def stores_names(self) -> bool:
        """Whether the format keeps the names of columns apart from their values."""
        return self.is_parquet or self.suffix == ".dta"

    def read(self) -> pd.DataFrame:
        if self.suffix in (".xls", ".ods", ".sav", ".sas7bdat", ".rds"):
            raise InputError(f"Save {self.table} as CSV, .xlsx, Stata or Parquet.")
        try:
            with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
                return self._cells()
        except InputError:
            raise
        except UnicodeError:
            raise InputError(
                f"{self.table} is not {self.encoding.removesuffix('-sig')} text. Pass "
                "--encoding, such as cp1252 or utf-16."
            ) from None
        except (ValueError, CsvError, BadZipFile, struct.error, pd.errors.ParserWarning) as error:
            if found := re.search(r"Value labels for column (\S+) are not unique", str(error)):
                raise InputError(
                    f"Column {found[1]!r} has one label for several values. Give each its own "
                    "label, or save the table as CSV with Stata's 'export delimited'."
                ) from None
            advice = "" if self.stores_names else LAYOUT_ADVICE
            raise InputError(
                f"Cannot read {self.table} as a table: {str(error).rstrip('.')}. {advice}"
            ) from None

    def _cells(self) -> pd.DataFrame:
        if self.is_parquet:
            return pd.read_parquet(self.table)
        if self.suffix == ".dta":
            # Value labels do not make categories: an age may have just one, such as "refused".
            frame = pd.read_stata(self.table)
            return frame.astype(dict.fromkeys(frame.select_dtypes("category"), object))
        options: dict[str, Any] = {
            "header": None if self.header is False else 0,
            "skiprows": self.skip_rows,
            "dtype": object,
            "keep_default_na": False,
        }
        if self.suffix == ".xlsx":
            frame = pd.read_excel(
                self.table, sheet_name=self.sheet or 0, engine="openpyxl", **options
            )
        else:
            frame = self._text("\t" if self.sep in ("\\t", "tab") else self.sep, options)
            self._refuse_shifted_fields(frame, options)
            self._refuse_swallowed_rows(frame, options)
        # Not bare numbers, which a command written for the first row's values would match.
        return frame.rename(columns=lambda i: f"V{i + 1}") if self.header is False else frame

    def _text(self, sep: str | None, options: dict[str, Any]) -> pd.DataFrame:
        return pd.read_csv(
            self.table,
            sep=sep,
            encoding=self.encoding,
            engine="python",
            skipinitialspace=True,
            index_col=False,
            **options,
        )

    def _is_split_by(self, sep: str, frame: pd.DataFrame, options: dict[str, Any]) -> bool:
        """Read again, since pandas does not tell which separator it detected."""
        try:
            return bool(self._text(sep, options).equals(frame))
        except (ValueError, CsvError, pd.errors.ParserWarning):
            return False

    def _refuse_shifted_fields(self, frame: pd.DataFrame, options: dict[str, Any]) -> None:
        """A run of spaces is one separator, so an empty field shows only as a short row."""
        is_short = frame.iloc[:, -1].isna()
        if is_short.any() and (self.sep == r"\s+" or self._is_split_by(" ", frame, options)):
            raise InputError(
                f"Data row {is_short.argmax() + 1} has too few fields, and spaces do not show "
                "which is empty. Write NA in empty fields, or save the table with commas. "
                f"{LAYOUT_ADVICE}"
            )

    def _refuse_swallowed_rows(self, frame: pd.DataFrame, options: dict[str, Any]) -> None:
        """Unlike a note, rows between stray quotes have a row's separators a line, and numbers."""
        for (row, _), cell in np.ndenumerate(frame.to_numpy()):
            if not isinstance(cell, str) or not (breaks := cell.count("\n")):
                continue
            for sep in _SEPARATORS:
                if (
                    cell.count(sep) >= breaks * (frame.shape[1] - 1)
                    and re.search(rf"[{sep}\n] *-?\d[\d.,]*[{sep}\r\n]", cell)
                    and self._is_split_by(sep, frame, options)
                ):
                    raise InputError(
                        f"A quote in data row {row + 1} takes the next {breaks} line(s) into one "
                        "cell. Remove the stray quotes or, if it is one cell, its line breaks."
                    )
