"""Pipelines that end in an ensemble, against scikit-learn's own loop."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import (
    BaggingRegressor,
    GradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, KFold, TimeSeriesSplit
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler, TargetEncoder

import dask_stability as dst

pytestmark = pytest.mark.usefixtures("serial")


class BestColumn(TransformerMixin, BaseEstimator):
    """Uses the outcome if there is one, and says nothing about it."""

    def fit(self, X, y=None):
        self.column_ = 0 if y is None else np.abs(y @ X).argmax()
        return self

    def transform(self, X):
        return X[:, [self.column_]]


def ending_in(ensemble, step):
    return Pipeline([("step", step), ("model", ensemble)])


def forest(n=4, **params):
    return RandomForestRegressor(n, **{"min_samples_leaf": 3, "random_state": 0} | params)


@pytest.fixture
def towns(regression):
    X, y = regression
    town = np.random.default_rng(1).integers(30, size=len(y)).astype(str)  # folds lack some
    return pd.DataFrame({"x": X[:, 0], "town": town}, index=np.arange(len(y))[::-1]), y


def encoding(encoder, **options):
    return make_column_transformer((encoder, ["town"]), remainder="passthrough", **options)


@pytest.mark.slow
def test_selection_on_noise_scores_no_better_than_chance():
    random = np.random.default_rng(0)
    X, y = random.normal(size=(120, 500)), np.arange(120) % 2
    model = ending_in(RandomForestClassifier(20, random_state=0), SelectKBest(k=10))
    search = dst.EnsembleSearchCV(model, scoring="roc_auc", refit=False).fit(X, y)
    leaky = dst.EnsembleSearchCV(model[-1], scoring="roc_auc").fit(model[0].fit_transform(X, y), y)
    assert search.cv_ == 5 and abs(search.best_score_ - 0.5) < 0.12 and leaky.best_score_ > 0.7


@pytest.mark.parametrize(
    ("step", "ensemble", "cv"),
    [
        (encoding(TargetEncoder(cv=KFold(3))), forest(), KFold(3, shuffle=True, random_state=0)),
        (encoding(OneHotEncoder(handle_unknown="ignore")), forest(max_features=0.5), KFold(3)),
        (
            encoding(OneHotEncoder(handle_unknown="ignore", sparse_output=False)).set_output(
                transform="pandas"
            ),
            BaggingRegressor(Ridge(), 4, max_features=0.5, random_state=0),
            TimeSeriesSplit(2),
        ),
    ],
)
@pytest.mark.parametrize("engine", ["sklearn", pytest.param("auto", marks=pytest.mark.slow)])
def test_fold_scores_are_grid_searchs(towns, step, ensemble, cv, engine):
    model = ending_in(ensemble, step)
    grid = {"step__remainder": ["drop", "passthrough"], "model__max_samples": [0.8, 1.0]}
    ours = dst.EnsembleSearchCV(model, grid, cv=cv, engine=engine).fit(*towns)
    theirs = GridSearchCV(model, grid, cv=cv, scoring="neg_mean_squared_error").fit(*towns)
    # Where two splits are equally good, rounding may lead a kernel to the other.
    close = {"rtol": 1e-9 if engine == "sklearn" else 0.03}
    for key in "split0_test_score", "split1_test_score", "mean_test_score":
        assert_allclose(ours.cv_results_[key], theirs.cv_results_[key], **close)
    assert (ours.risk_.attrs["engine"] == "sklearn") == (engine == "sklearn")
    own = clone(model).set_params(**ours.best_params_).fit(*towns)
    assert isinstance(ours.best_estimator_, Pipeline)
    assert_array_equal(ours.predict(towns[0]), own.predict(towns[0]))


def test_steps_that_ignore_the_outcome_are_fitted_once(regression):
    X, y = regression
    model = make_pipeline(StandardScaler(), "passthrough", ending_in(forest(), PCA(2)))
    members = dst.ensemble_predictions(model, X, y, cv="auto", X_test=2 * X, y_test=y)
    assert members.attrs["cv"] == "ecv"
    assert_allclose(members["test_predictions"].mean("refit"), model.fit(X, y).predict(2 * X))
    search = dst.EnsembleSearchCV(model, {"pipeline__step__n_components": [1, 4]}).fit(X, y)
    assert search.best_params_ == {
        "pipeline__step__n_components": 4,
        "pipeline__model__n_estimators": 4,
    }


@pytest.mark.parametrize("step", [BestColumn(), SelectKBest(f_regression, k=1), TargetEncoder()])
def test_steps_that_use_the_outcome_need_folds(regression, step):
    X, y = regression[0][:, ::-1].round(), regression[1]
    model = ending_in(BaggingRegressor(Ridge(), 4, random_state=0), step)
    first, again = (dst.EnsembleSearchCV(model).fit(X, y) for _ in range(2))
    assert (first.cv_, first.best_score_) == (5, again.best_score_)
    for cv in "ecv", "gcv", "cgcv", None:
        with pytest.raises(dst.InputError, match="same table without y"):
            dst.ensemble_predictions(model, X, y, cv=cv)


def test_functions_that_look_alike_get_their_own_tables(regression):
    grid = {"step__func": [lambda X: X[:, 3:], lambda X: X[:, :1]]}
    model = ending_in(forest(), FunctionTransformer())
    assert dst.EnsembleSearchCV(model, grid).fit(*regression).best_index_ == 1


def test_the_plot_marks_the_size_chosen_for_a_pipeline(regression):
    search = dst.EnsembleSearchCV(ending_in(forest(), PCA())).fit(*regression)
    assert "Chosen: 4 members" in dst.plot_risk_curve(search).get_legend_handles_labels()[1]


def test_documents_and_a_grid_of_ensembles():
    texts, y = ["good fine", "bad poor", "fine day", "poor day"] * 10, [1.0, 0, 1, 0] * 10
    grid = {"model": [forest(max_depth=1, max_features=1), BaggingRegressor()]}
    search = dst.EnsembleSearchCV(ending_in(forest(), CountVectorizer()), grid, engine="sklearn")
    assert search.fit(texts, y).best_index_ == 1 and search.predict(["fine"]) > 0.5


def test_the_gcv_family_judges_steps_before_the_ensemble_too(regression, tmp_path):
    X, y = regression
    bagging = BaggingRegressor(Ridge(), 4, random_state=0)
    scaled = dst.ensemble_predictions(ending_in(bagging, StandardScaler()), X, y, cv="cgcv")
    bare = dst.ensemble_predictions(bagging, StandardScaler().fit_transform(X), y)
    assert_allclose(dst.cgcv_risk(scaled), dst.cgcv_risk(bare))
    dst.ensemble_predictions(ending_in(bagging, PCA(2)), X, y, store=tmp_path)
    with pytest.raises(dst.InputError, match="PCA learns features"):
        dst.cgcv_risk(dst.open_predictions(tmp_path)).compute()
    with pytest.raises(dst.StoreMismatchError, match="n_components"):
        dst.ensemble_predictions(ending_in(bagging, PCA(3)), X, y, store=tmp_path)


@pytest.mark.parametrize(
    ("model", "grid", "message"),
    [
        (ending_in(forest(), FunctionTransformer(lambda X: X[1:])), None, "keep every row"),
        (ending_in(forest(), PCA()), {"model__n_estimators": [3]}, "Leave 'model__n_estimators'"),
        (ending_in(Ridge(), PCA()), None, "wrap the Ridge"),
        (ending_in(GradientBoostingRegressor(), PCA()), None, "use GridSearchCV"),
    ],
)
def test_refusals(regression, model, grid, message):
    with pytest.raises(dst.InputError, match=message):
        dst.EnsembleSearchCV(model, grid).fit(*regression)


@pytest.mark.slow
def test_steps_that_resample_are_refused(binary):
    pipeline = pytest.importorskip("imblearn.pipeline")
    from imblearn.over_sampling import SMOTE

    model = RandomForestClassifier(4)
    with pytest.raises(dst.InputError, match="SMOTE resamples"):
        dst.EnsembleSearchCV(pipeline.make_pipeline(SMOTE(), model)).fit(*binary)
    assert dst.EnsembleSearchCV(pipeline.make_pipeline(PCA(), model)).fit(*binary).cv_ == "ecv"
