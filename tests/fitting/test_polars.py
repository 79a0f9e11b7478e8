"""Polars tables, which reach the user's code as they are. Polars comes with the ``dev`` extra."""

from datetime import date
from importlib import import_module

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.compose import make_column_transformer
from sklearn.ensemble import BaggingRegressor, HistGradientBoostingClassifier, RandomForestRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge, RidgeCV
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier

import dask_stability as dst
from tests.helpers import audit, patients, resample, risk_audit

pl = pytest.importorskip("polars")
pytestmark = pytest.mark.slow
NUMBERS, EVENTS = patients(0, 120)
X = pl.DataFrame(
    {
        "age": NUMBERS[:, 0],
        "visits": [None, *range(119)],
        "ward": pl.Series(list("pqr") * 40, dtype=pl.Enum(["r", "q", "p", "closed"])),
        "site": pl.Series(list("ba") * 60, dtype=pl.Categorical),
        "smokes": ["no", "yes", "no", None] * 30,
        "seen": [date(2020, 1, 1 + row % 28) for row in range(120)],
        "id": [None, *range(2**60, 2**60 + 119)],
    }
)
DIED, STAY = pl.Series("died", EVENTS), pl.Series("stay", NUMBERS[:, 0] + NUMBERS[:, 1])


def features(table):
    """Only Polars will do, with every type and every digit as it was."""
    assert table.schema == X.schema
    return table.select("age", odd=(pl.col("id") % 2).fill_null(0))


def on_polars(model):
    return make_pipeline(FunctionTransformer(features), model)


def encoded(model, texts=("ward", "site")):
    numbers = make_pipeline(SimpleImputer(), StandardScaler()), ["age", "visits"]
    encoder = OneHotEncoder(handle_unknown="ignore"), list(texts)
    return make_pipeline(make_column_transformer(numbers, encoder), model)


def test_the_table_reaches_the_model_as_it_is():
    model, rows, groups = on_polars(Ridge()), resample(1, 120), pl.Series(np.arange(120))
    found = audit(model, X, STAY, 3, X_eval=X[:9], y_eval=STAY[:9], record="coefficients")
    assert_allclose(found["bootstrap"][1], model.fit(X[rows], STAY[rows]).predict(X[:9]))
    assert found["feature"].values.tolist() == ["age", "odd"]
    found = audit(model, X, STAY, 3, groups=groups // 2, sample_weight=groups + 1)
    rebuilt = dst.rebuild_refit(
        model, X, STAY, found, 2, groups=groups // 2, sample_weight=groups + 1
    )
    assert_allclose(rebuilt.predict(X), found["bootstrap"][2])


def test_a_function_gets_the_outcomes_as_polars_too():
    def shares(X, y):
        return X.with_columns(y).group_by("ward").agg(pl.col("died").mean())

    def risk(shares, X):
        return X.join(shares, on="ward", how="left", maintain_order="left")["died"]

    found = audit(dst.FunctionModel(shares, risk, "risk"), X, DIED, 30)
    rows = np.repeat(np.arange(120), found["counts"][0])
    assert_allclose(found["bootstrap"][0, :, 1], risk(shares(X[rows], DIED[rows]), X))


def searched(model, X, y, **options):
    return dst.EnsembleSearchCV(model, random_state=0, **options).fit(X, y).best_score_


def own_score(model, X, y):
    return r2_score(y, model.predict(X))


FOREST = RandomForestRegressor(8, max_depth=2)
CALLS = {
    "frontier": lambda wrap, X, y: dst.stability_frontier(
        wrap(Ridge()), None, X, y, n_bootstrap=4, random_state=0, scoring=own_score
    )[["score", "mape"]],
    "curve": lambda wrap, X, y: dst.stability_curve(
        wrap(Ridge()), X, y, [30, 45], n_pairs=2, random_state=0
    )["mape"],
    "tuned": lambda wrap, X, y: audit(wrap(RidgeCV()), X, y, 3)["bootstrap"],
    "search": lambda wrap, X, y: searched(wrap(FOREST), X, y),
    "race": lambda wrap, X, y: searched(wrap(FOREST), X, y, cv=2, scoring=own_score),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_every_kind_of_run_gives_the_figures_of_arrays(call):
    expected = call(make_pipeline, features(X).to_numpy(), STAY.to_numpy())
    assert_allclose(call(on_polars, X, STAY), expected)


def test_a_searchs_members_may_choose_columns_by_name():
    bagging, table = BaggingRegressor(encoded(Ridge()), 4), X.drop("seen", "id")
    assert_allclose(
        searched(bagging, table, STAY, cv=2), searched(bagging, table.to_pandas(), STAY, cv=2)
    )


@pytest.mark.parametrize(
    ("model", "columns", "record"),
    [
        (encoded(LogisticRegression()), X.columns, "coefficients"),
        (encoded(GridSearchCV(LogisticRegression(), {"tol": [1e-4]})), X.columns, "best_params"),
        (DecisionTreeClassifier(max_depth=2), ["age", "visits"], "splits"),
        (HistGradientBoostingClassifier(max_iter=3), ["age", "ward", "site"], None),
        (KNeighborsClassifier(), ["age"], None),
    ],
)
def test_kernels_serve_it_as_they_do_pandas(model, columns, record):
    found = risk_audit(model, X[columns], DIED, 4, record=record)
    expected = risk_audit(model, X[columns].to_pandas(), DIED.to_pandas(), 4, record=record)
    assert found.attrs["engine"] == expected.attrs["engine"] != "sklearn"
    assert_allclose(found["bootstrap"], expected["bootstrap"])
    assert found.coords.equals(expected.coords)


def test_lightgbm_gets_categories_as_pandas_since_those_of_polars_would_crash_it():
    booster = import_module("lightgbm").LGBMClassifier(n_estimators=3, verbose=-1)
    model = GridSearchCV(
        booster, {"max_depth": [1, 2]}, cv=2, scoring="roc_auc", error_score="raise"
    )
    table = X[["age", "ward", "site"]]
    expected = risk_audit(model, table.to_pandas(), DIED, 2)
    assert_allclose(risk_audit(model, table, DIED, 2)["bootstrap"], expected["bootstrap"])


def test_catboost_gets_them_as_pandas_too():
    model = import_module("catboost").CatBoostClassifier(3, cat_features=["ward"], random_seed=0)
    table = X[["age", "ward"]].drop_nulls().cast({"ward": pl.Categorical})
    died = np.arange(len(table)) % 2
    expected = risk_audit(model, table.to_pandas(), died, 2, resampling="halves")
    assert_allclose(
        risk_audit(model, table, died, 2, resampling="halves").bootstrap, expected.bootstrap
    )


def test_a_censored_outcome():
    cox = encoded(import_module("sksurv.linear_model").CoxPHSurvivalAnalysis(alpha=1))
    y = pl.DataFrame({"event": DIED == 1, "time": STAY.exp()})
    found, expected = (
        audit(cox, X, y, 3, horizon=3),
        audit(cox, X.to_pandas(), y.to_pandas(), 3, horizon=3),
    )
    assert found.attrs["engine"] == expected.attrs["engine"]
    assert_allclose(found["bootstrap"], expected["bootstrap"])


def test_a_store_begun_on_pandas_resumes_unless_the_model_reads_polars_otherwise(tmp_path):
    """Earlier releases gave the model pandas. To an imputer, Polars' null in text is no gap."""
    model, table = encoded(Ridge(), ["smokes"]), X.to_pandas().fillna({"smokes": np.nan})
    audit(model, table, STAY, 3, store=tmp_path / "alike")
    resumed = audit(model, X, STAY, 5, store=tmp_path / "alike")
    assert_allclose(resumed["bootstrap"], audit(model, X, STAY, 5, engine="sklearn")["bootstrap"])

    model = make_pipeline(
        SimpleImputer(strategy="constant", fill_value="no"), OneHotEncoder(), Ridge()
    )
    audit(model, table[["smokes"]], STAY, 3, store=tmp_path / "unlike")
    with pytest.raises(dst.StoreMismatchError):
        audit(model, X[["smokes"]], STAY, 5, store=tmp_path / "unlike")
    found = audit(model, X[["smokes"]], STAY, 3)
    assert_allclose(
        found["bootstrap"], audit(model, X[["smokes"]], STAY, 3, engine="sklearn")["bootstrap"]
    )


def test_a_lazy_frame_is_refused():
    with pytest.raises(dst.InputError, match=r"\.collect\(\)"):
        audit(Ridge(), X.lazy(), STAY)
    with pytest.raises(dst.InputError, match=r"\.collect\(\)"):
        searched(FOREST, X.lazy(), STAY)
