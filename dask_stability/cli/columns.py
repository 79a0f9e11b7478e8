"""Tell whether a cell, and a column, holds numbers or categories; stop where that is in doubt."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import (
    is_any_real_numeric_dtype,
    is_float,
    is_float_dtype,
    is_integer,
    is_numeric_dtype,
)

from dask_stability.cli.advice import Doubt

#: What R, Excel, databases and C print for a missing value: pandas' list, less "None".
MISSING_MARKS = (
    *("NA", "N/A", "n/a", "<NA>", "#NA", "#N/A", "#N/A N/A", "NULL", "null"),
    *("NaN", "nan", "-NaN", "-nan", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"),
)
#: What a missing value is called where it is a category of its own.
MISSING_CATEGORY = "(missing)"
#: The most distinct values that a scale, or a set of bands, usually has.
_FEW = 20
_TRUTHS = {"false": 0, "true": 1}  # as Stata and SAS keep them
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
    """The pattern of a whole number with thousands marks, grouped as 1,234,567 or as 12,34,567."""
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

        ``has_marks`` says that the format leaves it to text such as NA to mark a missing value.
        """
        declared, kept = column.dtype, {_tidy(text) for text in self.not_na}
        column, numbers = self._without_marks(column, has_marks=has_marks)
        if isinstance(declared, pd.CategoricalDtype):
            levels = dict.fromkeys(str(_tidy(level)) for level in declared.categories)
            return _each(column, str).astype(pd.CategoricalDtype([*levels], declared.ordered))
        words = set(column[numbers.isna()].dropna())
        # Among measurements "None" means missing; among a few counts it may well mean zero.
        if not words or (words <= {"None"} - kept and not has_few_values(numbers)):
            return numbers if numbers.count() or not words else column
        if {str(word).lower() for word in words} <= {"true", "false"}:
            return _each(column, lambda cell: str(cell).capitalize())
        return column

    def _without_marks(self, column: pd.Series, *, has_marks: bool) -> tuple[pd.Series, pd.Series]:
        """The tidy cells, and the number in each. Both are empty where a mark means missing."""
        kept = {_tidy(text) for text in self.not_na}
        marks = {*(MISSING_MARKS if has_marks else ()), *map(_tidy, self.na_values), ""} - kept
        if not is_any_real_numeric_dtype(column):
            column = _each(column, _tidy)
            column = column.mask(column.isin(marks))
        numbers = self.numbers(column)
        for code in self.numbers(pd.Series(self.na_values, dtype=object)).dropna().tolist():
            is_code = (numbers == code).fillna(False)
            column, numbers = column.mask(is_code), numbers.mask(is_code)
        return column, numbers

    def as_measurements(self, column: pd.Series, *, has_marks: bool) -> pd.Series:
        """The tidy cells of a column that is known to hold numbers, where "None" is missing."""
        notation = replace(self, na_values=(*self.na_values, "None"))
        return notation._without_marks(column, has_marks=has_marks)[0]

    def as_categories(self, column: pd.Series, known: list[str], *, has_marks: bool) -> pd.Series:
        """Text, spelled as the ``known`` categories are.

        Another file may write 1 as 1.0, 007 as 7, or True as TRUE or 1. A cell that could be
        either of two categories, or is none, keeps its own text.
        """

        def keys(texts: pd.Series) -> pd.Series:
            numbers = self.numbers(texts)
            words = _each(_spelled_alike(texts), lambda word: _TRUTHS.get(word, word))
            return numbers.astype(object).where(numbers.notna(), words)

        def as_text(cell: Any) -> str:
            return cell if isinstance(cell, str) else str(cell).removesuffix(".0")

        texts = _each(self._without_marks(column, has_marks=has_marks)[0], as_text)
        levels, others = pd.Series(known, dtype=object), texts[~texts.isin(known)].dropna()
        by_key = levels.set_axis(keys(levels))
        by_key = by_key[~by_key.index.duplicated(keep=False)]
        texts.update(_each(keys(others), by_key.to_dict().get))
        return texts

    def codes(self, cells: pd.Series, values: pd.Series) -> pd.Series:
        """``values``, or the text of their cells if numbers would merge codes, as 038 and 38."""
        text = _each(cells.mask(values.isna()), lambda cell: str(_tidy(cell)))
        is_merged = values.nunique() < text.nunique() and not is_any_real_numeric_dtype(cells)
        return text if is_merged and self.numbers(values).count() == values.count() else values

    def labels(self, cells: pd.Series, values: pd.Series) -> pd.Series:
        """Row ids: whole numbers if they are written so; else text, so that 007 stays."""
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
    results = [None if is_missing else function(cell) for cell, is_missing in cells]
    return pd.Series(results, index=column.index, name=column.name, dtype=object)


def _tidy(cell: Any) -> Any:
    """A number as it is; all else as text, with no space round it and accents spelled one way."""
    if not isinstance(cell, str) and (is_float(cell) or is_integer(cell)):
        return cell
    return unicodedata.normalize("NFC", str(cell)).strip()


#: Day, month and year in any order, with the month as a number or a word.
_DATE = r"\d{1,4}([-/. ])(?:\d\d?|[A-Za-z]{3,9})\1\d{1,4}(?:[ T].*)?|[A-Za-z]{3,9} \d\d?, \d{4}"
#: A month of a year. The century is spelled out, so that a band such as "10-12" is none.
_MONTH = r"(?:19|20)\d\d[-/](?:0[1-9]|1[0-2])|(?:0?[1-9]|1[0-2])[-/](?:19|20)\d\d"
#: A unit of one or two words, such as "years", "years old" or "kg/m2".
_UNIT = r"[A-Za-z\xb5\u03bc]+(?:[ /][A-Za-z]+[23\xb2\xb3]?)?\.?"
#: Digits with signs, brackets, separators, a currency or a unit.
_DECORATED = rf"\W*(?:[A-Z]{{3}} )?[\d.,' \xa0\u202f\u2019]*\d(?:[eE][-+]?\d+)?\W*(?:{_UNIT})?"
#: A step of a scale that plain numbers may share, such as "<1", "3+", "4a" or "5-9".
_BAND = r"[<>\u2264\u2265].*|\d+ ?(?:\+|[-\u2013] ?\d+|[A-Za-z].*)"
#: What can only mean missing, in any case and any brackets. A dash may mean zero.
_MEANS_MISSING = (
    r"(?i)[?.]+|#[A-Z/0]+[!?]|[\[(<]?(?:missing|unknown|unk|null|nan|n[./]?a\.?|no data"
    r"|not[ _](?:available|applicable|assessed|done|evaluated|known|recorded|reported))[\])>]?"
)
#: What typing or exporting adds to a category: spaces, control and colour codes, a full stop.
_NOISE = r"\x1b\[[\d;]*m|[\s\x00-\x1f]|\.$"
#: What people and R call a column of row ids.
_ID_NAME = r"(^|[\s_.-])(p?id|P?ID|Id|no|nr|mrn|MRN|record|index|row|rownames)$|[a-z]I[dD]$"
_MANY = 10  # fewer different values may be marks, or differ by chance


def typed(column: pd.Series, notation: Notation, *, is_categorical: bool) -> pd.Series:
    """Return the column as floats or as text, unless there is doubt about which it holds."""
    if is_numeric_dtype(column) and not is_categorical:
        numbers = column.astype(np.float64)
        if len(rows := numbers.index[np.isinf(numbers)]):
            text = f"is infinite in data row {rows[0]}. If that means missing, pass --na-values"
            raise _doubt(column, f"{text} {numbers[rows[0]]}.")
        return numbers
    if is_float_dtype(column):
        column = column.map("{:.17g}".format, na_action="ignore")
    if not is_categorical and column.dtype != "category":
        # As objects, so that patterns follow Python's rules for letters and not Arrow's.
        cells = column.dropna().astype("str").astype(object)
        is_number = notation.numbers(column.dropna()).notna()
        if len(dates := cells[cells.str.fullmatch(f"{_DATE}|{_MONTH}")]) >= len(cells) / 2:
            text = f"holds dates, such as {dates.iloc[0]!r}. To use them, turn them into numbers"
            raise _doubt(cells, f"{text} or name the column in --categorical.", drop=cells.name)
        notation.refuse_other_marks(cells, is_number)
        _refuse_flawed_numbers(cells, is_number)
        if not _is_mostly_unique(cells):
            _refuse_two_spellings(cells.drop_duplicates())
    return column.astype("str").where(column.notna())  # pandas 2 would write "nan"


def _is_mostly_unique(present: pd.Series) -> bool:
    n_alone = (~present.duplicated(keep=False)).sum()
    return bool(n_alone >= _MANY and n_alone > len(present) / 2)


def refuse_row_ids(values: pd.Series, *, is_named: bool) -> None:
    """Stop at a predictor that seems to number the rows, unless it is numeric and ``is_named``."""
    if not _is_mostly_unique(present := values.dropna()):
        return
    if is_number := is_numeric_dtype(present):
        is_a_run = present.max() - present.min() < present.nunique()
        if is_named or (present % 1).any() or not (is_a_run or re.search(_ID_NAME, values.name)):
            return
    # --id is not suggested, as it would put what may be people's names into the report.
    text = "looks like row ids: most values occur once. To label rows with it, name it in --id; "
    text += f"to predict from it, in {'--features' if is_number else '--categorical'}."
    raise _doubt(values, text, drop=values.name)


def refuse_unknown_class(y: pd.Series, notation: Notation) -> None:
    """Stop at a class such as "unknown". That may be a predictor's category, but is no outcome."""
    for label in y.dropna().unique():
        if re.fullmatch(_MEANS_MISSING, str(label)) and label not in notation.not_na:
            text = f"holds {label!r}, which seems to mean missing. If it is a class, pass --not-na."
            raise _doubt(y, text, na_values=label)


def _doubt(column: pd.Series, text: str, **remedy: str) -> Doubt:
    return Doubt(f"Column {column.name!r} {text}", **remedy)


def _refuse_flawed_numbers(cells: pd.Series, is_number: pd.Series) -> None:
    """Stop at numbers mixed with a little text, which would become one category per value."""
    missing, stray = cells[cells.str.fullmatch(_MEANS_MISSING)], cells[~is_number]
    is_first = ~cells.duplicated() & ~cells.isin(missing)
    if is_few := has_few_values(cells):
        stray = stray[~(stray.str.fullmatch(_BAND) & stray.duplicated(keep=False))]
        share = is_number[is_first].mean()
    else:
        share = max(
            is_number.mean(), (is_number | cells.str.fullmatch(_DECORATED))[is_first].mean()
        )
    if stray.empty or not share >= 0.5:
        return
    first = stray if missing.empty else missing
    text = f"holds numbers, but also {first.iloc[0]!r} in data row {first.index[0]}."
    if len(missing):
        text += " That seems to mean missing, here and in any other column."
        raise _doubt(cells, text, na_values=missing.iloc[0])
    text += " Correct it, or pass --na-values if it means missing."
    if is_few and stray.duplicated(keep=False).all():
        raise _doubt(cells, f"{text} It may be a category.", categorical=cells.name)
    # A mark or two, whatever they mean, are no reason to lose a predictor.
    remedy = {"drop": cells.name} if stray.nunique() >= _MANY else {}
    raise _doubt(cells, f"{text} If these are codes, name the column in --categorical.", **remedy)


def _spelled_alike(texts: pd.Series) -> pd.Series:
    return texts.str.normalize("NFKC").str.casefold().str.replace(_NOISE, "", regex=True)


def _refuse_two_spellings(distinct: pd.Series) -> None:
    keys = _spelled_alike(distinct)
    if keys.duplicated().any():
        first, second = distinct[keys == keys[keys.duplicated()].iloc[0]].iloc[:2]
        text = f"holds both {first!r} and {second!r}. Spell them alike"
        raise _doubt(distinct, f"{text}, or name the column in --categorical if they differ.")
