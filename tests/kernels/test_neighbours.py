"""The kernel for nearest neighbours, against scikit-learn's own fits and against brute force."""

import dask
import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist
from sklearn.base import clone, is_classifier
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from threadpoolctl import threadpool_limits

from dask_stability import kernels
from dask_stability.kernels.neighbours import kernel as neighbours
from dask_stability.kernels.neighbours.search import nearest
from dask_stability.study.resampling.base import Draw
from dask_stability.study.sample import Sample
from tests.helpers import audit
from tests.kernels.helpers import both_engines


@pytest.fixture(autouse=True)
def one_thread():
    """As in a run. With more, brute force decides its ties otherwise."""
    with threadpool_limits(1), dask.config.set(num_workers=1):
        yield


@pytest.fixture
def asked(monkeypatch):
    """The number of doubtful points each time that scikit-learn is asked."""
    sizes, ask = [], neighbours.ask

    def counting(*arguments, is_doubtful, **options):
        sizes.append(is_doubtful.sum())
        return ask(*arguments, is_doubtful=is_doubtful, **options)

    monkeypatch.setattr(neighbours, "ask", counting)
    return sizes


def smooth(n_rows=300, n_columns=4):
    random = np.random.default_rng(0)
    X = random.normal(size=(n_rows, n_columns))
    return X, X[:, 0] + random.normal(size=n_rows)


def tied(n_rows=1300, n_columns=4, unit=0.1):
    """Rows on a grid, some of them repeated with other outcomes."""
    X, y = smooth(n_rows, n_columns)
    X = np.rint(X * 16).astype(int)
    X[:10] = X[10:20]
    return X * unit, y


def outcome_for(model, y):
    return np.digitize(y, [-0.5, 0.7]) if is_classifier(model) else y


def kernel_for(model, X, y):
    classes = np.unique(y) if is_classifier(model) else None
    sample = Sample(X, y, (X,), y, classes)
    [kernel] = kernels.find(model, sample)
    return kernel, kernels.UsersFeatures(sample)


def draw_of(rows, n_rows):
    return Draw(0, rows, np.bincount(rows, minlength=n_rows), 0)


def resamples(n_rows, n):
    return [draw_of(r, n_rows) for r in np.random.default_rng(1).integers(n_rows, size=(n, n_rows))]


def assert_same(fast, own, tolerance=1e-12):
    np.testing.assert_allclose(fast["bootstrap"], own["bootstrap"], rtol=0, atol=tolerance)


@pytest.mark.parametrize("seed", range(20))
def test_the_search_finds_what_brute_force_does(seed):
    random = np.random.default_rng(seed)
    n_rows, n_columns = random.choice([1, 7, 90, 700]), random.choice([1, 3, 30])
    matrix = random.normal(size=(n_rows, n_columns))
    matrix = [matrix, matrix.round(), np.exp(8 * matrix), 0 * matrix, matrix + 1e9][seed % 5]
    rows = np.unique(random.integers(n_rows, size=n_rows))
    points = random.integers(n_rows, size=random.choice([1, 17, 500]))
    depth, is_squared = int(random.choice([1, 6, 40])), bool(seed % 2)
    found = nearest(matrix, rows=rows, points=points, depth=depth, is_squared=is_squared)
    every = cdist(matrix[points], matrix, "sqeuclidean" if is_squared else "cityblock")
    n = min(depth, len(rows))
    np.testing.assert_allclose(found.distances[:, :n], np.sort(every[:, rows])[:, :n], rtol=1e-13)
    listed = found.rows[:, :n]
    np.testing.assert_allclose(found.distances[:, :n], np.take_along_axis(every, listed, 1), 1e-13)
    assert np.isin(listed, rows).all() and np.diff(np.sort(listed)).all()
    assert np.isinf(found.distances[:, n:]).all()


@pytest.mark.parametrize(
    "model",
    [
        KNeighborsClassifier(4),
        KNeighborsClassifier(7, weights="distance", metric="manhattan", algorithm="ball_tree"),
        KNeighborsRegressor(1, algorithm="brute"),
        KNeighborsRegressor(40, weights="distance"),
    ],
)
def test_without_ties_scikit_learn_is_not_needed(model, asked):
    X, y = smooth()
    assert_same(*both_engines(model, X, outcome_for(model, y), "neighbours"))
    assert not asked


@pytest.mark.parametrize("kind", [KNeighborsClassifier, KNeighborsRegressor])
@pytest.mark.parametrize(
    ("options", "unit"),
    [
        ({"algorithm": "kd_tree"}, 0.1),
        ({"algorithm": "ball_tree", "weights": "distance"}, 0.1),
        ({"algorithm": "brute"}, 0.1),
        ({"algorithm": "brute"}, 1),
        ({"algorithm": "brute", "p": 1}, 0.1),
    ],
)
def test_ties_are_decided_as_scikit_learn_decides_them(kind, options, unit, asked):
    model, (X, y) = kind(3, **options), tied(unit=unit)
    y = outcome_for(model, y)
    kernel, features = kernel_for(model, X, y)
    draws = resamples(len(X), 4)
    for draw, fit in zip(draws, kernel.fit(features, draws), strict=True):
        own = clone(model).fit(X[draw.rows], y[draw.rows])
        expected = own.predict_proba(X) if is_classifier(model) else own.predict(X)
        np.testing.assert_allclose(fit.predictions, expected, rtol=0, atol=1e-12)
        if is_classifier(model):
            assert np.array_equal(fit.predictions.argmax(axis=1), own.predict(X))
    assert len(asked) == 4


def test_points_asked_about_in_their_places_are_rounded_as_among_all():
    X, y = smooth(1400, 30)
    fitted = KNeighborsRegressor().fit(X, y)
    is_wanted = np.random.default_rng(0).random(1400) < 0.01
    points = neighbours._in_their_places(is_wanted)
    assert set(np.flatnonzero(is_wanted)) <= set(points) and len(points) < 700
    assert np.array_equal(fitted.kneighbors(X[points])[0], fitted.kneighbors(X)[0][points])


def test_ties_at_other_points_than_the_training_rows(asked):
    X, y = tied(2600)
    model = KNeighborsRegressor(algorithm="brute")
    assert_same(*both_engines(model, X[:500], y[:500], "neighbours", n=5, X_eval=X[500:]))
    assert asked


@pytest.mark.parametrize("n_columns", [15, 16])
@pytest.mark.parametrize("k", [19, 20])
def test_it_is_known_when_scikit_learn_uses_brute_force(n_columns, k):
    model, (X, y) = KNeighborsRegressor(k), smooth(41, n_columns)
    _, features = kernel_for(model, X, y)
    is_brute = model.fit(X, y)._fit_method == "brute"
    assert neighbours.is_brute(model, features, k=k, n_drawn=41) == is_brute


@pytest.mark.parametrize("kind", [KNeighborsClassifier, KNeighborsRegressor])
def test_brute_forces_rounding_of_zero_moves_little(kind):
    X, y = smooth(1100, 20)
    X[:5] = X[5:10] + 1e-7  # whose weights rounding alone decides
    model = kind(weights="distance")
    assert_same(*both_engines(model, X, outcome_for(model, y), "neighbours", n=5), tolerance=1e-5)


def test_equal_votes_give_the_label_that_predict_does():
    X, y = smooth()
    model, labels = KNeighborsClassifier(2), np.array(["c", "a", "b"])[np.digitize(y, [0, 3])]
    labels[0] = "aa"  # a class that some resamples lack
    fast, own = (audit(model, X, labels, engine=engine) for engine in ("auto", "sklearn"))
    assert fast.attrs["engine"] == "neighbours"
    assert np.array_equal(fast["bootstrap"], own["bootstrap"])


@pytest.mark.parametrize("weights", ["uniform", "distance"])
def test_a_shared_listing_and_stages_give_the_bits_of_a_fit_alone(weights):
    X, y = tied()
    model, sizes = KNeighborsRegressor(weights=weights), [1, 4, 9]
    kernel, features = kernel_for(model, X, y)
    for draw in resamples(len(X), 5):
        for k, stage in zip(sizes, kernel.stages(features, draw, sizes), strict=True):
            alone, fresh = kernel_for(clone(model).set_params(n_neighbors=k), X, y)
            assert np.array_equal(stage.predictions, alone.fit(fresh, [draw])[0].predictions)


def test_a_fold_far_from_its_training_rows_outruns_the_listing():
    X, y = smooth(600, 2)
    held, kept = np.flatnonzero(X[:, 0] > 0), np.flatnonzero(X[:, 0] <= 0)
    kernel, features = kernel_for(KNeighborsRegressor(), X, y)
    expected = KNeighborsRegressor().fit(X[kept], y[kept]).predict(X[held])
    for fit in kernel.fit(features.predicting_at(held), [draw_of(kept, 600)] * 10):
        np.testing.assert_allclose(fit.predictions, expected, rtol=0, atol=1e-12)


def test_a_prepared_table_that_is_wide_is_left_to_scikit_learn():
    X, y = smooth(40, 500)
    assert audit(KNeighborsRegressor(), X, y, 2).attrs["engine"] == "neighbours"
    result = audit(make_pipeline(StandardScaler(), KNeighborsRegressor()), X, y, 2)
    assert "too many columns" in result.attrs["engine_reason"]


def test_a_crowd_of_equal_rows_is_left_to_scikit_learn(asked):
    X, y = smooth(1200)
    X[:100], y[:99] = 0, 1.0
    assert_same(*both_engines(KNeighborsRegressor(), X, y, "neighbours", n=5))
    assert min(asked) >= 100


def test_a_draw_with_fewer_rows_than_neighbours_is_declined():
    kernel, features = kernel_for(KNeighborsRegressor(), *smooth())
    assert kernel.fit(features, [draw_of(np.arange(4), 300)]) == [None]


@pytest.mark.parametrize("is_sparse", [False, True])
def test_each_draw_of_a_pipeline_has_the_neighbours_of_its_own_table(is_sparse):
    numbers, y = smooth(400, 3)
    numbers[::9, 1] = np.nan
    X = pd.DataFrame(numbers, columns=list("abc"))
    X["text"] = ["rare", *(f"level {i % 19}" for i in range(399))]
    prepare = make_column_transformer(
        (SimpleImputer(strategy="median"), list("abc")),
        (OneHotEncoder(handle_unknown="ignore", sparse_output=is_sparse), ["text"]),
    )
    model = make_pipeline(prepare, StandardScaler(with_mean=not is_sparse), KNeighborsClassifier())
    assert_same(*both_engines(model, X, y > 0, "prepared+neighbours", n=6))


def test_with_threads_brute_force_decides_a_tied_draw_whole():
    X, y = tied(unit=1)
    model = KNeighborsRegressor(algorithm="brute")
    with dask.config.set({"stability.threads-per-refit": 2}):
        assert_same(*both_engines(model, X, y, "sklearn", n=2))


@pytest.mark.parametrize(
    ("options", "change", "reason"),
    [
        ({"metric": "cosine"}, np.asarray, "metric"),
        ({"p": 3}, np.asarray, "a p"),
        ({"weights": np.ones_like}, np.asarray, "weights"),
        ({"n_neighbors": 250}, np.asarray, "n_neighbors"),
        ({}, np.float32, "float32"),
        ({}, np.sign, "ties"),
        ({}, lambda X: X * 1e151, "too large"),
    ],
)
def test_a_refusal_says_why(options, change, reason):
    X, y = smooth()
    result = audit(KNeighborsRegressor(**options), change(X), y, 2)
    assert result.attrs["engine"] == "sklearn" and reason in result.attrs["engine_reason"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60))
def test_any_settings_on_awkward_tables_give_scikit_learns_predictions(seed):
    random = np.random.default_rng(seed)

    def pick(*options):
        return options[random.integers(len(options))]

    X, y = pick(smooth, tied)(pick(60, 1300), pick(2, 5, 20))
    X = pick(X, X + 1e4, X * np.logspace(-3, 3, X.shape[1]), np.rint(10 * X).astype(int))
    model = pick(KNeighborsClassifier, KNeighborsRegressor)(
        pick(1, 2, 5, 30),
        weights=pick("uniform", "distance"),
        algorithm=pick("auto", "brute", "kd_tree", "ball_tree"),
        p=pick(1, 2, 2),
    )
    method = pick("predict", "predict_proba") if is_classifier(model) else "predict"
    fast, own = (
        audit(model, X, outcome_for(model, y), 6, prediction_method=method, engine=engine)
        for engine in ("auto", "sklearn")
    )
    has_ties = any(words in fast.attrs["engine_reason"] for words in ("ties", "every resample"))
    assert fast.attrs["engine"] == "neighbours" or has_ties
    assert_same(fast, own, tolerance=1e-4 if model.weights == "distance" else 1e-12)
