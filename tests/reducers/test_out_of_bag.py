"""Figures from the refits that count at each row: out-of-bag ones, and any that a user masks."""

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import dask_stability as dst
from tests.helpers import audit, patients, per_task, risk_audit

X, Y = patients(0)
TREE = DecisionTreeClassifier()


@pytest.mark.parametrize(
    "model", [TREE, pytest.param(RandomForestClassifier(100), marks=pytest.mark.slow)]
)
def test_instability_is_that_of_fresh_samples(model):
    points = patients(99)[0]
    fresh = np.array(
        [clone(model).fit(*patients(s)).predict_proba(points)[:, 1] for s in range(20)]
    )
    summary = dst.summarize(risk_audit(model, X, Y)).compute()
    assert summary["out_of_bag"]
    assert summary["mape"] == pytest.approx(np.abs(fresh - fresh.mean(axis=0)).mean(), rel=0.3)
    variance = 2 * fresh.var(axis=0, ddof=1).mean()
    assert summary["instability_mean"] == pytest.approx(variance, rel=0.45)


def test_who_gets_out_of_bag_figures(tmp_path):
    for expected, model, y, options in [
        (False, LogisticRegression(), Y, {}),
        (False, DummyRegressor(strategy="constant", constant=0.1), X[:, 0], {}),
        (True, LogisticRegression(), Y, {"out_of_bag": True}),
        (True, TREE, np.where(Y, "a", "b"), {}),
        (False, TREE, Y, {"out_of_bag": False}),
        (False, TREE, Y, {"n_bootstrap": 5}),
        (False, TREE, Y, {"X_eval": X[:50]}),
        (True, TREE, Y, {"param_grid": {"max_depth": [1, None]}}),
        (True, DecisionTreeRegressor(), np.c_[np.zeros(300), Y], {}),
    ]:
        assert audit(model, X, y, 30, **options)["out_of_bag"] == expected, (model, options)
    named = audit(TREE, X, Y, 30, X_eval=X.copy(), store=tmp_path)
    assert not named["out_of_bag"] and not dst.open_predictions(tmp_path)["out_of_bag"]
    assert audit(TREE, X, Y, 30, store=tmp_path)["out_of_bag"]
    assert dst.open_predictions(tmp_path)["out_of_bag"]
    xr.testing.assert_equal(dst.open_predictions(tmp_path, out_of_bag=False), named)
    for options in {"out_of_bag": "yes"}, {"out_of_bag": True, "X_eval": X[:5]}:
        with pytest.raises(dst.InputError, match="out_of_bag"):
            audit(TREE, X, Y, **options)


def test_the_check_sees_the_whole_of_a_sorted_table_in_any_chunks(tmp_path):
    x = np.arange(9000.0)[:, None]
    y = np.where(x[:, 0] < 5000, 0, np.random.default_rng(0).normal(size=9000))
    with per_task(7):
        assert audit(DecisionTreeRegressor(), x, y, 20, store=tmp_path)["out_of_bag"]


def at_one_point(values, reference):
    """Instability, pairwise instability and MAPE; with no reference, about the refits' centre."""
    k = len(values)
    stretch = np.sqrt(k / (k - 1)) if reference is None else 1
    if values.dtype.kind != "f":
        same = values[:, None] == values
        centre = values[same.sum(axis=0).argmax()] if reference is None else reference
        pairwise = (~same).sum() / (k * (k - 1))
        return 1 - same.mean(axis=0).max(), pairwise, stretch * np.mean(values != centre)
    centre = values.mean(axis=0) if reference is None else reference
    variance = values.var(axis=0, ddof=1).sum()
    return variance, 2 * variance, stretch * np.abs(values - centre).mean()


@given(
    st.sampled_from(["numbers", "classes", "text", "integers"]),
    st.booleans(),
    st.integers(1, 12),
    st.integers(0, 99),
)
def test_figures_match_brute_force(kind, out_of_bag, chunk, seed):
    random = np.random.default_rng(seed)
    shape = (9, 20, 3)[: 3 if kind == "classes" else 2]
    choices = {"text": np.array(["a", "b", "c"], object), "integers": [3, 5, 7]}.get(kind)
    values = random.random(shape) if choices is None else random.choice(choices, shape)
    dims, counts = ("refit", "point", "classes")[: len(shape)], random.poisson(1, (8, 20))
    attrs = {"metric": "numeric_prediction" if choices is None else "class_label"}
    variables = {"bootstrap": (dims, values[1:], attrs), "original": (dims[1:], values[0])}
    dataset = xr.Dataset(variables | {"counts": (dims[:2], counts)}, {"out_of_bag": out_of_bag})
    if not out_of_bag:
        dataset = dataset.where(dataset["counts"] == 0)
    expected = [
        at_one_point(values[1:, i][counts[:, i] == 0], None if out_of_bag else values[0, i])
        for i in range(20)
        if np.sum(counts[:, i] == 0) >= 2
    ]
    found = dst.summarize(dataset.chunk(chunk)).compute()
    names = "instability_mean", "pairwise_mean", "mape"
    assert_allclose([found[name] for name in names], np.mean(expected, axis=0), atol=1e-12)
    assert found["n_points_left_out"] == 20 - len(expected)


@pytest.mark.parametrize(
    "method", [pytest.param("predict", marks=pytest.mark.slow), "predict_proba"]
)
def test_standard_errors_match_repetition(method):
    runs = [
        dst.bootstrap_instability(
            TREE, X[:100], Y[:100], None, None, 60, seed, method, out_of_bag=True
        )
        for seed in range(50)
    ]
    for value, error in (
        ("mape", "mape_standard_error"),
        ("pairwise_mean", "pairwise_standard_error"),
    ):
        seen = np.std([run[value] for run in runs], ddof=1)
        assert np.mean([run[error] for run in runs]) == pytest.approx(seen, rel=0.3)


@pytest.mark.parametrize("how", ["out of bag", "masked array", "masked dataset"])
def test_every_reducer_takes_the_refits_that_count(how):
    whole = risk_audit(RandomForestClassifier(9), X, Y, 30, out_of_bag=how == "out of bag")
    whole = result = whole.chunk(refit=7, point=110)
    is_unseen = whole["counts"] == 0
    if how == "masked array":
        result = whole.assign(bootstrap=whole["bootstrap"].where(is_unseen))
    elif how == "masked dataset":
        result = whole.where(is_unseen)
    risks, unseen = whole["bootstrap"].where(is_unseen).values[..., 1], is_unseen.values
    centre = np.nanmean(risks, axis=0) if how == "out of bag" else whole["original"].values[:, 1]

    interval = dst.instability_interval(result, 0.5).sel(classes=1)
    assert_allclose(interval["lower"], np.nanquantile(risks, 0.25, axis=0))
    assert_allclose(interval["original"], centre)
    crossed = np.where(unseen, (risks > 0.3) != (centre > 0.3), np.nan)
    found = dst.classification_instability(result, 0.3)
    assert_allclose(found["classification_instability"], np.nanmean(crossed, axis=0))
    benefit = np.nanmean(np.where(unseen, (risks > 0.2) * np.where(Y, 1, -0.25), np.nan), axis=1)
    assert_allclose(dst.decision_curve_stability(result, [0.5, 0.2])["bootstrap"][:, 1], benefit)
    scores = dst.corrected_performance(result, "oob", scores="auc").compute()
    aucs = [roc_auc_score(Y[rows], p[rows]) for p, rows in zip(risks, unseen, strict=True)]
    assert_allclose(scores["corrected"], np.mean(aucs))
    curves = dst.calibration_stability(result).compute()
    first = whole.isel(point=unseen[0]).assign_coords(out_of_bag=False)
    first["original"] = first["bootstrap"].isel(refit=0, drop=True)
    alone = dst.calibration_stability(first, n_steps=2000).compute()
    expected = np.interp(curves["predicted"], alone["predicted"], alone["original"])
    assert_allclose(curves["bootstrap"][0, 1:30], expected[1:30], atol=1e-3)
    assert curves["out_of_bag"] == found["out_of_bag"] == (how == "out of bag")


def test_a_trees_decision_curve_is_not_that_of_a_forest():
    points, outcomes = patients(99, 20_000)
    gain = np.where(outcomes, 1, -0.25)
    truth = np.mean([clone(TREE).fit(*patients(s)).predict(points) @ gain for s in range(8)])
    curves = [dst.decision_curve_stability(risk_audit(TREE, *patients(s)), 0.2) for s in range(8)]
    found = np.mean([curve["original"].values for curve in curves])
    assert found == pytest.approx(truth / len(points), abs=0.02)


def test_refits_masked_whole_are_as_if_dropped(regression):
    result = audit(Ridge(), *regression)
    masked, dropped = result.where(result["refit"] < 8), result.isel(refit=slice(8))
    names = ["mape", "mape_standard_error", "pairwise_standard_error"]
    for reducer in (
        lambda a: dst.summarize(a)[names],
        lambda a: dst.classification_instability(a, 0),
        lambda a: dst.corrected_performance(a, "optimism"),
    ):
        xr.testing.assert_allclose(reducer(masked), reducer(dropped))


@pytest.mark.parametrize("method", ["predict", "predict_proba"])
def test_plots_and_the_report_say_so(method, tmp_path):
    result = audit(TREE, X, Y, 12, prediction_method=method)
    for plot in dst.plot_prediction_instability, dst.plot_mape_by_prediction, dst.plot_convergence:
        ax = plot(result, Figure().add_subplot())
        assert "out-of-bag" in (ax.get_xlabel() + ax.get_ylabel()).lower()
    assert ax.lines[0].get_ydata()[-1] == pytest.approx(float(dst.summarize(result)["mape"]))
    page = dst.write_report(result, tmp_path / "report.html").read_text("utf-8")
    assert "out-of-bag MAPE" in page and "Rows left out" in page


def test_out_of_bag_figures_need_the_counts():
    with pytest.raises(dst.InputError, match="counts"):
        dst.summarize(audit(TREE, X, Y, 20)[["bootstrap", "original"]])


@pytest.mark.parametrize("seed", range(8))
def test_a_tree_memorises_even_if_a_few_huge_outcomes_hold_most_of_the_variance(seed):
    random = np.random.default_rng(seed)
    X = random.normal(size=(300, 5))
    y = np.exp(X[:, 0] + 1.5 * random.normal(size=300))
    assert audit(DecisionTreeRegressor(), X, y, n_bootstrap=50)["out_of_bag"]


@pytest.mark.parametrize("model", [LinearRegression(), Ridge(0.1)])
def test_the_only_row_of_a_category_does_not_make_a_regression_memorise(model):
    random = np.random.default_rng(0)
    X = np.column_stack([random.normal(size=200), np.arange(200) == 7])
    y = X[:, 0] + random.normal(size=200)
    y[7] = X[7, 0] + 3
    result = audit(make_pipeline(StandardScaler(), model), X, y, 50)
    assert not result["out_of_bag"] and result["mape_per_point"].values.argmax() == 7
    assert audit(model, np.column_stack([X[:, 0], np.eye(200)]), y, 50)["out_of_bag"]
