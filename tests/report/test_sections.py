"""The report's tables hold the data's facts and the reducers' numbers, or say why not."""

import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.figure import Figure
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.naive_bayes import GaussianNB
from sklearn.tree import DecisionTreeClassifier

import dask_stability as dst
from dask_stability.report.data import data_section, provenance
from dask_stability.report.performance import validate
from dask_stability.report.sections import Draft, Picture, finish
from dask_stability.report.wording import with_interval
from dask_stability.study.follow_up import FollowUp
from tests.audit.test_censored import by_smoking, cohort, kaplan_meier_risk
from tests.helpers import audit, patients, risk_audit
from tests.reducers.test_corrections import with_flat_refits
from tests.report.pages import report, shows

X, Y = patients(0, 200)
SCORES = {
    "AUC": "auc",
    "Brier score": "brier",
    "Calibration slope": "calibration_slope",
    "Calibration intercept": "calibration_intercept",
    "Calibration-in-the-large": "calibration_in_the_large",
    "O/E ratio": "observed_expected",
    "ICI": "ici",
}


def interval(score):
    return score["corrected"], score["lower"], score["upper"]


@pytest.fixture(scope="module")
def risks():
    return risk_audit(GaussianNB(), X, pd.Series(Y, name="died"), 10)


def test_a_binary_report_from_the_data_to_the_methods(risks, tmp_path):
    page = report(risks, tmp_path)
    assert (next(iter(page)), list(page)[-1]) == ("Data", "Methods")
    assert page["Data"].facts == {
        "Outcome": "died (binary)",
        "Event": "class 1",
        "Rows": "200",
        "Events": f"{Y.sum()} ({Y.mean():.1%})",
        "Predictors": "6 columns, as given to the model",
        "Missing values": "none",
    }
    scores = dst.corrected_performance(risks, scores=list(SCORES.values())).compute()
    assert list(page["Performance"].rows) == list(SCORES)
    for name, (apparent, corrected) in page["Performance"].rows.items():
        score = scores.sel(score=SCORES[name])
        assert shows(apparent, score["apparent"]) and shows(corrected, *interval(score))
    assert len(page["Performance"].captions) == 2

    cut, table = float(f"{Y.mean():.2g}"), page["Classification"]
    assert f"is {cut}, which is the observed prevalence" in table.text
    original, refits = (risks[name].values[..., 1] > cut for name in ("original", "bootstrap"))
    index = (refits != original).mean(axis=0)
    for row, shares in ("All", index), (f"Above {cut}", index[original]):
        n_doubtful = np.sum(shares > 0.25)
        assert shows(" ".join(table.rows[row][:2]), len(shares), 100 * shares.mean())
        assert shows(table.rows[row][3], n_doubtful, 100 * n_doubtful / len(shares))


def test_scores_and_curves_made_together_are_those_made_apart(risks):
    scores, curves = dask.compute(*validate(risks, None, "auto")[:2])
    thresholds = curves["decision curve"]["threshold"].values
    for together, apart in [
        (scores, dst.corrected_performance(risks, scores=list(scores["score"].values))),
        (curves["calibration curve"], dst.corrected_calibration(risks, n_steps=100)),
        (curves["decision curve"], dst.corrected_decision_curve(risks, thresholds)),
    ]:
        xr.testing.assert_allclose(together, apart.compute())


def test_a_median_in_place_of_the_mean_is_declared(risks, tmp_path):
    page = report(risks, tmp_path)
    assert "That was so" not in page["Methods"].text
    assert "median" not in page["Performance"].text
    page = report(with_flat_refits(risks.compute(), n_flat=2), tmp_path)
    assert "That was so for: Calibration slope and Calibration intercept." in page["Methods"].text
    assert "median corrects: Calibration slope" in page["Performance"].text


def test_a_given_threshold_wins_and_a_bad_argument_is_refused(risks, tmp_path):
    page = report(risks, tmp_path, threshold=0.1)
    assert "is 0.1, as you asked" in page["Classification"].text
    assert "of class 1 was above 0.1." in page["Methods"].text
    for options in {"threshold": 10}, {"by": [1, 2]}, {"class_label": 7}:
        with pytest.raises(dst.InputError, match=next(iter(options))):
            report(risks, tmp_path, **options)


def test_a_censored_outcome_is_described_by_its_follow_up(tmp_path):
    X, y = cohort()
    X.loc[:2, "age"] = np.nan
    result = audit(by_smoking(4), X, y, 8, horizon=4)
    page = report(result, tmp_path)
    facts, time, died = page["Data"].facts, y["years"].values, y["died"].values
    for name, rows in [
        ("Events by the horizon", died & (time <= 4)),
        ("Censored before the horizon", ~died & (time < 4)),
        ("Events in all follow-up", died),
    ]:
        assert shows(facts[name], rows.sum(), 100 * rows.mean())
    risk = kaplan_meier_risk(time, died, 4)
    assert shows(facts["Risk by the horizon"], 100 * risk)
    assert facts["Missing values"] == "3, in 3 rows (2.0%)"
    # An event comes just before a censoring at the same time.
    reached = [t for t in range(9) if kaplan_meier_risk(time - 0.1 * died, ~died, t) >= 0.5]
    assert shows(facts["Median follow-up"], reached[0])
    assert f"is {risk:.2g}, which is the observed Kaplan-Meier" in page["Classification"].text
    assert next(iter(page["Performance"].rows)) == "Harrell's C"
    early = data_section(result.isel(point=time < 3), None)
    assert dict(early.rows)["Risk by the horizon"].startswith("undefined")
    with pytest.raises(dst.InputError, match="risk of the event"):
        report(result, tmp_path, class_label=0)


def test_the_status_that_is_the_event_is_named_where_it_is_known():
    X, y = cohort()
    coded = audit(by_smoking(4), X, y.astype({"died": int}), 2, horizon=4)
    assert dict(data_section(coded, None).rows)["Event"].startswith("died = 1;")
    assert "Event" not in dict(data_section(audit(by_smoking(4), X, y, 2, horizon=4), None).rows)


def test_a_frontier_names_its_score(regression, tmp_path, monkeypatch):
    name, store, axes = "neg_mean_absolute_error", tmp_path / "store", []
    table = dst.stability_frontier(
        Ridge(), {"alpha": [1, 99]}, *regression, n_bootstrap=3, scoring=name, store=store
    )

    monkeypatch.setattr(Picture, "png", lambda own: axes.append(own.draw(Figure().add_subplot())))
    page = report(dst.open_predictions(store), tmp_path)
    assert page["Candidates"].header[1:4] == [
        "R² (95% CI)",
        "Difference (95% CI)",
        f"Score ({name})",
    ]
    assert shows(page["Candidates"].rows["alpha=99"][2], table["score"][1])
    assert f"evaluation points by {name}" in page["Methods"].text
    assert axes[0].get_ylabel() == f"Validation {name}"


def test_out_of_bag_figures_of_clusters_blame_no_memory(tmp_path):
    options = {"groups": np.arange(200) // 20, "out_of_bag": True, "engine": "sklearn"}
    text = report(audit(LogisticRegression(), X, Y, 8, **options), tmp_path)["Instability"].text
    assert "left its whole cluster out" in text and "memoris" not in text


@pytest.mark.parametrize(
    ("n_failed", "ending"), [(1, "is left out of every figure."), (21, "The first 20 are listed.")]
)
def test_failures_are_counted_even_where_not_all_are_listed(risks, n_failed, ending):
    problems, _ = provenance(risks.attrs | {"failures": ["no luck"] * n_failed}, {})
    assert problems.text.startswith(f"{n_failed} refit") and problems.text.endswith(ending)
    assert len(problems.rows) == min(n_failed, 20)


def test_median_follow_up_may_be_exactly_reached_or_never():
    time, weights = np.arange(1.0, 11), np.ones(10)
    assert FollowUp(time, np.zeros(10, bool)).median(weights) == 5
    assert FollowUp(time, time > 2).median(weights) == np.inf


def test_evaluation_points_are_told_from_training_rows(tmp_path):
    page = report(risk_audit(GaussianNB(), X, Y, 4, X_eval=X[:50], y_eval=Y[:50]), tmp_path)
    facts = page["Data"].facts
    assert (facts["Training rows"], facts["Evaluation points"]) == ("200", "50")
    assert shows(facts["Events"], Y[:50].sum(), 100 * Y[:50].mean())
    assert "those of the evaluation points" in page["Data"].text
    assert "X_eval=None" in page["Performance"].text and page["Instability"].rows
    bare = risk_audit(GaussianNB(), X, Y, 4, X_eval=X[:50])
    mean = bare["original"].values[:, 1].mean()
    assert (
        f"{mean:.2g}, which is the mean predicted" in report(bare, tmp_path)["Classification"].text
    )


def test_a_small_subgroup_does_not_stop_the_others(risks, tmp_path):
    labels = pd.Series(np.where(X[:, 1] > 0, "<b>high", "low"), name="level")
    labels[:5] = "tiny"
    table = report(risks, tmp_path, by=labels)["Subgroups"]
    assert "<b>" not in (tmp_path / "report.html").read_text("utf-8")
    assert table.rows["tiny"][3] == "not given" and "'tiny': it is too small" in table.text
    method = dst.corrected_performance(risks)["method"].values.item()
    for label in "<b>high", "low":
        rows = (labels == label).to_numpy()
        size, events, mape, auc, *_ = table.rows[label]
        assert shows(f"{size} {events}", rows.sum(), Y[rows].sum(), 100 * Y[rows].mean())
        assert shows(mape, risks["mape_per_point"].values[rows].mean())
        score = dst.corrected_performance(risks.isel(point=rows), method, scores="auc")
        assert shows(auc, *interval(score.compute().squeeze()))


def test_named_models_share_one_correction_and_are_compared_in_pairs(tmp_path):
    models = {"line": LogisticRegression(), "tree": DecisionTreeClassifier()}
    result = risk_audit(models, X, Y, 10, engine="sklearn")
    page = report(result, tmp_path)
    scores = dst.corrected_performance(result, scores="auc").compute().squeeze("score")
    line, tree = (scores.sel(candidate=name) for name in models)
    difference = [tree[f"difference{end}"] for end in ("", "_lower", "_upper")]
    assert scores["method"] == "folds"
    assert shows(page["Models side by side"].rows["tree"][1], *difference)
    cells = page["tree against line"].rows["AUC"]
    assert shows(" ".join(cells), *interval(line), *interval(tree), *difference)
    assert page["Performance: line"].rows["AUC"][1] == cells[0]
    assert page["Performance: tree"].rows["AUC"][1] == cells[1]


def test_a_grid_describes_one_candidate_by_the_correction_of_all(tmp_path):
    grid = {"estimator": [GaussianNB(), DecisionTreeClassifier()]}
    page = report(risk_audit(None, X, Y, 10, param_grid=grid, engine="sklearn", cv=None), tmp_path)
    first, _ = page["Candidates"].rows
    [detail] = [section for title, section in page.items() if title.startswith("Performance")]
    assert detail.rows["AUC"][1] == page["Candidates"].rows[first][0]
    assert "rows that they did not see" in detail.text
    assert f"only {first} was examined in full" in page["Methods"].text


def test_what_does_not_apply_says_why(tmp_path):
    labels = report(audit(GaussianNB(), X, Y, 4), tmp_path, threshold=0.3)
    assert "holds class labels" in labels["Classification"].text
    unnamed = report(risk_audit(GaussianNB(), X, np.where(Y, "b", "a"), 4), tmp_path)
    assert "Pass class_label=" in unnamed["Performance"].text
    assert "Vickers" not in unnamed["Methods"].text and "Event" not in unnamed["Data"].facts


def test_a_refusal_on_computing_takes_only_its_own_section():
    def refuse():
        raise dst.InputError("No such luck.")

    def write(section, value):
        section.text = str(value)
        return section

    needs = {"bad": dask.delayed(refuse)(), "good": dask.delayed(sum)([1, 2])}
    parts = finish(xr.Dataset(), [Draft(k, [v], write) for k, v in needs.items()])
    assert [part.text for part in parts] == ["This is not given. No such luck.", "3"]


def test_a_regression_has_no_threshold_of_its_own(regression, tmp_path):
    X, y = regression
    page = report(audit(Ridge(), X, y, 5), tmp_path)
    assert shows(page["Data"].facts["Mean outcome"], y.mean(), y.std(ddof=1))
    assert list(page["Performance"].rows) == ["R²", "Mean squared error", "Calibration slope"]
    assert "Classification" not in page


@pytest.mark.parametrize(
    ("figures", "expected"),
    [
        ((0.81432, 0.7621, 0.8614), "0.814 (0.762 to 0.861)"),
        ((3012.3, 2651.0, 3377.7), "3,010 (2,650 to 3,380)"),
        ((2.04, -310.0, 452.0), "2.0 (-310 to 450)"),
        ((0.5, np.nan, np.nan), "0.500"),
        ((np.nan, np.nan, np.nan), "undefined"),
    ],
)
def test_a_value_and_its_interval_are_rounded_alike(figures, expected):
    assert with_interval(*figures) == expected
