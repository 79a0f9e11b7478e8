"""Corrected scores and curves, their intervals and their subgroups, against plain loops."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats
from scipy.optimize import minimize_scalar
from scipy.special import expit, logit
from sklearn import metrics
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.naive_bayes import GaussianNB
from sklearn.tree import DecisionTreeClassifier

import dask_stability as dst
from dask_stability.metrics.calibration import smooth_curve
from tests.helpers import audit, no_compute, patients, risk_audit

X, Y = patients(0)
WEIGHTS = 1.0 + np.arange(300) % 3
SEX = pd.Series(np.where(X[:, 1] > 0, "F", "M"), name="sex")
Z = stats.norm.ppf(0.975)
INTERVAL = ["corrected", "lower", "upper"]


@pytest.fixture(scope="module")
def models():
    named = {"full": LogisticRegression(), "shrunk": LogisticRegression(C=0.01)}
    return risk_audit(named, X, Y, 15, sample_weight=WEIGHTS).compute()


@pytest.fixture(scope="module")
def risks(models):
    return models.sel(candidate="full", drop=True)


def by_loop(result, score):
    """The apparent score; and each refit's on its resample, on all rows and out of bag."""
    y = result["outcome"].values
    weights = result["sample_weight"].values if "sample_weight" in result else np.ones(len(y))
    one = result.isel(classes=1, missing_dims="ignore")
    by_refit = [
        [score(y, p, weights * copies) for copies in (counts, 1, counts == 0)]
        for p, counts in zip(one["bootstrap"].values, one["counts"].values, strict=True)
    ]
    return score(y, one["original"].values, weights), *np.moveaxis(by_refit, 1, 0)


LINEAR, LOG, LOGIT = (np.positive, np.positive), (np.log, np.exp), (logit, expit)


def interval(method, apparent, on_resample, on_all, unseen, z=Z, scale=LINEAR, is_level=False):
    """A level, such as O/E, is a score to which the pairing of outcomes and risks is nothing."""
    to, back = scale
    if method == "optimism":
        corrected = apparent - np.mean(on_resample - on_all)
        seen, left_out = (np.var(to(part) - to(on_all), ddof=1) for part in (on_resample, unseen))
        variance = (seen + left_out / (np.e - 1)) / 2 + (to(apparent) - to(corrected)) ** 2 / 4
    else:
        share = {"oob": 1, ".632": 0.632}[method]
        corrected = share * unseen.mean() + (1 - share) * apparent
        variance = np.var(to(unseen) - is_level * to(on_all), ddof=1)
    return back(to(corrected) + z * np.sqrt(variance) * np.array([0, -1, 1]))


def auc(y, p, weights):
    return stats.mannwhitneyu(
        *(np.repeat(p[y == c], weights[y == c].astype(int)) for c in (1, 0))
    ).statistic / (weights[y == 1].sum() * weights[y == 0].sum())


def in_the_large(y, p, weights):
    def loss(offset):
        return weights @ np.logaddexp(0, (1 - 2 * y) * (logit(p) + offset))

    return minimize_scalar(loss, tol=1e-12).x


def ici(y, p, weights):
    seen = weights > 0
    curve = smooth_curve(p, y, weights, p[seen], least_risk=1 / 600)
    return np.average(np.abs(curve - p[seen]), weights=weights[seen])


PLAIN = {
    "auc": auc,
    "calibration_in_the_large": in_the_large,
    "observed_expected": lambda y, p, weights: (weights @ y) / (weights @ p),
    "ici": ici,
    "log_loss": lambda y, p, weights: metrics.log_loss(y, p, sample_weight=weights),
}


FACTS = {
    "auc": {"scale": LOGIT},
    "calibration_in_the_large": {"is_level": True},
    "observed_expected": {"scale": LOG, "is_level": True},
    "ici": {},
    "log_loss": {"scale": LOG},
}


@pytest.mark.parametrize("name", PLAIN)
def test_scores_and_their_intervals(risks, name):
    looped = by_loop(risks, PLAIN[name])
    for method in ["optimism"] if name in ("log_loss", "ici") else ["optimism", "oob", ".632"]:
        found = dst.corrected_performance(risks, method, scores=name).compute().squeeze()
        expected = interval(method, *looped, **FACTS[name])
        least = -np.inf if name == "calibration_in_the_large" else 0
        assert_allclose(found[INTERVAL].to_dataarray(), np.maximum(expected, least), atol=1e-6)


def test_log_loss_of_several_classes_is_pooled_and_blended():
    y = Y + (X[:, 1] > 0)
    result = risk_audit(GaussianNB(), X, y, 8).compute()
    original, unseen = result["original"].values, result["counts"].values == 0
    losses = -np.log(result["bootstrap"].values[:, np.arange(300), y])
    out_of_bag = np.ma.array(losses, mask=~unseen).mean(axis=0).mean()
    apparent, uninformed = metrics.log_loss(y, original), -np.log(original[:, y]).mean()
    share = 0.632 / (1 - 0.368 * (out_of_bag - apparent) / (uninformed - apparent))
    found = dst.corrected_performance(result, ".632+", scores="log_loss")["corrected"]
    assert_allclose(found, (1 - share) * apparent + share * out_of_bag)


@pytest.mark.parametrize("method", ["optimism", "oob"])
def test_differences_are_paired(models, method):
    full, shrunk = (by_loop(models.isel(candidate=at), auc) for at in (0, 1))
    expected = interval(method, *map(np.subtract, full, shrunk), z=stats.norm.ppf(0.9))
    found = dst.corrected_performance(models, method, level=0.8, scores="auc", reference="shrunk")
    found = found[["difference", "difference_lower", "difference_upper"]].compute().to_dataarray()
    assert_allclose(found.squeeze(), np.column_stack([expected, np.zeros(3)]))
    assert dst.corrected_performance(models, method, scores="auc")["difference"][0] == 0


def test_intervals_stay_within_what_a_score_can_be():
    result = risk_audit(LogisticRegression(), X[:40], X[:40, 0] > 0, 10)
    recall = metrics.make_scorer(metrics.recall_score)
    scores = {"auc": "auc", "name": "roc_auc", "scorer": recall, "loss": "neg_brier_score"}
    scores |= {"brier": "brier", "metric": metrics.zero_one_loss}
    scores["own"] = lambda y, p: metrics.roc_auc_score(y, p)
    found = dst.corrected_performance(result, "oob", level=1 - 1e-9, scores=scores).compute()
    assert (found["upper"][:4] <= [1, 1, 1, 0]).all() and (found["lower"][4:6] >= 0).all()
    assert_allclose(found["upper"][:4], [1, 1, 1, 0], atol=0.02)
    assert found["upper"].sel(score="own") > 1


def test_few_clusters_widen_an_interval_and_one_has_none():
    centres = np.arange(300) // 30
    result = risk_audit(LogisticRegression(), X, Y, 20, groups=centres).chunk(point=70)
    scores = partial(dst.corrected_performance, scores="auc")
    for n_centres in 10, 7:
        part = result.isel(point=centres < n_centres)
        z = stats.t.ppf(0.975, n_centres - 1)
        expected = interval("optimism", *by_loop(part, auc), z=z, scale=LOGIT)
        assert_allclose(scores(part, "optimism")[INTERVAL].to_dataarray().squeeze(), expected)
    is_first = pd.Series(centres == 0, name="first")
    with pytest.raises(dst.InputError, match=r"'first=True'.*one cluster"):
        scores(result, "optimism", by=is_first).compute()
    alone = scores(result, "oob", by=is_first).sel(group=True).compute()
    assert np.isfinite(alone["corrected"]) and np.isnan(alone["lower"])


@pytest.mark.parametrize("size", [60, 150, 270])
def test_the_width_out_of_bag_does_not_follow_the_size_of_given_resamples(size):
    random = np.random.default_rng(0)
    resamples = [random.permutation(300)[:size] for _ in range(80)]
    y = X[:, 0] + random.normal(size=300)
    given = audit(LinearRegression(), X[:, :1], y, resamples=resamples)
    ours, usual = (
        dst.corrected_performance(result, "oob", scores="mse").compute()
        for result in (given, audit(LinearRegression(), X[:, :1], y, 80))
    )
    ratio = (ours["upper"] - ours["lower"]) / (usual["upper"] - usual["lower"])
    assert 0.75 < ratio < 1.5
    assert dst.corrected_performance(given, "optimism")["lower"].isnull().all()


def net_benefit(cut, y, p, weights):
    return np.average((p > cut) * (y - (1 - y) * cut / (1 - cut)), weights=weights)


@pytest.mark.parametrize("method", ["optimism", "oob", ".632"])
def test_curves_are_corrected_step_by_step(risks, method):
    cuts = [0.4, 0.1, risks["original"].values[7, 1]]
    decisions = dst.corrected_decision_curve(risks, cuts, method).compute()
    expected = []
    for cut in cuts:
        everyone = by_loop(risks, lambda y, p, weights, cut=cut: net_benefit(cut, y, 1, weights))
        treated = np.average(risks["original"].values[:, 1] > cut, weights=WEIGHTS)
        luck = treated * (interval(method, *everyone)[0] - everyone[0])
        expected.append(interval(method, *by_loop(risks, partial(net_benefit, cut))) - luck)
    assert_allclose(decisions[INTERVAL].to_dataarray().T, expected)
    assert_allclose(decisions["treat_all"], dst.decision_curve_stability(risks, cuts)["treat_all"])

    def height(at, y, p, weights):
        return smooth_curve(p, y, weights, np.array([at]), least_risk=1 / 600)[0]

    curve = dst.corrected_calibration(risks, method, n_steps=4).compute()
    plain = dst.calibration_stability(risks, n_steps=4).compute()
    assert_allclose(
        curve[["predicted", "apparent"]].to_dataarray(), [plain.predicted, plain.original]
    )
    for step in 1, 2:
        expected = interval(method, *by_loop(risks, partial(height, plain["predicted"][step])))
        assert_allclose(curve[INTERVAL].to_dataarray()[:, step], expected)


def test_a_regression_has_a_corrected_calibration_curve(regression):
    result = audit(Ridge(), *regression).compute()
    curve = dst.corrected_calibration(result, "optimism", n_steps=3).compute()

    def height(y, p, weights):
        return smooth_curve(p, y, weights, curve["predicted"].values[1:2], least_risk=None)[0]

    expected = interval("optimism", *by_loop(result, height))
    assert_allclose(curve[INTERVAL].to_dataarray()[:, 1], expected)


def test_curves_see_through_a_model_that_memorises_noise():
    flips = np.random.default_rng(1).integers(2, size=300)
    result = risk_audit(DecisionTreeClassifier(), X, flips, 20)
    for method in "folds", "oob", ".632+":
        curve = dst.corrected_decision_curve(result, 0.5, method).compute()
        assert curve["apparent"] == pytest.approx(flips.mean()) and abs(curve["corrected"]) < 0.06
    for method in "folds", "oob":
        curve = dst.corrected_calibration(result, method, n_steps=5).compute()
        assert_allclose(curve["corrected"], 0.5, atol=0.1)


@pytest.mark.parametrize(
    "reducer", [dst.corrected_performance, partial(dst.corrected_decision_curve, thresholds=0.3)]
)
def test_a_subgroup_is_a_selection_under_the_method_of_the_whole(models, reducer):
    with no_compute():
        found = reducer(models, by=SEX)
    found = found.compute()
    assert found["method"].dims == () and found["method"] == reducer(models)["method"]
    alone = reducer(models.isel(point=(SEX == "M").values), method=found["method"].item()).compute()
    for name in alone:
        xr.testing.assert_allclose(found[name].sel(group="M", drop=True), alone[name])
    assert found["n_points"].sel(group="M") == (SEX == "M").sum()


def test_subgroups_share_the_steps_of_a_calibration_curve(risks):
    found = dst.corrected_calibration(risks, by=SEX, n_steps=5).compute()
    plain = dst.calibration_stability(risks, by=SEX, n_steps=5).compute()
    assert_allclose(found["predicted"], plain["predicted"])
    assert_allclose(found["apparent"], plain["original"])


@pytest.mark.parametrize(
    "reducer", [dst.corrected_performance, dst.corrected_calibration, dst.corrected_decision_curve]
)
def test_what_cannot_be_validated_is_refused(risks, reducer):
    ward = pd.Series(np.where((Y == 0) & (X[:, 1] > 0.5), "day", "night"), name="ward")
    for options, message in [
        ({"by": ward}, r"'ward=day'.* 0 event"),
        ({"level": 95}, "such as 0.95"),
        ({"method": "best"}, "method must be"),
    ]:
        with pytest.raises(dst.InputError, match=message):
            reducer(risks, **options)


def test_a_reference_is_a_candidate(models, risks):
    with pytest.raises(dst.InputError, match=r"\['full', 'shrunk'\]; got 'ful'"):
        dst.corrected_performance(models, reference="ful")
    with pytest.raises(dst.InputError, match="one model"):
        dst.corrected_performance(risks, reference="full")


def test_a_callables_risks_are_not_taken_for_a_regression():
    options = {"prediction_method": lambda model, X: expit(model.predict(X))}
    result = audit(Ridge(), X, Y, 3, **options)
    with pytest.raises(dst.InputError, match="predicts='risk'"):
        dst.corrected_performance(result)
    found = dst.corrected_performance(result, scores="mse")["apparent"]
    assert_allclose(found, np.mean((result["original"].values - Y) ** 2))
    assert "r2" in dst.corrected_performance(audit(Ridge(), X, X[:, 0], 3, **options))["score"]
