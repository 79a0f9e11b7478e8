"""A draw's rows, gathered once for a solver; and the predictions of its coefficients."""

import numpy as np

from dask_stability.errors import Unsupported
from dask_stability.jit import CACHE_LINE, aligned, inlined, vectorised
from dask_stability.jit.arithmetic import exp_of_negative
from dask_stability.kernels.features import Features
from dask_stability.kernels.logistic.loss import LogitProblem, SparsePart
from dask_stability.kernels.preparation.steps import is_constant
from dask_stability.study.plan import Array
from dask_stability.study.resampling.base import Draw
from dask_stability.study.sample import Sample

_LINE = CACHE_LINE // 8  # numbers in one. Columns that start on a line are read a fifth faster.
_NEAR_TIE = 1e-12  # between log odds this close, the estimator's rounding picks the label

_is_constant = inlined(is_constant)


class LogitTable:
    """A kernel's table and outcomes, in the one form for which the loops are compiled."""

    def __init__(self, features: Features, sample: Sample, *, keeps_sparse: bool) -> None:
        assert sample.target is not None
        assert sample.classes is not None
        self.n_rows, self.n_columns = features.n_rows, features.n_columns
        self.is_sparse, self.n_classes = features.is_sparse, len(sample.classes)
        self.compressed = features.compressed if keeps_sparse else None
        dense = np.empty((0, features.compressed.shape[0])) if keeps_sparse else features.matrix.T
        self.columns = _read_only(dense, np.float64)
        self.codes = _read_only(sample.target, np.int64)
        given = np.ones(self.n_rows) if sample.weights is None else sample.weights
        self.weights = _read_only(given, np.float64)


def _read_only(values: Array, dtype: type) -> Array:
    view: Array = np.ascontiguousarray(values, dtype).view()
    view.flags.writeable = False
    return view


class LogitBag:
    """A draw's distinct rows, scaled and weighted as the model is given them."""

    whole: "LogitBag | None" = None  # if this is an inner fold, the draw that was split

    def __init__(
        self, table: LogitTable, draw: Draw, class_weights: Array, *, intercept: float, scales: bool
    ) -> None:
        """Raise `Unsupported` unless the draw has two classes or more, and each has weight."""
        self.table, self.draw, self.intercept = table, draw, intercept
        self.width = table.n_columns + (intercept != 0)  # the coefficients of each class
        rows, copies, classes, labels, weights, total = _weigh(
            _read_only(draw.counts, np.int64), table.codes, table.weights, class_weights
        )
        self.copies = copies  # how many the draw holds of each of the problem's rows
        self.classes = classes  # the codes of those that the draw holds
        # An ensemble's member is given every row, and so every class, if only with a weight of 0.
        if len(classes) < (2 if draw.given is None else table.n_classes):
            raise Unsupported("a resample gives a class no weight")
        n_dense = len(table.columns) + (intercept != 0)
        n_scores = 1 if len(classes) == 2 else len(classes)
        room = aligned((n_dense + 2 * n_scores, len(rows)))
        columns, scores, residuals = room[:n_dense], room[n_dense:-n_scores], room[-n_scores:]
        # Centres and factors: the model is given ``(x - centres) * factors``.
        self.scaling = _gather(table.columns, rows, copies, intercept, scales, columns)
        self.problem = LogitProblem(
            columns=columns,
            labels=labels,
            weights=weights,
            total=total,
            n_predictors=table.n_columns,
            scores=scores,
            residuals=residuals,
        )
        self.sparse: SparsePart | None = None
        if table.compressed is not None:
            part = table.compressed[rows]
            self.sparse = SparsePart(
                part.indptr.astype(np.uint64), part.indices.astype(np.uint32), part.data
            )


@vectorised
def _weigh(
    counts: Array, codes: Array, given: Array, class_weights: Array
) -> tuple[Array, Array, Array, Array, Array, float]:
    """Return a draw's rows, copies, classes, labels, weights and total weight.

    The rows are those that have weight, padded to whole cache lines. No classes are returned if a
    drawn class has no weight, or a weight is negative.
    """
    rows, n_kept = np.empty(len(counts) + _LINE, np.int64), 0
    classes, places = np.empty(len(class_weights), np.int64), np.empty(len(class_weights), np.int64)
    for k in range(len(places)):
        places[k] = 0
    is_sound = True
    for r in range(len(counts)):
        is_drawn, has_weight = counts[r] > 0, counts[r] * given[r] > 0
        places[codes[r]] |= is_drawn + 2 * has_weight  # for now, two flags of the class
        rows[n_kept] = r  # written either way: a branch would guess wrong
        n_kept += has_weight
        is_sound &= given[r] >= 0
    n_classes = 0
    for k in range(len(places)):
        is_sound &= places[k] != 1  # drawn, but with no weight
        is_held, places[k], classes[n_classes] = places[k] > 0, n_classes, k
        n_classes += is_held
    size, total = (n_kept + _LINE - 1) // _LINE * _LINE, 0.0
    copies, labels, weights = np.empty(size), np.empty(size), np.empty(size)
    for i in range(size):
        rows[i] = r = rows[min(i, n_kept - 1)]
        copies[i], labels[i] = counts[r] * (i < n_kept), places[codes[r]]
        weights[i] = copies[i] * given[r] * class_weights[codes[r]]
        total += weights[i]
    return rows[:size], copies, classes[: n_classes * is_sound], labels, weights, total


@vectorised
def _gather(
    table: Array, rows: Array, copies: Array, intercept: float, scales: bool, out: Array
) -> tuple[Array, Array]:
    """Fill ``out``, perhaps as ``StandardScaler`` would; return its centres and factors."""
    centres, factors, n = np.empty(len(table)), np.empty(len(table)), 0.0
    for i in range(len(rows)):
        n += copies[i]
    for j in range(len(table), len(out)):
        for i in range(len(rows)):
            out[j, i] = intercept
    for j in range(len(table)):
        for i in range(len(rows)):
            out[j, i] = table[j, np.uint64(rows[i])]
        centres[j], factors[j] = 0.0, 1.0
        if not scales:
            continue
        total = squares = 0.0
        for i in range(len(rows)):
            total += copies[i] * (out[j, i] - out[j, 0])  # so that a constant is its own mean
        mean = out[j, 0] + total / n
        for i in range(len(rows)):
            squares += copies[i] * (out[j, i] - mean) ** 2
        variance = squares / n
        centres[j] = mean
        factors[j] = factor = 1.0 if _is_constant(variance, mean, n) else 1 / np.sqrt(variance)
        for i in range(len(rows)):
            out[j, i] = (out[j, i] - mean) * factor
    return centres, factors


def predict(bag: LogitBag, coefs: Array, points: slice | Array, out: Array) -> bool:
    """For each fit in ``coefs``, fill ``out`` with every class's probability at each point.

    Return whether each point's label is clear of rounding.
    """
    table, coefs = bag.table, coefs.reshape(-1, bag.width)
    if isinstance(points, slice):
        columns, first = table.columns, points.start or 0
    else:
        columns, first = _read_only(table.columns.take(points, axis=1), np.float64), 0
    if table.compressed is None:
        scores = np.zeros((len(coefs), out.shape[1]))
    else:
        scores = np.ascontiguousarray((table.compressed @ coefs[:, : table.n_columns].T)[points].T)
    return _predict(columns, first, *bag.scaling, bag.intercept, coefs, bag.classes, scores, out)


@vectorised
def _predict(
    columns: Array,
    first: int,
    centres: Array,
    factors: Array,
    intercept: float,
    coefs: Array,
    classes: Array,
    scores: Array,
    out: Array,
) -> bool:
    """Add the dense columns to ``scores``, fill ``out``, and say whether every label is clear."""
    n_points, start, n_doubts = np.uint64(scores.shape[1]), np.uint64(first), 0
    for k in range(len(coefs)):
        for j in range(len(columns)):
            centre, slope = centres[j], coefs[k, j] * factors[j]
            for r in range(n_points * np.uint64(slope != 0)):
                scores[k, r] += (columns[j, start + r] - centre) * slope
    per_fit, highest, sums = len(coefs) // len(out), np.empty(n_points), np.empty(n_points)
    odds = np.empty((len(classes), scores.shape[1]))
    for fit in range(len(out)):
        for r in range(n_points):  # with two classes, the first has a score of 0
            odds[0, r], highest[r], sums[r] = 0.0, 0.0 if per_fit == 1 else -np.inf, 0.0
        for k in range(per_fit):
            row, place = fit * per_fit + k, k + (per_fit == 1)
            constant = intercept * coefs[row, coefs.shape[1] - 1]
            for r in range(n_points):
                odds[place, r] = score = scores[row, r] + constant
                highest[r] = max(highest[r], score)
        for k in range(len(classes)):
            for r in range(n_points):
                shortfall = odds[k, r] - highest[r]
                n_doubts += (not shortfall <= -_NEAR_TIE) & ((shortfall != 0) | (highest[r] != 0))
                odds[k, r] = exp_of_negative(shortfall)
                sums[r] += odds[k, r]
        for r in range(n_points):
            n_doubts -= highest[r] != 0  # the best class is no rival to itself
        for k in range(len(classes)):
            code = np.uint64(classes[k])
            for r in range(n_points):
                out[fit, r, code] = odds[k, r] / sums[r]
    return n_doubts == 0
