"""The summaries of recorded values, against brute force over a plain loop's models."""

from collections import Counter
from itertools import combinations

import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_diabetes, load_wine
from sklearn.linear_model import Lasso, LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import dask_stability as dst
from tests.attributes.helpers import clinic, plain_loop, preparation
from tests.helpers import audit, no_compute

pytestmark = pytest.mark.usefixtures("serial")


def test_selection_frequencies_equal_a_plain_loops():
    X, y = load_diabetes(return_X_y=True, as_frame=True)
    result = audit(Lasso(0.2), X, y, 100, record="coefficients")
    assert result.attrs["engine"] == "linear"
    found = dst.feature_stability(result, level=0.9).compute()
    coefs = np.array([each.coef_ for each in plain_loop(Lasso(0.2), X, y, 100)])
    original, selected = Lasso(0.2).fit(X, y).coef_, coefs != 0
    assert found["feature"].values.tolist() == list(X)
    np.testing.assert_array_equal(found["selection_frequency"], selected.mean(axis=0))
    agreement = (np.sign(coefs) == np.sign(original)).mean(axis=0)
    np.testing.assert_array_equal(found["sign_agreement"], agreement)
    np.testing.assert_allclose(found["original"], original)
    np.testing.assert_allclose([found["lower"], found["upper"]], np.percentile(coefs, [5, 95], 0))
    # The index is also the mean number of columns on which two refits differ, against chance.
    differences = np.mean([(a != b).mean() for a, b in combinations(selected, 2)])
    by_chance = 2 * selected.mean() * (1 - selected.mean())
    assert found["stability_index"] == pytest.approx(1 - differences / by_chance)
    assert found["mean_selected"] == pytest.approx(selected.sum(axis=1).mean())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("model", [Ridge(), Lasso(100)])
def test_the_index_is_undefined_without_any_choice(regression, model):
    found = dst.feature_stability(audit(model, *regression, record="coefficients")).compute()
    assert np.isnan(found["stability_index"])
    assert (found["sign_agreement"][:2] == 1).all()


def test_a_refit_that_lacks_a_class_does_not_count_for_it(regression):
    X, y = regression
    labels = np.searchsorted([-1, 1], y)
    labels[0] = 3
    result = audit(LogisticRegression(), X, labels, record="coefficients")
    found = dst.feature_stability(result).compute()
    rare = [m.coef_[3] for m in plain_loop(LogisticRegression(), X, labels) if 3 in m.classes_]
    assert found["n_refits"].values.tolist() == [12, 12, 12, len(rare)] != [12] * 4
    assert (found["selection_frequency"] == 1).all()
    np.testing.assert_allclose(
        found["lower"].sel(classes=3), np.percentile(rare, 2.5, 0), atol=1e-8
    )


def test_selections_of_refits_and_features(regression):
    result = audit(Lasso(0.6), *regression, record="coefficients")
    some = result["refit"] % 2 == 0
    expected = dst.feature_stability(result.isel(refit=some))
    xr.testing.assert_allclose(dst.feature_stability(result.where(some)), expected)
    one = dst.feature_stability(result.isel(refit=some, feature=2))["selection_frequency"]
    assert 0 < one.compute().item() == expected["selection_frequency"].values[2] < 1


def by_brute_force(pipelines, X):
    def top(tree, names, node=0, depth=0):
        if depth > 3 or tree.children_left[node] < 0:
            return []
        below = (tree.children_left[node], tree.children_right[node])
        return [
            names[tree.feature[node]],
            *(n for c in below for n in top(tree, names, c, depth + 1)),
        ]

    tested, paths = [], []
    for each in pipelines:
        names, tree = each[:-1].get_feature_names_out(), each[-1].tree_
        tested.append(top(tree, names))
        ways = each[-1].decision_path(each[:-1].transform(X)).tolil().rows
        paths.append([tuple(names[tree.feature[way[:-1]]]) for way in ways])
    pairs = combinations(map(Counter, tested), 2)
    distances = [1 - (a & b).total() / (a | b).total() if a or b else 0 for a, b in pairs]
    commonest = [max(Counter(of_point).values()) for of_point in zip(*paths, strict=True)]
    return {
        "root_agreement": max(Counter(tuple(names[:1]) for names in tested).values()) / len(tested),
        "explanation_instability": np.mean(distances),
        "path_agreement": np.mean(commonest) / len(paths),
    }


@pytest.mark.parametrize(
    ("tree", "engine"),
    [
        (DecisionTreeClassifier(random_state=0), "prepared+tree"),
        (DecisionTreeRegressor(max_depth=5, max_features=3, random_state=0), "prepared+sklearn"),
        (DecisionTreeRegressor(min_impurity_decrease=2.9, random_state=0), "prepared+sklearn"),
    ],
)
def test_tree_stability_equals_brute_force(tree, engine):
    X, y = clinic()
    model, y = make_pipeline(preparation(), tree), y > 1 if hasattr(tree, "predict_proba") else y
    points = clinic(30, seed=1)[0]
    result, loop = audit(model, X, y, X_eval=points, record="splits"), plain_loop(model, X, y)
    assert result.attrs["engine"] == engine
    with no_compute():
        found = dst.tree_stability(result)
    assert found.compute().to_pandas().to_dict() == pytest.approx(by_brute_force(loop, points))
    thresholds = [m[-1].tree_.threshold[0] if m[-1].get_depth() else np.nan for m in loop]
    np.testing.assert_allclose(result["split_threshold"].sel(node="root"), thresholds, atol=1e-6)


def test_tree_stability_equals_stable_carts_figures():
    """stable-cart 3.1.1 gave these for the same 40 refits."""
    X, y = load_wine(return_X_y=True)
    tree = DecisionTreeClassifier(random_state=0)
    result = audit(tree, X, y, 40, record="splits", param_grid={"max_depth": [2, None]})
    found = dst.tree_stability(result)
    np.testing.assert_allclose(found["root_agreement"], [0.5, 0.5], atol=1e-12)
    np.testing.assert_allclose(
        found["explanation_instability"], [0.668525641025641, 0.5808030858030858], atol=1e-12
    )
    np.testing.assert_allclose(
        found["path_agreement"], [0.24747191011235953, 0.15969101123595503], atol=1e-12
    )


def test_the_plot_shows_the_figures():
    X, y = load_diabetes(return_X_y=True, as_frame=True)
    result = audit(Lasso(0.2), X.rename(columns={"bmi": "$b^$"}), y, record="coefficients")
    found = dst.feature_stability(result).to_dataframe()
    ax = dst.plot_feature_stability(result, Figure().add_subplot(), max_features=8)
    ax.figure.draw_without_rendering()
    names = [label.get_text() for label in ax.get_yticklabels()]
    ends = [bar.get_x() + bar.get_width() for bar in ax.containers[-1]]
    np.testing.assert_allclose(ends, found.loc[names, "selection_frequency"])
    np.testing.assert_allclose(ends, found["selection_frequency"].nlargest(8))
    ax = dst.plot_feature_stability(result, Figure().add_subplot(), show="range")
    names = [label.get_text() for label in ax.get_yticklabels()]
    ranges = [segment[:, 0] for segment in ax.collections[0].get_segments()]
    np.testing.assert_allclose(ranges, found.loc[names, ["lower", "upper"]])


def test_the_plot_leaves_out_only_the_prefixes_that_steps_added():
    X, y = clinic()
    X = X.assign(race___1=X["age"] > 0).fillna(0)
    steps = make_column_transformer(
        (StandardScaler(), ["age", "race___1"]), ("passthrough", ["age"])
    )
    result = audit(make_pipeline(steps, Ridge()), X, y, record="coefficients")
    ax = dst.plot_feature_stability(result, Figure().add_subplot())
    names = {label.get_text() for label in ax.get_yticklabels()}
    assert names == {"standardscaler__age", "passthrough__age", "race___1"}


def test_an_audit_that_recorded_something_else_is_refused(regression):
    result = audit(Ridge(), *regression, record={"total": lambda m: m.coef_.sum()})
    for function in dst.feature_stability, dst.tree_stability, dst.plot_feature_stability:
        with pytest.raises(dst.InputError, match="run with record="):
            function(result)
    with pytest.raises(dst.InputError, match="not one number for each predictor"):
        dst.feature_stability(result, recorded="total")
