"""A curve's figures equal a plain loop's, and its halves are what it says they are."""

import shutil

import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import sparse
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.compose import make_column_transformer
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import (
    GradientBoostingRegressor,
    HistGradientBoostingClassifier,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.impute import SimpleImputer
from sklearn.linear_model import (
    Lasso,
    LassoCV,
    LinearRegression,
    LogisticRegression,
    Ridge,
    SGDRegressor,
)
from sklearn.metrics import accuracy_score, r2_score, roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeRegressor

import dask_stability as dst
from dask_stability.api.curve import has_fixed_coefficients
from dask_stability.api.data import Data, check_points_are_new
from dask_stability.api.results.stored import store_status
from dask_stability.kernels.linear.kernel import LinearKernel
from dask_stability.reducers.sample_size.pairs import figures_of_pairs, variation_over_points
from dask_stability.reducers.sample_size.required import computed, lines_of
from dask_stability.store.chunks import record_key
from dask_stability.study.plan import Block
from dask_stability.study.resampling.halves import Halves
from dask_stability.study.resampling.units import Units
from tests import size_coverage
from tests.helpers import Probe, fits, no_compute, patients, per_task

pytestmark = pytest.mark.usefixtures("serial")
FIGURES = "mape", "pairwise", "score"


def curve(model, X, y, sizes=(16, 30), **options):
    return dst.stability_curve(model, X, y, sizes, **{"n_pairs": 3, "random_state": 0} | options)


def pairs_of(result, size):
    counts = result["counts"].sel(train_size=size).values
    return counts.astype(bool).reshape(-1, 2, counts.shape[-1])


def assert_equals_a_loop(result, predict, score):
    """``predict(rows)`` fits and predicts everywhere; ``score(predictions, at)`` judges that."""
    result = result.compute()
    for size in result["train_size"].values:
        by_pair = []
        for halves in pairs_of(result, size):
            assert not halves.all(axis=0).any()
            held_out = ~halves.any(axis=0)
            first, second = (predict(rows)[held_out] for rows in halves)
            gaps = np.abs(first - second) if first.dtype.kind == "f" else first != second
            scores = [score(one, held_out) for one in (first, second)]
            by_pair.append([gaps.mean() / 2**0.5, (gaps**2).sum() / len(gaps), np.mean(scores)])
        found = result.sel(train_size=size)
        errors = np.std(by_pair, axis=0, ddof=1) / len(by_pair) ** 0.5
        np.testing.assert_allclose([found[name] for name in FIGURES], np.mean(by_pair, axis=0))
        np.testing.assert_allclose([found[f"{name}_standard_error"] for name in FIGURES], errors)


@pytest.mark.parametrize("length", [1, 3])
def test_numbers_with_weights_and_groups(regression, length):
    X, y = regression
    random = np.random.default_rng(0)
    w, groups = random.integers(4, size=len(y)) / 2, random.integers(20, size=len(y))
    with per_task(length):
        result = curve(Ridge(), X, y, sample_weight=w, groups=groups)
    assert_equals_a_loop(
        result,
        lambda rows: Ridge().fit(X[rows], y[rows], w[rows]).predict(X),
        lambda said, at: r2_score(y[at], said, sample_weight=w[at]),
    )
    for half in pairs_of(result, 30).reshape(-1, len(y)):
        assert not set(groups[half]) & set(groups[~half])


@pytest.mark.parametrize("method", ["predict", "predict_proba"])
def test_text_labels(binary, method):
    X, y = binary
    result = curve(GaussianNB(), pd.DataFrame(X), pd.Series(y), prediction_method=method)

    def score(said, at):
        if method == "predict":
            return accuracy_score(y[at], said)
        return roc_auc_score(y[at], said[:, 1])

    assert_equals_a_loop(
        result, lambda rows: getattr(GaussianNB().fit(X[rows], y[rows]), method)(X), score
    )
    assert result["score"].attrs["name"] == ("accuracy" if method == "predict" else "auc")
    assert result["classes"].values.tolist() == ["no", "yes"]


def test_a_class_that_a_half_lacks_has_no_probability(binary):
    X, y = binary
    y = np.where(np.arange(len(y)) < 3, "maybe", y)

    def predict(rows):
        model = DummyClassifier().fit(X[rows], y[rows])
        risks = pd.DataFrame(model.predict_proba(X), columns=model.classes_)
        return risks.reindex(columns=np.unique(y), fill_value=0.0).to_numpy()

    result = curve(DummyClassifier(), X, y, prediction_method="predict_proba")
    assert (result["half_predictions"].sel(classes="maybe") == 0).any()
    assert_equals_a_loop(
        result,
        predict,
        lambda said, at: ((said - (y[at, None] == np.unique(y))) ** 2).sum(1).mean(),
    )


def test_a_horizon_scores_as_an_audit_does(regression):
    X, y = regression
    random = np.random.default_rng(0)
    happens, leaves = random.exponential(np.exp(-y / 3)), random.exponential(2, len(y))
    outcome = pd.DataFrame({"event": happens < leaves, "time": np.minimum(happens, leaves)})

    def fit(X, y):
        return np.linalg.lstsq(X, np.log(y["time"].to_numpy()))[0]

    def risk(slopes, X):
        return 1 / (1 + np.exp(X @ slopes))

    model = dst.FunctionModel(fit, risk, predicts="risk")
    audit = dst.bootstrap_predictions(model, X, outcome, n_bootstrap=2, horizon=0.7)
    happened, w = audit["outcome"].values, audit["sample_weight"].values
    assert (w == 0).any()
    assert_equals_a_loop(
        curve(model, X, outcome, horizon=0.7),
        lambda rows: np.abs(risk(fit(X[rows], outcome[rows]), X)[:, None] - [1, 0]),
        lambda said, at: roc_auc_score(happened[at], said[:, 1], sample_weight=w[at]),
    )


def test_other_points_allow_larger_halves_and_need_outcomes_for_a_score(regression):
    X, y = regression
    result = curve(Probe(), X[:60], y[:60], [30], X_eval=X[60:], y_eval=y[60:]).squeeze()
    said = result["half_predictions"].values
    assert result["mape"] == pytest.approx(np.abs(said[::2] - said[1::2]).mean() / 2**0.5)
    assert result["score"] == pytest.approx(np.mean([r2_score(y[60:], one) for one in said]))
    unscored = curve(Probe(), X[:60], y[:60], X_eval=X[60:])
    with pytest.raises(dst.InputError, match="needs y_eval"):
        dst.plot_stability_curve(unscored, metric="score")


def test_candidates_and_outputs_each_get_their_own_curve(regression):
    X, y = regression
    Y = pd.DataFrame({"a": y, "b": X[:, 0] ** 2})
    both = curve({"ridge": Ridge(5), "plain": Ridge()}, X, Y)
    alone = curve(Ridge(), X, Y["b"])
    for name in FIGURES:
        np.testing.assert_allclose(both[name].sel(candidate="plain", output="b"), alone[name])


def test_outputs_without_names_each_get_a_size(regression):
    X, y = regression
    needed = dst.required_sample_size(curve(Ridge(), X, np.c_[y, 100 * y]), mape=1e3)
    assert needed["size"].dims == ("output",) and (needed["status"] == "already met").all()


def test_halves_of_uneven_clusters_have_their_size_on_average_and_favour_none():
    clusters = np.repeat(np.arange(30), np.arange(1, 31))
    units = Units(n_rows=len(clusters), clusters=clusters, strata=None, codes=None)
    counts = Halves(units=units, sizes=[40], seed=0).draws((0, 0), range(2000)).array
    assert counts.sum(axis=1).mean() == pytest.approx(40, rel=0.03)
    small, large = counts[:, clusters < 10].mean(), counts[:, clusters >= 20].mean()
    assert small == pytest.approx(large, rel=0.1)


def test_halves_keep_the_mix_of_strata(regression):
    X, y = regression
    strata = np.repeat([0, 1, 2], [59, 20, 1])
    pairs = pairs_of(curve(Probe(), X, y, [32], strata=strata, n_pairs=10), 32)
    assert (pairs.sum(axis=-1) == 32).all() and not pairs.all(axis=1).any()
    assert (pairs[..., strata == 1].sum(axis=-1) == 8).all()


def test_strata_are_rounded_alike_in_both_halves_and_favour_no_row():
    strata = np.repeat([0, 1, 2], [90, 10, 1])
    units = Units(n_rows=101, clusters=None, strata=strata, codes=None)
    counts = Halves(units=units, sizes=[25], seed=0).draws((0, 0), range(1000)).array
    of_stratum = counts[:, strata == 1].sum(axis=1)
    assert np.mean(of_stratum[::2] == of_stratum[1::2]) > 0.9
    for half in counts[::2], counts[1::2]:
        assert half[:, strata == 1].mean() == pytest.approx(25 / 101, rel=0.04)


def test_a_rare_event_among_several_classes_limits_the_sizes(regression):
    y = np.where(np.arange(80) < 3, 2, np.arange(80) % 2)
    with pytest.raises(dst.InputError, match="3 rows that have the rarer outcome"):
        curve(GaussianNB(), regression[0], y, event=2)


def test_unequal_clusters_count_as_fewer():
    clusters = np.repeat(np.arange(11), [10] + [1] * 10)
    units = Units(n_rows=20, clusters=clusters, strata=None, codes=None)
    assert units.effective_count == pytest.approx(20**2 / 110)


def test_one_class_halves_are_dealt_again_and_never_quietly(regression, tmp_path):
    X, y = regression[0], np.arange(80) < 8
    with pytest.warns(dst.StabilityWarning, match=r"only one class.*% at 20 rows"):
        result = curve(DummyClassifier(), X, y, [20], n_pairs=40, store=tmp_path / "run")
    assert pairs_of(result, 20)[..., y].any(axis=-1).all()
    assert result["n_redeals"].sum() > 0
    with pytest.warns(dst.StabilityWarning, match="only one class"):
        dst.open_predictions(tmp_path / "run")


def test_a_store_resumes_extends_and_opens(regression, tmp_path):
    X, y = regression
    log, store = tmp_path / "log", tmp_path / "run"
    model = Probe(str(log))
    with per_task(3):
        short = curve(model, X, y, store=store, n_pairs=3)
        fits(log)
        longer = curve(model, X, y, store=store, n_pairs=8, random_state=None)
    assert 2 * 10 <= len(fits(log)) < 2 * 16  # the new refits, and some to check the model
    whole = curve(model, X, y, n_pairs=8)
    xr.testing.assert_identical(longer, whole)
    xr.testing.assert_identical(dst.open_predictions(store), whole)
    np.testing.assert_array_equal(short["half_predictions"], whole["half_predictions"][:, :6])
    xr.testing.assert_equal(curve(model, X, y, [30], n_pairs=8), whole.sel(train_size=[30]))
    status = store_status(store, verify=True)
    assert (status.kind, status.n_wanted, status.n_finished, status.damage) == ("curve", 32, 32, [])
    with pytest.raises(dst.StoreMismatchError, match="sizes"):
        curve(model, X, y, [16, 31], store=store)
    with pytest.raises(dst.StoreMismatchError, match="kind is curve"):
        dst.bootstrap_predictions(model, X, y, store=store)


def test_lost_records_leave_whole_pairs_and_are_made_again(regression, tmp_path):
    X, y = regression
    with per_task(5):
        whole = curve(Probe(), X, y, store=tmp_path / "run", n_pairs=5).compute()
    shutil.copytree(tmp_path / "run", tmp_path / "cut")
    (tmp_path / "cut" / record_key(Block((0, 1), 1))).unlink()
    assert dst.open_predictions(tmp_path / "cut", partial=True)["refit"].size == 4
    xr.testing.assert_equal(curve(Probe(), X, y, store=tmp_path / "cut", n_pairs=5), whole)


def test_figures_are_lazy(binary, tmp_path):
    curve(GaussianNB(), *binary, store=tmp_path / "run")
    with no_compute():
        assert all(dst.open_predictions(tmp_path / "run")[name].chunks for name in FIGURES)


def test_figures_do_not_depend_on_tiles(binary):
    result = curve(GaussianNB(), *binary, prediction_method="predict_proba")
    tiled = result.assign(result[["half_predictions", "held_out"]].chunk(refit=3, point=50))
    for name in FIGURES:
        xr.testing.assert_allclose(figures_of_pairs(tiled)[name], result[name])
    found = variation_over_points(tiled.drop_vars(["constant_share", "prediction_spread"]))
    variances = result["half_predictions"].var("point").mean(["refit", "classes"])
    np.testing.assert_allclose(found["prediction_spread"], np.sqrt(variances))
    assert not found["constant_share"].any()


def test_constant_fits_are_counted_and_outlast_a_selection(regression):
    models = {"tree": DecisionTreeRegressor(min_samples_leaf=10), "lasso": Lasso(1e3)}
    result = curve(models, *regression, engine="sklearn")[["mape", "mape_standard_error"]].compute()
    assert result["constant_share"].values.tolist() == [[1, 0], [1, 1]]
    assert result["has_fixed_coefficients"].values.tolist() == [False, True]
    with pytest.warns(dst.StabilityWarning, match="predict the same at every point"):
        assert (dst.required_sample_size(result, mape=99)["status"] == "constant fits").all()


def test_a_selection_has_the_figures_of_what_is_left(regression):
    X, y = regression
    whole = curve(Ridge(), X, y, n_pairs=4).compute()
    part = whole.isel(refit=[5, 0, 1, 4, 7], point=slice(40))
    kept = whole.isel(refit=[0, 1, 4, 5]).assign(computed(part, *FIGURES).data_vars)
    said, held_out = kept["half_predictions"].values, kept["held_out"].values[:, ::2, :40]
    gaps = np.abs(said[:, ::2, :40] - said[:, 1::2, :40])
    np.testing.assert_allclose(kept["mape"], gaps.mean(-1, where=held_out).mean(-1) / 2**0.5)
    for bad, message in [
        (whole.isel(refit=slice(0, None, 2)), "2 whole pairs"),
        (whole.isel(point=3), "No points"),
        (whole.where(whole["point"] < 40), "isel or sel"),
        (part.drop_vars("held_out"), "need 'held_out'"),
    ]:
        with pytest.raises(dst.InputError, match=message):
            dst.required_sample_size(bad, mape=1)


def check_points(X, X_eval, y=None, y_eval=None):
    y = np.zeros(X.shape[0]) if y is None else y
    absent = {"groups": None, "weights": None, "strata": None}
    check_points_are_new(Data.check(X, y, X_eval=X_eval, y_eval=y_eval, **absent))


def test_training_rows_among_the_points_are_refused_but_innocent_copies_are_not(regression):
    X, y = regression
    with pytest.raises(dst.InputError, match="40 of the 40 rows of X_eval are also in X"):
        curve(Ridge(), X, y, X_eval=X[:40])
    tokens = pd.Series([[str(i)] * (1 + i % 2) for i in range(80)])
    mixed = pd.DataFrame(X).assign(site="a", gap=np.nan)
    for table, points in [
        (X, X[::-1]),
        (pd.DataFrame(X), X[:20]),
        (sparse.csr_array(X), X[:20]),
        (X[:50], X[30:]),
        (mixed, mixed[:20]),
        (tokens, tokens[:20]),
    ]:
        with pytest.raises(dst.InputError, match="also in X"):
            check_points(table, points)
    random = np.random.default_rng(0)
    for n_columns in range(1, 14):
        discrete = random.random((600, n_columns)) < 0.3
        check_points(discrete[:400], discrete[400:])
    signs = X > 0
    with pytest.raises(dst.InputError, match="also in X"):
        check_points(signs, signs[:40], y, y[:40])


def test_regressions_are_known_by_their_class_unless_categories_are_rare():
    random = np.random.default_rng(0)
    table = pd.DataFrame({"age": random.integers(90, size=500), "site": np.arange(500) % 4})
    search = GridSearchCV(make_pipeline(StandardScaler(), Ridge()), {})

    def encoding(column):
        return make_pipeline(make_column_transformer((OneHotEncoder(), [column])), Ridge())

    for model in search, LassoCV(), encoding("site"):
        assert has_fixed_coefficients(model, table, 200)
    for model in SGDRegressor(), Probe(), encoding("age"), make_pipeline(OneHotEncoder(), Ridge()):
        assert not has_fixed_coefficients(model, table, 200)
    dummies = size_coverage.one_hot(random, 500)[0]
    for X in dummies, sparse.csr_array(dummies), table.astype(str), random.random((500, 201)):
        assert not has_fixed_coefficients(Ridge(), X, 200)


class Fussy(RegressorMixin, BaseEstimator):
    """Fails on a sample of some size that has a given mean."""

    def __init__(self, trigger=None):
        self.trigger = trigger

    def fit(self, X, y):
        self.mean_ = y.mean()
        if self.trigger is not None and np.isclose(self.mean_, self.trigger, rtol=1e-12):
            raise ArithmeticError("unlucky sample")
        return self

    def predict(self, X):
        return np.full(len(X), self.mean_)


@pytest.mark.parametrize(("size", "refit"), [(16, 3), (30, 0)])
def test_a_failure_is_named_or_drops_its_pair(regression, size, refit):
    whole = curve(Fussy(), *regression).compute()
    model = Fussy(float(whole["half_predictions"].sel(train_size=size, refit=refit, point=0)))
    with pytest.raises(dst.RefitError, match=f"Refit {refit} on train_size {size} .* Arithmetic"):
        curve(model, *regression)
    with pytest.warns(dst.StabilityWarning, match="1 of 3 pairs had a failure"):
        result = curve(model, *regression, on_error="skip")
    assert result["refit"].values.tolist() == [i for i in range(6) if i // 2 != refit // 2]
    y = regression[1]
    assert_equals_a_loop(
        result, lambda rows: np.full(80, y[rows].mean()), lambda said, at: r2_score(y[at], said)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sizes": [20, 33]}, "at most 32, as two disjoint halves"),
        ({"sizes": [41], "X_eval": np.ones((2, 4))}, "at most 40"),
        ({"sizes": [4, 20]}, "at least 5"),
        ({"sizes": [30, 20]}, "20 comes after 30"),
        ({"sizes": [20, 20]}, "20 is repeated"),
        ({"sizes": np.array([0.1, 0.2])}, "not fractions.* is 8"),
        ({"sizes": [10.5]}, "whole numbers"),
        ({"sizes": 20}, "must list"),
        ({"sizes": []}, "must list"),
        ({"groups": np.arange(80) // 20}, "80 rows in 4 groups are too few"),
        ({"groups": np.arange(80) // 10}, "at least 20, for a half to hold 2 groups"),
        ({"groups": np.arange(80) // 10, "sizes": None}, "hold 5 groups.*pass sizes="),
        ({"n_pairs": 1}, "n_pairs"),
        ({"on_error": "ignore"}, "on_error"),
    ],
)
def test_bad_input_is_named(regression, options, message):
    with pytest.raises(dst.InputError, match=message):
        curve(Ridge(), *regression, **options)


def test_default_sizes_allow_for_a_rare_class():
    X = np.zeros((1000, 1))
    for n_events, sizes in (500, [50, 100, 200, 400]), (50, [100, 159, 252, 400]):
        result = curve(DummyClassifier(), X, np.arange(1000) < n_events, None)
        assert result["train_size"].values.tolist() == sizes
    with pytest.raises(dst.InputError, match=r"at least 200, .* 10 rows that have the rarer"):
        curve(DummyClassifier(), X, np.arange(1000) < 10, [100, 400])


def test_a_curve_is_neither_an_audit_nor_a_search(binary):
    result = curve(GaussianNB(), *binary, prediction_method="predict_proba")
    of_audits = [dst.summarize, dst.corrected_performance, dst.instability_interval]
    of_audits += [dst.calibration_stability, dst.corrected_decision_curve, dst.plot_convergence]
    for reducer in [*of_audits, dst.ecv_risk, dst.gcv_risk, dst.holdout_risk, dst.plot_risk_curve]:
        with pytest.raises(dst.InputError, match=r"bootstrap_predictions|ensemble_predictions"):
            reducer(result)
    audit = dst.bootstrap_predictions(GaussianNB(), *binary, n_bootstrap=2)
    for reducer in dst.plot_stability_curve, lambda given: dst.required_sample_size(given, 0.1):
        with pytest.raises(dst.InputError, match=r"needs a curve.*got an audit"):
            reducer(audit)


def test_a_kernel_that_is_wrong_on_small_halves_is_not_used(regression, monkeypatch):
    right = LinearKernel.fit

    def wrong(self, features, draws, **options):
        pairs = zip(right(self, features, draws, **options), draws, strict=True)
        return [f._replace(predictions=f.predictions + (len(d.rows) == 20)) for f, d in pairs]

    assert curve(Ridge(), *regression, [10, 20, 30]).attrs["engine"] == "linear"
    monkeypatch.setattr(LinearKernel, "fit", wrong)
    result = curve(Ridge(), *regression, [10, 20, 30])
    assert result.attrs["engine"] == "sklearn"
    assert result.attrs["engine_reason"].startswith("at 20 rows, Ridge differs")


def awkward_table():
    """Small halves lack categories and a class, have an empty column, and separate."""
    X, y = patients(0, 400)
    random = np.random.default_rng(0)
    table = pd.DataFrame(X).add_prefix("x").mask(random.random(X.shape) < [0, 0, 0, 0, 0.1, 0.9])
    table["site"] = random.choice(list("abcde"), len(y), p=[0.6, 0.25, 0.1, 0.04, 0.01])
    labels = np.where(random.random(len(y)) < 0.04, "rare", np.where(y, "ill", "well"))
    return table, labels, X[:, 0] + random.normal(size=len(y))


def prepared(model):
    numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    sites = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    return make_pipeline(make_column_transformer((sites, ["site"]), remainder=numbers), model)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "model",
    [
        prepared(LogisticRegression(C=1e4)),
        prepared(LinearRegression()),
        prepared(LassoCV(cv=3, alphas=10)),
        prepared(RandomForestClassifier(10)),
        prepared(HistGradientBoostingClassifier(max_iter=5, min_samples_leaf=3)),
        GridSearchCV(prepared(LogisticRegression()), {"logisticregression__C": [0.1, 10]}, cv=2),
    ],
    ids=["logistic", "linear", "lasso", "forest", "boosting", "search"],
)
def test_kernels_equal_the_estimator_at_every_size(model):
    table, labels, numbers = awkward_table()
    has_classes = hasattr(model, "predict_proba")
    y, method = (labels, "predict_proba") if has_classes else (numbers, "predict")
    fast, own = (
        curve(model, table, y, [20, 50, 160], prediction_method=method, engine=engine)
        for engine in ("auto", "sklearn")
    )
    assert "sklearn" not in fast.attrs["engine"]
    xr.testing.assert_allclose(fast, own, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", [RandomForestRegressor(5), GradientBoostingRegressor(n_estimators=10)]
)
def test_ties_that_rounding_breaks_in_regression_trees_leave_the_curve_alone(model):
    X, y, _ = size_coverage.numbers(np.random.default_rng(0), 300)
    fast, own = (
        curve(clone(model), X, y, [15, 120], n_pairs=50, engine=e) for e in ("auto", "sklearn")
    )
    assert fast.attrs["engine"] != "sklearn"
    np.testing.assert_allclose(fast["mape"], own["mape"], rtol=0.03)


@pytest.mark.slow
def test_a_cluster_gives_the_same_curve(binary, client):
    options = {"prediction_method": "predict_proba", "groups": np.arange(80) // 2}
    here = curve(LogisticRegression(), *binary, **options).compute()
    with dask.config.set(scheduler=client):
        xr.testing.assert_identical(curve(LogisticRegression(), *binary, **options).compute(), here)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["logistic", "forest"])
def test_the_curve_and_four_times_the_data_match_fresh_samples(name):
    case = size_coverage.CASES[name]._replace(n_fresh=20 if name == "forest" else 100)
    sizes = np.array([50, 100, 200, 400, 4 * case.n_rows])
    truth = [size_coverage.true_mape(case, size) for size in sizes]
    for seed in range(3):
        [line] = lines_of(computed(size_coverage.curve_of(case, seed), "mape"))
        np.testing.assert_allclose(line.curve["mape"], truth[:-1], rtol=0.25)
        np.testing.assert_allclose(line.law.at(sizes).middle, truth, rtol=0.25)


@pytest.mark.slow
def test_intervals_cover_the_true_size():
    case = size_coverage.CASES["logistic"]._replace(n_fresh=200)
    _, ratios, covers = size_coverage.judge(case, range(40))
    assert (covers.mean(axis=0) >= 0.85).all()
    np.testing.assert_allclose(np.median(ratios, axis=0), 1, atol=0.25)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::dask_stability.errors.StabilityWarning")
@pytest.mark.parametrize(
    "name",
    [
        "logistic, 20 skewed and binary",
        "logistic, 26 events",
        "logistic, C=0.05",
        "logistic, 100 categories",
    ],
)
def test_regressions_whose_curves_bend_are_extrapolated_within_a_quarter(name):
    case = size_coverage.CASES[name]._replace(n_fresh=100)
    ratios, sizes, covers = size_coverage.judge(case, range(12))
    np.testing.assert_allclose(ratios.mean(axis=0), 1, atol=0.2)
    assert np.mean(np.abs(ratios[:, -1] - 1) < 0.25) >= 0.75
    assert np.mean(np.isnan(sizes[:, -1])) <= 0.35 and covers.mean() >= 0.85
