"""Cox regression is scikit-survival's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from tests.audit import test_competing_risks as competing
from tests.audit.test_censored import cohort
from tests.helpers import audit, resample
from tests.kernels.helpers import both_engines

pytestmark = pytest.mark.slow


@pytest.fixture
def cox():
    return pytest.importorskip("sksurv.linear_model").CoxPHSurvivalAnalysis


@pytest.mark.parametrize("ties", ["breslow", "efron"])
@pytest.mark.parametrize("alpha", [0, 3.0, np.array([0, 50.0])])
def test_tied_times_and_penalties(cox, ties, alpha):
    X, y = cohort()
    X["age"] = 60 + 12 * X["age"]
    fast, own = both_engines(cox(alpha, ties=ties), X, y, "cox", horizon=4, X_eval=X[::2])
    assert_allclose(fast["bootstrap"], own["bootstrap"], atol=1e-9)


@pytest.mark.parametrize("ties", ["breslow", "efron"])
@pytest.mark.parametrize("n_causes", [1, 2, 3])
def test_each_cause_and_each_horizon(cox, ties, n_causes):
    X, y = competing.cohort(n_causes=n_causes)
    options = {"horizon": [5, 1, 2.5], "event": 1, "record": "coefficients"}
    fast, own = both_engines(cox(ties=ties), X, y, "cox", 4, **options)
    for name in "bootstrap", "coefficients":
        assert_allclose(fast[name], own[name], atol=1e-7)


def test_a_cause_that_a_resample_lacks_has_no_hazard_there(cox):
    X, y = competing.cohort()
    rows = [np.flatnonzero(y["status"] != 2), resample(0, len(y))]
    fast, own = both_engines(cox(), X, y, "cox", horizon=4, event=1, resamples=rows)
    assert_allclose(fast["bootstrap"], own["bootstrap"], atol=1e-8)
    alone = audit(cox(), X, y.assign(status=y["status"] == 1), horizon=4, resamples=rows)
    assert_allclose(fast["bootstrap"][0], alone["bootstrap"][0], atol=1e-12)


def test_behind_a_pipeline_with_gaps_and_text(cox):
    X, y = cohort(200)
    X = X.assign(age=X["age"].mask(X.index % 7 == 0), site=np.array(list("abc"))[X.index % 3])
    columns = make_column_transformer(
        (SimpleImputer(), ["age", "smokes"]), (OneHotEncoder(drop="first"), ["site"])
    )
    model = make_pipeline(columns, StandardScaler(), cox())
    fast, own = both_engines(model, X, y, "prepared+cox", horizon=4)
    assert_allclose(fast["bootstrap"], own["bootstrap"], atol=1e-9)


def test_follow_up_that_ends_before_the_horizon_leaves_the_curve_level(cox):
    X, y = cohort()
    rows = [resample(0, 150), np.flatnonzero(y["years"] < 6)]
    fast, own = both_engines(cox(), X, y, "cox", horizon=7, resamples=rows)
    assert_allclose(fast["bootstrap"], own["bootstrap"], atol=1e-9)
    assert_allclose(
        own["bootstrap"][1], audit(cox(), X, y, horizon=5, resamples=rows)["bootstrap"][1]
    )


@pytest.mark.filterwarnings("ignore")
def test_a_rare_predictor_gets_the_estimators_own_figures_and_failures(cox):
    X, y = cohort(120)
    carriers = np.r_[np.flatnonzero(y["died"])[:2], np.flatnonzero(~y["died"])[:1]]
    X["rare"] = np.isin(X.index, carriers) * 1.0
    rows = [np.arange(120) // 2 * 2, *(resample(index, 120) for index in range(30))]
    rows[0] = np.r_[carriers, rows[0]]
    rows.append(np.setdiff1d(np.arange(120), carriers))
    fast, own = both_engines(
        cox(), X, y, "cox", horizon=4, resamples=rows, on_error="skip", most_left=1
    )
    assert fast.attrs["failures"] == own.attrs["failures"] != []
    assert_allclose(fast["bootstrap"], own["bootstrap"], atol=1e-5)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("early", [{"n_iter": 2}, {"tol": 0.01}])
def test_a_model_that_stops_short_of_the_optimum_is_left_to_the_estimator(cox, early):
    found = audit(cox(**early), *cohort(), horizon=4)
    assert found.attrs["engine"] == "sklearn"
    assert next(iter(early)) in found.attrs["engine_reason"]
