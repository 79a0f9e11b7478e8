"""An audit of the risk of an event by a horizon."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Ridge

import dask_stability as dst
from dask_stability.study.follow_up import FollowUp
from tests.helpers import audit, begin_in_format_2, contents, resample


def kaplan_meier_risk(time, event, horizon, weights=None):
    weights, survival = np.ones(len(time)) if weights is None else weights, 1.0
    for at in np.unique(time[event & (time <= horizon)]):
        survival *= 1 - weights[event & (time == at)].sum() / weights[time >= at].sum()
    return 1 - survival


def cohort(n=150, seed=0):
    """Times in whole years, so that events, censorings and the horizon all tie."""
    random = np.random.default_rng(seed)
    X = pd.DataFrame({"smokes": random.integers(2, size=n), "age": random.normal(size=n)})
    event_at = np.ceil(random.exponential(6 / (1 + X["smokes"])))
    censored_at = random.integers(1, 9, size=n)
    y = pd.DataFrame({"years": np.minimum(event_at, censored_at), "died": event_at <= censored_at})
    return X, y


def by_smoking(horizon):
    def fit(X, y):
        parts = (y[X["smokes"] == level] for level in (0, 1))
        return np.array(
            [kaplan_meier_risk(p["years"].values, p["died"].values == 1, horizon) for p in parts]
        )

    return dst.FunctionModel(fit, lambda risks, X: risks[X["smokes"]], predicts="risk")


@pytest.mark.parametrize("horizon", [1, 3, 3.5, 8])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_the_weighted_share_of_events_is_the_kaplan_meier_risk(horizon, is_weighted):
    time, event = (column.to_numpy() for _, column in cohort()[1].items())
    own = np.arange(150.0) % 4 if is_weighted else np.ones(150)
    weights = own * FollowUp(time, event).censoring_weights(horizon, own)
    risk = np.average(event & (time <= horizon), weights=weights)
    assert risk == pytest.approx(kaplan_meier_risk(time, event, horizon, own))
    assert weights.sum() == pytest.approx(own.sum())


@pytest.mark.parametrize(("n_there", "weight"), [(1, 0), (10, 1)])
def test_rows_censored_at_the_horizon_count_only_if_they_are_many(n_there, weight):
    time = np.r_[1, np.full(n_there, 5), np.full(20, 6)]
    weights = FollowUp(time, time == 1).censoring_weights(5, np.ones(len(time)))
    assert_allclose(weights[time == 5], weight)
    assert weights.sum() == pytest.approx(len(time))


def test_a_horizon_gives_a_weighted_binary_audit_that_resumes(tmp_path):
    X, y = cohort()
    audit(by_smoking(4), X, y, 3, horizon=4, store=tmp_path)
    result = audit(by_smoking(4), X, y, 6, horizon=4, store=tmp_path)
    rows = resample(5, 150)
    expected = by_smoking(4).fit(X.iloc[rows], y.iloc[rows]).predict(X)
    assert_allclose(result["bootstrap"].sel(refit=5, classes=1), expected)
    stored = dst.open_predictions(tmp_path)
    assert stored["horizon"] == 4 and stored["task"] == "censored"
    assert_array_equal(stored["outcome"], y["died"] & (y["years"] <= 4))
    assert_array_equal(stored["sample_weight"] == 0, ~y["died"] & (y["years"] < 4))
    assert_array_equal(stored["follow_up"], y["years"])
    assert_array_equal(stored["had_event"], y["died"])
    with pytest.raises(dst.StoreMismatchError, match="horizon"):
        audit(by_smoking(4), X, y, 6, horizon=5, store=tmp_path)


def test_other_points_have_censoring_weights_of_their_own():
    (X, y), (X_eval, y_eval) = cohort(), cohort(80, seed=1)
    result = audit(by_smoking(4), X, y.astype(int), 3, horizon=4, X_eval=X_eval, y_eval=y_eval)
    observed = np.average(result["outcome"], weights=result["sample_weight"])
    assert observed == pytest.approx(kaplan_meier_risk(y_eval["years"], y_eval["died"], 4))


def test_a_resample_with_no_event_is_drawn_again():
    X, y = cohort(30)
    y["died"] = np.arange(30) == y["years"].argmin()
    with pytest.warns(dst.StabilityWarning, match="only 1 event"):
        result = audit(by_smoking(4), X, y, 30, horizon=4)
    assert result["n_rejected_resamples"] > 0
    assert (result["counts"].isel(point=y["years"].argmin()) > 0).all()


def test_a_frontier_scores_the_risk_with_censoring_weights():
    (X, y), (X_eval, y_eval) = cohort(), cohort(200, seed=1)
    models = {"right": by_smoking(4), "early": by_smoking(1)}
    options = {"n_bootstrap": 3, "horizon": 4, "X_eval": X_eval, "y_eval": y_eval}
    table = dst.stability_frontier(models, None, X, y, **options)
    right = audit(models["right"], X, y, 2, horizon=4, X_eval=X_eval, y_eval=y_eval)
    errors = (right["original"].sel(classes=1) - right["outcome"]) ** 2
    assert table.loc["right", "score"] == pytest.approx(
        -np.average(errors, weights=right["sample_weight"])
    )
    assert table["score"].idxmax() == "right"
    options = {"n_bootstrap": 3, "horizon": 4, "scoring": "roc_auc", "random_state": 0}
    held_out = dst.stability_frontier(models, None, *cohort(1500), **options)
    assert held_out["score"].between(0.55, 0.7).all()  # in truth 0.63


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (None, {"horizon": None}, "Pass horizon="),
        (lambda y: FollowUp.read("y", y).as_records(), {"horizon": None}, "Pass horizon="),
        (None, {"horizon": 9}, "beyond the follow-up of y_train, which ends at 8"),
        (None, {"horizon": 0.5}, "no event by horizon=0.5: the first is at 1"),
        (None, {"horizon": -1}, "must be a positive number"),
        (None, {"event": False}, "which of these means censored is not clear"),
        (None, {"prediction_method": "decision_function"}, "the prediction is a risk"),
        (lambda y: y.assign(years=y["years"] - 2), {}, "negative time"),
        (lambda y: y.assign(died=False), {}, "no events"),
        (lambda y: y.assign(died=y["died"] + 1), {}, "Neither column"),
        (lambda y: y.assign(died=y.index % 3), {}, "competing event.*is not censoring"),
        (lambda y: y.assign(years=y["years"] > 3), {}, "Both columns"),
        (lambda y: y.assign(years=y["years"].shift()), {}, "missing value"),
        (lambda y: y["years"], {}, "DataFrame of two columns"),
    ],
)
def test_bad_input_is_refused_by_its_cause(change, options, message):
    X, y = cohort()
    with pytest.raises(dst.InputError, match=message):
        audit(by_smoking(4), X, change(y) if change else y, **{"horizon": 4} | options)


class Exponential:
    """Like scikit-survival's models, it takes records, and gives each point a curve."""

    def fit(self, X, y):
        self.rate = y["event"].sum() / y["time"].sum()
        y["time"] = 0  # which must not reach the next refit

    def predict_survival_function(self, X):
        return [lambda time: np.exp(-self.rate * time)] * len(X)


def test_each_refit_of_a_survival_model_gets_records_of_its_own(serial):
    X, y = cohort()
    result = audit(Exponential, X, y, 3, horizon=4)
    sums = [y.iloc[resample(index, 150)].sum() for index in range(3)]
    expected = [np.exp(-4 * each["died"] / each["years"]) for each in sums]
    assert_allclose(result["bootstrap"].sel(classes=0, point=0), expected)


def test_a_model_that_gives_no_risk_is_refused():
    with pytest.raises(dst.InputError, match="Ridge has none"):
        audit(Ridge(), *cohort(), horizon=4)
    hazard_ratios = dst.FunctionModel(lambda X, y: None, lambda _, X: np.exp(X["age"]), "risk")
    with pytest.raises(dst.RefitError, match="outside 0 to 1"):
        audit(hazard_ratios, *cohort(), horizon=4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["forest", "boosting", "search"])
def test_scikit_survivals_models_give_one_minus_their_survival(kind):
    ensemble = pytest.importorskip("sksurv.ensemble")
    from sklearn.model_selection import GridSearchCV
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    last = ensemble.RandomSurvivalForest(5, random_state=0)
    if kind == "boosting":
        last = ensemble.GradientBoostingSurvivalAnalysis(n_estimators=5, random_state=0)
    pipeline = make_pipeline(StandardScaler(), last)
    model = (
        GridSearchCV(pipeline, {"standardscaler__copy": [True]}) if kind == "search" else pipeline
    )
    X, y = cohort()
    result = audit(model, X, y, 3, horizon=4)
    rows = resample(2, 150)
    curves = pipeline.fit(
        X.iloc[rows], FollowUp.read("y", y).as_records()[rows]
    ).predict_survival_function(X)
    assert_allclose(result["bootstrap"].sel(refit=2, classes=0), [curve(4) for curve in curves])


@pytest.mark.parametrize("name", ["CNSR", "censored", "isCensored", "os_cens", "alive"])
@pytest.mark.parametrize("kind", [int, bool])
def test_a_censoring_flag_is_not_the_event(name, kind):
    X, y = cohort()
    flagged = pd.DataFrame({name: (~y["died"]).astype(kind), "survival_years": y["years"]})
    for outcomes in flagged, flagged.iloc[:, ::-1], flagged.to_records(index=False):
        with pytest.raises(dst.InputError, match=rf"named 'event'.*y\['{name}'\] == 0"):
            audit(Exponential, X, outcomes, horizon=4)


@pytest.mark.parametrize("names", [("cens", "time"), ("censor", "time"), ("uncensored", "surviv")])
def test_scikit_survivals_own_data_and_a_times_name_raise_no_doubt(names):
    X, y = cohort()
    records = np.rec.fromarrays([y["died"], y["years"]], names=names)
    constant = dst.FunctionModel(lambda X, y: None, lambda _, X: np.full(len(X), 0.4), "risk")
    assert_array_equal(audit(constant, X, records, 2, horizon=4)["had_event"], y["died"])


def test_whole_numbers_under_those_names_do_raise_doubt():
    X, y = cohort()
    records = np.rec.fromarrays([y["died"].astype(int), y["years"]], names=["cens", "time"])
    with pytest.raises(dst.InputError, match="could mean the event"):
        audit(Exponential, X, records, horizon=4)


def cox_model(kind):
    linear_model = pytest.importorskip("sksurv.linear_model")
    from sklearn.model_selection import GridSearchCV
    from sklearn.pipeline import make_pipeline
    from sksurv import ensemble, metrics

    cox = linear_model.CoxPHSurvivalAnalysis()
    scored = metrics.as_concordance_index_ipcw_scorer(make_pipeline(cox), tau=4)
    return {
        "plain": cox,
        "search": GridSearchCV(scored, {"tau": [4]}, cv=2),
        "net": linear_model.CoxnetSurvivalAnalysis(alphas=[0.01], fit_baseline_model=True),
        "boosting": ensemble.GradientBoostingSurvivalAnalysis(n_estimators=5, random_state=0),
    }[kind]


@pytest.mark.slow
@pytest.mark.parametrize("origin", [-400, 200])
@pytest.mark.parametrize(
    ("kind", "engine"),
    [("plain", "auto"), *((kind, "sklearn") for kind in ("plain", "search", "net", "boosting"))],
)
def test_moving_a_columns_origin_leaves_a_cox_models_risks(kind, engine, origin):
    X, y = cohort()
    moved = X.assign(smokes=X["smokes"] + origin)
    found = audit(cox_model(kind), moved, y, 3, horizon=4, engine=engine)
    rows = resample(2, 150)
    centred = cox_model("plain" if kind == "search" else kind)
    centred.fit(X.iloc[rows], FollowUp.read("y", y).as_records()[rows])
    expected = [1 - curve(4) for curve in centred.predict_survival_function(X)]
    assert_allclose(found["bootstrap"].sel(refit=2, classes=1), expected, atol=1e-7)
    assert found.attrs["engine"] == ("cox" if engine == "auto" else "sklearn")


@pytest.mark.slow
def test_a_point_whose_hazard_overflows_has_a_risk_of_0_or_1():
    X, y = cohort()
    points = pd.DataFrame({"smokes": [-1e5, 0, 1e5], "age": 0.0})
    risks = audit(cox_model("plain"), X, y, 2, horizon=4, X_eval=points)["original"].sel(classes=1)
    assert risks[0] == 0 and 0.3 < risks[1] < 0.7 and risks[2] == 1


@pytest.mark.slow
def test_a_tree_with_no_split_keeps_its_kaplan_meier_risk():
    tree = pytest.importorskip("sksurv.tree").SurvivalTree(min_samples_leaf=100)
    X, y = cohort()
    expected = kaplan_meier_risk(y["years"].values, y["died"].values, 4)
    assert_allclose(audit(tree, X, y, 2, horizon=4)["original"].sel(classes=1), expected)


@pytest.mark.slow
@pytest.mark.parametrize("origin", [0, 100])
def test_a_store_resumes_unless_its_cox_risks_were_rounded(origin, tmp_path, monkeypatch, serial):
    X, y = cohort()
    X["age"] += origin
    run = partial(audit, cox_model("plain"), X, y, horizon=4, store=tmp_path, engine="sklearn")
    with monkeypatch.context() as released:
        released.setattr("dask_stability.study.hazards._if_proportional", lambda *_: None)
        begin_in_format_2(released)
        risks = run(8)["bootstrap"].sel(classes=1).values
    assert (risks == 1).any() == bool(origin)
    if not origin:
        assert_allclose(run(10)["bootstrap"].sel(classes=1)[:8], risks)
        return
    before = contents(tmp_path)
    with pytest.raises(dst.StoreMismatchError, match="rounded some risks"):
        run(10)
    assert contents(tmp_path) == before
