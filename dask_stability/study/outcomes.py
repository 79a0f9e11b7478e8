"""What a model predicts. A new kind is a subclass of `Outcome`, and a line in ``OUTCOMES``."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from sklearn.frozen import FrozenEstimator

from dask_stability.errors import InputError, RefitError, check_option, warn
from dask_stability.study import tables
from dask_stability.study.follow_up import (
    FollowUp,
    Horizon,
    Statuses,
    check_names_the_event,
    is_records,
)
from dask_stability.study.function_model import FunctionModel, as_risks
from dask_stability.study.hazards import innermost, risks_by
from dask_stability.study.parts import final_model
from dask_stability.study.plan import Array, KnownArray
from dask_stability.study.tables import Table


class Outcome(ABC):
    """Checks the training outcomes, and turns a fitted model into predictions of them.

    The class methods say what stored predictions mean, so a `Study` needs no instance.
    """

    task: ClassVar[str]
    methods: ClassVar[tuple[str, ...]]  # the prediction methods that ask for this kind
    metric: ClassVar[str] = "numeric_prediction"  # stable-cart's word for it
    coded_fields: ClassVar[tuple[str, ...]] = ()  # those that hold classes by their position
    scores: ClassVar[tuple[str, ...]]  # the defaults
    has_classes: ClassVar[bool] = False
    has_labels: ClassVar[bool] = False  # whether the predictions are classes
    has_risks: ClassVar[bool] = False  # whether they are probabilities
    is_censored: ClassVar[bool] = False
    #: What was wrong with a draw that is discarded, in words.
    one_class_draw: ClassVar[str] = "only one class"

    axes: tuple[str, ...] = ("output",)  # of a prediction that is more than one value
    predicts_like_a_kernel = True
    horizon: Horizon | None = None  # by which a censored outcome's event is counted
    follow_up: FollowUp | None = None
    competing: tuple[Any, ...] = ()  # the statuses that compete with the event
    classes: Array | None = None
    target: Array | None = None  # y as floats, or as positions in ``classes``, if it is either

    def __init__(self, y: Table, method: Any, *, name: str) -> None:
        self.method, self.name = method, name
        self._read(y)

    @abstractmethod
    def _read(self, y: Table) -> None:
        """Check the outcomes, and set ``target`` and any ``classes``."""

    @property
    def class_codes(self) -> Array | None:
        """Each training row's position in ``classes``; None for a quantity."""
        return None if self.classes is None else self.target

    @property
    def balanced_by(self) -> Array | None:
        """A number for each training row, in whose mix the folds should be alike."""
        return self.target if self.target is not None and self.target.ndim == 1 else None

    def known(self, y: Table | None, *, name: str, field: str, dim: str) -> dict[str, KnownArray]:
        """Any classes, and the outcomes at some points in the form that scores take."""
        known = {} if self.classes is None else {"classes": KnownArray(("classes",), self.classes)}
        if y is not None and self.target is not None:
            values = tables.plain_values(name, y)
            tables.check_coded_alike(name, values, self.name, self.target, self.classes)
            values = values.astype(np.float64) if self.classes is None else values
            known[field] = KnownArray((dim, "output")[: values.ndim], values)
        return known

    def at_points(
        self, y: Table | None, weights: Array | None, name: str = "y_eval"
    ) -> dict[str, KnownArray]:
        """What an audit keeps of the outcomes and weights at its evaluation points."""
        known = self.known(y, name=name, field="outcome", dim="point")
        if weights is not None:
            known["sample_weight"] = KnownArray(("point",), weights)
        return known

    def check_model(self, estimator: Any) -> None:
        """Refuse an estimator that cannot give these predictions."""
        # The class is asked too, as some estimators show a method only once they are fitted.
        owners, method = (estimator, type(estimator)), self.method
        if isinstance(method, str) and not any(hasattr(owner, method) for owner in owners):
            raise InputError(
                f"prediction_method is {method!r}, but {type(estimator).__name__} has no such "
                "method. Use 'predict', or a model that has it."
            )

    def for_fit(self, estimator: Any, y: Table, rows: Array) -> Table:
        """These rows' outcomes, as the estimator takes them."""
        return tables.take(y, rows)

    def for_competing_fits(self, estimator: Any, rows: Array) -> list[Table]:
        """The outcomes that further copies of the estimator are fitted to, if it needs any."""
        return []

    def predict(self, model: Any, points: Table) -> Array:
        """Return one value, or one row of values, per point. The model may spoil ``points``."""
        n_points, method = points.shape[0], self.method
        raw = method(model, points) if callable(method) else getattr(model, method)(points)
        predictions = self._tidy(model, tables.in_order_of(points, raw))
        if predictions.ndim not in (1, 2) or len(predictions) != n_points:
            raise RefitError(
                f"it gave predictions of shape {predictions.shape} for {n_points} points; "
                "one value, or one row of values, per point is needed"
            )
        return predictions

    def _tidy(self, model: Any, raw: Any) -> Array:
        return finite_numbers(raw)

    @property
    def has_kernels(self) -> bool:
        return self.method in ("predict", "predict_proba")

    def like_a_kernel(self, model: Any, points: Table) -> Array:
        """What a kernel gives in place of this model: numbers, or each class's probability."""
        return self.predict(model, points)

    def from_kernel(self, stack: Array) -> Array:
        """Turn a kernel's predictions, a refit to a row, into this outcome's."""
        return stack

    def of_original(self, model: Any, points: Table, predictions: Array) -> dict[str, Array]:
        """What is kept of the fit on all rows."""
        return {"original": predictions}

    @classmethod
    def in_words(cls, n_classes: int) -> str:
        """What kind of outcome it is, for a report."""
        return {0: "continuous", 2: "binary"}.get(n_classes, f"{n_classes:,} classes")

    @classmethod
    def prediction_name(cls, label: Any, horizon: Horizon | None) -> str:
        """What is predicted, for a sentence or an axis; of one class, unless ``label`` is None."""
        return "prediction"

    @classmethod
    def predicted_classes(cls, values: Array, n_classes: int) -> Array:
        """The positions of the classes that stored predictions stand for."""
        raise InputError("These predictions have no threshold, so they give no labels.")

    @classmethod
    def rising_with(cls, values: Array, position: int, event: int | None) -> Array:
        """From stored predictions, a number that rises with the chance of one class."""
        raise InputError("This score needs risks. Audit prediction_method='predict_proba'.")


def finite_numbers(predictions: Any) -> Array:
    """Return predictions as floats, one row per point; a single column becomes a vector."""
    try:
        values = np.asarray(predictions, np.float64)
    except (TypeError, ValueError):
        raise RefitError(
            "its predictions are not an array of numbers; for class labels pass task='categorical'"
        ) from None
    check_finite(values)
    return values[:, 0] if values.shape[1:] == (1,) else values


def check_finite(values: Array) -> None:
    if not np.isfinite(values).all():
        raise RefitError(f"it predicted NaN or infinity ({np.sum(~np.isfinite(values))} values)")


class Numbers(Outcome):
    """One number per point, or one for each output."""

    task = "continuous"
    methods = "predict", "decision_function", "callable"
    scores = "mse", "r2", "calibration_slope"

    def _read(self, y: Table) -> None:
        if callable(self.method):
            given = np.asarray(y)
            if given.ndim != 1 or given.dtype.kind not in "biuf" or pd.isna(given).any():
                return  # outcomes that only the user's model understands
        values = tables.plain_values(self.name, y)
        if values.dtype.kind == "U":
            raise InputError(
                f"{self.name} holds text, such as {str(values.flat[0])!r}, but the task is "
                "'continuous'. Convert it to numbers, or use a classifier."
            )
        self.target = values.astype(np.float64)


class _Classes(Outcome):
    task = "categorical"
    has_classes = True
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
    has_labels = True

    def _tidy(self, model: Any, raw: Any) -> Array:
        return self._codes(raw)

    def from_kernel(self, stack: Array) -> Array:
        return np.asarray(stack.argmax(axis=-1))

    @classmethod
    def prediction_name(cls, label: Any, horizon: Horizon | None) -> str:
        return "predicted class"

    @classmethod
    def predicted_classes(cls, values: Array, n_classes: int) -> Array:
        return values


class Probabilities(_Classes):
    """A probability for each class of the training data."""

    methods: ClassVar[tuple[str, ...]] = ("predict_proba",)
    metric = "probability_vector"
    axes: tuple[str, ...] = ("classes",)
    scores: ClassVar[tuple[str, ...]] = "auc", "brier", "calibration_intercept", "calibration_slope"
    coded_fields = ("original_labels",)
    has_risks = True

    def _tidy(self, model: Any, raw: Any) -> Array:
        return self._aligned(model, raw)

    def of_original(self, model: Any, points: Table, predictions: Array) -> dict[str, Array]:
        labels = self.classes[predictions.argmax(axis=1)]
        if hasattr(model, "predict"):
            labels = model.predict(tables.copy_of(points))
        return {"original": predictions, "original_labels": self._codes(labels)}

    @classmethod
    def prediction_name(cls, label: Any, horizon: Horizon | None) -> str:
        return "predicted probability" if label is None else f"probability of class {label}"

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


#: The attribute in which the model of the event holds those fitted to each competing cause.
COMPETING_MODELS = "competing_models_"
LEAST_EVENTS = 5  # and as many non-events: fewer are too few to score even a subgroup by
_RISK_ROUNDING = 1e-6  # as of float32


class RiskAtHorizon(Probabilities):
    """Class 1 is the event by the horizon. Class 0 is lasting until then, or a competing event."""

    task = "censored"
    methods = "predict", "predict_proba", "predict_survival_function", "callable"
    scores = "concordance", *Probabilities.scores
    is_censored = True
    one_class_draw = "no event by the horizon, or nothing but such events,"
    horizon: Horizon
    follow_up: FollowUp

    def __init__(
        self, y: Table, method: Any, *, name: str, horizon: Horizon, event: Any = None
    ) -> None:
        """``event`` is one of several statuses, unless the status is only yes or no."""
        self.horizon, self.times = horizon, np.atleast_1d(horizon)
        self.statuses = None if event is None else Statuses.of(name, y, event)
        self.competing = self.statuses.competing if self.statuses else ()
        if np.ndim(horizon):
            self.axes, self.predicts_like_a_kernel = ("horizon", "classes"), False
        super().__init__(y, method, name=name)

    def _read(self, y: Table) -> None:
        self.follow_up = self._checked(self.name, y)
        self.classes = np.array([0, 1])
        self.target = self.follow_up.happened_by(self.times.max()).astype(np.int64)
        if (n_events := self.follow_up.happened_by(self.times.min()).sum()) < LEAST_EVENTS:
            warn(
                f"{self.name} has only {n_events} event(s) by horizon={self.times.min():g}, too "
                f"few to judge a model by. Its times run to {self.follow_up.time.max():g}; check "
                "that the horizon is in their units."
            )

    def _checked(self, name: str, y: Table) -> FollowUp:
        follow_up = FollowUp.read(name, y, self.statuses)
        check_names_the_event(name, y, self.statuses)
        for horizon in self.times:
            follow_up.check_horizon(name, horizon)
        return follow_up

    @property
    def balanced_by(self) -> Array:
        """The sooner an event, the higher. No horizon matters, so all have the same folds."""
        time, had_event, _ = self.follow_up
        return np.asarray(had_event * (2 * time.max() - time))

    def at_points(
        self, y: Table | None, weights: Array | None, name: str = "y_eval"
    ) -> dict[str, KnownArray]:
        known = {"classes": KnownArray(("classes",), self.classes)}
        if y is None:
            return known
        follow_up = self._checked(name, y)
        by_design = np.ones(len(y)) if weights is None else weights
        happened = [follow_up.happened_by(time).astype(np.int64) for time in self.times]
        uncensored = [follow_up.censoring_weights(time, by_design) for time in self.times]
        values = {
            "outcome": self._by_horizon(np.transpose(happened)),
            "sample_weight": self._by_horizon(np.transpose(by_design * np.array(uncensored))),
            "design_weight": by_design,
            "follow_up": follow_up.time,
            "had_event": follow_up.had_event,
            "competing_event": follow_up.competing,
        }
        return known | {
            field: KnownArray(("point", "horizon")[: array.ndim], array)
            for field, array in values.items()
            if array is not None
        }

    def _by_horizon(self, values: Array) -> Array:
        """Drop the second axis, that of the horizons, if one time was asked for."""
        return values if np.ndim(self.horizon) else values[:, 0]

    def check_model(self, estimator: Any) -> None:
        model = _last_model(estimator)
        if isinstance(model, FunctionModel) and model.predicts != "risk":
            raise InputError("With a horizon, a FunctionModel must have predicts='risk'.")
        has_risks = isinstance(model, FunctionModel) or hasattr(model, "predict_survival_function")
        if not (has_risks or callable(self.method)):
            raise InputError(
                "horizon needs a model with scikit-survival's predict_survival_function, and "
                f"{type(estimator).__name__} has none. Use one that has, or a FunctionModel that "
                "gives the risk by then."
            )
        if self.competing and _takes_records(model) and not callable(self.method):
            self._check_gives_incidence(estimator)

    def _check_gives_incidence(self, estimator: Any) -> None:
        if _is_frozen(estimator) and not hasattr(estimator, COMPETING_MODELS):
            raise InputError(
                "A frozen survival model has the hazard of one cause, and the risk depends on "
                "every cause's. Freeze a fitted FunctionModel that gives the risk."
            )
        if not hasattr(model := _last_model(estimator), "predict_cumulative_hazard_function"):
            raise InputError(
                "Competing risks need scikit-survival's predict_cumulative_hazard_function, and "
                f"{type(model).__name__} has none. Use a FunctionModel that gives the risk."
            )

    def for_fit(self, estimator: Any, y: Table, rows: Array) -> Table:
        """scikit-survival needs records. Any other model gets the outcomes as they were given."""
        if not _takes_records(estimator) or (is_records(y) and y.dtype[0].kind == "b"):
            return tables.take(y, rows)
        return self.follow_up.as_records()[rows]

    def for_competing_fits(self, estimator: Any, rows: Array) -> list[Table]:
        if not (self.competing and _takes_records(estimator)) or _is_frozen(estimator):
            return []
        return [cause.as_records() for cause in self.follow_up.at(rows).by_cause()[1:]]

    def predict(self, model: Any, points: Table) -> Array:
        n_points = points.shape[0]
        raw = self.method(model, points) if callable(self.method) else self._risks(model, points)
        risks = self._by_horizon(
            as_risks(tables.in_order_of(points, raw), n_points, len(self.times))
        )
        return np.stack([1 - risks, risks], axis=-1)

    def _risks(self, model: Any, points: Table) -> Any:
        if _takes_records(model):
            return risks_by(self.times, [model, *getattr(model, COMPETING_MODELS, ())], points)
        function, points = innermost(model, points)
        return function.numbers(points)

    @property
    def has_kernels(self) -> bool:
        return not callable(self.method)

    def like_a_kernel(self, model: Any, points: Table) -> Array:
        """A kernel gives the two classes of each horizon in turn, in one row."""
        return self.predict(model, points).reshape(points.shape[0], -1)

    def from_kernel(self, stack: Array) -> Array:
        return stack.reshape(*stack.shape[:2], *np.shape(self.horizon), 2)

    def of_original(self, model: Any, points: Table, predictions: Array) -> dict[str, Array]:
        self._check_order(predictions[..., 1].reshape(len(predictions), -1))
        return {"original": predictions, "original_labels": predictions.argmax(-1).astype(np.int8)}

    def _check_order(self, risks: Array) -> None:
        """Refuse columns that seem to be sorted by time, when the horizons are not."""
        is_earlier, rises = np.diff(self.times) < 0, np.diff(risks) > _RISK_ROUNDING
        if (is_earlier & rises.all(axis=0)).any():
            raise RefitError(
                "every point's risk is higher by an earlier horizon than by a later one; give the "
                f"columns in the order of horizon={self.times.tolist()}"
            )

    @classmethod
    def in_words(cls, n_classes: int) -> str:
        return "time to an event, with censoring"

    @classmethod
    def prediction_name(cls, label: Any, horizon: Horizon | None) -> str:
        *others, last = (f"{time:,.6g}" for time in np.ravel(horizon or np.nan))
        times = f"times {', '.join(others)} and {last}" if others else f"time {last}"
        return f"{'chance of no event' if label == 0 else 'risk'} by {times}"


def _takes_records(estimator: Any) -> bool:
    return hasattr(_last_model(estimator), "predict_survival_function")


def _is_frozen(estimator: Any) -> bool:
    return isinstance(final_model(estimator), FrozenEstimator)


def _last_model(estimator: Any) -> Any:
    """As `final_model`, but also within a frozen one."""
    model = final_model(estimator)
    return _last_model(model.estimator) if isinstance(model, FrozenEstimator) else model


OUTCOMES: tuple[type[Outcome], ...] = (
    Numbers,
    Labels,
    Probabilities,
    Margins,
    Rankings,
    RiskAtHorizon,
)


def method_name(method: Any) -> str:
    """A ``prediction_method`` as a store keeps it."""
    if callable(method):
        return "callable"
    check_option(
        "prediction_method",
        method,
        dict.fromkeys(name for kind in OUTCOMES for name in kind.methods if name != "callable"),
    )
    return str(method)


def kind_for(task: str, method: str) -> type[Outcome]:
    """The kind of outcome that a task and the name of a prediction method ask for."""
    for kind in OUTCOMES:
        if kind.task == task and method in kind.methods:
            return kind
    raise InputError(
        f"prediction_method={method!r} needs a classifier and task='categorical', but the task is "
        f"{task!r}. Use prediction_method='predict'."
    )
