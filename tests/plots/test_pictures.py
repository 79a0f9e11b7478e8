"""Plots and reports show the computed numbers, and keep users' words as text."""

import re

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import Ridge
from sklearn.naive_bayes import GaussianNB

import dask_stability as dst
from dask_stability.report.wording import with_error
from tests.helpers import audit, risk_audit

pytestmark = pytest.mark.thorough

HOSTILE = "<b>$\\oops{$"  # markup to HTML, and a syntax error to Matplotlib


def drawn(plot, result, **options):
    figure = Figure()
    ax = plot(result, figure.add_subplot(), **options)
    figure.draw_without_rendering()
    assert ax.get_xlabel() and ax.get_ylabel()
    return ax, {line.get_label(): line.get_ydata() for line in ax.lines}


def test_audit_plots_draw_the_reducers_numbers(binary):
    X, y = binary
    result = audit(
        GaussianNB(), X, np.where(y == "yes", HOSTILE, "0"), prediction_method="predict_proba"
    )
    mape = float(dst.summarize(result)["mape"])
    ax, lines = drawn(dst.plot_mape_by_prediction, result)
    assert HOSTILE in ax.get_xlabel() and np.mean(lines["Mean"]) == pytest.approx(mape)
    assert drawn(dst.plot_convergence, result)[1]["MAPE so far"][-1] == pytest.approx(mape)
    options = {"thresholds": [0.2, 0.4], "class_label": HOSTILE}
    benefit = drawn(dst.plot_decision_curve_stability, result, **options)[1]["Original model"]
    assert_allclose(benefit, dst.decision_curve_stability(result, **options)["original"])
    dots = drawn(dst.plot_classification_instability, result)[0].collections[0].get_offsets()
    assert dots[:, 1].mean() == pytest.approx(float(dst.classification_instability(result)["mean"]))
    curve = drawn(dst.plot_calibration_stability, result)[1]["Original model"]
    assert_allclose(curve, dst.calibration_stability(result, n_steps=100)["original"])


def test_the_band_is_each_points_own_interval_over_the_whole_range():
    original = np.random.default_rng(0).lognormal(size=2000)
    refits = original * np.linspace(0.8, 1.2, 201)[:, None]
    result = xr.Dataset(
        {"bootstrap": (("refit", "point"), refits), "original": ("point", original)}
    )
    low, high = drawn(dst.plot_prediction_instability, result)[0].lines[:2]
    x = low.get_xdata()
    assert (x[0], x[-1]) == (original.min(), original.max())
    assert_allclose([low.get_ydata(), high.get_ydata()], [0.81 * x, 1.19 * x])


def test_identical_refits_have_no_band(binary):
    result = risk_audit(GaussianNB(), *binary, resamples=[np.arange(80)] * 5)
    lower, upper, *_ = drawn(dst.plot_prediction_instability, result)[0].lines
    for line in lower, upper:
        assert np.ptp(line.get_xdata()) > 0.5
        assert_allclose(*line.get_data())


def test_the_report_says_what_was_measured(binary, tmp_path):
    draws = np.random.default_rng(0).integers(80, size=(5, 40))
    result = risk_audit(GaussianNB(), *binary, resamples=draws)
    page = dst.write_report(result, tmp_path / "report.html").read_text("utf-8")
    assert "resamples of them that the analyst supplied" in page
    [shown] = re.findall(r"Variance in the risk at a point: mean</td><td>([\d.]+)", page)
    variance = result["bootstrap"].values[..., 1].var(axis=0, ddof=1).mean()
    assert float(shown) == pytest.approx(variance, rel=0.005)


@pytest.mark.parametrize(
    ("value", "error", "expected"),
    [
        (0.81432, 0.00339, ("0.8143", "0.0034")),
        (12345.6, 234.5, ("12,350", "230")),
        (-0.0001, 0.0996, ("0.00", "0.10")),
        (0.5, 0.0, ("0.500", "0")),
        (1.0, 1e-17, ("1.000000", "0.000000")),
        (3.21e-12, 1.2e-13, ("3.21e-12", "1.2e-13")),
        (1.3e-15, 2e-17, ("1.300e-15", "2.0e-17")),
        (0.0, 2.44e-30, ("0", "2.4e-30")),
    ],
)
def test_a_value_and_its_error_are_rounded_alike(value, error, expected):
    assert with_error(value, error) == expected


def test_plots_for_choosing(regression):
    table = dst.stability_frontier(
        Ridge(), {"alpha": [1, 30, 1000]}, *regression, n_bootstrap=9, random_state=0
    )
    ax, lines = drawn(dst.plot_stability_frontier, {HOSTILE: table})
    assert_allclose(lines["Frontier"], dst.pareto_front(table)["score"])
    assert HOSTILE in [text.get_text() for text in ax.get_legend().get_texts()]
    search = dst.EnsembleSearchCV(RandomForestRegressor(5), {"max_depth": [1, 4]}).fit(*regression)
    assert_allclose(drawn(dst.plot_risk_curve, search)[1]["max_depth=4"], search.risk_[1])


def test_frontiers_in_other_units_do_not_share_an_axis(regression):
    def frontier(**options):
        return dst.stability_frontier(Ridge(), {}, *regression, n_bootstrap=3, **options)

    usual, by_mape = frontier(), frontier(instability_metric="mape")
    with pytest.raises(dst.InputError, match="different scores"):
        dst.plot_stability_frontier({"a": usual, "b": frontier(scoring="neg_max_error")})
    with pytest.raises(dst.InputError, match="metric='mape'"):
        dst.plot_stability_frontier({"a": usual, "b": by_mape})
    ax, _ = drawn(dst.plot_stability_frontier, {"a": usual, "b": by_mape}, metric="mape")
    assert "MAPE" in ax.get_xlabel()


def test_a_plot_says_which_choice_is_missing(regression):
    X, y = regression
    with pytest.raises(dst.InputError, match="candidate=0"):
        dst.plot_convergence(audit(Ridge(), X, y, param_grid={"alpha": [1, 2]}))
    with pytest.raises(dst.InputError, match="class_label"):
        dst.plot_prediction_instability(
            audit(GaussianNB(), X, np.arange(80) % 3, prediction_method="predict_proba")
        )


RESULTS = {
    "probabilities": (
        lambda X, y: audit(
            GaussianNB(), X, np.resize([HOSTILE, "a", "b"], 80), prediction_method="predict_proba"
        ),
        6,
    ),
    "labels": (lambda X, y: audit(GaussianNB(), X, np.resize([HOSTILE, "a"], 80)), 3),
    "outputs": (lambda X, y: audit(Ridge(), X, pd.DataFrame({HOSTILE: y, "b": -y}, X.index)), 10),
    "grid elsewhere": (
        lambda X, y: audit(Ridge(), X, y, X_eval=X[:5], param_grid={"alpha": [1, 2]}),
        3,
    ),
    "search": (lambda X, y: dst.ensemble_predictions(RandomForestRegressor(4), X, y, cv=2), 1),
}


@pytest.mark.parametrize("name", RESULTS)
def test_a_report_is_one_offline_page_with_the_plots_that_apply(regression, name, tmp_path):
    X, y = regression
    make, n_pictures = RESULTS[name]
    result = make(pd.DataFrame(X, [f"{HOSTILE}{i}" for i in range(80)]), y)
    page = dst.write_report(result, tmp_path / "report.html").read_text("utf-8")
    assert re.findall(r'(?:src|href)="(\w+)', page) == ["data"] * n_pictures
    assert "<b>" not in page and "How the run was made" in page
    if name != "search":
        assert "&lt;b&gt;" in page and "not a percentage" in page
