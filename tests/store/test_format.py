"""A store written in any released format opens, whole."""

import json
import shutil
from itertools import product
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

import dask_stability as dst
from dask_stability.api.results.stored import store_status
from dask_stability.engine import Run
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
    """The stores of the first release."""
    shutil.unpack_archive(released_calls.ARCHIVE, tmp_path)
    return tmp_path


@pytest.mark.parametrize("n_refits", [3, 7])
@pytest.mark.parametrize("name", released_calls.CALLS)
def test_a_store_of_format_1_is_refused_before_any_fit_or_write(
    released, name, n_refits, monkeypatch
):
    before = contents(released)
    monkeypatch.setattr(Run, "__enter__", None)
    with pytest.raises(dst.StoreMismatchError, match=r"format 1.*open_predictions.*new store"):
        released_calls.CALLS[name](n_refits, store=released / name)
    assert contents(released) == before
    assert dst.open_predictions(released / name).sizes["refit"] == 3
    assert store_status(released / name, verify=True).damage == []


def test_a_store_that_lacks_its_weights_gives_no_unweighted_score(released, tmp_path):
    store = released / "weighted"
    old = dst.open_predictions(store)
    for reducer in (
        dst.corrected_performance,
        dst.decision_curve_stability,
        dst.calibration_stability,
    ):
        with pytest.raises(dst.InputError, match="of format 1"):
            reducer(old)
    assert "of format 1" in dst.write_report(old, tmp_path / "old.html").read_text("utf-8")
