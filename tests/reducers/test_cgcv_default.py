"""CGCV's default form, against fresh test rows and against refits that leave a row out."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import BaggingRegressor
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.impute import KNNImputer
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import ElasticNet, Lasso, LinearRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler

import dask_stability as dst
from dask_stability import ensemble_cv as ec
from tests.helpers import no_compute

pytestmark = pytest.mark.usefixtures("serial")
SUBSAMPLE = {"bootstrap": False, "max_samples": 0.7}


def wide(seed=0, n_columns=300):
    random = np.random.default_rng(seed)
    X = random.normal(size=(1600, n_columns))
    return X, X[:, :10].sum(axis=1) / 10**0.5 + 0.5 * random.normal(size=1600)


def fitted(member, X, y, n_rows=100, seed=0, **params):
    bagging = BaggingRegressor(member, random_state=seed, **params)
    test = {"X_test": X[n_rows:], "y_test": y[n_rows:]}
    return dst.ensemble_predictions(bagging, X[:n_rows], y[:n_rows], cv="cgcv", **test)


def over_test_risk(members):
    return (dst.cgcv_risk(members, [1, 10]) / dst.holdout_risk(members, [1, 10])).values


@pytest.mark.parametrize(
    "member", [Lasso(0.015, max_iter=5000), Lasso(0.005, max_iter=5000), ElasticNet(0.05)]
)
def test_wide_lasso_is_near_the_test_risk(member):
    assert_allclose(over_test_risk(fitted(member, *wide())), 1, atol=0.4)


@pytest.mark.slow
@pytest.mark.parametrize("params", [{}, SUBSAMPLE])
@pytest.mark.parametrize("alpha", [0.1, 0.03, 0.01])
def test_wide_lasso_is_right_on_average(alpha, params):
    member = Lasso(alpha, max_iter=5000)
    ratios = [over_test_risk(fitted(member, *wide(seed), seed=seed, **params)) for seed in range(8)]
    assert_allclose(np.median(ratios, axis=0), 1, atol=0.12)


def test_an_iterative_solvers_error_is_not_magnified():
    X, y = wide()
    assert_allclose(over_test_risk(fitted(Ridge(1e-4), sparse.csr_array(X), y)), 1, atol=0.4)


@pytest.mark.parametrize("member", [Lasso(0.01), LinearRegression()])
def test_rare_one_hot_levels_are_near_the_test_risk(member):
    random = np.random.default_rng(0)
    levels = random.zipf(1.6, size=3000).clip(max=60)
    X, y = pd.get_dummies(levels, dtype=float).to_numpy(), np.sin(levels) + random.normal(size=3000)
    members = fitted(member, X / X.std(axis=0), y, n_rows=300)
    assert members["leverage"].max() > 1 - 1e-9
    assert_allclose(over_test_risk(members), 1, atol=0.25)


@pytest.mark.parametrize("n_columns", [10, 100])
def test_ridge_gets_the_error_with_each_row_left_out(n_columns):
    X, y = (values[:30] for values in wide(n_columns=n_columns))
    members = dst.ensemble_predictions(BaggingRegressor(Ridge(), 2, random_state=0), X, y)
    errors = [
        y[row] - Ridge().fit(X, y, counts * (np.arange(30) != row)).predict(X[[row]])
        for counts in members["counts"].values
        for row in range(30)
    ]
    assert_allclose(dst.cgcv_risk(members, 1), np.mean(np.square(errors)))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("member", "params", "message"),
    [
        (Lasso(1e-4), {}, "degrees of freedom reach"),
        (Lasso(0.005), {"bootstrap": False}, "no form of CGCV holds"),
    ],
)
def test_members_that_nearly_interpolate_are_refused(member, params, message):
    with pytest.raises(dst.InputError, match=message):
        dst.cgcv_risk(fitted(member, *wide(), n_estimators=2, **params)).compute()


def test_a_curve_that_rises_is_refused():
    members = fitted(Lasso(0.03), *wide(), n_estimators=3, **SUBSAMPLE)
    alike = members.assign(predictions=members["predictions"] * 0)
    with pytest.raises(dst.InputError, match="no form of CGCV holds"):
        dst.cgcv_risk(alike).compute()


def test_each_candidate_of_a_stored_grid_gets_its_own_form(regression, tmp_path):
    forms = {
        Ridge(): "leverage",
        make_pipeline(PolynomialFeatures(), "passthrough", StandardScaler(), Ridge()): "leverage",
        make_pipeline(StandardScaler(), Lasso(0.1)): "full",
        LinearRegression(positive=True): "full",
    }
    grid = {"estimator": list(forms)}
    dst.ensemble_predictions(BaggingRegressor(), *regression, param_grid=grid, store=tmp_path)
    members = dst.open_predictions(tmp_path, candidates=[3, 2, 1, 0])
    with no_compute():
        risk = dst.cgcv_risk(members.chunk(point=17))
    for number, form in enumerate(forms.values()):
        expected = dst.cgcv_risk(members.sel(candidate=number), type=form)
        assert_allclose(risk.sel(candidate=number), expected)


def test_a_store_of_the_first_format_gets_its_members_form(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "data/format-1.zip", tmp_path)
    members = dst.open_predictions(tmp_path / "search.zarr")
    assert_allclose(dst.cgcv_risk(members), dst.cgcv_risk(members, type="leverage"))


@pytest.mark.parametrize(
    ("step", "name"),
    [
        (PCA(2), "PCA"),
        (make_pipeline(StandardScaler(), Nystroem(n_components=5)), "Nystroem"),
        (make_column_transformer((KNNImputer(), [0, 1])), "KNNImputer"),
        (
            make_column_transformer(("drop", [0]), remainder=SelectKBest(f_regression, k=1)),
            "SelectKBest",
        ),
    ],
)
def test_steps_that_learn_features_are_refused(regression, tmp_path, step, name):
    bagging = BaggingRegressor(make_pipeline(step, Ridge()), 2, random_state=0)
    with pytest.raises(dst.InputError, match=f"{name} learns features"):
        dst.ensemble_predictions(bagging, *regression, cv="cgcv")
    dst.ensemble_predictions(bagging, *regression, store=tmp_path)
    stored = dst.open_predictions(tmp_path)
    for estimate in dst.gcv_risk, dst.cgcv_risk:
        with pytest.raises(dst.InputError, match=f"{name} learns features"):
            estimate(stored)
    with pytest.raises(dst.InputError, match=f"{name} learns features"):
        ec.Ensemble(**bagging.get_params(deep=False)).fit(*regression).compute_cgcv_estimate(
            *regression
        )


def test_a_chunked_grid_is_refused_once_computed(regression):
    grid = {"estimator": [Ridge(), make_pipeline(PCA(2), Ridge())]}
    members = dst.ensemble_predictions(BaggingRegressor(), *regression, param_grid=grid).chunk()
    for estimate in dst.gcv_risk, dst.cgcv_risk:
        with pytest.raises(dst.InputError, match="PCA learns features"):
            estimate(members).compute()
