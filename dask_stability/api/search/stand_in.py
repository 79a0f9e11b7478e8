"""What a scorer is given in place of a fitted ensemble."""

from typing import Any, NoReturn

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

from dask_stability.errors import InputError
from dask_stability.study.fingerprint import describe_data
from dask_stability.study.plan import Array
from dask_stability.study.tables import Table, as_pandas, as_table

_WHAT_IT_IS = (
    "In a search, a scorer gets a stand-in that holds only the averaged members' predictions for "
    "the rows that are passed with it"
)


class _StandIn(BaseEstimator):
    def __init__(self, X: Table, predictions: Array) -> None:
        self.X, self.predictions = X, predictions

    def _at(self, X: Any) -> Array:
        if X is not self.X and describe_data(as_table("X", X)) != describe_data(as_pandas(self.X)):
            raise InputError(
                f"{_WHAT_IT_IS}, but the scorer asked about another table. Predict for X as it "
                "is given, and take any subset afterwards."
            )
        return self.predictions.copy()

    def fit(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(f"{_WHAT_IT_IS}. It cannot be fitted.")

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{_WHAT_IT_IS}. It has no {name}.")

    def __repr__(self, N_CHAR_MAX: int = 0) -> str:
        return f"{type(self).__name__}()"


class AveragedRegressor(RegressorMixin, _StandIn):
    def predict(self, X: Any) -> Array:
        return self._at(X)


class AveragedClassifier(ClassifierMixin, _StandIn):
    def __init__(self, X: Table, predictions: Array, classes: Array) -> None:
        super().__init__(X, predictions)
        self.classes = self.classes_ = classes

    def predict(self, X: Any) -> Array:
        return np.asarray(self.classes_[self._at(X).argmax(axis=1)])

    def predict_proba(self, X: Any) -> Array:
        return self._at(X)

    def predict_log_proba(self, X: Any) -> Array:
        with np.errstate(divide="ignore"):
            return np.asarray(np.log(self._at(X)))
