"""Members against scikit-learn's, and each risk estimate against its definition or the truth."""

from itertools import combinations

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import ensemble
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.datasets import load_diabetes, load_wine
from sklearn.ensemble import BaggingRegressor
from sklearn.linear_model import ElasticNet, HuberRegressor, Lasso, LinearRegression, Ridge
from sklearn.metrics import brier_score_loss
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import dask_stability as dst
from tests.helpers import no_compute


def bagged(member, n=5, **params):
    return BaggingRegressor(member, n, **{"random_state": 0} | params)


@pytest.mark.parametrize("engine", ["auto", "sklearn"])
@pytest.mark.parametrize(
    "model",
    [
        bagged(None, max_features=0.5, max_samples=0.6, bootstrap=False),
        bagged(Ridge(0.1), max_samples=50, bootstrap_features=True),
        bagged(make_pipeline(StandardScaler(), KNeighborsRegressor()), max_features=3),
        ensemble.RandomForestRegressor(
            5, max_features="sqrt", min_samples_leaf=0.02, random_state=1
        ),
        ensemble.ExtraTreesRegressor(5, bootstrap=True, random_state=2),
        ensemble.RandomForestClassifier(5, class_weight="balanced", random_state=3),
        ensemble.BaggingClassifier(n_estimators=5, max_samples=3, random_state=4),
    ],
)
@pytest.mark.filterwarnings("ignore:Using the fractional value")
def test_members_are_the_ones_scikit_learn_fits(model, engine):
    has_classes = hasattr(model, "predict_proba")
    X, y = (load_wine if has_classes else load_diabetes)(return_X_y=True)
    train = np.random.default_rng(0).permutation(len(y))[:120]
    split = train, np.setdiff1d(np.arange(len(y)), train)
    members = dst.ensemble_predictions(model, X, y, cv=[split], engine=engine).isel(split=0)
    for size in 1, 5:
        own = clone(model).set_params(n_estimators=size).fit(X[train], y[train])
        expected = own.predict_proba(X) if has_classes else own.predict(X)
        assert_allclose(members["predictions"][:size].mean("refit"), expected, atol=1e-9)
    drawn = [np.bincount(train[rows], minlength=len(y)) for rows in own.estimators_samples_]
    assert_array_equal(members["counts"], drawn)


@pytest.fixture
def members(regression):
    X, y = regression
    return dst.ensemble_predictions(
        bagged(None, 6), X[:60], y[:60], X_test=X[60:], y_test=y[60:]
    ).chunk(point=17, test_point=7)


def test_holdout_curves_equal_enumeration(members):
    errors = (members["test_predictions"] - members["test_outcome"]).values
    subsets = [
        np.mean([(errors[list(c)].mean(0) ** 2).mean() for c in combinations(range(6), m)])
        for m in range(1, 7)
    ]
    assert_allclose(dst.holdout_risk(members), subsets)
    assert_allclose(
        dst.holdout_risk(members, kind="prefix"),
        [(errors[:m].mean(0) ** 2).mean() for m in range(1, 7)],
    )


def test_ecv_forms_equal_their_definitions(members):
    errors, unseen = (
        (members["predictions"] - members["outcome"]).values,
        members["counts"].values == 0,
    )
    one = np.mean([(e[u] ** 2).mean() for e, u in zip(errors, unseen, strict=True)])
    two = np.mean(
        [
            (errors[[m, k]].mean(0)[unseen[m] & unseen[k]] ** 2).mean()
            for m, k in combinations(range(6), 2)
        ]
    )
    assert_allclose(
        dst.ecv_risk(members, [1, 2, np.inf], form="pairwise"), [one, two, 2 * two - one]
    )
    rows = [e[u] for e, u in zip(errors.T, unseen.T, strict=True) if u.sum() > 1]
    one, limit = np.mean(
        [((e**2).mean(), np.mean([a * b for a, b in combinations(e, 2)])) for e in rows], axis=0
    )
    risk = dst.ecv_risk(members, [1, np.inf]).compute()
    assert_allclose(risk, [one, limit])
    assert risk["n_rows_used"] == len(rows)


@pytest.mark.parametrize("form", ["per_point", "pairwise"])
def test_median_of_means_is_seeded_and_resists_an_outlier(members, form):
    spoilt = members.assign(outcome=members["outcome"] + 1e3 * (members["point"] == 4))
    options = {"form": form, "aggregate": "median_of_means", "eta": 0.5}
    robust = [float(dst.ecv_risk(spoilt, 1, random_state=s, **options)) for s in (0, 0, 1)]
    assert robust[0] == robust[1] != robust[2]
    assert robust[0] < 2 * dst.ecv_risk(members, 1) < dst.ecv_risk(spoilt, 1, form=form) / 100


@pytest.mark.parametrize("n_classes", [2, 3])
def test_a_classifiers_risk_is_the_brier_score(n_classes):
    X, y = load_wine(return_X_y=True)
    y, model = (
        np.array(["a", "b", "c"])[y % n_classes],
        ensemble.RandomForestClassifier(4, random_state=0),
    )
    members = dst.ensemble_predictions(model, X[::2], y[::2], X_test=X[1::2], y_test=y[1::2])
    expected = brier_score_loss(
        y[1::2], model.fit(X[::2], y[::2]).predict_proba(X[1::2]), pos_label="b"
    )
    assert_allclose(dst.holdout_risk(members, 4), expected)


@pytest.mark.parametrize("estimate", [dst.ecv_risk, dst.gcv_risk, dst.cgcv_risk])
def test_several_outputs_average_and_nothing_is_computed_early(regression, estimate):
    X, y = regression
    Y = np.column_stack([y, X[:, 3]])
    runs = [
        dst.ensemble_predictions(bagged(Lasso(0.2, tol=1e-12)), X, target) for target in (Y, *Y.T)
    ]
    with no_compute():
        both, first, second = map(estimate, runs)
    assert_allclose(both.values, (first.values + second.values) / 2)


@pytest.mark.parametrize("engine", ["auto", "sklearn"])
@pytest.mark.parametrize("n_columns", [8, 60])
@pytest.mark.parametrize(
    "member",
    [
        Ridge(2.0),
        Ridge(2.0, fit_intercept=False),
        Lasso(0.2, tol=1e-14, max_iter=10**5),
        ElasticNet(0.2, tol=1e-14, max_iter=10**5),
        make_pipeline(StandardScaler(), Ridge(2.0)),
    ],
)
def test_leverage_is_the_derivative_of_each_fitted_value(member, n_columns, engine):
    random = np.random.default_rng(0)
    X = random.normal(1, 1, (25, n_columns))
    y, model = X[:, 0] + random.normal(size=25), bagged(member, 2, max_features=0.75)
    members = dst.ensemble_predictions(model, X, y, engine=engine).isel(refit=0)

    def fitted(y):
        return clone(model).set_params(n_estimators=1).fit(X, y).predict(X)

    slopes = np.diag([fitted(y + 1e-5 * unit) - fitted(y) for unit in np.eye(25)]) / 1e-5
    assert_allclose(members["leverage"], slopes, atol=1e-4)
    assert_allclose(members["df"], slopes.sum(), atol=1e-3)


def test_least_squares_has_its_rank_as_df(regression):
    X, y = regression
    assert_allclose(
        dst.ensemble_predictions(bagged(LinearRegression()), X[:, [0, 1, 1]], y)["df"], 3
    )


def test_gcv_and_cgcv_are_the_published_formulas(regression):
    X, y = regression
    members = dst.ensemble_predictions(
        bagged(Ridge(5.0), 3, max_samples=30, bootstrap=False), X, y
    ).chunk(point=33)
    errors, drawn = y - members["predictions"].values, members["counts"].values > 0
    n, k, d = 80, 30, float(members["df"].mean())
    gcv = (errors.mean(0) ** 2).mean() / (1 - d / n) ** 2
    union = drawn[:2].any(0)
    assert_allclose(dst.gcv_risk(members, 3), gcv)
    assert_allclose(
        dst.gcv_risk(members, 2, type="union"),
        (errors[:2].mean(0)[union] ** 2).mean() / (1 - d / union.sum()) ** 2,
    )
    noises = {
        "full": (errors**2).mean() / (1 - 2 * d / n + d**2 / (k * n)),
        "ovlp": (errors[drawn] ** 2).mean() / (1 - d / k) ** 2,
    }
    for kind, noise in noises.items():
        assert_allclose(
            dst.cgcv_risk(members, 3, type=kind), gcv - (d / (n - d)) ** 2 * (n / k - 1) * noise / 3
        )


class Huber(RegressorMixin, BaseEstimator):
    """Huber's loss at a fixed scale, by reweighted least squares."""

    def fit(self, X, y):
        weights = np.ones(len(y))
        for _ in range(40):
            self.coef_ = np.linalg.solve(X.T * weights @ X, X.T * weights @ y)
            weights = 1 / np.maximum(np.abs(y - X @ self.coef_), 1)
        return self

    def predict(self, X):
        return X @ self.coef_

    def get_gcv_input(self, X, y):
        residuals = y - self.predict(X)
        return (
            residuals,
            residuals.clip(-1, 1),
            X.shape[1],
            np.sum(np.abs(residuals) < 1) - X.shape[1],
        )


def estimate_over_truth(member, estimates, n_runs, **params):
    """With standard normal features, a linear model's exact risk is its distance from the truth."""
    sizes, beta, totals = np.array([1, 2, 10]), np.full(40, 40**-0.5), 0
    for seed in range(n_runs):
        random = np.random.default_rng(seed)
        X = random.normal(size=(400, 40))
        basis = np.vstack([np.zeros(40), np.eye(40)])
        model = bagged(member, 10, random_state=seed, **params)
        members = dst.ensemble_predictions(
            model, X, X @ beta + random.normal(size=400), X_test=basis, y_test=basis[:, 0]
        )
        at_basis = members["test_predictions"].values
        gaps = np.column_stack([at_basis[:, 0], at_basis[:, 1:] - at_basis[:, :1] - beta])
        exact = [
            1 + np.mean([(gaps[list(c)].mean(0) ** 2).sum() for c in combinations(range(10), m)])
            for m in sizes
        ]
        totals = totals + np.array(
            [exact, *(estimate(members, sizes).values for estimate in estimates)]
        )
    return totals[1:] / totals[0]


@pytest.mark.parametrize("member", [Ridge(5.0), pytest.param(Lasso(0.02), marks=pytest.mark.slow)])
@pytest.mark.parametrize("max_features", [1.0, 0.5])
@pytest.mark.parametrize("bootstrap", [True, False])
def test_estimates_are_within_five_percent_of_the_exact_risk(member, bootstrap, max_features):
    estimates = dst.ecv_risk, dst.cgcv_risk, lambda *args: dst.cgcv_risk(*args, type="full")
    ratios = estimate_over_truth(
        member, estimates, 25, bootstrap=bootstrap, max_samples=0.6, max_features=max_features
    )
    assert_allclose(ratios, 1, atol=0.05)


@pytest.mark.parametrize("bootstrap", [True, False])
def test_the_hook_serves_hubers_loss(bootstrap):
    estimates = dst.cgcv_risk, lambda *args: dst.cgcv_risk(*args, type="ovlp")
    assert_allclose(
        estimate_over_truth(Huber(), estimates, 12, bootstrap=bootstrap, max_samples=0.7),
        1,
        atol=0.06,
    )


@pytest.mark.parametrize(
    ("model", "options", "estimate", "message"),
    [
        (bagged(None, bootstrap=False), {"cv": "ecv"}, None, "no out-of-bag rows"),
        (bagged(None, bootstrap=False), {}, dst.ecv_risk, "No row is out of bag"),
        (
            bagged(None, bootstrap=False),
            {},
            lambda m: dst.ecv_risk(m, form="pairwise"),
            "No row is out",
        ),
        (bagged(None, 0), {}, None, "members.*at least 1"),
        (bagged(None, 1), {"cv": "ecv"}, None, "at least 2 members"),
        (bagged(None, 1), {}, lambda m: dst.ecv_risk(m, 1), "At least 2 members"),
        (bagged(Ridge(), 1), {}, lambda m: dst.gcv_risk(m, [1, 2]), "At least 2 members"),
        (bagged(Ridge(), 1), {}, lambda m: dst.cgcv_risk(m, np.inf), "At least 2 members"),
        (bagged(HuberRegressor()), {"cv": "gcv"}, None, "not a linear smoother"),
        (bagged(None), {}, dst.cgcv_risk, "not a linear smoother"),
        (bagged(LinearRegression(), max_samples=4), {}, dst.cgcv_risk, "degrees of freedom reach"),
        (
            bagged(LinearRegression(), max_samples=4, bootstrap=False),
            {},
            lambda m: dst.gcv_risk(m, type="union"),
            "at or above n",
        ),
        (bagged(Ridge()), {}, lambda m: dst.gcv_risk(m, type="ovlp"), "type must be one of"),
        (bagged(Ridge()), {}, lambda m: dst.ecv_risk(m, 0), "n_estimators must"),
        (bagged(Ridge()), {}, dst.holdout_risk, "no held-out rows"),
        (bagged(Ridge()), {"cv": 3}, dst.ecv_risk, "fitted on all rows"),
        (bagged(Ridge()), {"cv": "loo"}, None, "cv.*must be one of"),
        (bagged(Ridge()), {"param_grid": []}, None, "param_grid is empty"),
        (bagged(Ridge()), {"param_grid": {"alpha": [1]}}, None, "Invalid parameter 'alpha'"),
        (bagged(Ridge()), {"param_grid": {"n_estimators": [3]}}, None, "Leave 'n_estimators' out"),
        (bagged(Ridge()), {"groups": np.arange(80) // 4, "cv": "cgcv"}, None, "With groups"),
        (bagged(Ridge()), {"groups": np.arange(80) // 4}, dst.ecv_risk, "With groups"),
        (Ridge(), {}, None, "must be a scikit-learn Bagging"),
    ],
)
def test_bad_input_names_its_cause(regression, model, options, estimate, message):
    with pytest.raises(dst.InputError, match=message):
        estimate(dst.ensemble_predictions(model, *regression, **options)).compute()


def test_one_member_gives_the_risk_of_size_one(regression):
    X, y = regression
    model = bagged(Ridge(3.0), 1, bootstrap=False)
    members = dst.ensemble_predictions(model, X, y, X_test=X, y_test=y)
    centred = X - X.mean(axis=0)
    hat = 1 / len(y) + centred @ np.linalg.solve(centred.T @ centred + 3 * np.eye(4), centred.T)
    residuals = y - hat @ y
    gcv = np.mean(residuals**2) / (1 - hat.trace() / len(y)) ** 2
    for type in "full", "union":
        assert_allclose(dst.gcv_risk(members, type=type), [gcv])
    for type in "full", "ovlp":
        assert_allclose(dst.cgcv_risk(members, 1, type=type), gcv)
    assert_allclose(dst.cgcv_risk(members), np.mean((residuals / (1 - hat.diagonal())) ** 2))
    assert_allclose(dst.holdout_risk(members), np.mean(residuals**2))
    hooked = dst.ensemble_predictions(bagged(Huber(), 1, bootstrap=False), X, y)
    assert_allclose(dst.cgcv_risk(hooked, type="ovlp"), dst.cgcv_risk(hooked))


def test_a_stored_search_gives_the_same_risks(regression, tmp_path):
    grid = {"estimator__alpha": [1, 9]}
    live = dst.ensemble_predictions(bagged(Ridge()), *regression, param_grid=grid, store=tmp_path)
    xr.testing.assert_identical(dst.cgcv_risk(dst.open_predictions(tmp_path)), dst.cgcv_risk(live))
