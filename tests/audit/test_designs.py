"""Strata, models by name, and models made of two functions."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor

import dask_stability as dst
from tests.helpers import audit, patients, risk_audit


def test_strata_keep_their_sizes_and_give_the_stratified_variance():
    random = np.random.default_rng(0)
    centre = random.permutation(np.repeat(["north", "south", "west"], [20, 30, 50]))
    y = random.normal(size=100) + 10 * (centre == "west")
    result = audit(DummyRegressor(), y[:, None], y, 600, strata=centre)
    sizes = pd.DataFrame(result["counts"].values.T).groupby(centre).sum()
    assert (sizes.T == [20, 30, 50]).all(axis=None)
    within = pd.Series(y).groupby(centre).transform("mean")
    assert float(result["per_point"][0]) == pytest.approx(
        np.mean((y - within) ** 2) / 100, rel=0.15
    )
    assert result.attrs["resampling"] == "rows in strata"


def test_groups_are_drawn_whole_within_strata_of_several_columns(tmp_path):
    X, y = patients(0, 240)
    groups = np.arange(240) // 3
    strata = pd.DataFrame({"arm": groups % 2, "site": np.where(groups < 30, "a", "b")})
    counts = audit(Ridge(), X, y, groups=groups, strata=strata, store=tmp_path)["counts"].values
    assert (np.ptp(counts.reshape(12, 80, 3), axis=2) == 0).all() and counts.max() > 1
    totals = pd.DataFrame(counts.T).groupby([strata["arm"], strata["site"]]).sum()
    assert (totals.T == [45, 75, 45, 75]).all(axis=None)
    with pytest.raises(dst.StoreMismatchError, match="strata"):
        audit(Ridge(), X, y, groups=groups, store=tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strata": np.arange(80) // 2}, "for matched sets, pass them as groups"),
        ({"strata": np.arange(80) % 2, "groups": np.arange(80) // 2}, "rows in two strata"),
        ({"strata": [None] + ["a"] * 79}, "strata has 1 missing"),
        ({"strata": np.arange(80) % 2, "resamples": [[0, 1], [1, 2]]}, "drawn already"),
    ],
)
def test_strata_that_would_mislead_are_refused(regression, options, message):
    with pytest.raises(dst.InputError, match=message):
        audit(Ridge(), *regression, **options)


def test_named_models_share_resamples_and_a_store_takes_more(regression, tmp_path):
    models = {
        "ridge": Ridge(),
        "<b>tree": lambda: DecisionTreeRegressor(max_depth=2),
        "1": Ridge(50),
    }
    audit({"1": models["1"], "ridge": Ridge()}, *regression, store=tmp_path)
    together = audit(models, *regression, store=tmp_path)
    assert together["candidate"].values.tolist() == list(models)
    for name, model in models.items():
        for result in together, dst.open_predictions(tmp_path):
            assert_array_equal(
                result["bootstrap"].sel(candidate=name), audit(model, *regression)["bootstrap"]
            )
    with pytest.raises(dst.StoreMismatchError, match="estimator for ridge"):
        audit({"ridge": Ridge(2)}, *regression, store=tmp_path)
    table = dst.stability_frontier(models, None, *regression, n_bootstrap=5)
    assert table["family"].to_dict() == {
        "ridge": "Ridge",
        "<b>tree": "DecisionTreeRegressor",
        "1": "Ridge",
    }


@pytest.mark.parametrize(
    ("models", "grid"), [({}, None), ({1: Ridge()}, None), ({"a": Ridge()}, {"alpha": [1]})]
)
def test_badly_named_models_are_refused(regression, models, grid):
    with pytest.raises(dst.InputError, match="name"):
        audit(models, *regression, param_grid=grid)


def newton(X, y, sample_weight=1.0):
    X, coef = np.c_[np.ones(len(X)), X], np.zeros(X.shape[1] + 1)
    for _ in range(12):
        risk = expit(X @ coef)
        curvature = (X.T * sample_weight * risk * (1 - risk)) @ X
        coef += np.linalg.solve(curvature, X.T @ (sample_weight * (y - risk)))
    return coef


def risk(coef, X):
    return expit(coef[0] + X @ coef[1:])


@pytest.mark.parametrize("weights", [None, 1 + np.arange(300) % 3])
def test_a_functions_risks_are_scored_as_a_classifiers_are(weights):
    X, y = patients(0)
    unpenalised = LogisticRegression(solver="newton-cholesky", tol=1e-12)
    unpenalised.set_params(**{"alpha": 0} if "alpha" in unpenalised.get_params() else {"C": np.inf})
    own = make_pipeline(StandardScaler(), dst.FunctionModel(newton, risk, predicts="risk"))
    results = (
        audit(own, X, y, 20, sample_weight=weights),
        risk_audit(unpenalised, X, y, 20, sample_weight=weights),
    )
    ours, theirs = (dst.corrected_performance(result)["corrected"] for result in results)
    assert "auc" in ours["score"]
    assert_allclose(ours, theirs, atol=1e-6)


def test_a_function_says_whose_risk_it_gives():
    X, y = patients(0)
    labels = np.where(y, "dead", "well")
    model = dst.FunctionModel(lambda X, y: newton(X, y == "dead"), risk, predicts="risk")
    with pytest.raises(dst.InputError, match="Pass event= to FunctionModel"):
        audit(model, X, labels)
    result = audit(model.set_params(event="dead"), X, labels)
    assert_allclose(result["original"].sel(classes="dead"), risk(newton(X, y), X))


@pytest.mark.parametrize("labels", [np.array([1, 0]), np.array(["alive", "dead"])])
def test_a_functions_event_is_the_audits(labels):
    X, y = patients(0)
    event = labels[1].item()
    model = dst.FunctionModel(lambda X, y: newton(X, y == event), risk, predicts="risk")
    with pytest.raises(dst.InputError, match="Pass event= to FunctionModel"):
        audit(model, X, labels[y], event=event)
    result = audit(model.set_params(event=event), X, labels[y])
    assert dst.corrected_performance(result)["classes"] == event


def test_risks_are_never_taken_for_numbers_unasked():
    model = dst.FunctionModel(newton, risk)
    with pytest.raises(dst.InputError, match="predicts='risk'"):
        audit(model, *patients(0))
    assert audit(model, *patients(0), task="continuous")["task"] == "continuous"


@pytest.mark.parametrize("index", [np.arange(80)[::-1].copy(), [f"id{i}" for i in range(80)]])
@pytest.mark.parametrize(
    "form",
    [pd.Series.sort_values, lambda s: s.sort_values().to_frame().T, lambda s: pd.Series(s.values)],
)
def test_labelled_predictions_are_matched_to_their_rows(regression, index, form):
    X, y = pd.DataFrame(regression[0], index), regression[1]
    own = audit(dst.FunctionModel(lambda X, y: None, lambda _, X: form(X[0])), X, y, 2)
    called = audit(DummyRegressor(), X, y, 2, prediction_method=lambda _, X: form(X[0]))
    for result in own, called:
        assert_array_equal(result["bootstrap"][1], X[0])


@pytest.mark.parametrize("groups", [None, np.arange(80) // 4])
def test_a_function_is_told_which_rows_are_copies(groups):
    source = np.arange(80.0) if groups is None else groups * 1.0
    model = dst.FunctionModel(lambda X, y, groups: (groups == y).all(), lambda ok, X: X[:, 0] + ok)
    assert (audit(model, np.zeros((80, 1)), source, groups=groups)["bootstrap"] == 1).all()


def test_a_changed_function_does_not_resume(regression, tmp_path):
    def model(shrinkage):
        return dst.FunctionModel(lambda X, y: shrinkage * y.mean(), lambda m, X: np.full(len(X), m))

    first = audit(model(1.0), *regression, 4, store=tmp_path)
    assert_allclose(first["original"], regression[1].mean())
    assert audit(model(1.0), *regression, 6, store=tmp_path).sizes["refit"] == 6
    with pytest.raises(dst.StoreMismatchError):
        audit(model(0.5), *regression, 8, store=tmp_path)
