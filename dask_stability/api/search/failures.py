"""Candidates that cannot be fitted or scored, and what becomes of the search."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from sklearn.exceptions import FitFailedWarning

from dask_stability.errors import StabilityWarning, StoreError
from dask_stability.study.disclosure import Redactor, cause_of

_MOST_SHOWN = 3


class CandidatesFailedWarning(StabilityWarning, FitFailedWarning):
    """Some candidates of a search failed. A filter for either base class applies."""


class AllFailedError(Exception):
    """No candidate is left. It never reaches the user, who gets a candidate's own error."""


class Failures:
    """The first cause for each candidate that failed, by its position in the grid."""

    def __init__(self, n_candidates: int, *, are_tolerated: bool) -> None:
        self.n_candidates = n_candidates
        self.are_tolerated = are_tolerated and n_candidates > 1
        self.causes: dict[int, str] = {}

    @property
    def sound(self) -> list[int]:
        return [position for position in range(self.n_candidates) if position not in self.causes]

    def add(self, causes: Mapping[int, str]) -> None:
        self.causes = {**causes, **self.causes}
        if len(self.causes) == self.n_candidates:
            raise AllFailedError(self.n_candidates)

    @contextmanager
    def charged_to(self, position: int, *given: Any) -> Iterator[None]:
        """Count an error as this candidate's failure. ``given`` may hold values to hide."""
        try:
            yield
        except Exception as error:
            # The machine's troubles say nothing about a candidate.
            if not self.are_tolerated or isinstance(error, MemoryError | StoreError):
                raise
            self.add({position: cause_of(error, Redactor(*given))})

    def warn(self, titles: Sequence[str], error_score: float) -> None:
        if self.causes:
            shown = sorted(self.causes)[:_MOST_SHOWN]
            examples = " ".join(f"{titles[at]}: {self.causes[at].rstrip('.')}." for at in shown)
            warnings.warn(
                f"{len(self.causes)} of {self.n_candidates} candidates failed, and get the score "
                f"{error_score}. {examples}",
                CandidatesFailedWarning,
                stacklevel=3,
            )
