"""``scoring=``: the scores, the size that they choose, and the race."""

import dask
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.metrics import f1_score, get_scorer, log_loss, make_scorer, mean_absolute_error
from sklearn.model_selection import GridSearchCV, KFold, ShuffleSplit
from sklearn.pipeline import Pipeline

import dask_stability as dst
from dask_stability.api.search.race import members_needed, settled_size
from tests.helpers import audit, patients, per_task, task_names

pytestmark = pytest.mark.usefixtures("serial")


def of_first_class(estimator, X, y):
    return estimator.predict_proba(np.array(X))[y == estimator.classes_[0], 0].mean()


@pytest.mark.parametrize(
    ("n_classes", "scoring"),
    [
        (2, "roc_auc"),
        (2, make_scorer(f1_score, pos_label="c")),
        (3, "neg_log_loss"),
        (3, of_first_class),
        pytest.param(3, "roc_auc_ovr", marks=pytest.mark.slow),
        pytest.param(3, lambda model, X, y: model.score(X, y), marks=pytest.mark.slow),
    ],
)
def test_fold_scores_are_grid_searchs(regression, n_classes, scoring):
    X, y = regression
    y = np.array(["e", "c", "d"])[y.argsort().argsort() * n_classes // len(y)]
    forest, grid = RandomForestClassifier(4, random_state=0), {"max_depth": [1, 5]}
    options = {"cv": 2, "scoring": scoring}
    ours = dst.EnsembleSearchCV(forest, grid, engine="sklearn", **options).fit(X, y)
    theirs = GridSearchCV(forest, grid, **options).fit(X, y)
    for key in "split1_test_score", "mean_test_score", "std_test_score", "rank_test_score":
        assert_allclose(ours.cv_results_[key], theirs.cv_results_[key])
    assert ours.score(X, y) == pytest.approx(theirs.score(X, y))


def test_out_of_bag_a_size_is_the_number_of_members_behind_each_row(regression):
    X, y = regression
    forest = RandomForestRegressor(6, random_state=0)
    search = dst.EnsembleSearchCV(forest, scoring="neg_mean_absolute_error", engine="sklearn")
    search.fit(X, y)
    forest.set_params(n_estimators=members_needed(6, (79 / 80) ** 80, 80)).fit(X, y)
    each = np.array([tree.predict(X) for tree in forest.estimators_])
    unseen = [[i not in rows for rows in forest.estimators_samples_] for i in range(80)]
    assert np.mean(np.sum(unseen, axis=1) >= 6) > 0.9
    predicted = [np.resize(each[unseen[i], i], 6).mean() for i in range(80)]
    assert search.best_score_ == pytest.approx(-mean_absolute_error(y, predicted))
    error = np.abs(y - predicted).std(ddof=1) / np.sqrt(80)
    assert search.cv_results_["test_score_standard_error"] == pytest.approx(error, rel=0.5)


def test_one_lucky_dip_does_not_choose_the_size():
    sizes, losses = [1, 2, 4, 8, 16], np.array([2, 1.0, 1.3, 1.05, 1.0])
    assert [settled_size(sizes, losses, tol) for tol in (0, 0.1, 0.5, 2)] == [16, 8, 2, 1]


@pytest.mark.slow
def test_the_chosen_size_is_within_tol_on_fresh_rows():
    excess = []
    for seed in range(5):
        (X, y), (X_test, y_test) = patients(seed, 1500), patients(99, 20_000)
        forest = RandomForestClassifier(20, min_samples_leaf=2, random_state=seed)
        search = dst.EnsembleSearchCV(forest, scoring="neg_log_loss", max_estimators=300, tol=0.02)
        chosen = -search.fit(X, y).score(X_test, y_test)
        largest = forest.set_params(n_estimators=300).fit(X, y).predict_proba(X_test)
        excess.append(chosen / log_loss(y_test, largest) - 1)
        assert search.best_params_["n_estimators"] < 300
    assert np.mean(excess) < 0.03


def racing(**options):
    forest, grid = RandomForestRegressor(random_state=0), {"min_samples_leaf": [30, 3, 2]}
    return dst.EnsembleSearchCV(
        forest, grid, scoring="neg_mean_absolute_error", max_estimators=48, refit=False, **options
    )


def timeless(search):
    return pd.DataFrame(search.cv_results_).drop(columns=["mean_fit_time", "std_fit_time"])


def test_a_stopped_candidate_is_marked_and_ranks_last(regression):
    search = racing().fit(*regression)
    results = search.cv_results_
    assert (results["status"][0], results["n_estimators_scored"][0]) == ("stopped", 12)
    assert (results["rank_test_score"][0], results["status"][search.best_index_]) == (3, "finished")
    assert search.risk_[0].dropna("n_estimators")["n_estimators"][-1] == 12


def test_a_race_resumes_to_the_same_results(regression, tmp_path):
    expected, search = timeless(racing().fit(*regression)), racing(store=tmp_path)
    with per_task(20):
        search.fit(*regression)
    with task_names() as names:
        pd.testing.assert_frame_equal(timeless(search.fit(*regression)), expected)
    assert "refit" not in names and not search.cv_results_["mean_fit_time"].any()
    for record in tmp_path.glob("records/*/*[13].json"):
        record.unlink()
    with dask.config.set(scheduler="threads"):
        pd.testing.assert_frame_equal(timeless(search.fit(*regression)), expected)
    assert search.cv_results_["mean_fit_time"].all()
    assert dst.open_predictions(tmp_path, candidates=[search.best_index_]).sizes["refit"] > 130
    with pytest.warns(dst.StabilityWarning, match="A race stopped some"):
        opened = dst.open_predictions(tmp_path)
    assert opened.sizes["candidate"] == 3 and opened.sizes["refit"] < 50


@pytest.mark.slow
def test_a_race_on_a_cluster_is_the_same(regression, _cluster):
    expected = timeless(racing(cv=3).fit(*regression))
    with _cluster.get_client() as client, dask.config.set(scheduler=client):
        pd.testing.assert_frame_equal(timeless(racing(cv=3).fit(*regression)), expected)


@pytest.mark.slow
def test_the_race_keeps_deep_trees_that_start_badly():
    X = np.random.default_rng(0).normal(size=(1500, 4))
    y = (X[:, 0] * X[:, 1] + np.random.default_rng(1).normal(0, 0.3, 1500)) > 0
    forest, grid = RandomForestClassifier(random_state=0), {"min_samples_leaf": [1, 25]}
    search = dst.EnsembleSearchCV(forest, grid, scoring="neg_log_loss", max_estimators=200)
    early = search.fit(X, y).risk_.sel(n_estimators=12)
    assert early[0] > early[1] and search.best_index_ == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["neg_log_loss", "roc_auc", "f1", "balanced_accuracy"])
def test_a_named_score_is_the_same_as_through_a_function(name):
    def function(estimator, X, y, sample_weight):
        return get_scorer(name)(estimator, X, y, sample_weight=sample_weight)

    weights = np.random.default_rng(0).uniform(0.9, 1.1, 300)
    forest = RandomForestClassifier(24, random_state=0)
    named = dst.EnsembleSearchCV(forest, {"max_depth": [1, 4]}, cv="ecv", scoring=name, tol=0.02)
    other = clone(named).set_params(scoring=function)
    for search in named, other:
        search.fit(*patients(0), sample_weight=weights)
    pd.testing.assert_frame_equal(timeless(named), timeless(other))
    assert_allclose(named.risk_, other.risk_)
    assert_array_equal(named.risk_["n_estimators"], [1, 2, 3, 4, 6, 8, 12, 17, 24])


def test_a_score_that_only_small_ensembles_lack_fails_nobody(regression):
    X, counts = regression[0], np.random.default_rng(0).poisson(0.7, 80)
    forest, grid = RandomForestRegressor(random_state=0), {"min_samples_leaf": [1, 20]}
    search = dst.EnsembleSearchCV(forest, grid, scoring="neg_mean_poisson_deviance", tol=0.5)
    search.fit(X, counts)
    assert search.risk_[0].sel(n_estimators=12).isnull()
    assert np.isfinite(search.cv_results_["mean_test_score"]).all()


def changes_x(estimator, X, y):
    X[:, 0] = 0
    return estimator.score(X, y)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scoring": lambda model, X, y: model.score(X[::-1], y)}, "another table"),
        ({"scoring": changes_x}, "another table"),
        ({"scoring": lambda model, X, y: model.feature_importances_[0]}, "stand-in.*no feature_"),
        ({"scoring": lambda model, X, y: np.nan}, "scoring gave nan"),
        ({"scoring": lambda model, X, y: {"a": 1}}, "one number"),
        ({"scoring": mean_absolute_error}, "make_scorer"),
        ({"scoring": ["r2", "max_error"]}, "one scorer"),
        ({"scoring": "mae"}, "not a scorer's name"),
        ({"scoring": "r2", "cv": "cgcv"}, "squared error alone"),
    ],
)
def test_refusals(regression, options, message):
    with pytest.raises((dst.InputError, AttributeError), match=message):
        dst.EnsembleSearchCV(RandomForestRegressor(1), **options).fit(*regression)


def test_a_score_that_ranks_rows_gets_folds():
    """Out of bag, the AUC of a forest that barely splits falls far below chance."""
    random = np.random.default_rng(0)
    X, y = random.normal(size=(150, 3)), random.integers(2, size=150)
    forest = RandomForestClassifier(5, min_samples_leaf=60, random_state=0)
    options = {"scoring": "roc_auc", "max_estimators": 200, "refit": False}
    default = dst.EnsembleSearchCV(forest, {}, **options).fit(X, y)
    assert default.cv_ == 5 and default.best_score_ == pytest.approx(0.5)
    assert dst.EnsembleSearchCV(forest, cv="ecv", **options).fit(X, y).best_score_ < 0.35


@pytest.mark.parametrize("cv", ["auto", pytest.param(3, marks=pytest.mark.slow)])
def test_an_audited_search_is_not_fooled_by_copies(cv):
    """On noise large leaves are best, but small ones predict a row's copy."""
    random = np.random.default_rng(0)
    X, y = random.normal(size=(120, 3)), random.normal(size=120)
    model = Pipeline([("forest", RandomForestRegressor(10, random_state=0))])
    search = dst.EnsembleSearchCV(model, {"forest__min_samples_leaf": [1, 30]}, cv=cv)
    options = {"record": "best_params", "sample_weight": 1 + np.arange(120) % 2}
    for inner_cv, expected in ("grouped", 30), ("naive", 1):
        chosen = audit(search, X, y, 2, inner_cv=inner_cv, **options)["best_params"]
        assert (chosen.sel(parameter="forest__min_samples_leaf") == expected).all()


def test_folds_from_a_generator_do_not_hide_an_error(regression):
    folds = KFold(2).split(regression[0])
    search = dst.EnsembleSearchCV(RandomForestRegressor(2), {"max_depth": [-1]}, cv=folds)
    with pytest.raises(ValueError, match="max_depth"):
        search.fit(*regression)


@pytest.mark.parametrize("cv", ["ecv", 5, ShuffleSplit(1, test_size=0.5, random_state=0)])
@pytest.mark.parametrize("scoring", [None, "neg_brier_score"])
def test_a_standard_error_allows_for_the_number_of_events(cv, scoring):
    """A forest that cannot split predicts the prevalence, so all of its error is in that number."""
    X, y = np.zeros((2000, 1)), (np.arange(2000) % 10 == 0).astype(int)
    errors = []
    for seed in range(8):
        forest = RandomForestClassifier(8, random_state=seed)
        search = dst.EnsembleSearchCV(forest, cv=cv, scoring=scoring, refit=False).fit(X, y)
        errors.append(search.cv_results_["test_score_standard_error"][0])
    exact = np.std((y - 0.1) ** 2) / np.sqrt(search.cv_results_["n_rows_used"][0])
    assert np.sqrt(np.mean(np.square(errors))) == pytest.approx(exact, rel=0.25)


def test_two_events_in_a_fold_are_enough_for_a_standard_error():
    X, y = patients(0)[0][:100], (np.arange(100) % 10 == 0).astype(int)
    for seed in range(3):
        forest = RandomForestClassifier(4, random_state=seed)
        search = dst.EnsembleSearchCV(forest, scoring="roc_auc", refit=False).fit(X, y)
        assert search.cv_results_["test_score_standard_error"][0] > 0
