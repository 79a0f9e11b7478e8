"""Further sets of fits, here the folds of a cross-validation, share a run with its refits."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold
from zarr.storage import MemoryStore

import dask_stability as dst
from dask_stability.api import request
from dask_stability.api.results.stored import store_status
from dask_stability.engine import Run, progress
from dask_stability.fitting.job import FitSet
from dask_stability.fitting.recorders import Counts, Predictions
from dask_stability.fitting.recording import Recording
from dask_stability.store.backends import open_backend
from dask_stability.store.zarr_tensor import ZarrTensor
from dask_stability.study.resampling.base import GivenResamples
from tests.helpers import Probe, audit, contents, per_task, task_names

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(60, 3))
Y = X @ [2.0, -1.0, 0.5] + RANDOM.normal(size=60)
ROWS = [rows for rows, _ in KFold(6, shuffle=True, random_state=0).split(X)]
KEPT = [Predictions({"predictions": "point"}), Counts("uint8")]


def folds(rows=ROWS, name="folds", recorders=KEPT, **more):
    resampler = GivenResamples(rows, n_rows=len(Y), codes=None)
    return FitSet(name=name, resampler=resampler, recorders=recorders, size=len(rows), **more)


def audit_with(sets, model, n=8, **options):
    """An audit, and the further sets of its run."""
    found = {}

    class WithSets(Run):
        def __init__(self, plan, job, *args, **kwargs):
            super().__init__(plan, replace(job, sets=[*job.sets, *sets]), *args, **kwargs)

        def complete(self, n_refits):
            selection = super().complete(n_refits)
            found.update(selection.sets)
            return selection

    with pytest.MonkeyPatch.context() as patch, per_task(2):
        patch.setattr(request, "Run", WithSets)
        return audit(model, X, Y, n, **{"resampling": "bootstrap"} | options), found


def check(selection, *models, rows=ROWS):
    expected = [[clone(model).fit(X[r], Y[r]).predict(X) for r in rows] for model in models]
    assert_allclose(selection.variables["predictions"], np.squeeze(expected), atol=1e-9)


def opened(store):
    tensor = ZarrTensor.open(open_backend(store))
    everyone = range(len(tensor.extents))
    return tensor.select((everyone,), tensor.n_refits, tensor.finished_sets(everyone)).sets


@pytest.mark.parametrize("engine", ["auto", "sklearn"])
@pytest.mark.parametrize("place", ["memory", "folder", "zarr"])
def test_each_set_equals_brute_force_and_leaves_the_refits_alone(place, engine, tmp_path, serial):
    store = {"memory": None, "folder": tmp_path, "zarr": MemoryStore()}[place]
    options = {"param_grid": {"alpha": [1, 50]}, "engine": engine}
    both = [folds(), folds(ROWS[::-2], "sites")]
    result, sets = audit_with(both, Ridge(), store=store, **options)
    xr.testing.assert_identical(result, audit(Ridge(), X, Y, 8, **options))
    for each in [sets] if store is None else [sets, opened(store)]:
        check(each["folds"], Ridge(1), Ridge(50))
        check(each["sites"], Ridge(1), Ridge(50), rows=ROWS[::-2])
        assert_array_equal(each["folds"].variables["counts"].sum("refit"), np.full((2, 60), 5))
        assert ("sklearn" in each["folds"].engines) == (engine == "sklearn")


def test_cells_that_share_a_fit_share_it_only_within_a_set(serial):
    forest = RandomForestRegressor(max_depth=2, random_state=0)
    sets = audit_with([folds()], forest, param_grid={"n_estimators": [2, 4]})[1]
    check(sets["folds"], *(clone(forest).set_params(n_estimators=n) for n in (2, 4)))


def test_a_set_that_reads_whole_models_is_left_to_the_estimator(serial):
    reads = Recording(functions={"level": lambda model: model.intercept_}, features=None)
    result, sets = audit_with([folds(recorders=[reads])], Ridge())
    assert result.attrs["engine"] != "sklearn" and sets["folds"].engines == {"sklearn": 6}
    assert_allclose(
        sets["folds"].variables["level"], [Ridge().fit(X[r], Y[r]).intercept_ for r in ROWS]
    )


def test_all_sets_have_one_count(monkeypatch, capsys, serial):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    audit_with([folds()], Ridge())
    assert "14 of 14 refits" in capsys.readouterr().err


def test_a_set_is_added_extended_and_omitted_without_other_fits(tmp_path):
    audit_with([], Ridge(), store=tmp_path)
    refits = contents(tmp_path / "bootstrap") | contents(tmp_path / "records/0")
    for rows, n_tasks in (ROWS[:4], 2), (ROWS, 1), (ROWS[:3], 0):
        with task_names() as names:
            sets = audit_with([folds(rows)], Ridge(), store=tmp_path)[1]
        assert names.count("refit") == n_tasks
        check(sets["folds"], Ridge(), rows=rows)
    assert refits.items() <= contents(tmp_path).items()
    before = contents(tmp_path / "sets")
    assert audit_with([], Ridge(), 11, store=tmp_path)[1] == {}
    assert contents(tmp_path / "sets") == before
    check(opened(tmp_path)["folds"], Ridge())
    status = store_status(tmp_path, verify=True)
    assert (status.n_wanted, status.n_finished, status.damage) == (17, 17, [])
    plain = xr.open_zarr(tmp_path, group="sets/folds", consolidated=False)
    assert_array_equal(plain["predictions"], opened(tmp_path)["folds"].variables["predictions"])


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (folds([*ROWS[:5], ROWS[0]]), "fit 5 has other rows"),
        (folds(description={"tested": "later months"}), "tested"),
        (folds(recorders=KEPT[:1]), "fields"),
    ],
)
def test_another_set_of_the_same_name_is_refused(other, cause, tmp_path, serial):
    audit_with([folds()], Ridge(), store=tmp_path)
    before = contents(tmp_path)
    with pytest.raises(dst.StoreMismatchError, match=f"named 'folds'.*{cause}"):
        audit_with([other], Ridge(), 12, store=tmp_path)
    assert contents(tmp_path) == before


def test_damage_is_found_and_mended(tmp_path):
    audit_with([folds(), folds(ROWS[::-1], "sites")], Ridge(), store=tmp_path)
    mine, theirs = tmp_path / "sets/folds", tmp_path / "sets/sites"
    (mine / "predictions/c/0/0").unlink()
    for key in "records/0/0.1.json", "predictions/c/1/0", "counts/c/1/0":
        shutil.copy(theirs / key, mine / key)
    assert store_status(tmp_path, verify=True).damage == [
        "sets/folds/records/0/0.1.json",
        "the chunks of sets/folds/records/0/0.0.json",
    ]
    assert list(opened(tmp_path)) == ["sites"]
    with pytest.warns(dst.StabilityWarning, match="unfinished.*folds"):
        dst.open_predictions(tmp_path)
    with task_names() as names:
        check(audit_with([folds()], Ridge(), store=tmp_path)[1]["folds"], Ridge())
    assert names.count("refit") == 2 and store_status(tmp_path, verify=True).damage == []


def test_a_candidate_that_came_without_a_set_gains_it_later(tmp_path, serial):
    audit_with([folds()], Ridge(), param_grid={"alpha": [1]}, store=tmp_path)
    audit_with([], Ridge(), param_grid={"alpha": [50]}, store=tmp_path)
    assert opened(tmp_path) == {}
    sets = audit_with([folds()], Ridge(), param_grid={"alpha": [50, 1]}, store=tmp_path)[1]
    check(sets["folds"], Ridge(50), Ridge(1))
    check(opened(tmp_path)["folds"], Ridge(1), Ridge(50))


def test_a_failure_names_its_set_and_costs_no_refit(tmp_path, serial):
    model = Probe(None, "raise", Y[ROWS[3]].sum())
    with pytest.raises(dst.RefitError, match="Refit 3 of the set 'folds' failed"):
        audit_with([folds()], model, store=tmp_path)
    result, sets = audit_with([folds()], model, store=tmp_path, on_error="skip")
    assert result.sizes["refit"] == 8 and list(sets["folds"].failures) == [3]
    assert store_status(tmp_path).failures[0].startswith("refit 3 of folds")


SHIFT = "none"


class ShiftsOnFolds(Probe):
    def fit(self, X, y):
        return super().fit(X, y + (SHIFT == "some" and len(y) == 50))


def test_an_edit_that_changes_only_a_set_is_caught_even_after_a_call_without_it(
    tmp_path, monkeypatch, serial
):
    audit_with([folds()], ShiftsOnFolds(), store=tmp_path)
    monkeypatch.setitem(globals(), "SHIFT", "some")
    audit_with([], ShiftsOnFolds(), store=tmp_path)
    with pytest.raises(dst.StoreMismatchError, match=r"of the set 'folds'.*SHIFT"):
        audit_with([folds()], ShiftsOnFolds(), store=tmp_path)


@pytest.mark.parametrize("model", [Ridge(), Probe()])
def test_sets_run_on_a_cluster_beside_a_trial(model, client, tmp_path):
    for store in None, tmp_path:
        check(audit_with([folds()], model, store=store, resampling="auto")[1]["folds"], model)
    check(opened(tmp_path)["folds"], model)
