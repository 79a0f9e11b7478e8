"""What people ordinarily do to stores loses nothing, and serves nothing stale."""

import json

import dask
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_array_equal
from sklearn.ensemble import BaggingRegressor
from sklearn.linear_model import Ridge
from sklearn.metrics import make_scorer

import dask_stability as dst
from dask_stability.api.results.stored import store_status
from dask_stability.engine import Run
from dask_stability.store import manifest
from tests.helpers import Probe, audit, contents, resample

pytestmark = pytest.mark.usefixtures("serial")


@pytest.fixture
def store(tmp_path):
    return tmp_path / "run.zarr"


@pytest.mark.filterwarnings("ignore:Consolidated", "ignore:The data type")
@pytest.mark.parametrize("consolidated", [False, True])
def test_a_summary_may_be_saved_beside_the_predictions(regression, store, consolidated):
    result = audit(Ridge(), *regression, store=store).compute()
    summary = dst.summarize(result)[["mape"]].compute().assign_attrs(study="mine")
    summary.to_zarr(store, mode="a", consolidated=consolidated)
    xr.testing.assert_identical(dst.open_predictions(store), result)
    assert audit(Ridge(), *regression, 20, store=store).sizes["refit"] == 20
    plain = xr.open_zarr(store, consolidated=False)
    assert plain["mape"] == summary["mape"] and plain.attrs["study"] == "mine"
    assert store_status(store, verify=True).damage == []


@pytest.mark.parametrize(
    "document", [[], {"attributes": []}, {"attributes": {"dask_stability": {"format_version": 2}}}]
)
def test_a_manifest_of_the_wrong_shape_gives_our_error(regression, store, document):
    audit(Ridge(), *regression, store=store)
    for key in manifest.KEY, manifest.COPY:
        (store / key).write_text(json.dumps(document))
    with pytest.raises(dst.StoreDamagedError, match="manifest"):
        dst.open_predictions(store)


class Interrupted(Ridge):
    fuse = iter([])  # a number would count as data that the code reads

    def fit(self, X, y):
        if next(Interrupted.fuse, False):
            raise KeyboardInterrupt
        return super().fit(X, y)


@pytest.mark.parametrize("extension", [{"n": 5000}, {"param_grid": {"alpha": [1, 2, 3]}}])
def test_an_abandoned_extension_leaves_a_finished_run(regression, store, extension, one_per_task):
    call = {"n": 20, "param_grid": {"alpha": [1, 2]}, "store": store, "resampling": "bootstrap"}
    expected = audit(Interrupted(), *regression, **call).compute()
    Interrupted.fuse = iter([False] * 20 + [True])
    with pytest.raises(KeyboardInterrupt):
        audit(Interrupted(), *regression, **call | extension)
    with pytest.warns(dst.StabilityWarning, match="extension .* is unfinished"):
        xr.testing.assert_identical(dst.open_predictions(store), expected)
    assert dst.open_predictions(store, partial=True).sizes != expected.sizes
    if "n" in extension:
        audit(Interrupted(), *regression, **call)
        xr.testing.assert_identical(dst.open_predictions(store), expected)


def test_lost_records_do_not_shrink_a_run(regression, store, one_per_task):
    for n in 5, 9:
        audit(Ridge(), *regression, n, store=store)
    (store / "records/0/0.7.json").unlink()
    audit(Ridge(), *regression, 5, store=store)
    with pytest.raises(dst.StoreError, match="8 of 9 refits"):
        dst.open_predictions(store)


def test_an_edited_scorer_or_predict_is_noticed(regression, binary, store, tmp_path):
    def cost(y, predicted):
        return sign * np.abs(y - predicted).mean()

    class Thresholded(Probe):
        def fit(self, X, y):
            return super().fit(X, y == "yes")

        def predict_proba(self, X):
            return 0.5 + np.outer(np.tanh(X @ self.coef_) / 2, [-1, 1])

        def predict(self, X):
            return np.where(sign * X @ self.coef_ > 0, "yes", "no")

    options = {"scoring": make_scorer(cost), "n_bootstrap": 3, "random_state": 0, "store": store}
    risks = {"task": "categorical", "prediction_method": "predict_proba", "store": tmp_path / "p"}
    for call in (
        lambda: dst.stability_frontier(Ridge(), {"alpha": [1, 9]}, *regression, **options),
        lambda: audit(Thresholded(), *binary, **risks),
    ):
        sign = np.array(1)  # a plain number would be a setting, and be refused with no replay
        call(), call()
        sign = np.array(-1)
        with pytest.raises(dst.StoreMismatchError, match="fit on all rows"):
            call()


def test_new_cells_of_edited_code_do_not_join_the_old(regression, store):
    class Scaled(Ridge):
        def predict(self, X):
            return scale * super().predict(X)

    def grow(*alphas):
        return audit(Scaled(), *regression, 3, param_grid={"alpha": alphas}, store=store)

    scale = 1
    grow(1, 2)
    before, scale = contents(store), 10
    for alphas, reason in ((3,), "Add one to param_grid"), ((1, 3), "has changed"):
        with pytest.raises(dst.StoreMismatchError, match=reason):
            grow(*alphas)
    assert contents(store) == before
    scale = 1
    assert grow(1, 3)["alpha"].values.tolist() == [1, 3]


def test_a_new_scikit_learn_resumes_a_run_whose_fits_replay(regression, store, monkeypatch):
    audit(Ridge(), *regression, 6, engine="sklearn", store=store)
    expected = audit(Ridge(), *regression, engine="sklearn")["bootstrap"].values
    patched = manifest.library_versions() | {"scikit-learn": "99.0.1"}
    monkeypatch.setattr(manifest, "library_versions", lambda: patched)
    with monkeypatch.context() as changed:
        changed.setattr(Ridge, "predict", lambda self, X: X @ self.coef_)
        before = contents(store)
        with pytest.raises(dst.StoreMismatchError, match=r"scikit-learn was .* is 99"):
            audit(Ridge(), *regression, store=store)
        assert contents(store) == before
    assert_array_equal(audit(Ridge(), *regression, store=store)["bootstrap"], expected)
    assert " and 99.0.1" in dst.open_predictions(store).attrs["versions"]


def test_skipped_failures_are_tried_again_once_the_code_is_mended(regression, store):
    X, y = regression

    class Brittle(Probe):
        def fit(self, X, outcomes):
            if outcomes.sum() in [y[resample(refit, 80)].sum() for refit in broken]:
                raise ArithmeticError
            return super().fit(X, outcomes)

    for broken in [2, 5], [2, 5], [2]:
        with pytest.warns(dst.StabilityWarning, match=f"{len(broken)} of 12"):
            audit(Brittle(), X, y, on_error="skip", store=store)
    broken = []
    assert audit(Brittle(), X, y, 4, store=store).sizes["refit"] == 4  # and the rest stay
    assert dst.open_predictions(store).sizes["refit"] == 12
    mended = audit(Brittle(), X, y, on_error="skip", store=store)
    assert_array_equal(mended["bootstrap"], audit(Probe(), X, y)["bootstrap"])


def test_a_long_task_length_writes_little_padding(regression, store):
    with dask.config.set({"stability.refits-per-task": 100_000}):
        audit(Ridge(), *regression, 10, store=store)
    assert sum(map(len, contents(store).values())) < 400_000


def test_a_grid_too_large_to_count_is_refused(regression):
    with pytest.raises(dst.InputError, match="at most 100,000"):
        audit(Ridge(), *regression, param_grid={f"p{i}": range(10) for i in range(30)})


@pytest.mark.parametrize("is_stored", [False, True])
def test_any_cells_of_a_plan_can_be_completed_alone(regression, store, is_stored, monkeypatch):
    complete, parts = Run.complete, []

    def piecemeal(run, n_refits, only):
        parts.append(complete(run, 3, only={"candidate": [2, 0], "split": [1]}))
        assert {block.cell for block in run.tensor.records} == {(2, 1), (0, 1)}
        return complete(run, n_refits, only)

    monkeypatch.setattr(Run, "complete", piecemeal)
    options = {
        "param_grid": {"max_samples": [0.5, 0.7, 0.9]},
        "store": store if is_stored else None,
    }
    whole = dst.ensemble_predictions(BaggingRegressor(Ridge(), 5), *regression, cv=3, **options)
    expected = whole.isel(candidate=[2, 0], split=[1], refit=slice(3))
    assert_array_equal(parts[0].variables["predictions"], expected["predictions"])
    assert_array_equal(parts[0].known["held_out"].values, expected["held_out"])
