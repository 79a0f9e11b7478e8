"""Decide whether a column holds numbers or categories, and stop where that is in doubt."""

import re

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from dask_stability.cli.advice import Doubt
from dask_stability.cli.cells import Notation, has_few_values

#: Day, month and year in any order, with the month as a number or a word.
_DATE = r"\d{1,4}([-/. ])(?:\d\d?|[A-Za-z]{3,9})\1\d{1,4}(?:[ T].*)?|[A-Za-z]{3,9} \d\d?, \d{4}"
#: A month of a year. The century is spelled out, so that a band such as "10-12" is none.
_MONTH = r"(?:19|20)\d\d[-/](?:0[1-9]|1[0-2])|(?:0?[1-9]|1[0-2])[-/](?:19|20)\d\d"
#: A unit of one or two words, such as "years", "years old" or "kg/m2".
_UNIT = r"[A-Za-z\xb5\u03bc]+(?:[ /][A-Za-z]+[23\xb2\xb3]?)?\.?"
#: Digits dressed with signs, brackets, separators, a currency or a unit.
_DRESSED = rf"\W*(?:[A-Z]{{3}} )?[\d.,' \xa0\u202f\u2019]*\d(?:[eE][-+]?\d+)?\W*(?:{_UNIT})?"
#: A step of a scale that plain numbers may share, such as "<1", "3+", "4a" or "5-9".
_BAND = r"[<>\u2264\u2265].*|\d+ ?(?:\+|[-\u2013] ?\d+|[A-Za-z].*)"
#: What can only mean missing among numbers. A dash may mean zero.
_GAP = r"(?i)[?.]+|missing|unknown|n\.?a\.?|#[A-Z/0]+[!?]"
#: What typing or exporting adds to a category: spaces, control and colour codes, a full stop.
_NOISE = r"\x1b\[[\d;]*m|[\s\x00-\x1f]|\.$"
#: What people, R and pandas call a column of row ids.
_ID_NAME = r"(^|[\s_.-])(p?id|P?ID|Id|no|nr|index|row|rownames)$|[a-z]I[dD]$|^Unnamed: 0$"


def typed(column: pd.Series, notation: Notation, *, is_categorical: bool) -> pd.Series:
    """Return floats or text."""
    if is_numeric_dtype(column):
        numbers = column.astype(np.float64)
        if is_categorical and numbers.nunique() < column.nunique():  # too long for a float
            return _as_text(column)
        if is_categorical:
            return _as_text(numbers.map("{:.17g}".format, na_action="ignore"))
        if len(rows := numbers.index[np.isinf(numbers)]):
            text = f"is infinite in data row {rows[0]}. If that means missing, pass --na-values"
            raise _doubt(column, f"{text} {numbers[rows[0]]}.")
        return numbers
    if not is_categorical and column.dtype != "category":
        # As objects, so that patterns follow Python's rules for letters and not Arrow's.
        cells = column.dropna().astype("str").astype(object)
        is_number = notation.numbers(column.dropna()).notna()
        _refuse_dates(cells)
        notation.refuse_other_marks(cells, is_number)
        _refuse_flawed_numbers(cells, is_number)
        _refuse_two_spellings(cells.drop_duplicates())
    return _as_text(column)


def _as_text(column: pd.Series) -> pd.Series:
    """Gaps stay gaps, where pandas 2 would spell them "nan" or "None"."""
    return column.astype("str").where(column.notna())


def refuse_row_ids(values: pd.Series, *, is_named: bool, needs_labels: bool) -> None:
    """``is_named`` says that the user asked for this very column.

    ``needs_labels`` says that no other column labels the rows, so that this one could.
    """
    present, keep = values.dropna(), "--categorical"
    if len(present) < 10 or not present.is_unique:  # a few values all differ by chance
        return
    if is_numeric_dtype(present):
        is_a_run, keep = present.max() - present.min() == len(present) - 1, "--features"
        if is_named or (present % 1).any() or not (is_a_run or re.search(_ID_NAME, values.name)):
            return
    text = f"looks like row ids: every value differs. To predict from it, name it in {keep}"
    if needs_labels and not is_named and len(present) == len(values):
        raise _doubt(values, f"{text}; to keep it out of reports, in --drop.", id=values.name)
    raise _doubt(values, f"{text}.")


def _doubt(column: pd.Series, text: str, **remedy: str) -> Doubt:
    """Unless a reading is safe, suggest doing without the column: that invents no value."""
    return Doubt(f"Column {column.name!r} {text}", **(remedy or {"drop": column.name}))


def _refuse_dates(cells: pd.Series) -> None:
    if len(dates := cells[cells.str.fullmatch(f"{_DATE}|{_MONTH}")]) >= len(cells) / 2:
        text = f"holds dates, such as {dates.iloc[0]!r}. To use them, turn them into numbers"
        raise _doubt(cells, f"{text} or name the column in --categorical.")


def _refuse_flawed_numbers(cells: pd.Series, is_number: pd.Series) -> None:
    """A column of numbers with a flaw would otherwise become one category per value."""
    is_first, stray = ~cells.duplicated(), cells[~is_number]
    if is_few := has_few_values(cells):
        stray = stray[~(stray.str.fullmatch(_BAND) & stray.duplicated(keep=False))]
        share = is_number[is_first].mean()
    else:
        share = max(is_number.mean(), (is_number | cells.str.fullmatch(_DRESSED))[is_first].mean())
    if share < 0.5 or stray.empty:
        return
    text = f"holds numbers, but also {stray.iloc[0]!r} in data row {stray.index[0]}."
    if stray.str.fullmatch(_GAP).all():
        text += " That seems to mean missing, here and in any other column."
        raise _doubt(cells, text, na_values=stray.iloc[0])
    text += " Correct it, or pass --na-values if it means missing."
    if is_few and stray.duplicated(keep=False).all():
        raise _doubt(cells, f"{text} It may be a category.", categorical=cells.name)
    raise _doubt(cells, f"{text} If these are codes, name the column in --categorical.")


def _refuse_two_spellings(distinct: pd.Series) -> None:
    keys = distinct.str.normalize("NFKC").str.casefold().str.replace(_NOISE, "", regex=True)
    if keys.duplicated().any():
        first, second = distinct[keys == keys[keys.duplicated()].iloc[0]].iloc[:2]
        text = f"holds both {first!r} and {second!r}. Spell them alike"
        raise _doubt(distinct, f"{text}, or name the column in --categorical if they differ.")
