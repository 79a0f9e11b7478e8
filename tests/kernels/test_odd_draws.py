"""A draw unlike those on which a kernel was judged still gets the estimator's own numbers."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.compose import make_column_transformer
from sklearn.linear_model import Lasso, LassoCV, LogisticRegression, Ridge, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from tests.helpers import audit, per_task, resample
from tests.kernels.helpers import both_engines


def scaled(model):
    return make_pipeline(StandardScaler(), model)


@pytest.mark.parametrize(
    ("model", "kernel", "distance"),
    [
        (Lasso(0.01), "linear", 3e7),
        (scaled(Ridge()), "linear", 1e6),
        (scaled(RidgeCV()), "linear-cv", 1e6),
        (scaled(LassoCV(alphas=5)), "linear-cv", 1e6),
        (scaled(LogisticRegression(solver="newton-cg", tol=1e-8)), "logistic", 1e6),
    ],
)
def test_a_draw_of_only_far_out_rows(model, kernel, distance, serial):
    random = np.random.default_rng(0)
    X = random.normal(size=(200, 3))
    y = X[:, 0] + X[:, 1] + random.normal(size=200)
    X[:60, 0] += distance
    rows = [*(resample(index, 200) for index in range(16)), np.arange(200) % 60]
    y = y > 0 if kernel == "logistic" else y
    with per_task(1):
        fast, own = both_engines(model, X, y, kernel, resamples=rows, X_eval=X[:60], most_left=1)
    assert_allclose(fast["bootstrap"][-1], own["bootstrap"][-1], atol=1e-6)


@pytest.mark.slow
def test_draws_on_both_sides_of_a_limit_on_density_have_the_same_bits_in_any_block(serial):
    """Each row has two or four entries in 30 columns, so about a tenth of a draw is not zero."""
    random, row = np.random.default_rng(0), np.arange(600)
    X = pd.DataFrame(random.normal(size=(600, 2)) * (row % 2)[:, None], columns=["a", "b"])
    X = X.assign(c=row % 18, d=row % 10)
    y = X["a"] + random.normal(size=600) > 0
    encoder = make_column_transformer((OneHotEncoder(), ["c", "d"]), remainder="passthrough")
    model = make_pipeline(encoder, LogisticRegression(solver="liblinear"))
    results = []
    for length in 1, 8:
        with per_task(length):
            results.append(audit(model, X, y, 8, prediction_method="predict_proba"))
    assert results[0].engine == "prepared+logistic-liblinear"
    assert_array_equal(results[1]["bootstrap"], results[0]["bootstrap"])
