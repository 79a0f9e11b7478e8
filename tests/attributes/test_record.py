"""What ``record`` keeps, against a plain loop over scikit-learn."""

import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.figure import Figure
from scipy.stats import loguniform
from sklearn.compose import TransformedTargetRegressor
from sklearn.decomposition import PCA
from sklearn.ensemble import GradientBoostingRegressor, RandomForestClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.feature_selection import RFE, SelectFromModel, SelectKBest, f_regression
from sklearn.impute import SimpleImputer
from sklearn.linear_model import (
    ElasticNetCV,
    HuberRegressor,
    Lasso,
    LassoCV,
    LogisticRegression,
    LogisticRegressionCV,
    Ridge,
    RidgeCV,
)
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    OneHotEncoder,
    OrdinalEncoder,
    PolynomialFeatures,
    SplineTransformer,
    StandardScaler,
)
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import dask_stability as dst
from tests.attributes.helpers import assert_recorded, by_name, clinic, plain_loop, preparation
from tests.helpers import Probe, audit, contents, fits, no_compute, per_task, resample

pytestmark = [pytest.mark.thorough, pytest.mark.usefixtures("serial")]
slow = pytest.mark.slow
INFREQUENT = {"min_frequency": 3, "handle_unknown": "infrequent_if_exist"}


@pytest.mark.parametrize(
    ("steps", "engine"),
    [
        ([preparation(), Lasso(0.05)], "prepared+linear"),
        ([preparation(**INFREQUENT), StandardScaler(), Lasso(0.05)], "prepared+linear"),
        pytest.param([preparation(min_frequency=1), Ridge()], "prepared+linear", marks=slow),
        pytest.param([preparation(), PolynomialFeatures(), Ridge()], "prepared+linear", marks=slow),
        pytest.param([preparation(), SplineTransformer(), Ridge()], "prepared+linear", marks=slow),
        pytest.param([preparation(), HuberRegressor(alpha=1)], "prepared+sklearn", marks=slow),
        ([preparation(), SelectKBest(f_regression, k=3), Ridge()], "sklearn"),
        pytest.param(
            [preparation(), SelectKBest(f_regression, k=4), PolynomialFeatures(), Ridge()],
            "sklearn",
            marks=slow,
        ),
    ],
)
def test_coefficients_are_aligned_by_name(steps, engine):
    X, y = clinic()
    model = make_pipeline(*steps)
    result, loop = audit(model, X, y, record="coefficients"), plain_loop(model, X, y)
    assert result.attrs["engine"] == engine
    assert len({tuple(each[:-1].get_feature_names_out()) for each in loop}) > 1
    tolerance = 1e-4 if engine == "prepared+sklearn" else 1e-8  # where L-BFGS stops
    assert_recorded(result["coefficients"], by_name(loop, "coef_"), tolerance)
    original = result["original_coefficients"].expand_dims("refit")
    assert_recorded(original, by_name([model.fit(X, y)], "coef_"))


def test_a_column_that_only_some_resamples_make_is_kept_in_the_store(tmp_path):
    X, y = clinic()
    X["town"] = X["town"].replace("Archet", "Combe")  # so that all rows have no infrequent town
    model = make_pipeline(preparation(**INFREQUENT), Ridge())
    with per_task(5):
        audit(model, X, y, 7, record="coefficients", store=tmp_path)
        audit(model, X, y, record="coefficients", store=tmp_path)
    found = dst.open_predictions(tmp_path)
    assert found["feature"][-1] == "onehotencoder__town_infrequent_sklearn"
    assert found["original_coefficients"][-1] == 0
    assert_recorded(found["coefficients"], by_name(plain_loop(model, X, y), "coef_"))


def test_a_vocabulary_that_changes():
    random = np.random.default_rng(0)
    texts = np.array([" ".join(f"w{k}" for k in random.integers(10, 40, 6)) for _ in range(60)])
    y, model = random.normal(size=60), make_pipeline(CountVectorizer(max_features=5), Ridge())
    result = audit(model, texts, y, record="coefficients")
    assert result.sizes["feature"] > 10
    assert_recorded(result["coefficients"], by_name(plain_loop(model, texts, y), "coef_"))


@pytest.mark.parametrize(
    ("model", "inner"),
    [
        (RFE(Ridge(), n_features_to_select=2), lambda m: m.inverse_transform([m.estimator_.coef_])),
        (
            make_pipeline(SelectFromModel(Lasso(0.5)), StandardScaler(), Ridge()),
            lambda m: m[0].inverse_transform(m[-1].coef_[None]),
        ),
        (
            TransformedTargetRegressor(Lasso(0.1), func=np.arcsinh, inverse_func=np.sinh),
            lambda m: [m.regressor_.coef_],
        ),
    ],
)
def test_a_selector_leaves_every_column_on_the_axis(regression, model, inner):
    result = audit(model, *regression, record="coefficients")
    assert result["feature"].values.tolist() == ["x0", "x1", "x2", "x3"]
    expected = [inner(each)[0] for each in plain_loop(model, *regression)]
    np.testing.assert_allclose(result["coefficients"], expected)


@pytest.mark.parametrize("as_frame", [True, False])
@pytest.mark.parametrize(
    "later",
    [
        StandardScaler(with_std=False).set_output(transform="pandas"),
        SimpleImputer(),
        FunctionTransformer(feature_names_out="one-to-one"),
    ],
)
def test_a_step_after_a_selector_changes_no_name(regression, later, as_frame):
    X, y = regression[0][:, ::-1], regression[1]
    X = pd.DataFrame(X, columns=list("abcd")) if as_frame else X
    selector, options = SelectKBest(f_regression, k=2), {"n": 4, "record": "coefficients"}
    found = audit(
        make_pipeline(selector, later, StandardScaler(with_std=False), Ridge()), X, y, **options
    )
    expected = audit(make_pipeline(selector, Ridge()), X, y, **options)
    xr.testing.assert_allclose(found["coefficients"], expected["coefficients"])


def test_a_step_that_only_returns_a_dataframe_names_its_columns(regression):
    X = pd.DataFrame(regression[0], columns=list("abcd"))
    step = FunctionTransformer(lambda X: X.assign(ab=X["a"] * X["b"]))
    result = audit(make_pipeline(step, Ridge()), X, regression[1], 2, record="coefficients")
    assert result["feature"].values.tolist() == ["a", "b", "c", "d", "ab"]


@slow
def test_other_libraries_keep_the_tables_names(regression):
    from lightgbm import LGBMRegressor
    from sksurv.tree import SurvivalTree
    from sksurv.util import Surv
    from xgboost import XGBRegressor

    X, y = regression
    spaced = pd.DataFrame(X, columns=["a (cm)", "b c", "d", "e"])
    for model, table, names in [
        (LGBMRegressor(n_estimators=3, verbose=-1), spaced, list(spaced)),
        (XGBRegressor(n_estimators=3), pd.DataFrame(X), ["x0", "x1", "x2", "x3"]),
    ]:
        found = audit(model, table, y, 2, record="importances")["original_importances"]
        assert found["feature"].values.tolist() == names
        np.testing.assert_allclose(found, model.fit(table, y).feature_importances_)
    times, tree = Surv.from_arrays(X[:, 3] < 1, np.exp(y)), SurvivalTree(max_depth=2)
    result = audit(tree, X, times, 2, record="splits", horizon=1.0)
    assert result["original_split_feature"][0] == f"x{tree.fit(X, times).tree_.feature[0]}"


def test_another_candidate_changes_no_value():
    X, y = clinic()
    rare, every = (make_pipeline(preparation(**how), Ridge()) for how in ({"min_frequency": 4}, {}))
    alone = audit(rare, X, y, record="coefficients")["coefficients"]
    beside = audit({"every": every, "rare": rare}, X, y, record="coefficients")["coefficients"]
    assert 0 < alone.sel(feature="onehotencoder__town_Combe").astype(bool).sum() < 12
    np.testing.assert_array_equal(beside.sel(candidate="rare", feature=alone["feature"]), alone)


def test_rounding_on_an_opposite_column_is_no_selection():
    random = np.random.default_rng(0)
    X = pd.DataFrame({"sex": random.choice(["f", "m"], 100)})
    y = (X["sex"] == "m") + random.normal(size=100) / 3
    model = make_pipeline(OneHotEncoder(sparse_output=False), Lasso(0.02))
    raw = by_name(plain_loop(model, X, y, 30), "coef_")["sex_m"]
    assert 0 < raw.abs().max() < 1e-14
    for engine in "auto", "sklearn":
        result = audit(model, X, y, 30, record="coefficients", engine=engine)
        assert dst.feature_stability(result)["selection_frequency"].values.tolist() == [1, 0]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_small_coefficient_of_a_large_column_stays(regression):
    X, y = regression
    result = audit(Lasso(0.1), X * [1e15, 1, 1, 1], y, record="coefficients", engine="sklearn")
    assert (result["coefficients"].isel(feature=0) * 1e15 > 1).all()


@pytest.mark.parametrize("method", ["predict", "predict_proba"])
@pytest.mark.parametrize("n_classes", [2, 3, 4])
def test_each_class_has_its_own_coefficients(regression, n_classes, method):
    X, y = regression
    labels = np.array(["b", "c", "d"])[np.searchsorted([-1, 1][: n_classes - 2] or [0], y)]
    labels = np.where(y > 0, "b", "c") if n_classes < 4 else labels
    labels[0] = "a" if n_classes > 2 else labels[0]  # which a third of the resamples lack
    result = audit(LogisticRegression(), X, labels, record="coefficients", prediction_method=method)
    assert result.attrs["engine"] == "logistic-lbfgs"
    for found, fitted in zip(
        result["coefficients"].compute(), plain_loop(LogisticRegression(), X, labels), strict=True
    ):
        if n_classes == 2:
            np.testing.assert_allclose(found, fitted.coef_[0], atol=1e-8)
        elif len(fitted.classes_) == 2:
            assert found.isnull().all()
        else:
            np.testing.assert_allclose(
                found.sel(classes=fitted.classes_).T, fitted.coef_, atol=1e-8
            )
            assert found.count() == fitted.coef_.size


def test_several_outputs_and_more_columns_than_rows(regression):
    X, y = regression
    both = pd.DataFrame({"u": y, "v": X[:, 3]})
    result = audit(Ridge(), X, both, record="coefficients")
    expected = [each.coef_[1] for each in plain_loop(Ridge(), X, both)]
    np.testing.assert_allclose(result["coefficients"].sel(output="v"), expected)
    wide, model = (
        np.random.default_rng(0).normal(0, 3, (80, 90)),
        make_pipeline(StandardScaler(), Ridge()),
    )
    result = audit(model, wide, y, record="coefficients")
    assert result.attrs["engine"] == "linear"
    assert_recorded(result["coefficients"], by_name(plain_loop(model, wide, y), "coef_"))


@pytest.mark.parametrize(
    ("last", "engine"),
    [
        (DecisionTreeClassifier(max_depth=4, random_state=0), "prepared+tree"),
        (RandomForestClassifier(5, criterion="entropy", random_state=0), "prepared+forest"),
        (DecisionTreeRegressor(random_state=0), "prepared+sklearn"),
        pytest.param(
            GradientBoostingRegressor(n_estimators=3, max_depth=1), "prepared+sklearn", marks=slow
        ),
    ],
)
def test_importances(last, engine):
    X, y = clinic()
    model, y = make_pipeline(preparation(), last), y > 1 if hasattr(last, "predict_proba") else y
    result = audit(model, X, y, record="importances")
    assert result.attrs["engine"] == engine
    assert_recorded(result["importances"], by_name(plain_loop(model, X, y), "feature_importances_"))


@pytest.mark.parametrize(
    ("model", "chosen"),
    [
        (LassoCV(alphas=10, cv=3), lambda m: {"alpha": m.alpha_}),
        (RidgeCV([0.1, 1, 3, 10]), lambda m: {"alpha": m.alpha_}),
        (GridSearchCV(Lasso(), {"alpha": [0.01, 0.05, 0.2]}, cv=3), lambda m: m.best_params_),
        pytest.param(RidgeCV([0.1, 1, 3, 10], cv=3), lambda m: {"alpha": m.alpha_}, marks=slow),
        pytest.param(
            ElasticNetCV(l1_ratio=[0.5, 1], alphas=10, cv=3),
            lambda m: {"alpha": m.alpha_, "l1_ratio": m.l1_ratio_},
            marks=slow,
        ),
        pytest.param(
            RandomizedSearchCV(Ridge(), {"alpha": loguniform(0.1, 10)}, n_iter=3, random_state=0),
            lambda m: m.best_params_,
            marks=slow,
        ),
    ],
)
def test_tuned_parameters_and_their_coefficients_come_from_kernels(regression, model, chosen):
    model = make_pipeline(StandardScaler(), model)
    result = audit(model, *regression, record=["best_params", "coefficients"], inner_cv="naive")
    assert "sklearn" not in result.attrs["engine"]
    loop = [each[-1] for each in plain_loop(model, *regression)]
    expected = pd.DataFrame(map(chosen, loop))
    assert expected["alpha"].nunique() > 1
    np.testing.assert_allclose(result["best_params"].sel(parameter=list(expected)), expected)
    final = [getattr(each, "best_estimator_", each).coef_ for each in loop]
    np.testing.assert_allclose(result["coefficients"], final, atol=1e-8)


@slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_tuned_logistic_regression(binary):
    model = LogisticRegressionCV(cv=3, scoring="neg_log_loss")
    result = audit(model, *binary, record=["best_params", "coefficients"], inner_cv="naive")
    assert result.attrs["engine"] == "logistic-lbfgs-cv"
    loop, [name] = plain_loop(model, *binary), result["parameter"].values
    expected = [np.ravel(getattr(each, f"{name}_"))[:1] for each in loop]
    np.testing.assert_allclose(result["best_params"], expected)
    np.testing.assert_allclose(result["coefficients"], [each.coef_[0] for each in loop], atol=1e-6)


@pytest.mark.parametrize("engine", ["auto", pytest.param("sklearn", marks=slow)])
def test_a_search_may_choose_the_columns_and_words(regression, engine):
    X, y = regression
    y = y + 0.3 * X[:, 0] * X[:, 1]
    steps = Pipeline([("terms", "passthrough"), ("model", Ridge())])
    grid = {"terms": ["passthrough", PolynomialFeatures(interaction_only=True)]}
    model = GridSearchCV(steps, grid, cv=3)
    options = {"record": ["best_params", "coefficients"], "inner_cv": "naive", "engine": engine}
    result, loop = audit(model, X, y, **options), plain_loop(model, X, y)
    chosen = [str(each.best_params_["terms"]) for each in loop]
    assert len(set(chosen)) == 2
    assert result["best_params"].values.ravel().tolist() == chosen
    products = [
        e.best_estimator_[-1].coef_[5] if c[0] == "P" else 0
        for e, c in zip(loop, chosen, strict=True)
    ]
    np.testing.assert_allclose(result["coefficients"].sel(feature="x0 x1"), products)


def test_a_tuned_selector_is_named_after_its_step(regression):
    model = make_pipeline(SelectFromModel(LassoCV(alphas=5, cv=2)), RidgeCV())
    result = audit(model, *regression, 2, record="best_params")
    fitted = model.fit(*regression)
    expected = {"selectfrommodel__alpha": fitted[0].estimator_.alpha_, "alpha": fitted[1].alpha_}
    assert result["original_best_params"].to_series().to_dict() == pytest.approx(expected)


def test_candidates_keep_to_their_own_columns_as_a_store_grows(regression, tmp_path):
    models = {"raw": Lasso(0.3), "components": make_pipeline(PCA(2), Lasso(0.3))}
    options = {"record": "coefficients", "store": tmp_path}
    audit({"raw": models["raw"]}, *regression, **options)
    grown = audit(models, *regression, **options)
    together = audit(models, *regression, record="coefficients")
    xr.testing.assert_allclose(grown["coefficients"], together["coefficients"])
    for name, model in models.items():
        alone = dst.feature_stability(audit(model, *regression, record="coefficients"))
        found = dst.feature_stability(grown).sel(candidate=name).dropna("feature")
        xr.testing.assert_allclose(found.reset_coords(drop=True), alone)


def test_functions_give_numbers_arrays_and_named_values(regression, tmp_path):
    functions = {
        "intercept": lambda m: m.intercept_,
        "table": lambda m: np.outer(m.coef_, [1, 2]),
        "kept": lambda m: pd.Series(m.coef_, list("abcd")).loc[lambda s: s != 0].sort_values(),
    }
    audit(Lasso(0.4), *regression, record=["coefficients", functions], store=tmp_path)
    result, loop = dst.open_predictions(tmp_path), plain_loop(Lasso(0.4), *regression)
    assert "function" in result.attrs["engine_reason"]
    np.testing.assert_allclose(result["intercept"], [each.intercept_ for each in loop])
    np.testing.assert_allclose(result["table"][..., 1], [2 * each.coef_ for each in loop])
    np.testing.assert_allclose(result["original_intercept"], Lasso(0.4).fit(*regression).intercept_)
    third = [each.coef_[2] or np.nan for each in loop]
    assert 0 < np.isnan(third).sum() < len(third)
    np.testing.assert_allclose(result["kept"].sel(kept_0="c"), third)
    frequencies = dst.feature_stability(result, recorded="kept")["selection_frequency"]
    assert frequencies.sel(feature="c") == np.isfinite(third).mean()


def test_recorded_values_are_lazy_and_resume_without_a_fit(regression, tmp_path):
    log, store = tmp_path / "log", tmp_path / "store"
    options = {
        "record": ["coefficients", {"named": lambda m: {"sum": m.coef_.sum()}}],
        "store": store,
    }
    first = audit(Probe(log), *regression, 30, **options)
    fits(log), (before := contents(store))
    again = audit(Probe(log), *regression, 30, **options)
    assert len(fits(log)) < 8  # the replays that vouch for the user's code
    assert contents(store) == before
    xr.testing.assert_equal(first[["coefficients", "named"]], again[["coefficients", "named"]])
    with no_compute():
        assert dst.feature_stability(again)["stability_index"].chunks is not None
        assert again["named"].chunks


@pytest.mark.parametrize(
    "other",
    [None, "coefficients", {"n": lambda m: {"a": m.coef_[1]}}, {"n": lambda m: {"b": m.coef_[0]}}],
)
def test_a_store_refuses_another_recording(regression, tmp_path, other):
    audit(Ridge(), *regression, record={"n": lambda m: {"a": m.coef_[0]}}, store=tmp_path)
    with pytest.raises(dst.StoreMismatchError):
        audit(Ridge(), *regression, 20, record=other, store=tmp_path)


def test_failed_refits_leave_no_values(regression):
    X, y = regression
    model = Probe(action="raise", trigger=y[resample(3, len(y))].sum())
    record = ["coefficients", {"named": lambda m: {"first": m.coef_[0]}}]
    with pytest.warns(dst.StabilityWarning):
        result = audit(model, X, y, record=record, on_error="skip")
    assert 3 not in result["refit"]
    np.testing.assert_array_equal(result["named"][:, 0], result["coefficients"][:, 0])


def test_workers_record_what_the_driver_does(client, tmp_path):
    X, y = clinic()
    model = make_pipeline(preparation(**INFREQUENT), GridSearchCV(Lasso(), {"alpha": [0.01, 0.1]}))
    record = ["coefficients", "best_params", {"scores": lambda m: {"best": m[-1].best_score_}}]
    alone = audit(model, X, y, 4, record=record)
    with per_task(1), dask.config.set(scheduler=client):
        found = audit(model, X, y, 4, record=record, store=tmp_path)
    for name in "coefficients", "best_params", "scores":
        xr.testing.assert_allclose(found[name], alone[name])


@pytest.mark.parametrize(
    ("model", "record", "cause"),
    [
        (KNeighborsRegressor(), "coefficients", "KNeighborsRegressor has none"),
        (DecisionTreeRegressor(), "coefficients", "can record 'importances' or 'splits'"),
        (Ridge(), "importances", "feature_importances_, but Ridge"),
        (Ridge(), "splits", "single decision tree"),
        (Ridge(), "best_params", "needs a search"),
        (Ridge(), "coefs", "must be one of"),
        (Ridge(), len, "must be one of"),
        (Ridge(), {"a": "coefficients"}, "no function"),
        (Ridge(), {"bootstrap": len}, "another use"),
        (Ridge(), {"a": len, "A": len}, "another use"),
        (Ridge(), {"../a": len}, "start with a letter"),
        (Ridge(), {"a": lambda m: m.tree_}, r"record\['a'\] raised AttributeError"),
        (Ridge(), {"a": lambda m: "1.5"}, "this str is not one"),
        (Ridge(), {"a": lambda m: None}, "this NoneType is not one"),
        (Ridge(), {"a": lambda m: pd.Series([1, 2], ["b", "b"])}, "more than one is called 'b'"),
        (Lasso(0.4), {"a": lambda m: m.coef_[m.coef_ != 0]}, r"'a' has shape \(.,\), but had"),
        (Lasso(0.4), {"a": lambda m: {"b": 1} if m.coef_[2] else 1}, "'a' has n"),
        (Lasso(0.4), {"a": lambda m: 1 if m.coef_[2] else {"b": 1}}, "'a' has n"),
        (make_pipeline(FunctionTransformer(np.tanh), Ridge()), "coefficients", "one-to-one"),
        (make_pipeline(OrdinalEncoder(), OneHotEncoder(), Ridge()), "coefficients", "codes"),
    ],
)
def test_bad_input_is_refused_and_never_skipped(regression, model, record, cause):
    with pytest.raises(dst.InputError, match=cause):
        audit(model, *regression, record=record, on_error="skip")


def test_coefficients_for_pairs_of_classes_are_refused(regression):
    X, y = regression
    with pytest.raises(dst.InputError, match="each pair of classes"):
        audit(SVC(kernel="linear"), X, np.searchsorted([-1, 1], y), record="coefficients")


@pytest.mark.parametrize(("event", "favoured"), [(None, "well"), ("well", "well"), ("ill", "ill")])
def test_a_positive_coefficient_favours_the_event(binary, event, favoured):
    X, y = binary[0], np.where(binary[1] == "yes", "ill", "well")
    result = audit(LogisticRegression(), X, y, record="coefficients", event=event)
    assert result["coefficients"].attrs["favours"] == favoured
    assert f"favours {favoured}" in dst.plot_feature_stability(result, Figure().gca()).get_xlabel()
    for found, rows in [
        (result["original_coefficients"], slice(None)),
        (result["coefficients"][1], np.repeat(np.arange(len(y)), result["counts"][1])),
    ]:
        expected = LogisticRegression().fit(X[rows], y[rows] == favoured).coef_[0]
        np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.filterwarnings("ignore::scipy.linalg.LinAlgWarning")
def test_a_tiny_coefficient_of_a_huge_column_that_only_a_search_makes_is_kept():
    random = np.random.default_rng(0)
    X = pd.DataFrame({"smoker": random.integers(0, 2, 300), "price": random.normal(2e6, 6e5, 300)})
    y = 1.2 * X["smoker"] + (X["price"] / 6e5 - 10 / 3) ** 2 + random.normal(size=300)
    model = make_pipeline(PolynomialFeatures(include_bias=False), Ridge())
    search = GridSearchCV(model, {"polynomialfeatures__degree": [1, 2]}, cv=2)
    result = audit(search, X, y, n_bootstrap=3, record="coefficients")
    np.testing.assert_allclose(result["coefficients"].sel(feature="price^2"), 6e5**-2, rtol=0.3)
