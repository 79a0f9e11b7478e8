"""Cells of a grid that differ only in size share one fit of each resample."""

import pytest
from numpy.testing import assert_array_equal
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline

from dask_stability.kernels.trees.ensembles import ForestKernel
from tests.helpers import patients, per_task, risk_audit

SIZE, DEPTH = (f"randomforestclassifier__{name}" for name in ("n_estimators", "max_depth"))
MODEL = make_pipeline(SimpleImputer(), RandomForestClassifier())
GRID = {SIZE: [9, 4, 6], DEPTH: [2, 3]}


def assert_each_cell_is_its_own_audit(result):
    for _, cell in result.groupby("candidate"):
        model = make_pipeline(
            SimpleImputer(), RandomForestClassifier(cell[SIZE].item(), max_depth=cell[DEPTH].item())
        )
        alone = risk_audit(model, *patients(0), 6, engine="sklearn")
        assert abs(cell["bootstrap"][0] - alone["bootstrap"]).max() < 1e-12


def test_each_resample_is_fitted_once_for_all_sizes(serial, monkeypatch, tmp_path):
    stages, calls = ForestKernel.stages, []

    def counted(self, features, draw, sizes):
        calls.append((self.model.max_depth, draw.refit, *sizes))
        return stages(self, features, draw, sizes)

    risk_audit(MODEL, *patients(0), 2, param_grid=GRID, store=tmp_path)
    monkeypatch.setattr(ForestKernel, "stages", counted)
    result = risk_audit(MODEL, *patients(0), 6, param_grid=GRID, store=tmp_path)
    assert sorted(calls) == [(depth, refit, 4, 6, 9) for depth in (2, 3) for refit in range(2, 6)]
    assert_each_cell_is_its_own_audit(result)


def test_a_size_added_to_a_store_has_the_same_bits(tmp_path):
    with per_task(4):
        risk_audit(MODEL, *patients(0), 3, param_grid=GRID | {SIZE: [6]}, store=tmp_path)
        grown = risk_audit(MODEL, *patients(0), 6, param_grid=GRID, store=tmp_path)
    assert_array_equal(
        grown["bootstrap"], risk_audit(MODEL, *patients(0), 6, param_grid=GRID)["bootstrap"]
    )


@pytest.mark.slow
def test_sizes_are_shared_on_a_cluster(client, tmp_path):
    assert_each_cell_is_its_own_audit(
        risk_audit(MODEL, *patients(0), 6, param_grid=GRID, store=tmp_path)
    )
