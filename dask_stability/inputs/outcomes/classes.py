"""Classes, and the four things that a classifier may say about them."""

from typing import Any, ClassVar

import numpy as np
import pandas as pd

from dask_stability.errors import InputError, RefitError
from dask_stability.inputs import tables
from dask_stability.inputs.outcomes.base import Outcome, finite_numbers
from dask_stability.inputs.tables import Table
from dask_stability.plan import Array


class _Classes(Outcome):
    task = "categorical"
    classes: Array

    def _read(self, y: Table) -> None:
        self.classes, self.target = np.unique(
            tables.plain_values(self.name, y), return_inverse=True
        )
        if len(self.classes) < 2:
            raise InputError(
                f"{self.name} holds only the class {self.classes[0].item()!r}. Two are needed."
            )

    def _codes(self, labels: Any) -> Array:
        """Return the position of each label among the training classes."""
        labels = np.asarray(labels)
        if self.classes.dtype == bool and np.isin(labels, [0, 1]).all():  # as XGBoost returns them
            labels = labels.astype(bool)
        codes = pd.Index(self.classes).get_indexer(pd.Index(labels.ravel()))
        if codes.min() < 0:
            stranger = labels.ravel()[codes.argmin()]
            raise RefitError(
                f"it predicted {stranger!r}, which is not a class of the training data"
            )
        codes = codes.reshape(labels.shape).astype(np.min_scalar_type(-len(self.classes)))
        return np.asarray(codes[:, 0] if codes.shape[1:] == (1,) else codes)

    def _aligned(self, model: Any, probabilities: Any) -> Array:
        """Give every training class its column; one that the model never saw gets 0."""
        given = np.asarray(probabilities, np.float64)
        seen = getattr(model, "classes_", self.classes)
        if given.ndim != 2 or given.shape[1] != len(seen):
            raise RefitError(
                f"predict_proba gave shape {given.shape} for {len(seen)} classes, and the model's "
                "classes_ does not say which column is which"
            )
        aligned = np.zeros((len(given), len(self.classes)))
        aligned[:, self._codes(seen)] = given
        return finite_numbers(aligned)

    def like_a_kernel(self, model: Any, points: Table) -> Array:
        return self._aligned(model, model.predict_proba(points))


class Labels(_Classes):
    """The predicted class, kept as its position."""

    methods = ("predict",)
    metric = "class_label"
    scores = ("accuracy",)
    coded_fields = "bootstrap", "original"
    predicts_like_a_kernel = False

    def _tidy(self, model: Any, raw: Any) -> Array:
        return self._codes(raw)

    def from_kernel(self, stack: Array) -> Array:
        return np.asarray(stack.argmax(axis=-1))

    @classmethod
    def predicted_classes(cls, values: Array, n_classes: int) -> Array:
        return values


class Probabilities(_Classes):
    """A probability for each class of the training data."""

    methods: ClassVar[tuple[str, ...]] = ("predict_proba",)
    metric = "probability_vector"
    axis = "classes"
    scores: ClassVar[tuple[str, ...]] = "auc", "brier", "calibration_intercept", "calibration_slope"
    coded_fields = ("original_labels",)

    def _tidy(self, model: Any, raw: Any) -> Array:
        return self._aligned(model, raw)

    def of_original(self, model: Any, points: Table, predictions: Array) -> dict[str, Array]:
        labels = self.classes[predictions.argmax(axis=1)]
        if hasattr(model, "predict"):
            labels = model.predict(tables.copy_of(points))
        return {"original": predictions, "original_labels": self._codes(labels)}

    @classmethod
    def predicted_classes(cls, values: Array, n_classes: int) -> Array:
        if values.shape[-1] == n_classes:
            return np.asarray(values.argmax(axis=-1))
        if n_classes == 2:  # the other class is not selected, so it has no position
            return np.where(values[..., 0] > 0.5, 0, -1)
        raise InputError("A score of labels needs every class. Pass class_label, not a selection.")

    @classmethod
    def rising_with(cls, values: Array, position: int, event: int | None) -> Array:
        return np.ascontiguousarray(values[..., position])


class Margins(_Classes):
    """A decision function, which for two classes is positive for the second."""

    methods = ("decision_function",)
    scores = ("auc",)

    @classmethod
    def predicted_classes(cls, values: Array, n_classes: int) -> Array:
        return np.asarray(values > 0, np.int64)

    @classmethod
    def rising_with(cls, values: Array, position: int, event: int | None) -> Array:
        return values if position == 1 else -values


class Rankings(_Classes):
    """A callable's numbers, which are taken to rise with the class that is scored."""

    methods = ("callable",)
    scores = ("auc",)

    @classmethod
    def rising_with(cls, values: Array, position: int, event: int | None) -> Array:
        return values if position == event else -values
