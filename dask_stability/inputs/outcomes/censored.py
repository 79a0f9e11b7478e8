"""The risk of an event by a horizon. There, a censored outcome is a weighted binary one."""

import warnings
from functools import cached_property
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline

from dask_stability.errors import InputError, StabilityWarning
from dask_stability.inputs import tables
from dask_stability.inputs.follow_up import FollowUp, check_names_the_event, is_records
from dask_stability.inputs.function_model import FunctionModel, as_risks
from dask_stability.inputs.outcomes.classes import Probabilities
from dask_stability.inputs.parts import final_model, only_scores
from dask_stability.inputs.survival_curves import risks_by
from dask_stability.inputs.tables import Table
from dask_stability.plan import Array, KnownArray

_FEW_EVENTS = 5  # as few would not do for a subgroup's scores


class RiskAtHorizon(Probabilities):
    """Class 1 is the event by the horizon, and class 0 is lasting until then without it."""

    task = "censored"
    methods = "predict", "predict_proba", "predict_survival_function", "callable"
    scores = "concordance", *Probabilities.scores
    horizon: float

    def __init__(self, y: Table, method: Any, *, name: str, horizon: float) -> None:
        self.horizon = horizon
        super().__init__(y, method, name=name)

    def _read(self, y: Table) -> None:
        self.follow_up = self._checked(self.name, y)
        self.classes = np.array([0, 1])
        self.target = self.follow_up.happened_by(self.horizon).astype(np.int64)
        if (n_events := int(self.target.sum())) < _FEW_EVENTS:
            warnings.warn(
                f"{self.name} has only {n_events} event(s) by horizon={self.horizon:g}, too few to "
                f"judge a model by. Its times run to {self.follow_up.time.max():g}; check that the "
                "horizon is in their units.",
                StabilityWarning,
                stacklevel=6,
            )

    def _checked(self, name: str, y: Table) -> FollowUp:
        follow_up = FollowUp.read(name, y)
        check_names_the_event(name, y)
        follow_up.check_horizon(name, self.horizon)
        return follow_up

    def at_points(self, y: Table | None, weights: Array | None) -> dict[str, KnownArray]:
        known = {"classes": KnownArray(("classes",), self.classes)}
        if y is None:
            return known
        follow_up = self._checked("y_eval", y)
        by_design = np.ones(len(y)) if weights is None else weights
        values = {
            "outcome": follow_up.happened_by(self.horizon).astype(np.int64),
            "sample_weight": by_design * follow_up.censoring_weights(self.horizon, by_design),
            "design_weight": by_design,
            "follow_up": follow_up.time,
            "had_event": follow_up.had_event,
        }
        return known | {name: KnownArray(("point",), array) for name, array in values.items()}

    def check_model(self, estimator: Any) -> None:
        model = final_model(estimator)
        if isinstance(model, FunctionModel) and model.predicts != "risk":
            raise InputError("With a horizon, a FunctionModel must have predicts='risk'.")
        has_risks = isinstance(model, FunctionModel) or hasattr(model, "predict_survival_function")
        if not (has_risks or callable(self.method)):
            raise InputError(
                "horizon needs a model with scikit-survival's predict_survival_function, and "
                f"{type(estimator).__name__} has none. Use one that has, or a FunctionModel that "
                "gives the risk by then."
            )

    def for_fit(self, estimator: Any, y: Table, rows: Array) -> Table:
        """scikit-survival needs records. Any other model gets the outcomes as they were given."""
        if is_records(y) or not hasattr(final_model(estimator), "predict_survival_function"):
            return tables.take(y, rows)
        return self._records[rows]

    @cached_property
    def _records(self) -> Array:
        return self.follow_up.as_records()

    def predict(self, model: Any, points: Table) -> Array:
        n_points = points.shape[0]
        raw = self.method(model, points) if callable(self.method) else self._risks(model, points)
        risks = as_risks(tables.in_order_of(points, raw), n_points)
        return np.column_stack([1 - risks, risks])

    def _risks(self, model: Any, points: Table) -> Any:
        if isinstance(model, Pipeline):
            prepared = model[:-1].transform(points) if len(model) > 1 else points
            return self._risks(model[-1], prepared)
        if isinstance(model, FunctionModel):
            return model.numbers(points)
        if hasattr(model, "best_estimator_"):
            return self._risks(model.best_estimator_, points)
        if only_scores(model):
            return self._risks(model.estimator_, points)
        return risks_by(self.horizon, model, tables.for_model(points, tables.as_table("X", points)))

    @property
    def has_kernels(self) -> bool:
        return not callable(self.method)

    def like_a_kernel(self, model: Any, points: Table) -> Array:
        return self.predict(model, points)

    def of_original(self, model: Any, points: Table, predictions: Array) -> dict[str, Array]:
        return {"original": predictions, "original_labels": self._codes(predictions.argmax(axis=1))}
