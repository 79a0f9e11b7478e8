"""The bootstrap's streams, against NumPy's own generators."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import dask_stability as dst
from dask_stability.study.resampling.bootstrap import Bootstrap
from dask_stability.study.resampling.units import Units
from tests.helpers import resample


@pytest.mark.parametrize("n_rows", [2, 3, 256, 257, 5000, 70_000])
def test_a_block_of_resamples_is_numpys(n_rows):
    bootstrap = Bootstrap(
        units=Units(n_rows=n_rows, clusters=None, strata=None, codes=None), count=5, seed=0
    )
    for index, draw in zip([4, 0, 2], bootstrap.draws((0,), [4, 0, 2]), strict=True):
        assert_array_equal(draw.rows, resample(index, n_rows))
        assert_array_equal(draw.counts, np.bincount(draw.rows, minlength=n_rows))


def test_many_resamples_reject_one_class_draws_as_few_do():
    classes = (np.arange(400) == 7).astype(int)
    seeds = np.random.default_rng(0).integers(2**31 - 1, size=3000)
    kept = [i for i, s in enumerate(seeds) if 7 in np.random.RandomState(s).randint(0, 400, 400)]
    for count in 20, 1500:
        found = Bootstrap(
            units=Units(n_rows=400, clusters=None, strata=None, codes=classes), count=count, seed=0
        )
        assert_array_equal(found.seeds, seeds[kept[:count]])
        assert_array_equal(np.cumsum(found.rejections + 1) - 1, kept[:count])


def test_redraws_stop_at_the_stated_limit():
    with pytest.raises(dst.InputError, match="0 of 105 resamples"):
        Bootstrap(
            units=Units(n_rows=10, clusters=None, strata=None, codes=np.zeros(10)), count=5, seed=0
        )
