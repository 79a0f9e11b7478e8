"""`audit` and `Audit`, against plain loops; and one value for a figure, wherever it is shown."""

import inspect
import re

import cloudpickle
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.datasets import load_diabetes
from sklearn.ensemble import BaggingRegressor, RandomForestClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score
from sklearn.naive_bayes import GaussianNB
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier

import dask_stability as dst
from dask_stability.report import subject
from dask_stability.report.sections import Picture
from tests.helpers import patients, resample
from tests.report.pages import report, shows

pytestmark = [pytest.mark.thorough, pytest.mark.usefixtures("serial")]
N_REFITS = 12


@pytest.fixture(autouse=True)
def _undrawn(monkeypatch):
    monkeypatch.setattr(Picture, "png", lambda picture: "")


@pytest.fixture(scope="module")
def cohort():
    X, y = patients(0, 150)
    index = pd.Index([f"p{row}" for row in range(len(y))])
    return pd.DataFrame(X, index, list("abcdef")), pd.Series(np.where(y, "died", "lived"), index)


def audit(model, X, y, **options):
    return dst.audit(model, X, y, **{"n_refits": N_REFITS, "random_state": 0} | options)


def by_hand(model, X, y):
    """The risks of death from the fit on all rows, and from each refit."""
    draws = [np.arange(len(y)), *(resample(refit, len(y)) for refit in range(N_REFITS))]
    fits = [clone(model).fit(X.iloc[rows], y.iloc[rows]) for rows in draws]
    original, *refits = (fit.predict_proba(X)[:, 0] for fit in fits)
    return original, np.array(refits), draws[1:]


def test_tables_are_those_of_a_plain_loop(cohort):
    X, y = cohort
    found = audit(GaussianNB(), X, y, event="died", out_of_bag=False)
    original, refits, draws = by_hand(GaussianNB(), X, y)

    cases = found.cases()
    assert cases.index.tolist() == X.index.tolist()
    lower, upper = np.quantile(refits, [0.025, 0.975], axis=0)
    mape = np.abs(refits - original).mean(axis=0)
    assert_allclose(cases, np.column_stack([original, lower, upper, mape]), atol=1e-12)

    [summary] = found.summary().to_dict("records")
    assert_allclose(summary["mape"], mape.mean())
    assert_allclose(summary["instability_mean"], refits.var(axis=0, ddof=1).mean())
    is_high = (X["a"] > 0).to_numpy()
    assert_allclose(found.summary(X["a"] > 0).at[True, "mape"], mape[is_high].mean())

    died = (y == "died").to_numpy()
    optimism = [
        roc_auc_score(died[rows], risks[rows]) - roc_auc_score(died, risks)
        for risks, rows in zip(refits, draws, strict=True)
    ]
    auc = found.scores(method="optimism").loc["auc"]
    assert_allclose(auc["estimate"], roc_auc_score(died, original) - np.mean(optimism))
    assert auc["lower"] < auc["estimate"] < auc["upper"]


def test_several_models_and_a_multiindex_label_their_rows(cohort):
    X, y = cohort
    index = pd.MultiIndex.from_product([range(50), list("xyz")], names=["patient", "visit"])
    X, y = X.set_axis(index), y.set_axis(index)
    models = {"bayes": GaussianNB(), "logistic": LogisticRegression()}
    found = audit(models, X, y, event="died", out_of_bag=False)
    cases = found.cases()
    assert cases.index.names == ["model", "patient", "visit"]
    for name, model in models.items():
        assert_allclose(cases.loc[name, "prediction"], by_hand(model, X, y)[0], atol=1e-9)
    auc = found.scores().xs("auc", level="score")
    assert_allclose(auc["difference"], auc["estimate"] - auc.loc["bayes", "estimate"])
    assert isinstance(found.plot(Figure().add_subplot(), model="logistic"), Axes)
    with pytest.raises(dst.InputError, match="model="):
        found.plot.mape()
    with pytest.raises(dst.InputError, match="bayes"):
        found.plot.mape(model="forest")


def test_a_risk_whose_class_nothing_names_says_which_it_is(cohort):
    X, y = cohort
    cases = audit(GaussianNB(), X, y, out_of_bag=False).cases()
    assert set(cases["class"]) == {"lived"}
    assert_allclose(cases["prediction"], 1 - by_hand(GaussianNB(), X, y)[0], atol=1e-12)
    of_three = audit(GaussianNB(), X, np.resize(list("uvw"), len(y))).cases()
    assert of_three.index.names == ["case", "class"]
    assert_allclose(of_three["prediction"].groupby("case").sum(), 1)
    assert set(audit(GaussianNB(), X, y).scores()["class"]) == {"lived"}
    margins = audit(LinearSVC(), X, y, prediction_method="decision_function", event="died")
    assert set(margins.cases()["class"]) == {"lived"}


@pytest.mark.parametrize("event", [None, "v"])
def test_each_of_several_classes_has_its_own_mape(cohort, event, tmp_path):
    X, _ = cohort
    y = np.array(list("uvw"))[np.digitize(X["a"] + X["b"], [-1, 0.2])]
    found = audit(GaussianNB(), X, y, event=event, out_of_bag=False)
    truth = abs(found.dataset["bootstrap"] - found.dataset["original"]).mean("refit").to_pandas()
    assert_allclose(found.cases()["mape"], truth[event] if event else truth.to_numpy().ravel())
    shown = truth[event or truth.mean().idxmax()]
    worst, cells = next(iter(report(found, tmp_path)["Least stable cases"].rows.items()))
    assert worst == shown.idxmax() and shows(cells[-1], shown.max())


def test_two_clusters_do_not_pass_for_a_steady_model(cohort):
    found = audit(DecisionTreeClassifier(), *cohort, groups=np.arange(150) % 2)
    assert not found.dataset["out_of_bag"] and found.summary()["mape"].item() > 0.01


def test_clusters_are_told_from_the_counts_if_nothing_names_them(cohort):
    found = audit(GaussianNB(), *cohort, groups=np.arange(150) // 15, event="died")
    exported = dst.Audit(found.dataset.drop_vars("resampled_cluster"))
    pd.testing.assert_frame_equal(exported.scores(), found.scores())


def test_resetting_coordinates_changes_no_figure(cohort):
    found = audit(DecisionTreeClassifier(), *cohort, event="died", param_grid={"max_depth": [2, 9]})
    reset = found.dataset.reset_coords()
    assert found.dataset["out_of_bag"]
    assert_allclose(dst.summarize(reset)["mape"], found.summary()["mape"])
    pd.testing.assert_frame_equal(dst.Audit(reset).cases(), found.cases())
    pd.testing.assert_frame_equal(dst.Audit(reset).scores(), found.scores())


def test_a_grid_names_its_best_and_its_steadiest(regression):
    X, y = regression
    found = audit(Ridge(), X, np.column_stack([y, -y]), param_grid={"alpha": [999, 1, 30]})
    steadiest = found.summary()["mape"].idxmin()[0]
    best = found.scores("r2")["estimate"].idxmax()[0]
    said = f"output 1: Of the 3 models, the steadiest is {steadiest}, and the best by R² is {best}."
    assert said in " ".join(repr(found).split()) and best == "alpha=1"
    name = found.dataset["output"].values[1]
    assert isinstance(found.plot(Figure().add_subplot(), model="alpha=1", output=name), Axes)
    one = dst.Audit(found.dataset.isel(candidate=1, output=0))
    assert one.summary().index.tolist() == ["alpha=1"]
    with pytest.raises(dst.InputError, match="needs refits and points"):
        dst.Audit(found.dataset.isel(point=0))


@pytest.mark.parametrize(
    ("model", "options", "method"),
    [
        (RandomForestClassifier(3), {}, "predict_proba"),
        (LinearSVC(), {}, "predict"),
        ({"risks": GaussianNB(), "none": LinearSVC()}, {}, "predict"),
        (GaussianNB(), {"prediction_method": "predict"}, "predict"),
    ],
)
def test_a_classifier_is_audited_by_its_risks_if_it_gives_them(cohort, model, options, method):
    found = audit(model, *cohort, **options)
    assert found.dataset["prediction_method"] == method
    if method == "predict":
        assert set(found.cases()["prediction"].dropna()) == {"died", "lived"}
        assert "predicted class" in " ".join(repr(found).split())


def test_errors_name_this_doors_arguments(cohort):
    X, y = cohort
    with pytest.raises(dst.InputError, match=r"\by has 3 rows.*\bX has"):
        dst.audit(GaussianNB(), X=X, y=y[:3].to_numpy())
    with pytest.raises(dst.InputError, match="n_refits"):
        audit(GaussianNB(), X, y, n_refits=1)
    with pytest.raises(dst.InputError, match="record="):
        audit(GaussianNB(), X, y).features()


def test_the_display_and_the_report_show_the_tables_figures(cohort, tmp_path):
    found = audit(LogisticRegression(), *cohort, event="died", store=tmp_path / "store")
    [summary], scores = found.summary().to_dict("records"), found.scores()
    auc = scores.loc["auc", ["estimate", "lower", "upper"]]
    text = " ".join(repr(found).split())
    mape, *shown = re.match(
        r"Refitting .* by (\S+) percentage points.* On new cases, expect the AUC to be (\S+) "
        r"\(95% CI (\S+) to (\S+)\)",
        text,
    ).groups()
    assert shows(mape, 100 * summary["mape"]) and shows(" ".join(shown), *auc)
    assert found._repr_html_().count("<img") == 1

    page = report(found, tmp_path)
    assert shows(page["Performance"].rows["AUC"][1], *auc)
    assert len(page["Performance"].rows) == len(scores)
    variance = page["Instability"].rows["Variance in the risk at a point: mean"][0]
    assert shows(variance, summary["instability_mean"])
    worst, cells = next(iter(page["Least stable cases"].rows.items()))
    assert shows(" ".join(cells), *found.cases().loc[worst])

    opened = dst.open_audit(tmp_path / "store")
    pd.testing.assert_frame_equal(opened.scores(), scores)
    assert repr(opened) == repr(found)


def test_a_large_audit_is_previewed_and_says_so(cohort, monkeypatch):
    sizes = {"MOST_SHOWN_WHOLE": 999, "PREVIEWED": 600, "LEAST_POINTS": 100}
    for name, value in (sizes | {"LEAST_REFITS": 6, "MOST_READ": 0}).items():
        monkeypatch.setattr(subject, f"_{name}", value)
    found = audit(GaussianNB(), *cohort, event="died")
    assert "from 6 of the 12 refits and 100 of the 150 cases" in " ".join(repr(found).split())
    assert len(found.cases()) == 150


@pytest.mark.parametrize("period", [2, 100, 10**6])
def test_a_preview_is_a_fair_sample_of_a_table_in_any_order(period):
    has_event = np.arange(10**6) % period < max(period // 100, 1)
    refits = ("refit", "point"), da.zeros((200, len(has_event)), chunks=(100, -1))
    whole = xr.Dataset({"bootstrap": refits, "outcome": ("point", has_event)})
    outcomes = subject.preview(whole)[0]["outcome"]
    assert_allclose(
        outcomes.mean(), has_event.mean(), atol=4 * has_event.std() / outcomes.size**0.5
    )


def test_users_text_stays_text_in_a_display(cohort):
    name = "<b>$x$\x1b[2J"
    found = audit({name: GaussianNB(), "other": GaussianNB()}, *cohort)
    assert "\x1b" not in repr(found)
    assert "<b>" not in found._repr_html_() and "&lt;b&gt;$x$" in found._repr_html_()


def test_whatever_takes_the_dataset_takes_the_audit(cohort, tmp_path):
    X, y = cohort
    model = DecisionTreeClassifier(max_depth=2)
    sites = np.arange(len(y)) % 3
    found = audit(model, X, y, event="died", record=["importances", "splits"], sites=sites)
    of_others = "plot_risk_curve", "plot_stability_frontier", "write_report"
    functions = [getattr(dst, name) for name in dst.__all__ if name not in of_others]
    takers = [
        function
        for function in filter(inspect.isfunction, functions)
        if next(iter(inspect.signature(function).parameters)) in ("audit", "result")
    ]
    assert len(takers) == 21
    for function in takers:
        if function.__name__.startswith("plot_"):
            assert isinstance(function(found, Figure().add_subplot()), Axes)
        else:
            xr.testing.assert_identical(function(found), function(found.dataset))
    assert dst.rebuild_refit(model, X, y, found, refit=1, sites=sites).get_depth() == 2
    for name in (name for name in dir(found.plot) if not name.startswith("_")):
        assert isinstance(getattr(found.plot, name)(Figure().add_subplot()), Axes)
    assert len([name for name in dir(found) if not name.startswith("_")]) <= 15
    selected = found.features()["selection_frequency"]
    assert_allclose(selected, (found.dataset["importances"] > 0).mean("refit"))


def test_only_an_audits_store_opens_as_one(regression, tmp_path):
    dst.stability_curve(Ridge(), *regression, [10, 20], n_pairs=2, store=tmp_path)
    with pytest.raises(dst.InputError, match="got a curve, which open_predictions reads"):
        dst.open_audit(tmp_path)


def test_a_curve_a_frontier_and_a_search_show_their_answers(regression):
    curve = dst.stability_curve(Ridge(), *regression, [10, 20], n_pairs=3, random_state=0)
    mape = re.match(r"With 20 training rows, the MAPE of the prediction is (\S+)", repr(curve))[1]
    assert shows(mape, curve["mape"][-1])
    assert repr(cloudpickle.loads(cloudpickle.dumps(curve))) == repr(curve)
    assert "Dimensions" in repr(curve[["mape"]])

    X, y = load_diabetes(return_X_y=True)
    grid = {"alpha": [0.1, 999]}
    table = dst.stability_frontier(Ridge(), grid, X, y, n_bootstrap=20, random_state=0)
    assert re.search(
        r"best scorer, alpha=0.1 .* steadiest, alpha=999", " ".join(repr(table).split())
    )

    search = dst.EnsembleSearchCV(BaggingRegressor(Ridge(), 8), {"estimator__alpha": [0.1, 999]})
    assert str(search) == repr(search)
    assert str(search.fit(*regression)).startswith("The best ensemble has estimator__alpha=0.1.")
    pages = curve._repr_html_(), table._repr_html_(), search._repr_mimebundle_()["text/html"]
    assert [page.count("<img") for page in pages] == [1, 1, 1]
    shown = str(search.set_params(scoring="r2").fit(*regression))
    assert str(search.set_params(scoring=None)) == shown
    del curve["n_redeals"]
    assert "Dimensions" in repr(curve)
    table["score"] = table["score"].astype(str)
    assert repr(table) == repr(table.copy())
