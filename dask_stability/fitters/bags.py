"""How scikit-learn's ensembles make their members."""

from numbers import Integral
from typing import Any

import numpy as np
from sklearn.base import clone, is_classifier
from sklearn.ensemble import BaggingClassifier, BaggingRegressor
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from sklearn.utils.class_weight import compute_sample_weight

from dask_stability.plan import Array
from dask_stability.resampling import Bag, member_seeds


def is_bagging(ensemble: Any) -> bool:
    return isinstance(ensemble, BaggingRegressor | BaggingClassifier)


def member_of(ensemble: Any) -> Any:
    """Return the unfitted estimator of which every member is a copy."""
    if not is_bagging(ensemble):
        params = {name: getattr(ensemble, name) for name in ensemble.estimator_params}
        return clone(ensemble.estimator).set_params(**params)
    if ensemble.estimator is None:
        return DecisionTreeClassifier() if is_classifier(ensemble) else DecisionTreeRegressor()
    return ensemble.estimator


def bag_of(ensemble: Any, n_rows: int, n_columns: int) -> Bag:
    """Return how members are drawn from data of this shape."""
    n_drawn = _count(ensemble.max_samples, n_rows)
    if not is_bagging(ensemble):
        return Bag(n_rows, n_drawn, bool(ensemble.bootstrap), n_columns, n_columns, False)
    columns = _count(ensemble.max_features, n_columns), bool(ensemble.bootstrap_features)
    return Bag(n_rows, n_drawn, bool(ensemble.bootstrap), n_columns, *columns)


def chances_left_out(ensemble: Any, y: Array) -> Array:
    """Each row's chance of being out of bag for one member."""
    n_rows, share = len(y), ensemble.max_samples
    n_drawn = _count(share, n_rows)
    if not ensemble.bootstrap:
        return np.full(n_rows, max(1 - n_drawn / n_rows, 0) if is_bagging(ensemble) else 0)
    # A forest draws rows in proportion to their class weights, and takes a share of the weights'
    # sum. "balanced_subsample" alone weights the rows after an even draw.
    weights = np.ones(n_rows)
    if getattr(ensemble, "class_weight", None) not in (None, "balanced_subsample"):
        weights = compute_sample_weight(ensemble.class_weight, y)
        if not (share is None or isinstance(share, Integral)):
            n_drawn = max(1, int(share * weights.sum()))
    return np.asarray((1 - weights / weights.sum()) ** n_drawn)


def _count(count_or_share: Any, size: int) -> int:
    if count_or_share is None or isinstance(count_or_share, Integral):
        return int(count_or_share or size)
    return max(1, int(count_or_share * size))


def member_seed(ensemble: Any, seed: int) -> int:
    """The ``random_state`` of a member that has just one, given its seed from the ensemble."""
    return int(member_seeds(seed, 1)[0] if is_bagging(ensemble) else seed)


def draws_like(fitted: Any, bag: Bag, seed: int) -> bool:
    """Whether a fitted ensemble's first member has the columns and rows that ``bag`` draws."""
    columns, rows = bag.draw(seed)
    own_columns = fitted.estimators_features_[0] if is_bagging(fitted) else columns
    own_rows = fitted.estimators_samples_[0]
    return np.array_equal(own_columns, columns) and np.array_equal(np.sort(own_rows), np.sort(rows))
