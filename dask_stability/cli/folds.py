"""From ``--cv`` to an audit's folds, with any periods in their order in time."""

import re
from typing import Any

import pandas as pd
from pandas.api.types import is_numeric_dtype
from sklearn.model_selection import TimeSeriesSplit

from dask_stability.errors import InputError, check_count

_N_WINDOWS = 5  # scikit-learn's
_QUARTER = r"\d{4}\W?[QH]\d"  # these sort as text
#: Dates and months, once a space stands for each separator.
_DATE_FORMATS = (
    *("%Y %m %d", "%d %m %Y", "%m %d %Y", "%y %m %d", "%d %m %y", "%m %d %y", "%Y %m", "%m %Y"),
    *("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y", "%d%b%Y"),
    *("%b %Y", "%B %Y", "%b %y", "%Y %b"),
)


def parse_cv(text: str) -> Any:
    if text in ("auto", "none"):
        return None if text == "none" else text
    if text.isdecimal():
        return int(text)
    if found := re.fullmatch(r"time(?::(\d+))?", text):
        return TimeSeriesSplit(check_count("N in --cv time:N", int(found[1] or _N_WINDOWS), 2))
    raise InputError(f"--cv takes auto, none, a number of folds, time or time:N; got {text!r}.")


def groups_for(cv: Any, groups: pd.Series | None, n_rows: int) -> pd.Series | None:
    """Folds in time order need enough periods, and their order."""
    if not isinstance(cv, TimeSeriesSplit):
        return groups
    count, noun = (n_rows, "rows") if groups is None else (groups.nunique(), "periods in --groups")
    if count <= cv.n_splits:
        raise InputError(
            f"--cv time:{cv.n_splits} needs at least {cv.n_splits + 1} {noun}, and there are "
            f"{count}. Ask for fewer windows, with --cv time:N."
        )
    if groups is None or is_numeric_dtype(groups) or getattr(groups.dtype, "ordered", False):
        return groups
    texts = groups.astype("str")
    return texts.astype(pd.CategoricalDtype(_in_time_order(texts.drop_duplicates()), ordered=True))


def _in_time_order(periods: pd.Series) -> list[str]:
    """Every reading that fits all the periods, and keeps them apart, must give the same order."""
    spaced = periods.str.replace(r"[-/., ]+", " ", regex=True)
    readings = [
        pd.to_numeric(periods, errors="coerce"),
        periods.where(periods.str.fullmatch(_QUARTER)),
        pd.to_datetime(periods, format="ISO8601", errors="coerce", utc=True),
        *(pd.to_datetime(spaced, format=form, errors="coerce") for form in _DATE_FORMATS),
    ]
    orders = {
        tuple(periods.iloc[times.argsort()]) for times in readings if times.nunique() == len(times)
    }
    if len(orders) != 1:
        why = "can be read as dates in two ways" if orders else "are not all dates or numbers"
        raise InputError(
            f"--cv time needs the order of --groups, but the values of {periods.name!r}, such as "
            f"{periods.iloc[0]!r}, {why}. Write them as 2024-01-31, as 2024-01 or as numbers."
        )
    return list(orders.pop())
