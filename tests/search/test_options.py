"""Weights, random search, failing candidates, and standard errors."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import loguniform
from sklearn.base import clone, is_classifier
from sklearn.decomposition import PCA
from sklearn.ensemble import (
    BaggingRegressor,
    ExtraTreesRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.exceptions import FitFailedWarning
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.model_selection import GridSearchCV, KFold, ParameterSampler
from sklearn.pipeline import make_pipeline

import dask_stability as dst
from dask_stability.study.resampling.bags import chances_left_out
from tests.helpers import Probe, task_names

pytestmark = pytest.mark.usefixtures("serial")

WEIGHTS = np.random.default_rng(5).uniform(0.2, 3, 80) * (np.arange(80) % 11 > 0)


def ridges(n=4, **params):
    return BaggingRegressor(Ridge(), n, **{"random_state": 0} | params)


@pytest.mark.parametrize(
    ("model", "engine"),
    [
        (RandomForestRegressor(3, max_samples=0.5, max_depth=2), "tree"),
        (RandomForestRegressor(3, bootstrap=False), "sklearn"),
        (RandomForestClassifier(3, class_weight="balanced"), "sklearn"),
        (ExtraTreesRegressor(3, bootstrap=True), "sklearn"),
        (ridges(3, max_features=0.5), "linear"),
        (ridges(3, bootstrap=False, max_samples=30), "linear"),
    ],
)
@pytest.mark.filterwarnings("ignore:When fitting Bagging")
def test_weighted_members_are_scikit_learns(regression, model, engine):
    X, y = regression
    y, train = y > 1 if is_classifier(model) else y, np.arange(79, 19, -1)
    model.set_params(random_state=1)
    cv = [(train, np.arange(20))]
    members = dst.ensemble_predictions(model, X, y, cv=cv, sample_weight=WEIGHTS).isel(split=0)
    own = model.fit(X[train], y[train], sample_weight=WEIGHTS[train])
    expected = getattr(own, "predict_proba", own.predict)(X)
    assert_allclose(members["predictions"].mean("refit"), expected)
    counts = [np.bincount(train[rows], minlength=80) for rows in own.estimators_samples_]
    assert_array_equal(members["counts"], counts)
    assert members.attrs["engine"] == engine


@pytest.mark.slow
def test_the_chances_under_weights_are_those_of_scikit_learns_draws():
    y, weights = np.arange(60) % 2, np.where(np.arange(60) < 15, 3.0, 0.5)
    model = RandomForestClassifier(400, class_weight="balanced", max_samples=0.6, random_state=0)
    drawn = model.fit(y[:, None], y, sample_weight=weights).estimators_samples_
    left_out = np.mean([np.bincount(rows, minlength=60) == 0 for rows in drawn], axis=0)
    assert_allclose(chances_left_out(model, y, weights), left_out, atol=0.08)


@pytest.mark.parametrize("scoring", [None, "neg_mean_absolute_error"])
def test_weighted_fold_scores_are_grid_searchs(regression, scoring):
    grid = {"estimator__alpha": [1, 50]}
    ours = dst.EnsembleSearchCV(ridges(), grid, cv=3, scoring=scoring)
    theirs = GridSearchCV(ridges(), grid, cv=3, scoring=scoring or "neg_mean_squared_error")
    for search in ours, theirs:
        search.fit(*regression, sample_weight=WEIGHTS)
    assert_allclose(ours.cv_results_["mean_test_score"], theirs.cv_results_["mean_test_score"])
    assert_allclose(ours.predict(regression[0]), theirs.predict(regression[0]))


def test_weighted_ecv_is_its_definition_and_survives_a_store(regression, tmp_path):
    X, y = regression
    weights = 0.8 + 0.4 * (np.arange(80) % 2)
    dst.ensemble_predictions(ridges(30), X, y, sample_weight=weights, store=tmp_path)
    members = dst.open_predictions(tmp_path)
    errors = np.ma.masked_array((y - members["predictions"].values) ** 2, members["counts"] > 0)
    assert_allclose(dst.ecv_risk(members, 1), np.average(errors.mean(axis=0), weights=weights))
    by_member = np.ma.average(errors, axis=1, weights=weights).mean()
    assert_allclose(dst.ecv_risk(members, 1, form="pairwise"), by_member)
    with pytest.raises(dst.InputError, match="no form for sample_weight"):
        dst.cgcv_risk(members)
    for other in None, weights[::-1]:
        with pytest.raises(dst.StoreMismatchError, match="sample_weight"):
            dst.ensemble_predictions(ridges(30), X, y, sample_weight=other, store=tmp_path)


def test_heavy_rows_are_never_left_out_of_a_risk(regression):
    weights = np.where(np.arange(80) < 8, 20.0, 1)
    assert dst.EnsembleSearchCV(ridges(10)).fit(*regression, sample_weight=weights).cv_ == 5
    with pytest.raises(dst.InputError, match="do not represent"):
        members = dst.ensemble_predictions(ridges(10), *regression, sample_weight=weights)
        dst.ecv_risk(members).compute()


def test_a_random_search_draws_scikit_learns_cells_and_resumes(regression, tmp_path):
    space = {"estimator__alpha": loguniform(0.1, 100), "max_features": [0.5, 1.0]}
    seeded = dst.EnsembleSearchCV(ridges(random_state=None), space, n_iter=3, random_state=7)
    results = seeded.fit(*regression).cv_results_
    assert results["params"] == list(ParameterSampler(space, 3, random_state=7))
    assert clone(seeded).fit(*regression).best_score_ == seeded.best_score_

    search = seeded.set_params(random_state=None, store=tmp_path)
    first = search.fit(*regression).cv_results_["params"]
    with task_names() as names:
        search.set_params(n_iter=4).fit(*regression)
    assert search.cv_results_["params"][:3] == first and names.count("refit") == 1
    with pytest.raises(dst.InputError, match="pass n_iter"):
        search.set_params(n_iter=None).fit(*regression)


@pytest.mark.parametrize("scoring", [None, "r2"])
def test_a_bad_cell_does_not_end_a_grid(regression, tmp_path, scoring):
    model = make_pipeline(PCA(), ridges())
    good = {"baggingregressor__estimator__alpha": [300, 1]}
    grid = [{"baggingregressor__estimator__alpha": [-1]}, {"pca__n_components": [9]}, good]
    expected = dst.EnsembleSearchCV(model, good, scoring=scoring).fit(*regression)
    search = dst.EnsembleSearchCV(model, grid, scoring=scoring, store=tmp_path)
    for error_score in np.nan, 9.0:  # the second resumes
        with pytest.warns(FitFailedWarning, match="2 of 4 candidates failed.*alpha.*n_components"):
            results = search.set_params(error_score=error_score).fit(*regression).cv_results_
        scores = [error_score, error_score, *expected.cv_results_["mean_test_score"]]
        assert_array_equal(results["mean_test_score"], scores)
        assert results["status"].tolist() == ["failed", "failed", "finished", "finished"]
        assert results["rank_test_score"].tolist() == [3, 3, 2, 1]
        assert search.best_params_ == expected.best_params_
        assert search.risk_.attrs["engine"] == "linear"
    with pytest.raises(ValueError, match="n_components"):
        search.set_params(error_score="raise").fit(*regression)
    with pytest.raises(ValueError, match=r"(?s)n_components.*All 2 candidates failed"):
        dst.EnsembleSearchCV(model, grid[:2], scoring=scoring).fit(*regression)


@pytest.mark.slow
def test_a_leader_that_fails_late_stops_nobody(regression):
    X, y = regression[0], (10 * regression[1]).round()
    bagging = BaggingRegressor(Probe(), 70, random_state=0)
    trigger = y[clone(bagging).fit(X, y).estimators_samples_[-1]].sum()
    assert trigger not in [y[rows].sum() for rows in bagging.fit(X, y).estimators_samples_[:50]]
    failing = Probe(action="raise", trigger=trigger)
    grid = {"estimator": [failing, Ridge(1e4)]}
    search = dst.EnsembleSearchCV(bagging, grid, scoring="r2", max_estimators=24)
    with pytest.warns(dst.StabilityWarning, match="unlucky sample"):
        assert search.fit(X, y).cv_results_["status"].tolist() == ["failed", "finished"]


def test_a_candidate_that_gcv_cannot_judge_fails_alone(regression):
    bagging = BaggingRegressor(LinearRegression(), 4, random_state=0)
    with pytest.warns(FitFailedWarning, match="degrees of freedom reach"):
        search = dst.EnsembleSearchCV(bagging, {"max_samples": [4, 60]}, cv="cgcv").fit(*regression)
    assert search.best_index_ == 1 and search.risk_[0].isnull().all()


def test_the_standard_error_is_that_of_the_rows_errors(regression):
    X, y = regression
    search = dst.EnsembleSearchCV(ridges(), cv=KFold(2)).fit(X, y)
    errors = np.concatenate(
        [(y[b] - ridges().fit(X[a], y[a]).predict(X[b])) ** 2 for a, b in KFold(2).split(X)]
    )
    expected = errors.std(ddof=1) / np.sqrt(80)
    assert search.cv_results_["test_score_standard_error"] == pytest.approx(expected, rel=0.03)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cv", "scoring", "has_groups"),
    [("ecv", None, False), ("cgcv", None, False), ("ecv", "r2", False), (3, None, True)],
)
def test_the_standard_error_is_the_spread_over_samples(cv, scoring, has_groups):
    found = []
    for seed in range(40):
        random = np.random.default_rng(seed)
        X, groups = random.normal(size=(300, 3)), np.arange(300) // (5 if has_groups else 1)
        y = X[:, 0] + random.normal(size=300)[groups]
        search = dst.EnsembleSearchCV(ridges(10, random_state=seed), cv=cv, scoring=scoring)
        search.fit(X, y, groups if has_groups else None)
        found.append([search.best_score_, *search.cv_results_["test_score_standard_error"]])
    scores, errors = np.transpose(found)
    assert errors.mean() == pytest.approx(scores.std(ddof=1), rel=0.3)


def test_test_rows_that_equal_the_training_rows_stay_test_rows(regression):
    X, y = regression
    forest = RandomForestRegressor(3, random_state=0)
    members = dst.ensemble_predictions(forest, X, y, X_test=X, y_test=y)
    np.testing.assert_array_equal(members["test_predictions"], members["predictions"])


def test_messages_name_the_tables_as_the_search_does(regression):
    X, y = regression
    with pytest.raises(dst.InputError, match="y has 79 rows but X has 80"):
        dst.ensemble_predictions(RandomForestRegressor(), X, y[1:])
    with pytest.raises(dst.InputError, match="y_test has 79 rows but X_test has 80"):
        dst.ensemble_predictions(RandomForestRegressor(), X, y, X_test=X, y_test=y[1:])
