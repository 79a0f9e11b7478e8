"""What an audit accepts, and that each refit is the user's model on the documented resample."""

import itertools
import json

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import config_context
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.svm import SVR
from sklearn.tree import DecisionTreeClassifier, ExtraTreeRegressor

import dask_stability as dst
from tests.data import peer_cases
from tests.helpers import Probe, audit, fits, resample

PEER = json.loads(peer_cases.FIGURES.read_text())


@pytest.mark.parametrize("name", peer_cases.CASES)
def test_figures_equal_stable_carts(name):
    case = peer_cases.CASES[name]
    assert dst.bootstrap_instability(*case, engine="sklearn") == pytest.approx(
        PEER[name]["summary"], abs=1e-9
    )
    result = dst.bootstrap_predictions(*case, engine="sklearn")
    for variable, expected in PEER[name]["arrays"].items():
        assert_allclose(result[variable], expected, atol=1e-9)


def test_frontier_equals_stable_carts():
    table = dst.stability_frontier(*peer_cases.FRONTIER, engine="sklearn")
    for column in ("score", "instability", "instability_standard_error", "mape"):
        assert_allclose(table[column], [point[column] for point in PEER["frontier"]], atol=1e-9)


@pytest.mark.parametrize("engine", ["auto", "sklearn"])
def test_weights_travel_with_their_rows(regression, engine):
    X, y = regression
    weights, rows = np.arange(80) % 4, resample(5, 80)
    result = audit(make_pipeline(Ridge()), X, y, sample_weight=weights, engine=engine)
    assert_allclose(result["bootstrap"][5], Ridge().fit(X[rows], y[rows], weights[rows]).predict(X))
    assert_array_equal(result["counts"][5], np.bincount(rows, minlength=80))


@pytest.mark.parametrize(
    "form",
    [np.ndarray.tolist, np.asfortranarray, pd.DataFrame, sparse.coo_array, sparse.lil_matrix],
)
def test_the_form_of_a_table_does_not_matter(regression, form):
    X, y = regression
    model = KNeighborsRegressor(algorithm="brute")
    assert_allclose(audit(model, form(X), y.tolist())["bootstrap"], audit(model, X, y)["bootstrap"])


@pytest.mark.parametrize(
    "index",
    [
        pd.Index([f"é{i % 70}" for i in range(80)]),
        pd.date_range("2020", periods=80, tz="Europe/Oslo"),
        pd.MultiIndex.from_product([["a", "b"], range(40)], names=["classes", "visit"]),
    ],
)
def test_frames_keep_names_types_and_index(regression, index, tmp_path):
    X, y = regression
    frame = pd.DataFrame({"x": X[:, 0], "site": pd.Categorical(X[:, 1] > 0)}, index)
    model = make_pipeline(
        make_column_transformer((OneHotEncoder(), ["site"]), remainder="passthrough"), Ridge()
    )
    for result in audit(model, frame, y, store=tmp_path), dst.open_predictions(tmp_path):
        assert result["mape_per_point"].to_series().index.tolist() == index.tolist()
        assert_allclose(result["original"], model.fit(frame, y).predict(frame))


@pytest.mark.parametrize(
    "form",
    [lambda y: y, lambda y: y == "yes", pd.Categorical, lambda y: pd.Series(y, dtype="string")],
)
def test_labels_come_back_as_given(binary, form, tmp_path):
    X, y = binary[0], form(binary[1])
    rows = resample(0, 80)
    expected = KNeighborsClassifier().fit(X[rows], np.asarray(y)[rows]).predict(X)
    audit(KNeighborsClassifier(), X, y, store=tmp_path)
    assert dst.open_predictions(tmp_path)["bootstrap"][0].values.tolist() == expected.tolist()


@pytest.mark.parametrize("engine", ["auto", "sklearn"])
def test_a_class_that_a_refit_lacks_gets_zero_and_is_counted(regression, engine):
    y = np.array(["a"] + ["b", "c"] * 39 + ["b"])
    result = audit(
        DecisionTreeClassifier(),
        regression[0],
        y,
        30,
        prediction_method="predict_proba",
        engine=engine,
    )
    lacked = result["counts"][:, 0].values == 0
    assert_array_equal(result["bootstrap"].sel(classes="a", point=0), ~lacked)
    assert result["n_refits_lacking_class"] == lacked.sum() > 0


def test_outputs_are_audited_separately(regression):
    X, y = regression
    both = audit(Ridge(), X, pd.DataFrame({"a": y, "b": 1000 * y**2}))
    xr.testing.assert_allclose(
        dst.summarize(both).sel(output="a", drop=True), dst.summarize(audit(Ridge(), X, y))
    )


def test_given_resamples_set_the_refits(regression):
    X, y = regression
    result = dst.bootstrap_predictions(Ridge(), X, y, resamples=[range(40), [3] * 300 + [4, 5]])
    assert_allclose(result["bootstrap"][0], Ridge().fit(X[:40], y[:40]).predict(X))
    assert result["counts"][1, 3] == 300


def test_a_precomputed_kernel_is_resampled_on_both_axes(regression):
    X, y = regression
    expected = audit(SVR(kernel="linear"), X, y)["bootstrap"]
    assert_allclose(audit(SVR(kernel="precomputed"), X @ X.T, y)["bootstrap"], expected, atol=0.02)


def test_steps_that_work_in_place_spoil_nothing(regression):
    X, y = regression
    before, rows = X.copy(), resample(11, 80)
    result = audit(make_pipeline(StandardScaler(copy=False), SVR()), X, y)
    assert_array_equal(X, before)
    own = make_pipeline(StandardScaler(), SVR()).fit(X[rows], y[rows])
    assert_allclose(result["bootstrap"][11], own.predict(X), atol=1e-9)


def test_open_seeds_differ_between_refits_and_set_ones_do_not(regression):
    def distinct(model):
        same_rows = [np.arange(40)] * 4
        first, second = (audit(model, *regression, resamples=same_rows)["bootstrap"] for _ in "ab")
        assert_array_equal(first, second)
        return len(np.unique(first, axis=0))

    counter = itertools.count()
    assert distinct(make_pipeline(ExtraTreeRegressor())) == 4
    assert distinct(lambda: ExtraTreeRegressor(random_state=next(counter))) == 4
    assert distinct(ExtraTreeRegressor(random_state=3)) == 1


def test_a_plain_object_with_a_callable_sees_y_as_given(regression):
    class Survival:
        def fit(self, X, y):
            self.rate = y["event"].sum() / y["time"].sum()

    y = np.array([(i % 3 > 0, i + 1.0) for i in range(80)], [("event", bool), ("time", float)])
    result = audit(
        Survival, regression[0], y, prediction_method=lambda m, X: np.full((len(X), 2), [m.rate, 1])
    )
    drawn = y[resample(2, 80)]
    assert result["bootstrap"][2, 0, 0] == drawn["event"].sum() / drawn["time"].sum()


def test_scikit_learns_config_reaches_the_workers(regression, client):
    model = make_pipeline(StandardScaler(), FunctionTransformer(lambda X: X[["x0"]]), Ridge())
    with config_context(transform_output="pandas"):
        found = audit(model, *regression)["bootstrap"][11]
    (X, y), rows = regression, resample(11, 80)
    own = make_pipeline(StandardScaler(), Ridge()).fit(X[rows, :1], y[rows])
    assert_allclose(found, own.predict(X[:, :1]))


COUNTER = itertools.count()
X, Y = np.arange(20.0).reshape(10, 2), np.arange(10.0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X_train": X[:0], "y_train": Y[:0]}, "X_train is empty"),
        ({"y_train": Y[:9]}, "y_train has 9 rows but X_train has 10"),
        ({"y_train": [*Y[:9], np.nan]}, "y_train has 1 missing"),
        ({"X_eval": X[:, :1]}, "X_eval has shape"),
        ({"X_train": pd.DataFrame(X), "X_eval": pd.DataFrame(X)[[1, 0]]}, "another order"),
        (
            {"y_train": pd.DataFrame(X), "X_eval": X, "y_eval": pd.DataFrame(X)[[1, 0]]},
            "another order",
        ),
        ({"y_eval": Y}, "y_eval was given without X_eval"),
        ({"X_train": pd.DataFrame(X), "y_train": pd.Series(Y)[::-1]}, "another order"),
        ({"groups": [1] * 10}, "single group"),
        ({"groups": ["a", "b"] * 4 + ["a", np.nan]}, "groups has 1 missing"),
        ({"n_bootstrap": 1}, "n_bootstrap must be a whole number of at least 2; got 1"),
        ({"n_bootstrap": 10**12}, "n_bootstrap may be at most"),
        ({"n_bootstrap": 10**7, "X_eval": np.zeros((10**5, 2))}, "TiB.*Pass store="),
        ({"prediction_method": "predict_proba"}, "needs a classifier"),
        ({"task": "categorical"}, "is a regressor"),
        ({"task": "regression"}, "task must be one of"),
        ({"engine": "fast"}, "engine must be one of"),
        ({"on_error": "ignore"}, "on_error must be one of"),
        ({"inner_cv": True}, "inner_cv must be one of"),
        ({"precision": 2}, "precision must lie"),
        ({"random_state": -1}, "random_state must be"),
        ({"resamples": [[0, 1], [1, 10]]}, r"resamples\[1\] runs from 1 to 10"),
        ({"sample_weight": Y}, "takes none"),
        ({"sample_weight": -Y}, "non-negative"),
        ({"param_grid": {}}, "param_grid is empty"),
        ({"param_grid": {"depth": [1]}}, "does not suit Probe"),
        ({"model_factory": "ridge"}, "must be an estimator"),
        (
            {"model_factory": lambda: Ridge(next(COUNTER))},
            "another model at each call",
        ),
        ({"model_factory": LogisticRegression(), "y_train": [1] * 10}, "only the class 1"),
        ({"store": 3}, "store must be"),
    ],
)
def test_bad_input_is_refused_before_any_fit(change, message, tmp_path):
    log = tmp_path / "log"
    with pytest.raises(dst.InputError, match=message):
        dst.bootstrap_predictions(
            **{"model_factory": Probe(log), "X_train": X, "y_train": Y} | change
        )
    assert fits(log) == []
