"""What every value of ``resampling=`` must do, for its figures to stand for fresh samples."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dask_stability.study.resampling import CHOICES, SCHEMES
from dask_stability.study.resampling.units import Units

pytestmark = pytest.mark.parametrize("scheme", [name for name in CHOICES if name in SCHEMES])
N_ROWS = 120
ROWS = np.arange(N_ROWS)


def draws(scheme, refits, **design):
    units = Units(n_rows=N_ROWS, **dict.fromkeys(["clusters", "strata", "codes"]) | design)
    return SCHEMES[scheme].resampler(units=units, count=max(refits) + 1, seed=0).draws((0,), refits)


def counts(scheme, n_refits, **design):
    return np.array([draw.counts for draw in draws(scheme, range(n_refits), **design)])


@pytest.mark.parametrize("size", [1, 3])
def test_a_mean_varies_as_between_fresh_samples(scheme, size):
    of_units = np.random.default_rng(0).normal(size=N_ROWS // size)
    drawn = counts(scheme, 2000, clusters=None if size == 1 else ROWS // size)
    means = drawn @ of_units.repeat(size) / drawn.sum(axis=1)
    assert_allclose(means.std(), of_units.std() / np.sqrt(len(of_units)), rtol=0.08)


def test_clusters_stay_whole_and_strata_keep_their_sizes(scheme):
    drawn = counts(scheme, 20, clusters=ROWS // 3, strata=(ROWS < 36).astype(np.int64))
    assert not np.ptp(drawn.reshape(20, -1, 3), axis=2).any()
    assert_allclose(drawn[:, :36].sum(axis=1) / drawn.sum(axis=1), 36 / N_ROWS)


def test_every_draw_holds_two_classes(scheme):
    assert counts(scheme, 50, codes=(ROWS == 7).astype(np.int64))[:, 7].all()


def test_a_draw_is_the_same_alone_and_stands_for_all_rows(scheme):
    [alone] = draws(scheme, [5])
    assert_array_equal(alone.rows, draws(scheme, range(40))[5].rows)
    assert_allclose(len(alone.rows) * alone.stands_for, N_ROWS, rtol=0.25)
