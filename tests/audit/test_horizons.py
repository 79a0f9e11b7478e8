"""Each of several horizons is the audit at that horizon alone."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

import dask_stability as dst
from tests.audit.test_competing_risks import X, Y, by_age, cohort, survival_model
from tests.helpers import audit
from tests.report.pages import report

pytestmark = pytest.mark.usefixtures("serial")

HORIZONS = [5, 2, 3.5]


def run(horizon, model=None, **options):
    options = {"n_refits": 4, "random_state": 0, "event": 1, "horizon": horizon} | options
    return dst.audit(model or by_age(horizon), X, Y, **options)


@pytest.fixture(scope="module")
def audits():
    """Of several horizons, of a list of one, and of one."""
    options = {"test": cohort(seed=1), "sites": X.index % 3, "cv": 2}
    return [run(horizon, **options) for horizon in (HORIZONS, [2], 2)]


def slow(*values, **options):
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def test_the_horizons_are_a_dimension_in_the_order_given(audits):
    several, listed, one = (each.dataset for each in audits)
    assert several["bootstrap"].dims == ("refit", "point", "horizon", "classes")
    assert_array_equal(several["horizon"], HORIZONS)
    assert listed.sizes["horizon"] == 1 and "horizon" not in one.dims
    for dataset in several, listed:
        for name, array in one.variables.items():
            found = dataset.sel(horizon=2)[name]
            if not str(name).endswith("standard_error"):
                assert_array_equal(found, array, err_msg=name)


@pytest.mark.parametrize(
    "table",
    [
        pytest.param(lambda a: a.summary(by=X["smokes"]), id="summary"),
        pytest.param(lambda a: a.cases(), id="cases"),
        pytest.param(lambda a: a.at().cases(), id="test cases"),
        pytest.param(lambda a: a.scores(method="optimism"), id="optimism"),
        pytest.param(lambda a: a.scores("uno_concordance", on="test"), id="test"),
        slow(lambda a: a.scores(method=".632+"), id=".632+"),
        slow(lambda a: a.scores(["roc_auc"], method="oob"), id="scorer"),
        slow(lambda a: a.scores(by=X["smokes"]), id="folds"),
        slow(lambda a: a.scores(on="sites"), id="sites"),
    ],
)
def test_tables(audits, table):
    several, listed, one = audits
    expected = table(one)
    for each in several, listed:
        pd.testing.assert_frame_equal(table(each).xs(2, level="horizon"), expected)
    pd.testing.assert_frame_equal(table(dst.Audit(several.dataset.sel(horizon=2))), expected)


@pytest.mark.parametrize(
    "reducer",
    [
        dst.summarize,
        dst.instability_interval,
        lambda audit: dst.classification_instability(audit, 0.25),
        dst.calibration_stability,
        dst.decision_curve_stability,
        slow(dst.corrected_calibration),
        slow(dst.corrected_decision_curve),
        slow(dst.corrected_performance),
        slow(dst.site_performance),
    ],
)
def test_reducers(audits, reducer):
    several, _, one = audits
    found, expected = reducer(several).sel(horizon=2), reducer(one)
    found, expected = (each.drop_vars("horizon", errors="ignore") for each in (found, expected))
    xr.testing.assert_allclose(found.compute(), expected.compute())


@pytest.mark.parametrize(
    "name",
    [
        "predictions",
        *map(slow, ["mape", "decisions", "calibration", "net_benefit", "sites", "convergence"]),
        *map(slow, ["refit_calibration", "refit_net_benefit"]),
    ],
)
def test_a_plot_takes_one_horizon(audits, name):
    several, listed, one = (getattr(each.plot, name) for each in audits)

    def picture(plot, **options):
        ax = plot(Figure().add_subplot(), **options)
        marks = [line.get_xydata() for line in ax.lines] + [c.get_offsets() for c in ax.collections]
        return ax.get_xlabel(), np.concatenate(marks)

    label, marks = picture(one)
    for found in picture(several, horizon=2), picture(listed), picture(one, horizon=2):
        assert found[0] == label
        assert_allclose(found[1], marks, atol=1e-9)
    with pytest.raises(dst.InputError, match="3 values along 'horizon'"):
        picture(several)
    with pytest.raises(dst.InputError, match=r"\[5.0, 2.0, 3.5\]; got 4"):
        picture(several, horizon=4)


@pytest.mark.slow
def test_the_display_and_the_report_hold_each_horizons_figures(tmp_path):
    several, one = run(HORIZONS), run(2)
    row = next(line for line in repr(one).splitlines() if line.strip().startswith("Uno's C"))
    assert " ".join(row.split()) in " ".join(repr(several).split())
    sections, expected = report(several, tmp_path), report(one, tmp_path)
    for title in "Performance", "Instability":
        [own] = (s for name, s in sections.items() if title in name and name.endswith("time 2"))
        assert own.rows == expected[title].rows


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cox", "forest", "boosting"])
@pytest.mark.parametrize("y", [Y, Y.assign(status=Y["status"] == 1)], ids=["competing", "alone"])
def test_one_fit_of_a_survival_model_gives_every_horizon(kind, y):
    several, *each = (
        audit(survival_model(kind), X, y, 2, horizon=horizon, event=1)["bootstrap"]
        for horizon in (HORIZONS, *HORIZONS)
    )
    assert_allclose(several, np.stack(each, axis=2), atol=1e-12)


@pytest.mark.slow
def test_a_store_resumes_for_its_own_horizons_only(tmp_path):
    model = by_age(HORIZONS)
    run(HORIZONS, model, n_refits=2, store=tmp_path)
    run(np.array(HORIZONS), model, store=tmp_path)
    pd.testing.assert_frame_equal(dst.open_audit(tmp_path).cases(), run(HORIZONS).cases())
    with pytest.raises(dst.StoreMismatchError, match="horizon"):
        run(sorted(HORIZONS), model, store=tmp_path)


def test_an_audits_own_coordinate_can_be_passed_again(audits):
    for each in audits:
        horizon = each.dataset["horizon"]
        again = run(horizon, by_age(horizon.values), n_refits=2)
        xr.testing.assert_equal(again.dataset["horizon"].variable, horizon.variable)


@pytest.mark.parametrize(
    ("horizon", "message"),
    [
        *((bad, "a positive number, or a list") for bad in ([], [2, "3"], [2, [3, 4]], [[2, 3]])),
        *((bad, "a positive number, or a list") for bad in ([2, np.nan], [2, True], {2, 3})),
        ([2, 2.0], "a time twice"),
        ([2, 99], "horizon=99 is beyond the follow-up"),
        ([0.1, 2], "no event by horizon=0.1"),
    ],
)
def test_bad_horizons_are_refused(horizon, message):
    with pytest.raises(dst.InputError, match=message):
        run(horizon, by_age())


def test_a_function_must_give_a_column_for_each_horizon_in_their_order():
    with pytest.raises(dst.RefitError, match="a row of 3 risks"):
        run(HORIZONS, by_age(2))
    by_time = dst.FunctionModel(
        lambda X, y: None, lambda _, X: np.tile([0.1, 0.2, 0.3], (len(X), 1)), "risk"
    )
    with pytest.raises(dst.RefitError, match=r"in the order of horizon=\[5.0, 2.0, 3.5\]"):
        run(HORIZONS, by_time)


def test_a_curve_and_a_frontier_take_one_horizon():
    with pytest.raises(dst.InputError, match="Only an audit takes several"):
        dst.stability_curve(by_age(HORIZONS), X, Y, horizon=HORIZONS, event=1)
    with pytest.raises(dst.InputError, match="Only an audit takes several"):
        dst.stability_frontier(by_age(HORIZONS), None, X, Y, horizon=HORIZONS, event=1)
