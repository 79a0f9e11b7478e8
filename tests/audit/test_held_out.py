"""Scores by folds, at test sets and at left-out sites equal those of plain loops."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, logit
from scipy.stats import t
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge, RidgeCV
from sklearn.metrics import accuracy_score, brier_score_loss, r2_score, roc_auc_score
from sklearn.model_selection import KFold, ShuffleSplit, TimeSeriesSplit, cross_val_score
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

import dask_stability as dst
from dask_stability.reducers.validation.sites import random_effects
from tests.helpers import Probe, begin_in_format_2, contents, fits, no_compute
from tests.report.pages import report, shows

pytestmark = pytest.mark.usefixtures("serial")


def cohort(seed, n):
    random = np.random.default_rng(seed)
    X = pd.DataFrame(random.normal(size=(n, 3)), [f"{seed}-{i}" for i in range(n)], [*"abc"])
    X["ward"] = random.choice(["north", "south"], n)
    died = random.random(n) < expit(1.5 * X["a"] + (X["ward"] == "north") - 1)
    return X, died.map({True: "died", False: "alive"})


def with_wards(model):
    encoder = make_column_transformer((OneHotEncoder(), ["ward"]), remainder="passthrough")
    return make_pipeline(encoder, model)


(X, Y), LATER, ABROAD = cohort(0, 240), cohort(1, 150), cohort(2, 90)
NUMERIC, DIED = X[[*"abc"]], (Y == "died").to_numpy()
AMOUNT = X["a"] + np.random.default_rng(0).normal(size=len(X))
SITE = np.tile(["Leeds", "York", "Hull", "Bath"], 60)
MONTH = np.repeat(pd.period_range("2020-01", periods=8, freq="M"), 30)
FOREST = with_wards(RandomForestClassifier(8, random_state=0))
LOGISTIC = with_wards(LogisticRegression(tol=1e-10))
TREE = DecisionTreeClassifier(random_state=0)


def audit(model, X=X, y=Y, **options):
    event = {"event": "died"} if y is Y else {}
    return dst.audit(model, X, y, **{"n_refits": 12, "random_state": 0} | event | options)


def risks(model, train, points, **weights):
    return clone(model).fit(X.iloc[train], Y.iloc[train], **weights).predict_proba(points)[:, 1]


def estimate(found, name, **options):
    return found.scores(name, **options)["estimate"].item()


def test_a_forests_scores_are_those_of_its_folds_refitted_by_hand():
    weights = 1.0 + (X["b"] > 0).to_numpy()
    found = audit(FOREST, sample_weight=weights, engine="sklearn")
    by_repeat = []
    for fold_of in found.dataset["cv_fold"].values:
        held_out = np.empty(len(X))
        for is_tested in (fold_of == fold for fold in np.unique(fold_of)):
            assert abs(DIED[is_tested].sum() - DIED.sum() / 10) < 1
            given = {"randomforestclassifier__sample_weight": weights[~is_tested]}
            held_out[is_tested] = risks(FOREST, ~is_tested, X[is_tested], **given)
        by_repeat.append(
            [f(DIED, held_out, sample_weight=weights) for f in (roc_auc_score, brier_score_loss)]
        )
    scores = found.scores(["auc", "brier"])
    assert scores.attrs["method"] == "folds" and len(np.unique(by_repeat)) == 6
    assert_allclose(scores["estimate"], np.mean(by_repeat, axis=0))


def test_folds_are_added_only_where_they_are_needed_and_wanted(tmp_path):
    def has_folds(model, **options):
        return "cross_validated" in audit(model, NUMERIC, DIED, **options).dataset

    assert has_folds(TREE) and has_folds(GaussianNB(), resampling="halves")
    assert has_folds(TREE, out_of_bag=False) and has_folds(GaussianNB(), cv=3)
    assert not has_folds(LogisticRegression()) and not has_folds(TREE, cv=None)
    assert not has_folds(TREE, resamples=np.random.default_rng(0).integers(240, size=(12, 240)))
    dst.bootstrap_instability(TREE, NUMERIC, DIED, n_bootstrap=12, store=tmp_path)
    assert not (tmp_path / "sets").exists()
    one_event = np.arange(len(X)) == 0  # which some fold would have to do without
    assert "cv_fold" not in audit(GaussianNB(), NUMERIC, one_event, resampling="halves").dataset


def test_a_penalty_that_is_tuned_to_noise_keeps_out_of_bag_scores():
    """Some refits are all but constant and others are not, so their pooled slope is nobody's."""
    tuned, noise = RidgeCV(np.logspace(-2, 7, 20)), AMOUNT - X["a"]

    def method(models, y):
        return audit(models, NUMERIC, y, resampling="halves").scores().attrs["method"]

    assert method(tuned, noise) == method({"plain": Ridge(), "tuned": tuned}, noise) == "oob"
    zero = DummyRegressor(strategy="constant", constant=0.0)  # at one level in every fold
    assert method(tuned, AMOUNT) == method({"constant": zero, "tuned": tuned}, AMOUNT) == "folds"


@pytest.mark.parametrize("method", ["auto", lambda model, X: model.decision_function(X)])
def test_automatic_folds_that_differ_in_level_give_way_to_out_of_bag_scores(method, tmp_path):
    """One event more or less in a fold moves this model's risks more than the predictors do."""
    shrunk, options = LogisticRegression(C=1e-5), {"resampling": "halves", "n_refits": 40}
    found = audit(
        shrunk, NUMERIC[:205], DIED[:205], prediction_method=method, store=tmp_path, **options
    )
    fresh_X, fresh_y = cohort(3, 5000)
    fresh_risks = shrunk.fit(NUMERIC[:205], DIED[:205]).predict_proba(fresh_X[[*"abc"]])[:, 1]
    truth = roc_auc_score(fresh_y == "died", fresh_risks)
    assert found.scores("auc").attrs["method"] == "oob"
    assert estimate(found, "auc") == pytest.approx(truth, abs=0.06)
    pd.testing.assert_frame_equal(dst.open_audit(tmp_path).scores("auc"), found.scores("auc"))


@pytest.mark.parametrize("strategy", ["prior", "most_frequent"])
def test_a_constant_baseline_has_an_auc_of_a_half_with_rare_events(strategy):
    kept = ~DIED | (np.cumsum(DIED) <= 15)  # so that half of the folds have one event more
    models = {"constant": DummyClassifier(strategy=strategy), "tree": TREE}
    scores = audit(models, NUMERIC[kept], DIED[kept]).scores("auc")
    assert scores["estimate"].iloc[0] == pytest.approx(0.5)


def test_a_call_with_fewer_models_does_not_bring_back_folds_for_the_others(tmp_path):
    models = {"tree": TREE, "shrunk": LogisticRegression(C=1e-5)}
    both = audit(models, NUMERIC[:205], DIED[:205], store=tmp_path).scores("auc")
    audit({"tree": TREE}, NUMERIC[:205], DIED[:205], store=tmp_path)
    assert both.attrs["method"] == "oob"
    pd.testing.assert_frame_equal(dst.open_audit(tmp_path).scores("auc"), both)


def test_a_store_gives_up_folds_that_more_refits_show_not_to_suit(tmp_path):
    tuned, noise = RidgeCV(np.logspace(-2, 7, 20)), AMOUNT - X["a"]
    for n_refits, method in (5, "folds"), (12, "oob"):
        found = audit(tuned, NUMERIC, noise, resampling="halves", n_refits=n_refits, store=tmp_path)
        assert found.scores("r2").attrs["method"] == method
        pd.testing.assert_frame_equal(dst.open_audit(tmp_path).scores("r2"), found.scores("r2"))


@pytest.mark.parametrize("n_events", [4, 5])
def test_under_five_events_give_a_score_with_no_interval(n_events, tmp_path):
    (X_later, died), kept = LATER, ~DIED | (np.cumsum(DIED) <= n_events)
    few = (died == "alive") | ((died == "died").cumsum() <= n_events)
    found = audit(LOGISTIC, X[kept], Y[kept], event="died", cv=3, test=(X_later[few], died[few]))
    for scores in found.scores("auc"), found.scores("auc", on="test"):
        assert scores["estimate"].notna().all()
        assert scores[["lower", "upper"]].isna().all(axis=None) == (n_events < 5)
    assert "nan" not in repr(found).lower().split()
    found.report(tmp_path / "report.html")


def test_folds_change_no_refit_and_both_doors_have_them():
    plain = dst.bootstrap_predictions(TREE, NUMERIC, Y, n_bootstrap=12, random_state=0, cv=None)
    lazy = dst.bootstrap_predictions(TREE, NUMERIC, Y, n_bootstrap=12, random_state=0)
    assert_array_equal(lazy["bootstrap"], plain["bootstrap"])
    with no_compute():
        scores = dst.corrected_performance(lazy)
    by_repeat = [accuracy_score(Y, labels) for labels in lazy["cross_validated"].values]
    assert_allclose(scores["corrected"], np.mean(by_repeat))
    assert estimate(dst.Audit(lazy), "accuracy") == scores["corrected"].values.item()


def test_automatic_folds_keep_clusters_whole_and_resample_them():
    twice = np.tile(np.arange(len(X)), 2)
    single = audit(TREE, NUMERIC, DIED).scores("brier")
    found = audit(TREE, NUMERIC.to_numpy()[twice], DIED[twice], groups=twice)
    assert_array_equal(*np.hsplit(found.dataset["cv_fold"].values, 2))
    double = found.scores("brier")
    widths = [(each["upper"] - each["lower"]).item() for each in (single, double)]
    assert widths[1] == pytest.approx(widths[0], rel=0.15)


def test_months_are_scored_by_the_past_alone():
    shuffled = np.random.default_rng(0).permutation(len(X))
    months, table, y = MONTH[shuffled], NUMERIC.iloc[shuffled], AMOUNT.iloc[shuffled]
    found = audit(Ridge(), table, y, groups=months, cv=TimeSeriesSplit(3))
    held_out = pd.Series(np.nan, y.index)
    for start in MONTH[60], MONTH[120], MONTH[180]:
        is_past, is_next = months < start, (months >= start) & (months < start + 2)
        held_out[is_next] = Ridge().fit(table[is_past], y[is_past]).predict(table[is_next])
    is_tested = held_out.notna()
    assert estimate(found, "r2") == pytest.approx(r2_score(y[is_tested], held_out[is_tested]))
    by_month = found.scores("r2", by=months.astype(str))
    assert by_month["estimate"].isna().tolist() == [True] * 2 + [False] * 6
    last = months == MONTH[-1]
    assert by_month["estimate"].iloc[-1] == pytest.approx(r2_score(y[last], held_out[last]))
    assert by_month["lower"].notna().sum() == 6


@pytest.mark.parametrize("form", ["%b %Y", "%m/%Y", "%Y-%m-%d 08:00"])
def test_months_as_text_keep_their_order_and_may_be_shared_by_sites(form):
    options = {"cv": TimeSeriesSplit(3), "sites": SITE, "n_refits": 2}
    found = audit(Ridge(), NUMERIC, AMOUNT, groups=MONTH.strftime(form), **options)
    assert_array_equal(found.dataset["cv_fold"][0], np.repeat([-1, 0, 1, 2], 60))
    here = SITE == "York"
    predicted = Ridge().fit(NUMERIC[~here], AMOUNT[~here]).predict(NUMERIC[here])
    scores = found.scores("r2", on="sites")["estimate"]
    assert scores["York", "r2"] == pytest.approx(r2_score(AMOUNT[here], predicted))


@pytest.mark.parametrize("form", [pd.Categorical, pd.CategoricalIndex, pd.Series])
def test_periods_keep_the_order_of_a_categorical(form):
    fiscal_year = [7, 8, 9, 10, 11, 12, 1, 2]
    months = form(pd.Categorical(np.repeat(fiscal_year, 30), fiscal_year, ordered=True))
    found = audit(Ridge(), NUMERIC, AMOUNT, groups=months, cv=TimeSeriesSplit(3), n_refits=2)
    assert_array_equal(found.dataset["cv_fold"][0], np.repeat([-1, 0, 1, 2], 60))


def test_a_few_unlike_clusters_keep_out_of_bag_scores():
    clusters = np.arange(len(X)) % 6
    alike = audit(TREE, NUMERIC, DIED, groups=clusters)
    unlike = audit(TREE, NUMERIC, DIED, groups=np.where(DIED, clusters // 2, clusters))
    assert [each.scores("auc").attrs["method"] for each in (alike, unlike)] == ["folds", "oob"]


@pytest.mark.parametrize(
    ("model", "y", "options"),
    [
        (LogisticRegression(C=1e-3), DIED, {}),
        (LogisticRegression(C=1e-3), DIED, {"prediction_method": "decision_function"}),
        (LogisticRegression(C=1e-3), pd.qcut(AMOUNT, 3, labels=[*"xyz"]).astype(str), {}),
        ({"light": Ridge(), "heavy": Ridge(1e4)}, AMOUNT, {}),
    ],
)
def test_folds_that_differ_in_level_get_a_warning(model, y, options):
    with pytest.warns(dst.StabilityWarning, match="differ in level"):
        audit(model, NUMERIC, y, cv=KFold(4), n_refits=2, **options)


def test_our_own_folds_do_justice_to_a_shrunk_model():
    shrunk = LogisticRegression(C=1e-3)
    within_folds = cross_val_score(shrunk, NUMERIC, DIED, cv=10, scoring="roc_auc").mean()
    found = audit(shrunk, NUMERIC, DIED, cv=10, n_refits=2)
    assert estimate(found, "auc") == pytest.approx(within_folds, abs=0.03)


def test_a_splitter_that_tests_rows_again_is_averaged_and_seeded():
    splitter = ShuffleSplit(3, test_size=0.6, random_state=1)
    found = audit(LOGISTIC, cv=splitter)
    each = [
        roc_auc_score(DIED[test], risks(LOGISTIC, train, X.iloc[test]))
        for train, test in splitter.split(X)
    ]
    assert estimate(found, "auc") == pytest.approx(np.mean(each))
    first, second = (audit(GaussianNB(), NUMERIC, cv=KFold(3, shuffle=True)) for _ in range(2))
    assert_array_equal(first.dataset["cv_fold"], second.dataset["cv_fold"])


def test_net_benefit_by_folds_is_that_of_the_tested_rows():
    found = audit(LOGISTIC, cv=[(np.arange(100), np.arange(100, 240))])
    risk, died = risks(LOGISTIC, np.arange(100), X[100:]), DIED[100:]
    curve = dst.corrected_decision_curve(found, [0.25]).compute()
    assert_allclose(curve["corrected"], np.mean((risk > 0.25) * np.where(died, 1, -1 / 3)))
    assert_allclose(curve["treat_all"], np.mean(np.where(died, 1, -1 / 3)))


@pytest.fixture(scope="module")
def validated(tmp_path_factory):
    store, tests = tmp_path_factory.mktemp("store"), {"later": LATER, "<abroad>": ABROAD}
    models = {"line": LOGISTIC, "forest": FOREST}
    return audit(models, test=tests, sites=SITE, store=store), store


def test_test_sets_get_the_originals_scores_and_the_refits_instability(validated):
    found, everyone = validated[0], np.arange(len(X))
    scores = found.scores("auc", on="test").droplevel("score")
    for name, (points, y) in ("later", LATER), ("<abroad>", ABROAD):
        truth = [roc_auc_score(y == "died", risks(m, everyone, points)) for m in (LOGISTIC, FOREST)]
        assert_allclose(scores.loc[name, "estimate"], truth)
        assert_allclose(scores.loc[(name, "forest"), "difference"], truth[1] - truth[0])
    alone = audit(LOGISTIC, X_eval=LATER[0], y_eval=LATER[1], strata=SITE)
    there = dst.Audit(found.at("later").dataset.sel(candidate="line"))
    assert_allclose(there.scores(), alone.scores(on="test"), atol=1e-6)
    pd.testing.assert_frame_equal(there.cases(), alone.cases(), atol=1e-6)
    by_ward = found.scores("auc", on="later", by=LATER[0]["ward"])
    north = (LATER[0]["ward"] == "north").to_numpy()
    truth = roc_auc_score(LATER[1][north] == "died", risks(LOGISTIC, everyone, LATER[0][north]))
    assert by_ward.loc[("line", "north", "auc"), "estimate"] == pytest.approx(truth)


@pytest.mark.parametrize("copies", [1, 4])
def test_a_test_sets_interval_is_that_of_a_mean_over_its_clusters(copies):
    rows = np.tile(np.arange(150), copies)
    test = LATER[0].iloc[rows], LATER[1].iloc[rows], rows
    found = audit(LOGISTIC, test=test if copies > 1 else test[:2], n_refits=2)
    losses = (risks(LOGISTIC, np.arange(len(X)), LATER[0]) - (LATER[1] == "died")) ** 2
    [[lower, upper]] = found.scores("brier", on="test")[["lower", "upper"]].to_numpy()
    assert upper - lower == pytest.approx(2 * 1.96 * losses.sem(), rel=0.1)


def test_each_site_is_scored_by_the_others_and_pooled_on_the_logit_scale(validated):
    scores = validated[0].scores("auc", on="sites").loc["line"].droplevel("score")
    assert scores.index.tolist() == ["Bath", "Hull", "Leeds", "York", "pooled", "new site"]
    for site in scores.index[:4]:
        here = site == SITE
        truth = roc_auc_score(DIED[here], risks(LOGISTIC, ~here, X[here]))
        assert scores.loc[site, "estimate"] == pytest.approx(truth)
    own = logit(scores[:4])
    pooled = random_effects(
        own["estimate"].values, ((own["upper"] - own["lower"]).values / 3.92) ** 2
    )
    for label, variance in (
        ("pooled", pooled.variance),
        ("new site", pooled.variance + pooled.between),
    ):
        truth = expit(pooled.mean + np.array([0, -1, 1]) * t.ppf(0.975, 3) * np.sqrt(variance))
        assert_allclose(scores.loc[label, ["estimate", "lower", "upper"]], truth, atol=1e-4)


def test_sites_that_agree_by_chance_pool_no_more_surely_than_their_errors_allow():
    pooled = random_effects(np.array([0.5, 0.501, 0.499, 0.5]), np.full(4, 0.04))
    assert pooled == pytest.approx((0.5, 0.01, 0))


def test_one_store_and_one_report_hold_it_all(validated, tmp_path):
    found, store = validated
    opened = dst.open_audit(store)
    for on in "internal", "test", "sites":
        pd.testing.assert_frame_equal(opened.scores("auc", on=on), found.scores("auc", on=on))
    assert opened.at("later").cases().index.get_level_values("case")[0] == LATER[0].index[0]
    page = report(opened.dataset.sel(candidate="forest"), tmp_path)
    columns = ["estimate", "lower", "upper"]
    for title, row, cell, on, label in [
        ("Performance", "AUC", 1, "internal", ("forest", "auc")),
        ("Performance, in the test set <abroad>", "AUC", 0, "<abroad>", ("forest", "auc")),
        ("Sites", "Pooled", 1, "sites", ("forest", "pooled", "auc")),
    ]:
        assert shows(page[title].rows[row][cell], *found.scores("auc", on=on).loc[label, columns])
    assert page["Data, in the test set later"].rows["Rows"] == ["150"]


def test_sites_and_other_folds_join_a_stored_run_without_new_refits(tmp_path):
    log, store = tmp_path / "log", tmp_path / "store"

    def run(**options):
        options |= {"resampling": "bootstrap", "store": store}
        return audit(Probe(str(log)), NUMERIC.to_numpy(), AMOUNT.to_numpy(), **options)

    run(strata=SITE)
    refits, _ = contents(store / "bootstrap"), fits(log)
    run(strata=SITE)
    n_checks = len(fits(log))
    found = run(sites=SITE)
    assert len(fits(log)) == n_checks + 4
    for n_folds in 2, 3:
        last = run(sites=SITE, cv=n_folds)
    assert contents(store / "bootstrap") == refits
    opened = dst.open_audit(store)
    xr.testing.assert_equal(opened.dataset["cross_validated"], last.dataset["cross_validated"])
    pd.testing.assert_frame_equal(opened.scores(on="sites"), found.scores(on="sites"))
    with pytest.raises(dst.StoreMismatchError, match="strata"):
        run(sites=np.sort(SITE))
    with pytest.raises(dst.StoreMismatchError, match="test"):
        run(sites=SITE, test=(NUMERIC.to_numpy() + 1, AMOUNT.to_numpy()))


def test_folds_that_others_have_replaced_need_not_be_finished(tmp_path):
    audit({"light": Ridge()}, NUMERIC, AMOUNT, cv=2, store=tmp_path)
    last = audit({"light": Ridge(), "heavy": Ridge(9)}, NUMERIC, AMOUNT, cv=3, store=tmp_path)
    pd.testing.assert_frame_equal(dst.open_audit(tmp_path).scores("r2"), last.scores("r2"))


def test_a_run_of_an_earlier_release_gets_folds_only_on_request(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        begin_in_format_2(patch)
        audit(TREE, NUMERIC, store=tmp_path, cv=None)
    assert audit(TREE, NUMERIC, store=tmp_path).scores("auc").attrs["method"] == "oob"
    assert audit(TREE, NUMERIC, store=tmp_path, cv=3).scores("auc").attrs["method"] == "folds"


def test_a_failed_fold_is_named_or_left_out(tmp_path):
    table, y = NUMERIC.to_numpy(), AMOUNT.to_numpy()
    unlucky = Probe(action="raise", trigger=y[SITE != "Hull"].sum())
    options = {"sites": SITE, "resampling": "bootstrap"}
    with pytest.raises(dst.RefitError, match="without the site 'Hull'"):
        audit(unlucky, table, y, **options)
    with pytest.warns(dst.StabilityWarning, match="1 of the fits for the sites failed"):
        found = audit(unlucky, table, y, on_error="skip", **options)
    scores = found.scores("mse", on="sites").droplevel("score")["estimate"]
    assert scores.dropna().index.tolist() == ["Bath", "Leeds", "York", "pooled", "new site"]
    page = report(found.dataset, tmp_path)
    assert "leave out 1 site whose fit failed" in page["Failures and warnings"].text
    assert "1 further site whose fit failed was not scored" in page["Methods"].text


def test_a_small_site_is_named_and_left_out(tmp_path):
    sites = np.array(["Ely"] * 8 + ["Rye"] * 2 + list(SITE[10:]))
    with pytest.warns(dst.StabilityWarning, match="'Ely', 'Rye'"):
        found = audit(GaussianNB(), NUMERIC, sites=sites, n_refits=2)
    scores = found.scores("auc", on="sites").droplevel("score")["estimate"]
    assert scores.index[scores.isna()].tolist() == ["Ely", "Rye"]
    text = report(found.dataset, tmp_path)["Sites"].text
    assert "Ely and 1 site of under 5 rows" in text and "Rye" not in text


def test_a_frozen_model_is_validated_and_gets_no_instability(tmp_path):
    frozen = FrozenEstimator(clone(LOGISTIC).fit(*ABROAD))
    truth = roc_auc_score(LATER[1] == "died", frozen.predict_proba(LATER[0])[:, 1])
    alone = audit(frozen, test=LATER)
    assert estimate(alone, "auc", on="test") == pytest.approx(truth)
    for call in alone.summary, alone.scores, alone.at().summary, alone.at().cases, alone.plot:
        with pytest.raises(dst.InputError, match="frozen model has no refits"):
            call()
    assert dst.summarize(alone.at())["mape"].isnull()
    page = report(alone.dataset, tmp_path)
    assert (
        "MAPE" not in repr(alone) + page["Methods"].text and "refitted" not in page["Methods"].text
    )
    both = audit({"published": frozen, "ours": LOGISTIC}, test=LATER)
    assert both.summary().index.tolist() == ["ours"]
    assert both.scores("auc", on="test").loc["published", "estimate"].item() == pytest.approx(truth)


def test_what_is_recorded_does_not_depend_on_a_test_set():
    model = with_wards(DecisionTreeClassifier(max_depth=2, random_state=0))
    plain, tested = (audit(model, record="splits", **more) for more in ({}, {"test": LATER}))
    assert tested.dataset.attrs["engine"] == plain.dataset.attrs["engine"] != "sklearn"
    xr.testing.assert_equal(tested.dataset["path"], plain.dataset["path"])


ROWS = np.arange(240)
ONE_CLASS = np.where(~DIED & (np.cumsum(~DIED) <= 30), "Ely", SITE)
BAD_INPUT = {
    "other column names": {"test": (LATER[0].rename(columns={"a": "z"}), LATER[1])},
    "'gone', which is not a class": {"test": (LATER[0], LATER[1].replace("died", "gone"))},
    "are also in X": {"test": (X[:60], Y[:60])},
    "60 rows of the X of test are also": {
        "test": (X[:60].astype(dict.fromkeys("abc", "float32")), Y[:60])
    },
    "50 rows of the X of test are also": {
        "X": X.astype(object),
        "test": (X[:50].astype(dict.fromkeys("abc", "float32")), Y[:50]),
    },
    r"cv must be .* got array\(5": {"cv": np.array(5)},
    "one class in the y of test": {"test": (LATER[0], LATER[1].replace("died", "alive"))},
    "cv must be .* got <class": {"cv": KFold},
    r"test\['a'\] must be \(X, y\)": {"test": {"a": LATER[0]}},
    "other than": {"test": {"sites": LATER}},
    "at least 3 sites": {"sites": ROWS % 2},
    "'Ely' has only one class": {"sites": ONE_CLASS},
    "rows at two sites": {"sites": SITE, "groups": ROWS // 2},
    "another use for 'pooled'": {"sites": np.where(SITE == "York", "pooled", SITE)},
    "10 row.* also trains on": {"cv": [(ROWS[:130], ROWS[120:])]},
    "1 group.* also trains on": {"cv": [(ROWS[:121], ROWS[121:])], "groups": ROWS // 2},
    "must give the positions": {"cv": [(ROWS < 100, ROWS >= 100)]},
    "only one class in its training rows": {"cv": [(ROWS[DIED], ROWS[~DIED])]},
    "cv must be 'auto'": {"cv": "folds"},
    "at least 2": {"cv": 1},
    "order in time": {"cv": TimeSeriesSplit(3), "groups": np.sort(MONTH.strftime("%b"))},
    "may not suit these 8 groups": {"cv": TimeSeriesSplit(8), "groups": MONTH},
    "Leave X_eval out": {"cv": 5, "X_eval": LATER[0]},
}


@pytest.mark.parametrize(("message", "options"), BAD_INPUT.items(), ids=range(len(BAD_INPUT)))
def test_bad_input_is_refused_by_its_cause_before_any_write(message, options, tmp_path):
    with pytest.raises(dst.InputError, match=message):
        audit(LOGISTIC, store=tmp_path / "store", **options)
    assert not contents(tmp_path)


def test_scores_that_the_audit_lacks_are_refused():
    found = audit(GaussianNB(), NUMERIC, n_refits=2)
    for options, message in [
        ({"on": "test"}, "no test set"),
        ({"on": "sites"}, "sites="),
        ({"on": "later"}, "on must be one of"),
        ({"method": "folds"}, "cv=10"),
    ]:
        with pytest.raises(dst.InputError, match=message):
            found.scores(**options)
    with pytest.raises(dst.InputError, match="are training rows"):
        audit(GaussianNB(), NUMERIC, X_eval=NUMERIC[:60], y_eval=Y[:60], n_refits=2).scores()
