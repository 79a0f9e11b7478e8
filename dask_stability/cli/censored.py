"""What ``--time`` and ``--horizon`` make of the target: an event, or the end of follow-up."""

import re
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from dask_stability.errors import InputError
from dask_stability.inputs.follow_up import EVENT_STATUS, FollowUp, as_horizon
from dask_stability.inputs.labels import conventional_event

_MOST_STATUSES = 10  # more than this are no ways for follow-up to end
#: In such a column, 1 means censored in some trials and the event in others.
_ABOUT_CENSORING = r"(?i)(?<![a-z])(cens|cnsr)|alive|surviv"


def check_options(time: str | None, horizon: float | None, task: str | None) -> None:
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


def settle_event(status: pd.Series, named: Any) -> Any:
    """The status that is the event; every other one is a censoring."""
    if named is not None:
        return named
    event = conventional_event(statuses(status))
    if event is None or re.search(_ABOUT_CENSORING, str(status.name)):
        raise InputError(
            f"Column {status.name!r} holds {statuses(status)}, and which is the event is not "
            "clear. Name it with --event; all other rows count as censored."
        )
    return event


def outcome(status: pd.Series, time: pd.Series, *, event: Any, horizon: float) -> pd.DataFrame:
    """The event and the time, as an audit takes them."""
    y = pd.concat([(status == event).astype(bool), time], axis=1)
    FollowUp.read("the table", y).check_horizon(f"column {time.name!r}", horizon)
    y.attrs[EVENT_STATUS] = f"{status.name} = {event}"
    return y
