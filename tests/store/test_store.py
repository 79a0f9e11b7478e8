"""The same call resumes, extends or mends a store; any other call is refused."""

import io
import json
import os
import shutil

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_array_equal
from sklearn.ensemble import VotingRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeRegressor

import dask_stability as dst
from dask_stability.api.results.stored import store_status
from dask_stability.engine import pilots
from dask_stability.store import tensor
from dask_stability.study.fingerprint import describe_data
from tests.helpers import Probe, audit, contents, fits, per_task, task_names

pytestmark = [pytest.mark.thorough, pytest.mark.usefixtures("serial")]


@pytest.fixture
def store(tmp_path):
    return tmp_path / "run.zarr"


def test_plain_xarray_reads_an_unpadded_tensor(regression, store):
    X, y = regression
    index = pd.date_range("2020", periods=80)
    with per_task(5):
        result = audit(Ridge(), pd.DataFrame(X, index), y, store=store)
    plain = xr.open_zarr(store, consolidated=False)
    assert_array_equal(plain["bootstrap"], result["bootstrap"])
    assert_array_equal(plain["point"], index)
    assert (plain["bootstrap"].dtype, plain["bootstrap"].chunks[0]) == (np.float64, (5, 5, 2))
    xr.testing.assert_identical(dst.open_predictions(store), result)


def test_extending_fits_only_what_is_missing_and_shrinking_deletes_nothing(
    regression, store, tmp_path
):
    log = tmp_path / "log"
    expected = audit(Probe(), *regression, 13)["bootstrap"]
    with per_task(5):
        audit(Probe(log), *regression, 7, store=store)
    assert len(fits(log)) == 1 + 21  # the original, and a trial that has it and the first 20 refits
    assert_array_equal(audit(Probe(log), *regression, 13, store=store)["bootstrap"], expected)
    assert len(fits(log)) == 6 + 6  # Probe is the user's code: the original and five refits replay
    before = contents(store)
    assert_array_equal(audit(Probe(log), *regression, 3, store=store)["bootstrap"], expected[:3])
    assert contents(store) == before


def test_a_finished_run_is_only_read_and_none_adopts_its_seed(regression, store):
    first = audit(Ridge(), *regression, random_state=None, store=store)
    with task_names() as names:
        again = audit(Ridge(), *regression, random_state=None, store=store)
    assert set(names) == {"verify"}
    xr.testing.assert_identical(first, again)


def test_a_grid_grows_in_any_order(regression, store):
    audit(Ridge(), *regression, 9, param_grid={"alpha": [1, 5]}, store=store)
    grid = {"alpha": [9, 5]}
    xr.testing.assert_equal(
        audit(Ridge(), *regression, 6, param_grid=grid, store=store),
        audit(Ridge(), *regression, 6, param_grid=grid),
    )
    with pytest.raises(dst.StoreError, match=r"from 6 to 9 refits. Pass candidates=\[0, 1\]"):
        dst.open_predictions(store)
    everyone = dst.open_predictions(store, candidates=range(3))
    assert (everyone["alpha"].values.tolist(), everyone.sizes["refit"]) == ([1, 5, 9], 6)
    assert dst.open_predictions(store, candidates=[1]).sizes["refit"] == 9
    with pytest.raises(dst.StoreMismatchError, match="fit_intercept"):
        audit(Ridge(fit_intercept=False), *regression, param_grid={"alpha": [2]}, store=store)


def test_one_cell_of_a_grid_has_0_for_a_column_that_its_refit_lacks(store):
    """On all rows, only the first cell has a column for "c". Some refits of the second do too."""
    X = pd.DataFrame({"site": list("a" * 20 + "b" * 15 + "c" * 5)})
    y = np.random.default_rng(0).normal(size=40)
    model = make_pipeline(OneHotEncoder(handle_unknown="infrequent_if_exist"), Ridge())
    grid = {"onehotencoder__min_frequency": [1, 6]}
    whole = audit(model, X, y, 8, record="coefficients", param_grid=grid, store=store)
    is_lacked = whole["counts"][1, :, 35:].sum("point").values < 6
    assert 0 < is_lacked.sum() < 8
    for result in whole.isel(candidate=[1]), dst.open_predictions(store, candidates=[1]):
        assert_array_equal(result["coefficients"].sel(feature="site_c")[0] == 0, is_lacked)
        assert result["original_coefficients"].sel(feature="site_c").values.tolist() == [0]


@pytest.mark.parametrize("candidates", [[], [2], [-1], [False, True], np.ones(2, bool), [1.0], 1])
def test_candidates_are_positions_in_the_store(regression, store, candidates):
    audit(Ridge(), *regression, 2, param_grid={"alpha": [1, 5]}, store=store)
    with pytest.raises(dst.InputError, match="positions that lie between 0 and 1"):
        dst.open_predictions(store, candidates=candidates)


def test_any_slice_of_small_chunks_reads_right(regression, store, monkeypatch):
    expected = audit(Ridge(), *regression, 40)
    for module in tensor, pilots:
        monkeypatch.setattr(module, "band_bytes", lambda total: 2000)
    with per_task(4):
        audit(Ridge(), *regression, 8, store=store)
    result = audit(Ridge(), *regression, 40, store=store)
    assert min(map(len, result["bootstrap"].chunks)) > 5
    for key in (
        np.s_[:],
        np.s_[7],
        np.s_[-1, -1],
        np.s_[3:30:4, ::-3],
        np.s_[[9, 2], 70:],
        np.s_[5:5],
    ):
        assert_array_equal(result["bootstrap"][key], expected["bootstrap"][key])
    for reducer in (
        dst.summarize,
        dst.corrected_performance,
        dst.calibration_stability,
        dst.instability_interval,
    ):
        xr.testing.assert_allclose(reducer(result), reducer(expected))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda X, y: {"X_train": X + (X[3, 1] == X) * 1e-12}, "X_train"),
        (lambda X, y: {"y_train": y[::-1]}, "y_train"),
        (lambda X, y: {"X_eval": X[:5]}, "X_eval"),
        (lambda X, y: {"X_eval": X, "y_eval": -y}, "y_eval"),
        (lambda X, y: {"groups": np.arange(80) // 2}, "groups"),
        (lambda X, y: {"sample_weight": np.ones(80)}, "sample_weight"),
        (lambda X, y: {"random_state": 1}, "random_state was 0, is 1"),
        (lambda X, y: {"model_factory": lambda: Ridge(2.0)}, r"alpha\) was 1.0, is 2.0"),
        (lambda X, y: {"engine": "sklearn"}, "engine"),
        (lambda X, y: {"inner_cv": "naive"}, "inner_cv"),
        (lambda X, y: {"param_grid": {"alpha": [1.0]}}, "param_grid"),
        (lambda X, y: {"resamples": [[0, 1], [2, 3]]}, "resamples"),
    ],
)
def test_changed_inputs_are_named_and_nothing_is_written(regression, store, change, named):
    X, y = regression
    call = {
        "model_factory": Ridge(),
        "X_train": X,
        "y_train": y,
        "n_bootstrap": 4,
        "random_state": 0,
        "store": store,
    }
    dst.bootstrap_predictions(**call)
    before = contents(store)
    with pytest.raises(dst.StoreMismatchError, match=named):
        dst.bootstrap_predictions(**call | change(X, y))
    assert contents(store) == before


@pytest.mark.parametrize(
    "make",
    [
        lambda X, k: make_pipeline(FunctionTransformer(lambda X: X * k), Ridge()),
        lambda X, k: make_pipeline(FrozenEstimator(StandardScaler().fit(X * k)), Ridge()),
        lambda X, k: VotingRegressor(
            [("new", Ridge()), ("old", FrozenEstimator(KNeighborsRegressor().fit(X, k * X[:, 0])))]
        ),
        lambda X, k: make_pipeline(FunctionTransformer(np.diag([1, 1, 1, k]).__rmatmul__), Ridge()),
        lambda X, k: GridSearchCV(
            Ridge(), {"alpha": [1]}, cv=KFold(2, shuffle=True, random_state=k)
        ),
    ],
)
def test_changes_that_get_params_hides_are_caught(regression, store, make):
    X, y = regression
    for _ in range(2):
        audit(make(X, 2), X, y, 3, store=store)
    with pytest.raises(dst.StoreMismatchError, match="estimator"):
        audit(make(X, 3), X, y, 3, store=store)


def test_equal_data_in_another_layout_is_the_same_run(regression, store):
    X, y = regression
    first = audit(Ridge(), pd.DataFrame(X), y, store=store)
    by_column = pd.DataFrame({j: X[:, j].copy() for j in range(4)})
    xr.testing.assert_equal(
        audit(Ridge(), by_column, y.tolist(), X_eval=by_column.copy(), store=store), first
    )


def test_text_has_one_fingerprint_on_every_release_of_pandas():
    """It is read as objects by pandas 2, and as ``str`` by pandas 3. Stores hold this digest."""
    table = pd.read_csv(io.StringIO("site,age\nnorth,61\n,47\nsüd,\n"))
    for form in table, table.astype({"site": object}):
        assert describe_data(form)["values"] == "c95b87df63fc3ad621b1b448eba7f4f0"


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "missing": os.unlink,
    "truncated": lambda path: os.truncate(path, 9),
    "flipped": flip,
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
}


@pytest.mark.parametrize(
    "damage", [*DAMAGE.values(), lambda path: shutil.copy(path.parent.parent / "0/0", path)]
)
def test_a_damaged_chunk_is_never_read_and_alone_is_recomputed(regression, store, damage):
    with per_task(4):
        expected = audit(Ridge(), *regression, store=store).compute()
    damage(store / "bootstrap/c/1/0")
    with pytest.raises(dst.StoreDamagedError, match=r"bootstrap/c/1/0.*Repeat the call"):
        dst.summarize(dst.open_predictions(store)).compute()
    assert len(store_status(store, verify=True).damage) == 1
    with task_names() as names:
        mended = audit(Ridge(), *regression, store=store)
    assert names.count("refit") == 1
    xr.testing.assert_identical(mended, expected)


@pytest.mark.parametrize("damage", DAMAGE)
def test_every_file_can_be_mended_and_either_manifest_will_do(regression, store, damage):
    expected = audit(Ridge(), *regression, 4, store=store).compute()
    for path, data in contents(store).items():
        if data:
            DAMAGE[damage](path)
            if path in (store / "zarr.json", store / "records/manifest.json"):
                xr.testing.assert_identical(dst.open_predictions(store), expected)
                assert len(store_status(store, verify=True).damage) == 1
            xr.testing.assert_identical(audit(Ridge(), *regression, 4, store=store), expected)
            assert path.read_bytes() == data
    DAMAGE[damage](store / "zarr.json")
    DAMAGE[damage](store / "records/manifest.json")
    with pytest.raises(dst.StoreDamagedError, match="manifest"):
        dst.open_predictions(store)


def test_a_kill_while_the_last_chunk_grows_loses_nothing(regression, store):
    with per_task(5):
        short = audit(Ridge(), *regression, 7, store=store).compute()
    record = (store / "records/0/0.1.json").read_bytes()
    long = audit(Ridge(), *regression, 10, store=store).compute()
    (store / "records/0/0.1.json").write_bytes(record)
    with pytest.raises(dst.StoreError, match=r"7 of 10 refits.*partial=True"):
        dst.open_predictions(store)
    xr.testing.assert_equal(dst.open_predictions(store, partial=True), short)
    xr.testing.assert_equal(audit(Ridge(), *regression, 10, store=store), long)


@pytest.mark.parametrize(
    "fill",
    [
        lambda p: p.write_text("mine"),
        lambda p: (p / "empty").mkdir(parents=True),
        lambda p: zarr.create_group(p),
    ],
)
def test_a_place_that_holds_anything_else_is_left_alone(regression, store, fill):
    fill(store)
    before = contents(store.parent)
    with pytest.raises(dst.StoreError, match="not a dask_stability store"):
        audit(Ridge(), *regression, store=store)
    assert contents(store.parent) == before


def test_a_newer_format_is_refused(regression, store):
    audit(Ridge(), *regression, store=store)
    document = json.loads((store / "zarr.json").read_text())
    document["attributes"]["dask_stability"]["format_version"] += 1
    (store / "zarr.json").write_text(json.dumps(document))
    with pytest.raises(dst.StoreError, match="Upgrade"):
        dst.open_predictions(store)


@pytest.mark.parametrize(
    "make",
    [
        lambda folder: "run #1 é?.zarr",
        lambda folder: f"file://{folder}/run",
        lambda folder: f"memory://{folder.name}",
        lambda folder: zarr.storage.LocalStore(folder / "run"),
        lambda folder: zarr.storage.MemoryStore(),
        lambda folder: zarr.storage.FsspecStore.from_url(f"file://{folder}/run"),
    ],
)
def test_every_kind_of_location_resumes(regression, tmp_path, monkeypatch, make):
    monkeypatch.chdir(tmp_path)
    location = make(tmp_path)
    audit(Ridge(), *regression, 5, store=location)
    audit(Ridge(), *regression, store=location)
    xr.testing.assert_equal(dst.open_predictions(location), audit(Ridge(), *regression))


def test_a_read_only_store_can_be_repeated_but_not_extended(regression, store):
    audit(Ridge(), *regression, store=store)
    locked = zarr.storage.LocalStore(store, read_only=True)
    xr.testing.assert_equal(audit(Ridge(), *regression, store=locked), audit(Ridge(), *regression))
    with pytest.raises(dst.StoreError, match="read-only"):
        audit(Ridge(), *regression, 20, store=locked)


def test_a_run_that_the_disk_cannot_hold_is_refused_at_once(regression, store):
    with pytest.raises(dst.StoreError, match=r"needs at least .*TiB"):
        audit(Ridge(), *regression, 10**7, X_eval=np.zeros((10**6, 4)), store=store)
    assert not store.exists()


class Remote(Probe):
    def __init__(self, api_key=None, url=None):
        super().__init__()
        self.api_key, self.url = api_key, url


def test_a_store_holds_no_features_or_credentials(regression, store):
    X, y = regression
    model = make_pipeline(Remote("hunter2", "https://me:hunter2@models.invalid/x?sig=hunter2"))
    audit(model, X, y, store=store)
    audit(model, X, y, store=store.parent / "grid", param_grid={"remote__api_key": ["hunter2"]})
    everything = b"".join(contents(store.parent).values())
    assert b"hunter2" not in everything and X[0, 0].tobytes() not in everything
    with pytest.raises(dst.InputError) as caught:
        dst.open_predictions("s3://key:hunter2@bucket/run")
    assert "hunter2" not in str(caught.value)


def test_a_factorys_fresh_seeds_stay_out_of_the_fingerprint(regression, store):
    seeds = iter(range(100))
    first, second = (
        audit(lambda: DecisionTreeRegressor(random_state=next(seeds)), *regression, store=store)
        for _ in "ab"
    )
    unseeded = audit(DecisionTreeRegressor(), *regression)
    for result in first, second:
        xr.testing.assert_equal(result["bootstrap"], unseeded["bootstrap"])
