"""A model's own cross-validation never sees copies of a row, or of a cluster, on both sides."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn import model_selection as ms
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import BaggingRegressor, StackingClassifier
from sklearn.feature_selection import RFECV, SequentialFeatureSelector
from sklearn.linear_model import LassoCV, Ridge, RidgeClassifier, RidgeClassifierCV, RidgeCV
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, TargetEncoder
from sklearn.tree import DecisionTreeRegressor

import dask_stability as dst
from tests import helpers
from tests.helpers import resample

pytestmark = pytest.mark.usefixtures("serial")
OVERLAPS = []
audit = partial(helpers.audit, resampling="bootstrap")  # a spy would otherwise get a trial


class Spy(ClassifierMixin, BaseEstimator):
    """Every column holds its row's id. Notes the share of a validation fold that it has seen."""

    def __init__(self, knob=0):
        self.knob = knob

    def fit(self, X, y):
        self.classes_, self.seen_, self.coef_ = np.unique(y), X[:, 0], np.ones(X.shape[1])
        return self

    def predict_proba(self, X):
        if len(X) > 1:
            OVERLAPS.append(np.isin(X[:, 0], self.seen_).mean())
        return np.column_stack([X[:, 0] % 1, 1 - X[:, 0] % 1])

    def predict(self, X):
        return self.classes_[self.predict_proba(X).argmax(axis=1)]


def search(model, **options):
    return ms.GridSearchCV(model, {}, **options)


@pytest.mark.parametrize("clustered", [False, True])
@pytest.mark.parametrize(
    "model",
    [
        search(Spy(), cv=3),
        make_pipeline(StandardScaler(), search(Spy(), cv=ms.ShuffleSplit(2))),
        search(search(Spy(), cv=2), cv=3),
        CalibratedClassifierCV(Spy(), cv=3),
        StackingClassifier([("spy", search(Spy(), cv=2))], cv=3),
        ms.TunedThresholdClassifierCV(Spy(), cv=0.3),
        RFECV(Spy(), cv=3),
        make_pipeline(SequentialFeatureSelector(Spy(), n_features_to_select=1, cv=3), Spy()),
    ],
)
def test_no_inner_fold_holds_a_copy_of_a_training_row(model, clustered):
    ids = np.arange(90) // (3 if clustered else 1)
    X, y = np.column_stack([ids * 1.01, ids * 1.01]), ids % 2

    def mark(model, X):
        OVERLAPS.append(None)
        return X[:, 0]

    def worst(inner_cv):
        OVERLAPS.clear()
        audit(
            model,
            X,
            y,
            2,
            prediction_method=mark,
            groups=ids if clustered else None,
            inner_cv=inner_cv,
        )
        return max(filter(None, OVERLAPS[OVERLAPS.index(None) :]), default=0)  # after the original

    assert worst("grouped") == 0 < worst("naive")


def folds_seen(model, X):
    return np.array([[model.n_splits_, model.cv_results_["std_test_score"][0]]] * len(X))


def test_fold_count_and_stratification_are_the_users():
    def share_of_events(model, X, y):
        return len(np.unique(X[y == 1, 0]))

    X, y = np.arange(200.0)[:, None], np.arange(200) < 40
    result = audit(search(Spy(), cv=4, scoring=share_of_events), X, y, prediction_method=folds_seen)
    assert (result["bootstrap"][..., 0] == 4).all() and result["bootstrap"][..., 1].max() <= 0.5


def test_ridges_leave_one_out_leaves_out_every_copy(regression):
    X, y = (part[:25] for part in regression)
    alphas, rows = np.logspace(-1, 2, 7), resample(0, 25)

    def error(alpha):
        return sum(
            (Ridge(alpha).fit(X[rows[rows != i]], y[rows[rows != i]]).predict(X[[i]])[0] - y[i])
            ** 2
            for i in rows
        )

    expected = Ridge(min(alphas, key=error)).fit(X[rows], y[rows]).predict(X)
    assert_allclose(audit(make_pipeline(RidgeCV(alphas)), X, y, 2)["bootstrap"][0], expected)


with_and_without_clusters = pytest.mark.parametrize("size", [1, 4], ids=["rows", "clusters"])


def first_refit(model, X, y, size, read):
    """What ``read`` finds in the first refit, and that refit's rows, for clusters of ``size``."""

    def in_first_refit(model, X, read):
        result = audit(
            model,
            X,
            y,
            2,
            groups=None if size == 1 else np.arange(len(y)) // size,
            prediction_method=lambda fitted, X: np.tile(read(fitted), (len(X), 1)),
        )
        return result["bootstrap"].values[0, 0]

    rows = in_first_refit(Spy(), np.arange(len(y))[:, None], lambda spy: spy.seen_)
    return in_first_refit(model, X, read), rows.astype(int)


def folds_of_units(splitter, units, in_order):
    """Split the distinct units, and send each row where its unit went."""
    return [
        tuple(np.flatnonzero(np.isin(units, in_order[side])) for side in sides)
        for sides in splitter.split(in_order)
    ]


@with_and_without_clusters
@pytest.mark.parametrize(
    ("splitter", "folds_by_hand"),
    [
        (ms.GroupKFold(3), lambda rows, units: ms.GroupKFold(3).split(rows, groups=units)),
        (
            ms.PredefinedSplit(np.arange(80) // 40),
            lambda rows, units: ms.PredefinedSplit(rows // 40).split(),
        ),
        (
            ms.TimeSeriesSplit(2),
            lambda rows, units: folds_of_units(ms.TimeSeriesSplit(2), units, np.unique(units)),
        ),
    ],
    ids=["groups", "predefined", "time"],
)
def test_other_splitters_make_the_folds_that_one_would_by_hand(
    regression, splitter, folds_by_hand, size
):
    def scores(fitted):
        return [fitted.cv_results_[f"split{k}_test_score"][0] for k in range(fitted.n_splits_)]

    X, y = regression
    found, rows = first_refit(search(Ridge(), cv=splitter), X, y, size, scores)
    folds = list(folds_by_hand(rows, rows // size))
    assert_allclose(found, ms.cross_val_score(Ridge(), X[rows], y[rows], cv=folds))


@pytest.mark.parametrize(
    "size", [1, pytest.param(4, marks=pytest.mark.slow)], ids=["rows", "clusters"]
)
def test_ridge_in_a_search_leaves_out_the_copies_in_its_own_fold(regression, size):
    def best_alpha(rows):
        units = rows // size
        splitter = ms.LeaveOneOut() if size == 1 else ms.KFold(min(10, len(set(units))))
        folds = folds_of_units(splitter, units, pd.unique(units))

        def error(alpha):
            squares = (
                ms.cross_val_predict(Ridge(alpha), X[rows], y[rows], cv=folds) - y[rows]
            ) ** 2
            return squares.sum() if size == 1 else sum(squares[test].mean() for _, test in folds)

        return min(alphas, key=error)

    X, y = regression[0][:, 1:], regression[1]  # a weak signal, for which leaks move the penalty
    alphas, chosen = np.logspace(0, 3, 7), []

    def note(fitted, X, y):
        chosen.append(fitted.alpha_)
        return 0.0

    model = search(RidgeCV(alphas), cv=ms.GroupKFold(3), scoring=note)
    found, rows = first_refit(model, X, y, size, lambda fitted: chosen[-3:])
    outer = ms.GroupKFold(3).split(rows, groups=rows // size)
    assert_allclose(found, [best_alpha(rows[train]) for train, _ in outer])


@with_and_without_clusters
def test_a_ridge_classifier_is_scored_on_rows_that_it_never_saw(regression, size):
    X, y = regression[0], np.sign(regression[1])
    found, rows = first_refit(RidgeClassifierCV([3.0]), X, y, size, lambda m: m.best_score_)
    units = rows // size
    if size == 1:  # scikit-learn's squared error, summed over copies and averaged over rows
        folds = folds_of_units(ms.LeaveOneOut(), units, pd.unique(units))
        errors = ms.cross_val_predict(Ridge(3.0), X[rows], y[rows], cv=folds) - y[rows]
        assert_allclose(found, -np.sum(errors**2) / len(folds))
    else:
        folds = folds_of_units(ms.KFold(10), units, pd.unique(units))
        accuracy = ms.cross_val_score(RidgeClassifier(3.0), X[rows], y[rows], cv=folds)
        assert_allclose(found, accuracy.mean())


@with_and_without_clusters
def test_a_target_encoder_learns_nothing_from_an_id(regression, size):
    """An id that its training folds never saw is given their mean: five codes, one a fold."""
    ids, y = np.arange(80)[:, None] // size, regression[1]
    model = make_pipeline(TargetEncoder(), DecisionTreeRegressor())
    found, _ = first_refit(model, ids, y, size, lambda fitted: fitted[-1].get_n_leaves())
    assert found == 5


def test_rows_that_cannot_be_traced_are_named_once(regression):
    with pytest.warns(dst.StabilityWarning, match="LassoCV") as caught:
        audit(BaggingRegressor(make_pipeline(LassoCV(cv=2)), 2), *regression, 3)
    assert len(caught) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [ms.GridSearchCV(KNeighborsRegressor(), {"n_neighbors": [1, 5, 20, 40]}), LassoCV(alphas=20)],
)
def test_the_default_is_closer_to_fresh_training_samples(model):
    random = np.random.default_rng(0)

    def fresh():
        X = random.normal(size=(120, 30 if isinstance(model, LassoCV) else 2))
        return X, X[:, 0] / 2 + random.normal(size=120)

    points = fresh()[0]
    truth = np.var(
        [clone(model).fit(*fresh()).predict(points) for _ in range(80)], axis=0, ddof=1
    ).mean()
    samples = [fresh() for _ in range(5)]
    grouped, naive = (
        np.mean(
            [audit(model, *s, 20, X_eval=points, inner_cv=how)["per_point"].mean() for s in samples]
        )
        / truth
        for how in ("grouped", "naive")
    )
    print(
        f"{type(model).__name__}: grouped {grouped:.2f}, naive {naive:.2f} times the true variance"
    )
    assert abs(np.log(grouped)) < abs(np.log(naive)) / 1.5


class ClusterSpy(RegressorMixin, BaseEstimator):
    """Fails if it is scored on a cluster that it was trained on; X holds the cluster."""

    def __init__(self, unused=0):
        self.unused = unused

    def fit(self, X, y):
        self.seen_ = set(X[:, 0])
        return self

    def predict(self, X):
        return np.zeros(len(X))

    def score(self, X, y):
        assert not self.seen_ & set(X[:, 0])
        return 0.0


def test_a_search_within_a_search_keeps_the_originals_clusters_whole():
    random = np.random.default_rng(0)
    groups = random.permutation(np.arange(120) // 4)  # so all outer folds have one size
    inner = ms.GridSearchCV(ClusterSpy(), {"unused": [0]}, cv=3, error_score="raise")
    outer = ms.GridSearchCV(inner, {"estimator__unused": [0]}, cv=3, error_score="raise")
    result = audit(outer, groups[:, None], random.normal(size=120), 2, groups=groups)
    assert result.attrs["warnings"] == []
