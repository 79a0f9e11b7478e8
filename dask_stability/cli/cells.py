"""Tell what each cell holds: a number, text or nothing."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
from pandas.api.types import is_any_real_numeric_dtype, is_float, is_integer

from dask_stability.cli.advice import Doubt

#: What R, Excel, databases and C print for a missing value: pandas' list, less "None".
MISSING_MARKS = (
    *("NA", "N/A", "n/a", "<NA>", "#NA", "#N/A", "#N/A N/A", "NULL", "null"),
    *("NaN", "nan", "-NaN", "-nan", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"),
)
#: What a missing value is called where it is a category of its own.
GAP = "(missing)"
#: The most distinct values that a scale, or a set of bands, usually has.
_FEW = 20
#: Digits and the marks that may stand between them.
_MARKED = r"[-+\u2212]?[\d.,\s']*\d(?:[eE][-+]?\d+)?"
#: The notations in wide use, simplest first.
_NOTATIONS: list[dict[str, Any]] = [
    {"decimal": ","},
    *({"thousands": mark} for mark in ", '"),
    *({"decimal": ",", "thousands": mark} for mark in ". '"),
]


def has_few_values(column: pd.Series) -> bool:
    """Whether a column repeats a short list of values, as categories do."""
    return bool(column.nunique() <= min(_FEW, column.count() / 2))


def _grouped(mark: str) -> str:
    """The pattern of a whole number with thousands marks, in Western or Indian places."""
    mark = re.escape(mark)
    return rf"[-+]?[1-9]\d{{0,2}}(?:{mark}\d{{2,3}})*{mark}\d{{3}}"


@dataclass(frozen=True)
class Notation:
    """How a file writes numbers and missing values."""

    decimal: str
    thousands: str | None
    na_values: Sequence[str]
    not_na: Sequence[str]

    def values(self, column: pd.Series, *, has_marks: bool) -> pd.Series:
        """Numbers if every cell is one; otherwise tidy cells, which may mix numbers and text.

        ``has_marks`` says that the format leaves it to text such as NA to mark a gap.
        """
        kept = {_tidy(text) for text in self.not_na}
        marks = {*(MISSING_MARKS if has_marks else ()), *map(_tidy, self.na_values), ""} - kept
        declared = column.dtype
        if not is_any_real_numeric_dtype(column):
            column = _each(column, _tidy)
            column = column.mask(column.isin(marks))
        numbers = self.numbers(column)
        for code in self.numbers(pd.Series(self.na_values, dtype=object)).dropna().tolist():
            is_code = (numbers == code).fillna(False)
            column, numbers = column.mask(is_code), numbers.mask(is_code)
        if isinstance(declared, pd.CategoricalDtype):
            levels = dict.fromkeys(str(_tidy(level)) for level in declared.categories)
            return _each(column, str).astype(pd.CategoricalDtype([*levels], declared.ordered))
        words = set(column[numbers.isna()].dropna())
        # Among measurements "None" is Python's gap; among a few counts it may well mean zero.
        if not words or (words <= {"None"} - kept and not has_few_values(numbers)):
            return numbers if numbers.count() or not words else column
        if {str(word).lower() for word in words} <= {"true", "false"}:
            return _each(column, lambda cell: str(cell).capitalize())
        return column

    def codes(self, cells: pd.Series, values: pd.Series) -> pd.Series:
        """``values``, or the text of their cells if numbers would merge codes, as 038 and 38."""
        text = _each(cells.mask(values.isna()), lambda cell: str(_tidy(cell)))
        is_merged = values.nunique() < text.nunique() and not is_any_real_numeric_dtype(cells)
        return text if is_merged and self.numbers(values).count() == values.count() else values

    def labels(self, cells: pd.Series, values: pd.Series) -> pd.Series:
        """Whole numbers where that is how they are written; else the text, so that 007 stays."""
        text = _each(cells, lambda cell: str(_tidy(cell))).astype("str")
        is_whole = is_any_real_numeric_dtype(values) and (values % 1 == 0).all()
        pattern = r"(?:0|[1-9]\d{0,14})(?:\.0)?"  # a float holds 15 digits
        return values.astype("int64") if is_whole and text.str.fullmatch(pattern).all() else text

    def numbers(self, column: pd.Series) -> pd.Series:
        """The number in each cell, or NaN where there is none."""
        if is_any_real_numeric_dtype(column):
            return column
        return pd.to_numeric(_each(column, self._plain), errors="coerce")

    def refuse_other_marks(self, cells: pd.Series, is_number: pd.Series) -> None:
        """Stop at numbers in another notation, and suggest it if no other would read them."""
        is_marked = cells.str.fullmatch(_MARKED)
        marked = cells[is_marked & ~is_number]
        if marked.empty or is_marked.mean() < 0.5:
            return
        text = f"Column {cells.name!r} holds {marked.iloc[0]!r} in data row {marked.index[0]}"
        read = [(marks, replace(self, **marks).numbers(marked)) for marks in _NOTATIONS]
        fits = [(marks, found) for marks, found in read if found.notna().all()]
        if not fits and not marked.str.contains(",").any():
            return  # codes, such as telephone numbers
        if fits and all(found.equals(fits[0][1]) for _, found in fits):
            marks = fits[0][0]
            # A notation is completed, never overruled: other columns depend on it.
            if marks.get("thousands") != marks.get("decimal", self.decimal) and (
                self.thousands in (None, marks.get("thousands"))
            ):
                raise Doubt(f"{text}, a number in another notation.", **marks)
        raise Doubt(
            f"{text}. For a decimal comma, pass --decimal ','; for a mark between thousands, "
            "--thousands. All columns must use the same marks. If these are codes, name the "
            "column in --categorical."
        )

    def _plain(self, cell: Any) -> Any:
        """Respell a number as Python does, or return None if its marks are out of place."""
        if not isinstance(cell, str):
            return cell
        if not cell.isascii():
            cell = re.sub("[\u00a0\u202f]", " ", cell).replace("\u2212", "-")
        thousands = re.sub(r"\s", " ", self.thousands or "")
        if thousands and thousands in cell:
            if not re.fullmatch(rf"{_grouped(thousands)}(?:{re.escape(self.decimal)}\d*)?", cell):
                return None
            cell = cell.replace(thousands, "")
        elif self.decimal != "." and re.fullmatch(_grouped("."), cell):
            return None
        return cell.replace(self.decimal, ".")


def _each(column: pd.Series, function: Any) -> pd.Series:
    """Like ``Series.map``, but with no conversion of the results to a common type."""
    cells = zip(column.tolist(), column.isna().tolist(), strict=True)
    results = [None if is_gap else function(cell) for cell, is_gap in cells]
    return pd.Series(results, index=column.index, name=column.name, dtype=object)


def _tidy(cell: Any) -> Any:
    """A number as it is; all else as text, with no space round it and accents spelled one way."""
    if not isinstance(cell, str) and (is_float(cell) or is_integer(cell)):
        return cell
    return unicodedata.normalize("NFC", str(cell)).strip()
