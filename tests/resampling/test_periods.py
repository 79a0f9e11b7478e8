"""Periods are put in their order in time, however they are written."""

import pandas as pd
import pytest

import dask_stability as dst
from dask_stability.study.periods import in_time_order

MONTHS = pd.date_range("2019-08-13", periods=15, freq="31D")


@pytest.mark.parametrize(
    "periods",
    [
        *(MONTHS.strftime(form) for form in ("%d/%m/%Y", "%m.%d.%Y", "%b %Y", "%Y-%m", "%F %T")),
        [f"2020.{month}" for month in range(1, 13)],
        ["2019Q4", "2020Q1", "2020Q2"],
        ["9", "10", "11"],
    ],
)
def test_periods_that_are_text_keep_their_order_in_time(periods):
    groups = pd.Series(sorted(periods, reverse=True) * 2)
    assert [periods[rank] for rank in in_time_order(groups)] == groups.tolist()


def test_a_date_that_has_two_readings_is_refused():
    groups = pd.Series(["01/02/2020", "02/01/2020", "03/03/2020"])
    with pytest.raises(dst.InputError, match="two ways"):
        in_time_order(groups)
