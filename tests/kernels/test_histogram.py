"""Histogram boosting's kernel against the estimator's own fit."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone, is_classifier
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier as Classifier
from sklearn.ensemble import HistGradientBoostingRegressor as Regressor
from sklearn.impute import SimpleImputer
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder

from dask_stability import kernels
from dask_stability.errors import Unsupported
from dask_stability.kernels.histogram.training import held_out
from dask_stability.study.resampling.base import Draw
from dask_stability.study.sample import Sample
from dask_stability.study.tables import take
from tests.helpers import audit
from tests.kernels.helpers import both_engines

pytestmark = pytest.mark.filterwarnings("ignore:The validation split inside")
SMALL = {"max_iter": 8, "min_samples_leaf": 5}


def table(n_rows, random):
    """Columns that are smooth, gappy, tied, complementary, constant and rare; and a score."""
    X = random.normal(size=(n_rows, 8))
    X[:, 2], X[:, 3], X[:, 4] = X[:, 2].round(1), random.integers(5, size=n_rows), X[:, 4] > 0
    X[:, 5], X[:, 6], X[:, 7] = 1 - X[:, 4], 3.0, X[:, 7] > 1.8
    score = X[:, 0] + X[:, 1] * X[:, 4] + X[:, 3] % 2 + random.normal(size=n_rows)
    for column in 1, 3:
        X[random.random(n_rows) < 0.15, column] = np.nan
    return X, score


def frame(n_rows=300):
    X, score = table(n_rows, np.random.default_rng(0))
    words = pd.Series(X[:, 3]).map(dict(enumerate("edcba")))
    words[:2] = "rare", "rarer"
    return pd.DataFrame({"x": X[:, 0], "word": words, "gappy": X[:, 1], "flag": X[:, 4]}), score


class Refit:
    """One resample, predicted at the training rows and at new ones with gaps in every column."""

    def __init__(self, model, X, y, random, weights=None, rows=None):
        new = X[:40] + random.choice([0, 0.05, -9, np.nan], size=X[:40].shape)
        classes, target = np.unique(y, return_inverse=True) if is_classifier(model) else (None, y)
        self.model, self.sample = model, Sample(X, y, (X, new), target, classes, weights)
        rows = random.integers(len(y), size=len(y)) if rows is None else rows
        self.draw = Draw(0, rows, np.bincount(rows, minlength=len(y)), 0, model.random_state)
        [self.kernel] = kernels.find(model, self.sample)
        self.features = kernels.UsersFeatures(self.sample)

    def ours(self):
        [fitted] = self.kernel.attempt(self.features, [self.draw])
        return fitted and fitted.predictions

    def retraced(self):
        return self.kernel.retrace(self.features, self.draw, self.fitted).predictions

    def own(self):
        sample, rows = self.sample, self.draw.rows
        weights = None if sample.weights is None else sample.weights[rows]
        self.fitted = clone(self.model).fit(take(sample.X, rows), sample.y[rows], weights)
        points = np.vstack(sample.points)
        if sample.classes is None:
            return self.fitted.predict(points)
        out = np.zeros((len(points), len(sample.classes)))
        out[:, np.isin(sample.classes, self.fitted.classes_)] = self.fitted.predict_proba(points)
        return out


def assert_same(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-10, atol=1e-10)


def random_refit(seed, *, has_categories=False):
    random = np.random.default_rng(seed)

    def any_of(*choices):
        return choices[random.integers(len(choices))]

    X, score = table(any_of(12, 60, 400, 510), random)
    params = {
        "max_iter": any_of(1, 6, 12),
        "learning_rate": any_of(0.1, 0.3),
        "max_leaf_nodes": any_of(2, 7, 31, None),
        "max_depth": any_of(None, None, 1, 4),
        "min_samples_leaf": any_of(1, 5, 20),
        "l2_regularization": any_of(0, 0, 1.5),
        "max_bins": any_of(6, 30, 249, 255) if has_categories else any_of(2, 30, 249, 255),
        "max_features": any_of(1.0, 1.0, 0.1, 0.6),
        "early_stopping": any_of("auto", "auto", True),
        "validation_fraction": any_of(0.1, 0.3, 9, None),
        "n_iter_no_change": any_of(1, 3),
        "tol": any_of(1e-7, 0.01),
        "categorical_features": [3, 4, 7] if has_categories else any_of(None, "from_dtype"),
        "random_state": seed,
    }
    class_weight = any_of(None, None, "balanced", {0: 0.3, 1: 2})
    model, y = any_of(
        (Regressor(**params), score),
        (Regressor(**params), score.round()),
        (Regressor(loss="poisson", **params), np.maximum(score, 0).round()),
        (Classifier(class_weight=class_weight, **params), score > 0.5),
        (Classifier(class_weight=class_weight, **params), np.digitize(score, [0, 1, 4])),
    )
    weights = random.gamma(2, 1, len(y))
    return Refit(model, X, y, random, any_of(None, None, weights, weights.round(1), weights // 1))


def check_random_refits(seeds, **options):
    n_declined = n_different = 0
    for seed in seeds:
        refit = random_refit(seed, **options)
        if (ours := refit.ours()) is None:
            n_declined += 1
            continue
        own = refit.own()
        assert_same(refit.retraced(), own)
        n_different += not np.allclose(ours, own, rtol=1e-10, atol=1e-10)
    assert n_declined <= 1 + len(seeds) // 25  # tiny resamples, on which the estimator fails
    assert n_different <= len(seeds) // 100  # where a rounded sum decides a tie


def test_refits_equal_the_estimators():
    check_random_refits(range(25))


@pytest.mark.slow
@pytest.mark.parametrize("has_categories", [False, True])
def test_many_refits_equal_the_estimators(has_categories):
    check_random_refits(range(25, 325), has_categories=has_categories)


@pytest.mark.parametrize("encoder", [OneHotEncoder, OrdinalEncoder])
def test_an_audit_of_a_pipeline_is_unchanged(encoder):
    X, score = frame()
    options = {"handle_unknown": "use_encoded_value", "unknown_value": np.nan}
    if encoder is OneHotEncoder:
        options = {"handle_unknown": "ignore", "sparse_output": False}
    steps = (encoder(**options), ["word"]), (SimpleImputer(strategy="median"), ["gappy"])
    model = make_pipeline(
        make_column_transformer(*steps, remainder="passthrough"),
        Classifier(early_stopping=True, max_features=0.7, **SMALL),
    )
    fast, own = both_engines(model, X, score > 0, "prepared+histogram-boosting", n=3)
    np.testing.assert_allclose(fast["bootstrap"], own["bootstrap"], atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("chosen", ["from_dtype", ["word", "flag"], [False, True, False, True]])
def test_an_audit_with_categories_is_unchanged(chosen):
    X, score = frame()
    X["word"] = pd.Categorical(X["word"], ["unused", "e", "rare", "a", "c", "b", "d", "rarer"])
    model = Regressor(categorical_features=chosen, early_stopping=True, **SMALL)
    fast, own = both_engines(model, X, score, "histogram-boosting")
    np.testing.assert_allclose(fast["bootstrap"], own["bootstrap"], atol=1e-6)


@pytest.mark.slow
def test_categories_with_equal_effects_are_ordered_alike():
    X = np.repeat(np.arange(12.0), 12)[:, None]
    model = Regressor(categorical_features=[0], max_leaf_nodes=2, random_state=0, **SMALL)
    refit = Refit(model, X, X[:, 0] % 3 // 2, np.random.default_rng(0), rows=np.arange(144))
    assert_same(refit.ours(), refit.own())


def test_rounded_sums_are_retraced_to_the_bit():
    random = np.random.default_rng(0)
    X, score = table(400, random)
    model = Regressor(max_bins=249, random_state=0, **SMALL)
    refit = Refit(model, X, score, random, weights=random.lognormal(0, 6, 400))
    own = refit.own()
    np.testing.assert_array_equal(refit.retraced(), own)


@pytest.mark.parametrize("weight", [0.1, 1.0, None])
def test_quantiles_that_fall_between_two_values(weight):
    random = np.random.default_rng(0)
    X, weights = np.arange(510.0)[:, None] / 10, weight and np.full(510, weight)
    model = Regressor(max_iter=1, min_samples_leaf=1, max_leaf_nodes=None, random_state=0)
    refit = Refit(model, X, X[:, 0], random, weights)
    assert_same(refit.ours(), refit.own())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("n_rows", "is_weighted"), [(10_000, False), (10_001, True), (230_000, False), (230_000, True)]
)
def test_large_tables_stop_early_and_are_binned_on_a_subsample(n_rows, is_weighted):
    random = np.random.default_rng(0)
    X, score = table(n_rows, random)
    model = Classifier(max_iter=20, tol=0.02, n_iter_no_change=2, random_state=0)
    refit = Refit(model, X, score > 0, random, random.gamma(2, 1, n_rows) if is_weighted else None)
    assert_same(refit.ours(), refit.own())
    assert (refit.fitted.n_iter_ < 20) == (n_rows > 10_000)


@pytest.mark.slow
def test_a_table_wider_than_one_group_of_columns():
    random = np.random.default_rng(0)
    X = random.normal(size=(600, 70))
    X[:, :20], y = random.integers(4, size=(600, 20)), X[:, 25::8].sum(axis=1)
    model = Regressor(
        categorical_features=list(range(20)), max_features=0.5, random_state=0, **SMALL
    )
    refit = Refit(model, X, y + X[:, 3], random)
    assert_same(refit.ours(), refit.own())


@pytest.mark.parametrize("stops", [False, True])
def test_stages_equal_separate_fits_at_any_points(stops):
    X, score = table(200, np.random.default_rng(0))
    model = Classifier(early_stopping=stops, n_iter_no_change=2, max_features=0.5, random_state=0)
    sizes, y, points = [1, 4, 60], np.digitize(score, [0, 1]), np.array([150, 3, 77])
    refits = [
        Refit(clone(model).set_params(max_iter=size), X, y, np.random.default_rng(1))
        for size in sizes
    ]
    first = refits[0]
    stages = first.kernel.stages(first.features.predicting_at(points), first.draw, sizes)
    for stage, refit in zip(stages, refits, strict=True):
        np.testing.assert_array_equal(stage.predictions, refit.ours()[points])


def test_a_class_that_a_draw_lacks_has_no_chance_and_shifts_the_class_weights():
    random = np.random.default_rng(0)
    X, score = table(200, random)
    y = np.digitize(score, [0, 1])
    model = Classifier(class_weight={0: 4, 1: 1, 2: 9}, random_state=0, **SMALL)
    refit = Refit(model, X, y, random, rows=np.flatnonzero(y > 0))
    assert_same(refit.ours(), refit.own())
    assert not refit.ours()[:, 0].any()
    assert Refit(model, X, y, random, rows=np.flatnonzero(y == 1)).ours() is None


def test_a_column_with_only_gaps_fails_or_not_as_in_the_estimator():
    random = np.random.default_rng(0)
    X, score = table(100, random)
    rows = np.flatnonzero(np.isnan(X[:, 1])).repeat(3)
    refit = Refit(Regressor(random_state=0, **SMALL), X, score, random, rows=rows)
    try:
        own = refit.own()
    except ValueError:
        assert refit.ours() is None
    else:
        assert_same(refit.ours(), own)


@pytest.mark.parametrize("is_stratified", [False, True])
def test_rows_are_held_out_as_by_train_test_split(is_stratified):
    random = np.random.default_rng(0)
    for seed in range(100):
        totals = random.choice([1, 2, 7, 7, 7, 12, 49], random.integers(2, 6))
        classes = random.permutation(np.repeat(np.arange(len(totals)), totals))
        rows, size = np.arange(len(classes)) * 2, [0.1, 0.5, 0.97, 5][seed % 4]
        strata = classes if is_stratified else None
        try:
            kept, out = train_test_split(rows, test_size=size, stratify=strata, random_state=seed)
        except ValueError:
            with pytest.raises(Unsupported):
                held_out(rows, size, strata, np.random.RandomState(seed))
        else:
            ours = held_out(rows, size, strata, np.random.RandomState(seed))
            assert (list(ours[0]), sorted(ours[1])) == (list(kept), sorted(out))


@pytest.mark.parametrize("params", [{"max_leaf_nodes": 1}, {"max_bins": 256}, {"max_iter": 2.5}])
def test_settings_that_the_estimator_rejects_are_refused(params):
    X, score = table(60, np.random.default_rng(0))
    with pytest.raises(Unsupported, match=next(iter(params))):
        kernels.find(Regressor(**params), Sample(X, score, (X,), score, None))


@pytest.mark.parametrize(
    "params",
    [
        {"loss": "absolute_error"},
        {"monotonic_cst": [1, 0]},
        {"interaction_cst": "no_interactions"},
        {"scoring": "r2"},
    ],
    ids=str,
)
def test_other_settings_are_left_to_the_estimator(params):
    X, score = table(60, np.random.default_rng(0))
    result = audit(Regressor(max_iter=1, **params), X[:, :2], score, 2)
    assert result.attrs["engine"] == "sklearn"
    assert next(iter(params)) in result.attrs["engine_reason"]
