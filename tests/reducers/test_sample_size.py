"""Sizes are read from curves whose law is known, and are plotted and reported as they are."""

import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score
from sklearn.naive_bayes import GaussianNB
from sklearn.tree import DecisionTreeRegressor

import dask_stability as dst
from dask_stability.reducers.sample_size.required import computed, lines_of

SIZES = np.array([50, 100, 200, 400])


def curve_with(mape, error=0.02, metric="numeric_prediction", sizes=SIZES, **facts):
    mape = np.asarray(mape, float)
    variables = {"mape": ("train_size", mape), "mape_standard_error": ("train_size", error * mape)}
    attrs = {"kind": "curve", "metric": metric, "n_training_rows": 1000, **facts}
    return xr.Dataset(variables, {"train_size": sizes}, attrs)


@pytest.mark.parametrize("slope", [-0.5, -0.25])
@pytest.mark.parametrize(
    ("size", "status"), [(70, "interpolated"), (400, "interpolated"), (5000, "extrapolated")]
)
def test_a_power_law_is_inverted(slope, size, status):
    found = dst.required_sample_size(curve_with(SIZES**slope), mape=size**slope)
    assert found["size"] == pytest.approx(size, abs=1)
    assert found["lower"] < size < found["upper"]
    assert found["slope"] == pytest.approx(slope)
    assert found["status"] == status


def test_the_slope_comes_from_the_largest_sizes_and_is_never_steeper_than_a_half():
    assert dst.required_sample_size(curve_with([99, 4, 2, 1]), mape=0.5)["size"] == 1600
    assert dst.required_sample_size(curve_with([99, 4, 2, 1]), mape=0.5)["slope"] == pytest.approx(
        -1
    )


def test_the_target_must_hold_from_that_size_on():
    assert 200 < dst.required_sample_size(curve_with([0, 3, 4, 1]), mape=3.5)["size"] < 400
    met = dst.required_sample_size(curve_with([1, 2, 3, 4]), mape=99)
    assert (met["size"], met["lower"], met["status"]) == (50, 0, "already met")
    assert "rises" in met["message"].item()
    with pytest.warns(dst.StabilityWarning, match="too flat to keep"):
        assert np.isnan(dst.required_sample_size(curve_with([1, 2, 3, 4]), mape=9)["size"])


def test_no_slope_is_fitted_across_a_turn():
    past_a_peak = dst.required_sample_size(curve_with([1, 2, 4, 4 * 2**-0.4]), mape=1)
    assert past_a_peak["slope"] == pytest.approx(-0.4)
    assert past_a_peak["size"] == pytest.approx(200 * 4**2.5, abs=1)
    with pytest.warns(dst.StabilityWarning, match="rises"):
        dst.required_sample_size(curve_with([9, 8, 2, 3]), mape=1.5)


@pytest.mark.parametrize("mape", [[0, 0, 0, 0], [0.5, 0.1, 0, 0]])
def test_zeros_neither_rise_nor_become_tiny_numbers(mape):
    found = dst.required_sample_size(curve_with(mape), mape=1)
    assert found["status"] == "already met" and "rises" not in found["message"].item()
    [line] = lines_of(curve_with(mape))
    assert np.array_equal(line.law.at(np.array(1000)), [0, 0, 0])


def test_masked_and_repeated_sizes_do_not_count():
    curve = curve_with(SIZES**-0.5)
    expected = dst.required_sample_size(curve.isel(train_size=[0, 1]), mape=0.04)
    assert expected["size"] == 625
    for same in curve.where(curve["train_size"] < 200), curve.isel(train_size=[1, 0, 1]):
        xr.testing.assert_identical(dst.required_sample_size(same, xr.DataArray(0.04)), expected)
    with pytest.raises(dst.InputError, match="at least 2 sizes"):
        dst.required_sample_size(curve.isel(train_size=[3, 3]), mape=0.04)
    with pytest.raises(dst.InputError, match="NaN at every size"):
        dst.required_sample_size(curve.where(curve["train_size"] < 0), mape=0.04)


def test_sizes_with_constant_fits_support_no_answer():
    def with_shares(*shares):
        return curve_with([0.1, 0.1, 2, 1]).assign_coords(constant_share=("train_size", [*shares]))

    found = dst.required_sample_size(with_shares(0, 0.9, 0.1, 0), mape=3)
    assert found["size"] == 200 and "At 100 rows, 90% of the fits" in found["message"].item()
    for shares in (1, 1, 1, 0), (0, 0, 0, 1):
        with pytest.warns(dst.StabilityWarning, match="No sample size"):
            found = dst.required_sample_size(with_shares(*shares), mape=3)
        assert np.isnan(found["size"]) and found["status"] == "constant fits"


def test_a_regressions_slope_steepens_unless_a_penalty_holds_it_back():
    curve = curve_with(SIZES**-0.3, 0).assign_coords(has_fixed_coefficients=True)
    law, step = lines_of(curve)[0].law, 1.0001
    for size, slope in (400, -0.3), (800, -0.4), (1600, -0.45):
        here, further = law.at(np.array([size, size * step])).middle
        assert np.log(further / here) / np.log(step) == pytest.approx(slope, abs=1e-3)
    assert law.at(np.array(4000)).upper > 4000**-0.3
    held_back = curve.assign_coords(prediction_spread=("train_size", SIZES**0.8))
    assert dst.required_sample_size(held_back, mape=4000**-0.3)["size"] == 4000


@pytest.mark.parametrize("mape", [[1, 1, 1, 1], [0.4, 0.6, 0.8, 1]])
def test_a_regression_that_is_held_back_may_begin_to_fall_at_once(mape):
    spread = "train_size", SIZES**0.8
    curve = curve_with(mape).assign_coords(has_fixed_coefficients=True, prediction_spread=spread)
    with pytest.warns(dst.StabilityWarning, match="lighter penalty"):
        found = dst.required_sample_size(curve, mape=0.5)
    assert found["status"] == "too early" and np.isnan(found["size"])
    assert 1200 < found["lower"] <= 1600 and found["upper"] == np.inf
    ax = dst.plot_stability_curve(curve, Figure().add_subplot())
    assert "--" not in [line.get_linestyle() for line in ax.lines]


def test_a_size_is_also_given_in_clusters():
    found = dst.required_sample_size(curve_with(SIZES**-0.5, n_groups=50), mape=1600**-0.5)
    assert "about 80 clusters" in found["message"].item()


def test_close_sizes_are_not_called_flat():
    curve = curve_with([1, 1, 1], 0.05, sizes=[150, 155, 160])
    with pytest.warns(dst.StabilityWarning, match="too close together"):
        assert dst.required_sample_size(curve, mape=0.5)["status"] == "too close"
    found = dst.required_sample_size(curve.assign_coords(has_fixed_coefficients=True), mape=0.5)
    assert found["size"] == pytest.approx(640, rel=0.05) and found["upper"] == np.inf


@pytest.mark.parametrize(
    ("mape", "error", "status", "words"),
    [
        (SIZES**-0.5, 0.02, "too far", "more than 8,000 rows"),
        (SIZES**-0.05, 0.001, "too flat", "by only 3%"),
        ([1, 1, 1, 1], 0.02, "too flat", "does not fall"),
        (0.011 * (SIZES / 400) ** -0.2, 0.3, "too flat", "more pairs"),
        ([1, 2, 3, 4], 0.02, "too flat", "rises"),
    ],
)
def test_no_size_is_given_out_of_reach(mape, error, status, words):
    with pytest.warns(dst.StabilityWarning, match=words):
        found = dst.required_sample_size(curve_with(mape, error), mape=0.01)
    assert np.isnan(found["size"]) and found["upper"] == np.inf and found["status"] == status


def test_more_pairs_cannot_remove_the_error_of_the_data():
    def width(**facts):
        found = dst.required_sample_size(curve_with(SIZES**-0.5, 0, **facts), mape=200**-0.5)
        return float(np.log(found["upper"] / found["lower"]))

    assert width() == pytest.approx(4 * 1.96 / 500**0.5, rel=0.05)
    assert width(n_groups=125) == pytest.approx(2 * width(), rel=0.05)
    assert width(n_groups=500, n_effective_groups=125) == width(n_groups=125)


@pytest.mark.parametrize("target", [0, -1, np.nan, np.inf, "0.1", None, True, 2])
def test_a_bad_target_is_refused(target):
    with pytest.raises(dst.InputError, match=r"positive number|not a percentage"):
        dst.required_sample_size(curve_with(SIZES**-0.5, metric="probability_vector"), mape=target)


def test_one_size_is_no_curve_and_labels_are_called_labels():
    labels = curve_with(SIZES**-0.5, metric="class_label")
    assert "predicted class" in dst.required_sample_size(labels, mape=0.1)["message"].item()
    with pytest.raises(dst.InputError, match="at least 2 sizes"):
        dst.required_sample_size(labels.sel(train_size=50), mape=0.1)


def test_the_plot_shows_the_figures_and_the_size():
    curve = curve_with(SIZES**-0.5)
    ax = dst.plot_stability_curve(curve, Figure().add_subplot(), mape=0.025)
    np.testing.assert_allclose(ax.containers[0].lines[0].get_xydata().T, [SIZES, curve["mape"]])
    [star] = (line for line in ax.lines if line.get_marker() == "*")
    np.testing.assert_allclose(star.get_xydata(), [[1600, 0.025]])


def test_a_page_states_each_models_size_and_keeps_names_as_text(regression, tmp_path):
    models = {"<b>$ridge^": Ridge(), "stiff": Ridge(5)}
    groups = np.arange(80) // 2
    curve = dst.stability_curve(models, *regression, [10, 30], groups=groups, random_state=0)
    needed = dst.required_sample_size(curve, mape=0.3)
    page = dst.write_report(curve, tmp_path / "page.html", mape=0.3).read_text("utf-8")
    assert needed["size"].dims == ("candidate",)
    assert all(message in page for message in needed["message"].values)
    assert "<b>" not in page and page.count("<img") == 2
    assert "At 10 and 30 rows, each model was fitted" in page and "clusters (40 in all)" in page
    with pytest.raises(dst.InputError, match="threshold is for an audit"):
        dst.write_report(curve, tmp_path / "page.html", threshold=0.5)


@pytest.mark.slow
def test_a_page_of_labels_at_one_size_claims_no_more(binary, tmp_path):
    X, y = binary
    curve = dst.stability_curve(GaussianNB(), X, y, [30], X_eval=X[:5] + 1, n_pairs=2)
    page = dst.write_report(curve, tmp_path / "page.html").read_text("utf-8")
    assert "predicted classes, not risks" in page and "5 evaluation points" in page
    assert "xtrapolated" not in page and "Performance" not in page


@pytest.mark.slow
def test_a_page_and_a_plot_say_that_fits_are_constant(regression, tmp_path):
    models = {"stump": DecisionTreeRegressor(min_samples_leaf=20), "ridge": Ridge()}
    curve = dst.stability_curve(models, *regression, [10, 30], n_pairs=3, random_state=0)
    for target in None, 0.3:
        page = dst.write_report(curve, tmp_path / "page.html", mape=target).read_text("utf-8")
        assert "At 30 rows, 100% of the fits predict the same" in page
        assert page.count("Extrapolated to all") == 1
    ax = dst.plot_stability_curve(curve.sel(candidate="stump"), Figure().add_subplot(), mape=9)
    labels = [text.get_text() for text in ax.get_legend().get_texts()]
    assert sorted(labels) == ["Left out: constant fits", "Measured", "Target: 9"]


@pytest.mark.slow
def test_a_page_describes_what_is_selected(regression, tmp_path):
    def page(curve):
        return dst.write_report(curve, tmp_path / "page.html").read_text("utf-8")

    whole, short = (
        dst.stability_curve(Ridge(), *regression, [10, 20, 30], n_pairs=n_pairs, random_state=0)
        for n_pairs in (6, 3)
    )
    assert page(whole.isel(refit=slice(7))) == page(short)
    assert "40 selected rows" in page(whole.isel(point=slice(40)))
    assert "At 10 and 20 rows" in page(whole.where(whole["train_size"] < 30))
    assert page(whole.drop_vars(["half_predictions", "counts", "held_out"])) == page(whole)
    with pytest.raises(dst.InputError, match="with all variables"):
        page(whole[["mape", "mape_standard_error", "pairwise", "pairwise_standard_error"]])


@pytest.mark.slow
def test_a_page_of_one_class_has_that_class_alone(regression, tmp_path):
    X, y = regression[0], np.arange(80) % 3
    curve = dst.stability_curve(
        GaussianNB(), X, y, [20, 30], n_pairs=3, prediction_method="predict_proba", random_state=0
    ).sel(classes=1)
    said, held_out = (
        curve[name].sel(train_size=30).values for name in ("half_predictions", "held_out")
    )
    mape = np.abs(said[::2] - said[1::2]).mean(where=held_out[::2]) / 2**0.5
    assert computed(curve, "mape")["mape"][-1] == pytest.approx(mape)
    aucs = [roc_auc_score(y[at] == 1, one[at]) for one, at in zip(said, held_out, strict=True)]
    assert computed(curve, "score")["score"][-1] == pytest.approx(np.mean(aucs))
    assert "AUC" in dst.write_report(curve, tmp_path / "page.html").read_text("utf-8")


def test_the_interval_of_a_wide_table_allows_for_a_steeper_fall():
    mape = (SIZES / SIZES[-1]) ** -0.5
    narrow, wide = (
        dst.required_sample_size(curve_with(mape, n_predictors=n), mape=0.5) for n in (5, SIZES[-1])
    )
    assert wide["size"] == narrow["size"] == pytest.approx(4 * SIZES[-1], rel=0.01)
    assert wide["lower"] < 2 * SIZES[-1] < narrow["lower"]  # where a slope of -1 halves it
    assert "far fewer rows" in wide["message"].item()
