"""Which values of a status column are the event, censoring and competing events."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from dask_stability.cli.table import Cases, class_named
from dask_stability.errors import InputError, warn
from dask_stability.study.follow_up import (
    COMPETING,
    EVENT_STATUS,
    MOST_STATUSES,
    FollowUp,
    Horizon,
    may_flag_censoring,
    says_censored,
)
from dask_stability.study.rare import WITHHELD, common_values
from dask_stability.study.tables import conventional_event


@dataclass(frozen=True)
class Endings:
    """The ways in which follow-up ends, as the table writes them."""

    event: Any
    censored: list[Any]
    competing: list[Any]

    @classmethod
    def of(cls, status: pd.Series, *, event_text: str | None, censorings: Sequence[str]) -> Self:
        if status.nunique() > MOST_STATUSES:
            raise InputError(
                f"Column {status.name!r} holds {status.nunique():,} different values. With --time, "
                "--target is the column that says whether the event happened."
            )
        found = np.unique(status).tolist()
        holds = f"Column {status.name!r} holds {found}"
        event = class_named("--event", event_text, found)
        named = [class_named("--censored", text, found) for text in censorings]
        if event in named:
            raise InputError(f"--event and --censored both name {event!r}. Change one.")
        left = [value for value in found if value not in named]
        if not left:
            raise InputError(
                f"--censored names every value of {status.name!r}. Leave out the event."
            )
        if event is None and len(left) == 1 and named:
            [event] = left
        if event is None and len(found) <= 2 and not may_flag_censoring(status.name):
            event = conventional_event(found)
        if event is None:
            advice = ", or the other with --censored."
            if len(found) > 2:
                advice = ", and each value that is censoring with --censored. Any other competes."
            raise InputError(
                f"{holds}, and which is the event is not clear. Name it with --event{advice}"
            )
        others = [value for value in found if value != event]
        if len(found) <= 2:
            return cls(event, others, [])
        # Whoever names a code for censoring may use 0 for a cause, but not the word itself.
        plain = [v for v in others if says_censored(v) and (not named or "cens" in str(v).lower())]
        if not (censored := [value for value in others if value in (*named, *plain)]):
            raise InputError(
                f"{holds}, and which means censored is not clear. Name each value that is "
                f"censoring with a --censored of its own. {COMPETING}"
            )
        return cls(event, censored, [value for value in others if value not in censored])

    def described(self, status: pd.Series) -> str:
        """With competing events each ending is counted, so that a forgotten censoring shows."""
        if not self.competing:
            others = " and ".join(map(repr, self.censored))
            caveat = " (if one is a competing event, the risks are too high)"
            said = f"{self.event!r}" + f"; {others} censored" * bool(others)
            return said + caveat * (len(self.censored) > 1)

        def counts(values: list[Any]) -> str:
            return ", ".join(f"{value!r} in {(status == value).sum():,}" for value in values)

        return (
            f"{counts([self.event])}; competing: {counts(self.competing)}; "
            f"censored: {counts(self.censored)}"
        )

    def warn_of_doubtful_causes(self) -> None:
        for value in filter(says_censored, self.competing):
            warn(
                f"The status {value!r} counts as a competing event, since --censored names "
                f"another. If it is censoring too, add --censored {value}."
            )

    def codes(self, status: pd.Series, time: pd.Series) -> dict[Any, Any]:
        """What an audit is given for each status: a boolean, unless there are competing events.

        It takes 0 or "censored" for the one censoring, so no cause may look like those.
        """
        if not self.competing:
            return dict.fromkeys(self.censored, False) | {self.event: True}
        causes = [self.event, *self.competing]
        could_pass_for_status = time.nunique() <= MOST_STATUSES and time.min() == 0
        if is_numeric_dtype(status) and 0 not in causes and not could_pass_for_status:
            return dict.fromkeys(self.censored, 0) | {cause: cause for cause in causes}
        return dict.fromkeys(self.censored, "censored") | {
            cause: f"{status.name} = " * says_censored(cause) + str(cause) for cause in causes
        }

    def outcome(self, cases: Cases, *, codes: dict[Any, Any], horizon: Horizon) -> pd.DataFrame:
        """The status and the time, as an audit takes them."""
        status, time = cases.y, cases.time
        assert time is not None
        follow_up = FollowUp(
            time.to_numpy(),
            (status == self.event).to_numpy(),
            status.isin(self.competing).to_numpy(),
        )
        for each in np.atleast_1d(horizon):
            follow_up.check_horizon(f"column {time.name!r}", each)
        common = common_values(status)

        def said(values: list[Any]) -> str:
            shown = (WITHHELD if isinstance(v, str) and v not in common else str(v) for v in values)
            return f"{status.name} = {' or '.join(shown)}"

        y = pd.concat([status.map(codes), time], axis=1)
        y.attrs[EVENT_STATUS] = {"event_status": said([self.event])}
        if self.competing or len(self.censored) > 1:
            y.attrs[EVENT_STATUS]["censored_statuses"] = said(self.censored)
        return y
