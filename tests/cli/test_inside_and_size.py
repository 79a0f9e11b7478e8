"""What the presets record, and the ``size`` command."""

import json
import re

import numpy as np
import pandas as pd
import pytest

import dask_stability as dst
from dask_stability.cli import presets
from dask_stability.cli.columns import MISSING_CATEGORY
from tests.attributes.helpers import assert_recorded, by_name, plain_loop
from tests.cli import test_cli
from tests.helpers import audit

pytestmark = [pytest.mark.thorough, pytest.mark.usefixtures("serial")]
run, table = test_cli.run, test_cli.table
TABLE = "clean.csv", "--target", "größe", "--seed", 0
AUDIT = "audit", *TABLE, "--n-bootstrap", 6, "--store", "s"


@pytest.mark.parametrize(
    ("model", "recorded"),
    [
        ("ridge", ["coefficients"]),
        ("lasso", ["best_params", "coefficients"]),
        ("tree", ["importances", "splits"]),
        pytest.param("forest", ["importances"], marks=pytest.mark.slow),
        pytest.param("boosting", None, marks=pytest.mark.slow),
    ],
)
def test_a_preset_records_what_it_can(run, table, model, recorded):
    code, out, _ = run(*AUDIT, "--model", model, "--record")
    found = dst.open_predictions("s")
    assert code == 0 and found.attrs.get("recorded") == recorded
    if model == "ridge":
        X = table.drop(columns="größe")
        loop = plain_loop(presets.audited_preset(model, "continuous", X), X, table["größe"], 6)
        assert_recorded(found["coefficients"], by_name(loop, "coef_"))
    if model == "lasso":
        share = (found["coefficients"].sel(feature="onehotencoder__site_Köln") != 0).mean()
        assert re.search(rf"site_Köln +{float(share):.0%}", out)
        index = float(dst.feature_stability(found)["stability_index"])
        assert f"index of {index:.2f}" in " ".join(out.split())
    if model == "tree":
        shown = re.search(r"Path agreement +([\d.]+)", out)[1]
        assert float(shown) == pytest.approx(float(dst.tree_stability(found).path_agreement), 0.01)


@pytest.mark.parametrize(
    ("first", "then"), [([], []), ([], ["--record"]), (["--no-record"], []), (["--record"], [])]
)
def test_a_store_records_only_if_it_was_asked_to_at_first(run, table, first, then):
    """Stored coefficients and predictions give back every row's predictors."""
    assert run(*AUDIT, "--model", "ridge", *first)[0] == 0
    code, _, error = run(*AUDIT, "--model", "ridge", "--n-bootstrap", 9, *then)
    assert code == 0 and ("began with nothing recorded" in error) == bool(then)
    found = dst.open_predictions("s")
    assert found.sizes["refit"] == 9 and ("coefficients" in found) == (first == ["--record"])
    if first == ["--record"]:
        code, _, error = run(*AUDIT, "--model", "ridge", "--no-record")
        assert code == 1 and "holds recorded values already" in error


def test_without_a_store_a_preset_prints_its_selection_but_no_rare_category(run, table):
    out = run("audit", *TABLE, "--n-bootstrap", 6, "--model", "lasso")[1]
    assert "site_Köln" in out and "(withheld 1)" in out and "Århus" not in out


def test_columns_that_cannot_be_named_apart_do_not_stop_an_audit(run, table):
    alike = table.assign(a=np.resize(["b_c", "d"], 80), a_b=np.resize(["c", "c", "e"], 80))
    alike.to_csv("clean.csv", index=False)
    code, _, error = run(*AUDIT, "--model", "ridge", "--record")
    assert code == 0 and "Nothing is recorded" in error and "a_b_c" in error
    X, found = alike.drop(columns="größe"), dst.open_predictions("s")
    loop = plain_loop(presets.audited_preset("ridge", "continuous", X), X, alike["größe"], 6)
    np.testing.assert_allclose(found["bootstrap"], [each.predict(X) for each in loop])
    assert "coefficients" not in found


def test_size_gives_the_librarys_curve_and_answer(run, table, tmp_path):
    command = "size", *TABLE, "--model", "ridge", "--sizes", "16,24,32", "--n-pairs", 20
    code, out, _ = run(*command, "--mape", 0.3, "--json", "--store", "s")
    X = table.drop(columns="größe")
    model = presets.audited_preset("ridge", "continuous", X)
    curve = dst.stability_curve(model, X, table["größe"], [16, 24, 32], n_pairs=20, random_state=0)
    found, needed = json.loads(out), dst.required_sample_size(curve, mape=0.3)
    assert code == 0 and found["train_size"] == [16, 24, 32]
    np.testing.assert_allclose(
        [found["mape"], found["score"]], curve[["mape", "score"]].to_dataarray()
    )
    assert found["required"]["size"] == needed["size"] > 16
    out = run(*command, "--mape", 0.3, "--store", "s", "--report", "page.html")[1]
    assert needed["message"].item() in " ".join(out.split())
    assert run("report", "s", "--mape", 0.3)[0] == 0
    assert (tmp_path / "s.html").read_bytes() == (tmp_path / "page.html").read_bytes()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--sizes", "10;20"), "as in 100,200,400"),
        (("--sizes", "20,60"), "disjoint"),
        (("--mape", 0), "--mape"),
        (("--mape", "nan"), "--mape must be a positive number"),
        (("--mape", 0.3, "--sizes", 20), "at least 2 --sizes"),
    ],
)
def test_size_names_what_is_wrong_before_any_fit(run, table, tmp_path, options, cause):
    code, _, error = run("size", *TABLE, "--model", "ridge", "--store", "s", *options)
    assert code != 0 and cause in error and not (tmp_path / "s").exists()


@pytest.mark.parametrize(("name", "kind"), [("lasso", "coefficients"), ("tree", "importances")])
def test_a_yes_no_predictor_is_one_column(name, kind):
    random = np.random.default_rng(0)
    X = pd.DataFrame({"smokes": np.where(random.random(90) < 0.4, "yes", "no")})
    X["rare"] = ["yes", *["no"] * 89]
    X["gaps"] = pd.Series(["a", "a", "b", np.nan] * 23)[:90]
    X["site"] = ["Ely", *np.resize(["York", "Bath"], 89)]
    y = 3 * (X["smokes"] == "yes") + random.normal(size=90)
    model = presets.audited_preset(name, "continuous", X)
    found = audit(model, X, y, 6, record=kind)
    names = [feature.split("__")[1] for feature in found["feature"].values]
    assert names[3:] == ["smokes_yes", "rare_yes", f"gaps_{MISSING_CATEGORY}", "gaps_b"]
    assert (found[kind].sel(feature="pipeline__smokes_yes") > 0).all()
    assert audit(model, X, y, 2).attrs["engine"] not in ("sklearn", "prepared+sklearn")
