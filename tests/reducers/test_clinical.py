"""The clinical reducers and internal validation, against direct computation."""

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import expit, logit
from sklearn import metrics
from sklearn.datasets import load_wine
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier

import dask_stability as dst
from tests.helpers import audit


@pytest.fixture
def risks(binary):
    result = audit(LogisticRegression(), *binary, 15, prediction_method="predict_proba")
    return result.chunk(refit=4, point=30)


def unpacked(result):
    yes = result.sel(classes="yes")
    return yes["bootstrap"].values, yes["original"].values, yes["outcome"].values == "yes"


def test_intervals_crossings_and_net_benefit(risks):
    refits, original, y = unpacked(risks)
    interval = dst.instability_interval(risks, 0.9).sel(classes="yes")
    assert_allclose(
        [interval["lower"], interval["upper"]], np.quantile(refits, [0.05, 0.95], axis=0)
    )
    crossed = (refits > 0.3) != (original > 0.3)
    found = dst.classification_instability(risks, [0.3, 0.6]).sel(threshold=0.3)
    assert_allclose(found["classification_instability"], crossed.mean(axis=0))
    assert_allclose(found["standard_error"], crossed.mean(axis=1).std(ddof=1) / np.sqrt(15))
    curves = dst.decision_curve_stability(risks).sel(threshold=0.2)
    assert_allclose(curves["bootstrap"], ((refits > 0.2) * np.where(y, 1, -0.25)).mean(axis=1))
    assert_allclose(curves["treat_all"], y.mean() - (1 - y.mean()) / 4)


def test_calibration_curves_recover_a_known_miscalibration():
    random = np.random.default_rng(0)
    truth = random.uniform(0.05, 0.95, 40_000)
    models = np.array([truth, expit(2 * logit(truth))])
    both = np.stack([1 - models, models], axis=-1)
    variables = {
        "bootstrap": (("refit", "point", "classes"), both),
        "original": (("point", "classes"), both[0]),
    }
    variables |= {
        "outcome": ("point", random.random(40_000) < truth),
        "metric": "probability_vector",
    }
    curves = dst.calibration_stability(xr.Dataset(variables, {"classes": [False, True]})).compute()
    assert_allclose(curves["original"], curves["predicted"], atol=0.015)
    assert_allclose(curves["bootstrap"][1], expit(logit(curves["predicted"]) / 2), atol=0.015)


def recalibration(y, p, weights):
    def loss(coef):
        return metrics.log_loss(y, expit(coef[0] + coef[1] * logit(p)), sample_weight=weights)

    return minimize(loss, [0, 1], tol=1e-9).x


def test_optimism_is_harrells(risks):
    refits, original, y = unpacked(risks)

    def scores(p, weights=None):
        auc, brier = (
            f(y, p, sample_weight=weights)
            for f in (metrics.roc_auc_score, metrics.brier_score_loss)
        )
        return np.array([auc, brier, *recalibration(y, p, weights)])

    gaps = np.array(
        [scores(p, w) - scores(p) for p, w in zip(refits[:5], risks["counts"].values, strict=False)]
    )
    found = dst.corrected_performance(risks.isel(refit=slice(5)))
    assert_allclose(found["corrected"], scores(original) - gaps.mean(axis=0), atol=1e-5)
    assert_allclose(found["standard_error"], gaps.std(axis=0, ddof=1) / np.sqrt(5), atol=1e-5)


def test_out_of_bag_methods_are_efrons_and_leave_out_unseen_rows(regression):
    X, y = regression
    result = audit(Ridge(), X, y, 4).chunk(point=30)
    losses, unseen = (result["bootstrap"].values - y) ** 2, result["counts"].values == 0
    used, original = unseen.any(axis=0), result["original"].values
    oob = np.mean((losses * unseen).sum(axis=0)[used] / unseen.sum(axis=0)[used])
    apparent, uninformed = np.mean((original - y) ** 2), np.mean((original[:, None] - y) ** 2)
    weight = 0.632 / (1 - 0.368 * (oob - apparent) / (uninformed - apparent))
    for method, share in ("oob", 1), (".632", 0.632), (".632+", weight):
        found = dst.corrected_performance(result, method).sel(score="mse")
        assert_allclose(found["corrected"], (1 - share) * apparent + share * oob)
        assert found["n_never_out_of_bag"] == (~used).sum() > 0


def test_632_plus_sees_through_a_model_that_memorises_noise():
    random = np.random.default_rng(0)
    result = audit(
        KNeighborsClassifier(1), random.normal(size=(600, 3)), random.integers(2, size=600), 30
    )
    plain, plus = (
        float(dst.corrected_performance(result, m)["corrected"][0]) for m in (".632", ".632+")
    )
    assert (plain, plus) == pytest.approx((0.684, 0.5), abs=0.04)  # Efron and Tibshirani's example


def test_scikit_learn_metrics_and_scorers_agree_with_the_built_in_scores(risks):
    scores = {
        "auc": "auc",
        "metric": metrics.roc_auc_score,
        "scorer": "roc_auc",
        "accuracy": "accuracy",
        "labels": metrics.accuracy_score,
    }
    found = dst.corrected_performance(risks, scores=scores)["corrected"].values
    assert_allclose(found, found[[0, 0, 0, 3, 3]])
    X, y = load_wine(return_X_y=True)
    wine = audit(GaussianNB(), X[:, :2], y, prediction_method="predict_proba")
    ours, theirs = dst.corrected_performance(wine, scores=["brier", "neg_brier_score"])[
        "corrected"
    ].values
    assert ours == pytest.approx(-theirs)


def test_what_does_not_apply_says_what_is_missing(binary):
    X, y = load_wine(return_X_y=True)
    wine = audit(GaussianNB(), X, y, 3, prediction_method="predict_proba")
    elsewhere = audit(
        GaussianNB(), *binary, 3, prediction_method="predict_proba", X_eval=binary[0][:9]
    )
    for call, message in [
        (lambda: dst.calibration_stability(elsewhere), "y_eval"),
        (
            lambda: dst.corrected_performance(
                elsewhere.assign(outcome=elsewhere["original_labels"])
            ),
            "whether its points are new rows",
        ),
        (lambda: dst.decision_curve_stability(wine), "class_label"),
        (lambda: dst.classification_instability(wine, 10, class_label=0), "0.1 for 10%"),
        (lambda: dst.instability_interval(audit(GaussianNB(), X, y, 3)), "predict_proba"),
        (lambda: dst.instability_interval(wine, "95%"), "such as 0.95"),
        (lambda: dst.summarize(wine, by=[1, 2]), "by has 2 rows"),
        (lambda: dst.corrected_performance(wine, scores="auc"), "scores may name"),
    ]:
        with pytest.raises(dst.InputError, match=message):
            call()
