"""The ``tune`` command."""

import json
from pathlib import Path

import pytest

from tests.cli import test_cli

run, table = test_cli.run, test_cli.table
pytestmark = pytest.mark.usefixtures("serial", "table")

TUNE = "tune", "clean.csv", "--target", "größe", "--seed", 0, "--max-estimators", 6
MODELS = """
from sklearn.compose import make_column_transformer
from sklearn.ensemble import GradientBoostingRegressor, RandomForestRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

forest = RandomForestRegressor(5)
encoder = OneHotEncoder(handle_unknown="ignore")
columns = make_column_transformer((encoder, ["site"]), remainder="passthrough")
pipeline = make_pipeline(columns, forest)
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
