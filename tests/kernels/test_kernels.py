"""What holds for every kernel."""

import warnings

import dask
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import ensemble
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Lasso, LinearRegression, LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor

import dask_stability as dst
from dask_stability.kernels import Fitted
from dask_stability.kernels.linear import kernel as linear
from tests.helpers import audit, per_task, resample
from tests.kernels.helpers import awkward, both_engines, logistic


@pytest.mark.parametrize("kernel", ["linear", "logistic-lbfgs"])
def test_a_fit_that_does_not_converge_keeps_its_warning(kernel):
    X, y, _ = awkward("weights")
    model = Lasso(0.001, max_iter=200) if kernel == "linear" else logistic(0, tol=0.02, max_iter=20)
    # Only the last resample has these rows, which lie far out near a line and slow either solver.
    X[:30] = 300 * X[:30, :1] + X[:30]
    weights = np.r_[np.full(30, 1e-9), np.ones(1470)]
    rows = [*(resample(index, 1500) for index in range(16)), np.arange(1500) % 30]
    y = y if kernel == "linear" else y > 0
    with pytest.warns(ConvergenceWarning):
        fast, own = both_engines(
            model, X, y, kernel, most_left=1, resamples=rows, sample_weight=weights, X_eval=X[30:]
        )
    assert fast.attrs["warnings"] == own.attrs["warnings"]
    assert_array_equal(fast["bootstrap"][-1], own["bootstrap"][-1])


@pytest.mark.parametrize("n_columns", [1, 7, 70])
@pytest.mark.parametrize(
    ("model", "kernel"),
    [
        (LinearRegression(), "linear"),
        (make_pipeline(StandardScaler(), Ridge()), "linear"),
        (Lasso(0.01), "linear"),
        (
            make_pipeline(StandardScaler(), LogisticRegression(tol=1e-7, solver="newton-cg")),
            "logistic",
        ),
        (LogisticRegression(tol=0.05), "logistic-lbfgs"),
    ],
)
def test_a_refit_has_the_same_bits_in_any_block(model, kernel, n_columns):
    random = np.random.default_rng(0)
    X = random.normal(size=(1101, n_columns))
    y, method = X[:, 0] + random.logistic(size=1101), "predict"
    if kernel != "linear":
        y, method = y > 0, "predict_proba"
    results = []
    for length, scheduler in (1, "threads"), (5, "threads"), (23, "synchronous"):
        with per_task(length), dask.config.set(scheduler=scheduler):
            results.append(audit(model, X, y, 23, prediction_method=method))
    for result in results:
        assert result.attrs["engine"] == kernel
        assert_array_equal(result["bootstrap"], results[0]["bootstrap"])


def test_trouble_in_a_run_is_charged_to_its_own_refit(regression, serial, monkeypatch):
    fit, lengths = linear.LinearKernel.fit, []

    def troubled(self, features, draws, **options):
        fits = dict(
            zip((draw.key for draw in draws), fit(self, features, draws, **options), strict=True)
        )
        lengths.append(len(draws))
        if 23 in fits:
            warnings.warn("odd", RuntimeWarning, stacklevel=1)
        spoiled = {33: Fitted(np.full(80, np.nan)), 44: None}
        return [spoiled.get(key, fitted) for key, fitted in fits.items()]

    own = audit(Ridge(), *regression, 50, engine="sklearn")["bootstrap"]
    monkeypatch.setattr(linear.LinearKernel, "fit", troubled)
    with per_task(10), pytest.warns((RuntimeWarning, dst.StabilityWarning)):
        result = audit(Ridge(), *regression, 50)
    fault, odd = sorted(result.attrs["warnings"], reverse=True)
    assert odd == "RuntimeWarning: odd (1 fits)" and fault.endswith("please report it. (1 fits)")
    assert result.attrs["refits_by_engine"] == "linear: 48, sklearn: 2"
    assert_allclose(result["bootstrap"], own, atol=1e-9)
    assert_array_equal(result["bootstrap"][[33, 44]], own[[33, 44]])
    assert lengths.count(10) == 5 and lengths[-1] == 10  # a declined draw is not offered again


@pytest.mark.parametrize(
    ("is_hit", "engine", "counts"),
    [
        (lambda refits: True, "sklearn", "sklearn: 40"),
        (lambda refits: refits[-1] >= 20, "linear", "linear: 20, sklearn: 20"),
        (lambda refits: len(refits) > 1, "linear", "linear: 40"),
    ],
    ids=["in the check", "in later refits", "only in batches"],
)
def test_an_error_in_a_kernel_is_told_once_and_changes_no_figure(
    regression, serial, monkeypatch, tmp_path, is_hit, engine, counts
):
    def faulty(self, features, draws, **options):
        if is_hit([draw.refit for draw in draws]):
            raise IndexError("a user's secret")
        return fit(self, features, draws, **options)

    fit = linear.LinearKernel.fit
    monkeypatch.setattr(linear.LinearKernel, "fit", faulty)
    with per_task(10), pytest.warns(dst.StabilityWarning, match="unforeseen IndexError") as caught:
        result = audit(Ridge(), *regression, 40, store=tmp_path / "s")
    assert len(caught) == 1 and "secret" not in str(caught[0].message)
    for attrs in result.attrs, dst.open_predictions(tmp_path / "s").attrs:
        assert (attrs["engine"], attrs["refits_by_engine"]) == (engine, counts)
    assert_allclose(
        result["bootstrap"], audit(Ridge(), *regression, 40, engine="sklearn").bootstrap
    )


def test_a_kernel_that_made_no_refit_is_not_named(regression, serial, monkeypatch, tmp_path):
    audit(Ridge(), *regression, 4, store=tmp_path / "s")
    for record in (tmp_path / "s/records/0").glob("0.*"):
        record.unlink()
    monkeypatch.setattr(
        linear.LinearKernel, "fit", lambda self, _, draws, **__: [None] * len(draws)
    )
    attrs = audit(Ridge(), *regression, 4, store=tmp_path / "s").attrs
    assert (attrs["engine"], attrs["refits_by_engine"]) == ("sklearn", "sklearn: 4")


class Subclass(DecisionTreeRegressor):
    pass


@pytest.mark.parametrize(
    ("model", "change", "reason"),
    [
        (Subclass(), None, "Subclass has no kernel"),
        (DecisionTreeRegressor(ccp_alpha=0.1), None, "ccp_alpha"),
        (DecisionTreeRegressor(criterion="absolute_error"), None, "criterion"),
        (DecisionTreeRegressor(), sparse.csr_array, "X is sparse"),
        (ensemble.ExtraTreesRegressor(2), None, "ExtraTreesRegressor has no kernel"),
        (ensemble.RandomForestRegressor(2, max_leaf_nodes=4), None, "max_leaf_nodes"),
        (ensemble.BaggingRegressor(Ridge(), 2), None, "Ridge has no kernel as a member"),
        (Ridge(positive=True), None, "positive"),
        (Ridge(), np.float32, "float32"),
    ],
)
def test_in_any_doubt_the_estimator_fits(regression, model, change, reason):
    X, y = regression
    attrs = audit(model, change(X) if change else X, y, 2).attrs
    assert attrs["engine"] == "sklearn" and reason in attrs["engine_reason"]
