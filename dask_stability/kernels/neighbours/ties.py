"""Points that only scikit-learn can answer for, asked of it so that it answers as it would for all.

A tree, and a direct sum of differences, treat each point alone. Euclidean brute force multiplies
a chunk of points by the rows, and how BLAS rounds a product may depend on its place in the chunk.
"""

from functools import cache
from typing import Any

import numpy as np
import sklearn
from sklearn.base import clone
from threadpoolctl import ThreadpoolController

from dask_stability.kernels.features import Features
from dask_stability.study.plan import Array
from dask_stability.study.resampling.base import Draw
from dask_stability.study.sample import Sample
from dask_stability.study.tables import Table, take

#: With more of the points to ask about, the kernel saves too little to be worth its own search.
_MOST_ASKED = 0.5
#: With few points, asking costs as much as a whole refit. That is worth it only for chance ties,
#: which most draws lack.
_FEW_POINTS, _CHANCE_TIES = 1000, 2
_POWERS = {"euclidean": 2, "l2": 2, "manhattan": 1, "cityblock": 1, "l1": 1}
_MOST_TREE_COLUMNS = 15  # beyond which ``algorithm="auto"`` is brute force
_CLOSE_VOTE = 1e-12  # ``predict`` adds the same weights in another order, which moves far less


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
    """As a kernel gives it, from a model whose classes are positions."""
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
    """The estimator's predictions at the doubtful points; or None to leave it the whole draw."""
    if len(is_doubtful) < _FEW_POINTS and is_doubtful.sum() > _CHANCE_TIES:
        return None
    if is_doubtful.mean() > _MOST_ASKED:
        return None
    [X], tables = features.as_given(draw.rows), features.as_given(features.points)
    masks = np.split(is_doubtful, np.cumsum([table.shape[0] for table in tables])[:-1])
    chosen = [np.flatnonzero(mask) for mask in masks]
    if is_brute(model, features, k=k, n_drawn=len(draw.rows)):
        if _uses_threads():  # it then shares out rows or points, as there are fewer or more points
            return None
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


def _uses_threads() -> bool:
    return any(library["num_threads"] > 1 for library in _openmp().info())
