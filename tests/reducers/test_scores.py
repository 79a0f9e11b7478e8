"""What a score is given, which class it is about, and how its rows are weighed."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy.special import logit
from sklearn import metrics
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.tree import DecisionTreeClassifier

import dask_stability as dst
from tests.helpers import audit, patients, risk_audit

X, Y = patients(0)
FATE = np.where(Y, "died", "survived")
WEIGHTS = np.where(Y, 1.0, 8.0)


def logistic(y=Y, n=12, **options):
    return risk_audit(LogisticRegression(), X, y, n, **options)


def apparent(result, score, **options):
    return dst.corrected_performance(result, scores=score, **options)["apparent"].values.item()


@pytest.mark.parametrize(("cv", "method"), [("auto", "folds"), (None, "oob")])
def test_a_forest_on_coin_flips_has_no_skill(cv, method):
    flips = np.random.default_rng(1).integers(2, size=300)
    result = risk_audit(RandomForestClassifier(40), X, flips, cv=cv)
    scores = dst.corrected_performance(result).compute()
    assert scores["method"] == method
    assert scores["corrected"].sel(score="auc") == pytest.approx(0.5, abs=0.1)


def test_one_method_serves_all_candidates_and_resamples_of_another_size_are_not_optimism():
    def method(result, **options):
        return dst.corrected_performance(result, **options)["method"].values.item()

    grid = {"estimator": [LogisticRegression(), DecisionTreeClassifier()]}
    both = risk_audit(None, X, Y, param_grid=grid, cv=None)
    assert (method(both.isel(candidate=0)), method(both)) == ("optimism", "oob")
    assert method(both, scores="brier") == "oob"
    random = np.random.default_rng(0)
    for size, expected in (300, "optimism"), (150, "oob"), (600, "oob"):
        assert method(logistic(resamples=random.integers(300, size=(30, size)))) == expected
    nearly_all = [random.permutation(300)[:290] for _ in range(30)]
    assert method(logistic(resamples=nearly_all)) == "oob"
    same = dst.corrected_performance(logistic(resamples=[np.arange(300)] * 3))
    assert same["corrected"].isnull().all()


def test_least_squares_with_many_predictors_is_not_marked_down_to_its_refits():
    errors = []
    for seed in range(8):
        random = np.random.default_rng(seed)
        features = random.normal(size=(5200, 50))
        y = features[:, :2].sum(axis=1) + 1.4 * random.normal(size=5200)
        truth = Ridge().fit(features[:200], y[:200]).score(features[200:], y[200:])
        scores = dst.corrected_performance(audit(Ridge(), features[:200], y[:200], 60))
        errors.append(scores["corrected"].sel(score="r2").values - truth)
    assert abs(np.mean(errors)) < 0.07  # out of bag, it is -0.26


def test_a_score_that_names_a_class_is_not_read_as_naming_a_code():
    result = logistic()
    truth = metrics.recall_score(Y, result["original_labels"], pos_label=0)
    assert apparent(result, partial(metrics.recall_score, pos_label=0), class_label=0) == truth
    for score in (
        metrics.make_scorer(metrics.recall_score, pos_label=0),
        partial(metrics.recall_score, labels=[0], average="macro"),
    ):
        with pytest.raises(dst.InputError, match="names classes"):
            apparent(result, score, class_label=0)
    shouted = logistic(np.where(Y, "Yes", "no"))
    own = apparent(shouted, lambda y, risk: metrics.roc_auc_score(y, risk))
    assert own == pytest.approx(apparent(shouted, "auc"))


def test_a_metric_of_risks_gets_risks():
    def slope(y, risk):
        design = np.column_stack([np.ones(len(y)), logit(risk)])
        return np.linalg.solve(design.T @ design, design.T @ y)[1]

    def refuses(y, risk):
        raise ValueError("my own fault")

    result = logistic()
    risk = result["original"].values[:, 1]
    assert apparent(result, slope) == pytest.approx(slope(Y, risk))
    assert apparent(result, metrics.mean_absolute_error) == pytest.approx(np.abs(Y - risk).mean())
    assert apparent(result, metrics.f1_score) == pytest.approx(metrics.f1_score(Y, risk > 0.5))
    with pytest.raises(ValueError, match="my own fault"):
        apparent(result, refuses)


@pytest.mark.parametrize("labels", [("healthy", "cancer"), (2, 1), (0, 1)])
def test_pos_label_chooses_the_column(labels):
    result, positive = logistic(np.take(labels, Y)), labels[1]
    truth = metrics.average_precision_score(Y, result["original"].sel(classes=positive))

    def own(y, risk, pos_label=positive):
        return metrics.average_precision_score(y == pos_label, risk)

    scorer = metrics.make_scorer(
        metrics.average_precision_score, response_method="predict_proba", pos_label=positive
    )
    scores = [partial(metrics.average_precision_score, pos_label=positive), own, scorer]
    for score in scores + [metrics.average_precision_score] * (positive == 1):
        assert apparent(result, score) == pytest.approx(truth)


@pytest.mark.parametrize("method", ["predict", "predict_proba", "decision_function"])
def test_scores_of_a_declared_event_are_those_of_zeros_and_ones(method):
    scores = {"recall": "recall", "precision": metrics.precision_score, "accuracy": "accuracy"}
    if method != "predict":
        scores |= {"auc": "auc", "scorer": "average_precision", "metric": metrics.roc_auc_score}
    scores |= {"own": lambda y, p: np.mean(p[y == 1])}
    named, coded = (
        dst.corrected_performance(
            audit(LogisticRegression(), X, y, 4, prediction_method=method, event=event),
            scores=scores,
        )
        for y, event in ((FATE, "died"), (Y, None))
    )
    assert named["classes"] == "died"
    assert_allclose(named["corrected"], coded["corrected"], atol=1e-6)


def test_a_coded_outcome_is_not_silently_compared_with_text():
    with pytest.raises(dst.InputError, match="coded"):
        apparent(logistic(FATE, event="died"), lambda y, risk: risk[y == "died"].sum())


def test_a_decision_curve_does_not_guess_the_event(tmp_path):
    result = logistic(FATE)
    for call in (
        dst.decision_curve_stability,
        partial(dst.classification_instability, thresholds=0.1),
    ):
        with pytest.raises(dst.InputError, match="class_label"):
            call(result)
    for mirrored in (
        dst.classification_instability,
        dst.calibration_stability,
        dst.corrected_performance,
    ):
        assert mirrored(result)["classes"] == "survived"
    page = dst.write_report(result, tmp_path / "report.html").read_text("utf-8")
    assert page.count("<figcaption>The benefit of acting") == 2
    with pytest.raises(dst.InputError, match="event must be one of"):
        logistic(FATE, event="dead")
    with pytest.raises(dst.InputError, match="continuous"):
        audit(Ridge(), X, Y, event=1)


ORDERED = pd.Categorical(FATE, ["survived", "died"], ordered=True)


@pytest.mark.parametrize(
    ("y", "event"),
    [
        (Y, None),
        (Y > 0, None),
        (np.where(Y, "Yes", "no"), None),
        (ORDERED, None),
        (pd.Series(ORDERED), None),
        (FATE, "died"),
        (1 - Y, 0),
        (np.where(Y, "b", np.resize(["a", "c"], 300)), "b"),
    ],
)
def test_the_event_is_known_and_stored(y, event, tmp_path):
    logistic(y, 3, event=event, store=tmp_path)
    for result in logistic(y, 3, store=tmp_path), dst.open_predictions(tmp_path):
        curve = dst.decision_curve_stability(result, 0.2)
        assert curve["treat_all"].values.item() == pytest.approx(Y.mean() - (1 - Y.mean()) / 4)


def test_class_label_overrides_the_event():
    curve = dst.decision_curve_stability(logistic(FATE, event="died"), 0.5, class_label="survived")
    assert curve["treat_all"].values.item() == pytest.approx(1 - 2 * Y.mean())
    assert curve["classes"] == "survived" and "event" not in curve.coords


def test_weights_reach_scores_and_curves(tmp_path):
    logistic(sample_weight=WEIGHTS, store=tmp_path)
    result = dst.open_predictions(tmp_path)
    risk = result["original"].values[:, 1]
    truth = metrics.brier_score_loss(Y, risk, sample_weight=WEIGHTS)
    assert apparent(result, "brier") == pytest.approx(truth)
    treat_all = dst.decision_curve_stability(result, [0.1])["treat_all"].values.item()
    assert treat_all == pytest.approx(np.average(Y - (1 - Y) / 9, weights=WEIGHTS))
    curves = dst.calibration_stability(result, n_steps=5000).compute()
    smooth = np.interp(risk, curves["predicted"], curves["original"])
    assert np.average(smooth - Y, weights=WEIGHTS) == pytest.approx(0, abs=1e-3)
    with pytest.raises(dst.InputError, match="sample_weight"):
        apparent(result, lambda y, risk: risk.mean())


@pytest.mark.parametrize("method", ["optimism", "oob", ".632+"])
@pytest.mark.parametrize("kind", ["risk", "classes", "labels", "numbers"])
def test_whole_weights_equal_repeated_rows(kind, method):
    weights = np.random.default_rng(0).integers(4, size=300)
    result, scores = {
        "risk": lambda: (logistic(n=5), None),
        "classes": lambda: (logistic(Y + (X[:, 1] > 0), 5), ["brier", "accuracy"]),
        "labels": lambda: (audit(LogisticRegression(), X, FATE, 5), None),
        "numbers": lambda: (audit(Ridge(), X[:, 1:], X[:, 0] + X[:, 1], 5), None),
    }[kind]()
    if kind == "risk" and method != ".632+":
        scores = ["auc", "calibration_slope", "neg_log_loss", metrics.f1_score]
    weighted = result.assign_coords(sample_weight=("point", weights))
    repeated = result.isel(point=np.repeat(np.arange(300), weights))
    found = (dst.corrected_performance(r, method, scores=scores) for r in (weighted, repeated))
    xr.testing.assert_allclose(*(f[["apparent", "corrected", "standard_error"]] for f in found))


def test_out_of_bag_rows_of_one_class_are_left_out():
    rare = np.isin(np.arange(80), np.argsort(X[:80, 0])[-4:]).astype(int)
    result = risk_audit(LogisticRegression(), X[:80], rare, 60)
    rows = zip(result["bootstrap"].values[..., 1], result["counts"].values == 0, strict=True)
    truth = [
        metrics.balanced_accuracy_score(rare[out], p[out] > 0.5)
        for p, out in rows
        if rare[out].any()
    ]
    names = ["balanced_accuracy", "neg_log_loss", "auc", "recall", metrics.accuracy_score]
    scores = dst.corrected_performance(result, "oob", scores=names).compute()
    assert scores["corrected"][0] == pytest.approx(np.mean(truth))
    assert scores["n_refits_used"].values.tolist() == [len(truth)] * 4 + [60] and len(truth) < 60


def test_risks_of_zero_and_one_do_not_decide_a_slope():
    result = risk_audit(RandomForestClassifier(20), X, Y, 10, cv=None)
    slopes = []
    for risk, unseen in zip(
        result["bootstrap"].values[..., 1], result["counts"].values == 0, strict=True
    ):
        odds = logit(np.clip(risk[unseen], 1 / 600, 599 / 600))[:, None]
        fit = LogisticRegression(solver="newton-cholesky", tol=1e-10).fit(1e5 * odds, Y[unseen])
        slopes.append(1e5 * fit.coef_.item())  # on that scale the penalty is nothing
    found = dst.corrected_performance(result, scores="calibration_slope")["corrected"]
    assert found.values.item() == pytest.approx(np.mean(slopes), rel=1e-4)
