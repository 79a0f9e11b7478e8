"""Read a file's cells as they are written, with pandas' reader for its format."""

import struct
import warnings
from csv import Error as CsvError
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import pandas as pd

from dask_stability.errors import InputError

LAYOUT_ADVICE = (
    "If a title stands above the header, pass --skip-rows; if the separator is wrong, --sep; "
    "for another sheet of a workbook, --sheet."
)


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
        except UnicodeError:
            raise InputError(
                f"{self.table} is not {self.encoding.removesuffix('-sig')} text. Pass "
                "--encoding, such as cp1252 or utf-16."
            ) from None
        except (ValueError, CsvError, BadZipFile, struct.error, pd.errors.ParserWarning) as error:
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
            frame = pd.read_csv(
                self.table,
                sep="\t" if self.sep in ("\\t", "tab") else self.sep,
                encoding=self.encoding,
                engine="python",
                skipinitialspace=True,
                index_col=False,
                **options,
            )
        # Not bare numbers, which a command written for the first row's values would match.
        return frame.rename(columns=lambda i: f"V{i + 1}") if self.header is False else frame
