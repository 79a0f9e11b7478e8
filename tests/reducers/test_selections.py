"""Whatever is selected from a result, a reducer is right about it or refuses."""

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from sklearn.datasets import load_wine
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import get_scorer, make_scorer, recall_score, roc_auc_score
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.naive_bayes import GaussianNB

import dask_stability as dst
from tests.helpers import audit

X, Y = load_wine(return_X_y=True)
X = X[:, :2]


def test_subgroups_given_as_labelled_arrays_must_line_up(regression):
    result = audit(Ridge(), *regression)
    is_high = result["outcome"] > 0
    with pytest.raises(dst.InputError, match="another order"):
        dst.summarize(result.sortby("outcome"), by=is_high)
    kept = dst.summarize(result.where(is_high, drop=True))
    xr.testing.assert_allclose(
        kept, dst.summarize(result, by=is_high).sel(group=True, drop=True)[list(kept)]
    )


def test_labels_stay_labels_without_the_other_variables():
    result = audit(GaussianNB(), X, 10.0 * Y)
    changed = np.mean(result["bootstrap"].values != result["original"].values)
    assert changed > 0
    assert_allclose(dst.summarize(result[["bootstrap", "original"]])["mape"], changed)


def test_the_risks_of_selected_classes_add_up():
    members = dst.ensemble_predictions(RandomForestClassifier(6), X, Y.astype(str))
    parts = [dst.ecv_risk(members.sel(classes=chosen)).values for chosen in ("1", ["2", "0"])]
    assert_allclose(sum(parts), dst.ecv_risk(members))


def test_scores_of_reordered_classes_and_of_a_subset():
    result = audit(GaussianNB(), X, Y, 3, prediction_method="predict_proba")
    both = (
        dst.corrected_performance(r, scores="neg_log_loss")
        for r in (result, result.sel(classes=[2, 0, 1]))
    )
    xr.testing.assert_allclose(*both)
    with pytest.raises(dst.InputError, match="class_label"):
        dst.corrected_performance(result.sel(classes=[0, 2]))


@pytest.mark.parametrize("method", ["predict", "predict_proba", "decision_function"])
def test_scorers_see_the_users_own_labels(method):
    y, model = 1 + (Y > 0), LogisticRegression()
    scores = {"recall": make_scorer(recall_score, pos_label=1), "accuracy": "accuracy"}
    scores |= {} if method == "predict" else {"auc": "roc_auc"}
    found = dst.corrected_performance(
        audit(model, X, y, 3, prediction_method=method), scores=scores
    )
    assert_allclose(
        found["apparent"], [get_scorer(s)(model.fit(X, y), X, y) for s in scores.values()]
    )


@pytest.mark.parametrize("score", ["accuracy", "f1", recall_score])
@pytest.mark.parametrize(
    ("model", "method"),
    [
        (FixedThresholdClassifier(LogisticRegression(), threshold=0.1), "predict_proba"),
        (LogisticRegression(), lambda model, X: model.predict_proba(X)[:, 1]),
    ],
)
def test_labels_are_never_guessed(model, method, score):
    result = audit(model, X, (Y > 0) * 1, 3, prediction_method=method)
    risks = LogisticRegression().fit(X, Y > 0).predict_proba(X)[:, 1]
    auc = dst.corrected_performance(result, scores="auc")["apparent"]
    assert_allclose(auc, roc_auc_score(Y > 0, risks))
    with pytest.raises(dst.InputError, match="labels"):
        dst.corrected_performance(result, scores=score).compute()


def test_a_grid_may_replace_a_forest(regression):
    result = audit(RandomForestRegressor(), *regression, param_grid={"estimator": [Ridge()]})
    assert_allclose(result["bootstrap"][0], audit(Ridge(), *regression)["bootstrap"])
