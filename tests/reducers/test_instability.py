"""The instability figures against their definitions, written out pair by pair."""

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LogisticRegression, Ridge

import dask_stability as dst
from tests.helpers import audit, no_compute


def by_definition(values, original):
    n, is_labels = len(values), values.dtype.kind != "f"
    if is_labels:
        gaps = (values[:, None] != values[None]).mean(axis=-1)
        deviation = (values != original).mean(axis=1)
        spread = 1 - (values[:, None] == values[None]).mean(axis=0).max(axis=0)
    else:
        values, original = values.reshape(n, len(original), -1), original.reshape(len(original), -1)
        gaps = ((values[:, None] - values[None]) ** 2).sum(axis=-1).mean(axis=-1)
        deviation = np.abs(values - original).mean(axis=(1, 2))
        spread = values.var(axis=0, ddof=1).sum(axis=-1)
    left_out = [
        np.delete(np.delete(gaps, b, 0), b, 1).sum() / ((n - 1) * (n - 2)) for b in range(n)
    ]
    return {
        "instability_mean": spread.mean(),
        "instability_p90": np.percentile(spread, 90),
        "instability_max": spread.max(),
        "mape": deviation.mean(),
        "mape_standard_error": deviation.std(ddof=1) / np.sqrt(n),
        "pairwise_mean": gaps.sum() / (n * (n - 1)),
        "pairwise_standard_error": np.sqrt((n - 1) * np.var(left_out)),
    }


@given(
    st.sampled_from(["numbers", "classes", "labels"]),
    st.integers(3, 9),
    st.integers(2, 30),
    st.integers(1, 12),
    st.integers(0, 99),
)
def test_figures_match_brute_force_in_any_chunks_and_subgroups(
    kind, n_refits, n_points, chunk, seed
):
    random = np.random.default_rng(seed)
    shape = (n_refits + 1, n_points, 3)[: 3 if kind == "classes" else 2]
    values = random.choice(["a", "b", "c"], shape) if kind == "labels" else random.random(shape)
    dims, groups = ("refit", "point", "classes")[: len(shape)], random.integers(2, size=n_points)
    dataset = xr.Dataset(
        {"bootstrap": (dims, values[1:]), "original": (dims[1:], values[0])}
    ).chunk(chunk)
    whole, parts = dst.summarize(dataset).compute(), dst.summarize(dataset, by=groups).compute()
    for summary, keep in [
        (whole, groups >= 0),
        *((parts.sel(group=g), groups == g) for g in set(groups)),
    ]:
        for name, expected in by_definition(values[1:, keep], values[0, keep]).items():
            assert_allclose(summary[name], expected, atol=1e-12, err_msg=name)


def test_a_large_offset_costs_no_digits():
    values = 1e9 + np.array([[0.0], [1.0], [2.0]])
    dataset = xr.Dataset({"bootstrap": (("refit", "point"), values), "original": ("point", [1e9])})
    assert dst.summarize(dataset)["instability_mean"] == 1


@pytest.mark.slow
def test_variance_of_a_mean_has_its_closed_form_and_errors_match_repetition(regression):
    X, y = regression
    runs = [
        dst.bootstrap_instability(DummyRegressor(), X, y, X[:1], None, 50, seed)
        for seed in range(60)
    ]
    assert np.mean([run["instability_mean"] for run in runs]) == pytest.approx(
        y.var() / 80, rel=0.08
    )
    for value, error in (
        ("mape", "mape_standard_error"),
        ("pairwise_mean", "pairwise_standard_error"),
    ):
        seen = np.std([run[value] for run in runs], ddof=1)
        assert np.mean([run[error] for run in runs]) == pytest.approx(seen, rel=0.25)


def test_a_selection_is_summarised_afresh(regression):
    X, y = regression[0], np.arange(80) < 2
    options = {"prediction_method": "predict_proba", "out_of_bag": False}
    long, short = (audit(LogisticRegression(), X, y, n, **options) for n in (40, 15))
    assert long["n_rejected_resamples"] > short["n_rejected_resamples"] > 0
    xr.testing.assert_allclose(dst.summarize(long.isel(refit=slice(15))), dst.summarize(short))
    assert_allclose(dst.summarize(long.isel(point=3))["mape"], long["mape_per_point"][3])


def test_no_reducer_computes_until_asked(binary, tmp_path):
    audit(LogisticRegression(), *binary, prediction_method="predict_proba", store=tmp_path)
    with no_compute():
        result = dst.open_predictions(tmp_path)
        lazy = [
            result[["bootstrap", "per_point", "mape_standard_error"]],
            dst.summarize(result, by=binary[1])[["mape"]],
            dst.instability_interval(result),
            dst.classification_instability(result, [0.2, 0.5]),
            dst.calibration_stability(result),
            dst.decision_curve_stability(result),
            *(dst.corrected_performance(result, m) for m in ("optimism", "oob", ".632", ".632+")),
        ]
    assert all(variable.chunks is not None for dataset in lazy for variable in dataset.values())


def test_precision_stops_at_the_same_refit_after_any_resume(regression, tmp_path):
    first = audit(Ridge(), *regression, 2000, precision=0.04)
    size = first.sizes["refit"]
    summary = dst.summarize(first).compute()
    assert first["precision_reached"] and 50 < size < 2000
    assert summary["pairwise_standard_error"] <= 0.04 * summary["pairwise_mean"]
    with pytest.warns(dst.StabilityWarning, match="not reached"):
        assert not audit(Ridge(), *regression, 60, precision=0.04, store=tmp_path)[
            "precision_reached"
        ]
    for _ in range(2):
        xr.testing.assert_equal(
            audit(Ridge(), *regression, 2000, precision=0.04, store=tmp_path), first
        )
        audit(Ridge(), *regression, size + 99, store=tmp_path)
