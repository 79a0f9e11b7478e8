"""Reducers that are computed together give their own answers, from one reading."""

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from dask.callbacks import Callback
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import dask_stability as dst
from dask_stability.reducers.bands import compute_together
from dask_stability.reducers.views import with_centre

N_BANDS = 40


def tiled(n_refits=6, out_of_bag=False):
    """An audit of two tiles to a band, and the list to which each reading of a tile adds."""
    random, readings = np.random.default_rng(0), []
    values = random.normal(size=(n_refits, 5 * N_BANDS))

    def read(block_info):
        readings.append(block_info[None]["chunk-location"])
        return values[*(slice(*ends) for ends in block_info[None]["array-location"])]

    chunks = (n_refits // 2,) * 2, (5,) * N_BANDS
    variables = {
        "bootstrap": (("refit", "point"), da.map_blocks(read, chunks=chunks, meta=values[:0, :0])),
        "counts": (("refit", "point"), random.poisson(size=values.shape)),
        "original": ("point", values.mean(axis=0)),
        "outcome": ("point", random.normal(size=5 * N_BANDS)),
    }
    return xr.Dataset(variables, {"out_of_bag": out_of_bag}), readings


def reduced(audit):
    reducers = dst.summarize, dst.instability_interval, dst.classification_instability
    return [reducer(audit) for reducer in reducers]


@pytest.mark.parametrize("out_of_bag", [False, True])
def test_each_tile_is_read_once_and_let_go(serial, out_of_bag):
    audit, readings = tiled(out_of_bag=out_of_bag)
    expected, held = dask.compute(*reduced(audit)), []

    def count_tiles(key, result, graph, state, worker):
        held.append(
            sum(
                getattr(value, "shape", ()) == (3, 5) and value.dtype == float
                for value in state["cache"].values()
            )
        )

    audit = with_centre(audit)
    readings.clear()
    with Callback(posttask=count_tiles):
        found = compute_together(audit, *reduced(audit))
    assert len(readings) == len(set(readings)) == 2 * N_BANDS
    assert 2 <= max(held) <= 12
    for ours, theirs in zip(found, expected, strict=True):
        xr.testing.assert_identical(ours, theirs)


@pytest.mark.parametrize("where", ["serial", pytest.param("client", marks=pytest.mark.slow)])
def test_an_audit_may_itself_rest_on_a_reducer(where, request):
    request.getfixturevalue(where)
    audit, _ = tiled()
    upper = dst.instability_interval(audit)["upper"]
    audit["bootstrap"] = audit["bootstrap"].where(audit["bootstrap"] < upper)
    found = compute_together(audit, *reduced(audit), None)
    assert found[-1] is None
    for ours, theirs in zip(found[:-1], reduced(audit), strict=True):
        xr.testing.assert_identical(ours, theirs.compute())


def test_curves_of_the_first_refits_do_not_use_the_centre_of_all():
    audit, _ = tiled(n_refits=240, out_of_bag=True)
    ax = dst.plot_calibration_stability(with_centre(audit), Figure().add_subplot())
    curves = dst.calibration_stability(audit.isel(refit=slice(200)), n_steps=100).compute()
    [line] = [line for line in ax.lines if line.get_label() == "Their mean"]
    assert_allclose(line.get_data(), [curves["predicted"], curves["original"]])
    drawn = [path.vertices[:, 1] for path in ax.collections[0].get_paths()]
    assert_allclose(drawn, curves["bootstrap"])
