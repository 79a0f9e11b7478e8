"""sklearn-ensemble-cv's "Basics" tutorial, and the places where its answers are wrong."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import make_regression
from sklearn.linear_model import Ridge
from sklearn.model_selection import cross_val_score, train_test_split
from sklearn.tree import DecisionTreeRegressor

import dask_stability as dst
from dask_stability import ensemble_cv as ec

_X, _, _coef = make_regression(300, 200, n_informative=5, random_state=0, shuffle=False, coef=True)
_y = sum(_X[:, j] * _coef[j] for j in range(5))  # one ulp changes which tied split wins
X, X_test, y, y_test = train_test_split(_X, _y, test_size=0.5, random_state=42)
GRIDS = (
    DecisionTreeRegressor,
    {"max_depth": np.array([6, 7])},
    {"max_features": [0.9, 1.0], "max_samples": [0.6, 0.7]},
)
TUTORIAL = {"M": 50, "X_test": X_test, "Y_test": y_test, "engine": "sklearn"}


def test_ensemble_figures():
    tree = DecisionTreeRegressor(max_depth=7)
    model = ec.Ensemble(estimator=tree, n_estimators=100, max_samples=0.8, random_state=0).fit(X, y)
    assert_allclose(model.predict_individual(X_test).mean(axis=1)[:2], [155.258626, -30.599469])
    estimate = model.compute_ecv_estimate(X, y, M_test=1000, M0=30, return_df=True).set_index("M")[
        "estimate"
    ]
    assert_allclose(
        estimate[[1, 2, 100, 1000]], [16545.259516, 11039.442773, 5643.742364, 5544.637663]
    )
    risk = model.compute_risk(X_test, y_test)
    assert_allclose(risk[[0, 99]], [15740.161966, 5880.883707])
    assert round(risk[3], 2) == 8271.01  # over all subsets, not the first ten
    assert_allclose(model.extrapolate(risk[:5]), risk)


def test_ecv_grid_uses_each_members_own_columns():
    table, info = ec.ECV(X, y, *GRIDS, M0=25, return_df=True, n_jobs=-1, **TUTORIAL)
    assert (info["best_params_index"], info["best_n_estimators_extrapolate"]) == (7, np.inf)
    assert_allclose(
        [info["best_score"], info["best_score_extrapolate"]], [5984.944088, 5746.038132]
    )
    assert table.iloc[0, :3].tolist() == [6, 0.9, 0.6]
    assert_allclose(
        table.loc[0, ["risk_val-1", "risk_val-2", "risk_test-50"]],
        [19014.425449, 12633.033070, 6735.946496],
    )
    assert list(table.columns[52:55]) == ["risk_val-50", "risk_val-inf", "risk_test-1"]


@pytest.mark.parametrize(
    ("tune", "options", "index", "score"),
    [
        (ec.splitCV, {"test_size": 0.25}, 3, 4079.41),
        (ec.KFoldCV, {"shuffle": True, "n_splits": 5}, 7, 6561.24),
    ],
)
@pytest.mark.slow
def test_validation_grids_choose_every_member(tune, options, index, score):
    (val, test), info = tune(X, y, *GRIDS, random_state=0, **options, **TUTORIAL)
    assert (info["best_params_index"], info["best_n_estimators"], round(info["best_score"], 2)) == (
        index,
        50,
        score,
    )
    assert val.shape == test.shape == (8, 50)


@pytest.mark.slow
def test_ridge_grid_is_right_with_replacement():
    ec.reset_random_seeds(0)
    _, _, X, y, X_test, y_test, _, _ = ec.generate_data(
        1000, 800, func="quad", sigma_quad=0.1, sigma=0.5
    )
    (val, test), info = ec.GCV(
        X,
        y,
        Ridge,
        {"alpha": [10, 50]},
        {"max_samples": [0.6, 0.8]},
        M=100,
        M0=25,
        X_test=X_test,
        Y_test=y_test,
    )
    assert (info["best_params_regr"], info["best_params_ensemble"]["max_samples"]) == (
        {"alpha": 10},
        0.8,
    )
    assert (round(test[1, 99], 6), round(val[1, 0], 3), val.shape) == (0.573372, 1.102, (4, 101))
    model = ec.Ensemble(estimator=Ridge(10), n_estimators=25, max_samples=0.8, random_state=0).fit(
        X, y.ravel()
    )
    assert_allclose(model.compute_cgcv_estimate(X, y, M0=25), val[1, :25])
    assert round(model.compute_risk(X_test, y_test)[0], 3) == 1.065
    assert list(model.compute_gcv_estimate(X, y, M=3, M0=25, type="union", return_df=True)) == [
        "M",
        "estimate",
        "err_train",
        "deno",
    ]


@pytest.mark.parametrize("M_max", [40, np.inf])
def test_delta_gives_the_smallest_size_within_it(regression, M_max):
    grid = {"max_depth": [2, 5], "min_samples_leaf": 2}
    options = {"M": 10, "M0": 10, "M_max": M_max, "delta": 0.02, "engine": "sklearn"}
    _, info = ec.ECV(*regression, DecisionTreeRegressor, grid, **options)
    model = ec.Ensemble(
        DecisionTreeRegressor(**info["best_params_regr"]), **info["best_params_ensemble"]
    )
    size = info["best_n_estimators_extrapolate"]
    before, at, end = model.fit(*regression).compute_ecv_estimate(
        *regression, M_test=[size - 1, size, M_max]
    )
    assert at <= end + 0.02 < before
    assert info["best_score_extrapolate"] == pytest.approx(at)


def test_single_ensembles_come_back_with_their_curves(regression):
    X, y = regression
    model, (estimate, test) = ec.comp_empirical_ecv(
        X, y, Ridge, M=6, M0=4, X_val=X[:9], Y_val=y[:9]
    )
    assert_allclose(estimate[:-1], model.compute_ecv_estimate(X, y, M0=4))
    assert_allclose(test, model.compute_risk(X[:9], y[:9]))
    model, estimate = ec.comp_empirical_gcv(
        X, y, Ridge, {}, {"max_samples": 0.5}, 6, 6, 6, False, "union"
    )
    assert_allclose(estimate, model.compute_gcv_estimate(X, y, type="union"))


def test_generated_data_has_its_stated_variances():
    ec.reset_random_seeds(1)
    _, beta, X, y, _, _, signal, noise = ec.generate_data(
        100_000, 3, [1, 1, 0], rho_ar1=0.5, sigma=2, df=9
    )
    assert (signal, noise) == pytest.approx((3, 4 * 9 / 7))
    assert (np.var(X @ beta), np.var(y.ravel() - X @ beta)) == pytest.approx(
        (signal, noise), rel=0.03
    )
    assert (ec.generate_data(2, 5, "eig-1", rho_ar1=0.5)[1] > 0).all()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: ec.ECV(X, y, Ridge), "grid is empty"),
        (lambda: ec.ECV(X, y, Ridge, {"alpha": [1]}, M=1), "members"),
        (lambda: ec.GCV(X, y, Ridge, {"alpha": [1e3]}, M=5, M0=1), "M0 must be"),
        (lambda: ec.ECV(X, y, Ridge, {"alpha": [1]}, M00=3), "Unknown parameter 'M00'"),
        (
            lambda: ec.GCV(X, y, Ridge, {"alpha": [1e3]}, M=2, corrected=False, type="ovlp"),
            "type must be",
        ),
        (lambda: ec.generate_data(5, 2, sigma=np.inf), "sigma be finite"),
    ],
)
def test_bad_input_is_refused(call, cause):
    with pytest.raises(dst.InputError, match=cause):
        call()


def ridge_gcv(X, y, alpha):
    """The textbook GCV of one ridge fit, from its hat matrix. The intercept has no penalty."""
    centred, n_rows = X - X.mean(axis=0), len(y)
    inverse = np.linalg.inv(centred.T @ centred + alpha * np.eye(X.shape[1]))
    hat = 1 / n_rows + centred @ inverse @ centred.T
    return np.mean((y - hat @ y) ** 2) / (1 - hat.trace() / n_rows) ** 2


@pytest.mark.parametrize(
    ("corrected", "type"), [(True, "full"), (True, "ovlp"), (False, "full"), (False, "union")]
)
def test_one_member_tunes_a_single_model_by_textbook_gcv(regression, corrected, type):
    X, y, X_test, y_test = (
        part[rows] for rows in (slice(20), slice(20, 80)) for part in regression
    )
    alphas, all_rows = [100.0, 0.5, 10.0], {"max_samples": 1.0, "bootstrap": False}
    options = {"corrected": corrected, "type": type, "X_test": X_test, "Y_test": y_test}
    table, info = ec.GCV(
        X, y, Ridge, {"alpha": alphas}, all_rows, M=1, M0=1, return_df=True, **options
    )
    expected = [ridge_gcv(X, y, alpha) for alpha in alphas]
    errors = [Ridge(alpha).fit(X, y).predict(X_test) - y_test for alpha in alphas]
    assert_allclose(table["risk_val-1"], expected)
    assert_allclose(table["risk_test-1"], np.mean(np.square(errors), axis=1))
    assert table["risk_val-inf"].isna().all()
    assert (
        (info["best_params_index"], info["best_n_estimators"]) == (np.argmin(expected), 1) == (1, 1)
    )
    assert info["best_score"] == pytest.approx(min(expected))


def test_one_fitted_member_has_the_gcv_of_the_rows_that_it_drew(regression):
    X, y = regression
    model = ec.Ensemble(Ridge(3.0), 1, max_samples=0.5, bootstrap=False, random_state=0).fit(X, y)
    [rows] = model.estimators_samples_
    assert_allclose(
        model.compute_gcv_estimate(X, y, M0=1, type="union"), [ridge_gcv(X[rows], y[rows], 3.0)]
    )
    assert_allclose(model.compute_risk(X, y), [np.mean((model.predict(X) - y) ** 2)])


def test_one_member_is_cross_validated_as_a_single_model(regression):
    risks, info = ec.KFoldCV(*regression, Ridge, {"alpha": [3.0]}, {"bootstrap": False}, M=1)
    scores = cross_val_score(Ridge(3.0), *regression, scoring="neg_mean_squared_error")
    assert_allclose(risks, [[-scores.mean()]])
    assert info["best_n_estimators"] == 1
