"""Preprocessing from counts gives the table that the user's own steps would."""

import warnings

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import preprocessing as pre
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.impute import SimpleImputer
from sklearn.linear_model import BayesianRidge, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC, SVR
from sklearn.tree import DecisionTreeRegressor

import dask_stability as dst
from dask_stability.errors import Unsupported
from dask_stability.kernels import UsersFeatures
from dask_stability.kernels.preparation import Head, PipelineKernel
from dask_stability.kernels.preparation import steps as preparation_steps
from dask_stability.study.sample import Sample
from tests.helpers import audit
from tests.kernels import awkward_pipelines as awkward

pytestmark = pytest.mark.thorough


def compare_tables(steps, X, points, draws):
    """Return the share of the draws that were prepared from counts, all of them rightly."""
    sample = Sample(X, np.zeros(len(X)), (points,), None, None)
    pipeline, n_prepared = make_pipeline(*steps), 0
    features, head = UsersFeatures(sample), Head(pipeline, len(pipeline), sample)
    for rows in draws:
        try:
            prepared = head.fit(features, np.bincount(rows, minlength=len(X)))
        except Unsupported:
            continue
        with warnings.catch_warnings(action="error"):  # it declines whatever would warn
            theirs = clone(pipeline).fit(X.iloc[rows]).transform(points)
        [ours] = prepared.as_given(prepared.points)
        assert type(ours) is type(theirs)
        if sparse.issparse(ours):
            ours, theirs = ours.toarray(), theirs.toarray()
        assert_allclose(ours, theirs, rtol=1e-9, atol=1e-9)
        n_prepared += 1
    return n_prepared / len(draws)


@pytest.mark.parametrize(
    "seeds", [range(25), pytest.param(range(25, 400), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_random_steps_give_their_own_tables(seeds):
    shares = []
    for seed in seeds:
        random = np.random.default_rng(seed)
        whole, steps = awkward.table(random, 90), awkward.preparation(random)
        try:
            shares.append(
                compare_tables(steps, whole[:60], whole, random.integers(60, size=(3, 60)))
            )
        except Unsupported:
            shares.append(0)
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
    assert np.mean(shares) > 0.7  # the rest are made to be declined, or would warn


@pytest.fixture
def mixed():
    random = np.random.default_rng(0)
    X = awkward.table(random, 120).drop(columns="nearly empty")
    return X, X["smooth"] / 10 + (X["colour"] == "red") + random.normal(size=120)


def encoded(encoder=None, **options):
    encoder = encoder or pre.OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    numbers = SimpleImputer(strategy="median"), ["smooth", "gappy"]
    return make_column_transformer(numbers, (encoder, ["colour", "rare"]), **options)


def same_as_own_fit(model, X, y, engine, **options):
    fast, own = (audit(model, X, y, 10, engine=e, **options) for e in ("auto", "sklearn"))
    assert fast.attrs["engine"] == engine
    assert_allclose(fast["bootstrap"], own["bootstrap"], atol=1e-8)
    assert (fast.attrs["warnings"], fast.attrs["failures"]) == (own.warnings, own.failures)
    return fast.attrs["engine_reason"]


@pytest.mark.parametrize(
    "steps",
    [
        [encoded(pre.OrdinalEncoder(categories=[("red", "blue", "pink", "Green"), list("zebra")]))],
        [
            encoded(
                pre.OneHotEncoder(
                    categories=[["red", "pink", "blue"], list("ez")], handle_unknown="ignore"
                )
            )
        ],
        [
            encoded(),
            make_column_transformer(
                (pre.SplineTransformer(knots=[[30], [50], [55], [70]]), [0]),
                ("drop", [-1]),
                remainder=pre.MinMaxScaler(),
            ),
        ],
        [make_column_transformer((pre.StandardScaler(), slice("tied", "gappy")))],
    ],
)
def test_listed_categories_knots_and_remainders(mixed, steps):
    X, draws = mixed[0], np.random.default_rng(0).integers(120, size=(4, 120))
    assert compare_tables(steps, X, X, draws) == 1


def test_a_last_step_with_no_kernel_is_fitted_on_the_prepared_table(mixed):
    X, y = mixed
    model = make_pipeline(encoded(), pre.StandardScaler(), BayesianRidge())
    options = {"sample_weight": 1 + np.arange(100) % 3, "X_eval": X[100:]}
    reason = same_as_own_fit(model, X[:100], y[:100], "prepared+sklearn", **options)
    assert reason == "BayesianRidge has no kernel"


@pytest.mark.parametrize("method", ["predict", "decision_function"])
def test_the_last_step_gives_its_own_labels_and_margins(mixed, method):
    X, y = mixed
    model = make_pipeline(
        encoded(pre.OneHotEncoder(handle_unknown="ignore"), sparse_threshold=1), SVC()
    )
    labels = np.where(y > y.median(), 7, 3)
    same_as_own_fit(model, X, labels, "prepared+sklearn", prediction_method=method)


def test_each_refit_has_its_own_seed_behind_a_pipeline(mixed):
    model = make_pipeline(encoded(), DecisionTreeRegressor(max_features=1, max_depth=3))
    assert same_as_own_fit(model, mixed[0], mixed[1].round(), "prepared+tree") == ""


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("options", [{}, {"drop": "first", "handle_unknown": "ignore"}])
def test_a_missed_category_keeps_its_error_or_its_warning(mixed, options):
    X, y = mixed
    X.loc[:, "rare"] = ["x"] + ["y", "z"] * 59 + ["y"]
    rows = [np.r_[0, np.arange(119)], *np.random.default_rng(0).integers(120, size=(9, 120))]
    model = make_pipeline(encoded(pre.OneHotEncoder(sparse_output=False, **options)), Ridge())
    same_as_own_fit(model, X, y, "prepared+linear", resamples=rows, on_error="skip")
    assert not all(0 in one for one in rows)


@pytest.mark.parametrize(
    ("steps", "change", "reason"),
    [
        ([encoded(), PCA(2)], None, "PCA has no kernel"),
        (
            [encoded().set_params(transformer_weights={"a": 2})],
            None,
            "transformer_weights",
        ),
        ([encoded(pre.OneHotEncoder(handle_unknown="ignore", dtype=int))], None, "a dtype"),
        ([encoded()], lambda X: X.astype({"smooth": "f4", "gappy": "f4"}), "float32"),
        ([encoded()], lambda X: X.assign(rare=pd.Series(["a", None] * 60, dtype=object)), "None"),
        ([make_column_transformer(("passthrough", lambda X: [0]))], None, "with a function"),
    ],
)
def test_the_reason_names_the_step_or_the_parameter(mixed, steps, change, reason):
    X, y = mixed
    result = audit(make_pipeline(*steps, Ridge()), change(X) if change else X, y, 2)
    assert result.attrs["engine"] == "sklearn"
    assert reason in result.attrs["engine_reason"]


def test_a_last_step_that_is_given_a_dataframe_still_gets_one(mixed):
    with sklearn.config_context(transform_output="pandas"):
        assert "DataFrame" in same_as_own_fit(
            make_pipeline(encoded(), BayesianRidge()), *mixed, "sklearn"
        )
        same_as_own_fit(make_pipeline(encoded(), Ridge()), *mixed, "prepared+linear")


@pytest.mark.parametrize("last", [Ridge(), BayesianRidge()])
def test_a_step_that_ignores_the_resample_is_caught(mixed, monkeypatch, last):
    monkeypatch.setattr(
        preparation_steps, "median", lambda column, totals: np.nanmedian(column.values)
    )
    X, y = mixed
    X["gappy"] += np.linspace(0, 0.01, 120)
    assert "otherwise" in same_as_own_fit(make_pipeline(encoded(), last), X, y, "sklearn")


def test_a_prepared_run_resumes_and_keeps_its_reason(mixed, tmp_path):
    model = make_pipeline(encoded(), BayesianRidge())
    audit(model, *mixed, 4, store=tmp_path)
    extended = audit(model, *mixed, 9, store=tmp_path)
    assert_array_equal(extended["bootstrap"], audit(model, *mixed, 9)["bootstrap"])
    assert dst.open_predictions(tmp_path).attrs["engine_reason"] == "BayesianRidge has no kernel"


def test_a_table_that_is_sparse_for_some_resamples_only(mixed):
    X, y = mixed
    X = X.assign(kind=np.array(list("aaabcd"))[np.arange(120) % 6])
    branches = (pre.OneHotEncoder(drop="first"), ["kind"]), ("passthrough", ["smooth"])
    columns = make_column_transformer(*branches, sparse_threshold=0.3749)  # all rows give 0.375
    fast, own = (
        audit(make_pipeline(columns, Ridge(0.1)), X, y, 30, engine=e) for e in ("auto", "sklearn")
    )
    assert fast.attrs["engine"] == "prepared+linear"
    assert_allclose(fast["bootstrap"], own["bootstrap"], atol=1e-9)


def test_imputed_means_are_not_handed_on_in_a_sparse_table(mixed):
    numbers = make_pipeline(SimpleImputer(), pre.StandardScaler()), ["gappy"]
    columns = make_column_transformer(
        numbers, (pre.OneHotEncoder(), ["colour"]), sparse_threshold=1
    )
    assert "means" in same_as_own_fit(make_pipeline(columns, SVR()), *mixed, "sklearn")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_first_resample_that_is_declined_does_not_cost_the_kernel(mixed):
    X, y = mixed
    X["rare"] = ["x"] + ["y", "z"] * 59 + ["y"]
    rows = [np.arange(1, 120), *(np.r_[0, np.arange(n, 120)] for n in range(5, 9))]
    model = make_pipeline(encoded(pre.OneHotEncoder(sparse_output=False)), Ridge())
    same_as_own_fit(model, X, y, "prepared+linear", resamples=rows, on_error="skip")


@pytest.mark.parametrize("first_refit", [-1, 5])
def test_a_kernel_that_fails_leaves_the_work_to_the_estimator(mixed, monkeypatch, first_refit):
    fit = PipelineKernel.fit

    def failing(self, features, draws, **options):
        assert all(draw.refit < first_refit for draw in draws)
        return fit(self, features, draws, **options)

    monkeypatch.setattr(PipelineKernel, "fit", failing)
    monkeypatch.setattr(PipelineKernel, "retrace", lambda k, f, draw, _: failing(k, f, [draw])[0])
    engine = "prepared+linear" if first_refit > 0 else "prepared+sklearn"
    model = make_pipeline(encoded(), Ridge())
    with pytest.warns(dst.StabilityWarning, match="unforeseen AssertionError"):
        found = audit(model, *mixed)
    assert found.attrs["engine"] == engine
    assert_allclose(found["bootstrap"], audit(model, *mixed, engine="sklearn")["bootstrap"])
