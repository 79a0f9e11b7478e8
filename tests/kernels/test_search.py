"""A search's kernel makes the search's own choice, and a wrong one fails the check."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn import model_selection as ms
from sklearn.ensemble import RandomForestClassifier
from sklearn.exceptions import FitFailedWarning
from sklearn.linear_model import Lasso, LogisticRegression, Ridge
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from dask_stability.kernels import Fitted
from dask_stability.kernels.linear import kernel as linear
from dask_stability.kernels.preparation import Head
from dask_stability.kernels.tuning import search
from tests.helpers import audit, patients, resample
from tests.kernels.helpers import both_engines, mixed_table

pytestmark = pytest.mark.usefixtures("serial")
slow = pytest.mark.slow
DEPTHS, ALPHAS = {"max_depth": [1, 2, 4]}, {"alpha": [0.1, 10, 30]}


def tree(**params):
    return DecisionTreeClassifier(**{"max_features": 2, "min_samples_leaf": 3} | params)


def grid(model, params, **options):
    return ms.GridSearchCV(model, params, **{"cv": 3} | options)


def assert_same(model, X, y, kernel, n=4, **options):
    fast, own = both_engines(model, X, y, kernel, n, **options)
    assert_allclose(fast["bootstrap"], own["bootstrap"], atol=1e-8)
    assert fast.attrs["warnings"] == own.attrs["warnings"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"inner_cv": "naive"}, marks=slow),
        pytest.param({"groups": np.arange(300) // 5}, marks=slow),
        pytest.param({"sample_weight": np.arange(300) % 4}, marks=slow),
    ],
)
@pytest.mark.parametrize(
    "model",
    [
        grid(tree(), DEPTHS, scoring="roc_auc", cv=ms.StratifiedKFold(3, shuffle=True)),
        pytest.param(grid(tree(random_state=1), DEPTHS), marks=slow),
        pytest.param(grid(tree(), [{"random_state": [0, 1]}, DEPTHS], scoring="f1"), marks=slow),
        pytest.param(ms.RandomizedSearchCV(tree(), DEPTHS, n_iter=2, random_state=0), marks=slow),
        ms.RandomizedSearchCV(tree(), {"max_depth": stats.randint(1, 6)}, n_iter=2, cv=2),
    ],
)
def test_a_search_of_trees_is_scikit_learns(model, options):
    assert_same(model, *patients(0), "search+tree", **options)


@slow
def test_a_search_within_a_search_is_scored_by_the_inner_ones_scoring():
    inner = grid(tree(), DEPTHS, scoring="neg_brier_score", cv=2)
    model = grid(inner, {"estimator__min_samples_leaf": [2, 20]})
    assert_same(model, *patients(0), "search+search+tree")


@pytest.mark.parametrize("weights", [None, pytest.param(1 + np.arange(120) % 7, marks=slow)])
def test_a_search_may_follow_or_hold_a_pipeline(weights):
    prepare, X, y = mixed_table()
    model = make_pipeline(prepare, grid(Ridge(), ALPHAS))
    assert_same(model, X, y, "prepared+search+linear", 3, sample_weight=weights)
    params = {"ridge__alpha": [0.1, 30], "columntransformer__simpleimputer__strategy": ["median"]}
    model = grid(make_pipeline(prepare, StandardScaler(), Ridge()), params, cv=2)
    assert_same(model, X, y, "search+prepared+linear", 3, sample_weight=weights)


@slow
def test_a_grid_may_swap_steps_whose_seeds_are_open():
    pipeline = Pipeline([("scale", StandardScaler()), ("model", tree())])
    params = [
        {"model": [tree(), tree(max_features=1)], "model__max_depth": [2, 3]},
        {"scale": [MinMaxScaler(), "passthrough"], "model__max_depth": [2]},
        {"model": [RandomForestClassifier(max_depth=1)], "model__n_estimators": [3, 1]},
    ]
    assert_same(grid(pipeline, params), *patients(0), "search+prepared+forest/prepared+tree", 8)


@slow
def test_the_check_chooses_among_a_candidates_kernels():
    model = grid(LogisticRegression(tol=0.03), {"max_iter": [90, 100]}, scoring="neg_log_loss")
    fast, own = (
        audit(model, *patients(0), 4, prediction_method="predict_proba", engine=e)
        for e in ("auto", "sklearn")
    )
    assert fast.attrs["engine"].startswith("search+logistic")
    assert_allclose(fast["bootstrap"], own["bootstrap"], atol=1e-6)


@slow
def test_ties_within_regression_trees_do_not_fail_the_check(regression):
    model = grid(DecisionTreeRegressor(random_state=0), {"max_depth": [2, None]})
    assert audit(model, *regression, 3).attrs["engine"] == "search+tree"


def test_candidates_share_a_folds_preparation_and_the_stages_of_a_fit(monkeypatch):
    prepare, X, y = mixed_table()
    fit, calls = Head.fit, []

    def stages(self, features, draw, sizes):
        calls.append(sizes)
        each = (Lasso(0.01, max_iter=size) for size in sizes)
        return [linear.LinearKernel(one, self.sample).fit(features, [draw])[0] for one in each]

    monkeypatch.setattr(Head, "fit", lambda *given: calls.append("head") or fit(*given))
    monkeypatch.setattr(linear.LinearKernel, "size_parameter", "max_iter")
    monkeypatch.setattr(linear.LinearKernel, "stages", stages)
    model = grid(make_pipeline(prepare, Lasso(0.01)), {"lasso__max_iter": [900, 800]}, cv=2)
    assert audit(model, X, y, 2).attrs["engine"] == "search+prepared+linear"
    assert calls[-5:] == ["head", [800, 900], "head", [800, 900], "head"]


@pytest.mark.parametrize("fault", ["folds", "order", "choice", "loser", "final"])
def test_a_wrong_kernel_fails_the_check(regression, monkeypatch, fault):
    folds, each, fit = search.folds, search.Lineup.predictions, linear.LinearKernel.fit

    def spoiled(self, features, draws, **options):
        is_final = isinstance(features.points, slice)
        is_hit = is_final if fault == "final" else self.model.alpha == 1e4
        return [Fitted(one.predictions + 0.5 * is_hit) for one in fit(self, features, draws)]

    monkeypatch.setattr(
        *{
            "folds": (search, "folds", lambda s, d, *r: folds(s, d._replace(inner_cv=None), *r)),
            "order": (search.Lineup, "predictions", lambda *given: each(*given)[::-1]),
            "choice": (search, "_best", lambda scores: scores.mean(axis=1).argmin()),
        }.get(fault, (linear.LinearKernel, "fit", spoiled))
    )
    assert audit(grid(Ridge(), {"alpha": [1, 1e4]}), *regression, 3).attrs["engine"] == "sklearn"


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (grid(SVC(), {}), "SVC has no kernel"),
        (grid(tree(), {}, scoring="f1_macro"), "scoring"),
        (grid(tree(), {}, refit=lambda results: 0), "refit"),
        (grid(tree(), {"random_state": [None]}), "to chance"),
    ],
)
def test_what_cannot_be_followed_is_named(model, reason):
    result = audit(model, *patients(0), 2)
    assert result.attrs["engine"] == "sklearn" and reason in result.attrs["engine_reason"]


@slow
@pytest.mark.filterwarnings("ignore:One or more of the test scores")
def test_a_drawn_candidate_that_fails_is_left_to_the_estimator():
    params = {"min_samples_split": stats.randint(1, 18)}  # 1 is not allowed
    model = ms.RandomizedSearchCV(tree(), params, n_iter=2, cv=2)
    with pytest.warns(FitFailedWarning):
        assert_same(model, *patients(0), "search+tree", 16, most_left=1)


def test_a_split_that_warns_keeps_its_warning():
    X, y = patients(0)
    few = np.r_[np.flatnonzero(y == 0), np.flatnonzero(y)[:2]]
    with pytest.warns(UserWarning, match="least populated"):
        model = grid(tree(), {"max_depth": [2]})
        assert_same(model, X, y, "search+tree", resamples=[resample(0, 300), few], most_left=1)
