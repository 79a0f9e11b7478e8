"""Nearest neighbours. A draw takes the first k by count from each point's list of near rows.

A table that many draws share is listed once, deep enough for nearly all of them. Any other is
searched among the rows of its draw. Both give the same bits, so which is used affects only speed.

Where a tie or rounding could change a prediction, scikit-learn is asked about that point alone.
"""

from collections import Counter
from collections.abc import Sequence
from functools import cache, partial
from math import ceil, log2, sqrt
from typing import Any

import numpy as np
import sklearn
from sklearn.base import clone
from threadpoolctl import ThreadpoolController

from dask_stability.kernels.base import Fitted, Kernel, require_defaults, unknown_value
from dask_stability.kernels.features import Features, UsersFeatures
from dask_stability.kernels.neighbours.search import NeighbourLists, nearest
from dask_stability.kernels.neighbours.votes import (
    DOUBTFUL,
    MOST_TIED,
    MOST_WEIGHT_ERROR,
    SHORT,
    Voters,
    vote,
)
from dask_stability.study.plan import Array
from dask_stability.study.resampling.base import Draw
from dask_stability.study.sample import Sample
from dask_stability.study.tables import Table, take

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
#: With more of the points to ask about, the kernel saves too little to be worth its own search.
_MOST_ASKED = 0.5
#: With few points, asking costs as much as a whole refit. That is worth it only for chance ties,
#: which most draws lack.
_FEW_POINTS, _CHANCE_TIES = 1000, 2
_POWERS = {"euclidean": 2, "l2": 2, "manhattan": 1, "cityblock": 1, "l1": 1}
_MOST_TREE_COLUMNS = 15  # beyond which ``algorithm="auto"`` is brute force
_CLOSE_VOTE = 1e-12  # ``predict`` adds the same weights in another order, which moves far less


class NeighboursKernel(Kernel):
    name, size_parameter = "neighbours", "n_neighbors"

    def __init__(self, estimator: Any, sample: Sample) -> None:
        super().__init__(estimator, sample)
        model = self.model
        known = "n_neighbors", "weights", "algorithm", "leaf_size", "p", "metric", "n_jobs"
        require_defaults(model, *known)
        if model.weights not in (None, "uniform", "distance"):
            raise unknown_value(model, "weights")
        if (power := power_of(model)) not in (1, 2):
            raise unknown_value(model, "metric" if power is None else "p")
        if not self._takes(model.n_neighbors):
            raise unknown_value(model, "n_neighbors")
        if sample.weights is not None:
            raise self.refusal("is given sample weights")
        self.is_squared, self.by_distance = bool(power == 2), model.weights == "distance"
        self.nearest = partial(nearest, is_squared=self.is_squared)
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

    def stages(self, features: Features, draw: Draw, sizes: Sequence[int]) -> list[Fitted]:
        if not all(map(self._takes, sizes)) or max(sizes) > len(draw.rows):
            raise unknown_value(self.model, "n_neighbors")
        points = np.arange(len(_matrix(features)))[features.points]
        listing, lists = self._listed(features, draw, points, int(max(sizes)))
        each = [self._predict(features, draw, points, int(k), listing, lists) for k in sizes]
        return [Fitted(found if self.n_classes else found[:, 0]) for found in each]

    def retrace(self, features: Features, draw: Draw, fitted: Any) -> Fitted | None:
        """Allow for brute force, which may round a zero distance up and give other rows weight."""
        [ours] = self.stages(features, draw, [self.size])
        if not (self.by_distance and self._multiplies(features, draw, fitted.n_neighbors)):
            return ours
        tables = features.as_given(features.points)
        if self.sample.classes is None:
            theirs = np.concatenate([fitted.predict(table) for table in tables])
            allowed = MOST_WEIGHT_ERROR * float(np.ptp(self.outcomes))
        else:
            theirs, allowed = np.zeros_like(ours.predictions), MOST_WEIGHT_ERROR
            seen = np.unique(self.outcomes[draw.rows]).astype(int)
            theirs[:, seen] = np.concatenate([fitted.predict_proba(table) for table in tables])
        is_close = np.abs(theirs - ours.predictions) <= allowed
        return Fitted(np.where(is_close, theirs, ours.predictions))

    def _multiplies(self, features: Features, draw: Draw, k: int) -> bool:
        """Whether scikit-learn gets distances from inner products, and so rounds them more."""
        return self.is_squared and is_brute(self.model, features, k=k, n_drawn=len(draw.rows))

    def _listed(
        self, features: Features, draw: Draw, points: Array, k: int
    ) -> tuple[NeighbourLists, Array]:
        """A listing that should reach past the k-th neighbour, and each point's list in it."""
        # A draw's count among listed rows is about Poisson, and this depth is five standard
        # deviations clear of k. It is a power of two so that a grid over k shares a few listings.
        matrix, n_rows = _matrix(features), features.n_rows
        depth = int(2 ** ceil(log2((k + 5 * sqrt(k) + 10) / (len(draw.rows) / n_rows))))
        # Every fold's points are among the training rows, which are listed together.
        start = 0 if points.min() < n_rows else n_rows
        end = n_rows if points.max() < n_rows else len(matrix)
        key = "neighbours", self.is_squared, depth, start, end
        searched: Counter[Any] = features.shared("points searched", Counter)
        searched[key] += len(points)
        is_due = searched[key] > _SEARCHES_PER_LISTING * (end - start)
        if not is_due or depth > _MOST_DEPTH or depth * (end - start) > _MOST_LISTED:
            drawn = np.flatnonzero(draw.counts)
            return self.nearest(matrix, rows=drawn, points=points, depth=k + 1), np.arange(
                len(points)
            )

        def build() -> NeighbourLists:
            everywhere = np.arange(start, end)
            return self.nearest(matrix, rows=np.arange(n_rows), points=everywhere, depth=depth)

        return features.shared(key, build), points - start

    def _predict(
        self,
        features: Features,
        draw: Draw,
        points: Array,
        k: int,
        listing: NeighbourLists,
        lists: Array,
    ) -> Array:
        counts = np.ascontiguousarray(draw.counts, np.int64)
        voters = Voters(counts, self.outcomes, self.n_classes, k, self.by_distance, self.is_squared)
        errors = np.zeros(len(points))
        if self._multiplies(features, draw, k):  # the worst case of two norms and a product
            errors = 2 * (features.n_columns + 2) * _EPSILON * _norms(features)[points]
        predictions, states = vote(voters, *listing, lists, errors)
        if len(short := np.flatnonzero(states == SHORT)):
            rows, enough = np.flatnonzero(counts), k + MOST_TIED + 1
            deeper = self.nearest(_matrix(features), rows=rows, points=points[short], depth=enough)
            found = vote(voters, *deeper, np.arange(len(short)), errors[short])
            predictions[short], states[short] = found
        if (is_doubtful := states == DOUBTFUL).any():
            asked = ask(self.model, self.sample, features, draw, k=k, is_doubtful=is_doubtful)
            if asked is None:
                raise self.refusal("has ties between neighbours that only its own fit can decide")
            predictions[is_doubtful] = asked
        return predictions


def _matrix(features: Features) -> Array:
    return features.shared("row by row", lambda: np.ascontiguousarray(features.matrix))


def _norms(features: Features) -> Array:
    matrix = _matrix(features)
    return features.shared("squared norms", lambda: np.einsum("ij,ij->i", matrix, matrix))


def power_of(model: Any) -> Any:
    """The ``p`` of the model's Minkowski distance, by whatever name; None for any other metric."""
    if not isinstance(model.metric, str):
        return None
    return model.p if model.metric == "minkowski" else _POWERS.get(model.metric)


def is_brute(model: Any, features: Features, *, k: int, n_drawn: int) -> bool:
    if features.is_sparse or model.algorithm == "brute":
        return True
    is_unfit_for_tree = features.n_columns > _MOST_TREE_COLUMNS or k >= n_drawn // 2
    return bool(model.algorithm == "auto" and is_unfit_for_tree)


def _predicted(model: Any, table: Table, n_classes: int) -> Array:
    """A fitted model's predictions in a kernel's form. Its classes must be codes."""
    if not n_classes:
        return np.asarray(model.predict(table))[:, None]
    shares = np.zeros((table.shape[0], n_classes))
    shares[:, model.classes_] = model.predict_proba(table)
    second, first = np.sort(shares)[:, -2:].T
    if model.weights == "distance" and (first - second < _CLOSE_VOTE).any():
        labels = model.predict(table)
        beaten = np.flatnonzero(labels != shares.argmax(axis=1))
        shares[beaten, labels[beaten]] = np.nextafter(first[beaten], 2)
    return shares


def ask(
    model: Any, sample: Sample, features: Features, draw: Draw, *, k: int, is_doubtful: Array
) -> Array | None:
    """The estimator's predictions at the doubtful points; or None to leave it the whole draw.

    They must be what it would give among all points. A tree, and a direct sum of differences, treat
    each point alone. Euclidean brute force multiplies a chunk of points by the rows, and how BLAS
    rounds a product may depend on its place in the chunk.
    """
    if len(is_doubtful) < _FEW_POINTS and is_doubtful.sum() > _CHANCE_TIES:
        return None
    if is_doubtful.mean() > _MOST_ASKED:
        return None
    [X], tables = features.as_given(draw.rows), features.as_given(features.points)
    masks = np.split(is_doubtful, np.cumsum([table.shape[0] for table in tables])[:-1])
    chosen = [np.flatnonzero(mask) for mask in masks]
    if is_brute(model, features, k=k, n_drawn=len(draw.rows)):
        if any(library["num_threads"] > 1 for library in _openmp().info()):
            return None  # it then shares out rows or points, as there are fewer or more points
        is_by_blas = power_of(model) == 2 and not features.is_sparse
        if is_by_blas and not all(map(_is_whole, [X, *tables])):
            if not all(np.asarray(table).dtype == np.float64 for table in [X, *tables]):
                return None  # other types are multiplied in chunks of another size
            chosen = [_in_their_places(mask) for mask in masks]
    if sum(map(len, chosen)) > max(_MOST_ASKED * len(is_doubtful), 2 * _chunk_size()):
        return None
    assert sample.target is not None
    fitted = clone(model).set_params(n_neighbors=k).fit(X, sample.target[draw.rows])
    n_classes = 0 if sample.classes is None else len(sample.classes)
    answers = []
    for table, mask, points in zip(tables, masks, chosen, strict=True):
        if len(points):
            order = np.argsort(points)
            wanted = order[mask[points[order]]]
            answers.append(_predicted(fitted, take(table, points), n_classes)[wanted])
    return np.concatenate(answers)


def _chunk_size() -> int:
    return int(sklearn.get_config()["pairwise_dist_chunk_size"])


def _in_their_places(is_wanted: Array) -> Array:
    """The fewest chunks of points in which each wanted one has the place that it has among all."""
    size = _chunk_size()
    n_whole = len(is_wanted) // size * size
    chunks, rest = is_wanted[:n_whole].reshape(-1, size), np.arange(n_whole, len(is_wanted))
    sources = np.argsort(~chunks, axis=0, kind="stable")[: chunks.sum(axis=0).max()]
    points = (sources * size + np.arange(size)).ravel()
    return np.concatenate([points, rest]) if is_wanted[n_whole:].any() else points


def _is_whole(table: Table) -> bool:
    """Whether products of rows are whole numbers below 2**53, and so are never rounded."""
    values = np.asarray(table, np.float64)
    return bool((values == np.rint(values)).all() and np.square(values).sum(axis=1).max() < 2**50)


@cache
def _openmp() -> Any:
    return ThreadpoolController().select(user_api="openmp")
