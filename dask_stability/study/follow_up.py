"""Censored times to an event, perhaps among competing ones, and their weights at a horizon."""

import re
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from dask_stability.errors import InputError, warn
from dask_stability.study import tables
from dask_stability.study.plan import Array
from dask_stability.study.tables import Table

#: Rows censored at the very horizon are left out, as other software leaves them. But follow-up is
#: often cut off there. Beyond this ratio to the rows that last longer, they count as free of the
#: event, which is as unbiased and much less noisy.
_MOST_ENDING_THERE = 0.1
#: Whoever turns a status into booleans may say, under this key of ``y.attrs``, what they stand for:
#: a dict of ``event_status`` and perhaps ``censored_statuses``, as text for a report.
EVENT_STATUS = "dask_stability.event_status"
COMPETING = (
    "A competing event, such as death from another cause, is not censoring: counted as that, it "
    "makes the risks too high."
)
MOST_STATUSES = 10  # more than this are no ways for follow-up to end
#: The statuses that say by themselves that a row was censored, in lower case.
_CENSORED = "0", "0.0", "false", "censor", "censored", "censoring"
_LIKE_CENSORING = re.compile(r"alive|censor|lost|withdr", re.I)
#: In a column of such a name, 1 means censored in some studies and the event in others.
_ABOUT_CENSORING = re.compile(
    r"(?<![a-z])(cens|lost|no.?event)|(?<!un)censor|cens\d*$|cnsr|alive|surviv|free$", re.I
)
#: The fields of scikit-survival's own GBSG2 and AIDS data, where True is known to be the event.
_PUBLISHED_FIELDS = ("cens", "time"), ("censor", "time")
_FORMS = "a scikit-survival array, or a DataFrame of two columns: the status and the time"
_ROUNDING = 1e-10  # of a product of many shares, which may be exactly a half


class Statuses(NamedTuple):
    """What the values of a status column mean, where the caller has named the event."""

    column: Any  # its label
    event: Any
    censored: Any
    competing: tuple[Any, ...]

    @classmethod
    def of(cls, name: str, y: Table, event: Any) -> Self:
        """Every value but the event and a plain censoring is a competing event."""
        columns = _two_columns(name, y)
        found = {label: _distinct(name, column) for label, column in columns.items()}
        found = {label: own for label, own in found.items() if len(own) <= MOST_STATUSES}
        is_text = {label: isinstance(own[0], str | bool) for label, own in found.items()}
        labels = [label for label in found if is_text[label]] or list(found)
        if len(labels) > 1:  # the times are few too
            labels = [label for label in labels if event in found[label] and 0 in found[label]]
        if len(labels) != 1:
            raise InputError(
                f"It is not clear which column of {name} is the status, with up to "
                f"{MOST_STATUSES} values. Give it as text, with 'censored' for the censored rows."
            )
        [label] = labels
        event = tables.as_class("event", event, found[label])
        # A category that no row has can still say that none is censored.
        known = found[label] + list(getattr(columns[label].dtype, "categories", []))
        censored = {value for value in known if says_censored(value)} - {event}
        if len(censored) != 1:
            raise InputError(
                f"In {name}, {label!r} holds {found[label]}, and which of these means censored is "
                "not clear. Code the censored rows as 0 or 'censored'; every other status is then "
                "the event, or competes with it."
            )
        competing = tuple(value for value in found[label] if value not in {event, *censored})
        if doubtful := [value for value in competing if _LIKE_CENSORING.match(str(value))]:
            warn(
                f"In {name}, the status {doubtful[0]!r} is taken for a competing event, after "
                "which the event cannot happen. If those rows were only no longer followed, code "
                f"them as {next(iter(censored))!r}."
            )
        return cls(label, event, censored.pop(), competing)

    def causes(self, name: str, status: Array) -> Array:
        """0 where a row was censored, 1 for the event, and from 2 on for the competing events."""
        known = [self.censored, self.event, *self.competing]
        values, at = np.unique(status, return_inverse=True)
        if strangers := [value for value in values.tolist() if value not in known]:
            raise InputError(
                f"{name} holds the status {strangers[0]!r}, which is none of the training data's: "
                f"{known}. Recode or drop those rows."
            )
        return np.asarray(np.array([known.index(value) for value in values.tolist()])[at])


def _distinct(name: str, column: Any) -> list[Any]:
    return list(np.unique(tables.plain_values(name, column)).tolist())


class FollowUp(NamedTuple):
    """How long each row was followed, and whether that ended in the event or a competing one."""

    time: Array
    had_event: Array
    competing: Array | None = None  # 0, or from 1 on the number of the row's competing event

    @classmethod
    def read(cls, name: str, y: Table, statuses: Statuses | None = None) -> Self:
        """Without ``statuses``, one column must be of booleans, or of 0 and 1."""
        columns = {
            label: tables.plain_values(name, column)
            for label, column in _two_columns(name, y).items()
        }
        label = _event_column(name, columns) if statuses is None else statuses.column
        if label not in columns:
            raise InputError(f"{name} has no column {label!r}, as the training data's status is.")
        status = columns.pop(label)
        [time] = columns.values()
        if time.dtype.kind not in "iuf" or not np.isfinite(time).all():
            raise InputError(f"The times in {name} must be finite numbers.")
        if time.min() < 0:
            raise InputError(
                f"{name} has {np.sum(time < 0)} negative time(s), the first at position "
                f"{np.argmax(time < 0)}. Times count from the start of follow-up."
            )
        if statuses is None:
            return cls(time.astype(np.float64), status.astype(bool))
        causes = statuses.causes(name, status)
        competing = np.maximum(causes - 1, 0) if statuses.competing else None
        return cls(time.astype(np.float64), causes == 1, competing)

    def at(self, rows: Array) -> Self:
        competing = None if self.competing is None else self.competing[rows]
        return type(self)(self.time[rows], self.had_event[rows], competing)

    @property
    def is_censored(self) -> Array:
        return (
            ~self.had_event if self.competing is None else ~self.had_event & (self.competing == 0)
        )

    def by_cause(self) -> list[Self]:
        """The event, then each competing one that occurs, with every other end as a censoring."""
        others: Any = [] if self.competing is None else np.setdiff1d(self.competing, [0])
        causes = [self.had_event, *(self.competing == number for number in others)]
        return [type(self)(self.time, had_event) for had_event in causes]

    def happened_by(self, horizon: float) -> Array:
        return np.asarray(self.had_event & (self.time <= horizon))

    def _ended_by(self, horizon: float) -> Array:
        """Which rows had the event or a competing one, either of which settles their outcome."""
        return np.asarray(~self.is_censored & (self.time <= horizon))

    def check_horizon(self, name: str, horizon: float) -> None:
        """Both outcomes must be seen: the event by then, and lasting until then without it."""
        if not self.had_event.any():
            raise InputError(f"{name} has no events: no row's follow-up ends in the event.")
        happened = self.happened_by(horizon)
        if not happened.any():
            raise InputError(
                f"{name} has no event by horizon={horizon:g}: the first is at "
                f"{self.time[self.had_event].min():g}. Give the horizon in the units of the times."
            )
        self.check_reach(name, horizon)

    def check_reach(self, name: str, horizon: float) -> None:
        """Some row must last until the horizon without the event."""
        if not (self.time[~self._ended_by(horizon)] >= horizon).any():
            raise InputError(
                f"horizon={horizon:g} is beyond the follow-up of {name}, which ends at "
                f"{self.time.max():g}. Choose a time at which some rows are still at risk."
            )

    def censoring_weights(self, horizon: float, weights: Array) -> Array:
        """One over the chance that a row's outcome at the horizon was seen; 0 if it was not.

        An event comes before a censoring at the same time, so the chance of seeing one is the
        Kaplan-Meier estimate of staying uncensored until *just before* it. The weighted share of
        events is then exactly the Kaplan-Meier risk, or with competing events Aalen-Johansen's.
        """
        ended, lasts = self._ended_by(horizon), self.time > horizon
        ends_there = ~ended & (self.time == horizon)
        counts_those = weights @ ends_there > _MOST_ENDING_THERE * (weights @ lasts)
        times, uncensored = self._uncensored(weights)
        to_horizon = times.searchsorted(horizon, side="left" if counts_those else "right")
        n_passed = np.where(ended, times.searchsorted(self.time), to_horizon)
        is_seen = (ended | lasts | (ends_there & counts_those)) & (weights > 0)
        chances = np.append(1, uncensored)[n_passed]
        return np.divide(1, chances, out=np.zeros(len(chances)), where=is_seen)

    def median(self, weights: Array) -> float:
        """The median follow-up, by reverse Kaplan-Meier; infinite if it is not reached."""
        times, uncensored = self._uncensored(weights)
        is_reached = (uncensored < 0.5) | np.isclose(uncensored, 0.5, rtol=0, atol=_ROUNDING)
        return float(times[is_reached].min(initial=np.inf))

    def _uncensored(self, weights: Array) -> tuple[Array, Array]:
        """Each distinct time, and the Kaplan-Meier chance of staying uncensored beyond it."""
        times, codes = np.unique(self.time, return_inverse=True)
        censored = np.bincount(codes, weights * self.is_censored)
        ending = np.bincount(codes, weights)
        from_then_on = np.cumsum(ending[::-1])[::-1]
        later = np.append(from_then_on[1:], 0)
        stays = np.divide(later, later + censored, out=np.ones(len(times)), where=censored > 0)
        return times, np.cumprod(stays)

    def as_records(self) -> Array:
        """As scikit-survival takes them."""
        records = np.empty(len(self.time), [("event", bool), ("time", np.float64)])
        records["event"], records["time"] = self.had_event, self.time
        return records


def says_censored(status: Any) -> bool:
    return str(status).lower() in _CENSORED


def may_flag_censoring(column_name: Any) -> bool:
    """Whether the name of a status leaves it open that 1 means censored."""
    return _ABOUT_CENSORING.search(str(column_name)) is not None


def check_names_the_event(name: str, y: Table, statuses: Statuses | None) -> None:
    """Refuse outcomes that `FollowUp.read` accepts, if their event may be a flag for censoring."""
    columns, is_frame = _two_columns(name, y), isinstance(y, pd.DataFrame)
    is_published = is_records(y) and y.dtype[0].kind == "b" and tuple(columns) in _PUBLISHED_FIELDS
    is_named = statuses is not None and isinstance(statuses.censored, str)
    if (is_frame and EVENT_STATUS in y.attrs) or is_published or is_named:
        return
    plain = {label: tables.plain_values(name, column) for label, column in columns.items()}
    label = _event_column(name, plain) if statuses is None else statuses.column
    if may_flag_censoring(label):
        raise InputError(
            f"In {name}, 1 or True in {label!r} could mean the event, or that the row was "
            f"censored. Put a column named 'event' in its place: y[{label!r}] == 0 if it marks "
            f"the censored rows, or y[{label!r}] == 1 if it marks the events."
        )


def _event_column(name: str, columns: dict[Any, Array]) -> Any:
    """The label of the column of booleans; or failing any, of that of only 0 and 1."""
    labels = [label for label, column in columns.items() if column.dtype == bool] or [
        label
        for label, column in columns.items()
        if column.dtype.kind != "U" and np.isin(column, [0, 1]).all()
    ]
    if len(labels) != 1:
        raise InputError(
            f"{'Both columns' if labels else 'Neither column'} of {name} could be the event. "
            "Make the event a column of booleans, True where it was seen and False where the "
            f"row was censored; with R's coding as 1 and 2, that is status == 2. {COMPETING} "
            "For competing risks, code the censored rows as 0, and name the event with event=."
        )
    return labels[0]


def _two_columns(name: str, y: Table) -> dict[Any, Any]:
    """By their labels; or by their positions, if a DataFrame's labels are the same."""
    columns = {}
    if isinstance(y, pd.DataFrame):
        labels = y.columns if y.columns.is_unique else range(y.shape[1])
        columns = {label: y.iloc[:, at] for at, label in enumerate(labels)}
    elif isinstance(y, np.ndarray):
        columns = {label: y[label] for label in y.dtype.names or ()}
    if len(columns) != 2:
        raise InputError(f"With a horizon, {name} must be {_FORMS}.")
    if any(column.dtype.kind in "mM" for column in columns.values()):
        raise InputError(f"The times in {name} must be numbers, such as (end - start).dt.days.")
    return columns


def is_records(y: Table) -> bool:
    """Whether these are scikit-survival's outcomes: a status, of booleans or causes, and a time."""
    names = y.dtype.names if isinstance(y, np.ndarray) else None
    return len(names or ()) == 2 and y.dtype[0].kind in "biu"


#: One time, or several that make a dimension of the results.
Horizon = float | tuple[float, ...]


def as_horizon(horizon: Any) -> Horizon:
    given = np.asarray(horizon, object)
    times = np.atleast_1d(given).tolist()
    are_numbers = all(isinstance(time, Real) and not isinstance(time, bool) for time in times)
    if not (times and are_numbers and all(0 < time < np.inf for time in times)):
        raise InputError(
            "horizon must be a positive number, or a list of them, in the units of the times; got "
            f"{horizon!r}."
        )
    if len(set(times)) < len(times):
        raise InputError(f"horizon holds a time twice: {horizon!r}.")
    return tuple(map(float, times)) if given.ndim else float(times[0])
