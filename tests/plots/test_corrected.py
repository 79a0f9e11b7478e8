"""The plots of corrected curves show the reducers' numbers, for subgroups and named models too."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.naive_bayes import GaussianNB

import dask_stability as dst
from tests.helpers import audit, patients, risk_audit
from tests.plots.test_pictures import HOSTILE, drawn

X, Y = patients(0)
PLOTS = dst.plot_corrected_calibration, dst.plot_corrected_decision_curve


@pytest.fixture(scope="module")
def named():
    models = {HOSTILE: LogisticRegression(), "_bayes": GaussianNB()}
    return risk_audit(models, X, Y, 6, sample_weight=1 + np.arange(300) % 3)


def legend(ax):
    return [text.get_text().strip() for text in ax.get_legend().get_texts()]


def test_calibration_is_drawn_with_its_band_over_a_weighted_histogram(named):
    one, options = named.isel(candidate=0), {"method": "oob", "level": 0.8}
    ax, lines = drawn(dst.plot_corrected_calibration, one, **options)
    curve = dst.corrected_calibration(one, n_steps=100, **options).compute()
    assert_allclose(
        [lines["Corrected"], lines["Apparent"]], [curve["corrected"], curve["apparent"]]
    )
    band = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert_allclose([band.min(), band.max()], [curve["lower"].min(), curve["upper"].max()])
    assert "80% confidence interval" in legend(ax) and ax.get_yticks().min() >= 0
    heights, edges, _ = ax.patches[0].get_data()
    counts = np.histogram(one["original"].values[:, 1], edges, weights=one["sample_weight"].values)
    assert_allclose(heights / heights.sum(), counts[0] / counts[0].sum())


def test_named_models_share_the_axes(named):
    ax, lines = drawn(dst.plot_corrected_decision_curve, named, thresholds=[0.4, 0.1])
    curves = dst.corrected_decision_curve(named, [0.1, 0.4]).compute()
    assert_allclose(lines[HOSTILE], curves["corrected"].sel(candidate=HOSTILE))
    assert_allclose(lines["Treat all"], curves["treat_all"].isel(candidate=0))
    assert legend(ax)[:2] == [HOSTILE, "_bayes"]
    assert legend(drawn(dst.plot_corrected_calibration, named)[0])[:2] == [HOSTILE, "_bayes"]


def test_subgroups_share_the_axes(named):
    one, by = named.isel(candidate=0), pd.Series(X[:, 1] > 0, name=HOSTILE)
    expected = (
        dst.corrected_calibration(one, by=by, n_steps=100),
        dst.corrected_decision_curve(one, [0.1, 0.4], by=by),
    )
    for plot, curves, options in zip(
        PLOTS, expected, ({}, {"thresholds": [0.1, 0.4]}), strict=True
    ):
        lines = drawn(plot, one, by=by, **options)[1]
        assert_allclose(lines[f"{HOSTILE}=True"], curves["corrected"].sel(group=True))


@pytest.mark.parametrize("plot", PLOTS)
def test_more_curves_than_can_be_told_apart_are_refused(named, plot):
    with pytest.raises(dst.InputError, match=r"audit.sel\(candidate="):
        plot(named, by=X[:, 1] > 0)
    with pytest.raises(dst.InputError, match="7 subgroups"):
        plot(named.isel(candidate=0), by=np.arange(300) % 7)


def test_a_regression_has_calibration_but_no_net_benefit(regression):
    result = audit(Ridge(), *regression, 4)
    assert drawn(dst.plot_corrected_calibration, result)[0].get_ylabel() == "Mean observed outcome"
    with pytest.raises(dst.InputError, match="needs risks"):
        dst.plot_corrected_decision_curve(result)


def test_a_model_that_gives_everyone_one_risk_can_be_drawn():
    flat = dst.FunctionModel(
        lambda X, y: y.mean(), lambda p, X: np.full(len(X), p), predicts="risk"
    )
    result = audit(flat, X, Y, 4)
    for plot in PLOTS:
        assert np.nanmax(drawn(plot, result)[1]["Apparent"]) == pytest.approx(Y.mean())
