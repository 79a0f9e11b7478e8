"""A store written in any released format opens, whole."""

import json
import shutil
from itertools import product
from pathlib import Path

import pytest
import sklearn
import xarray as xr
from numpy.testing import assert_allclose

import dask_stability as dst
from dask_stability import kernels
from dask_stability.api.results.stored import store_status
from dask_stability.errors import Unsupported
from dask_stability.store.manifest import FORMAT_VERSION
from tests.data import released_calls
from tests.data.make_stores import values
from tests.helpers import contents

KINDS = "numbers", "labels", "grid", "search", "folds"
SINCE_FORMAT_2 = "weighted", "recorded", "splits", "curve"
SINCE_FORMAT_3 = ("halves",)


@pytest.mark.parametrize(
    ("version", "name"),
    [
        *product(range(1, FORMAT_VERSION + 1), KINDS),
        *product(range(2, FORMAT_VERSION + 1), SINCE_FORMAT_2),
        *product(range(3, FORMAT_VERSION + 1), SINCE_FORMAT_3),
    ],
)
def test_stores_of_every_format_open(version, name, tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / f"data/format-{version}.zip", tmp_path)
    result = dst.open_predictions(tmp_path / f"{name}.zarr")
    found = values(result)
    for variable, expected in json.loads((tmp_path / f"{name}.json").read_text()).items():
        if result[variable].dtype.kind == "f":
            assert_allclose(found[variable], expected, atol=1e-12)
        else:
            assert found[variable] == expected
    assert store_status(tmp_path / f"{name}.zarr", verify=True).damage == []


@pytest.fixture
def released(tmp_path):
    """The stores of the first release. Another scikit-learn has other parameters."""
    shutil.unpack_archive(released_calls.ARCHIVE, tmp_path)
    versions = dst.open_predictions(tmp_path / "lasso").attrs["versions"]
    if f"scikit-learn {sklearn.__version__}," not in versions:
        pytest.skip(f"These stores were made with {versions}.")
    return tmp_path


def test_a_finished_store_of_format_1_gains_only_a_second_manifest(released):
    before = contents(released / "lasso")
    released_calls.CALLS["lasso"](3, store=released / "lasso")
    after = contents(released / "lasso")
    del after[released / "lasso/records/manifest.json"]
    assert after == before


@pytest.mark.parametrize("name", sorted(set(released_calls.CALLS) - {"chain"}))
def test_the_same_call_extends_a_store_of_format_1(released, name, tmp_path):
    call = released_calls.CALLS[name]
    expected = call(7, store=tmp_path / "new")
    for result in call(7, store=released / name), dst.open_predictions(released / name):
        xr.testing.assert_allclose(result, expected, atol=1e-3)


def test_refits_that_a_fix_would_change_are_never_mixed(released, monkeypatch):
    before = contents(released)
    with pytest.raises(dst.StoreMismatchError, match="five folds to a chain"):
        released_calls.CALLS["chain"](7, store=released / "chain")

    def none_is_faithful(*_):
        raise Unsupported("it differs")

    monkeypatch.setattr(kernels, "first_faithful", none_is_faithful)
    with pytest.raises(dst.StoreMismatchError, match="at every point"):
        released_calls.CALLS["weighted"](7, store=released / "weighted")
    assert contents(released) == before
    assert dst.open_predictions(released / "chain").sizes["refit"] == 3


def test_a_store_that_lacks_its_weights_gives_no_unweighted_score(released, tmp_path):
    store = released / "weighted"
    old = dst.open_predictions(store)
    for reducer in (
        dst.corrected_performance,
        dst.decision_curve_stability,
        dst.calibration_stability,
    ):
        with pytest.raises(dst.InputError, match="Repeat the call"):
            reducer(old)
    assert "Repeat the call" in dst.write_report(old, tmp_path / "old.html").read_text("utf-8")
    released_calls.CALLS["weighted"](3, store=store)
    new = dst.open_predictions(store)
    assert_allclose(new["sample_weight"], released_calls.WEIGHTS)
    assert (new["bootstrap"].values == old["bootstrap"].values).all()
