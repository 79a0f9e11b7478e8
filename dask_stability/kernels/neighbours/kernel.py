"""Nearest neighbours. A draw takes the first k by count from each point's list of near rows.

A table that many draws share is listed once, deep enough for nearly all of them. Any other is
searched among the rows of its draw. Both give the same bits, so which is used affects only speed.
"""

from collections import Counter
from collections.abc import Sequence
from math import ceil, log2, sqrt
from typing import Any

import numpy as np
import sklearn

from dask_stability.kernels.base import Fitted, Kernel, require_defaults, unknown_value
from dask_stability.kernels.features import Features
from dask_stability.kernels.neighbours import ties
from dask_stability.kernels.neighbours.search import Listing, nearest
from dask_stability.kernels.neighbours.votes import (
    DOUBTFUL,
    MOST_BLUR,
    MOST_TIED,
    SHORT,
    Ballot,
    vote,
)
from dask_stability.kernels.users_features import UsersFeatures
from dask_stability.study.plan import Array
from dask_stability.study.resampling.base import Draw
from dask_stability.study.sample import Sample

#: Lists are kept by insertion, whose cost grows with the square of their length.
_MOST_NEIGHBOURS, _MOST_DEPTH = 200, 512
_MOST_LISTED = 2**24  # entries of a shared listing: 200 MB
_SEARCHES_PER_LISTING = 3  # about what a listing costs, so it is made when as much has been spent
#: In the time that scikit-learn takes over a pair of sparse rows, and over each of a row's entries,
#: the kernel gets through at least this many columns.
_COLUMNS_PER_PAIR, _COLUMNS_PER_ENTRY = 100, 10
#: Beyond this, a search that prunes nothing only matches BLAS, unless the processor has AVX-512.
_MOST_PREPARED_COLUMNS = 400
_LARGEST_NORM = 1e300  # squared; no distance between such rows overflows
_EPSILON = np.finfo(np.float64).eps


class NeighboursKernel(Kernel):
    name, size_parameter = "neighbours", "n_neighbors"

    def __init__(self, estimator: Any, sample: Sample) -> None:
        super().__init__(estimator, sample)
        model = self.model
        known = "n_neighbors", "weights", "algorithm", "leaf_size", "p", "metric", "n_jobs"
        require_defaults(model, *known)
        if model.weights not in (None, "uniform", "distance"):
            raise unknown_value(model, "weights")
        if (power := ties.power_of(model)) not in (1, 2):
            raise unknown_value(model, "metric" if power is None else "p")
        if not self._takes(model.n_neighbors):
            raise unknown_value(model, "n_neighbors")
        if sample.weights is not None:
            raise self.refusal("is given sample weights")
        self.is_squared, self.by_distance = bool(power == 2), model.weights == "distance"
        self.outcomes = np.array(sample.target, np.float64)
        self.n_classes = 0 if sample.classes is None else len(sample.classes)

    @staticmethod
    def _takes(k: Any) -> bool:
        return isinstance(k, int | np.integer) and 1 <= int(k) <= _MOST_NEIGHBOURS

    def admit(self, features: Features) -> None:
        super().admit(features)
        if features.is_sparse and self.model.algorithm not in ("auto", "brute"):
            raise self.refusal("cannot use its tree on a sparse table")
        if features.n_columns > _MOST_PREPARED_COLUMNS and not isinstance(features, UsersFeatures):
            raise self.refusal("is given too many columns for a search of each resample to pay")
        if features.n_entries is not None:
            entries_per_row = features.n_entries / features.n_rows
            if features.n_columns > _COLUMNS_PER_PAIR + _COLUMNS_PER_ENTRY * entries_per_row:
                raise self.refusal("is given a wide sparse table")
        if not sklearn.get_config()["enable_cython_pairwise_dist"]:
            raise self.refusal("is set to measure distances otherwise than its kernel assumes")
        if not features.n_columns or not _norms(features).max() < _LARGEST_NORM:
            raise self.refusal("is given no columns, or numbers too large to square")

    def fit(
        self, features: Features, draws: Sequence[Draw], *, leverage: bool = False
    ) -> list[Fitted | None]:
        fits = (self.stages(features, draw, [self.model.n_neighbors]) for draw in draws)
        return [stages[0] if stages else None for stages in fits]

    def stages(self, features: Features, draw: Draw, sizes: Sequence[int]) -> list[Fitted] | None:
        if not all(map(self._takes, sizes)) or max(sizes) > len(draw.rows):
            return None
        points = np.arange(len(_matrix(features)))[features.points]
        listing, lists = self._listed(features, draw, points, int(max(sizes)))
        fits = []
        for k in sizes:
            predictions = self._predict(features, draw, points, int(k), listing, lists)
            if predictions is None:
                return None
            fits.append(Fitted(predictions if self.n_classes else predictions[:, 0]))
        return fits

    def retrace(self, features: Features, draw: Draw, fitted: Any) -> Fitted | None:
        """Brute force may round a distance of zero up, and so give other rows a trace of weight."""
        [ours] = self.fit(features, [draw])
        if not ours:
            raise self.refusal("has ties between neighbours that only its own fit can decide")
        if not (self.by_distance and self._multiplies(features, draw, fitted.n_neighbors)):
            return ours
        tables = features.as_given(features.points)
        if self.sample.classes is None:
            theirs = np.concatenate([fitted.predict(table) for table in tables])
            allowed = MOST_BLUR * float(np.ptp(self.outcomes))
        else:
            theirs, allowed = np.zeros_like(ours.predictions), MOST_BLUR
            seen = np.unique(self.outcomes[draw.rows]).astype(int)
            theirs[:, seen] = np.concatenate([fitted.predict_proba(table) for table in tables])
        is_close = np.abs(theirs - ours.predictions) <= allowed
        return Fitted(np.where(is_close, theirs, ours.predictions))

    def _multiplies(self, features: Features, draw: Draw, k: int) -> bool:
        """Whether scikit-learn gets distances from inner products, and so rounds them more."""
        return self.is_squared and ties.is_brute(self.model, features, k=k, n_drawn=len(draw.rows))

    def _search(self, features: Features, *, rows: Array, points: Array, depth: int) -> Listing:
        matrix = _matrix(features)
        return nearest(matrix, rows=rows, points=points, depth=depth, is_squared=self.is_squared)

    def _listed(
        self, features: Features, draw: Draw, points: Array, k: int
    ) -> tuple[Listing, Array]:
        """A listing that should reach past the k-th neighbour, and each point's list in it."""
        n_rows, depth = features.n_rows, _depth(k, share=len(draw.rows) / features.n_rows)
        # Every fold's points are among the training rows, which are listed together.
        start = 0 if points.min() < n_rows else n_rows
        end = n_rows if points.max() < n_rows else len(_matrix(features))
        key = "neighbours", self.is_squared, depth, start, end
        searched: Counter[Any] = features.shared("points searched", Counter)
        searched[key] += len(points)
        is_due = searched[key] > _SEARCHES_PER_LISTING * (end - start)
        if not is_due or depth > _MOST_DEPTH or depth * (end - start) > _MOST_LISTED:
            found = self._search(
                features, rows=np.flatnonzero(draw.counts), points=points, depth=k + 1
            )
            return found, np.arange(len(points))

        def build() -> Listing:
            everywhere = np.arange(start, end)
            return self._search(features, rows=np.arange(n_rows), points=everywhere, depth=depth)

        return features.shared(key, build), points - start

    def _predict(
        self, features: Features, draw: Draw, points: Array, k: int, listing: Listing, lists: Array
    ) -> Array | None:
        counts = np.ascontiguousarray(draw.counts, np.int64)
        ballot = Ballot(counts, self.outcomes, self.n_classes, k, self.by_distance, self.is_squared)
        errors = np.zeros(len(points))
        if self._multiplies(features, draw, k):  # the worst case of two norms and a product
            errors = 2 * (features.n_columns + 2) * _EPSILON * _norms(features)[points]
        predictions, states = vote(ballot, *listing, lists, errors)
        if len(short := np.flatnonzero(states == SHORT)):
            rows, enough = np.flatnonzero(counts), k + MOST_TIED + 1
            deeper = self._search(features, rows=rows, points=points[short], depth=enough)
            found = vote(ballot, *deeper, np.arange(len(short)), errors[short])
            predictions[short], states[short] = found
        if (is_doubtful := states == DOUBTFUL).any():
            asked = ties.ask(self.model, self.sample, features, draw, k=k, is_doubtful=is_doubtful)
            if asked is None:
                return None
            predictions[is_doubtful] = asked
        return predictions


def _matrix(features: Features) -> Array:
    return features.shared("row by row", lambda: np.ascontiguousarray(features.matrix))


def _norms(features: Features) -> Array:
    matrix = _matrix(features)
    return features.shared("squared norms", lambda: np.einsum("ij,ij->i", matrix, matrix))


def _depth(k: int, *, share: float) -> int:
    """Rows among which a draw of this share of them all but surely holds more than k.

    Their count is about Poisson, and this is five standard deviations clear. It is a power of two
    so that a grid over k shares a few listings.
    """
    return int(2 ** ceil(log2((k + 5 * sqrt(k) + 10) / share)))
