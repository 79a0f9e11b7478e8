"""LightGBM, XGBoost and imbalanced-learn, the real ones. They come with the ``dev`` extra."""

import json
from importlib import import_module

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.metrics import brier_score_loss
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import dask_stability as dst
from tests.helpers import audit, patients, resample, risk_audit

pytestmark = pytest.mark.slow
X, Y = patients(0, 200)


@pytest.mark.parametrize("setting", [{}, {"n_jobs": -1}, {"num_threads": 8}])
def test_lightgbm_keeps_to_one_thread_however_deep_it_lies(setting):
    model = import_module("lightgbm").LGBMRegressor(n_estimators=1, verbose=-1, **setting)
    search = GridSearchCV(make_pipeline(model), {"lgbmregressor__max_depth": [2]}, cv=2)

    def threads(fitted, X):
        return np.full(len(X), fitted.best_estimator_[-1].booster_.params["num_threads"])

    assert (audit(search, X, Y, 3, prediction_method=threads)["bootstrap"].values == 1).all()


def test_xgboost_keeps_to_one_thread():
    def threads(fitted, X):
        config = json.loads(fitted.get_booster().save_config())
        return np.full(len(X), int(config["learner"]["generic_param"]["nthread"]))

    model = import_module("xgboost").XGBRegressor(n_estimators=1, n_jobs=8)
    assert (audit(model, X, Y, 3, prediction_method=threads)["bootstrap"].values == 1).all()


@pytest.mark.parametrize("settings", [{}, {"objective": "multi:softprob", "num_class": 3}])
def test_xgboost_may_lack_a_middle_class(settings):
    plain = import_module("xgboost").XGBClassifier(n_estimators=3)
    model = make_pipeline(StandardScaler(), clone(plain).set_params(**settings))
    labels = np.where(np.arange(200) < 1, 1, 2 * Y)
    risks, said = risk_audit(model, X, labels, 8), audit(model, X, labels, 8)
    lacking = np.flatnonzero(risks["counts"].values[:, 0] == 0)
    assert len(lacking) == risks["n_refits_lacking_class"] > 0
    rows = resample(lacking[0], 200)
    own = make_pipeline(StandardScaler(), plain).fit(X[rows], Y[rows]).predict_proba(X)
    assert_allclose(risks["bootstrap"][lacking[0]], np.insert(own, 1, 0, axis=1))
    assert_allclose(said["bootstrap"][lacking[0]], 2 * own.argmax(axis=1))


@pytest.mark.parametrize(
    "name",
    ["BalancedRandomForestClassifier", "BalancedBaggingClassifier", "EasyEnsembleClassifier"],
)
def test_a_balanced_ensemble_is_tuned_to_its_test_risk(name):
    ensemble = getattr(import_module("imblearn.ensemble"), name)(n_estimators=20, random_state=0)
    search = dst.EnsembleSearchCV(ensemble).fit(*patients(0, 1000))
    points, outcomes = patients(1, 5000)
    truth = brier_score_loss(outcomes, search.predict_proba(points)[:, 1])
    assert -search.best_score_ == pytest.approx(truth, rel=0.12)


def test_a_forest_that_hides_its_draws_has_no_out_of_bag_estimate():
    forest = import_module("imblearn.ensemble").BalancedRandomForestClassifier(9)
    with pytest.raises(dst.InputError, match="does not show which rows"):
        dst.EnsembleSearchCV(forest, cv="ecv").fit(X, Y)
    with pytest.raises(dst.InputError, match="out of bag"):
        dst.ecv_risk(dst.ensemble_predictions(forest, X, Y)).compute()
