"""``by=``, against selecting the rows by hand and against brute force."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.naive_bayes import GaussianNB

import dask_stability as dst
from tests.audit.test_censored import by_smoking, cohort, kaplan_meier_risk
from tests.helpers import audit, no_compute, patients, risk_audit

X, Y = patients(0)
TABLE = pd.DataFrame(X, index=np.arange(300)[::-1] * 2)
SEX = pd.Series(np.where(X[:, 1] > 0, "M", "F"), TABLE.index, name="sex")
STAGE = pd.Series(1 + (X[:, 2] > 0), TABLE.index, name="stage")


@pytest.fixture(scope="module")
def risks():
    return risk_audit(LogisticRegression(), TABLE, Y, 8)


@pytest.fixture(scope="module", params=["plain", "out of bag, weighted, named, in tiles"])
def varied(request, risks):
    if request.param == "plain":
        return risks
    models = {"logistic": LogisticRegression(), "bayes": GaussianNB()}
    result = risk_audit(models, TABLE, Y, 8, out_of_bag=True, sample_weight=np.arange(300) % 3)
    return result.assign(bootstrap=result["bootstrap"].compute().chunk(point=160, refit=5))


@pytest.mark.parametrize(
    "reducer",
    [
        dst.summarize,
        partial(dst.classification_instability, thresholds=[0.2, 0.5]),
        dst.classification_instability,
        dst.decision_curve_stability,
    ],
)
def test_a_subgroup_is_its_rows_selected_by_hand(varied, reducer):
    with no_compute():
        lazy = reducer(varied, by=SEX)
    found, is_male = lazy.compute(), (SEX == "M").to_numpy()
    expected = reducer(varied.isel(point=is_male)).compute()
    assert found["n_points"].sel(group="M") == is_male.sum()
    part = found.sel(group="M").isel(point=is_male, missing_dims="ignore")
    for name in expected:
        assert_allclose(part[name].transpose(*expected[name].dims), expected[name], atol=1e-12)


def test_intervals_gain_each_subgroups_mean_width(varied):
    found = dst.instability_interval(varied, by=SEX).compute()
    whole = dst.instability_interval(varied).compute()
    assert_array_equal(found["point_group"], SEX)
    assert_array_equal(found["lower"], whole["lower"])
    width = (whole["upper"] - whole["lower"]).isel(point=(SEX == "F").to_numpy()).mean("point")
    assert_allclose(found["mean_width"].sel(group="F"), width)


def test_calibration_curves_of_subgroups_share_their_steps(varied):
    with no_compute():
        lazy = dst.calibration_stability(varied, by=SEX, n_steps=400)
    found = lazy.compute().isel(candidate=0, missing_dims="ignore")
    one = varied.isel(candidate=0, missing_dims="ignore")
    assert_allclose(found["predicted"], dst.calibration_stability(one, n_steps=400)["predicted"])
    own = dst.calibration_stability(one.isel(point=(SEX == "F").to_numpy()), n_steps=400).compute()
    for refit in (0, 7):
        curve = own["bootstrap"].sel(refit=refit)
        expected = np.interp(found["predicted"], own["predicted"], curve, np.nan, np.nan)
        gaps = np.abs(found["bootstrap"].sel(group="F", refit=refit) - expected)
        assert gaps.count() > 200 and gaps.max() < 2e-3


def test_a_regression_is_calibrated_within_each_subgroup():
    result = audit(Ridge(), X, X[:, 0], 3)
    shifted = result.assign(outcome=result["original"].compute() + STAGE.to_numpy())
    found = dst.calibration_stability(shifted, by=STAGE).compute()
    assert_allclose((found["original"] - found["predicted"]).mean("step"), [1, 2])


def test_several_columns_give_readable_labels_however_they_are_passed(risks):
    named = risks.assign_coords(sex=("point", SEX), stage=("point", STAGE))
    expected = dst.summarize(risks, by=SEX + STAGE.astype(str))["mape"].values
    for by in (
        pd.concat([SEX, STAGE], axis=1),
        [SEX, STAGE],
        ["sex", "stage"],
        ("sex", STAGE),
        {"sex": SEX.to_numpy(), "stage": STAGE.tolist()},
    ):
        found = dst.summarize(named, by=by)
        assert list(found["group"].values[:2]) == ["sex=F, stage=1", "sex=F, stage=2"]
        assert_array_equal(found["mape"], expected)
    assert dst.summarize(risks, by=[SEX.tolist(), STAGE.to_numpy()])["group"][0] == "F, 1"
    assert list(dst.summarize(risks, by=SEX.tolist())["group"]) == ["F", "M"]


def test_categories_keep_their_order_and_unused_ones_are_dropped(risks):
    ordered = pd.Categorical(SEX, ["M", "other", "F"])
    assert list(dst.decision_curve_stability(risks, by=ordered)["group"]) == ["M", "F"]
    assert list(dst.summarize(risks, by=pd.qcut(TABLE[0], 3))["n_points"]) == [100] * 3
    assert dst.summarize(risks, by=np.arange(300) % 30).sizes["group"] == 30


@pytest.mark.parametrize(
    ("by", "message"),
    [
        (SEX.sort_index(), "another order"),
        ([SEX, STAGE.reset_index(drop=True)], "other index labels"),
        (SEX[:-1], "299 rows"),
        ([STAGE, SEX.where(X[:, 0] < 2)], r"'sex'\) has \d+ missing"),
        (TABLE[0], "looks continuous"),
        ((5000 + 1000 * X[:, 0]).astype(int), "looks continuous"),
        (["outcome", "sex"], "'sex' is not a coordinate"),
        (X, "as a DataFrame"),
        ([], "empty"),
    ],
)
def test_labels_that_cannot_be_trusted_are_refused(risks, by, message):
    with pytest.raises(dst.InputError, match=message):
        dst.summarize(risks, by=by)


@pytest.mark.parametrize("reducer", [dst.calibration_stability, dst.decision_curve_stability])
def test_a_subgroup_too_small_for_a_curve_is_named(risks, reducer):
    site = pd.Series(np.where(np.arange(300) < 7, "Ely", "York"), TABLE.index, name="site")
    with pytest.raises(dst.InputError, match="'site=Ely': it is too small for a curve, with 7 row"):
        reducer(risks, by=site)
    with pytest.raises(dst.InputError, match=r"'outcome=0'.* 0 event"):
        reducer(risks, by="outcome")


def _same_for_all(risk, X):
    return np.full(len(X), risk)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_a_censored_subgroup_has_its_own_kaplan_meier_risk(is_weighted):
    X, y = cohort(400)
    centre = np.where(X["age"] > 0, "late", "early")
    leaves = (centre == "late") & (np.arange(400) % 2 == 0) & (y["years"] > 1)
    y.loc[leaves, ["years", "died"]] = 1, False
    own = np.arange(400.0) % 5 if is_weighted else np.ones(400)
    model = dst.FunctionModel(lambda X, y, sample_weight=None: 0.4, _same_for_all, predicts="risk")
    result = audit(model, X, y, 3, horizon=4, sample_weight=own if is_weighted else None)
    found = dst.decision_curve_stability(result, [0, 0.2], by=centre).compute()
    for name in ("early", "late"):
        rows = centre == name
        risk = kaplan_meier_risk(y["years"][rows].values, y["died"][rows].values, 4, own[rows])
        expected = [risk, risk - (1 - risk) / 4]
        assert_allclose(found["treat_all"].sel(group=name), expected)


def test_a_horizon_beyond_a_subgroups_follow_up_is_refused_where_outcomes_are_used():
    X, y = cohort()
    result = audit(by_smoking(4), X, y, 3, horizon=4)
    centre = np.where(y["years"] < 3, "new", "old")
    with pytest.raises(dst.InputError, match=r"'new': horizon=4 is beyond .* ends at 2"):
        dst.calibration_stability(result, by=centre)
    for reducer in (dst.summarize, dst.classification_instability, dst.instability_interval):
        assert reducer(result, by=centre)["n_points"].sum() == 150
