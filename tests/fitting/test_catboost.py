"""CatBoost, the real one. It comes with the ``dev`` extra."""

from importlib import import_module

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import BaggingRegressor
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import dask_stability as dst
from tests.helpers import audit, begin_in_format_2, patients, resample, risk_audit

pytestmark = pytest.mark.slow
NUMBERS, Y = patients(0, 120)
X = pd.DataFrame({"age": NUMBERS[:, 0], "ward": np.resize(list("pqr"), 120)})


def booster(**settings):
    lists = {"cat_features": ["ward"], "class_weights": {0: 1, 1: 2}}
    return import_module("catboost").CatBoostClassifier(4, depth=2, **lists | settings)


def plain(**settings):
    """For a fit of the test's own."""
    return booster(verbose=False, allow_writing_files=False, **settings)


@pytest.fixture(autouse=True)
def leaves_no_trace(tmp_path_factory, monkeypatch, capfd):
    monkeypatch.chdir(folder := tmp_path_factory.mktemp("empty"))
    yield
    assert not list(folder.iterdir())
    assert not capfd.readouterr().out


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model,
        lambda model: make_pipeline(FunctionTransformer(), model),
        lambda model: CalibratedClassifierCV(model, cv=2),
        lambda model: GridSearchCV(
            model, {"l2_leaf_reg": [1, 9]}, cv=2, scoring="roc_auc", error_score="raise"
        ),
    ],
    ids=["bare", "pipeline", "calibrator", "search"],
)
def test_a_refit_is_the_models_own_fit(wrap):
    given = booster(random_state=3)
    found = risk_audit(wrap(given), X, Y, 2, inner_cv="naive")
    assert given.get_params() == booster(random_state=3).get_params()
    rows = resample(1, 120)
    # With no list or dict, scikit-learn can clone it.
    own = wrap(plain(random_state=3, cat_features=("ward",), class_weights=(1, 2)))
    assert_allclose(found["bootstrap"][1], own.fit(X.iloc[rows], Y[rows]).predict_proba(X))


def test_every_way_to_give_it_leads_to_the_same_refits():
    expected = risk_audit(booster(), X, Y, 2)["bootstrap"].values
    ways = [
        (booster, None),
        (plain().fit(X, 1 - Y), None),
        ({"one": booster()}, None),
        (booster(cat_features=None), {"cat_features": [["ward"]]}),
        (make_pipeline("passthrough", plain()), {"catboostclassifier": [booster()]}),
    ]
    for model, grid in ways:
        found = risk_audit(model, X, Y, 2, param_grid=grid)["bootstrap"]
        assert_array_equal(found.squeeze(), expected)


def test_a_frontier_a_curve_and_a_rebuilt_refit():
    risks = {"prediction_method": "predict_proba", "random_state": 0}
    frontier = dst.stability_frontier(booster(), {"depth": [1, 3]}, X, Y, n_bootstrap=4, **risks)
    assert frontier["instability"].nunique() == 2
    assert (dst.stability_curve(booster(), X, Y, [30, 45], n_pairs=2, **risks)["mape"] > 0).all()
    found = risk_audit(booster(), X, Y, 2)
    rebuilt = dst.rebuild_refit(booster(), X, Y, found, 1)
    assert type(rebuilt) is type(booster())
    assert_allclose(rebuilt.predict_proba(X), found["bootstrap"][1])


def test_an_unset_seed_follows_the_refit_and_the_run_and_a_set_one_is_kept():
    def seeds(model, seed):
        record = {"seed": lambda fitted: getattr(fitted, "best_estimator_", fitted).random_seed_}
        return audit(model, X, Y, 2, random_state=seed, record=record)["seed"].values.tolist()

    first = seeds(booster(), 0)
    assert first == seeds(booster(), 0)
    assert len({*first, *seeds(booster(), 1)}) == 4
    assert seeds(booster(random_seed=0), 0) == [0, 0]
    assert seeds(GridSearchCV(booster(), {"random_state": [5]}, cv=2), 0) == [5, 5]


def test_it_fits_and_predicts_in_one_thread(monkeypatch):
    kind, threads = type(booster()), []

    def predict_proba(model, X, thread_count=-1):
        threads.extend([model.get_params()["thread_count"], thread_count])
        return np.full((len(X), 2), 0.5)

    monkeypatch.setattr(kind, "predict_proba", predict_proba)
    risk_audit(CalibratedClassifierCV(booster(thread_count=8), cv=2), X, Y, 2)
    assert set(threads) == {1}


def test_it_prints_and_writes_if_asked(tmp_path, capfd):
    audit(booster(silent=False, train_dir=str(tmp_path)), X, Y, 2)
    assert "learn" in capfd.readouterr().out
    assert (tmp_path / "learn_error.tsv").exists()


def test_it_may_follow_preprocessing_or_be_a_member():
    model = import_module("catboost").CatBoostRegressor(3, depth=2, ignored_features=[1])
    pipeline, X, y = make_pipeline(StandardScaler(), model), NUMBERS[:, 1:], NUMBERS[:, 0]
    own = audit(pipeline, X, y, 3, engine="sklearn")
    assert_allclose(audit(pipeline, X, y, 3)["bootstrap"], own["bootstrap"])
    search = dst.EnsembleSearchCV(BaggingRegressor(model, 3), cv=2, random_state=0).fit(X, y)
    assert np.isfinite(search.predict(X)).all()


def test_a_store_describes_the_model_as_it_was_given(tmp_path):
    risk_audit(booster(), X, Y, 2, store=tmp_path)
    manifest = (tmp_path / "zarr.json").read_text()
    assert "cat_features" in manifest
    assert not any(ours in manifest for ours in ("thread_count", "random_seed", "allow_writing"))
    resumed = risk_audit(booster(), X, Y, 3, store=tmp_path)
    assert_array_equal(resumed["bootstrap"], risk_audit(booster(), X, Y, 3)["bootstrap"])


def test_refits_that_an_earlier_release_gave_one_seed_are_not_added_to(tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        begin_in_format_2(earlier)
        audit(booster(), X, Y, 2, store=tmp_path)
    with pytest.raises(dst.StoreMismatchError, match="seed is unset"):
        audit(booster(), X, Y, 3, store=tmp_path)
