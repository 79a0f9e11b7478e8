"""A model's own cross-validation of a draw: its folds, each another draw, and their scores."""

import copy
from collections.abc import Iterable
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from sklearn import model_selection as ms
from sklearn.base import is_classifier

from dask_stability.errors import Unsupported
from dask_stability.kernels.base import unknown_value
from dask_stability.metrics.table import exact_scorer
from dask_stability.study.plan import Array
from dask_stability.study.resampling import splits
from dask_stability.study.resampling.base import Draw
from dask_stability.study.resampling.splits import GROUP_SPLITTERS, Split
from dask_stability.study.sample import Sample

#: The splitters that warn of a class with fewer members than there are folds.
_STRATIFIED = ms.StratifiedKFold, ms.RepeatedStratifiedKFold, ms.StratifiedGroupKFold
#: Any other splitter might read X, or keep a state between calls.
_KNOWN = (
    *GROUP_SPLITTERS,
    *_STRATIFIED,
    ms.KFold,
    ms.LeaveOneOut,
    ms.LeavePOut,
    ms.PredefinedSplit,
    ms.RepeatedKFold,
    ms.ShuffleSplit,
    ms.StratifiedShuffleSplit,
    ms.TimeSeriesSplit,
    list,
    tuple,
)
#: The splitters whose folds depend on which rows they are given, and not only on how many.
_NAMING_ROWS = *GROUP_SPLITTERS, ms.TimeSeriesSplit, ms.PredefinedSplit, list, tuple


class Fold(NamedTuple):
    train: Draw  # it has the seeds of the draw that was split, and a key of its own
    test: Array  # training rows, in the estimator's order and with repeats


def require_known_splitter(step: Any) -> None:
    """For a kernel's constructor: refuse a ``cv`` that ``folds`` cannot follow."""
    if not (step.cv is None or isinstance(step.cv, Integral) or type(step.cv) in _KNOWN):
        raise unknown_value(step, "cv")


def folds(step: Any, draw: Draw, sample: Sample, *, cv: Any = None) -> list[Fold]:
    """The folds of ``step.cv``, or of another ``cv``, for a draw as it reaches ``step``.

    The kernel must be ``is_seeded``. `Unsupported` is raised where splitting would warn or fail.
    """
    pairs, inner_cv = split_rows(step, draw, sample, cv=cv), None
    if draw.inner_cv and keeps_copies_together(step.cv if cv is None else cv, draw):
        inner_cv = draw.inner_cv._replace(siblings=[train for train, _ in pairs])

    def as_draw(rows: Array) -> Draw:
        counts = np.bincount(rows, minlength=sample.n_rows)
        return draw._replace(rows=rows, counts=counts, key=object(), inner_cv=inner_cv)

    return [Fold(as_draw(train), test) for train, test in pairs]


def keeps_copies_together(splitter: Any, draw: Draw) -> bool:
    """Whether the estimator's own fit of this draw would have its splitter replaced."""
    inner_cv = draw.inner_cv
    return inner_cv is not None and (inner_cv.has_copies or isinstance(splitter, GROUP_SPLITTERS))


def split_rows(step: Any, draw: Draw, sample: Sample, *, cv: Any = None) -> list[Split]:
    """Only the training and test rows of ``folds``, which is quicker."""
    assert sample.target is not None
    require_known_splitter(step)
    rows, y, cv = draw.rows, sample.target[draw.rows], step.cv if cv is None else cv
    try:
        splitter = splits.splitter_for(cv, y, stratifies=sample.classes is not None)
        if splitter is cv and (seed := draw.seeds.get(("cv", "random_state"))) is not None:
            splitter = copy.copy(cv)
            splitter.random_state = seed
        inner_cv = draw.inner_cv if keeps_copies_together(splitter, draw) else None
        found: Iterable[Split]
        if inner_cv:
            require_traceable(splitter, draw)
            has_clusters = inner_cv.clusters is not None
            found = splits.split_together(
                splitter, rows, inner_cv.units(rows), y, has_clusters=has_clusters, split=_quietly
            )
        elif hasattr(splitter, "split"):
            found = _quietly(splitter, len(rows), y, None)
        else:
            found = splitter  # a list of splits
        pairs = [(rows[np.asarray(train)], rows[np.asarray(test)]) for train, test in found]
    except (ValueError, TypeError, IndexError):
        pairs = []
    if not pairs or not all(len(train) and len(test) for train, test in pairs):
        raise Unsupported(f"{type(step).__name__} cannot split these rows")
    return pairs


def _quietly(splitter: Any, n: int, y: Array | None, groups: Array | None) -> Iterable[Split]:
    """Split, or refuse where the splitter would warn."""
    if isinstance(splitter, _STRATIFIED) and y is not None:
        sizes = np.bincount(y) if y.dtype.kind == "i" else np.unique_counts(y).counts
        n_splits = splitter.get_n_splits() // getattr(splitter, "n_repeats", 1)
        if sizes[sizes > 0].min() < n_splits:
            raise Unsupported("a class has fewer members than there are inner folds")
    return splits.split(splitter, n, y, groups)


def require_traceable(splitter: Any, draw: Draw) -> None:
    """Refuse an inner fold that the estimator's own fit might mistake for another.

    In a search within a search, `fitting.inner_cv` knows a fold only by its pattern of copies.
    """
    rows, inner_cv = draw.rows, draw.inner_cv
    assert inner_cv is not None
    rivals = [other for other in inner_cv.siblings if other is not rows and len(other) == len(rows)]
    if not rivals:
        return
    names_rows = isinstance(splitter, _NAMING_ROWS) or inner_cv.clusters is not None
    if not names_rows and draw.counts.max() == 1:
        return  # any fold without copies is split in the same way
    for other in rivals:
        # Is there a renaming of the other fold's rows that gives this one?
        ours = np.empty_like(draw.counts)
        ours[other] = rows
        if np.array_equal(ours[other], rows):
            raise Unsupported("the folds of a search within a search cannot be told apart")


#: Nearer than this to 0 or 1, probabilities may tie where the margins behind them do not.
_SATURATED = 1e-12
_SAME_SCORE = 1e-5  # of the spread between folds: far less than one changed label or solver step
_ROUNDING = 1e-10  # relative, for where there is one fold, or all score alike


class FoldScorer:
    """Stands in for ``step.scoring``; if that is None, for ``default`` or the model's ``score``."""

    def __init__(self, step: Any, sample: Sample, *, default: str | None = None) -> None:
        own = "accuracy" if is_classifier(step) else "r2"
        name = (default or own) if step.scoring is None else step.scoring
        classes = sample.classes if is_classifier(step) else None
        if (variant := exact_scorer(name, classes)) is None:
            raise unknown_value(step, "scoring")
        self.variant, self.sample = variant, sample

    def __call__(
        self, predictions: Array, fold: Fold, *, is_weighted: bool = True, has_margins: bool = True
    ) -> Array:
        """Score each of a stack of predictions at ``fold.test``; higher is better.

        The sample's weights count if it ``is_weighted``. A model that ``has_margins``, which is to
        say a ``decision_function``, is ranked by those.
        """
        target, weights = self.sample.target, self.sample.weights
        assert target is not None
        weights = weights[fold.test] if is_weighted and weights is not None else None
        self.variant.check_classes(target[fold.train.rows], predictions)
        if self.variant.needs == "ranks" and has_margins and predictions.min() < _SATURATED:
            raise Unsupported("probabilities of 0 or 1 hide the order of the margins")
        return self.variant(predictions, target[fold.test], weights)


def are_same_scores(ours: Array, theirs: Array) -> Array:
    """Which scores agree, to a sliver of how much they vary between folds, the last axis."""
    slack = _SAME_SCORE * theirs.std(axis=-1, keepdims=True) + _ROUNDING * np.abs(theirs)
    return np.abs(ours - theirs) <= slack
