"""Every refit is the user's own model, on the user's own rows."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import BaggingRegressor, RandomForestRegressor
from sklearn.feature_selection import SelectKBest, mutual_info_regression
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.multioutput import RegressorChain
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, TargetEncoder
from sklearn.tree import DecisionTreeRegressor

import dask_stability as dst
from tests.helpers import audit, resample

random = np.random.default_rng(0)
X = random.normal(size=(200, 4))
Y = X[:, 3] + random.normal(size=200)
FRAME, SERIES = pd.DataFrame(X, columns=list("abcd")), pd.Series(Y, name="y")


def refits(model, X=X, y=Y, **options):
    return audit(model, X, y, 6, **options)["bootstrap"].values


def assert_follows_the_seed(model, X, **options):
    """On fixed resamples, a refit changes with ``random_state`` and not with the global state."""
    draws, found = [resample(index, len(Y)) for index in range(2)], []
    for global_seed, seed in (1, 0), (2, 0), (1, 1):
        np.random.seed(global_seed)  # noqa: NPY002
        result = audit(model, X, Y, resamples=draws, random_state=seed, **options)
        found.append(np.vstack([result["original"], result["bootstrap"]]))
    assert_array_equal(found[0], found[1])
    assert not np.allclose(found[0], found[2])


class OnATable(RegressorMixin, BaseEstimator):
    """Ridge, on the table that ``how`` puts together."""

    def __init__(self, how):
        self.how = how

    def fit(self, X, y):
        table = {
            "join": lambda: X.join(y),
            "by position": lambda: pd.concat([X, pd.Series(y.to_numpy(), name="y")], axis=1),
            "by label": lambda: FRAME.loc[X.index].assign(y=y.to_numpy()),
        }[self.how]()
        self.ridge_ = Ridge().fit(table[X.columns], table["y"])
        return self

    def predict(self, X):
        return self.ridge_.predict(X)


@pytest.mark.parametrize("how", ["join", "by position"])
def test_a_resample_has_a_fresh_index(how):
    assert_allclose(refits(OnATable(how), FRAME, SERIES), refits(Ridge()))


def test_pandas_output_and_a_table_with_repeated_labels():
    union = make_pipeline(StandardScaler(), Ridge()).set_output(transform="pandas")
    assert_allclose(refits(union, FRAME, SERIES), refits(make_pipeline(StandardScaler(), Ridge())))
    twice = np.arange(200) // 2
    result = audit(OnATable("join"), FRAME.set_axis(twice), SERIES.set_axis(twice), 3)
    assert_allclose(result["original"], Ridge().fit(X, Y).predict(X))


def test_a_model_that_reads_the_index_is_refused():
    with pytest.raises(dst.InputError, match="reads the index"):
        refits(OnATable("by label"), FRAME, SERIES)

    class Weighted(DecisionTreeRegressor):  # at its own rows it gives y, whatever the weights
        def fit(self, X, y):
            return super().fit(X, y, sample_weight=np.exp(2 * FRAME["a"].loc[X.index]))

    with pytest.raises(dst.InputError, match="reads the index"):
        refits(Weighted(), FRAME, SERIES)


class Descent:
    weights = 0

    def fit(self, X, y):
        self.weights = self.weights + X.T @ (y - (X * self.weights).sum(axis=1)) / len(y) / 2
        return self

    def predict(self, X):
        return X @ self.weights


class ChoosesOnce:
    def __init__(self, n_columns):
        self.n_columns, self.columns = n_columns, None

    def fit(self, X, y):
        if self.columns is None:
            self.columns = np.argsort(-np.abs(X.T @ y))[: self.n_columns]
        return self

    def transform(self, X):
        return X[:, self.columns]


class Afresh:
    def __init__(self, penalty):
        self.ridge = Ridge(penalty)

    def fit(self, X, y):
        self.ridge.fit(X, y)
        return self

    def predict(self, X):
        return self.ridge.predict(X)


class Wraps:
    def __init__(self, model):
        self.model = model

    def fit(self, X, y):
        self.model.fit(X, y)

    def predict(self, X):
        return self.model.predict(X)


class Remembers:
    def __init__(self, digits):
        self._digits, self._seen = digits, {}

    def fit(self, X, y):
        self._seen.update(zip(X[:, 0].round(self._digits), y, strict=True))

    def predict(self, X):
        return [self._seen.get(x, 0.0) for x in X[:, 0].round(self._digits)]


@pytest.mark.filterwarnings("ignore:Warm-start")
@pytest.mark.parametrize(
    "make",
    [
        lambda: Remembers(9),
        lambda: Wraps(Remembers(9)),
        lambda: Wraps(RandomForestRegressor(3, warm_start=True, random_state=0)),
    ],
)
def test_state_is_found_wherever_it_is_kept(make):
    model = make()
    assert_array_equal(refits(model), refits(make))
    model.fit(X, Y)
    with pytest.raises(dst.InputError, match="fitted already"):
        refits(model)


def test_an_object_is_refused_unless_it_is_as_its_constructor_made_it():
    fitted = Descent().fit(X, Y)
    noise = np.random.default_rng(1).normal(size=(200, 50))
    selecting = make_pipeline(ChoosesOnce(5).fit(noise, Y), Ridge())
    for model, features in (fitted, X), (lambda: fitted, X), (selecting, noise):
        with pytest.raises(dst.InputError, match="fitted already"):
            refits(model, features)
    assert_array_equal(refits(Descent()), refits(lambda: Descent()))
    assert_allclose(refits(lambda: Afresh(2)), refits(Ridge(2)))
    with pytest.raises(dst.InputError, match=r"lambda: Afresh\(...\)"):
        refits(Afresh(2))  # which does not keep its argument


class RunningMean:
    seen = ()

    def fit(self, X, y):
        self.seen = (*self.seen, *y)
        return self

    def predict(self, X):
        return np.full(len(X), np.mean(self.seen))


class StartsFrom(RunningMean):
    def __init__(self, seen=()):
        self.seen = seen


@pytest.mark.parametrize("kind", [RunningMean, StartsFrom])
def test_a_fitted_object_that_predicts_one_number_is_refused(kind):
    assert_array_equal(refits(kind()), refits(kind))
    with pytest.raises(dst.InputError, match="fitted already"):
        refits(kind().fit(X, Y + 50))


def test_a_plain_object_has_a_frontier():
    grid, options = {"penalty": [1, 99]}, {"n_bootstrap": 4, "random_state": 0}
    plain = dst.stability_frontier(Afresh, grid, X, Y, **options)
    ridge = dst.stability_frontier(Ridge(), {"alpha": [1, 99]}, X, Y, **options)
    assert_allclose(plain[["score", "mape"]], ridge[["score", "mape"]])


def merged():
    ids = np.arange(200)
    left, right = (
        dd.from_pandas(pd.DataFrame({"id": ids, n: k * Y}), 6) for n, k in [("x", 1), ("y", 3)]
    )
    return left.merge(right, on="id")


def test_the_columns_of_a_dask_frame_line_up_and_keep_their_labels():
    frame = merged()
    for _ in range(3):
        result = audit(Ridge(), frame[["x"]], frame["y"], sample_weight=frame["y"] ** 2)
        assert_allclose(result["original"], result["outcome"], atol=0.01)
        assert_allclose(result["sample_weight"], result["outcome"] ** 2)
    search = dst.EnsembleSearchCV(BaggingRegressor(Ridge())).fit(frame[["x"]], frame["y"])
    assert search.best_score_ > -0.01 and search.best_estimator_.score(Y[:, None], 3 * Y) > 0.99
    labelled = dd.from_pandas(FRAME.assign(y=Y).set_axis(np.arange(200) + 7), 3)
    assert audit(Ridge(), labelled[["a"]], labelled["y"])["point"][0] == 7


def test_inputs_from_separate_shuffles_are_refused():
    frame = merged()
    features, y = frame[["x"]], frame["y"]
    for pair in (
        (features.to_dask_array(), y.to_dask_array()),
        (features, y.values),
        (features.persist(), y),
        (features, y.compute()),
    ):
        with pytest.raises(dst.InputError, match="need not line up"):
            audit(Ridge(), *pair)
    whole = frame[["x", "y"]].to_dask_array(lengths=True)
    result = audit(Ridge(), whole[:, :1], whole[:, 1])
    assert_allclose(result["original"], result["outcome"], atol=0.1)


def test_a_chain_with_no_cv_gets_none():
    chain = RegressorChain(DecisionTreeRegressor(max_depth=3, random_state=0))
    outputs, draws = np.c_[Y, Y + X[:, 0]], np.random.default_rng(1).integers(200, size=(5, 200))
    own = [clone(chain).fit(X[rows], outputs[rows]).predict(X) for rows in draws]
    assert_allclose(refits(chain, y=outputs, resamples=draws), own)


@pytest.mark.parametrize("inner_cv", ["grouped", "naive"])
@pytest.mark.parametrize("step", [TargetEncoder(), SelectKBest(mutual_info_regression, k=2)])
def test_steps_that_use_the_global_generator_follow_the_seed(step, inner_cv):
    codes = np.random.default_rng(2).integers(9, size=(200, 8))
    assert_follows_the_seed(make_pipeline(step, Ridge()), codes, inner_cv=inner_cv)


def test_so_do_the_folds_that_a_search_gives_a_target_encoder():
    search = GridSearchCV(make_pipeline(TargetEncoder(), Ridge()), {"targetencoder__cv": [3, 5]})
    codes = np.random.default_rng(2).integers(9, size=(200, 2))
    assert_follows_the_seed(search, codes)


def test_the_original_is_tuned_as_its_refits_are():
    groups = np.random.default_rng(1).permutation(np.arange(200) // 5)
    features, noise = X[groups] + 0.01 * X, (Y - X[:, 3])[100 + groups]
    for cv in 4, GroupKFold(4):
        search = GridSearchCV(KNeighborsRegressor(), {"n_neighbors": [1, 50]}, cv=cv)
        scores = dst.corrected_performance(audit(search, features, noise, groups=groups))
        assert scores["apparent"].sel(score="r2") < 0.3 > scores["corrected"].sel(score="r2")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: GridSearchCV(model, {"ridge__alpha": [1]}),
        TransformedTargetRegressor,
        lambda model: make_pipeline("passthrough", GridSearchCV(model, {"ridge__alpha": [1]})),
    ],
)
def test_weights_reach_the_last_step_of_a_wrapped_pipeline(wrap):
    plain, weights = make_pipeline(StandardScaler(), Ridge()), 1 + X[:, 0] ** 2
    assert_allclose(
        refits(wrap(plain), sample_weight=weights), refits(plain, sample_weight=weights)
    )


def test_a_step_that_works_in_place_leaves_the_users_table_alone():
    frame = FRAME.copy()
    found = refits(make_pipeline(StandardScaler(copy=False), Ridge()), frame, engine="sklearn")
    assert frame.equals(FRAME)
    assert_allclose(found, refits(make_pipeline(StandardScaler(), Ridge())))
