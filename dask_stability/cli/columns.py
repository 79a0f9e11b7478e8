"""Decide whether a column holds numbers or categories, and stop where that is in doubt."""

import re

import numpy as np
import pandas as pd
from pandas.api.types import is_float_dtype, is_numeric_dtype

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
#: What can only mean missing, in any case and any brackets. A dash may mean zero.
_GAP = (
    r"(?i)[?.]+|#[A-Z/0]+[!?]|[\[(<]?(?:missing|unknown|unk|null|nan|n[./]?a\.?|no data"
    r"|not[ _](?:available|applicable|assessed|done|evaluated|known|recorded|reported))[\])>]?"
)
#: What typing or exporting adds to a category: spaces, control and colour codes, a full stop.
_NOISE = r"\x1b\[[\d;]*m|[\s\x00-\x1f]|\.$"
#: What people and R call a column of row ids.
_ID_NAME = r"(^|[\s_.-])(p?id|P?ID|Id|no|nr|mrn|MRN|record|index|row|rownames)$|[a-z]I[dD]$"
_MANY = 10  # fewer different values may be marks, or differ by chance


def typed(column: pd.Series, notation: Notation, *, is_categorical: bool) -> pd.Series:
    """Return floats or text."""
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
        _refuse_dates(cells)
        notation.refuse_other_marks(cells, is_number)
        _refuse_flawed_numbers(cells, is_number)
        if not _is_mostly_unique(cells):
            _refuse_two_spellings(cells.drop_duplicates())
    return column.astype("str").where(column.notna())  # pandas 2 would spell a gap "nan"


def _is_mostly_unique(present: pd.Series) -> bool:
    n_alone = (~present.duplicated(keep=False)).sum()
    return bool(n_alone >= _MANY and n_alone > len(present) / 2)


def refuse_row_ids(values: pd.Series, *, is_named: bool) -> None:
    """``is_named`` says that the user asked for this very column."""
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
    """A gap may be a category of a predictor, but it is no outcome."""
    for label in y.dropna().unique():
        if re.fullmatch(_GAP, str(label)) and label not in notation.not_na:
            text = f"holds {label!r}, which seems to mean missing. If it is a class, pass --not-na."
            raise _doubt(y, text, na_values=label)


def _doubt(column: pd.Series, text: str, **remedy: str) -> Doubt:
    return Doubt(f"Column {column.name!r} {text}", **remedy)


def _refuse_dates(cells: pd.Series) -> None:
    if len(dates := cells[cells.str.fullmatch(f"{_DATE}|{_MONTH}")]) >= len(cells) / 2:
        text = f"holds dates, such as {dates.iloc[0]!r}. To use them, turn them into numbers"
        raise _doubt(cells, f"{text} or name the column in --categorical.", drop=cells.name)


def _refuse_flawed_numbers(cells: pd.Series, is_number: pd.Series) -> None:
    """A column of numbers with a flaw would otherwise become one category per value."""
    gaps, stray = cells[cells.str.fullmatch(_GAP)], cells[~is_number]
    is_first = ~cells.duplicated() & ~cells.isin(gaps)
    if is_few := has_few_values(cells):
        stray = stray[~(stray.str.fullmatch(_BAND) & stray.duplicated(keep=False))]
        share = is_number[is_first].mean()
    else:
        share = max(is_number.mean(), (is_number | cells.str.fullmatch(_DRESSED))[is_first].mean())
    if stray.empty or not share >= 0.5:
        return
    first = stray if gaps.empty else gaps
    text = f"holds numbers, but also {first.iloc[0]!r} in data row {first.index[0]}."
    if len(gaps):
        text += " That seems to mean missing, here and in any other column."
        raise _doubt(cells, text, na_values=gaps.iloc[0])
    text += " Correct it, or pass --na-values if it means missing."
    if is_few and stray.duplicated(keep=False).all():
        raise _doubt(cells, f"{text} It may be a category.", categorical=cells.name)
    # A mark or two, whatever they mean, are no reason to lose a predictor.
    remedy = {"drop": cells.name} if stray.nunique() >= _MANY else {}
    raise _doubt(cells, f"{text} If these are codes, name the column in --categorical.", **remedy)


def _refuse_two_spellings(distinct: pd.Series) -> None:
    keys = distinct.str.normalize("NFKC").str.casefold().str.replace(_NOISE, "", regex=True)
    if keys.duplicated().any():
        first, second = distinct[keys == keys[keys.duplicated()].iloc[0]].iloc[:2]
        text = f"holds both {first!r} and {second!r}. Spell them alike"
        raise _doubt(distinct, f"{text}, or name the column in --categorical if they differ.")
