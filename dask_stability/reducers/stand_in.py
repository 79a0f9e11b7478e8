"""Stored predictions and outcomes, in the forms that scorers and metrics take."""

from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.metaestimators import available_if

from dask_stability.errors import InputError
from dask_stability.inputs.outcomes import Numbers
from dask_stability.plan import Array
from dask_stability.reducers.scored import Scored


class CodedOutcomes(np.ndarray[Any, Any]):
    """Outcomes coded 0 and 1. Compared with a text label, a plain array is silently all False."""

    def _checked(self, other: Any) -> Array:
        if isinstance(other, str):
            raise InputError(
                f"The score compares outcomes with {other!r}, but they are coded: 1 for the event "
                "and 0 otherwise. Compare with 1, or give the function a pos_label argument."
            )
        return self.view(np.ndarray)

    def __eq__(self, other: Any) -> Any:
        return self._checked(other) == other

    def __ne__(self, other: Any) -> Any:
        return self._checked(other) != other


class StandIn(BaseEstimator):
    """To a scorer, a fitted model whose features are the positions of rows."""

    def __init__(self, rows: Scored, is_coded: bool) -> None:
        self.rows, self.is_coded = rows, is_coded
        if rows.meaning.classes is not None:
            self.classes_ = np.array([0, 1]) if is_coded else rows.meaning.classes

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.estimator_type = "classifier" if hasattr(self, "classes_") else "regressor"
        return tags

    def named(self, values: Array) -> Array:
        """Class positions under the labels that the score expects; numbers as they are."""
        if self.is_coded:
            return np.asarray(values == self.rows.meaning.event, np.int64)
        return self.classes_[values.astype(np.int64)] if hasattr(self, "classes_") else values

    def rising_with(self, column: int | None) -> Array:
        """The predictions that rise with one of ``classes_``; with None, those of all."""
        if column is None:
            return self.rows.values
        if not self.is_coded:
            return self.rows.rising_with(column)
        if column == 1:
            return self.rows.risk
        return (1 if self.rows.meaning.has_risks else 0) - self.rows.risk  # a margin changes sign

    def predict(self, at: Any) -> Array:
        values = self.rows.labels if hasattr(self, "classes_") else self.rows.values
        return self.named(values)[at]

    @available_if(lambda self: self.rows.meaning.has_risks)
    def predict_proba(self, at: Any) -> Array:
        return np.column_stack([self.rising_with(i) for i in range(len(self.classes_))])[at]

    @available_if(
        lambda self: hasattr(self, "classes_") and self.rows.meaning.kind.metric == Numbers.metric
    )
    def decision_function(self, at: Any) -> Array:
        return self.rising_with(1)[at]
