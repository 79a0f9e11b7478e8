"""The commands, their models and their output."""

import json
import re
import signal
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

import dask_stability as dst
from dask_stability.cli import presets
from dask_stability.cli.main import main
from tests.report.pages import shows

AUDIT = "audit", "--target", "größe", "--n-bootstrap", 5, "--seed", 0, "--json"


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *args: None)
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["dask-stability", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code or 0, *capsys.readouterr()

    return run


@pytest.fixture
def table(regression, tmp_path):
    X, y = regression
    frame = pd.DataFrame({"dose": X[:, 0], "age": (X[:, 1] * 9 + 50).round(), "größe": y}).round(3)
    frame["site"] = ["Århus", *np.resize(["Zürich", "Köln"], 79)]  # a category that resamples lack
    frame.loc[3, "dose"] = frame.loc[5, "site"] = np.nan
    frame.to_csv(tmp_path / "clean.csv", index=False)
    return frame


def test_the_demo_writes_its_store_and_report_and_says_so(run, tmp_path):
    code, out, _ = run("demo")
    assert code == 0 and "demo.zarr" in out and (tmp_path / "demo.html").exists()
    shown = re.search(r"by ([\d.]+)\spercentage\spoints", out)[1]
    mape = float(dst.summarize(dst.open_predictions("demo.zarr"))["mape"])
    assert float(shown) == pytest.approx(100 * mape, abs=0.01)


def test_a_threshold_needs_the_event_before_any_fit(run, table, tmp_path):
    table["fate"] = np.where(table.pop("größe") > 1, "died", "survived")
    table.to_csv("fates.csv", index=False)
    command = "audit", "fates.csv", "--target", "fate", "--model", "logistic", "--store", "s"
    command += "--n-bootstrap", 5, "--threshold", 0.1
    for more in (), ("--event", "dead"):
        code, _, error = run(*command, *more)
        assert code == 1 and "--event" in error and not (tmp_path / "s").exists()
    assert "0.1 for the probability of class died" in " ".join(
        run(*command, "--event", "died")[1].split()
    )
    figures = json.loads(run(*command, "--event", "died", "--json")[1])
    expected = dst.classification_instability(dst.open_predictions("s"), 0.1, class_label="died")
    assert figures["classification_instability"] == pytest.approx(float(expected["mean"]))


@pytest.mark.parametrize("model", ["logistic", "lasso", "tree", "forest", "boosting"])
def test_presets_cope_with_gaps_and_categories(run, table, model):
    if model != "lasso":
        table["größe"] = np.where(table["größe"] > 0, "tall", "short")
    table.to_csv("saved.csv", index=False)
    code, out, _ = run(*AUDIT, "saved.csv", "--model", model, "--store", "run")
    found = dst.open_predictions("run")
    task, method = (
        ("continuous", "predict") if model == "lasso" else ("categorical", "predict_proba")
    )
    assert code == 0 and found["prediction_method"] == method
    assert json.loads(out)["mape"] == pytest.approx(float(dst.summarize(found)["mape"]))
    if model not in ("tree", "forest"):  # whose fits depend on a seed
        X = table.drop(columns="größe")
        fitted = presets.audited_preset(model, task, X).fit(X, table["größe"])
        np.testing.assert_allclose(found["original"], getattr(fitted, method)(X))


def test_a_users_file_runs_on_a_scheduler_and_matches_the_library(run, table, tmp_path, client):
    source = "from sklearn.linear_model import Ridge\nclass M(Ridge): pass\nmake = lambda: M(3.0)"
    (tmp_path / "my model.py").write_text(source)
    options = (
        "--model",
        "my model.py:make",
        "--features",
        "age",
        "--scheduler",
        client.scheduler.address,
    )
    expected = dst.bootstrap_instability(
        Ridge(3.0), table[["age"]], table["größe"], n_bootstrap=5, random_state=0
    )
    printed = json.loads(run(*AUDIT, "clean.csv", *options)[1])
    assert {name: printed[name] for name in expected} == pytest.approx(expected)


def test_tune_status_and_report(run, table, tmp_path):
    command = (
        "tune",
        "clean.csv",
        "--target",
        "größe",
        "--model",
        "ridge",
        "--grid",
        "alpha=1e4,1",
        "--cv",
        "cgcv",
        "--store",
        "run.zarr",
        "--json",
    )
    first = run(*command)
    assert (
        json.loads(first[1])["best_params"]["estimator__alpha"] == 1
        and run(*command)[:2] == first[:2]
    )
    assert "200 of 200 (finished)" in run("status", "run.zarr", "--verify")[1]
    assert run("report", "run.zarr")[0] == 0 and "CGCV" in (tmp_path / "run.html").read_text(
        "utf-8"
    )
    (tmp_path / "run.zarr/predictions/c/0/0/0").write_bytes(b"")
    assert run("status", "run.zarr", "--verify")[0] == run("status", "nowhere")[0] == 1


def test_out_of_bag_figures_can_be_turned_off(run, table):
    command = "audit", "clean.csv", "--target", "größe", "--model", "forest", "--n-bootstrap", 12
    command += "--store", "run.zarr"
    assert "These are out-of-bag" in run(*command)[1]
    status, printed, _ = run(*command, "--no-out-of-bag")
    assert status == 0 and "out-of-bag" not in printed
    run("report", "run.zarr", "--no-out-of-bag", "-o", "all.html")
    assert "These are out-of-bag" not in Path("all.html").read_text("utf-8")


def test_the_text_and_the_json_give_the_figures_of_the_audit(run, table):
    table.assign(died=table["größe"] > table["größe"].median()).to_csv("trial.csv", index=False)
    command = "audit", "trial.csv", "--target", "died", "--features", "age", "--model", "logistic"
    command += "--n-refits", "9", "--store", "s"
    printed, text = json.loads(run(*command, "--json")[1]), run(*command)[1]
    found = dst.open_audit("s")
    [summary], scores = found.summary().to_dict("records"), found.scores()
    assert {name: printed[name] for name in summary} == summary
    assert printed["scores"] == scores.to_dict("index")
    assert shows(re.search(r"  AUC +\S+ +(.*)", text)[1], *scores.loc["auc"][:3])
    assert shows(re.search(r"at a point: mean +(\S+)", text)[1], summary["instability_mean"])
    for more, words in (
        (("--n-refits", "1"), "--n-refits must be"),
        (("--seed", "1"), "--seed was"),
        (("--resampling", "halves"), "pass --resampling bootstrap"),
    ):
        assert words in run(*command, *more)[2]
