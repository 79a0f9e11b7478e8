"""Decide whether a column holds numbers or categories, and stop where that is in doubt."""

import re
import unicodedata

import numpy as np
import pandas as pd
from pandas.api.types import is_bool_dtype, is_numeric_dtype, is_string_dtype

from dask_stability.errors import InputError

_COMMA_NUMBER = r"[-+]?[\d.]*,\d+(?:[eE][-+]?\d+)?"
_DATE = r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}(?:[ T].*)?"
#: Digits dressed with signs, brackets, separators, a currency or a short unit.
_DRESSED_NUMBER = (
    r"[^\w]*(?:[A-Z]{3} )?[\d.,' \u00a0\u202f\u2019]*\d(?:[eE][-+]?\d+)?[^\w]*(?: ?[A-Za-z]{1,3})?"
)
#: What typing or exporting adds to a category: spaces, control and colour codes, a full stop.
_NOISE = r"\x1b\[[\d;]*m|[\s\x00-\x1f]|\.$"
_TOTALS = "total", "totals", "grand total", "sum"
_ID_NAME = re.compile(r"(^|[\s_.-])(id|ID|Id|no|nr|index|row|rownames)$|[a-z]I[dD]$|^Unnamed: 0$")


def trimmed(column: pd.Series) -> pd.Series:
    """Text without surrounding space, with accents spelled one way, and blank as missing."""
    if not is_string_dtype(column.dropna()) or isinstance(column.dtype, pd.CategoricalDtype):
        return column
    return column.map(
        lambda text: unicodedata.normalize("NFC", text).strip() or None, na_action="ignore"
    )


def refuse_gaps(column: pd.Series) -> None:
    if len(gaps := column.index[column.isna()]):
        raise InputError(
            f"Column {column.name!r} has {len(gaps)} missing value(s), the first in data row "
            f"{gaps[0]}. Fill them in or remove those rows, such as a note under the table."
        )


def as_target(column: pd.Series, is_categorical: bool) -> pd.Series:
    values = _typed(column, is_categorical)
    is_whole = is_numeric_dtype(values) and not (values % 1).any() and values.abs().max() < 2**53
    return values.astype(np.int64) if is_whole else values


def as_feature(column: pd.Series, is_categorical: bool, is_named: bool) -> pd.Series:
    """Return floats or text. ``is_named`` says that the user asked for this very column."""
    values = _typed(column, is_categorical)
    if not is_categorical and _holds_row_ids(values, is_named):
        keep = "name it in --features" if is_numeric_dtype(values) else "pass --categorical"
        raise InputError(
            f"Column {column.name!r} looks like row ids: every value is different. Leave it out "
            f"with --drop {column.name!r} or --features; to use it all the same, {keep}."
        )
    return values


def _holds_row_ids(values: pd.Series, is_named: bool) -> bool:
    present = values.dropna()
    if len(present) < 10 or not present.is_unique:
        return False
    if not is_numeric_dtype(present):
        return True
    if is_named or (present % 1).any():
        return False
    is_a_run = present.max() - present.min() == len(present) - 1
    return bool(is_a_run or _ID_NAME.search(str(values.name)))


def _typed(column: pd.Series, is_categorical: bool) -> pd.Series:
    if is_numeric_dtype(column) and not is_bool_dtype(column):
        numbers = column.astype(np.float64)
        if is_categorical:
            return numbers.map("{:.17g}".format, na_action="ignore").astype("str")
        if len(infinite := numbers.index[np.isinf(numbers)]):
            raise InputError(
                f"Column {column.name!r} is infinite in data row {infinite[0]}. Pass "
                "--na-values inf."
            )
        return numbers
    text = column.astype(object).map(str, na_action="ignore").astype("str")
    if is_categorical or isinstance(column.dtype, pd.CategoricalDtype):
        return text
    numbers = pd.to_numeric(text, errors="coerce").astype(np.float64)
    if numbers.count() == text.count():  # numbers that were padded, or stored as text
        return _typed(numbers, False)
    _refuse_doubtful_text(text.dropna(), numbers.dropna())
    return text


def _refuse_doubtful_text(text: pd.Series, numbers: pd.Series) -> None:
    """A column of numbers with a flaw would otherwise become one category per value."""
    name, others = repr(text.name), text.drop(numbers.index)
    or_else = f"If these are categories, pass --categorical {name}."
    if text.str.fullmatch(_DATE).mean() >= 0.5:
        raise InputError(
            f"Column {name} holds dates, such as {text.iloc[0]!r}. Turn them into numbers, or "
            f"pass --drop {name}. {or_else}"
        )
    distinct = text.drop_duplicates()
    looks_numeric = distinct.str.fullmatch(_DRESSED_NUMBER) | distinct.index.isin(numbers.index)
    if looks_numeric.mean() >= 0.5 or len(numbers) >= 0.5 * len(text):
        stray = others[~others.str.fullmatch(_COMMA_NUMBER)]
        if len(stray) < len(others):
            example = others.drop(stray.index).iloc[0]
            raise InputError(
                f"Column {name} holds {example!r}. If that is a decimal comma, pass --decimal ','; "
                "if it separates thousands, --thousands ','."
                + (
                    f" It also holds {stray.iloc[0]!r} in data row {stray.index[0]}."
                    if len(stray)
                    else ""
                )
            )
        raise InputError(
            f"Column {name} holds numbers, but also {stray.iloc[0]!r} in data row "
            f"{stray.index[0]}. "
            f"Correct it, or pass --na-values {stray.iloc[0]!r} if it means missing. {or_else}"
        )
    keys = distinct.str.normalize("NFKC").str.casefold().str.replace(_NOISE, "", regex=True)
    if keys.duplicated().any():
        first, second = distinct[keys == keys[keys.duplicated()].iloc[0]].iloc[:2]
        raise InputError(
            f"Column {name} holds both {first!r} and {second!r}. Spell them alike. {or_else}"
        )


def refuse_totals(frame: pd.DataFrame) -> None:
    """A spreadsheet's last row may sum the others, and would pass for one extreme case."""
    numbers = frame.select_dtypes("number")
    body, last = numbers.iloc[:-1], numbers.iloc[-1].astype(float)
    sums_up = np.isclose(body.sum().astype(float), last, rtol=1e-4) & (
        (body.fillna(0) != 0).sum() >= 3
    )
    is_labelled = any(str(cell).casefold().strip(":") in _TOTALS for cell in frame.iloc[-1])
    if (sums_up & (last != 0) & (last > body.max())).sum() >= 2 - is_labelled:
        raise InputError(
            f"The last row, data row {len(frame)}, is the total of the others. Remove it."
        )
