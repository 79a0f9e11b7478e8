"""Models that copies of a row would mislead get half-samples; all others keep the bootstrap."""

import pickle
import shutil

import dask
import numpy as np
import pytest
import sklearn
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import (
    GradientBoostingClassifier,
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
    VotingClassifier,
)
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LassoCV, LogisticRegression, Ridge, RidgeCV, SGDClassifier
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

import dask_stability as dst
from dask_stability.fitting.copies import known_leaks, may_leak
from dask_stability.study.disclosure import public
from tests import leaky_models
from tests.data import leaky_calls
from tests.helpers import Probe, audit, contents, fits, patients, risk_audit
from tests.leaky_models import backward_selection, in_a_function, neighbours, sample, tuned

pytestmark = [pytest.mark.thorough, pytest.mark.usefixtures("serial")]
UNCHANGED = {"scale__copy": [True]}
HALF_OF_ROWS = "half-samples of rows"
Boosting = HistGradientBoostingClassifier


def stopping(**options):
    return Boosting(max_iter=3, early_stopping=True, **options)


def scaled(model):
    return Pipeline([("scale", StandardScaler()), ("model", model)])


@pytest.mark.parametrize(
    ("model", "n_rows", "leaks"),
    [
        (Boosting(), 10_000, False),
        (Boosting(), 10_001, True),
        (Boosting(early_stopping=False), 10_001, False),
        (stopping(), 100, True),
        (stopping(validation_fraction=None), 100, False),  # which holds no rows out
        (GradientBoostingClassifier(), 100, False),
        (scaled(GradientBoostingClassifier(n_iter_no_change=3)), 100, True),
        (SGDClassifier(), 100, False),
        (VotingClassifier([("a", SGDClassifier(early_stopping=True))]), 100, True),
        (CalibratedClassifierCV(FrozenEstimator(stopping())), 100, False),
        (GridSearchCV(scaled(Boosting()), {"model__early_stopping": [False, True]}), 100, True),
        (GridSearchCV(scaled(stopping()), {"model__early_stopping": [False]}), 100, False),
        (GridSearchCV(stopping(), [{"early_stopping": [False]}, {"max_depth": [2]}]), 100, True),
        (GridSearchCV(GradientBoostingClassifier(), {"n_iter_no_change": [None, 2]}), 100, True),
        (GridSearchCV(SGDClassifier(), {"n_iter_no_change": [2, 5]}), 100, False),
        (GridSearchCV(scaled(None), {"model": [LogisticRegression(), stopping()]}), 100, True),
        (GridSearchCV(LassoCV(), {"cv": [3, 5]}), 100, False),
        (RandomizedSearchCV(LassoCV(), {"cv": stats.randint(3, 6)}), 100, True),
    ],
)
def test_parts_that_hold_rows_out_are_known_wherever_they_are_set(model, n_rows, leaks):
    assert bool(known_leaks(public(model), n_rows=n_rows, method="predict_proba")) == leaks
    assert not may_leak(model)


@pytest.mark.skipif("probability" not in SVC().get_params(), reason="SVC no longer calibrates")
def test_the_probabilities_of_an_svc_count_only_where_they_are_used():
    def leaks(model, method):
        return bool(known_leaks(public(model), n_rows=100, method=method))

    model = scaled(SVC(probability=True))
    assert leaks(model, "predict_proba") and not leaks(model, "predict")
    assert leaks(VotingClassifier([("svc", model)], voting="soft"), "predict")


def test_only_code_that_learns_from_the_rows_is_tried():
    assert may_leak(scaled(Probe())) and may_leak(in_a_function(neighbours(3)))
    assert not may_leak(make_pipeline(FunctionTransformer(lambda X: X), Ridge()))


@pytest.mark.parametrize("n_rows", [40, 41])
def test_a_half_sample_is_half_of_the_rows(n_rows):
    X, y = patients(0, n_rows)
    result = audit(Ridge(), X, y, 400, resampling="halves")
    counts = result["counts"].values
    assert counts.max() == 1 and (counts.sum(axis=1) == 20).all()
    assert stats.binomtest(int(counts[:, -1].sum()), 400, 20 / n_rows).pvalue > 0.001
    assert_allclose(
        result["bootstrap"][7], Ridge().fit(X[counts[7] > 0], y[counts[7] > 0]).predict(X)
    )


def test_half_samples_keep_clusters_whole_and_strata_in_proportion():
    groups = np.arange(180) // 3
    strata = np.where(groups < 20, "small", "large")
    result = audit(Ridge(), *patients(0, 180), resampling="halves", groups=groups, strata=strata)
    counts = result["counts"].values.reshape(12, 60, 3)
    assert result.attrs["resampling"] == "half-samples of clusters in strata"
    assert not np.ptp(counts, axis=2).any()
    assert (counts[:, :20, 0].sum(axis=1) == 10).all() and (counts.sum(axis=(1, 2)) == 90).all()


def test_a_half_sample_with_one_class_is_drawn_again():
    X, y = patients(0, 30)[0], np.arange(30) < 1
    result = risk_audit(LogisticRegression(), X, y, 100, resampling="halves")
    assert result["counts"][:, 0].all() and 60 < result["n_rejected_resamples"] < 150


@pytest.mark.parametrize("at_new_points", [False, True])
def test_half_samples_vary_as_least_squares_does_by_its_closed_form(at_new_points):
    random = np.random.default_rng(0)
    X, new = random.normal(size=(2, 2000, 5))
    y = X[:, 0] + 3 * random.normal(size=2000)
    result = audit(
        Ridge(1e-9), X, y, 400, resampling="halves", X_eval=new if at_new_points else None
    )
    variance = 9 * (1 + np.sum((new if at_new_points else X) ** 2, axis=1)) / 2000
    summary = dst.summarize(result)
    assert summary["instability_mean"] == pytest.approx(variance.mean(), rel=0.1)
    assert summary["mape"] == pytest.approx(np.sqrt(2 * variance / np.pi).mean(), rel=0.06)


def test_at_new_points_halves_are_compared_with_their_mean_but_curves_keep_the_original(tmp_path):
    (X, y), (new, outcomes) = patients(0), patients(1)
    options = {"X_eval": new, "y_eval": outcomes, "store": tmp_path / "s"}
    result = risk_audit(stopping(), X, y, **options)
    risks = result["bootstrap"].sel(classes=1).values
    by_hand = np.abs(risks - risks.mean(axis=0)).mean() * np.sqrt(40 / 39)
    for same in result, dst.open_predictions(tmp_path / "s"), result[["bootstrap", "original"]]:
        assert dst.summarize(same.isel(point=slice(None)))["mape"] == pytest.approx(by_hand)
    treated = result["original"].sel(classes=1).values > 0.25
    benefit = np.mean(treated * (outcomes - 0.25) / 0.75)
    assert dst.decision_curve_stability(result, [0.25])["original"] == pytest.approx(benefit)
    page = dst.write_report(result, tmp_path / "r.html").read_text("utf-8")
    assert "40 half-samples" in page and "would leak into early stopping" in page


def test_half_samples_get_folds_or_else_out_of_bag_scores():
    result = risk_audit(LogisticRegression(), *patients(0), resampling="halves")
    assert dst.corrected_performance(result)["method"] == "folds"
    result = risk_audit(LogisticRegression(), *patients(0), resampling="halves", cv=None)
    assert dst.corrected_performance(result)["method"] == "oob"
    for method in "optimism", ".632", ".632+":
        with pytest.raises(dst.InputError, match="half-samples"):
            dst.corrected_performance(result, method)


@pytest.mark.parametrize("engine", ["auto", "sklearn"])
def test_a_half_sample_stops_early_if_all_rows_would(engine):
    X, y = sample(10_002, 0)
    model = HistGradientBoostingRegressor(max_iter=30, max_depth=2, learning_rate=1, random_state=0)
    result = audit(model, X[:, :2], y, 2, engine=engine)
    assert result.attrs["engine"] == {"auto": "histogram-boosting", "sklearn": "sklearn"}[engine]
    rebuilt = pickle.loads(pickle.dumps(dst.rebuild_refit(model, X[:, :2], y, result, 1)))
    assert type(rebuilt) is type(model) and rebuilt.n_iter_ < 30


def test_a_half_sample_does_not_stop_early_where_the_originals_folds_would_not():
    def stopped(fitted, X):
        return np.full(len(X), fitted.calibrated_classifiers_[0].estimator.do_early_stopping_)

    model = CalibratedClassifierCV(Boosting(max_iter=1), cv=2)
    result = audit(model, *sample(10_002, 0), 2, prediction_method=stopped)
    assert not result["original"].any() and not result["bootstrap"].any()


@pytest.mark.parametrize(
    "groups",
    [None, pytest.param(np.arange(120) // 3, marks=pytest.mark.slow)],
    ids=["rows", "clusters"],
)
@pytest.mark.parametrize(
    ("step", "cv"),
    [
        (CalibratedClassifierCV(DecisionTreeClassifier(random_state=0)), 3),
        (RidgeCV(np.logspace(0, 3, 7), cv=2), None),
        (RidgeCV([1, 30, 1000]), 2),
    ],
)
def test_folds_that_a_grid_sets_are_as_those_that_the_step_sets(step, cv, groups):
    method = "predict" if isinstance(step, RidgeCV) else "predict_proba"
    options = {"groups": groups, "prediction_method": method, "record": "best_params"}
    by_grid, by_step = (
        audit(GridSearchCV(scaled(model), grid, cv=2), *patients(0, 120), 2, **options)
        for model, grid in [(step, {"model__cv": [cv]}), (clone(step).set_params(cv=cv), UNCHANGED)]
    )
    assert by_grid.attrs["resampling"] == by_step.attrs["resampling"]
    assert_allclose(by_grid["bootstrap"], by_step["bootstrap"])
    assert_array_equal(by_grid["best_params"].sel(parameter="model__cv"), [cv, cv])


TUNED = in_a_function(tuned(map(neighbours, (1, 5, 25))))


@pytest.mark.parametrize("method", ["predict", "predict_proba"])
@pytest.mark.parametrize("X_eval", [None, sample(1, 9)[0]], ids=["training rows", "one new row"])
def test_a_trial_finds_a_function_that_tunes_itself(method, X_eval):
    options = {"prediction_method": method, "X_eval": X_eval}
    result = audit(TUNED, *sample(200, 0), 25, **options)
    assert (
        result.attrs["resampling"] == HALF_OF_ROWS and "trial" in result.attrs["halves_chosen_for"]
    )
    xr.testing.assert_equal(
        result, audit(TUNED, *sample(200, 0), 25, resampling="halves", **options)
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("procedure", [backward_selection, neighbours(15)])
def test_a_trial_leaves_harmless_functions_the_published_figures(procedure, seed):
    model, (X, y) = scaled(in_a_function(procedure)), sample(300, seed)
    published = risk_audit(model, X, y, 25, resampling="bootstrap")
    xr.testing.assert_identical(risk_audit(model, X, y, 25), published)


def test_a_trials_refits_count_towards_the_run_and_are_not_repeated(regression, tmp_path):
    model, store = Probe(log=tmp_path / "log"), tmp_path / "store"
    audit(model, *regression, 50, resampling="bootstrap")
    without_trial = len(fits(model.log))
    audit(model, *regression, 50, store=store)
    assert len(fits(model.log)) == without_trial + 1  # the original, again
    audit(model, *regression, 50, store=store)
    assert len(fits(model.log)) < 10


@pytest.mark.slow
def test_a_trial_gives_the_same_run_on_a_cluster(client, tmp_path):
    with dask.config.set(scheduler=client):
        there = risk_audit(TUNED, *sample(200, 0), 25, store=tmp_path / "s")
    xr.testing.assert_allclose(there, risk_audit(TUNED, *sample(200, 0), 25))


def test_one_choice_serves_all_candidates_and_later_calls(tmp_path):
    X, y = sample(200, 0)
    plain = {"plain": LogisticRegression()}
    both = risk_audit(plain | {"tuned": TUNED}, X, y, 4, store=tmp_path / "both")
    later = risk_audit(plain, X, y, 6, store=tmp_path / "both")
    assert both.attrs["resampling"] == later.attrs["resampling"] == HALF_OF_ROWS
    with pytest.raises(dst.StoreMismatchError, match="resampling='halves'"):
        risk_audit(plain, X, y, 6, store=tmp_path / "both", resampling="bootstrap")

    risk_audit(plain, X, y, 4, store=tmp_path / "plain")
    before = contents(tmp_path / "plain")
    for harmed in TUNED, stopping():
        with pytest.raises(dst.StoreMismatchError, match="resampling='bootstrap'"):
            risk_audit(plain | {"new": harmed}, X, y, 4, store=tmp_path / "plain")
    assert contents(tmp_path / "plain") == before


def test_halves_that_are_too_small_for_one_split_give_way_to_the_bootstrap(regression, tmp_path):
    model = HistGradientBoostingRegressor(early_stopping=True, max_iter=20)
    for n_refits in 4, 6:
        with pytest.warns(dst.StabilityWarning, match="too few rows for the model"):
            result = audit(model, *regression, n_refits, store=tmp_path)
        assert result.attrs["resampling"] == "rows" and result["bootstrap"].std("point").all()


def test_a_half_that_fails_gives_way_to_the_bootstrap_however_late_it_comes():
    """Early stopping needs two rows of each class, which one half in a hundred lacks."""
    X, y = patients(0)[0], np.arange(300) < 10
    model = GradientBoostingClassifier(n_estimators=2, n_iter_no_change=1)
    with pytest.raises(dst.RefitError, match=r"Refit \d\d+ failed.*resampling='bootstrap'"):
        audit(model, X, y, 200, resampling="halves", random_state=1)
    with pytest.warns(dst.StabilityWarning, match="too few rows for the model"):
        assert audit(model, X, y, 2, random_state=1).attrs["resampling"] == "rows"


def test_a_trial_goes_on_until_enough_refits_succeed():
    def seldom(X, y):
        if len(np.unique(y[:3])) > 1 and not np.array_equal(X, whole):
            raise ArithmeticError
        return tuned(map(neighbours, (1, 5, 25)))(X, y)

    whole, y = sample(200, 0)
    with pytest.warns(dst.StabilityWarning, match="refits failed"):
        result = risk_audit(in_a_function(seldom), whole, y, on_error="skip", cv=None)
    assert result.attrs["resampling"] == HALF_OF_ROWS


def test_a_frontier_and_a_summary_name_their_half_samples():
    X, y = patients(0)
    table = dst.stability_frontier(stopping(), {"max_depth": [1, 2]}, X, y, n_bootstrap=3)
    assert table.attrs["resampling"] == HALF_OF_ROWS
    assert dst.bootstrap_instability(stopping(), X, y, n_bootstrap=3)["resampling"] == HALF_OF_ROWS


def test_copies_that_are_asked_for_are_drawn_and_named():
    X, y = patients(0, 100)
    for options in {"resampling": "bootstrap"}, {"resamples": [np.arange(100) // 2] * 2}:
        with pytest.warns(dst.StabilityWarning, match="early stopping in HistGradientBoosting"):
            assert audit(stopping(), X, y, 2, **options)["counts"].max() > 1
    assert audit(stopping(), X, y, 2, inner_cv="naive").attrs["resampling"] == "rows"
    assert "copies_leak_into" not in audit(stopping(), X, y, resamples=[np.arange(80)] * 2).attrs


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resampling": "half"}, "resampling must be"),
        ({"resampling": "halves", "resamples": [[0, 1], [1, 2]]}, "drawn already"),
        ({"resampling": "halves", "groups": np.arange(80) % 3}, "at least 4 groups"),
    ],
)
def test_bad_resampling_is_refused(regression, options, message):
    with pytest.raises(dst.InputError, match=message):
        audit(Ridge(), *regression, **options)


@pytest.fixture
def released(tmp_path):
    shutil.unpack_archive(leaky_calls.ARCHIVE, tmp_path)
    return tmp_path


@pytest.mark.parametrize(("name", "cause"), [("stopping", "early stopping"), ("grid", "grid sets")])
def test_a_released_store_with_leaking_copies_opens_and_says_so(released, name, cause):
    with pytest.warns(dst.StabilityWarning, match=cause):
        old = dst.open_predictions(released / name)
    assert old.sizes["refit"] == 3
    assert cause in dst.write_report(old, released / "r.html").read_text("utf-8")


def test_a_released_store_is_extended_with_copies_only_when_asked(released):
    if (
        f"scikit-learn {sklearn.__version__},"
        not in dst.open_predictions(released / "tuned").versions
    ):
        pytest.skip("Another scikit-learn has other parameters.")
    before = contents(released)
    for name in "stopping", "tuned":
        with pytest.raises(dst.StoreMismatchError, match="resampling='bootstrap'"):
            leaky_calls.CALLS[name](5, store=released / name)
    with pytest.raises(dst.StoreMismatchError, match="folds that a grid sets"):
        leaky_calls.CALLS["grid"](5, store=released / "grid", resampling="bootstrap")
    assert contents(released) == before
    with pytest.warns(dst.StabilityWarning, match="early stopping"):
        longer = leaky_calls.CALLS["stopping"](
            5, store=released / "stopping", resampling="bootstrap"
        )
    assert longer.sizes["refit"] == 5 and longer.attrs["resampling"] == "rows"


@pytest.mark.slow
@pytest.mark.parametrize("name", leaky_models.LEAKY)
def test_default_mape_is_near_that_of_fresh_samples(name):
    design = leaky_models.LEAKY[name]
    found, kinds = leaky_models.mape_over_truth(design)
    print(f"{name}: {found:.2f} times the truth")
    assert kinds == {HALF_OF_ROWS}
    assert found == pytest.approx(1, abs=design.most_error)


@pytest.mark.slow
def test_a_sampler_that_votes_among_neighbours_shifts_no_refit():
    from imblearn.pipeline import make_pipeline
    from imblearn.under_sampling import EditedNearestNeighbours

    model = make_pipeline(EditedNearestNeighbours(), LogisticRegression())
    for form in model, in_a_function(leaky_models.of_estimator(model)):
        risks = risk_audit(form, *sample(500, 0)).sel(classes=1)
        assert abs(risks["bootstrap"].mean() - risks["original"].mean()) < 0.04


@pytest.mark.slow
def test_rows_that_a_sampler_repeats_are_split_as_in_the_original():
    from imblearn.over_sampling import RandomOverSampler
    from imblearn.pipeline import make_pipeline
    from sklearn.neighbors import KNeighborsClassifier

    search = GridSearchCV(KNeighborsClassifier(), {"n_neighbors": [1, 25]})
    result = audit(make_pipeline(RandomOverSampler(), search), *patients(0), record="best_params")
    assert (result["best_params"] == result["original_best_params"]).mean() > 0.8


@pytest.mark.slow
def test_a_trial_never_takes_stepwise_selection_for_a_leak():
    model = in_a_function(backward_selection)
    kinds = {risk_audit(model, *sample(300, seed), 2).attrs["resampling"] for seed in range(40)}
    assert kinds == {"rows"}
