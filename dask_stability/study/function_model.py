"""A model made of two functions."""

import inspect
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import ClassifierTags, RegressorTags
from sklearn.utils.metaestimators import available_if

from dask_stability.errors import InputError, RefitError, check_option
from dask_stability.study.plan import Array
from dask_stability.study.tables import as_class, conventional_event, in_order_of


class FunctionModel(BaseEstimator):
    """Any modelling procedure, as a function that fits and a function that predicts.

    Use it to audit a model that is no scikit-learn estimator, such as one from statsmodels or
    lifelines. It can be passed wherever an audit takes a model, or be a pipeline's last step.

    Parameters
    ----------
    fit : callable
        ``fit(X, y)`` does the whole procedure, any selection of predictors included, and returns
        whatever ``predict`` needs. If the audit has ``sample_weight``, it comes as that keyword.
        If it cross-validates, give it a parameter ``groups``, and keep each group in one fold:
        a resample repeats rows, and ``groups`` says which are copies of one row or cluster.
    predict : callable
        ``predict(fitted, X)`` returns one number per row.
    predicts : {"numbers", "risk"}, default "numbers"
        With ``"risk"``, those numbers are the probability of the event: of a binary outcome or,
        in an audit with a ``horizon``, by that time, in a column for each of several. They are
        then scored and drawn as risks.
    event : optional
        The label whose risk ``predict`` gives. It need not be named for 0/1, booleans or no/yes.

    Attributes
    ----------
    fitted_ : object
        What ``fit`` returned.
    classes_ : numpy.ndarray
        The two labels, if it predicts the risk of a binary outcome.

    Examples
    --------
    >>> import numpy as np
    >>> from dask_stability import bootstrap_predictions
    >>> X = np.linspace(0, 1, 40)[:, None]
    >>> curve = FunctionModel(
    ...     fit=lambda X, y: np.polyfit(X[:, 0], y, deg=2),
    ...     predict=lambda coefficients, X: np.polyval(coefficients, X[:, 0]),
    ... )
    >>> bootstrap_predictions(curve, X, np.sin(3 * X[:, 0]), n_bootstrap=20)["bootstrap"].shape
    (20, 40)
    """

    units: Array | None = None  # set by an audit: the row or cluster that each row is a copy of

    def __init__(
        self,
        fit: Callable[..., Any],
        predict: Callable[[Any, Any], Any],
        predicts: str = "numbers",
        *,
        event: Any = None,
    ) -> None:
        if not (callable(fit) and callable(predict)):
            raise InputError("FunctionModel takes two functions: fit(X, y) and predict(fitted, X).")
        check_option("predicts", predicts, ("numbers", "risk"))
        # As attributes, the two parameters would hide the methods of the same names.
        self._functions = {"fit": fit, "predict": predict}
        self.predicts, self.event = predicts, event

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return self._functions | {"predicts": self.predicts, "event": self.event}

    def set_params(self, **params: Any) -> Self:
        FunctionModel.__init__(self, **self.get_params() | params)
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        if self.predicts == "risk":
            tags.estimator_type, tags.classifier_tags = "classifier", ClassifierTags()
        else:
            tags.estimator_type, tags.regressor_tags = "regressor", RegressorTags()
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Keep what the function returns in ``fitted_``."""
        has_fields = isinstance(y, np.ndarray) and y.dtype.names is not None
        is_censored = has_fields or np.shape(y)[1:] == (2,)
        self._event_at = 1  # its column of predict_proba
        if self.predicts == "risk" and not is_censored:
            self.classes_ = np.unique(y)
            self._event_at = _position_of_event(self.classes_.tolist(), self.event)
        extras = {} if sample_weight is None else {"sample_weight": sample_weight}
        function = self._functions["fit"]
        if "groups" in inspect.signature(function).parameters:
            extras["groups"] = np.arange(X.shape[0]) if self.units is None else self.units
            if len(extras["groups"]) != X.shape[0]:
                raise RefitError("an earlier step changes the rows, so fit's groups cannot be told")
        self.fitted_ = function(X, y, **extras)
        return self

    def numbers(self, X: Any) -> Any:
        """What the function predicts, as it is."""
        return in_order_of(X, self._functions["predict"](self.fitted_, X))

    def predict(self, X: Any) -> Array:
        """The numbers; or, of a binary outcome, the likelier class."""
        if hasattr(self, "classes_"):
            return np.asarray(self.classes_[self.predict_proba(X).argmax(axis=1)])
        return np.asarray(self.numbers(X))

    @available_if(lambda model: model.predicts == "risk")
    def predict_proba(self, X: Any) -> Array:
        """The probability of each of ``classes_``."""
        n_points = X.shape[0]
        risks = as_risks(self.numbers(X), n_points)[:, 0]
        return np.column_stack([1 - risks, risks] if self._event_at else [risks, 1 - risks])


def _position_of_event(classes: list[Any], event: Any) -> int:
    if len(classes) != 2:
        raise InputError(f"A risk is of one of two classes, but y has {len(classes)}")
    event = conventional_event(classes) if event is None else as_class("event", event, classes)
    if event is None:
        raise InputError(
            f"The labels {classes} do not say whose risk the function gives. Pass event= to "
            "FunctionModel, or code y as 0 and 1"
        )
    return classes.index(event)


def as_risks(values: Any, n_points: int, n_horizons: int = 1) -> Array:
    """A row of probabilities for each point."""
    risks = np.asarray(values, np.float64)
    if n_horizons == 1 and risks.shape in ((n_points,), (1, n_points)):
        risks = risks.reshape(n_points, 1)
    if risks.shape != (n_points, n_horizons):
        wanted = "one risk" if n_horizons == 1 else f"a row of {n_horizons} risks, by horizon,"
        raise RefitError(
            f"it gave shape {risks.shape} where {wanted} for each of {n_points} points is needed"
        )
    if not ((risks >= 0) & (risks <= 1)).all():
        raise RefitError(
            "it gave risks that are NaN or outside 0 to 1; a linear predictor or a hazard ratio "
            "must be turned into a probability"
        )
    return risks
