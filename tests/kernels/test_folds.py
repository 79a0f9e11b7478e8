"""A kernel's inner folds and scores are the estimator's own."""

import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn import model_selection as ms
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import check_scoring
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from dask_stability.errors import Unsupported
from dask_stability.fitting.refit import Refit
from dask_stability.kernels.tuning.folds import Fold, FoldScorer, folds
from dask_stability.study.models import make_model
from dask_stability.study.outcomes import Labels
from dask_stability.study.plan import ORIGINAL
from dask_stability.study.resampling import splits
from dask_stability.study.resampling.base import Draw
from dask_stability.study.sample import Sample

N = 240
SEEN = []


class Spy(ClassifierMixin, BaseEstimator):
    def fit(self, X, y):
        self.classes_, self.rows_ = np.unique(y), X[:, 0]
        return self

    def score(self, X, y):
        SEEN.append((self.rows_.tolist(), X[:, 0].tolist()))
        return 0.0


def draw_of(rows, n_rows, refit=0):
    return Draw(refit, rows, np.bincount(rows, minlength=n_rows), refit)


def own_and_seeded(estimator, refit, *, clusters=None, grouped=True):
    """The folds that the estimator scores, the draw as a kernel gets it, and the sample."""
    random = np.random.default_rng(1)
    X, codes = np.arange(N)[:, None], random.choice(3, N, p=[0.2, 0.5, 0.3])
    classes, model = np.array(["a", "b", "c"]), make_model(estimator, {})
    sample = Sample(X, classes[codes], (X,), codes, classes)
    own = Refit(
        estimator=model.estimator,
        sample=sample,
        outcome=Labels(sample.y, "predict", name="y"),
        model=model,
        seed=3,
        clusters=clusters,
        keeps_copies_together=grouped,
        has_users_code=False,
    )
    draw = draw_of(np.arange(N) if refit == ORIGINAL else random.integers(N, size=N), N, refit)
    SEEN.clear()
    own.fit_model(draw)
    return list(SEEN), own.seeded([draw])[0], sample


def as_lists(found):
    return [(fold.train.rows.tolist(), fold.test.tolist()) for fold in found]


@pytest.mark.parametrize(
    "cv",
    [
        None,
        ms.KFold(3),
        ms.KFold(3, shuffle=True),
        ms.StratifiedKFold(3, shuffle=True, random_state=4),
        ms.RepeatedStratifiedKFold(n_splits=2, n_repeats=2),
        ms.ShuffleSplit(2),
        ms.TimeSeriesSplit(2),
        ms.PredefinedSplit(np.arange(N) % 3 - 1),
        [(list(range(100)), list(range(100, N)))],
        ms.GroupKFold(3),
    ],
)
def test_folds_are_those_of_the_estimators_own_fit(cv):
    search = ms.GridSearchCV(Spy(), {}, cv=cv)
    ways = [{}, {"clusters": np.arange(N) // 8}, {"clusters": np.arange(N) % 230}]
    for options in ways if isinstance(cv, ms.GroupKFold) else [*ways, {"grouped": False}]:
        for refit in ORIGINAL, 0:
            seen, draw, sample = own_and_seeded(make_pipeline(search), refit, **options)
            found = folds(search, draw.for_part(search, "steps", 0, 1), sample)
            assert as_lists(found) == seen
            assert_array_equal(found[0].train.counts, np.bincount(seen[0][0], minlength=N))
            assert len({draw.key, *(fold.train.key for fold in found)}) == len(found) + 1


@pytest.mark.parametrize("refit", [ORIGINAL, 0])
@pytest.mark.parametrize("grouped", [False, True])
def test_folds_of_a_search_within_a_search(refit, grouped):
    inner = ms.GridSearchCV(Spy(), {}, cv=ms.KFold(2, shuffle=True))
    outer = ms.GridSearchCV(inner, {}, cv=3)
    seen, draw, sample = own_and_seeded(outer, refit, grouped=grouped)
    expected = []
    for fold in folds(outer, draw, sample):
        expected += as_lists(folds(inner, fold.train.for_part(inner, "estimator"), sample))
        expected += as_lists([fold])
    assert seen == expected + as_lists(folds(inner, draw.for_part(inner, "estimator"), sample))


@pytest.mark.parametrize("cv", [500, 60, ms.GroupKFold(2), iter([])])
def test_a_split_that_would_warn_or_fail_is_left_to_the_estimator(cv):
    _, draw, sample = own_and_seeded(Spy(), 0, grouped=False)
    with pytest.raises(Unsupported):
        folds(ms.GridSearchCV(Spy(), {}, cv=cv), draw, sample)


def test_the_default_splitters_shortcut_is_scikit_learns():
    random = np.random.default_rng(0)
    for _ in range(60):
        y = random.permutation(np.repeat([3, 0, 7], random.integers(6, 30, 3)))
        for kind in ms.KFold, ms.StratifiedKFold:
            splitter = kind(int(random.integers(2, 7)))
            found = splits.split(splitter, len(y), y, None)
            np.testing.assert_equal(list(found), list(splitter.split(y, y)))


OF_NUMBERS = (
    None,
    "r2",
    *(f"neg_{e}_error" for e in ("mean_squared", "root_mean_squared", "mean_absolute")),
)
OF_CLASSES = None, "accuracy", "balanced_accuracy", "f1", "roc_auc", "average_precision"
OF_CLASSES += "neg_log_loss", "neg_brier_score"


@pytest.mark.parametrize("classes", [None, [0, 1], [1, 2], ["no", "yes"], [0, 1, 2]])
def test_scores_have_scikit_learns_bits_or_are_declined_where_it_complains(classes):
    random, n_scored = np.random.default_rng(0), 0
    for n_test, is_weighted in (300, False), (300, True), (2, False):
        X = random.normal(size=(400, 3))
        target = X[:, 0] + random.normal(size=400)
        y, model = target, DecisionTreeRegressor(max_depth=4)
        if classes:
            target = np.digitize(target, [0, 1][: len(classes) - 1])
            y, model = np.array(classes)[target], DecisionTreeClassifier(min_samples_leaf=6)
        weights = random.gamma(0.5, 4, 400).round(1) if is_weighted else None
        sample = Sample(X, y, (X,), target, np.array(classes) if classes else None, weights)
        fold = Fold(draw_of(np.arange(100), 400), random.integers(100, 400, n_test))
        model.set_params(random_state=0).fit(X[:100], y[:100])
        found = (model.predict_proba if classes else model.predict)(X[fold.test])
        given = {"sample_weight": weights[fold.test]} if is_weighted else {}
        for name in OF_CLASSES if classes else OF_NUMBERS:
            step = SimpleNamespace(scoring=name, __sklearn_tags__=model.__sklearn_tags__)
            try:
                scores = FoldScorer(step, sample)(np.array([found, found]), fold, has_margins=False)
            except Unsupported:
                is_binary_only = name in ("f1", "roc_auc", "average_precision")
                assert n_test == 2 or classes not in ([0, 1], [1, 2], None)
                assert n_test == 2 or is_binary_only or name == "neg_brier_score"
                continue
            with warnings.catch_warnings(action="error"):
                expected = check_scoring(model, name)(model, X[fold.test], y[fold.test], **given)
            assert scores.tolist() == [expected] * 2, name
            n_scored += 1
    assert n_scored >= 10


@pytest.mark.parametrize("name", ["f1", "roc_auc", "neg_log_loss"])
def test_a_score_that_needs_a_class_that_the_fold_did_not_learn_is_declined(name):
    X, y = np.zeros((6, 1)), np.array([0, 0, 0, 1, 0, 1])
    search = ms.GridSearchCV(DecisionTreeClassifier(), {}, scoring=name)
    scorer = FoldScorer(search, Sample(X, y, (X,), y, np.arange(2)))
    fold = Fold(draw_of(np.arange(3), 6), np.arange(3, 6))
    with pytest.raises(Unsupported):
        scorer(np.tile([1.0, 0.0], (1, 3, 1)), fold, has_margins=False)
