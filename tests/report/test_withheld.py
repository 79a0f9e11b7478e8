"""A report names no category of under five rows, by any route."""

import warnings

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, PolynomialFeatures, StandardScaler
from sklearn.tree import DecisionTreeRegressor

import dask_stability as dst
from dask_stability.report.sections import Picture
from tests.helpers import audit, risk_audit
from tests.report.pages import report

pytestmark = pytest.mark.thorough

RARE = "Rare ward"
WARDS = np.array([*[RARE] * 4, *["Five"] * 5, *np.resize(["North", "South"], 71)], object)
X = pd.DataFrame({"age": np.random.default_rng(0).normal(size=80), "ward": WARDS})
Y = X["age"] + 30 * (WARDS == RARE)


def encoded(*steps, **options):
    encoder = OneHotEncoder(**{"handle_unknown": "ignore", "sparse_output": False} | options)
    columns = make_column_transformer((encoder, ["ward"]), remainder="passthrough")
    return make_pipeline(columns, *steps)


@pytest.fixture
def page(monkeypatch, tmp_path):
    """Gives a report's text, with that of its plots."""

    def words(picture):
        figure = Figure()
        picture.draw(figure.add_subplot())
        return " ".join(text.get_text() for text in figure.findobj(Text))

    monkeypatch.setattr(Picture, "png", words)
    return lambda result, **options: dst.write_report(
        result, tmp_path / "page.html", **options
    ).read_text("utf-8")


def by_name(model):
    return pd.Series(model[-1].coef_, model[:-1].get_feature_names_out())


@pytest.mark.parametrize(
    ("model", "record"),
    [
        (encoded(StandardScaler(), PolynomialFeatures(), Ridge()), "coefficients"),
        (
            encoded(Ridge(), sparse_output=True).set_params(columntransformer__sparse_threshold=1),
            "coefficients",
        ),
        (encoded(DecisionTreeRegressor(max_depth=2)), ["importances", "splits"]),
        (encoded(Ridge()), {"weights": by_name}),
    ],
)
def test_recorded_names_are_withheld_below_five_rows(page, model, record):
    text = page(audit(model, X, Y, 5, record=record))
    assert "Rare" not in text and "(withheld 1)" in text and "ward_Five" in text


def test_columns_that_were_encoded_beforehand_are_judged_alike(page):
    text = page(audit(Ridge(), pd.get_dummies(X), Y, 5, record="coefficients"))
    assert "Rare" not in text and "ward_Five" in text


@pytest.mark.parametrize("dtype", [float, "category"])
def test_a_rare_dummy_is_withheld_though_it_is_imputed_or_listed(page, dtype):
    dummies = pd.get_dummies(X[["ward"]], dtype=float)
    dummies.iloc[-8:] = np.nan
    columns = make_column_transformer((SimpleImputer(), list(dummies)))
    text = page(
        audit(make_pipeline(columns, Ridge()), dummies.astype(dtype), Y, 5, record="coefficients")
    )
    assert "Rare" not in text and "ward_Five" in text


def test_a_functions_labels_are_shown_where_nothing_is_rare(tmp_path):
    result = audit(Ridge(), X[["age"]], Y, 5, record={"f": lambda m: {"slope": m.coef_[0]}})
    assert "f [slope]" in report(result, tmp_path)["Other recorded values"].rows


def test_a_store_without_counts_shows_no_name_until_its_call_is_repeated(
    page, monkeypatch, tmp_path
):
    def run():
        audit(encoded(Ridge()), X, Y, 5, record="coefficients", store=tmp_path / "s")
        return page(dst.open_predictions(tmp_path / "s"))

    with monkeypatch.context() as patch:
        patch.setattr("dask_stability.api.record._facts_of_names", lambda *_: {})
        text = run()
    assert "ward_" not in text and "Repeat the call" in text
    text = run()
    assert "Rare" not in text and "ward_Five" in text


def test_subgroups_and_labels_of_points(page):
    index = pd.MultiIndex.from_arrays([WARDS, [f"P{i}" for i in range(80)]])
    result = audit(encoded(Ridge()), X.set_axis(index), Y.to_numpy(), 8)
    text = page(result, by=WARDS)
    assert "Rare" not in text and "<td>Five</td>" in text
    assert "1 subgroup of under 5 rows" in text and "(withheld), at position 0" in text
    assert "80 subgroups of under 5 rows" in page(result, by=[f"Rare {i}" for i in range(80)])


@pytest.mark.parametrize(
    ("options", "class_label"),
    [
        ({"event": RARE, "record": "coefficients"}, None),
        ({"X_eval": X[["age"]][:30]}, RARE),
        ({"prediction_method": "predict"}, None),
    ],
)
def test_a_rare_class_is_renamed_and_no_figure_changes(page, options, class_label):
    def text_for(name):
        y = np.where(WARDS == RARE, name, WARDS)
        given = {k: name if v is RARE else v for k, v in options.items()}
        given = {"prediction_method": "predict_proba"} | given
        result = audit(LogisticRegression(), X[["age"]], y, 6, **given)
        return page(result, class_label=class_label and name)

    text = text_for(RARE)
    assert "Rare" not in text and "(withheld 1)" in text and text == text_for("Other")


def test_the_rarer_of_two_classes_is_not_named_as_favoured(page):
    y = np.where(WARDS == RARE, RARE, "Common")
    text = page(risk_audit(LogisticRegression(), X[["age"]], y, 6, record="coefficients"))
    assert "Rare" not in text and "favours the class (withheld 1)" in text


class Complains(Ridge):
    def fit(self, X, y):
        warnings.warn(f"Few rows in {RARE}", RuntimeWarning, 1)
        return super().fit(X, y)


def test_failures_and_warnings_are_given_by_type(page):
    model = encoded(Complains(), handle_unknown="error")
    with pytest.warns() as caught:
        result = audit(model, X[3:], Y[3:], 10, on_error="skip")
    assert caught and RARE in result.attrs["failures"][0] and RARE in result.attrs["warnings"][0]
    text = page(result)
    assert "Rare" not in text and ": ValueError<" in text and "RuntimeWarning (" in text
