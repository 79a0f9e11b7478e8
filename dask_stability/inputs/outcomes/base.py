"""What every kind of outcome does."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np

from dask_stability.errors import InputError, RefitError
from dask_stability.inputs import tables
from dask_stability.inputs.tables import Table
from dask_stability.plan import Array, KnownArray


class Outcome(ABC):
    """Checks the training outcomes, and turns a fitted model into predictions of them.

    The class methods say what stored predictions mean, so reducers need no instance.
    """

    task: ClassVar[str]
    methods: ClassVar[tuple[str, ...]]  # the prediction methods that ask for this kind
    metric: ClassVar[str] = "numeric_prediction"  # stable-cart's word for it
    axis: ClassVar[str] = "output"  # of a prediction that is a row of values
    coded_fields: ClassVar[tuple[str, ...]] = ()  # those that hold classes by their position
    predicts_like_a_kernel: ClassVar[bool] = True
    scores: ClassVar[tuple[str, ...]]  # the defaults

    horizon: float | None = None  # by which a censored outcome's event is counted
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

    def known(self, y: Table | None, *, name: str, field: str, dim: str) -> dict[str, KnownArray]:
        """Any classes, and the outcomes at some points in the form that scores take."""
        known = {} if self.classes is None else {"classes": KnownArray(("classes",), self.classes)}
        if y is not None and self.target is not None:
            values = tables.plain_values(name, y)
            tables.check_coded_alike(name, values, self.name, self.target, self.classes)
            values = values.astype(np.float64) if self.classes is None else values
            known[field] = KnownArray((dim, "output")[: values.ndim], values)
        return known

    def at_points(self, y: Table | None, weights: Array | None) -> dict[str, KnownArray]:
        """What an audit keeps of the outcomes and weights at its evaluation points."""
        known = self.known(y, name="y_eval", field="outcome", dim="point")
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
