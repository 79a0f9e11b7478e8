"""The ``tune`` command."""

import json
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import get_scorer, get_scorer_names

from dask_stability.cli.tune import OF_AN_EVENT
from tests.cli import test_cli
from tests.helpers import patients

run, table = test_cli.run, test_cli.table
pytestmark = pytest.mark.usefixtures("serial", "table")

TUNE = "tune", "clean.csv", "--target", "größe", "--seed", 0, "--max-estimators", 6
MODELS = """
from sklearn.compose import make_column_transformer
from sklearn.ensemble import GradientBoostingRegressor, RandomForestRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

forest = RandomForestRegressor(5)
encoder = OneHotEncoder(handle_unknown="ignore")
columns = make_column_transformer((encoder, ["site"]), remainder="passthrough")
pipeline = make_pipeline(columns, forest)
ridge = make_pipeline(columns, SimpleImputer(), Ridge())
boosting = GradientBoostingRegressor(n_estimators=2)
"""


@pytest.mark.slow
def test_the_ranked_table_and_its_json_agree(run):
    command = *TUNE, "--model", "forest", "--grid", "min_samples_leaf=30,0,5", "--scoring", "r2"
    with pytest.warns(UserWarning, match="1 of 3 candidates failed"):
        lines = run(*command, "--report", "r.html")[1].splitlines()
        found = json.loads(run(*command, "--json")[1])
    ranked = [line.split() for line in lines if "min_samples_leaf=" in line]
    assert [row[-1] for row in ranked] == [f"min_samples_leaf={n}" for n in (5, 30, 0)]
    assert [one["status"] for one in found["candidates"]] == [row[-2] for row in ranked]
    assert float(ranked[0][1]) == pytest.approx(found["candidates"][0]["score"], abs=0.01)
    assert found["candidates"][2]["score"] is None
    assert "out-of-bag rows" in Path("r.html").read_text("utf-8")
    assert "not a scorer's name" in run(*TUNE, "--model", "forest", "--scoring", "auc")[2]


@pytest.mark.parametrize(
    ("name", "key", "is_prepared"),
    [
        ("forest", "max_depth", True),
        ("pipeline", "randomforestregressor__max_depth", False),
        ("boosting", "estimator__max_depth", True),
    ],
)
def test_a_users_model_gets_a_table_that_it_takes(run, name, key, is_prepared):
    Path("models.py").write_text(MODELS)
    options = "--model", f"models.py:{name}", "--grid", "max_depth=2", "--n-estimators", 4
    code, out, err = run(*TUNE, *options, "--json")
    assert code == 0 and json.loads(out)["best_params"][key] == 2
    assert ("one-hot" in err) == is_prepared
    assert ("Each is an ensemble itself" in err) == (name == "boosting")


@pytest.mark.slow
def test_a_bagged_pipelines_last_step_needs_no_prefix(run):
    Path("models.py").write_text(MODELS)
    code, out, _ = run(*TUNE, "--model", "models.py:ridge", "--grid", "alpha=1,1e6", "--json")
    assert code == 0 and 1 in json.loads(out)["best_params"].values()


def test_a_score_about_one_class_needs_the_event(run, table):
    died = table["größe"] > 1
    command = "tune", "fates.csv", "--target", "fate", "--model", "tree", "--scoring", "f1"
    command += "--seed", 0, "--max-estimators", 4, "--drop", "größe", "--json"
    table.assign(fate=died.astype(int)).to_csv("fates.csv", index=False)
    expected = json.loads(run(*command)[1])["score"]
    table.assign(fate=died.map({True: "died", False: "lived"})).to_csv("fates.csv", index=False)
    assert "Pass --event" in run(*command)[2]
    assert json.loads(run(*command, "--event", "died")[1])["score"] == expected
    table.assign(fate=died + 1).to_csv("fates.csv", index=False)
    assert "Pass --event, one of [1, 2]" in run(*command)[2]
    assert json.loads(run(*command, "--event", 2)[1])["score"] == expected
    table.assign(fate=died.map({True: "yes", False: "no"})).to_csv("fates.csv", index=False)
    assert json.loads(run(*command)[1])["score"] == expected


@pytest.mark.filterwarnings("ignore")
def test_the_scorers_that_need_an_event_are_those_that_change_with_it():
    X, y = patients(0)
    scores = {name: [] for name in get_scorer_names()}
    for labels in y, 1 - y:
        model = LogisticRegression().fit(X, labels)
        for name, found in scores.items():
            with suppress(ValueError):
                found.append(get_scorer(name)(model, X, labels))
    changed = [name for name, found in scores.items() if found and np.ptp(found) > 1e-6]
    of_numbers = {"neg_mean_absolute_percentage_error"}
    assert set(changed) - of_numbers == set(OF_AN_EVENT)


def test_a_report_on_the_store_gives_the_answer_of_tune_or_none(run):
    command = *TUNE[:-1], 300, "--model", "forest", "--grid", "min_samples_leaf=1,20"
    command += "--n-estimators", 10, "--store", "run.zarr"
    run(*command, "--report", "tune.html")
    run("report", "run.zarr")
    first, again = (
        re.search("The best ensemble.*?one member", Path(name).read_text("utf-8"))[0]
        for name in ("tune.html", "run.html")
    )
    assert first == again and "With 300 " not in first and "With 10 " not in first
    run(*command, "--scoring", "r2", "--max-estimators", 4, "--report", "run.html")
    page = Path("run.html").read_text("utf-8")
    assert "its estimated r2 is" in page
    assert "ranked by r2" in run("report", "run.zarr")[2]
    assert Path("run.html").read_text("utf-8") == page
