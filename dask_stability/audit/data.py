"""Check an audit's data, and settle what kind of prediction it compares."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from dask_stability import labels, tables
from dask_stability.errors import InputError, check_option
from dask_stability.fingerprint import describe_data
from dask_stability.fitters.sample import Sample
from dask_stability.plan import LABELS, NUMERIC, PROBABILITIES, Array, Label
from dask_stability.reducers.events import as_class
from dask_stability.tables import Table


@dataclass(frozen=True)
class AuditData:
    """The tables of an audit, lined up. ``X_eval`` is ``X`` itself for the training rows."""

    X: Table
    y: Table
    X_eval: Table
    y_eval: Table | None
    index: pd.Index
    clusters: Array | None
    weights: Array | None
    eval_weights: Array | None
    points_are_named: bool  # by the caller, even if they equal the training rows
    last_level: Any  # of an ordered Categorical outcome

    @classmethod
    def check(cls, X: Any, y: Any, X_eval: Any, y_eval: Any, groups: Any, weights: Any) -> Self:
        points_are_named, last_level = X_eval is not None, _last_level(y)
        X = tables.as_table("X_train", X)
        y = tables.as_aligned("y_train", y, "X_train", X)
        if X_eval is None and y_eval is not None:
            raise InputError("y_eval was given without X_eval. Pass both, or neither.")
        X_eval = X if X_eval is None else tables.as_table("X_eval", X_eval)
        tables.check_same_columns("X_eval", X_eval, "X_train", X)
        if y_eval is not None:
            y_eval = tables.as_aligned("y_eval", y_eval, "X_eval", X_eval)
            tables.check_same_columns("y_eval", y_eval, "y_train", y)
        index = tables.index_of(X_eval)
        if _same(X, X_eval) and (y_eval is None or _same(y, y_eval)):
            X_eval, y_eval = X, y
        elif X_eval is X:  # with other outcomes, these are not the training rows
            X_eval = X.copy()
        weights = tables.as_weights(weights, "X_train", X)
        return cls(
            X=X,
            y=y,
            X_eval=X_eval,
            y_eval=y_eval,
            index=index,
            clusters=tables.group_codes(groups, "X_train", X),
            weights=weights,
            eval_weights=weights if X_eval is X else None,
            points_are_named=points_are_named,
            last_level=last_level,
        )

    def infer_task(self, declared: set[str | None], is_custom: bool) -> str:
        """Ask the estimators, and failing that the outcome."""
        if len(said := {task for task in declared if task}) > 1:
            raise InputError("param_grid mixes classifiers and regressors. Audit them separately.")
        if said or is_custom:
            return said.pop() if said else "continuous"
        if task := task_of_outcome(tables.plain_values("y_train", self.y)):
            return task
        raise InputError(
            "Neither the estimator nor y_train shows whether these are classes or quantities. "
            "Pass task='categorical' or task='continuous'."
        )

    def sample(self, task: str, is_custom: bool) -> Sample:
        """A callable ``prediction_method`` may bring outcomes that only its model understands."""
        classes = target = None
        if task == "categorical":
            values = tables.plain_values("y_train", self.y)
            classes, target = np.unique(values, return_inverse=True)
            if len(classes) < 2:
                raise InputError(
                    f"y_train holds only the class {classes[0].item()!r}. Two are needed."
                )
        elif not is_custom or _is_numeric_vector(self.y):
            target = tables.plain_values("y_train", self.y)
            if target.dtype.kind == "U":
                raise InputError(
                    f"y_train holds text, such as {str(target.flat[0])!r}, but the task is "
                    "'continuous'. Convert it to numbers, or use a classifier."
                )
            target = target.astype(np.float64)
        return Sample(self.X, self.y, (self.X_eval,), target, classes, self.weights)

    def fingerprints(self) -> dict[str, dict[str, str]]:
        given = {"X_train": self.X, "y_train": self.y, "groups": self.clusters}
        given["sample_weight"] = self.weights
        if self.X_eval is not self.X:
            given |= {"X_eval": self.X_eval, "y_eval": self.y_eval}
        described = {name: describe_data(table) for name, table in given.items()}
        index = {
            name: describe_data(level.values)["values"] for name, level in self.points[0].items()
        }
        return described | {"the index": index}

    @cached_property
    def points(self) -> tuple[dict[str, Label], list[dict[str, Any]]]:
        return labels.from_index(self.index)

    def labels(self, sample: Sample) -> dict[str, Label]:
        found = dict(self.points[0])
        if sample.classes is not None:
            found["classes"] = Label(("classes",), sample.classes)
        if self.y_eval is not None and sample.target is not None:
            outcome = tables.plain_values("y_eval", self.y_eval)
            tables.check_coded_alike("y_eval", outcome, "y_train", sample.target, sample.classes)
            outcome = outcome.astype(np.float64) if sample.classes is None else outcome
            found["outcome"] = Label(("point", "output")[: outcome.ndim], outcome)
        if self.eval_weights is not None:
            found["sample_weight"] = Label(("point",), self.eval_weights)
        return found

    def remarks(self, sample: Sample, event: Any) -> dict[str, Any]:
        """What the store keeps about the run, beside its numbers."""
        found: dict[str, Any] = {
            "points_are_named": self.points_are_named and self.X_eval is self.X
        }
        if sample.classes is None:
            if event is not None:
                raise InputError("event names a class, but the task is 'continuous'. Leave it out.")
            return found
        classes = sample.classes.tolist()
        if event is not None:
            found["event"] = {"label": as_class("event", event, classes), "by": "argument"}
        elif self.last_level in classes:
            found["event"] = {"label": as_class("y", self.last_level, classes), "by": "order"}
        return found


def _last_level(y: Any) -> Any:
    if isinstance(y, pd.DataFrame) and y.shape[1] == 1:
        y = y.iloc[:, 0]
    dtype = getattr(y, "dtype", None)
    if isinstance(dtype, pd.CategoricalDtype) and dtype.ordered and len(dtype.categories):
        return dtype.categories[-1]
    return None


def task_of_outcome(values: Array) -> str | None:
    """What the values alone show; several whole numbers could be classes or counts."""
    if values.dtype.kind not in "iuf":
        return "categorical"
    if (values % 1).any():
        return "continuous"
    return "categorical" if len(np.unique(values)) <= 2 else None


def _same(first: Table, second: Table) -> bool:
    if first is second or first.shape != second.shape:
        return first is second
    return describe_data(first) == describe_data(second)


def _is_numeric_vector(y: Table) -> bool:
    values = np.asarray(y)
    return values.ndim == 1 and values.dtype.kind in "biuf" and not pd.isna(values).any()


def choose_metric(task: str, method: Any) -> str:
    """What is compared between refits."""
    check_option("task", task, ("continuous", "categorical"))
    if not callable(method):
        check_option("prediction_method", method, ("predict", "predict_proba", "decision_function"))
    if method == "predict_proba" and task == "continuous":
        raise InputError(
            "prediction_method='predict_proba' needs a classifier and task='categorical', but the "
            "task is 'continuous'. Use prediction_method='predict'."
        )
    if method == "predict_proba":
        return PROBABILITIES
    return LABELS if method == "predict" and task == "categorical" else NUMERIC
