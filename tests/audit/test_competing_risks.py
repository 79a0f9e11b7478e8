"""The risk of one event among competing ones, against plain loops and closed forms."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import dask_stability as dst
from dask_stability.study.follow_up import FollowUp
from dask_stability.study.hazards import proportional_hazards, risks_from_hazards
from tests.helpers import audit, resample
from tests.report.pages import report, shows

pytestmark = pytest.mark.usefixtures("serial")

NAMES = np.array(["censored", "relapse", "death", "transplant"])


def rates(X):
    """Of censoring, of the event, and of two competing events."""
    steady = np.full(len(X), 0.1)
    return np.column_stack(
        [steady, 0.15 * np.exp(0.7 * X["age"]), 0.1 * np.exp(X["smokes"]), steady]
    )


def cohort(n=160, seed=0, n_causes=2, step=0.5):
    """Times in half years, so that all the statuses and the horizon tie."""
    random = np.random.default_rng(seed)
    X = pd.DataFrame({"smokes": random.integers(2, size=n), "age": random.normal(size=n)})
    times = random.exponential(1 / rates(X)[:, : n_causes + 1])
    years = np.ceil(times.min(axis=1) / step) * step
    return X, pd.DataFrame({"status": times.argmin(axis=1), "years": years})


def in_words(y):
    return y.assign(status=NAMES[y["status"]])


X, Y = cohort(n_causes=3)
OWN = 1.0 + np.arange(len(Y)) % 3


def aalen_johansen(y, horizon, weights=None):
    status, time = y["status"].to_numpy(), y["years"].to_numpy()
    weights, lasting, risk = np.ones(len(y)) if weights is None else weights, 1.0, 0.0
    for at in np.unique(time[time <= horizon]):
        ending = weights * (time == at) / weights[time >= at].sum()
        risk += lasting * ending[status == 1].sum()
        lasting *= 1 - ending[status > 0].sum()
    return risk


def by_age(horizon=4):
    """It learns the level of the risk, and its rounded risks tie."""

    def fit(X, y, sample_weight=None):
        return np.mean((y["status"] == np.array(1)) | (y["status"] == "relapse")) + X["age"].mean()

    def predict(level, X):
        return expit(level - 3 + X["age"].to_numpy()[:, None] + np.log1p(horizon)).round(1)

    return dst.FunctionModel(fit, predict, "risk")


def observed(result):
    return np.average(result["outcome"], weights=result["sample_weight"])


@pytest.fixture(scope="module")
def weighted():
    return audit(by_age(), X, Y, 4, horizon=4, event=1, sample_weight=OWN)


@pytest.mark.parametrize("horizon", [0.5, 4, 4.2, 9])
@pytest.mark.parametrize("own", [np.ones(len(Y)), OWN], ids=["plain", "weighted"])
def test_the_weighted_share_of_events_is_aalen_johansens(horizon, own):
    result = audit(by_age(), X, Y, 2, horizon=horizon, event=1, sample_weight=own)
    assert observed(result) == pytest.approx(aalen_johansen(Y, horizon, own))
    assert result["sample_weight"].sum() == pytest.approx(own.sum())


def scores_of_all_pairs(risk, copies):
    status, time, weights = Y["status"].to_numpy(), Y["years"].to_numpy(), OWN * copies

    def uncensored_before(end):
        leaving = {at: OWN @ ((time == at) & (status == 0)) for at in time[time < end]}
        return np.prod(
            [1 - gone / (gone + OWN @ (time > at)) for at, gone in leaving.items() if gone]
        )

    # Many rows are censored at the very horizon, so these count as lasting until then.
    seen = np.array([uncensored_before(min(end, 4)) for end in time])
    is_case, is_known = (status == 1) & (time <= 4), (status > 0) | (time >= 4)
    sums = {name: np.zeros(2) for name in ("concordance", "uno_concordance", "auc")}
    for case in np.flatnonzero(is_case):
        for other in range(len(time)):
            credit = (np.sign(risk[case] - risk[other]) + 1) / 2
            pair = weights[case] * weights[other] * np.array([credit, 1])
            if time[other] > time[case] or (time[other] == time[case] and status[other] != 1):
                sums["concordance"] += pair
                sums["uno_concordance"] += pair / seen[case] ** 2
            elif status[other] > 1:
                sums["concordance"] += pair
                sums["uno_concordance"] += pair / seen[case] / seen[other]
            if is_known[other] and not is_case[other]:
                sums["auc"] += pair / seen[case] / seen[other]
    known = weights * is_known / seen
    brier, rate = (np.average(each, weights=known) for each in ((is_case - risk) ** 2, is_case))
    scores = {name: np.divide(*both) for name, both in sums.items()}
    return pd.Series(scores | {"brier": brier, "scaled_brier": 1 - brier / (rate * (1 - rate))})


def test_scores_are_those_of_all_pairs(weighted):
    apparent = scores_of_all_pairs(weighted["original"].values[:, 1], 1)
    refits = zip(weighted["bootstrap"].values[..., 1], weighted["counts"].values, strict=True)
    optimism = [scores_of_all_pairs(p, counts) - scores_of_all_pairs(p, 1) for p, counts in refits]
    found = dst.corrected_performance(weighted, "optimism", scores=list(apparent.index)).compute()
    assert_allclose(found["apparent"], apparent)
    assert_allclose(found["optimism"], np.mean(optimism, axis=0))
    mirrored = dst.corrected_performance(weighted, scores=list(apparent.index), class_label=0)
    assert_allclose(mirrored["apparent"], apparent)


def test_subgroups_and_curves_take_aalen_johansens_risk(weighted):
    found = dst.corrected_performance(weighted, scores="observed_expected", by=X["smokes"])
    risk = weighted["original"].values[:, 1]
    for smokes, [ratio] in enumerate(found["apparent"].values):
        at = (X["smokes"] == smokes).to_numpy()
        expected = np.average(risk[at], weights=OWN[at])
        assert ratio == pytest.approx(aalen_johansen(Y[at], 4, OWN[at]) / expected)
    treat_all = dst.decision_curve_stability(weighted, [0.2])["treat_all"]
    assert_allclose(treat_all, 1 - (1 - aalen_johansen(Y, 4, OWN)) / 0.8)


def test_a_test_set_and_each_site_have_their_own_risk():
    X_test, y_test = cohort(seed=1)  # which lacks the third cause
    options = {"test": (X_test, y_test), "sites": X.index % 3, "groups": X.index % 39}
    run = dst.audit(by_age(), X, Y, horizon=4, event=1, n_refits=2, random_state=0, **options)
    assert observed(run.at().dataset) == pytest.approx(aalen_johansen(y_test, 4))
    ratios = run.scores("observed_expected", on="sites")["estimate"]
    for site in range(3):
        at = X.index % 3 == site
        risks = by_age().fit(X[~at], Y[~at]).numbers(X[at])
        assert ratios.iloc[site] == pytest.approx(aalen_johansen(Y[at], 4) / risks.mean())


FORMS = {
    "floats": (lambda y: y.astype(float), 1),
    "time first": (lambda y: y.iloc[:, ::-1], 1),
    "records": (lambda y: y.to_records(index=False), 1),
    "records, time first": (lambda y: y.iloc[:, ::-1].to_records(index=False), 1),
    "text": (in_words, "relapse"),
    "records of text": (lambda y: in_words(y).to_records(index=False), "relapse"),
    "categories": (lambda y: in_words(y).astype({"status": "category"}), "relapse"),
}


@pytest.mark.parametrize(("form", "event"), FORMS.values(), ids=FORMS)
def test_every_form_of_status_gives_one_audit(form, event, weighted):
    result = audit(by_age(), X, form(Y), 4, horizon=4, event=event, sample_weight=OWN)
    for name in "bootstrap", "outcome", "sample_weight", "had_event":
        assert_allclose(result[name], weighted[name])
    assert_array_equal(result["competing_event"], np.maximum(Y["status"] - 1, 0))


def test_an_empty_category_says_that_no_row_is_censored():
    y = Y.assign(status=pd.Categorical(Y["status"].replace(0, 2), range(4)))
    assert_array_equal(audit(by_age(), X, y, 2, horizon=4, event=1)["sample_weight"], 1)


def test_naming_the_only_event_changes_nothing():
    y = Y.assign(status=(Y["status"] == 1) * 1)
    named, plain = (audit(by_age(), X, y, 2, horizon=4, event=event) for event in (1, None))
    assert "competing_event" not in named.variables
    assert_array_equal(named["sample_weight"], plain["sample_weight"])


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (Y, {"event": None}, "name the event with event="),
        (Y, {"event": 7}, r"one of the classes \[0, 1, 2, 3\]; got 7"),
        (Y, {"event": [1, 2]}, "event must be one of"),
        (Y, {"event": 0}, "which of these means censored"),
        (Y.assign(status=Y["status"] + 1), {}, "which of these means censored"),
        (Y.assign(status=Y.index), {}, "not clear which column"),
        (Y.assign(years=Y["years"].clip(upper=5) // 1), {}, "not clear which column"),
        (Y.assign(status=Y["status"].shift()), {}, "missing value"),
        (Y.rename(columns={"status": "CNSR"}), {}, "could mean the event"),
        (Y, {"X_eval": X + 1, "y_eval": Y.replace({"status": {3: 4}})}, r"4.*: \[0, 1, 2, 3\]\."),
    ],
)
def test_bad_input_is_refused_by_its_cause(y, options, message):
    with pytest.raises(dst.InputError, match=message):
        audit(by_age(), X, y, **{"horizon": 4, "event": 1} | options)


def test_a_second_word_for_censoring_gets_a_warning():
    y = in_words(Y).replace("transplant", "Lost to follow-up")
    with pytest.warns(dst.StabilityWarning, match="'Lost to follow-up' is taken for a competing"):
        audit(by_age(), X, y, 2, horizon=4, event="relapse")


def test_a_store_resumes_for_its_own_event_only(tmp_path):
    def run(n, event="relapse", **options):
        return audit(by_age(), X, in_words(Y), n, horizon=4, event=event, **options)

    run(2, store=tmp_path)
    run(4, store=tmp_path)
    stored, fresh = dst.open_audit(tmp_path), dst.Audit(run(4))
    pd.testing.assert_frame_equal(*(a.scores("auc", by=X["smokes"]) for a in (stored, fresh)))
    with pytest.raises(dst.StoreMismatchError, match="event was 'relapse', is 'death'"):
        run(4, "death", store=tmp_path)


def test_the_report_counts_each_cause(tmp_path):
    sections = report(audit(by_age(), X, in_words(Y), 4, horizon=4, event="relapse"), tmp_path)
    facts = sections["Data"].facts
    assert facts["Competing events"] == "death and transplant"
    for cause in 2, 3:
        count = ((Y["status"] == cause) & (Y["years"] <= 4)).sum()
        assert shows(facts[f"Competing event {NAMES[cause]} by the horizon"], count, count / 1.6)
    assert shows(facts["Risk by the horizon"].replace("-", ""), 100 * aalen_johansen(Y, 4))
    assert "2 competing events" in sections["Methods"].text


class Exponential:
    """A steady hazard, as scikit-survival's models give theirs: in steps, and here fine ones."""

    def fit(self, X, y):
        self.rate = y["event"].sum() / y["time"].sum()

    def predict_cumulative_hazard_function(self, X):
        times = np.linspace(0, 5, 101)
        return [Steps(x=times, y=times, a=self.rate, b=0)] * len(X)

    def predict_survival_function(self, X):
        return [lambda time: np.exp(-self.rate * time)] * len(X)


class Steps(SimpleNamespace):
    def __call__(self, time):
        return self.a * self.y[self.x <= time][-1] + self.b


def test_steady_hazards_give_the_closed_form():
    result = audit(Exponential, X, Y, 3, horizon=[4, 1], event=2)
    for refit in range(3):
        y = Y.iloc[resample(refit, len(Y))]
        own, total = (ends.sum() / y["years"].sum() for ends in (y["status"] == 2, y["status"] > 0))
        expected = own / total * -np.expm1(-total * np.array([4, 1]))
        assert_allclose(result["bootstrap"].sel(refit=refit, point=0, classes=1), expected)


def test_a_model_with_no_hazards_in_steps_is_refused():
    class Smooth(Exponential):
        def predict_cumulative_hazard_function(self, X):
            return [lambda time: self.rate * time] * len(X)

    class OnlySurvival:
        fit, predict_survival_function = Exponential.fit, Exponential.predict_survival_function

    with pytest.raises(dst.RefitError, match="not scikit-survival's step functions"):
        audit(Smooth, X, Y, 2, horizon=4, event=1)
    with pytest.raises(dst.InputError, match="OnlySurvival has none"):
        audit(OnlySurvival, X, Y, 2, horizon=4, event=1)


def test_a_frozen_function_is_scored_as_it_is():
    X_test, y_test = cohort(seed=1)
    fitted = by_age().fit(X, Y)
    run = dst.audit(FrozenEstimator(fitted), X, Y, horizon=4, event=1, test=(X_test, y_test))
    expected = aalen_johansen(y_test, 4) / fitted.numbers(X_test).mean()
    assert run.scores("observed_expected", on="test")["estimate"].item() == pytest.approx(expected)


def incidence(hazards):
    """From cumulative hazards by cause, point and time, the event first."""
    risk, lasting = 0.0, 1.0
    for rises in np.diff(hazards, prepend=0).T:
        total = rises.sum(axis=1)
        risk += lasting * (1 - np.exp(-total)) * rises[:, 0] / np.maximum(total, 1e-300)
        lasting *= np.exp(-total)
    return risk


@pytest.mark.parametrize("powers", [(1, 1), (3, 0.2), (0.25, 2)])
def test_merging_the_times_of_many_events_hardly_moves_a_risk(powers):
    random = np.random.default_rng(0)
    scores = 2 * random.normal(size=(2, 4000))
    times = random.exponential(np.exp(-scores)) ** np.array(powers)[:, None]
    order = np.argsort(times.min(axis=0))
    ends, scores = times.min(axis=0)[order], scores[:, order]
    at_risk = np.cumsum(np.exp(scores)[:, ::-1], axis=1)[:, ::-1]
    baselines, scores = np.cumsum((times[:, order] == ends) / at_risk, axis=1), scores[:, ::40]
    by_cause = [proportional_hazards(ends, *each) for each in zip(baselines, scores, strict=True)]
    expected = incidence(np.exp(scores)[..., None] * baselines[:, None])
    errors = np.abs(risks_from_hazards(ends[-1:], by_cause)[:, 0] - expected)
    assert errors.mean() < 2e-5 and errors.max() < 5e-4


def survival_model(kind):
    linear_model = pytest.importorskip("sksurv.linear_model")
    from sksurv import ensemble, tree

    cox = linear_model.CoxPHSurvivalAnalysis()
    return {
        "cox": cox,
        "pipeline": make_pipeline(StandardScaler(), cox),
        "search": GridSearchCV(cox, {"alpha": [5]}, cv=2),
        "net": linear_model.CoxnetSurvivalAnalysis(alphas=[0.01], fit_baseline_model=True),
        "tree": tree.SurvivalTree(random_state=0),
        "forest": ensemble.RandomSurvivalForest(3, min_samples_leaf=10, random_state=0),
        "boosting": ensemble.GradientBoostingSurvivalAnalysis(n_estimators=5, random_state=0),
    }[kind]


def by_plain_fits(model, X, y, points, horizon):
    times, hazards = np.unique(y["years"][y["years"] <= horizon]), []
    for cause in np.setdiff1d(y["status"], [0]):
        fitted = model.fit(X, FollowUp(y["years"], y["status"] == cause).as_records())
        fitted = getattr(fitted, "best_estimator_", fitted)
        hazards.append(
            [curve(times) for curve in fitted.predict_cumulative_hazard_function(points)]
        )
    return incidence(hazards)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cox", "pipeline", "search", "net", "forest", "boosting"])
def test_scikit_survivals_models_are_fitted_to_each_cause(kind):
    result = audit(survival_model(kind), X, in_words(Y), 2, horizon=4, event="relapse")
    rows = resample(1, len(Y))
    expected = by_plain_fits(survival_model(kind), X.iloc[rows], Y.iloc[rows], X, 4)
    assert_allclose(result["bootstrap"].sel(refit=1, classes=1), expected, atol=1e-7)


@pytest.mark.slow
def test_a_trees_many_times_are_never_merged():
    X, y = cohort(2500, step=1e-6)
    points = cohort(200, seed=1)[0]
    result = audit(survival_model("tree"), X, y, 2, horizon=9, event=1, X_eval=points)
    expected = by_plain_fits(survival_model("tree"), X, y, points, 9)
    assert_allclose(result["original"].sel(classes=1), expected, atol=1e-12)


@pytest.mark.slow
def test_cox_regressions_find_the_true_risks():
    X, y = cohort(30_000, step=1e-6)
    points = pd.DataFrame({"smokes": [0, 0, 1, 1], "age": [-1.0, 1.0, -1.0, 1.0]})
    result = audit(survival_model("cox"), X, y, 2, horizon=4, event=1, X_eval=points)
    own, total = rates(points)[:, 1], rates(points)[:, 1:3].sum(axis=1)
    assert_allclose(result["original"][:, 1], own / total * -np.expm1(-4 * total), atol=0.012)


@pytest.mark.slow
def test_a_rare_cause_may_be_absent_from_a_resample():
    X, y = cohort()
    y.loc[y.index[y["status"] == 0][:2], "status"] = 3
    model = survival_model("cox").set_params(alpha=1)
    draws = [resample(refit, len(y)) for refit in range(12)]
    assert {(y["status"].iloc[rows] == 3).any() for rows in draws} == {True, False}
    expected = [by_plain_fits(model, X.iloc[rows], y.iloc[rows], X, 9) for rows in draws]
    assert_allclose(audit(model, X, y, horizon=9, event=1)["bootstrap"][..., 1], expected, 0, 1e-7)


@pytest.mark.slow
def test_a_rebuilt_refit_holds_every_cause_and_can_be_frozen():
    cox, test = survival_model("cox"), cohort(seed=1)
    run = dst.audit(cox, X, Y, horizon=4, event=1, n_refits=2, test=test, record="coefficients")
    rebuilt = dst.rebuild_refit(cox, X, Y, run, 1, event=1)
    assert len(rebuilt.competing_models_) == 2
    assert_allclose(run.dataset["coefficients"].sel(refit=1).squeeze(), rebuilt.coef_, atol=1e-7)
    with pytest.raises(dst.InputError, match="event"):
        dst.rebuild_refit(cox, X, Y, run, 1)
    frozen = dst.audit(FrozenEstimator(rebuilt), X, Y, horizon=4, event=1, test=test)
    assert_allclose(frozen.at().dataset["original"], run.at().dataset["bootstrap"][1], atol=1e-7)
    del rebuilt.competing_models_
    with pytest.raises(dst.InputError, match="the hazard of one cause"):
        dst.audit(FrozenEstimator(rebuilt), X, Y, horizon=4, event=1, test=test)


@pytest.mark.slow
def test_a_curve_and_a_frontier_are_of_the_cumulative_incidence():
    cox, (X_eval, y_eval) = survival_model("cox"), cohort(seed=1)
    options = {"horizon": 4, "event": 1, "X_eval": X_eval, "y_eval": y_eval, "random_state": 0}
    result = audit(cox, X, Y, 3, **options)
    errors = (result["original"].sel(classes=1) - result["outcome"]) ** 2
    frontier = dst.stability_frontier(cox, {"alpha": [0]}, X, Y, n_bootstrap=3, **options)
    brier = np.average(errors, weights=result["sample_weight"])
    assert frontier["score"].item() == pytest.approx(-brier)
    curve = dst.stability_curve(cox, X, Y, sizes=[60, 80], n_pairs=10, **options)
    risks = curve["half_predictions"].sel(classes=1)
    assert float(risks.mean()) == pytest.approx(float(result["original"][:, 1].mean()), abs=0.02)
