"""Trees and forests are scikit-learn's."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import ensemble
from sklearn.base import clone
from sklearn.datasets import load_diabetes, load_digits, make_regression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import dask_stability as dst
from dask_stability.errors import Unsupported
from dask_stability.kernels.features import Column
from dask_stability.kernels.trees import layout
from dask_stability.kernels.trees import tree as trees
from dask_stability.kernels.trees.layout import LEAF
from dask_stability.study.resampling import bags, twister
from tests.helpers import audit, resample
from tests.kernels.awkward_trees import Case, random_case
from tests.kernels.helpers import both_engines

DIABETES, DIGITS = load_diabetes(return_X_y=True), load_digits(return_X_y=True)


@given(
    criterion=st.sampled_from(["squared_error", "gini", "entropy"]),
    max_depth=st.sampled_from([None, 2, 5]),
    max_features=st.sampled_from([None, "sqrt", "log2", 0.5, 2]),
    min_samples_leaf=st.sampled_from([1, 4, 0.03]),
    min_samples_split=st.sampled_from([2, 9, 0.1]),
    random_state=st.sampled_from([None, 0, 7]),
    weighted=st.booleans(),
)
def test_trees_are_scikit_learns_where_rounding_decides_no_tie(criterion, weighted, **params):
    kind, (X, y) = (
        (DecisionTreeRegressor, DIABETES)
        if criterion == "squared_error"
        else (DecisionTreeClassifier, DIGITS)
    )
    weights = np.arange(300) % 3 if weighted else None
    fast, own = both_engines(
        kind(criterion=criterion, **params),
        X[:300],
        y[:300],
        "tree",
        4,
        X_eval=X[300:],
        sample_weight=weights,
    )
    assert_allclose(fast["bootstrap"], own["bootstrap"], atol=1e-12)


def test_trees_match_on_many_distinct_and_nearly_equal_values():
    random = np.random.default_rng(0)
    X = random.normal(size=(9000, 3)) * [1, 1e-5, 1e6]
    y = X[:, 0] + 1e5 * X[:, 1] + random.normal(size=9000) > 0
    fast, own = both_engines(DecisionTreeClassifier(), X, y, "tree", 3)
    assert_allclose(fast["bootstrap"], own["bootstrap"])


@pytest.mark.parametrize("criterion", ["squared_error", "gini", "entropy"])
def test_every_split_is_optimal(criterion):
    random = np.random.default_rng(1)
    X, counts = random.normal(size=(90, 4)).round(1).astype(np.float32), random.poisson(1, 90)
    is_regression = criterion == "squared_error"
    y = random.normal(size=90) if is_regression else random.integers(3, size=90)
    tree = (DecisionTreeRegressor if is_regression else DecisionTreeClassifier)(
        criterion=criterion, min_samples_leaf=2, random_state=0
    )
    rows = np.repeat(np.arange(90), counts)
    kernel, features, draw = Case(tree, X, y, None, rows).parts()
    grower = kernel.grower(features)
    kernel.fit_one(grower, draw)
    nodes = zip(grower.nodes.column, grower.nodes.threshold, strict=True)

    def loss(rows):
        if is_regression:
            return len(rows) * y[rows].var()
        shares = np.unique(y[rows], return_counts=True)[1] / len(rows)
        return len(rows) * (
            1 - shares @ shares if criterion == "gini" else -shares @ np.log2(shares)
        )

    def check(rows):
        masks = [X[rows, j] <= value for j in range(4) for value in np.unique(X[rows, j])]
        losses = [loss(rows[m]) + loss(rows[~m]) for m in masks if 2 <= m.sum() <= len(rows) - 2]
        column, threshold = next(nodes)
        if column == LEAF:
            assert not losses or loss(rows) < 1e-12
            return 1
        left = X[rows, column] <= threshold
        assert loss(rows[left]) + loss(rows[~left]) == pytest.approx(min(losses), abs=1e-9)
        return check(rows[left]) + check(rows[~left])

    assert check(rows) > 15


@pytest.mark.parametrize(
    "params", [{}, {"random_state": 0}, {"max_features": 0.1, "random_state": 1}]
)
@pytest.mark.slow
def test_instability_agrees_where_splits_tie_heavily(params):
    X, y = make_regression(200, 60, n_informative=3, noise=30, random_state=0)
    results = both_engines(
        DecisionTreeRegressor(**params), X[:60], y[:60], "tree", 400, X_eval=X[60:]
    )
    fast, own = (dst.summarize(result).compute() for result in results)
    for value, error in (
        ("mape", "mape_standard_error"),
        ("pairwise_mean", "pairwise_standard_error"),
    ):
        assert abs(fast[value] - own[value]) < 3 * own[error]


@pytest.mark.parametrize(
    "model",
    [
        ensemble.RandomForestRegressor(4, min_samples_leaf=3, max_features=0.4, max_samples=0.7),
        ensemble.RandomForestClassifier(4, min_samples_split=0.05, random_state=2),
        ensemble.RandomForestClassifier(3, bootstrap=False),
        ensemble.BaggingRegressor(
            n_estimators=4, max_features=0.6, max_samples=200, bootstrap=False
        ),
        ensemble.BaggingClassifier(
            DecisionTreeClassifier(min_samples_leaf=2), 4, bootstrap_features=True
        ),
    ],
)
def test_forests_are_scikit_learns(model):
    X, y = DIGITS if hasattr(model, "predict_proba") else DIABETES
    fast, own = both_engines(model, X[:400], y[:400], "forest", 3, groups=np.arange(400) // 3)
    assert_allclose(fast["bootstrap"], own["bootstrap"], atol=1e-12)


def test_a_release_that_orders_columns_otherwise_gets_no_tree_kernel(regression, monkeypatch):
    monkeypatch.setattr(trees, "stream_starts", lambda drawn: drawn + 1)
    assert not trees._matches_installed_release.__wrapped__()
    monkeypatch.setattr(trees, "_matches_installed_release", lambda: False)
    assert audit(DecisionTreeRegressor(), *regression).attrs["engine"] == "sklearn"


FAMILIES = "tree", "forest", "bagging"
SEEDS = range(12), pytest.param(range(12, 300), marks=pytest.mark.slow)


@pytest.mark.parametrize("seeds", SEEDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_gaps_and_whole_weights_need_no_guide(family, seeds):
    for seed in seeds:
        case = random_case(seed, family, is_whole=True)
        kernel, features, draw = case.parts()
        [found] = kernel.attempt(features, [draw])
        assert_allclose(found.predictions, case.expected(case.fitted()), atol=1e-10, err_msg=seed)


@pytest.mark.parametrize("seeds", SEEDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_retraced_fit_is_the_estimators_at_every_point(family, seeds):
    n_needing_it = 0
    for seed in seeds:
        case = random_case(seed, family)
        (kernel, features, draw), fitted = case.parts(), case.fitted()
        expected, found = case.expected(fitted), kernel.retrace(features, draw, fitted)
        assert_allclose(found.predictions, expected, atol=1e-10, err_msg=seed)
        n_needing_it += not np.allclose(kernel.fit(features, [draw])[0].predictions, expected)
    assert n_needing_it


def real_case(model):
    X, y = make_regression(200, 6, noise=30, random_state=0)
    return Case(model, X, y[:150], None, np.random.default_rng(0).integers(150, size=150))


@pytest.mark.parametrize(
    "change",
    [
        {"max_depth": 5},
        {"max_depth": 7},
        {"min_samples_leaf": 1},
        {"min_samples_leaf": 3},
        {"min_samples_split": 6},
        {"max_features": 5},
        {"random_state": 1},
        {"criterion": "absolute_error"},
        {"splitter": "random"},
        {"min_impurity_decrease": 1.0},
        {"ccp_alpha": 1.0},
    ],
)
def test_another_tree_is_not_retraced(change):
    tree = DecisionTreeRegressor(max_depth=6, min_samples_leaf=2, max_features=4, random_state=0)
    kernel, features, draw = real_case(tree).parts()
    assert kernel.retrace(features, draw, real_case(tree).fitted())
    with pytest.raises(Unsupported, match="more than rounding"):
        kernel.retrace(features, draw, real_case(clone(tree).set_params(**change)).fitted())


@pytest.mark.parametrize("kind", [DecisionTreeRegressor, DecisionTreeClassifier])
def test_a_cut_that_is_worse_by_a_billionth_is_not_retraced(kind):
    X, y = np.array([[0.0, 0], [0, 1], [1, 0], [1, 1]]), np.array([0, 0, 0, 1])
    cases = [
        Case(kind(max_depth=1, random_state=0), X, y, np.array([1, 1 + e, 1, 1]), np.arange(4))
        for e in (1e-9, -1e-9)
    ]
    kernel, features, draw = cases[0].parts()
    assert kernel.retrace(features, draw, cases[0].fitted())
    with pytest.raises(Unsupported, match="more than rounding"):
        kernel.retrace(features, draw, cases[1].fitted())


def test_a_tie_that_no_rounding_decides_is_not_retraced():
    X, y = np.tile(np.arange(8.0)[:, None], 9), np.arange(8) // 4
    first, second = (
        Case(DecisionTreeClassifier(random_state=seed), X, y, None, np.arange(8)) for seed in (0, 1)
    )
    kernel, features, draw = first.parts()
    with pytest.raises(Unsupported, match="more than rounding"):
        kernel.retrace(features, draw, second.fitted())


def test_a_guide_lends_neither_its_thresholds_nor_its_values():
    case = real_case(DecisionTreeRegressor(random_state=0))
    (kernel, features, draw), fitted = case.parts(), case.fitted()
    expected = case.expected(fitted)
    fitted.tree_.value[:] += 1
    fitted.tree_.threshold[:] += 1e-6
    fitted.tree_.missing_go_to_left[:] = 0
    assert_allclose(kernel.retrace(features, draw, fitted).predictions, expected)


def test_a_forest_on_other_bags_is_not_retraced():
    forest = ensemble.RandomForestRegressor(3, random_state=0)
    kernel, features, draw = real_case(forest).parts()
    for change in {"max_samples": 140}, {"random_state": 1}:
        with pytest.raises(Unsupported):
            kernel.retrace(features, draw, real_case(clone(forest).set_params(**change)).fitted())


@pytest.mark.parametrize(
    "model", [DecisionTreeRegressor(max_features=2), ensemble.RandomForestRegressor(5)]
)
def test_real_outcomes_weights_and_gaps_keep_the_kernel(regression, model):
    X, y = regression
    result = audit(model, np.where(X > 1, np.nan, X), y, 2, sample_weight=np.abs(X[:, 0]))
    assert result.attrs["engine"] in ("tree", "forest")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_sparse_table_gives_the_same_trees(family):
    for seed in range(10):
        case = random_case(seed, family, is_whole=True, gaps=False)
        kernel, features, draw = case.parts()
        [found] = kernel.attempt(features, [draw])
        assert_allclose(found.predictions, case.expected(case.fitted(sparse.csr_array)), atol=1e-10)


def test_a_pipeline_may_hand_a_forest_a_sparse_table():
    X, y = DIGITS[0][:200, 20:24], DIGITS[1][:200]
    model = make_pipeline(
        OneHotEncoder(handle_unknown="ignore"), ensemble.RandomForestClassifier(3)
    )
    fast, own = both_engines(model, X, y, "prepared+forest", 3)
    assert_allclose(fast["bootstrap"], own["bootstrap"], atol=1e-12)


def test_class_weights_go_by_label(binary):
    forest = ensemble.RandomForestClassifier(3, class_weight={"yes": 2.5}, max_samples=0.5)
    fast, own = both_engines(forest, *binary, "forest", 3)
    assert_allclose(fast["bootstrap"], own["bootstrap"], atol=1e-12)


@pytest.mark.parametrize(
    ("model", "weights"),
    [
        (DecisionTreeClassifier(), [0, 0, 0, 1]),
        (DecisionTreeClassifier(class_weight={0: 2, 2: 2}), None),
        (ensemble.RandomForestClassifier(2, oob_score=True), None),
        (ensemble.RandomForestClassifier(2, max_samples=0.1), None),
        (ensemble.RandomForestClassifier(2, class_weight="balanced"), [0, 1, 1, 1]),
        (ensemble.BaggingClassifier(max_samples=50, bootstrap=False), None),
        (ensemble.BaggingClassifier(max_features=2), None),
    ],
)
def test_a_draw_on_which_the_estimator_warns_or_fails_is_left_to_it(model, weights):
    X, y, rows = np.arange(4.0)[:, None], np.array([0, 1, 1, 2]), np.arange(45) % 3
    case = Case(model.set_params(random_state=0), X, y, weights and np.array(weights, float), rows)
    kernel, features, draw = case.parts()
    assert case.fitted() is None
    assert kernel.attempt(features, [draw]) == [None]


@pytest.mark.parametrize("family", ["forest", "bagging"])
def test_stages_are_smaller_forests_to_the_bit(family):
    for seed in range(8):
        case = random_case(seed, family)
        kernel, features, draw = case.parts()
        for size, stage in zip([1, 2, 7], kernel.stages(features, draw, [1, 2, 7]), strict=True):
            smaller = case._replace(model=clone(case.model).set_params(n_estimators=size))
            [expected] = smaller.parts()[0].fit(features, [draw])
            assert_array_equal(stage.predictions, expected.predictions)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_fit_is_the_same_at_any_points_and_after_any_draw(family):
    for seed in range(8):
        kernel, features, draw = random_case(seed, family).parts()
        rows = draw.rows[: len(draw.rows) * 4 // 5]
        fold = draw._replace(rows=rows, counts=np.bincount(rows, minlength=len(draw.counts)))
        points = np.tile(draw.rows, 3)  # more than the table has rows
        [expected] = kernel.fit(features, [fold])
        _, found = kernel.fit(features.predicting_at(points), [draw, fold])
        assert_array_equal(found.predictions, expected.predictions[points])


def test_a_fresh_table_sorts_only_its_new_columns(monkeypatch):
    features = real_case(DecisionTreeRegressor()).parts()[1]
    before, rank, sorted_now = layout.Ranked(features), layout._rank, []
    monkeypatch.setattr(layout, "_rank", lambda values: sorted_now.append(1) or rank(values))
    columns = [*features.columns[1:], Column(-features.columns[0].values)]
    after = layout.Ranked(features.changed_to(columns))
    assert len(sorted_now) == 1
    assert_array_equal(after.ranks, [*before.ranks[1:], 199 - before.ranks[0]])


@pytest.mark.parametrize("n_rows", [1, 2, 64, 1000])
def test_weighted_draws_are_numpys(n_rows):
    weights = np.random.default_rng(0).gamma(0.1, size=n_rows).round(3)
    weights[n_rows // 2] = 1
    for seed, found in enumerate(twister.weighted(np.arange(3), weights, size=5000)):
        stream = np.random.RandomState(seed)
        assert_array_equal(found, stream.choice(n_rows, 5000, p=weights / weights.sum()))


@pytest.mark.parametrize(
    "model",
    [
        ensemble.BaggingRegressor(None, 3, max_features=0.8, max_samples=0.7, random_state=0),
        ensemble.RandomForestRegressor(3, max_features=2, random_state=0),
    ],
)
def test_a_searchs_members_keep_the_kernel_only_with_their_own_seeds(
    regression, model, monkeypatch
):
    def engine():
        X, y = regression
        X = np.where(X > 1, np.nan, X)
        return dst.ensemble_predictions(model, X, y).attrs["engine"]

    assert engine() == "tree"
    monkeypatch.setattr(bags, "member_seed", lambda ensemble, seed: 0)
    assert engine() == "sklearn"


def test_a_grid_of_sizes_is_the_estimators(binary):
    forest, grid = ensemble.RandomForestClassifier(), {"n_estimators": [2, 5]}
    fast, own = (
        audit(forest, *binary, 3, param_grid=grid, prediction_method="predict_proba", engine=engine)
        for engine in ("auto", "sklearn")
    )
    assert "forest" in str(fast.attrs["engine"])
    assert_allclose(fast["bootstrap"], own["bootstrap"], atol=1e-12)


@pytest.mark.parametrize(
    ("model", "params"),
    [
        (DecisionTreeClassifier, {"max_depth": 0}),
        (DecisionTreeClassifier, {"max_depth": 2.0}),
        (DecisionTreeClassifier, {"min_samples_split": 1}),
        (DecisionTreeClassifier, {"min_samples_leaf": 1.0}),
        (DecisionTreeClassifier, {"max_features": "auto"}),
        (DecisionTreeClassifier, {"class_weight": "balanced_subsample"}),
        (DecisionTreeClassifier, {"criterion": "squared_error"}),
        (DecisionTreeRegressor, {"criterion": "gini"}),
        (ensemble.RandomForestClassifier, {"n_estimators": 0}),
        (ensemble.RandomForestClassifier, {"bootstrap": False, "max_samples": 20}),
        (ensemble.BaggingClassifier, {"bootstrap": False, "oob_score": True}),
        (ensemble.BaggingClassifier, {"max_samples": 1.5}),
        (ensemble.GradientBoostingClassifier, {"subsample": 2}),
        (ensemble.GradientBoostingClassifier, {"learning_rate": -0.1}),
    ],
)
def test_a_setting_that_the_estimator_rejects_has_no_kernel(regression, model, params):
    X, y = regression
    case = Case(model(**params), X, (y > 0) * 1, None, np.arange(80))
    assert case.fitted() is None
    with pytest.raises(Unsupported):
        case.parts()


def test_rounding_never_chooses_between_a_one_hot_pair_at_a_point_that_has_neither():
    random = np.random.default_rng(0)
    is_first, y = random.random(40) < 0.5, random.choice([0.1, 0.2, 0.7], 40)
    X = np.c_[is_first, random.integers(4, size=40), ~is_first] * 1.0
    model, neither = DecisionTreeRegressor(max_depth=2), X * [0, 1, 0]
    assert "opposite columns" in audit(model, X, y, X_eval=neither).attrs["engine_reason"]
    assert audit(model, X, y).attrs["engine"] == "tree"
    assert audit(model, X, (10 * y).round(), X_eval=neither).attrs["engine"] == "tree"
    X[0] = neither[0]  # now only the resamples that lack this row have such a pair
    lacks_it = np.array([0 not in resample(refit, 40) for refit in range(40)])
    fast, own = both_engines(model, X, y, "tree", 40, most_left=lacks_it.sum())
    assert lacks_it.any() and (fast["bootstrap"][lacks_it] == own["bootstrap"][lacks_it]).all()
