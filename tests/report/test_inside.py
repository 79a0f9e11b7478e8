"""The sections about recorded values."""

import numpy as np
import pandas as pd
from sklearn.linear_model import Lasso, LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.tree import DecisionTreeClassifier

import dask_stability as dst
from tests.attributes.helpers import plain_loop
from tests.helpers import audit, risk_audit
from tests.report.pages import report, shows


def test_coefficients_parameters_and_functions(regression, tmp_path):
    X, y = regression
    X = pd.DataFrame(X, columns=["<b>age</b>", "dose", "weight", "noise"])
    model = GridSearchCV(Lasso(), {"alpha": [0.4, 0.41], "fit_intercept": [True, False]}, cv=2)
    record = ["coefficients", "best_params", {"best": lambda m: m.best_score_}]
    sections = report(audit(model, X, y, 10, record=record, inner_cv="naive"), tmp_path)
    loop = plain_loop(model, X, y, 10)
    weights = np.array([each.best_estimator_.coef_[2] for each in loop])
    selected, _, original, *limits = sections["Coefficients"].rows["weight"]
    assert shows(selected, 100 * np.mean(weights != 0))
    assert shows(original, model.fit(X, y).best_estimator_.coef_[2])
    assert shows(" ".join(limits), *np.percentile(weights, [2.5, 97.5]))
    assert "<b>age</b>" in sections["Coefficients"].rows
    assert "<b>age" not in (tmp_path / "report.html").read_text("utf-8")
    through_zero = np.mean([not each.best_params_["fit_intercept"] for each in loop])
    assert f"False ({through_zero:.0%})" in sections["Tuned parameters"].rows["fit_intercept"][1]
    median = sections["Other recorded values"].rows["best"][1]
    assert shows(median, np.median([each.best_score_ for each in loop]))
    assert "Nogueira S" in sections["Methods"].text


def test_splits_and_importances(binary, tmp_path):
    tree = DecisionTreeClassifier(max_depth=2, random_state=0)
    result = risk_audit(tree, *binary, 10, record=["splits", "importances"])
    sections = report(result, tmp_path)
    roots = [each.tree_.feature[0] for each in plain_loop(tree, *binary, 10)]
    assert f" x0 ({roots.count(0) / 10:.0%})" in sections["Splits"].text
    expected = dst.tree_stability(result)["path_agreement"]
    assert shows(sections["Splits"].rows["Path agreement"][0], expected)
    assert "Same sign" not in sections["Importances"].header


def test_the_class_of_the_coefficients_is_named(regression, binary, tmp_path):
    X, y = regression
    result = risk_audit(LogisticRegression(), *binary, 5, record="coefficients", event="no")
    assert "favours the class no" in report(result, tmp_path)["Coefficients"].text
    labels = np.array(["low", "middle", "high"])[np.searchsorted([-1, 1], y)]
    result = risk_audit(LogisticRegression(), X, labels, 5, record="coefficients", event="low")
    section = report(result, tmp_path)["Coefficients"]
    assert "those of the class low" in section.text
    assert shows(section.rows["x0"][2], LogisticRegression().fit(X, labels).coef_[1, 0])


def test_each_named_model_has_its_section_and_a_plain_audit_none(regression, tmp_path):
    models = {"ridge": Ridge(), "lasso": Lasso(0.5)}
    sections = report(audit(models, *regression, 5, record="coefficients"), tmp_path)
    assert "stability index" in sections["Coefficients: lasso"].text
    assert "stability index" not in sections["Coefficients: ridge"].text
    assert "were recorded" not in report(audit(Ridge(), *regression, 5), tmp_path)["Methods"].text
