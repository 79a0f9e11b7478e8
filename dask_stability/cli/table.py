"""Read a user's table, and choose its columns."""

import warnings
from collections.abc import Sequence
from csv import Error as CsvError
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from dask_stability.cli import columns
from dask_stability.errors import InputError

_LAYOUT_ADVICE = (
    "If a title stands above the header, pass --skip-rows; if the separator is wrong, --sep."
)


@dataclass(frozen=True)
class TableFile:
    """A file, and the options that say how to read it."""

    table: str
    target: str
    features: Sequence[str]
    drop: Sequence[str]
    categorical: Sequence[str]
    groups: str | None
    sep: str | None
    decimal: str
    thousands: str | None
    encoding: str
    skip_rows: int
    na_values: Sequence[str]

    def load(self) -> tuple[pd.DataFrame, pd.Series, pd.Series | None]:
        """Return features, target and groups, indexed by data row from 1."""
        frame = self._read().rename(columns=lambda name: str(name).strip()).apply(columns.trimmed)
        frame = frame.dropna(how="all")
        if frame.empty:
            raise InputError(f"{self.table} has no rows below its header.")
        frame = frame.set_axis(pd.RangeIndex(1, len(frame) + 1, name="row"))
        roles = self._find(frame, "--target", [self.target]) + self._find(
            frame, "--groups", [self.groups] if self.groups else []
        )
        forced = self._find(frame, "--categorical", self.categorical)
        names = self._feature_names(frame, roles)
        columns.refuse_totals(frame)
        for name in roles:
            columns.refuse_gaps(frame[name])
        X = pd.DataFrame(
            {
                name: columns.as_feature(frame[name], name in forced, bool(self.features))
                for name in names
            }
        )
        y = columns.as_target(frame[roles[0]], roles[0] in forced)
        return X, y, frame[roles[1]] if self.groups else None

    def _read(self) -> pd.DataFrame:
        if Path(self.table).suffix.lower() in (".parquet", ".pq"):
            return pd.read_parquet(self.table)
        options: dict[str, Any] = {
            "decimal": self.decimal,
            "thousands": self.thousands,
            "encoding": self.encoding,
        }
        options |= {
            "skiprows": self.skip_rows,
            "na_values": list(self.na_values),
            "index_col": False,
        }
        sep = "\t" if self.sep in ("\\t", "tab") else self.sep
        try:
            with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
                return pd.read_csv(
                    self.table, sep=sep, engine="python", skipinitialspace=True, **options
                )
        except UnicodeError:
            raise InputError(
                f"{self.table} is not {self.encoding.removesuffix('-sig')} text. Pass "
                "--encoding, such "
                "as cp1252 or utf-16, or save a workbook as CSV."
            ) from None
        except (ValueError, CsvError, pd.errors.ParserWarning) as error:
            raise InputError(
                f"Cannot read {self.table} as a table: {str(error).rstrip('.')}. {_LAYOUT_ADVICE}"
            ) from None

    def _find(self, frame: pd.DataFrame, option: str, given: Sequence[str]) -> list[str]:
        """Resolve an option's values: each is a column's name, or names joined by commas."""
        names = [
            name.strip()
            for text in given
            for name in ([text] if text in frame else text.split(","))
        ]
        by_case = {name.casefold(): name for name in frame.columns}
        if len(by_case) == frame.shape[1]:
            names = [by_case.get(name.casefold(), name) for name in names]
        for name in names:
            if name not in frame:
                found = ", ".join(map(repr, frame.columns[:12])) + (
                    ", ..." if frame.shape[1] > 12 else ""
                )
                raise InputError(
                    f"{option}: no column {name!r}. The header holds {found[:300]}. "
                    f"{_LAYOUT_ADVICE}"
                )
        return names

    def _feature_names(self, frame: pd.DataFrame, roles: list[str]) -> list[str]:
        chosen = self._find(frame, "--features", self.features)
        if roles[0] in chosen:
            raise InputError(f"--features includes the target, {roles[0]!r}. Leave it out.")
        dropped = self._find(frame, "--drop", self.drop)
        names = [
            n
            for n in chosen or frame.dropna(axis=1, how="all")
            if n not in dropped and (chosen or n not in roles)
        ]
        if not chosen and f"{roles[0]}.1" in names:
            raise InputError(
                f"The header names {roles[0]!r} twice. Pass --drop {roles[0]}.1, or rename one."
            )
        if not names:
            raise InputError(
                "No column is left to predict from. Check --features, --drop and --sep."
            )
        return names
