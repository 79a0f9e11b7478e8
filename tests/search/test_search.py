"""EnsembleSearchCV: its choices, scikit-learn's conventions, and resuming."""

import pickle

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy.stats import randint
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import BaggingRegressor, RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import dask_stability as dst
from dask_stability.reducers.ensembles.choice import risk_curves
from tests.helpers import Probe, fits, task_names

GRID = {"max_depth": [1, 6], "max_features": [0.5, 1.0]}


def as_for_any_bootstrap(search):
    """A forest's own fit fails these: a weight is a chance of being drawn, and not a copy."""
    if not search.estimator.bootstrap:
        return {}
    names = [f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse")]
    return dict.fromkeys(names, "weights are chances")


@pytest.mark.thorough
@parametrize_with_checks(
    [
        dst.EnsembleSearchCV(
            RandomForestRegressor(8, random_state=0), {"max_depth": [5, 6]}, engine="sklearn"
        ),
        dst.EnsembleSearchCV(RandomForestClassifier(8, random_state=0)),
    ],
    expected_failed_checks=as_for_any_bootstrap,
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.slow
@pytest.mark.thorough
@parametrize_with_checks(
    [
        dst.EnsembleSearchCV(
            RandomForestClassifier(4),
            {"max_depth": randint(4, 7)},
            scoring="accuracy",
            n_iter=2,
            random_state=0,
            error_score=-1.0,
        ),
        dst.EnsembleSearchCV(
            RandomForestRegressor(2, bootstrap=False, random_state=0),
            scoring="r2",
            error_score="raise",
        ),
    ],
    expected_failed_checks=as_for_any_bootstrap,
)
def test_scikit_learns_checks_with_a_scorer(estimator, check):
    check(estimator)


def test_the_choice_is_the_least_risk_and_the_smallest_size_within_tol(regression):
    search = dst.EnsembleSearchCV(
        RandomForestRegressor(10), GRID, max_estimators=300, tol=0.02
    ).fit(*regression)
    curve, size = search.risk_[search.best_index_], search.best_params_["n_estimators"]
    assert curve[-1] == search.risk_[:, -1].min()
    assert curve.sel(n_estimators=size) <= 1.02 * curve[-1] < curve.sel(n_estimators=size - 1)
    assert search.best_score_ == -curve.sel(n_estimators=size)
    assert pd.DataFrame(search.cv_results_)["rank_test_score"].idxmin() == search.best_index_
    own = RandomForestRegressor(
        **search.best_params_, random_state=search.risk_.attrs["random_state"]
    )
    assert_allclose(
        pickle.loads(pickle.dumps(search)).predict(regression[0]),
        own.fit(*regression).predict(regression[0]),
    )


def test_k_fold_scores_are_grid_searchs(regression):
    forest = RandomForestRegressor(4, random_state=0)
    ours = dst.EnsembleSearchCV(forest, GRID, cv=3, engine="sklearn").fit(*regression)
    theirs = GridSearchCV(forest, GRID, cv=3, scoring="neg_mean_squared_error").fit(*regression)
    for key in "mean_test_score", "std_test_score", "split2_test_score", "rank_test_score":
        assert_allclose(ours.cv_results_[key], theirs.cv_results_[key])


def test_folds_keep_groups_whole_or_are_refused(regression):
    groups, model = np.arange(80) % 9, RandomForestRegressor(2)
    held_out = dst.ensemble_predictions(model, *regression, cv=3, groups=groups)["held_out"].values
    assert all(not set(groups[mask]) & set(groups[~mask]) for mask in held_out)
    with pytest.raises(dst.InputError, match="share groups"):
        dst.ensemble_predictions(model, *regression, cv=KFold(3), groups=groups)


def test_test_rows_never_touch_an_estimate(regression):
    X, y = regression
    model = RandomForestRegressor(4, random_state=0)
    for cv, estimate in ("ecv", dst.ecv_risk), (3, dst.holdout_risk):
        plain = dst.ensemble_predictions(model, X, y, cv=cv)
        tested = dst.ensemble_predictions(model, X, y, cv=cv, X_test=9 * X, y_test=-y)
        xr.testing.assert_equal(estimate(plain), estimate(tested))


@pytest.mark.parametrize("cv", ["ecv", "cgcv", 3])
def test_members_may_be_pipelines_that_pick_columns_by_name(regression, cv):
    X, y = regression
    frame = pd.DataFrame({"x": X[:, 0], "side": np.where(X[:, 1] > 0, "left", "right")})
    member = make_pipeline(
        make_column_transformer((OneHotEncoder(), ["side"]), (StandardScaler(), ["x"])), Ridge()
    )
    search = dst.EnsembleSearchCV(
        BaggingRegressor(member, 5, random_state=0), {"estimator__ridge__alpha": [1e4, 1]}, cv=cv
    )
    assert search.fit(frame, y).best_params_["estimator__ridge__alpha"] == 1
    assert search.score(frame, y) > 0.6


def test_one_delayed_task_per_candidate_split_and_member(regression, one_per_task):
    with task_names() as names:
        dst.ensemble_predictions(RandomForestRegressor(5), *regression, param_grid=GRID, cv=3)
    assert names.count("refit") == 4 * 3 * 5


def test_a_search_stopped_halfway_fits_only_what_is_missing(regression, tmp_path, one_per_task):
    log = tmp_path / "log"
    search = dst.EnsembleSearchCV(
        BaggingRegressor(Probe(log), 6),
        {"max_samples": [0.5, 0.9]},
        cv=KFold(2, shuffle=True),
        refit=False,
        store=tmp_path / "run",
    )
    expected = clone(search).fit(*regression).risk_
    for record in (tmp_path / "run/records").glob("*/*.[345].json"):
        record.unlink()
    fits(log)
    with task_names() as names:
        xr.testing.assert_identical(clone(search).fit(*regression).risk_, expected)
    assert (names.count("refit"), len(fits(log))) == (12, 12 + 2 * 6)  # six checks per candidate
    with task_names() as names:
        search.set_params(estimator__n_estimators=7, param_grid={"max_samples": [0.9, 0.7]}).fit(
            *regression
        )
    assert names.count("refit") == 2 * 1 + 2 * 7
    with pytest.raises(dst.StoreMismatchError, match="cv"):
        search.set_params(cv=3).fit(*regression)


def test_a_store_is_read_by_the_method_of_its_last_search(regression, tmp_path):
    bagging = BaggingRegressor(Ridge(), n_estimators=8, random_state=0)
    for cv in "gcv", "ecv":
        search = dst.EnsembleSearchCV(bagging, cv=cv, max_estimators=30, store=tmp_path)
        expected = search.fit(*regression).risk_
        np.testing.assert_allclose(risk_curves(dst.open_predictions(tmp_path)), expected)
