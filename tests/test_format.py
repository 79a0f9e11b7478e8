"""A store written in any released format opens, whole."""

import json
import shutil
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

import dask_stability as dst
from dask_stability.store.manifest import FORMAT_VERSION
from dask_stability.stored import store_status
from tests.data.make_stores import values


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.parametrize("name", ["numbers", "labels", "grid", "search", "folds"])
def test_stores_of_every_format_open(version, name, tmp_path):
    shutil.unpack_archive(Path(__file__).parent / f"data/format-{version}.zip", tmp_path)
    result = dst.open_predictions(tmp_path / f"{name}.zarr")
    found = values(result)
    for variable, expected in json.loads((tmp_path / f"{name}.json").read_text()).items():
        if result[variable].dtype.kind == "f":
            assert_allclose(found[variable], expected, atol=1e-12)
        else:
            assert found[variable] == expected
    assert store_status(tmp_path / f"{name}.zarr", verify=True).damage == []
