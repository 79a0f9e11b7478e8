"""Read a file's cells as they are written, with pandas' reader for its format."""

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
                if self.stores_names:
                    return self._typed_cells()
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

    def _typed_cells(self) -> pd.DataFrame:
        if self.is_parquet:
            return pd.read_parquet(self.table)
        if self.suffix in _SAS:
            return self._sas()
        # Value labels do not make categories: an age may have just one, such as "refused".
        frame = _LABELLED[self.suffix](self.table)
        return frame.astype(dict.fromkeys(frame.select_dtypes("category"), object))

    def _sas(self) -> pd.DataFrame:
        with pd.read_sas(self.table, encoding=self.encoding, iterator=True) as reader:
            if self.suffix == ".xpt":  # pandas takes blank text in the last row for padding
                n_bytes = len(Path(self.table).read_bytes()[reader.record_start :].rstrip(b" "))
                reader.nobs = ceil(n_bytes / reader.record_length)
            return reader.read().replace(_XPORT_ZERO, 0.0)

    def _parsed(self, read: Callable[..., pd.DataFrame], **options: Any) -> pd.DataFrame:
        options |= {"header": None if self.header is False else 0, "skiprows": self.skip_rows}
        frame = read(dtype=object, keep_default_na=False, **options)
        # Not bare numbers, which a command written for the first row's values would match.
        return frame.rename(columns=lambda i: f"V{i + 1}") if self.header is False else frame

    def _sheet(self) -> pd.DataFrame:
        """openpyxl tells of merged cells only if it loads the whole workbook."""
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

        # Unlike a note, rows between stray quotes have a row's separators a line, and numbers.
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
