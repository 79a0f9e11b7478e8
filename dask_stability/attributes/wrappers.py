"""The estimators that fit one inner model, and predict with it."""

from typing import Any

from sklearn.compose import TransformedTargetRegressor
from sklearn.feature_selection import RFE
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV

from dask_stability.study.parts import is_search, only_scores

_WRAPPERS = RFE, FixedThresholdClassifier, TunedThresholdClassifierCV


def wrapped_parameter(estimator: Any) -> str | None:
    """The parameter that holds the unfitted inner model, if this is such an estimator."""
    if isinstance(estimator, TransformedTargetRegressor):
        return "regressor"
    is_wrapper = isinstance(estimator, _WRAPPERS) or is_search(estimator) or only_scores(estimator)
    return "estimator" if is_wrapper else None


def wrapped_model(fitted: Any) -> Any:
    """The fitted inner model, or None."""
    if is_search(fitted):
        return getattr(fitted, "best_estimator_", None)
    parameter = wrapped_parameter(fitted)
    return None if parameter is None else getattr(fitted, f"{parameter}_")
