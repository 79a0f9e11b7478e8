"""Censored times to an event: their weights at a horizon, and a model's risks by then."""

import re
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from dask_stability.errors import InputError, RefitError
from dask_stability.study import tables
from dask_stability.study.parts import parts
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
    "makes the risks too high. Competing risks cannot be audited yet."
)
#: In a column of such a name, 1 means censored in some studies and the event in others.
_ABOUT_CENSORING = re.compile(
    r"(?<![a-z])(cens|lost|no.?event)|(?<!un)censor|cens\d*$|cnsr|alive|surviv|free$", re.I
)
#: The fields of scikit-survival's own GBSG2 and AIDS data, where True is known to be the event.
_PUBLISHED_FIELDS = ("cens", "time"), ("censor", "time")
_FORMS = "a scikit-survival array, or a DataFrame of two columns: the event (0 or 1) and the time"
_ROUNDING = 1e-10  # of a product of many shares, which may be exactly a half


class FollowUp(NamedTuple):
    """How long each row was followed, and whether that ended in the event."""

    time: Array
    had_event: Array

    @classmethod
    def read(cls, name: str, y: Table) -> Self:
        columns = _two_columns(y)
        if columns is None:
            raise InputError(f"With a horizon, {name} must be {_FORMS}.")
        if any(column.dtype.kind in "mM" for column in columns):
            raise InputError(f"The times in {name} must be numbers, such as (end - start).dt.days.")
        first, second = (tables.plain_values(name, column) for column in columns)
        events = _possible_events([first, second])
        if len(events) != 1:
            raise InputError(
                f"{'Both columns' if events else 'Neither column'} of {name} could be the event. "
                "Make the event a column of booleans, True where it was seen and False where the "
                "row was censored; with R's coding as 1 and 2, that is status == 2. "
                f"{COMPETING}"
            )
        time = second if events[0] is first else first
        if time.dtype.kind not in "iuf" or not np.isfinite(time).all():
            raise InputError(f"The times in {name} must be finite numbers.")
        if time.min() < 0:
            raise InputError(
                f"{name} has {np.sum(time < 0)} negative time(s), the first at position "
                f"{np.argmax(time < 0)}. Times count from the start of follow-up."
            )
        return cls(time.astype(np.float64), events[0].astype(bool))

    def happened_by(self, horizon: float) -> Array:
        return np.asarray(self.had_event & (self.time <= horizon))

    def check_horizon(self, name: str, horizon: float) -> None:
        """Both outcomes must be seen: the event by then, and lasting until then without it."""
        if not self.had_event.any():
            raise InputError(f"{name} has no events: every row is censored.")
        happened = self.happened_by(horizon)
        if not happened.any():
            raise InputError(
                f"{name} has no event by horizon={horizon:g}: the first is at "
                f"{self.time[self.had_event].min():g}. Give the horizon in the units of the times."
            )
        self.check_reach(name, horizon)

    def check_reach(self, name: str, horizon: float) -> None:
        """Some row must last until the horizon without the event."""
        if not (self.time[~self.happened_by(horizon)] >= horizon).any():
            raise InputError(
                f"horizon={horizon:g} is beyond the follow-up of {name}, which ends at "
                f"{self.time.max():g}. Choose a time at which some rows are still at risk."
            )

    def censoring_weights(self, horizon: float, weights: Array) -> Array:
        """One over the chance that a row's outcome at the horizon was seen; 0 if it was not.

        An event comes before a censoring at the same time, so the chance of seeing one is the
        Kaplan-Meier estimate of staying uncensored until *just before* it. The weighted share of
        events is then exactly the Kaplan-Meier risk.
        """
        happened, lasts = self.happened_by(horizon), self.time > horizon
        ends_there = ~happened & (self.time == horizon)
        counts_those = weights @ ends_there > _MOST_ENDING_THERE * (weights @ lasts)
        times, uncensored = self._uncensored(weights)
        to_horizon = times.searchsorted(horizon, side="left" if counts_those else "right")
        n_passed = np.where(happened, times.searchsorted(self.time), to_horizon)
        is_seen = (happened | lasts | (ends_there & counts_those)) & (weights > 0)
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
        censored = np.bincount(codes, weights * ~self.had_event)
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


def may_flag_censoring(column_name: Any) -> bool:
    """Whether the name of a status leaves it open that 1 means censored."""
    return _ABOUT_CENSORING.search(str(column_name)) is not None


def check_names_the_event(name: str, y: Table) -> None:
    """Refuse outcomes that `FollowUp.read` accepts, if their event may be a flag for censoring."""
    is_frame = isinstance(y, pd.DataFrame)
    labels = tuple(y.columns) if is_frame else y.dtype.names
    if (is_frame and EVENT_STATUS in y.attrs) or (is_records(y) and labels in _PUBLISHED_FIELDS):
        return
    columns = [tables.plain_values(name, column) for column in _two_columns(y) or ()]
    label = labels[0 if _possible_events(columns)[0] is columns[0] else 1]
    if may_flag_censoring(label):
        raise InputError(
            f"In {name}, 1 or True in {label!r} could mean the event, or that the row was "
            f"censored. Put a column named 'event' in its place: y[{label!r}] == 0 if it marks "
            f"the censored rows, or y[{label!r}] == 1 if it marks the events."
        )


def _possible_events(columns: list[Array]) -> list[Array]:
    """The columns of booleans; or failing any, those of only 0 and 1."""
    if booleans := [column for column in columns if column.dtype == bool]:
        return booleans
    numeric = (column for column in columns if column.dtype.kind != "U")
    return [column for column in numeric if np.isin(column, [0, 1]).all()]


def _two_columns(y: Table) -> list[Any] | None:
    if isinstance(y, pd.DataFrame):
        return [y.iloc[:, 0], y.iloc[:, 1]] if y.shape[1] == 2 else None
    names = y.dtype.names if isinstance(y, np.ndarray) else None
    return [y[name] for name in names] if names and len(names) == 2 else None


def is_records(y: Table) -> bool:
    """Whether these are scikit-survival's outcomes."""
    return isinstance(y, np.ndarray) and _two_columns(y) is not None and y.dtype[0].kind == "b"


def as_horizon(horizon: Any) -> float:
    is_number = isinstance(horizon, Real) and not isinstance(horizon, bool)
    if not (is_number and 0 < float(horizon) < np.inf):
        raise InputError(
            f"horizon must be one positive number, in the units of the times; got {horizon!r}."
        )
    return float(horizon)


_POINTS_AT_ONCE = 1000  # each gets a whole survival curve, as long as the training rows
#: A baseline hazard beyond this, or below its inverse, came from sums that may have overflowed.
_LARGEST_BASELINE = 1e290


def risks_by(horizon: float, model: Any, points: Table) -> Array:
    """Each point's risk by the horizon. A curve that ends before then is taken to stay level."""
    if (risks := _from_hazards(horizon, model, points)) is not None:
        return risks
    found = list[float]()
    for start in range(0, points.shape[0], _POINTS_AT_ONCE):
        rows = np.arange(start, min(start + _POINTS_AT_ONCE, points.shape[0]))
        for survival in model.predict_survival_function(tables.take(points, rows)):
            if not callable(survival):
                raise RefitError(
                    "its predict_survival_function does not give one function of time per point; "
                    "wrap it in a FunctionModel that gives the risk by the horizon"
                )
            end = survival.x[-1] if hasattr(survival, "x") else np.inf
            found.append(1 - float(survival(min(horizon, end))))
    return np.array(found)


def proportional_risks(baseline: float, scores: Array) -> Array:
    """The risks where the cumulative hazard is ``baseline * exp(scores)``.

    The baseline's survival, raised to a power, would not do. With a predictor far from zero, such
    as a calendar year, it rounds to exactly 0 or 1.
    """
    with np.errstate(divide="ignore", over="ignore"):  # whose infinities are risks of 0 and 1
        return np.asarray(-np.expm1(-np.exp(np.log(baseline) + scores)))


def _from_hazards(horizon: float, model: Any, points: Table) -> Array | None:
    """The risks from two curves alone, if those show that hazards are proportional; or None.

    scikit-survival gives such a curve as a factor ``a`` times the baseline ``y``. In anyone else's
    model, a few curves would say nothing of the other points, which may be of other strata.
    """
    is_known = _is_scikit_survivals(model.predict_survival_function)
    if not (is_known and hasattr(model, "predict_cumulative_hazard_function")):
        return None
    scores = np.asarray(model.predict(points), np.float64)
    ends = np.array([scores.argmin(), scores.argmax()])
    with np.errstate(over="ignore"):
        lowest, highest = model.predict_cumulative_hazard_function(tables.take(points, ends))
        are_factors = np.allclose([lowest.a, highest.a], np.exp(scores[ends]), atol=0)
    if not (are_factors and np.array_equal(lowest.y, highest.y, equal_nan=True)):
        return None
    if scores.any() and not 1 / _LARGEST_BASELINE < lowest.y[-1] < _LARGEST_BASELINE:
        raise RefitError(
            "its hazards overflow, as a predictor is far from zero; centre it, or put a "
            "StandardScaler before the model"
        )
    return proportional_risks(lowest.y[lowest.x <= horizon].max(initial=0), scores)


def has_cox_model(estimator: Any) -> bool:
    """Whether a part has Cox's loss, or is one of scikit-survival's Cox regressions."""
    return any(
        params.get("loss") == "coxph"
        or any(_is_scikit_survivals(k) and k.__name__.startswith("Cox") for k in type(part).__mro__)
        for _, part, params in parts(estimator)
    )


def _is_scikit_survivals(code: Any) -> bool:
    return str(getattr(code, "__module__", "")).startswith("sksurv.")
