import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import Pipeline
from sklearn.tree import DecisionTreeRegressor

import dask_stability as dst
from tests.helpers import patients, resample


def test_candidates_share_resamples_without_a_seed(regression):
    table = dst.stability_frontier(Ridge(), {"alpha": [1.0, 1.0]}, *regression, n_bootstrap=10)
    assert table["instability"].nunique() == 1


def test_families_scorers_and_stored_audits(binary, tmp_path):
    X, y = binary
    groups, grid = np.arange(80) // 5, {"model": [LogisticRegression(), KNeighborsClassifier()]}
    options = {
        "n_bootstrap": 10,
        "scoring": "roc_auc",
        "prediction_method": "predict_proba",
        "groups": groups,
        "store": tmp_path,
    }
    table = dst.stability_frontier(
        Pipeline([("model", LogisticRegression())]), grid, X, y, **options
    )
    assert table["family"].tolist() == ["LogisticRegression", "KNeighborsClassifier"]
    stored = dst.open_predictions(tmp_path).sel(candidate=1)
    held_out = stored["point"].values
    assert not set(groups[held_out]) & set(np.delete(groups, held_out))
    assert_allclose(
        table["score"][1], roc_auc_score(y[held_out], stored["original"].sel(classes="yes"))
    )
    assert_allclose(table["instability"][1], dst.summarize(stored)["pairwise_mean"])
    pd.testing.assert_frame_equal(
        dst.stability_frontier(Pipeline([("model", LogisticRegression())]), grid, X, y, **options),
        table,
    )


def test_the_split_is_stratified_and_a_parameter_may_be_called_metric(regression, tmp_path):
    grid = {"metric": ["l1", "l2"]}
    table = dst.stability_frontier(
        KNeighborsClassifier(),
        grid,
        regression[0],
        np.arange(80) < 10,
        n_bootstrap=3,
        store=tmp_path,
    )
    assert dst.open_predictions(tmp_path)["outcome"].sum() == 3
    assert table["param_metric"].tolist() == ["l1", "l2"]


@given(
    st.lists(st.tuples(st.sampled_from([0, 1, 2, np.nan]), st.sampled_from([1e-15, 2e-15, 1, 2])))
)
def test_pareto_front_equals_its_definition(pairs):
    def beats(a, b):
        return a != b and a[0] >= b[0] and a[1] <= b[1]

    expected = {p for p in pairs if not np.isnan(p[0]) and not any(beats(q, p) for q in pairs)}
    front = dst.pareto_front([{"score": s, "instability": i} for s, i in pairs])
    assert [tuple(point.values()) for point in front] == sorted(expected, reverse=True)


def test_an_unknown_scorer_is_refused(regression):
    with pytest.raises(dst.InputError, match="scoring"):
        dst.stability_frontier(Ridge(), {"alpha": [1]}, *regression, scoring="best")


def test_a_model_with_skill_is_on_the_frontier_of_probabilities(tmp_path):
    X = patients(2, 900)[0]
    rare = np.random.default_rng(3).random(900) < expit(0.8 * X[:, 0] - 2.8)
    grid, weights = {"estimator": [DummyClassifier(), LogisticRegression()]}, 1.0 + 3 * ~rare
    options = {"prediction_method": "predict_proba", "n_bootstrap": 10, "random_state": 0}
    y = np.where(rare, "died", "survived")
    table = dst.stability_frontier(
        None, grid, X, y, sample_weight=weights, store=tmp_path, **options
    )
    assert table["on_frontier"].all()
    stored = dst.open_predictions(tmp_path).sel(classes="died")
    rows = stored["point"].values
    errors = (stored["original"].values - rare[rows]) ** 2
    assert_allclose(table["score"], -np.average(errors, axis=1, weights=weights[rows]))


def test_a_count_and_a_share_stay_apart(regression):
    grid = {"max_features": [1, 1.0]}
    table = dst.stability_frontier(DecisionTreeRegressor(), grid, *regression, n_bootstrap=3)
    assert list(map(repr, table["max_features"])) == ["1", "1.0"]


@pytest.mark.parametrize("grid", [{}, None, [{}]])
def test_an_empty_grid_is_the_model_as_it_is(regression, grid, tmp_path):
    X, y = regression
    table = dst.stability_frontier(
        estimator_factory=lambda: Ridge(7.0),
        param_grid=grid,
        X=X[:60],
        y=y[:60],
        X_eval=X[60:],
        y_eval=y[60:],
        n_bootstrap=4,
        random_state=0,
        store=tmp_path,
    )
    draws = [resample(index, 60) for index in range(4)]
    refits = [Ridge(7.0).fit(X[rows], y[rows]).predict(X[60:]) for rows in draws]
    [point] = table["points"]
    assert (point["params"], point["on_frontier"]) == ({}, True)
    assert_allclose(point["score"], Ridge(7.0).fit(X[:60], y[:60]).score(X[60:], y[60:]))
    assert_allclose(point["instability"], 2 * np.var(refits, axis=0, ddof=1).mean())
    assert_allclose(dst.open_predictions(tmp_path)["bootstrap"].sel(candidate=0), refits)


def test_the_table_answers_to_stable_carts_keys(regression):
    grid = {"max_depth": [1, 2, 30]}
    table = dst.stability_frontier(
        DecisionTreeRegressor(), grid, *regression, n_bootstrap=6, random_state=0
    )
    assert (table["n_fits"], table["task"], table["score_name"]) == (3 * 7, "continuous", "r2")
    assert [point["params"]["max_depth"] for point in table["points"]] == [1, 2, 30]
    best_first = table[table["on_frontier"]].sort_values("score", ascending=False)
    assert [point["score"] for point in table["frontier"]] == best_first["score"].tolist()
    assert pickle.loads(pickle.dumps(table))["n_fits"] == 21
    for other, key in (table, "fits"), (table.head(1), "n_fits"):
        with pytest.raises(KeyError):
            other[key]


def test_joined_tables_keep_the_name_of_their_metric(regression):
    options = {"n_bootstrap": 3, "random_state": 0, "instability_metric": "mape"}
    grids = {"alpha": [1, 9]}, {}
    joined = pd.concat(dst.stability_frontier(Ridge(), g, *regression, **options) for g in grids)
    assert joined.attrs["instability_metric"] == "mape"


def test_missing_and_doubled_arguments_are_named(regression):
    with pytest.raises(dst.InputError, match="X and y are required"):
        dst.stability_frontier(Ridge(), *regression)
    with pytest.raises(dst.InputError, match="Pass one"):
        dst.stability_frontier(Ridge(), {}, *regression, estimator_factory=Ridge)
