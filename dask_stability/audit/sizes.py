"""The training sizes of a curve: the default ones, and the check of the user's own."""

from itertools import pairwise
from math import ceil
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from dask_stability.errors import InputError
from dask_stability.resampling.halves import Units

#: Two halves of this share leave a fifth of the rows at which to compare them.
_LARGEST_SHARE = 0.4
_N_DEFAULT_SIZES = 4
_WIDEST_SPAN, _NARROWEST_SPAN = 8, 1.5  # of the default sizes: the largest over the smallest


class _Needs(NamedTuple):
    """What a half is to hold on average."""

    rows: int
    clusters: int
    of_rarer_class: int


#: With two of the rarer class, up to a quarter of the pairs are dealt again.
_LEAST = _Needs(rows=5, clusters=2, of_rarer_class=2)
#: Enough for a model's own five folds, and for about 1% of the pairs to be dealt again.
_BY_DEFAULT = _Needs(rows=20, clusters=5, of_rarer_class=5)


def settle_sizes(sizes: Any, units: Units, *, holds_rows_out: bool) -> list[int]:
    """Return the sizes to try, rising; ``holds_rows_out`` unless there are other points."""
    if sizes is None:
        return _default(units)
    chosen = _whole_numbers(sizes, units.n_rows)
    largest = _largest(units) if holds_rows_out else _rows_in(units.count // 2, units)
    least, reason = _smallest(_LEAST, units)
    if least > largest:
        raise InputError(_too_little(units, least, reason, largest))
    if chosen[-1] > largest:
        rest = " and leave a fifth to compare them on" if holds_rows_out else ""
        raise InputError(
            f"sizes may be at most {largest:,}, as two disjoint halves must come out of "
            f"{_whole(units)}{rest}; got {chosen[-1]:,}. required_sample_size extrapolates to "
            "larger sizes."
        )
    if chosen[0] < least:
        raise InputError(f"sizes must be at least {least:,}, {reason}; got {chosen[0]:,}.")
    return chosen


def _default(units: Units) -> list[int]:
    largest = _largest(units)
    least, reason = _smallest(_BY_DEFAULT, units)
    if least * _NARROWEST_SPAN > largest:
        may_choose = _smallest(_LEAST, units)[0] < largest
        advice = " To try smaller halves all the same, pass sizes=." if may_choose else ""
        raise InputError(_too_little(units, least, reason, largest) + advice)
    sizes = np.geomspace(max(least, largest / _WIDEST_SPAN), largest, _N_DEFAULT_SIZES)
    return [round(size) for size in sizes.tolist()]


def _whole_numbers(sizes: Any, n_rows: int) -> list[int]:
    listed = list(sizes) if np.iterable(sizes) and not isinstance(sizes, str) else []
    if not listed:
        raise InputError(f"sizes must list numbers of rows, such as [50, 100, 200]; got {sizes!r}.")
    for size in listed:
        if isinstance(size, float | np.floating) and 0 < size < 1:
            raise InputError(
                f"sizes are numbers of rows, not fractions of the data; got {size:g}. That share "
                f"of {n_rows:,} rows is {round(size * n_rows):,}."
            )
        is_whole = isinstance(size, float | np.floating) and float(size).is_integer()
        if isinstance(size, bool) or not (isinstance(size, Integral) or is_whole):
            raise InputError(f"sizes must be whole numbers of rows; got {size!r}.")
    chosen = [int(size) for size in listed]
    for size, following in pairwise(chosen):
        if following <= size:
            fault = "is repeated" if following == size else f"comes after {size:,}"
            raise InputError(f"sizes must rise, but {following:,} {fault}.")
    return chosen


def _rows_in(n_units: int, units: Units) -> int:
    return n_units * units.n_rows // units.count


def _largest(units: Units) -> int:
    """In whole units, so that no deal takes more than its share."""
    return _rows_in(int(_LARGEST_SHARE * units.count), units)


def _smallest(needs: _Needs, units: Units) -> tuple[int, str]:
    """The least size that meets the needs, and the need that decides it."""
    limits = {"to fit a model to": needs.rows}
    if units.are_clusters:
        reason = f"for a half to hold {needs.clusters} groups"
        limits[reason] = ceil(needs.clusters * units.n_rows / units.count)
    if (n_rarer := units.n_of_rarer_class()) is not None:
        which = "groups" if units.are_clusters else "rows"
        reason = (
            f"for a half to expect {needs.of_rarer_class} of the {n_rarer:,} {which} that have "
            "the rarer outcome"
        )
        limits[reason] = ceil(needs.of_rarer_class * units.n_rows / max(n_rarer, 1))
    reason = max(limits, key=limits.__getitem__)
    return limits[reason], reason


def _whole(units: Units) -> str:
    rows = f"{units.n_rows:,} rows"
    return f"{rows} in {units.count:,} groups" if units.are_clusters else rows


def _too_little(units: Units, least: int, reason: str, largest: int) -> str:
    return (
        f"The {_whole(units)} are too few for a curve: sizes would start at {least:,} rows, "
        f"{reason}, and disjoint halves end at {largest:,}."
    )
