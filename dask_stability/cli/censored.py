"""What ``--time`` and ``--horizon`` make of the target: an event, or the end of follow-up."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from dask_stability.errors import InputError
from dask_stability.study.follow_up import (
    COMPETING,
    EVENT_STATUS,
    FollowUp,
    as_horizon,
    may_flag_censoring,
)
from dask_stability.study.rare import WITHHELD, common_values
from dask_stability.study.tables import conventional_event

_MOST_STATUSES = 10  # more than this are no ways for follow-up to end


def check_options(
    time: str | None, horizon: float | None, task: str | None, censored: Sequence[str]
) -> None:
    if time is None and censored:
        raise InputError("--censored needs --time and --horizon.")
    if time is None and horizon is not None:
        raise InputError("--horizon needs --time, the column that holds each row's follow-up.")
    if time is not None and horizon is None:
        raise InputError("--time needs --horizon: the time by which the risk is wanted.")
    if time is not None and task is not None:
        raise InputError("With --time, the outcome is a censored time. Leave --task out.")
    if horizon is not None:
        as_horizon(horizon)


def check_times(time: pd.Series) -> None:
    if not is_numeric_dtype(time):
        raise InputError(
            f"--time: column {time.name!r} holds text, such as {time.iloc[0]!r}. It must hold the "
            "length of each row's follow-up, as a number."
        )
    if len(rows := time.index[time < 0]):
        raise InputError(
            f"--time: column {time.name!r} is negative in data row {rows[0]}. Times count from "
            "the start of follow-up."
        )


def statuses(status: pd.Series) -> list[Any]:
    """The ways in which follow-up ended."""
    if status.nunique() > _MOST_STATUSES:
        raise InputError(
            f"Column {status.name!r} holds {status.nunique():,} different values. With --time, "
            "--target is the column that says whether the event happened."
        )
    return list(np.unique(status).tolist())


def settle_event(status: pd.Series, *, event: Any, censored: Sequence[Any]) -> Any:
    """The status that is the event, once it is sure that every other one is a censoring."""
    found = statuses(status)
    if event in censored:
        raise InputError(f"--event and --censored both name {event!r}. Change one.")
    left = [value for value in found if value not in censored]
    if not left:
        raise InputError(f"--censored names every value of {status.name!r}. Leave out the event.")
    if len(found) > 2 and len(left) > 1:
        raise InputError(
            f"Column {status.name!r} holds {found}. Name the event with --event, and each value "
            f"that is censoring with a --censored of its own. {COMPETING}"
        )
    if event is None and censored:
        return left[0]
    if event is None and not may_flag_censoring(status.name):
        event = conventional_event(found)
    if event is None:
        raise InputError(
            f"Column {status.name!r} holds {found}, and which is the event is not clear. Name it "
            "with --event, or the other with --censored."
        )
    return event


def other_statuses(status: pd.Series, event: Any) -> list[Any]:
    return [value for value in statuses(status) if value != event]


def outcome(status: pd.Series, time: pd.Series, *, event: Any, horizon: float) -> pd.DataFrame:
    """The event and the time, as an audit takes them."""
    y = pd.concat([(status == event).astype(bool), time], axis=1)
    FollowUp.read("the table", y).check_horizon(f"column {time.name!r}", horizon)
    common = common_values(status)

    def said(values: list[Any]) -> str:
        shown = (WITHHELD if isinstance(v, str) and v not in common else str(v) for v in values)
        return f"{status.name} = {' or '.join(shown)}"

    meaning = {"event_status": said([event])}
    if len(others := other_statuses(status, event)) > 1:
        meaning["censored_statuses"] = said(others)
    y.attrs[EVENT_STATUS] = meaning
    return y
