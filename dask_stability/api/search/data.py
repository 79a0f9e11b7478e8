"""A search's tables, checked."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.utils.multiclass import check_classification_targets

from dask_stability.api.data import computed_together
from dask_stability.errors import InputError
from dask_stability.study import tables
from dask_stability.study.outcomes import Numbers, Outcome, Probabilities
from dask_stability.study.plan import Array, KnownArray
from dask_stability.study.sample import Sample
from dask_stability.study.tables import Table


@dataclass(frozen=True, kw_only=True)
class Data:
    """The rows as the user gave them, before any step of a pipeline."""

    sample: Sample
    given_y: Table  # with any name and index, for a pipeline's steps and for scorers
    outcome: Outcome
    known: dict[str, KnownArray]
    clusters: Array | None
    weights: Array | None

    @classmethod
    def checked(
        cls,
        X: Any,
        y: Any,
        *,
        has_classes: bool,
        groups: Any = None,
        sample_weight: Any = None,
        X_test: Any = None,
        y_test: Any = None,
    ) -> Self:
        X, y, groups, sample_weight = computed_together(X, y, groups, sample_weight)
        X_test, y_test = computed_together(X_test, y_test)
        given_points, given_y = (X, X_test), y
        X = tables.as_table("X", X)
        given = tables.as_aligned("y", y, "X", X)
        y = tables.plain_values("y", given)
        outcome = _outcome(y, has_classes)
        points, known = [X], outcome.known(y, name="y", field="outcome", dim="point")
        if (X_test is None) != (y_test is None):
            raise InputError("Pass both X_test and y_test, or neither.")
        if X_test is not None:
            points.append(tables.as_table("X_test", X_test))
            tables.check_same_columns("X_test", points[1], "X", X)
            y_test = tables.as_aligned("y_test", y_test, "X_test", points[1])
            tables.check_same_columns("y_test", y_test, "y", given)
            known |= outcome.known(y_test, name="y_test", field="test_outcome", dim="test_point")
        if sample_weight is not None and np.all(np.asarray(sample_weight) == 0):
            raise InputError("Every sample_weight is zero. At least one row must count.")
        if (weights := tables.as_weights(sample_weight, "X", X)) is not None:
            known["sample_weight"] = KnownArray(("point",), weights)
        points = list(map(tables.for_model, given_points, points))
        return cls(
            sample=Sample(points[0], y, tuple(points), outcome.target, outcome.classes),
            given_y=tables.for_model(given_y, given),
            outcome=outcome,
            known=known,
            clusters=tables.group_codes(groups, "X", X),
            weights=weights,
        )

    def dealt(self, n_parts: int, seed: int, *, rows: Array | None = None) -> Array:
        """The part, from 0, of each row or of each of ``rows``. Parts keep clusters whole.

        Classes are not shared out evenly, as the number of events is part of a score's error.
        """
        random = np.random.default_rng(seed)
        rows = np.arange(self.sample.n_rows) if rows is None else rows
        if self.clusters is not None:
            parts = random.permutation(self.clusters.max() + 1) % n_parts
            return np.asarray(parts[self.clusters[rows]])
        parts = random.permutation(len(rows)) % n_parts
        if self.sample.classes is not None:
            for label in self.sample.classes:  # without a class, many scores are undefined
                [own] = np.nonzero(self.sample.y[rows] == label)
                if len(own) > 1 and np.ptp(parts[own]) == 0:
                    parts[own[0]] = (parts[own[0]] + 1) % n_parts
        return parts


def _outcome(y: Array, has_classes: bool) -> Outcome:
    if not has_classes:
        return Numbers(y, "predict", name="y")
    check_classification_targets(y)
    if y.ndim > 1:
        raise InputError(f"A classifier's y must be one column of labels; got shape {y.shape}.")
    return Probabilities(y, "predict_proba", name="y")
