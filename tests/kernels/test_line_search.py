"""The line search tries the steps that SciPy's L-BFGS-B tries."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import expit

from dask_stability.kernels.logistic.lbfgs import (
    Point,
    accepts,
    begin_search,
    is_hopeful,
    next_search,
)


def convex_loss(seed):
    """A log loss in one coefficient, with rows of very different sizes, that falls to the right."""
    random = np.random.default_rng(seed)
    x = random.normal(size=4) * 10 ** random.uniform(-2, 3, size=4)
    offset, ridge = random.normal(scale=5, size=4), 10 ** random.uniform(-4, 0)
    x *= -np.sign(x @ expit(offset))

    def loss(step):
        scores = offset + step * x
        return np.logaddexp(0, scores).sum() + ridge * step**2 / 2, x @ expit(scores) + ridge * step

    return loss


def our_steps(loss):
    """None if the search gives up."""
    search, steps = begin_search(Point(0.0, *loss(0.0)), 1.0), []
    while is_hopeful(search):
        steps.append(search.step)
        trial = Point(search.step, *loss(search.step))
        if accepts(search, trial):
            return steps
        search = next_search(search, trial)
    return None


def scipys_steps(loss):
    steps, options = [], {"maxiter": 1, "maxls": 50, "gtol": 0}
    minimize(
        lambda at: steps.append(at[0]) or loss(at[0]),
        [0.0],
        jac=True,
        method="L-BFGS-B",
        options=options,
    )
    return steps[1:]


def test_the_trials_are_scipys():
    losses = [convex_loss(seed) for seed in range(500)]
    finished = [(steps, loss) for loss in losses if (steps := our_steps(loss))]
    assert len(finished) > 0.9 * len(losses)
    for steps, loss in finished:
        assert_allclose(steps, scipys_steps(loss), rtol=1e-6)


@pytest.mark.parametrize(
    "loss",
    [
        pytest.param(lambda step: (step, 1.0), id="rising"),
        pytest.param(lambda step: (-step - step**2, -1 - 2 * step), id="concave"),
        pytest.param(lambda step: (np.nan, np.nan) if step else (0.0, -1.0), id="undefined"),
    ],
)
def test_the_search_gives_up_without_a_minimum_ahead(loss):
    assert our_steps(loss) is None
