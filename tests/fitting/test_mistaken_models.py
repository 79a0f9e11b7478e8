"""Models that are not what an audit would take them for."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import BaggingClassifier, VotingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import dask_stability as dst
from dask_stability.fitting.checks import RiskSummary
from tests.audit.test_censored import by_smoking, cohort
from tests.helpers import audit, patients, resample, risk_audit

pytestmark = pytest.mark.usefixtures("serial")
X, Y = patients(0)
FROZEN = FrozenEstimator(LogisticRegression().fit(*patients(1)))


def logistic(column, **options):
    return dst.FunctionModel(
        lambda X, y, sample_weight=None: LogisticRegression().fit(X, y, sample_weight),
        lambda fitted, X: fitted.predict_proba(X)[:, column],
        "risk",
        **options,
    )


@pytest.mark.parametrize("options", [{}, {"X_eval": X[:1]}, {"groups": np.arange(300) // 3}])
def test_risks_of_the_other_class_are_refused(options):
    with pytest.raises(dst.InputError, match=r"other class.*AUC is 0\.[12]"):
        audit(logistic(0), X, Y, **options)


def test_a_weak_models_reversal_shows_in_its_mean_risk():
    with pytest.raises(dst.InputError, match="other class"):
        audit(logistic(0), X[:, 1:], Y)


def test_the_event_may_be_the_first_label():
    y = np.where(Y, "dead", "well")
    assert audit(logistic(0, event="dead"), X, y, 2).sizes["refit"] == 2
    with pytest.raises(dst.InputError, match="other class"):
        dst.stability_curve(logistic(1, event="dead"), X, y, random_state=0)


def test_rows_of_no_weight_and_other_populations_are_no_evidence():
    weights = np.arange(300) < 60
    y = np.where(weights, Y, 1 - Y)
    assert audit(logistic(1), X, y, 2, sample_weight=weights * 1e3).sizes["refit"] == 2
    assert audit(logistic(1), X, Y, 2, X_eval=-X, y_eval=Y).sizes["refit"] == 2


@pytest.mark.slow
def test_a_statsmodels_formula_on_booleans_is_refused():
    sm = pytest.importorskip("statsmodels.api")
    model = dst.FunctionModel(
        lambda X, y: sm.formula.glm("y ~ x", X.assign(y=y), family=sm.families.Binomial()).fit(),
        lambda fitted, X: fitted.predict(X),
        "risk",
    )
    with pytest.raises(dst.InputError, match="statsmodels"):
        audit(model, pd.DataFrame({"x": X[:, 0]}), Y == 1)


def test_survival_in_place_of_risk_is_refused():
    survival = by_smoking(4).set_params(predict=lambda risks, X: 1 - risks[X["smokes"]])
    with pytest.raises(dst.InputError, match="chance of surviving"):
        audit(survival, *cohort(600), horizon=4)


def test_the_evidence_has_the_weighted_auc():
    risks, weights = X[:, 0].round(), np.arange(300.0) % 4
    found = RiskSummary.of(risks, Y, weights=weights, clusters=np.arange(300))
    assert found.auc == pytest.approx(roc_auc_score(Y, risks, sample_weight=weights))


@pytest.mark.parametrize(("n_clusters", "size"), [(12, 1), (200, 1), (20, 30)])
def test_a_useless_score_is_not_taken_for_a_reversed_one(n_clusters, size):
    random, clusters = np.random.default_rng(0), np.arange(n_clusters).repeat(size)
    events = clusters % 4 == 0
    for _ in range(300):
        risks, weights = random.beta(2, 6, n_clusters), random.lognormal(size=n_clusters)
        found = RiskSummary.of(
            risks[clusters], events, weights=weights[clusters], clusters=clusters
        )
        assert not found.shows_reversal


@pytest.mark.parametrize(
    "model",
    [
        FROZEN,
        {"fitted": LogisticRegression(), "frozen": FROZEN},
        make_pipeline(FunctionTransformer(), FrozenEstimator(StandardScaler().fit(X)), FROZEN),
        make_pipeline(SimpleImputer(), FROZEN),  # with nothing to impute
        FixedThresholdClassifier(FROZEN),
        VotingClassifier([("a", FROZEN), ("b", FROZEN)], voting="soft"),
        make_pipeline(StandardScaler(), FROZEN),
        BaggingClassifier(FROZEN, 2),
    ],
)
def test_a_frozen_model_is_not_called_perfectly_stable(model):
    with pytest.raises(dst.InputError, match=r"FrozenEstimator.*pass its \.estimator"):
        risk_audit(model, X, Y, 3)


def test_a_frozen_model_has_no_curve_and_no_place_on_a_frontier():
    with pytest.raises(dst.InputError, match="FrozenEstimator"):
        dst.stability_curve(FROZEN, X, Y, random_state=0)
    with pytest.raises(dst.InputError, match="FrozenEstimator"):
        dst.stability_frontier({"frozen": FROZEN}, None, X, Y, random_state=0)


@pytest.mark.parametrize(
    "model",
    [
        make_pipeline(FrozenEstimator(StandardScaler().fit(X)), LogisticRegression()),
        CalibratedClassifierCV(FROZEN),
    ],
)
def test_a_procedure_with_a_frozen_part_is_audited(model):
    assert dst.summarize(risk_audit(model, X, Y, 3))["mape"] > 0.005


@pytest.mark.slow
@pytest.mark.parametrize("n_classes", [2, 3, 6])
def test_the_coefficients_of_a_linear_booster_are_under_their_own_features(n_classes):
    model = pytest.importorskip("xgboost").XGBClassifier(
        booster="gblinear", updater="coord_descent", n_estimators=20, n_jobs=1
    )
    y, rows = pd.qcut(X[:, 1] + X[:, 2], n_classes, labels=False), resample(1, 300)
    gapped = np.where(X > 2, np.nan, X)
    found = risk_audit(model, gapped, y, 2, record="coefficients")["coefficients"].sel(refit=1)
    corners = np.vstack([np.zeros(6), np.eye(6)])
    margins = model.fit(gapped[rows], y[rows]).predict(corners, output_margin=True)
    assert_allclose(found, margins[1:] - margins[0], atol=1e-4)


class OnlyChances:
    def __init__(self, order=1):
        self.order = order

    def fit(self, X, y):
        self.inner = LogisticRegression().fit(X, y)
        self.classes_, self.coef_ = self.inner.classes_, self.inner.coef_[:, :: self.order]

    def predict_proba(self, X):
        return self.inner.predict_proba(X)


class WithMargins(OnlyChances):
    def decision_function(self, X):
        return self.inner.decision_function(X)


class Backwards(Ridge):
    def predict(self, X):
        return super().predict(X[:, ::-1])


@pytest.mark.parametrize("kind", [OnlyChances, WithMargins])
@pytest.mark.parametrize("y", [Y, Y + (X[:, 1] > 0)])
def test_coefficients_must_give_a_classifiers_predictions(kind, y):
    assert "coefficients" in risk_audit(kind, X, y, 2, record="coefficients")
    with pytest.raises(dst.InputError, match="does not match its predictions"):
        risk_audit(kind(order=-1), X, y, 2, record="coefficients")


def test_coefficients_must_give_a_regressors_predictions_through_any_link():
    assert "coefficients" in audit(PoissonRegressor(), X, Y, 2, record="coefficients")
    with pytest.raises(dst.InputError, match="does not match its predictions"):
        audit(Backwards(), X, Y, 2, record="coefficients")
