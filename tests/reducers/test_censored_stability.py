"""In a censored audit, stability takes every row, and what needs outcomes takes their weights."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import dask_stability as dst
from tests.audit.test_censored import by_smoking, cohort, kaplan_meier_risk
from tests.helpers import audit
from tests.plots.test_pictures import drawn

X, Y = cohort(200)
TIME, DIED = Y["years"].to_numpy(), Y["died"].to_numpy()
HAPPENED = DIED & (TIME <= 4)
BY_AGE = dst.FunctionModel(
    lambda X, y: (y["died"].mean() - 0.5, X["age"].std()),
    lambda fit, X: expit(fit[0] + fit[1] * X["age"] / 2 + X["smokes"]),
    predicts="risk",
)


def censoring_weight(row):
    """One over the chance of staying uncensored until just before the event or the horizon."""
    if not HAPPENED[row] and TIME[row] < 4:
        return 0
    staying = 1.0
    for at in np.unique(TIME[min(TIME[row], 4) > TIME]):
        censored = np.sum((at == TIME) & ~DIED)
        staying *= 1 - censored / (censored + np.sum(at < TIME))
    return 1 / staying


WEIGHTS = np.array([censoring_weight(row) for row in range(200)])


@pytest.fixture(scope="module")
def named():
    return audit({"smoking": by_smoking(4), "age": BY_AGE}, X, Y, 6, horizon=4)


def risks(named, name):
    one = named.sel(candidate=name, classes=1)
    return one["bootstrap"].values, one["original"].values


@pytest.mark.parametrize("name", ["smoking", "age"])
def test_stability_counts_every_row_alike(named, name):
    refits, original = risks(named, name)
    assert (WEIGHTS == 0).sum() > 20
    summary = dst.summarize(named).sel(candidate=name).compute()
    assert summary["mape"] == pytest.approx(np.abs(refits - original).mean())
    assert summary["instability_mean"] == pytest.approx(2 * refits.var(axis=0, ddof=1).mean())
    cut = np.median(refits)
    found = dst.classification_instability(named, cut)["mean"].sel(candidate=name)
    assert 0 < float(found) == pytest.approx(np.mean((refits > cut) != (original > cut)))
    upper = dst.instability_interval(named)["upper"].sel(candidate=name, classes=1)
    assert_allclose(upper, np.quantile(refits, 0.975, axis=0))


@pytest.mark.parametrize("name", ["smoking", "age"])
def test_net_benefit_takes_the_censoring_weights(named, name):
    refits, original = risks(named, name)
    found = dst.decision_curve_stability(named, [0.6]).sel(candidate=name).squeeze().compute()
    gain = np.where(HAPPENED, 1, -1.5)
    assert_allclose(found["bootstrap"], np.average((refits > 0.6) * gain, 1, WEIGHTS))
    assert_allclose(found["original"], np.average((original > 0.6) * gain, 0, WEIGHTS))
    risk = kaplan_meier_risk(TIME, DIED, 4)
    assert found["treat_all"] == pytest.approx(risk - 1.5 * (1 - risk))


def test_calibration_takes_the_censoring_weights(named):
    """With two distinct risks, the curve ends at the two weighted event rates."""
    curve = dst.calibration_stability(named)["original"].sel(candidate="smoking").values
    rates = [np.average(HAPPENED, weights=WEIGHTS * (X["smokes"] == level)) for level in (0, 1)]
    assert_allclose(curve[[0, -1]], rates, atol=1e-4)


@pytest.mark.parametrize(
    "plot",
    [
        dst.plot_prediction_instability,
        dst.plot_mape_by_prediction,
        dst.plot_classification_instability,
        dst.plot_calibration_stability,
        dst.plot_decision_curve_stability,
        dst.plot_corrected_calibration,
        dst.plot_corrected_decision_curve,
    ],
)
def test_axes_name_the_horizon(named, plot):
    ax = drawn(plot, named.sel(candidate="age"))[0]
    assert ax.get_xlabel().endswith("risk by time 4") and "class" not in ax.get_ylabel()


def test_plots_of_the_spread_of_risks_show_rows_censored_early(named):
    one, (refits, original) = named.sel(candidate="age"), risks(named, "age")
    assert (
        len(drawn(dst.plot_classification_instability, one)[0].collections[0].get_offsets()) == 200
    )
    mape = drawn(dst.plot_convergence, one)[1]["MAPE so far"][-1]
    assert mape == pytest.approx(np.abs(refits - original).mean())
    heights, edges, _ = drawn(dst.plot_corrected_calibration, one)[0].patches[0].get_data()
    counts = np.histogram(original, edges)[0]
    assert_allclose(heights / heights.sum(), counts / counts.sum())
    ax = drawn(dst.plot_mape_by_prediction, one, class_label=0)[0]
    assert ax.get_xlabel() == "Original chance of no event by time 4"
