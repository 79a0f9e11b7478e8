"""What a score is computed on: some rows, one model's predictions there, and what those mean."""

from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from dask_stability.errors import InputError
from dask_stability.metrics.calibration import (
    SmoothCurve,
    fit_curve,
    log_odds,
    logistic_line,
    surprise,
)
from dask_stability.study.outcomes import Outcome
from dask_stability.study.plan import Array


class EventSource(IntEnum):
    """How the event is known, from least sure to most."""

    UNKNOWN = 0
    CONVENTION = 1
    ORDER = 2  # the last level of an ordered Categorical
    DECLARED = 3  # by ``event=``
    CHOSEN = 4  # by ``class_label=``, or by selecting one class


@dataclass(frozen=True)
class Meaning:
    """What an audit's predictions are. Classes are known by their position in ``classes``."""

    kind: type[Outcome]
    is_weighted: bool
    classes: Array | None = None  # those selected, sorted
    n_classes: int = 0  # in the run
    event: int | None = None  # the class that is scored against the rest; None scores them all
    source: EventSource = EventSource.UNKNOWN
    least_risk: float = 0.0

    @property
    def has_labels(self) -> bool:
        return self.kind.has_labels

    @property
    def has_risks(self) -> bool:
        return self.kind.has_risks

    @property
    def event_label(self) -> Any:
        return None if self.classes is None or self.event is None else self.classes[self.event]

    @property
    def is_censored(self) -> bool:
        return self.kind.is_censored

    def codes(self, labels: Array) -> Array:
        """Labels as positions: -1 for a class that is not selected, and NaN where masked."""
        positions = pd.Index(self.classes, dtype=object).get_indexer(labels.astype(object).ravel())
        return np.where(pd.isna(labels), np.nan, positions.reshape(labels.shape))


def exit_order(time: Array, had_event: Array) -> Array:
    """Rank the ends of follow-up in time. Events get even ranks, just before tied censorings."""
    return np.asarray(2 * np.unique(time, return_inverse=True)[1] + (had_event == 0), np.int64)


@dataclass(frozen=True)
class Scored:
    """One model's predictions at some rows. Outcomes and predicted labels are class positions.

    A row that was censored before the horizon has no weight, as its outcome is unknown. It still
    has its design weight, by which it counts wherever that outcome is not needed.
    """

    meaning: Meaning
    y: Array
    values: Array
    weights: Array
    is_refit: bool = True
    copies: Array | None = None  # of each row, in a resample
    own_labels: Array | None = None  # from the model's predict, where that was kept
    design_weights: Array | None = None  # if the outcome is censored
    exits: Array | None = None  # likewise; see exit_order
    steps: Array | None = None  # the predictions at which a calibration curve is read

    @property
    def cohort_weights(self) -> Array:
        return self.weights if self.design_weights is None else self.design_weights

    def usable(self) -> Array:
        """Which rows are not masked, and have some weight."""
        first = self.values if self.values.ndim == 1 else self.values[:, 0]
        return np.asarray((first == first) & (self.cohort_weights > 0))

    def rows(self, chosen: Array, copies: Array | None = None) -> "Scored":
        """Keep the chosen rows."""
        if copies is None and chosen.all():
            return self
        at = np.flatnonzero(chosen)
        by_row = "y", "values", "weights", "own_labels", "design_weights", "exits"
        arrays = {name: getattr(self, name) for name in by_row}
        kept = {name: array.take(at, axis=0) for name, array in arrays.items() if array is not None}
        return replace(self, copies=None if copies is None else copies[at].astype(np.int64), **kept)

    @cached_property
    def happened(self) -> Array:
        """1 where the event occurred, else 0."""
        return np.asarray(self.y == self.meaning.event, np.float64)

    @cached_property
    def risk(self) -> Array:
        assert self.meaning.event is not None
        return self.rising_with(self.meaning.event)

    def rising_with(self, position: int) -> Array:
        """The probability of a class, or the margin or ranking turned towards it."""
        return self.meaning.kind.rising_with(self.values, position, self.meaning.event)

    @cached_property
    def labels(self) -> Array:
        """The predicted classes; refused if the model would not predict its most probable one."""
        labels = self.meaning.kind.predicted_classes(self.values, self.meaning.n_classes)
        if self.own_labels is not None and (labels != self.own_labels).any():
            raise InputError(
                "The model's predict is not its most probable class, so the refits' labels cannot "
                "be told from their probabilities. For scores of labels, audit "
                "prediction_method='predict'."
            )
        return np.asarray(labels)

    @cached_property
    def targets(self) -> tuple[Array, Array]:
        """Outcomes and predictions as vectors, between which a squared error is taken."""
        if self.meaning.classes is None:
            return self.y[:, None], self.values[..., None]
        if self.meaning.event is not None:
            return self.happened[:, None], self.risk[..., None]
        return self.y[:, None] == np.arange(self.meaning.n_classes), self.values

    @cached_property
    def squared_errors(self) -> Array:
        errors = np.subtract(*self.targets)
        if errors.shape[-1] == 1:
            return np.asarray(np.square(errors, out=errors)[..., 0])
        return np.asarray(np.einsum("...c,...c->...", errors, errors))

    @cached_property
    def log_losses(self) -> Array:
        """Minus the log of the probability that was given to what happened."""
        seen, said = self.targets
        chance = np.einsum("...c,...c->...", seen, said)
        if said.shape[-1] == 1:
            chance = chance + (1 - seen[:, 0]) * (1 - said[..., 0])
        return surprise(chance, self.meaning.least_risk)

    @cached_property
    def ranking(self) -> tuple[Array, Array, Array]:
        """The order of the rows by risk; and in that order, where risk rises, and the events."""
        order, risk = _sorted(self.risk)
        return order, np.append(True, risk[1:] != risk[:-1]), self.happened.take(order)

    @cached_property
    def line_basis(self) -> Array:
        """A row of ones, and a row of the log odds."""
        basis = np.ones((2, len(self.y)))
        basis[1] = log_odds(self.risk, self.meaning.least_risk)
        return basis


def _sorted(values: Array) -> tuple[Array, Array]:
    """The order of some numbers, and the numbers in it, in a third of the time of ``argsort``.

    Each one's position replaces its last bits, so that a plain sort carries it along. That leaves
    negative numbers reversed and the very closest mixed, which a stable sort quickly mends.
    """
    last_bits = (1 << len(values).bit_length()) - 1
    order = np.asarray(values, np.float64).view(np.int64) & ~last_bits
    order |= np.arange(len(values))
    order.sort()
    order &= last_bits
    ordered = values.take(order)
    if (ordered[1:] < ordered[:-1]).any():
        mended = np.argsort(ordered, kind="stable")
        return order.take(mended), ordered.take(mended)
    return order, ordered


@dataclass(frozen=True)
class Subset:
    """Some of a model's usable rows, given as the number of copies of each.

    A refit is scored on its resample, on all rows and out of bag. The three share what ``whole``
    has computed, such as the order of the risks.
    ``copies`` is boolean where no row can be repeated.
    """

    whole: Scored
    copies: Array

    @classmethod
    def of_all(cls, whole: Scored) -> "Subset":
        return cls(whole, np.ones(len(whole.y), bool))

    @cached_property
    def is_present(self) -> Array:
        """Which rows are in the sample, and have a known outcome."""
        if self.whole.design_weights is None:
            return np.asarray(self.copies > 0)
        return np.asarray((self.copies > 0) & (self.whole.weights > 0))

    @cached_property
    def weights(self) -> Array:
        """Each row's share of the total weight, which is 0 outside the sample."""
        return self._shares(self.whole.weights)

    @cached_property
    def cohort_weights(self) -> Array:
        """As ``weights``, but a censored row counts like any other."""
        weights = self.whole.design_weights
        return self.weights if weights is None else self._shares(weights)

    def _shares(self, weights: Array) -> Array:
        shares = np.multiply(weights, self.copies, dtype=np.float64)
        shares *= 1 / shares.sum()
        return np.asarray(shares)

    @cached_property
    def event_rate(self) -> float:
        return float(self.weights @ self.whole.happened)

    @cached_property
    def rows(self) -> Scored:
        """The rows that are present, alone."""
        return self.whole.rows(self.is_present, None if self.copies.dtype == bool else self.copies)

    def varies(self, values: Array) -> bool:
        """Whether the sample's rows differ in these values."""
        return bool(((values != values[self.is_present.argmax()]) & self.is_present).any())

    @cached_property
    def calibration(self) -> SmoothCurve:
        """A smooth fit of the outcome on the prediction, which the ICI and the curve share."""
        rows, meaning = self.whole, self.whole.meaning
        if not meaning.has_risks:
            return fit_curve(rows.values, rows.y, self.weights, least_risk=None)
        return fit_curve(rows.risk, rows.happened, self.weights, least_risk=meaning.least_risk)

    @cached_property
    def recalibration(self) -> Array:
        """The intercept and slope of a logistic fit of the outcome on the log odds."""
        return logistic_line(self.whole.line_basis, self.whole.happened, self.weights)
