"""The order in time of periods, such as months, however they are written."""

from typing import Any

import numpy as np
import pandas as pd

from dask_stability.errors import InputError
from dask_stability.study.plan import Array

_QUARTER = r"\d{4}\W?[QH]\d"  # these sort as text
#: Dates and months, once a space stands for each separator.
_DATE_FORMATS = (
    *("%Y %m %d", "%d %m %Y", "%m %d %Y", "%y %m %d", "%d %m %y", "%m %d %y", "%Y %m", "%m %Y"),
    *("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y", "%d%b%Y"),
    *("%b %Y", "%B %Y", "%b %y", "%Y %b"),
)


def in_time_order(groups: Any) -> Array:
    """Number each row's period, from the earliest."""
    periods = pd.DataFrame(groups).iloc[:, 0]
    if isinstance(periods.dtype, pd.CategoricalDtype) and not periods.cat.ordered:
        periods = periods.astype(periods.cat.categories.dtype)
    codes, labels = pd.factorize(periods, sort=True)
    if pd.api.types.infer_dtype(labels) != "string":
        return np.asarray(codes)
    return np.asarray(_ranks_of_texts(pd.Series(labels))[codes])


def _ranks_of_texts(periods: pd.Series) -> Array:
    """Every reading that fits all the periods, and keeps them apart, must give the same order."""
    spaced = periods.str.replace(r"[-/., ]+", " ", regex=True)
    readings = [
        pd.to_numeric(periods, errors="coerce"),
        periods.where(periods.str.fullmatch(_QUARTER)),
        pd.to_datetime(periods, format="ISO8601", errors="coerce", utc=True),
        *(pd.to_datetime(spaced, format=form, errors="coerce") for form in _DATE_FORMATS),
    ]
    orders = {tuple(times.argsort()) for times in readings if times.nunique() == len(times)}
    if len(orders) != 1:
        why = "can be read as dates in two ways" if orders else "are not all dates or numbers"
        raise InputError(
            f"groups has no clear order in time: its values, such as {periods.iloc[0]!r}, {why}. "
            "Write them as 2024-01-31, as 2024-01 or as numbers."
        )
    return np.argsort(orders.pop())
