"""A run says once what it is, and its results and its store carry that."""

import numpy as np
import pytest
import xarray as xr
from scipy import stats
from sklearn.linear_model import Ridge
from sklearn.naive_bayes import GaussianNB

import dask_stability as dst
from dask_stability.reducers.views import study_of
from dask_stability.study.outcomes import Probabilities
from tests.helpers import audit, risk_audit


def test_the_study_outlasts_a_store_a_selection_and_an_export(binary, tmp_path):
    groups, options = np.arange(80) // 2, {"event": "no", "store": tmp_path / "store"}
    made = risk_audit(GaussianNB(), *binary, 4, groups=groups, **options)
    study = study_of(made)
    assert (study.outcome, study.n_classes, study.event) == (Probabilities, 2, "no")
    assert (study.design.label, study.design.n_groups) == ("clusters", 40)

    made.to_zarr(tmp_path / "copy", consolidated=False)
    del options["event"]  # which the store remembers
    for result in (
        dst.open_predictions(tmp_path / "store"),
        risk_audit(GaussianNB(), *binary, 4, groups=groups, **options),
        xr.open_zarr(tmp_path / "copy", consolidated=False),
        made.sel(classes="yes", drop=True).where(made["counts"] == 0),
        xr.Dataset({"bootstrap": made["bootstrap"]}),
    ):
        assert study_of(result) == study


def test_clusters_are_counted_even_if_too_few_refits_tell_them_apart(regression):
    made = audit(Ridge(), *regression, 3, groups=np.arange(80) // 4)
    assert len(np.unique(made["counts"], axis=1).T) < 20
    narrow, wide = (
        dst.corrected_performance(made, "oob", scores="mse", level=level) for level in (0.5, 0.99)
    )
    reach = [float(np.log(each["upper"] / each["corrected"])[0]) for each in (narrow, wide)]
    assert reach[1] / reach[0] == pytest.approx(stats.t.ppf(0.995, 19) / stats.t.ppf(0.75, 19))
